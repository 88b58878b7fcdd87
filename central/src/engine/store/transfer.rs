//! Moves counters into and out of a store, for the Redis backend and for copies between stores.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use levee::Timestamp;

use super::sets::RecordSet;
use super::{Key, Record, Shard, Store, StoreError, journal};
use crate::engine::budget::Ranking;
use crate::engine::ledger::{Changed, Ledger};

impl Store {
    /// A small store for the counters of one round of swaps. It needs no upkeep.
    pub(crate) fn scratch() -> Store {
        Store::with_shards(1, 0)
    }

    pub fn exists(folder: &Path) -> bool {
        folder.join(journal::NAME).exists()
    }

    pub(crate) fn open_existing(folder: &Path) -> Result<Store, StoreError> {
        if !Store::exists(folder) {
            return Err(StoreError::Missing(folder.into()));
        }
        Store::open(folder, 0)
    }

    pub(crate) fn adopt(&mut self, key: Key, epoch: u64, record: Option<Record>) {
        self.epochs.insert(key, epoch);
        record.into_iter().for_each(|record| self.apply(record));
    }

    /// Keeps the record if it outweighs the store's own, and returns whether it does.
    pub(crate) fn merge(&mut self, record: &Record, now: Timestamp) -> bool {
        let is_kept = record.outweighs(self.record_of(record.key()).as_ref(), now);
        if is_kept {
            self.apply(record.clone());
        }
        is_kept
    }

    pub(crate) fn ranking_of(&mut self, key: Key) -> Option<Ranking> {
        self.shard(key).rankings.get(key)
    }

    /// Takes what the ledger has beyond the store's own, and returns whether that is anything.
    pub(crate) fn merge_ledger(&mut self, key: Key, ledger: &Ledger, now: Timestamp) -> bool {
        self.shard(key).ledgers.entry(key).or_default().merge(ledger, now) != Changed::Nothing
    }

    pub(crate) fn take_ledgers(&mut self) -> Vec<(Key, Ledger)> {
        self.shards.iter_mut().flat_map(|shard| std::mem::take(&mut shard.ledgers)).collect()
    }

    pub(crate) fn into_sets(self) -> BTreeMap<String, Arc<RecordSet>> {
        self.sets
    }

    /// Every counter, without its ranking. A copied counter joins its pool when it next changes.
    pub(crate) fn records(&self) -> impl Iterator<Item = Record> {
        self.shards.iter().flat_map(Shard::records)
    }
}

impl Record {
    pub fn key(&self) -> Key {
        self.summary().0
    }

    pub fn expiry(&self) -> Timestamp {
        self.summary().1
    }

    /// Whether this record shows more use of a counter than `other`: it lasts longer, or as long
    /// and holds more. A copy keeps the heavier record, because adding the two would charge twice
    /// if the copy were repeated.
    pub fn outweighs(&self, other: Option<&Record>, now: Timestamp) -> bool {
        let weight = |record: &Record| (record.summary().1, record.summary().2);
        self.expiry() > now && Some(weight(self)) > other.map(weight)
    }

    fn summary(&self) -> (Key, Timestamp, u64) {
        match self {
            Record::Meter { key, amount, expiry, .. } => (*key, *expiry, *amount),
            Record::Log { key, entries, expiry } => (*key, *expiry, entries.len() as u64),
            Record::LogChange { key, expiry, .. } => (*key, *expiry, 0),
            Record::Holders { key, entries, expiry } => (*key, *expiry, entries.len() as u64),
            Record::Ranking { key, .. }
            | Record::Evicted { key }
            | Record::Sender { key, .. }
            | Record::Ledger { key, .. }
            | Record::LedgerFigures { key, .. } => (*key, Timestamp(0), 0),
            Record::Set { .. } => (Key::default(), Timestamp(0), 0),
        }
    }
}
