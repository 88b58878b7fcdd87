//! Remembers which values a counter of `count.distinct` has been charged for, each in an entry of its own.
//!
//! Only a value that was charged gets an entry, so a counter has no more of them than its limit.

use super::{Counter, CounterId, CounterStore, LocalLimiter, Rank, StoredCounter};
use crate::algorithm::Usage;
use crate::time::Timestamp;

impl<S: CounterStore> LocalLimiter<S> {
    pub(super) fn value_id(&self, counter: &Counter, value: u64) -> CounterId {
        self.beside(counter.id, b"value", value)
    }

    pub(super) fn has_value(&self, counter: &Counter, id: CounterId, now: Timestamp) -> bool {
        is_current(self.entry(id, now), counter, now)
    }

    /// Returns false if the value was there already. It ranks with a full counter, because a client
    /// whose value is evicted pays for it twice.
    pub(super) fn add_value(&mut self, counter: &Counter, id: CounterId, now: Timestamp) -> bool {
        let (window, rank) = (counter.rule.window, Rank::of_share(1, 1).under(counter.action));
        let added = StoredCounter {
            usage: Usage { at: now, amount: 1 },
            expiry: window.around(now).end,
            rank,
        };
        self.update_entry(id, now, |stored| (!is_current(stored, counter, now)).then_some(added))
    }

    pub(super) fn remove_value(&mut self, id: CounterId, now: Timestamp) {
        self.clear_id(id, now);
    }

    /// Copies what the limiter has done with a value, so that it stays admitted in an outage.
    pub fn mirror_value(&mut self, counter: Counter, value: u64, is_added: bool, now: Timestamp) {
        let id = self.value_id(&counter, value);
        if is_added {
            self.add_value(&counter, id, now);
        } else {
            self.remove_value(id, now);
        }
    }
}

fn is_current(stored: Usage, counter: &Counter, now: Timestamp) -> bool {
    stored.amount > 0 && now < counter.rule.window.around(stored.at).end
}
