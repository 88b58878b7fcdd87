//! A [`CounterStore`] of a fixed set of buckets, each packed with counters.
//!
//! Shared data can neither delete nor expire a key, so a key for each client would leak.

mod bucket;
mod buckets;
mod header;
mod identities;
mod unshared;

use core::hash::Hasher;

use bucket::Slot;
pub use bucket::{BUCKET_BYTES, Bucket};
pub use buckets::{Buckets, MAX_BUCKETS};
use buckets::{InSharedData, SharedKey};
use header::Header;
use siphasher::sip128::{Hasher128, SipHasher13};
pub use unshared::Unshared;

use super::{CasResult, CounterId, CounterStore, Partition, SWAP_ATTEMPTS, StoredCounter};
use crate::account::{Identity, KeyHash};
use crate::hash::stable_hash;
use crate::prelude::*;
use crate::time::{Millis, Timestamp};

/// The hash fills all buckets alike, so a few of them tell how full the table is.
const SAMPLED_BUCKETS: u64 = 8;

/// The version of the keys and values in shared data. Modules of different versions that meet in
/// one proxy keep apart.
const FORMAT: &str = "lv1";

/// A map that all workers share, with compare-and-swap.
pub trait SharedData {
    /// The value and its version. A missing key has an empty value and no version.
    fn get(&self, key: &[u8]) -> (Vec<u8>, Option<u32>);
    /// Writes `value` unless the key has changed since `get` gave `version`.
    fn swap(&self, key: &[u8], value: &[u8], version: Option<u32>) -> bool;
}

pub struct Table<D, B = InSharedData<D>> {
    shared: D,
    buckets: B,
    /// The format and a hash of the table's name.
    prefix: String,
    /// The prefix, and room for a bucket's number.
    blank_key: SharedKey,
    header: Header,
}

/// The bucket that a counter was loaded from.
pub struct LoadedBucket<L> {
    loaded: L,
    fingerprint: u64,
}

impl<D: SharedData + Clone> Table<D> {
    /// Joins the table of this name, or starts it with `secret`. `None` if shared data takes no writes.
    pub fn open(
        shared: D,
        name: &[u8],
        slots: u32,
        secret: [u8; 16],
        now: Timestamp,
    ) -> Option<Table<D>> {
        let prefix = format!("{FORMAT}:{:012x}:", stable_hash(&[name]) >> 16);
        let buckets = u64::from(slots).div_ceil(bucket::SLOTS as u64);
        let proposed = Header { secret, buckets, former_sizes: Vec::new() };
        let header = Header::agree(&shared, prefix.as_bytes(), proposed, now)?;
        let blank_key = format!("{prefix}.....").into_bytes().try_into().ok()?;
        let buckets = InSharedData::new(shared.clone(), blank_key);
        Some(Table { shared, buckets, prefix, blank_key, header })
    }

    /// The same table with its counters in `buckets`, which must be those of all its workers.
    pub fn with_buckets<B>(self, buckets: B) -> Table<D, B> {
        let Table { shared, prefix, blank_key, header, .. } = self;
        Table { shared, buckets, prefix, blank_key, header }
    }
}

impl<D, B: Buckets> Table<D, B> {
    fn topic_key(&self, topic: &str) -> String {
        format!("{}#{topic}", self.prefix)
    }

    /// Looks for a counter where a table of so many buckets has it.
    fn find(&self, id: CounterId, buckets: u64) -> (Option<Slot>, B::Loaded) {
        let number = id.place % buckets.max(1);
        self.buckets.read(id.partition, number, |own| bucket::find(own, id.fingerprint))
    }
}

impl<D: SharedData, B: Buckets> CounterStore for Table<D, B> {
    type Version = LoadedBucket<B::Loaded>;

    fn id_of(&self, partition: Partition, policy_identity: u64, subject: &[u8]) -> CounterId {
        let mut hasher = SipHasher13::new_with_key(&self.header.secret);
        hasher.write_u64(policy_identity);
        hasher.write(subject);
        let hash = hasher.finish128();
        CounterId { partition, place: hash.h1, fingerprint: Slot::fingerprint_from(hash.h2) }
    }

    fn load(
        &self,
        id: CounterId,
        lifetime: impl Fn() -> Millis,
        now: Timestamp,
    ) -> (StoredCounter, Self::Version) {
        let (slot, loaded) = self.find(id, self.header.buckets);
        let mut slot = slot.unwrap_or_default();
        // After `slots` changes, a counter's latest state may still lie where an older size put it.
        for size in &self.header.former_sizes {
            if now - size.until < lifetime()
                && let (Some(moved), _) = self.find(id, size.buckets)
                && (moved.usage.at, moved.usage.amount) > (slot.usage.at, slot.usage.amount)
                && (slot.usage.amount == 0 || !moved.usage.at.is_before_clock_step(now))
            {
                slot = moved;
            }
        }
        let counter = StoredCounter { usage: slot.usage, expiry: slot.expiry(), rank: slot.rank };
        (counter, LoadedBucket { loaded, fingerprint: id.fingerprint })
    }

    fn swap(&self, version: Self::Version, counter: StoredCounter, now: Timestamp) -> CasResult {
        let StoredCounter { usage, expiry, rank } = counter;
        let slot =
            Slot { fingerprint: version.fingerprint, usage, lifetime: expiry - usage.at, rank };
        match self.buckets.write(version.loaded, |own| bucket::put(own, slot, now)) {
            Some(true) => CasResult::StoredByEviction,
            Some(false) => CasResult::Stored,
            None => CasResult::Conflict,
        }
    }

    fn last_identity(&self, key: &KeyHash) -> Option<Identity> {
        self.read_identity(key)
    }

    fn remember_identity(&self, key: &KeyHash, identity: Identity, now: Timestamp) {
        self.write_identity(key, identity, now);
    }

    fn is_first(&self, topic: &str, token: u64) -> bool {
        let (key, token) = (self.topic_key(topic), token.to_le_bytes());
        for _ in 0..SWAP_ATTEMPTS {
            let (stored, version) = self.shared.get(key.as_bytes());
            if stored == token {
                return false;
            }
            if self.shared.swap(key.as_bytes(), &token, version) {
                return true;
            }
        }
        false
    }

    fn revise(&self, topic: &str, change: &mut dyn FnMut(&[u8]) -> Vec<u8>) {
        let key = self.topic_key(topic);
        for _ in 0..SWAP_ATTEMPTS {
            let (stored, version) = self.shared.get(key.as_bytes());
            if self.shared.swap(key.as_bytes(), &change(&stored), version) {
                return;
            }
        }
    }

    fn published(&self, topic: &str) -> Vec<u8> {
        self.shared.get(self.topic_key(topic).as_bytes()).0
    }

    fn percent_used(&self, now: Timestamp) -> u32 {
        let sampled = self.header.buckets.min(SAMPLED_BUCKETS);
        let live = |partition| -> usize {
            let live_in =
                |number| self.buckets.read(partition, number, |own| bucket::live(own, now)).0;
            (0..sampled).map(live_in).sum()
        };
        let fuller = live(Partition::Anonymous).max(live(Partition::Accounts));
        (100 * fuller / (bucket::SLOTS * sampled.max(1) as usize)) as u32
    }

    /// A keyed hash, which gives nothing of the table's secret away.
    fn proxy_id(&self) -> u64 {
        self.id_of(Partition::Identities, 0, b"id").place
    }
}
