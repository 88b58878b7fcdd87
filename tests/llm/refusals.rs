use levee::Millis;
use levee::request::body::llm::{Api, Refusal};
use serde_json::Value;

const REFUSALS: [Refusal; 3] =
    [Refusal::SlowDown { wait: Millis(1_500) }, Refusal::OutOfBudget, Refusal::NeverFits];

/// Each API, with where its SDK finds the message.
const APIS: [(Api, &str); 5] = [
    (Api::OpenAi, "/error/message"),
    (Api::Anthropic, "/error/message"),
    (Api::Gemini, "/error/message"),
    (Api::Bedrock, "/message"),
    (Api::Ollama, "/error"),
];

fn field(refusal: Refusal, api: Api, pointer: &str) -> String {
    let body: Value = serde_json::from_str(&refusal.response(api, "a \"b\"\n\\ é").body).unwrap();
    body.pointer(pointer).and_then(Value::as_str).unwrap_or_default().into()
}

#[test]
fn each_sdk_finds_a_message_that_names_the_policy_and_the_cause() {
    for (api, pointer) in APIS {
        for (refusal, cause) in REFUSALS.into_iter().zip(["again in 2 s", "budget", "whole limit"])
        {
            let message = field(refusal, api, pointer);
            assert!(message.contains("a \"b\"\n\\ é") && message.contains(cause), "{message}");
        }
    }
}

#[test]
fn each_sdk_finds_its_own_codes() {
    for (api, pointer, codes) in [
        (
            Api::OpenAi,
            "/error/code",
            ["rate_limit_exceeded", "insufficient_quota", "request_too_large"],
        ),
        (Api::Anthropic, "/type", ["error"; 3]),
        (
            Api::Anthropic,
            "/error/type",
            ["rate_limit_error", "rate_limit_error", "invalid_request_error"],
        ),
        (
            Api::Gemini,
            "/error/status",
            ["RESOURCE_EXHAUSTED", "RESOURCE_EXHAUSTED", "INVALID_ARGUMENT"],
        ),
        (Api::Gemini, "/error/details/0/retryDelay", ["2s", "", ""]),
    ] {
        assert_eq!(REFUSALS.map(|refusal| field(refusal, api, pointer)), codes);
    }
    let exceptions =
        REFUSALS.map(|refusal| refusal.response(Api::Bedrock, "p").headers[1].1.clone());
    assert_eq!(
        exceptions,
        ["ThrottlingException", "ServiceQuotaExceededException", "ValidationException"]
    );
}

#[test]
fn only_a_request_that_will_fit_is_told_to_come_back() {
    for (api, _) in APIS {
        let [slow, spent, never] = REFUSALS.map(|refusal| refusal.response(api, "p"));
        assert_eq!((slow.status, &slow.headers[0]), (429, &("retry-after-ms", "1500".into())));
        assert_eq!((never.status, &never.headers[0]), (400, &("x-should-retry", "false".into())));
        assert_eq!(spent.headers[0], never.headers[0]);
    }
}
