//! Refunds, renewals and freed permits, which the limiter should hear of and no request waits for.

use alloc::collections::VecDeque;

use crate::wire::{Item, LOOKUP_TIMEOUT, Purpose};
use crate::{Config, Millis, Timestamp};

/// The entries that one worker keeps. That is two refunds for each request of the largest burst, in about 10 MB.
const MAX_ENTRIES: usize = 50_000;
/// A lease that is still in use asks again after this long.
const RENEWAL_LASTS: Millis = Millis::SECOND;

/// An item, and the time after which it would change nothing.
pub struct Entry {
    pub item: Item,
    pub expires_at: Timestamp,
}

impl Entry {
    pub fn new(item: Item, config: &Config, now: Timestamp) -> Entry {
        let policy = item.hits.first().and_then(|hit| config.policies.get(hit.policy));
        let lasts = match (item.purpose, policy.and_then(|policy| policy.shape())) {
            (Purpose::Refund(_) | Purpose::EndLease { .. }, Some(rule)) => rule.memory(),
            (Purpose::Permits, Some(rule)) => rule.window.length(),
            (Purpose::Pause(length), _) => length,
            _ if item.hits.is_empty() => LOOKUP_TIMEOUT.times(2),
            _ => RENEWAL_LASTS,
        };
        Entry { item, expires_at: now + lasts }
    }
}

#[derive(Default)]
pub struct Outbox {
    due: VecDeque<Entry>,
    /// Entries that failed wait here, so that they hold up no others.
    retry_queue: VecDeque<Entry>,
    dropped_refunds: u64,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.due.is_empty() && self.retry_queue.is_empty()
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn push(&mut self, entry: Entry) {
        if self.has_room_for(&entry) {
            self.due.push_back(entry);
        }
    }

    /// Keeps an entry until retries are next made due.
    pub fn retry_later(&mut self, entry: Entry) {
        if self.has_room_for(&entry) {
            self.retry_queue.push_back(entry);
        }
    }

    /// Makes the entries that failed due again, and drops all that have expired.
    pub fn make_retries_due(&mut self, now: Timestamp) {
        self.due.append(&mut self.retry_queue);
        self.due.retain(|entry| entry.expires_at > now);
    }

    /// The oldest entry that is due and has not expired.
    pub fn pop(&mut self, now: Timestamp) -> Option<Entry> {
        let mut entry =
            core::iter::from_fn(|| self.due.pop_front()).find(|entry| entry.expires_at > now)?;
        if let Purpose::Pause(left) = &mut entry.item.purpose {
            // A clock that has stepped back must not make a pause longer than the origin asked for.
            *left = (*left).min(entry.expires_at - now);
        }
        Some(entry)
    }

    /// How many refunds have found no room since this was last asked.
    pub fn take_dropped_refunds(&mut self) -> u64 {
        core::mem::take(&mut self.dropped_refunds)
    }

    fn has_room_for(&mut self, entry: &Entry) -> bool {
        let has_room = self.due.len() + self.retry_queue.len() < MAX_ENTRIES;
        if !has_room && entry.item.purpose.refunded().is_some() {
            self.dropped_refunds += 1;
        }
        has_room
    }
}
