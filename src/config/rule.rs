//! Parses a policy's numbers: `algorithm`, `limit`, `window`, `burst`, `overage` and `ttl`.

use core::num::NonZeroU64;

use super::json::{Node, Object};
use super::{Limit, body_cost, distinct, duration, fair_queue};
use crate::algorithm::{MAX_NARROW_UNITS, MAX_PERMITS, MAX_UNITS, Overage};
use crate::prelude::*;
use crate::{Algorithm, Denomination, Millis, Rule, Units, Window};

/// A bucket stores its tokens times its window in milliseconds, and that product has to fit in 64 bits.
const MAX_BUCKET_WINDOW: Millis = Millis::DAY.times(31);
/// A sliding log can take 16 bytes for each unit, so this keeps one counter's entries to 1.6 MB.
const MAX_LOG_LIMIT: Units = 100_000;
const MAX_WAIT: Millis = Millis::HOUR;
/// Envoy's default `stream_idle_timeout`.
const IDLE_TIMEOUT: Millis = Millis::MINUTE.times(5);
const DEFAULT_TTL: Window = Window::Every(NonZeroU64::MIN.saturating_add(Millis::MINUTE.0 - 1));

pub fn read(policy: &Object) -> Option<Limit> {
    if fair_queue::is_adaptive(policy) {
        return adaptive(policy);
    }
    let denomination = body_cost::denomination(policy);
    let limit = policy.require("limit").and_then(|node| limit(node, denomination));
    let is_unlimited = limit == Some(None);
    if is_unlimited {
        for field in [
            "algorithm",
            "burst",
            "overage",
            "enforce_percent",
            "on_failure",
            "strict",
            "ttl",
            "penalty",
            "count",
            "action",
            "max_wait",
            "obey_retry_after",
            "reputation",
        ] {
            policy.useless(field, "the limit is \"unlimited\"");
        }
        // An override gives it a limit, which has to count what the policy's namesakes count.
        if policy.get("window").is_none() || body_cost::written_measure(policy).is_none() {
            policy.useless("cost", "the limit is \"unlimited\"");
        }
        if policy.get("window").is_none() {
            return Some(Limit::Unlimited(None));
        }
    }
    let mut names = Algorithm::ALL.map(|algorithm| (algorithm.name(), algorithm)).to_vec();
    // It has been read above, and is here so that an error suggests it.
    names.push(("adaptive", Algorithm::Concurrency));
    let written = policy.optional("algorithm", None, |node| node.choice(&names).map(Some));
    let window = if written == Some(Some(Algorithm::Concurrency)) {
        policy.useless("window", "\"concurrency\" counts requests in flight, and has a \"ttl\"");
        policy.optional("ttl", DEFAULT_TTL, ttl)
    } else {
        policy.useless("ttl", "only the algorithm \"concurrency\" has one");
        policy.require("window").and_then(duration::window)
    };
    let burst = policy.optional("burst", 0, |node| units(node, MAX_NARROW_UNITS, denomination));
    let overage = policy.optional("overage", 0, |node| overage(node, denomination));
    let algorithm = match written? {
        Some(algorithm) => algorithm,
        None if policy.get("burst").is_some() => Algorithm::TokenBucket,
        None if policy.get("overage").or(distinct::written(policy)).is_some() => {
            Algorithm::FixedWindow
        }
        // No other algorithm holds more than 4,294 of a currency, and a raise must not change the algorithm.
        None if denomination == Denomination::Money => Algorithm::FixedWindow,
        None if window?.length() >= Millis::DAY => Algorithm::FixedWindow,
        None => Algorithm::SlidingCounter,
    };
    if !algorithm.is_bucket() {
        policy.useless("burst", "only \"token_bucket\" and \"leaky_bucket\" have a burst");
    }
    let window = window?;
    if window.in_utc() == Window::Month && algorithm != Algorithm::FixedWindow {
        return policy.get("window")?.fault(format_args!(
            "\"{window}\" works only with \"fixed_window\", and so without a burst"
        ));
    }
    if algorithm.is_bucket() && window.length() > MAX_BUCKET_WINDOW {
        return policy
            .get("window")?
            .fault(format_args!("of a bucket can be at most {MAX_BUCKET_WINDOW}"));
    }
    let rule =
        Rule { algorithm, limit: limit?.unwrap_or(0), burst: burst?, overage: overage?, window };
    if limit == Some(Some(0)) && rule.burst > 0 {
        policy.useless("burst", "a limit of 0 refuses all");
    }
    if let Some(problem) = excess(&rule, denomination) {
        return policy.get("limit")?.fault(problem);
    }
    if rule.longest_wait() > IDLE_TIMEOUT {
        policy
            .get("burst")?
            .note("lets a request wait over 5m; raise Envoy's stream_idle_timeout to match");
    }
    Some(if is_unlimited { Limit::Unlimited(Some(rule)) } else { Limit::Finite(rule) })
}

