//! What proxies tell the limiter about their traffic, the refusal log, resets and the usage path.

use levee_host_test::{Outage, Setup};
use serde_json::{Value, json};

use super::*;

const REPORTING: &str = r#""central": {},"#;

#[test]
fn without_a_limiter_nothing_is_sent_or_logged() {
    let mut proxy = Harness::new(policy(ONE_A_MINUTE));
    proxy.admitted(50, &Request::get("/"));
    proxy.advance(seconds(60));
    assert_eq!((proxy.limiter_reports(), proxy.limiter_calls(), proxy.logs()), (0, 0, vec![]));
}

#[test]
fn a_flood_at_the_edge_stands_out_from_a_spray_of_refused_addresses() {
    let mut proxy = fleet(file(REPORTING, r#""name": "none", "limit": 0, "window": "1m""#));
    let spray = |proxy: &mut Harness, numbers: std::ops::Range<u32>| {
        for number in numbers {
            proxy.send(if number % 10 == 0 { from("203.0.113.7") } else { stranger(number) });
            proxy.advance(millis(1));
        }
    };
    spray(&mut proxy, 0..20_000);
    let memory = proxy.module_memory();
    spray(&mut proxy, 20_000..60_000);
    proxy.advance(seconds(4));

    let top = proxy.top();
    assert_eq!(
        (top.policies[0].refused, top.proxies.len(), proxy.module_memory()),
        (60_000, 2, memory)
    );
    assert_eq!([&top.refused[0].client, &top.busiest[0].client], ["203.0.113.7"; 2]);
    assert!((5_900..=6_000).contains(&top.refused[0].requests) && top.refused[1].requests == 1);
    assert!(top.busiest[0].is_estimate && top.busiest[0].requests.abs_diff(6_000) < 2_000);
    assert!(proxy.limiter_reports() <= 4 * 23 && proxy.limiter_calls() == 0);
}

#[test]
fn what_is_shown_ages_out() {
    let mut proxy = fleet(file(REPORTING, &format!(r#"{ONE_A_MINUTE}, "penalty": "10m""#)));
    proxy.admitted(5, &from("2001:db8::1").on_proxy(0));
    proxy.advance(seconds(4));
    let top = proxy.top();
    assert_eq!(
        (&*top.blocks[0].client, top.refused[0].requests, top.refused[0].is_estimate),
        ("2001:db8::/64", 4, false)
    );
    proxy.advance(seconds(360));
    assert_eq!((proxy.top().refused.len(), proxy.top().blocks.len()), (0, 1));
    proxy.advance(seconds(600));
    assert!(proxy.top().blocks.is_empty() && proxy.top().proxies.is_empty());
}

#[test]
fn a_failing_report_troubles_no_request() {
    for outage in Outage::ALL {
        let mut proxy = Harness::new(file(REPORTING, ONE_A_MINUTE));
        proxy.set_outage(Some(outage));
        for number in 0..10 {
            assert_eq!(proxy.send(stranger(number)).delay, seconds(0));
            proxy.advance(seconds(2));
        }
        assert_eq!(proxy.logs(), [""; 0], "{outage:?}");
    }
}

#[test]
fn no_key_reaches_the_limiter_s_view_or_the_log() {
    let mut proxy = Harness::new(file(
        r#""central": {}, "log_refusals": true,"#,
        &format!(r#"{ONE_A_MINUTE}, "key": "api_key""#),
    ));
    proxy.admitted(2, &Request::get("/a\"b\n?token=s3cret").key("s3cret"));
    proxy.advance(seconds(4));
    let line: Value =
        serde_json::from_str(proxy.logs()[0].strip_prefix("levee: ").unwrap()).unwrap();
    let client = proxy.top().refused.remove(0).client;
    assert_eq!(
        line,
        json!({"time": 1798761600.0, "policy": "one", "client": client, "route": "/a%22b%0A", "wait": 120, "left_out": 0})
    );
    assert!(client.starts_with("api_key#") && !client.contains("s3cret"));
}

#[test]
fn the_refusal_log_is_bounded_and_accounts_for_every_refusal() {
    let mut proxy = Harness::new(file(r#""log_refusals": true,"#, ONE_A_MINUTE));
    for _ in 0..3 {
        proxy.admitted(1_000, &Request::get("/"));
        proxy.advance(seconds(1));
    }
    proxy.advance(seconds(5));
    let lines: Vec<Value> =
        proxy.logs().iter().map(|line| serde_json::from_str(&line[7..]).unwrap()).collect();
    let left_out: u64 = lines.iter().map(|line| line["left_out"].as_u64().unwrap()).sum();
    assert_eq!((lines.len(), left_out), (31, 2_999 - 30));
}

#[test]
fn a_reset_clears_every_algorithm_and_block_in_both_scopes_and_only_once() {
    let shapes = [MONTHLY, r#""window": "1h""#, r#""window": "1h", "burst": 0"#];
    let both = SCOPES.into_iter().flat_map(|scope| shapes.map(|shape| format!("{shape}, {scope}")));
    for fields in both.chain([r#""window": "1h", "algorithm": "sliding_log""#.into()]) {
        let mut proxy = fleet(two_plans("", 3, 3, &format!(r#"{fields}, "penalty": "1d""#)));
        let [ann, acme] = ["free-1", "pro"].map(|key| with_key(key).on_proxy(0));
        assert_eq!([proxy.admitted(5, &ann), proxy.admitted(5, &acme)], [3, 3]);
        proxy.reset("ann");
        proxy.advance(seconds(4));
        assert_eq!([proxy.admitted(2, &ann), proxy.admitted(2, &acme)], [2, 0], "{fields}");
        proxy.advance(seconds(4));
        assert_eq!(
            proxy.top().blocks.iter().map(|block| &block.client).collect::<Vec<_>>(),
            ["acme"]
        );
        proxy.crash_worker(0, 0);
        proxy.send(acme.clone().on_worker(0));
        proxy.advance(seconds(4));
        assert_eq!(proxy.admitted(5, &ann), 1, "{fields}");
    }
}

#[test]
fn the_gauges_show_the_table_and_the_breaker() {
    let mut proxy = Setup::new(file(
        r#""table": {"slots": 248},"#,
        r#""limit": 9, "window": "1h", "scope": "central""#,
    ))
    .start()
    .unwrap();
    let mut gauges_after = |outage, clients| {
        proxy.set_outage(outage);
        proxy.advance(seconds(4));
        statuses(&mut proxy, (0..clients).map(stranger));
        proxy.advance(seconds(2));
        ["levee.table.used_percent", "levee.central.breaker_open"]
            .map(|name| proxy.counter(name).unwrap())
    };
    assert_eq!(gauges_after(None, 124), [50, 0]);
    assert_eq!(gauges_after(Some(Outage::Refused), 1_000), [100, 1]);
    assert_eq!(gauges_after(None, 1)[1], 0);
}

const WITH_USAGE: &str = r#"{"usage_path": "/usage", "policies": [
    {"name": "flood", "limit": 20, "window": "1h"},
    {"name": "quota", "tier": "free", "limit": 5, "window": "month"},
    {"name": "quota", "tier": "pro", "limit": "unlimited"},
    {"name": "per-key", "tier": "free", "key": "api_key", "route": "/<b>", "limit": 4, "window": "1h", "burst": 2},
    {"name": "trial", "tier": "*", "limit": 1, "window": "1h", "mode": "shadow"},
    {"name": "by-user", "tier": "*", "key": "header:x-user", "limit": 50, "window": "1h"}]}"#;

#[test]
fn a_caller_sees_its_own_usage_and_spends_no_plan_units_on_it() {
    let mut proxy = fleet(WITH_USAGE);
    assert_eq!(proxy.admitted(2, &Request::get("/<b>").key("free-1")), 2);
    let mut limits = |key| {
        let answer = proxy.send(Request::get("/usage?account=acme").key(key));
        assert_eq!((answer.forwarded, answer.header("cache-control")), (false, Some("no-store")));
        let statement: Value = serde_json::from_str(&answer.body).unwrap();
        let lines = statement["limits"].as_array().unwrap().iter();
        Value::from_iter(lines.map(|line| {
            json!([line["policy"], line["used"], line["remaining"], line["resets_at"]])
        }))
    };
    let quota = json!(["quota", 2, 3, "2027-02-01T00:00:00Z"]);
    assert_eq!(limits("free-1"), json!([quota, ["per-key", 2, 4, "2027-01-01T00:30:00Z"]]));
    assert_eq!(limits("free-2"), json!([quota, ["per-key", 0, 6, "2027-01-01T00:00:00Z"]]));
    assert_eq!(limits("pro"), json!([["quota", null, null, null]]));

    let page =
        proxy.send(Request::get("/usage").key("free-1").header("accept", "text/html,*/*")).body;
    assert!(
        page.contains(">5 per month") && page.contains("/&lt;b&gt;") && !page.contains("free-1"),
        "{page}"
    );
}

#[test]
fn the_usage_path_is_under_the_edge_limits_and_tells_strangers_nothing() {
    let mut proxy = Setup::new(WITH_USAGE).keys(KEYS).start().unwrap();
    let ask = || Request::get("/usage");
    assert_eq!(
        statuses(&mut proxy, [ask(), ask().key("invented"), ask().key("pro").key("free-1")]),
        [401, 401, 400]
    );
    for outage in Outage::ALL {
        proxy.set_outage(Some(outage));
        assert_eq!(proxy.send(ask().key("pro").from("203.0.113.7")).status, 503);
    }
    proxy.set_outage(None);
    proxy.set_delay(millis(5)..=millis(5));
    assert_eq!(proxy.send(ask().key("pro").from("203.0.113.7").leaves_after(millis(1))).status, 0);
    let answers = statuses(&mut proxy, vec![ask().key("pro"); 30]);
    assert_eq!(answers.iter().filter(|status| **status == 429).count(), 12);
}

#[test]
fn a_burst_of_questions_about_usage_is_answered_whatever_the_limiter_does() {
    let mut proxy = Setup::new(WITH_USAGE.replace("20", "2000")).keys(KEYS).start().unwrap();
    proxy.set_delay(millis(1)..=millis(3));
    for (outage, status) in [(None, 200), (Some(Outage::Partitioned), 503)] {
        proxy.set_outage(outage);
        assert!(
            at_once(&mut proxy, 200, &Request::get("/usage").key("pro"))
                .iter()
                .all(|answer| answer.status == status)
        );
    }
}

#[test]
fn closed_connections_show_with_their_block_even_after_an_outage() {
    let flood = format!(
        r#"{ONE_A_MINUTE}, "penalty": "1h"}}, {{"route": "/login", "limit": 1, "window": "1m", "scope": "central", "on_failure": "closed""#
    );
    let mut proxy = Harness::new(policy(&flood));
    proxy.kill_limiter();
    assert_eq!(statuses(&mut proxy, [Request::get("/login"), Request::get("/")]), [503, 429]);
    proxy.advance(seconds(10));
    proxy.start_limiter();
    assert_eq!(proxy.admitted(40, &Request::connection()), 0);
    proxy.advance(seconds(4));
    let top = proxy.top();
    assert_eq!(
        (&*top.policies[0].policy, top.policies[0].refused, top.refused[0].requests),
        ("closed connections", 40, 40)
    );
    assert_eq!((&*top.blocks[0].client, &*top.blocks[0].policy), ("192.0.2.1", "one"));
}

#[test]
fn each_shadow_names_the_client_by_its_own_key() {
    let shadows =
        format!(r#"{ONE_A_MINUTE}}}, {{"name": "plan", "tier": "*", "limit": 1, "window": "1m""#);
    let mut proxy = Setup::new(file(r#""mode": "shadow","#, &shadows)).keys(KEYS).start().unwrap();
    proxy.admitted(3, &with_key("pro"));
    proxy.advance(seconds(4));
    let named: Vec<_> = proxy
        .top()
        .shadow_refused
        .into_iter()
        .map(|row| row.policy.unwrap() + " " + &row.client)
        .collect();
    assert_eq!(named, ["one 192.0.2.1", "plan acme"]);
}

#[test]
fn an_account_leaves_the_list_of_those_near_a_quota_when_its_plan_grows() {
    let mut proxy = fleet(two_plans("", 5, 1_000, MONTHLY));
    proxy.admitted(4, &with_key("free-1"));
    assert_eq!(proxy.top().near_quota[0].remaining, 1);
    proxy.reload_keys(KEYS.replace(r#""free""#, r#""pro""#)).unwrap();
    proxy.advance(seconds(2));
    proxy.admitted(1, &with_key("free-1"));
    assert!(proxy.top().near_quota.is_empty());
}

#[test]
fn an_idle_proxy_hears_of_a_reset_after_the_limiter_was_killed() {
    let folder = tempfile::tempdir().unwrap();
    let mut proxy = Setup::new(two_plans("", 1, 1, r#""window": "month", "scope": "proxy""#))
        .keys(KEYS)
        .store(folder.path())
        .start()
        .unwrap();
    assert_eq!(proxy.admitted(2, &with_key("pro")), 1);
    proxy.advance(seconds(60));
    proxy.reset("acme");
    proxy.kill_limiter();
    proxy.start_limiter();
    proxy.send(with_key("free-1"));
    proxy.advance(seconds(1));
    assert_eq!(proxy.admitted(2, &with_key("pro")), 1);
}

#[test]
fn denied_requests_show_with_their_clients_and_are_counted_once() {
    let deny = r#""name": "bots", "action": "deny", "when": {"header:user-agent": "*bot*"}"#;
    let mut proxy = fleet(file(r#""central": {}, "deny": "203.0.113.0/24","#, deny));
    assert_eq!(proxy.admitted(5, &from("203.0.113.7")), 0);
    assert_eq!(proxy.admitted(3, &from("198.51.100.1").header("user-agent", "a bot")), 0);
    proxy.advance(seconds(4));
    let top = proxy.top();
    let policies: Vec<_> = top.policies.iter().map(|row| (&*row.policy, row.refused)).collect();
    assert_eq!((top.denied, top.requests, policies), (8, 8, vec![("deny list", 5), ("bots", 3)]));
    let clients: Vec<_> = top.refused.iter().map(|row| (&*row.client, row.requests)).collect();
    assert_eq!(clients, [("203.0.113.7", 5), ("198.51.100.1", 3)]);
}

#[test]
fn requests_under_no_policy_are_reported_too() {
    let mut proxy = fleet(file(REPORTING, &format!(r#"{ONE_A_MINUTE}, "route": "/login""#)));
    assert_eq!(proxy.admitted(7, &Request::get("/other")), 7);
    proxy.advance(seconds(4));
    let top = proxy.top();
    assert_eq!((top.requests, &*top.paths.busiest[0].name), (7, "/other"));
}

#[test]
fn saving_the_policy_file_loses_no_counts() {
    let with_limit =
        |limit| file(REPORTING, &format!(r#""name": "p", "limit": {limit}, "window": "1h""#));
    let mut proxy = fleet(with_limit(1_000));
    let roots = proxy.roots();
    proxy.set_delay(millis(5)..=millis(5));
    for limit in 1_001..1_004 {
        for _ in 0..4 {
            proxy.admitted(10, &Request::get("/"));
            proxy.advance(millis(300));
        }
        proxy.admitted(10, &Request::get("/"));
        proxy.reload(with_limit(limit)).unwrap();
    }
    proxy.advance(seconds(1));
    let top = proxy.top();
    assert_eq!((top.policies[0].allowed, top.requests, proxy.roots()), (150, 150, roots));
}

#[test]
fn steady_traffic_is_drawn_flat_up_to_the_last_step() {
    let mut proxy = fleet(file(REPORTING, r#""limit": 100000, "window": "1h""#));
    for second in 0..100 {
        for _ in 0..20 {
            proxy.send(Request::get("/"));
            proxy.advance(millis(50));
        }
        if second > 70 {
            let steps = proxy.history(&proxy.top().policies[0]);
            // Each request goes to a random worker, whose report does not say when in its 3 s it came.
            assert!(steps.iter().all(|[allowed, ..]| allowed.abs_diff(120) <= 12), "{steps:?}");
        }
    }
}

#[test]
fn a_block_is_listed_until_its_penalty_ends_and_not_until_the_quota_resets() {
    for scope in SCOPES {
        let mut proxy =
            fleet(two_plans("", 1, 1, &format!(r#"{MONTHLY}, "penalty": "10m", {scope}"#)));
        proxy.send(with_key("free-1").on_proxy(0).on_worker(0));
        proxy.advance(seconds(1));
        assert_eq!(proxy.admitted(4, &with_key("pro").on_proxy(0).on_worker(0)), 1);
        proxy.advance(seconds(10));
        assert_eq!(proxy.top().blocks[0].blocked_seconds, 590, "{scope}");
    }
}

#[test]
fn a_block_leaves_the_list_when_the_policy_file_lifts_it() {
    let with = |top_level: &str, penalty: &str| {
        file(&format!("{REPORTING}{top_level}"), &format!("{ONE_A_MINUTE}{penalty}"))
    };
    let hour = r#", "penalty": "1h""#;
    for (changed, left) in [
        (with("", r#", "penalty": "2h""#), Some(3_596)),
        (with("", r#", "penalty": "1m""#), Some(56)),
        (with("", ""), None),
        (with(r#""exempt": "203.0.113.0/24","#, hour), None),
    ] {
        let mut proxy = Harness::new(with("", hour));
        proxy.admitted(3, &from("203.0.113.7"));
        proxy.advance(seconds(4));
        proxy.reload(&changed).unwrap();
        proxy.send(from("192.0.2.1"));
        proxy.advance(millis(200));
        let listed = proxy.top().blocks.first().map(|block| block.blocked_seconds);
        assert_eq!(listed, left, "{changed}");
    }
}

#[test]
fn an_older_limiter_gets_reports_that_it_can_read() {
    let mut proxy = Harness::new(file(REPORTING, r#""limit": 1000, "window": "1h""#));
    proxy.set_limiter_older(true);
    for _ in 0..10 {
        proxy.send(Request::get("/"));
        proxy.advance(seconds(4));
    }
    let top = proxy.top();
    assert_eq!((top.policies[0].allowed, top.requests, top.paths.busiest.len()), (9, 9, 0));
}
