//! A policy's numbers: `algorithm`, `limit`, `window` and `burst`.

use super::duration;
use super::json::{Node, Object};
use crate::{Algorithm, Rule, Span, Units, Window};

/// A bucket's state is its tokens times its window's milliseconds, and has to fit 64 bits.
const MAX_BUCKET_WINDOW: Span = Span::DAY.times(31);

/// The rule of a policy, which is `None` if it is unlimited, and its window.
pub fn read(policy: &Object) -> Option<(Option<Rule>, Option<Window>)> {
    let limit = policy.require("limit").and_then(limit);
    if limit == Some(None) {
        for field in ["algorithm", "burst", "cost", "enforce_percent"] {
            policy.useless(field, "the limit is \"unlimited\"");
        }
        return Some((
            None,
            policy.optional("window", None, |node| duration::window(node).map(Some))?,
        ));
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
    let (limit, burst) = (limit??, burst?);
    if limit == 0 && burst > 0 {
        policy.useless("burst", "a limit of 0 refuses all");
    }
    if limit.checked_add(burst).is_none() {
        return policy
            .get("burst")?
            .fault(format_args!("and limit together can be at most {}", Units::MAX));
    }
    Some((Some(Rule { algorithm, limit, burst, window }), Some(window)))
}

/// A number, or `None` for `"unlimited"`.
pub fn limit(node: Node) -> Option<Option<Units>> {
    match node.as_text() {
        Some(text) if text.trim().eq_ignore_ascii_case("unlimited") => Some(None),
        Some(_) => node.fault("must be a number without quotes, or \"unlimited\""),
        None => node.integer(0..=Units::MAX).map(Some),
    }
}
