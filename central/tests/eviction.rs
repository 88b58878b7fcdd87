//! The embedded store's budget for counters that clients can multiply.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use levee::account::{Account, AccountId, TierId};
use levee::wire::{Call, Credential, Hit, Item, Principal, Purpose};
use levee::{Config, LimitStatus, Millis, Timestamp};
use levee_central::backend::Backend;
use levee_central::directory::KeyFile;
use levee_central::{Budget, Limiter, Pool, Store};
use tempfile::TempDir;

/// 2027-01-01T00:00:00Z
const START: Timestamp = Timestamp(1_798_761_600_000);
const BUDGET: usize = Budget::FEWEST_COUNTERS;
const POLICIES: &str = r#"{"policies": [
    {"name": "header", "scope": "central", "key": "header:x-id", "limit": 10, "window": "month"},
    {"name": "log", "scope": "central", "key": "header:x-id", "limit": 10, "window": "1d", "algorithm": "sliding_log"},
    {"name": "permits", "scope": "central", "key": "header:x-id", "limit": 10, "ttl": "1h", "algorithm": "concurrency"},
    {"name": "strike", "scope": "central", "key": "header:x-id", "limit": 1, "window": "1s", "penalty": ["1h"]},
    {"name": "shadow", "scope": "central", "key": "header:x-id", "limit": 1, "window": "month", "mode": "shadow"},
    {"name": "earned", "scope": "central", "key": "header:x-id", "limit": 10, "window": "1m", "algorithm": "fixed_window",
     "reputation": {"max_limit": 100, "memory": "10m"}},
    {"name": "global", "scope": "central", "key": "global", "limit": 1000, "window": "month"},
    {"name": "quota", "tier": "*", "limit": 1000, "window": "month"},
    {"name": "joined", "tier": "*", "key": ["account", "header:x-id"], "limit": 10, "window": "month"}]}"#;

/// A client under one policy: the value of its header, and its account.
#[derive(Clone, Copy)]
struct Client {
    policy: &'static str,
    id: Option<u32>,
    account: Option<&'static str>,
}

fn anonymous(policy: &'static str, id: u32) -> Client {
    Client { policy, id: Some(id), account: None }
}

const QUOTA: Client = Client { policy: "quota", id: None, account: Some("acme") };
const JOINED: Client = Client { policy: "joined", id: Some(0), account: Some("acme") };

struct Rig {
    limiter: Limiter,
    config: Config,
    now: Timestamp,
}

impl Rig {
    fn on(store: Store, budget: usize) -> Rig {
        let config = || Config::parse(POLICIES.as_bytes()).unwrap();
        let store = store.with_budget(Arc::new(Budget::new(budget)), START);
        Rig { limiter: Limiter::new(config(), store, "token"), config: config(), now: START }
    }

    fn in_memory() -> Rig {
        Rig::on(Store::in_memory(1), BUDGET)
    }

    fn open(folder: &Path) -> Rig {
        Rig::on(Store::open(folder, 1).unwrap(), BUDGET)
    }

    fn send(&self, clients: impl IntoIterator<Item = Client>, cost: u64) -> Vec<LimitStatus> {
        let item = |client: Client| {
            let policy = self.config.policies.iter().position(|one| one.name == client.policy);
            let account = |name: &str| {
                let id = AccountId::of(name.as_bytes());
                Credential::Account(Account { id, tier: TierId::of(b"pro") })
            };
            let credential = client.account.map_or(Credential::None, account);
            let hit = Hit {
                cost,
                ..Hit::without_cost(
                    policy.unwrap(),
                    client.id.map(|id| AccountId::of(&id.to_le_bytes()).0),
                )
            };
            Item {
                principal: Principal { credential, address: None },
                purpose: Purpose::Decide,
                // A request of no cost must not free the permits of the one before.
                request: cost.try_into().unwrap(),
                hits: vec![hit],
            }
        };
        let items: Vec<Item> = clients.into_iter().map(item).collect();
        let call = Call { digest: self.config.digest, ..Call::default() };
        let rules = self.limiter.rules(&call).unwrap().unwrap();
        let resolutions = KeyFile::default().resolve(&items);
        let results = self.limiter.decide(&rules, &items, &resolutions, self.now);
        results.into_iter().map(|result| result.unwrap().counters[0].status).collect()
    }

