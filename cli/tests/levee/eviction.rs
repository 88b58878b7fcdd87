//! The budget for counters that clients can multiply, in running limiters and on real Valkey.

use std::net::SocketAddr;
use std::ops::Range;

use levee::Config;
use levee::account::{Account, AccountId, TierId};
use levee::wire::{Credential, Hit, Item, Principal, Purpose};
use levee_host_test::Request;
use levee_test_support::{Valkey, free_address, send, wait_until};

use crate::rig::{Folder, Limiter, checkout};

const BUDGET: usize = 10_000;
const POLICIES: &str = r#"{"policies": [
    {"name": "header", "scope": "central", "key": "header:x-id", "limit": 10, "window": "366d"},
    {"name": "strike", "scope": "central", "key": "header:x-id", "limit": 1, "window": "1s", "penalty": ["1h"]},
    {"name": "quota", "tier": "*", "limit": 1000, "window": "366d"},
    {"name": "joined", "tier": "*", "key": ["account", "header:x-id"], "limit": 10, "window": "366d"}]}"#;
const HEADER: usize = 0;
const STRIKE: usize = 1;
const QUOTA: usize = 2;
const JOINED: usize = 3;

/// A request with this value of the header. Under a tier's policy it comes from an account.
fn request(policy: usize, id: u32, cost: u64) -> Item {
    let account = Account { id: AccountId::of(b"acme"), tier: TierId::of(b"pro") };
    let credential = if policy >= QUOTA { Credential::Account(account) } else { Credential::None };
    let parts = (policy != QUOTA).then(|| AccountId::of(&id.to_le_bytes()).0);
    Item {
        principal: Principal { credential, address: None },
        purpose: Purpose::Decide,
        request: 0,
        hits: vec![Hit { cost, ..Hit::without_cost(policy, parts) }],
    }
}

struct Replica {
    limiter: Limiter,
    admin: SocketAddr,
}

impl Replica {
    fn start(store: &str) -> Replica {
        let admin = free_address();
        let options = format!("--store {store} --admin {admin} --max-anonymous-counters {BUDGET}");
        let folder = Folder::with(&[("levee.json", POLICIES)]);
        Replica { limiter: Limiter::start_in(folder, &options), admin }
    }

    fn send(&self, items: Vec<Item>) -> Vec<levee::LimitStatus> {
        let results = crate::serve::ask(self.limiter.address, &[], |call| {
            call.digest = Config::parse(POLICIES.as_bytes()).unwrap().digest;
            (call.file, call.items, call.timeout) = (None, items, levee::Millis::SECOND.times(10));
        });
        results.into_iter().map(|result| result.unwrap().counters[0].status).collect()
    }

    fn remaining(&self, policy: usize, id: u32) -> u64 {
        self.send(vec![request(policy, id, 0)])[0].remaining
    }

    /// A request that costs 2 for each value of the header. None may be refused.
    fn spray(&self, policy: usize, ids: Range<u32>) {
        for first in ids.step_by(500) {
            let statuses =
                self.send((first..first + 500).map(|id| request(policy, id, 2)).collect());
            assert!(statuses.iter().all(|status| !status.refuses()));
        }
    }

    fn evictions(&self, pool: &str) -> usize {
        let metrics = send(self.admin, &Request::get("/metrics").host("127.0.0.1")).body;
        let name = format!("levee_limiter_evictions_total{{pool=\"{pool}\"}} ");
        metrics.lines().find_map(|line| line.strip_prefix(&name)).unwrap().parse().unwrap()
    }

    fn warnings(&self) -> usize {
        self.limiter.process.output().matches("raise --max-anonymous-counters").count()
    }
}

