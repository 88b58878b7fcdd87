//! Turns live blocks and throttles into policies.

use alloc::collections::BTreeMap;

use ipnet::IpNet;

use crate::account::AccountId;
use crate::config::duration::MAX_WINDOW;
use crate::config::{Condition, Limit, Share};
use crate::prelude::*;
use crate::wire::live::{Effect, Rate, Target};
use crate::{Algorithm, Config, Policy, Rule, Window};

/// The rules that share a policy.
enum Group<'a> {
    Networks(Vec<IpNet>),
    Accounts(Vec<AccountId>),
    When(u32, &'a [(String, String)]),
}

/// How many policies these rules add to a file. Each rule with conditions adds one. Addresses share one for
/// each rate, and so do accounts.
pub fn added_policies<'a>(effects: impl IntoIterator<Item = &'a Effect>) -> usize {
    groups(effects.into_iter().map(|effect| (0, effect))).len()
}

/// A rule that this release cannot read is left out, so that the others still hold.
pub(super) fn build(file: &Config, rules: &[(u32, &Effect)]) -> Vec<Policy> {
    let groups = groups(rules.iter().copied()).into_iter();
    groups.filter_map(|(rate, group)| policy(file, rate, group).ok()).collect()
}

pub(super) fn check(file: &Config, target: &Target, rate: Option<Rate>) -> Result<(), String> {
    let group = match target {
        Target::Network(network) => Group::Networks(vec![*network]),
        Target::Account(account) => Group::Accounts(vec![*account]),
        Target::When(pairs) => Group::When(0, pairs),
    };
    policy(file, rate, group).map(drop)
}

/// Each group with its rate, or with `None` if it blocks.
fn groups<'a>(rules: impl Iterator<Item = (u32, &'a Effect)>) -> Vec<(Option<Rate>, Group<'a>)> {
    let mut networks: BTreeMap<Option<Rate>, Vec<IpNet>> = BTreeMap::new();
    let mut accounts: BTreeMap<Option<Rate>, Vec<AccountId>> = BTreeMap::new();
    let mut conditions = Vec::new();
    for (id, effect) in rules {
        let (target, rate) = match effect {
            Effect::Block(target) => (target, None),
            Effect::Throttle(target, rate) => (target, Some(*rate)),
            Effect::Override { .. } | Effect::Unblock(_) => continue,
        };
        match target {
            Target::Network(network) => networks.entry(rate).or_default().push(*network),
            Target::Account(account) => accounts.entry(rate).or_default().push(*account),
            Target::When(pairs) => conditions.push((rate, Group::When(id, pairs))),
        }
    }
    let networks = networks.into_iter().map(|(rate, all)| (rate, Group::Networks(all)));
    let accounts = accounts.into_iter().map(|(rate, all)| (rate, Group::Accounts(all)));
    networks.chain(accounts).chain(conditions).collect()
}

/// A policy's counters are kept by its name, so the name does not change as other rules come and go.
fn policy(file: &Config, rate: Option<Rate>, group: Group) -> Result<Policy, String> {
    let shared_name = |whom: &str| match rate {
        None => format!("live-block-{whom}"),
        Some(Rate { limit, window }) => format!("live-throttle-{whom}-{limit}-per-{window}"),
    };
    let (name, when) = match group {
        Group::Networks(networks) => (shared_name("address"), Condition::of_networks(networks)),
        Group::Accounts(accounts) => (shared_name("account"), Condition::of_accounts(accounts)),
        Group::When(id, pairs) => (format!("live-{id:08x}"), Condition::of_pairs(pairs)?),
    };
    let Some(rate) = rate else { return Ok(Policy::for_each_address(name, when, Limit::Deny)) };
    let mut policy = Policy::for_each_address(name, when, Limit::Finite(rule(rate)?));
    if file.is_shadow {
        policy.enforced = Share::NONE;
    }
    Ok(policy)
}

fn rule(rate: Rate) -> Result<Rule, String> {
    let (algorithm, limit) = (Algorithm::SlidingCounter, rate.limit);
    if limit > algorithm.max_units() {
        return Err(format!("a throttle's limit can be at most {}", algorithm.max_units()));
    }
    let window = Window::every(rate.window)
        .filter(|_| rate.window <= MAX_WINDOW)
        .ok_or_else(|| format!("a throttle's window must be from 1ms to {MAX_WINDOW}"))?;
    Ok(Rule { algorithm, limit, burst: 0, overage: 0, window })
}
