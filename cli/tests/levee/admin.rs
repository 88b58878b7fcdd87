//! `top`, `usage` and `reset`, the admin port's guards, and a customer's own usage.

use std::net::SocketAddr;

use levee_host_test::Request;
use levee_test_support::{
    Connection, Origin, Process, TOKEN, Valkey, admitted, free_address, is_closed_at_accept, send,
    wait_until,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::rig::{Folder, KEYS, Limiter, Ran, Site};

pub const ADMIN_TOKEN: &str = "for-operators";
pub const PLANS: &str = r#"{"central": {"timeout": "10s"}, "usage_path": "/usage", "log_refusals": true, "deny": "203.0.113.0/24", "policies": [
    {"name": "flood", "route": "/flood", "limit": 2, "window": "1h", "burst": 0, "penalty": "2h"},
    {"name": "here", "route": "/here", "tier": "*", "scope": "proxy", "limit": 1, "window": "month", "penalty": "1d"},
    {"name": "quota", "route": "/api", "tier": "free", "limit": 3, "window": "month", "penalty": "1d"},
    {"name": "quota", "route": "/api", "tier": "pro", "limit": 100, "window": "month"}]}"#;

pub struct Watched {
    pub limiter: Limiter,
    pub admin: SocketAddr,
}

impl Watched {
    pub fn start(keys: &str, options: &str) -> Watched {
        let (folder, admin) =
            (Folder::with(&[("levee.json", PLANS), ("keys.json", keys)]), free_address());
        let options = format!("--keys keys.json --admin {admin} {options}");
        Watched {
            limiter: Limiter::start_with(folder, &options, &[("LEVEE_ADMIN_TOKEN", ADMIN_TOKEN)]),
            admin,
        }
    }

    pub fn run(&self, arguments: &str) -> Ran {
        let mut command =
            self.limiter.folder.command(&format!("{arguments} --admin {}", self.admin));
        Ran::of(command.env("LEVEE_ADMIN_TOKEN", ADMIN_TOKEN))
    }

    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json")).succeeded()).unwrap()
    }

    pub fn metrics(&self) -> String {
        send(self.admin, &Request::get("/metrics").host("127.0.0.1")).body
    }
}

fn ann(path: &str) -> Request {
    Request::get(path).key("k-free")
}

