//! Budgets of tokens for calls to language models.

use levee_host_test::{Figure, Harness, Outage, Request, Response, Setup};
use serde_json::{Value, json};

use crate::{KEYS, SCOPES, at_once, charged, file, millis, policy, seconds};

const BUDGET: &str = r#""name": "tokens", "cost": {"llm": "tokens"}, "limit": 3000, "window": "1d", "advertise": true"#;
const USAGE: &str = r#"data: {"choices":[],"usage":{"prompt_tokens":10,"completion_tokens":990}}"#;
const TEXT: &str =
    "data: {\"choices\":[{\"delta\":{\"content\":\"Hello there, how are you?\"}}]}\n\n";
const DONE: &str = "data: [DONE]\n\n";

/// A proxy for each scope, with and without the setting that lets headers wait for the body.
fn everywhere(fields: &str) -> Vec<Harness> {
    let mut proxies = Vec::new();
    for scope in SCOPES {
        for holds_headers in [true, false] {
            let setup = Setup::new(policy(&format!("{fields}, {scope}")));
            proxies.push(setup.allow_on_headers_stop_iteration(holds_headers).start().unwrap());
        }
    }
    proxies
}

fn chat(mut fields: Value) -> Request {
    fields["model"] = "gpt-4o".into();
    fields["messages"] = json!([{"role": "user", "content": "Hi"}]);
    Request::post("/v1/chat/completions", fields.to_string())
        .header("content-type", "application/json")
}