    fn charge(&self, client: Client, cost: u64) -> LimitStatus {
        self.send([client], cost)[0]
    }

    fn remaining(&self, client: Client) -> u64 {
        self.charge(client, 0).remaining
    }

    /// One request of this cost for each value of the header. None may be refused.
    fn spray(&mut self, client: Client, ids: Range<u32>, cost: u64) {
        for first in ids.step_by(1_000) {
            self.now = self.now + Millis(1);
            let clients = (first..first + 1_000).map(|id| Client { id: Some(id), ..client });
            assert!(self.send(clients, cost).iter().all(|status| !status.refuses()));
        }
    }

    fn evictions(&self) -> [u64; 2] {
        [Pool::Anonymous, Pool::Accounts]
            .map(|pool| self.limiter.backend().budget().evictions(pool))
    }
}

#[test]
fn a_spray_of_any_kind_of_counter_stays_within_the_budget_and_nobody_is_refused() {
    for policy in ["header", "log", "permits"] {
        let mut rig = Rig::in_memory();
        rig.spray(anonymous(policy, 0), 0..10_000, 1);
        assert_eq!(
            (rig.limiter.backend().counters_in_memory(), rig.evictions()),
            (BUDGET, [0, 0]),
            "{policy}"
        );
        rig.spray(anonymous(policy, 0), 10_000..50_000, 1);
        let counters = rig.limiter.backend().counters_in_memory();
        assert!((BUDGET - 10..=BUDGET).contains(&counters), "{policy}: {counters}");
        assert_eq!(rig.evictions(), [50_000 - counters as u64, 0], "{policy}");
    }
}

#[test]
fn the_least_used_go_first() {
    let mut rig = Rig::in_memory();
    let clients = [("header", 1), ("header", 2), ("header", 3), ("log", 4), ("permits", 5)]
        .map(|(policy, id)| anonymous(policy, id));
    for (client, cost) in clients.into_iter().zip([1, 3, 10, 10, 1]) {
        rig.charge(client, cost);
    }
    rig.spray(anonymous("header", 0), 1_000..51_000, 2);
    assert_eq!(clients.map(|client| rig.remaining(client)), [10, 7, 0, 0, 9]);
}

#[test]
fn a_block_outlasts_a_spray_of_spent_counters_and_a_newcomer_is_still_limited() {
    let mut rig = Rig::in_memory();
    let offender = anonymous("strike", 1);
    rig.send([offender; 2], 1);
    rig.spray(anonymous("header", 0), 1_000..51_000, 10);
    rig.now = rig.now + Millis::MINUTE;
    assert!(rig.charge(offender, 1).blocked_for.is_some());
    let refusals = [(); 3].map(|()| rig.charge(anonymous("header", 2), 5).refuses());
    assert_eq!(refusals, [false, false, true]);
}

#[test]
fn a_spray_of_blocks_stays_within_the_budget() {
    let rig = Rig::in_memory();
    for id in 0..15_000 {
        rig.send([anonymous("strike", id); 2], 1);
    }
    assert!(rig.limiter.backend().counters_in_memory() <= BUDGET);
}

#[test]
fn a_shadow_policy_evicts_no_counter_that_is_enforced() {
    let mut rig = Rig::in_memory();
    rig.charge(anonymous("header", 1), 1);
    rig.spray(anonymous("shadow", 0), 1_000..51_000, 1);
    assert_eq!(rig.remaining(anonymous("header", 1)), 9);
}

#[test]
fn anonymous_clients_evict_no_counter_of_an_account_and_no_global_one() {
    let mut rig = Rig::in_memory();
    let clients = [QUOTA, JOINED, anonymous("global", 0)];
    rig.send(clients, 1);
    rig.spray(anonymous("header", 0), 0..50_000, 10);
    // Without an account, the same policy's counters are anonymous ones.
    rig.spray(anonymous("joined", 0), 0..50_000, 10);
    assert_eq!(clients.map(|client| rig.remaining(client)), [999, 9, 999]);
}

#[test]
fn an_account_that_sprays_is_bounded_and_evicts_no_quota_and_no_anonymous_counter() {
    let mut rig = Rig::in_memory();
    let clients = [QUOTA, anonymous("header", 1)];
    rig.send(clients, 1);
    rig.spray(JOINED, 0..50_000, 10);
    assert!(rig.limiter.backend().counters_in_memory() <= BUDGET + 2);
    let [anonymous, accounts] = rig.evictions();
    assert!(anonymous == 0 && accounts >= 40_000);
    assert_eq!(clients.map(|client| rig.remaining(client)), [999, 9]);
}

