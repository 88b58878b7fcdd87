//! The audit log: what it lists, what it leaves out, and how replicas share it.

use std::net::SocketAddr;

use levee_host_test::Request;
use levee_test_support::{Connection, Valkey, admitted, free_address, send, wait_until};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::admin_access::{NamedToken, QUOTA, call, folder_with};
use crate::rig::{Limiter, Ran, checkout};

/// A limiter, and an operator's token for it.
struct Audited {
    limiter: Limiter,
    admin: SocketAddr,
    token: String,
}

impl Audited {
    fn start(name: &str, options: &str) -> Audited {
        let (operator, admin) = (NamedToken::new(name, "operator"), free_address());
        let options =
            format!("--keys keys.json --admin {admin} --admin-tokens tokens.json {options}");
        let limiter = Limiter::start_in(folder_with(&[&operator]), &options);
        Audited { limiter, admin, token: operator.token }
    }

    fn run(&self, arguments: &str) -> Ran {
        self.run_with(arguments, &[])
    }

    /// `more` is for arguments that have spaces.
    fn run_with(&self, arguments: &str, more: &[&str]) -> Ran {
        let mut command =
            self.limiter.folder.command(&format!("{arguments} --admin {}", self.admin));
        Ran::of(command.args(more).env("LEVEE_ADMIN_TOKEN", &self.token))
    }

    fn page(&self, options: &str) -> Value {
        serde_json::from_str(&self.run(&format!("audit --json {options}")).succeeded()).unwrap()
    }

    /// One field of each entry, oldest first.
    fn column(&self, field: &str) -> Vec<String> {
        let page = self.page("");
        let entries = page["entries"].as_array().unwrap().iter().rev();
        entries.map(|entry| entry[field].as_str().unwrap_or("-").into()).collect()
    }

    /// Saves the policy file, and waits until the limiter has applied or rejected it.
    fn save(&self, text: &str) {
        let reports = || {
            let log = self.limiter.process.output();
            log.matches("applied levee.json").count() + log.matches("previous levee.json").count()
        };
        let before = reports();
        self.limiter.folder.write("next.json", text);
        let path = |name| self.limiter.folder.path(name);
        std::fs::rename(path("next.json"), path("levee.json")).unwrap();
        wait_until("the save is noticed", || reports() > before);
    }
}

#[test]
fn a_reset_is_listed_with_its_time_name_and_reason_and_survives_a_kill() {
    let mut audited = Audited::start("olga", "");
    assert_eq!(audited.run("audit").succeeded(), "The audit log is empty.\n");
    let policy = QUOTA.replace("{\"policies", "{\"central\": {\"timeout\": \"10s\"}, \"policies");
    let site = audited.limiter.site(&policy.replace("\"limit", "\"strict\": true, \"limit"), 1);
    assert_eq!(admitted(site.address, 3, &Request::get("/").key("k-free")), 3);
    let before = jiff::Timestamp::now().as_millisecond();
    audited.run_with("reset ann", &["--reason", "a refund & more"]).succeeded();
    let after = jiff::Timestamp::now().as_millisecond();
    audited.run("reset nobody").failed(2, "neither an address nor an account");

    audited.limiter.process.stop(Signal::SIGKILL);
    audited.limiter.start_again();
    let page = audited.page("");
    let at = page["entries"][0]["at"].as_i64().unwrap();
    assert!((before..=after).contains(&at));
    let details = "cleared its usage and penalties; it had used 3 of quota";
    let entry = json!({"at": at, "by": "olga", "action": "reset", "target": "ann", "details": details, "reason": "a refund & more"});
    assert_eq!(page, json!({"total": 1, "entries": [entry]}));
    let time = jiff::Timestamp::from_second(at / 1_000).unwrap();
    assert_eq!(
        audited.run("audit").succeeded(),
        format!("{time}  olga  reset ann\n  {details}\n  Reason: a refund & more\n")
    );
}

