//! A keys endpoint that is slow, failing or flooded, and keys that a proxy has never seen.

use levee_host_test::{Outage, Response, Setup};
use serde_json::json;

use super::*;

/// The keys `k0` to `k999` are each of a pro account of that name.
fn behind_endpoint(file: String, lookup_milliseconds: u64) -> Harness {
    let key = |n| json!({"key": format!("k{n}"), "account": format!("k{n}"), "tier": "pro"});
    let keys = json!({"keys": (0..1_000).map(key).collect::<Vec<_>>()}).to_string();
    let mut fleet = Setup::new(file).keys(keys).start().unwrap();
    fleet.set_delay(millis(1)..=millis(1));
    fleet.set_lookup_delay(millis(lookup_milliseconds)..=millis(lookup_milliseconds));
    fleet
}

fn together(fleet: &mut Harness, requests: impl Iterator<Item = Request>) -> Vec<Response> {
    let tickets: Vec<_> = requests.map(|request| fleet.begin(request)).collect();
    tickets.into_iter().map(|ticket| fleet.finish(ticket)).collect()
}

fn limit(answer: &Response) -> Option<u64> {
    answer.number("x-ratelimit-limit")
}

fn invented(number: u32) -> Request {
    with_key(&format!("invented-{number}"))
}

#[test]
fn a_key_s_first_requests_wait_for_a_slow_lookup_even_if_the_policy_fails_closed() {
    for lookup in [80, 1_900] {
        let fields = r#""window": "month", "on_failure": "closed""#;
        let mut fleet =
            behind_endpoint(two_plans(r#""usage_path": "/usage","#, 0, 100, fields), lookup);
        let answers = at_once(&mut fleet, 40, &with_key("k1"));
        assert!(
            answers.iter().all(|answer| answer.forwarded && answer.delay < millis(lookup + 25))
        );
        assert_eq!((fleet.lookups(), charged(&mut fleet, "k1")), (1, 40));
        assert_eq!(fleet.send(invented(1)).status, 429);
    }
}

#[test]
fn a_step_of_the_clock_does_not_end_the_wait_for_a_lookup() {
    for is_forward in [true, false] {
        let mut fleet = behind_endpoint(two_plans("", 0, 100, MONTHLY), 500);
        let ticket = fleet.begin(with_key("k1"));
        fleet.advance(millis(105));
        let (now, step) = (fleet.now(), seconds(3_600));
        fleet.set_clock(if is_forward { now + step } else { now - step });
        assert_eq!(limit(&fleet.finish(ticket)), Some(100), "forward: {is_forward}");
    }
}

#[test]
fn hundreds_of_new_keys_from_one_address_all_get_their_plans() {
    let mut fleet = behind_endpoint(two_plans("", 0, 100, MONTHLY), 150);
    let answers = together(&mut fleet, (0..500).map(|n| with_key(&format!("k{n}"))));
    assert!(answers.iter().all(|answer| answer.number("x-ratelimit-remaining") == Some(99)));
}

#[test]
fn a_mistyped_key_costs_the_next_key_from_its_address_nothing() {
    let mut fleet = behind_endpoint(two_plans("", 1, 100, MONTHLY), 150);
    assert_eq!(
        statuses(&mut fleet, [Request::get("/"), with_key("typo"), with_key("k1")]),
        [200, 429, 200]
    );
}

#[test]
fn a_key_that_is_not_looked_up_for_its_neighbour_s_sake_is_told_to_wait_only_a_second() {
    for scope in SCOPES {
        let mut fleet = behind_endpoint(two_plans("", 1, 100, &format!("{MONTHLY}, {scope}")), 150);
        let answers = together(&mut fleet, (0..1_000).map(invented));
        assert_eq!(
            (answers.iter().filter(|answer| answer.forwarded).count(), fleet.lookups()),
            (1, 50)
        );
        let guess = fleet.send(with_key("k1"));
        assert_eq!((guess.status, guess.number("retry-after")), (429, Some(1)), "{scope}");
        assert!(fleet.send(Request::get("/")).number("retry-after") > Some(86_400));
        fleet.advance(seconds(10));
        assert_eq!(limit(&fleet.send(with_key("k1"))), Some(100));
    }
}

#[test]
fn a_flood_that_fills_the_lookups_earns_no_plan_and_spares_the_keys_that_are_known() {
    let mut fleet = behind_endpoint(two_plans("", 0, 100, MONTHLY), 200);
    assert!(fleet.send(with_key("k1")).forwarded);
    fleet.advance(seconds(60));
    let flood = (0..25_000).map(|n| stranger(n).key(&format!("invented-{n}")));
    let answers = together(&mut fleet, flood.chain([with_key("k1")]));
    let admitted: Vec<_> = answers.iter().filter(|answer| answer.forwarded).map(limit).collect();
    assert!(admitted == [Some(100)] && answers[25_000].forwarded);
    assert!(answers.iter().all(|answer| answer.delay < seconds(3)));
}

#[test]
fn while_the_endpoint_hangs_new_keys_get_the_best_plan_and_soon_stop_waiting() {
    let mut fleet =
        behind_endpoint(two_plans(r#""usage_path": "/usage","#, 0, 100, MONTHLY), 60_000);
    let answers = together(&mut fleet, (0..3).map(|n| with_key(&format!("k{n}"))));
    assert!(answers.iter().all(|answer| answer.forwarded && answer.delay < millis(2_100)));
    let answer = fleet.send(with_key("k9"));
    assert!(limit(&answer) == Some(100) && answer.delay < millis(10));
    assert_eq!(fleet.send(Request::get("/")).status, 429);
    fleet.set_lookup_delay(millis(150)..=millis(150));
    assert_eq!(charged(&mut fleet, "k9"), 1);
}

#[test]
fn a_new_proxy_without_its_limiter_gives_unseen_keys_the_best_finite_plan_by_address() {
    let file = r#"{"usage_path": "/usage", "policies": [
        {"name": "p", "tier": "anonymous", "limit": 2, "window": "month"},
        {"name": "p", "tier": "free", "limit": 5, "window": "month"},
        {"name": "p", "tier": "pro", "limit": 10, "window": "month"},
        {"name": "p", "tier": "trial", "limit": 1000, "window": "month"},
        {"name": "daily", "tier": "trial", "limit": 3, "window": "1d"},
        {"name": "p", "tier": "partner", "limit": "unlimited"},
        {"route": "/export", "tier": "batch", "limit": 1, "window": "1h"}]}"#;
    for (token, outage) in [(Some("wrong"), None), (None, Some(Outage::Refused))] {
        let setup = Setup::new(file).keys(KEYS).workers(2);
        let mut fleet = if token.is_some() { setup.token(token) } else { setup }.start().unwrap();
        fleet.set_outage(outage);
        assert_eq!(fleet.admitted(7, &with_key("pro")), 7);
        assert_eq!((0..9).filter(|n| fleet.send(invented(*n)).forwarded).count(), 3);
        assert_eq!(fleet.send(with_key("pro")).number("retry-after"), Some(1));
        assert_eq!(fleet.admitted(9, &Request::get("/")), 2, "callers with no key stay anonymous");
        if outage.is_some() {
            fleet.set_outage(None);
            assert_eq!(charged(&mut fleet, "pro"), 7);
        }
    }
}

#[test]
fn a_bucket_remembers_an_outage_whose_debts_have_to_wait_for_lookups() {
    let file = r#"{"policies": [
        {"name": "address", "scope": "central", "limit": 1, "window": "1s", "burst": 39},
        {"name": "plan", "tier": "pro", "limit": 100, "window": "month"}]}"#;
    let mut fleet = behind_endpoint(file.into(), 150);
    let admitted = |fleet: &mut Harness| {
        (0..40).filter(|n| fleet.send(with_key(&format!("k{n}"))).forwarded).count()
    };
    fleet.set_outage(Some(Outage::NoHealthyHost));
    assert_eq!(admitted(&mut fleet), 40);
    fleet.set_outage(None);
    fleet.advance(seconds(5));
    let refilled = admitted(&mut fleet);
    assert!((1..=6).contains(&refilled), "{refilled}");
}

