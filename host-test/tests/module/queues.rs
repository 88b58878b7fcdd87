//! `leaky_bucket`, in both scopes.

use super::*;

const PACED: &str =
    r#""name": "p", "algorithm": "leaky_bucket", "limit": 3, "window": "1s", "burst": 4"#;

/// In milliseconds, of those that were forwarded.
fn delays(answers: &[levee_host_test::Response]) -> Vec<u128> {
    answers
        .iter()
        .filter(|answer| answer.forwarded)
        .map(|answer| answer.delay.as_millis())
        .collect()
}

#[test]
fn requests_leave_in_order_at_an_even_pace_until_burst_are_waiting() {
    for mut proxy in in_both_scopes("", PACED) {
        let answers = at_once(&mut proxy, 7, &Request::get("/").on_worker(0));
        assert_eq!(delays(&answers), [0, 334, 667, 1_000, 1_334]);
        assert_eq!((answers[5].status, answers[5].number("retry-after")), (429, Some(1)));
        assert_eq!(proxy.send(Request::get("/")).delay, millis(333));
        proxy.advance(seconds(9));
        assert_eq!(
            delays(&at_once(&mut proxy, 2, &Request::get("/").on_worker(1))),
            [0, 334],
            "a pause saves nothing up"
        );
        proxy.advance(seconds(1));
        assert_eq!(proxy.counter("levee.policy.p.delayed"), Some(6));
    }
}

#[test]
fn a_fleet_shares_one_pace() {
    let mut proxy = fleet(policy(
        r#""algorithm": "leaky_bucket", "limit": 100, "window": "1s", "burst": 200, "scope": "central", "key": "global""#,
    ));
    let mut delays = delays(&at_once(&mut proxy, 300, &Request::get("/")));
    delays.sort();
    assert_eq!(delays, (0..=200).map(|place| place * 10).collect::<Vec<_>>());
}

#[test]
fn a_short_wait_is_not_held_up_by_a_long_one_and_cost_sets_the_gap() {
    for mut proxy in in_both_scopes(
        "",
        r#""algorithm": "leaky_bucket", "limit": 100, "window": "1s", "burst": 100, "cost": {"routes": {"/big": 90}}"#,
    ) {
        let requests = [Request::get("/big"), Request::get("/"), stranger(1), stranger(1)];
        let tickets = requests.map(|request| proxy.begin(request.on_worker(0)));
        assert_eq!(delays(&tickets.map(|ticket| proxy.finish(ticket))), [0, 900, 0, 10]);
    }
}

#[test]
fn a_client_that_leaves_is_never_forwarded() {
    for mut proxy in in_both_scopes("", PACED) {
        let requests =
            [Request::get("/"), Request::get("/").leaves_after(millis(333)), Request::get("/")];
        let tickets = requests.map(|request| proxy.begin(request.on_worker(0)));
        assert_eq!(delays(&tickets.map(|ticket| proxy.finish(ticket))), [0, 667]);
    }
}

#[test]
fn waiting_requests_outlast_a_reload_and_steps_of_the_clock() {
    for is_forward in [false, true] {
        for mut proxy in in_both_scopes("", PACED) {
            let tickets = [(); 5].map(|()| proxy.begin(Request::get("/").on_worker(0)));
            proxy.advance(millis(10));
            proxy.reload(policy(ONE_A_MINUTE)).unwrap();
            proxy.set_clock(if is_forward {
                proxy.now() + seconds(86_400)
            } else {
                proxy.now() - seconds(86_400)
            });
            let delays = delays(&tickets.map(|ticket| proxy.finish(ticket)));
            assert!(
                delays.len() == 5
                    && delays.windows(2).all(|pair| (333..=434).contains(&(pair[1] - pair[0]))),
                "{delays:?}"
            );
        }
    }
}

#[test]
fn a_worker_holds_at_most_ten_thousand() {
    let mut proxy = Harness::new(policy(
        r#""algorithm": "leaky_bucket", "limit": 1000, "window": "1s", "burst": 20000"#,
    ));
    let answers = at_once(&mut proxy, 10_005, &Request::get("/"));
    assert_eq!(delays(&answers).len(), 10_001);
    assert_eq!((answers[10_004].status, proxy.counter("levee.queue_full")), (429, Some(4)));
}

