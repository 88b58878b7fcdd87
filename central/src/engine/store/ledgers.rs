//! The ledgers of the embedded store. They have no ranking, so none is ever evicted.

use std::sync::Arc;

use levee::Timestamp;

use super::{Key, Record, Store};
use crate::engine::ledger::{Changed, Ledger, Posting};
use crate::engine::outbox::{self, Event, Listener};

impl Store {
    pub(crate) fn ledger(&mut self, key: Key) -> Option<&Ledger> {
        self.shard(key).ledgers.get(&key)
    }

    /// The keys of one shard's ledgers. `None` past the last shard.
    pub(crate) fn ledger_keys(&self, shard: usize) -> Option<Vec<Key>> {
        Some(self.shards.get(shard)?.ledgers.keys().copied().collect())
    }

    /// The meters and logs that are in no pool and lack the ledger that `ledger_of` names, each with a time
    /// at which it was in use.
    pub(crate) fn counters_without_ledger(
        &self,
        ledger_of: impl Fn(Key) -> Option<Key>,
    ) -> Vec<(Key, Timestamp)> {
        let is_missing = |ledger| !self.shards[self.shard_of(ledger)].ledgers.contains_key(&ledger);
        let mut found = Vec::new();
        for shard in &self.shards {
            let meters = shard.meters.iter().map(|(key, stored)| (*key, stored.usage.at));
            let logs = (shard.logs.iter())
                .filter_map(|(key, (log, _))| Some((*key, log.entries().last()?.0)));
            found.extend(meters.chain(logs).filter(|(key, _)| {
                ledger_of(*key).is_some_and(is_missing) && shard.rankings.get(*key).is_none()
            }));
        }
        found
    }

    pub(crate) fn post(&mut self, posting: &Posting, is_durable: bool) {
        let (key, shard) = (posting.ledger, self.shard_of(posting.ledger));
        let ledger = self.shards[shard].ledgers.entry(key).or_default();
        let mut events = Vec::new();
        let changed = match self.event_listener {
            Some(_) => ledger.post_and_watch(posting, &mut events),
            None => ledger.post(posting),
        };
        let record = match (changed, ledger.latest_figures()) {
            _ if !is_durable || self.journal.is_none() => None,
            (Changed::Nothing, _) => None,
            (Changed::LatestFigures, Some(figures)) => Some(Record::LedgerFigures { key, figures }),
            _ => Some(Record::Ledger { key, ledger: Box::new(ledger.clone()) }),
        };
        if !events.is_empty() {
            self.add_events(&events, posting.now);
        }
        if let (Some(journal), Some(record)) = (&mut self.journal, record) {
            journal.append(&record);
        }
    }

    pub(crate) fn keep_events(&mut self, listener: Arc<dyn Listener>) {
        self.event_listener = Some(listener);
    }

    /// They reach the disk in the same write as the posting that caused them.
    fn add_events(&mut self, events: &[Event], now: Timestamp) {
        let Some(listener) = self.event_listener.clone() else { return };
        let (edit, overflow) = outbox::add(&self.set(outbox::SET_NAME), events, now);
        listener.note_overflow(overflow);
        if edit.is_empty() {
            return;
        }
        let record = self.record_of_edit(outbox::SET_NAME, edit);
        if let Some(journal) = &mut self.journal {
            journal.append(&record);
        }
        self.apply(record);
        listener.note_added();
    }
}