/// Sprays 40,000 anonymous counters through these replicas at once, past some that have to stay.
fn spray_anonymous_counters(replicas: &[Replica]) {
    let first = &replicas[0];
    first.send(vec![
        request(QUOTA, 0, 1),
        request(JOINED, 0, 1),
        request(HEADER, 1, 1),
        request(HEADER, 2, 3),
        request(HEADER, 3, 10),
        request(STRIKE, 4, 1),
        request(STRIKE, 4, 1),
    ]);
    let each = 40_000 / replicas.len() as u32;
    std::thread::scope(|threads| {
        for (replica, number) in replicas.iter().zip(1..) {
            threads.spawn(move || replica.spray(HEADER, number * each..(number + 1) * each));
        }
    });
    wait_until("the excess is evicted", || {
        replicas.iter().map(|replica| replica.evictions("anonymous")).sum::<usize>() >= 30_000
    });
    let kept = [(QUOTA, 0), (JOINED, 0), (HEADER, 1), (HEADER, 2), (HEADER, 3)];
    assert_eq!(kept.map(|(policy, id)| first.remaining(policy, id)), [999, 9, 10, 7, 0]);
    assert!(first.send(vec![request(STRIKE, 4, 1)])[0].blocked_for.is_some());
    assert_eq!((first.evictions("accounts"), first.warnings()), (0, 1));
}

/// Besides the budget there may be this many counters that are in no pool, or in the other one.
fn wait_until_within_budget(nodes: &[Valkey], others: usize) {
    let counters = || nodes.iter().map(|node| node.counters().len()).sum::<usize>();
    wait_until("the evicted keys are gone", || counters() <= BUDGET + others);
    assert!(counters() > BUDGET * 7 / 10, "{}", counters());
}

#[test]
fn a_folder_evicts_the_least_used_and_says_so_once() {
    spray_anonymous_counters(&[Replica::start("usage")]);
}

#[test]
fn replicas_share_one_budget_under_the_documented_acl() {
    let page = std::fs::read_to_string(checkout().join("docs/redis.md")).unwrap();
    let user = page.lines().find_map(|line| line.strip_prefix("ACL SETUSER ")).unwrap();
    let valkey = Valkey::start(&format!("user {user}"));
    let url = format!("redis://levee:PASSWORD@{}", valkey.address);
    spray_anonymous_counters(&[Replica::start(&url), Replica::start(&url)]);
    for bucket in valkey.ask::<Vec<String>>("KEYS *:index1:*") {
        assert!(valkey.ask::<i64>(&format!("PTTL {bucket}")) > 0, "{bucket}");
    }
    wait_until_within_budget(&[valkey], 2);
}

#[test]
fn a_cluster_keeps_to_the_budget() {
    let nodes = Valkey::cluster();
    spray_anonymous_counters(&[Replica::start(&nodes[0].url())]);
    wait_until_within_budget(&nodes, 2);
}

#[test]
fn an_account_that_sprays_on_valkey_is_bounded_and_evicts_only_its_like() {
    let valkey = Valkey::start("");
    let replica = Replica::start(&valkey.url());
    replica.send(vec![request(QUOTA, 0, 1), request(HEADER, 1, 1)]);
    replica.spray(JOINED, 0..25_000);
    wait_until_within_budget(std::slice::from_ref(&valkey), 2);
    assert_eq!([replica.remaining(QUOTA, 0), replica.remaining(HEADER, 1)], [999, 9]);
    assert!(replica.evictions("accounts") >= 15_000 && replica.evictions("anonymous") == 0);
}

#[test]
fn copied_counters_keep_their_usage_and_join_the_budget_at_their_next_change() {
    let (from, to) = (Valkey::start(""), Valkey::start(""));
    Replica::start(&from.url()).spray(HEADER, 0..2_000);
    let folder = Folder::with(&[]);
    for (source, target) in [(from.url(), "usage".into()), ("usage".into(), to.url())] {
        let printed = folder.levee(&format!("copy --from {source} --to {target}")).succeeded();
        assert_eq!(printed, "Copied 2000 live counters of 2000.\n");
    }
    let replica = Replica::start(&to.url());
    assert_eq!(replica.send(vec![request(HEADER, 1, 1)])[0].remaining, 7);
    for first in (10_000..40_000).step_by(500) {
        replica.send((first..first + 500).map(|id| request(HEADER, id, 5)).collect());
    }
    wait_until("the changed counter is evicted", || replica.remaining(HEADER, 1) == 10);
    assert_eq!(replica.remaining(HEADER, 2), 8);
}

#[test]
fn a_budget_too_small_to_limit_anyone_is_refused() {
    Folder::with(&[("levee.json", POLICIES)])
        .levee("serve --config levee.json --max-anonymous-counters 9999")
        .failed(2, "at least 10000");
}
