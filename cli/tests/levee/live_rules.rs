//! `block`, `unblock`, `override` and `rules`, on real limiters, stores and proxies.

use std::net::SocketAddr;
use std::time::Duration;

use levee::wire::live::{RULES_PATH, RulesQuestion, RulesResponse};
use levee::wire::rls::messages::OK;
use levee::{Config, wire};
use levee_host_test::Request;
use levee_test_support::{
    Connection, Process, TOKEN, Valkey, admitted, free_address, is_closed_at_accept, wait_until,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::rig::{Folder, KEYS, Limiter, Ran, Site};
use crate::rls::{call, descriptor, shop};

const ADMIN_TOKEN: &str = "for-operators";
const POLICY: &str = r#"{"central": {"timeout": "10s", "domain": "shop"},
    "client_ip": {"trusted_proxies": "10.1.0.0/16"}, "exempt": "127.0.0.9", "deny": "198.51.100.0/24",
    "policies": [
    {"name": "login", "route": "/login", "scope": "central", "limit": 2, "window": "366d", "penalty": "1h"},
    {"name": "rate", "route": "/rate", "tier": "*", "limit": 1, "window": "1h", "algorithm": "sliding_log", "penalty": "1h"},
    {"name": "quota", "route": "/api", "tier": "*", "limit": 2, "window": "366d", "penalty": "1h"}]}"#;
/// What 0.1.0's manual gives Levee's user, with what `levee copy` needs.
const ACL: &str = "user levee on >secret ~levee:* +get +getrange +set +time +evalsha +script|load +cluster|slots +asking +select +info +scan";

struct Operated {
    limiter: Limiter,
    admin: SocketAddr,
    rls: SocketAddr,
    arguments: String,
}

impl Operated {
    fn start(policy: &str, store: &str) -> Operated {
        let folder = Folder::with(&[("levee.json", policy), ("keys.json", KEYS)]);
        let (admin, rls) = (free_address(), free_address());
        let options = format!("--keys keys.json --admin {admin} --rls {rls} --store {store}");
        let limiter = Limiter::start_with(folder, &options, &[("LEVEE_ADMIN_TOKEN", ADMIN_TOKEN)]);
        let arguments = format!("serve --config levee.json --listen {} {options}", limiter.address);
        Operated { limiter, admin, rls, arguments }
    }

    fn kill(&mut self) {
        self.limiter.process.stop(Signal::SIGKILL);
    }

    fn start_again(&mut self) {
        let mut command = self.limiter.folder.command(&self.arguments);
        command.env("LEVEE_TOKEN", TOKEN).env("LEVEE_ADMIN_TOKEN", ADMIN_TOKEN);
        self.limiter.process = Process::start(&mut command);
        self.limiter.process.wait_for("listening on", 1);
    }

    fn run(&self, arguments: &str) -> Ran {
        let mut command =
            self.limiter.folder.command(&format!("{arguments} --admin {}", self.admin));
        Ran::of(command.env("LEVEE_ADMIN_TOKEN", ADMIN_TOKEN))
    }

    #[track_caller]
    fn prints(&self, arguments: &str, expected: &str) {
        let printed = self.run(arguments).succeeded();
        assert!(printed.contains(expected), "{printed}");
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json")).succeeded()).unwrap()
    }

    /// Each rule's kind and target, sorted.
    fn rules(&self) -> Vec<String> {
        let text = |rule: &Value| format!("{} {}", rule["kind"], rule["target"]).replace('"', "");
        let page = self.json("rules");
        let mut rules: Vec<_> = page["rules"].as_array().unwrap().iter().map(text).collect();
        rules.sort();
        rules
    }

    /// Asks as a proxy with this version does. The error is the response's status.
    fn poll(&self, version: u64) -> Result<RulesResponse, u16> {
        let digest = Config::parse(POLICY.as_bytes()).unwrap().digest;
        let question =
            RulesQuestion { proxy: 1, name: "edge".into(), digest, version, is_transient: false };
        let request =
            Request::new("POST", RULES_PATH).header("authorization", format!("Bearer {TOKEN}"));
        let (response, body) = Connection::open(self.limiter.address, None)
            .exchange(&request, &wire::encode(&[], &question));
        let body = body.strip_prefix(wire::RESPONSE_MARK).ok_or(response.status)?;
        Ok(wire::decode(body).unwrap())
    }

