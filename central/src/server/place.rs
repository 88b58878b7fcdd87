//! Where a limiter keeps usage, and moving it from one such place to another.

use std::path::PathBuf;

use crate::redis::Address;
use crate::store::{self, Record};
use crate::{Store, StoreError};

pub enum Place {
    Memory,
    Folder(PathBuf),
    Redis(Box<Address>),
}

/// How many live counters a copy found, and how many of them it wrote.
pub struct Copied {
    pub found: usize,
    pub written: usize,
}

/// Where both have a counter only one of them stands, so a copy can be repeated.
#[tokio::main(flavor = "current_thread")]
pub async fn copy(from: Place, to: Place) -> Result<Copied, StoreError> {
    let now = super::now();
    let mut records: Vec<Record> = match from {
        Place::Memory => Vec::new(),
        Place::Folder(folder) => Store::open_existing(&folder)?.records().collect(),
        Place::Redis(address) => address.read_all().await?,
    };
    records.retain(|record| record.expiry() > now);
    let written = match to {
        Place::Memory => 0,
        Place::Redis(address) => address.write_all(&records).await?,
        Place::Folder(folder) => {
            let store = std::cell::RefCell::new(Store::open(&folder, rand::random())?);
            let written =
                records.iter().filter(|record| store.borrow_mut().merge(record, now)).count();
            store::rewrite(&|step| step(&mut store.borrow_mut()))?;
            written
        }
    };
    Ok(Copied { found: records.len(), written })
}
