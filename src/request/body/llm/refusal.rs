//! Refusals in the form that each API's SDK turns into its own exceptions.

use super::endpoint::Api;
use crate::prelude::*;
use crate::time::Millis;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The request will fit after this wait, and the SDK may send it again by itself.
    SlowDown { wait: Millis },
    /// A quota is spent. The SDK should give up, and tell its user.
    OutOfBudget,
    /// The request's estimate is above the whole limit, so no wait can help.
    NeverFits,
}

/// A response with the content type `application/json`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ErrorResponse {
    pub status: u16,
    /// The headers that only these SDKs read. `Retry-After` and the rate-limit headers are not among them.
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
}

impl Refusal {
    /// A request that can never fit gets 400, which no SDK retries. So does a spent budget on Bedrock,
    /// as it does from Bedrock itself. The others get 429.
    pub fn response(self, api: Api, policy: &str) -> ErrorResponse {
        let status = match (self, api) {
            (Refusal::NeverFits, _) | (Refusal::OutOfBudget, Api::Bedrock) => 400,
            _ => 429,
        };
        let mut headers = vec![match self {
            Refusal::SlowDown { wait } => ("retry-after-ms", wait.0.to_string()),
            Refusal::OutOfBudget | Refusal::NeverFits => ("x-should-retry", "false".into()),
        }];
        let message = self.message(&escaped(policy));
        let body = match api {
            Api::OpenAi => self.for_openai(&message),
            Api::Anthropic => self.for_anthropic(&message),
            Api::Gemini => self.for_gemini(&message, status),
            Api::Bedrock => {
                headers.push(("x-amzn-errortype", self.bedrock_exception().into()));
                format!(r#"{{"message":"{message}"}}"#)
            }
            Api::Ollama => format!(r#"{{"error":"{message}"}}"#),
        };
        ErrorResponse { status, headers, body }
    }

    fn message(self, policy: &str) -> String {
        match self {
            Refusal::SlowDown { wait } => {
                format!("Rate limit reached for {policy}. Try again in {} s.", whole_seconds(wait))
            }
            Refusal::OutOfBudget => format!("Too little is left of the budget for {policy}."),
            Refusal::NeverFits => format!(
                "This request is larger than the whole limit for {policy}. Shorten its input, or ask for less output."
            ),
        }
    }

    fn for_openai(self, message: &str) -> String {
        let (kind, code) = match self {
            Refusal::SlowDown { .. } => ("tokens", "rate_limit_exceeded"),
            Refusal::OutOfBudget => ("insufficient_quota", "insufficient_quota"),
            Refusal::NeverFits => ("invalid_request_error", "request_too_large"),
        };
        format!(
            r#"{{"error":{{"message":"{message}","type":"{kind}","param":null,"code":"{code}"}}}}"#
        )
    }

    fn for_anthropic(self, message: &str) -> String {
        let kind = match self {
            Refusal::SlowDown { .. } | Refusal::OutOfBudget => "rate_limit_error",
            Refusal::NeverFits => "invalid_request_error",
        };
        format!(r#"{{"type":"error","error":{{"type":"{kind}","message":"{message}"}}}}"#)
    }

    fn for_gemini(self, message: &str, status: u16) -> String {
        let (name, details) = match self {
            Refusal::SlowDown { wait } => {
                let kind = "type.googleapis.com/google.rpc.RetryInfo";
                let seconds = whole_seconds(wait);
                ("RESOURCE_EXHAUSTED", format!(r#"{{"@type":"{kind}","retryDelay":"{seconds}s"}}"#))
            }
            Refusal::OutOfBudget => ("RESOURCE_EXHAUSTED", String::new()),
            Refusal::NeverFits => ("INVALID_ARGUMENT", String::new()),
        };
        format!(
            r#"{{"error":{{"code":{status},"message":"{message}","status":"{name}","details":[{details}]}}}}"#
        )
    }

    fn bedrock_exception(self) -> &'static str {
        match self {
            Refusal::SlowDown { .. } => "ThrottlingException",
            Refusal::OutOfBudget => "ServiceQuotaExceededException",
            Refusal::NeverFits => "ValidationException",
        }
    }
}

fn whole_seconds(wait: Millis) -> u64 {
    wait.0.div_ceil(1_000)
}

/// The text as it is written inside a JSON string.
fn escaped(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        match character {
            '"' | '\\' | ..' ' => escaped += &format!("\\u{:04x}", u32::from(character)),
            _ => escaped.push(character),
        }
    }
    escaped
}