#[test]
fn a_key_that_was_found_invalid_stays_anonymous_without_the_limiter() {
    let mut fleet = Setup::new(two_plans("", 2, 100, MONTHLY)).keys(KEYS).start().unwrap();
    assert!(fleet.send(invented(1)).forwarded);
    fleet.stop_limiter();
    fleet.advance(seconds(60));
    assert_eq!(fleet.admitted(9, &invented(1)), 1);
}

#[test]
fn refreshing_many_known_keys_leaves_new_ones_their_lookups() {
    let mut fleet = behind_endpoint(two_plans("", 0, 1_000, MONTHLY), 100);
    let known = || (0..900).map(|n| stranger(n).key(&format!("k{n}")));
    assert!(together(&mut fleet, known()).iter().all(|answer| answer.forwarded));
    fleet.advance(seconds(6));
    fleet.set_lookup_delay(millis(1_500)..=millis(1_500));
    together(&mut fleet, known());
    assert!(fleet.send(with_key("k999")).forwarded);
}

#[test]
fn an_address_s_valid_keys_earn_it_more_lookups_at_once() {
    let mut fleet = behind_endpoint(two_plans("", 0, 100, MONTHLY), 800);
    let answers = together(&mut fleet, (0..120).map(|n| with_key(&format!("k{n}"))));
    assert!(answers.iter().all(|answer| answer.forwarded));
}

