//! The limiter on a Valkey that is further away than its callers wait.

use std::time::Duration;

use levee::wire::{self, Call, Failure, Item, ItemResult};
use levee::{Config, Millis};
use levee_host_test::Request;
use levee_test_support::{Relay, Valkey, free_address, send, wait_until};

use crate::serve::ask;
use crate::stores::{POLICIES, Replicas, request};

/// Asks one of the replicas, and waits for the default timeout and then this much more.
fn call(
    replicas: &Replicas,
    replica: usize,
    grace: Millis,
    item: Item,
) -> Result<ItemResult, Failure> {
    let digest = Config::parse(POLICIES.as_bytes()).unwrap().digest;
    let call = Call { digest, timeout: Millis(50), grace, items: vec![item], ..Call::default() };
    ask(replicas.limiters[replica].address, &[], |sent| *sent = call).remove(0)
}

#[test]
fn a_lease_that_lands_after_its_caller_has_given_up_is_returned() {
    let valkey = Valkey::start("");
    let relay = Relay::start(valkey.address, Duration::from_millis(25));
    let far = Replicas::start(1, &format!("--store redis://{}", relay.address));
    let mut wish = request("a", &["large"]);
    wish.hits[0].want = 100;
    // The read is in time and the swap is not, unless the machine is so busy that no swap leaves.
    wait_until("a swap is late", || {
        let failure = call(&far, 0, Millis::ZERO, wish.clone()).err();
        assert!(failure.is_some());
        failure == Some(Failure::Unconfirmed)
    });
    wait_until("only the request is charged", || far.remaining("a", "large") == 7_999);
}

#[test]
fn a_caller_that_takes_late_answers_gets_them_and_the_slowness_is_reported() {
    let (valkey, admin) = (Valkey::start(""), free_address());
    let relay = Relay::start(valkey.address, Duration::from_millis(80));
    let mut far = Replicas::start(1, &format!("--admin {admin} --store redis://{}", relay.address));
    let decision = call(&far, 0, wire::GRACE, request("a", &["large"])).unwrap();
    assert_eq!(decision.counters[0].status.remaining, 7_999);
    far.limiters[0].process.wait_for("the store is slow", 1);
    let metrics = send(admin, &Request::get("/metrics").host("127.0.0.1")).body;
    assert!(metrics.contains("levee_limiter_slow_store_calls_total 1\n"), "{metrics}");
}

#[test]
fn swaps_that_replicas_lose_to_each_other_refuse_nobody_and_charge_each_request_once() {
    let valkey = Valkey::start("");
    let relay = Relay::start(valkey.address, Duration::from_millis(8));
    let replicas = Replicas::start(2, &format!("--store redis://{}", relay.address));
    for (account, grace) in [("patient", wire::GRACE), ("hasty", Millis::ZERO)] {
        let racer = |replica| {
            let results =
                (0..25).map(|_| call(&replicas, replica, grace, request(account, &["large"])));
            results.collect::<Vec<_>>()
        };
        let results = std::thread::scope(|threads| {
            let racers = [0, 1, 0, 1].map(|replica| threads.spawn(move || racer(replica)));
            racers.map(|racer| racer.join().unwrap()).concat()
        });
        let mut statuses = results.iter().flatten().map(|decision| decision.counters[0].status);
        assert!(statuses.all(|status| status.wait.is_none() && status.remaining >= 7_900));
        let carried_out =
            results.iter().filter(|result| !matches!(result, Err(Failure::NotApplied)));
        let expected = 8_000 - carried_out.count() as u64;
        wait_until("each is charged once", || replicas.remaining(account, "large") == expected);
    }
}
