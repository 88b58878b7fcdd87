//! A bucket of the table: a fixed number of packed counters.

use crate::local::Rank;
use crate::{Millis, Timestamp, Usage};

/// 31 slots and a string's final NUL just fit the 768-byte size class of Envoy's allocator. Fewer
/// would spread the map's overhead too thin, and more would lengthen the copy under its lock.
pub const SLOTS: usize = 31;
const SLOT_BYTES: usize = 24;
const LOW_48_BITS: u64 = (1 << 48) - 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slot {
    /// 48 bits of the counter's hash, apart from those that chose the bucket.
    pub fingerprint: u64,
    pub usage: Usage,
    /// From `usage.at`. Only eviction reads it, and it is stored rounded up by at most 0.2%.
    pub lifetime: Millis,
    pub rank: Rank,
}

impl Slot {
    pub fn fingerprint_from(hash: u64) -> u64 {
        hash & LOW_48_BITS
    }

    fn unpack(bytes: &[u8; SLOT_BYTES]) -> Slot {
        let [first, second, amount] = [0, 1, 2].map(|index| word(bytes, index));
        let (exponent, mantissa) = (second >> 58, (second >> 48) & 0x3ff);
        Slot {
            fingerprint: first & LOW_48_BITS,
            rank: Rank((first >> 48) as u16),
            usage: Usage { at: Timestamp(second & LOW_48_BITS), amount },
            lifetime: Millis(mantissa << exponent),
        }
    }

    fn pack(self, bytes: &mut [u8; SLOT_BYTES]) {
        let lifetime = self.lifetime.0.min(LOW_48_BITS);
        let exponent = u64::from(
            (lifetime.saturating_add(lifetime >> 9) >> 10)
                .checked_ilog2()
                .map_or(0, |bits| bits + 1),
        );
        let mantissa = lifetime.div_ceil(1 << exponent);
        let words = [
            u64::from(self.rank.0) << 48 | self.fingerprint,
            exponent << 58 | mantissa << 48 | self.usage.at.0.min(LOW_48_BITS),
            self.usage.amount,
        ];
        for (place, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
            *place = word.to_le_bytes();
        }
    }

    pub fn expiry(&self) -> Timestamp {
        self.usage.at + self.lifetime
    }
}

fn word(bytes: &[u8; SLOT_BYTES], index: usize) -> u64 {
    bytes.as_chunks().0.get(index).map_or(0, |word| u64::from_le_bytes(*word))
}

pub const BUCKET_BYTES: usize = SLOTS * SLOT_BYTES;

/// One that is all zeros is empty.
pub type Bucket = [u8; BUCKET_BYTES];

pub fn find(bucket: &Bucket, fingerprint: u64) -> Option<Slot> {
    bucket.as_chunks().0.iter().find(|bytes| holds(bytes, fingerprint)).map(Slot::unpack)
}

pub fn live(bucket: &Bucket, now: Timestamp) -> usize {
    bucket.as_chunks().0.iter().filter(|bytes| Slot::unpack(bytes).expiry() > now).count()
}

/// Stores `slot`, and tells whether a live counter had to make room.
pub fn put(bucket: &mut Bucket, slot: Slot, now: Timestamp) -> bool {
    let slots = bucket.as_chunks_mut().0;
    if let Some(own) = slots.iter_mut().find(|bytes| holds(bytes, slot.fingerprint)) {
        slot.pack(own);
        return false;
    }
    insert(bucket, slot, now)
}

fn insert(bucket: &mut Bucket, slot: Slot, now: Timestamp) -> bool {
    let candidates = bucket.as_chunks_mut().0.iter_mut().map(|bytes| {
        let mut other = Slot::unpack(bytes);
        if other.usage.at.is_before_clock_step(now) {
            // Otherwise it would hold its place until the clock caught up again.
            other.usage.at = now;
            other.pack(bytes);
        }
        let worth = (other.expiry() > now).then_some((other.rank, other.expiry()));
        (worth, bytes)
    });
    candidates.min_by_key(|(worth, _)| *worth).is_some_and(|(worth, place)| {
        slot.pack(place);
        worth.is_some()
    })
}

fn holds(bytes: &[u8; SLOT_BYTES], fingerprint: u64) -> bool {
    word(bytes, 0) & LOW_48_BITS == fingerprint
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_lifetime_is_never_shorter_and_barely_longer() {
        let near_powers_of_two = (2..47).flat_map(|bits| (1u64 << bits) - 3..(1 << bits) + 3);
        for lifetime in (0..70_000).chain(near_powers_of_two) {
            let mut bytes = [0; SLOT_BYTES];
            Slot { lifetime: Millis(lifetime), ..Slot::default() }.pack(&mut bytes);
            let stored = Slot::unpack(&bytes).lifetime.0;
            assert!(
                (lifetime..=lifetime + lifetime / 500).contains(&stored),
                "{lifetime}: {stored}"
            );
        }
    }
}