#[test]
fn one_late_probe_gives_the_invented_keys_that_wait_no_plan() {
    let mut fleet = behind_endpoint(two_plans("", 0, 100, MONTHLY), 500);
    let tickets: Vec<_> = (0..40).map(|n| fleet.begin(invented(n))).collect();
    fleet.advance(millis(100));
    fleet.set_outage(Some(Outage::Partitioned));
    fleet.advance(millis(20));
    fleet.set_outage(None);
    assert!(tickets.into_iter().all(|ticket| fleet.finish(ticket).status == 429));
}

#[test]
fn one_address_s_invented_keys_leave_room_for_what_real_keys_owe() {
    let mut fleet =
        behind_endpoint(two_plans(r#""usage_path": "/usage","#, 0, 100_000, MONTHLY), 1);
    fleet.stop_limiter();
    (0..20_000).for_each(|n| assert!(fleet.send(invented(n)).forwarded));
    assert_eq!(fleet.admitted(3, &stranger(1).key("k1")), 3);
    fleet.start_limiter();
    assert_eq!(charged(&mut fleet, "k1"), 3);
}

#[test]
fn a_burst_of_invented_keys_that_delays_the_limiter_earns_no_plan() {
    let mut fleet = Setup::new(two_plans("", 0, 100, MONTHLY)).keys(KEYS).start().unwrap();
    fleet.set_delay(millis(100)..=millis(100));
    assert!(together(&mut fleet, (0..5_000).map(invented)).iter().all(|answer| !answer.forwarded));
}

#[test]
fn customers_that_an_endpoint_cannot_keep_up_with_are_served_and_charged_later() {
    let mut fleet = behind_endpoint(two_plans(r#""usage_path": "/usage","#, 0, 100, MONTHLY), 900);
    let answers = together(&mut fleet, (0..1_000).map(|n| stranger(n).key(&format!("k{n}"))));
    assert!(answers.iter().all(|answer| answer.forwarded));
    assert_eq!(["k0", "k500", "k999"].map(|key| charged(&mut fleet, key)), [1; 3]);
}

#[test]
fn a_key_whose_lookup_a_restart_of_the_limiter_repeats_gets_the_best_plan() {
    let file = two_plans(r#""usage_path": "/usage","#, 0, 100, MONTHLY);
    let mut fleet = behind_endpoint(file, 1_900);
    let ticket = fleet.begin(with_key("k1"));
    fleet.advance(seconds(1));
    fleet.kill_limiter();
    fleet.start_limiter();
    assert_eq!(limit(&fleet.finish(ticket)), Some(100));
    assert_eq!(charged(&mut fleet, "k1"), 1);
}

#[test]
fn invented_keys_that_waited_their_turn_gain_nothing_from_a_restart_that_fails_no_call() {
    let mut fleet = behind_endpoint(two_plans("", 0, 100, MONTHLY), 1_900);
    let flood = (0..1_000).map(|n| stranger(n).key(&format!("invented-{n}")));
    let tickets: Vec<_> = flood.map(|request| fleet.begin(request)).collect();
    fleet.advance(seconds(1));
    fleet.kill_limiter();
    fleet.start_limiter();
    // The limiter runs 128 lookups at once, so only those keys had started theirs.
    let admitted = tickets.into_iter().filter(|ticket| fleet.finish(*ticket).forwarded).count();
    assert_eq!(admitted, 128);
}

#[test]
fn a_bucket_remembers_an_outage_s_new_keys_whose_requests_also_had_a_queue_to_pass() {
    let file = r#"{"policies": [
        {"name": "plan", "tier": "pro", "limit": 100, "window": "month"},
        {"name": "bucket", "scope": "central", "algorithm": "token_bucket", "limit": 1, "window": "1s", "burst": 49},
        {"name": "queue", "scope": "central", "algorithm": "leaky_bucket", "limit": 1000, "window": "1s", "burst": 1000}]}"#;
    let mut fleet = behind_endpoint(file.into(), 10);
    fleet.set_outage(Some(Outage::Refused));
    let answers = together(&mut fleet, (0..50).map(|n| with_key(&format!("k{n}"))));
    assert!(answers.iter().all(|answer| answer.forwarded));
    fleet.advance(seconds(2));
    fleet.set_outage(None);
    fleet.advance(millis(3_500));
    assert_eq!(fleet.admitted(50, &with_key("k1")), 5);
}

#[test]
fn while_the_endpoint_hangs_a_request_without_a_key_wins_its_address_no_new_allowance() {
    let file = r#"{"policies": [
        {"name": "plan", "tier": "pro", "limit": 1000, "window": "month"},
        {"name": "address", "scope": "central", "limit": 10, "window": "month"}]}"#;
    let mut fleet = Setup::new(file).keys(KEYS).workers(2).start().unwrap();
    fleet.set_lookup_delay(seconds(60)..=seconds(60));
    let mut admitted = Vec::new();
    for round in 0..4 {
        let answers = together(&mut fleet, (0..20).map(|n| invented(20 * round + n).on_worker(0)));
        admitted.push(answers.iter().filter(|answer| answer.forwarded).count());
        fleet.advance(seconds(5));
        fleet.send(Request::get("/").on_worker(1));
    }
    assert_eq!(admitted, [10, 0, 0, 0]);
}

#[test]
fn a_client_that_leaves_before_the_decision_is_not_billed() {
    // It leaves during the lookup, during a call, during a late call, and while the endpoint hangs.
    for (lookup, each_way, patience) in [(300, 1, 100), (0, 10, 5), (0, 200, 5), (60_000, 1, 400)] {
        let file = two_plans(r#""usage_path": "/usage","#, 0, 100, MONTHLY);
        let mut fleet = behind_endpoint(file, lookup);
        if lookup == 0 {
            fleet.send(Request::get("/usage").key("k1"));
        }
        fleet.set_delay(millis(each_way)..=millis(each_way));
        let answers = at_once(&mut fleet, 20, &with_key("k1").leaves_after(millis(patience)));
        assert!(answers.iter().all(|answer| !answer.forwarded));
        fleet.advance(seconds(5));
        fleet.set_delay(millis(1)..=millis(1));
        fleet.set_lookup_delay(millis(1)..=millis(1));
        fleet.advance(seconds(5));
        assert!(fleet.send(with_key("k1")).forwarded);
        assert_eq!(charged(&mut fleet, "k1"), 1, "lookups of {lookup} ms, {each_way} ms each way");
    }
}

#[test]
fn while_the_endpoint_hangs_the_limiter_still_decides_a_limit_by_address() {
    for on_failure in ["local", "open", "closed"] {
        let file = format!(
            r#"{{"usage_path": "/usage", "policies": [
            {{"name": "plan", "tier": "pro", "limit": 1000, "window": "month"}},
            {{"name": "address", "scope": "central", "limit": 30, "window": "month", "on_failure": "{on_failure}"}}]}}"#
        );
        let mut fleet = Setup::new(file).keys(KEYS).proxies(2).workers(2).start().unwrap();
        fleet.set_lookup_delay(seconds(60)..=seconds(60));
        // The first requests wait for their lookups, and the later ones find the endpoint failing.
        let first = together(&mut fleet, (0..10).map(|_| with_key("pro")));
        assert!(first.iter().all(|answer| answer.forwarded), "{on_failure}");
        let mixed = (0..100).map(|n| if n % 2 == 0 { invented(n) } else { Request::get("/") });
        let admitted = together(&mut fleet, mixed).iter().filter(|own| own.forwarded).count();
        assert_eq!(admitted, 20, "{on_failure}");
        assert_eq!(fleet.admitted(10, &with_key("pro")), 0);
        fleet.set_lookup_delay(millis(1)..=millis(1));
        assert_eq!(charged(&mut fleet, "pro"), 10, "{on_failure}");
    }
}

