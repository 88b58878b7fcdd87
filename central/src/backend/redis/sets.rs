//! Keeps each set of records as the one key `PREFIX:1:set1:NAME`, with no commands but reads and swaps.
//!
//! This is a stored format. The value's stamp is the set's version, and its payload is the list of
//! records. Another layout needs another name than `set1`.

use std::sync::{Arc, Mutex};

use hashbrown::HashMap;
use levee::Timestamp;
use levee::wire::Failure;

use super::copy::unreadable;
use super::topology::Topology;
use super::values::{Bytes, Swap, Swapped};
use crate::backend::{RecordSet, SetEdit, SetRecord, SetWrite};
use crate::{StoreError, locked};

/// Each set as this replica last read or wrote it.
#[derive(Default)]
pub struct Sets(Mutex<HashMap<String, Arc<RecordSet>>>);

impl Sets {
    /// A set that has not changed costs one read of nine bytes.
    pub async fn read(
        &self,
        topology: &Topology,
        name: &str,
    ) -> Result<Arc<RecordSet>, StoreError> {
        let key = key_prefix(topology) + name;
        let known = locked(&self.0).get(name).cloned();
        if let Some(known) = known
            && topology.read_stamp(&key).await? == known.version()
        {
            return Ok(known);
        }
        let set = Arc::new(read_key(topology, &key).await?);
        locked(&self.0).insert(name.into(), Arc::clone(&set));
        Ok(set)
    }

    pub async fn write(
        &self,
        topology: &Topology,
        name: &str,
        old: &RecordSet,
        edit: SetEdit,
        now: Timestamp,
    ) -> Result<SetWrite, StoreError> {
        let mut set = old.clone();
        set.apply(edit, rand::random_range(1..=u64::MAX));
        let records: Vec<&SetRecord> = set.live(now).collect();
        let swap = Swap {
            name: &(key_prefix(topology) + name),
            old: &Bytes::head(old.version()),
            new: &Bytes::with_stamp(set.version(), &records),
            lifetime: records.iter().map(|record| record.expiry).max().unwrap_or(now) - now,
        };
        match topology.swap(&[swap]).await.remove(0) {
            Swapped::Yes(_) => {
                let set = Arc::new(set);
                locked(&self.0).insert(name.into(), Arc::clone(&set));
                Ok(SetWrite::Stored(set))
            }
            Swapped::Conflict => Ok(SetWrite::Conflict),
            Swapped::Failed(Failure::NotApplied, error) => Err(error.into()),
            Swapped::Failed(Failure::Unconfirmed, error) => {
                Err(StoreError::Unconfirmed(error.to_string()))
            }
        }
    }
}

/// Starts the key of every set.
pub fn key_prefix(topology: &Topology) -> String {
    topology.namespace() + "set1:"
}

/// A value that cannot be read is an error. It must not pass for an empty set, or be written over.
pub async fn read_key(topology: &Topology, key: &str) -> Result<RecordSet, StoreError> {
    let value = topology.read(&[key]).await?.0.remove(0);
    let mut set = RecordSet::default();
    if !value.is_empty() {
        let put = value.content().ok_or_else(|| unreadable(key))?;
        set.apply(SetEdit { remove: Vec::new(), put }, value.stamp());
    }
    Ok(set)
}
