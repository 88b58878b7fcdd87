//! What the commands say of limits in money.

use levee::account::{Account, AccountId, TierId};
use levee::wire::{self, Credential};
use levee::{Config, Millis};
use levee_test_support::{Valkey, free_address, wait_until};
use serde_json::Value;

use crate::rig::{Folder, KEYS, Limiter, Ran};

const ADMIN_TOKEN: &str = "for-operators";
const POLICY: &str = r#"{"prices": {"*": {"input": 2.5, "output": 10}}, "policies": [
    {"name": "spend", "tier": "*", "cost": {"llm": "money"}, "limit": 5000.5, "window": "366d"},
    {"name": "pace", "cost": {"llm": "money"}, "limit": 0.125, "burst": 2, "window": "1m"}]}"#;

#[track_caller]
fn assert_shows(printed: &str, expected: &[&str]) {
    assert!(expected.iter().all(|text| printed.contains(text)), "{printed}");
}

#[test]
fn descriptions_of_a_file_are_in_the_currency() {
    let line = r#"{"time": 1798761600, "ip": "192.0.2.1", "body": {}, "response_body": {}}"#;
    let folder = Folder::with(&[("levee.json", POLICY), ("access.log", line)]);
    let checked = folder.levee("check levee.json").succeeded();
    assert_shows(&checked, &["worth 5000.50 ", "worth 0.125 ", "2.125 at once"]);
    let limits = ["5000.50 per 366d", "0.125 per 1m, burst 2.00"];
    assert_shows(&folder.levee("export limits --config levee.json").succeeded(), &limits);
    folder.levee("replay --config levee.json --report report.html access.log").succeeded();
    assert_shows(&std::fs::read_to_string(folder.path("report.html")).unwrap(), &limits);
}

#[test]
fn operators_read_and_write_money_in_the_currency_on_every_replica() {
    let valkey = Valkey::start("");
    let [(charged, _), (watched, admin)] = [(); 2].map(|()| {
        let folder = Folder::with(&[("levee.json", POLICY), ("keys.json", KEYS)]);
        let admin = free_address();
        let options = format!("--keys keys.json --admin {admin} --store {}", valkey.url());
        (Limiter::start_with(folder, &options, &[("LEVEE_ADMIN_TOKEN", ADMIN_TOKEN)]), admin)
    });
    let run = |arguments: &str| {
        let mut command = watched.folder.command(&format!("{arguments} --admin {admin}"));
        Ran::of(command.env("LEVEE_ADMIN_TOKEN", ADMIN_TOKEN))
    };
    let usage = || run("usage acme").succeeded();

    let results = crate::serve::ask(charged.address, &["k-pro"], |call| {
        call.digest = Config::parse(POLICY.as_bytes()).unwrap().digest;
        (call.file, call.grace) = (None, wire::GRACE);
        let (item, id) = (&mut call.items[0], AccountId::of(b"acme"));
        item.principal.credential = Credential::Account(Account { id, tier: TierId::of(b"pro") });
        item.purpose = wire::Purpose::Charge(Millis::ZERO);
        item.hits.truncate(1);
        item.hits[0].cost = 4_500_000_125;
    });
    assert!(results[0].is_ok());
    assert_shows(&usage(), &["5000.50 per 366d", "4500.000125", "500.499875"]);
    let json: Value = serde_json::from_str(&run("usage acme --json").succeeded()).unwrap();
    assert_eq!(json["limits"][0]["used"], 4_500.000_125);
    wait_until("the other replica lists the account", || {
        run("top").succeeded().contains("500.499875 of 5000.50")
    });

    assert_shows(&run("override acme spend 12000.75").succeeded(), &["12000.75"]);
    assert_shows(&usage(), &["12000.75 per 366d", "7500.749875"]);
    assert_shows(&run("rules").succeeded(), &["12000.75"]);
    run("override acme spend $5").failed(2, "an amount of money");
    run("override acme spend 1000000001").failed(2, "at most 1000000000.00");
    run("reset acme").succeeded();
    let audited = ["spend to 12000.75", "it had used 4500.000125 of spend"];
    assert_shows(&run("audit").succeeded(), &audited);

    // The override was in money, so it says nothing of a limit in requests.
    let in_requests =
        r#"{"policies": [{"name": "spend", "tier": "*", "limit": 7, "window": "366d"}]}"#;
    watched.folder.write("levee.json", in_requests);
    wait_until("the new file holds", || usage().contains(" 7 per 366d"));
    run("override acme spend 1000000000000000").succeeded();
    assert_shows(&usage(), &["1000000000000000 per 366d"]);
    run("override acme spend 1000000000000001").failed(2, "at most 1000000000000000");
}
