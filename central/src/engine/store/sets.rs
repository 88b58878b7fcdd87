//! Named sets of records, for whatever a limiter keeps besides counters, such as live rules.
//!
//! The store does not look inside a record. These types are part of the journal's and of Redis's
//! stored formats.

use std::collections::BTreeMap;
use std::sync::Arc;

use levee::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Record, Store, StoreError, stored_time};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetRecord {
    /// Names the record within its set, and orders the set. A copy between stores takes two records
    /// with one id for the same record, so make an id from random bits or from the time.
    pub id: u64,
    #[serde(with = "stored_time")]
    pub expiry: Timestamp,
    value: Vec<u8>,
}

impl SetRecord {
    /// `content` is stored in postcard's encoding. Make it an enum, so that its format can grow.
    pub fn new(id: u64, expiry: Timestamp, content: &impl Serialize) -> SetRecord {
        let value = postcard::to_extend(content, Vec::new()).expect("a stored type can be encoded");
        SetRecord { id, expiry, value }
    }

    /// `None` if the record holds something else, such as a later release's format.
    pub fn content<T: DeserializeOwned>(&self) -> Option<T> {
        postcard::from_bytes(&self.value).ok()
    }
}

/// A change to one set, which is stored whole or not at all. The removals come first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SetEdit {
    pub remove: Vec<u64>,
    /// Each replaces the record with its id, if there is one.
    pub put: Vec<SetRecord>,
}

impl SetEdit {
    pub fn is_empty(&self) -> bool {
        self.remove.is_empty() && self.put.is_empty()
    }
}

/// A set as it was at one moment. Redis reads and writes it whole, so keep it to a few megabytes.
#[derive(Clone, Debug, Default)]
pub struct RecordSet {
    version: u64,
    records: BTreeMap<u64, SetRecord>,
}

impl RecordSet {
    /// A number that is new with each change, and differs between stores. It is 0 for a set that the
    /// store does not have.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The records that have not expired, in the order of their ids.
    pub fn live(&self, now: Timestamp) -> impl DoubleEndedIterator<Item = &SetRecord> {
        self.records.values().filter(move |record| record.expiry > now)
    }

    pub fn get(&self, id: u64, now: Timestamp) -> Option<&SetRecord> {
        self.records.get(&id).filter(|record| record.expiry > now)
    }

    pub(crate) fn expired_ids(&self, now: Timestamp) -> impl Iterator<Item = u64> {
        self.records.values().filter(move |record| record.expiry <= now).map(|record| record.id)
    }

    pub(crate) fn apply(&mut self, edit: SetEdit, version: u64) {
        for id in edit.remove {
            self.records.remove(&id);
        }
        self.records.extend(edit.put.into_iter().map(|record| (record.id, record)));
        self.version = version;
    }
}

/// The result of writing an edit that was made from one version of a set.
pub enum SetWrite {
    /// The edit is stored, and this is the set with it.
    Stored(Arc<RecordSet>),
    /// Nothing was stored, because the set has changed since it was read.
    Conflict,
}

impl Store {
    pub(crate) fn set(&self, name: &str) -> Arc<RecordSet> {
        self.sets.get(name).cloned().unwrap_or_default()
    }

    /// Unlike a charge, an edit that the disk does not take has no effect in memory either.
    pub(crate) fn write_set(
        &mut self,
        name: &str,
        old_version: u64,
        edit: SetEdit,
    ) -> Result<SetWrite, StoreError> {
        if self.set(name).version != old_version {
            return Ok(SetWrite::Conflict);
        }
        let record = self.record_of_edit(name, edit);
        if let Some(journal) = &mut self.journal {
            journal.write_now(&record)?;
        }
        self.apply(record);
        Ok(SetWrite::Stored(self.set(name)))
    }

    pub(super) fn record_of_edit(&self, name: &str, edit: SetEdit) -> Record {
        // Each start has a random number of its own, so two stores do not reach the same version.
        let version = self.set(name).version.wrapping_add(self.run | 1).max(1);
        Record::Set { name: name.into(), version, edit }
    }

    /// Every set, as the journal's records.
    pub(super) fn encode_sets(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (name, set) in &self.sets {
            let edit = SetEdit { remove: Vec::new(), put: set.records.values().cloned().collect() };
            Record::Set { name: name.clone(), version: set.version, edit }.append_to(&mut bytes);
        }
        bytes
    }
}
