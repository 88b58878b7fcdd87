//! The ledgers of the embedded store. They have no ranking, so none is ever evicted.

use levee::Timestamp;

use super::{Key, Record, Store};
use crate::engine::ledger::{Changed, Ledger, Posting};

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
        let changed = ledger.post(posting);
        let Some(journal) = self.journal.as_mut().filter(|_| is_durable) else { return };
        match (changed, ledger.latest_figures()) {
            (Changed::Nothing, _) => {}
            (Changed::LatestFigures, Some(figures)) => {
                journal.append(&Record::LedgerFigures { key, figures });
            }
            _ => journal.append(&Record::Ledger { key, ledger: Box::new(ledger.clone()) }),
        }
    }
}
