//! A limiter or a store that answers after the requests have stopped waiting.

use levee_host_test::{Outage, Setup};

use super::*;

const USAGE: &str = r#""usage_path": "/usage","#;

fn start(file: String) -> Harness {
    Setup::new(file).keys(KEYS).workers(2).start().unwrap()
}

fn set_round_trip(fleet: &mut Harness, milliseconds: u64) {
    fleet.set_delay(millis(milliseconds / 2)..=millis(milliseconds / 2));
}

/// Sends the request at this interval for so many seconds, and counts those that reach the origin.
fn admitted_steadily(fleet: &mut Harness, request: &Request, interval: u64, seconds: u64) -> u64 {
    let begin = |_| {
        let ticket = fleet.begin(request);
        fleet.advance(millis(interval));
        ticket
    };
    let tickets: Vec<_> = (0..seconds * 1_000 / interval).map(begin).collect();
    tickets.into_iter().filter(|ticket| fleet.finish(*ticket).forwarded).count() as u64
}

#[test]
fn behind_a_far_limiter_or_a_slow_store_every_request_is_admitted_and_charged_once() {
    for (network, store) in [(80, 0), (200, 0), (2, 60), (2, 600), (44, 10), (1_500, 1_500)] {
        for interval in [5, 300] {
            let mut fleet = start(two_plans(USAGE, 2, 20_000, MONTHLY));
            set_round_trip(&mut fleet, network);
            fleet.set_store_delay(millis(store / 2)..=millis(store));
            let admitted = admitted_steadily(&mut fleet, &with_key("pro"), interval, 6);
            assert_eq!(admitted, 6_000 / interval, "{network} {store} {interval}");
            assert_eq!(charged(&mut fleet, "pro"), admitted, "{network} {store} {interval}");
        }
    }
}

#[test]
fn a_request_stops_waiting_at_the_timeout_and_the_proxy_says_that_the_limiter_is_slow() {
    let mut fleet = start(two_plans("", 2, 100, MONTHLY));
    set_round_trip(&mut fleet, 200);
    assert_eq!(fleet.send(with_key("pro")).delay, millis(50));
    fleet.advance(seconds(1));
    assert_eq!(fleet.counter("levee.central.late_calls"), Some(1));
    assert!(fleet.logs().iter().any(|line| line.contains("raise central.timeout")));
}

#[test]
fn a_late_answer_teaches_the_proxy_the_key_s_plan_and_usage() {
    let mut fleet =
        Setup::new(two_plans("", 5, 100, MONTHLY)).keys(KEYS).proxies(2).start().unwrap();
    assert_eq!(fleet.admitted(3, &with_key("free-1").on_proxy(0)), 3);
    set_round_trip(&mut fleet, 200);
    assert_eq!(admitted_steadily(&mut fleet, &with_key("free-1").on_proxy(1), 500, 10), 2);
}

