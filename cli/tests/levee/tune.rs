//! `levee tune` on generated traffic whose kinds of client are known, and its report in Chromium.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::process::Command;

use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::replay::lines;
use crate::rig::{Folder, Ran, checkout};

const ORDINARY: u32 = 4_000;
const DAY: f64 = 86_400.0;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// By number. The office is one of them.
    Ordinary(u32),
    Flood,
    Scraper,
}

struct Day {
    random: rand_pcg::Pcg32,
    log: String,
    /// For each line.
    kinds: Vec<Kind>,
}

impl Day {
    /// Visitors load pages in bursts, an office of 60 shares one address, and with `attacked` there
    /// are floods from 3 and from 40 addresses, scrapers, and a guesser of passwords.
    fn generate(seed: u64, attacked: bool) -> Day {
        let mut day = Day {
            random: rand_pcg::Pcg32::seed_from_u64(seed),
            log: String::new(),
            kinds: Vec::new(),
        };
        for client in 0..ORDINARY {
            let start = day.random.random_range(0.0..DAY);
            day.visit(client, start);
        }
        for _ in 0..60 * 4 {
            let start = day.random.random_range(9.0 * 3_600.0..17.0 * 3_600.0);
            day.visit(0, start);
        }
        let attacks = [
            (Kind::Flood, 3, 300.0, 60.0, "GET /"),
            (Kind::Flood, 40, 50.0, 100.0, "GET /"),
            (Kind::Scraper, 3, 3.0, 1_800.0, "GET /"),
            (Kind::Scraper, 1, 1.0, 600.0, "POST /login"),
        ];
        for (number, (kind, addresses, rate, seconds, request)) in
            (1..).zip(attacks).filter(|_| attacked)
        {
            let start = day.random.random_range(0.0..DAY / 2.0);
            for (address, step) in (0..addresses)
                .flat_map(|address| (0..(rate * seconds) as u32).map(move |step| (address, step)))
            {
                day.add(kind, 100_000 * number + address, start + f64::from(step) / rate, request);
            }
        }
        day
    }

    fn visit(&mut self, client: u32, mut time: f64) {
        while self.random.random_bool(0.3) {
            self.add(Kind::Ordinary(client), client, time, "POST /login");
            time += 8.0;
        }
        loop {
            let spread: f64 = (0..4).map(|_| self.random.random_range(-0.5..0.5)).sum();
            for part in 0..(7.0 * spread.exp()) as u32 + 1 {
                self.add(
                    Kind::Ordinary(client),
                    client,
                    time + f64::from(part) * 0.05,
                    "GET /page",
                );
            }
            time += self.random.random_range(4.0..90.0);
            if self.random.random_bool(0.4) {
                break;
            }
        }
    }

    fn add(&mut self, kind: Kind, client: u32, time: f64, request: &str) {
        let ((method, path), ip) =
            (request.split_once(' ').unwrap(), Ipv4Addr::from_bits(0x2000_0000 + client));
        self.log += &format!(
            "{{\"time\": {:.3}, \"ip\": \"{ip}\", \"method\": \"{method}\", \"path\": \"{path}\"}}\n",
            1_798_761_600.0 + time
        );
        self.kinds.push(kind);
    }
}

fn limits(proposal: &Value) -> Vec<(&str, u64)> {
    proposal["policies"]
        .as_array()
        .unwrap()
        .iter()
        .map(|policy| (policy["name"].as_str().unwrap(), policy["limit"].as_u64().unwrap()))
        .collect()
}

