//! The counters that the engine works on, in memory, with an optional journal on disk.
//!
//! The embedded backend keeps one store for good. The Redis backend fills a small one for each
//! round of swaps.

mod eviction;
mod journal;
mod ledgers;
mod record;
mod senders;
pub mod sets;
pub(crate) mod stored_time;
#[cfg(feature = "server")]
mod transfer;
mod upkeep;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eviction::Rankings;
use hashbrown::HashMap;
use journal::Journal;
use levee::account::Subject;
use levee::{Holders, Rule, SlidingLog, Timestamp, Usage};
pub(crate) use record::Record;
pub(crate) use senders::Sender;
use serde::{Deserialize, Serialize};
use sets::RecordSet;
pub use upkeep::{keep_up, rewrite};

use crate::engine::budget::{Budget, Pool};
use crate::engine::ledger::Ledger;
use crate::engine::outbox::Listener;

/// Growing, sweeping and copying go a shard at a time, so that none of them stalls decisions.
const SHARDS: usize = 256;
/// 2^64 divided by the golden ratio. Its bits are well mixed, so even a seed of 0 spreads keys evenly.
const WELL_MIXED: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key {
    /// The policy's identity.
    #[serde(with = "postcard::fixint::le")]
    pub policy: u64,
    pub subject: Subject,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Stored {
    pub usage: Usage,
    pub expiry: Timestamp,
}

#[derive(Default)]
struct Shard {
    meters: HashMap<Key, Stored>,
    /// Each with its expiry.
    logs: HashMap<Key, (SlidingLog, Timestamp)>,
    holders: HashMap<Key, (Holders, Timestamp)>,
    senders: HashMap<Key, Vec<Sender>>,
    rankings: Rankings,
    ledgers: HashMap<Key, Ledger>,
}

impl Shard {
    fn records(&self) -> impl Iterator<Item = Record> {
        let meters = self.meters.iter().map(|(key, stored)| Record::meter(*key, *stored));
        let logs = self.logs.iter().map(|(key, (log, expiry))| Record::log(*key, log, *expiry));
        let holders = self
            .holders
            .iter()
            .map(|(key, (holders, expiry))| Record::holders(*key, holders, *expiry));
        meters.chain(logs).chain(holders)
    }
}

/// Why a store cannot be used. A store that is refused is left unchanged.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the store {} is in use by another limiter; stop that one, or choose another --store", .0.display())]
    InUse(PathBuf),
    #[error("{} has format version {found}, and this release reads up to {}; run a newer Levee", path.display(), journal::VERSION)]
    Newer { path: PathBuf, found: u32 },
    #[error(
        "{} is damaged at byte {offset}, and was left as it is; restore it from a backup, or move it away to start with no usage",
        path.display()
    )]
    Damaged { path: PathBuf, offset: u64 },
    #[error("cannot use {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("there is no store in {}", .0.display())]
    Missing(PathBuf),
    #[error("cannot use the Redis store: {0}")]
    Redis(String),
    #[error("the Redis store did not confirm the change, which may or may not be stored: {0}")]
    Unconfirmed(String),
    #[error("the Redis user may not list keys; add +scan to its ACL")]
    MayNotScan,
    #[error("too many other changes were made at the same time; try again")]
    Contended,
}

pub struct Store {
    shards: Vec<Shard>,
    sets: BTreeMap<String, Arc<RecordSet>>,
    /// `None` if no events are kept.
    event_listener: Option<Arc<dyn Listener>>,
    /// `None` if nothing is written to disk.
    journal: Option<Journal>,
    /// A random number for this start: the epoch of counters that a restart may lose, and the seed
    /// for picking shards.
    run: u64,
    /// The epochs of counters that were loaded from Redis.
    epochs: HashMap<Key, u64>,
    next_to_sweep: usize,
    budget: Arc<Budget>,
    /// How many counters each pool has, over all shards.
    pool_sizes: [usize; Pool::ALL.len()],
}