/// A call that uses 1,000 tokens.
fn whole(fields: Value) -> Request {
    let answer = json!({"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 990}});
    chat(fields).origin_header("content-type", "application/json").origin_body(answer.to_string())
}

/// The same, as a stream.
fn streamed(mut fields: Value) -> Request {
    fields["stream"] = true.into();
    let request = chat(fields).origin_header("content-type", "text/event-stream");
    [TEXT, &format!("{USAGE}\n\n"), DONE]
        .into_iter()
        .fold(request, |request, event| request.origin_chunk(seconds(1), event))
}

/// What is left of the budget, by a call that uses none of it.
fn remaining(proxy: &mut Harness) -> u64 {
    proxy.advance(seconds(1));
    proxy.send(Request::get("/v1/models")).number("x-ratelimit-remaining").unwrap()
}

fn error(response: &Response) -> Value {
    serde_json::from_str::<Value>(&response.body).unwrap()["error"].take()
}

#[test]
fn a_call_is_charged_the_usage_that_its_response_reports() {
    for call in [whole, streamed] {
        for mut proxy in everywhere(BUDGET) {
            assert_eq!(proxy.send(call(json!({"max_tokens": 5}))).status, 200);
            assert_eq!(remaining(&mut proxy), 2_000);
            assert_eq!(proxy.admitted(5, &call(json!({"max_tokens": 5}))), 2);
            assert_eq!(proxy.counter("levee.llm.estimated"), Some(0));
        }
    }
}

#[test]
fn calls_that_name_no_maximum_can_use_all_of_a_budget() {
    for mut proxy in everywhere(BUDGET) {
        assert_eq!(proxy.admitted(5, &whole(json!({}))), 3);
    }
}

#[test]
fn parallel_calls_reserve_their_estimates_first() {
    for (fields, fitting) in [(json!({"max_tokens": 990}), 2..=3), (json!({}), 1..=1)] {
        for mut proxy in everywhere(BUDGET) {
            let responses = at_once(&mut proxy, 50, &streamed(fields.clone()));
            assert!(fitting.contains(&responses.iter().filter(|each| each.forwarded).count()));
        }
    }
}

#[test]
fn an_estimate_above_the_whole_limit_is_not_told_to_wait() {
    let too_much = [
        json!({"max_tokens": 1, "max_completion_tokens": 10_000}),
        json!({"max_tokens": 700, "n": 5}),
    ];
    for mut proxy in everywhere(BUDGET) {
        for fields in too_much.clone() {
            let refused = proxy.send(whole(fields));
            assert_eq!((refused.status, refused.header("retry-after")), (400, None));
            assert_eq!(error(&refused)["code"], "request_too_large");
        }
        assert_eq!(remaining(&mut proxy), 3_000);
    }
}

#[test]
fn usage_is_asked_for_and_the_client_gets_the_stream_that_it_asked_for() {
    for mut proxy in everywhere(BUDGET) {
        let response = proxy.send(streamed(json!({"max_tokens": 5})));
        let received = response.received.unwrap();
        let sent: Value = serde_json::from_slice(&received.body).unwrap();
        assert_eq!(sent["stream_options"], json!({"include_usage": true}));
        let length = received.headers.iter().find(|(name, _)| name == "content-length");
        assert!(
            length
                .is_none_or(|(_, length)| **length == *received.body.len().to_string().as_bytes())
        );
        assert_eq!(response.chunks.concat(), [TEXT, DONE].concat().as_bytes());
        assert_eq!(response.chunks[0], TEXT.as_bytes());

        let asked = json!({"max_tokens": 5, "stream_options": {"include_usage": true}});
        assert!(proxy.send(streamed(asked)).body.contains(USAGE));
    }
}

#[test]
fn a_policy_can_leave_requests_as_they_are() {
    let fields = BUDGET.replace(r#""llm": "tokens""#, r#""llm": "tokens", "ask_for_usage": false"#);
    let request = streamed(json!({}));
    let received = Harness::new(policy(&fields)).send(&request).received.unwrap();
    assert_eq!(received.body, request.body[0].bytes);
}

#[test]
fn a_client_that_leaves_pays_for_what_was_generated() {
    for mut proxy in everywhere(BUDGET) {
        let mut call = chat(json!({"stream": true, "max_tokens": 1})).leaves_after(millis(50_500));
        call = call.origin_header("content-type", "text/event-stream");
        proxy.send((0..99).fold(call, |call, _| call.origin_chunk(seconds(1), TEXT)));
        // Each of the 50 events had seven tokens.
        assert!((2_000..=2_650).contains(&remaining(&mut proxy)));
        assert_eq!(proxy.counter("levee.llm.estimated"), Some(1));
    }
}

#[test]
fn a_failed_call_gets_its_reservation_back() {
    for mut proxy in everywhere(BUDGET) {
        let failed = chat(json!({"max_tokens": 2_000})).origin_status(500);
        assert_eq!(proxy.admitted(2, &failed.clone().origin_body(r#"{"error": {}}"#)), 2);
        assert_eq!(proxy.admitted(2, &failed), 2);
        assert_eq!(remaining(&mut proxy), 3_000);
    }
}

#[test]
fn fetching_a_stored_response_is_free() {
    let stored = json!({"object": "response", "usage": {"input_tokens": 10, "output_tokens": 990}});
    for mut proxy in everywhere(BUDGET) {
        proxy.send(Request::get("/v1/responses/resp_1").origin_body(stored.to_string()));
        assert_eq!(remaining(&mut proxy), 3_000);
    }
}

#[test]
fn a_large_request_passes_without_being_held_whole() {
    let start = r#"{"model": "gpt-4o", "max_tokens": 5, "messages": [{"content": [{"image_url": {"url": "data:image/png;base64,"#;
    let mut request = Request::new("POST", "/v1/chat/completions").chunk(millis(1), start);
    request = (0..300).fold(request, |request, _| request.chunk(millis(1), vec![b'A'; 100_000]));
    request = request.chunk(millis(1), r#""}}]}], "stream": true}"#);
    for mut proxy in everywhere(&BUDGET.replace("3000", "100000")) {
        let response = proxy.send(&request);
        let sent: Value = serde_json::from_slice(&response.received.unwrap().body).unwrap();
        assert_eq!(sent["stream_options"]["include_usage"], true);
        assert!(response.forwarded && proxy.module_memory() < 16 << 20);
    }
}

#[test]
fn the_origin_is_offered_only_encodings_that_can_be_read() {
    let request = whole(json!({})).header("accept-encoding", "br, gzip, zstd");
    for mut proxy in everywhere(BUDGET) {
        let received = proxy.send(&request).received.unwrap();
        assert!(received.headers.contains(&("accept-encoding".into(), b"gzip".into())));
    }
}

#[test]
fn only_a_call_to_bedrock_keeps_the_encodings_that_aws_s_signature_covers() {
    for (path, offered) in [("/model/m/invoke", "br, gzip"), ("/v1/responses", "gzip")] {
        let request = Request::post(path, "{}")
            .header("accept-encoding", "br, gzip")
            .header("authorization", "AWS4-HMAC-SHA256 SignedHeaders=accept-encoding;host");
        let received = Harness::new(policy(BUDGET)).send(request).received.unwrap();
        assert!(
            received.headers.contains(&("accept-encoding".into(), offered.as_bytes().into())),
            "{path}"
        );
    }
}

#[test]
fn a_refusal_tells_slow_down_from_out_of_budget() {
    for (window, code) in [("1d", "insufficient_quota"), ("30s", "rate_limit_exceeded")] {
        let mut proxy = Harness::new(policy(&BUDGET.replace("1d", window)));
        proxy.admitted(3, &whole(json!({})));
        let refused = proxy.send(whole(json!({})));
        assert_eq!((refused.status, error(&refused)["code"].as_str()), (429, Some(code)));
        assert_eq!(refused.header("x-should-retry") == Some("false"), window == "1d");
        let anthropic = Request::post("/v1/messages", r#"{"max_tokens": 5}"#);
        assert_eq!(error(&proxy.send(anthropic))["type"], "rate_limit_error");
    }
}

/// Has a call refused for another's reservation, and admitted once that has ended. Returns the response
/// to the same call once the budget is really spent.
fn retry_until_spent(proxy: &mut Harness) -> Response {
    let running = proxy.begin(streamed(json!({"max_tokens": 2_900})));
    proxy.advance(millis(200));
    let next = whole(json!({"max_tokens": 1_500}));
    let refused = proxy.send(&next);
    assert_eq!(error(&refused)["code"], "rate_limit_exceeded");
    assert_eq!(refused.number("retry-after"), Some(5));

    proxy.finish(running);
    proxy.advance(seconds(5));
    assert_eq!(proxy.send(&next).status, 200);
    proxy.advance(seconds(1));
    proxy.send(&next)
}

#[test]
fn a_budget_that_is_only_reserved_asks_the_client_to_try_again_soon() {
    for mut proxy in everywhere(BUDGET) {
        assert_eq!(error(&retry_until_spent(&mut proxy))["code"], "insufficient_quota");
    }
}

#[test]
fn a_budget_that_is_only_reserved_leaves_no_block() {
    for mut proxy in everywhere(&format!(r#"{BUDGET}, "penalty": "2d""#)) {
        assert_eq!(retry_until_spent(&mut proxy).number("retry-after"), Some(2 * 86_400));
    }
}

#[test]
fn a_call_that_another_policy_refuses_uses_no_tokens() {
    let once = r#"{"name": "once", "scope": "central", "route": "/v1/chat/*", "key": "body:model", "limit": 1, "window": "1h"}"#;
    let mut proxy = Harness::new(format!(r#"{{"policies": [{{{BUDGET}}}, {once}]}}"#));
    assert_eq!(proxy.admitted(3, &whole(json!({"max_tokens": 500}))), 1);
    assert_eq!(remaining(&mut proxy), 2_000);
}

#[test]
fn usage_during_an_outage_reaches_the_limiter_afterwards() {
    let plan = file(r#""usage_path": "/usage","#, &format!(r#"{BUDGET}, "tier": "*""#));
    let mut proxy = Setup::new(plan).keys(KEYS).start().unwrap();
    let call = streamed(json!({"max_tokens": 5})).key("pro");
    proxy.send(&call);
    proxy.set_outage(Some(Outage::Refused));
    assert_eq!(proxy.send(&call).status, 200);
    proxy.set_outage(None);
    assert_eq!(charged(&mut proxy, "pro"), 2_000);
}

const PRICES: &str = r#""prices": {"gpt-4o*": {"input": 2.5, "cached_input": 1.25, "output": 10},
    "dear": {"input": 1000, "output": 4000}},"#;
const USAGE_PATH: &str = r#""usage_path": "/usage","#;
const SPEND: &str = r#""name": "spend", "tier": "*", "cost": {"llm": "money"}"#;

/// One proxy and a limiter, with [`PRICES`] and these other top-level fields.
fn priced(top_level: &str, fields: &str) -> Harness {
    Setup::new(file(&format!("{PRICES}{USAGE_PATH}{top_level}"), fields))
        .keys(KEYS)
        .start()
        .unwrap()
}

/// A call from the account `acme` that reserves next to nothing, and reports this usage.
fn call_to(model: &str, [input, cached, output]: [u64; 3]) -> Request {
    let usage = json!({"prompt_tokens": input, "completion_tokens": output,
        "prompt_tokens_details": {"cached_tokens": cached}});
    Request::post("/v1/chat/completions", json!({"model": model, "max_tokens": 1}).to_string())
        .key("pro")
        .origin_header("content-type", "application/json")
        .origin_body(json!({"model": model, "choices": [], "usage": usage}).to_string())
}

/// The account's line on the usage page.
fn statement(proxy: &mut Harness) -> Value {
    proxy.advance(seconds(2));
    let page = proxy.send(Request::get("/usage").key("pro")).body;
    serde_json::from_str::<Value>(&page).unwrap()["limits"][0].take()
}

#[test]
fn money_is_charged_by_the_price_of_each_kind_of_token() {
    let mut proxy = priced("", &format!(r#"{SPEND}, "limit": 12.5, "window": "month""#));
    // 400 tokens at 2.5, 600 at 1.25 and 100 at 10, each for a million.
    proxy.send(call_to("gpt-4o", [1_000, 600, 100]));
    let line = statement(&mut proxy);
    assert_eq!([&line["limit"], &line["used"], &line["remaining"]], [12.5, 0.00275, 12.49725]);
    assert_eq!(line["is_money"], true);

    // A model with no price costs as much as the dearest.
    proxy.send(call_to("unheard-of", [1_000, 0, 100]));
    assert_eq!(statement(&mut proxy)["used"], 1.40275);
    let page = proxy.send(Request::get("/usage").key("pro").header("accept", "text/html")).body;
    assert!(["12.50 per month", ">1.40275<"].iter().all(|text| page.contains(text)), "{page}");
}

#[test]
fn a_budget_above_32_bits_of_millionths_needs_no_algorithm_and_holds() {
    let three_thousand = call_to("dear", [3_000_000, 0, 0]);
    for scope in SCOPES {
        let fields = format!(
            r#""name": "spend", "cost": {{"llm": "money"}}, "limit": 9000.25, "window": "10m", {scope},
            "advertise": true, "response": {{"body": "At most {{limit}}."}}"#
        );
        let styles = r#""response": {"headers": ["x-ratelimit", "draft-11"]},"#;
        let mut proxy = Harness::new(file(&format!("{PRICES}{styles}"), &fields));
        assert_eq!(proxy.admitted(3, &three_thousand), 3, "{scope}");
        proxy.advance(seconds(1));
        let last = proxy.send(&three_thousand);
        assert_eq!((last.status, last.number("x-ratelimit-limit")), (200, Some(9_001)));
        assert_eq!(last.header("ratelimit-policy"), Some(r#""spend";q=9001;w=600"#));
        proxy.advance(seconds(1));
        let refused = proxy.send(&three_thousand);
        assert_eq!((refused.status, &*refused.body), (429, "At most 9000.25."));
        assert_eq!(refused.number("x-ratelimit-remaining"), Some(0));
    }
}

#[test]
fn a_header_says_that_no_money_is_left_only_when_that_is_so() {
    let mut proxy = priced("", &format!(r#"{SPEND}, "limit": 0.25, "burst": 0.5, "window": "1h""#));
    let admitted = proxy.send(call_to("gpt-4o", [1, 0, 1]));
    assert_eq!(
        ["x-ratelimit-limit", "x-ratelimit-remaining"].map(|name| admitted.number(name)),
        [Some(1); 2]
    );
    assert_eq!(statement(&mut proxy)["burst"], 0.5);
}

#[test]
fn an_override_in_money_limits_an_unlimited_plan() {
    let overrides = r#""overrides": {"acme": {"spend": 5000.5}},"#;
    let mut proxy =
        priced(overrides, &format!(r#"{SPEND}, "limit": "unlimited", "window": "month""#));
    let call = call_to("dear", [4_500_000, 0, 0]);
    proxy.send(&call);
    assert_eq!(statement(&mut proxy)["remaining"], 500.5);
    assert_eq!(proxy.admitted(3, &call), 1);
    proxy.advance(seconds(5));
    let listed = &proxy.top().near_quota[0];
    assert_eq!([listed.limit, listed.remaining], [Figure::Money(5_000.5), Figure::Money(0.0)]);
}

#[test]
fn tokens_are_not_read_as_money_when_a_policy_changes_its_unit() {
    let in_money = format!(r#"{SPEND}, "limit": 5000, "window": "month""#);
    let in_tokens = file(USAGE_PATH, &in_money.replace("money", "tokens"));
    let in_money = file(&format!("{PRICES}{USAGE_PATH}"), &in_money);
    let mut proxy = Setup::new(in_tokens).keys(KEYS).start().unwrap();
    let call = call_to("gpt-4o", [3_000, 0, 0]);
    proxy.send(&call);
    assert_eq!(statement(&mut proxy)["used"], 3_000);

    // Until the proxy has the new file too, its tokens are held to its own limit.
    proxy.reload_limiter(&in_money).unwrap();
    assert_eq!(proxy.admitted(3, &call), 1);
    proxy.reload_proxies(&in_money).unwrap();
    proxy.send(&call);
    assert_eq!(statement(&mut proxy)["used"], 0.0075);
}

#[test]
fn headers_describe_the_smaller_share_of_money_and_tokens() {
    let spend = r#"{"name": "spend", "cost": {"llm": "money"}, "limit": 100, "window": "1d", "advertise": true}"#;
    let mut proxy = Harness::new(format!(r#"{{{PRICES} "policies": [{{{BUDGET}}}, {spend}]}}"#));
    proxy.send(whole(json!({"max_tokens": 5})));
    assert_eq!(remaining(&mut proxy), 2_000);
}
