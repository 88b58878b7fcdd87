//! An account's own limits and billing day, from the keys file, an endpoint and claims.

use levee::account::AccountId;
use levee::wire::live::{Effect, NewLimit};
use levee_host_test::Setup;
use serde_json::{Value, json};

use super::*;

const CLAIMS: &str = r#""usage_path": "/usage", "identity":
    {"account": "claim:sub", "tier": "claim:plan", "billing_day": "claim:day", "limits": "claim:app.limits"},"#;

fn keys_with(terms: Value) -> String {
    let mut keys: Value = serde_json::from_str(KEYS).unwrap();
    keys["accounts"] = json!({"ann": terms});
    keys.to_string()
}

fn with_limit(limit: impl Into<Value>) -> String {
    keys_with(json!({"limits": {"p": limit.into()}}))
}

fn limit_told(fleet: &mut Harness, key: &str) -> Option<u64> {
    fleet.send(with_key(key)).number("x-ratelimit-limit")
}

#[test]
fn an_own_limit_holds_in_both_scopes_and_changes_as_soon_as_a_tier_would() {
    for scope in SCOPES {
        let file = two_plans("", 2, 3, &format!("{MONTHLY}, {scope}"));
        let mut fleet = Setup::new(file).keys(with_limit(5)).workers(2).start().unwrap();
        assert_eq!(
            ["free-1", "free-2", "pro"].map(|key| fleet.admitted(9, &with_key(key))),
            [5, 0, 3]
        );
        for (keys, admitted) in [(with_limit(7), 2), (with_limit("unlimited"), 9), (KEYS.into(), 0)]
        {
            fleet.reload_keys(keys).unwrap();
            fleet.advance(seconds(1));
            assert_eq!(fleet.admitted(9, &with_key("free-1")), admitted, "{scope}");
        }
    }
}

