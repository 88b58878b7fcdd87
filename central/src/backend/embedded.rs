//! The backend of a single limiter: counters in memory, with a journal on disk if the store has one.

use std::future::{poll_fn, ready};
use std::sync::{Arc, Mutex};
use std::task::Poll;

use levee::account::AccountId;
use levee::wire::report::Reset;
use levee::wire::{Failure, Item, ItemResult};
use levee::{Timestamp, Usage};

use super::{
    Backend, BoxFuture, Health, LedgerPage, LedgerScan, RecordSet, SetEdit, SetWrite, system_time,
};
use crate::deadline::Deadline;
use crate::directory::Resolution;
use crate::engine::budget::Budget;
use crate::engine::ledger::Ledger;
use crate::engine::outbox::Listener;
use crate::engine::rules::Rules;
use crate::engine::store::{self, Key, Store, StoreError, Stored};
use crate::engine::takeover::Takeover;
use crate::engine::{Engine, Unwritten};
use crate::locked;
use crate::summary::{RESETS_LAST, ReplicaSummary};

/// The store keeps each reset as a counter of the account, under this made-up policy identity.
const RESETS: u64 = u64::from_le_bytes(*b"#resets#");

/// A scan copies this many ledgers each time that it holds the lock.
const PAGE: usize = 128;

pub struct Embedded {
    engine: Mutex<Engine>,
}

impl Embedded {
    pub fn new(store: Store) -> Embedded {
        Embedded { engine: Mutex::new(Engine::new(store)) }
    }

    /// Like [`Backend::decide`], but it takes the time as an argument and needs no runtime.
    pub fn decide_at(
        &self,
        rules: &Rules,
        items: &[Item],
        resolutions: &[Resolution],
        now: Timestamp,
    ) -> Vec<Result<ItemResult, Failure>> {
        let unwritten = locked(&self.engine).decide_all(rules, items, resolutions, now);
        self.flush(unwritten)
    }

    fn flush(&self, unwritten: Unwritten) -> Vec<Result<ItemResult, Failure>> {
        let is_written = !unwritten.needs_write() || locked(&self.engine).store().flush();
        unwritten.into_results(is_written)
    }
}