impl Store {
    /// `random` must differ between starts.
    pub fn in_memory(random: u64) -> Store {
        Store::with_shards(SHARDS, random)
    }

    fn with_shards(shards: usize, random: u64) -> Store {
        Store {
            shards: (0..shards).map(|_| Shard::default()).collect(),
            sets: BTreeMap::new(),
            event_listener: None,
            epochs: HashMap::new(),
            journal: None,
            run: random,
            next_to_sweep: 0,
            budget: Arc::new(Budget::new(Budget::DEFAULT_COUNTERS)),
            pool_sizes: Default::default(),
        }
    }

    /// Opens the store in `folder`, or makes one.
    pub fn open(folder: &Path, random: u64) -> Result<Store, StoreError> {
        let mut store = Store::in_memory(random);
        store.journal = Some(Journal::open(folder, !random, |record| store.apply(record))?);
        Ok(store)
    }

    pub(crate) fn counters(&self) -> usize {
        self.shards
            .iter()
            .map(|shard| shard.meters.len() + shard.logs.len() + shard.holders.len())
            .sum()
    }

    /// A number that changes whenever the counter may have lost charges. A refund needs the epoch
    /// of its charge.
    pub(crate) fn epoch(&self, key: Key, is_durable: bool) -> u64 {
        let own = self.journal.as_ref().filter(|_| is_durable).map_or(self.run, Journal::id);
        self.epochs.get(&key).copied().unwrap_or(own)
    }

    pub(crate) fn get(&mut self, key: Key) -> Option<Stored> {
        self.shard(key).meters.get(&key).copied()
    }

    /// All meters of one policy. This scans the whole store.
    pub(crate) fn meters_of(&self, policy: u64) -> impl Iterator<Item = (Subject, Usage)> {
        let meters = self.shards.iter().flat_map(|shard| &shard.meters);
        meters
            .filter(move |(key, _)| key.policy == policy)
            .map(|(key, stored)| (key.subject, stored.usage))
    }

    pub(crate) fn put(&mut self, key: Key, stored: Stored, is_durable: bool) {
        self.record(Record::meter(key, stored), is_durable);
    }

    /// Empties a meter or a log, if there is one.
    pub(crate) fn clear(&mut self, key: Key, is_durable: bool, now: Timestamp) {
        if self.get(key).is_some() {
            self.put(key, Stored { usage: Usage { at: now, amount: 0 }, expiry: now }, is_durable);
        } else if self.shard(key).logs.contains_key(&key) {
            self.record(Record::log(key, &SlidingLog::default(), now), is_durable);
        }
    }

    pub(crate) fn aged_log(
        &mut self,
        key: Key,
        rule: &Rule,
        is_durable: bool,
        now: Timestamp,
    ) -> Option<&SlidingLog> {
        let (log, _) = self.shard(key).logs.get_mut(&key)?;
        if log.age(rule, now) {
            let moved = Record::log(key, log, now + rule.window.length());
            self.record(moved, is_durable);
        }
        self.shard(key).logs.get(&key).map(|(log, _)| log)
    }

    pub(crate) fn change_log(
        &mut self,
        key: Key,
        at: Timestamp,
        units: i64,
        expiry: Timestamp,
        is_durable: bool,
    ) {
        self.record(Record::LogChange { key, at, units, expiry }, is_durable);
    }

    /// Reads or changes a concurrency counter. Permits are not journaled one by one, because
    /// proxies renew those that are in use.
    pub(crate) fn with_holders<T>(
        &mut self,
        key: Key,
        rule: &Rule,
        act: impl FnOnce(&mut Holders) -> T,
    ) -> T {
        let all = &mut self.shard(key).holders;
        let (mut holders, _) = all.remove(&key).unwrap_or_default();
        let result = act(&mut holders);
        if let expiry @ Timestamp(1..) = holders.expiry(rule) {
            all.insert(key, (holders, expiry));
        }
        result
    }

