//! `sync_every`.

use levee_host_test::{Outage, Setup};

use super::*;

const QUOTA: &str =
    r#""name": "quota", "tier": "*", "limit": 100, "window": "month", "sync_every": "500ms""#;

/// Two proxies of two workers that are 160 ms from the limiter, and have each seen the key `pro` once.
fn far_fleet(file: String) -> Harness {
    let mut fleet = fleet(file);
    fleet.set_delay(millis(80)..=millis(80));
    for proxy in 0..2 {
        assert!(fleet.send(with_key("pro").on_proxy(proxy)).forwarded);
        fleet.advance(seconds(2));
    }
    fleet
}

fn billed(fleet: &mut Harness) -> u64 {
    fleet.advance(seconds(20));
    fleet.billed("acme", "quota").iter().map(|period| period.used()).sum()
}

#[test]
fn no_request_of_a_known_caller_waits_however_long_it_was_idle() {
    let mut fleet = far_fleet(policy(QUOTA));
    let failed = fleet.counter("levee.central.failed_calls");
    for idle in [0, 1, 3_600, 7 * 86_400] {
        fleet.advance(seconds(idle));
        for request in [with_key("pro"), Request::get("/")] {
            let responses = at_once(&mut fleet, 8, &request);
            assert!(
                responses.iter().all(|response| response.forwarded && response.delay.is_zero())
            );
        }
    }
    assert_eq!(billed(&mut fleet), 34);
    assert_eq!(fleet.counter("levee.central.failed_calls"), failed);
}

#[test]
fn the_limiter_is_called_once_an_interval_and_not_for_each_request() {
    let mut proxy = Setup::new(policy(&QUOTA.replace("100", "100000"))).start().unwrap();
    for _ in 0..1_000 {
        proxy.send(Request::get("/"));
        proxy.advance(millis(10));
    }
    assert!((19..=20).contains(&proxy.limiter_calls()), "{}", proxy.limiter_calls());
}

#[test]
fn the_workers_of_one_proxy_admit_exactly_the_limit() {
    let mut fleet = far_fleet(policy(QUOTA));
    let mut admitted = 2;
    for _ in 0..100 {
        admitted += fleet.admitted(7, &with_key("pro").on_proxy(1));
        fleet.advance(millis(90));
    }
    assert_eq!((admitted, billed(&mut fleet)), (100, 100));
}

#[test]
fn a_stale_copy_is_put_right_within_an_interval_and_a_round_trip() {
    let mut fleet = far_fleet(policy(QUOTA));
    assert_eq!(fleet.admitted(200, &with_key("pro").on_proxy(1)), 98);
    fleet.advance(seconds(3_600));
    assert!(fleet.send(with_key("pro").on_proxy(0)).forwarded);
    fleet.advance(millis(661));
    assert_eq!(fleet.admitted(10, &with_key("pro").on_proxy(0)), 0);
    assert_eq!(billed(&mut fleet), 101);
}

