//! `levee export usage`, an account's history and counters, and how ledgers get from store to store.

use std::io::{Read, Write};
use std::net::TcpStream;

use levee::account::{Account, AccountId, TierId};
use levee::wire::{CounterResult, Credential, Failure, Hit, Item, Principal, Purpose};
use levee::{Config, Millis};
use levee_host_test::Request;
use levee_test_support::{Valkey, admitted, free_address, send, wait_until};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::admin::{ADMIN_TOKEN, Watched};
use crate::rig::{Folder, Limiter, Site};

const POLICIES: &str = r#"{"central": {"timeout": "10s"}, "policies": [
    {"name": "quota", "route": "/api", "tier": "*", "limit": 50, "window": "month"},
    {"name": "large", "route": "/large", "tier": "*", "limit": 8000, "window": "month", "strict": true},
    {"name": "keys", "route": "/keys", "tier": "*", "key": "api_key", "limit": 3, "window": "month"},
    {"name": "here", "route": "/here", "tier": "*", "scope": "proxy", "limit": 1, "window": "month"}]}"#;
const QUOTA: usize = 0;
const LARGE: usize = 1;
const KEYS: &str = r#"{"keys": [{"key": "secret-1", "account": "acme", "tier": "pro"},
    {"key": "secret-2", "account": "acme", "tier": "pro"}, {"key": "k", "account": "=SUM(A1), \"x\"", "tier": "pro"}]}"#;
const HEADER: &str = "account,policy,period_start,period_end,used,limit,overage,forgiven,is_money";
/// The permissions that 0.1.0 documents.
const OLD_ACL: &str =
    "~levee:* +get +getrange +set +time +evalsha +script|load +cluster|slots +asking +select +info";

fn start_on(policies: &str, store: &str) -> Watched {
    let folder = Folder::with(&[("levee.json", policies), ("keys.json", KEYS)]);
    let admin = free_address();
    let options = format!("--keys keys.json --admin {admin} --store {store}");
    let limiter = Limiter::start_with(folder, &options, &[("LEVEE_ADMIN_TOKEN", ADMIN_TOKEN)]);
    Watched { limiter, admin }
}

fn start(store: &str) -> Watched {
    start_on(POLICIES, store)
}

fn item(account: &str, policies: &[usize], purpose: Purpose, cost: u64) -> Item {
    let account = Account { id: AccountId::of(account.as_bytes()), tier: TierId::of(b"pro") };
    Item {
        principal: Principal { credential: Credential::Account(account), address: None },
        purpose,
        request: 0,
        hits: policies
            .iter()
            .map(|policy| Hit { cost, ..Hit::without_cost(*policy, None) })
            .collect(),
    }
}

/// Each item's counters.
fn call(watched: &Watched, items: Vec<Item>) -> Vec<Vec<CounterResult>> {
    let results = crate::serve::ask(watched.limiter.address, &[], |call| {
        call.digest = Config::parse(POLICIES.as_bytes()).unwrap().digest;
        (call.file, call.items) = (None, items);
    });
    results.into_iter().map(|result| result.unwrap().counters).collect()
}

fn spend(watched: &Watched, account: &str, cost: u64) {
    call(watched, vec![item(account, &[QUOTA], Purpose::Decide, cost)]);
}

/// The month of the instant that lies this long ago.
fn month(ago: Millis) -> String {
    let instant = jiff::Timestamp::now() - std::time::Duration::from_millis(ago.0);
    instant.to_string()[..7].into()
}

fn export(watched: &Watched, month: &str) -> Vec<Value> {
    let command = format!("export usage --period {month} --format json");
    serde_json::from_str(&watched.run(&command).succeeded()).unwrap()
}

/// Each row's account, policy and used units, sorted.
fn used_in(watched: &Watched, month: &str) -> Vec<String> {
    let text = |row: &Value, field| row[field].as_str().unwrap().to_owned();
    let line = |row| format!("{} {} {}", text(row, "account"), text(row, "policy"), row["used"]);
    let rows = export(watched, month);
    let mut lines: Vec<String> = rows.iter().map(line).collect();
    lines.sort();
    lines
}

fn used(watched: &Watched) -> Vec<String> {
    used_in(watched, &month(Millis::ZERO))
}

