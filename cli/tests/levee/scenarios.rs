use std::fs;

use crate::rig::{Folder, Ran, checkout};

const POLICY: &str = r#"{"api_key": "bearer", "policies": [{"name": "p", "key": "api_key", "limit": 5, "window": "1m", "burst": 0}]}"#;

fn run(steps: &str) -> (Ran, Folder) {
    let scenario = format!(r#"{{"config": "levee.json", "steps": [{steps}]}}"#);
    let folder = Folder::with(&[
        ("levee.json", POLICY),
        ("wider.json", &POLICY.replace('5', "8")),
        ("s.json", &scenario),
    ]);
    (folder.levee("test --junit junit.xml s.json"), folder)
}

#[test]
fn the_example_s_scenarios_pass_and_fit_the_schema() {
    let folder = Folder::with(&[]);
    let schema = serde_json::from_str(&folder.levee("export schema scenario").succeeded()).unwrap();
    let paths: Vec<_> = fs::read_dir(checkout().join("envoy-example/scenarios"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    for path in &paths {
        jsonschema::validate(&schema, &serde_json::from_slice(&fs::read(path).unwrap()).unwrap())
            .unwrap();
    }
    assert!(
        Ran::of(folder.command("test").args(&paths)).succeeded().ends_with("6 passed, 0 failed\n")
    );
}

#[test]
fn steps_send_keys_wait_and_swap_the_policy() {
    let (ran, _) = run(
        r#"{"send": {"key": "a", "times": 9}, "expect": {"allowed": 5, "headers": {"Retry-After": 12, "ratelimit": null}}},
           {"send": {"key": "b"}, "expect": {"status": 200}},
           {"config": "wider.json"}, {"send": {"key": "a", "times": 9}, "expect": {"allowed": 3}},
           {"wait": "1m"}, {"send": {"key": "a", "rate": 1, "for": "1m"}, "expect": {"allowed": {"min": 15, "max": 16}}}"#,
    );
    ran.succeeded();
}

#[test]
fn a_failure_shows_the_step_the_difference_and_the_reason() {
    let (ran, folder) = run(
        r#"{"wait": "1s"}, {"name": "<six>", "send": {"key": "s3cret", "times": 6}, "expect": {"allowed": 6, "policy": "q"}}"#,
    );
    assert_eq!(ran.status, 1);
    for expected in [
        "step 2 (<six>), at 2027-01-01T00:00:01Z:",
        "allowed: expected 6, got 5",
        "the refusing policy: expected q, got 1 by p",
        "request 6 was refused, since api_key#1ec1c26b had used up p for another 12 s",
        "Admits 5 requests per 1m",
    ] {
        assert!(ran.out.contains(expected) && !ran.out.contains("s3cret"), "{}", ran.out);
    }
    let junit = fs::read_to_string(folder.path("junit.xml")).unwrap();
    assert!(
        junit.contains(r#"tests="1" failures="1" errors="0""#)
            && junit.contains("step 2 (&lt;six&gt;)"),
        "{junit}"
    );
}

#[test]
fn a_scenario_that_could_not_fail_or_cannot_run_is_an_error() {
    for (steps, cause) in [
        (r#"{"send": {}}, {"send": {}, "expect": {}}"#, "expect nothing"),
        (r#"{"send": {}, "expect": {"allowed": {}}}"#, "must have bounds"),
        (r#"{"send": {}, "expect": {"alowed": 1}}"#, r#"did you mean "allowed"?"#),
        (
            r#"{"send": {"rate": 5}, "expect": {"allowed": 1}}"#,
            r#"two of "times", "rate" and "for""#,
        ),
        (r#"{"send": {"proxy": 1}, "expect": {"allowed": 1}}"#, "from 0 to 0"),
        (
            r#"{"config": "gone.json"}, {"send": {}, "expect": {"allowed": 1}}"#,
            "cannot read gone.json",
        ),
    ] {
        let (ran, _) = run(steps);
        assert!(ran.status == 2 && ran.out.contains(cause), "{steps}: {}", ran.out);
    }
}

#[test]
fn a_failure_shows_only_the_end_of_a_long_log() {
    let policy = POLICY.replacen('{', r#"{"log_refusals": true, "#, 1);
    let scenario = r#"{"config": "levee.json", "steps": [{"send": {"rate": 1, "for": "5m"}, "expect": {"refused": 0}}]}"#;
    let ran = Folder::with(&[("levee.json", &policy), ("s.json", scenario)]).levee("test s.json");
    assert_eq!(ran.out.matches("left_out").count(), 10, "{}", ran.out);
    assert!(ran.out.contains("lines before these"), "{}", ran.out);
}
