//! Accounts' billing days and own limits, with the real binary.

use axum::http::StatusCode;
use jiff::ToSpan;
use jiff::tz::TimeZone;
use levee::account::{Account, AccountId, TierId};
use levee::wire::{Credential, GRACE};
use levee::{Config, LimitStatus, Timestamp, Window};
use levee_host_test::Request;
use levee_test_support::{Origin, TOKEN, Valkey, free_address, send, wait_until};
use serde_json::{Value, json};

use crate::admin::ADMIN_TOKEN;
use crate::rig::{Folder, KEYS, Limiter};
use crate::rls::{call, descriptor, shop};

const POLICY: &str = r#"{"central": {"timeout": "10s", "domain": "shop"}, "policies": [
    {"name": "quota", "tier": "*", "limit": 3, "window": "billing_month", "time_zone": "Asia/Tokyo"},
    {"name": "flood", "limit": 1000, "window": "1s"}]}"#;

fn keys_with(accounts: Value) -> String {
    let mut keys: Value = serde_json::from_str(KEYS).unwrap();
    keys["accounts"] = accounts;
    keys.to_string()
}

/// A billing day about this many days from now, and its next midnight in Tokyo.
fn billing_day_in(days: i32) -> (i8, Timestamp) {
    let tokyo = TimeZone::fixed(jiff::tz::offset(9));
    let today = tokyo.to_datetime(jiff::Timestamp::now()).date();
    let date = today + days.days();
    (
        date.day(),
        Timestamp(tokyo.to_timestamp(date.into()).unwrap().as_millisecond().cast_unsigned()),
    )
}

/// One request with the key `k-pro`, or for its account, from a proxy that sends no terms.
fn ask(limiter: &Limiter, names_account: bool, is_of_first_release: bool) -> LimitStatus {
    let mut results = crate::serve::ask(limiter.address, &["k-pro"], |call| {
        (call.digest, call.file) = (Config::parse(POLICY.as_bytes()).unwrap().digest, None);
        call.items[0].hits.truncate(1);
        if names_account {
            let account = Account { id: AccountId::of(b"acme"), tier: TierId::of(b"pro") };
            call.items[0].principal.credential = Credential::Account(account);
        }
        if !is_of_first_release {
            call.grace = GRACE;
        }
    });
    results.remove(0).unwrap().counters[0].status
}

fn end_of(status: LimitStatus) -> Timestamp {
    let Window::Period(period) = status.window else { panic!("{status:?}") };
    period.end
}

#[test]
fn replicas_on_valkey_share_a_period_through_a_change_of_the_billing_day_and_a_restart() {
    let (valkey, rls) = (Valkey::start(""), free_address());
    let [(day, end), (later_day, later_end)] = [10, 15].map(billing_day_in);
    let keys = |day| keys_with(json!({"acme": {"billing_day": day, "limits": {"quota": 50}}}));
    let start = |day, options: &str| {
        let folder = Folder::with(&[("levee.json", POLICY), ("keys.json", &keys(day))]);
        Limiter::start_in(folder, &format!("--keys keys.json --store {} {options}", valkey.url()))
    };
    let first = start(day, "");
    let status = ask(&first, false, false);
    assert_eq!((status.limit, status.remaining, end_of(status)), (50, 49, end));
    let status = ask(&first, true, true);
    assert_eq!((status.limit, status.remaining, status.window), (50, 48, Window::Month));

    drop(first);
    let second = start(later_day, &format!("--rls {rls}"));
    let status = ask(&second, true, false);
    assert_eq!((status.remaining, end_of(status)), (47, later_end));

    let request =
        descriptor(&[("remote_address", "192.0.2.1"), ("path", "/"), ("api_key", "k-pro")]);
    let answer = call(rls, TOKEN, shop(1, &[request])).unwrap().statuses.remove(0);
    let told = jiff::Timestamp::now().as_second() + answer.duration_until_reset.unwrap().seconds;
    assert_eq!(answer.limit_remaining, 46);
    assert!(told.cast_unsigned().abs_diff(later_end.0 / 1_000) < 30);
}

