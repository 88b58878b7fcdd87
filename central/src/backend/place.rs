//! The location that `--store` names: opens its backend, and copies usage from one location to
//! another.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::redis::{Address, Redis};
use super::{Backend, Embedded, RecordSet, SetEdit, change_set, system_time};
use crate::engine::store::Record;
use crate::{Budget, Store, StoreError};

pub enum Place {
    Memory,
    Folder(PathBuf),
    Redis(Box<Address>),
}

impl Place {
    /// Opens the backend. Redis's background tasks run on the runtime that awaits this.
    pub(crate) async fn open(self, budget: Budget) -> Result<Box<dyn Backend>, StoreError> {
        let budget = Arc::new(budget);
        let store = match self {
            Place::Memory => Store::in_memory(rand::random()),
            Place::Folder(folder) => Store::open(&folder, rand::random())?,
            Place::Redis(address) => return Ok(Box::new(Redis::start(*address, budget).await?)),
        };
        Ok(Box::new(Embedded::new(store.with_budget(budget, system_time()))))
    }
}

/// All that a store holds.
#[derive(Default)]
pub(crate) struct Contents {
    pub counters: Vec<Record>,
    pub sets: BTreeMap<String, Arc<RecordSet>>,
}

pub struct Copied {
    /// How many live counters the copy found, and how many of them it wrote.
    pub found: usize,
    pub written: usize,
    /// How many records of sets it wrote.
    pub records: usize,
}

/// Copies every live counter and record. Where both places have a counter, the one with more use is
/// kept, and where both have a record, it stays as it is. So a copy can be repeated.
#[tokio::main(flavor = "current_thread")]
pub async fn copy(from: Place, to: Place) -> Result<Copied, StoreError> {
    let now = system_time();
    let Contents { mut counters, sets } = match from {
        Place::Memory => Contents::default(),
        Place::Folder(folder) => {
            let store = Store::open_existing(&folder)?;
            Contents { counters: store.records().collect(), sets: store.into_sets() }
        }
        Place::Redis(address) => address.read_all().await?,
    };
    counters.retain(|counter| counter.expiry() > now);
    let (written, backend): (usize, Box<dyn Backend>) = match to {
        Place::Memory => (0, Box::new(Embedded::new(Store::in_memory(0)))),
        Place::Redis(address) => {
            let written = address.clone().write_all(&counters).await?;
            (written, Place::Redis(address).open(Budget::new(Budget::DEFAULT_COUNTERS)).await?)
        }
        Place::Folder(folder) => {
            let mut store = Store::open(&folder, rand::random())?;
            let written = counters.iter().filter(|counter| store.merge(counter, now)).count();
            (written, Box::new(Embedded::new(store)))
        }
    };
    let mut records = 0;
    for (name, set) in &sets {
        let add_missing = |own: &RecordSet| {
            let missing = set.live(now).filter(|record| own.get(record.id, now).is_none());
            let put: Vec<_> = missing.cloned().collect();
            let count = put.len();
            Ok::<_, StoreError>((SetEdit { remove: Vec::new(), put }, count))
        };
        records += change_set(&*backend, name, now, add_missing).await?.1;
    }
    backend.close()?;
    Ok(Copied { found: counters.len(), written, records })
}