#[test]
fn a_copy_that_only_refuses_learns_that_there_is_room_again() {
    let file =
        policy(&QUOTA.replace("month", "1h").replace(r#""tier": "*""#, r#""scope": "central""#));
    let mut proxy = Harness::new(file);
    assert_eq!(proxy.admitted(200, &Request::get("/")), 100);
    proxy.advance(seconds(2));
    proxy.kill_limiter();
    proxy.start_limiter();
    assert!(!proxy.send(Request::get("/")).forwarded);
    proxy.advance(seconds(1));
    assert!(proxy.send(Request::get("/")).forwarded);
}

#[test]
fn usage_is_billed_once_through_every_kind_of_outage_and_a_restart() {
    for outage in Outage::ALL {
        let store = tempfile::tempdir().unwrap();
        let setup = Setup::new(policy(QUOTA)).keys(KEYS).workers(2).store(store.path());
        let mut proxy = setup.start().unwrap();
        assert_eq!(proxy.admitted(10, &with_key("pro")), 10);
        proxy.set_outage(Some(outage));
        for _ in 0..6 {
            assert_eq!(proxy.admitted(10, &with_key("pro")), 10);
            proxy.advance(seconds(100));
        }
        proxy.kill_limiter();
        proxy.start_limiter();
        proxy.set_outage(None);
        assert_eq!(billed(&mut proxy), 70, "{outage:?}");
    }
}

#[test]
fn a_changed_plan_and_a_revoked_key_take_effect_within_a_second_and_a_round_trip() {
    let mut fleet = far_fleet(two_plans("", 1_000, 2_000, r#""window": "1d", "sync_every": "5s""#));
    let limit_after = |fleet: &mut Harness, keys: &str| {
        fleet.reload_keys(keys).unwrap();
        fleet.advance(seconds(60));
        fleet.send(with_key("pro").on_proxy(0));
        fleet.advance(millis(1_160));
        fleet.send(with_key("pro").on_proxy(0)).number("x-ratelimit-limit")
    };
    assert_eq!(
        limit_after(&mut fleet, &KEYS.replace(r#""tier": "pro""#, r#""tier": "free""#)),
        Some(1_000)
    );
    assert_eq!(limit_after(&mut fleet, KEYS), Some(2_000));
    assert_eq!(
        limit_after(&mut fleet, &KEYS.replace(r#""key": "pro""#, r#""key": "new""#)),
        Some(1_000)
    );
}

#[test]
fn a_request_that_an_exact_policy_also_covers_waits_and_is_charged_by_both_or_neither() {
    let exact = r#""route": "/exact", "tier": "*", "limit": 2, "window": "1h""#;
    let mut fleet = fleet(format!(r#"{{"policies": [{{{QUOTA}}}, {{{exact}}}]}}"#));
    assert_eq!(fleet.admitted(10, &Request::get("/exact").key("pro")), 2);
    assert_eq!(fleet.admitted(10, &with_key("pro")), 10);
    assert_eq!(billed(&mut fleet), 12);
}

#[test]
fn a_cost_from_the_response_is_synced_and_a_reload_sends_what_is_gathered() {
    let fields =
        format!(r#"{QUOTA}, "cost": {{"response_header": "x-cost"}}"#).replace("500ms", "10s");
    let mut fleet = far_fleet(policy(&fields));
    assert!(fleet.send(with_key("pro").origin_header("x-cost", "40")).delay.is_zero());
    fleet.reload(policy(&fields.replace("100", "101"))).unwrap();
    fleet.advance(seconds(1));
    assert_eq!(fleet.billed("acme", "quota")[0].used(), 42);
}

#[test]
fn a_bucket_holds_the_whole_fleet_to_its_rate_and_refuses_nobody_under_it() {
    let bucket = r#""scope": "central", "algorithm": "token_bucket", "limit": 100, "window": "1s", "sync_every": "500ms""#;
    for (gap, expected) in [(33, 1_818..=1_818), (11, 1_800..=2_400)] {
        let mut fleet = Setup::new(policy(bucket)).proxies(3).workers(2).start().unwrap();
        fleet.set_delay(millis(40)..=millis(40));
        let mut admitted = 0;
        for _ in 0..20_000 / gap {
            admitted += (0..3)
                .filter(|proxy| fleet.send(Request::get("/").on_proxy(*proxy)).forwarded)
                .count();
            fleet.advance(millis(gap));
        }
        assert!(expected.contains(&admitted), "{admitted} with a gap of {gap} ms");
    }
}

#[test]
fn a_reservation_outlasts_the_syncs_that_know_nothing_of_it() {
    let fields = format!(r#"{QUOTA}, "count": {{"status": 200}}"#).replace(": 100,", ": 5,");
    let mut proxy = Harness::new(policy(&fields));
    let mut tickets = Vec::new();
    for _ in 0..50 {
        tickets.push(proxy.begin(Request::get("/").takes(seconds(30))));
        proxy.advance(millis(200));
    }
    assert_eq!(tickets.into_iter().filter(|ticket| proxy.finish(*ticket).forwarded).count(), 5);
}

#[test]
fn a_copy_in_steady_use_follows_a_count_that_has_been_cleared() {
    let mut fleet = far_fleet(policy(&format!(r#"{QUOTA}, "key": "api_key""#)));
    let left_after = |fleet: &mut Harness, requests| {
        let send = |_| {
            fleet.advance(millis(100));
            fleet
                .send(with_key("pro").on_proxy(0).on_worker(0))
                .number("x-ratelimit-remaining")
                .unwrap()
        };
        (0..requests).map(send).fold(0, |_, left| left)
    };
    // A copy in steady use is always ahead of the limiter's count, which can hide the other proxy's one request.
    assert!((38..=39).contains(&left_after(&mut fleet, 60)));
    fleet.kill_limiter();
    fleet.start_limiter();
    assert!(left_after(&mut fleet, 20) >= 70);
}

#[test]
fn requests_over_the_limit_of_a_shadow_are_billed() {
    let mut fleet = far_fleet(policy(&format!(r#"{QUOTA}, "mode": "shadow""#)));
    assert_eq!(fleet.admitted(300, &with_key("pro")), 300);
    assert_eq!(billed(&mut fleet), 302);
}

#[test]
fn a_seldom_used_key_is_seen_to_be_revoked_although_its_lookup_is_slow() {
    let mut fleet =
        far_fleet(two_plans("", 1_000, 2_000, r#""window": "1d", "sync_every": "500ms""#));
    fleet.set_lookup_delay(millis(300)..=millis(300));
    fleet.reload_keys(KEYS.replace(r#""key": "pro""#, r#""key": "new""#)).unwrap();
    let [first, _, third] = [(); 3].map(|()| {
        fleet.advance(seconds(600));
        fleet.send(with_key("pro").on_proxy(0)).number("x-ratelimit-limit")
    });
    assert_eq!([first, third], [Some(2_000), Some(1_000)]);
}

#[test]
fn fields_that_cannot_work_are_errors() {
    for (fields, message) in [
        (QUOTA.replace("500ms", "11s"), "from 1ms to 10s"),
        (QUOTA.replace("month", "100ms"), "longer than the window"),
        (format!(r#"{QUOTA}, "scope": "proxy""#), "needs \"scope\""),
        (format!(r#"{QUOTA}, "strict": true"#), "every time"),
        (format!(r#"{QUOTA}, "on_failure": "closed""#), "needs \"on_failure\""),
        (format!(r#"{QUOTA}, "penalty": "1m""#), "would not see the refusals"),
        (format!(r#"{QUOTA}, "obey_retry_after": true"#), "in a pause"),
        (
            format!(r#"{QUOTA}, "algorithm": "sliding_log""#).replace("month", "1m"),
            "only the limiter",
        ),
    ] {
        let said = rejection(&fields);
        assert!(said.contains(message), "{said}");
    }
}

#[test]
fn the_real_costs_of_a_new_key_s_first_requests_replace_what_the_limiter_reserved() {
    for (reserved, real) in [(1_000, 10), (100, 1_000)] {
        let fields = format!(
            r#""name": "quota", "tier": "*", "limit": 20000, "window": "month", "sync_every": "500ms",
            "cost": {{"default": {reserved}, "response_header": "x-cost"}}"#
        );
        let file = file(r#""central": {"timeout": "1s"},"#, &fields);
        let mut fleet = Setup::new(file).keys(KEYS).start().unwrap();
        fleet.set_delay(millis(80)..=millis(80));
        let costing = |cost: u64| with_key("pro").origin_header("x-cost", cost.to_string());
        let first = at_once(&mut fleet, 15, &costing(real).takes(millis(300)));
        assert!(first.iter().all(|answer| answer.forwarded));
        assert_eq!(fleet.admitted(4, &costing(500).takes(millis(50))), 4);
        let later = fleet.admitted(100, &costing(500).takes(millis(20))) as u64;
        let used = 15 * real + (4 + later) * 500;
        assert!(used <= 20_000 && used + reserved > 20_000, "{used} with {reserved} reserved");
    }
}
