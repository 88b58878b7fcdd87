//! Conditions, denials and comments, in the commands and in real Envoy.

use levee_host_test::Request;
use rcgen::SanType;
use serde_json::Value;
use tokio_rustls::rustls;
use ureq::Agent;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::docs::blocks;
use crate::rig::{Authority, Folder, LEVEE_FILTER, Site, checkout, insert_before};

const COMMENTED: &str = "\u{feff}  // $POLICY: \"a\u{2028}b\u{1}\r\n/* one,\r\n two */ {\"policies\": [ // é\r\n\
    {\"name\": \"bots\", \"action\": \"deny\", \"when\": {\"header:user-agent\": [\"*/*bot,]\", \"*//x\",],},},\r\n\
    {\"name\": \"all\", \"limit\": 50, \"window\": \"1m\", /* last */ },\r\n],} // end";

fn agent(value: &str) -> Request {
    Request::get("/").header("user-agent", value)
}

#[test]
fn check_shows_no_secret_and_notes_a_forgeable_unless_and_a_past_until() {
    let file = r#"{"api_key": "header:x-token", "policies": [
        {"name": "a", "action": "deny", "until": "2020-01-01T00:00:00Z", "unless": {"header:x-inside": true},
         "when": {"api_key": "s3cret", "cookie:c": "s3cret", "header:Authorization": "s3cret*", "header:x_token": "s3cret"}},
        {"name": "b", "action": "deny", "until": "2999-01-01T00:00:00Z", "unless": {"header:x-inside": true, "ip": "10.0.0.0/8"}}]}"#;
    let ran = Folder::with(&[("levee.json", file)]).levee("check levee.json");
    let notes: Vec<&str> = ran.err.lines().collect();
    assert_eq!(notes.len(), 2, "{notes:?}");
    assert!(notes[0].contains("policy a rests on header:x-inside, which clients can forge"));
    assert!(notes[1].contains("policy a has passed"));
    let described = ran.succeeded();
    assert!(described.contains("the API key matches 1 value (not shown)"), "{described}");
    assert!(!described.contains("s3cret"), "{described}");
}

#[test]
fn files_with_comments_work_in_scenarios_and_in_every_export() {
    let folder = Folder::with(&[
        ("levee.json", COMMENTED),
        (
            "keys.json",
            "// keys\n{\"keys\": [/* ours */ {\"key\": \"a//b\", \"account\": \"a\", \"tier\": \"t\",},],}",
        ),
        (
            "test.json",
            "{\"config\": \"levee.json\", \"keys\": \"keys.json\", // why\n\
          \"steps\": [{\"send\": {\"headers\": {\"user-agent\": \"a//x\"}}, \"expect\": {\"status\": 403, \"policy\": \"bots\",},},],}",
        ),
    ]);
    folder.levee("test test.json").succeeded();
    for host in ["istio", "envoy-gateway"] {
        let export = format!(
            "export {host} --config levee.json --gateway g --image registry.example.com/levee:1"
        );
        assert!(folder.levee(&export).succeeded().contains("\"*/*bot,]\""));
    }
    assert!(!folder.levee("export limits --config levee.json").succeeded().contains("unlimited"));

    let site = Site::start(COMMENTED, 1, |yaml, _| yaml);
    let denied = site.send_logged(1, &agent("a/robot,]"));
    assert_eq!((denied.status, denied.policy.as_deref()), (403, Some("bots")));
    assert_eq!(site.send(&agent("robot")).status, 200);
}

#[test]
fn replay_and_tune_go_by_conditions_and_leave_out_those_that_the_log_cannot_test() {
    let file = r#"{"policies": [ // two rules
        {"name": "bots", "action": "deny", "when": {"header:user-agent": "*bot*"}, "until": "2026-01-01T00:00:30Z"},
        {"name": "country", "action": "deny", "when": {"header:cf-ipcountry": false}},
        {"name": "all", "limit": 500, "window": "1m", "unless": {"api_key": "s3cret"}},
        {"name": "people", "limit": 500, "window": "1m", "unless": {"header:user-agent": "*bot*"}}]}"#;
    let line = |second: usize, agent: &str| {
        format!(
            "192.0.2.{second} - - [01/Jan/2026:00:00:{second:02} +0000] \"GET / HTTP/1.1\" 200 1 \"-\" \"{agent}\"\n"
        )
    };
    let log: String =
        (0..60).map(|second| line(second, ["Robot/1", "Firefox"][second % 2])).collect();
    let folder = Folder::with(&[("levee.json", file), ("access.log", &log)]);
    let summary = folder.levee("replay --config levee.json --json access.log").succeeded();
    let summary: Value = serde_json::from_str(&summary).unwrap();
    assert_eq!(summary["refused"], 15);
    assert_eq!(summary["policies"]["bots"]["refused"]["requests"], 15);
    assert_eq!(summary["policies"]["country"]["lacks"], "the header cf-ipcountry");

    let tuned = folder.levee("tune --config levee.json --report page.html access.log");
    assert!(tuned.err.contains("Among 30 ordinary clients"), "{}", tuned.err);
    let proposal = tuned.succeeded();
    assert!(proposal.contains("s3cret") && proposal.contains("*bot*"));
    assert!(!std::fs::read_to_string(folder.path("page.html")).unwrap().contains("s3cret"));
    folder.levee("tune --config levee.json --output levee.json access.log").failed(2, "comments");
}