#[test]
fn replicas_show_one_view_and_a_reset_at_either_reaches_every_proxy() {
    let valkey = Valkey::start("");
    let replicas = [(); 2].map(|()| Watched::start(KEYS, &format!("--store {}", valkey.url())));
    let sites = [
        replicas[0].limiter.site(PLANS, 2),
        replicas[1].limiter.site(&PLANS.replace("2h", "3h"), 1),
    ];
    for site in &sites {
        assert_eq!(admitted(site.address, 12, &Request::get("/flood").from("127.0.0.66")), 2);
    }
    assert_eq!(
        [admitted(sites[0].address, 5, &ann("/api")), admitted(sites[0].address, 3, &ann("/here"))],
        [3, 1]
    );

    let flooder = json!({"client": "127.0.0.66", "policy": "flood", "requests": 20, "is_estimate": false, "rule_target": {"targets": ["127.0.0.66"]}});
    for replica in &replicas {
        wait_until("it has heard of both proxies", || {
            let top = replica.json("top");
            top["refused"][0] == flooder && top["blocks"].as_array().unwrap().len() == 3
        });
    }
    let top = replicas[1].json("top");
    let mut files: Vec<_> = top["proxies"]
        .as_array()
        .unwrap()
        .iter()
        .map(|proxy| proxy["has_same_file"].as_bool())
        .collect();
    files.sort();
    assert!(top["proxies"][0]["name"].as_str().unwrap().starts_with("levee "), "{top}");
    assert_eq!(
        (files, top["limiters"].as_array().unwrap().len()),
        (vec![Some(false), Some(true)], 2)
    );
    assert!(replicas[1].run("usage 127.0.0.66").succeeded().contains("blocked for"));
    let quota = replicas[1].json("usage ann")["limits"][2].clone();
    assert!(quota["used"] == 3 && quota["blocked_seconds"].as_u64() > Some(86_000), "{quota}");

    assert_eq!(replicas[1].json("reset ann")["limits"][2]["remaining"], 3);
    for path in ["/here", "/api"] {
        wait_until("the proxy admits the account", || sites[0].send(&ann(path)).forwarded);
    }
    assert!(
        replicas[1].limiter.process.output().contains(r#"action=reset by="admin" target="ann""#)
    );
    assert_eq!(replicas[0].json("usage ann")["limits"][2]["used"], 1);
}

#[test]
fn a_reset_survives_a_kill_and_leaves_other_accounts_alone() {
    let mut watched = Watched::start(KEYS, "");
    let site = watched.limiter.site(PLANS, 1);
    assert_eq!(
        [
            admitted(site.address, 5, &ann("/api")),
            admitted(site.address, 5, &Request::get("/api").key("k-pro"))
        ],
        [3, 5]
    );
    assert_eq!(admitted(site.address, 3, &ann("/here")), 1);
    let label = levee::request::key::account_label(levee::account::AccountId::of(b"ann"));
    assert_eq!(watched.json(&format!("reset {label}"))["account"], "ann");
    watched.limiter.process.stop(Signal::SIGKILL);
    watched.limiter.start_again();
    let used = |key| {
        let mut answer = Default::default();
        wait_until("the proxy reaches the limiter", || {
            answer = site.send(&Request::get("/usage").key(key));
            answer.status == 200
        });
        let limits = serde_json::from_str::<Value>(&answer.body).unwrap()["limits"].clone();
        (limits[1]["used"].as_u64(), limits[1]["blocked_seconds"].as_u64())
    };
    assert_eq!([used("k-free"), used("k-pro")], [(Some(0), None), (Some(5), None)]);
    wait_until("the proxy has heard of the reset", || site.send(&ann("/here")).forwarded);
    assert_eq!(site.send(&Request::get("/usage").key("invented")).status, 401);
    let log = site.envoy.process.output();
    assert!(
        log.contains(r#""policy":"quota","client":"account#"#) && !log.contains("k-free"),
        "{log}"
    );
}

#[test]
fn the_refusal_log_keeps_to_its_rate_and_closed_connections_show_in_top() {
    const FLOOD: &str = r#"{"central": {}, "log_refusals": true, "policies": [
        {"name": "everything", "limit": 1, "window": "1h", "burst": 0, "penalty": "2h"}]}"#;
    let watched = Watched::start(KEYS, "--store memory");
    let site = watched.limiter.site(FLOOD, 1);
    let mut open = Connection::open(site.address, "127.0.0.66".parse().ok());
    assert_eq!((0..301).filter(|_| open.send(&Request::get("/")).status == 429).count(), 300);
    assert!((0..5).all(|_| is_closed_at_accept(site.address, "127.0.0.66")));
    wait_until("top shows both", || {
        let top = watched.json("top");
        top["refused"][0]["requests"] == 305
            && top["policies"][1]
                == json!({"policy": "closed connections", "tiers": [], "allowed": 0, "refused": 5, "shadow_refused": 0, "tagged": 0})
    });
    let mut seconds = Vec::new();
    wait_until("the log accounts for every refusal", || {
        let log = site.envoy.process.output();
        let lines = log
            .lines()
            .filter_map(|line| serde_json::from_str(line.rsplit_once("levee: ")?.1).ok());
        let lines: Vec<Value> = lines.collect();
        let refusals = lines.iter().filter(|line| line["policy"] == "everything");
        seconds = refusals.map(|line| line["time"].as_f64().unwrap() as u64).collect();
        seconds.len() as u64
            + lines.iter().map(|line| line["left_out"].as_u64().unwrap()).sum::<u64>()
            == 300
    });
    assert!(seconds.chunk_by(u64::eq).all(|second| second.len() <= 10));
}

#[test]
fn only_the_admin_token_opens_anything_but_health_and_metrics() {
    let watched = Watched::start(KEYS, "--store memory");
    let status = |method, path, token: &str| {
        let request = Request::new(method, path).host("127.0.0.1").header("content-length", "0");
        send(watched.admin, &request.header("authorization", format!("Bearer {token}"))).status
    };
    for (method, path) in [
        ("GET", "/"),
        ("GET", "/api/top"),
        ("GET", "/api/dashboard"),
        ("GET", "/api/usage?name=ann"),
        ("POST", "/api/reset?name=ann"),
    ] {
        assert_eq!(
            ["", TOKEN, ADMIN_TOKEN].map(|token| status(method, path, token)),
            [401, 401, 200],
            "{path}"
        );
    }
    assert_eq!(
        [
            status("GET", "/healthz", ""),
            status("GET", "/metrics", ""),
            status("GET", "/api/reset?name=ann", ADMIN_TOKEN)
        ],
        [200, 200, 404]
    );
    assert_eq!(send(watched.admin, &Request::get("/metrics").host("rebound.example")).status, 403);

    let mistaken = watched.run("usage k-free");
    mistaken.failed(2, "neither an address nor an account");
    assert!(!mistaken.err.contains("k-free"));
    assert_eq!(watched.run("usage 203.0.113.9").succeeded(), "203.0.113.9 is denied\n");
    watched.run("reset account#00000000").failed(2, "no account with that label");
    watched.run("reset 127.0.0.1").failed(2, "only an account can be reset");
    watched.limiter.folder.levee("top").failed(2, "LEVEE_ADMIN_TOKEN is not set");
    let mut shared = watched.limiter.folder.command("serve --config levee.json --listen 0");
    Ran::of(shared.env("LEVEE_TOKEN", TOKEN).env("LEVEE_ADMIN_TOKEN", TOKEN))
        .failed(2, "must differ");
}

