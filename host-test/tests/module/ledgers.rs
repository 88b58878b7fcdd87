//! What reaches an account's ledger from the proxies.

use std::time::{Duration, SystemTime};

use levee_host_test::Harness;

use crate::{MONTHLY, fleet, millis, seconds, two_plans, with_key};

/// 2027-02-01T00:00:00Z
const FEBRUARY: Duration = Duration::from_secs(1_801_440_000);

/// Each period's used units and limit, once all is settled.
fn billed(fleet: &mut Harness, account: &str) -> Vec<(u64, Option<u64>)> {
    fleet.advance(seconds(20));
    fleet.billed(account, "p").iter().map(|period| (period.used(), period.limit())).collect()
}

fn unlimited_pro(others: &str) -> String {
    format!(
        r#"{{"policies": [{{"name": "p", "tier": "free", "limit": 5, {MONTHLY}}},
            {{"name": "p", "tier": "pro", "limit": "unlimited", {MONTHLY}}} {others}]}}"#
    )
}

#[test]
fn an_unlimited_plan_is_recorded_also_through_an_outage() {
    let mut fleet = fleet(unlimited_pro(""));
    assert_eq!(fleet.admitted(300, &with_key("pro")), 300);
    assert_eq!(
        fleet
            .send(with_key("pro"))
            .headers
            .iter()
            .filter(|(name, _)| name.contains("ratelimit"))
            .count(),
        0
    );
    fleet.stop_limiter();
    assert_eq!(fleet.admitted(40, &with_key("pro")), 40);
    fleet.advance(seconds(30));
    assert_eq!(fleet.admitted(9, &with_key("pro")), 9);
    fleet.start_limiter();
    assert_eq!(billed(&mut fleet, "acme"), [(350, None)]);
}

#[test]
fn an_unlimited_plan_is_not_billed_for_what_another_policy_refuses() {
    for scope in ["proxy", "central"] {
        let other = format!(
            r#", {{"name": "rate", "tier": "*", "scope": "{scope}", "limit": 3, "window": "1h", "burst": 0}}"#
        );
        let mut fleet = fleet(unlimited_pro(&other));
        let admitted = fleet.admitted(20, &with_key("pro")) as u64;
        assert!((3..=6).contains(&admitted));
        assert_eq!(billed(&mut fleet, "acme"), [(admitted, None)]);
    }
}

#[test]
fn use_under_an_unlimited_override_is_billed_and_takes_nothing_from_the_later_limit() {
    let mut fleet = fleet(two_plans(r#""overrides": {"ann": {"p": "unlimited"}},"#, 5, 9, MONTHLY));
    assert_eq!(fleet.admitted(30, &with_key("free-1")), 30);
    fleet.advance(seconds(5));
    fleet.reload(two_plans("", 5, 9, MONTHLY)).unwrap();
    assert_eq!(fleet.admitted(30, &with_key("free-1")), 5);
    assert_eq!(billed(&mut fleet, "ann"), [(35, Some(5))]);
    assert_eq!(fleet.billed("ann", "p")[0].overage(), 0);
}

#[test]
fn usage_in_an_outage_across_a_month_s_end_goes_to_the_month_in_which_it_was_spent() {
    let mut fleet = fleet(two_plans("", 5, 100, MONTHLY));
    fleet.set_clock(SystemTime::UNIX_EPOCH + FEBRUARY - seconds(60));
    assert_eq!(fleet.admitted(8, &with_key("pro")), 8);
    fleet.stop_limiter();
    assert_eq!(fleet.admitted(12, &with_key("pro")), 12);
    fleet.advance(seconds(120));
    assert_eq!(fleet.admitted(7, &with_key("pro")), 7);
    fleet.start_limiter();
    assert_eq!(billed(&mut fleet, "acme"), [(20, Some(100)), (7, Some(100))]);
}

#[test]
fn what_is_over_a_tag_s_quota_is_overage_and_leaves_no_debt() {
    for counting in [
        r#""algorithm": "fixed_window""#,
        r#""algorithm": "token_bucket""#,
        r#""algorithm": "sliding_counter""#,
        r#""algorithm": "sliding_log""#,
        r#""algorithm": "token_bucket", "sync_every": "500ms""#,
    ] {
        let fields = format!(r#""window": "day", "action": "tag", {counting}"#);
        let mut fleet = fleet(two_plans("", 10, 10, &fields));
        let request = with_key("pro").on_proxy(0);
        assert_eq!(fleet.admitted(200, &request), 200);
        fleet.advance(seconds(5));
        let period = &fleet.billed("acme", "p")[0];
        assert_eq!((period.used(), period.overage()), (200, 190), "{counting}");
        fleet.advance(seconds(36 * 3_600));
        assert!(fleet.send(request).tags.is_empty(), "{counting}");
    }
}

#[test]
fn a_quota_that_is_raised_and_then_enforced_counts_all_that_it_has_billed() {
    for (top_level, action) in [(r#""mode": "shadow","#, "refuse"), ("", "tag")] {
        let fields = format!(r#"{MONTHLY}, "action": "{action}""#);
        let mut fleet = fleet(two_plans(top_level, 10, 10, &fields));
        assert_eq!(fleet.admitted(100, &with_key("pro")), 100);
        fleet.advance(seconds(5));
        fleet.reload(two_plans("", 10, 200, MONTHLY)).unwrap();
        assert_eq!(fleet.admitted(200, &with_key("pro")), 100, "{action}");
        assert_eq!(billed(&mut fleet, "acme"), [(200, Some(200))]);
    }
}

#[test]
fn a_late_call_is_billed_if_its_key_has_just_moved_to_an_unlimited_plan() {
    let mut fleet = fleet(unlimited_pro(""));
    let request = with_key("free-1").on_proxy(0).on_worker(0);
    assert_eq!(fleet.admitted(1, &request), 1);
    fleet.reload_keys(r#"{"keys": [{"key": "free-1", "account": "ann", "tier": "pro"}]}"#).unwrap();
    fleet.advance(seconds(120));
    fleet.set_delay(millis(100)..=millis(100));
    assert_eq!(fleet.admitted(1, &request), 1);
    assert_eq!(billed(&mut fleet, "ann"), [(2, None)]);
}