#[test]
fn a_request_that_finds_the_worker_full_is_not_billed() {
    let setup = levee_host_test::Setup::new(
        r#"{"policies": [{"name": "quota", "tier": "*", "limit": 100000, "window": "month", "strict": true},
            {"algorithm": "leaky_bucket", "limit": 500, "window": "1s", "burst": 20000}]}"#,
    );
    let mut proxy = setup.keys(KEYS).start().unwrap();
    let answers = at_once(&mut proxy, 10_100, &with_key("pro"));
    let served = answers.iter().filter(|answer| answer.forwarded).count() as u64;
    proxy.advance(seconds(5));
    assert!(proxy.counter("levee.queue_full") > Some(0));
    assert_eq!(proxy.billed("acme", "quota")[0].used(), served);
}

#[test]
fn a_shadow_holds_nobody_and_without_the_limiter_a_proxy_paces_alone() {
    for mut proxy in in_both_scopes(r#""mode": "shadow","#, PACED) {
        let answers = at_once(&mut proxy, 7, &Request::get("/").on_worker(0));
        assert_eq!(delays(&answers), [0; 7]);
        assert_eq!(answers.iter().filter(|answer| !answer.shadow.is_empty()).count(), 2);
    }
    let mut proxy = Harness::new(policy(&format!(r#"{PACED}, "scope": "central""#)));
    proxy.stop_limiter();
    assert_eq!(delays(&at_once(&mut proxy, 7, &Request::get("/"))), [0, 334, 667, 1_000, 1_334]);
}

#[test]
fn a_client_that_the_limiter_refuses_takes_no_turns() {
    let mut proxy = Harness::new(format!(
        r#"{{"policies": [{{{PACED}, "key": "global"}}, {{"route": "/a", "scope": "central", "limit": 0, "window": "1m"}}]}}"#
    ));
    assert_eq!(proxy.admitted(50, &Request::get("/a")), 0);
    assert_eq!(delays(&at_once(&mut proxy, 2, &stranger(1))), [0, 334]);
}

#[test]
fn a_proxy_s_queue_keeps_its_pace_while_the_limiter_decides_another_policy() {
    let queue = r#""algorithm": "leaky_bucket", "limit": 10, "window": "1s", "burst": 5"#;
    let mut proxy = Harness::new(policy(&format!(
        r#"{queue}}}, {{"name": "fleet", "scope": "central", "limit": 99, "window": "1h""#
    )));
    proxy.set_delay(millis(1)..=millis(20));
    let delays: Vec<_> =
        at_once(&mut proxy, 5, &Request::get("/")).into_iter().map(|answer| answer.delay).collect();
    assert_eq!(delays[1..], [100, 200, 300, 400].map(millis));
}

#[test]
fn a_client_that_leaves_a_queue_is_not_billed() {
    for scope in SCOPES {
        let quota =
            r#"{"name": "quota", "route": "/", "tier": "*", "limit": 100, "window": "month"}"#;
        let mut fleet = fleet(format!(
            r#"{{"usage_path": "/usage", "policies": [{quota}, {{{PACED}, "route": "/", {scope}}}]}}"#
        ));
        let answers =
            at_once(&mut fleet, 5, &with_key("pro").on_proxy(0).leaves_after(millis(500)));
        assert_eq!(delays(&answers).len(), 2, "{scope}");
        assert_eq!(charged(&mut fleet, "pro"), 2, "{scope}");
    }
}

#[test]
fn a_queue_that_is_billed_refunds_a_client_that_leaves() {
    let paced = r#""algorithm": "leaky_bucket", "limit": 86400, "window": "day", "burst": 9"#;
    let mut fleet = fleet(policy(&format!(r#""name": "p", "tier": "*", {paced}"#)));
    let answers = at_once(&mut fleet, 5, &with_key("pro").leaves_after(millis(1_500)));
    assert_eq!(delays(&answers).len(), 2);
    fleet.advance(seconds(5));
    assert_eq!(fleet.billed("acme", "p")[0].used(), 2);
}
