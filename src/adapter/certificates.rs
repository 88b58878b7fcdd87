//! Whether Envoy has verified a client's certificate.
//!
//! A listener with `ACCEPT_UNTRUSTED` takes any certificate, so a name in one proves nothing by itself.
//! Envoy says whether it verified the certificate, but says no for every resumed TLS session, also
//! under ordinary mutual TLS. So the workers share a record of the certificates that it has verified.
//! Only those enter the record, which keeps strangers from pushing any out.

use crate::account::key_hash;
use crate::local::SharedData;
use crate::prelude::*;
use crate::{Millis, Timestamp};

/// The longest that TLS 1.3 lets a session's ticket live (RFC 8446, section 4.6.1).
const REMEMBERED_FOR: Millis = Millis::DAY.times(7);
/// A certificate in steady use is written again only this often.
const RENEWED_AFTER: Millis = Millis::MINUTE;

/// Shared data never frees a key, so the record is a fixed set of buckets: 65,536 entries in 1.5 MB.
const BUCKETS: u16 = 4_096;
const ENTRIES_PER_BUCKET: usize = 16;
/// A swap is lost only when another worker writes the same bucket at the same instant.
const SWAP_ATTEMPTS: usize = 4;

/// Names one certificate at one port and server name.
type Fingerprint = [u8; 16];

#[derive(Clone, Copy)]
struct Entry {
    fingerprint: Fingerprint,
    verified_at: Timestamp,
}

/// Whether a certificate can be believed. `is_valid` is what Envoy says of it on this connection.
///
/// `place` has the certificate's digest, and the listener's port and the server name, because each of
/// those may trust another authority.
pub fn is_verified(shared: &impl SharedData, is_valid: bool, place: &[u8], now: Timestamp) -> bool {
    let fingerprint = key_hash(place).first_chunk().copied().unwrap_or_default();
    if is_valid {
        remember(shared, fingerprint, now);
        return true;
    }
    let (entries, _) = read_bucket(shared, &bucket_key(fingerprint));
    was_verified_within(REMEMBERED_FOR, &entries, fingerprint, now)
}

/// A full bucket drops the certificate that was verified longest ago.
fn remember(shared: &impl SharedData, fingerprint: Fingerprint, now: Timestamp) {
    let key = bucket_key(fingerprint);
    for _ in 0..SWAP_ATTEMPTS {
        let (mut entries, version) = read_bucket(shared, &key);
        if was_verified_within(RENEWED_AFTER, &entries, fingerprint, now) {
            return;
        }
        entries.retain(|entry| entry.fingerprint != fingerprint);
        entries.insert(0, Entry { fingerprint, verified_at: now });
        entries.truncate(ENTRIES_PER_BUCKET);
        let bucket: Vec<u8> = entries.into_iter().flat_map(Entry::encode).collect();
        if shared.swap(key.as_bytes(), &bucket, version) {
            return;
        }
    }
}

fn was_verified_within(
    span: Millis,
    entries: &[Entry],
    fingerprint: Fingerprint,
    now: Timestamp,
) -> bool {
    entries.iter().any(|entry| entry.fingerprint == fingerprint && now < entry.verified_at + span)
}

fn bucket_key([first, second, ..]: Fingerprint) -> String {
    format!("levee.certificates.1.{}", u16::from_le_bytes([first, second]) % BUCKETS)
}

/// The entries, newest first, and the bucket's version.
fn read_bucket(shared: &impl SharedData, key: &str) -> (Vec<Entry>, Option<u32>) {
    let (bucket, version) = shared.get(key.as_bytes());
    (bucket.chunks(Entry::BYTES).filter_map(Entry::decode).collect(), version)
}

impl Entry {
    const BYTES: usize = size_of::<Fingerprint>() + size_of::<u64>();

    fn encode(self) -> impl Iterator<Item = u8> {
        self.fingerprint.into_iter().chain(self.verified_at.0.to_le_bytes())
    }

    fn decode(bytes: &[u8]) -> Option<Entry> {
        let (fingerprint, time) = bytes.split_first_chunk()?;
        let verified_at = Timestamp(u64::from_le_bytes(*time.first_chunk()?));
        Some(Entry { fingerprint: *fingerprint, verified_at })
    }
}
