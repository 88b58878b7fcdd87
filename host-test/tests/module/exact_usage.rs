//! What is shown as used counts admitted requests, and never the units that workers have on lease.

use levee_host_test::{Harness, Outage, Request};

use crate::{MONTHLY, charged, fleet, millis, seconds, two_plans, with_key};

const RATE: u64 = 500;

fn quota(window: &str) -> Harness {
    fleet(two_plans(r#""usage_path": "/usage","#, 10, 1_000_000, window))
}

/// Sends so many requests at [`RATE`], which is enough for each worker to get leases.
fn send(fleet: &mut Harness, requests: u64) {
    for _ in 0..requests {
        assert_eq!(fleet.send(with_key("pro")).status, 200);
        fleet.advance(millis(1_000 / RATE));
    }
}

/// What is shown as used and as remaining right now.
fn shown(fleet: &mut Harness) -> (u64, u64) {
    let page = fleet.send(Request::get("/usage").key("pro")).body;
    let line = &serde_json::from_str::<serde_json::Value>(&page).unwrap()["limits"][0];
    (line["used"].as_u64().unwrap(), line["remaining"].as_u64().unwrap())
}

#[test]
fn a_busy_customer_never_sees_more_than_it_has_sent() {
    for window in [MONTHLY, r#""window": "1h""#] {
        let mut fleet = quota(window);
        for sent in (1..=30).map(|round| round * 100) {
            send(&mut fleet, 100);
            let (used, _) = shown(&mut fleet);
            assert!(used <= sent && used + 2 * RATE >= sent, "{window}: {used} of {sent}");
        }
        assert!(fleet.limiter_calls() < 1_000, "leases should have spared most calls");
        assert_eq!(charged(&mut fleet, "pro"), 3_000);
    }
}

#[test]
fn killed_proxies_leave_the_figure_a_little_short_and_cost_the_quota_little() {
    for requests in [2_000, 2_100, 2_200, 2_300] {
        let mut fleet = quota(MONTHLY);
        send(&mut fleet, requests);
        fleet.crash_proxy(0);
        fleet.crash_proxy(1);
        fleet.advance(seconds(20));
        let (used, remaining) = shown(&mut fleet);
        assert!(used <= requests && used + 2 * RATE >= requests, "{used} of {requests}");
        let lost = 1_000_000 - remaining - requests;
        assert!(lost <= 2 * RATE, "the quota has lost {lost}");
    }
}

#[test]
fn leased_units_that_refused_requests_give_back_are_not_billed() {
    let mut fleet = fleet(
        r#"{"policies": [{"name": "quota", "tier": "*", "limit": 1000000, "window": "month"},
            {"scope": "central", "key": "global", "algorithm": "concurrency", "limit": 1}]}"#,
    );
    fleet.begin(with_key("pro").takes(seconds(10)));
    fleet.advance(millis(100));
    for _ in 0..2_000 {
        assert_eq!(fleet.send(with_key("pro")).status, 429);
        fleet.advance(millis(1_000 / RATE));
    }
    fleet.advance(seconds(20));
    let billed: u64 = fleet.billed("acme", "quota").iter().map(|period| period.used()).sum();
    assert_eq!(billed, 1);
}

#[test]
fn leases_that_end_during_an_outage_are_billed_afterwards() {
    let mut fleet = quota(MONTHLY);
    send(&mut fleet, 1_000);
    fleet.set_outage(Some(Outage::Refused));
    send(&mut fleet, 2_000);
    fleet.set_outage(None);
    assert_eq!(charged(&mut fleet, "pro"), 3_000);
    assert_eq!(shown(&mut fleet), (3_000, 997_000));
}

#[test]
fn a_killed_proxy_s_leases_are_not_shown_as_used_under_a_limit_for_each_key() {
    let mut fleet = quota(&format!(r#"{MONTHLY}, "key": "api_key""#));
    send(&mut fleet, 2_100);
    fleet.crash_proxy(0);
    fleet.crash_proxy(1);
    fleet.advance(seconds(20));
    let (used, remaining) = shown(&mut fleet);
    assert!(remaining < 1_000_000 - 2_100, "no lease was lost");
    assert!((2_100 - 2 * RATE..=2_100).contains(&used), "{used}");
}