#[test]
fn an_export_and_a_look_up_have_open_and_closed_periods() {
    let valkey = Valkey::start("");
    for store in ["usage".into(), valkey.url()] {
        let (watched, ago) = (start(&store), Millis::DAY.times(40));
        spend(&watched, "acme", 7);
        spend(&watched, "acme", 44);
        call(&watched, vec![item("acme", &[QUOTA], Purpose::Charge(ago), 60)]);
        call(&watched, vec![item("=SUM(A1), \"x\"", &[QUOTA], Purpose::Charge(ago), 2)]);
        assert_eq!(used(&watched), ["acme quota 7"]);

        let csv = watched.run(&format!("export usage --period {}", month(ago))).succeeded();
        let start = format!("{}-01T00:00:00Z", month(ago));
        let end = export(&watched, &month(ago))[0]["period_end"].as_str().unwrap().to_owned();
        assert!(end > start && end.ends_with("-01T00:00:00Z"));
        let mut lines: Vec<&str> = csv.lines().collect();
        lines[1..].sort();
        assert_eq!(
            lines,
            [
                HEADER,
                &format!(r#""'=SUM(A1), ""x""",quota,{start},{end},2,50,0,0,false"#),
                &format!("acme,quota,{start},{end},60,50,10,0,false")
            ]
        );
        assert_eq!(watched.run("export usage --period 1999-01").succeeded().trim_end(), HEADER);
        assert!(export(&watched, "1999-01").is_empty());

        let history = &watched.json("usage acme")["history"];
        assert_eq!([&history[0]["used"], &history[1]["used"]], [7, 60]);
        assert!(
            watched.run("usage acme").succeeded().contains(&format!("{}-01 00:00", month(ago)))
        );
    }
}

#[test]
fn an_export_needs_a_token_a_month_and_a_format() {
    let watched = start("memory");
    let status = |path: &str| {
        let request = Request::get(path).header("authorization", format!("Bearer {ADMIN_TOKEN}"));
        send(watched.admin, &request).status
    };
    assert_eq!(send(watched.admin, &Request::get("/api/export?period=2027-01")).status, 401);
    assert_eq!(["/api/export", "/api/export?period=2027-01&format=xml"].map(status), [400; 2]);
    watched.run("export usage --period 2027-13").failed(2, "a year and a month, such as 2027-01");
}

#[test]
fn replicas_that_race_on_a_cluster_record_each_admitted_request_once() {
    let nodes = Valkey::cluster();
    let replicas = [0, 1].map(|index| start(&nodes[index].url()));
    let race = |watched: &Watched| {
        let both = item("acme", &[QUOTA, LARGE], Purpose::Decide, 1);
        let mut admitted = 0;
        for _ in 0..25 {
            let results =
                call(watched, vec![both.clone(), item("acme", &[LARGE], Purpose::Decide, 10)]);
            admitted += usize::from(results[0].iter().all(|counter| !counter.status.refuses()));
        }
        admitted
    };
    let admitted: usize = std::thread::scope(|threads| {
        let racers =
            [0, 1, 0, 1].map(|index| &replicas[index]).map(|one| threads.spawn(|| race(one)));
        racers.map(|racer| racer.join().unwrap()).iter().sum()
    });
    let expected = [format!("acme large {}", 1_000 + admitted), format!("acme quota {admitted}")];
    wait_until("the refunds of refused requests are in", || used(&replicas[0]) == expected);
    assert!((45..=50).contains(&admitted));
}

fn fill(watched: &Watched, accounts: usize) {
    for first in (0..accounts).step_by(1_000) {
        let one = |number: usize| item(&number.to_string(), &[QUOTA], Purpose::Decide, 1);
        call(watched, (first..first + 1_000).map(one).collect());
    }
}

#[test]
fn each_of_many_accounts_has_one_row() {
    let nodes = Valkey::cluster();
    for store in ["memory".into(), nodes[0].url()] {
        let watched = start(&store);
        fill(&watched, 3_000);
        let mut rows = used(&watched);
        assert_eq!(rows.len(), 3_000);
        rows.dedup();
        assert_eq!(rows.len(), 3_000);
    }
}

#[test]
fn an_export_that_the_store_fails_midway_is_broken_off_and_writes_nothing() {
    let valkey = Valkey::start("");
    let watched = start(&valkey.url());
    fill(&watched, 3_000);
    assert_eq!(used(&watched).len(), 3_000);
    // The ledger that a scan comes to last.
    let scan = "SCAN 0 MATCH levee:1:ledger1:* COUNT 100000";
    let (_, names): (u64, Vec<String>) = valkey.ask(scan);
    valkey.ask::<()>(&format!("SET {} damaged", names.last().unwrap()));

    let period = month(Millis::ZERO);
    let ran = watched.run(&format!("export usage --period {period} --output bill.csv"));
    ran.failed(2, "the export broke off");
    assert!(!watched.limiter.folder.path("bill.csv").exists());
    assert!(watched.limiter.process.output().contains("cannot read"));

    let (mut stream, mut response) = (TcpStream::connect(watched.admin).unwrap(), String::new());
    let head = format!("host: localhost\r\nauthorization: Bearer {ADMIN_TOKEN}\r\n\r\n");
    write!(stream, "GET /api/export?period={period} HTTP/1.1\r\n{head}").unwrap();
    stream.read_to_string(&mut response).unwrap();
    assert!(response.contains("chunked") && !response.ends_with("\r\n0\r\n\r\n"));
}

#[test]
fn the_keys_of_an_account_are_seen_and_reset_without_being_shown() {
    let valkey = Valkey::start("");
    for store in ["usage".into(), valkey.url()] {
        let watched = start(&store);
        let site = watched.limiter.site(POLICIES, 1);
        let ask = |times, path, key| admitted(site.address, times, &Request::get(path).key(key));
        assert_eq!([ask(5, "/keys", "secret-1"), ask(2, "/keys", "secret-2")], [3, 2]);
        assert_eq!(ask(4, "/api", "secret-1"), 4);

        let found = watched.json("usage acme");
        let counters = found["counters"].as_array().unwrap().iter();
        let mut counted: Vec<u64> = counters.map(|line| line["used"].as_u64().unwrap()).collect();
        counted.sort();
        assert_eq!((counted, &found["limits"][2]["used"]), (vec![2, 3], &json!(5)));
        let printed = watched.run("usage acme").succeeded();
        assert!(
            printed.contains("api_key (") && !(printed + &found.to_string()).contains("secret")
        );

        watched.run("reset acme --policy nothing").failed(2, "no policy of that name");
        watched.run("reset acme --policy here").failed(2, "each proxy counts that policy itself");
        let after = watched.json("reset acme --policy keys");
        assert_eq!([&after["counters"], &after["not_reset"]], [&json!([]); 2]);
        assert_eq!(after["limits"][QUOTA]["used"], 4);
        wait_until("the proxy asks again", || ask(1, "/keys", "secret-1") == 1);
        assert_eq!(used(&watched), ["acme keys 6", "acme quota 4"]);

        let after = watched.json("reset acme");
        assert_eq!((&after["counters"], &after["limits"][QUOTA]["used"]), (&json!([]), &json!(0)));
        assert_eq!(used(&watched), ["acme keys 6", "acme quota 4"]);
    }
}

#[test]
fn ledgers_are_copied_between_stores_once_and_outlast_their_policy() {
    let (nodes, folder) = (Valkey::cluster(), Folder::with(&[]));
    let [old, new] = ["old", "new"].map(|name| folder.path(name).display().to_string());
    let (watched, ago) = (start(&old), Millis::DAY.times(40));
    spend(&watched, "acme", 7);
    call(&watched, vec![item("acme", &[QUOTA], Purpose::Charge(ago), 9)]);
    drop(watched);

    for (from, to, count) in [(&old, &nodes[0].url(), 8), (&nodes[1].url(), &new, 9)] {
        let copy = || folder.levee(&format!("copy --from {from} --to {to}")).succeeded();
        assert!(copy().contains("Copied 1 ledger"));
        assert!(!copy().contains("ledger"));
        let mut watched = start(to);
        spend(&watched, "acme", 1);
        assert_eq!(used(&watched), [format!("acme quota {count}")]);
        watched.limiter.process.stop(Signal::SIGTERM);
    }
    let watched = start_on(&POLICIES.replace("quota", "renamed"), &new);
    assert_eq!(used_in(&watched, &month(ago)), ["acme quota 9"]);
}

/// Stores a counter of `quota` as 0.1.0 does: the meter of `redis-v1.txt`, with other numbers.
fn store_as_first_release(valkey: &Valkey, account: &str, amount: u64) -> String {
    let fixture = include_str!("../../../central/tests/fixtures/redis-v1.txt");
    let (_, meter) = fixture.lines().next().unwrap().split_once(' ').unwrap();
    let policy = Config::parse(POLICIES.as_bytes()).unwrap().policies.remove(QUOTA);
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let subject = hex(&AccountId::of(account.as_bytes()).0);
    let now = levee::Timestamp(jiff::Timestamp::now().as_millisecond() as u64);
    let end = policy.rule().unwrap().window.around(now).end;
    // The format, the stamp, the epoch and the tags of a meter take twelve bytes.
    let value = [
        &meter[..24],
        &hex(&policy.identity.to_le_bytes()),
        &subject,
        &hex(&levee::wire::encode(&[], &(now.0, amount, end.0))),
        "00",
    ];
    let name = format!("levee:1:{:016x}{subject}", policy.identity);
    let script = "redis.call('SET',KEYS[1],(ARGV[1]:gsub('..',function(x)return(string.char(tonumber(x,16)))end)))";
    valkey.ask::<()>(&format!("EVAL {script} 1 {name} {}", value.concat()));
    name
}

#[test]
fn usage_of_redis_format_1_is_exported_after_its_counter_is_gone_also_under_the_old_acl() {
    for may_scan in [true, false] {
        let valkey = Valkey::start("");
        let extra = if may_scan { " +scan" } else { "" };
        valkey.ask::<()>(&format!("ACL SETUSER levee on >word {OLD_ACL}{extra}"));
        let counter = store_as_first_release(&valkey, "acme", 42);
        let watched = start(&format!("redis://levee:word@{}", valkey.address));
        wait_until("the idle account has a ledger", || {
            !valkey.ask::<Vec<String>>("KEYS *:ledger1:*").is_empty()
        });
        valkey.ask::<()>(&format!("DEL {counter}"));
        if !may_scan {
            watched.run("export usage --period 2027-01").failed(2, "add +scan to its ACL");
            valkey.ask::<()>("ACL SETUSER levee +scan");
        }
        assert_eq!(used(&watched), ["acme quota 42"]);
    }
}

#[test]
fn what_a_replica_of_the_first_release_charges_meanwhile_is_recorded_once() {
    let valkey = Valkey::start("");
    store_as_first_release(&valkey, "acme", 20);
    let watched = start(&valkey.url());
    spend(&watched, "acme", 1);
    assert_eq!(used(&watched), ["acme quota 21"]);
    store_as_first_release(&valkey, "acme", 30);
    spend(&watched, "acme", 1);
    spend(&watched, "acme", 1);
    assert_eq!(used(&watched), ["acme quota 32"]);
}

#[test]
fn usage_of_journal_version_1_is_exported_though_its_account_sends_nothing_more() {
    let policies = r#"{"identity": {"account": "claim:sub"}, "policies": [
        {"name": "quota", "tier": "*", "limit": 100000, "window": "month"},
        {"name": "bucket", "tier": "*", "limit": 100000, "window": "1d", "burst": 0}]}"#;
    let folder = Folder::with(&[]);
    folder.write("usage.levee", include_bytes!("../../../central/tests/fixtures/usage-v1.levee"));
    let account = levee_central::usage::UsageRow::nameless(AccountId::of(b"0"));
    // The bucket has long been full again, so only its stored state tells what it was charged.
    for _ in 0..2 {
        let store = format!("{} --history-months 1200", folder.path("").display());
        let rows = used_in(&start_on(policies, &store), "2027-01");
        let own: Vec<&str> = rows.iter().filter_map(|row| row.strip_prefix(&account)).collect();
        assert_eq!(own, [" bucket 10", " quota 10"]);
    }
}

