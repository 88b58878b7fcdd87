//! A [`CounterStore`] in a proxy's shared data: a fixed set of values, each packed with counters.
//!
//! Shared data can neither delete nor expire a key, so a key for each client would leak.

mod bucket;
mod header;
mod identities;
mod unshared;

use core::hash::Hasher;

use bucket::{Bucket, Slot};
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

/// 22 bytes, the most that Envoy's strings hold without an allocation of their own.
type SharedKey = [u8; 22];

pub struct Table<D> {
    shared: D,
    /// The format and a hash of the table's name.
    prefix: String,
    /// The prefix, and room for a bucket's number.
    blank_key: SharedKey,
    header: Header,
}

/// The bucket that a counter was loaded from, which is written back whole.
pub struct LoadedBucket {
    key: SharedKey,
    bucket: Bucket,
    version: Option<u32>,
    fingerprint: u64,
}

impl<D: SharedData> Table<D> {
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
        Some(Table { shared, prefix, blank_key, header })
    }

    fn topic_key(&self, topic: &str) -> String {
        format!("{}#{topic}", self.prefix)
    }

    /// The key of a counter's bucket, in a table of so many buckets. Each partition spells the
    /// bucket's number with 16 characters of its own.
    fn key(&self, id: CounterId, buckets: u64) -> SharedKey {
        let zero = match id.partition {
            Partition::Anonymous => b'a',
            Partition::Accounts => b'A',
            Partition::Identities => b'0',
            Partition::AnonymousValues => b' ',
            Partition::AccountValues => b'Q',
        };
        let bucket = id.place % buckets.max(1);
        let mut key = self.blank_key;
        for (place, digit) in key.iter_mut().rev().take(5).enumerate() {
            *digit = zero + ((bucket >> (4 * place)) & 0xf) as u8;
        }
        key
    }
}

impl<D: SharedData> CounterStore for Table<D> {
    type Version = LoadedBucket;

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
    ) -> (StoredCounter, LoadedBucket) {
        let key = self.key(id, self.header.buckets);
        let (stored, version) = self.shared.get(&key);
        let bucket = Bucket::new(stored);
        let mut slot = bucket.find(id.fingerprint).unwrap_or_default();
        // After `slots` changes, a counter's latest state may still lie where an older size put it.
        for size in &self.header.former_sizes {
            if now - size.until < lifetime()
                && let (stored, _) = self.shared.get(&self.key(id, size.buckets))
                && let Some(moved) = Bucket::new(stored).find(id.fingerprint)
                && (moved.usage.at, moved.usage.amount) > (slot.usage.at, slot.usage.amount)
                && (slot.usage.amount == 0 || !moved.usage.at.is_before_clock_step(now))
            {
                slot = moved;
            }
        }
        let counter = StoredCounter { usage: slot.usage, expiry: slot.expiry(), rank: slot.rank };
        (counter, LoadedBucket { key, bucket, version, fingerprint: id.fingerprint })
    }

    fn swap(&self, mut loaded: LoadedBucket, counter: StoredCounter, now: Timestamp) -> CasResult {
        let StoredCounter { usage, expiry, rank } = counter;
        let slot =
            Slot { fingerprint: loaded.fingerprint, usage, lifetime: expiry - usage.at, rank };
        let has_evicted = loaded.bucket.put(slot, now);
        if !self.shared.swap(&loaded.key, loaded.bucket.bytes(), loaded.version) {
            CasResult::Conflict
        } else if has_evicted {
            CasResult::StoredByEviction
        } else {
            CasResult::Stored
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
            let key = |place| {
                self.key(CounterId { partition, place, fingerprint: 0 }, self.header.buckets)
            };
            (0..sampled).map(|place| Bucket::new(self.shared.get(&key(place)).0).live(now)).sum()
        };
        let fuller = live(Partition::Anonymous).max(live(Partition::Accounts));
        (100 * fuller / (bucket::SLOTS * sampled.max(1) as usize)) as u32
    }

    /// A keyed hash, which gives nothing of the table's secret away.
    fn proxy_id(&self) -> u64 {
        self.id_of(Partition::Identities, 0, b"id").place
    }
}

/// A value that is missing, or of another length, reads as zeros.
fn or_blank(stored: Vec<u8>, length: usize) -> Vec<u8> {
    if stored.len() == length { stored } else { vec![0; length] }
}
