//! Stored values. A checksum would stop any change, so the bytes are laid over real records and the sum is made good.
//! Redis keeps the same records.

use std::sync::LazyLock;

use levee::account::{Account, AccountId, TierId};
use levee::wire::{Credential, Hit, Item, Principal, Purpose};
use levee::{Millis, Timestamp};
use levee_central::backend::Backend;
use levee_central::directory::KeyFile;
use levee_central::usage::Who;
use levee_central::{Limiter, Store};
use tempfile::TempDir;

use crate::{CONFIG, NOW};

const NAME: &str = "usage.levee";
const HEADER_BYTES: usize = 32;

/// A store's header, and a record for each central policy.
static REAL: LazyLock<(Vec<u8>, Vec<u8>)> = LazyLock::new(|| {
    let folder = TempDir::new().unwrap();
    let limiter = Limiter::new(CONFIG.clone(), Store::open(folder.path(), 1).unwrap(), "token");
    let header = std::fs::read(folder.path().join(NAME)).unwrap();
    (0..8).for_each(|_| decide(&limiter, NOW));
    limiter.backend().close().unwrap();
    let (file, mut records) = (std::fs::read(folder.path().join(NAME)).unwrap(), Vec::new());
    let mut rest = &file[HEADER_BYTES..];
    while let Some((length, after)) = rest.split_first_chunk() {
        let (frame, after) = after[4..].split_at(u32::from_le_bytes(*length) as usize);
        records.extend(frame);
        rest = after;
    }
    (header, records)
});

fn decide(limiter: &Limiter, now: Timestamp) {
    let account = Account { id: AccountId::of(b"ann"), tier: TierId::of(b"free") };
    let item = |policy| Item {
        principal: Principal { credential: Credential::Account(account), address: None },
        purpose: Purpose::Decide,
        request: 0,
        hits: vec![Hit { cost: 1, want: 9, ..Hit::without_cost(policy, None) }],
    };
    let (query, items): (_, Vec<Item>) = (
        limiter.usage_query(Who::Account(account.id, None), Purpose::Look),
        (0..CONFIG.policies.len()).map(item).collect(),
    );
    limiter.decide(&query.rules, &items, &KeyFile::default().resolve(&items), now);
    query.statement(
        &limiter.decide(&query.rules, &query.items, &KeyFile::default().resolve(&query.items), now),
        now,
    );
}

/// Each run of the input is a place, how many bytes to drop there, how many to put in, and those.
pub fn run(mut edits: &[u8]) {
    static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());
    let (header, mut records) = REAL.clone();
    while let [high, low, lengths, rest @ ..] = edits {
        let place = usize::from(u16::from_be_bytes([*high, *low])) % (records.len() + 1);
        let (new, rest) = rest.split_at(rest.len().min(usize::from(lengths & 15)));
        records.splice(
            place..records.len().min(place + usize::from(lengths >> 4)),
            new.iter().copied(),
        );
        edits = rest;
    }
    let head = [records.len() as u32, crc32fast::hash(&records)].map(u32::to_le_bytes);
    std::fs::write(FOLDER.path().join(NAME), [&header, head.as_flattened(), &records].concat())
        .unwrap();
    if let Ok(store) = Store::open(FOLDER.path(), 1) {
        let limiter = Limiter::new(CONFIG.clone(), store, "token");
        [Millis(5), Millis::MINUTE].into_iter().for_each(|later| decide(&limiter, NOW + later));
    }
}