#[test]
fn an_unlimited_plan_is_exported_behind_either_filter() {
    let policies = POLICIES.replace(r#""limit": 50,"#, r#""limit": "unlimited","#);
    let (valkey, rls) = (Valkey::start(""), free_address());
    let watched = start_on(&policies, &format!("{} --rls {rls}", valkey.url()));
    let over_rls = Site::exported_with(&format!("--rls {rls}"), &policies, 1, |yaml, _| yaml);
    for site in [&watched.limiter.site(&policies, 1), &over_rls] {
        let before = export(&watched, &month(Millis::ZERO))
            .pop()
            .map_or(0, |row| row["used"].as_u64().unwrap());
        assert_eq!(admitted(site.address, 60, &Request::get("/api").key("secret-1")), 60);
        wait_until("all is recorded", || used(&watched) == [format!("acme quota {}", before + 60)]);
    }
    assert_eq!(export(&watched, &month(Millis::ZERO))[0]["limit"], Value::Null);
}

#[test]
fn usage_that_is_reported_while_valkey_stalls_is_billed_once() {
    let valkey = Valkey::start("");
    let watched = start(&valkey.url());
    spend(&watched, "acme", 7);
    assert_eq!(used(&watched), ["acme quota 7"]);
    // Reads still work, so the swap is sent and gets no reply.
    valkey.ask::<()>("CLIENT PAUSE 60000 WRITE");
    let report = item("acme", &[QUOTA], Purpose::Charge(Millis::ZERO), 20);
    wait_until("the report is unconfirmed", || {
        let results = crate::serve::ask(watched.limiter.address, &[], |call| {
            call.digest = Config::parse(POLICIES.as_bytes()).unwrap().digest;
            (call.file, call.items, call.timeout) = (None, vec![report.clone()], Millis(5_000));
        });
        results[0].as_ref().err() == Some(&Failure::Unconfirmed)
    });
    valkey.ask::<()>("CLIENT UNPAUSE");
    let command = format!("export usage --period {}", month(Millis::ZERO));
    wait_until("the export works", || watched.run(&command).status == 0);
    assert_eq!(used(&watched), ["acme quota 27"]);
}
