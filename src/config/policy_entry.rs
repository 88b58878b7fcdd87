//! One entry of `policies`.

use super::json::{Node, Object};
use super::matching::{self, MAX_ENTRIES};
use super::name::{self, Names};
use super::{
    abuse, body, body_cost, calendar, condition, count, distinct, duration, fair_queue, instant,
    key, plan_fields, reputation, rule, sync, template, unit,
};
use crate::algorithm::{Obedience, Pause, Penalty};
use crate::config::{Action, Body, Condition, Limit, MAX_WILDCARDS, Scope, Settlement, Share};
use crate::config::{Tiers, Unit};
use crate::prelude::*;
use crate::request::key::{Key, Part};
use crate::{Algorithm, Millis, Policy};

const MAX_POLICIES: usize = 2_000;
const MAX_DESCRIPTION_BYTES: usize = 1_024;

pub const POLICY_FIELDS: &[&str] = &[
    "name",
    "description",
    "route",
    "except_route",
    "methods",
    "hosts",
    "when",
    "unless",
    "until",
    "tier",
    "key",
    "ipv4_prefix",
    "ipv6_prefix",
    "ignore_case",
    "unit",
    "algorithm",
    "limit",
    "window",
    "time_zone",
    "burst",
    "overage",
    "ttl",
    "max_wait",
    "priority",
    "fair_by",
    "weights",
    "obey_retry_after",
    "reputation",
    "cost",
    "penalty",
    "count",
    "action",
    "scope",
    "on_failure",
    "strict",
    "sync_every",
    "mode",
    "enforce_percent",
    "advertise",
    "response",
];

/// The fields that a policy with `action: "deny"` can have. All others are about counting.
const DENIAL_FIELDS: &[&str] = &[
    "name",
    "description",
    "route",
    "except_route",
    "methods",
    "hosts",
    "when",
    "unless",
    "until",
    "tier",
    "action",
    "mode",
    "response",
];

pub fn policies(list: Node) -> Option<Vec<Policy>> {
    let mut names = Names::default();
    let policies = list.list(MAX_POLICIES, |node| {
        let mut fields = node.called("this policy").object(POLICY_FIELDS)?;
        if abuse::is_denial(&fields) {
            fields.keep_only(DENIAL_FIELDS, "the action \"deny\" counts nothing");
        }
        policy(&fields, &mut names).inspect(|policy| {
            body::require_route(&fields, policy);
            unit::reject_unfit_fields(&fields, policy);
            super::overage::reject_if_unfit(&fields, policy);
            fair_queue::reject_if_unfit(&fields, policy);
            distinct::reject_if_unfit(&fields, policy);
        })
    })?;
    super::queues::reject_overlaps(list, &policies);
    name::reject_mixed_units(list, &policies);
    let wildcards: usize =
        policies.iter().flat_map(Policy::conditions).map(Condition::wildcards).sum();
    if wildcards > MAX_WILDCARDS {
        list.reject(format_args!(
            "have {wildcards} values with \"*\" in their conditions, and the limit is {MAX_WILDCARDS}"
        ));
    }
    Some(policies)
}

/// Whether `mode` says `shadow`.
pub fn is_shadow(fields: &Object) -> Option<bool> {
    fields.optional("mode", false, |node| node.choice(&[("enforce", false), ("shadow", true)]))
}