#[test]
fn a_new_key_s_allowance_is_not_spent_on_requests_that_the_limiter_refuses() {
    let file = r#"{"policies": [{"name": "plan", "tier": "pro", "limit": 5, "window": "month"},
        {"name": "small", "route": "/small", "scope": "central", "limit": 1, "window": "month"}]}"#;
    let mut fleet = behind_endpoint(file.into(), 60_000);
    assert_eq!(fleet.admitted(10, &Request::get("/small").key("k1")), 1);
    assert_eq!(fleet.admitted(10, &with_key("k1")), 4);
}

#[test]
fn a_body_s_cost_is_billed_to_a_key_that_could_not_be_looked_up_for_its_headers() {
    let file = r#"{"usage_path": "/usage", "policies": [
        {"name": "events", "route": "/", "tier": "pro", "cost": {"items": "body:events"}, "limit": 100, "window": "month"},
        {"name": "calls", "tier": "pro", "limit": 100, "window": "month"},
        {"name": "address", "scope": "central", "limit": 100, "window": "month"}]}"#;
    let mut fleet = behind_endpoint(file.into(), 60_000);
    assert!(fleet.send(Request::post("/", r#"{"events": [1, 2, 3]}"#).key("k1")).forwarded);
    fleet.set_lookup_delay(millis(1)..=millis(1));
    assert_eq!(charged(&mut fleet, "k1"), 3);
}

#[test]
fn a_limiter_that_has_not_looked_a_key_up_still_bills_its_account_by_name() {
    let file = r#"{"policies": [{"route": "/other", "tier": "pro", "limit": 9, "window": "1m"},
        {"name": "p", "route": "/", "tier": "pro", "limit": 100, "window": "month"}]}"#;
    let mut fleet = behind_endpoint(file.into(), 10);
    assert!(fleet.send(Request::get("/other").key("k1")).forwarded);
    fleet.kill_limiter();
    fleet.start_limiter();
    assert!(fleet.send(with_key("k1")).forwarded);
    assert_eq!((fleet.lookups(), fleet.billed_name("k1", "p")), (1, Some("k1".into())));
}

