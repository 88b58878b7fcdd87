use levee_host_test::Setup;

use super::*;

const ALGORITHMS: [&str; 3] = ["fixed_window", "sliding_counter", "token_bucket"];

fn limited(algorithm: &str, limit: u32, window: &str) -> String {
    policy(&format!(
        r#""name": "p", "algorithm": "{algorithm}", "limit": {limit}, "window": "{window}""#
    ))
}

#[test]
fn the_reference_run() {
    for (algorithm, expected, retry_after) in [
        ("fixed_window", [5, 5, 0], 25),
        ("sliding_counter", [5, 0, 2], 1),
        ("token_bucket", [5, 0, 3], 12),
    ] {
        let mut proxy = Harness::new(limited(algorithm, 5, "1m"));
        let admitted = [59, 1, 35].map(|gap| {
            proxy.advance(seconds(gap));
            proxy.admitted(5, &Request::get("/"))
        });
        assert_eq!(admitted, expected, "{algorithm}");
        assert_eq!(
            proxy.send(Request::get("/")).number("retry-after"),
            Some(retry_after),
            "{algorithm}"
        );
    }
}

#[test]
fn retry_after_is_rounded_up_and_exact() {
    let mut proxy = Harness::new(limited("token_bucket", 1, "2s"));
    let answers = [0, 500, 1_400, 100].map(|gap| {
        proxy.advance(millis(gap));
        proxy.send(Request::get("/")).number("retry-after")
    });
    assert_eq!(answers, [None, Some(2), Some(1), None]);
}

#[test]
fn retry_after_waits_for_every_policy() {
    let mut proxy = Harness::new(
        r#"{"policies": [{"name": "short", "route": "/a", "limit": 1, "window": "10s", "burst": 0},
                         {"name": "long", "limit": 2, "window": "10m", "burst": 0}]}"#,
    );
    proxy.send(Request::get("/a"));
    proxy.advance(seconds(1));
    assert_eq!(proxy.send(Request::get("/a")).number("retry-after"), Some(9));
    proxy.send(Request::get("/b"));
    let refusal = proxy.send(Request::get("/a"));
    assert_eq!(
        (refusal.number("retry-after"), refusal.policy.as_deref()),
        (Some(299), Some("long"))
    );
}

