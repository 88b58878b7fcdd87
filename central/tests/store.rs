//! The store on disk, through the limiter.

use std::fs;
use std::path::{Path, PathBuf};

use levee::account::{Account, AccountId, TierId};
use levee::wire::{self, Call, CallResponse, Credential, Hit, Item, Principal, Purpose};
use levee::{Config, Millis, Timestamp};
use levee_central::backend::Backend;
use levee_central::directory::KeyFile;
use levee_central::{Limiter, Store, StoreError};
use tempfile::TempDir;

/// 2027-01-01T00:00:00Z
const START: Timestamp = Timestamp(1_798_761_600_000);
const POLICIES: &str = r#"{"policies": [
    {"name": "quota", "tier": "*", "limit": 100000, "window": "month"},
    {"name": "log", "tier": "*", "limit": 100000, "window": "1h", "algorithm": "sliding_log"},
    {"name": "bucket", "tier": "*", "limit": 100000, "window": "1d", "burst": 0},
    {"name": "short", "tier": "*", "limit": 100000, "window": "1m"}]}"#;

fn open(folder: &Path) -> Result<Limiter, StoreError> {
    Ok(Limiter::new(Config::parse(POLICIES.as_bytes()).unwrap(), Store::open(folder, 1)?, "token"))
}

/// A request from the account with this number, under every policy.
fn item(number: u32, cost: u64) -> Item {
    let account =
        Account { id: AccountId::of(number.to_string().as_bytes()), tier: TierId::of(b"pro") };
    let hit = |policy| Hit { cost, ..Hit::without_cost(policy, None) };
    Item {
        principal: Principal { credential: Credential::Account(account), address: None },
        purpose: Purpose::Decide,
        request: 0,
        hits: (0..4).map(hit).collect(),
    }
}

fn first_result(limiter: &Limiter, call: &Call) -> wire::ItemResult {
    let body = limiter.respond(call, &KeyFile::default().resolve(&call.items), START).unwrap();
    let Some(CallResponse::Results { mut results, .. }) =
        wire::decode(&body[wire::RESPONSE_MARK.len()..])
    else {
        panic!()
    };
    results.remove(0).unwrap()
}

/// Charges each account under every policy, and returns what the first has used under each.
fn charge(limiter: &Limiter, accounts: std::ops::Range<u32>, cost: u64) -> Vec<u64> {
    let digest = Config::parse(POLICIES.as_bytes()).unwrap().digest;
    let items = accounts.map(|number| item(number, cost)).collect();
    let result = first_result(limiter, &Call { digest, items, ..Call::default() });
    result.counters.iter().map(|counter| 100_000 - counter.status.remaining).collect()
}

fn used(folder: &Path) -> Vec<u64> {
    charge(&open(folder).unwrap(), 0..1, 0)
}

/// A store whose first charge is known to be on disk, and whose second is only written.
fn crashed_store() -> (TempDir, PathBuf, usize) {
    let folder = TempDir::new().unwrap();
    let (limiter, file) = (open(folder.path()).unwrap(), folder.path().join("usage.levee"));
    charge(&limiter, 0..1, 1);
    limiter.backend().keep_up(START);
    let synced = fs::read(&file).unwrap().len();
    charge(&limiter, 0..1, 1);
    (folder, file, synced)
}

#[test]
fn a_store_of_format_1_opens_whole() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("usage.levee"), include_bytes!("fixtures/usage-v1.levee"))
        .unwrap();
    assert_eq!(used(folder.path()), [10, 10, 10, 7]);
}

#[test]
fn a_write_that_a_crash_cut_short_is_dropped() {
    let (folder, file, synced) = crashed_store();
    let whole = fs::read(&file).unwrap();
    assert_eq!(used(folder.path()), [2, 2, 2, 0]);
    // A write that lacks only zeros is whole again once zeros follow it.
    for length in synced..=whole.iter().rposition(|byte| *byte != 0).unwrap() {
        fs::write(&file, [&whole[..length], &[0; 9]].concat()).unwrap();
        assert_eq!(charge(&open(folder.path()).unwrap(), 0..1, 5), [6, 6, 6, 5]);
        assert_eq!(used(folder.path()), [6, 6, 6, 0]);
    }
}

