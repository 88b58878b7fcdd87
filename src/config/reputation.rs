//! Parses a policy's `reputation`.

use super::json::Object;
use super::{duration, rule};
use crate::algorithm::{MAX_REPUTATION_LIMIT, Reputation};
use crate::request::key::Part;
use crate::{Millis, Policy, Rule};

pub const REPUTATION_FIELDS: &[&str] = &["max_limit", "multiple", "memory"];
const DEFAULT_MULTIPLE: f32 = 3.0;
const DEFAULT_MEMORY: Millis = Millis::DAY.times(7);

/// `policy` is what the other fields have made.
pub fn read(fields: &Object, policy: &Policy) -> Option<Option<Reputation>> {
    let Some(node) = fields.get("reputation") else { return Some(None) };
    let own = node.object(REPUTATION_FIELDS)?;
    let Some(rule) = policy.rule() else { return Some(None) };
    if let Some(problem) = obstacle(policy, rule) {
        return node.fault(problem);
    }
    let max_limit = own.require("max_limit").and_then(|node| {
        let limit = node.wide_integer(0..=MAX_REPUTATION_LIMIT)?;
        if limit <= rule.limit {
            return node
                .fault("must be above the policy's \"limit\", which is what a newcomer gets");
        }
        rule::excess(&Rule { limit, ..rule }, policy.denomination())
            .map_or(Some(limit), |problem| node.fault(problem))
    });
    let multiple = own.optional("multiple", DEFAULT_MULTIPLE, |node| match node.number()? {
        multiple if multiple > 1.0 && multiple <= 1_000.0 => Some(multiple as f32),
        _ => node.fault("must be above 1, or no limit could grow, and at most 1000"),
    });
    let memory =
        own.optional("memory", DEFAULT_MEMORY, |node| duration::span(node, duration::MAX_WINDOW))?;
    if memory < rule.window.length().times(2) {
        return own.get("memory").unwrap_or(node).fault(format_args!(
            "needs a \"memory\" of at least two windows to learn over, and has {memory}"
        ));
    }
    let identity = policy.identity_for("reputation");
    Some(Some(Reputation { max_limit: max_limit?, multiple: multiple?, memory, identity }))
}

fn obstacle(policy: &Policy, rule: Rule) -> Option<&'static str> {
    Some(if !policy.is_central() {
        "needs \"scope\": \"central\", as a proxy's counters are lost when it restarts"
    } else if rule.holds_permits() || rule.queues() {
        "cannot work with \"concurrency\" or a queue, which have no use in a window to learn from"
    } else if rule.limit == 0 {
        "can never take effect, because a newcomer with a limit of 0 can earn nothing"
    } else if rule.overage > 0 || policy.counts_money() {
        "cannot work with \"overage\" or money, where the limit is what a customer has bought"
    } else if policy.has_calendar() {
        "cannot work with a time zone or a billing day"
    } else if policy.distinct.is_some() {
        "cannot work with \"distinct\", whose limit is fixed"
    } else if policy.key.parts == [Part::Global] {
        "needs a key that tells clients apart"
    } else {
        return None;
    })
}
