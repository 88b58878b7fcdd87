//! `count.distinct`.

use levee_host_test::{Outage, Setup};

use super::*;

const NAMES: &str =
    r#""name": "names", "limit": 3, "window": "1h", "count": {"distinct": "query:user"}"#;

fn user(name: &str) -> Request {
    Request::get(format!("/?user={name}"))
}

/// One letter for each request: `.` if it is forwarded, and else `x`.
fn outcomes(proxy: &mut Harness, requests: impl IntoIterator<Item = Request>) -> String {
    requests
        .into_iter()
        .map(|request| if proxy.send(request).forwarded { '.' } else { 'x' })
        .collect()
}

fn users(proxy: &mut Harness, names: &str) -> String {
    outcomes(proxy, names.chars().map(|name| user(&name.to_string())))
}

#[test]
fn a_value_costs_once_in_a_window_and_stays_admitted() {
    for mut proxy in in_both_scopes("", NAMES) {
        assert_eq!(users(&mut proxy, "aabacdadcbe"), ".....x.x..x");
        assert_eq!(outcomes(&mut proxy, [user("z").from("192.0.2.2")]), ".");
        proxy.advance(seconds(3_599));
        assert_eq!(users(&mut proxy, "ad"), ".x");
        proxy.advance(seconds(1));
        assert_eq!(users(&mut proxy, "defa"), "...x");
        proxy.advance(seconds(1));
        assert_eq!(proxy.counter("levee.distinct.exceeded"), Some(5));
    }
}

#[test]
fn a_known_value_whose_request_waits_into_the_next_window_does_not_count_there() {
    let mut proxy = Harness::new(format!(
        r#"{{"policies": [{{{NAMES}, "key": "account", "scope": "proxy"}},
            {{"scope": "central", "limit": 100, "window": "1h"}}]}}"#
    ));
    proxy.set_delay(millis(10)..=millis(10));
    assert_eq!(users(&mut proxy, "a"), ".");
    proxy.advance(seconds(3_600) - millis(25));
    assert_eq!(users(&mut proxy, "abcde"), "....x");
}

#[test]
fn each_request_without_the_part_costs_a_unit() {
    for mut proxy in in_both_scopes("", NAMES) {
        let requests = [user("a"), Request::get("/"), user(""), Request::get("/"), user("a")];
        assert_eq!(outcomes(&mut proxy, requests), "...x.");
    }
}

#[test]
fn it_is_exact_at_the_largest_limit_while_workers_race() {
    for scope in SCOPES {
        let file = policy(&format!("{}, {scope}", NAMES.replace(": 3,", ": 1000,")));
        let mut proxy = Setup::new(file).workers(4).swap_conflicts(0.2).start().unwrap();
        let responses = proxy.race((0..3_960).map(|number| user(&(number / 4).to_string())));
        assert!(responses.iter().all(|response| response.forwarded), "{scope}");
        let more = outcomes(&mut proxy, (0..1_020).map(|number| user(&number.to_string())));
        assert_eq!(more, ".".repeat(1_000) + &"x".repeat(20), "{scope}");
    }
}

#[test]
fn with_a_status_only_the_values_that_get_it_count() {
    for reserve in [true, false] {
        let fields = format!(
            r#""limit": 2, "window": "1h", "count": {{"distinct": "path", "status": 404, "reserve": {reserve}}}"#
        );
        for mut proxy in in_both_scopes("", &fields) {
            let missing = |path| Request::get(path).origin_status(404);
            assert_eq!(
                outcomes(&mut proxy, (0..9).map(|number| Request::get(format!("/{number}")))),
                ".".repeat(9)
            );
            let requests = ["/a", "/a", "/a", "/b", "/c", "/a"].map(missing);
            assert_eq!(outcomes(&mut proxy, requests), "....x.", "{fields}");
        }
    }
}

#[test]
fn a_slow_request_that_does_not_count_takes_back_no_value_that_another_has_counted() {
    let fields =
        r#""limit": 2, "window": "1h", "count": {"distinct": "query:user", "status": 401}"#;
    for mut proxy in in_both_scopes("", fields) {
        for name in ["a", "b"] {
            let slow = proxy.begin(user(name).origin_status(400).takes(seconds(1)));
            proxy.advance(millis(100));
            assert!(proxy.send(user(name).origin_status(401)).forwarded);
            proxy.finish(slow);
        }
        assert_eq!(users(&mut proxy, "ca"), "x.");
    }
}

#[test]
fn a_spray_of_values_evicts_no_counter() {
    let policies = format!(
        r#"{{"table": {{"slots": 1024}}, "policies": [{{"route": "/other", "limit": 3, "window": "1h"}},
            {{"route": "/", {}}}]}}"#,
        NAMES.replace(": 3,", ": 1000,")
    );
    let mut proxy = Harness::new(policies);
    assert_eq!(proxy.admitted(2, &Request::get("/other")), 2);
    for number in 0..5_000 {
        proxy.send(user(&number.to_string()).from(&format!("198.51.100.{}", number % 10)));
    }
    assert_eq!(proxy.admitted(2, &Request::get("/other")), 1);
}

