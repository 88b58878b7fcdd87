//! Keys from the path, API keys in several places and counted statuses, in each command and over RLS.

use levee_host_test::Request;
use serde_json::json;

use crate::replay::lines;
use crate::rig::{Folder, Site};
use crate::rls::serve;

const POLICY: &str = r#"{"central": {"timeout": "10s"}, "api_key": ["basic", "query:key", "header:x-key"], "policies": [
    {"name": "project", "route": "/p/{id}/*", "key": "path:id", "ignore_case": true, "scope": "central", "limit": 1, "window": "366d"},
    {"name": "page", "route": "/wiki/*", "key": "path", "scope": "central", "limit": 1, "window": "366d"},
    {"name": "key", "route": "/api", "key": "api_key", "scope": "central", "limit": 1, "window": "366d"},
    {"name": "login", "route": "/login", "limit": 1, "window": "366d", "count": {"status": "4xx", "grpc_status": [7, "UNAUTHENTICATED"]}}]}"#;

#[test]
fn check_the_table_and_the_schema_know_the_fields() {
    let folder = Folder::with(&[("levee.json", POLICY)]);
    let checked = folder.levee("check levee.json").succeeded();
    for sentence in [
        "Counts each value of {id} in the path in any letter case, across",
        "Counts each path, across",
        "API key in Basic credentials, API key in the query parameter key or API key in the header x-key",
        "with status 4xx, or gRPC status PERMISSION_DENIED or UNAUTHENTICATED",
    ] {
        assert!(checked.contains(sentence), "{checked}");
    }
    let table = folder.levee("export limits --config levee.json").succeeded();
    assert!(
        table.contains("| path:id |") && table.contains("status 4xx, or gRPC status"),
        "{table}"
    );
    let schema = serde_json::from_str(&folder.levee("export schema").succeeded()).unwrap();
    jsonschema::validate(&schema, &serde_json::from_str(POLICY).unwrap()).unwrap();
}

#[test]
fn a_scenario_sends_a_basic_key_and_trailers() {
    let login =
        |code| json!({"path": "/login", "times": 3, "response_trailers": {"grpc-status": code}});
    let scenario = json!({"config": "levee.json", "steps": [
        {"send": {"path": "/api", "key": "a:b"}, "expect": {"allowed": 1}},
        {"send": {"path": "/api?key=a:b", "ip": "192.0.2.2"}, "expect": {"policy": "key"}},
        {"send": login(0), "expect": {"allowed": 3}},
        {"send": login(16), "expect": {"allowed": 1}},
    ]});
    let folder = Folder::with(&[("levee.json", POLICY), ("s.json", &scenario.to_string())]);
    folder.levee("test s.json").succeeded();
}

#[test]
fn a_replay_counts_paths_and_trailers_and_leaves_out_what_the_log_lacks() {
    let requests =
        [("/p/a/1", 0), ("/p/A/2", 0), ("/p/b", 0), ("/login", 0), ("/login", 16), ("/login", 0)];
    let log: String = (1_798_761_600..)
        .zip(requests)
        .map(|(time, (path, code))| {
            let trailers = json!({"grpc-status": code});
            format!(
                "{}\n",
                json!({"time": time, "ip": "::1", "path": path, "response_trailers": trailers})
            )
        })
        .collect();
    let common = r#"192.0.2.1 - - [01/Jan/2027:00:00:00 +0000] "GET /api?key=a HTTP/1.1" 200 5"#;
    let folder = Folder::with(&[("levee.json", POLICY), ("log", &log), ("common", common)]);
    let decisions = lines(&folder.levee("replay --config levee.json --decisions log").succeeded());
    let allowed: Vec<_> = decisions.iter().map(|decision| decision["allowed"] == true).collect();
    assert_eq!(allowed, [true, false, true, true, true, false]);

    let warnings = folder.levee("replay --config levee.json common").err;
    assert!(
        warnings.contains("login is left out, because the log lacks the gRPC status"),
        "{warnings}"
    );
    assert_eq!(warnings.matches("is left out").count(), 1, "{warnings}");
}

#[test]
fn the_stock_filter_and_levee_s_arrive_at_the_same_counters() {
    let (limiter, rls) = serve(POLICY, "");
    let stock = Site::exported_with(&format!("--rls {rls}"), POLICY, 1, |yaml, _| yaml);
    let own = limiter.site(POLICY, 1);
    let basic = |credentials| Request::get("/api").header("authorization", credentials);
    for (first, same) in [
        (Request::get("/p/%C3%A9/a"), Request::get("/P/%C3%89/b")),
        (Request::get("/p/b/../c"), Request::get("/p/b")),
        (Request::get("/wiki/a?b"), Request::get("/wiki//A/")),
        (basic("Basic YTo="), Request::get("/api?key=a")),
        (Request::get("/api").header("x-key", "b"), basic("Basic OmI=")),
    ] {
        assert_eq!(stock.send(&first).status, 200, "{first:?}");
        let same = same.from("127.0.0.2");
        assert_eq!([own.send(&same).status, stock.send(&same).status], [429; 2], "{same:?}");
    }
    let two_keys = stock.send(&Request::get("/api?key=c").header("x-key", "d"));
    assert!(!two_keys.forwarded, "{two_keys:?}");
}
