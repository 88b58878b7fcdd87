//! `penalty`, `count` and `action: "tag"`, in both scopes.

use levee_host_test::Setup;

use super::*;

const TWO: &str = r#""name": "p", "limit": 2, "window": "10s", "algorithm": "fixed_window""#;
const GROWING: &str = r#""penalty": ["1m", "10m", "1h"]"#;
const GUARD: &str = r#""name": "p", "limit": 5, "window": "1h", "algorithm": "fixed_window""#;

fn root() -> Request {
    Request::get("/")
}

/// Goes over the limit of two, and returns the Retry-After.
fn offend(proxy: &mut Harness) -> Option<u64> {
    assert_eq!(proxy.admitted(2, &root()), 2);
    proxy.send(root()).number("retry-after")
}

#[test]
fn blocks_grow_are_not_extended_by_retries_and_are_forgotten() {
    for mut proxy in in_both_scopes("", &format!("{TWO}, {GROWING}")) {
        for block in [60, 600, 3_600, 3_600] {
            assert_eq!(offend(&mut proxy), Some(block));
            proxy.advance(seconds(block - 1));
            assert_eq!(proxy.send(root()).number("retry-after"), Some(1));
            assert_eq!(proxy.send(from("203.0.113.9")).status, 200);
            proxy.advance(seconds(1));
        }
        proxy.advance(seconds(3_590));
        assert_eq!(offend(&mut proxy), Some(3_600));
        proxy.advance(seconds(7_200));
        assert_eq!(offend(&mut proxy), Some(60));
        proxy.advance(seconds(1));
        assert_eq!(proxy.counter("levee.policy.p.blocks"), Some(6));
    }
}