    pub(crate) fn record_of(&mut self, key: Key) -> Option<Record> {
        let Shard { meters, logs, holders, .. } = self.shard(key);
        (meters.get(&key).map(|stored| Record::meter(key, *stored)))
            .or_else(|| logs.get(&key).map(|(log, expiry)| Record::log(key, log, *expiry)))
            .or_else(|| {
                holders.get(&key).map(|(holders, expiry)| Record::holders(key, holders, *expiry))
            })
    }

    /// Writes a counter's holders to the journal as they are.
    pub(crate) fn keep_holders(&mut self, key: Key, now: Timestamp) {
        let empty = || Record::holders(key, &Holders::default(), now);
        let record = self.record_of(key).unwrap_or_else(empty);
        self.record(record, true);
    }

    /// Hands every durable change to the operating system. Returns whether the disk takes them.
    pub(crate) fn flush(&mut self) -> bool {
        self.journal.as_mut().is_none_or(Journal::flush)
    }

    /// Whether the journal takes writes. After a failed write, this tries it again.
    pub(crate) fn is_writable(&mut self) -> bool {
        self.journal.as_mut().is_none_or(|journal| !journal.has_failed() || journal.flush())
    }

    pub(crate) fn unwritten_bytes(&self) -> usize {
        self.journal.as_ref().map_or(0, Journal::unwritten_bytes)
    }

    fn record(&mut self, record: Record, is_durable: bool) {
        if let Some(journal) = self.journal.as_mut().filter(|_| is_durable) {
            journal.append(&record);
        }
        self.apply(record);
    }

    fn apply(&mut self, record: Record) {
        match record {
            Record::Meter { key, at, amount, expiry } => {
                self.shard(key).meters.insert(key, Stored { usage: Usage { at, amount }, expiry });
            }
            Record::Log { key, entries, expiry } => {
                let mut log = SlidingLog::default();
                entries.into_iter().for_each(|(at, units)| log.change(Timestamp(at), units.into()));
                self.shard(key).logs.insert(key, (log, expiry));
            }
            Record::LogChange { key, at, units, expiry } => {
                let (log, expires) = self.shard(key).logs.entry(key).or_default();
                log.change(at, units);
                *expires = expiry;
            }
            Record::Holders { key, entries, expiry } => {
                let mut holders = Holders::default();
                entries.into_iter().for_each(|(holder, permits, at)| {
                    holders.set(holder, permits.into(), Timestamp(at))
                });
                self.shard(key).holders.insert(key, (holders, expiry));
            }
            Record::Ranking { key, ranking } => {
                self.set_ranking(key, ranking, true);
            }
            Record::Evicted { key } => {
                self.set_ranking(key, None, true);
                let shard = self.shard(key);
                shard.meters.remove(&key);
                shard.logs.remove(&key);
                shard.holders.remove(&key);
                shard.senders.remove(&key);
            }
            Record::Sender { key, sender } => self.set_sender(key, sender),
            Record::Ledger { key, ledger } => {
                self.shard(key).ledgers.insert(key, *ledger);
            }
            Record::LedgerFigures { key, figures } => {
                // In a rewritten journal this can come before the ledger, which then includes it.
                if let Some(ledger) = self.shard(key).ledgers.get_mut(&key) {
                    ledger.restore_latest_figures(figures);
                }
            }
            Record::Set { name, version, edit } => {
                Arc::make_mut(self.sets.entry(name).or_default()).apply(edit, version);
            }
        }
    }

    fn shard(&mut self, key: Key) -> &mut Shard {
        let index = self.shard_of(key);
        &mut self.shards[index]
    }

    /// A client can work out its subjects, so a secret multiplier keeps it from filling one shard.
    fn shard_of(&self, key: Key) -> usize {
        let subject = u128::from_le_bytes(key.subject) as u64;
        let hash = subject.wrapping_mul((self.run ^ WELL_MIXED) | 1);
        (hash >> 56) as usize % self.shards.len()
    }
}
