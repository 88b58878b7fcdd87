//! Where a table's buckets are kept. That is a proxy's shared data, unless the host has real shared memory.

use super::SharedData;
use super::bucket::{BUCKET_BYTES, Bucket};
use crate::local::Partition;
use crate::prelude::*;

/// A partition has at most this many buckets, because a key has five hexadecimal digits for the number.
pub const MAX_BUCKETS: usize = 1 << 20;

/// Buckets that all workers share, with compare-and-swap. One that was never written is all zeros.
pub trait Buckets {
    /// What a write needs of the read before it.
    type Loaded;

    fn read<T>(
        &self,
        partition: Partition,
        number: u64,
        read: impl FnOnce(&Bucket) -> T,
    ) -> (T, Self::Loaded);

    /// `None` if another worker has written the bucket since it was read.
    fn write<T>(&self, loaded: Self::Loaded, write: impl FnOnce(&mut Bucket) -> T) -> Option<T>;
}

/// 22 bytes, the most that Envoy's strings hold without an allocation of their own.
pub type SharedKey = [u8; 22];

/// Each bucket is one value, which is copied out and written back whole.
pub struct InSharedData<D> {
    shared: D,
    /// The table's prefix, and room for a bucket's number.
    blank_key: SharedKey,
}

pub struct CopiedBucket {
    key: SharedKey,
    bucket: Box<Bucket>,
    version: Option<u32>,
}

impl<D> InSharedData<D> {
    pub(super) fn new(shared: D, blank_key: SharedKey) -> InSharedData<D> {
        InSharedData { shared, blank_key }
    }
}

impl<D: SharedData> Buckets for InSharedData<D> {
    type Loaded = CopiedBucket;

    fn read<T>(
        &self,
        partition: Partition,
        number: u64,
        read: impl FnOnce(&Bucket) -> T,
    ) -> (T, CopiedBucket) {
        let key = key_of(self.blank_key, partition, number);
        let (stored, version) = self.shared.get(&key);
        // A new value takes its full size at once, because values that grew slot by slot would leave
        // the host's allocator with freed blocks of every smaller size.
        let bucket = stored.try_into().unwrap_or_else(|_| Box::new([0; BUCKET_BYTES]));
        (read(&bucket), CopiedBucket { key, bucket, version })
    }

    fn write<T>(&self, mut own: CopiedBucket, write: impl FnOnce(&mut Bucket) -> T) -> Option<T> {
        let result = write(&mut own.bucket);
        self.shared.swap(&own.key, &*own.bucket, own.version).then_some(result)
    }
}

/// Each partition spells a bucket's number with 16 characters of its own.
pub(super) fn key_of(mut key: SharedKey, partition: Partition, number: u64) -> SharedKey {
    let zero = match partition {
        Partition::Anonymous => b'a',
        Partition::Accounts => b'A',
        Partition::Identities => b'0',
        Partition::AnonymousValues => b' ',
        Partition::AccountValues => b'Q',
    };
    for (place, digit) in key.iter_mut().rev().take(5).enumerate() {
        *digit = zero + ((number >> (4 * place)) & 0xf) as u8;
    }
    key
}
