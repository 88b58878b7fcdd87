use levee_host_test::Setup;

use super::*;

fn small_table(slots: u32, fields: &str) -> String {
    file(&format!(r#""table": {{"slots": {slots}}},"#), fields)
}

#[test]
fn a_spray_neither_frees_a_limited_client_nor_refuses_a_newcomer() {
    for limit in [1, 10] {
        let fields = format!(r#""limit": {limit}, "window": "1h""#);
        let mut proxy = Setup::new(small_table(256, &fields)).workers(2).start().unwrap();
        assert_eq!(proxy.admitted(limit + 1, &from("203.0.113.7")), limit);
        assert!((0..20_000).all(|number| proxy.send(stranger(number)).forwarded));
        proxy.advance(seconds(5));
        assert_eq!(proxy.admitted(5, &from("203.0.113.7")), 0);
        assert_eq!(proxy.admitted(20, &from("203.0.113.8")), limit);
        assert!(proxy.counter("levee.live_evictions").unwrap() > 19_000);
        assert_eq!(proxy.logs().len(), 1, "{:?}", proxy.logs());
    }
}

#[test]
fn a_spray_does_not_reset_a_client_that_is_only_part_way() {
    let mut proxy = Harness::new(small_table(256, r#""limit": 10, "window": "1h""#));
    proxy.admitted(3, &from("203.0.113.7"));
    (0..5_000).for_each(|number| drop(proxy.send(stranger(number))));
    assert_eq!(proxy.admitted(10, &from("203.0.113.7")), 7);
}

#[test]
fn a_spray_under_a_tighter_policy_frees_no_spent_client() {
    for (mode, requests) in [("enforce", 1), ("shadow", 2)] {
        let mut proxy = Harness::new(format!(
            r#"{{"table": {{"slots": 256}}, "policies": [{{"route": "/login", "limit": 5, "window": "1h"}},
                {{"name": "once", "route": "/", "limit": 1, "window": "1d", "mode": "{mode}"}}]}}"#
        ));
        assert_eq!(proxy.admitted(5, &Request::get("/login")), 5);
        (0..3_000).for_each(|number| _ = proxy.admitted(requests, &stranger(number)));
        assert_eq!(proxy.admitted(5, &Request::get("/login")), 0, "{mode}");
    }
}

#[test]
fn expired_counters_make_room_before_live_ones() {
    let mut proxy = Harness::new(small_table(31, r#""limit": 1, "window": "1s", "burst": 0"#));
    for number in 0..1_000 {
        assert_eq!(proxy.admitted(2, &stranger(number)), 1);
        proxy.advance(millis(100));
    }
    assert_eq!(proxy.counter("levee.live_evictions"), Some(0));
}

#[test]
fn counters_from_before_a_clock_step_still_expire() {
    let mut proxy = Harness::new(small_table(31, r#""limit": 2, "window": "1s", "burst": 0"#));
    (0..31).for_each(|number| assert_eq!(proxy.admitted(3, &stranger(number)), 2));
    proxy.set_clock(proxy.now() - seconds(86_400));
    proxy.send(stranger(99));
    proxy.advance(seconds(2));
    (100..131).for_each(|number| drop(proxy.send(stranger(number))));
    proxy.advance(seconds(1));
    assert_eq!(proxy.counter("levee.live_evictions"), Some(1));
}

#[test]
fn shared_keys_metrics_and_memory_stay_fixed_under_endless_clients_and_reloads() {
    let text = |round: u32| small_table(512, &format!(r#""limit": {}, "window": "1s""#, 5 + round));
    let mut proxy = Setup::new(text(0)).workers(2).start().unwrap();
    let mut sizes = Vec::new();
    for round in 0..100 {
        (0..1_000).for_each(|number| drop(proxy.send(stranger(round * 1_000 + number))));
        proxy.advance(seconds(1));
        proxy.reload(text(round + 1)).unwrap();
        sizes.push((proxy.shared_keys(), proxy.metric_count(), proxy.module_memory()));
    }
    let (early, late) = (sizes[9], sizes[99]);
    assert_eq!((early.0, early.1), (late.0, late.1));
    // Fragmentation can cost each of the three VMs one more page, once.
    assert!(late.2 <= early.2 + 3 * 65_536, "{early:?} {late:?}");
}

#[test]
fn changing_the_size_of_the_table_keeps_usage() {
    let text = |slots| small_table(slots, r#""limit": 10, "window": "1h""#);
    let mut proxy = Setup::new(text(10_000)).workers(2).start().unwrap();
    for slots in [50_000, 10_000, 7_000] {
        (0..50).for_each(|number| assert_eq!(proxy.admitted(2, &stranger(number)), 2));
        proxy.reload(text(slots)).unwrap();
    }
    (0..50).for_each(|number| assert_eq!(proxy.admitted(10, &stranger(number)), 4));
}

#[test]
fn tables_of_other_names_count_apart() {
    let named = |name: &str| file(&format!(r#""table": {{"name": "{name}"}},"#), ONE_A_MINUTE);
    let mut proxy = Harness::new(policy(ONE_A_MINUTE));
    let admitted = ["a", "b", "a", "levee"].map(|name| {
        let admitted = proxy.admitted(2, &Request::get("/"));
        proxy.reload(named(name)).unwrap();
        admitted
    });
    assert_eq!(admitted, [1, 1, 1, 0]);
    assert_eq!(proxy.admitted(2, &Request::get("/")), 0, "the plugin's name is the default");
}

#[test]
fn a_request_makes_no_needless_call_into_the_host() {
    let mut proxy = Harness::new(policy(r#""limit": 3, "window": "1m""#));
    let mut calls = |gap| {
        proxy.advance(millis(gap));
        let before = proxy.host_calls();
        (proxy.send(Request::get("/")).status, proxy.host_calls() - before)
    };
    calls(0);
    assert_eq!(calls(0), (200, 4), "clock, address, read and swap");
    calls(0);
    calls(20);
    assert_eq!(
        calls(0),
        (429, 5),
        "clock, address, two filter states and the reply; no shared data"
    );
}
