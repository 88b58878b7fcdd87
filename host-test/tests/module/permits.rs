//! `concurrency`, in both scopes.

use levee_host_test::{Outage, Setup};

use super::*;

const ONE: &str = r#""name": "p", "algorithm": "concurrency", "limit": 1, "ttl": "30s""#;

fn lasting(time: u64) -> Request {
    Request::get("/").takes(seconds(time))
}

fn is_free(proxy: &mut Harness) -> bool {
    proxy.send(Request::get("/")).forwarded
}

#[test]
fn a_slot_is_freed_once_however_its_request_ends() {
    for mut proxy in in_both_scopes("", &ONE.replace(": 1,", ": 3,")) {
        let long = proxy.begin(lasting(100));
        for ending in [
            lasting(1),
            lasting(1).origin_status(503),
            lasting(9).leaves_after(seconds(1)),
            lasting(9).leaves_after(seconds(0)),
        ] {
            at_once(&mut proxy, 5, &ending);
            let answers = at_once(&mut proxy, 5, &lasting(1));
            assert_eq!(answers.iter().filter(|answer| answer.forwarded).count(), 2);
            assert!(
                answers
                    .iter()
                    .all(|answer| answer.forwarded || answer.number("retry-after") == Some(1))
            );
        }
        assert!(proxy.finish(long).forwarded);
    }
}

#[test]
fn a_client_that_leaves_while_the_limiter_is_asked_frees_its_slots() {
    let mut proxy = Harness::new(format!(
        r#"{{"policies": [{{{ONE}}}, {{{}, "scope": "central"}}]}}"#,
        ONE.replace("\"p\"", "\"q\"")
    ));
    proxy.set_delay(millis(10)..=millis(10));
    assert!(!proxy.send(lasting(9).leaves_after(millis(5))).forwarded);
    proxy.advance(millis(40));
    assert!(is_free(&mut proxy));
}

#[test]
fn a_dead_holder_s_slot_is_freed_by_its_ttl() {
    for start in [0, 4_321, 14_999] {
        for (scope, crash) in SCOPES.into_iter().zip([
            |proxy: &mut Harness| proxy.crash_worker(0, 0),
            |proxy: &mut Harness| proxy.crash_proxy(0),
        ]) {
            let mut proxy = Harness::new(policy(&format!("{ONE}, {scope}")));
            proxy.advance(millis(start));
            proxy.begin(lasting(1_000));
            proxy.advance(millis(1));
            crash(&mut proxy);
            assert_eq!(
                [29, 2].map(|wait| {
                    proxy.advance(seconds(wait));
                    is_free(&mut proxy)
                }),
                [false, true]
            );
        }
    }
}

#[test]
fn other_traffic_does_not_keep_a_dead_holder_s_slot() {
    for mut proxy in in_both_scopes("", &ONE.replace(": 1,", ": 2,")) {
        proxy.begin(lasting(1_000).on_proxy(0).on_worker(0));
        proxy.advance(millis(1));
        proxy.crash_worker(0, 0);
        assert_eq!(proxy.admitted(30, &lasting(1)), 30);
        assert!(at_once(&mut proxy, 2, &lasting(1)).iter().all(|answer| answer.forwarded));
    }
}

#[test]
fn a_request_that_outlasts_its_ttl_keeps_its_slot_through_reloads_and_clock_steps() {
    for (scope, ttl) in SCOPES.into_iter().flat_map(|scope| [(scope, "1s"), (scope, "30s")]) {
        let file =
            |top_level: &str| file(top_level, &format!("{}, {scope}", ONE.replace("30s", ttl)));
        let mut proxy = Harness::new(file(""));
        let download = proxy.begin(lasting(400));
        for step in 0..390 {
            match step {
                100 => proxy.reload(file(r#""exempt": "10.0.0.1","#)).unwrap(),
                200 => proxy.set_clock(proxy.now() - seconds(86_400)),
                _ => {}
            }
            proxy.advance(millis(1_003));
            assert!(!is_free(&mut proxy), "{scope} {ttl} {step}");
        }
        proxy.finish(download);
        assert!(is_free(&mut proxy), "{scope} {ttl}");
    }
}

#[test]
fn a_spray_frees_no_slot() {
    let mut proxy = Harness::new(format!(
        r#"{{"table": {{"slots": 31}}, "policies": [{{{ONE}, "route": "/"}}, {{{ONE_A_MINUTE}, "route": "/a"}}]}}"#
    ));
    proxy.begin(lasting(9));
    (0..2_000).for_each(|number| {
        _ = proxy.send(Request { peer: stranger(number / 2).peer, ..Request::get("/a") })
    });
    assert!(!is_free(&mut proxy));
}

#[test]
fn a_slot_goes_back_when_a_later_step_turns_the_request_away() {
    let later = r#"{"route": "/a", "scope": "central", "key": "header:x-user", "limit": 0, "window": "1m"}"#;
    let mut proxy = Harness::new(format!(r#"{{"policies": [{{{ONE}}}, {later}]}}"#));
    let repeated = Request::get("/a").header("x-user", "1").header("x-user", "2");
    assert_eq!(
        statuses(&mut proxy, [Request::get("/a"), repeated, Request::get("/")]),
        [429, 400, 200]
    );
}

#[test]
fn outages_neither_lose_a_live_slot_nor_keep_a_finished_one() {
    for outage in Outage::ALL {
        let mut proxy = Setup::new(policy(&format!(r#"{ONE}, "scope": "central""#)))
            .proxies(2)
            .start()
            .unwrap();
        let is_free_on =
            |proxy: &mut Harness, n| proxy.send(Request::get("/").on_proxy(n)).forwarded;
        let before = proxy.begin(lasting(5).on_proxy(0));
        proxy.advance(seconds(1));
        proxy.set_outage(Some(outage));
        assert!(!is_free_on(&mut proxy, 0), "local starts from this proxy's own requests");
        proxy.finish(before);
        let during = proxy.begin(lasting(20).on_proxy(0));
        proxy.advance(seconds(1));
        proxy.set_outage(None);
        proxy.advance(seconds(10));
        assert!(!is_free_on(&mut proxy, 1), "{outage:?}");
        assert!(proxy.finish(during).forwarded);
        assert!(is_free_on(&mut proxy, 1), "{outage:?}");
    }
}

#[test]
fn slots_outlast_a_restart_of_the_limiter() {
    let store = tempfile::tempdir().unwrap();
    let mut proxy = Setup::new(policy(&format!(r#"{ONE}, "scope": "central""#)))
        .store(store.path())
        .start()
        .unwrap();
    proxy.begin(lasting(100));
    for (stop, wait) in
        [(Harness::stop_limiter as fn(&mut Harness), 0), (Harness::kill_limiter, 10)]
    {
        proxy.advance(seconds(40));
        stop(&mut proxy);
        proxy.start_limiter();
        proxy.advance(seconds(wait));
        assert!(!is_free(&mut proxy));
    }
}

#[test]
fn a_client_that_leaves_frees_the_proxy_s_slot_before_the_limiter_responds() {
    let central = r#""name": "q", "scope": "central", "limit": 100, "window": "1m""#;
    let mut proxy = Harness::new(format!(r#"{{"policies": [{{{ONE}}}, {{{central}}}]}}"#));
    proxy.set_delay(millis(20)..=millis(20));
    proxy.begin(lasting(9).leaves_after(millis(5)));
    proxy.advance(millis(10));
    assert!(is_free(&mut proxy));
}
