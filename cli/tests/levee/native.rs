//! What only the native module has. `make test` also runs other files' tests on it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use levee_host_test::Request;
use levee_test_support::{
    Connection, Origin, Process, Relay, admitted, free_address, is_closed_at_accept, send,
    wait_until,
};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::rig::{Folder, KEYS, Limiter, Site};

fn site(options: &str, policy: &str) -> Site {
    Site::exported_with(&format!("--native {options}"), policy, 2, |yaml, _| yaml)
}

fn apply(site: &Site, policy: &str, times: u64) {
    site.folder.write("levee.json", policy);
    site.folder.levee("apply --config levee.json --reload-dir live").succeeded();
    let updates = || site.envoy.stat("extension_config_discovery.http_filter.levee.config_reload");
    wait_until("Envoy has the file", || updates() > Some(times));
}

#[test]
fn a_listener_filter_closes_a_blocked_peer_before_envoy_builds_a_connection() {
    let site =
        site("", r#"{"policies": [{"limit": 2, "window": "1h", "burst": 0, "penalty": "1h"}]}"#);
    assert_eq!(admitted(site.address, 3, &Request::get("/").from("127.0.0.2")), 2);
    let built = || site.envoy.stat("http.ingress.downstream_cx_total");
    let before = built();
    assert!(is_closed_at_accept(site.address, "127.0.0.2"));
    site.wait_for_counter("levee.connections.blocked", 1);
    assert_eq!(built(), before);
    assert!(site.send(&Request::get("/").from("127.0.0.3")).forwarded);
}

#[test]
fn a_missing_cluster_gets_a_metric_and_a_line() {
    let policy = r#"{"policies": [{"scope": "central", "limit": 2, "window": "1h", "on_failure": "closed"}]}"#;
    let site = Site::exported_with("--native", policy, 1, |yaml, _| {
        yaml.replace("- name: \"levee\"", "- name: other")
    });
    assert_eq!(site.send(&Request::get("/")).status, 503);
    wait_until("it is counted", || {
        site.envoy.stat("wasmcustom.levee.central.missing_cluster") > Some(0)
    });
    wait_until("it is logged", || site.envoy.process.output().contains("Add one named levee"));
}

#[test]
fn prometheus_gets_the_metrics_under_the_same_names() {
    let site = site("", r#"{"policies": [{"name": "flood", "limit": 2, "window": "1h"}]}"#);
    site.send(&Request::get("/"));
    site.wait_for_counter("levee.policy.flood.allowed", 1);
    let text = send(site.envoy.admin, &Request::get("/stats/prometheus")).body;
    assert!(text.contains("\nlevee_policy_allowed{policy=\"flood\"} 1"), "{text}");
}

/// Configs are destroyed on every thread here, while requests wait and calls are in flight.
#[test]
fn reloads_under_load_drop_no_request_and_keep_the_counters() {
    let policy = |version: u64| {
        format!(
            r#"{{"central": {{"timeout": "5s"}}, "table": {{"slots": {}}}, "policies": [{{"name": "few", "route": "/few", "limit": 5, "window": "30d", "burst": 0}},
                {{"name": "quota", "tier": "*", "limit": 100000000, "window": "month", "strict": true, "on_failure": "closed"}},
                {{"route": "/paced", "key": "global", "algorithm": "leaky_bucket", "limit": 200, "window": "1s", "burst": 100}}]}}"#,
            10_000 + 1_000 * (version % 2)
        )
    };
    let limiter = Limiter::start(&policy(0));
    let relay = Relay::start(limiter.address, Duration::from_millis(20));
    let site = site(&format!("--reload-dir live --limiter {}", relay.address), &policy(0));
    assert_eq!(admitted(site.address, 3, &Request::get("/few")), 3);
    let is_reloading = AtomicBool::new(true);
    std::thread::scope(|threads| {
        for path in ["/", "/paced"].repeat(4) {
            threads.spawn(|| {
                let (mut connection, request) =
                    (Connection::open(site.address, None), Request::get(&*path).key("k-pro"));
                for _ in (0..100_000).take_while(|_| is_reloading.load(Ordering::Relaxed)) {
                    assert_eq!(connection.send(&request).status, 200);
                    // This one leaves while it waits.
                    Connection::open(site.address, None).write(&Request::get("/").key("k-free"));
                    std::thread::sleep(Duration::from_millis(1));
                }
            });
        }
        (1..=40).for_each(|version| apply(&site, &policy(version), version));
        is_reloading.store(false, Ordering::Relaxed);
    });
    assert_eq!(admitted(site.address, 5, &Request::get("/few")), 2);
    assert_eq!(site.envoy.stat("wasmcustom.levee.panics"), Some(0));
}

#[test]
fn a_reload_while_the_limiter_is_frozen_loses_no_usage() {
    let policy = r#"{"central": {"timeout": "1s"}, "usage_path": "/usage",
        "policies": [{"name": "quota", "tier": "*", "limit": 1000, "window": "366d", "strict": true}]}"#;
    let mut limiter = Limiter::start(policy);
    let site = site(&format!("--reload-dir live --limiter {}", limiter.address), policy);
    let request = Request::get("/").key("k-pro");
    assert_eq!(admitted(site.address, 5, &request), 5);

    limiter.process.signal(Signal::SIGSTOP);
    assert_eq!(admitted(site.address, 10, &request), 10);
    apply(&site, &policy.replace("1s", "2s"), 1);
    assert_eq!(admitted(site.address, 10, &request), 10);
    limiter.process.signal(Signal::SIGCONT);

    let page = || serde_json::from_str(&site.send(&Request::get("/usage").key("k-pro")).body);
    wait_until("every request is counted", || {
        page().is_ok_and(|page: Value| page["limits"][0]["used"] == 25)
    });
}