    /// The version and the number of the rules that a new proxy gets.
    fn served(&self) -> Result<(u64, usize), u16> {
        Ok(match self.poll(0)? {
            RulesResponse::Unchanged => (0, 0),
            RulesResponse::Changed(set) => (set.version, set.rules.len()),
        })
    }

    /// How many of `times` requests over RLS are admitted.
    fn admitted(&self, times: usize, address: &str, path: &str, more: &[(&str, &str)]) -> usize {
        let entries = [&[("remote_address", address), ("path", path)], more].concat();
        let ask = || call(self.rls, TOKEN, shop(1, &[descriptor(&entries)])).unwrap();
        (0..times).filter(|_| ask().overall_code == OK).count()
    }
}

const ANN: &[(&str, &str)] = &[("api_key", "k-free")];

#[test]
fn rules_are_listed_replaced_removed_and_audited_and_survive_a_crash() {
    let mut limiter = Operated::start(POLICY, "store");
    limiter.prints("rules", "There are no live rules.");
    limiter.prints("block 203.0.113.7 acme --reason flood", "Added 2 live rules for 1h.");
    limiter.prints("block 2001:db8::1 --for 2d", "stands for its /64");
    limiter.prints("block 203.0.113.7 --limit 30/m", "It replaces the block");
    limiter.prints("block 192.0.2.1 --dry-run", "Nothing was changed.");
    limiter.prints("block --when api_key=k-pro --when header:X-Kind=a", "api_key#");
    let added = limiter.json("override ann quota 1.5x --reason launch");
    let rule = &added["rules"][0];
    let fields = ["kind", "target", "policy", "limit", "by", "reason"].map(|field| &rule[field]);
    assert_eq!(json!(fields), json!(["override", "ann", "quota", "1.5x", "admin", "launch"]));
    assert_eq!(limiter.json("usage ann")["rules"], added["rules"]);
    assert_eq!(limiter.json("usage 2001:db8::2")["access"], "denied");
    assert_eq!(limiter.json("rules --target 203.0.113.7")["rules"][0]["limit"], "30/1m");

    let before = (limiter.json("rules"), limiter.served());
    limiter.kill();
    limiter.start_again();
    assert_eq!((limiter.json("rules"), limiter.served()), before);
    assert!(matches!(limiter.poll(before.1.unwrap().0), Ok(RulesResponse::Unchanged)));

    let remove = format!("rules remove {}", rule["id"].as_str().unwrap());
    limiter.prints(&remove, "Removed the rule.");
    limiter.run(&remove).failed(2, "there is no live rule");
    limiter.prints("unblock 203.0.113.0/24 acme", "Removed 2 live rules.");
    assert_eq!(limiter.rules()[0], "block 2001:db8::/64");
    assert_eq!(limiter.rules().len(), 2);
    let audit = limiter.json("audit");
    let actions: Vec<_> =
        audit["entries"].as_array().unwrap().iter().map(|e| &e["action"]).collect();
    assert_eq!(
        json!(actions),
        json!(["unblock", "remove", "override", "block", "throttle", "block", "block"])
    );
    assert!(!format!("{audit}{:?}", limiter.rules()).contains("k-pro"));
}

#[test]
fn the_audit_log_names_each_of_several_targets() {
    let limiter = Operated::start(POLICY, "memory");
    let targets = ["192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4", "acme"];
    for command in ["block", "unblock"] {
        limiter.run(&format!("{command} {}", targets.join(" "))).succeeded();
        let entry = limiter.json("audit")["entries"][0].to_string();
        assert!(targets.iter().all(|target| entry.contains(target)), "{entry}");
    }
}

