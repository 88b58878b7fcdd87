//! Blocks that grow with each offence.

use serde::{Deserialize, Serialize};

use crate::prelude::*;
use crate::{Span, Time, Usage};

const LENGTH_BITS: u32 = 48;

/// A policy's `penalty`: the blocks for the first, second and later offences.
#[derive(Clone, Debug)]
pub struct Penalty {
    pub blocks: Vec<Span>,
    /// Stands in for the policy's identity, so that a block outlasts a new window or algorithm.
    pub identity: u64,
}

/// One client's offences under one policy, as of some instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub offences: u16,
    /// What is left of the running block, if there is one.
    pub blocked_for: Option<Span>,
}

impl Penalty {
    pub fn longest(&self) -> Span {
        self.blocks.iter().copied().max().unwrap_or_default()
    }

    /// `stored` holds the last block's start, its length and the offences. A block that is longer
    /// than any of this policy's is cut short, so that a reload can mend a slip.
    pub fn read(&self, stored: Usage, now: Time) -> Record {
        let since = if stored.at.is_before_clock_step(now) { now } else { stored.at };
        let end = since + Span(stored.amount & ((1 << LENGTH_BITS) - 1)).min(self.longest());
        match stored.amount == 0 || now >= end + self.longest() {
            true => Record::default(),
            false => Record {
                offences: (stored.amount >> LENGTH_BITS) as u16,
                blocked_for: (now < end).then(|| end - now),
            },
        }
    }

    /// After a refusal. During a block that is no offence, and changes nothing.
    pub fn offend(&self, record: Record) -> Record {
        if record.blocked_for.is_some() {
            return record;
        }
        let block = self.blocks.get(usize::from(record.offences)).or(self.blocks.last());
        Record { offences: record.offences.saturating_add(1), blocked_for: block.copied() }
    }

    /// What to store, and when its offences are forgotten.
    pub fn write(&self, record: Record, now: Time) -> (Usage, Time) {
        let length = record.blocked_for.unwrap_or_default();
        let amount = u64::from(record.offences) << LENGTH_BITS | length.0;
        (Usage { at: now, amount }, now + length + self.longest())
    }
}