impl Backend for Embedded {
    fn decide<'a>(
        &'a self,
        rules: &'a Rules,
        items: &'a [Item],
        resolutions: &'a [Resolution],
        _deadline: Deadline,
    ) -> BoxFuture<'a, Vec<Result<ItemResult, Failure>>> {
        Box::pin(async move {
            let now = system_time();
            let unwritten = locked(&self.engine).decide_all(rules, items, resolutions, now);
            // The other calls that have arrived are decided first, so that one write serves them all.
            if unwritten.needs_write() {
                let_others_run().await;
            }
            self.flush(unwritten)
        })
    }

    fn now(&self) -> Timestamp {
        system_time()
    }

    /// A failing disk is never `Down`, because windows under an hour are decided without it.
    fn health(&self) -> Health {
        if locked(&self.engine).store().is_writable() {
            Health::Healthy
        } else {
            Health::Degraded("the store's disk takes no writes".into())
        }
    }

    fn budget(&self) -> Arc<Budget> {
        locked(&self.engine).store().budget()
    }

    fn counters_in_memory(&self) -> usize {
        locked(&self.engine).store().counters()
    }

    fn save_reset(&self, reset: Reset, now: Timestamp) {
        let key = Key { policy: RESETS, subject: reset.account.0 };
        let usage = Usage { at: now, amount: reset.number };
        let mut engine = locked(&self.engine);
        engine.store().put(key, Stored { usage, expiry: now + RESETS_LAST }, true);
        engine.store().flush();
    }

    fn saved_resets(&self) -> Vec<(Reset, Timestamp)> {
        let mut engine = locked(&self.engine);
        let saved = engine.store().meters_of(RESETS);
        saved
            .map(|(id, usage)| (Reset { number: usage.amount, account: AccountId(id) }, usage.at))
            .collect()
    }

    fn read_set<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Arc<RecordSet>, StoreError>> {
        Box::pin(ready(Ok(locked(&self.engine).store().set(name))))
    }

    fn write_set<'a>(
        &'a self,
        name: &'a str,
        old: Arc<RecordSet>,
        edit: SetEdit,
        _now: Timestamp,
    ) -> BoxFuture<'a, Result<SetWrite, StoreError>> {
        // A set that nobody else holds is changed in place, and not copied under the lock.
        let old_version = old.version();
        drop(old);
        Box::pin(ready(locked(&self.engine).store().write_set(name, old_version, edit)))
    }

    fn read_ledgers<'a>(
        &'a self,
        keys: &'a [Key],
    ) -> BoxFuture<'a, Result<Vec<(Key, Ledger)>, StoreError>> {
        let mut engine = locked(&self.engine);
        let found =
            keys.iter().filter_map(|key| Some((*key, engine.store().ledger(*key)?.clone())));
        Box::pin(ready(Ok(found.collect())))
    }

    fn scan_ledgers(&self) -> Box<dyn LedgerScan + '_> {
        Box::new(Scan { backend: self, next_shard: 0, keys: Vec::new() })
    }

    /// Call it before the first sweep, which drops the counters whose period ended while no limiter ran.
    fn take_over<'a>(&'a self, takeover: &'a Takeover) -> BoxFuture<'a, Result<usize, StoreError>> {
        let mut engine = locked(&self.engine);
        for (key, used_at) in engine.store().counters_without_ledger(|key| takeover.ledger_of(key))
        {
            if let Some((item, resolution)) = takeover.item(key, false) {
                // Only an item whose caller is unknown, or which changes a counter, can fail.
                let _ = engine.decide(takeover.rules, &item, resolution, used_at);
            }
        }
        engine.store().flush();
        Box::pin(ready(Ok(0)))
    }

    /// A ledger changes in the same step as its counter.
    fn settle_ledgers(&self) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(ready(Ok(())))
    }

    fn keep_events(&self, listener: Arc<dyn Listener>) {
        locked(&self.engine).store().keep_events(listener);
    }

    /// An embedded store has no other replicas.
    fn publish_summary<'a>(&'a self, _: &'a ReplicaSummary, _: u64) -> BoxFuture<'a, ()> {
        Box::pin(ready(()))
    }

    fn refresh_summary<'a>(&'a self, _: &'a ReplicaSummary) -> BoxFuture<'a, ()> {
        Box::pin(ready(()))
    }

    fn keep_up(&self, now: Timestamp) {
        locked(&self.engine).leases().sweep(now);
        store::keep_up(&|step| step(locked(&self.engine).store()), now);
    }

    /// Writes every counter to the journal, including those of windows under an hour.
    fn close(&self) -> Result<(), StoreError> {
        store::rewrite(&|step| step(locked(&self.engine).store()))
    }
}

/// A ledger never changes its shard, so going through each shard's keys finds it once.
struct Scan<'a> {
    backend: &'a Embedded,
    next_shard: usize,
    /// What is left of the shard before.
    keys: Vec<Key>,
}

impl LedgerScan for Scan<'_> {
    fn next_page(&mut self) -> BoxFuture<'_, Result<Option<LedgerPage>, StoreError>> {
        Box::pin(async move {
            if self.keys.is_empty() {
                let keys = locked(&self.backend.engine).store().ledger_keys(self.next_shard);
                let Some(keys) = keys else { return Ok(None) };
                (self.keys, self.next_shard) = (keys, self.next_shard + 1);
            }
            let page = self.keys.split_off(self.keys.len().saturating_sub(PAGE));
            self.backend.read_ledgers(&page).await.map(Some)
        })
    }
}

/// Lets the thread's other ready tasks run first. Unlike tokio's `yield_now`, it does not poll for I/O.
async fn let_others_run() {
    let mut has_waited = false;
    poll_fn(|context| {
        if has_waited {
            return Poll::Ready(());
        }
        has_waited = true;
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}
