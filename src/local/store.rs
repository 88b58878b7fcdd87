//! What the local limiter needs of the memory that a proxy's workers share.

use crate::account::{Identity, KeyHash};
use crate::algorithm::{Meter, Usage};
use crate::algorithm::{Units, fraction_of};
use crate::config::Action;
use crate::prelude::*;
use crate::time::{Millis, Timestamp};

/// Counters that every worker of one proxy can load and swap. A store has a fixed size, and makes
/// room by dropping the counter with the lowest [`Rank`].
pub trait CounterStore {
    /// What [`swap`](CounterStore::swap) needs in order to notice another worker's write.
    type Version;

    /// Names one subject's counter under one policy, with a hash that clients cannot predict.
    fn id_of(&self, partition: Partition, policy_identity: u64, subject: &[u8]) -> CounterId;

    /// A counter that is not stored loads as the default. `lifetime` gives the longest that such a
    /// counter can last, which a store needs only after it has changed its size.
    fn load(
        &self,
        id: CounterId,
        lifetime: impl Fn() -> Millis,
        now: Timestamp,
    ) -> (StoredCounter, Self::Version);

    /// Stores a counter unless another worker has written since it was loaded.
    fn swap(&self, version: Self::Version, counter: StoredCounter, now: Timestamp) -> CasResult;

    /// Whose key this was when the limiter last said so to any worker.
    fn last_identity(&self, key: &KeyHash) -> Option<Identity>;

    fn remember_identity(&self, key: &KeyHash, identity: Identity, now: Timestamp);

    /// True for only the first worker that asks about `topic` with this `token`.
    fn is_first(&self, topic: &str, token: u64) -> bool;

    /// Leaves a value for every worker to read, in the place of the last one on this topic.
    fn publish(&self, topic: &str, value: &[u8]) {
        self.revise(topic, &mut |_| value.into());
    }

    /// Replaces a topic's value with what `change` makes of it. That runs again if another worker writes first.
    fn revise(&self, topic: &str, change: &mut dyn FnMut(&[u8]) -> Vec<u8>);

    /// Empty if nothing has been published on this topic.
    fn published(&self, topic: &str) -> Vec<u8>;

    /// An estimate of how full the fuller partition of counters is.
    fn percent_used(&self, now: Timestamp) -> u32;

    /// The same for all workers of a proxy, and different for every other proxy.
    fn proxy_id(&self) -> u64;
}

/// Each partition has room of its own, so that a flood of anonymous clients cannot evict an account.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Partition {
    /// Counters that any client can create.
    #[default]
    Anonymous,
    /// Counters of callers with a valid key or token.
    Accounts,
    /// Holds no counters, but the account that each valid key last had.
    Identities,
    /// The values that counters of `count.distinct` have been charged for. One counter can have a
    /// thousand, so they would soon push out the counters themselves.
    AnonymousValues,
    AccountValues,
}

impl Partition {
    pub const COUNT: usize = Partition::AccountValues as usize + 1;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CounterId {
    pub partition: Partition,
    /// Decides where in the store the counter goes.
    pub place: u64,
    /// Tells it from the other counters there.
    pub fingerprint: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StoredCounter {
    pub usage: Usage,
    /// From then on it is the same as a counter that was never used.
    pub expiry: Timestamp,
    pub rank: Rank,
}

impl StoredCounter {
    /// An entry that only records that something happened, and that is evicted last.
    pub fn flag(now: Timestamp, lasts: Millis) -> StoredCounter {
        StoredCounter {
            usage: Usage { at: now, amount: 1 },
            expiry: now + lasts,
            rank: Rank::BLOCKED,
        }
    }

    pub fn of(meter: &Meter, action: Action) -> StoredCounter {
        let rank = if meter.rule().holds_permits() {
            Rank::HELD
        } else {
            Rank::of_share(meter.used(), meter.rule().capacity())
        };
        StoredCounter { usage: meter.usage(), expiry: meter.expiry(), rank: rank.under(action) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CasResult {
    Stored,
    /// It was stored in the place of a counter that had not expired.
    StoredByEviction,
    /// Another worker wrote first, and nothing was stored.
    Conflict,
}

/// How much is lost if a live counter is evicted. The lowest goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(pub(super) u16);

impl Rank {
    const FULL: u16 = 0x3fff;
    /// Above any share, since at a limit of 1 every throwaway address is at 100% too.
    pub const REFUSED: Rank = Rank(0x8000);
    /// Evicting these would free permits that requests still hold.
    pub const HELD: Rank = Rank(0x8001);
    pub const BLOCKED: Rank = Rank(0x8002);

    /// By the share of its capacity that a counter has used, and among full ones by their units.
    pub fn of_share(used: u64, capacity: Units) -> Rank {
        let capacity = capacity.max(1);
        let full = u64::from(Rank::FULL);
        if used < capacity {
            Rank(fraction_of(full, used, capacity) as u16)
        } else {
            Rank((full + used.min(full)) as u16)
        }
    }

    /// A policy in shadow must not push out the counters of one that is enforced.
    pub fn under(self, action: Action) -> Rank {
        if action == Action::Shadow { Rank(self.0 >> 8) } else { self }
    }
}
