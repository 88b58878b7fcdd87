//! The live demo, as Chromium and Prometheus see it.

use std::net::SocketAddr;
use std::process::Command;

use levee::account::key_hash;
use levee_host_test::Request;
use levee_test_support::live::{ADMIN_TOKEN, Live, SCRAPER_AGENT};
use levee_test_support::{Process, free_address, installed, send, wait_until};
use nix::sys::signal::Signal;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::rig::{Folder, Limiter, Ran, checkout};

const VIEWER_TOKEN: &str = "a-viewer-s-token";

fn live() -> Live {
    Live::start(env!("CARGO_BIN_EXE_levee").as_ref())
}

/// Starts a script of `cli/tests/browser`, which leaves its screenshots in `target/tmp`.
pub fn browse(script: &str, admin: SocketAddr, parameters: &[&str]) -> Process {
    let mut node = Command::new(installed("node"));
    node.arg(checkout().join("cli/tests/browser").join(script)).arg(installed("chromium"));
    node.args([env!("CARGO_TARGET_TMPDIR"), &format!("http://{admin}/")]).args(parameters);
    Process::start(&mut node)
}

#[track_caller]
pub fn assert_passes(mut browser: Process) {
    assert!(browser.wait().success(), "the script failed");
}

/// A limiter that no proxy reports to. It admits `VIEWER_TOKEN` as well as `admin_token`.
fn lone_limiter(admin: SocketAddr, admin_token: &str) -> Limiter {
    let policy = r#"{"policies": [{"name": "api", "tier": "*", "limit": 9, "window": "1h"}]}"#;
    let keys = r#"{"keys": [{"key": "k-1", "account": "acme", "tier": "pro"},
        {"key": "k-2", "account": "Acme, Inc.", "tier": "pro"}]}"#;
    let hash: String =
        key_hash(VIEWER_TOKEN.as_bytes()).iter().map(|byte| format!("{byte:02x}")).collect();
    let tokens = json!({"tokens": [{"name": "support", "role": "viewer", "sha256": hash}]});
    Limiter::start_with(
        Folder::with(&[
            ("levee.json", policy),
            ("keys.json", keys),
            ("tokens.json", &tokens.to_string()),
        ]),
        &format!("--keys keys.json --store memory --admin {admin} --admin-tokens tokens.json"),
        &[("LEVEE_ADMIN_TOKEN", admin_token)],
    )
}

#[test]
fn the_dashboard_shows_real_traffic_and_acts_on_it_by_keyboard() {
    let mut live = live();
    let mut browser = browse("traffic.mjs", live.admin, &[ADMIN_TOKEN]);
    browser.wait_for("ready for traffic", 1);
    live.under_traffic(|| {
        browser.wait_for("has read the lists", 1);
        browser.wait_for("ready to lose a proxy", 1);
    });
    live.proxies[0].0.stop(Signal::SIGTERM);
    browser.wait_for("ready to lose the limiter", 1);
    live.limiter.stop(Signal::SIGKILL);
    assert_passes(browser);
    let log = live.limiter.output();
    assert!(log.contains("initech") && !log.contains("acme"), "{log}");
}

#[test]
fn a_scraper_is_found_and_blocked_on_the_dashboard_and_then_refused_by_both_proxies() {
    let live = live();
    let [first, second] = [0, 1].map(|index| live.proxies[index].1.to_string());
    live.under_traffic(|| {
        let parameters = [ADMIN_TOKEN, SCRAPER_AGENT, &first, &second];
        let mut browser = browse("scraper.mjs", live.admin, &parameters);
        browser.wait_for("ready for the scraper", 1);
        live.under_scraper(|| {
            browser.wait_for("has blocked the scraper", 1);
            browser.wait_for("has removed the rule", 1);
        });
        assert_passes(browser);
    });
}

#[test]
fn the_dashboard_admits_what_it_does_not_know_and_follows_roles_and_new_tokens() {
    let admin = free_address();
    let mut limiter = lone_limiter(admin, ADMIN_TOKEN);
    let mut browser = browse("access.mjs", admin, &[ADMIN_TOKEN, VIEWER_TOKEN, "a-later-token"]);
    browser.wait_for("ready for a restart", 1);
    limiter.process.stop(Signal::SIGTERM);
    let _restarted = lone_limiter(admin, "a-later-token");
    assert_passes(browser);
}

#[test]
fn refreshes_keep_focus_selections_and_clicks_and_clients_text_stays_text() {
    let admin = free_address();
    let _limiter = lone_limiter(admin, ADMIN_TOKEN);
    assert_passes(browse("refreshes.mjs", admin, &[ADMIN_TOKEN]));
}

#[test]
fn the_alerts_pass_their_promtool_tests() {
    let mut promtool = Command::new(installed("prometheus").with_file_name("promtool"));
    Ran::of(promtool.args(["test", "rules"]).arg(checkout().join("monitoring/alerts.test.yaml")))
        .succeeded();
}

#[test]
fn every_query_of_grafana_and_every_metric_of_the_alerts_has_data_in_prometheus() {
    let (live, address) = (live(), free_address());
    let job = |name: &str, path: &str, targets: &[SocketAddr]| json!({"job_name": name, "metrics_path": path, "static_configs": [{"targets": targets}]});
    let jobs = [
        job("envoy", "/stats/prometheus", &live.envoy_admins),
        job("levee", "/metrics", &[live.admin]),
    ];
    let config = json!({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs});
    let folder = Folder::with(&[("prometheus.yml", &config.to_string())]);
    let options = format!(
        "--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address={address}"
    );
    let mut prometheus = Process::start(
        Command::new(installed("prometheus")).args(options.split(' ')).current_dir(folder.path("")),
    );
    prometheus.wait_for("ready to receive", 1);
    let series = |query: &str| {
        let path = format!("/api/v1/query?query={}", utf8_percent_encode(query, NON_ALPHANUMERIC));
        let answer: Value = serde_json::from_str(&send(address, &Request::get(path)).body).unwrap();
        let series =
            answer["data"]["result"].as_array().unwrap_or_else(|| panic!("{query}: {answer}"));
        series.iter().filter(|one| one["value"][1] != "NaN").count()
    };

    let read = |name| std::fs::read_to_string(checkout().join("monitoring").join(name)).unwrap();
    let (grafana, alerts): (Value, _) =
        (serde_json::from_str(&read("grafana.json")).unwrap(), read("alerts.yaml"));
    let targets = grafana["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let mut queries: Vec<String> = targets
        .map(|target| target["expr"].as_str().unwrap().replace("$__rate_interval", "1m"))
        .collect();
    queries.extend(
        alerts
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .filter(|word| word.starts_with("levee_"))
            .map(String::from),
    );
    assert!(queries.len() > 30);
    live.under_traffic(|| {
        for query in queries.iter().map(String::as_str).chain([
            r#"levee_policy_refused{policy="flood"} > 0"#,
            r#"levee_policy_counted{policy="login"} > 0"#,
            r#"levee_limiter_decisions_total{policy="search", tier="free", outcome="refused"} > 0"#,
        ]) {
            wait_until(query, || series(query) > 0);
        }
    });
    let metrics = send(live.admin, &Request::get("/metrics").host("localhost")).body;
    assert!(
        metrics.contains("decisions_total")
            && !["127.0.", "acme", "hobbyist"].iter().any(|client| metrics.contains(client))
    );
}
