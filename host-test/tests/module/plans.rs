//! Plan limits while the limiter is reachable.

use levee_host_test::Setup;
use serde_json::json;

use super::*;

#[test]
fn the_example_file_works_as_written() {
    let mut fleet = fleet(
        r#"{"policies": [{"route": "/api/v1/search", "tier": "free", "limit": 20, "window": "1m", "burst": 5}, {"route": "/api/v1/search", "tier": "pro", "limit": 200, "window": "1m", "burst": 40}, {"route": "/api/v1/auth/login", "tier": "*", "limit": 5, "window": "1m", "burst": 0}, {"route": "/api/v1/health", "tier": "*", "limit": 1000, "window": "1m", "burst": 200}]}"#,
    );
    for (path, key, admitted) in [
        ("search", "free-1", 25),
        ("search", "pro", 240),
        ("auth/login", "pro", 5),
        ("other", "pro", 300),
    ] {
        assert_eq!(
            fleet.admitted(300, &Request::get(format!("/api/v1/{path}")).key(key)),
            admitted,
            "{path} {key}"
        );
    }
    let refusal = fleet.send(Request::get("/api/v1/search").key("free-2"));
    assert_eq!(
        (refusal.number("retry-after"), refusal.policy.as_deref()),
        (Some(3), Some("api_v1_search-free-1m"))
    );
    assert!(refusal.client.unwrap().starts_with("account#"));
    assert_eq!(
        fleet.send(Request::get("/api/v1/health")).number("x-ratelimit-remaining"),
        Some(1_199)
    );
    assert_eq!(fleet.logs(), [""; 0]);
}

#[test]
fn the_reference_run_at_the_limiter() {
    for (algorithm, expected, retry_after) in [
        ("fixed_window", [5, 5, 0], 25),
        ("sliding_log", [5, 0, 0], 24),
        ("sliding_counter", [5, 0, 2], 1),
        ("token_bucket", [5, 0, 3], 12),
    ] {
        let mut fleet = fleet(policy(&format!(
            r#""scope": "central", "algorithm": "{algorithm}", "limit": 5, "window": "1m""#
        )));
        let admitted = [59, 1, 35].map(|gap| {
            fleet.advance(seconds(gap));
            fleet.admitted(5, &Request::get("/"))
        });
        assert_eq!(admitted, expected, "{algorithm}");
        assert_eq!(
            fleet.send(Request::get("/")).number("retry-after"),
            Some(retry_after),
            "{algorithm}"
        );
    }
}