#[test]
fn a_reason_stays_text_and_a_long_one_changes_nothing() {
    let audited = Audited::start("olga", "--store memory");
    audited.run_with("reset ann", &["--reason", &"x".repeat(201)]).failed(2, "longer than 200");
    let reason = "evil\u{1b}[2J\u{9b}\u{202e}\" by=\"boss\nlevee: forged";
    audited.run_with("reset ann", &["--reason", reason]).succeeded();
    assert_eq!(audited.column("reason"), [reason]);
    let printed = ["audit", "audit --json"].map(|command| audited.run(command).succeeded());
    let log = audited.limiter.process.output();
    assert_eq!([log.matches("audit: ").count(), log.matches(" by=\"").count()], [1, 1], "{log}");
    for text in printed.into_iter().chain([log]) {
        assert!(text.contains("evil") && !text.contains("\nlevee: forged"), "{text}");
        assert!(!text.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{text}");
    }
}

#[test]
fn a_reload_says_what_changed_and_shows_no_secret() {
    let audited = Audited::start("olga", "--store memory");
    let first = r#"{"exempt": ["10.0.0.0/8", "192.0.2.1"], "response": {"body": "s3cret-1"}, "central": {}, "policies": [
        {"name": "quota", "tier": "free", "limit": 100, "window": "month"},
        {"name": "quota", "tier": "pro", "limit": 1000, "window": "month"},
        {"route": "/login", "limit": 5, "window": "1m"}]}"#;
    let second = r#"{"exempt": ["10.0.0.0/8", "192.0.2.2"], "response": {"body": "s3cret-2"},
        "overrides": {"acme": {"quota": 5000}}, "central": {"timeout": "1s"}, "policies": [
        {"name": "quota", "tier": "free", "limit": 200, "window": "month", "strict": true},
        {"name": "quota", "tier": "pro", "limit": 1000, "window": "month"},
        {"name": "search", "route": ["/find", "/search"], "limit": 9, "window": "2s", "unless": {"header:x-pass": "s3cret-4"}}]}"#;
    audited.save(first);
    audited.save(second);
    audited.save(&second.replace('\n', " // A comment\n\n"));
    audited.save(&second.replace("\"2s\"", "\"s3cret-3\""));
    audited.save(second);
    assert_eq!(audited.column("action"), ["reload", "reload", "rejected", "reload"]);
    assert_eq!(
        audited.column("details")[1..],
        [
            "central.timeout set to 1s; exempt added 192.0.2.2 and removed 192.0.2.1; \
             overrides.acme.quota set to 5000; \
             response changed; removed the policy login-1m; \
             changed the policy quota (free): limit from 100 to 200, strict set to true; \
             added the policy search: limit 9, route [/find, /search], unless set, window 2s",
            "1 fault from line 5, so the previous file stays in force; the limiter's log says more",
            "it is valid again, and changes nothing"
        ]
    );
    assert!(!audited.page("").to_string().contains("s3cret"));
}

#[test]
fn a_reload_shows_prices_and_costs_and_no_value_that_a_body_must_have() {
    let audited = Audited::start("olga", "--store memory");
    let first = r#"{"central": {}, "max_body": "1MB", "prices": {"m": {"input": 2.5, "output": 10}}, "policies": [
        {"name": "spend", "limit": 20, "window": "1d", "cost": {"llm": "money"}},
        {"name": "q", "route": "/q", "when": {"body:pass": "s3cret-1"}, "limit": 90, "window": "1m", "cost": {"graphql": {"max": 30}}}]}"#;
    let changes = [("1MB", "2MB"), ("2.5", "3"), ("30", "40"), ("s3cret-1", "s3cret-2")];
    audited.save(first);
    audited.save(
        &changes.iter().fold(first.into(), |text: String, (old, new)| text.replace(old, new)),
    );
    assert_eq!(
        audited.column("details")[1],
        "max_body from 1MB to 2MB; prices.m.input from 2.5 to 3; \
         changed the policy q: cost.graphql.max from 30 to 40, when changed"
    );
}

#[test]
fn the_log_keeps_its_newest_thousand_entries_and_is_read_in_pages() {
    let audited = Audited::start("olga", "--store memory");
    let mut connection = Connection::open(audited.admin, None);
    for number in 1..=1_005 {
        let reset = call("POST", &format!("/api/reset?name=ann&reason={number}"), &audited.token);
        assert_eq!(connection.send(&reset).status, 200);
    }
    let mut get =
        |query| connection.send(&call("GET", &format!("/api/audit?{query}"), &audited.token));
    let oldest: Value = serde_json::from_str(&get("offset=999&limit=5").body).unwrap();
    assert_eq!((&oldest["total"], &oldest["entries"][0]["reason"]), (&json!(1_000), &json!("6")));
    assert_eq!(get("limit=many").status, 400);
    let printed = audited.run("audit --limit 2").succeeded();
    assert!(printed.contains("Reason: 1005") && printed.contains("newest 2 of 1000"), "{printed}");
}

