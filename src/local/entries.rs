//! Entries that follow no rule, and are kept in the store beside a counter.

use super::{CounterId, CounterStore, LocalLimiter, StoredCounter};
use crate::algorithm::Usage;
use crate::hash::stable_hash;
use crate::time::{Millis, Timestamp};

/// After the store has changed its size, entries are looked for where they were for this long.
const LONGEST_LIFETIME: Millis = Millis::DAY;

impl<S: CounterStore> LocalLimiter<S> {
    /// The id of a counter's entry of this kind and number.
    pub(crate) fn beside(&self, counter: CounterId, kind: &[u8], number: u64) -> CounterId {
        let subject = [counter.place.to_le_bytes(), number.to_le_bytes()];
        self.store().id_of(counter.partition, stable_hash(&[kind]), subject.as_flattened())
    }

    /// An entry that has expired reads as one that was never written.
    pub(crate) fn entry(&self, id: CounterId, now: Timestamp) -> Usage {
        live(self.store().load(id, || LONGEST_LIFETIME, now).0, now)
    }

    /// `change` can return `None` to leave the entry alone. Returns whether it was written.
    pub(crate) fn update_entry(
        &mut self,
        id: CounterId,
        now: Timestamp,
        change: impl Fn(Usage) -> Option<StoredCounter>,
    ) -> bool {
        self.counters.update_entry(id, LONGEST_LIFETIME, now, |stored| change(live(stored, now)))
    }
}

fn live(stored: StoredCounter, now: Timestamp) -> Usage {
    if stored.expiry > now { stored.usage } else { Usage::default() }
}
