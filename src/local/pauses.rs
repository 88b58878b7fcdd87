//! Keeps the pauses that origins have asked of this proxy's counters.

use super::{Counter, CounterId, CounterStore, LocalLimiter, Rank, StoredCounter};
use crate::algorithm::Pause;
use crate::time::{Millis, Timestamp};

impl<S: CounterStore> LocalLimiter<S> {
    pub fn pause_of(&self, counter: CounterId, now: Timestamp) -> Pause {
        Pause::read(self.entry(self.beside(counter, b"pause", 0), now), now)
    }

    pub(super) fn end_pause(&mut self, counter: CounterId, now: Timestamp) {
        self.clear_id(self.beside(counter, b"pause", 0), now);
    }

    /// Has the counter admit nothing for `length` from now, unless it is paused for longer already.
    pub fn pause(&mut self, counter: Counter, length: Millis, now: Timestamp) {
        let added = core::cell::Cell::new(Millis::ZERO);
        let is_written = self.update_entry(self.beside(counter.id, b"pause", 0), now, |stored| {
            let before = Pause::read(stored, now);
            let after = before.extended(length)?;
            added.set(after.total - before.total);
            let (usage, expiry) = after.write(&counter.rule, now);
            Some(StoredCounter { usage, expiry, rank: Rank::BLOCKED.under(counter.action) })
        });
        if is_written && counter.rule.queues() {
            self.counters.update(&counter, now, |_, meter| Some(meter.postponed(added.get())));
        }
    }
}
