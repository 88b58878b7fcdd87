//! The backend for any number of replicas: Redis or Valkey.
//!
//! Redis only keeps bytes, and swaps a value if it has not changed since it was read. The engine
//! decides in this process, by Redis's clock. A call's items form a `Batch`, each item is a `Job`,
//! and jobs that need the same servers are read, decided and swapped together in a `Round`.

mod address;
mod batch;
mod copy;
mod dispatch;
mod events;
mod health;
mod index;
mod job;
mod ledgers;
mod node;
mod round;
mod scan;
mod sets;
mod summary;
mod takeover;
mod topology;
mod values;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

pub use address::{Address, Passwords};
use batch::{Batch, Waiter};
use health::ProbeState;
use index::Index;
use job::{AFTERMATH, Job};
use ledgers::LedgerQueue;
use levee::wire::report::Reset;
use levee::wire::{Failure, Item, ItemResult};
use levee::{Millis, Timestamp};
use sets::Sets;
use summary::SummarySync;
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::time::Duration;
use topology::Topology;

use super::{Backend, BoxFuture, Health, LedgerScan, RecordSet, SetEdit, SetWrite, system_time};
use crate::deadline::Deadline;
use crate::directory::Resolution;
use crate::engine::ledger::Ledger;
use crate::engine::outbox::Listener;
use crate::engine::rules::Rules;
use crate::engine::store::Key;
use crate::engine::takeover::Takeover;
use crate::summary::ReplicaSummary;
use crate::{Budget, StoreError, locked};

struct Shared {
    topology: Topology,
    health: Mutex<ProbeState>,
    /// Whether a decision has needed the store since the last probe.
    was_used: AtomicBool,
    index: Index,
    ledgers: LedgerQueue,
    sets: Sets,
    /// Empty if no events are kept.
    event_listener: OnceLock<Arc<dyn Listener>>,
}

pub struct Redis {
    shared: Arc<Shared>,
    jobs: UnboundedSender<Vec<Job>>,
    budget: Arc<Budget>,
    summary_sync: SummarySync,
}

impl Shared {
    fn new(address: Address, index: Index, ledgers: LedgerQueue) -> Result<Shared, StoreError> {
        Ok(Shared {
            topology: Topology::new(address)?,
            health: Mutex::default(),
            was_used: AtomicBool::new(false),
            index,
            ledgers,
            sets: Sets::default(),
            event_listener: OnceLock::new(),
        })
    }

    /// Redis's time, or this machine's until Redis has first responded.
    fn now(&self) -> Timestamp {
        let since = |elapsed: Duration| Millis(elapsed.as_millis() as u64);
        let clock = locked(&self.health).clock;
        clock.map_or_else(system_time, |(time, read_at)| time + since(read_at.elapsed()))
    }
}

impl From<redis::RedisError> for StoreError {
    fn from(error: redis::RedisError) -> StoreError {
        StoreError::Redis(error.to_string())
    }
}

impl Redis {
    /// Connects to Redis. A refused login is an error. An unreachable server is not, since it may
    /// still be starting.
    pub async fn start(address: Address, budget: Arc<Budget>) -> Result<Redis, StoreError> {
        let (index, indexers) = Index::new(Arc::clone(&budget));
        let (ledgers, ledger_writer) = LedgerQueue::new();
        let shared = Arc::new(Shared::new(address, index, ledgers)?);
        match shared.examine().await {
            Err(error) if health::is_wrong_set_up(&error) => return Err(error.into()),
            result => shared.report(&result),
        }
        let (jobs, arrivals) = mpsc::unbounded_channel();
        let [dispatching, keeping] = [(); 2].map(|()| Arc::clone(&shared));
        tokio::spawn(async move { dispatch::dispatch(&dispatching, arrivals).await });
        tokio::spawn(async move { keeping.keep_up().await });
        tokio::spawn(ledger_writer.run(Arc::clone(&shared)));
        for indexer in indexers {
            tokio::spawn(indexer.run(Arc::clone(&shared)));
        }
        Ok(Redis { shared, jobs, budget, summary_sync: SummarySync::default() })
    }