#[test]
fn fitted_on_one_attacked_day_it_stops_floods_and_spares_clients_on_another() {
    let judged = Day::generate(2, true);
    let folder = Folder::with(&[
        ("attacked", &Day::generate(1, true).log),
        ("quiet", &Day::generate(1, false).log),
        ("judged", &judged.log),
    ]);
    let [mut proposal, quiet] = ["attacked", "quiet"].map(|log| {
        serde_json::from_str::<Value>(&folder.levee(&format!("tune {log}")).succeeded()).unwrap()
    });
    assert_eq!(limits(&proposal), limits(&quiet), "the attacks should raise nothing");
    assert_eq!((limits(&proposal)[2].0, &proposal["mode"]), ("post-login", &json!("shadow")));

    proposal["mode"] = "enforce".into();
    folder.write("levee.json", proposal.to_string());
    let decisions = folder.levee("replay --config levee.json --decisions judged").succeeded();
    let refused: Vec<Kind> = decisions
        .lines()
        .zip(&judged.kinds)
        .filter(|(line, _)| line.contains(r#""allowed":false"#))
        .map(|(_, kind)| *kind)
        .collect();
    let touched: HashSet<u32> = refused
        .iter()
        .filter_map(|kind| if let Kind::Ordinary(client) = kind { Some(*client) } else { None })
        .collect();
    let share = |kind| {
        [&refused, &judged.kinds]
            .map(|kinds| kinds.iter().filter(|other| **other == kind).count() as f64)
            .into_iter()
            .reduce(|part, all| part / all)
            .unwrap()
    };
    println!(
        "{:?}: {} ordinary clients, {} of floods, {} of scrapers",
        limits(&proposal),
        touched.len(),
        share(Kind::Flood),
        share(Kind::Scraper)
    );
    assert!(touched.len() * 1_000 < ORDINARY as usize && share(Kind::Flood) > 0.95);
}

#[test]
fn with_a_config_it_keeps_the_policies_and_the_options_move_the_numbers() {
    let policy = r#"{"exempt": ["10.0.0.0/8"], "policies": [{"name": "mine", "route": "/page", "limit": 7, "window": "1m", "burst": 2},
        {"name": "plan", "tier": "free", "limit": 9, "window": "1m"}]}"#;
    let folder = Folder::with(&[("levee.json", policy), ("log", &Day::generate(3, false).log)]);
    let tuned = |options| {
        serde_json::from_str::<Value>(
            &folder.levee(&format!("tune --config levee.json {options} log")).succeeded(),
        )
        .unwrap()
    };
    let [usual, roomy, tight] = ["", "--headroom 4", "--touch 20"].map(tuned);
    let mut expected: Value = serde_json::from_str(policy).unwrap();
    (expected["policies"][0]["limit"], expected["policies"][0]["mode"]) =
        (limits(&usual)[0].1.into(), "shadow".into());
    assert_eq!(usual, expected);
    assert!(limits(&tight)[0].1 < limits(&usual)[0].1 && limits(&usual)[0].1 < limits(&roomy)[0].1);
}

#[test]
fn a_network_in_the_user_s_file_gets_room_for_several_addresses() {
    let one = json!({"name": "one", "limit": 7, "window": "1m"});
    let many = json!({"name": "many", "ipv4_prefix": 24, "limit": 7, "window": "1m"});
    let log = Day::generate(3, false).log;
    for (policies, address, network) in [([&one, &many], 0, 1), ([&many, &one], 1, 0)] {
        let file = json!({"policies": policies}).to_string();
        let folder = Folder::with(&[("levee.json", &file), ("log", &log)]);
        let tuned: Value =
            serde_json::from_str(&folder.levee("tune --config levee.json log").succeeded())
                .unwrap();
        assert!(limits(&tuned)[network].1 >= 4 * limits(&tuned)[address].1, "{tuned}");
    }
}

#[test]
fn a_log_that_cannot_be_trusted_is_called_so() {
    let log: String = (0..200)
        .map(|n| format!("{{\"time\": {}, \"ip\": \"10.0.0.{}\"}}\n", 1_798_761_600 + n, n % 2))
        .collect();
    let ran = Folder::with(&[("log", &log)]).levee("tune log");
    for caution in [
        "too short to trust: it covers 4 minutes",
        "too sparse to trust: it has 2 clients",
        "every client is a load balancer",
    ] {
        assert!(ran.status == 0 && ran.err.contains(caution), "{}", ran.err);
    }
}

