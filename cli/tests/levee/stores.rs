//! One suite of behaviour, for every store. Where replicas can share one, two of them take turns.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use levee::account::{Account, AccountId, TierId};
use levee::wire::{
    CounterResult, Credential, Failure, Hit, Item, ItemResult, Principal, Purpose, Sequence,
};
use levee::{Config, Millis};
use levee_test_support::{Valkey, wait_until};

use crate::rig::{Folder, Limiter};

pub const POLICIES: &str = r#"{"policies": [
    {"name": "fixed", "tier": "*", "limit": 50, "window": "366d"},
    {"name": "sliding", "tier": "*", "limit": 50, "window": "366d", "algorithm": "sliding_counter"},
    {"name": "bucket", "tier": "*", "limit": 10, "window": "30d", "burst": 40},
    {"name": "log", "tier": "*", "limit": 50, "window": "1d", "algorithm": "sliding_log"},
    {"name": "slots", "tier": "*", "limit": 50, "ttl": "1h", "algorithm": "concurrency"},
    {"name": "queue", "tier": "*", "limit": 60, "window": "1h", "burst": 4, "algorithm": "leaky_bucket"},
    {"name": "large", "tier": "*", "limit": 8000, "window": "366d"},
    {"name": "strike", "tier": "*", "limit": 1, "window": "200ms", "algorithm": "sliding_log", "penalty": ["2s", "1h"]},
    {"name": "brief", "tier": "*", "limit": 1, "ttl": "2s", "algorithm": "concurrency"},
    {"name": "vast", "tier": "*", "limit": 1000000000000000, "window": "366d"}]}"#;
const VAST: u64 = 1_000_000_000_000_000;

pub struct Replicas {
    pub limiters: Vec<Limiter>,
    calls: AtomicU32,
}

/// A request from this account under the named policies.
pub fn request(account: &str, policies: &[&str]) -> Item {
    static REQUESTS: AtomicU32 = AtomicU32::new(0);
    let config = Config::parse(POLICIES.as_bytes()).unwrap();
    let claim = |name: &&str| {
        let policy = config.policies.iter().position(|policy| policy.name == *name).unwrap();
        Hit { cost: 1, ..Hit::without_cost(policy, None) }
    };
    let account = Account { id: AccountId::of(account.as_bytes()), tier: TierId::of(b"any") };
    Item {
        principal: Principal { credential: Credential::Account(account), address: None },
        purpose: Purpose::Decide,
        request: REQUESTS.fetch_add(1, Ordering::Relaxed),
        hits: policies.iter().map(claim).collect(),
    }
}

fn changed(item: &Item, purpose: Purpose, cost: u64) -> Item {
    Item { purpose, hits: vec![Hit { cost, ..item.hits[0] }], ..*item }
}

fn is_admitted(decision: &ItemResult) -> bool {
    decision.counters.iter().all(|ruling| ruling.status.wait.is_none())
}

impl Replicas {
    pub fn start(count: usize, options: &str) -> Replicas {
        Replicas::of(
            (0..count)
                .map(|_| Limiter::start_in(Folder::with(&[("levee.json", POLICIES)]), options))
                .collect(),
        )
    }

    pub fn of(limiters: Vec<Limiter>) -> Replicas {
        Replicas { limiters, calls: AtomicU32::new(0) }
    }

    /// Each call goes to the next replica.
    pub fn call(&self, worker: u64, items: Vec<Item>) -> Vec<Result<ItemResult, Failure>> {
        let limiter = &self.limiters
            [self.calls.fetch_add(1, Ordering::Relaxed) as usize % self.limiters.len()];
        crate::serve::ask(limiter.address, &[], |call| {
            call.digest = Config::parse(POLICIES.as_bytes()).unwrap().digest;
            (call.file, call.worker, call.items) = (None, worker, items);
        })
    }

    #[track_caller]
    pub fn rule(&self, item: &Item) -> CounterResult {
        self.call(1, vec![item.clone()]).remove(0).unwrap().counters[0]
    }

    /// As [`rule`](Replicas::rule), but from a proxy that is newer than 0.1.0.
    fn rule_in_full(&self, item: &Item) -> CounterResult {
        let mut results = crate::serve::ask(self.limiters[0].address, &[], |call| {
            call.digest = Config::parse(POLICIES.as_bytes()).unwrap().digest;
            (call.file, call.grace, call.items) = (None, levee::wire::GRACE, vec![item.clone()]);
        });
        results.remove(0).unwrap().counters[0]
    }

    #[track_caller]
    pub fn remaining(&self, account: &str, policy: &str) -> u64 {
        self.rule(&changed(&request(account, &[policy]), Purpose::Decide, 0)).status.remaining
    }

    /// Sends 320 such requests from eight threads, and counts those that are admitted.
    fn race(&self, account: &str, policies: &[&str]) -> usize {
        let send = |_| self.call(1, (0..4).map(|_| request(account, policies)).collect());
        let racer = || {
            (0..10)
                .flat_map(send)
                .filter(|decision| is_admitted(decision.as_ref().unwrap()))
                .count()
        };
        std::thread::scope(|threads| {
            [(); 8].map(|()| threads.spawn(racer)).map(|racer| racer.join().unwrap()).iter().sum()
        })
    }

