//! A counter as it is stored, in postcard's encoding. A journal frame holds several records, and a
//! Redis value one.
//!
//! A change to these types needs a new version of the journal and of Redis's values, and a
//! migration. A new variant that only the journal holds goes last, and needs only a new version of
//! the journal.

use levee::{Holders, SlidingLog, Timestamp};
use serde::{Deserialize, Serialize};

use super::sets::SetEdit;
use super::{Key, Sender, Stored, stored_time};
use crate::engine::budget::Ranking;
use crate::engine::ledger::{Figures, Ledger};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Record {
    /// Replaces a counter.
    Meter {
        key: Key,
        #[serde(with = "stored_time")]
        at: Timestamp,
        amount: u64,
        #[serde(with = "stored_time")]
        expiry: Timestamp,
    },
    /// Replaces a sliding log. Each entry is a time in Unix milliseconds, and the units spent then.
    Log {
        key: Key,
        entries: Vec<(u64, u32)>,
        #[serde(with = "stored_time")]
        expiry: Timestamp,
    },
    /// Adds to a sliding log, or takes from it.
    LogChange {
        key: Key,
        #[serde(with = "stored_time")]
        at: Timestamp,
        units: i64,
        #[serde(with = "stored_time")]
        expiry: Timestamp,
    },
    /// Replaces the holders of a concurrency counter. Each entry is a holder, its permits and a time
    /// in Unix milliseconds.
    Holders {
        key: Key,
        entries: Vec<(u64, u32, u64)>,
        #[serde(with = "stored_time")]
        expiry: Timestamp,
    },
    /// Puts a counter in a pool with a rank, or takes it out. Only the journal has it, from version 2.
    Ranking { key: Key, ranking: Option<Ranking> },
    /// Removes a counter and its ranking. Only the journal has it, from version 2.
    Evicted { key: Key },
    /// Changes a named set, and gives it this version. Only the journal has it, from version 2.
    Set { name: String, version: u64, edit: SetEdit },
    /// Replaces a ledger. Only the journal has it, from version 2.
    Ledger { key: Key, ledger: Box<Ledger> },
    /// Replaces the figures of a ledger's latest period. Only the journal has it, from version 2.
    LedgerFigures { key: Key, figures: Figures },
    /// Replaces what a counter has had from one worker. Only the journal has it, from version 2.
    Sender { key: Key, sender: Sender },
}

impl Record {
    pub fn meter(key: Key, Stored { usage, expiry }: Stored) -> Record {
        Record::Meter { key, at: usage.at, amount: usage.amount, expiry }
    }

    pub fn log(key: Key, log: &SlidingLog, expiry: Timestamp) -> Record {
        let entries = log.entries().map(|(at, units)| (at.0, units)).collect();
        Record::Log { key, entries, expiry }
    }

    pub fn holders(key: Key, holders: &Holders, expiry: Timestamp) -> Record {
        let entries =
            holders.entries().map(|(holder, units, time)| (holder, units, time.0)).collect();
        Record::Holders { key, entries, expiry }
    }

    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        *bytes = postcard::to_extend(self, std::mem::take(bytes))
            .expect("a record can always be encoded");
    }
}