/// The page as Chromium holds it after loading.
fn rendered(folder: &Folder, name: &str) -> String {
    let browser =
        Ran::of(&mut Command::new(checkout().join("scripts/install-chromium"))).succeeded();
    let mut browser = Command::new(browser.trim());
    browser.args("--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update --disable-sync --dump-dom".split(' '));
    // Chromium does not start as root with its sandbox on.
    let is_root = std::os::unix::fs::MetadataExt::uid(&folder.path(name).metadata().unwrap()) == 0;
    browser
        .args(is_root.then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}", folder.path("profile").display()));
    Ran::of(browser.arg(folder.path(name))).succeeded()
}

#[test]
fn reports_draw_in_chromium_and_hold_no_markup_or_key_from_the_log() {
    let hostile = r#"{"time": 1798761600, "ip": "::1", "path": "/<img src=x>\u001b[2J", "headers": {"x-api-key": "s3cret", "x-user": "<img src=x>"}}"#;
    let policy = r#"{"policies": [{"name": "p", "key": ["api_key", "header:x-user", "query:<img src=x>"], "limit": 20, "window": "10s"}]}"#;
    let log = Day::generate(4, false).log
        + &format!("{}\n", hostile.replace("/<img", "/?<img src%3Dx>=1&<img")).repeat(500);
    let folder = Folder::with(&[("levee.json", policy), ("log", &log)]);
    let printed = folder.levee("replay --config levee.json --report replay.html log").succeeded();
    assert!(!printed.contains("s3cret") && !printed.contains('\x1b'));
    folder.levee("tune --report tune.html log").succeeded();
    for (name, charts, text) in [
        ("replay.html", 3, "query:&lt;img src=x&gt;"),
        ("tune.html", 9, "Clients affected at each threshold"),
    ] {
        let page = rendered(&folder, name);
        assert_eq!(page.matches("<svg").count(), charts, "{name}");
        assert!(page.contains(text) && page.matches("<rect").count() > 100, "{name}");
        assert!(
            ["<img", "<script", "<link", "s3cret"].iter().all(|unwanted| !page.contains(unwanted)),
            "{name}"
        );
    }
    assert_eq!(
        lines(&folder.levee("replay --config levee.json --json log").succeeded())[0]["skipped"],
        0
    );
}

#[test]
fn guessers_who_outnumber_a_form_s_users_raise_neither_its_limit_nor_a_global_one() {
    let post = |client: u32, second: u32| {
        format!(
            r#"{{"time": {}, "ip": "203.0.113.{client}", "method": "POST", "path": "/login"}}"#,
            1_798_761_600 + second
        )
    };
    let log: Vec<String> = (0..600)
        .map(|second| post(second % 4, second))
        .chain([post(9, 1), post(9, 9), post(10, 5)])
        .collect();
    let global = r#"{"policies": [{"name": "all", "key": "global", "limit": 7, "window": "1m"}]}"#;
    let folder = Folder::with(&[("log", &log.join("\n")), ("global.json", global)]);
    let tuned = |options| {
        serde_json::from_str::<Value>(&folder.levee(&format!("tune {options} log")).succeeded())
            .unwrap()
    };
    assert_eq!(limits(&tuned(""))[2], ("post-login", 3));
    assert_eq!(limits(&tuned("--config global.json")), [("all", 7)]);
}

#[test]
fn a_proposal_replaces_no_file_that_enforces_other_limits() {
    const LIVE: &str = r#"{"policies": [{"name": "quota", "tier": "pro", "limit": 9, "window": "month"}, {"limit": 300, "window": "10s"}]}"#;
    let folder =
        Folder::with(&[("levee.json", LIVE), ("log", r#"{"time": 1, "ip": "192.0.2.1"}"#)]);
    folder.levee("tune --output levee.json log").failed(2, "enforces the policy quota");
    assert_eq!(std::fs::read_to_string(folder.path("levee.json")).unwrap(), LIVE);
    let keeping = "--config levee.json -o new.json";
    for options in
        ["-o new.json", "-o new.json", keeping, keeping, "--config levee.json -o levee.json"]
    {
        folder.levee(&format!("tune {options} log")).succeeded();
    }
}