#[test]
fn slips_are_refused_with_their_cause_and_change_nothing() {
    let limiter = Operated::start(POLICY, "memory");
    for (arguments, message) in [
        ("block 203.0.113", "is not an address"),
        ("block 203.0.113.256", "is not an address"),
        ("block 2001:db8:::1", "is not an address"),
        ("block 203.0.113.7/24", "could mean the network"),
        (
            "block 203.0.113.7 acmee",
            "target number 2: that is neither an address nor an account in the keys file; did you mean \"acme\"?",
        ),
        ("block --when account=acmee", "did you mean \"acme\"?"),
        ("block k-pro", "that is an API key; name its account, \"acme\""),
        ("block acme --for 60", "needs a unit"),
        ("block acme --for 91d", "from 1s to 90d"),
        ("block acme --limit 30", "such as 30/1m"),
        ("block --when user-agent", "PART=VALUE"),
        ("block --when heder:a=b", "the part"),
        ("block acme --when header:a=b", "not both"),
        ("override acme quotas 2x", "did you mean \"quota\"?"),
        ("override acme login 2x", "can never take effect"),
        ("override acme quota lots", "a multiple such as 2x"),
        ("override 203.0.113.7 quota 5", "only an account"),
        ("rules remove 203.0.113.7", "eight hexadecimal digits"),
    ] {
        limiter.run(arguments).failed(2, message);
    }
    for (arguments, message) in [
        ("10.1.2.3", "trusted_proxies"),
        ("10.0.0.0/15", "trusted_proxies"),
        ("--when ip=10.1.2.3", "trusted_proxies"),
        ("64.0.0.0/8", "very many clients"),
        ("64.0.0.0/9 65.0.0.0/9", "very many clients"),
        ("::/0", "very many clients"),
        ("--when header:x-any=*", "nearly every request"),
        ("--when path=/*", "nearly every request"),
        ("--when header:user-agent=Mozilla*", "nearly every request"),
        ("--when header::method=GET --when header:host=example.com", "nearly every request"),
    ] {
        let refused = limiter.run(&format!("block {arguments}"));
        refused.failed(2, message);
        refused.failed(2, "--force");
        limiter.prints(&format!("block {arguments} --force --dry-run"), "It needed force");
    }
    assert!(limiter.rules().is_empty());
    limiter.prints("block --when header::method=GET --when header:user-agent=*bot*", "Added");
    limiter.prints("block 127.0.0.0/24", "exempt covers all or part of 127.0.0.0/24");
    limiter.prints("unblock 127.0.0.5", "A wider rule still covers it");
    limiter.prints("unblock 198.51.100.1", "deny still covers");
    limiter.prints("unblock 172.16.0.0/12", "only for the first 1024 clients");
    limiter.prints("block acme", "No proxy");

    let shadowed =
        Operated::start(r#"{"mode": "shadow", "central": {}, "policies": []}"#, "memory");
    shadowed.prints("block 203.0.113.7 --limit 1/1s", "shadow mode");
}

#[test]
fn a_file_of_many_addresses_is_one_call_up_to_the_limit() {
    let valkey = Valkey::start("");
    let limiter = Operated::start(POLICY, &valkey.url());
    let lines = (0..20_000).map(|n| format!("100.64.{}.{} ; listed\r\n", n / 256, n % 256));
    let text = format!("\u{feff}# Saved on Windows\r\n\r\n{}", lines.collect::<String>());
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    limiter.limiter.folder.write("wide.txt", utf16);
    limiter.limiter.folder.write("plain.txt", text);
    limiter.prints("block --file wide.txt", "Added 20000 live rules");
    limiter.prints("block --file plain.txt", "They replace 20000 earlier rules");
    limiter.run("block 203.0.113.7").failed(2, "the limit is 20000");
    assert_eq!(limiter.rules().len(), 20_000);
    assert_eq!(limiter.admitted(1, "100.64.78.31", "/", &[]), 0);
    limiter.prints("unblock --file plain.txt", "Removed 20000 live rules");
    assert_eq!(limiter.admitted(1, "100.64.78.31", "/", &[]), 1);

    for limit in 1..=100 {
        limiter.run(&format!("block 203.0.113.{limit} --limit {limit}/1m")).succeeded();
    }
    limiter.run("block --when header:a=b").failed(2, "at most 100 different conditions and rates");
}

#[test]
fn rls_callers_follow_rules_at_once_and_until_they_end() {
    let limiter = Operated::start(POLICY, "memory");
    for rule in [
        "block 203.0.113.1 acme 127.0.0.9",
        "block 203.0.113.2 --limit 3/30d",
        "block --when header:user-agent=*bot*",
        "override ann quota 2x",
    ] {
        limiter.run(rule).succeeded();
    }
    assert_eq!(limiter.admitted(1, "203.0.113.1", "/", &[]), 0);
    assert_eq!(limiter.admitted(5, "203.0.113.2", "/", &[]), 3);
    assert_eq!(limiter.admitted(1, "203.0.113.3", "/", &[("header:user-agent", "a-bot")]), 0);
    assert_eq!(limiter.admitted(1, "203.0.113.3", "/", &[("api_key", "k-pro")]), 0);
    assert_eq!(limiter.admitted(1, "127.0.0.9", "/", &[]), 1);
    assert_eq!(limiter.admitted(6, "203.0.113.3", "/api", ANN), 4);
    assert_eq!(limiter.json("usage ann")["limits"].as_array().unwrap().len(), 3);

    // A reload keeps the rules in force.
    limiter.limiter.folder.write("levee.json", POLICY.replace("/login", "/signin"));
    wait_until("the file is reloaded", || limiter.admitted(3, "203.0.113.4", "/signin", &[]) < 3);
    assert_eq!(limiter.admitted(1, "203.0.113.1", "/", &[]), 0);

    limiter.run("block 203.0.113.1 --for 1s").succeeded();
    wait_until("the block has ended", || limiter.admitted(1, "203.0.113.1", "/", &[]) == 1);
    assert_eq!(limiter.json("rules --target 203.0.113.1")["total"], 0);
}

#[test]
fn unblock_lifts_the_limiter_s_penalties_and_leaves_limits_and_quotas() {
    let valkey = Valkey::start("");
    for store in ["memory", &valkey.url()] {
        let limiter = Operated::start(POLICY, store);
        for target in ["203.0.113.7", "203.0.113.0/24"] {
            assert_eq!(limiter.admitted(4, "203.0.113.7", "/login", &[]), 2);
            assert_eq!(limiter.admitted(4, "203.0.113.7", "/api", &[]), 2);
            limiter.run(&format!("unblock {target}")).succeeded();
            assert_eq!(limiter.json("top")["blocks"], json!([]));
        }
        assert_eq!(limiter.admitted(4, "203.0.113.7", "/login", &[]), 2);

        assert_eq!(limiter.admitted(3, "203.0.113.8", "/rate", ANN), 1);
        assert_eq!(limiter.admitted(3, "203.0.113.8", "/api", ANN), 2);
        limiter.run("unblock ann").succeeded();
        let limits = &limiter.json("usage ann")["limits"];
        let left = [1, 2].map(|line| [&limits[line]["used"], &limits[line]["blocked_seconds"]]);
        assert_eq!(json!(left), json!([[0, null], [2, null]]));
        assert!(limiter.rules().is_empty());
    }
}

/// Two replicas add rules at the same time, and each serves them all.
fn replicas_share_rules(store: &str) {
    let replicas = [(); 2].map(|()| Operated::start(POLICY, store));
    std::thread::scope(|threads| {
        for (side, replica) in replicas.iter().enumerate() {
            threads.spawn(move || {
                for host in 0..8 {
                    replica.run(&format!("block 203.0.{side}.{host}")).succeeded();
                }
            });
        }
    });
    wait_until("both serve all rules", || {
        let served = replicas.each_ref().map(|replica| replica.served().unwrap());
        served[0] == served[1] && served[0].1 == 16
    });
    replicas[0].run("block 192.0.2.1").succeeded();
    wait_until("the other follows", || replicas[1].admitted(1, "192.0.2.1", "/", &[]) == 0);
}

#[test]
fn replicas_share_rules_under_the_documented_acl_and_a_copy_moves_them() {
    let valkey = Valkey::start(ACL);
    let url = format!("redis://levee:secret@{}", valkey.address);
    replicas_share_rules(&url);
    let folder = Folder::with(&[]);
    let (store, other) = (folder.path("store"), Valkey::start(""));
    for (from, to) in
        [(url, store.display().to_string()), (store.display().to_string(), other.url())]
    {
        folder.levee(&format!("copy --from {from} --to {to}")).succeeded();
        assert_eq!(Operated::start(POLICY, &to).rules().len(), 17);
    }
}

#[test]
fn replicas_share_rules_on_a_cluster_and_under_sentinel() {
    let nodes = Valkey::cluster();
    replicas_share_rules(&nodes[0].url());
    let [_primary, _replica, sentinel] = Valkey::with_sentinel();
    replicas_share_rules(&format!("redis+sentinel://{}/main", sentinel.address));
}

#[test]
fn polls_cost_redis_one_read_a_second_and_a_store_that_is_away_never_means_no_rules() {
    let mut valkey = Valkey::start("appendonly yes\nappendfsync always");
    let limiter = Operated::start(POLICY, &valkey.url());
    limiter.run("block 203.0.113.7").succeeded();
    let (version, _) = limiter.served().unwrap();
    valkey.ask::<()>("CONFIG RESETSTAT");
    let began = std::time::Instant::now();
    for _ in 0..200 {
        assert!(matches!(limiter.poll(version), Ok(RulesResponse::Unchanged)));
        std::thread::sleep(Duration::from_millis(10));
    }
    // Each swap also runs one GETRANGE, inside its script.
    let stats: String = valkey.ask("INFO commandstats");
    let calls = |command: &str| {
        let rest = stats.split_once(&format!("cmdstat_{command}:calls=")).map(|(_, rest)| rest);
        rest.map_or(0, |rest| rest.split(',').next().unwrap().parse::<u64>().unwrap())
    };
    let reads = calls("getrange") - calls("evalsha");
    assert!((1..=began.elapsed().as_secs() + 1).contains(&reads), "{stats}");

    valkey.kill();
    limiter.run("block 203.0.113.8").failed(2, "cannot use the Redis store");
    assert_eq!(limiter.served(), Ok((version, 1)));
    // A proxy with rules that this replica has never seen may have had them from a better informed one.
    assert_eq!(limiter.poll(version ^ 1).err(), Some(503));
    let newcomer = Operated::start(POLICY, &valkey.url());
    assert_eq!(newcomer.served(), Err(503));
    valkey.start_again();
    wait_until("the newcomer has the rule", || newcomer.served() == Ok((version, 1)));
}

#[test]
fn a_rule_reaches_idle_and_new_proxies_holds_without_the_limiter_and_ends_by_itself() {
    let file = r#"{"central": {}, "policies": []}"#;
    let mut limiter = Operated::start(file, "store");
    let from = |address| Request::get("/").from(address);
    let idle = limiter.limiter.site(file, 2);
    limiter.run("block 127.0.0.2").succeeded();
    std::thread::sleep(Duration::from_secs(5));
    assert_eq!(idle.send(&from("127.0.0.2")).status, 403);
    assert!(!limiter.run("block 127.0.0.3 --for 8s").succeeded().contains("No proxy"));
    wait_until("the brief block holds", || idle.send(&from("127.0.0.3")).status == 403);

    limiter.kill();
    wait_until("it has ended", || admitted(idle.address, 6, &from("127.0.0.3")) == 6);
    assert_eq!(admitted(idle.address, 6, &from("127.0.0.2")), 0);
    limiter.start_again();
    let new = limiter.limiter.site(file, 1);
    wait_until("a new proxy has the rule", || new.send(&from("127.0.0.2")).status == 403);
    limiter.run("unblock 127.0.0.2").succeeded();
    for site in [&idle, &new] {
        wait_until("the address is free", || site.send(&from("127.0.0.2")).forwarded);
    }
}

#[test]
fn unblock_frees_closed_connections_on_every_proxy_and_the_limit_still_applies() {
    let file = r#"{"central": {}, "policies": [
        {"name": "flood", "limit": 3, "window": "366d", "penalty": "1h"}]}"#;
    let limiter = Operated::start(file, "memory");
    let sites = [(); 2].map(|()| limiter.limiter.site(file, 2));
    let request = Request::get("/").from("127.0.0.2");
    let exhaust = |site: &Site| {
        let mut connection = Connection::open(site.address, request.peer);
        (0..5).filter(|_| connection.send(&request).forwarded).count()
    };
    for site in &sites {
        assert_eq!(exhaust(site), 3);
        assert!(is_closed_at_accept(site.address, "127.0.0.2"));
    }
    limiter.run("unblock 127.0.0.2").succeeded();
    for site in &sites {
        wait_until("a connection is taken", || !is_closed_at_accept(site.address, "127.0.0.2"));
        // Another worker may remember the block for a second.
        std::thread::sleep(Duration::from_millis(1_100));
        assert_eq!(exhaust(site), 2, "of the limit of 3, the connection that was taken has used 1");
    }
}

