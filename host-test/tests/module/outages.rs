//! Central policies without the limiter.

use levee_host_test::{Outage, Setup};

use super::*;

fn one_proxy(file: String) -> Harness {
    Setup::new(file).keys(KEYS).workers(4).start().unwrap()
}

/// What the limiter has left for the key, by a request that spends one more.
fn remaining(fleet: &mut Harness, key: &str) -> u64 {
    fleet.advance(seconds(3));
    let answer = fleet.send(with_key(key));
    answer.number("x-ratelimit-remaining").unwrap() + u64::from(answer.forwarded)
}

#[test]
fn every_way_that_a_call_fails_follows_on_failure_and_limiting_resumes_unaided() {
    for outage in Outage::ALL {
        for (mode, expected) in
            [("open", [200; 4]), ("closed", [503; 4]), ("local", [200, 200, 429, 429])]
        {
            let mut fleet = one_proxy(two_plans(
                "",
                1,
                3,
                &format!(r#""window": "1h", "on_failure": "{mode}""#),
            ));
            fleet.send(with_key("pro"));
            fleet.set_outage(Some(outage));
            let answers = [(); 4].map(|()| fleet.send(with_key("pro")));
            assert_eq!(
                answers.each_ref().map(|answer| answer.status),
                expected,
                "{outage:?} {mode}"
            );
            assert!(answers.iter().all(|answer| answer.delay <= millis(100)
                && answer.forwarded != answer.header("retry-after").is_some()));
            fleet.set_outage(None);
            fleet.advance(seconds(1));
            assert_eq!(fleet.admitted(9, &with_key("free-1")), 1, "{outage:?} {mode}");
            assert_eq!(fleet.logs().len(), 1, "{:?}", fleet.logs());
        }
    }
}

#[test]
fn the_breaker_spares_requests_the_timeout() {
    let mut fleet =
        Setup::new(two_plans("", 1, 3, r#""window": "1h", "on_failure": "open""#)).start().unwrap();
    fleet.set_outage(Some(Outage::Partitioned));
    let mut slow = 0;
    for _ in 0..1_000 {
        slow += usize::from(!fleet.send(Request::get("/")).delay.is_zero());
        fleet.advance(millis(5));
    }
    assert!((3..=14).contains(&slow), "{slow}");
}

#[test]
fn each_fault_in_the_set_up_gets_a_metric_and_one_line_that_names_the_fix() {
    for (token, outage, metric, fix) in [
        (Some("wrong"), None, "wrong_token", "Give both the same LEVEE_TOKEN"),
        (None, None, "wrong_token", "host_env_keys"),
        (None, Some(Outage::NoCluster), "missing_cluster", "central.cluster"),
    ] {
        let mut fleet =
            Setup::new(two_plans("", 3, 9, MONTHLY)).token(token).workers(4).start().unwrap();
        fleet.set_outage(outage);
        assert_eq!(fleet.admitted(100, &Request::get("/")), 3);
        fleet.advance(seconds(5));
        assert!(fleet.counter(&format!("levee.central.{metric}")) > Some(0));
        assert!(matches!(&fleet.logs()[..], [line] if line.contains(fix)), "{:?}", fleet.logs());
    }
}

#[test]
fn local_starts_from_the_last_known_tier_and_units_on_any_worker() {
    for algorithm in ["fixed_window", "sliding_counter", "token_bucket", "sliding_log"] {
        let mut fleet = one_proxy(two_plans(
            "",
            2,
            10,
            &format!(r#""window": "1h", "algorithm": "{algorithm}""#),
        ));
        assert_eq!(fleet.admitted(4, &with_key("pro").on_worker(0)), 4);
        fleet.stop_limiter();
        fleet.advance(seconds(30));
        assert_eq!(fleet.admitted(20, &with_key("pro").on_worker(3)), 6, "{algorithm}");
    }
}

#[test]
fn local_starts_within_a_ten_thousandth_of_a_large_quota() {
    for spent in [1, 99, 100, 250] {
        let mut fleet =
            one_proxy(two_plans("", 2, 1_000_000, r#""window": "month", "strict": true"#));
        assert_eq!(fleet.admitted(spent, &with_key("pro")), spent);
        fleet.stop_limiter();
        let surplus = remaining(&mut fleet, "pro") - (1_000_000 - spent as u64);
        assert!(surplus < 100, "{surplus} too many after {spent}");
    }
}

#[test]
fn a_dear_request_that_a_large_quota_refused_stays_refused() {
    let fields =
        r#""window": "month", "strict": true, "cost": {"default": 1, "routes": {"/dear": 50000}}"#;
    let (mut fleet, dear) =
        (one_proxy(two_plans("", 50_000, 100_000, fields)), Request::get("/dear").key("pro"));
    assert_eq!(
        [fleet.admitted(1, &dear), fleet.admitted(3, &with_key("pro")), fleet.admitted(1, &dear)],
        [1, 3, 0]
    );
    fleet.stop_limiter();
    fleet.advance(seconds(3));
    assert_eq!(fleet.send(dear).status, 429);
}

#[test]
fn a_file_that_needs_no_limiter_clears_the_breaker_s_gauge() {
    let mut fleet = one_proxy(two_plans("", 1, 3, r#""window": "1h", "on_failure": "open""#));
    fleet.stop_limiter();
    fleet.send(with_key("pro"));
    fleet.advance(seconds(1));
    assert_eq!(fleet.counter("levee.central.breaker_open"), Some(1));
    fleet.reload_proxies(policy(ONE_A_MINUTE)).unwrap();
    assert_eq!(fleet.counter("levee.central.breaker_open"), Some(0));
}

#[test]
fn a_spent_key_stays_refused_on_every_proxy_that_saw_it_refused() {
    let mut fleet = fleet(two_plans("", 2, 2_000, MONTHLY));
    for _ in 0..5 {
        fleet.admitted(1_000, &with_key("pro"));
        fleet.advance(seconds(2));
    }
    fleet.kill_limiter();
    fleet.advance(seconds(86_400));
    fleet.reload(two_plans("", 3, 2_000, MONTHLY)).unwrap();
    assert_eq!(fleet.admitted(100, &with_key("pro")), 0);
}

#[test]
fn a_bucket_s_burst_during_an_outage_is_still_missing_afterwards() {
    for (spent_before, outage) in [(0, 2), (101, 150)] {
        let bucket = r#""scope": "central", "limit": 1, "window": "1s", "burst": 100"#;
        let mut fleet = Harness::new(policy(bucket));
        assert_eq!(fleet.admitted(spent_before, &Request::get("/")), spent_before);
        fleet.stop_limiter();
        assert_eq!(fleet.admitted(200, &Request::get("/")), 101 - spent_before);
        for _ in 0..outage {
            fleet.advance(seconds(1));
            assert_eq!(fleet.admitted(5, &Request::get("/")), 1);
        }
        fleet.start_limiter();
        fleet.advance(seconds(1));
        assert_eq!(fleet.admitted(200, &Request::get("/")), 1, "after {outage} s");
    }
}

#[test]
fn what_local_admitted_is_charged_once_to_windows_still_open() {
    for (window, left) in [("10s", 5), ("1h", 0)] {
        for algorithm in ["fixed_window", "sliding_counter", "token_bucket", "sliding_log"] {
            let mut fleet = one_proxy(two_plans(
                "",
                1,
                5,
                &format!(r#""window": "{window}", "algorithm": "{algorithm}""#),
            ));
            fleet.send(with_key("pro"));
            fleet.stop_limiter();
            fleet.advance(seconds(1));
            assert_eq!(fleet.admitted(4, &with_key("pro")), 4);
            fleet.advance(seconds(24));
            fleet.start_limiter();
            fleet.advance(seconds(1));
            assert_eq!(fleet.admitted(9, &with_key("pro")), left, "{algorithm} {window}");
        }
    }
}

#[test]
fn a_worker_s_debts_reach_the_limiter_before_its_next_request() {
    let mut fleet = Setup::new(two_plans("", 1, 5, MONTHLY)).keys(KEYS).start().unwrap();
    fleet.send(with_key("pro"));
    fleet.stop_limiter();
    assert_eq!(fleet.admitted(9, &with_key("pro")), 4);
    fleet.advance(seconds(3_630));
    fleet.start_limiter();
    assert_eq!(fleet.admitted(9, &with_key("pro")), 0);
}

#[test]
fn debts_and_leases_outlive_a_reload_and_then_the_old_root_goes() {
    let mut fleet = one_proxy(two_plans("", 1, 10_000, MONTHLY));
    let roots = fleet.roots();
    assert_eq!(fleet.admitted(300, &with_key("pro")), 300);
    fleet.stop_limiter();
    assert_eq!(fleet.admitted(700, &with_key("pro")), 700);
    fleet.reload(two_plans("", 2, 10_000, MONTHLY)).unwrap();
    fleet.advance(seconds(60));
    assert!(fleet.roots() > roots);
    fleet.start_limiter();
    assert_eq!(remaining(&mut fleet, "pro"), 9_000);
    assert_eq!(fleet.roots(), roots);
}

#[test]
fn a_request_whose_answer_was_lost_is_not_charged_again() {
    for outage in [Outage::AnswersLost, Outage::Reset] {
        let mut fleet = one_proxy(two_plans("", 1, 100, MONTHLY));
        fleet.send(with_key("pro"));
        fleet.set_outage(Some(outage));
        assert_eq!(fleet.admitted(20, &with_key("pro")), 20);
        fleet.advance(seconds(5));
        fleet.set_outage(None);
        assert_eq!(remaining(&mut fleet, "pro"), 79, "{outage:?}");
    }
}

#[test]
fn a_refund_to_a_limiter_that_lost_the_charge_frees_nothing() {
    let mut fleet =
        Setup::new(two_plans("", 1, 1_000, MONTHLY)).keys(KEYS).workers(2).start().unwrap();
    fleet.admitted(50, &with_key("pro").on_worker(0));
    fleet.kill_limiter();
    fleet.start_limiter();
    assert_eq!(fleet.admitted(5, &with_key("pro").on_worker(1)), 5);
    fleet.admitted(195, &with_key("pro").on_worker(1));
    assert_eq!(remaining(&mut fleet, "pro"), 800);
}

#[test]
fn on_disk_a_kill_keeps_long_windows_and_a_clean_stop_keeps_all() {
    for (window, algorithm, is_killed, left) in [
        ("month", "fixed_window", true, 6),
        ("1h", "sliding_log", true, 6),
        ("1h", "token_bucket", true, 6),
        ("59m", "fixed_window", true, 10),
        ("1m", "sliding_counter", false, 6),
        ("1m", "sliding_log", false, 6),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let text =
            two_plans("", 1, 10, &format!(r#""window": "{window}", "algorithm": "{algorithm}""#));
        let mut fleet = Setup::new(text).keys(KEYS).store(folder.path()).start().unwrap();
        for _ in 0..2 {
            fleet.admitted(2, &with_key("pro"));
            if is_killed {
                fleet.kill_limiter()
            } else {
                fleet.stop_limiter()
            }
            fleet.start_limiter();
        }
        assert_eq!(fleet.admitted(20, &with_key("pro")), left, "{algorithm} {window}");
    }
}

#[test]
fn a_client_that_leaves_while_it_waits_is_never_forwarded_and_holds_up_nobody() {
    let mut fleet = Setup::new(two_plans("", 9, 9, MONTHLY)).start().unwrap();
    fleet.set_delay(millis(10)..=millis(10));
    let tickets =
        [5, 100, 100].map(|patience| fleet.begin(Request::get("/").leaves_after(millis(patience))));
    assert_eq!(tickets.map(|ticket| fleet.finish(ticket).status), [0, 200, 200]);
}

#[test]
fn a_worker_that_reaches_the_limiter_first_gives_the_others_no_new_allowance() {
    let mut fleet = one_proxy(two_plans("", 1, 10, MONTHLY));
    let on = |worker| with_key("pro").on_worker(worker);
    assert!(fleet.send(on(0)).forwarded);
    fleet.set_outage(Some(Outage::Refused));
    assert_eq!(fleet.admitted(20, &on(0)), 9);
    fleet.advance(seconds(5));
    assert_eq!(fleet.admitted(5, &on(0)), 0);
    fleet.set_outage(None);
    assert!(fleet.send(on(1)).forwarded, "the limiter has yet to hear of the outage's usage");
    fleet.advance(millis(1));
    assert_eq!(fleet.admitted(20, &on(0)), 0);
}

#[test]
fn busy_workers_return_to_the_limiter_together() {
    let mut fleet = one_proxy(two_plans("", 1, 400, MONTHLY));
    let on = |worker| with_key("pro").on_worker(worker);
    assert!(fleet.send(on(0)).forwarded);
    fleet.set_outage(Some(Outage::Refused));
    // The workers' pauses begin, and so would end, 400 ms apart.
    let mut admitted = 1 + fleet.admitted(100, &on(0));
    fleet.advance(millis(400));
    admitted += fleet.admitted(200, &on(1));
    fleet.set_outage(None);
    fleet.advance(millis(110));
    for _ in 0..300 {
        admitted += fleet.admitted(1, &on(0)) + fleet.admitted(1, &on(1));
        fleet.advance(millis(1));
    }
    assert_eq!(admitted, 400);
}

#[test]
fn the_first_worker_to_return_spends_no_lease_on_units_that_another_has_spent() {
    let mut fleet = one_proxy(two_plans("", 1, 1_000, MONTHLY));
    let on = |worker| with_key("pro").on_worker(worker);
    assert!(fleet.send(on(0)).forwarded);
    fleet.set_outage(Some(Outage::Refused));
    let mut admitted = 1 + fleet.admitted(400, &on(0));
    fleet.advance(millis(400));
    admitted += fleet.admitted(590, &on(1));
    fleet.set_outage(None);
    fleet.advance(millis(110));
    for _ in 0..3_000 {
        admitted += fleet.admitted(1, &on(0)) + fleet.admitted(1, &on(1));
        fleet.advance(millis(1));
    }
    assert_eq!(admitted, 1_000);
}

#[test]
fn requests_over_the_quota_of_a_tag_or_a_shadow_are_billed_however_the_limiter_is() {
    for lenient in [r#""action": "tag""#, r#""mode": "shadow""#] {
        for (outage, delay) in [(None, 0), (None, 200), (Some(Outage::Refused), 0)] {
            let mut fleet = one_proxy(two_plans("", 5, 5, &format!("{MONTHLY}, {lenient}")));
            assert!(fleet.send(with_key("pro")).forwarded);
            fleet.set_outage(outage);
            fleet.set_store_delay(millis(delay)..=millis(delay));
            // The proxy knows the first key, and has never seen the second.
            for key in ["pro", "free-1"] {
                assert_eq!(fleet.admitted(20, &with_key(key)), 20);
            }
            fleet.set_outage(None);
            fleet.advance(seconds(10));
            let billed = ["acme", "ann"].map(|account| fleet.billed(account, "p")[0].used());
            assert_eq!(billed, [21, 20], "{lenient}, {outage:?}, {delay} ms");
        }
    }
}

#[test]
fn a_request_that_ends_during_an_outage_counts_at_its_real_cost() {
    let fields = r#""window": "month", "cost": {"default": 100, "response_header": "x-cost"}"#;
    for (real, left) in [(10, 9), (150, 2)] {
        let mut fleet = one_proxy(two_plans("", 100, 1_000, fields));
        let slow = with_key("pro").takes(seconds(2)).origin_header("x-cost", real.to_string());
        let tickets: Vec<_> = (0..5).map(|_| fleet.begin(slow.clone())).collect();
        fleet.advance(seconds(1));
        fleet.set_outage(Some(Outage::Refused));
        assert!(tickets.into_iter().all(|ticket| fleet.finish(ticket).forwarded));
        assert_eq!(fleet.admitted(20, &with_key("pro")), left, "at {real} each");
    }
}
