//! The account that each valid key last had, for all workers to go by while the limiter is away.
//! A key that was revoked keeps its entry, so that it is not taken for one that was never seen.

use super::buckets::{SharedKey, key_of};
use super::{Buckets, SharedData, Table};
use crate::account::{Access, Account, AccountId, Identity, KeyHash, TierId};
use crate::local::{CounterStore, Partition, SWAP_ATTEMPTS};
use crate::{Millis, Timestamp};

/// As with counters, a bucket just fits one of the allocator's sizes.
const ENTRIES: usize = 19;
/// An entry that has not changed is written again this often, so that keys in use stay.
const REFRESH: Millis = Millis::MINUTE.times(10);

/// The key's tag, the time last seen with the access, the tier, and two words of account.
type Entry = [[u8; 8]; 5];

/// In place of the access, for a key that is nobody's any more.
const REVOKED: u64 = 3;

fn pack(tag: [u8; 8], identity: Identity, now: Timestamp) -> Entry {
    let (account, access) = match identity.account {
        Some(account) => (account, identity.access as u64),
        None => (Account { id: AccountId([0; 16]), tier: TierId(0) }, REVOKED),
    };
    let [low, high] = [0, 64].map(|shift| (u128::from_le_bytes(account.id.0) >> shift) as u64);
    let [seen, tier, low, high] =
        [now.0 << 2 | access, account.tier.0, low, high].map(u64::to_le_bytes);
    [tag, seen, tier, low, high]
}

fn unpack(entry: &Entry) -> (Identity, Timestamp) {
    let [_, seen, tier, low, high] = entry.map(u64::from_le_bytes);
    if seen & 3 == REVOKED {
        return (Identity::default(), Timestamp(seen >> 2));
    }
    let id = AccountId((u128::from(high) << 64 | u128::from(low)).to_le_bytes());
    let access =
        [Access::Exempt, Access::Denied].into_iter().find(|access| *access as u64 == seen & 3);
    (
        Identity {
            account: Some(Account { id, tier: TierId(tier) }),
            access: access.unwrap_or_default(),
        },
        Timestamp(seen >> 2),
    )
}

impl<D: SharedData, B: Buckets> Table<D, B> {
    pub(super) fn read_identity(&self, key: &KeyHash) -> Option<Identity> {
        let (shared_key, tag) = self.place_of(key);
        let (stored, _) = self.shared.get(&shared_key);
        let entries: &[Entry] = stored.as_chunks().0.as_chunks().0;
        entries.iter().find(|[present, ..]| *present == tag).map(|entry| unpack(entry).0)
    }

    /// An invalid key takes no room: it only replaces what it had when it was valid.
    pub(super) fn write_identity(&self, key: &KeyHash, identity: Identity, now: Timestamp) {
        let (shared_key, tag) = self.place_of(key);
        for _ in 0..SWAP_ATTEMPTS {
            let (mut stored, version) = self.shared.get(&shared_key);
            stored.resize(ENTRIES * size_of::<Entry>(), 0);
            let entries: &mut [Entry] = stored.as_chunks_mut().0.as_chunks_mut().0;
            let own_or_oldest = |[present, seen, ..]: &Entry| {
                (*present != tag).then_some(u64::from_le_bytes(*seen))
            };
            let Some(entry) = entries.iter_mut().min_by_key(|entry| own_or_oldest(entry)) else {
                return;
            };
            let known = own_or_oldest(entry).is_none().then(|| unpack(entry));
            *entry = match (identity.account, known) {
                (None, None) => return,
                (_, Some((known, seen))) if known == identity && seen.is_within(REFRESH, now) => {
                    return;
                }
                _ => pack(tag, identity, now),
            };
            if self.shared.swap(&shared_key, &stored, version) {
                return;
            }
        }
    }

    fn place_of(&self, key: &KeyHash) -> (SharedKey, [u8; 8]) {
        let id = self.id_of(Partition::Identities, 0, key);
        (
            key_of(self.blank_key, id.partition, id.place % self.header.buckets.max(1)),
            (id.fingerprint | id.place & !0 << 48 | 1 << 63).to_le_bytes(),
        )
    }
}