    /// Queues a job for each item, and returns their results by the deadline.
    async fn run_jobs(
        &self,
        rules: &Rules,
        items: &[Item],
        resolutions: &[Resolution],
        deadline: Deadline,
    ) -> Vec<Result<ItemResult, Failure>> {
        self.shared.was_used.store(true, Ordering::Relaxed);
        self.shared.ledgers.keep_pace(deadline.for_requests()).await;
        let gives_up_at = deadline.for_call().max(deadline.for_requests() + AFTERMATH);
        let waiter = Waiter(Batch::new(rules.clone(), items.len(), gives_up_at.into()));
        let items = items.iter().cloned().zip(resolutions).enumerate();
        let jobs = items.filter_map(|(index, (item, resolution))| {
            Job::new(&waiter.0, index, item, *resolution)
        });
        let _ = self.jobs.send(jobs.collect());
        waiter.wait(deadline.for_requests().into()).await;
        // A late response is worth more than a failure, but one slow primary of a cluster must not
        // make the decisions of the others late.
        let (_, primaries) = self.writable();
        if !(primaries > 1 && waiter.has_counter_result()) {
            waiter.wait(deadline.for_call().into()).await;
        }
        waiter.respond()
    }

    /// How many primaries take writes, and how many there are.
    fn writable(&self) -> (usize, usize) {
        locked(&self.shared.health).writable
    }
}

impl Backend for Redis {
    fn decide<'a>(
        &'a self,
        rules: &'a Rules,
        items: &'a [Item],
        resolutions: &'a [Resolution],
        deadline: Deadline,
    ) -> BoxFuture<'a, Vec<Result<ItemResult, Failure>>> {
        Box::pin(self.run_jobs(rules, items, resolutions, deadline))
    }

    fn now(&self) -> Timestamp {
        self.shared.now()
    }

    fn health(&self) -> Health {
        match self.writable() {
            (0, _) => Health::Down("the store takes no writes".into()),
            (writable, all) if writable < all => {
                Health::Degraded(format!("{writable} of the store's {all} primaries take writes"))
            }
            _ => Health::Healthy,
        }
    }

    fn budget(&self) -> Arc<Budget> {
        Arc::clone(&self.budget)
    }

    fn counters_in_memory(&self) -> usize {
        0
    }

    /// Resets reach Redis as part of the traffic summary, so they need no saving of their own.
    fn save_reset(&self, _: Reset, _: Timestamp) {}

    fn saved_resets(&self) -> Vec<(Reset, Timestamp)> {
        Vec::new()
    }

    fn read_set<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Arc<RecordSet>, StoreError>> {
        Box::pin(self.shared.sets.read(&self.shared.topology, name))
    }

    fn write_set<'a>(
        &'a self,
        name: &'a str,
        old: Arc<RecordSet>,
        edit: SetEdit,
        now: Timestamp,
    ) -> BoxFuture<'a, Result<SetWrite, StoreError>> {
        Box::pin(async move {
            self.shared.sets.write(&self.shared.topology, name, &old, edit, now).await
        })
    }

    fn read_ledgers<'a>(
        &'a self,
        keys: &'a [Key],
    ) -> BoxFuture<'a, Result<Vec<(Key, Ledger)>, StoreError>> {
        Box::pin(async move {
            // What could not be stored may be for other ledgers, on a primary that these do not need.
            let _ = self.shared.ledgers.settle().await;
            ledgers::read(&self.shared.topology, keys).await
        })
    }

    fn scan_ledgers(&self) -> Box<dyn LedgerScan + '_> {
        Box::new(ledgers::Scan::new(&self.shared.topology))
    }

    fn take_over<'a>(&'a self, takeover: &'a Takeover) -> BoxFuture<'a, Result<usize, StoreError>> {
        Box::pin(self.take_over_all(takeover))
    }

    fn settle_ledgers(&self) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(self.shared.ledgers.settle())
    }

    fn keep_events(&self, listener: Arc<dyn Listener>) {
        let _ = self.shared.event_listener.set(listener);
    }

    fn publish_summary<'a>(
        &'a self,
        summary: &'a ReplicaSummary,
        digest: u64,
    ) -> BoxFuture<'a, ()> {
        Box::pin(self.summary_sync.publish(&self.shared.topology, summary, digest))
    }

    fn refresh_summary<'a>(&'a self, summary: &'a ReplicaSummary) -> BoxFuture<'a, ()> {
        Box::pin(self.summary_sync.refresh(&self.shared.topology, summary))
    }

    /// Redis expires keys itself.
    fn keep_up(&self, _: Timestamp) {}

    /// Every change to a counter was in Redis before its call got a response.
    fn close(&self) -> Result<(), StoreError> {
        Ok(())
    }
}
