use std::collections::BTreeSet;

use serde_json::Value;

use crate::rig::Folder;

#[test]
fn check_says_what_each_policy_does() {
    let folder = Folder::with(&[(
        "levee.json",
        r#"{"exempt": ["10.0.0.0/8"], "policies": [{"name": "search", "route": "/search", "methods": ["get"],
            "key": "api_key", "limit": 20, "window": "1M", "burst": 5, "enforce_percent": 12.5}]}"#,
    )]);
    let ran = folder.levee("check levee.json");
    assert!(ran.err.starts_with("levee.json:2:54: note: window ends in \"M\""), "{}", ran.err);
    assert_eq!(
        ran.succeeded(),
        "levee.json is valid.

search
  Applies to GET requests for /search.
  Admits 20 requests per 1m, and up to 25 at once (token_bucket).
  Counts each API key in the header x-api-key, with the address in place of what a request lacks, on each proxy alone.
  Enforced for 12.5% of keys, and in shadow for the rest.

The client's address is the connection's peer.
Never limited: 10.0.0.0/8.
Each proxy holds up to 262144 counters.
"
    );
}

#[test]
fn the_exit_status_tells_a_failed_check_from_unreadable_input() {
    let folder =
        Folder::with(&[("bad.json", "{\"policies\": [\n  {\"limt\": 1, \"window\": 60}]}")]);
    folder
        .levee("check bad.json")
        .failed(1, "bad.json has 2 faults:\nbad.json:2:4: unknown field \"limt\"");
    folder.levee("check missing.json").failed(2, "cannot read missing.json");
    folder.levee("check /dev/zero").failed(1, "limit of 4 MiB");
    folder.levee("export envoy --config bad.json").failed(2, "did you mean");
    folder.levee("check").failed(2, "Usage");
}

#[test]
fn the_exported_module_is_the_one_that_the_harness_runs() {
    let exported = Folder::with(&[]).command("export module").output().unwrap();
    assert!(exported.stdout == levee_host_test::MODULE);
}

#[test]
fn the_schema_has_the_parser_s_fields_and_rejects_others() {
    let schema: Value =
        serde_json::from_str(&Folder::with(&[]).levee("export schema").succeeded()).unwrap();
    for (object, fields) in levee::config::FIELDS {
        let described =
            schema["$defs"][object]["properties"].as_object().unwrap().keys().map(String::as_str);
        assert_eq!(
            described.collect::<BTreeSet<_>>(),
            fields.iter().copied().collect(),
            "{object}"
        );
    }
    let validator = jsonschema::validator_for(&schema).unwrap();
    for bad in
        [r#"{"limt": 1, "window": "1m"}"#, r#"{"limit": 1}"#, r#"{"limit": -1, "window": "1m"}"#]
    {
        assert!(
            !validator
                .is_valid(&serde_json::from_str(&format!(r#"{{"policies": [{bad}]}}"#)).unwrap()),
            "{bad}"
        );
    }
}

#[test]
fn no_command_overwrites_its_input() {
    let (policy, log) =
        (r#"{"policies": [{"limit": 1, "window": "1m"}]}"#, r#"{"time": 1798761600, "ip": "::1"}"#);
    let folder = Folder::with(&[("levee.json", policy), ("log", log)]);
    for arguments in [
        "tune -o ./log log",
        "replay --config levee.json --report log log",
        "export limits --config levee.json -o levee.json",
        "test --junit log log",
        "test --junit levee.json log",
    ] {
        folder.levee(arguments).failed(2, "would be overwritten");
    }
    assert_eq!(
        ["levee.json", "log"].map(|name| std::fs::read_to_string(folder.path(name)).unwrap()),
        [policy, log]
    );
}

#[test]
fn a_failed_scenario_fails_even_if_nobody_reads_the_output() {
    let scenario =
        r#"{"config": "levee.json", "steps": [{"send": {}, "expect": {"status": 429}}]}"#;
    let (folder, (reader, writer)) = (
        Folder::with(&[("levee.json", r#"{"policies": []}"#), ("a.json", scenario)]),
        std::io::pipe().unwrap(),
    );
    drop(reader);
    assert_eq!(folder.command("test a.json").stdout(writer).status().unwrap().code(), Some(1));
}

#[test]
fn a_missing_plural_is_the_first_suggestion() {
    let folder = Folder::with(&[(
        "levee.json",
        r#"{"policies": [{"host": "a", "limit": 1, "window": "1m"}]}"#,
    )]);
    folder.levee("check levee.json").failed(1, r#"did you mean "hosts"?"#);
}