#[test]
fn a_live_override_comes_first_and_then_the_policy_file_s() {
    let mut fleet = Setup::new(two_plans("", 2, 3, MONTHLY)).keys(with_limit(50)).start().unwrap();
    assert_eq!(limit_told(&mut fleet, "free-1"), Some(50));
    let live =
        |limit| Effect::Override { account: AccountId::of(b"ann"), policy: "p".into(), limit };
    fleet.add_rule(live(NewLimit::Percent(200)), seconds(10));
    assert_eq!(limit_told(&mut fleet, "free-1"), Some(100));
    fleet.advance(seconds(20));
    fleet.reload(two_plans(r#""overrides": {"ann": {"p": 60}},"#, 2, 3, MONTHLY)).unwrap();
    assert_eq!(limit_told(&mut fleet, "free-1"), Some(60));
    fleet.add_rule(live(NewLimit::Units(70)), seconds(10));
    assert_eq!(limit_told(&mut fleet, "free-1"), Some(70));
}

#[test]
fn an_own_limit_can_cap_an_unlimited_plan() {
    let file = policy(r#""name": "p", "tier": "*", "limit": "unlimited", "window": "month""#);
    let mut fleet = Setup::new(file).keys(with_limit(4)).workers(2).start().unwrap();
    assert_eq!(["free-1", "pro"].map(|key| fleet.admitted(9, &with_key(key))), [4, 9]);
}

#[test]
fn a_worker_that_never_heard_of_the_account_goes_by_its_terms_in_an_outage() {
    for scope in SCOPES {
        for (is_withdrawn, admitted) in [(false, 4), (true, 1)] {
            let file = two_plans("", 3, 9, &format!("{MONTHLY}, {scope}"));
            let mut fleet = Setup::new(file).keys(with_limit(6)).workers(3).start().unwrap();
            assert_eq!(fleet.admitted(1, &with_key("free-1").on_worker(0)), 1);
            if is_withdrawn {
                fleet.reload_keys(KEYS).unwrap();
            }
            assert_eq!(fleet.admitted(1, &with_key("free-1").on_worker(1)), 1);
            fleet.stop_limiter();
            assert_eq!(fleet.admitted(9, &with_key("free-1").on_worker(2)), admitted, "{scope}");
        }
    }
}

#[test]
fn an_endpoint_s_terms_reach_a_limiter_that_has_not_looked_the_account_up() {
    let folder = tempfile::tempdir().unwrap();
    let mut fleet =
        Setup::new(two_plans(r#""usage_path": "/usage","#, 2, 3, r#""window": "billing_month""#))
            .keys(keys_with(json!({"billing_day": 20, "limits": {"p": 6}})))
            .store(folder.path())
            .at("2027-01-19T23:59:00Z")
            .start()
            .unwrap();
    fleet.set_lookup_delay(millis(5)..=millis(5));
    assert_eq!(fleet.admitted(2, &with_key("free-1")), 2);
    fleet.kill_limiter();
    fleet.start_limiter();
    assert_eq!((fleet.admitted(9, &with_key("free-1")), fleet.lookups()), (4, 1));

    fleet.kill_limiter();
    fleet.advance(seconds(70));
    assert_eq!(fleet.admitted(4, &with_key("free-1")), 4);
    fleet.start_limiter();
    assert_eq!(charged(&mut fleet, "free-1"), 4);
}

#[test]
fn a_token_s_terms_hold_at_the_limiter_on_the_usage_page_and_in_an_outage() {
    let file = two_plans(CLAIMS, 2, 3, r#""window": "billing_month""#);
    let mut fleet = Setup::new(file).workers(2).at("2027-01-10T00:00:00Z").start().unwrap();
    let claims = json!({"sub": "ann", "plan": "free", "day": 20, "app": {"limits": {"p": 6}}});
    let page = fleet.send(Request::get("/usage").claims(claims.clone())).body;
    let line = &serde_json::from_str::<Value>(&page).unwrap()["limits"][0];
    assert_eq!((&line["limit"], &line["resets_at"]), (&json!(6), &json!("2027-01-20T00:00:00Z")));

    let request = Request::get("/").claims(claims);
    assert_eq!(fleet.admitted(4, &request.clone().on_worker(0)), 4);
    fleet.stop_limiter();
    assert_eq!(fleet.admitted(9, &request.clone().on_worker(1)), 2);
    fleet.start_limiter();
    fleet.advance(seconds(20));
    assert_eq!(fleet.send(request).number("retry-after"), Some(10 * 86_400 - 20));
}

#[test]
fn terms_that_cannot_be_used_leave_the_caller_its_plan() {
    let mut fleet =
        Setup::new(two_plans(CLAIMS, 2, 3, r#""window": "billing_month""#)).start().unwrap();
    let unusable = [
        json!({"other": 9}),
        json!({"p": 2.5}),
        json!({"p": -1}),
        json!({"p": 1e16}),
        json!({"p": [9]}),
        json!(9),
    ];
    for (account, limits) in unusable.into_iter().enumerate() {
        let claims = json!({"sub": account, "plan": "pro", "day": 45, "app": {"limits": limits}});
        assert_eq!(fleet.admitted(9, &Request::get("/").claims(claims)), 3, "{limits}");
    }
}

#[test]
fn an_own_limit_in_money_is_in_the_currency() {
    let prices = r#""usage_path": "/usage", "prices": {"m": {"input": 1, "output": 1}},"#;
    let file =
        two_plans(prices, 2, 3, r#""route": "/v1/*", "window": "month", "cost": {"llm": "money"}"#);
    let mut fleet = Setup::new(file).keys(with_limit(19.99)).start().unwrap();
    let page = fleet.send(Request::get("/usage").key("free-1")).body;
    assert_eq!(serde_json::from_str::<Value>(&page).unwrap()["limits"][0]["limit"], json!(19.99));
}

#[test]
fn a_late_report_from_a_worker_that_heard_only_the_name_keeps_a_new_billing_day() {
    let fields = r#""window": "billing_month", "cost": {"response_header": "x-cost"}"#;
    let mut fleet =
        Setup::new(two_plans("", 100, 100, fields)).keys(KEYS).workers(2).start().unwrap();
    fleet.set_lookup_delay(millis(5)..=millis(5));
    let slow = with_key("free-1").on_worker(0).takes(seconds(60)).origin_header("x-cost", "9");
    let ticket = fleet.begin(slow);
    fleet.advance(seconds(1));
    let first_end = fleet.billed("ann", "p")[0].end();
    fleet.reload_keys(keys_with(json!({"billing_day": 15}))).unwrap();
    for _ in 0..3 {
        fleet.advance(seconds(10));
        fleet.send(with_key("free-1").on_worker(1));
    }
    let end = fleet.billed("ann", "p")[0].end();
    assert_ne!(end, first_end);
    fleet.finish(ticket);
    fleet.advance(seconds(5));
    let period = &fleet.billed("ann", "p")[0];
    assert_eq!((period.end(), period.used()), (end, 12));
}

#[test]
fn a_late_report_does_not_bring_back_the_terms_that_its_worker_last_heard() {
    let fields = r#""window": "month", "cost": {"response_header": "x-cost"}"#;
    let keys = |limit: u64| keys_with(json!({"limits": {"p": limit}}));
    let mut fleet =
        Setup::new(two_plans("", 100, 100, fields)).keys(keys(10)).proxies(2).start().unwrap();
    fleet.set_lookup_delay(millis(5)..=millis(5));
    let slow = with_key("free-1").on_proxy(0).takes(seconds(120)).origin_header("x-cost", "9");
    let ticket = fleet.begin(slow);
    fleet.advance(seconds(1));
    fleet.reload_keys(keys(50)).unwrap();
    for _ in 0..3 {
        fleet.advance(seconds(10));
        fleet.send(with_key("free-1").on_proxy(1));
    }
    fleet.finish(ticket);
    fleet.advance(seconds(5));
    let period = &fleet.billed("ann", "p")[0];
    assert_eq!((period.limit(), period.used(), period.overage()), (Some(50), 12, 0));
}
