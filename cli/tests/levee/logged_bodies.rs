//! Bodies in logs and scenarios.

use serde_json::{Value, json};

use crate::replay::lines;
use crate::rig::Folder;

const POLICY: &str = r#"{"policies": [
    {"name": "flood", "limit": 100, "window": "1m"},
    {"name": "user", "route": "/login", "methods": "POST", "key": "body:user", "limit": 2, "window": "1h"},
    {"name": "drops", "route": "/rpc", "when": {"body:method": "drop"}, "action": "deny"},
    {"name": "tokens", "route": "/v1/*", "cost": {"llm": "tokens"}, "limit": 1000, "window": "1h"}]}"#;

/// Gives each entry a time and an address of its own, unless it has one.
fn folder(entries: impl IntoIterator<Item = Value>) -> Folder {
    let line = |(number, mut entry): (u64, Value)| {
        entry["time"] = json!(1_798_761_600 + number);
        if entry["ip"].is_null() {
            entry["ip"] = json!(format!("203.0.113.{number}"));
        }
        entry.to_string() + "\n"
    };
    let log: String = (1..).zip(entries).map(line).collect();
    Folder::with(&[("levee.json", POLICY), ("log", &log)])
}

fn statuses(folder: &Folder, options: &str) -> Vec<u64> {
    let out = folder.levee(&format!("replay --config levee.json --decisions {options} log"));
    lines(&out.succeeded()).iter().map(|line| line["status"].as_u64().unwrap()).collect()
}

fn call() -> Value {
    json!({"ip": "::1", "path": "/v1/chat/completions", "body": {"model": "m", "max_tokens": 10, "messages": []}})
}

#[test]
fn a_replay_reads_a_body_as_text_or_as_json_and_shows_none_of_it() {
    let bodies = [
        json!({"user": "zelda"}),
        json!("user=ZELDA"),
        json!(r#"{"user": "zelda"}"#),
        json!({"user": ["zelda"]}),
        json!({"user": "bob"}),
        Value::Null,
    ];
    let folder = folder(bodies.map(|body| json!({"path": "/login", "body": body})));
    assert_eq!(statuses(&folder, ""), [200, 200, 429, 400, 200, 200]);
    let mut shown = String::new();
    for command in ["replay --report r.html", "replay --json", "replay --decisions", "tune"] {
        let ran = folder.levee(&format!("{command} --config levee.json log"));
        shown += &(ran.err.clone() + &ran.succeeded());
    }
    shown += &std::fs::read_to_string(folder.path("r.html")).unwrap();
    assert!(!shown.to_lowercase().contains("zelda"));
    for words in [
        "user refused 1 request; values from a body are not shown",
        "refused bodies turned away 1 request",
        "user is kept as it is, because it reads the body",
    ] {
        assert!(shown.contains(words), "{words}: {shown}");
    }
}

#[test]
fn a_policy_is_left_out_unless_the_log_has_bodies_of_its_own_requests() {
    let rpc = json!({"path": "/rpc", "body": {"method": "list"}});
    let folder = folder([json!({"method": "POST", "path": "/login"}), rpc, call()]);
    let summary =
        lines(&folder.levee("replay --config levee.json --json log").succeeded()).remove(0);
    assert_eq!(
        json!(["flood", "user", "drops", "tokens"].map(|name| &summary["policies"][name]["lacks"])),
        json!([null, "the bodies of its requests", null, "the bodies of its responses"])
    );
    let tuned = folder.levee("tune --config levee.json log").err;
    assert!(
        tuned.contains("user is kept as it is, because the log lacks the bodies of its requests")
    );
    // A denial that depends on the body hides no client from the other policies.
    assert!(tuned.contains("Among 3 ordinary clients"), "{tuned}");
}

#[test]
fn a_replay_charges_the_usage_in_a_logged_response() {
    let mut call = call();
    call["response_body"] = json!({"usage": {"prompt_tokens": 100, "completion_tokens": 400}});
    call["response_headers"] = json!({"content-encoding": "gzip"});
    assert_eq!(statuses(&folder(vec![call; 3]), ""), [200, 200, 429]);
}

#[test]
fn a_body_can_be_mapped_from_another_field() {
    let entry = |user| json!({"path": "/login", "method": "POST", "request_body": user});
    let folder = folder(["user=a", "user=a", "-", "user=a"].map(entry));
    assert_eq!(statuses(&folder, "--field body=request_body"), [200, 200, 200, 429]);
}

#[test]
fn a_scenario_sends_bodies_and_says_why_one_is_refused() {
    let scenario = r#"{"config": "levee.json", "steps": [
        {"send": {"path": "/rpc", "body": {"id": 1.50, /* why */ "params": [null, true, {},], "method": "drop"}}, "expect": {"status": 403}},
        {"send": {"path": "/v1/chat/completions", "body": {"max_tokens": 10}, "times": 5,
                  "response_body": "data: {\"usage\": {\"prompt_tokens\": 100, \"completion_tokens\": 400}}\n\ndata: [DONE]\n\n"},
         "expect": {"allowed": 2}},
        {"send": {"path": "/login", "body": "user=a&user=b"}, "expect": {"status": 200}}]}"#;
    let ran = Folder::with(&[("levee.json", POLICY), ("s.json", scenario)]).levee("test s.json");
    for words in ["step 3,", "got 400 for its body", "A field is repeated"] {
        assert!(ran.status == 1 && ran.out.contains(words), "{words}: {}", ran.out);
    }
}
