//! Windows that follow a time zone or an account's billing day.

use std::time::SystemTime;

use levee_host_test::Setup;
use serde_json::{Value, json};

use super::*;

const BILLING_MONTH: &str = r#""window": "billing_month""#;

fn quota(limit: u32, fields: &str) -> String {
    file(
        r#""usage_path": "/usage","#,
        &format!(r#""name": "quota", "tier": "*", "limit": {limit}, {fields}"#),
    )
}

fn billed_on(day: u8) -> String {
    let key = json!({"key": "k", "account": "acme", "tier": "pro"});
    json!({"keys": [key], "accounts": {"acme": {"billing_day": day}}}).to_string()
}

fn setup(fields: &str, billing_day: u8, at: &str) -> Setup {
    Setup::new(quota(3, fields)).keys(billed_on(billing_day)).workers(2).at(at)
}

fn time(text: &str) -> SystemTime {
    let instant: jiff::Timestamp = text.parse().unwrap();
    SystemTime::UNIX_EPOCH + seconds(instant.as_second().cast_unsigned())
}

/// When a request is told that its allowance renews.
fn end_told(fleet: &mut Harness, request: Request) -> String {
    let second = fleet.send(request).number("x-ratelimit-reset").unwrap();
    jiff::Timestamp::from_second(second.cast_signed()).unwrap().to_string()
}

/// Checks that the key has nothing left until `end`, and then a whole allowance.
#[track_caller]
fn assert_renews_at(fleet: &mut Harness, end: &str) {
    fleet.advance_to(time(end) - seconds(1));
    let refusal = fleet.send(with_key("k"));
    assert_eq!((refusal.status, refusal.number("retry-after")), (429, Some(1)), "{end}");
    fleet.advance_to(time(end));
    assert_eq!(fleet.admitted(5, &with_key("k")), 3, "{end}");
}

#[test]
fn a_billing_month_uses_the_last_day_of_a_shorter_month() {
    let mut fleet = setup(BILLING_MONTH, 31, "2027-12-15T12:00:00Z").start().unwrap();
    assert_eq!(fleet.admitted(5, &with_key("k")), 3);
    for day in ["2027-12-31", "2028-01-31", "2028-02-29", "2028-03-31", "2028-04-30", "2028-05-31"]
    {
        assert_renews_at(&mut fleet, &format!("{day}T00:00:00Z"));
    }
    let mut fleet = setup(BILLING_MONTH, 29, "2027-02-01T00:00:00Z").start().unwrap();
    assert_eq!(end_told(&mut fleet, with_key("k")), "2027-02-28T00:00:00Z");
    assert_eq!(end_told(&mut fleet, Request::get("/")), "2027-03-01T00:00:00Z");
}

#[test]
fn a_day_starts_at_its_first_moment_whatever_daylight_saving_does_to_midnight() {
    // The dates are in the past, where no new rule of a zone can change them.
    for (zone, start, ends) in [
        (
            "America/New_York",
            "2024-03-09T12:00:00Z",
            ["2024-03-10T05:00:00Z", "2024-03-11T04:00:00Z"],
        ),
        // Midnight is skipped, and then comes twice.
        (
            "America/Havana",
            "2024-03-09T12:00:00Z",
            ["2024-03-10T05:00:00Z", "2024-03-11T04:00:00Z"],
        ),
        (
            "America/Havana",
            "2024-11-02T12:00:00Z",
            ["2024-11-03T04:00:00Z", "2024-11-04T05:00:00Z"],
        ),
        // The clock goes back from midnight to 23:00.
        (
            "America/Santiago",
            "2024-04-06T12:00:00Z",
            ["2024-04-07T04:00:00Z", "2024-04-08T04:00:00Z"],
        ),
        (
            "Asia/Kathmandu",
            "2024-01-01T12:00:00Z",
            ["2024-01-01T18:15:00Z", "2024-01-02T18:15:00Z"],
        ),
        (
            "Pacific/Kiritimati",
            "2024-01-01T12:00:00Z",
            ["2024-01-02T10:00:00Z", "2024-01-03T10:00:00Z"],
        ),
    ] {
        let mut fleet =
            setup(&format!(r#""window": "1d", "time_zone": "{zone}""#), 1, start).start().unwrap();
        assert_eq!(fleet.admitted(5, &with_key("k")), 3);
        ends.into_iter().for_each(|end| assert_renews_at(&mut fleet, end));
    }
}

#[test]
fn the_headers_and_the_usage_page_give_the_period() {
    let policy = quota(3, r#""window": "billing_month", "time_zone": "Europe/Paris""#).replacen(
        '{',
        r#"{"response": {"headers": ["x-ratelimit", "draft-11"]},"#,
        1,
    );
    let mut fleet =
        Setup::new(policy).keys(billed_on(20)).at("2027-03-25T00:00:00Z").start().unwrap();
    assert_eq!(end_told(&mut fleet, with_key("k")), "2027-04-19T22:00:00Z");
    let length = 31 * 86_400 - 3_600;
    assert_eq!(
        fleet.send(with_key("k")).header("ratelimit-policy"),
        Some(&*format!("\"quota\";q=3;w={length}"))
    );
    let page: Value =
        serde_json::from_str(&fleet.send(Request::get("/usage").key("k")).body).unwrap();
    let line = &page["limits"][0];
    assert_eq!((&line["used"], &line["resets_at"]), (&json!(2), &json!("2027-04-19T22:00:00Z")));
}

#[test]
fn a_changed_billing_day_lengthens_the_open_period_and_that_outlasts_a_restart() {
    for (new_day, end, next_end) in [(25, "02-25", "03-25"), (5, "03-05", "04-05")] {
        let folder = tempfile::tempdir().unwrap();
        let mut fleet =
            setup(BILLING_MONTH, 20, "2027-01-22T00:00:00Z").store(folder.path()).start().unwrap();
        assert_eq!(fleet.admitted(2, &with_key("k")), 2);
        fleet.advance_to(time("2027-02-10T00:00:00Z"));
        fleet.reload_keys(billed_on(new_day)).unwrap();
        assert_eq!(fleet.admitted(5, &with_key("k")), 1);
        fleet.kill_limiter();
        fleet.start_limiter();
        for end in [end, next_end] {
            assert_renews_at(&mut fleet, &format!("2027-{end}T00:00:00Z"));
        }
    }
}

#[test]
fn an_account_that_is_idle_while_its_billing_day_changes_gets_no_short_period() {
    let mut fleet = setup(BILLING_MONTH, 20, "2027-01-22T00:00:00Z").start().unwrap();
    assert_eq!(fleet.admitted(5, &with_key("k")), 3);
    fleet.reload_keys(billed_on(25)).unwrap();
    fleet.advance_to(time("2027-02-21T00:00:00Z"));
    assert_eq!(fleet.admitted(5, &with_key("k")), 3);
    assert_renews_at(&mut fleet, "2027-03-25T00:00:00Z");
}

#[test]
fn a_billing_day_that_changes_back_and_forth_does_not_push_the_end_further_out() {
    let mut fleet = setup(BILLING_MONTH, 20, "2027-01-22T00:00:00Z").start().unwrap();
    assert_eq!(fleet.admitted(5, &with_key("k")), 3);
    for (day, end) in [(5, "2027-03-05T00:00:00Z"), (20, "2027-02-20T00:00:00Z")].repeat(3) {
        fleet.reload_keys(billed_on(day)).unwrap();
        fleet.advance(seconds(2));
        assert_eq!(end_told(&mut fleet, with_key("k")), end);
    }
    assert_renews_at(&mut fleet, "2027-02-20T00:00:00Z");
}

#[test]
fn usage_outlasts_a_change_of_zone_and_a_change_to_billing_months() {
    let in_new_york = r#""window": "month", "time_zone": "America/New_York""#;
    for (before, after, end) in [
        (MONTHLY, in_new_york, "2027-02-01T05:00:00Z"),
        (in_new_york, MONTHLY, "2027-03-01T00:00:00Z"),
        (MONTHLY, BILLING_MONTH, "2027-02-20T00:00:00Z"),
    ] {
        let mut fleet = setup(before, 20, "2027-01-10T00:00:00Z").start().unwrap();
        assert_eq!(fleet.admitted(2, &with_key("k")), 2);
        fleet.advance_to(time("2027-01-25T00:00:00Z"));
        fleet.reload(quota(3, after)).unwrap();
        assert_eq!(fleet.admitted(5, &with_key("k")), 1);
        assert_renews_at(&mut fleet, end);
    }
}

#[test]
fn a_lease_ends_with_the_period() {
    let mut fleet = Setup::new(quota(100_000, BILLING_MONTH))
        .keys(billed_on(20))
        .at("2027-01-19T23:59:58.500Z")
        .start()
        .unwrap();
    let mut in_new_period = 0;
    for _ in 0..200 {
        in_new_period += u64::from(fleet.now() >= time("2027-01-20T00:00:00Z"));
        assert_eq!(fleet.send(with_key("k")).status, 200);
        fleet.advance(millis(10));
    }
    assert!(fleet.limiter_calls() < 100, "leases were used");
    assert_eq!(charged(&mut fleet, "k"), in_new_period);
}

#[test]
fn every_worker_keeps_to_the_period_in_an_outage_and_reports_usage_into_it() {
    let fields = r#""window": "billing_month", "time_zone": "Asia/Tokyo""#;
    let mut fleet = setup(fields, 20, "2027-01-25T00:00:00Z").start().unwrap();
    assert_eq!(fleet.admitted(2, &with_key("k").on_worker(0)), 2);
    fleet.stop_limiter();
    fleet.advance_to(time("2027-02-19T14:59:00Z"));
    assert_eq!(end_told(&mut fleet, with_key("k").on_worker(1)), "2027-02-19T15:00:00Z");
    assert_eq!(fleet.admitted(5, &with_key("k").on_worker(1)), 0);
    assert_eq!(end_told(&mut fleet, from("203.0.113.9")), "2027-02-28T15:00:00Z");

    fleet.advance_to(time("2027-02-19T15:00:00Z"));
    assert_eq!(end_told(&mut fleet, with_key("k").on_worker(1)), "2027-03-19T15:00:00Z");
    assert_eq!(fleet.send(with_key("k").on_worker(0)).status, 200);
    fleet.advance_to(time("2027-03-01T01:00:00Z"));
    fleet.start_limiter();
    fleet.advance(seconds(120));
    assert_eq!(charged(&mut fleet, "k"), 2);
}

#[test]
fn a_calendar_that_cannot_work_is_rejected_with_the_cause() {
    for (fields, message) in [
        (
            r#""tier": "*", "window": "1d", "time_zone": "Europe/Pariss""#,
            r#"did you mean "Europe/Paris"?"#,
        ),
        (
            r#""tier": "*", "window": "1d", "time_zone": "new york""#,
            r#"did you mean "America/New_York"?"#,
        ),
        (r#""tier": "*", "window": "36h", "time_zone": "UTC""#, "whole days"),
        (r#""tier": "*", "window": "1d", "burst": 1, "time_zone": "UTC""#, "fixed_window"),
        (r#""window": "1d", "time_zone": "UTC""#, r#"needs "scope": "central""#),
        (r#""scope": "central", "window": "billing_month""#, r#"needs "key": "account""#),
        (r#""tier": "*", "window": "billing month""#, r#"did you mean "billing_month"?"#),
    ] {
        let faults = levee_central::parse_policy_file(
            policy(&format!(r#""name": "q", "limit": 1, {fields}"#)).as_bytes(),
        );
        let text = faults.unwrap_err().to_string();
        assert!(text.contains(message), "{text}");
    }
}