#[test]
fn a_rule_says_what_it_would_have_matched_and_needs_force_for_most_of_the_traffic() {
    let file = r#"{"central": {}, "policies": [{"name": "flood", "limit": 1000, "window": "1m"}]}"#;
    let limiter = Operated::start(file, "memory");
    let site = limiter.limiter.site(file, 1);
    assert_eq!(admitted(site.address, 300, &Request::get("/").from("127.0.0.2")), 300);
    wait_until("the traffic is reported", || {
        limiter.json("block 127.0.0.2 --dry-run --force")["matched"]["requests"].as_u64()
            > Some(200)
    });
    limiter.run("block 127.0.0.2").failed(2, "nearly all of your traffic");
    limiter.prints("block 127.0.0.2 --force", "That would have matched");
}

#[test]
fn a_block_of_an_address_needs_force_while_many_addresses_are_unverified() {
    let file = r#"{"central": {}, "client_ip": {"trusted_proxies": "127.0.0.2"}, "policies": []}"#;
    let limiter = Operated::start(file, "memory");
    let site = limiter.limiter.site(file, 1);
    let unverified = Request::get("/").from("127.0.0.2").header("x-forwarded-for", "unknown");
    assert_eq!(admitted(site.address, 60, &unverified), 60);
    wait_until("the traffic is reported", || {
        limiter.run("block 203.0.113.7 --dry-run").status == 2
    });
    limiter.run("block 203.0.113.7").failed(2, "had an unverified address");
    limiter.prints("block --when header:user-agent=*bot*", "Added");
}

