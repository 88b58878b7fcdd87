//! How many of a counter's units are only reserved, by calls that this proxy has in flight.

use super::{CounterId, CounterStore, LocalLimiter, Partition, Rank, StoredCounter};
use crate::account::Subject;
use crate::algorithm::{Units, Usage};
use crate::config::Policy;
use crate::time::{Millis, Timestamp};

/// A tally ends this long after it last grew, so that a worker that crashed cannot hold it up for good.
const LIFETIME: Millis = Millis::MINUTE.times(10);

impl<S: CounterStore> LocalLimiter<S> {
    pub(crate) fn tally_of(&mut self, policy: &Policy, subject: &Subject) -> CounterId {
        // The inverted identity keeps the tally apart from the policy's own counter.
        self.store().id_of(Partition::Anonymous, !policy.identity, subject)
    }

    pub(crate) fn in_flight(&mut self, tally: CounterId, now: Timestamp) -> Units {
        self.store().load(tally, || LIFETIME, now).0.usage.amount
    }

    pub(crate) fn add_in_flight(&mut self, tally: CounterId, units: Units, now: Timestamp) {
        self.counters.update_entry(tally, LIFETIME, now, |stored| {
            let usage = Usage { at: now, amount: stored.usage.amount.saturating_add(units) };
            Some(StoredCounter { usage, expiry: now + LIFETIME, rank: Rank::default() })
        });
    }

    pub(crate) fn remove_in_flight(&mut self, tally: CounterId, units: Units, now: Timestamp) {
        self.counters.update_entry(tally, LIFETIME, now, |stored| {
            let usage = Usage { amount: stored.usage.amount.saturating_sub(units), ..stored.usage };
            (stored.usage.amount > 0).then_some(StoredCounter { usage, ..stored })
        });
    }
}