#[test]
fn five_at_once_against_a_limit_of_one_leave_nothing_negative() {
    let mut proxy = Setup::new(policy(&format!(r#"{ONE_A_MINUTE}, "advertise": true"#)))
        .workers(5)
        .start()
        .unwrap();
    let answers = proxy.race(vec![Request::get("/"); 5]);
    assert_eq!(answers.iter().filter(|answer| answer.forwarded).count(), 1);
    assert!(answers.iter().all(|answer| answer.header("x-ratelimit-remaining") == Some("0")));
}

#[test]
fn a_refused_request_spends_nothing_under_other_policies() {
    let mut proxy = Harness::new(
        r#"{"policies": [{"limit": 10, "window": "1m"}, {"route": "/a", "limit": 3, "window": "1m"}]}"#,
    );
    assert_eq!(proxy.admitted(5, &Request::get("/a")), 3);
    assert_eq!(proxy.admitted(10, &Request::get("/b")), 7);
}

#[test]
fn racing_workers_admit_exactly_the_limit() {
    for (seed, algorithm) in (0..30).zip(ALGORITHMS.iter().cycle()) {
        let mut proxy =
            Setup::new(limited(algorithm, 5, "1m")).workers(8).seed(seed).start().unwrap();
        let answers = proxy.race(vec![Request::get("/"); 40]);
        assert_eq!(answers.iter().filter(|answer| answer.forwarded).count(), 5, "seed {seed}");
    }
}

#[test]
fn a_lost_race_for_one_counter_refunds_the_others() {
    let file = r#"{"policies": [{"limit": 20, "window": "1m"}, {"route": "/a", "limit": 3, "window": "1m"}]}"#;
    for seed in 0..30 {
        let mut proxy = Setup::new(file).workers(8).seed(seed).swap_conflicts(0.2).start().unwrap();
        let answers = proxy.race(vec![Request::get("/a"); 16]);
        assert_eq!(answers.iter().filter(|answer| answer.forwarded).count(), 3, "seed {seed}");
        assert_eq!(proxy.admitted(30, &Request::get("/b")), 17, "seed {seed}");
    }
}

#[test]
fn a_request_that_loses_every_swap_is_refused_briefly() {
    let mut proxy =
        Setup::new(limited("fixed_window", 5, "1h")).swap_conflicts(1.0).start().unwrap();
    let answer = proxy.send(Request::get("/"));
    assert_eq!((answer.status, answer.number("retry-after")), (429, Some(1)));
}

#[test]
fn workers_whose_clocks_disagree_by_a_second_admit_one() {
    for algorithm in ALGORITHMS {
        let mut proxy = Setup::new(limited(algorithm, 1, "1s")).workers(2).start().unwrap();
        proxy.lag_clock(1, seconds(1));
        let requests = [0, 1, 0, 1, 0].map(|worker| Request::get("/").on_worker(worker));
        assert_eq!(statuses(&mut proxy, requests), [200, 429, 429, 429, 429], "{algorithm}");
    }
}

#[test]
fn a_clock_set_back_keeps_usage_and_refill_goes_on() {
    for (algorithm, spent) in
        ALGORITHMS.into_iter().flat_map(|algorithm| [(algorithm, 1), (algorithm, 10)])
    {
        for mut proxy in in_both_scopes(
            "",
            &format!(r#""algorithm": "{algorithm}", "limit": 10, "window": "1m""#),
        ) {
            proxy.admitted(spent, &Request::get("/"));
            proxy.set_clock(proxy.now() - seconds(48 * 3_600));
            assert_eq!(proxy.admitted(20, &Request::get("/")), 10 - spent, "{algorithm}");
            proxy.advance(seconds(120));
            assert_eq!(proxy.admitted(20, &Request::get("/")), 10, "{algorithm}");
        }
    }
}

#[test]
fn a_reload_keeps_what_was_used() {
    for (algorithm, (limit, left)) in
        ALGORITHMS.into_iter().flat_map(|a| [(a, (200, 120)), (a, (50, 0))])
    {
        let mut proxy = Setup::new(limited(algorithm, 100, "1m")).workers(3).start().unwrap();
        proxy.admitted(80, &Request::get("/"));
        proxy.reload(limited(algorithm, limit, "60s")).unwrap();
        assert_eq!(proxy.admitted(300, &Request::get("/")), left, "{algorithm}");
    }
}

#[test]
fn a_raised_limit_frees_a_refused_client_at_once() {
    for (spent, limit) in [(3, 1_000), (20, 11)] {
        let mut proxy = Harness::new(limited("token_bucket", 10, "1h"));
        proxy.admitted(spent, &Request::get("/"));
        proxy.advance(millis(50));
        proxy.admitted(2, &Request::get("/"));
        proxy.reload(limited("token_bucket", limit, "1h")).unwrap();
        assert_eq!(proxy.send(Request::get("/")).status, 200);
    }
}

#[test]
fn lowering_a_bucket_s_limit_brings_back_nothing_that_had_refilled() {
    for (idle, wait) in [(6_000, None), (4_900, Some(9))] {
        let mut proxy = Harness::new(limited("token_bucket", 1_000, "5s"));
        proxy.admitted(1_000, &Request::get("/"));
        proxy.advance(millis(idle));
        proxy.reload(limited("token_bucket", 8, "5s")).unwrap();
        let told = proxy.send(Request::get("/")).number("retry-after");
        assert_eq!(told, wait, "20 of 1,000 tokens are still missing after 4.9 s");
        proxy.advance(seconds(told.unwrap_or(0)));
        assert_eq!(proxy.send(Request::get("/")).status, 200);
    }
}

#[test]
fn a_reload_while_the_old_root_lives_gives_no_second_allowance() {
    let mut proxy = Harness::new(limited("token_bucket", 10, "10s"));
    let download = proxy.begin(Request::get("/").takes(seconds(60)));
    proxy.reload(limited("token_bucket", 10, "10000ms")).unwrap();
    assert_eq!(proxy.admitted(20, &Request::get("/")), 9);
    proxy.advance(seconds(3));
    assert_eq!(proxy.admitted(20, &Request::get("/")), 3);
    assert_eq!(proxy.finish(download).status, 200);
}

#[test]
fn a_rejected_file_names_its_fault_and_the_old_one_stays() {
    let mut proxy = Harness::new(policy(ONE_A_MINUTE));
    let rejected =
        proxy.reload("{\"policies\": [\n{\"limt\": 9, \"window\": \"1m\"}]}").unwrap_err();
    assert!(
        rejected
            .0
            .contains(r#"line 2: unknown field "limt" in this policy; did you mean "limit"?"#),
        "{rejected}"
    );
    assert_eq!(proxy.admitted(3, &Request::get("/")), 1);
}

#[test]
fn a_limit_of_zero_refuses_all_and_unlimited_admits_all() {
    let mut proxy = Harness::new(
        r#"{"policies": [{"route": "/shut", "limit": 0, "window": "1m"},
                         {"name": "open", "route": "/open", "limit": "unlimited", "window": "1m"}]}"#,
    );
    assert_eq!(proxy.send(Request::get("/shut")).number("retry-after"), Some(60));
    assert_eq!(proxy.admitted(100, &Request::get("/open")), 100);
    proxy.advance(seconds(1));
    assert_eq!(proxy.counter("levee.policy.open.allowed"), Some(100));
}

#[test]
fn a_monthly_quota_renews_at_midnight_utc() {
    let mut proxy =
        Setup::new(limited("fixed_window", 2, "month")).at("2027-01-31T23:59:59Z").start().unwrap();
    assert_eq!(proxy.admitted(2, &Request::get("/")), 2);
    assert_eq!(proxy.send(Request::get("/")).number("retry-after"), Some(1));
    proxy.advance(seconds(1));
    assert_eq!(proxy.admitted(3, &Request::get("/")), 2);
}

#[test]
fn the_arithmetic_holds_at_the_stated_extremes() {
    const DAY: u64 = 86_400;
    const THIRD: u32 = u32::MAX / 3;
    for (algorithm, window, wait) in [
        ("fixed_window", "366d", 366 * DAY),
        ("sliding_counter", "366d", 488 * DAY),
        ("token_bucket", "31d", 31 * DAY / 3),
        ("fixed_window", "1ms", 1),
        ("sliding_counter", "1ms", 1),
        ("token_bucket", "1ms", 1),
    ] {
        let fields = format!(
            r#""name": "p", "algorithm": "{algorithm}", "window": "{window}", "advertise": true,
            "limit": 4294967295, "cost": {{"default": {THIRD}, "routes": {{"/all": 4294967295}}}}"#
        );
        let start = std::time::UNIX_EPOCH + seconds(366 * DAY * 57);
        let mut proxy = Setup::new(file(r#""table": {"slots": 16777216},"#, &fields))
            .clock(start)
            .start()
            .unwrap();
        let remaining =
            [(); 3].map(|()| proxy.send(Request::get("/")).number("x-ratelimit-remaining"));
        assert_eq!(
            remaining,
            [2, 1, 0].map(|thirds| Some(thirds * u64::from(THIRD))),
            "{algorithm}"
        );
        assert_eq!(proxy.send(Request::get("/")).number("retry-after"), Some(wait), "{algorithm}");
        proxy.advance(seconds(wait - 1));
        assert_eq!(proxy.send(Request::get("/")).status, 429, "{algorithm}");
        proxy.advance(seconds(1));
        assert_eq!(proxy.send(Request::get("/")).status, 200, "{algorithm}");
        proxy.advance(seconds(800 * DAY));
        assert_eq!(proxy.admitted(2, &Request::get("/all")), 1, "{algorithm}");
    }
}

#[test]
fn a_fixed_window_counts_to_the_largest_limit_in_both_scopes() {
    const LIMIT: u64 = 1_000_000_000_000_000;
    for scope in ["proxy", "central"] {
        let fields = format!(
            r#""name": "p", "window": "month", "advertise": true, "scope": "{scope}", "limit": {LIMIT},
            "cost": {{"routes": {{"/most": {}}}}}"#,
            LIMIT - 2
        );
        let styles = r#""response": {"headers": ["x-ratelimit", "draft-11"]},"#;
        let mut proxy = Setup::new(file(styles, &fields)).start().unwrap();
        let first = proxy.send(Request::get("/"));
        assert_eq!(first.number("x-ratelimit-limit"), Some(LIMIT), "{scope}");
        assert_eq!(first.number("x-ratelimit-remaining"), Some(LIMIT - 1), "{scope}");
        assert!(first.header("ratelimit-policy").unwrap().contains("q=999999999999999;"));
        assert_eq!(proxy.admitted(2, &Request::get("/most")), 1, "{scope}");
        assert_eq!(proxy.admitted(3, &Request::get("/")), 1, "{scope}");
    }
}

#[test]
fn slow_good_logins_return_no_tokens_that_have_refilled_since() {
    let guard =
        r#""algorithm": "token_bucket", "limit": 5, "window": "1m", "count": {"status": 401}"#;
    for mut proxy in in_both_scopes("", guard) {
        for takes in [181, 122, 63] {
            (0..5).for_each(|_| _ = proxy.begin(Request::get("/").takes(seconds(takes))));
            proxy.advance(seconds(60));
        }
        let mut guesses = 0;
        for _ in 0..5 {
            guesses += proxy.admitted(9, &Request::get("/").origin_status(401));
            proxy.advance(seconds(1));
        }
        assert_eq!(guesses, 5);
    }
}

#[test]
fn slow_good_logins_return_the_tokens_that_are_still_missing() {
    let guard =
        r#""algorithm": "token_bucket", "limit": 5, "window": "1m", "count": {"status": 401}"#;
    for mut proxy in in_both_scopes("", guard) {
        at_once(&mut proxy, 5, &Request::get("/").takes(seconds(30)));
        proxy.advance(seconds(1));
        assert_eq!(proxy.admitted(9, &Request::get("/").origin_status(401)), 5);
    }
}
