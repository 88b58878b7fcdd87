//! Where counters are kept: in this process ([`Embedded`]), or in Redis for several replicas.
//!
//! Both backends decide with the same engine. They differ in how they load and save its counters.

mod embedded;
#[cfg(feature = "server")]
pub(crate) mod place;
#[cfg(feature = "server")]
pub mod redis;
mod sets;

use std::pin::Pin;
use std::sync::Arc;
use std::time::SystemTime;

pub use embedded::Embedded;
use levee::Timestamp;
use levee::wire::report::Reset;
use levee::wire::{Failure, Item, ItemResult};
pub use sets::change_set;

use crate::deadline::Deadline;
use crate::directory::Resolution;
use crate::engine::budget::Budget;
use crate::engine::ledger::Ledger;
pub use crate::engine::outbox;
use crate::engine::rules::Rules;
pub use crate::engine::store::sets::{RecordSet, SetEdit, SetRecord, SetWrite};
use crate::engine::store::{Key, StoreError};
use crate::engine::takeover::Takeover;
use crate::summary::ReplicaSummary;

pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Ledgers, each with its key.
pub type LedgerPage = Vec<(Key, Ledger)>;

/// Goes through a store's ledgers in no particular order, in pages that are small enough to stall no
/// decision.
pub trait LedgerScan: Send {
    /// A page may be empty. `None` once each ledger has been returned exactly once.
    fn next_page(&mut self) -> BoxFuture<'_, Result<Option<LedgerPage>, StoreError>>;
}

/// Keeps a limiter's counters, and whatever else must outlive the process or reach other replicas.
pub trait Backend: Send + Sync {
    /// Decides the items and saves the changes. `resolutions` and the results have one entry per item.
    fn decide<'a>(
        &'a self,
        rules: &'a Rules,
        items: &'a [Item],
        resolutions: &'a [Resolution],
        deadline: Deadline,
    ) -> BoxFuture<'a, Vec<Result<ItemResult, Failure>>>;

    /// The time on the clock that this backend's counters follow.
    fn now(&self) -> Timestamp;

    fn health(&self) -> Health;

    fn budget(&self) -> Arc<Budget>;

    /// How many counters are held in this process.
    fn counters_in_memory(&self) -> usize;

    /// Keeps a reset across restarts, because an idle proxy may not hear of it for a day.
    fn save_reset(&self, reset: Reset, now: Timestamp);

    /// The resets that [`save_reset`](Backend::save_reset) has kept, each with its time.
    fn saved_resets(&self) -> Vec<(Reset, Timestamp)>;

    /// The named set as the store has it now. A set that has not changed is cheap to read again: on
    /// Redis it takes one small command.
    fn read_set<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Arc<RecordSet>, StoreError>>;

    /// Stores the edit if the set is still `old`. Call [`change_set`], which tries again if it is not.
    fn write_set<'a>(
        &'a self,
        name: &'a str,
        old: Arc<RecordSet>,
        edit: SetEdit,
        now: Timestamp,
    ) -> BoxFuture<'a, Result<SetWrite, StoreError>>;

    /// The ledgers that exist under those keys, with all that this replica has decided so far.
    fn read_ledgers<'a>(
        &'a self,
        keys: &'a [Key],
    ) -> BoxFuture<'a, Result<Vec<(Key, Ledger)>, StoreError>>;

    fn scan_ledgers(&self) -> Box<dyn LedgerScan + '_>;

    /// Brings what 0.1.0 has charged to accounts into their ledgers. Returns how many counters have to be
    /// looked at again, because a replica of 0.1.0 may still be charging them.
    fn take_over<'a>(&'a self, takeover: &'a Takeover) -> BoxFuture<'a, Result<usize, StoreError>>;

    /// Waits until the ledgers have all that this replica has decided so far.
    fn settle_ledgers(&self) -> BoxFuture<'_, Result<(), StoreError>>;

    /// From now on, adds an event to the [`outbox`] whenever a ledger reaches a threshold.
    fn keep_events(&self, listener: Arc<dyn outbox::Listener>);

    /// Passes this replica's traffic on to any other replicas. Call it once a second. `digest`
    /// identifies this replica's policy file.
    fn publish_summary<'a>(&'a self, summary: &'a ReplicaSummary, digest: u64)
    -> BoxFuture<'a, ()>;

    /// Fetches any other replicas' traffic. Call it before responding from the summary.
    fn refresh_summary<'a>(&'a self, summary: &'a ReplicaSummary) -> BoxFuture<'a, ()>;

    /// Frees what has expired and syncs files. Call it twice a second, on a thread that may block.
    fn keep_up(&self, now: Timestamp);

    /// Saves whatever is still only in memory, before the process exits.
    fn close(&self) -> Result<(), StoreError>;
}

/// Whether a backend can save changes.
pub enum Health {
    Healthy,
    /// Some decisions fail, for this reason.
    Degraded(String),
    /// Every decision fails, for this reason.
    Down(String),
}

impl Health {
    pub fn problem(self) -> Option<String> {
        match self {
            Health::Healthy => None,
            Health::Degraded(problem) | Health::Down(problem) => Some(problem),
        }
    }
}

/// The time on this machine's clock.
pub(crate) fn system_time() -> Timestamp {
    Timestamp(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64)
}