    fn behave(&self) {
        self.every_algorithm_admits_exactly_its_limit();
        self.a_refused_request_spends_nothing();
        self.refunds_and_late_charges_reach_their_counter();
        self.a_synced_sum_counts_once_in_any_order();
        self.leases_together_hold_an_eighth();
        self.the_largest_limit_is_exact();
        self.huge_charges_never_wrap();
        self.a_queue_gives_each_turn_once();
        self.blocks_grow_and_hold_on_every_replica();
        self.slots_are_freed_once_or_by_their_ttl();
    }

    fn every_algorithm_admits_exactly_its_limit(&self) {
        for policy in ["fixed", "sliding", "bucket", "log", "slots"] {
            assert_eq!(self.race("racer", &[policy]), 50, "{policy}");
            assert_eq!(self.remaining("another", policy), 50, "{policy}");
        }
    }

    fn a_refused_request_spends_nothing(&self) {
        let policies = ["large", "fixed", "log", "slots"];
        let mut admitted = self.race("several", &policies);
        // A race may refuse too much for a moment.
        wait_until("all fifty are admitted", || {
            admitted += usize::from(is_admitted(
                &self.call(1, vec![request("several", &policies)]).remove(0).unwrap(),
            ));
            admitted >= 50
        });
        wait_until("the refunds are in", || self.remaining("several", "large") == 8_000 - 50);
        assert_eq!(
            (admitted, policies.map(|policy| self.remaining("several", policy))),
            (50, [7_950, 0, 0, 0])
        );
    }

    fn refunds_and_late_charges_reach_their_counter(&self) {
        for policy in ["fixed", "sliding", "bucket", "log"] {
            let item = changed(&request("corrected", &[policy]), Purpose::Decide, 10);
            let receipt = self.rule(&item).receipt.unwrap();
            self.rule(&changed(&item, Purpose::Refund(receipt), 4));
            self.rule(&changed(&item, Purpose::Charge(Millis(5)), 2));
            assert_eq!(self.remaining("corrected", policy), 42, "{policy}");
        }
    }

    fn a_synced_sum_counts_once_in_any_order(&self) {
        for policy in ["fixed", "sliding", "bucket"] {
            let item = request("synced", &[policy]);
            for (worker, number, oldest_open) in
                [(1, 2, 1), (1, 1, 1), (1, 2, 1), (2, 1, 1), (1, 3, 3), (1, 1, 1), (1, 3, 3)]
            {
                let purpose = Purpose::Sync(Millis(5), Sequence { number, oldest_open });
                self.call(worker, vec![changed(&item, purpose, 10)]).remove(0).unwrap();
            }
            assert_eq!(self.remaining("synced", policy), 10, "{policy}");
        }
    }

    fn leases_together_hold_an_eighth(&self) {
        let mut item = request("busy", &["large"]);
        (item.hits[0].want, item.hits[0].holding) = (5_000, Some(0));
        let leased = |worker| {
            self.call(worker, vec![item.clone()]).remove(0).unwrap().counters[0]
                .lease
                .map_or(0, |(units, _)| units)
        };
        assert_eq!([1, 2, 3].map(leased), [1_000, 0, 0]);
        assert_eq!(self.remaining("busy", "large"), 8_000 - 1_003);
    }

    fn the_largest_limit_is_exact(&self) {
        let spend = |cost| changed(&request("rich", &["vast"]), Purpose::Decide, cost);
        // A proxy of 0.1.0 is told the most that it can read.
        let told = self.rule(&spend(1)).status;
        assert_eq!([told.limit, told.remaining], [u64::from(u32::MAX); 2]);
        let status = self.rule_in_full(&spend(VAST - 3)).status;
        assert_eq!((status.limit, status.remaining, status.refuses()), (VAST, 2, false));
        assert_eq!([3, 2].map(|cost| self.rule(&spend(cost)).status.refuses()), [true, false]);

        // Replicas of 0.1.0 read leases from the store, in 32 bits.
        let mut busy = request("rich and busy", &["vast"]);
        (busy.hits[0].want, busy.hits[0].holding) = (u64::MAX, Some(0));
        let result = self.rule_in_full(&busy);
        assert_eq!(result.lease.unwrap().0, u64::from(u32::MAX));
        assert_eq!(result.status.remaining, VAST - 1 - u64::from(u32::MAX));
    }

    fn huge_charges_never_wrap(&self) {
        for policy in ["fixed", "sliding", "bucket", "log", "vast"] {
            for cost in [1 << 32, 1 << 63, u64::MAX]
                .into_iter()
                .filter(|cost| policy != "vast" || *cost > VAST)
            {
                let item = request(&format!("owes {cost}"), &[policy]);
                assert!(self.rule(&changed(&item, Purpose::Decide, cost)).status.refuses());
                for _ in 0..2 {
                    self.rule(&changed(&item, Purpose::Charge(Millis::ZERO), cost));
                    assert!(self.rule(&item).status.refuses(), "{policy} after {cost}");
                }
            }
        }
    }

