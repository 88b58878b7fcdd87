//! Parses the fields that say which requests a policy covers and what they cost: routes, methods, hosts
//! and `cost`.

use super::body_cost;
use super::fault::{quoted, suggestion};
use super::json::{Node, Object};
use super::key::header_name;
use crate::algorithm::MAX_UNITS;
use crate::config::Cost;
use crate::prelude::*;
use crate::request::route::Pattern;
use crate::sort::sort;
use crate::{Rule, Units};

/// The most entries in each of a policy's lists.
pub const MAX_ENTRIES: usize = 1_000;
pub const COST_FIELDS: &[&str] =
    &["default", "routes", "response_header", "items", "graphql", "llm", "ask_for_usage"];

const USUAL_METHODS: [&str; 10] =
    ["get", "head", "post", "put", "patch", "delete", "options", "connect", "trace", "query"];

pub fn routes(policy: &Object) -> Option<Vec<Pattern>> {
    policy.optional("route", vec![], |list| {
        list.nonempty_list(MAX_ENTRIES, |node| node.parsed(Pattern::parse))
    })
}

pub fn except_routes(policy: &Object, routes: &[Pattern]) -> Option<Vec<Pattern>> {
    let Some(list) = policy.get("except_route") else { return Some(vec![]) };
    let exceptions = list.nonempty_list(MAX_ENTRIES, |node| {
        node.parsed(|text| within(routes, Pattern::parse(text)?))
    })?;
    let is_excepted = |route: &Pattern| exceptions.iter().any(|exception| exception.covers(route));
    if exceptions.iter().any(Pattern::matches_everything) {
        return list.fault("covers every path, so the policy can never take effect");
    }
    if let Some(route) = routes.iter().find(|route| is_excepted(route)) {
        return list.fault(format_args!(
            "covers all of the route {}, which can then never take effect",
            quoted(&route.text)
        ));
    }
    Some(exceptions)
}

fn within(routes: &[Pattern], pattern: Pattern) -> Result<Pattern, &'static str> {
    if routes.is_empty() || routes.iter().any(|route| route.overlaps(&pattern)) {
        Ok(pattern)
    } else {
        Err("can never take effect, because it is outside the policy's routes")
    }
}

pub fn method(node: Node) -> Option<String> {
    node.parsed(|text| {
        let method = text.trim().to_ascii_lowercase();
        // WebDAV and caches have methods of their own, so only a near miss of a usual method counts as a
        // typo.
        let is_slip = |usual: &&str| strsim::osa_distance(usual, &method) == 1;
        if method.len() > 32 || method.is_empty() || !method.bytes().all(|b| b.is_ascii_alphabetic() || b"-_".contains(&b)) {
            Err("is not one HTTP method; list them as [\"GET\", \"POST\"], or leave the field out for all".into())
        } else if !USUAL_METHODS.contains(&method.as_str()) && USUAL_METHODS.iter().any(is_slip) {
            Err(format!("is not an HTTP method; {}", suggestion(&method, &USUAL_METHODS)))
        } else {
            Ok(method.to_ascii_uppercase())
        }
    })
}

pub fn host(node: Node) -> Option<String> {
    node.parsed(|text| {
        let host = text.trim().to_ascii_lowercase();
        let host = crate::request::without_port(host.as_bytes());
        let name = host.strip_prefix(b"*.").unwrap_or(host);
        let is_ipv6 = name.starts_with(b"[") && crate::request::address::parse(name).is_some();
        let is_name = !name.is_empty() && name.iter().all(|b| b.is_ascii_alphanumeric() || b".-_".contains(b));
        if (is_ipv6 || is_name) && !text.contains('/') {
            Ok(String::from_utf8_lossy(host).into())
        } else {
            Err("is not a host; write one like \"api.example.com\" or \"*.example.com\", with no scheme or path")
        }
    })
}

pub fn cost(
    policy: &Object,
    routes: &[Pattern],
    exceptions: &[Pattern],
    rule: Option<Rule>,
) -> Option<Cost> {
    let units = |node: Node| match (
        node.wide_integer(0..=rule.map_or(MAX_UNITS, |rule| rule.algorithm.max_units()))?,
        rule.map_or(0, |rule| rule.ceiling().max(rule.limit)),
    ) {
        (cost, capacity) if capacity > 0 && cost > capacity => node.fault(format_args!(
            "of {cost} could never pass, because the policy holds at most {capacity}"
        )),
        (cost, _) => Some(cost),
    };
    let Some(node) = policy.get("cost") else {
        return Some(Cost::flat(1));
    };
    let cost = if node.is_object() {
        let fields = node.object(COST_FIELDS)?;
        // Beside "llm", the default is a number of tokens, which need not be the policy's unit.
        let default = match fields.get("llm") {
            Some(_) => Some(1),
            None => fields.optional("default", 1, |node| units(node.called("a default cost"))),
        };
        let routes = fields.optional("routes", vec![], |node| priced_routes(node, routes, units));
        let header = fields.optional("response_header", None, |node| match rule {
            Some(rule) if rule.queues() || rule.holds_permits() => node.fault(format_args!(
                "cannot work with \"{}\", which needs the cost before the request goes on",
                rule.algorithm.name()
            )),
            _ => node.parsed(header_name).map(Some),
        });
        let body = body_cost::read(&fields, rule);
        Cost { default: default?, routes: routes?, response_header: header?, body: body? }
    } else {
        Cost::flat(units(node)?)
    };
    if let Some((route, _)) = cost
        .routes
        .iter()
        .find(|(route, _)| exceptions.iter().any(|exception| exception.covers(route)))
    {
        return node.fault(format_args!(
            "for {} can never take effect, because \"except_route\" covers it",
            quoted(&route.text)
        ));
    }
    let is_priced = |route: &Pattern| cost.routes.iter().any(|(priced, _)| priced.covers(route));
    let is_default_free = cost.default == 0 || (!routes.is_empty() && routes.iter().all(is_priced));
    if cost.response_header.is_none()
        && cost.graphql().is_none()
        && is_default_free
        && cost.routes.iter().all(|(_, units)| *units == 0)
    {
        return node.fault("is 0 for every request, so the policy can never take effect");
    }
    Some(cost)
}

fn priced_routes(
    node: Node,
    routes: &[Pattern],
    units: impl Fn(Node) -> Option<Units>,
) -> Option<Vec<(Pattern, Units)>> {
    let entries = node.entries()?;
    if entries.len() > MAX_ENTRIES {
        return node.fault(format_args!("has more than the limit of {MAX_ENTRIES} entries"));
    }
    let priced = entries.iter().map(|(text, price)| {
        let cost = units(price.called("a cost"));
        match Pattern::parse(text).and_then(|pattern| within(routes, pattern)) {
            Ok(pattern) => Some((pattern, cost?)),
            Err(why) => {
                price.called("the priced route").fault(format_args!("{} {why}", quoted(text)))
            }
        }
    });
    let priced: Vec<_> = priced.collect::<Vec<_>>().into_iter().collect::<Option<_>>()?;
    // The most specific route comes first, and then the most costly. Their order in the file cannot be
    // used, because control planes do not keep it.
    let ranks = priced.iter().zip(0usize..).map(|((pattern, cost), place)| {
        (core::cmp::Reverse((pattern.specificity(), *cost)), place)
    });
    let mut ranks: Vec<_> = ranks.collect();
    sort(&mut ranks);
    ranks.into_iter().map(|(_, place)| priced.get(place).cloned()).collect()
}
