//! Parses a policy's `sync_every`.

use super::duration;
use super::json::Object;
use crate::config::{OnFailure, Scope};
use crate::{Algorithm, Millis, Policy};

/// A proxy that is killed loses this much usage, and an edge runtime stops an idle one soon after.
const LONGEST_INTERVAL: Millis = Millis(10_000);

/// `policy` is what the other fields have made.
pub fn read(fields: &Object, policy: &Policy) -> Option<Option<Millis>> {
    let Some(node) = fields.get("sync_every") else { return Some(None) };
    let interval = duration::span(node, LONGEST_INTERVAL)?;
    if policy.shape().is_some_and(|rule| interval > rule.window.length()) {
        return node
            .fault("must not be longer than the window, or usage would lapse before it is told");
    }
    obstacle(policy).map_or(Some(Some(interval)), |problem| node.fault(problem))
}

fn obstacle(policy: &Policy) -> Option<&'static str> {
    let Scope::Central { on_failure, is_strict } = policy.scope else {
        return Some(
            "needs \"scope\": \"central\", as a proxy's own counters are never sent anywhere",
        );
    };
    let is_log = policy.shape().is_some_and(|rule| rule.algorithm == Algorithm::SlidingLog);
    Some(if is_strict {
        "cannot work with \"strict\", which asks the limiter every time"
    } else if on_failure != OnFailure::Local {
        "needs \"on_failure\": \"local\", as the proxy decides whether the limiter is there or not"
    } else if policy.holds_permits() || policy.queues() {
        "cannot work with \"concurrency\" or a queue, where every proxy would give out the same places"
    } else if is_log {
        "cannot work with \"sliding_log\", which only the limiter keeps; use \"sliding_counter\""
    } else if policy.distinct.is_some() {
        "cannot work with \"distinct\", whose values cannot be added up"
    } else if policy.penalty.is_some() || policy.reputation.is_some() {
        "cannot work with \"penalty\" or \"reputation\", as the limiter would not see the refusals"
    } else if policy.obedience.is_some() {
        "cannot work with \"obey_retry_after\", as other proxies would go on sending in a pause"
    } else {
        return None;
    })
}