#[test]
fn a_client_that_obeys_retry_after_does_not_offend_again() {
    for mut proxy in in_both_scopes("", &format!(r#"{GUARD}, "penalty": "1m""#)) {
        assert_eq!(proxy.admitted(5, &root()), 5);
        assert_eq!(proxy.send(root()).number("retry-after"), Some(3_600));
        proxy.advance(seconds(3_600));
        assert_eq!(proxy.send(root()).status, 200);
    }
}

#[test]
fn a_block_covers_only_what_its_policy_matches_and_spends_nothing_elsewhere() {
    let mut proxy = Harness::new(format!(
        r#"{{"policies": [{{{TWO}, {GROWING}, "route": "/a"}}, {{"name": "all", "limit": 5, "window": "1h", "burst": 0}}]}}"#
    ));
    assert_eq!(proxy.admitted(9, &Request::get("/a")), 2);
    proxy.advance(seconds(20));
    assert_eq!(proxy.admitted(9, &Request::get("/a")), 0);
    assert_eq!(proxy.admitted(9, &root()), 3);
}

#[test]
fn a_block_survives_reloads_a_spray_and_a_step_of_the_clock() {
    let file = |slots, numbers: &str| {
        file(
            &format!(r#""table": {{"slots": {slots}}},"#),
            &format!(r#"{numbers}, "penalty": "1h""#),
        )
    };
    let mut proxy = Harness::new(file(62, TWO));
    assert_eq!(offend(&mut proxy), Some(3_600));
    assert!((0..20_000).all(|number| proxy.send(stranger(number / 2)).forwarded));
    proxy.reload(file(310, r#""name": "p", "limit": 900, "window": "1m", "burst": 9"#)).unwrap();
    proxy.advance(seconds(600));
    assert_eq!(proxy.send(root()).number("retry-after"), Some(3_000));

    proxy.set_clock(proxy.now() - seconds(86_400));
    assert_eq!(proxy.send(root()).status, 429);
    proxy.advance(seconds(3_600));
    assert_eq!(proxy.send(root()).status, 200);
}

#[test]
fn exempt_shadow_and_a_shorter_penalty_lift_a_block() {
    for scope in SCOPES {
        for (top_level, penalty) in
            [(r#""exempt": "192.0.2.1","#, "1h"), (r#""mode": "shadow","#, "1h"), ("", "10s")]
        {
            let file = |top_level, penalty| {
                file(top_level, &format!(r#"{TWO}, {scope}, "penalty": "{penalty}""#))
            };
            let mut proxy = fleet(file("", "1h"));
            assert_eq!(offend(&mut proxy), Some(3_600));
            proxy.advance(seconds(10));
            proxy.reload(file(top_level, penalty)).unwrap();
            assert_eq!(proxy.send(root()).status, 200, "{scope} {top_level}");
        }
    }
}

#[test]
fn shadows_and_unverified_addresses_leave_no_block() {
    for scope in SCOPES {
        let enforced = policy(&format!("{TWO}, {GROWING}, {scope}"));
        let mut proxy =
            Harness::new(enforced.replace("\"policies", r#""mode": "shadow", "policies"#));
        assert_eq!(proxy.admitted(9, &root()), 9);
        proxy.reload(&enforced).unwrap();
        proxy.advance(seconds(10));
        assert_eq!(offend(&mut proxy), Some(60));

        let mut proxy = Setup::new(&enforced).use_remote_address(false).start().unwrap();
        let forged = root().header("x-forwarded-for", "203.0.113.7");
        assert_eq!(proxy.admitted(9, &forged), 2);
        proxy.advance(seconds(10));
        assert_eq!(proxy.admitted(9, &forged), 2);
    }
}

#[test]
fn racing_workers_make_one_offence_and_lost_swaps_none() {
    let file = policy(&format!("{TWO}, {GROWING}"));
    for seed in 0..20 {
        let mut proxy =
            Setup::new(&file).workers(8).seed(seed).swap_conflicts(0.3).start().unwrap();
        assert_eq!(
            proxy.race(vec![root(); 40]).iter().filter(|answer| answer.forwarded).count(),
            2
        );
        proxy.advance(seconds(60));
        assert_eq!(offend(&mut proxy), Some(600));
    }
    let mut proxy = Setup::new(&file).swap_conflicts(1.0).start().unwrap();
    assert_eq!(proxy.send(root()).number("retry-after"), Some(1));
}

#[test]
fn a_central_block_holds_on_every_proxy_through_an_outage_and_a_kill() {
    let store = tempfile::tempdir().unwrap();
    let file = policy(&format!(r#"{TWO}, {GROWING}, "scope": "central""#));
    let mut proxy = Setup::new(file).proxies(3).store(store.path()).start().unwrap();
    assert_eq!(proxy.admitted(3, &root().on_proxy(0)), 2);
    proxy.advance(seconds(20));
    assert_eq!(proxy.send(root().on_proxy(1)).number("retry-after"), Some(40));
    proxy.kill_limiter();
    proxy.advance(seconds(10));
    assert_eq!([0, 1].map(|n| proxy.send(root().on_proxy(n)).number("retry-after")), [Some(30); 2]);
    proxy.start_limiter();
    assert_eq!(proxy.send(root().on_proxy(2)).number("retry-after"), Some(30));
}

#[test]
fn units_that_lie_in_a_lease_get_nobody_blocked() {
    let mut proxy = fleet(policy(
        r#""name": "p", "limit": 2000, "window": "1d", "scope": "central", "penalty": "1h""#,
    ));
    assert_eq!(proxy.admitted(100, &root().on_proxy(0).on_worker(0)), 100);
    let elsewhere = root().on_proxy(1).on_worker(0);
    let early = proxy.admitted(1_900, &elsewhere);
    assert!(early < 1_900);
    proxy.advance(seconds(3));
    assert_eq!(early + proxy.admitted(1_900, &elsewhere), 1_900);
}

#[test]
fn a_blocked_flood_reads_no_shared_data() {
    let mut proxy = Harness::new(policy(&format!("{TWO}, {GROWING}")));
    let calls = |proxy: &mut Harness| {
        let before = proxy.host_calls();
        assert_eq!(proxy.send(root()).status, 429);
        proxy.host_calls() - before
    };
    offend(&mut proxy);
    proxy.advance(seconds(30));
    let [first, second, third] = [(); 3].map(|()| calls(&mut proxy));
    assert!(second == third && first >= second + 2, "{first} {second} {third}");
}

#[test]
fn only_failed_logins_count() {
    for reserve in [true, false] {
        let count = format!(
            r#"{GUARD}, "advertise": true, "count": {{"status": [401, 403], "reserve": {reserve}}}"#
        );
        for mut proxy in in_both_scopes("", &count) {
            assert_eq!(proxy.admitted(50, &root()), 50);
            assert_eq!(
                proxy.send(root().origin_status(403)).number("x-ratelimit-remaining"),
                Some(4)
            );
            assert_eq!(proxy.send(root()).number("x-ratelimit-remaining"), Some(4));
            assert_eq!(proxy.admitted(50, &root().origin_status(401)), 4);
            assert_eq!(proxy.send(root()).status, 429);
        }
    }
}

#[test]
fn parallel_guesses_get_no_more_tries_and_a_client_that_leaves_keeps_its_charge() {
    for mut proxy in in_both_scopes("", &format!(r#"{GUARD}, "count": {{"status": 401}}"#)) {
        let slow = root().takes(seconds(1));
        assert_eq!(
            at_once(&mut proxy, 50, &slow).iter().filter(|answer| answer.forwarded).count(),
            5
        );
        assert_eq!(
            proxy.admitted(2, &slow.clone().leaves_after(millis(5))),
            2,
            "the good ones were refunded"
        );
        let guesses = at_once(&mut proxy, 50, &slow.origin_status(401));
        assert_eq!(guesses.iter().filter(|answer| answer.forwarded).count(), 3);
    }
}

#[test]
fn the_refusal_is_the_same_whether_or_not_the_account_exists() {
    for mut proxy in
        in_both_scopes("", &format!(r#"{GUARD}, "key": "query:user", "count": {{"status": 401}}"#))
    {
        let [real, invented] = [("ann", 200), ("nobody", 401)].map(|(user, status)| {
            let login = Request::get(format!("/?user={user}"));
            assert_eq!(proxy.admitted(9, &login.clone().origin_status(401)), 5);
            let answer = proxy.send(login.origin_status(status));
            (answer.status, answer.headers, answer.body)
        });
        assert_eq!(real, invented);
    }
}

#[test]
fn failures_during_an_outage_are_charged_afterwards_and_good_logins_are_not() {
    let mut proxy = Harness::new(policy(&format!(
        r#"{GUARD}, "scope": "central", "count": {{"status": 401}}"#
    )));
    proxy.stop_limiter();
    assert_eq!(proxy.admitted(2, &root().origin_status(401)) + proxy.admitted(20, &root()), 22);
    let slow = proxy.begin(root().takes(seconds(5)));
    proxy.start_limiter();
    proxy.finish(slow);
    proxy.advance(seconds(1));
    assert_eq!(proxy.admitted(9, &root().origin_status(401)), 3);
}

#[test]
fn a_reservation_goes_back_when_another_scope_refuses() {
    let mut proxy = Harness::new(format!(
        r#"{{"policies": [{{{GUARD}, "count": {{"status": 401}}}}, {{"route": "/a", "scope": "central", "limit": 0, "window": "1m"}}]}}"#
    ));
    assert_eq!(proxy.admitted(9, &Request::get("/a")), 0);
    assert_eq!(proxy.admitted(9, &root().origin_status(401)), 5);
}

#[test]
fn tags_reach_the_origin_cannot_be_forged_and_stop_no_other_policy() {
    for scope in SCOPES {
        let entry = |name, limit, action| {
            format!(
                r#"{{"name": "{name}", "route": "/", "limit": {limit}, "window": "1h", "burst": 0, "action": "{action}", {scope}}}"#
            )
        };
        let policies =
            [entry("soft", 1, "tag"), entry("firm", 2, "tag"), entry("hard", 4, "refuse")]
                .join(",");
        let mut proxy =
            Harness::new(format!(r#"{{"exempt": "10.0.0.1", "policies": [{policies}]}}"#));
        let forging = |request: Request| {
            request.header("x-levee-exceeded", "a").header("X_Levee_Exceeded", "b")
        };
        let answers = [(); 5].map(|()| proxy.send(forging(root())));
        assert_eq!(
            answers.each_ref().map(|answer| answer.tags.join("+")),
            ["", "soft", "soft+firm", "soft+firm", ""]
        );
        assert_eq!(answers.each_ref().map(|answer| answer.status), [200, 200, 200, 200, 429]);
        assert_eq!(
            answers[4].number("retry-after"),
            Some(900),
            "the tags' longer waits are left out"
        );
        for unlimited in [from("10.0.0.1"), Request::get("/other")] {
            assert!(proxy.send(forging(unlimited)).tags.is_empty());
        }
        proxy.advance(seconds(1));
        assert_eq!(proxy.counter("levee.policy.soft.tagged"), Some(3));
    }
}

#[test]
fn a_penalty_keeps_a_client_tagged_and_a_shadow_tags_nobody() {
    let fields = format!(r#"{TWO}, {GROWING}, "action": "tag""#);
    for mut proxy in in_both_scopes("", &fields) {
        assert_eq!(proxy.admitted(3, &root()), 3);
        assert_eq!(
            [59, 1].map(|wait| {
                proxy.advance(seconds(wait));
                proxy.send(root()).tags.len()
            }),
            [1, 0]
        );
    }
    for mut proxy in in_both_scopes(r#""mode": "shadow","#, &fields) {
        let [.., last] = [(); 3].map(|()| proxy.send(root()));
        assert_eq!((last.tags.len(), last.shadow.len()), (0, 1));
    }
}

const LOGIN: &str = r#""count": {"status": 401}, "penalty": ["2h", "1d"]"#;

#[test]
fn a_block_is_withdrawn_when_a_request_that_was_in_flight_does_not_count() {
    for mut proxy in in_both_scopes("", &format!("{GUARD}, {LOGIN}")) {
        let slow = root().takes(seconds(1));
        for _ in 0..3 {
            let logins = at_once(&mut proxy, 8, &slow);
            assert_eq!(logins.iter().filter(|answer| answer.forwarded).count(), 5);
            proxy.advance(seconds(1));
            assert_eq!(proxy.admitted(9, &root()), 9);
        }
        at_once(&mut proxy, 8, &slow.origin_status(401));
        let wait = proxy.send(root()).number("retry-after");
        assert_eq!(wait, Some(7_199), "a first offence, since the others were withdrawn");
    }
}

#[test]
fn a_good_login_among_guesses_earns_no_more_guesses_than_the_limit() {
    for mut proxy in in_both_scopes("", &format!("{GUARD}, {LOGIN}")) {
        let guess = root().origin_status(401);
        let mut guesses = 0;
        for _ in 0..5 {
            let own = proxy.begin(root().takes(seconds(1)));
            guesses += proxy.admitted(20, &guess);
            proxy.finish(own);
            proxy.advance(seconds(1));
        }
        guesses += proxy.admitted(20, &guess);
        assert_eq!(guesses, 5);
        assert!(proxy.send(root()).number("retry-after") > Some(3_600));
    }
}

/// Has each client log in again as soon as it has its response, for ten seconds.
fn keep_logging_in(proxy: &mut Harness, clients: usize) -> Vec<levee_host_test::Response> {
    let login = |client: usize| root().takes(millis(5)).on_worker(client % 2);
    let mut tickets: Vec<_> = (0..clients).map(|client| proxy.begin(login(client))).collect();
    let mut responses = Vec::new();
    for _ in 0..2_000 {
        proxy.advance(millis(5));
        for (client, ticket) in tickets.iter_mut().enumerate() {
            if let Some(response) = proxy.answer(*ticket) {
                responses.push(response);
                *ticket = proxy.begin(login(client));
            }
        }
    }
    responses
}

#[test]
fn good_logins_behind_a_slow_limiter_or_store_are_neither_refused_nor_tagged() {
    let guard = r#""window": "15m", "scope": "central""#;
    let cases = [
        (4, format!(r#""limit": 10, {LOGIN}"#)),
        (1, format!(r#""limit": 3, "action": "tag", {LOGIN}"#)),
    ];
    for (clients, fields) in cases {
        for (one_way, store) in [(80, 0), (250, 0), (0, 160), (0, 900)] {
            let mut proxy =
                Setup::new(policy(&format!("{guard}, {fields}"))).workers(2).start().unwrap();
            proxy.set_delay(millis(one_way)..=millis(one_way));
            proxy.set_store_delay(millis(store)..=millis(store));
            let responses = keep_logging_in(&mut proxy, clients);
            let wrong = responses.iter().filter(|own| !own.forwarded || !own.tags.is_empty());
            assert_eq!(wrong.count(), 0, "{fields} {one_way} {store}");
            assert!(responses.len() > 100);
        }
    }
}

#[test]
fn guesses_that_are_held_open_behind_a_slow_limiter_or_store_stay_within_the_limit() {
    let fields = r#""limit": 10, "window": "15m", "scope": "central", "count": {"status": 401}"#;
    for algorithm in ["fixed_window", "sliding_counter", "token_bucket"] {
        for (one_way, store) in [(80, 0), (0, 160)] {
            let fields = format!(r#"{fields}, "algorithm": "{algorithm}""#);
            let mut proxy = Setup::new(policy(&fields)).start().unwrap();
            proxy.set_delay(millis(one_way)..=millis(one_way));
            proxy.set_store_delay(millis(store)..=millis(store));
            let (guess, mut tickets) = (root().origin_status(401).takes(seconds(20)), Vec::new());
            for _ in 0..10 {
                proxy.send(root());
                tickets.extend((0..10).map(|_| proxy.begin(&guess)));
                proxy.advance(seconds(1));
            }
            let guesses = tickets.into_iter().filter(|ticket| proxy.finish(*ticket).forwarded);
            assert_eq!(guesses.count(), 10, "{algorithm} {one_way} {store}");
        }
    }
}

#[test]
fn good_logins_that_cross_the_end_of_a_window_leave_no_block() {
    for algorithm in ["fixed_window", "sliding_counter", "token_bucket"] {
        let fields = format!(r#""limit": 2, "window": "10s", "algorithm": "{algorithm}", {LOGIN}"#);
        for mut proxy in in_both_scopes("", &fields) {
            proxy.advance(millis(9_500));
            let logins = at_once(&mut proxy, 3, &root().takes(seconds(1)));
            assert_eq!(logins.iter().filter(|answer| answer.forwarded).count(), 2);
            proxy.advance(seconds(1));
            assert_eq!(proxy.admitted(3, &root()), 3, "{algorithm}");
        }
    }
}

#[test]
fn reservations_that_were_made_alone_are_refunded_in_the_next_window() {
    let fields = format!(r#""limit": 10, "window": "1m", "scope": "central", {LOGIN}"#);
    let mut proxy = Setup::new(policy(&fields)).start().unwrap();
    proxy.set_store_delay(millis(400)..=millis(400));
    proxy.advance(millis(59_300));
    proxy.send(root());
    let logins = at_once(&mut proxy, 10, &root().takes(seconds(2)));
    assert!(logins.iter().all(|answer| answer.forwarded));
    assert_eq!(proxy.admitted(3, &root()), 3);
}

#[test]
fn a_burst_of_good_logins_behind_a_slow_limiter_leaves_no_block_on_the_proxy() {
    let fields = format!(r#"{GUARD}, "scope": "central", {LOGIN}"#);
    for (workers, one_way, store) in [(1, 100, 0), (2, 100, 0), (1, 0, 120), (2, 0, 120)] {
        let mut proxy = Setup::new(policy(&fields)).workers(workers).start().unwrap();
        proxy.set_delay(millis(one_way)..=millis(one_way));
        proxy.set_store_delay(millis(store)..=millis(store));
        let logins = at_once(&mut proxy, 12, &root().takes(millis(5)));
        assert!(logins.iter().any(|answer| answer.number("retry-after") > Some(3_600)));
        proxy.advance(seconds(4));
        assert!(proxy.send(root()).forwarded, "{workers} {one_way} {store}");
    }
}

#[test]
fn a_refund_from_an_earlier_window_withdraws_no_block() {
    for mut proxy in in_both_scopes("", &format!("{TWO}, {LOGIN}")) {
        let held = proxy.begin(root().takes(seconds(25)));
        proxy.advance(seconds(10));
        assert_eq!(proxy.admitted(3, &root().origin_status(401)), 2);
        proxy.finish(held);
        proxy.advance(seconds(2));
        assert!(proxy.send(root()).number("retry-after") > Some(3_600));
    }
}

#[test]
fn a_refund_of_a_token_that_had_refilled_withdraws_no_block() {
    let bucket = r#""limit": 10, "window": "1m", "algorithm": "token_bucket""#;
    for mut proxy in in_both_scopes("", &format!("{bucket}, {LOGIN}")) {
        let held = proxy.begin(root().takes(seconds(20)));
        proxy.advance(seconds(10));
        assert_eq!(proxy.admitted(11, &root().origin_status(401)), 10);
        proxy.finish(held);
        proxy.advance(seconds(2));
        assert!(proxy.send(root()).number("retry-after") > Some(3_600));
    }
}

#[test]
fn a_refund_of_a_value_that_another_request_has_confirmed_withdraws_no_block() {
    let fields = r#""limit": 2, "window": "1h", "penalty": "2h",
        "count": {"distinct": "query:user", "status": 401}"#;
    let user = |name| Request::get(format!("/?user={name}"));
    for mut proxy in in_both_scopes("", fields) {
        let held = proxy.begin(user("a").takes(seconds(5)));
        proxy.advance(seconds(1));
        let failed = ["a", "b", "c"].map(|name| proxy.send(user(name).origin_status(401)).status);
        assert_eq!(failed, [401, 401, 429]);
        proxy.finish(held);
        proxy.advance(seconds(2));
        assert!(proxy.send(user("a")).number("retry-after") > Some(3_600));
    }
}