#[test]
fn a_small_limit_is_exact_under_racing_workers() {
    for workers in [1, 8, 64] {
        let mut fleet = Setup::new(two_plans("", 5, 9, r#""window": "1m""#))
            .keys(KEYS)
            .workers(workers)
            .start()
            .unwrap();
        fleet.set_delay(millis(0)..=millis(5));
        let answers = fleet.race(vec![with_key("free-1"); 200]);
        assert_eq!(
            answers.iter().filter(|answer| answer.forwarded).count(),
            5,
            "{workers} workers"
        );
    }
}

#[test]
fn callers_without_a_valid_key_are_counted_by_address_in_the_anonymous_tier() {
    for key in [r#""account""#, r#""api_key""#] {
        let mut fleet = fleet(two_plans("", 3, 9, &format!(r#"{MONTHLY}, "key": {key}"#)));
        let invented =
            (0..5).map(|number| with_key(&format!("invented-{number}"))).chain([Request::get("/")]);
        assert_eq!(statuses(&mut fleet, invented), [200, 200, 200, 429, 429, 429], "{key}");
        assert_eq!(fleet.admitted(9, &from("203.0.113.9")), 3);
        assert_eq!(fleet.admitted(9, &with_key("free-1")), 3);
    }
}

#[test]
fn a_tier_that_no_policy_names_gets_the_anonymous_limits_and_is_pointed_out() {
    let mut fleet = Setup::new(two_plans("", 3, 9, MONTHLY)).keys(KEYS).start().unwrap();
    assert_eq!(fleet.admitted(9, &with_key("odd")), 3);
    assert_eq!(fleet.admitted(9, &Request::get("/")), 3, "it is still counted by account");
    fleet.advance(seconds(1));
    assert_eq!(fleet.counter("levee.unknown_tier"), Some(9));
    assert!(matches!(&fleet.logs()[..], [line] if line.contains("a tier that no policy names")));
}

#[test]
fn a_monthly_quota_renews_at_midnight_utc() {
    let mut fleet = Setup::new(two_plans("", 2, 9, MONTHLY))
        .keys(KEYS)
        .at("2027-01-31T23:59:59Z")
        .start()
        .unwrap();
    assert_eq!(fleet.admitted(2, &with_key("free-1")), 2);
    assert_eq!(fleet.send(with_key("free-1")).number("retry-after"), Some(1));
    fleet.advance(seconds(1));
    assert_eq!(fleet.admitted(3, &with_key("free-1")), 2);
}

#[test]
fn a_changed_plan_keeps_usage_and_takes_effect_within_a_second() {
    let mut fleet = fleet(two_plans("", 1, 10, MONTHLY));
    assert_eq!(fleet.admitted(20, &with_key("free-1")), 1);
    fleet.reload_keys(KEYS.replace(r#""tier": "free""#, r#""tier": "PRO""#)).unwrap();
    fleet.advance(seconds(1));
    assert_eq!(fleet.admitted(20, &with_key("free-1")), 9);
}

#[test]
fn a_revoked_key_loses_its_plan_and_its_lease_within_a_second() {
    let mut fleet = fleet(two_plans("", 0, 1_000_000, MONTHLY));
    assert_eq!(fleet.admitted(500, &with_key("pro")), 500);
    fleet.reload_keys(r#"{"keys": []}"#).unwrap();
    fleet.advance(seconds(1));
    assert_eq!(fleet.admitted(20, &with_key("pro")), 0);
    fleet.stop_limiter();
    fleet.advance(seconds(2));
    assert_eq!(fleet.admitted(20, &with_key("pro")), 0, "nor does an outage bring it back");
}

#[test]
fn an_override_is_one_account_s_own_limit() {
    let mut fleet = fleet(two_plans(
        r#""overrides": {"ann": {"p": 7}, "acme": {"p": "unlimited"}},"#,
        3,
        9,
        MONTHLY,
    ));
    assert_eq!(fleet.send(with_key("free-1")).number("x-ratelimit-limit"), Some(7));
    assert_eq!(["free-2", "pro", "odd"].map(|key| fleet.admitted(20, &with_key(key))), [6, 20, 3]);
}

#[test]
fn accounts_can_be_exempt_or_denied() {
    let lists = r#""exempt": ["account:acme", "10.0.0.0/8"], "deny": ["account:ann"],"#;
    let mut fleet = fleet(file(lists, r#""limit": 3, "window": "1h""#));
    assert_eq!(fleet.admitted(20, &with_key("pro")), 20);
    assert_eq!(
        fleet.admitted(20, &Request::get("/").on_proxy(0)),
        3,
        "the exempt account spent nothing"
    );
    fleet.advance(seconds(60));
    assert_eq!(fleet.admitted(20, &with_key("pro")), 20, "though its address is now limited");
    assert_eq!(
        statuses(
            &mut fleet,
            ["1.1.1.1", "10.1.1.1"].map(|address| with_key("free-1").from(address))
        ),
        [403, 403]
    );
}

#[test]
fn a_verified_token_can_stand_in_for_the_key_directory() {
    let identity =
        r#""identity": {"account": "claim:sub", "tier": "claim:plan"}, "deny": ["account:13"],"#;
    let mut fleet = fleet(two_plans(identity, 2, 5, MONTHLY));
    let tokens = [
        json!({"sub": "a", "plan": "pro"}),
        json!({"sub": 7, "plan": "free"}),
        json!({"sub": "b"}),
        json!({"sub": 13}),
    ];
    assert_eq!(
        tokens.map(|claims| fleet.admitted(9, &Request::get("/").claims(claims))),
        [5, 2, 2, 0]
    );
    assert_eq!(fleet.admitted(9, &with_key("pro")), 2, "keys mean nothing here");
}

#[test]
fn a_tier_can_be_counted_on_each_proxy_alone() {
    let text = two_plans("", 2, 5, r#""window": "1h", "scope": "proxy""#)
        .replace("[{", r#"[{"limit": 8, "window": "1h"}, {"#);
    let mut fleet = fleet(text);
    assert_eq!([0, 1].map(|proxy| fleet.admitted(9, &with_key("pro").on_proxy(proxy))), [5, 5]);
    assert_eq!(fleet.admitted(9, &with_key("free-1").on_proxy(0)), 2);
    assert_eq!(
        fleet.admitted(9, &Request::get("/").on_proxy(0)),
        1,
        "refused requests spent nothing of the 8"
    );
}

#[test]
fn a_refusal_at_the_limiter_spends_nothing_there() {
    let mut fleet = fleet(
        r#"{"policies": [{"name": "quota", "tier": "*", "limit": 1000, "window": "month"},
                         {"route": "/a", "tier": "*", "limit": 30, "window": "1h"}]}"#,
    );
    assert_eq!(fleet.admitted(300, &Request::get("/a").key("pro")), 30);
    fleet.advance(seconds(3));
    assert_eq!(fleet.send(with_key("pro")).number("x-ratelimit-remaining"), Some(969));
}

#[test]
fn a_flood_never_reaches_the_limiter() {
    let text = two_plans("", 3, 9, MONTHLY)
        .replace("[{", r#"[{"route": "/edge", "limit": 2, "window": "1m"}, {"#);
    let mut fleet = Setup::new(text).keys(KEYS).start().unwrap();
    (0..1_000)
        .for_each(|number| drop(fleet.send(Request::get("/edge").key(&format!("k{number}")))));
    assert_eq!(fleet.limiter_calls(), 2);
    assert_eq!(fleet.admitted(1_000, &with_key("free-1")), 3);
    assert_eq!(fleet.limiter_calls(), 2 + 4, "a refusal is remembered");
}

#[test]
fn requests_that_wait_on_one_worker_share_a_call() {
    let mut fleet = Setup::new(two_plans("", 3, 9, MONTHLY)).start().unwrap();
    fleet.set_delay(millis(1)..=millis(1));
    assert!(fleet.race((0..5_000).map(stranger)).iter().all(|answer| answer.forwarded));
    assert!(fleet.limiter_calls() < 12, "{}", fleet.limiter_calls());
}

#[test]
fn a_preflight_spends_no_plan_units() {
    let mut fleet = fleet(two_plans("", 1, 9, MONTHLY));
    let preflight = Request::new("OPTIONS", "/")
        .header("origin", "https://a.example")
        .header("access-control-request-method", "GET");
    assert_eq!(
        statuses(
            &mut fleet,
            [preflight.clone(), preflight, Request::get("/"), Request::new("OPTIONS", "/")]
        ),
        [200, 200, 200, 429]
    );
}

#[test]
fn a_request_with_a_key_or_a_body_is_no_preflight() {
    let preflight = Request::new("OPTIONS", "/")
        .header("origin", "https://a.example")
        .header("access-control-request-method", "GET");
    for dressed in [
        preflight.clone().key("free-1"),
        preflight.clone().header("content-length", "9"),
        preflight.without("origin"),
    ] {
        assert_eq!(fleet(two_plans("", 1, 9, MONTHLY)).admitted(5, &dressed), 1);
    }
}

#[test]
fn a_repeated_key_is_a_bad_request() {
    assert_eq!(fleet(two_plans("", 1, 9, MONTHLY)).send(with_key("pro").key("free-1")).status, 400);
}

#[test]
fn the_origin_can_name_the_cost_and_the_client_never_sees_that() {
    for scope in ["proxy", "central"] {
        let cost = r#""cost": {"default": 10, "response_header": "X-Cost"}"#;
        let fields = format!(
            r#""route": "/", "scope": "{scope}", "limit": 100, "window": "1h", "advertise": true, {cost}"#
        );
        let mut fleet = Setup::new(policy(&fields)).start().unwrap();
        let answers = ["30", "2.5", "junk", "0", "500", "1"]
            .map(|cost| fleet.send(Request::get("/").origin_header("x-cost", cost)));
        assert_eq!(
            answers.each_ref().map(|answer| answer.number("x-ratelimit-remaining").unwrap()),
            [90, 60, 57, 47, 47, 0],
            "{scope}"
        );
        assert_eq!(answers[5].status, 429);
        let unmatched = fleet.send(Request::get("/other").origin_header("x-cost", "1"));
        assert!(answers.iter().chain([&unmatched]).all(|answer| answer.header("x-cost").is_none()));
    }
}

#[test]
fn a_cost_of_zero_up_front_is_refused_once_the_limit_is_spent() {
    let mut fleet = fleet(two_plans(
        "",
        100,
        900,
        &format!(r#"{MONTHLY}, "cost": {{"default": 0, "response_header": "x-cost"}}"#),
    ));
    assert_eq!(fleet.admitted(9, &with_key("free-1").origin_header("x-cost", "40")), 3);
}

#[test]
fn a_central_shadow_refuses_nothing_even_without_the_limiter() {
    let mut fleet =
        fleet(two_plans(r#""mode": "shadow","#, 2, 9, r#""window": "1h", "on_failure": "closed""#));
    let answers = [(); 4].map(|()| fleet.send(with_key("free-1")));
    assert_eq!(
        answers.map(|answer| (answer.status, answer.shadow.len(), answer.headers.len())),
        [(200, 0, 0), (200, 0, 0), (200, 1, 0), (200, 1, 0)]
    );
    fleet.stop_limiter();
    assert_eq!(fleet.admitted(9, &with_key("pro")), 9);
}

#[test]
fn during_a_rollout_the_limiter_s_numbers_win_and_new_policies_work() {
    let mut fleet = Setup::new(two_plans("", 3, 9, MONTHLY)).keys(KEYS).workers(4).start().unwrap();
    let newer = two_plans("", 50, 90, MONTHLY)
        .replace("[{", r#"[{"route": "/new", "tier": "*", "limit": 2, "window": "1h"}, {"#);
    fleet.reload_proxies(&newer).unwrap();
    assert_eq!(fleet.admitted(20, &with_key("free-1")), 3);
    assert_eq!(fleet.admitted(20, &Request::get("/new").key("pro")), 2);
    fleet.advance(seconds(1));
    assert!(fleet.counter("levee.central.other_policy_file") > Some(0));
    assert!(matches!(&fleet.logs()[..], [line] if line.contains("give both the same file")));
    fleet.reload_limiter(&newer).unwrap();
    assert_eq!(fleet.admitted(99, &with_key("free-1")), 47);
}

#[test]
fn a_flood_of_invented_keys_grows_no_memory_and_hurts_no_valid_key() {
    let mut fleet = Setup::new(two_plans(r#""table": {"slots": 512},"#, 3, 9, MONTHLY))
        .keys(KEYS)
        .start()
        .unwrap();
    assert_eq!(fleet.admitted(4, &with_key("pro")), 4);
    let mut flood = |round: u32| {
        for number in round * 30_000..(round + 1) * 30_000 {
            fleet.send(stranger(number / 5).key(&format!("invented-{number}")));
        }
        (fleet.module_memory(), fleet.shared_keys())
    };
    let sizes = [0, 1, 2, 3].map(&mut flood);
    assert_eq!(sizes[1], sizes[3]);
    fleet.advance(seconds(1));
    assert_eq!(fleet.counter("levee.policy.p.allowed"), Some(4 + 120_000 / 5 * 3));
    fleet.stop_limiter();
    assert_eq!(fleet.admitted(20, &with_key("pro")), 5, "its tier and usage were not pushed out");
}
