//! What ledgers record, through the limiter on its embedded store.

use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use levee::account::{Account, AccountId, TierId};
use levee::terms::Terms;
use levee::wire::{Call, CounterResult, Credential, Hit, Item, Principal, Purpose};
use levee::{Config, Millis, Timestamp};
use levee_central::backend::Backend;
use levee_central::directory::{Accounts, KeyFile};
use levee_central::{Ledger, Limiter, Period, Retention, Store};
use tempfile::TempDir;

/// The first instants of January, February and March 2027.
const JANUARY: Timestamp = Timestamp(1_798_761_600_000);
const FEBRUARY: Timestamp = Timestamp(JANUARY.0 + Millis::DAY.times(31).0);
const MARCH: Timestamp = Timestamp(FEBRUARY.0 + Millis::DAY.times(28).0);
const QUOTA: &str = r#"{"name": "quota", "tier": "*", "limit": 100, "window": "month"}"#;

fn config(policies: &str) -> Config {
    Config::parse(format!(r#"{{"policies": [{policies}]}}"#).as_bytes()).unwrap()
}

fn in_memory(policies: &str) -> Limiter {
    Limiter::new(config(policies), Store::in_memory(1), "token")
}

fn on_disk(policies: &str, folder: &Path) -> Limiter {
    Limiter::new(config(policies), Store::open(folder, 1).unwrap(), "token")
}

/// Sends one item of the account "0" under every policy, and returns the first policy's result.
fn send_with(
    limiter: &Limiter,
    parts: Option<[u8; 16]>,
    purpose: Purpose,
    cost: u64,
    now: Timestamp,
) -> CounterResult {
    let rules = limiter.rules(&Call { digest: limiter.digest(), ..Call::default() });
    let rules = rules.unwrap().unwrap();
    let hit = |policy| Hit { cost, ..Hit::without_cost(policy, parts) };
    let account = Account { id: AccountId::of(b"0"), tier: TierId::of(b"pro") };
    let items = [Item {
        principal: Principal { credential: Credential::Account(account), address: None },
        purpose,
        request: 0,
        hits: (0..rules.file.policies.len()).map(hit).collect(),
    }];
    let mut results = limiter.decide(&rules, &items, &KeyFile::default().resolve(&items), now);
    results.remove(0).unwrap().counters[0]
}

fn send(limiter: &Limiter, purpose: Purpose, cost: u64, now: Timestamp) -> CounterResult {
    send_with(limiter, None, purpose, cost, now)
}

fn spend(limiter: &Limiter, cost: u64, now: Timestamp) -> CounterResult {
    send(limiter, Purpose::Decide, cost, now)
}

fn at_once<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => panic!("the embedded store should never wait"),
    }
}

fn ledger(limiter: &Limiter, policy: &str) -> Ledger {
    let keys = [Ledger::key(policy, AccountId::of(b"0"))];
    at_once(limiter.backend().read_ledgers(&keys)).unwrap().pop().unwrap_or_default().1
}

fn periods<T>(limiter: &Limiter, policy: &str, read: impl Fn(&Period) -> T) -> Vec<T> {
    ledger(limiter, policy).periods(JANUARY).map(read).collect()
}

fn used(limiter: &Limiter) -> Vec<u64> {
    periods(limiter, "quota", Period::used)
}

fn sweep(limiter: &Limiter, now: Timestamp) {
    (0..16).for_each(|_| limiter.backend().keep_up(now));
}

#[test]
fn refused_and_refunded_units_are_not_used() {
    let limiter = in_memory(QUOTA);
    let receipt = spend(&limiter, 60, JANUARY).receipt.unwrap();
    assert!(spend(&limiter, 60, JANUARY).status.refuses());
    send(&limiter, Purpose::Refund(receipt), 15, JANUARY);
    assert_eq!(used(&limiter), [45]);
}

#[test]
fn late_usage_and_refunds_go_to_the_period_in_which_they_were_spent() {
    let limiter = in_memory(QUOTA);
    let receipt = spend(&limiter, 90, FEBRUARY - Millis(1)).receipt.unwrap();
    spend(&limiter, 1, MARCH);
    send(&limiter, Purpose::Refund(receipt), 5, MARCH);
    send(&limiter, Purpose::Charge(Millis::DAY.times(29)), 20, MARCH);
    send(&limiter, Purpose::Charge(Millis::SECOND), 7, MARCH);
    assert_eq!(
        periods(&limiter, "quota", |period| (period.start(), period.used(), period.overage())),
        [(JANUARY, 105, 5), (FEBRUARY, 7, 0), (MARCH, 1, 0)]
    );
}

