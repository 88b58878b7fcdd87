//! Reads and writes one client's history under a policy's `reputation`.

use levee::algorithm::{History, Reputation};
use levee::{Timestamp, Window};

use super::budget::{Pool, Rank, Ranking};
use super::store::{Key, Store, Stored};

#[derive(Clone, Copy)]
pub struct Historian {
    pub key: Key,
    /// With this region's share of `max_limit`.
    pub reputation: Reputation,
    pub window: Window,
    /// Whether clients can create such histories in any number.
    pub may_be_evicted: bool,
}

impl Historian {
    pub fn read(&self, store: &mut Store, now: Timestamp) -> History {
        let stored = store.get(self.key).filter(|stored| stored.expiry > now);
        stored
            .map(|stored| self.reputation.read(stored.usage, self.window, now))
            .unwrap_or_default()
    }

    /// Only what has been learnt goes to disk at once, so a crash loses at most one window's use.
    pub fn write(&self, store: &mut Store, history: History, now: Timestamp) {
        let stored = store.get(self.key).unwrap_or_default().usage;
        // A clock that reads a little earlier must not reopen a window that has been learnt from.
        let now = if stored.at.is_before_clock_step(now) { now } else { now.max(stored.at) };
        let before = self.reputation.read(stored, self.window, stored.at);
        let is_durable = (before.usual, before.was_refused) != (history.usual, history.was_refused)
            && before.usual + history.usual > 0.0;
        let (usage, expiry) = self.reputation.write(history, self.window, now);
        store.put(self.key, Stored { usage, expiry }, is_durable);
        // The leading bits of a positive number are in its order, so a spray's histories are evicted first.
        let rank = Rank((history.usual.to_bits() >> 16) as u16);
        let ranking = self.may_be_evicted.then_some(Ranking { pool: Pool::Histories, rank });
        store.rank(self.key, ranking, is_durable);
    }
}
