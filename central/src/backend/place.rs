//! The location that `--store` names: opens its backend, and copies usage from one location to
//! another.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::redis::{Address, Redis};
use super::{Backend, Embedded, LedgerPage, RecordSet, SetEdit, change_set, system_time};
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
    pub ledgers: LedgerPage,
    pub sets: BTreeMap<String, Arc<RecordSet>>,
}

pub struct Copied {
    /// How many live counters the copy found, and how many of them it wrote.
    pub found: usize,
    pub written: usize,
    /// How many records of sets it wrote.
    pub records: usize,
    /// How many ledgers it added to.
    pub ledgers: usize,
}

/// Copies every live counter, ledger and record. Where both places have a counter or a period, the one
/// with more use is kept, and where both have a record, it stays as it is. So a copy can be repeated.
#[tokio::main(flavor = "current_thread")]
pub async fn copy(from: Place, to: Place) -> Result<Copied, StoreError> {
    let now = system_time();
    let Contents { mut counters, mut ledgers, sets } = match from {
        Place::Memory => Contents::default(),
        Place::Folder(folder) => {
            let mut store = Store::open_existing(&folder)?;
            let (counters, ledgers) = (store.records().collect(), store.take_ledgers());
            Contents { counters, ledgers, sets: store.into_sets() }
        }
        Place::Redis(address) => address.read_all().await?,
    };
    counters.retain(|counter| counter.expiry() > now);
    ledgers.retain(|(_, ledger)| ledger.expiry() > now);
    // Ledgers go first: a running limiter adds a counter's usage to a ledger that lacks it.
    let (merged, written, backend): (usize, usize, Box<dyn Backend>) = match to {
        Place::Memory => (0, 0, Box::new(Embedded::new(Store::in_memory(0)))),
        Place::Redis(address) => {
            let merged = address.clone().write_ledgers(&ledgers).await?;
            let written = address.clone().write_all(&counters).await?;
            (
                merged,
                written,
                Place::Redis(address).open(Budget::new(Budget::DEFAULT_COUNTERS)).await?,
            )
        }
        Place::Folder(folder) => {
            let mut store = Store::open(&folder, rand::random())?;
            let merged = ledgers
                .iter()
                .filter(|(key, ledger)| store.merge_ledger(*key, ledger, now))
                .count();
            let written = counters.iter().filter(|counter| store.merge(counter, now)).count();
            (merged, written, Box::new(Embedded::new(store)))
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
    Ok(Copied { found: counters.len(), written, records, ledgers: merged })
}