#[test]
fn a_block_of_an_address_needs_force_while_rls_calls_have_no_address() {
    let limiter = Operated::start(r#"{"central": {"domain": "shop"}, "policies": []}"#, "memory");
    let is_admitted = || {
        let request = shop(1, &[descriptor(&[("path", "/")])]);
        call(limiter.rls, TOKEN, request).unwrap().overall_code == OK
    };
    assert!((0..20).all(|_| is_admitted()));
    limiter.run("block 203.0.113.7").failed(2, "had an unverified address");
    assert!(is_admitted());
    limiter.prints("block 203.0.113.7 --force", "It needed force");
    assert!(!is_admitted());
}

#[test]
fn a_client_that_keeps_sending_gets_its_whole_limit_after_an_unblock() {
    let file = r#"{"central": {}, "policies": [{"name": "p", "limit": 20, "window": "366d", "penalty": "1h"}]}"#;
    let limiter = Operated::start(file, "memory");
    let site = limiter.limiter.site(file, 4);
    let request = Request::get("/").from("127.0.0.2");
    let mut connections = [(); 16].map(|()| Connection::open(site.address, request.peer));
    connections.iter_mut().for_each(|connection| drop(connection.send(&request)));
    let mut round = || {
        let responses = connections.iter_mut().map(|connection| connection.send(&request));
        responses.filter(|response| response.forwarded).count()
    };
    assert_eq!(round(), 4);
    for _ in 0..3 {
        limiter.run("unblock 127.0.0.2").succeeded();
        let mut forwarded = 0;
        wait_until("the limit is used again", || {
            std::thread::sleep(Duration::from_millis(200));
            forwarded += round();
            forwarded >= 20
        });
        assert_eq!(forwarded + round(), 20);
    }
}
