//! Lets one worker tell the others that the limiter's counts lack usage which the proxy's copies have,
//! and that the limiter responds again.

use super::{Counter, CounterId, CounterStore, LocalLimiter, Partition, StoredCounter};
use crate::algorithm::Units;
use crate::hash::stable_hash;
use crate::time::{Millis, TICK, Timestamp};

/// A worker notes a gap at least twice a second, and needs up to a second to report once it can.
const GAP_LASTS: Millis = Millis(1_500);

/// Why the limiter has not heard of some usage.
#[derive(Clone, Copy)]
pub(crate) enum Gap {
    /// A worker cannot reach it. Any counter may be affected.
    Outage,
    /// It cannot look the keys up. The proxy counts such requests by address, never under an account.
    UnidentifiedKeys,
}

impl<S: CounterStore> LocalLimiter<S> {
    /// Keeps the limiter's counts from lowering the proxy's copies for a while.
    pub(crate) fn note_gap(&mut self, gap: Gap, now: Timestamp) {
        if !self.gap_noted_at.is_within(TICK, now) {
            self.gap_noted_at = now;
            self.update_entry(self.gap_id(gap), now, |_| Some(StoredCounter::flag(now, GAP_LASTS)));
        }
    }

    /// Whether the limiter's count may lack usage that this copy has.
    pub(crate) fn may_be_ahead(&self, copy: CounterId, now: Timestamp) -> bool {
        self.has_gap(Gap::Outage, now)
            || (copy.partition == Partition::Anonymous && self.has_gap(Gap::UnidentifiedKeys, now))
    }

    /// Whether a copy has no room for so many units, by usage that the limiter may not have heard of.
    pub(crate) fn is_ahead_without_room(
        &self,
        copy: &Counter,
        units: Units,
        now: Timestamp,
    ) -> bool {
        self.may_be_ahead(copy.id, now)
            && self.used(copy, now).saturating_add(units) > copy.rule.capacity()
    }

    /// Call this when the limiter has responded after a failed or late call.
    pub(crate) fn note_return(&mut self, now: Timestamp) {
        self.update_entry(self.return_id(), now, |_| Some(StoredCounter::flag(now, GAP_LASTS)));
    }

    /// When a worker has lately found the limiter back.
    pub(crate) fn last_return(&self, now: Timestamp) -> Option<Timestamp> {
        let noted = self.entry(self.return_id(), now);
        (noted.amount > 0 && noted.at <= now).then_some(noted.at)
    }

    fn return_id(&self) -> CounterId {
        self.store().id_of(Partition::Accounts, stable_hash(&[b"return"]), &[])
    }

    fn has_gap(&self, gap: Gap, now: Timestamp) -> bool {
        let noted = self.entry(self.gap_id(gap), now);
        noted.amount > 0 && !noted.at.is_before_clock_step(now)
    }

    /// Gaps are kept in the partition that unauthenticated clients cannot fill.
    fn gap_id(&self, gap: Gap) -> CounterId {
        self.store().id_of(Partition::Accounts, stable_hash(&[b"gap"]), &[gap as u8])
    }
}