#[test]
fn an_endpoint_s_terms_hold_in_envoy_and_an_unknown_policy_is_reported_once() {
    let (day, end) = billing_day_in(10);
    let answer = json!({"account": "acme", "tier": "pro", "billing_day": day, "limits": {"quota": 5, "qouta": 9}});
    let answer = answer.to_string();
    let endpoint = Origin::serve(move || async move { (StatusCode::OK, answer) });
    let admin = free_address();
    let options = format!("--store memory --admin {admin} --keys http://{}/keys", endpoint.address);
    let mut limiter = Limiter::start_with(
        Folder::with(&[("levee.json", POLICY)]),
        &options,
        &[("LEVEE_ADMIN_TOKEN", ADMIN_TOKEN)],
    );
    let site = limiter.site(POLICY, 1);
    let answers = [(); 6].map(|()| site.send(&Request::get("/").key("k")));
    assert_eq!(answers.each_ref().map(|answer| answer.status), [200, 200, 200, 200, 200, 429]);
    assert!(answers[5].number("x-ratelimit-reset").unwrap().abs_diff(end.0 / 1_000) < 30);

    limiter
        .process
        .wait_for(r#""limits" has "qouta", which is no policy's name; did you mean "quota"?"#, 1);
    wait_until("the term is counted once", || {
        let metrics = send(admin, &Request::get("/metrics").host("127.0.0.1")).body;
        metrics.contains("levee_limiter_unusable_terms_total 1\n")
    });
}

#[test]
fn check_notes_terms_that_have_no_effect_and_rejects_malformed_ones() {
    let check = |accounts: Value| {
        Folder::with(&[("levee.json", POLICY), ("keys.json", &keys_with(accounts))])
            .levee("check levee.json --keys keys.json")
    };
    let ran =
        check(json!({"acme": {"limits": {"qouta": 1, "flood": 2, "quota": 0.5}}, "k-secret": {}}));
    for note in [
        r#"account "acme": "limits" has "qouta", which is no policy's name; did you mean "quota"?"#,
        r#"the limit for "flood" can never take effect"#,
        r#"the limit for "quota" must be a whole number"#,
        "no key has this account",
    ] {
        assert!(ran.err.contains(note) && !ran.err.contains("k-secret"), "{}", ran.err);
    }
    assert!(ran.succeeded().contains("in each month from the account's billing day, Asia/Tokyo"));

    check(json!({"acme": {"billing_day": 32}})).failed(1, "from 1 to 31");
    check(json!({"acme": {"billingday": 3}})).failed(1, r#"did you mean "billing_day"?"#);
    check(json!({"acme": {"limits": {"quota": "lots"}}})).failed(1, "a number from 0");
    check(json!({"acme": {}, "acme ": {}})).failed(1, "listed twice");
    let folder = Folder::with(&[("levee.json", &POLICY.replace("Tokyo", "Tokio"))]);
    folder.levee("check levee.json").failed(1, r#"did you mean "Asia/Tokyo"?"#);
}

#[test]
fn scenarios_replays_and_the_table_of_limits_follow_the_calendar() {
    let scenario = r#"{"config": "levee.json", "keys": "keys.json", "start": "2027-01-19T14:59:00Z", "steps": [
        {"send": {"key": "k-pro", "times": 9}, "expect": {"allowed": 4, "headers": {"Retry-After": 60}}},
        {"wait": "1m"}, {"send": {"key": "k-pro", "times": 9}, "expect": {"allowed": 4}}]}"#;
    let line = |time| json!({"time": time, "ip": "192.0.2.1", "path": "/"}).to_string() + "\n";
    let log =
        ["2027-01-31T14:59:00Z", "2027-01-31T15:01:00Z"].map(|time| line(time).repeat(4)).concat();
    let keys = keys_with(json!({"acme": {"billing_day": 20, "limits": {"quota": 4}}}));
    let folder = Folder::with(&[
        ("levee.json", POLICY),
        ("keys.json", &keys),
        ("s.json", scenario),
        ("log", &log),
    ]);
    assert!(folder.levee("test s.json").succeeded().ends_with("1 passed, 0 failed\n"));
    let replay: Value = serde_json::from_str(
        &folder.levee("replay --config levee.json --keys keys.json --json log").succeeded(),
    )
    .unwrap();
    assert_eq!(replay["refused"], 2, "{replay}");
    let table = folder.levee("export limits --config levee.json").succeeded();
    assert!(table.contains("3 per billing month; renews at midnight in Asia/Tokyo"), "{table}");
}