/// An adaptive limit counts permits, and `limit` is their ceiling.
fn adaptive(policy: &Object) -> Option<Limit> {
    for field in ["window", "burst", "overage", "ttl"] {
        policy.useless(field, "\"adaptive\" finds by itself how many requests may be in flight");
    }
    let ceiling = policy.optional("limit", MAX_PERMITS, |node| node.wide_integer(1..=MAX_PERMITS));
    Some(Limit::Finite(permits(ceiling?)))
}

/// Returns a concurrency rule with `limit` permits and the default `ttl`.
pub fn permits(limit: Units) -> Rule {
    Rule { algorithm: Algorithm::Concurrency, limit, burst: 0, overage: 0, window: DEFAULT_TTL }
}

fn overage(node: Node, denomination: Denomination) -> Option<Units> {
    Some(limit(node, denomination)?.unwrap_or(Overage::UNLIMITED))
}

fn ttl(node: Node) -> Option<Window> {
    match duration::span(node, duration::MAX_WINDOW)? {
        ttl if ttl < Millis::SECOND => {
            node.fault("must be at least 1s, to leave time for renewing a permit")
        }
        ttl => Window::every(ttl),
    }
}

/// Returns an error message if the rule's numbers are too large for its algorithm.
pub fn excess(rule: &Rule, denomination: Denomination) -> Option<String> {
    let [widest, longest_log] = [MAX_UNITS, MAX_LOG_LIMIT].map(|units| denomination.amount(units));
    Some(match rule.algorithm {
        Algorithm::FixedWindow if rule.limit > MAX_UNITS => format!("can be at most {widest}"),
        Algorithm::SlidingLog if rule.limit > MAX_LOG_LIMIT => {
            format!(
                "of a \"sliding_log\" can be at most {longest_log}; use \"sliding_counter\" or \"fixed_window\""
            )
        }
        Algorithm::Concurrency if rule.limit > MAX_PERMITS => {
            format!("of \"concurrency\" can be at most {MAX_PERMITS}")
        }
        algorithm if rule.limit.saturating_add(rule.burst) > algorithm.max_units() => format!(
            "{} can be at most {} with \"{}\"; \"algorithm\": \"fixed_window\" takes up to {widest}",
            if rule.burst > 0 { "and burst together" } else { "of this policy" },
            denomination.amount(algorithm.max_units()),
            algorithm.name()
        ),
        _ if rule.longest_wait() > MAX_WAIT => format!(
            "would have the last of the burst wait {}, and a queue holds a request for at most {MAX_WAIT}",
            rule.longest_wait()
        ),
        _ => return None,
    })
}

/// Reads a limit. `Some(None)` means `"unlimited"`.
pub fn limit(node: Node, denomination: Denomination) -> Option<Option<Units>> {
    match node.as_text() {
        Some(text) if text.trim().eq_ignore_ascii_case("unlimited") => Some(None),
        Some(_) => node.fault("must be a number without quotes, or \"unlimited\""),
        None => units(node, MAX_UNITS, denomination).map(Some),
    }
}

fn units(node: Node, most: Units, denomination: Denomination) -> Option<Units> {
    match denomination {
        Denomination::Count => node.wide_integer(0..=most),
        Denomination::Money => match body_cost::money(node)? {
            units if units > most => {
                node.fault(format_args!("can be at most {}", denomination.amount(most)))
            }
            units => Some(units),
        },
    }
}