/// Both proxies have seen the key `pro` once, and then the limiter has forgotten it and cannot look it up.
fn after_a_restart_with_the_endpoint_hanging(file: &str) -> Harness {
    let mut fleet = Setup::new(file).keys(KEYS).proxies(2).start().unwrap();
    fleet.set_delay(millis(1)..=millis(1));
    for proxy in 0..2 {
        assert!(fleet.send(with_key("pro").on_proxy(proxy)).forwarded);
    }
    fleet.advance(seconds(60));
    fleet.stop_limiter();
    fleet.start_limiter();
    fleet.set_lookup_delay(seconds(60)..=seconds(60));
    fleet
}

#[test]
fn a_key_that_only_the_proxies_remember_gets_its_quota_exactly_once() {
    let file = r#"{"policies": [{"name": "plan", "tier": "pro", "limit": 10, "window": "month"},
        {"name": "small", "route": "/small", "scope": "central", "limit": 1, "window": "month"}]}"#;
    let mut fleet = after_a_restart_with_the_endpoint_hanging(file);
    // The limiter refuses all of the first kind but one, and those must leave room for the second.
    let burst = ["/small", "/"].into_iter().flat_map(|path| [path; 40]).zip([0, 1].repeat(40));
    let burst = burst.map(|(path, proxy)| Request::get(path).key("pro").on_proxy(proxy));
    assert_eq!(together(&mut fleet, burst).iter().filter(|own| own.forwarded).count(), 10 - 2);
}

