//! Remembers which values a counter of `count.distinct` has been charged for, each in an entry of its own.

use super::{Counter, CounterId, CounterStore, LocalCharge, LocalLimiter};
use super::{Partition, Rank, StoredCounter};
use crate::algorithm::{Units, Usage};
use crate::time::Timestamp;

/// The amount of a value's entry while the request that added it may still take it back.
const ADDED: u64 = 1;
/// The amount once another request with that value has counted, so that it stays.
const CONFIRMED: u64 = 2;

impl LocalCharge {
    /// Such a value has counted in the window that admitted it, and must not fill the next one too.
    pub fn is_value_of_past_window(&self, now: Timestamp) -> bool {
        self.is_for_value() && self.has_window_ended(now)
    }
}

impl<S: CounterStore> LocalLimiter<S> {
    pub(super) fn value_id(&self, counter: &Counter, value: u64) -> CounterId {
        let partition = match counter.id.partition {
            Partition::Accounts => Partition::AccountValues,
            _ => Partition::AnonymousValues,
        };
        CounterId { partition, ..self.beside(counter.id, b"value", value) }
    }

    pub(super) fn has_value(&self, counter: &Counter, id: CounterId, now: Timestamp) -> bool {
        amount_now(self.entry(id, now), counter, now) > 0
    }

    /// Returns false if the value was there already.
    pub(super) fn add_value(&mut self, counter: &Counter, id: CounterId, now: Timestamp) -> bool {
        self.replace_value(counter, id, (0, ADDED), now)
    }

    /// Takes what a request with a value has turned out to cost. Returns whether its counter has to follow.
    pub(super) fn settle_value(
        &mut self,
        charge: &LocalCharge,
        id: CounterId,
        actual: Units,
        now: Timestamp,
    ) -> bool {
        let counter = &charge.counter;
        if actual > 0 {
            let is_new = self.add_value(counter, id, now);
            self.replace_value(counter, id, (ADDED, CONFIRMED), now);
            return is_new;
        }
        let is_own = charge.units > 0 && !charge.has_window_ended(now);
        is_own && self.replace_value(counter, id, (ADDED, 0), now)
    }

    /// Copies what the limiter has done with a value, so that it stays admitted in an outage.
    pub fn mirror_value(&mut self, counter: Counter, value: u64, is_added: bool, now: Timestamp) {
        let change = if is_added { (0, ADDED) } else { (ADDED, 0) };
        self.replace_value(&counter, self.value_id(&counter, value), change, now);
    }

    /// Returns whether the entry had the first amount, and so has the second.
    fn replace_value(
        &mut self,
        counter: &Counter,
        id: CounterId,
        (from, to): (u64, u64),
        now: Timestamp,
    ) -> bool {
        let new = StoredCounter {
            usage: Usage { at: now, amount: to },
            expiry: if to == 0 { now } else { counter.rule.window.around(now).end },
            rank: Rank::of_share(1, 1).under(counter.action),
        };
        self.update_entry(id, now, |stored| {
            (amount_now(stored, counter, now) == from).then_some(new)
        })
    }
}

fn amount_now(stored: Usage, counter: &Counter, now: Timestamp) -> u64 {
    if now < counter.rule.window.around(stored.at).end { stored.amount } else { 0 }
}
