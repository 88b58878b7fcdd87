//! Reads and writes all of a Redis store, for moving usage between stores.

use std::sync::Arc;

use levee::Millis;
use redis::cmd;

use super::topology::Topology;
use super::values::{Bytes, StoredCounter, Swap, Swapped};
use super::{Address, ledgers, sets};
use crate::StoreError;
use crate::backend::LedgerScan;
use crate::backend::place::Contents;
use crate::engine::ledger::{Changed, Ledger};
use crate::engine::store::{Key, Record};

const AT_ONCE: usize = 1_000;

impl Address {
    pub(crate) async fn read_all(self) -> Result<Contents, StoreError> {
        let topology = self.reach().await?;
        let mut contents = Contents::default();
        let counters = scan(&topology, &(topology.namespace() + &"[0-9a-f]".repeat(48))).await?;
        for names in counters.chunks(AT_ONCE) {
            let names: Vec<&str> = names.iter().map(String::as_str).collect();
            for (value, name) in topology.read(&names).await?.0.iter().zip(&names) {
                contents.counters.extend(value.decode().ok_or_else(|| unreadable(name))?.record);
            }
        }
        let mut ledger_scan = ledgers::Scan::new(&topology);
        while let Some(page) = ledger_scan.next_page().await? {
            contents.ledgers.extend(page);
        }
        let prefix = sets::key_prefix(&topology);
        for key in scan(&topology, &format!("{prefix}*")).await? {
            let set = sets::read_key(&topology, &key).await?;
            contents.sets.insert(key[prefix.len()..].into(), Arc::new(set));
        }
        Ok(contents)
    }

    /// Writes the records that show more use than Redis has, and returns how many those were.
    pub(crate) async fn write_all(self, records: &[Record]) -> Result<usize, StoreError> {
        let (topology, mut written) = (self.reach().await?, 0);
        for chunk in records.chunks(AT_ONCE) {
            let mut left: Vec<(String, &Record)> =
                chunk.iter().map(|record| (topology.name_of(record.key()), record)).collect();
            // Replicas may be changing the same counters.
            while !left.is_empty() {
                let (values, now) = topology
                    .read(&left.iter().map(|(name, _)| &**name).collect::<Vec<_>>())
                    .await?;
                let mut changes = Vec::new();
                for ((name, record), old) in left.into_iter().zip(values) {
                    let stored = old.decode().ok_or_else(|| unreadable(&name))?;
                    if record.outweighs(stored.record.as_ref(), now) {
                        let new = StoredCounter { record: Some(record.clone()), ..stored }
                            .encode_unposted();
                        changes.push(Change {
                            name,
                            source: record,
                            old,
                            new,
                            lifetime: record.expiry() - now,
                        });
                    }
                }
                left = swap_all(&topology, changes, &mut written).await?;
            }
        }
        Ok(written)
    }

    /// Adds to each of Redis's ledgers what these have beyond it, and returns how many it changed.
    pub(crate) async fn write_ledgers(self, all: &[(Key, Ledger)]) -> Result<usize, StoreError> {
        let (topology, mut written) = (self.reach().await?, 0);
        for chunk in all.chunks(AT_ONCE) {
            let mut left: Vec<(String, &Ledger)> = chunk
                .iter()
                .map(|(key, ledger)| (ledgers::name_of(&topology, *key), ledger))
                .collect();
            while !left.is_empty() {
                let names: Vec<&str> = left.iter().map(|(name, _)| &**name).collect();
                let (values, now) = topology.read(&names).await?;
                let mut changes = Vec::new();
                for ((name, ledger), old) in left.into_iter().zip(values) {
                    let mut merged = ledgers::decode(&name, &old)?.unwrap_or_default();
                    if merged.merge(ledger, now) != Changed::Nothing {
                        let new = Bytes::stamped(&merged);
                        changes.push(Change {
                            name,
                            source: ledger,
                            old,
                            new,
                            lifetime: merged.expiry() - now,
                        });
                    }
                }
                left = swap_all(&topology, changes, &mut written).await?;
            }
        }
        Ok(written)
    }

    async fn reach(self) -> Result<Topology, StoreError> {
        let topology = Topology::new(self)?;
        topology.refresh().await?;
        for node in topology.primaries() {
            node.connect().await?;
        }
        Ok(topology)
    }
}

/// A key's new value, and what it was made from.
struct Change<T> {
    name: String,
    source: T,
    old: Bytes,
    new: Bytes,
    lifetime: Millis,
}

/// Adds the swaps that succeed to `written`, and returns the names and sources of those in conflict.
async fn swap_all<T>(
    topology: &Topology,
    changes: Vec<Change<T>>,
    written: &mut usize,
) -> Result<Vec<(String, T)>, StoreError> {
    let swaps = (changes.iter()).map(|Change { name, old, new, lifetime, .. }| Swap {
        name,
        old,
        new,
        lifetime: *lifetime,
    });
    let results = topology.swap(&swaps.collect::<Vec<_>>()).await;
    let mut in_conflict = Vec::new();
    for (change, swapped) in changes.into_iter().zip(results) {
        match swapped {
            Swapped::Yes(_) => *written += 1,
            Swapped::Conflict => in_conflict.push((change.name, change.source)),
            Swapped::Failed(_, error) => return Err(error.into()),
        }
    }
    Ok(in_conflict)
}

/// The names that match the pattern, on every primary.
async fn scan(topology: &Topology, pattern: &str) -> Result<Vec<String>, StoreError> {
    let mut found = Vec::new();
    for node in topology.primaries() {
        let mut cursor = Some(0);
        while let Some(at) = cursor {
            let scan =
                cmd("SCAN").arg(at).arg("MATCH").arg(pattern).arg("COUNT").arg(AT_ONCE).take();
            let (next, names): (u64, Vec<String>) = node.query(scan).await?;
            cursor = Some(next).filter(|next| *next != 0);
            found.extend(names);
        }
    }
    Ok(found)
}

pub(super) fn unreadable(name: &str) -> StoreError {
    StoreError::Redis(format!("the key {name} holds something that this release cannot read"))
}
