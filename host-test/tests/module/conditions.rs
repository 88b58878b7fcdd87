//! `when`, `unless`, `until`, denials and a policy's own response.

use levee_host_test::{Outage, Setup};
use serde_json::json;

use super::*;

const REFUSES_ALL: &str = r#""name": "p", "limit": 0, "window": "1m""#;
const DENIES: &str = r#""name": "p", "action": "deny""#;

fn agent(value: &str) -> Request {
    Request::get("/").header("user-agent", value)
}

/// Whether a policy with these fields applies to each request.
fn applies<const N: usize>(fields: &str, requests: [Request; N]) -> [bool; N] {
    let mut proxy = Harness::new(policy(&format!("{REFUSES_ALL}, {fields}")));
    requests.map(|request| proxy.send(request).status == 429)
}

#[test]
fn a_star_matches_any_text_and_letter_case_is_ignored() {
    for (pattern, matching, others) in [
        ("*python-requests*", ["Python-Requests/2", "a PYTHON-REQUESTS"], ["python", "requests"]),
        ("curl/*", ["curl/", "CURL/8"], ["a curl/8", "curl"]),
        ("*bot", ["bot", "a BOT"], ["bot/2", "bo"]),
        ("ab*ba", ["abba", "ab-ba-ba"], ["aba", "abbab"]),
        ("*a*b*a*", ["aba", "bbaabbaa"], ["aab", "bab"]),
        ("a.c?", ["a.c?", "A.C?"], ["abc?", "a.c?d"]),
        ("*été*", ["ÉTÉ", "un été"], ["ete", "ét"]),
        (
            "*a-piece-that-is-longer-than-the-index-keeps*",
            [
                "a-piece-that-is-longer-than-the-index-keeps",
                "(a-piece-that-is-longer-than-the-index-keeps)",
            ],
            ["a-piece-that-is-longer-than-the-index", ""],
        ),
    ] {
        let when = format!(r#""when": {{"header:User-Agent": "{pattern}"}}"#);
        assert_eq!(applies(&when, matching.map(agent)), [true; 2], "{pattern}");
        assert_eq!(applies(&when, others.map(agent)), [false; 2], "{pattern}");
    }
}

#[test]
fn every_entry_has_to_hold_and_a_list_means_any_value() {
    let fields = r#""route": "/", "when": {"header:user-agent": ["*bot*", false], "header:country": ["CN", "RU"]},
        "unless": {"ip": "203.0.113.0/24", "query:ok": true}"#;
    let bot = |path| Request::get(path).header("user-agent", "bot").header("country", "ru");
    let requests = [
        bot("/"),
        Request::get("/").header("country", "CN"),
        bot("/").from("203.0.113.9"),
        bot("/?ok=1"),
        bot("/?ok=1").from("203.0.113.9"),
        bot("/other"),
        agent("bot").header("country", "FR"),
        agent("firefox").header("country", "CN"),
    ];
    assert_eq!(applies(fields, requests), [true, true, true, true, false, false, false, false]);
}

#[test]
fn every_part_of_a_key_can_be_a_condition() {
    let get = || Request::get("/");
    for (part, value, with) in [
        ("ip", "2001:db8::/32", from("2001:db8::1")),
        ("api_key", "k-1", with_key("k-1")),
        ("query:q", "a b", Request::get("/?Q=a+b")),
        ("cookie:c", "v w", get().header("cookie", "a=1; c=v%20w")),
        ("claim:org.id", "7", get().claims(json!({"org": {"id": "7"}}))),
        ("client_cert", "spiffe://a/*", get().certificate("spiffe://a/b")),
    ] {
        let condition = json!({ part: value });
        let requests = [with, get()];
        assert_eq!(applies(&format!(r#""when": {condition}"#), requests.clone()), [true, false]);
        assert_eq!(applies(&format!(r#""unless": {condition}"#), requests), [false, true]);
    }
}

#[test]
fn of_repeated_values_when_needs_one_and_unless_needs_all() {
    let header = |name, a, b| Request::get("/").header(name, a).header(name, b);
    for (part, twice) in [
        ("header:x-a", &(|a, b| header("x-a", a, b)) as &dyn Fn(&'static str, &'static str) -> _),
        ("header:x-a", &|a, b| Request::get("/").header("x-a", a).header("x_a", b)),
        ("api_key", &|a, b| header("x-api-key", a, b)),
        ("query:q", &|a, b| Request::get(format!("/?q={a}&q={b}"))),
        ("cookie:c", &|a, b| Request::get("/").header("cookie", format!("c={a}; c={b}"))),
    ] {
        let requests = || [twice("y", "y"), twice("y", "n"), twice("n", "y"), twice("n", "n")];
        let when = applies(&format!(r#""when": {{"{part}": "y"}}"#), requests());
        let unless = applies(&format!(r#""unless": {{"{part}": "y"}}"#), requests());
        assert_eq!(
            (when, unless),
            ([true, true, true, false], [false, true, true, true]),
            "{part}"
        );
    }
}

#[test]
fn what_is_not_verified_satisfies_when_and_never_unless() {
    let respelled = Request::get("/").header("x_inside", "yes");
    let untrusted = Request::get("/").untrusted_certificate("spiffe://a/b");
    for (condition, request) in [
        (r#"{"header:x-inside": "yes"}"#, respelled),
        (r#"{"client_cert": "spiffe://a/b"}"#, untrusted),
        (r#"{"ip": "203.0.113.0/24"}"#, Request { peer: None, ..Request::get("/") }),
    ] {
        for field in ["when", "unless"] {
            let mut proxy = Harness::new(policy(&format!(r#"{DENIES}, "{field}": {condition}"#)));
            assert_eq!(proxy.send(&request).status, 403, "{field} {condition}");
        }
    }
}

#[test]
fn policies_with_and_without_conditions_are_decided_together() {
    let policies: Vec<_> = (0..50)
        .map(|n| json!({"name": format!("p{n}"), "when": {"header:user-agent": format!("*bot-{n}/*")}, "limit": 0, "window": "1m", "mode": "shadow"}))
        .chain([json!({"name": "all", "limit": 0, "window": "1m", "mode": "shadow"})])
        .collect();
    let mut proxy = Harness::new(json!({ "policies": policies }).to_string());
    assert_eq!(proxy.send(agent("bot-31/ bot-3/ bot-31/")).shadow, ["p3", "p31", "all"]);
    assert_eq!(proxy.send(agent("bot-31/")).shadow, ["p31", "all"]);
    assert_eq!(proxy.send(agent("bot-")).shadow, ["all"]);
}

#[test]
fn a_policy_stops_applying_at_its_until() {
    for fields in [REFUSES_ALL, DENIES] {
        let file = policy(&format!(r#"{fields}, "until": "2030-01-01T01:00:10+01:00""#));
        let mut proxy = Setup::new(file).at("2030-01-01T00:00:00Z").start().unwrap();
        proxy.advance(millis(9_999));
        assert!(!proxy.send(Request::get("/")).forwarded);
        proxy.advance(millis(1));
        assert!(proxy.send(Request::get("/")).forwarded);
    }
}

#[test]
fn conditions_on_the_account_hold_in_both_scopes_and_over_rls() {
    let sent = |key: &str, plan: &str| with_key(key).claims(json!({"sub": plan}));
    let requests = [
        sent("pro", "acme"),
        sent("pro", "acme").header("x-batch", "1"),
        sent("free-1", "ann").header("x-batch", "1"),
        with_key("invented"),
    ];
    let rls = r#""central": {"protocol": "rls"}, "identity": {"account": "claim:sub"},"#;
    for (condition, expected) in [
        (r#""when": {"account": "acme"}"#, [429, 429, 200, 200]),
        (r#""when": {"account": false}"#, [200, 200, 200, 429]),
        (r#""when": {"account": true, "header:x-batch": true}"#, [200, 429, 429, 200]),
        (r#""unless": {"account": "acme"}"#, [200, 200, 429, 429]),
        (r#""unless": {"account": "acme", "header:x-batch": "1"}"#, [429, 200, 429, 429]),
    ] {
        for (top_level, scope) in [("", SCOPES[0]), ("", SCOPES[1]), (rls, SCOPES[1])] {
            let file = file(top_level, &format!("{REFUSES_ALL}, {scope}, {condition}"));
            for (request, expected) in requests.iter().zip(expected) {
                // The first request finds the key unknown, and the second finds it remembered.
                let mut proxy = Setup::new(&file).keys(KEYS).start().unwrap();
                let twice = [request.clone(), request.clone()];
                assert_eq!(statuses(&mut proxy, twice), [expected; 2], "{file}");
            }
        }
    }
}

#[test]
fn a_denial_is_a_403_that_is_counted_and_logged_under_its_policy() {
    let mut proxy = Harness::new(format!(
        r#"{{"policies": [{{{ONE_A_MINUTE}}}, {{{DENIES}, "when": {{"header:user-agent": "bot"}}}}]}}"#
    ));
    let denied = proxy.send(agent("bot").from("203.0.113.9"));
    assert_eq!((denied.status, &*denied.body), (403, r#"{"error": "denied"}"#));
    assert_eq!(
        (denied.policy.as_deref(), denied.client.as_deref()),
        (Some("p"), Some("203.0.113.9"))
    );
    assert_eq!(denied.header("retry-after"), None);
    assert_eq!(proxy.admitted(2, &from("203.0.113.9")), 1);
    proxy.advance(seconds(1));
    assert_eq!(
        ["levee.denied", "levee.policy.p.refused"].map(|name| proxy.counter(name)),
        [Some(1); 2]
    );
}

#[test]
fn a_denial_yields_to_every_kind_of_exemption() {
    let exempt = r#""exempt": ["203.0.113.9", "account:acme", "spiffe://a/b"],"#;
    let mut fleet = fleet(file(exempt, DENIES));
    for _ in 0..8 {
        let spared =
            [from("203.0.113.9"), with_key("pro"), Request::get("/").certificate("spiffe://a/b")];
        assert_eq!(statuses(&mut fleet, spared), [200; 3]);
        let others = [Request::get("/"), with_key("free-1"), with_key("invented")];
        assert_eq!(statuses(&mut fleet, others), [403; 3]);
    }
}

#[test]
fn a_denial_in_shadow_is_reported_and_not_made() {
    for file in
        [file(r#""mode": "shadow","#, DENIES), policy(&format!(r#"{DENIES}, "mode": "shadow""#))]
    {
        let mut proxy = Harness::new(file);
        let response = proxy.send(Request::get("/"));
        assert_eq!((response.status, response.shadow), (200, vec!["p".to_owned()]));
        proxy.advance(seconds(1));
        assert_eq!(proxy.counter("levee.policy.p.shadow_refused"), Some(1));
    }
}

#[test]
fn a_denied_account_is_charged_nothing_and_stays_denied_without_the_limiter() {
    let file = format!(
        r#"{{"usage_path": "/usage", "policies": [{{"name": "quota", "tier": "*", "limit": 9, "window": "month"}},
            {{{DENIES}, "when": {{"account": "acme"}}}}]}}"#
    );
    let mut proxy = Setup::new(file).keys(KEYS).start().unwrap();
    assert_eq!(statuses(&mut proxy, ["pro", "pro", "free-1"].map(with_key)), [403, 403, 200]);
    assert_eq!(charged(&mut proxy, "pro"), 0);
    proxy.set_outage(Some(Outage::Reset));
    proxy.advance(seconds(30));
    assert_eq!(statuses(&mut proxy, ["pro", "free-1"].map(with_key)), [403, 200]);
}

#[test]
fn a_key_that_cannot_be_looked_up_is_not_denied_for_lacking_an_account() {
    let mut fleet = fleet(policy(&format!(r#"{DENIES}, "when": {{"account": false}}"#)));
    assert_eq!(statuses(&mut fleet, [with_key("invented")]), [403]);
    fleet.stop_limiter();
    assert_eq!(statuses(&mut fleet, [with_key("pro"), Request::get("/")]), [200, 403]);
}

#[test]
fn a_policy_s_own_response_replaces_the_file_s() {
    let mut proxy = Harness::new(
        r#"{"response": {"body": "{policy} says no"}, "policies": [
            {"name": "a", "route": "/a", "limit": 0, "window": "1m"},
            {"name": "b", "route": "/b", "limit": 0, "window": "1m", "response": {"body": "<p>{policy}: {limit}"}},
            {"name": "c", "route": "/c", "action": "deny", "response": {"body": "{policy}", "content_type": "text/csv"}}]}"#,
    );
    for (path, body, content_type) in [
        ("/a", "a says no", "text/plain; charset=utf-8"),
        ("/b", "<p>b: 0", "text/html; charset=utf-8"),
        ("/c", "c", "text/csv"),
    ] {
        let response = proxy.send(Request::get(path));
        assert_eq!((&*response.body, response.header("content-type")), (body, Some(content_type)));
    }
}

#[test]
fn a_penalty_under_a_condition_closes_no_connection() {
    let fields = r#""penalty": "1h", "when": {"header:user-agent": "bot"}"#;
    let mut proxy = Harness::new(policy(&format!("{ONE_A_MINUTE}, {fields}")));
    assert_eq!(proxy.admitted(3, &agent("bot")), 1);
    assert!(proxy.send(Request::connection()).forwarded);
    assert!(proxy.send(agent("firefox")).forwarded);
}