#[test]
fn a_request_that_was_turned_away_is_refunded_what_its_late_call_charged() {
    let mut fleet =
        start(two_plans(USAGE, 2, 20_000, r#""window": "month", "on_failure": "closed""#));
    set_round_trip(&mut fleet, 200);
    let admitted = admitted_steadily(&mut fleet, &with_key("pro"), 5, 3);
    assert!(admitted < 600);
    assert_eq!(charged(&mut fleet, "pro"), admitted);
}

#[test]
fn calls_that_take_twenty_seconds_are_still_settled_and_hold_up_no_others() {
    for on_failure in ["local", "closed"] {
        let fields = format!(r#""window": "month", "on_failure": "{on_failure}""#);
        let mut fleet = start(two_plans(USAGE, 2, 20_000, &fields));
        let mut admitted = admitted_steadily(&mut fleet, &with_key("pro"), 5, 2);
        // Some calls get through, as when one of several replicas is frozen.
        for _ in 0..300 {
            for round_trip in [20_000, 2] {
                set_round_trip(&mut fleet, round_trip);
                admitted += u64::from(fleet.send(with_key("pro")).forwarded);
                fleet.advance(millis(10));
            }
        }
        fleet.advance(seconds(5));
        assert_eq!(admitted_steadily(&mut fleet, &with_key("pro"), 5, 1), 200, "{on_failure}");
        assert_eq!(charged(&mut fleet, "pro"), admitted + 200, "{on_failure}");
    }
}

#[test]
fn a_permit_that_a_late_call_takes_is_kept_only_while_its_request_runs() {
    let fields = r#""scope": "central", "algorithm": "concurrency", "limit": 1, "ttl": "1h""#;
    for (round_trip, runs_on) in [(3_800, false), (20_000, false), (20_000, true)] {
        let mut fleet = Setup::new(policy(fields)).proxies(2).start().unwrap();
        assert!(fleet.send(Request::get("/").on_proxy(0)).forwarded);
        fleet.advance(seconds(1));
        set_round_trip(&mut fleet, round_trip);
        let takes = if runs_on { seconds(60) } else { millis(100) };
        fleet.begin(Request::get("/").on_proxy(0).takes(takes));
        fleet.advance(millis(10));
        set_round_trip(&mut fleet, 2);
        fleet.advance(seconds(25));
        assert_eq!(fleet.send(Request::get("/").on_proxy(1)).forwarded, !runs_on, "{round_trip}");
    }
}

#[test]
fn the_origin_s_cost_is_charged_whether_it_or_the_late_answer_comes_first() {
    let fields = r#""window": "month", "cost": {"default": 10, "response_header": "x-cost"}"#;
    for (takes, cost) in [(20, 3), (20, 40), (900, 3), (900, 40), (900, 10)] {
        let mut fleet = start(two_plans(USAGE, 10, 1_000, fields));
        set_round_trip(&mut fleet, 200);
        fleet.send(with_key("pro").takes(millis(takes)).origin_header("x-cost", cost.to_string()));
        assert_eq!(charged(&mut fleet, "pro"), cost, "{takes} ms");
    }
}

#[test]
fn the_origin_s_cost_is_charged_if_the_limiter_returns_during_the_request() {
    let fields = r#""window": "month", "cost": {"default": 100, "response_header": "x-cost"}"#;
    for (patience, expected) in [(60, 3), (20, 100)] {
        let mut fleet = start(two_plans(USAGE, 100, 1_000, fields));
        fleet.stop_limiter();
        let slow = with_key("pro").takes(seconds(30)).origin_header("x-cost", "3");
        let ticket = fleet.begin(slow.leaves_after(seconds(patience)));
        fleet.advance(seconds(1));
        fleet.start_limiter();
        fleet.finish(ticket);
        assert_eq!(charged(&mut fleet, "pro"), expected);
    }
}

#[test]
fn invented_keys_gain_nothing_from_a_store_that_is_slow_or_failing() {
    for is_slow in [true, false] {
        let mut fleet = Setup::new(two_plans("", 3, 1_000, MONTHLY)).keys(KEYS).start().unwrap();
        fleet.set_store_failing(!is_slow);
        if is_slow {
            fleet.set_store_delay(millis(200)..=millis(200));
        }
        assert!(fleet.send(with_key("pro")).forwarded);
        let invented = (0..200).map(|number| with_key(&format!("invented-{number}")));
        let admitted =
            statuses(&mut fleet, invented).iter().filter(|status| **status == 200).count();
        assert_eq!(admitted, 3, "slow: {is_slow}");
        assert_eq!(fleet.admitted(20, &with_key("pro")), 20);
    }
}

#[test]
fn a_call_that_ends_long_after_the_limiter_is_back_does_not_open_the_breaker() {
    let mut fleet = start(two_plans("", 2, 1_000, r#""window": "month", "on_failure": "closed""#));
    fleet.set_outage(Some(Outage::Partitioned));
    assert_eq!(admitted_steadily(&mut fleet, &with_key("pro"), 10, 1), 0);
    fleet.set_outage(None);
    fleet.advance(seconds(1));
    assert_eq!(admitted_steadily(&mut fleet, &with_key("pro"), 10, 5), 500);
}

#[test]
fn what_waits_for_a_failing_store_is_dropped_once_it_has_expired() {
    let fields =
        r#""scope": "central", "limit": 100000, "window": "10s", "count": {"status": 401}"#;
    let mut fleet = Setup::new(policy(fields)).start().unwrap();
    let tickets: Vec<_> = (0..2_000).map(|n| fleet.begin(stranger(n).takes(seconds(1)))).collect();
    fleet.advance(millis(500));
    fleet.set_store_failing(true);
    tickets.into_iter().for_each(|ticket| assert!(fleet.finish(ticket).forwarded));
    (0..2_000).for_each(|n| assert!(fleet.send(stranger(n).origin_status(401)).forwarded));
    fleet.advance(seconds(30));
    let calls = fleet.limiter_calls();
    fleet.advance(seconds(30));
    assert_eq!(fleet.limiter_calls(), calls);
}

#[test]
fn the_slots_that_are_freed_while_the_store_fails_take_bounded_memory() {
    let fields = r#""scope": "central", "algorithm": "concurrency", "limit": 50000, "ttl": "1h""#;
    let mut fleet = Setup::new(policy(fields)).start().unwrap();
    let mut round = || {
        fleet.set_store_failing(false);
        let tickets: Vec<_> =
            (0..15_000).map(|_| fleet.begin(Request::get("/").takes(millis(300)))).collect();
        fleet.set_store_failing(true);
        tickets.into_iter().for_each(|ticket| drop(fleet.finish(ticket)));
        fleet.module_memory()
    };
    let sizes = [(); 8].map(|()| round());
    assert_eq!(sizes[5], sizes[7]);
}

#[test]
fn invented_keys_gain_nothing_from_a_slow_store_after_a_pause_or_with_every_call_late() {
    let mut fleet = Setup::new(two_plans("", 0, 1_000_000, MONTHLY)).keys(KEYS).start().unwrap();
    fleet.set_store_delay(millis(3_000)..=millis(3_000));
    assert!(fleet.send(with_key("pro")).forwarded);
    fleet.advance(seconds(60));
    let mut tickets = Vec::new();
    for number in 0..2_000 {
        tickets.push(fleet.begin(with_key(&format!("invented-{number}"))));
        fleet.begin(with_key("pro"));
        fleet.advance(millis(2));
    }
    assert!(tickets.into_iter().all(|ticket| !fleet.finish(ticket).forwarded));
}
