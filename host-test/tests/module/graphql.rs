//! Policies that charge a GraphQL request by what it asks for.

use levee_host_test::{Harness, Request, Response};
use serde_json::{Value, json};

use crate::{in_both_scopes, policy, statuses};

/// It costs 1 + 50 + 500.
const ISSUES: &str =
    "{ viewer { repos(first: 50) { nodes { issues(first: 10) { nodes { title } } } } } }";

fn fields(cost: &str) -> String {
    format!(r#""route": "/graphql", "limit": 1200, "window": "1h", "cost": {{"graphql": {cost}}}"#)
}

fn query(text: &str) -> Request {
    Request::post("/graphql", json!({"query": text}).to_string())
        .header("content-type", "application/json")
}

fn body(response: &Response) -> Value {
    serde_json::from_str(&response.body).unwrap()
}

#[test]
fn a_query_is_charged_its_cost_and_told_it() {
    for mut proxy in in_both_scopes("", &fields("true")) {
        assert_eq!(proxy.send(query(ISSUES)).number("x-ratelimit-cost"), Some(551));
        assert_eq!(proxy.send(query(ISSUES)).status, 200);
        let refused = proxy.send(query(ISSUES));
        assert!(refused.status == 429 && refused.header("retry-after").is_some());
        assert_eq!(body(&refused)["extensions"]["cost"], 551);
        assert_eq!(body(&refused)["errors"][0]["extensions"]["code"], "rate_limited");
        let cheap = proxy.send(Request::get("/graphql?query=%7Bviewer%7Bname%7D%7D"));
        assert_eq!((cheap.status, cheap.number("x-ratelimit-cost")), (200, Some(1)));
    }
}

#[test]
fn a_query_over_a_maximum_gets_400_and_costs_nothing() {
    for (cost, code) in
        [(r#"{"max": 500}"#, "query_too_costly"), (r#"{"max_depth": 3}"#, "query_too_deep")]
    {
        let mut proxy = Harness::new(policy(&fields(cost)));
        assert_eq!(statuses(&mut proxy, vec![query(ISSUES); 5]), [400; 5]);
        let refused = body(&proxy.send(query(ISSUES)));
        assert_eq!(refused["errors"][0]["extensions"]["code"], code);
        assert_eq!(refused["extensions"]["cost"], 551);
        assert_eq!(proxy.send(query("{ viewer { name } }")).status, 200);
    }
}

#[test]
fn a_malformed_query_is_refused_as_graphql_would() {
    let refused = Harness::new(policy(&fields("true"))).send(query("{ viewer {"));
    assert_eq!(refused.status, 400);
    assert_eq!(body(&refused)["errors"][0]["extensions"]["code"], "malformed_query");
}

#[test]
fn a_query_that_could_never_fit_is_not_told_to_wait() {
    let mut proxy = Harness::new(policy(&fields(r#"{"weights": {"viewer": 5000}}"#)));
    let refused = proxy.send(query(ISSUES));
    assert_eq!((refused.status, refused.header("retry-after")), (429, None));
    assert_eq!(body(&refused)["errors"][0]["extensions"]["code"], "cost_over_limit");
}
