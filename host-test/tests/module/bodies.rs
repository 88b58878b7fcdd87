//! Keys, conditions and costs that come from a request's body.

use std::time::Duration;

use levee_host_test::{Harness, Outage, Request, Response, Setup};

use crate::{KEYS, SCOPES, charged, file, millis, policy, seconds, statuses};

const PER_USER: &str =
    r#""name": "user", "route": "/login", "key": "body:user", "limit": 2, "window": "1h""#;

/// A proxy for each scope, with and without the setting that lets headers wait for the body.
fn everywhere(top_level: &str, fields: &str) -> Vec<Harness> {
    let mut proxies = Vec::new();
    for scope in SCOPES {
        for holds_headers in [true, false] {
            let setup = Setup::new(file(top_level, &format!("{fields}, {scope}"))).workers(2);
            proxies.push(setup.allow_on_headers_stop_iteration(holds_headers).start().unwrap());
        }
    }
    proxies
}

fn login(user: &str) -> Request {
    Request::post("/login", format!(r#"{{"user": "{user}", "password": "hunter2"}}"#))
}

/// A login with so many bytes of padding, in pieces of 10 KB and with no `content-length`.
fn padded(user: &str, padding: usize) -> Request {
    let body = format!(r#"{{"padding": "{}", "user": "{user}"}}"#, "x".repeat(padding));
    let request = Request::new("POST", "/login");
    body.as_bytes().chunks(10_000).fold(request, |request, piece| request.chunk(millis(1), piece))
}

fn body_of(request: &Request) -> Vec<u8> {
    request.body.iter().flat_map(|chunk| chunk.bytes.clone()).collect()
}

fn received(response: &Response) -> &[u8] {
    response.received.as_ref().map_or(&[], |received| &received.body)
}

#[test]
fn guesses_at_one_account_from_many_addresses_share_a_counter() {
    for mut proxy in everywhere("", PER_USER) {
        let guesses = (1..=40).map(|host| login("ann").from(&format!("198.51.100.{host}")));
        let admitted = statuses(&mut proxy, guesses).into_iter().filter(|status| *status == 200);
        assert_eq!(admitted.count(), 2);
        assert_eq!(proxy.send(login("bob")).status, 200);
    }
}

#[test]
fn a_user_name_is_one_counter_however_it_is_sent() {
    let form = |body| {
        Request::post("/login", body).header("content-type", "application/x-www-form-urlencoded")
    };
    let part = "--b\r\nContent-Disposition: form-data; name=\"user\"\r\n\r\nann\r\n--b--\r\n";
    let spellings = [
        login(" ANN "),
        login(r"\u0061nn").header("content-type", "text/plain"),
        form("user=%41nn"),
        Request::post("/login", part).header("content-type", "multipart/form-data; boundary=b"),
        Request::new("POST", "/login?user=ann"),
    ];
    for mut proxy in everywhere("", PER_USER) {
        assert_eq!(proxy.admitted(2, &login("ann")), 2);
        assert_eq!(statuses(&mut proxy, spellings.clone()), [429; 5]);
    }
}

#[test]
fn letter_case_tells_values_apart_only_if_the_policy_says_so() {
    let mut proxy = Harness::new(policy(&format!(r#"{PER_USER}, "ignore_case": false"#)));
    assert_eq!(proxy.admitted(3, &login("ann")), 2);
    assert_eq!(proxy.send(login("Ann")).status, 200);
}

#[test]
fn a_body_without_the_field_is_counted_by_address() {
    for mut proxy in everywhere("", PER_USER) {
        assert_eq!(proxy.admitted(3, &Request::post("/login", "{}")), 2);
        assert_eq!(proxy.send(Request::get("/login")).status, 429);
        assert_eq!(proxy.send(Request::get("/login").from("192.0.2.2")).status, 200);
    }
}

#[test]
fn a_body_that_the_origin_might_read_differently_is_refused_with_its_cause() {
    let json = |body| Request::post("/login", body).header("content-type", "application/json");
    let cases = [
        (json(r#"{"user": "a", "user": "b"}"#), 400, "repeated_field"),
        (json(r#"{"user": ["a"]}"#), 400, "not_text"),
        (json(r#"{"user": "a""#), 400, "malformed_json"),
        (login("a").header("content-encoding", "gzip"), 415, "compressed_body"),
        (Request::post("/login", "x".repeat(50_001)), 413, "body_too_large"),
        (padded("a", 60_000), 413, "body_too_large"),
    ];
    for mut proxy in everywhere(r#""max_body": "50KB","#, PER_USER) {
        for (request, status, cause) in &cases {
            let response = proxy.send(request);
            assert_eq!((response.status, received(&response)), (*status, &b""[..]), "{cause}");
            assert!(response.body.contains(cause), "{}", response.body);
        }
        proxy.advance(seconds(1));
        assert_eq!(proxy.counter("levee.body.unreadable"), Some(6));
    }
}

#[test]
fn the_origin_gets_all_of_an_admitted_body_and_no_byte_of_a_refused_one() {
    for mut proxy in everywhere(r#""max_body": "4MB","#, PER_USER) {
        // The second is more than the host's buffer holds.
        for request in [padded("ann", 30_000), padded("ann", 3_000_000)] {
            let response = proxy.send(&request);
            assert!(response.status == 200 && received(&response) == body_of(&request));
        }
        let response = proxy.send(padded("ann", 30_000));
        assert_eq!((response.status, received(&response)), (429, &b""[..]));
    }
}

#[test]
fn headers_wait_for_the_decision_where_the_host_allows() {
    for holds_headers in [true, false] {
        let setup = Setup::new(policy(PER_USER)).allow_on_headers_stop_iteration(holds_headers);
        let mut proxy = setup.start().unwrap();
        assert_eq!(proxy.admitted(2, &login("ann")), 2);
        let slow = Request::new("POST", "/login").chunk(seconds(5), r#"{"user": "ann"}"#);
        let refused = proxy.send(slow);
        assert_eq!((refused.status, refused.received.is_none()), (429, holds_headers));
        // Only the first request was held up to find out what the host does.
        assert_eq!(proxy.send(login("bob")).delay, Duration::ZERO);
    }
}

#[test]
fn a_tag_can_depend_on_the_body_only_where_headers_wait() {
    let tagging = policy(&format!(r#"{PER_USER}, "action": "tag""#));
    let mut proxy = Harness::new(&tagging);
    let tags: Vec<_> = (0..3).map(|_| proxy.send(login("ann")).tags.concat()).collect();
    assert_eq!(tags, ["", "", "user"]);
    let rejected = Setup::new(tagging).allow_on_headers_stop_iteration(false).start().err();
    let reason = rejected.unwrap().0;
    assert!(reason.contains("action") && reason.contains("allow_on_headers_stop"), "{reason}");
}

#[test]
fn a_tag_that_needs_only_the_headers_reaches_the_origin_while_the_body_is_read() {
    for scope in SCOPES {
        for holds_headers in [true, false] {
            let tag = format!(
                r#"{{"name": "tag", "limit": 1, "window": "1h", "action": "tag", {scope}}}"#
            );
            let setup = Setup::new(format!(r#"{{"policies": [{{{PER_USER}}}, {tag}]}}"#));
            let mut proxy = setup.allow_on_headers_stop_iteration(holds_headers).start().unwrap();
            let tags = ["a", "b", "c"].map(|user| proxy.send(login(user)).tags.concat());
            assert_eq!(tags, ["", "tag", "tag"], "{scope} {holds_headers}");
        }
    }
}

#[test]
fn a_block_for_batches_closes_connections_only_if_it_covers_the_whole_address() {
    let closes = |fields: &str| {
        let fields =
            format!(r#""route": "/*", {fields}, "limit": 3, "window": "1h", "penalty": "1h""#);
        let mut proxy = Harness::new(policy(&fields));
        let batch = Request::post("/", r#"{"user": "ann", "ids": [1, 2]}"#);
        assert_eq!(proxy.admitted(2, &batch), 1);
        !proxy.send(Request::connection()).forwarded
    };
    let cost = r#""cost": {"items": "body:ids"}"#;
    assert!(closes(cost));
    assert!(!closes(&format!(r#"{cost}, "key": ["ip", "body:user"]"#)));
    assert!(!closes(&format!(r#"{cost}, "when": {{"body:user": "ann"}}"#)));
}

#[test]
fn a_batch_takes_a_turn_in_a_queue_for_each_item() {
    let fields = r#""route": "/batch", "cost": {"items": "body"}, "algorithm": "leaky_bucket",
        "limit": 1, "window": "1s", "burst": 10"#;
    for mut proxy in everywhere("", fields) {
        let batch = Request::post("/batch", "[1, 2, 3]");
        let [_, second] = [(); 2].map(|()| proxy.send(&batch));
        assert_eq!(
            (second.delay.as_secs_f64().round(), received(&second)),
            (3.0, &b"[1, 2, 3]"[..])
        );
    }
}

#[test]
fn a_flood_is_refused_before_its_body_is_read() {
    for scope in SCOPES {
        let flood = format!(r#"{{"name": "flood", "limit": 2, "window": "1h", {scope}}}"#);
        let mut proxy = Harness::new(format!(r#"{{"policies": [{{{PER_USER}}}, {flood}]}}"#));
        assert_eq!(statuses(&mut proxy, [login("a"), login("b")]), [200, 200]);
        let refused = proxy.send(Request::new("POST", "/login").chunk(seconds(30), "{"));
        assert_eq!(refused.policy.as_deref(), Some("flood"));
        assert!(refused.delay < seconds(1));
    }
}

#[test]
fn refused_bodies_count_toward_a_proxy_s_flood_limit() {
    let flood = r#"{"name": "flood", "limit": 2, "window": "1h"}"#;
    let mut proxy = Harness::new(format!(r#"{{"policies": [{{{PER_USER}}}, {flood}]}}"#));
    let repeated = Request::post("/login", r#"{"user": "a", "user": "b"}"#);
    assert_eq!(statuses(&mut proxy, vec![repeated; 3]), [400, 400, 429]);
}

fn quota_and(fields: &str) -> Harness {
    let quota = r#"{"name": "quota", "tier": "*", "limit": 100, "window": "month"}"#;
    let file = format!(r#"{{"usage_path": "/usage", "policies": [{quota}, {{{fields}}}]}}"#);
    Setup::new(file).keys(KEYS).start().unwrap()
}

#[test]
fn a_quota_is_charged_only_for_requests_whose_body_is_admitted() {
    for outage in [None, Some(Outage::Refused)] {
        let mut proxy = quota_and(PER_USER);
        assert_eq!(proxy.send(login("ann").key("pro")).status, 200);
        proxy.set_outage(outage);
        let leaves =
            Request::new("POST", "/login").chunk(seconds(5), "{}").leaves_after(seconds(1));
        let requests =
            [login("ann"), login("ann"), Request::post("/login", "{\"user\": []}"), leaves];
        assert_eq!(statuses(&mut proxy, requests.map(|each| each.key("pro"))), [200, 429, 400, 0]);
        proxy.set_outage(None);
        assert_eq!(charged(&mut proxy, "pro"), 2, "{outage:?}");
    }
}

#[test]
fn the_usage_page_says_what_a_limit_counts() {
    let fields = r#""name": "events", "route": "/batch", "tier": "*", "cost": {"items": "body"},
        "limit": 100, "window": "month""#;
    let mut proxy =
        Setup::new(file(r#""usage_path": "/usage","#, fields)).keys(KEYS).start().unwrap();
    assert_eq!(proxy.send(Request::post("/batch", "[1, 2, 3]").key("pro")).status, 200);
    assert_eq!(charged(&mut proxy, "pro"), 3);
    let page = Request::get("/usage").key("pro");
    assert!(proxy.send(&page).body.contains(r#""unit":"item""#));
    assert!(proxy.send(page.header("accept", "text/html")).body.contains("in items"));
}

#[test]
fn a_caller_whom_no_such_policy_covers_may_send_any_body() {
    let for_free = format!(r#"{{{PER_USER}, "tier": "free"}}"#);
    let for_pro = r#"{"name": "pro", "tier": "pro", "limit": "unlimited"}"#;
    let file = format!(
        r#"{{"max_body": "50KB", "exempt": ["account:oddity"], "policies": [{for_free}, {for_pro}]}}"#
    );
    let mut proxy = Setup::new(file).keys(KEYS).start().unwrap();
    // Some of each body arrives while the key is looked up.
    proxy.set_delay(millis(2)..=millis(2));
    for (key, status) in [("pro", 200), ("odd", 200), ("free-1", 413)] {
        let request = padded("ann", 200_000).key(key);
        let response = proxy.send(&request);
        assert_eq!(response.status, status, "{key}");
        assert_eq!(received(&response) == body_of(&request), status == 200, "{key}");
    }
}

#[test]
fn a_condition_can_read_the_body() {
    let fields = r#""route": "/rpc", "when": {"body:method": "export*"}, "unless": {"body:dry": "yes"},
        "limit": 1, "window": "1h""#;
    let call = |body| Request::post("/rpc", body);
    for mut proxy in everywhere("", fields) {
        let export = call(r#"{"method": "ExportAll"}"#);
        let others = [call(r#"{"method": "list"}"#), call(r#"{"method": "export", "dry": "yes"}"#)];
        assert_eq!(proxy.admitted(2, &export), 1);
        assert_eq!(statuses(&mut proxy, others), [200, 200]);
    }
    let deny = r#""route": "/rpc", "when": {"body:method": "drop"}, "action": "deny""#;
    let calls = [call(r#"{"method": "drop"}"#), call(r#"{"method": "list"}"#)];
    assert_eq!(statuses(&mut Harness::new(policy(deny)), calls), [403, 200]);
}

#[test]
fn a_batch_costs_a_unit_for_each_item() {
    let fields =
        r#""route": "/batch", "cost": {"items": "body:events"}, "limit": 10, "window": "1h""#;
    let batch =
        |items| Request::post("/batch", serde_json::json!({"events": vec![0; items]}).to_string());
    for mut proxy in everywhere("", fields) {
        assert_eq!(statuses(&mut proxy, [6, 6, 3, 0, 1].map(batch)), [200, 429, 200, 200, 429]);
        let too_many = proxy.send(batch(5_000).from("192.0.2.2"));
        assert_eq!((too_many.status, too_many.header("retry-after")), (429, None));
        assert!(too_many.body.contains("costs 5000"), "{}", too_many.body);
    }
}

#[test]
fn a_shadow_harms_no_request() {
    for mut proxy in everywhere(r#""max_body": "50KB", "mode": "shadow","#, PER_USER) {
        let stalled = padded("ann", 30_000).chunk(seconds(90), " ");
        for request in [Request::post("/login", r#"{"user": []}"#), padded("ann", 90_000), stalled]
        {
            let response = proxy.send(&request);
            assert!(response.status == 200 && received(&response) == body_of(&request));
        }
        proxy.admitted(2, &login("ann"));
        assert_eq!(proxy.send(login("ann")).shadow, ["user"]);
    }
}

#[test]
fn a_client_that_stalls_is_cut_off() {
    for mut proxy in everywhere("", PER_USER) {
        let response = proxy.send(padded("ann", 30_000).chunk(seconds(600), " "));
        assert_eq!((response.status, received(&response)), (408, &b""[..]));
        assert!(response.delay < seconds(62));
    }
}

#[test]
fn slow_clients_push_out_each_other_and_nobody_else() {
    let mut proxy = Harness::new(policy(PER_USER));
    let slow = Request::new("POST", "/login").chunk(millis(1), vec![b' '; 900_000]);
    let slow = slow.chunk(seconds(50), "{}");
    let mut tickets = Vec::new();
    for user in 0..300 {
        tickets.push(proxy.begin(&slow));
        assert_eq!(proxy.send(padded(&format!("user-{user}"), 30_000)).status, 200);
    }
    assert!(proxy.module_memory() < 90 << 20, "{}", proxy.module_memory());
    let pushed_out = tickets.into_iter().filter(|ticket| proxy.finish(*ticket).status == 503);
    assert!(pushed_out.count() >= 225);
}

#[test]
fn no_value_from_a_body_is_logged_or_shown() {
    let mut proxy = Harness::new(file(r#""log_refusals": true, "central": {},"#, PER_USER));
    proxy.admitted(2, &login("ann"));
    assert_eq!(proxy.send(login("ann")).client.as_deref(), Some("body:user"));
    proxy.advance(seconds(5));
    let shown = proxy.logs().concat() + &serde_json::to_string(&proxy.top()).unwrap();
    assert!(shown.contains("body:user") && !shown.contains("ann\"") && !shown.contains("hunter2"));
}
