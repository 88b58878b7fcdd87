//! The customers' page, in Chromium behind real Envoy.

use levee_host_test::Request;
use nix::sys::signal::Signal;

use crate::dashboard::{assert_passes, browse};
use crate::rig::{Folder, Limiter, Site};

const KEY: &str = "s3cret-k\u{e9}y";

fn start(api_key: &str) -> (Limiter, Site) {
    let policy = format!(
        r#"{{"usage_path": "/", "api_key": {api_key}, "central": {{"timeout": "10s"}}, "policies": [
        {{"name": "quota", "route": "/api/*", "tier": "<i>pro</i>", "limit": 10, "window": "month", "overage": 5}},
        {{"name": "search", "route": ["/search", "/search/<b>"], "tier": "*", "limit": 5, "window": "30d", "burst": 0}},
        {{"name": "exports", "route": "/export", "tier": "*", "limit": 2, "window": "366d"}},
        {{"name": "reports", "route": "/report", "tier": "*", "key": "api_key", "limit": 9, "window": "366d"}},
        {{"name": "status", "route": "/status", "tier": "*", "limit": "unlimited"}}]}}"#
    );
    let keys =
        format!(r#"{{"keys": [{{"key": "{KEY}", "account": "acme", "tier": "<i>pro</i>"}}]}}"#);
    let folder = Folder::with(&[("levee.json", &policy), ("keys.json", &keys)]);
    let limiter = Limiter::start_in(folder, "--keys keys.json");
    let site = limiter.site(&policy, 1);
    (limiter, site)
}

#[test]
fn a_customer_enters_a_key_and_reads_each_limit_or_that_the_limiter_is_away() {
    let (mut limiter, site) = start(r#""header:x-api-key""#);
    for (path, times) in [("/api/a", 12), ("/search", 4), ("/export", 2), ("/report", 3)] {
        for _ in 0..times {
            assert_eq!(site.send(&Request::get(path).key(KEY)).status, 200, "{path}");
        }
    }
    let others = [r#""bearer""#, r#""basic""#, r#""query:key""#].map(start);
    let urls = others.each_ref().map(|(_, site)| format!("http://{}/", site.address));
    let mut browser = browse("usage.mjs", site.address, &[KEY, &urls[0], &urls[1], &urls[2]]);
    browser.wait_for("has used every place for a key", 1);
    browser.wait_for("ready to lose the limiter", 1);
    limiter.process.stop(Signal::SIGKILL);
    assert_passes(browser);
    for log in [limiter.process.output(), site.envoy.process.output()] {
        assert!(!log.contains("s3cret"), "{log}");
    }

    // The form's header is no way to call the API as the account.
    let (_, by_query) = &others[2];
    let with_header = |path| Request::get(path).header("x-levee-usage-key", KEY);
    by_query.send(&with_header("/export"));
    let page: serde_json::Value =
        serde_json::from_str(&by_query.send(&with_header("/")).body).unwrap();
    assert_eq!(page["limits"][2]["used"], 0, "{page}");
}