#[test]
fn late_usage_opens_the_month_of_its_time_zone() {
    let limiter = in_memory(&QUOTA.replace('}', r#", "time_zone": "Asia/Tokyo"}"#));
    send(&limiter, Purpose::Charge(Millis::DAY), 7, MARCH);
    let ahead = Millis::MINUTE.times(9 * 60);
    assert_eq!(
        periods(&limiter, "quota", |period| (period.start(), period.end(), period.used())),
        [(FEBRUARY - ahead, MARCH - ahead, 7)]
    );
}

#[test]
fn a_shadow_records_what_it_would_have_refused() {
    let limiter = in_memory(&QUOTA.replace('}', r#", "mode": "shadow"}"#));
    spend(&limiter, 100, JANUARY);
    let receipt = spend(&limiter, 30, JANUARY).receipt.unwrap();
    assert_eq!(send(&limiter, Purpose::Refund(receipt), 10, JANUARY).status.remaining, 0);
    assert_eq!(periods(&limiter, "quota", |one| (one.used(), one.overage())), [(120, 20)]);
}

#[test]
fn a_reset_renews_the_allowance_and_leaves_what_was_used() {
    let limiter = in_memory(QUOTA);
    spend(&limiter, 100, JANUARY);
    send(&limiter, Purpose::Reset, 0, JANUARY);
    assert!(!spend(&limiter, 80, JANUARY).status.refuses());
    assert_eq!(
        periods(&limiter, "quota", |period| (period.used(), period.forgiven(), period.overage())),
        [(180, 100, 0)]
    );
}

#[test]
fn neither_a_downgrade_nor_a_second_key_makes_overage() {
    let limiter = in_memory(QUOTA);
    spend(&limiter, 90, JANUARY);
    limiter.reload(config(&QUOTA.replace("100", "10")));
    send(&limiter, Purpose::Charge(Millis::ZERO), 3, JANUARY);
    assert_eq!(periods(&limiter, "quota", |one| (one.limit(), one.overage())), [(Some(10), 3)]);

    let limiter = in_memory(&QUOTA.replace('}', r#", "key": "api_key"}"#));
    for key in 0..150 {
        send_with(&limiter, Some([key; 16]), Purpose::Decide, 80, JANUARY);
        send_with(&limiter, Some([key; 16]), Purpose::Decide, 1, JANUARY);
    }
    assert_eq!(periods(&limiter, "quota", |one| (one.used(), one.overage())), [(150 * 81, 0)]);
    let ledger = ledger(&limiter, "quota");
    assert_eq!(ledger.counters().ids().count(), 100);
    assert!(!ledger.counters().is_complete(JANUARY));
}

#[test]
fn periods_never_overlap_when_the_window_changes() {
    let (limiter, day) = (in_memory(QUOTA), |number| JANUARY + Millis::DAY.times(number));
    spend(&limiter, 1, day(3));
    limiter.reload(config(&QUOTA.replace("month", "1d")));
    spend(&limiter, 2, day(4));
    spend(&limiter, 4, day(6));
    limiter.reload(config(QUOTA));
    spend(&limiter, 8, day(9));
    assert_eq!(
        periods(&limiter, "quota", |period| (period.start(), period.end(), period.used())),
        [(JANUARY, day(5), 3), (day(6), day(7), 4), (day(7), FEBRUARY, 8)]
    );
}

#[test]
fn a_ledger_survives_a_kill_a_rewrite_and_the_removal_of_its_policy() {
    let folder = TempDir::new().unwrap();
    let limiter = on_disk(QUOTA, folder.path());
    for (cost, now) in [(1, JANUARY), (2, JANUARY), (4, FEBRUARY), (8, FEBRUARY)] {
        spend(&limiter, cost, now);
    }
    drop(limiter);
    let other = QUOTA.replace("quota", "other");
    let limiter = on_disk(&other, folder.path());
    sweep(&limiter, MARCH);
    limiter.backend().close().unwrap();
    drop(limiter);
    assert_eq!(used(&on_disk(&other, folder.path())), [3, 12]);
}

#[test]
fn a_period_is_kept_for_as_many_months_as_asked() {
    for (retention, days) in [(Retention::default(), 403), (Retention(1), 31)] {
        let limiter = in_memory(QUOTA).with_retention(retention);
        spend(&limiter, 1, JANUARY);
        sweep(&limiter, FEBRUARY + Millis::DAY.times(days) - Millis(1));
        assert_eq!(used(&limiter), [1]);
        sweep(&limiter, FEBRUARY + Millis::DAY.times(days));
        assert!(used(&limiter).is_empty());
    }
}

/// The policies under which `usage-v1.levee` was written.
const FIXTURE_POLICIES: &str = r#"
    {"name": "quota", "tier": "*", "limit": 100000, "window": "month"},
    {"name": "log", "tier": "*", "limit": 100000, "window": "1h", "algorithm": "sliding_log"},
    {"name": "bucket", "tier": "*", "limit": 100000, "window": "1d", "burst": 0}"#;

fn from_fixture(journal: &[u8]) -> (TempDir, Limiter) {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("usage.levee"), journal).unwrap();
    let limiter = on_disk(FIXTURE_POLICIES, folder.path());
    (folder, limiter)
}

#[test]
fn a_request_brings_the_usage_of_format_1_into_the_ledger_once() {
    let (_folder, limiter) = from_fixture(include_bytes!("fixtures/usage-v1.levee"));
    spend(&limiter, 1, JANUARY);
    spend(&limiter, 1, JANUARY);
    assert_eq!(used(&limiter), [12]);
    assert_eq!(periods(&limiter, "bucket", Period::used), [12]);
}

/// Gives the account this billing day, and a limit of 50.
fn bill_on(limiter: &Limiter, day: u8) {
    let keys = format!(
        r#"{{"keys": [{{"key": "k", "account": "0", "tier": "pro"}}],
            "accounts": {{"0": {{"billing_day": {day}, "limits": {{"quota": 50}}}}}}}}"#
    );
    limiter.set_accounts(Accounts::File(Arc::new(KeyFile::parse(keys.as_bytes()).unwrap())));
}

fn on(month: Timestamp, day: u64) -> Timestamp {
    month + Millis::DAY.times(day - 1)
}

#[test]
fn the_open_period_follows_a_changed_billing_day_even_if_all_is_refused() {
    let limiter = in_memory(&QUOTA.replace("month", "billing_month"));
    bill_on(&limiter, 20);
    spend(&limiter, 50, on(JANUARY, 22));
    bill_on(&limiter, 25);
    assert!(spend(&limiter, 1, on(FEBRUARY, 10)).status.refuses());
    spend(&limiter, 7, on(FEBRUARY, 25));
    assert_eq!(
        periods(&limiter, "quota", |one| (one.start(), one.end(), one.used(), one.limit())),
        [
            (on(JANUARY, 20), on(FEBRUARY, 25), 50, Some(50)),
            (on(FEBRUARY, 25), on(MARCH, 25), 7, Some(50))
        ]
    );
}

#[test]
fn a_period_begins_in_the_month_that_its_time_zone_has() {
    let limiter = in_memory(&QUOTA.replace('}', r#", "time_zone": "Asia/Tokyo"}"#));
    spend(&limiter, 1, FEBRUARY);
    assert_eq!(
        periods(&limiter, "quota", |one| (one.start(), one.month())),
        [(FEBRUARY - Millis::HOUR.times(9), Some((2027, 2)))]
    );
}

#[test]
fn a_token_gives_the_ledger_its_account_s_name() {
    let file = format!(r#"{{"identity": {{"account": "claim:sub"}}, "policies": [{QUOTA}]}}"#);
    let limiter =
        Limiter::new(Config::parse(file.as_bytes()).unwrap(), Store::in_memory(1), "token");
    let account = Account { id: AccountId::of(b"0"), tier: TierId::of(b"pro") };
    let principal = Principal { credential: Credential::Account(account), address: None };
    let mut terms = Terms::default();
    terms.set_name(b"0");
    let call = Call {
        digest: limiter.digest(),
        items: vec![Item { principal, purpose: Purpose::Renew, request: 0, hits: Vec::new() }],
        terms: vec![(0, (&terms).into())],
        ..Call::default()
    };
    limiter.respond(&call, &KeyFile::default().resolve(&call.items), JANUARY).unwrap();
    spend(&limiter, 1, JANUARY);
    assert_eq!(ledger(&limiter, "quota").account_name(), Some("0"));
}

#[test]
fn a_journal_with_ledgers_opens_whole() {
    let (_folder, limiter) = from_fixture(include_bytes!("fixtures/usage-v2-ledgers.levee"));
    assert_eq!(ledger(&limiter, "quota").account_name(), Some("0"));
    assert_eq!(
        periods(&limiter, "quota", |one| (one.month(), one.used(), one.forgiven(), one.overage())),
        [(Some((2027, 1)), 100_015, 10, 5), (Some((2027, 2)), 7, 0, 0)]
    );
}

#[test]
fn money_is_not_added_to_a_count_when_a_policy_changes_its_unit() {
    let folder = TempDir::new().unwrap();
    let counting = on_disk(QUOTA, folder.path());
    spend(&counting, 40, JANUARY);
    drop(counting);

    let policy = QUOTA.replace('}', r#", "cost": {"llm": "money"}}"#);
    let prices = r#"{"*": {"input": 1, "output": 1}}"#;
    let file = format!(r#"{{"prices": {prices}, "policies": [{policy}]}}"#);
    let store = Store::open(folder.path(), 1).unwrap();
    let limiter = Limiter::new(Config::parse(file.as_bytes()).unwrap(), store, "token");
    send(&limiter, Purpose::Charge(Millis::ZERO), 5_000_000, JANUARY);

    let keys = [Ledger::key_of_money("quota", AccountId::of(b"0"))];
    let (_, money) = at_once(limiter.backend().read_ledgers(&keys)).unwrap().remove(0);
    let money: Vec<_> = money.periods(JANUARY).map(|one| (one.used(), one.is_money())).collect();
    assert_eq!((used(&limiter), money), (vec![40], vec![(5_000_000, true)]));
}

#[test]
fn a_reset_does_not_shorten_a_period_that_a_new_billing_day_has_lengthened() {
    let limiter = in_memory(&QUOTA.replace("month", "billing_month"));
    bill_on(&limiter, 20);
    spend(&limiter, 50, on(JANUARY, 22));
    bill_on(&limiter, 25);
    spend(&limiter, 1, on(JANUARY, 23));
    send(&limiter, Purpose::Reset, 0, on(JANUARY, 23));
    assert!(!spend(&limiter, 50, on(JANUARY, 24)).status.refuses());
    assert!(spend(&limiter, 1, on(JANUARY, 26)).status.refuses());
    assert_eq!(
        periods(&limiter, "quota", |one| (one.start(), one.end(), one.used())),
        [(on(JANUARY, 20), on(FEBRUARY, 25), 100)]
    );
}

#[test]
fn a_second_key_does_not_shorten_a_period_that_a_new_billing_day_has_lengthened() {
    let policy = QUOTA.replace("month", "billing_month").replace('}', r#", "key": "api_key"}"#);
    let limiter = in_memory(&policy);
    let spend_with = |key, day| send_with(&limiter, Some([key; 16]), Purpose::Decide, 1, day);
    bill_on(&limiter, 20);
    spend_with(1, on(JANUARY, 22));
    bill_on(&limiter, 25);
    spend_with(1, on(JANUARY, 22));
    spend_with(2, on(JANUARY, 23));
    spend_with(2, on(JANUARY, 26));
    assert_eq!(
        periods(&limiter, "quota", |one| (one.start(), one.end(), one.used())),
        [(on(JANUARY, 20), on(FEBRUARY, 25), 4)]
    );
}

#[test]
fn a_clock_that_reads_just_before_a_reset_does_not_join_two_months() {
    let (limiter, reset_at) = (in_memory(QUOTA), on(JANUARY, 9));
    spend(&limiter, 1, JANUARY);
    send(&limiter, Purpose::Reset, 0, reset_at);
    spend(&limiter, 100, reset_at - Millis(1));
    assert!(!spend(&limiter, 100, FEBRUARY).status.refuses());
    assert_eq!(used(&limiter), [101, 100]);
}

#[test]
fn a_look_leaves_the_limit_of_the_last_request() {
    let billing = QUOTA.replace("month", "billing_month");
    let limiter = in_memory(&billing);
    send(&limiter, Purpose::Charge(Millis::ZERO), 150, on(JANUARY, 22));
    limiter.reload(config(
        &billing.replace("100", "1000").replace('}', r#", "time_zone": "Asia/Tokyo"}"#),
    ));
    send(&limiter, Purpose::Look, 0, on(JANUARY, 23));
    assert_eq!(periods(&limiter, "quota", |one| (one.limit(), one.overage())), [(Some(100), 50)]);
}

#[test]
fn a_refund_reaches_the_bill_of_an_account_that_has_become_unlimited() {
    let limiter = in_memory(QUOTA);
    let receipt = spend(&limiter, 60, JANUARY).receipt.unwrap();
    limiter.reload(config(&QUOTA.replace("100", r#""unlimited""#)));
    send(&limiter, Purpose::Refund(receipt), 15, JANUARY);
    assert_eq!(used(&limiter), [45]);
}

#[test]
fn overage_outlasts_a_time_without_a_limit() {
    let limiter = in_memory(QUOTA);
    send(&limiter, Purpose::Charge(Millis::ZERO), 150, JANUARY);
    limiter.reload(config(&QUOTA.replace("100", r#""unlimited""#)));
    send(&limiter, Purpose::Charge(Millis::ZERO), 300, JANUARY);
    assert_eq!(periods(&limiter, "quota", |one| (one.used(), one.overage())), [(450, 50)]);
}