#[test]
fn conditions_and_denials_hold_under_envoy_s_own_filter() {
    let file = r#"{"central": {"timeout": "10s"}, "exempt": "127.0.0.9", "policies": [
        {"name": "bots", "action": "deny", "when": {"header:user-agent": "*bot*"}, "response": {"body": "{policy}"}},
        {"name": "past", "action": "deny", "until": "2020-01-01T00:00:00Z"},
        {"name": "trial", "action": "deny", "mode": "shadow"},
        {"name": "guests", "action": "deny", "route": "/members", "when": {"account": false}},
        {"name": "country", "scope": "central", "when": {"header:x-country": "AQ"},
         "unless": {"account": true, "cookie:seen": true}, "limit": 0, "window": "1h"},
        {"name": "members", "route": "/members", "scope": "central", "key": "global", "limit": 1, "window": "366d"}]}"#;
    let (_limiter, rls) = crate::rls::serve(file, "");
    let stock = Site::exported_with(&format!("--rls {rls}"), file, 1, |yaml, _| yaml);
    let denied = stock.send(&agent("Robot"));
    assert_eq!((denied.status, &*denied.body), (429, "bots"));
    let abroad = || Request::get("/").header("x-country", "aq");
    for (request, status) in [
        (agent("Firefox"), 200),
        (agent("Robot").from("127.0.0.9"), 200),
        (abroad().key("k-pro"), 429),
        (abroad().header("cookie", "seen=1"), 429),
        (abroad().header("cookie", "seen=1").key("k-pro"), 200),
        (Request::get("/members").key("invented"), 429),
        (Request::get("/members").key("k-pro"), 200),
    ] {
        assert_eq!(stock.send(&request).status, status, "{request:?}");
    }
}

#[test]
fn the_recipe_for_tls_fingerprints_counts_each_kind_of_client_and_ignores_a_forged_header() {
    let page = std::fs::read_to_string(checkout().join("docs/recipes.md")).unwrap();
    let block = |text: &str| blocks(&page).find(|(_, block)| block.contains(text)).unwrap().1;
    let file = block("header:x-ja4").replace("\"limit\": 20", "\"limit\": 2");
    let authority = Authority::new();
    let (certificate, key) = authority.issue(SanType::IpAddress([127, 0, 0, 1].into()));
    let pair = Folder::with(&[("cert.pem", &certificate), ("key.pem", &key)]);
    let [certificate, key] =
        ["cert.pem", "key.pem"].map(|name| pair.path(name).display().to_string());
    let site = Site::exported_with(
        &format!("--tls-cert {certificate} --tls-key {key}"),
        &file,
        1,
        |yaml, _| {
            let yaml = insert_before(&yaml, "filter_chains:", block("tls_inspector"));
            insert_before(&yaml, LEVEE_FILTER, block("header_mutation"))
        },
    );
    let trusted = [Certificate::from_pem(authority.pem().as_bytes()).unwrap()];
    let status = |offered: &[rustls::SupportedCipherSuite], forged: &str| {
        let provider = rustls::crypto::CryptoProvider {
            cipher_suites: offered.into(),
            ..(*levee_central::cryptography()).clone()
        };
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&trusted))
            .unversioned_rustls_crypto_provider(provider.into());
        let config = Agent::config_builder().tls_config(tls.build());
        let client = config.proxy(None).http_status_as_error(false).build().new_agent();
        let request = client.post(format!("https://{}/signup", site.address));
        request.header("x-ja4", forged).send_empty().unwrap().status().as_u16()
    };
    let suites = &levee_central::cryptography().cipher_suites;
    assert_eq!(["a", "b", "c"].map(|forged| status(suites, forged)), [200, 200, 429]);
    assert_eq!(status(&suites[1..], "a"), 200);
}