#[test]
fn an_account_s_name_stays_text_in_a_terminal_and_the_log() {
    let name = "evil\u{1b}[2J\u{9b}\u{202e}&x=1";
    let watched = Watched::start(
        &json!({"keys": [{"key": "k-free", "account": name, "tier": "free"}]}).to_string(),
        "--store memory",
    );
    let site = watched.limiter.site(PLANS, 1);
    admitted(site.address, 5, &ann("/api"));
    wait_until("it is shown", || watched.json("top")["refused"][0]["client"] == name);
    let commands = ["top", "top --json", &format!("usage {name}"), &format!("reset {name}")];
    let printed = commands.map(|command| watched.run(command).succeeded());
    for text in printed.into_iter().chain([watched.limiter.process.output()]) {
        assert!(
            text.contains("evil")
                && !text.contains(['\u{1b}', '\u{9b}', '\u{202e}'])
                && !text.contains("k-free"),
            "{text}"
        );
    }
}

#[test]
fn a_bad_save_and_a_dead_store_show_in_top_and_the_metrics() {
    let mut valkey = Valkey::start("");
    let watched = Watched::start(KEYS, &format!("--store {}", valkey.url()));
    assert!(watched.metrics().contains("levee_limiter_store_up 1\n"));
    watched.limiter.folder.write("levee.json", "{");
    valkey.kill();
    wait_until("both show", || watched.json("top")["problems"].as_array().unwrap().len() == 2);
    watched.run("reset ann").failed(2, "the store did not answer");
    let metrics = watched.metrics();
    assert!(
        metrics.contains("store_up 0\n")
            && metrics.contains("failed_reloads_total 1\n")
            && !metrics.contains("store_errors_total 0"),
        "{metrics}"
    );
}

#[test]
fn envoy_s_own_filter_shows_too() {
    let rls = free_address();
    let watched = Watched::start(KEYS, &format!("--store memory --rls {rls}"));
    let site = Site::exported_with(&format!("--rls {rls}"), PLANS, 1, |yaml, _| yaml);
    assert_eq!(admitted(site.address, 5, &ann("/api")), 3);
    let top = watched.json("top");
    assert_eq!(
        (&top["refused"][0]["client"], &top["policies"][0]["refused"]),
        (&json!("ann"), &json!(2))
    );
}

#[test]
fn levee_run_has_a_dashboard_for_any_file_and_does_not_print_its_token() {
    let (origin, listen, admin) = (Origin::start(), free_address(), free_address());
    let folder = Folder::with(&[("levee.json", r#"{"policies": [{"limit": 1, "window": "1h"}]}"#)]);
    let arguments = format!(
        "run --config levee.json --upstream {} --listen {listen} --admin {admin}",
        origin.address
    );
    let mut levee = Process::start(&mut folder.command(&arguments));
    levee.wait_for("listening on", 1);
    let printed = levee.output();
    let token =
        std::fs::read_to_string(printed.split_once("$(cat ").unwrap().1.split_once(')').unwrap().0)
            .unwrap();
    assert!(
        printed.contains(&format!("the dashboard is at http://{admin}"))
            && !printed.contains(&token)
    );
    admitted(listen, 5, &Request::get("/").from("127.0.0.66"));
    wait_until("the flood shows", || {
        Ran::of(folder.command(&format!("top --admin {admin}")).env("LEVEE_ADMIN_TOKEN", &token))
            .succeeded()
            .contains("4         127.0.0.66")
    });
    assert!(!folder.path("levee-data").exists());
}