#[test]
fn counters_that_have_expired_leave_their_room() {
    let mut rig = Rig::in_memory();
    rig.spray(anonymous("log", 0), 0..10_000, 10);
    rig.now = rig.now + Millis::DAY.times(2);
    rig.spray(anonymous("header", 0), 0..5_000, 1);
    (0..16).for_each(|_| rig.limiter.backend().keep_up(rig.now));
    rig.spray(anonymous("header", 0), 5_000..10_000, 1);
    assert_eq!((rig.limiter.backend().counters_in_memory(), rig.evictions()), (BUDGET, [0, 0]));
}

#[test]
fn pools_ranks_and_evictions_survive_a_crash_and_a_clean_stop() {
    for is_clean in [false, true] {
        let folder = TempDir::new().unwrap();
        let mut rig = Rig::open(folder.path());
        let clients = [QUOTA, JOINED, anonymous("header", 1), anonymous("log", 2)];
        for (client, cost) in clients.into_iter().zip([1, 1, 10, 1]) {
            rig.charge(client, cost);
        }
        rig.spray(anonymous("header", 0), 1_000..31_000, 2);
        // The log was evicted, and its first charge must not come back to join this one.
        rig.charge(anonymous("log", 2), 3);
        if is_clean {
            rig.limiter.backend().close().unwrap();
        }
        drop(rig);

        let mut rig = Rig::open(folder.path());
        rig.spray(anonymous("header", 0), 31_000..61_000, 2);
        assert!(rig.limiter.backend().counters_in_memory() <= BUDGET + 2);
        assert_eq!(clients.map(|client| rig.remaining(client)), [999, 9, 0, 7]);
    }
}

#[test]
fn a_lower_budget_holds_from_the_start() {
    let folder = TempDir::new().unwrap();
    let mut rig = Rig::on(Store::open(folder.path(), 1).unwrap(), 3 * BUDGET);
    rig.spray(anonymous("header", 0), 0..30_000, 1);
    assert_eq!(rig.limiter.backend().counters_in_memory(), 3 * BUDGET);
    drop(rig);
    assert!(Rig::open(folder.path()).limiter.backend().counters_in_memory() <= BUDGET);
}

#[test]
fn the_journal_stays_small_under_a_spray() {
    let folder = TempDir::new().unwrap();
    let mut rig = Rig::open(folder.path());
    for first in (0..600_000).step_by(20_000) {
        rig.spray(anonymous("header", 0), first..first + 20_000, 1);
        rig.limiter.backend().keep_up(rig.now);
        assert!(fs::metadata(folder.path().join("usage.levee")).unwrap().len() < 20 << 20);
    }
}

/// The fixture has an account's quota, a counter in each pool, a spent one, and one that was evicted.
#[test]
fn a_store_of_format_2_opens_whole_and_with_its_pools() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("usage.levee"), include_bytes!("fixtures/usage-v2.levee"))
        .unwrap();
    let mut rig = Rig::open(folder.path());
    let clients =
        [QUOTA, JOINED, anonymous("header", 1), anonymous("header", 2), anonymous("header", 3)];
    assert_eq!(clients.map(|client| rig.remaining(client)), [999, 9, 9, 0, 10]);
    rig.spray(anonymous("header", 0), 1_000..31_000, 2);
    assert_eq!(clients.map(|client| rig.remaining(client)), [999, 9, 10, 0, 10]);
}

#[test]
fn a_spray_that_lasts_several_windows_erases_no_history() {
    let (mut rig, regular) = (Rig::in_memory(), anonymous("earned", 0));
    for _ in 0..40 {
        rig.charge(regular, 8);
        rig.now = rig.now + Millis::MINUTE;
    }
    assert_eq!(rig.charge(regular, 8).limit, 23);
    for ids in [1_000..31_000, 25_000..55_000] {
        rig.spray(regular, ids, 10);
        rig.now = rig.now + Millis::MINUTE;
    }
    assert!(rig.limiter.backend().budget().evictions(Pool::Histories) > 40_000);
    assert_eq!(rig.charge(regular, 8).limit, 23);
}
