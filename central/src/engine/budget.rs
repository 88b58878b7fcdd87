//! Limits how many counters clients can create, and sets the order of eviction for both backends.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use levee::algorithm::fraction_of;
use levee::{Millis, Timestamp, Units};
use serde::{Deserialize, Serialize};

use crate::locked;

const BETWEEN_WARNINGS: Millis = Millis::MINUTE;

/// The counters that share one budget, and so can evict each other. A counter that no client can
/// multiply, such as an account's own quota, is in no pool and is never evicted.
///
/// This is part of the journal's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Pool {
    /// Counters that anyone can create, such as one for each address or each value of a header.
    Anonymous,
    /// Counters that only accounts can create, but in any number, such as one for each account and header.
    Accounts,
    /// The histories of `reputation`, which last far longer than counters and must not crowd them out.
    Histories,
}

impl Pool {
    pub const ALL: [Pool; 3] = [Pool::Anonymous, Pool::Accounts, Pool::Histories];

    pub fn name(self) -> &'static str {
        match self {
            Pool::Anonymous => "anonymous",
            Pool::Accounts => "accounts",
            Pool::Histories => "histories",
        }
    }
}

/// How much a counter's client would gain if it were evicted. The lowest rank goes first.
///
/// This is part of both stores' formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rank(pub u16);

impl Rank {
    pub const UNUSED: Rank = Rank(0);
    /// The ranks below this one are the share of the limit that is used.
    pub const SPENT: Rank = Rank(60_000);
    pub const HOLDS_PERMITS: Rank = Rank(61_000);
    pub const BLOCKED: Rank = Rank(62_000);

    pub fn of_use(remaining: Units, capacity: Units) -> Rank {
        if remaining == 0 {
            return Rank::SPENT;
        }
        let used = capacity.saturating_sub(remaining);
        Rank(fraction_of(Rank::SPENT.0.into(), used, capacity.max(remaining)) as u16)
    }
}

/// What a store keeps beside a counter that may be evicted, as of the counter's last change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranking {
    pub pool: Pool,
    pub rank: Rank,
}

/// Sorts live counters into the order of eviction: by rank, then the soonest to expire, then the
/// longest unchanged.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct EvictionOrder {
    rank: Rank,
    expiry: Timestamp,
    changed_at: Timestamp,
}

impl EvictionOrder {
    /// A log's or a concurrency counter's expiry follows its last change, so it needs no `changed_at`.
    pub fn new(rank: Rank, expiry: Timestamp, changed_at: Option<Timestamp>) -> EvictionOrder {
        EvictionOrder { rank, expiry, changed_at: changed_at.unwrap_or(expiry) }
    }
}

/// The most counters that each pool may hold, and how many have been evicted to keep to that.
pub struct Budget {
    counters: usize,
    evictions: [AtomicU64; Pool::ALL.len()],
    warned_at: Mutex<Option<Timestamp>>,
}

impl Budget {
    pub const DEFAULT_COUNTERS: usize = 1_000_000;
    /// With fewer, ordinary traffic would evict a client's counter between two of its requests.
    pub const FEWEST_COUNTERS: usize = 10_000;

    pub fn new(counters: usize) -> Budget {
        Budget {
            counters: counters.max(Budget::FEWEST_COUNTERS),
            evictions: Default::default(),
            warned_at: Mutex::new(None),
        }
    }

    pub(crate) fn counters(&self) -> usize {
        self.counters
    }

    /// How many of the pool's counters have been evicted since this process started.
    pub fn evictions(&self, pool: Pool) -> u64 {
        self.evictions[pool as usize].load(Ordering::Relaxed)
    }

    pub(crate) fn note_evictions(&self, pool: Pool, count: usize, now: Timestamp) {
        if count == 0 {
            return;
        }
        self.evictions[pool as usize].fetch_add(count as u64, Ordering::Relaxed);
        let mut warned_at = locked(&self.warned_at);
        // Threads and servers report their times slightly out of order.
        if warned_at.is_some_and(|at| at.0.abs_diff(now.0) < BETWEEN_WARNINGS.0) {
            return;
        }
        *warned_at = Some(now);
        let creators = match pool {
            Pool::Anonymous => "anonymous clients",
            Pool::Accounts => "accounts, under keys with other parts,",
            Pool::Histories => "clients under policies with a reputation",
        };
        log::warn!(
            "{creators} are creating more counters than the budget of {} has room for, so the least used \
             are evicted and start again from zero. If this traffic is wanted, raise --max-anonymous-counters",
            self.counters
        );
    }
}
