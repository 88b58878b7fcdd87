//! The audit log: who changed what, when and why.

use std::collections::VecDeque;
use std::sync::Mutex;

use levee::Timestamp;
use serde::{Deserialize, Serialize};

use crate::locked;

const MAX_ENTRIES: usize = 1_000;

/// One thing that was done to a running limiter.
#[derive(Clone, Serialize, Deserialize)]
pub struct Change {
    /// Such as `reset`, `block`, `throttle`, `unblock`, `override` or `remove`.
    pub action: String,
    /// The account, address or file that it was done to.
    pub target: String,
    /// What changed, such as `30/1m for 1h`.
    pub details: String,
    pub reason: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    /// Unix milliseconds.
    pub at: u64,
    pub by: String,
    #[serde(flatten)]
    pub change: Change,
}

#[derive(Serialize, Deserialize)]
pub struct AuditPage {
    pub total: usize,
    /// Newest first.
    pub entries: Vec<Entry>,
}

#[derive(Default)]
pub struct AuditLog {
    entries: Mutex<VecDeque<Entry>>,
}

impl AuditLog {
    pub fn add(&self, by: &str, change: Change, now: Timestamp) {
        let mut entries = locked(&self.entries);
        entries.push_front(Entry { at: now.0, by: by.into(), change });
        entries.truncate(MAX_ENTRIES);
    }

    pub fn page(&self, offset: usize, limit: usize) -> AuditPage {
        let entries = locked(&self.entries);
        let page = entries.iter().skip(offset).take(limit);
        AuditPage { total: entries.len(), entries: page.cloned().collect() }
    }
}