#[test]
fn a_penalty_shuts_out_the_values_that_were_admitted() {
    for mut proxy in in_both_scopes("", &format!(r#"{NAMES}, "penalty": "10m""#)) {
        assert_eq!(users(&mut proxy, "abcada"), "....xx");
        proxy.advance(seconds(601));
        assert_eq!(users(&mut proxy, "abc"), "...");
    }
}

#[test]
fn user_names_in_a_body_are_one_value_in_any_letter_case() {
    let fields =
        r#""route": "/login", "limit": 2, "window": "1h", "count": {"distinct": "body:user"}"#;
    for mut proxy in in_both_scopes("", fields) {
        let login = |name| {
            Request::post("/login", format!(r#"{{"user": "{name}"}}"#))
                .header("content-type", "application/json")
        };
        assert_eq!(outcomes(&mut proxy, ["ann", "ANN ", "bob", "eve", "Bob"].map(login)), "...x.");
    }
}

#[test]
fn a_leaked_key_is_counted_by_its_addresses_across_proxies_and_through_an_outage() {
    let mut fleet = fleet(policy(
        r#""name": "leak", "tier": "*", "limit": 2, "window": "1d", "count": {"distinct": "ip"}"#,
    ));
    let at = |address, proxy| with_key("pro").from(address).on_proxy(proxy);
    let requests = [
        at("192.0.2.1", 0),
        at("2001:db8::1", 0),
        at("2001:db8::2", 1),
        at("192.0.2.2", 1),
        at("192.0.2.1", 1),
    ];
    assert_eq!(outcomes(&mut fleet, requests), "...x.");
    assert!(fleet.billed("acme", "leak").is_empty());
    fleet.set_outage(Some(Outage::Refused));
    assert_eq!(outcomes(&mut fleet, [at("192.0.2.1", 0), at("192.0.2.3", 0)]), ".x");
}

#[test]
fn an_address_can_be_limited_to_a_few_accounts() {
    for scope in SCOPES {
        let file = policy(&format!(
            r#""limit": 2, "window": "1h", "count": {{"distinct": "account"}}, {scope}"#
        ));
        let mut proxy = Setup::new(file).keys(KEYS).start().unwrap();
        assert_eq!(
            outcomes(&mut proxy, ["free-1", "free-2", "pro", "odd", "pro"].map(with_key)),
            "...x."
        );
    }
}

#[test]
fn fields_that_cannot_work_are_errors() {
    for (fields, message) in [
        (NAMES.replace(": 3,", ": 1001,"), "at most 1000"),
        (NAMES.replace("1h", "month"), "fixed length"),
        (NAMES.replace("query:user", "ip"), "is the key too"),
        (NAMES.replace("query:user", "user"), "is unknown"),
        (NAMES.replace("query:user", "body:user"), r#"needs a "route""#),
        (format!(r#"{NAMES}, "burst": 1"#), "fixed_window"),
        (format!(r#"{NAMES}, "cost": 2"#), "one unit"),
    ] {
        let said = rejection(&fields);
        assert!(said.contains(message), "{said}");
    }
}

#[test]
fn a_late_call_s_value_counts_only_if_its_response_does() {
    let fields = r#""limit": 3, "window": "1h", "scope": "central", "penalty": "1h",
        "count": {"distinct": "query:user", "status": 401}"#;
    for (one_way, store, takes) in [(80, 0, 0), (0, 160, 0), (80, 0, 500)] {
        let mut proxy = Setup::new(policy(fields)).workers(2).start().unwrap();
        proxy.set_delay(millis(one_way)..=millis(one_way));
        proxy.set_store_delay(millis(store)..=millis(store));
        for (name, status) in ["a", "b", "c", "d", "e"].into_iter().zip([200, 401, 200, 200, 200]) {
            assert!(proxy.send(user(name).origin_status(status).takes(millis(takes))).forwarded);
            proxy.advance(seconds(1));
        }
        proxy.set_delay(millis(0)..=millis(0));
        proxy.set_store_delay(millis(0)..=millis(0));
        let guesses = ["x", "y", "z"].map(|name| user(name).origin_status(401));
        assert_eq!(outcomes(&mut proxy, guesses), "..x", "{one_way} {store} {takes}");
    }
}

#[test]
fn a_late_call_s_value_is_given_back_if_the_proxy_has_refused_its_request() {
    let fields = format!(r#"{NAMES}, "scope": "central", "on_failure": "closed""#);
    let mut proxy = Setup::new(policy(&fields)).start().unwrap();
    proxy.set_delay(millis(80)..=millis(80));
    assert_eq!(users(&mut proxy, "abc"), "xxx");
    proxy.set_delay(millis(0)..=millis(0));
    proxy.advance(seconds(2));
    assert_eq!(users(&mut proxy, "defg"), "...x");
}
