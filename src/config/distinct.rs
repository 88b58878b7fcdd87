//! Parses `count.distinct`, with which a policy counts a key's different values of one part.

use super::json::{Node, Object};
use super::key;
use crate::request::key::{Key, Part};
use crate::request::route::Pattern;
use crate::{Algorithm, Policy, Units, Window};

/// The limiter keeps a key's values in one record, which this holds to about 20 KB.
const MAX_VALUES: Units = 1_000;

pub fn written<'a>(policy: &Object<'a>) -> Option<Node<'a>> {
    Some(policy.get("count")?.peek("distinct")?.called("distinct"))
}

/// The result has the one part.
pub fn read(policy: &Object, routes: Option<&[Pattern]>) -> Option<Option<Key>> {
    let Some(node) = written(policy) else { return Some(None) };
    let key = key::further_key(policy, node, routes)?;
    if key.parts.len() > 1 {
        return node.fault("must be one part of a request, such as \"body:username\"");
    }
    Some(Some(key))
}

/// Tells why a rule cannot count distinct values, if its limit is the reason.
pub fn excess(limit: Units) -> Option<&'static str> {
    (limit > MAX_VALUES)
        .then_some("can be at most 1000 with \"distinct\", as each value is remembered")
}

pub fn reject_if_unfit(fields: &Object, policy: &Policy) {
    let (Some(node), Some(value), Some(rule)) = (written(fields), &policy.distinct, policy.rule())
    else {
        return;
    };
    if let Some((limit, problem)) = fields.get("limit").zip(excess(rule.limit)) {
        limit.reject(problem);
    }
    if rule.algorithm != Algorithm::FixedWindow {
        node.reject("works only with \"fixed_window\", and so without a burst, as values are counted in each window");
    } else if !matches!(rule.window, Window::Every(_)) || policy.has_calendar() {
        node.reject("needs a window of a fixed length in UTC, such as \"1d\" or \"30d\"");
    } else if value.parts.iter().any(|part| policy.key.parts.contains(part))
        && value.parts != [Part::Ip]
    {
        node.reject("is part of the key too, so each counter would have only one value");
    } else if value.parts == policy.key.parts && value.prefixes == policy.key.prefixes {
        node.reject(
            "is the key too, so each counter would have only one value; write another \"key\"",
        );
    }
    for field in ["cost", "overage"] {
        fields.useless(field, "with \"distinct\" each new value costs one unit of the limit");
    }
}
