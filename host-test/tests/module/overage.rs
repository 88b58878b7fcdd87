//! `overage`: units that an account is admitted past its limit.

use levee_host_test::{Outage, Response, Setup};
use serde_json::{Value, json};

use super::*;

const USAGE: &str = r#""usage_path": "/usage","#;

fn quota(top_level: &str, fields: &str) -> String {
    file(top_level, &format!(r#""name": "quota", "tier": "*", "window": "month", {fields}"#))
}

/// One letter for each request: `.` within the limit, `o` marked as overage, `x` refused.
fn outcomes(proxy: &mut Harness, times: usize, request: &Request) -> String {
    let letter = |response: Response| match (response.status, &response.overage[..]) {
        (200, []) => '.',
        (200, [policy]) if policy == "quota" => 'o',
        (429, []) => 'x',
        _ => panic!("{response:?}"),
    };
    (0..times).map(|_| letter(proxy.send(request))).collect()
}

fn usage(proxy: &mut Harness, key: &str) -> Value {
    let page: Value =
        serde_json::from_str(&proxy.send(Request::get("/usage").key(key)).body).unwrap();
    let line = &page["limits"][0];
    json!([line["used"], line["remaining"], line["overage"], line["overage_limit"]])
}

#[test]
fn only_accounts_go_past_the_limit_and_only_those_requests_are_marked() {
    let overrides = r#""overrides": {"ann": {"quota": 4}, "oddity": {"quota": 0}},"#;
    for scope in SCOPES {
        let file = quota(overrides, &format!(r#""limit": 2, "overage": 3, {scope}"#));
        let mut proxy = Setup::new(file).keys(KEYS).workers(2).start().unwrap();
        let forging = with_key("pro").header("x-levee-overage", "a").header("X_Levee-Overage", "b");
        assert_eq!(outcomes(&mut proxy, 7, &forging), "..oooxx", "{scope}");
        assert_eq!(outcomes(&mut proxy, 8, &with_key("free-1")), "....ooox", "{scope}");
        assert_eq!(outcomes(&mut proxy, 1, &with_key("odd")), "x", "{scope}");
        assert_eq!(outcomes(&mut proxy, 3, &with_key("invented")), "..x", "{scope}");
        assert_eq!(outcomes(&mut proxy, 3, &from("203.0.113.9")), "..x", "{scope}");
        proxy.advance(seconds(31 * 86_400));
        assert_eq!(outcomes(&mut proxy, 3, &forging), "..o", "{scope}");
    }
}

#[test]
fn a_request_that_straddles_the_limit_is_overage_and_a_free_one_never_is() {
    for scope in SCOPES {
        let cost = r#""cost": {"default": 2, "routes": {"/free": 0}}"#;
        let file = quota("", &format!(r#""limit": 3, "overage": 4, {cost}, {scope}"#));
        let mut proxy = Setup::new(file).keys(KEYS).start().unwrap();
        assert_eq!(outcomes(&mut proxy, 4, &with_key("pro")), ".oox", "{scope}");
        assert_eq!(outcomes(&mut proxy, 1, &Request::get("/free").key("pro")), ".", "{scope}");
    }
}

#[test]
fn the_headers_and_the_usage_page_show_overage() {
    let names = ["limit", "remaining", "overage", "overage-remaining"];
    let headers =
        |response: Response| names.map(|name| response.number(&format!("x-ratelimit-{name}")));
    let mut proxy = fleet(quota(USAGE, r#""limit": 1, "overage": 2"#));
    assert_eq!(
        [(); 4].map(|()| headers(proxy.send(with_key("pro")))),
        [
            [Some(1), Some(0), None, None],
            [Some(1), Some(0), Some(1), Some(1)],
            [Some(1), Some(0), Some(2), Some(0)],
            [Some(1), Some(0), Some(2), Some(0)],
        ]
    );
    assert_eq!(usage(&mut proxy, "pro"), json!([3, 0, 2, 2]));

    let mut proxy = fleet(quota(USAGE, r#""limit": 0, "overage": "unlimited""#));
    assert_eq!(outcomes(&mut proxy, 40, &with_key("pro")), "o".repeat(40));
    assert_eq!(headers(proxy.send(with_key("pro"))), [Some(0), Some(0), Some(41), None]);
    assert_eq!(usage(&mut proxy, "pro"), json!([41, 0, 41, "unlimited"]));
    assert_eq!(outcomes(&mut proxy, 1, &from("203.0.113.9")), "x");
}

#[test]
fn a_proxy_without_its_limiter_goes_on_into_the_overage_of_accounts_that_it_knows() {
    let mut proxy =
        Setup::new(quota(USAGE, r#""limit": 3, "overage": 3"#)).keys(KEYS).start().unwrap();
    assert_eq!(outcomes(&mut proxy, 2, &with_key("pro")), "..");
    assert_eq!(outcomes(&mut proxy, 4, &with_key("odd")), "...o");
    proxy.set_outage(Some(Outage::ALL[0]));
    assert_eq!(outcomes(&mut proxy, 5, &with_key("pro")), ".ooox");
    assert_eq!(outcomes(&mut proxy, 3, &with_key("odd")), "oox");
    assert_eq!(outcomes(&mut proxy, 4, &with_key("free-1")), "...x");
    proxy.set_outage(None);
    assert_eq!(charged(&mut proxy, "pro"), 6);
}

#[test]
fn units_on_lease_at_another_worker_put_no_request_into_overage() {
    let mut proxy = fleet(quota(USAGE, r#""limit": 2000, "overage": 300"#));
    let on = |index| with_key("pro").on_proxy(index).on_worker(0);
    assert_eq!(outcomes(&mut proxy, 12, &on(0)), ".".repeat(12));
    let left = proxy.send(on(1)).number("x-ratelimit-remaining").unwrap();
    assert!(left < 2_000 - 13, "the first proxy has no lease");
    let seen = outcomes(&mut proxy, 2_000 - 13, &on(1));
    assert_eq!(seen, ".".repeat(2_000 - 13));
    proxy.advance(seconds(3));
    assert_eq!(outcomes(&mut proxy, 301, &on(1)), "o".repeat(300) + "x");
}

#[test]
fn busy_workers_mark_exactly_the_requests_past_the_limit() {
    let mut proxy = fleet(quota(USAGE, r#""limit": 3000, "overage": 500"#));
    let mut seen = String::new();
    for index in 0..3_600 {
        let request = with_key("pro").on_proxy(index % 2).on_worker(index / 2 % 2);
        seen += &outcomes(&mut proxy, 1, &request);
        proxy.advance(millis(20));
    }
    assert_eq!(seen, [".".repeat(3_000), "o".repeat(500), "x".repeat(100)].concat());
    assert!(proxy.limiter_calls() < 3_000, "{} calls", proxy.limiter_calls());
    assert_eq!(charged(&mut proxy, "pro"), 3_500);
}

#[test]
fn after_a_downgrade_the_page_shows_the_overage_that_is_billed() {
    let mut proxy = fleet(quota(USAGE, r#""limit": 10, "overage": 8"#));
    assert_eq!(outcomes(&mut proxy, 9, &with_key("pro")), ".".repeat(9));
    proxy.advance(seconds(5));
    proxy.reload(quota(USAGE, r#""limit": 3, "overage": 8"#)).unwrap();
    assert_eq!(outcomes(&mut proxy, 3, &with_key("pro")), "oox");
    assert_eq!(usage(&mut proxy, "pro"), json!([11, 0, 2, 8]));
    assert_eq!(proxy.billed("acme", "quota")[0].overage(), 2);
    let page = proxy.send(Request::get("/usage").key("pro").header("accept", "text/html")).body;
    assert!(page.contains("requests are refused"), "{page}");
}

#[test]
fn an_unlimited_account_sees_its_use_which_a_later_limit_does_not_count() {
    let unlimited = format!(r#"{USAGE} "overrides": {{"acme": {{"quota": "unlimited"}}}},"#);
    let mut proxy = fleet(quota(&unlimited, r#""limit": 5, "overage": 8"#));
    assert_eq!(outcomes(&mut proxy, 30, &with_key("pro")), ".".repeat(30));
    proxy.advance(seconds(5));
    assert_eq!(usage(&mut proxy, "pro"), json!([30, null, null, null]));
    proxy.reload(quota(USAGE, r#""limit": 5, "overage": 8"#)).unwrap();
    assert_eq!(outcomes(&mut proxy, 2, &with_key("pro")), "..");
    assert_eq!(usage(&mut proxy, "pro"), json!([2, 3, 0, 8]));
}
