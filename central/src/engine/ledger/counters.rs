//! The counters that one account has under a policy whose key has more than the account. Their keys
//! are hashes, so without this list they could be neither shown nor reset.

use levee::account::Subject;
use levee::{Millis, Timestamp};
use serde::{Deserialize, Serialize};

use super::Changed;
use crate::engine::store::stored_time;

/// An account can create counters in any number, and its ledger is never evicted.
const MAX_LISTED: usize = 100;
/// A penalty's block can outlast its counter, and a reset should still find it.
const MARGIN: Millis = Millis::DAY;

/// The hash of the parts of a counter's key other than the account.
pub type CounterId = Subject;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CounterList {
    listed: Vec<Listed>,
    /// Until then the account may have counters for which the list had no room.
    #[serde(with = "stored_time")]
    incomplete_until: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Listed {
    id: CounterId,
    /// By then the counter is empty, unless it is used again.
    #[serde(with = "stored_time")]
    until: Timestamp,
}

impl CounterList {
    pub fn ids(&self) -> impl Iterator<Item = CounterId> {
        self.listed.iter().map(|listed| listed.id)
    }

    pub fn is_complete(&self, now: Timestamp) -> bool {
        self.incomplete_until <= now
    }

    pub fn contains(&self, id: CounterId) -> bool {
        self.ids().any(|own| own == id)
    }

    /// Whether no posting can have recorded what this counter holds.
    pub(super) fn is_surely_new(&self, id: CounterId, now: Timestamp) -> bool {
        self.is_complete(now) && !self.contains(id)
    }

    pub(super) fn expiry(&self) -> Timestamp {
        let last = self.listed.iter().map(|listed| listed.until + MARGIN).max();
        last.unwrap_or_default().max(self.incomplete_until)
    }

    pub(super) fn add(&mut self, id: CounterId, until: Timestamp, now: Timestamp) -> Changed {
        if let Some(listed) = self.listed.iter_mut().find(|listed| listed.id == id) {
            return extend(&mut listed.until, until);
        }
        if self.listed.len() >= MAX_LISTED {
            self.listed.retain(|listed| listed.until > now);
        }
        if self.listed.len() >= MAX_LISTED {
            return extend(&mut self.incomplete_until, until);
        }
        self.listed.push(Listed { id, until });
        Changed::More
    }

    pub(super) fn merge(&mut self, other: &CounterList, now: Timestamp) {
        for listed in other.listed.iter().filter(|listed| listed.until + MARGIN > now) {
            self.add(listed.id, listed.until, now);
        }
        extend(&mut self.incomplete_until, other.incomplete_until);
    }
}

fn extend(time: &mut Timestamp, until: Timestamp) -> Changed {
    if *time >= until {
        return Changed::Nothing;
    }
    *time = until;
    Changed::More
}
