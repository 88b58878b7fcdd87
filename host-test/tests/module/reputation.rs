//! `reputation`.

use levee_host_test::Setup;

use super::*;

const EARNING: &str = r#""name": "api", "tier": "*", "algorithm": "fixed_window", "limit": 20, "window": "1m",
    "reputation": {"max_limit": 100, "memory": "20m"}"#;

fn earning(more: &str) -> Harness {
    Setup::new(file(r#""usage_path": "/usage","#, &format!("{EARNING}{more}")))
        .keys(KEYS)
        .start()
        .unwrap()
}

/// Sends this many requests in each of so many minutes, and returns how many were admitted in each.
fn minutes(proxy: &mut Harness, request: &Request, each: usize, minutes: usize) -> Vec<usize> {
    let minute = |_| {
        let admitted = proxy.admitted(each, request);
        proxy.advance(seconds(60));
        admitted
    };
    (0..minutes).map(minute).collect()
}

fn look_up(proxy: &mut Harness) -> (u64, String) {
    let page: serde_json::Value =
        serde_json::from_str(&proxy.send(Request::get("/usage").key("pro")).body).unwrap();
    let line = &page["limits"][0];
    (line["limit"].as_u64().unwrap(), line["note"].as_str().unwrap().into())
}

#[test]
fn steady_use_earns_headroom_and_a_sudden_surge_is_refused_below_the_maximum() {
    let mut proxy = earning("");
    assert!(look_up(&mut proxy).1.contains("no history"));
    assert_eq!(minutes(&mut proxy, &with_key("pro"), 15, 100), [15; 100]);
    assert_eq!(look_up(&mut proxy), (44, "3 times its usual 14.9 in a window".into()));
    assert_eq!(minutes(&mut proxy, &with_key("pro"), 90, 5), [44; 5]);
    assert_eq!(minutes(&mut proxy, &with_key("free-1"), 90, 30), [20; 30]);
}

#[test]
fn a_patient_attacker_grows_no_faster_than_memory_allows_and_stops_at_the_maximum() {
    let mut proxy = earning("");
    let limits: Vec<u64> = (0..60)
        .map(|_| {
            let (limit, _) = look_up(&mut proxy);
            minutes(&mut proxy, &with_key("pro"), limit as usize, 1);
            limit
        })
        .collect();
    // Each window adds at most a twentieth of twice the limit.
    assert!(limits.windows(2).all(|pair| pair[1] <= pair[0] + pair[0] / 10 + 2), "{limits:?}");
    assert_eq!((limits[7], limits[59]), (20, 100));
    assert!(look_up(&mut proxy).1.contains("the highest limit"));
    assert_eq!(minutes(&mut proxy, &with_key("pro"), 500, 2), [100; 2]);
}

#[test]
fn a_penalty_takes_back_what_was_earned() {
    let mut proxy = earning(r#", "penalty": "1m""#);
    minutes(&mut proxy, &with_key("pro"), 15, 100);
    assert_eq!(minutes(&mut proxy, &with_key("pro"), 90, 1), [44]);
    proxy.advance(seconds(60));
    assert_eq!(minutes(&mut proxy, &with_key("pro"), 90, 1), [20]);
}

#[test]
fn a_surge_can_be_tagged_and_then_teaches_nothing() {
    let mut proxy = earning(r#", "action": "tag""#);
    minutes(&mut proxy, &with_key("pro"), 90, 30);
    let tagged = (0..90).filter(|_| !proxy.send(with_key("pro")).tags.is_empty()).count();
    assert_eq!(tagged, 70);
}

#[test]
fn a_history_survives_a_kill_and_a_short_absence_but_not_a_long_one() {
    let folder = tempfile::TempDir::new().unwrap();
    let file = file(r#""usage_path": "/usage","#, EARNING);
    let mut proxy = Setup::new(file).keys(KEYS).store(folder.path()).start().unwrap();
    minutes(&mut proxy, &with_key("pro"), 15, 100);
    proxy.kill_limiter();
    proxy.start_limiter();
    proxy.advance(seconds(120));
    assert!((40..=44).contains(&look_up(&mut proxy).0));
    proxy.advance(seconds(20 * 60));
    assert_eq!(look_up(&mut proxy).0, 20);
}

#[test]
fn an_override_is_meant_as_it_is() {
    let mut proxy = Setup::new(file(r#""overrides": {"acme": {"api": 15}},"#, EARNING))
        .keys(KEYS)
        .start()
        .unwrap();
    minutes(&mut proxy, &with_key("pro"), 15, 60);
    assert_eq!(minutes(&mut proxy, &with_key("pro"), 90, 1), [15]);
}

#[test]
fn fields_that_cannot_work_are_errors() {
    for (fields, message) in [
        (format!(r#"{EARNING}, "scope": "proxy""#), r#"needs "scope": "central""#),
        (EARNING.replace("100", "20"), "must be above"),
        (EARNING.replace("20m", "1m"), "two windows"),
        (EARNING.replace(r#""memory""#, r#""multiple": 1, "memory""#), "above 1"),
        (format!(r#"{EARNING}, "overage": 5"#), "has bought"),
    ] {
        let said = rejection(&fields);
        assert!(said.contains(message), "{said}");
    }
}

#[test]
fn a_cost_far_past_the_limit_earns_no_more_than_the_limit_would() {
    let mut proxy = Harness::new(policy(
        r#""scope": "central", "limit": 10, "window": "1m", "cost": {"response_header": "x-cost"},
           "reputation": {"max_limit": 1000, "memory": "10m"}"#,
    ));
    proxy.send(Request::get("/").origin_header("x-cost", "100000"));
    proxy.advance(seconds(120));
    assert_eq!(proxy.admitted(100, &Request::get("/")), 10);
}