#[test]
fn a_key_that_only_the_proxies_remember_is_denied_by_a_newer_file() {
    let plan = r#""policies": [{"scope": "proxy", "tier": "pro", "limit": 10, "window": "1h"}]"#;
    let mut fleet = after_a_restart_with_the_endpoint_hanging(&format!("{{{plan}}}"));
    fleet.reload(format!(r#"{{"deny": "account:acme", {plan}}}"#)).unwrap();
    assert_eq!(fleet.send(with_key("pro")).status, 403);
}

#[test]
fn a_busy_new_key_is_billed_for_all_that_it_was_served_while_the_endpoint_hung() {
    let file = two_plans(r#""usage_path": "/usage","#, 1, 100_000, MONTHLY);
    let mut fleet = behind_endpoint(file, 60_000);
    together(&mut fleet, (2..6).map(|n| with_key(&format!("k{n}"))));
    fleet.set_delay(millis(0)..=millis(0));
    assert_eq!(fleet.admitted(3_000, &with_key("k1")), 3_000);
    fleet.set_lookup_delay(millis(1)..=millis(1));
    assert_eq!(charged(&mut fleet, "k1"), 3_000);
}

#[test]
fn a_thousand_new_keys_from_one_address_are_each_billed_after_an_outage() {
    let mut fleet = behind_endpoint(two_plans("", 1, 100_000, MONTHLY), 1);
    fleet.stop_limiter();
    (0..1_000).for_each(|n| assert!(fleet.send(with_key(&format!("k{n}"))).forwarded));
    fleet.start_limiter();
    fleet.advance(seconds(30));
    let periods = (0..1_000).flat_map(|n| fleet.billed(&format!("k{n}"), "p"));
    assert_eq!(periods.map(|period| period.used()).sum::<u64>(), 1_000);
}

#[test]
fn a_key_that_has_a_counter_keeps_its_usage_when_invented_keys_have_taken_all_room() {
    let mut fleet = behind_endpoint(two_plans("", 1, 100_000, MONTHLY), 60_000);
    together(&mut fleet, (2..6).map(|n| with_key(&format!("k{n}"))));
    fleet.set_delay(millis(0)..=millis(0));
    assert_eq!(fleet.admitted(1, &with_key("k1")), 1);
    for n in 0..13_000 {
        fleet.send(stranger(n % 200).key(&format!("invented-{n}")));
    }
    fleet.advance(millis(1_500));
    assert_eq!(fleet.admitted(100, &with_key("k1")), 100);
    assert!(fleet.counter("levee.central.dropped_charges") > Some(0));
    fleet.set_lookup_delay(millis(1)..=millis(1));
    fleet.advance(seconds(15));
    assert_eq!(fleet.billed("k1", "p")[0].used(), 101);
}