    fn a_queue_gives_each_turn_once(&self) {
        let statuses = [(); 6].map(|()| self.rule(&request("queued", &["queue"])).status);
        assert_eq!(statuses.map(|status| status.delay.0.div_ceil(60_000)), [0, 1, 2, 3, 4, 0]);
        assert!(statuses[5].refuses());
    }

    fn blocks_grow_and_hold_on_every_replica(&self) {
        let item = request("offender", &["strike"]);
        let offend = || {
            self.call(1, vec![item.clone(); 3]).remove(2).unwrap().counters[0].status.wait.unwrap()
        };
        assert_eq!(offend(), Millis(2_000));
        std::thread::sleep(Duration::from_millis(2_001));
        assert_eq!(offend(), Millis::HOUR);
        std::thread::sleep(Duration::from_millis(201));
        assert!(
            [(); 2]
                .map(|()| self.rule(&item))
                .iter()
                .all(|ruling| ruling.status.wait > Some(Millis::MINUTE.times(58)))
        );
    }

    fn slots_are_freed_once_or_by_their_ttl(&self) {
        let [first, second] = [(); 2].map(|()| request("holder", &["slots"]));
        for item in [
            &first,
            &second,
            &changed(&second, Purpose::Permits, 1),
            &changed(&first, Purpose::Permits, 0),
            &changed(&first, Purpose::Permits, 0),
        ] {
            self.rule(item);
        }
        assert_eq!(self.remaining("holder", "slots"), 49);
        let both = self.call(1, vec![request("dead", &["brief"]), request("dead", &["brief"])]);
        assert_eq!([0, 1].map(|index| is_admitted(both[index].as_ref().unwrap())), [true, false]);
        wait_until("the slot has lapsed", || self.remaining("dead", "brief") == 1);
    }
}

#[test]
fn memory_behaves() {
    Replicas::start(1, "--store memory").behave();
}

#[test]
fn a_folder_behaves() {
    Replicas::start(1, "--store usage").behave();
}

#[test]
fn valkey_behaves_and_every_key_has_a_prefix_a_version_and_an_expiry() {
    let valkey = Valkey::start("");
    Replicas::start(2, &format!("--store {}?prefix=eu", valkey.url())).behave();
    let keys: Vec<String> = valkey.ask("KEYS *");
    assert!(keys.len() > 15);
    for key in keys {
        assert!(
            key.starts_with("eu:1:")
                && !key.contains('{')
                && valkey.ask::<i64>(&format!("PTTL {key}")) != -1,
            "{key}"
        );
    }
}

#[test]
fn a_primary_under_sentinel_behaves() {
    let [_primary, _replica, sentinel] = Valkey::with_sentinel();
    let absent = levee_test_support::free_address();
    Replicas::start(2, &format!("--store redis+sentinel://{absent},{}/main", sentinel.address))
        .behave();
}

#[test]
fn a_cluster_behaves() {
    let nodes = Valkey::cluster();
    Replicas::start(2, &format!("--store {}", nodes[0].url())).behave();
    assert!(nodes.iter().all(|node| !node.counters().is_empty()
        && !node.ask::<String>("INFO errorstats").contains("CROSSSLOT")));
}

#[test]
fn a_share_is_rounded_down_but_never_to_nothing() {
    let replicas = Replicas::start(1, "--store memory --share 33.3");
    assert_eq!(
        ["large", "bucket", "brief"].map(|policy| replicas.remaining("a", policy)),
        [2_664, 3 + 13, 1]
    );
    assert_eq!(replicas.race("a", &["fixed"]), 16);
}

#[test]
fn usage_is_copied_between_stores_and_a_second_copy_adds_nothing() {
    let (nodes, folder) = (Valkey::cluster(), Folder::with(&[]));
    let [old, new] = ["old", "new"].map(|name| folder.path(name).display().to_string());
    let policies = ["fixed", "sliding", "bucket", "log", "slots"];
    let embedded = Replicas::start(1, &format!("--store {old}"));
    (0..7).for_each(|_| drop(embedded.call(1, vec![request("acme", &policies)])));
    let copy = |from: &str, to: &str| folder.levee(&format!("copy --from {from} --to {to}"));
    copy(&old, &nodes[0].url()).failed(2, "in use by another limiter");
    copy(&new, &nodes[0].url()).failed(2, "there is no store in");
    drop(embedded);

    for (from, to) in [(old, nodes[0].url()), (nodes[1].url(), new)] {
        assert!(copy(&from, &to).succeeded().starts_with("Copied 5 live counters"));
        assert!(copy(&from, &to).succeeded().starts_with("Copied 0 live counters"));
        let replicas = Replicas::start(1, &format!("--store {to}"));
        assert_eq!(policies.map(|policy| replicas.remaining("acme", policy)), [43; 5]);
    }
}
