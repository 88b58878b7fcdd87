//! Real Envoys and a real limiter.

use std::time::Duration;

use levee_host_test::Request;
use levee_test_support::{Connection, admitted, wait_until};
use nix::sys::signal::Signal;
use rcgen::SanType;

use crate::rig::{Authority, Folder, KEYS, Limiter, Site, is_native};

/// Quotas for `free` and `pro`, and a login that fails closed. The window is too long for a test to
/// be likely to cross its end, and the timeout too long for a loaded machine to reach.
pub fn plans(free: u32, pro: u32) -> String {
    format!(
        r#"{{"central": {{"timeout": "10s"}}, "policies": [
            {{"name": "quota", "tier": "free", "limit": {free}, "window": "366d"}},
            {{"name": "quota", "tier": "pro", "limit": {pro}, "window": "366d"}},
            {{"name": "login", "route": "/login", "scope": "central", "limit": 1000, "window": "1m", "on_failure": "closed"}}]}}"#
    )
}

fn pro() -> Request {
    Request::get("/").key("k-pro")
}

fn login() -> Request {
    Request::get("/login").key("k-pro")
}

/// Sends from eight connections to each site at once, and counts what reaches the origins.
fn flood(sites: &[Site], each: usize, request: &Request) -> usize {
    std::thread::scope(|threads| {
        let flooders = sites.iter().cycle().take(8 * sites.len()).map(|site| {
            threads.spawn(move || {
                let mut connection = Connection::open(site.address, None);
                (0..each).filter(|_| connection.send(request).forwarded).count()
            })
        });
        flooders.collect::<Vec<_>>().into_iter().map(|flooder| flooder.join().unwrap()).sum()
    })
}

#[test]
fn two_envoys_admit_exactly_a_quota_with_few_calls() {
    let policy = plans(5, 20_000);
    let mut limiter = Limiter::start(&policy);
    let sites = [limiter.site(&policy, 2), limiter.site(&policy, 2)];
    assert_eq!(flood(&sites, 10, &Request::get("/").key("k-free")), 5);

    let mut total = flood(&sites, 1_000, &pro());
    assert_eq!(total, 16_000, "80% of the quota");
    let calls: u64 =
        sites.iter().map(|site| site.envoy.stat("cluster.levee.upstream_rq_total").unwrap()).sum();
    assert!(calls < 16_000 / 10, "{calls}");
    wait_until("the whole quota is spent", || {
        total += flood(&sites, 100, &pro());
        total >= 20_000
    });
    std::thread::sleep(Duration::from_secs(2));
    assert_eq!(total + flood(&sites, 10, &pro()), 20_000);

    limiter.process.stop(Signal::SIGKILL);
    std::thread::sleep(Duration::from_millis(1_100));
    assert_eq!(flood(&sites, 10, &pro()), 0, "a spent key stays refused");
}

#[test]
fn a_killed_limiter_leaves_the_api_up_and_login_closed_and_is_paid_back() {
    let policy = plans(5, 100);
    let mut limiter = Limiter::start(&policy);
    let site = limiter.site(&policy, 2);
    assert_eq!(admitted(site.address, 5, &pro()), 5);

    limiter.process.stop(Signal::SIGKILL);
    // Until then Envoy may put a call on the dead connection, and could not know that it was unread.
    wait_until("Envoy has noticed", || {
        site.envoy.stat("cluster.levee.upstream_cx_active") == Some(0)
    });
    assert_eq!(admitted(site.address, 20, &pro()), 20);
    let closed = site.send_logged(1, &login());
    assert_eq!(
        (closed.status, closed.header("retry-after"), closed.policy.as_deref()),
        (503, Some("1"), Some("login"))
    );

    limiter.start_again();
    wait_until("login is back", || site.send(&login()).forwarded);
    std::thread::sleep(Duration::from_secs(2));
    assert_eq!(admitted(site.address, 100, &pro()), 100 - 5 - 20 - 1);
    assert_eq!(site.envoy.process.output().matches("the limiter did not answer").count(), 1);
}