#[test]
fn replicas_share_one_log_in_which_each_save_appears_once() {
    let page = std::fs::read_to_string(checkout().join("docs/redis.md")).unwrap();
    let user = page.lines().find_map(|line| line.strip_prefix("ACL SETUSER ")).unwrap();
    let valkey = Valkey::start(&format!("user {user}"));
    let store = format!("--store redis://levee:PASSWORD@{}", valkey.address);
    let mut replicas = ["olga", "omar"].map(|name| Audited::start(name, &store));
    let limit = |limit: &str| QUOTA.replace("100", limit);
    for text in [limit("200"), limit("100"), limit("200"), "{".into()] {
        std::thread::scope(|scope| {
            for replica in &replicas {
                scope.spawn(|| replica.save(&text));
            }
        });
    }
    // One replica can be several saves behind another.
    for replica in &replicas {
        replica.save(&limit("300"));
        replica.save(&limit("400"));
        replica.page("");
    }
    let details = replicas[0].column("details");
    let changes =
        details.iter().map(|text| text.split_once("limit from ").map(|(_, change)| change));
    assert_eq!(
        changes.map(|change| change.unwrap_or("rejected")).collect::<Vec<_>>(),
        ["100 to 200", "200 to 100", "100 to 200", "rejected", "200 to 300", "300 to 400"]
    );

    std::thread::scope(|scope| {
        for Audited { admin, token, .. } in &replicas {
            let reset = call("POST", "/api/reset?name=ann", token);
            scope.spawn(move || (0..10).for_each(|_| assert_eq!(send(*admin, &reset).status, 200)));
        }
    });
    replicas[1].limiter.process.stop(Signal::SIGKILL);
    replicas[1].limiter.start_again();
    assert_eq!(replicas[0].page(""), replicas[1].page(""));
    let names = replicas[1].column("by");
    let count = |name| names.iter().filter(|by| *by == name).count();
    assert_eq!(["file", "olga", "omar"].map(count), [6, 10, 10]);
}

#[test]
fn a_reload_while_the_store_is_away_is_stored_once_it_is_back() {
    let mut valkey = Valkey::start("");
    let store = format!("--store {}", valkey.url());
    let mut replicas = ["olga", "omar"].map(|name| Audited::start(name, &store));
    valkey.kill();
    replicas[0].save(&QUOTA.replace("100", "200"));
    replicas[0].limiter.process.wait_for("its new entries wait in memory", 1);
    replicas[1].run("audit").failed(2, "cannot read the audit log");
    valkey.start_again();
    wait_until("the other replica lists it", || {
        replicas[1].run("audit").out.contains("limit from 100 to 200")
    });
    assert_eq!(replicas[0].column("action"), ["reload"]);
}

#[test]
fn each_live_rule_is_listed_and_a_refused_one_is_not() {
    let audited = Audited::start("olga", "--store memory");
    audited.run("block 203.0.113.0/24 --for 1h --reason scraper").succeeded();
    audited.run("block 198.51.100.7 --for 1h --limit 30/1m").succeeded();
    assert_eq!(audited.run("block 0.0.0.0/0 --for 1h").status, 2);
    audited.run("unblock 203.0.113.0/24 --reason mistake").succeeded();
    let added = audited.run("override acme quota 2x --for 2d --reason launch --json").succeeded();
    let added: Value = serde_json::from_str(&added).unwrap();
    let id = added["rules"][0]["id"].as_str().unwrap();
    audited.run(&format!("rules remove {id} --reason over")).succeeded();

    assert_eq!(audited.column("action"), ["block", "throttle", "unblock", "override", "remove"]);
    assert_eq!(
        audited.column("target"),
        ["203.0.113.0/24", "198.51.100.7", "203.0.113.0/24", "acme", "acme"]
    );
    assert_eq!(audited.column("reason"), ["scraper", "-", "mistake", "launch", "over"]);
    assert_eq!(audited.column("by"), ["olga"; 5]);
    assert_eq!(audited.column("details")[1], "30/1m for 1h");
    assert_eq!(audited.limiter.process.output().matches("audit: ").count(), 5);
}