#[test]
fn an_open_connection_keeps_its_permit_through_a_reload() {
    let policy = |limit| {
        format!(
            r#"{{"connections": {{"concurrent": 1}}, "policies": [{{"limit": {limit}, "window": "1m"}}]}}"#
        )
    };
    let (site, request) =
        (site("--reload-dir live", &policy(5)), Request::get("/").from("127.0.0.2"));
    let mut open = Connection::open(site.address, request.peer);
    assert!(open.send(&request).forwarded);
    apply(&site, &policy(6), 1);
    assert!(is_closed_at_accept(site.address, "127.0.0.2"));
    drop(open);
    wait_until("the permit is free", || !is_closed_at_accept(site.address, "127.0.0.2"));
}

#[test]
fn envoy_gateway_gets_the_module_from_an_image_or_by_its_digest() {
    let folder = Folder::with(&[
        ("levee.json", r#"{"policies": [{"scope": "central", "limit": 1, "window": "1h"}]}"#),
        ("claims.json", r#"{"policies": [{"key": "claim:sub", "limit": 1, "window": "1h"}]}"#),
    ]);
    let export =
        |options| folder.levee(&format!("export envoy-gateway --native --gateway eg {options}"));
    let documents = |options| -> Vec<Value> {
        export(options)
            .succeeded()
            .split("\n---")
            .map(|text| serde_norway::from_str(text).unwrap())
            .collect()
    };
    let [policy, proxy] = &documents("--config levee.json --image example.com/levee:native")[..]
    else {
        panic!("there should be two resources")
    };
    let (entry, module) =
        (&policy["spec"]["dynamicModule"][0], &proxy["spec"]["dynamicModules"][0]);
    assert_eq!(
        (&entry["name"], &entry["config"]["policies"][0]["limit"]),
        (&module["name"], &1.into())
    );
    let volume = &proxy["spec"]["provider"]["kubernetes"]["envoyDeployment"]["pod"]["volumes"][0];
    assert_eq!(volume["image"]["reference"], "example.com/levee:native");
    let bootstrap: Value =
        serde_norway::from_str(proxy["spec"]["bootstrap"]["value"].as_str().unwrap()).unwrap();
    assert_eq!(bootstrap["static_resources"]["clusters"][0]["name"], "levee");

    let proxy = &documents("--config levee.json --image https://example.com/liblevee.so")[1];
    let digest = ring::digest::digest(&ring::digest::SHA256, levee_host_test::NATIVE_MODULE);
    assert_eq!(
        proxy["spec"]["dynamicModules"][0]["source"]["remote"]["sha256"],
        hex::encode(digest)
    );
    export("--config claims.json --image example.com/levee:native").failed(2, "can see no JWT");
}

#[test]
fn a_replaced_file_hands_over_its_usage_and_so_does_levee_run_when_it_stops() {
    let policy = |limit| {
        format!(
            r#"{{"central": {{"timeout": "5s"}},
            "policies": [{{"name": "quota", "tier": "*", "limit": {limit}, "window": "month", "sync_every": "3s"}}]}}"#
        )
    };
    let folder = Folder::with(&[("levee.json", &policy(100)), ("keys.json", KEYS)]);
    let (origin, address, request) =
        (Origin::start(), free_address(), Request::get("/").key("k-pro"));
    let start = || {
        let arguments = format!(
            "run --native --config levee.json --keys keys.json --store store --admin 0 --upstream {} --listen {address}",
            origin.address
        );
        let mut running = Process::start(&mut folder.command(&arguments));
        running.wait_for("levee: save", 1);
        running
    };
    let mut running = start();
    assert_eq!(admitted(address, 10, &request), 10);
    folder.write("levee.json", policy(200));
    running.wait_for("levee: applied", 1);
    assert_eq!(admitted(address, 10, &request), 10);
    assert!(running.stop(Signal::SIGTERM).success());

    let _running = start();
    assert_eq!(send(address, &request).number("x-ratelimit-remaining"), Some(179));
}

#[test]
fn a_file_with_a_mistake_is_rejected_and_the_log_says_why() {
    let folder = Folder::with(&[("levee.json", r#"{"policies": [{"limit": 1, "window": "1h"}]}"#)]);
    folder.levee("export native -o liblevee.so").succeeded();
    let yaml = folder.levee("export envoy --native --config levee.json").succeeded();
    let validate = |yaml: &str| {
        folder.write("envoy.yaml", yaml);
        let mut envoy = std::process::Command::new(levee_test_support::envoy_program());
        crate::rig::Ran::of(envoy.current_dir(folder.path("")).args([
            "--mode",
            "validate",
            "-c",
            "envoy.yaml",
        ]))
    };
    validate(&yaml).succeeded();
    validate(&yaml.replace("window", "windwo")).failed(1, r#"did you mean "window"?"#);
}
