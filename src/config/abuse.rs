//! Parses the fields that make abuse expensive: a policy's `penalty` and `action`, and the
//! file's `connections`.

use super::ConnectionLimits;
use super::json::{Node, Object};
use super::{Limit, duration, rule};
use crate::config::Action;
use crate::prelude::*;
use crate::request::client_ip::ClientIp;
use crate::request::key::{Key, Part};
use crate::{Algorithm, Millis, Rule};

pub const CONNECTIONS_FIELDS: &[&str] = &["limit", "window", "concurrent"];
const MAX_BLOCKS: usize = 32;

/// Reads the block lengths in a policy's `penalty`. The list is empty if the policy has none.
pub fn blocks(policy: &Object, key: Option<&Key>) -> Option<Vec<Millis>> {
    policy.optional("penalty", vec![], |list| {
        let is_everybody = |key: &Key| {
            key.parts == [Part::Global]
                || (key.parts == [Part::Ip] && key.prefixes.ipv4.min(key.prefixes.ipv6) == 0)
        };
        if key.is_some_and(is_everybody) {
            return list
                .fault("cannot work with a key that all share, as it would block everybody");
        }
        list.nonempty_list(MAX_BLOCKS, |node| duration::span(node, duration::MAX_WINDOW))
    })
}

/// A denial is a refusal that needs no counter.
const ACTIONS: [(&str, Action); 3] =
    [("refuse", Action::Refuse), ("tag", Action::Tag), ("deny", Action::Refuse)];

pub fn is_denial(policy: &Object) -> bool {
    let action = policy.get("action").and_then(Node::as_text);
    action.is_some_and(|action| action.trim().eq_ignore_ascii_case("deny"))
}

pub fn action(policy: &Object, rule: Option<Rule>) -> Option<Action> {
    policy.optional("action", Action::Refuse, |node| match node.choice(&ACTIONS)? {
        Action::Tag if rule.is_some_and(|rule| rule.algorithm == Algorithm::LeakyBucket) => node
            .fault("\"tag\" cannot work on a queue, as tagged requests would pass those that wait"),
        action => Some(action),
    })
}

pub fn connections(file: &Object, client_ip: Option<&ClientIp>) -> Option<ConnectionLimits> {
    let Some(node) = file.get("connections") else { return Some(ConnectionLimits::default()) };
    if matches!(client_ip, Some(ClientIp::TrustHost)) {
        node.reject(
            "cannot work with \"trust_proxy_address\", as any peer may then be a load balancer; \
             list yours in \"trusted_proxies\" instead",
        );
    }
    let fields = node.object(CONNECTIONS_FIELDS)?;
    let concurrent = fields.optional("concurrent", None, |node| {
        node.wide_integer(1..=crate::algorithm::MAX_PERMITS).map(|limit| Some(rule::permits(limit)))
    });
    let rate = match fields.get("limit").or(fields.get("window")) {
        Some(_) => rule::read(&fields).map(Limit::rule)?,
        None => None,
    };
    match (rate, concurrent?) {
        (None, None) => node.fault("needs \"limit\" and \"window\", or \"concurrent\""),
        (Some(Rule { limit: 0, .. }), _) => {
            node.fault("has a limit of 0, which would close every connection")
        }
        (rate, concurrent) => Some(ConnectionLimits { rate, concurrent }),
    }
}
