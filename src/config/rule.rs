//! A policy's numbers: `algorithm`, `limit`, `window` and `burst`.

use super::duration;
use super::json::{Node, Object};
use crate::prelude::*;
use crate::{Algorithm, Rule, Span, Units, Window};

/// A bucket's state is its tokens times its window's milliseconds, and has to fit 64 bits.
const MAX_BUCKET_WINDOW: Span = Span::DAY.times(31);
/// A log can take 16 bytes for each unit.
const MAX_LOG_LIMIT: Units = 100_000;

#[derive(Clone, Copy)]
pub struct Numbers {
    /// As [`Policy::shape`](crate::Policy::shape).
    pub shape: Option<Rule>,
    pub is_unlimited: bool,
}

pub fn read(policy: &Object) -> Option<Numbers> {
    let limit = policy.require("limit").and_then(limit);
    let is_unlimited = limit == Some(None);
    if is_unlimited {
        for field in ["algorithm", "burst", "cost", "enforce_percent", "on_failure", "strict"] {
            policy.useless(field, "the limit is \"unlimited\"");
        }
        if policy.get("window").is_none() {
            return Some(Numbers { shape: None, is_unlimited });
        }
    }
    let window = policy.require("window").and_then(duration::window);
    let burst = policy.optional("burst", 0, |node| node.integer(0..=Units::MAX));
    let names = Algorithm::ALL.map(|algorithm| (algorithm.name(), algorithm));
    let algorithm = match policy.get("algorithm") {
        Some(node) => node.choice(&names)?,
        None if policy.get("burst").is_some() => Algorithm::TokenBucket,
        None if window?.length() >= Span::DAY => Algorithm::FixedWindow,
        None => Algorithm::SlidingCounter,
    };
    if algorithm != Algorithm::TokenBucket {
        policy.useless("burst", "only \"token_bucket\" has a burst");
    }
    let window = window?;
    if window == Window::Month && algorithm != Algorithm::FixedWindow {
        return policy
            .get("window")?
            .fault("\"month\" works only with \"fixed_window\", and so without a burst");
    }
    if algorithm == Algorithm::TokenBucket && window.length() > MAX_BUCKET_WINDOW {
        return policy
            .get("window")?
            .fault(format_args!("of a token bucket can be at most {MAX_BUCKET_WINDOW}"));
    }
    let rule = Rule { algorithm, limit: limit?.unwrap_or(0), burst: burst?, window };
    if limit == Some(Some(0)) && rule.burst > 0 {
        policy.useless("burst", "a limit of 0 refuses all");
    }
    if let Some(problem) = excess(&rule) {
        return policy.get("limit")?.fault(problem);
    }
    Some(Numbers { shape: Some(rule), is_unlimited })
}

/// What is too large about the rule's limit, if anything.
pub fn excess(rule: &Rule) -> Option<String> {
    if rule.limit.checked_add(rule.burst).is_none() {
        return Some(format!("and burst together can be at most {}", Units::MAX));
    }
    (rule.algorithm == Algorithm::SlidingLog && rule.limit > MAX_LOG_LIMIT).then(|| {
        format!("of a \"sliding_log\" can be at most {MAX_LOG_LIMIT}; use \"sliding_counter\"")
    })
}

/// A number, or `None` for `"unlimited"`.
pub fn limit(node: Node) -> Option<Option<Units>> {
    match node.as_text() {
        Some(text) if text.trim().eq_ignore_ascii_case("unlimited") => Some(None),
        Some(_) => node.fault("must be a number without quotes, or \"unlimited\""),
        None => node.integer(0..=Units::MAX).map(Some),
    }
}
