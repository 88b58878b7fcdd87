//! Penalties, which block a client for longer each time that it exceeds a limit.

use crate::prelude::*;
use crate::{Millis, Timestamp, Units, Usage};

const LENGTH_BITS: u32 = 48;

/// A policy's `penalty`, which lists the length of the block for the first, second and later offences.
#[derive(Clone, Debug)]
pub struct Penalty {
    pub blocks: Vec<Millis>,
    /// Offences are stored under this instead of the policy's identity, so that a block survives a
    /// change of window or algorithm.
    pub identity: u64,
}

/// One client's offences under one policy, at one instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offences {
    pub count: u16,
    /// The time left of the current block, if the client is blocked.
    pub blocked_for: Option<Millis>,
}

/// What the refund of a reservation has done to the counter.
#[derive(Clone, Copy)]
pub struct Refund {
    pub units: Units,
    pub room_before: Units,
    pub room_after: Units,
    /// See [`Rule::counts_until`](super::Rule::counts_until).
    pub counted_until: Timestamp,
}

impl Penalty {
    pub fn longest(&self) -> Millis {
        self.blocks.iter().copied().max().unwrap_or_default()
    }

    /// Returns the longest that a client's offences are kept, which is the longest block and as long
    /// again.
    pub fn memory(&self) -> Millis {
        self.longest().times(2)
    }

    /// Unpacks a client's offences. `stored` holds the start and length of the last block, and the
    /// number of offences. A stored block is cut to this policy's longest, so that a reload can correct
    /// a mistaken length.
    pub fn read(&self, stored: Usage, now: Timestamp) -> Offences {
        let since = if stored.at.is_before_clock_step(now) { now } else { stored.at };
        let end = since + Millis(stored.amount & ((1 << LENGTH_BITS) - 1)).min(self.longest());
        match stored.amount == 0 || now >= end + self.longest() {
            true => Offences::default(),
            false => Offences {
                count: (stored.amount >> LENGTH_BITS) as u16,
                blocked_for: (now < end).then(|| end - now),
            },
        }
    }

    /// Records a refusal, and starts the next block. A refusal during a block is not an offence, and
    /// changes nothing.
    pub fn offend(&self, offences: Offences) -> Offences {
        if offences.blocked_for.is_some() {
            return offences;
        }
        let blocked_for = self.block_after(offences.count);
        Offences { count: offences.count.saturating_add(1), blocked_for }
    }

    /// Takes back the offence that started the running block, if that has rested on the refunded units.
    /// Room alone does not show that, or a request that is held open could end any later block.
    pub fn withdraw(&self, offences: Offences, refund: Refund, now: Timestamp) -> Option<Offences> {
        let count = offences.count.saturating_sub(1);
        let began = now + offences.blocked_for? - self.block_after(count)?;
        let has_rested_on_it =
            refund.room_after > refund.room_before || began < refund.counted_until;
        (has_rested_on_it && refund.room_after >= refund.units)
            .then_some(Offences { count, blocked_for: None })
    }

    /// The length of the block for a client with so many earlier offences.
    fn block_after(&self, offences: u16) -> Option<Millis> {
        self.blocks.get(usize::from(offences)).or(self.blocks.last()).copied()
    }

    /// Packs a client's offences for the store. Also returns when they may be forgotten.
    pub fn write(&self, offences: Offences, now: Timestamp) -> (Usage, Timestamp) {
        let length = offences.blocked_for.unwrap_or_default();
        let amount = u64::from(offences.count) << LENGTH_BITS | length.0;
        (Usage { at: now, amount }, now + length + self.longest())
    }
}