fn policy(fields: &Object, names: &mut Names) -> Option<Policy> {
    let routes = matching::routes(fields);
    let known_routes = routes.as_deref().unwrap_or_default();
    let except_routes = matching::except_routes(fields, known_routes);
    let methods = fields
        .optional("methods", vec![], |list| list.nonempty_list(MAX_ENTRIES, matching::method));
    let hosts =
        fields.optional("hosts", vec![], |list| list.nonempty_list(MAX_ENTRIES, matching::host));
    let key = key::key(fields, routes.as_deref());
    let tiers = plan_fields::tiers(fields);
    let [when, unless] = ["when", "unless"].map(|field| {
        fields.optional(field, None, |node| condition::read(node, routes.as_deref()).map(Some))
    });
    let until = fields.optional("until", None, |node| node.parsed(instant::parse).map(Some));
    let description = fields.optional("description", None, |node| description(node).map(Some));
    let is_denial = abuse::is_denial(fields);
    let (scope, limit) = if is_denial {
        (Some(Scope::Proxy), Some(Limit::Deny))
    } else {
        (plan_fields::scope(fields), rule::read(fields))
    };
    let time_zone = calendar::time_zone(fields);
    let shape = limit.and_then(Limit::shape);
    if scope == Some(Scope::Proxy)
        && shape.is_some_and(|rule| rule.algorithm == Algorithm::SlidingLog)
    {
        fields.get("algorithm")?.reject(
            "\"sliding_log\" needs \"scope\": \"central\", as a proxy's counters have a fixed size",
        );
    }
    let cost =
        matching::cost(fields, known_routes, except_routes.as_deref().unwrap_or_default(), shape);
    let blocks = abuse::blocks(fields, key.as_ref());
    let count = count::count(fields, shape, cost.as_ref());
    let distinct = distinct::read(fields, routes.as_deref());
    let fair_queue = fair_queue::read(fields, routes.as_deref());
    let longest_pause = fields.optional("obey_retry_after", None, longest_pause);
    let action = abuse::action(fields, shape);
    let enforced = enforced(fields, key.as_ref());
    let unit = unit::unit(fields);
    let is_plan = fields.get("tier").is_some()
        && !is_denial
        && !fair_queue::is_adaptive(fields)
        && unit == Some(Unit::Request);
    let advertise = fields.optional("advertise", is_plan, Node::boolean);
    let response = response(fields, action, limit);
    let name = match fields.get("name") {
        Some(node) => node.parsed(name::written),
        None => name::derived(fields, routes.as_deref()?, tiers.as_ref()?, limit?),
    }?;
    let tiers = tiers?;
    names.take(fields, &name, &tiers);
    let key = key?;
    let blocks = Some(blocks?).filter(|blocks| !blocks.is_empty());
    let (cost, count) = (cost?, count?);
    let (when, unless) = (when?, unless?);
    let names_account = when.iter().chain(&unless).any(Condition::names_account);
    let (distinct, fair_queue) = (distinct?, fair_queue?);
    let counts_accounts = distinct.as_ref().is_some_and(|value| value.parts == [Part::Account]);
    let shares_by_account =
        fair_queue.as_ref().and_then(|queue| fair_queue::field_needing_caller(fields, queue));
    let mut policy = Policy {
        distinct,
        fair_queue,
        obedience: None,
        reputation: None,
        sync_every: None,
        settlement: Settlement::of(shape, &cost, count.as_ref()),
        penalty: blocks
            .map(|blocks| Penalty { blocks, identity: name::identity(&name, &key, "penalty", "") }),
        count,
        action: action?,
        identity: name::counters_identity(&name, &key, shape, body_cost::denomination(fields)),
        name,
        routes: routes?,
        except_routes: except_routes?,
        methods: methods?,
        hosts: hosts?,
        needs_caller: tiers != Tiers::Untiered
            || key.parts.contains(&Part::Account)
            || names_account
            || counts_accounts
            || shares_by_account.is_some(),
        when,
        unless,
        until: until?,
        key,
        tiers,
        scope: scope?,
        unit: unit?,
        limit: limit?,
        time_zone: time_zone?,
        cost,
        enforced: enforced?,
        advertise: advertise?,
        description: description?,
        response: response?,
    };
    if let Some(part) = policy.distinct.as_ref().and_then(|value| value.parts.first()) {
        policy.identity = policy.identity_for(&format!("distinct {part}"));
    }
    policy.obedience =
        longest_pause?.map(|longest| Obedience { longest, identity: policy.identity_for("pause") });
    policy.reputation = reputation::read(fields, &policy)?;
    policy.sync_every = sync::read(fields, &policy)?;
    Some(policy)
}

/// Reads `obey_retry_after`.
fn longest_pause(node: Node) -> Option<Option<Millis>> {
    match node.as_boolean() {
        Some(is_obeyed) => Some(is_obeyed.then_some(Millis::HOUR)),
        None if node.as_text().is_some() => duration::span(node, Pause::LONGEST).map(Some),
        None => node.fault("must be true, or the longest pause, such as \"5m\""),
    }
}

fn description(node: Node) -> Option<String> {
    let text = node.text()?;
    if text.len() > MAX_DESCRIPTION_BYTES {
        return node
            .fault(format_args!("is longer than the limit of {MAX_DESCRIPTION_BYTES} bytes"));
    }
    Some(text.into())
}

fn response(fields: &Object, action: Option<Action>, limit: Option<Limit>) -> Option<Option<Body>> {
    if action == Some(Action::Tag) {
        fields.useless("response", "the action \"tag\" refuses nobody");
    } else if matches!(limit, Some(Limit::Unlimited(None))) {
        fields.useless("response", "the limit is \"unlimited\"");
    }
    let is_denial = matches!(limit, Some(Limit::Deny));
    fields.optional("response", None, |node| template::read_for_policy(node, is_denial).map(Some))
}

fn enforced(fields: &Object, key: Option<&Key>) -> Option<Share> {
    let share = fields.optional("enforce_percent", Share::ALL, |node| match node.number()? {
        percent if !(0.0..=100.0).contains(&percent) => node.fault("must be from 0 to 100"),
        percent => Some(Share((percent * 100.0 + 0.5) as u16)),
    });
    let is_global = key.is_some_and(|key| key.parts == [Part::Global]);
    if is_global && share.is_some_and(|share| share != Share::ALL && share != Share::NONE) {
        fields.useless("enforce_percent", "it picks among keys, and \"global\" is one key");
    }
    if is_shadow(fields)? { Some(Share::NONE) } else { share }
}
