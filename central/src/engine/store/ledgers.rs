//! The ledgers of the embedded store. They have no ranking, so none is ever evicted.

use super::{Key, Record, Store};
use crate::engine::ledger::{Changed, Ledger, Posting};

impl Store {
    pub(crate) fn ledger(&mut self, key: Key) -> Option<&Ledger> {
        self.shard(key).ledgers.get(&key)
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
