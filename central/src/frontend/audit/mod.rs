//! The audit log: who changed what, when and why.
//!
//! It is a set of records in the store, so replicas share it. An entry first waits in memory, so that
//! a change never fails because its entry cannot be stored yet.

mod entry;

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use entry::Stored;
pub use entry::{AuditEntry, Change, checked_reason};
use levee::{Millis, Timestamp};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::backend::{Backend, RecordSet, SetEdit, SetRecord, change_set};
use crate::throttle::Throttle;
use crate::{StoreError, locked};

const SET_NAME: &str = "audit";
/// Redis writes the whole set for each change. At this size, that is usually about 100 KB.
const MAX_ENTRIES: usize = 1_000;
const KEPT_FOR: Millis = Millis(366 * Millis::DAY.0);
/// Replicas that report the same save within this time share one entry. Kubernetes can take a few
/// minutes to bring a ConfigMap to every pod.
const SAME_SAVE_WITHIN: Millis = Millis(10 * 60_000);
/// The name in the entries for saved files, since the limiter cannot tell who saved one.
const BY_FILE: &str = "file";
/// An id is the entry's time, followed by this many random bits that keep replicas' ids apart.
const RANDOM_ID_BITS: u32 = 20;
const SAVE_TIMEOUT: Duration = Duration::from_secs(3);
const BETWEEN_ATTEMPTS: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct AuditPage {
    pub total: usize,
    /// Newest first.
    pub entries: Vec<AuditEntry>,
}

pub struct AuditLog {
    unsaved: Mutex<Queue>,
    added: Notify,
    /// Locked for the whole of a write to the store, so that entries are written once and in order.
    reloads: tokio::sync::Mutex<ReloadsSeen>,
    failure_log: Throttle,
}

#[derive(Default)]
struct Queue {
    entries: VecDeque<Unsaved>,
    last_id: u64,
}

#[derive(Clone)]
struct Unsaved {
    id: u64,
    entry: AuditEntry,
    /// Whether it is about a saved file, which other replicas may report too.
    is_reload: bool,
}

/// How far this replica has followed the log's entries for each file. An entry up to there is about
/// an earlier save, even if it reads the same as a new one.
#[derive(Clone)]
struct ReloadsSeen {
    at_start: u64,
    last_ids: HashMap<String, u64>,
}

impl AuditLog {
    pub fn new(now: Timestamp) -> AuditLog {
        let reloads = ReloadsSeen { at_start: first_id_at(now), last_ids: HashMap::new() };
        AuditLog {
            unsaved: Mutex::default(),
            added: Notify::new(),
            reloads: reloads.into(),
            failure_log: Throttle::default(),
        }
    }

    pub fn add(&self, by: &str, change: Change, now: Timestamp) {
        self.enqueue(AuditEntry::new(now, by, change), false);
    }

    /// Adds an entry for a saved file, unless another replica has added one for the same save.
    pub fn add_reload(&self, change: Change, now: Timestamp) {
        self.enqueue(AuditEntry::new(now, BY_FILE, change), true);
    }

    fn enqueue(&self, entry: AuditEntry, is_reload: bool) {
        log::info!("{entry}");
        let mut queue = locked(&self.unsaved);
        let id = first_id_at(Timestamp(entry.at)) + rand::random_range(0..1 << RANDOM_ID_BITS);
        let id = id.max(queue.last_id + 1);
        queue.last_id = id;
        if queue.entries.len() == MAX_ENTRIES {
            queue.entries.pop_front();
        }
        queue.entries.push_back(Unsaved { id, entry, is_reload });
        self.added.notify_one();
    }

    /// Stores each entry as soon as the store takes it. It never returns.
    pub async fn keep_saving(&self, backend: &dyn Backend) {
        loop {
            self.added.notified().await;
            self.save(backend).await;
            if !locked(&self.unsaved).entries.is_empty() {
                tokio::time::sleep(BETWEEN_ATTEMPTS).await;
                self.added.notify_one();
            }
        }
    }

    /// Stores the entries that are waiting. If that fails, they go on waiting.
    pub async fn save(&self, backend: &dyn Backend) {
        let problem = match tokio::time::timeout(SAVE_TIMEOUT, self.write(backend)).await {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the store did not answer".into(),
        };
        if self.failure_log.is_due() {
            log::warn!("cannot store the audit log, so its new entries wait in memory: {problem}");
        }
    }

    async fn write(&self, backend: &dyn Backend) -> Result<(), StoreError> {
        let mut reloads = self.reloads.lock().await;
        let waiting = locked(&self.unsaved).entries.clone();
        let Some(last_id) = waiting.back().map(|last| last.id) else { return Ok(()) };
        let now = backend.now();
        let planned =
            |set: &RecordSet| Ok::<_, StoreError>(plan(set, &waiting, reloads.clone(), now));
        let (_, seen) = change_set(backend, SET_NAME, now, planned).await?;
        *reloads = seen;
        locked(&self.unsaved).entries.retain(|unsaved| unsaved.id > last_id);
        Ok(())
    }

    pub async fn page(
        &self,
        backend: &dyn Backend,
        offset: usize,
        limit: usize,
    ) -> Result<AuditPage, StoreError> {
        self.save(backend).await;
        let set = backend.read_set(SET_NAME).await?;
        let all: Vec<AuditEntry> = set.live(backend.now()).rev().filter_map(read).collect();
        let total = all.len();
        Ok(AuditPage { total, entries: all.into_iter().skip(offset).take(limit).collect() })
    }
}

/// The edit that adds the waiting entries to the set, and drops the oldest to make room. An entry
/// keeps its id, so it is not doubled if it is written again after an unconfirmed write.
fn plan(
    set: &RecordSet,
    waiting: &VecDeque<Unsaved>,
    mut reloads: ReloadsSeen,
    now: Timestamp,
) -> (SetEdit, ReloadsSeen) {
    let mut put = Vec::new();
    for Unsaved { id, entry, is_reload } in waiting {
        if *is_reload {
            let same_save = reloads.find_same_save(set, entry, now);
            reloads.last_ids.insert(entry.change.target.clone(), same_save.unwrap_or(*id));
            if same_save.is_some() {
                continue;
            }
        }
        if set.get(*id, now).is_none() {
            put.push(SetRecord::new(*id, now + KEPT_FOR, &Stored::from(entry.clone())));
        }
    }
    let remove = set.live(now).rev().skip(MAX_ENTRIES - put.len()).map(|record| record.id);
    (SetEdit { remove: remove.collect(), put }, reloads)
}

impl ReloadsSeen {
    /// The id of the entry that another replica made for the same save as `new`.
    fn find_same_save(&self, set: &RecordSet, new: &AuditEntry, now: Timestamp) -> Option<u64> {
        let last_id = *self.last_ids.get(&new.change.target).unwrap_or(&self.at_start);
        let is_same = |old: AuditEntry| {
            old.at.abs_diff(new.at) <= SAME_SAVE_WITHIN.0 && old.change == new.change
        };
        let mut unseen = set.live(now).filter(|record| record.id > last_id);
        unseen.find(|record| read(record).is_some_and(is_same)).map(|record| record.id)
    }
}

fn first_id_at(time: Timestamp) -> u64 {
    time.0 << RANDOM_ID_BITS
}

/// `None` for an entry in a later release's format, which is kept but not listed.
fn read(record: &SetRecord) -> Option<AuditEntry> {
    record.content::<Stored>().map(AuditEntry::from)
}