#[test]
fn a_frozen_limiter_hangs_nothing_and_charges_each_request_once() {
    let policy = plans(5, 100).replace("10s", "1s");
    let mut limiter = Limiter::start(&policy);
    let site = limiter.site(&policy, 1);
    assert_eq!(admitted(site.address, 5, &pro()), 5);

    limiter.process.signal(Signal::SIGSTOP);
    Connection::open(site.address, None).write(&Request::get("/").key("k-free"));
    assert_eq!(admitted(site.address, 10, &pro()), 10);
    assert_eq!(site.send(&login()).status, 503);
    // The call that holds the first of the ten becomes overdue.
    std::thread::sleep(std::time::Duration::from_secs(6));
    limiter.process.signal(Signal::SIGCONT);

    wait_until("login is back", || site.send(&login()).forwarded);
    // The login that went through counts toward the quota too.
    assert_eq!(admitted(site.address, 100, &pro()), 100 - 5 - 10 - 1);
    let faults = if is_native() { "wasmcustom.levee.panics" } else { "wasm.levee.vm_reload" };
    assert_eq!(site.envoy.stat(faults), Some(0));
}

#[test]
fn in_wasm_a_wrong_set_up_gets_a_metric_and_one_line() {
    let policy = plans(5, 100);
    let limiter = Limiter::start(&policy);
    for (from, to, metric, fix, status) in [
        (
            "host_env_keys: [LEVEE_TOKEN]",
            // Indented, it joins the `key_values` above it.
            "  LEVEE_TOKEN: wrong",
            "wrong_token",
            "same LEVEE_TOKEN",
            503,
        ),
        ("- name: \"levee\"", "- name: other", "missing_cluster", "Add one named levee", 503),
        ("\"limit\": 100,", "\"limit\": 101,", "other_policy_file", "give both the same file", 200),
    ] {
        let site = Site::exported_with(
            &format!("--limiter {}", limiter.address),
            &policy,
            2,
            |yaml, _| yaml.replace(from, to),
        );
        assert_eq!([(); 10].map(|()| site.send(&login()).status), [status; 10], "{metric}");
        wait_until(metric, || {
            site.envoy.stat(&format!("wasmcustom.levee.central.{metric}")) > Some(0)
        });
        wait_until("the line is logged", || site.envoy.process.output().contains(fix));
        assert_eq!(site.envoy.process.output().matches("wasm log").count(), 1, "{metric}");
    }
}

#[test]
fn a_cluster_with_no_host_fails_at_once() {
    let site = Site::start(&plans(1, 2), 1, |yaml, _| {
        yaml[..yaml.rfind("endpoints:\n          - lb").unwrap()].into()
    });
    assert_eq!(
        [login(), pro(), pro(), pro()].map(|request| site.send(&request).status),
        [503, 200, 200, 429]
    );
}

#[test]
fn envoy_reaches_the_limiter_over_tls() {
    let (policy, authority) = (plans(5, 100), Authority::new());
    let (certificate, key) = authority.issue(SanType::DnsName("localhost".try_into().unwrap()));
    let folder = Folder::with(&[
        ("levee.json", &policy),
        ("keys.json", KEYS),
        ("cert.pem", &certificate),
        ("key.pem", &key),
    ]);
    let limiter =
        Limiter::start_in(folder, "--keys keys.json --tls-cert cert.pem --tls-key key.pem");
    for (trusted, status) in [(authority.pem(), 200), (Authority::new().pem(), 503)] {
        let options = format!("--limiter localhost:{} --limiter-ca ca.pem", limiter.address.port());
        let site = Site::exported_with(&options, &policy, 1, |yaml, folder| {
            folder.write("ca.pem", &trusted);
            yaml
        });
        assert_eq!(site.send(&login()).status, status);
    }
}

#[test]
fn a_request_whose_client_leaves_a_queue_is_refunded() {
    let policy = r#"{"usage_path": "/usage", "central": {"timeout": "10s"}, "policies": [
        {"name": "quota", "route": "/api", "tier": "*", "limit": 100, "window": "month"},
        {"route": "/api", "algorithm": "leaky_bucket", "limit": 1, "window": "30s", "burst": 1}]}"#;
    let limiter = Limiter::start(policy);
    let site = limiter.site(policy, 1);
    let wait_for_usage = |units: u64| {
        wait_until(&format!("{units} are used"), || {
            let page = site.send(&Request::get("/usage").key("k-pro")).body;
            serde_json::from_str::<serde_json::Value>(&page).unwrap()["limits"][0]["used"] == units
        });
    };
    let request = Request::get("/api").key("k-pro");
    assert_eq!(site.send(&request).status, 200);
    let mut leaver = Connection::open(site.address, None);
    leaver.write(&request);
    wait_for_usage(2);
    drop(leaver);
    wait_for_usage(1);
}
