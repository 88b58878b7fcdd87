//! Usage under `sync_every` that has been sent to the limiter, until the limiter confirms it.
//!
//! Each sum has a number, by which the limiter knows a second copy. So one whose call was lost can be
//! sent again, which no other charge can.

use alloc::collections::{BTreeMap, VecDeque};

use super::unreported::Unreported;
use crate::account::Subject;
use crate::time::Timestamp;
use crate::wire::{Failure, Item, Purpose, RESENT_FOR, Sequence};

/// With this many unconfirmed, further usage stays where it is added up, and so takes no more room.
const MAX_OPEN: usize = 32_768;

/// The counter's subject and the number. The open numbers of one counter lie together in this order.
type Id = (Subject, u64);

struct Sent {
    usage: Unreported,
    first_sent_at: Timestamp,
    /// Whether any attempt may have been carried out.
    may_be_counted: bool,
}

#[derive(Default)]
pub struct Syncs {
    open: BTreeMap<Id, Sent>,
    /// Those whose last attempt has failed, until retries are next made due.
    failed: VecDeque<Id>,
    due: VecDeque<Id>,
    last_number: u64,
    dropped: u64,
}

impl Syncs {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.open.len() < MAX_OPEN
    }

    /// How many sums have been given up since this was last asked.
    pub fn take_dropped(&mut self) -> u64 {
        core::mem::take(&mut self.dropped)
    }

    /// Gives usage a number, and returns the item for it. `subject` is that of its counter.
    pub fn open(&mut self, subject: Subject, usage: Unreported, now: Timestamp) -> Item {
        self.last_number += 1;
        let id = (subject, self.last_number);
        self.open.insert(id, Sent { usage, first_sent_at: now, may_be_counted: false });
        self.item(id, usage, now)
    }

    /// Takes the result of an attempt. Returns the usage if the limiter is sure not to have counted it,
    /// so that it can join later usage.
    pub fn close(&mut self, id: Id, failure: Option<Failure>) -> Option<Unreported> {
        let mut sent = self.open.remove(&id)?;
        sent.may_be_counted |= failure? == Failure::Unconfirmed;
        if !sent.may_be_counted {
            return Some(sent.usage);
        }
        self.open.insert(id, sent);
        self.failed.push_back(id);
        None
    }

    pub fn make_retries_due(&mut self) {
        self.due.append(&mut self.failed);
    }

    /// The next item to send again. Usage whose number the limiter may have forgotten is dropped,
    /// because nothing is ever charged twice.
    pub fn pop_due(&mut self, now: Timestamp) -> Option<Item> {
        while let Some(id) = self.due.pop_front() {
            match self.open.get(&id) {
                Some(sent) if now - sent.first_sent_at < RESENT_FOR => {
                    return Some(self.item(id, sent.usage, now));
                }
                _ => self.dropped += u64::from(self.open.remove(&id).is_some()),
            }
        }
        None
    }

    fn item(&self, (subject, number): Id, usage: Unreported, now: Timestamp) -> Item {
        let oldest_open = self.open.range((subject, 0)..).next().map_or(number, |(id, _)| id.1);
        let purpose = Purpose::Sync(now - usage.spent_at, Sequence { number, oldest_open });
        usage.counter.item(purpose, usage.units)
    }
}
