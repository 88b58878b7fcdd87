//! Budgets of tokens in real Envoy, before a stand-in for a model's server.

use std::process::Command;
use std::time::Duration;

use levee_host_test::Request;
use levee_test_support::{INPUT_TOKENS, Origin, installed, send, wait_until};
use serde_json::{Value, json};

use crate::bodies::with_and_without_setting;
use crate::rig::{Ran, Site, checkout};

/// Each scope has 3,000 tokens under a path of its own name.
fn budgets(window: &str) -> String {
    let policies = ["proxy", "central"].map(|scope| {
        json!({"name": scope, "route": format!("/{scope}/*"), "scope": scope, "cost": {"llm": "tokens"},
               "limit": 3_000, "window": window, "advertise": true})
    });
    json!({"central": {"timeout": "10s"}, "policies": policies}).to_string()
}

fn chat(scope: &str, call: &Value) -> Request {
    Request::post(format!("/{scope}/v1/chat/completions"), call.to_string())
}

fn wait_for_remaining(site: &Site, scope: &str, tokens: u64) {
    wait_until(&format!("{tokens} tokens are left in the scope {scope}"), || {
        let free = site.send(&Request::get(format!("/{scope}/v1/models")));
        free.number("x-ratelimit-remaining") == Some(tokens)
    });
}

#[test]
fn a_stream_is_charged_exactly_and_its_client_gets_what_it_would_have_without_levee() {
    let origin = Origin::model();
    with_and_without_setting(&budgets("366d"), &origin, Duration::ZERO, |site, _| {
        for scope in ["proxy", "central"] {
            let call = chat(scope, &json!({"stream": true}));
            let direct = send(origin.address, &call).body;
            assert!(site.send(&call).body == direct);
            assert!(site.send(&call.clone().header("accept-encoding", "gzip")).body == direct);
            wait_for_remaining(site, scope, 3_000 - 2 * (1_000 + INPUT_TOKENS));
            let statuses: Vec<u16> = (0..8).map(|_| site.send(&call).status).collect();
            assert_eq!(statuses, [200, 429, 429, 429, 429, 429, 429, 429], "{scope}");
        }
        assert_eq!(site.envoy.stat("wasmcustom.levee.llm.estimated"), Some(0));
    });
}

#[test]
fn a_request_of_thirty_megabytes_passes() {
    let url = format!("data:image/png;base64,{}", "A".repeat(30_000_000));
    let content = json!([{"type": "image_url", "image_url": {"url": url}}]);
    let call = json!({"max_tokens": 90, "messages": [{"content": content}], "stream": true});
    let policy = budgets("366d").replace("3000", "100000");
    with_and_without_setting(&policy, &Origin::model(), Duration::from_millis(10), |site, _| {
        let response = site.send(&chat("central", &call));
        assert_eq!(response.status, 200, "{}", response.body);
        wait_for_remaining(site, "central", 100_000 - 90 - INPUT_TOKENS);
    });
}

/// What each call gave, as `cli/tests/sdks/call.py` prints it.
fn call_with_sdk(maker: &str, url: &str, retries: u32, calls: &[&str]) -> Vec<Value> {
    let mut python = Command::new("python3");
    python.arg(checkout().join("cli/tests/sdks/call.py"));
    python.args([maker, url, &retries.to_string()]).args(calls);
    python.env("PYTHONPATH", installed("python-tools")).env("no_proxy", "*");
    let printed = Ran::of(&mut python).succeeded();
    printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn the_makers_sdks_read_answers_and_tell_a_spent_budget_from_a_request_that_is_too_large() {
    let origin = Origin::model();
    let calls = ["stream:990", "whole:990", "whole:1500", "stream:5000"];
    let errors = [
        ("openai", "insufficient_quota", "request_too_large"),
        ("anthropic", "rate_limit_error", "invalid_request_error"),
    ];
    for (maker, spent, too_large) in errors {
        let policy = budgets("366d").replace(r#""scope":"central""#, r#""scope":"proxy""#);
        let policy = policy.replace(r#""central":{"timeout":"10s"},"#, "");
        let site = Site::exported_with(
            &format!("--upstream {}", origin.address),
            &policy,
            1,
            |yaml, _| yaml,
        );
        let expected = [
            json!({"words": 990}),
            json!({"words": 990}),
            json!({"error": "RateLimitError", "kind": spent}),
            json!({"error": "BadRequestError", "kind": too_large}),
        ];
        assert_eq!(
            call_with_sdk(maker, &format!("http://{}/proxy", site.address), 2, &calls),
            expected
        );
        wait_for_remaining(&site, "proxy", 1_000);
        // Neither SDK has tried a refused call again.
        site.wait_for_counter("levee.policy.proxy.refused", 2);
    }
}

#[test]
fn the_makers_sdks_wait_and_try_again_when_told_to_slow_down() {
    let origin = Origin::model();
    let policy = r#"{"policies": [{"name": "pace", "cost": {"llm": "tokens"}, "algorithm": "token_bucket",
        "limit": 1100, "window": "3s"}]}"#;
    for maker in ["openai", "anthropic"] {
        let site =
            Site::exported_with(&format!("--upstream {}", origin.address), policy, 1, |yaml, _| {
                yaml
            });
        let results =
            call_with_sdk(maker, &format!("http://{}", site.address), 2, &["whole:990"; 2]);
        assert_eq!(results, [json!({"words": 990}), json!({"words": 990})]);
        wait_until("a call was refused", || {
            site.envoy.stat("wasmcustom.levee.policy.pace.refused") > Some(0)
        });
    }
}
