//! `levee cost`, and what other commands say of costs that come from the body.

use std::fs::File;

use serde_json::{Value, json};

use crate::rig::{Folder, Ran};

const POLICY: &str = r#"{"max_body": "1KB", "policies": [
    {"name": "capped", "route": "/a", "limit": 900, "window": "1h", "cost": {"graphql": {"max": 200, "max_depth": 3}}},
    {"name": "small", "route": "/b", "limit": 50, "window": "1h", "cost": {"graphql": true}},
    {"name": "trial", "route": "/c", "limit": 1, "window": "1h", "cost": {"graphql": true}, "mode": "shadow"}]}"#;
const QUERY: &str = "query A($n: Int = 7) { a(first: $n) { id } } query B { b(last: 30) { id } }";

fn cost(arguments: &[&str]) -> Ran {
    let folder = Folder::with(&[
        ("levee.json", POLICY),
        ("q.graphql", &format!("\u{feff}# A comment\r\n{QUERY}\r\n")),
        ("variables.json", r#"{"n": 40}"#),
    ]);
    let input = File::open(folder.path("q.graphql")).unwrap();
    Ran::of(folder.command("cost --config levee.json").args(arguments).stdin(input))
}

fn quotes(arguments: &[&str]) -> Value {
    let ran = cost(&[arguments, &["--json"]].concat());
    serde_json::from_str::<Value>(&ran.out).expect(&ran.err)["policies"].take()
}

#[test]
fn a_query_is_taken_from_a_file_standard_input_its_text_or_a_request() {
    let request = json!({"query": QUERY, "operationName": "A", "variables": {"n": 9}}).to_string();
    let batch = format!("[{request}, {request}]");
    let cases: [(&[&str], u64); 9] = [
        (&["q.graphql"], 30),
        (&["-"], 30),
        (&[QUERY, "--operation", "A"], 7),
        (&["q.graphql", "--variables", "variables.json"], 40),
        (&[&request], 9),
        (&[&request, "--variables", r#"{"n": 11}"#], 11),
        (&[&batch], 18),
        (&[&batch, "--operation", "B"], 60),
        (&[r#"{"documentId": "abc"}"#], 200),
    ];
    for (arguments, price) in cases {
        assert_eq!(quotes(arguments)[0]["cost"], price, "{arguments:?}");
    }
    assert_eq!(
        quotes(&["{ x: a(first: 3) { id } }"])[0]["queries"][0]["fields"][0],
        json!({"name": "a", "alias": "x", "depth": 1, "weight": 1, "page": 3, "times": 3, "cost": 3})
    );
}

#[test]
fn each_policy_says_which_of_its_settings_would_refuse_the_query() {
    let padded = format!("{{ a }} #{}", " ".repeat(1_000));
    for (query, causes) in [
        ("{ a(first: 50) { id } }", json!([null, null, "limit"])),
        ("{ a(first: 51) { id } }", json!([null, "limit", "limit"])),
        ("{ a(first: 201) { id } }", json!(["max", "limit", "limit"])),
        ("{ a { b { c { d } } } }", json!(["max_depth", null, "limit"])),
        (&padded, json!(["max_body", "max_body", "max_body"])),
    ] {
        let quotes = quotes(&[query]);
        assert_eq!(json!([0, 1, 2].map(|index| &quotes[index]["refusal"]["by"])), causes);
    }
    let ran = cost(&["{ a(first: 51) { id } }"]);
    assert!(ran.status == 1 && ran.out.contains("Refused with 429 by limit."), "{}", ran.out);
    cost(&["{ a(first: 51) { id } }", "--policy", "capped"]).succeeded();
    assert!(cost(&["{ a(first: 2) { id } }"]).succeeded().contains("in shadow"));
}

#[test]
fn what_cannot_be_priced_is_an_error_that_names_the_cause() {
    let cases: [(&[&str], &str); 7] = [
        (&["missing.graphql"], "cannot read missing.graphql"),
        (&["{ a { b }"], "would get 400: The GraphQL query is malformed"),
        (&["{ ...F } fragment F on T { ...F }"], "cycle"),
        (&[r#"{"query": "{ a }""#], "not valid JSON"),
        (&["q.graphql", "--variables", "{n: 1}"], "--variables must be a JSON object"),
        (&["q.graphql", "--operation", "C"], r#"no operation named "C""#),
        (&["q.graphql", "--policy", "caped"], r#"did you mean "capped""#),
    ];
    for (arguments, cause) in cases {
        cost(arguments).failed(2, cause);
    }
    let folder = Folder::with(&[("levee.json", r#"{"policies": []}"#)]);
    folder
        .levee("cost --config levee.json {a}")
        .failed(2, "no policy in levee.json has cost.graphql");
}

#[test]
fn check_and_the_table_of_limits_describe_each_cost() {
    let file = r#"{"prices": {"gpt-4o*": {"input": 2.5, "output": 10}}, "policies": [
        {"name": "a", "route": "/a", "limit": 90, "window": "1h", "cost": {"items": "body", "default": 2}},
        {"name": "b", "route": "/b", "limit": 900, "window": "1h", "cost": {"graphql": {"max": 200, "max_depth": 3, "weights": {"search": 5}}}},
        {"name": "c", "limit": 9000, "window": "1h", "cost": {"llm": "output_tokens", "default": 500, "ask_for_usage": false}},
        {"name": "e", "route": "/e", "unit": "websocket_message", "limit": 70, "window": "1m"},
        {"name": "d", "limit": 20, "window": "1d", "cost": {"llm": "money"}}]}"#;
    let folder = Folder::with(&[("levee.json", file)]);
    let said = folder.levee("check levee.json").succeeded()
        + &folder.levee("export limits --config levee.json").succeeded();
    for words in [
        "Each element of the JSON array in the body costs 2.",
        "The field search weighs 5.",
        "A persisted query costs 200.",
        "A query gets 400 if it costs more than 200 or is more than 3 fields deep.",
        "Admits 70 messages",
        "Admits 9000 output tokens",
        "reserves 500 tokens of output",
        "Does not add include_usage",
        "There are prices for gpt-4o*.",
        "estimates from its first 1000000 bytes",
        "90 per 1h; each item of a batch costs 2",
        "900 per 1h; a query costs the objects that it can return, up to 200",
        "9000 per 1h; a call costs its output tokens",
    ] {
        assert!(said.contains(words), "{words}: {said}");
    }
}