#[test]
fn any_damage_to_what_was_on_disk_is_refused_and_left_as_it_is() {
    let (folder, file, synced) = crashed_store();
    let whole = fs::read(&file).unwrap();
    for place in 0..synced {
        let mut flipped = whole.clone();
        flipped[place] ^= 0x10;
        for damaged in [flipped, whole[..place].into()] {
            fs::write(&file, &damaged).unwrap();
            assert!(
                matches!(
                    open(folder.path()),
                    Err(StoreError::Damaged { .. } | StoreError::Newer { .. })
                ),
                "{place}"
            );
            assert!(fs::read(&file).unwrap() == damaged);
        }
    }
}

#[test]
fn a_newer_store_is_refused_as_such() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("usage.levee"), b"LEVEEUSE\x03\0\0\0 and then anything").unwrap();
    let refusal = open(folder.path()).err().unwrap().to_string();
    assert!(refusal.contains("has format version 3, and this release reads up to 2"), "{refusal}");
}

#[test]
fn rewriting_the_file_under_load_loses_and_doubles_nothing() {
    let folder = TempDir::new().unwrap();
    let limiter = open(folder.path()).unwrap();
    std::thread::scope(|threads| {
        let charging = threads.spawn(|| (0..1_000).for_each(|_| drop(charge(&limiter, 0..200, 1))));
        while !charging.is_finished() {
            limiter.backend().close().unwrap();
        }
    });
    drop(limiter);
    let limiter = open(folder.path()).unwrap();
    (0..200)
        .for_each(|account| assert_eq!(charge(&limiter, account..account + 1, 0)[..3], [1_000; 3]));
}

#[test]
fn the_file_stays_near_the_size_of_what_it_holds() {
    let folder = TempDir::new().unwrap();
    let limiter = open(folder.path()).unwrap();
    for _ in 0..500 {
        charge(&limiter, 0..1_000, 1);
        limiter.backend().keep_up(START);
    }
    assert!(
        fs::metadata(folder.path().join("usage.levee")).unwrap().len() < 20 << 20,
        "of 60 MB written"
    );
}

#[test]
fn expired_counters_are_freed() {
    let folder = TempDir::new().unwrap();
    let limiter = open(folder.path()).unwrap();
    charge(&limiter, 0..1_000, 1);
    let live =
        [Millis::ZERO, Millis::MINUTE.times(2), Millis::DAY, Millis::DAY.times(31)].map(|later| {
            (0..16).for_each(|_| limiter.backend().keep_up(START + later));
            limiter.backend().counters_in_memory()
        });
    assert_eq!(live, [4_000, 2_000, 1_000, 0]);
}

#[test]
fn usage_of_the_largest_limit_survives_a_restart() {
    const LIMIT: u64 = 1_000_000_000_000_000;
    let file = br#"{"policies": [{"name": "q", "tier": "*", "limit": 1e15, "window": "month"}]}"#;
    let folder = TempDir::new().unwrap();
    let spend_after_a_start = |cost| {
        let config = Config::parse(file).unwrap();
        let mut item = item(0, cost);
        item.hits.truncate(1);
        let call = Call {
            digest: config.digest,
            items: vec![item],
            grace: wire::GRACE,
            ..Call::default()
        };
        let limiter = Limiter::new(config, Store::open(folder.path(), 1).unwrap(), "token");
        let status = first_result(&limiter, &call).counters[0].status;
        (status.remaining, status.refuses())
    };
    assert_eq!([LIMIT - 5, 6, 5].map(spend_after_a_start), [(5, false), (5, true), (0, false)]);
}
