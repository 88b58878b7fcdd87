//! A quarter of billing under the fake clock, with proxies and the limiter restarting. The real
//! `levee` then exports what the harness's limiter stored.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use levee_host_test::{Harness, Request, Setup};
use levee_test_support::free_address;
use rand::{RngExt, SeedableRng};

use crate::admin::ADMIN_TOKEN;
use crate::rig::{Folder, Limiter, Ran};

const ZONE: &str = "America/New_York";
const POLICY: &str = r#"{"policies": [
    {"name": "quota", "tier": "free", "limit": 600, "window": "billing_month", "time_zone": "America/New_York"},
    {"name": "quota", "tier": "pro", "limit": 100000, "window": "billing_month", "time_zone": "America/New_York"}]}"#;
const KEYS: &str = r#"{
    "keys": [{"key": "ann", "account": "ann", "tier": "free"}, {"key": "acme", "account": "acme", "tier": "pro"},
             {"key": "zed", "account": "zed", "tier": "pro"}],
    "accounts": {"acme": {"billing_day": 20}, "zed": {"billing_day": 31}}}"#;
const BILLING_DAYS: [(&str, i8); 3] = [("ann", 1), ("acme", 20), ("zed", 31)];

/// The requests that the origin served, by the month in which their period began and their account.
type Served = BTreeMap<(String, String), u64>;

fn month_of_period(time: SystemTime, billing_day: i8) -> String {
    let zone = TimeZone::get(ZONE).unwrap();
    let date = zone.to_datetime(Timestamp::try_from(time).unwrap()).date();
    let has_renewed = date.day() >= billing_day.min(date.days_in_month());
    let month = if has_renewed { date } else { date.first_of_month() - 1.month() };
    month.to_string()[..7].into()
}

/// Each account sends fast enough to get leases.
fn send_bursts(fleet: &mut Harness, served: &mut Served) {
    for _ in 0..20 {
        for (account, billing_day) in BILLING_DAYS {
            let month = month_of_period(fleet.now(), billing_day);
            if fleet.send(Request::get("/").key(account)).forwarded {
                *served.entry((month, account.into())).or_default() += 1;
            }
        }
        fleet.advance(Duration::from_millis(10));
    }
}

fn run_a_quarter(fleet: &mut Harness) -> Served {
    let (mut served, mut random) = (Served::new(), rand_pcg::Pcg32::seed_from_u64(3));
    for visit in 0..190 {
        send_bursts(fleet, &mut served);
        // The limiter goes away while leases are out, and the proxies go on without it.
        match visit % 10 {
            3 => fleet.kill_limiter(),
            7 => fleet.stop_limiter(),
            _ => {}
        }
        send_bursts(fleet, &mut served);
        fleet.start_limiter();
        fleet.advance(Duration::from_secs(random.random_range(11 * 3_600..13 * 3_600)));
        if visit % 4 == 0 {
            fleet.crash_proxy(random.random_range(0..2));
        }
    }
    served
}

#[test]
fn the_export_of_three_months_matches_what_the_origin_served() {
    let folder = Folder::with(&[("levee.json", POLICY), ("keys.json", KEYS)]);
    // The real limiter keeps periods by the real clock, so the quarter ends shortly before today.
    let today = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() / 86_400;
    let start = SystemTime::UNIX_EPOCH + Duration::from_secs((today - 110) * 86_400 + 1_800);
    let setup = Setup::new(POLICY).keys(KEYS).proxies(2).clock(start);
    let mut fleet = setup.store(&folder.path("usage")).start().unwrap();
    let served = run_a_quarter(&mut fleet);
    assert!(fleet.limiter_calls() < 190 * 100, "leases should have spared some calls");
    fleet.stop_limiter();
    assert!(served.len() >= 12, "{served:?}");

    let admin = free_address();
    let options = format!("--keys keys.json --admin {admin} --store usage");
    let limiter = Limiter::start_with(folder, &options, &[("LEVEE_ADMIN_TOKEN", ADMIN_TOKEN)]);
    let mut exported = Served::new();
    for (month, _) in served.keys() {
        let mut export =
            limiter.folder.command(&format!("export usage --period {month} --admin {admin}"));
        let csv = Ran::of(export.env("LEVEE_ADMIN_TOKEN", ADMIN_TOKEN)).succeeded();
        for row in csv.lines().skip(1) {
            let cells: Vec<&str> = row.split(',').collect();
            exported.insert((month.clone(), cells[0].into()), cells[4].parse().unwrap());
        }
    }
    assert_eq!(exported, served);
}
