//! The pause that an origin asks for with `Retry-After`, during which a counter admits nothing.

use super::{Rule, Usage};
use crate::{Millis, Timestamp};

const LENGTH_BITS: u32 = 27;
/// A queue takes new requests during a pause only if that ends within this long, because few clients wait longer.
const LONGEST_HELD: Millis = Millis::MINUTE;

/// A policy's `obey_retry_after`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Obedience {
    pub longest: Millis,
    /// Pauses are stored under this, beside the counters that they stop.
    pub identity: u64,
}

/// Where one counter stands with its pauses, at one instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pause {
    /// Zero if no pause is running.
    pub left: Millis,
    /// All its pauses so far, added up. A turn in a queue moves back by as much as this has grown since
    /// the turn was booked, so the queue keeps its order and its pace.
    pub total: Millis,
}

impl Pause {
    /// It fits the bits that a stored pause has for its length.
    pub const LONGEST: Millis = Millis::DAY;

    pub fn read(stored: Usage, now: Timestamp) -> Pause {
        let length = Millis(stored.amount & ((1 << LENGTH_BITS) - 1));
        let left = if stored.at.is_before_clock_step(now) {
            Millis::ZERO
        } else {
            stored.at.min(now) + length - now
        };
        Pause { left, total: Millis(stored.amount >> LENGTH_BITS) }
    }

    /// Packs it for the store. Also returns when it may be forgotten. A queue keeps it for long, because
    /// a turn that is booked before that time does not move by the next pause's whole length.
    pub fn write(self, rule: &Rule, now: Timestamp) -> (Usage, Timestamp) {
        let usage = Usage { at: now, amount: self.total.0 << LENGTH_BITS | self.left.0 };
        let kept_for = if rule.queues() { rule.longest_wait() + Millis::DAY } else { Millis::ZERO };
        (usage, now + self.left + kept_for)
    }

    /// The same pause if it is to last `length` from now. `None` if it does already.
    pub fn extended(self, length: Millis) -> Option<Pause> {
        let length = length.min(Pause::LONGEST);
        (length > self.left)
            .then(|| Pause { left: length, total: self.total + (length - self.left) })
    }

    /// How long a request is turned away. A queue holds it instead, unless the pause is long.
    pub fn refusal(self, rule: &Rule) -> Option<Millis> {
        let held_for =
            if rule.queues() { LONGEST_HELD.max(rule.longest_wait()) } else { Millis::ZERO };
        (self.left > held_for).then_some(self.left)
    }

    /// A pause takes up a queue's turns. This gives the queue as many more, so that it holds what it would have.
    pub fn widen(self, rule: Rule) -> Rule {
        if !rule.queues() {
            return rule;
        }
        let turns = self.left.times(rule.limit).0 / rule.window.length().0;
        Rule { burst: rule.burst.saturating_add(turns), ..rule }
    }
}
