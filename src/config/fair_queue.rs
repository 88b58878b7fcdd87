//! Parses the fields that share permits among callers: `max_wait`, `priority`, `fair_by` and `weights`,
//! and the algorithm `adaptive`, which always does so.

use super::fault::suggestion;
use super::json::{Node, Object};
use super::policy_entry::POLICY_FIELDS;
use super::{duration, key};
use crate::account::{Account, TierId};
use crate::config::Action;
use crate::prelude::*;
use crate::request::key::{Key, Part};
use crate::request::route::Pattern;
use crate::{Config, Millis, Policy};

const MAX_WAIT: Millis = Millis::HOUR;
/// With the callers that have none of them, priorities fit the six bits that workers share.
const MAX_PRIORITIES: usize = 63;
const MAX_WEIGHT: f64 = 1_000.0;

/// How a policy's permits are shared when there are too few.
#[derive(Clone, Debug)]
pub struct FairQueue {
    /// Whether the number of permits follows the origin's health. The rule's limit is then a ceiling.
    pub is_adaptive: bool,
    /// `None` lets an adaptive limit choose by the origin's latency.
    pub max_wait: Option<Millis>,
    /// The most important tier first.
    pub priority: Vec<(TierId, String)>,
    pub weights: Vec<(TierId, String, f32)>,
    /// What tells one tenant from another.
    pub fair_by: Key,
}

impl FairQueue {
    /// 0 is the most important. A caller without an account comes last whatever `anonymous_tier` says.
    pub fn priority_of(&self, account: Option<Account>) -> usize {
        let own = self.priority.iter().position(|(tier, _)| is_on(account, *tier));
        own.unwrap_or(self.priority.len())
    }

    pub fn weight_of(&self, account: Option<Account>) -> f32 {
        let own = self.weights.iter().find(|(tier, ..)| is_on(account, *tier));
        own.map_or(1.0, |(.., weight)| *weight)
    }

    fn tier_names(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let ranked = self.priority.iter().map(|(_, name)| ("priority", name.as_str()));
        ranked.chain(self.weights.iter().map(|(_, name, _)| ("weights", name.as_str())))
    }
}

fn is_on(account: Option<Account>, tier: TierId) -> bool {
    account.is_some_and(|account| account.tier == tier)
}

pub fn is_adaptive(policy: &Object) -> bool {
    let algorithm = policy.get("algorithm").and_then(Node::as_text);
    algorithm.is_some_and(|name| name.trim().eq_ignore_ascii_case("adaptive"))
}

/// The field that has the policy look up its callers, if one does.
pub fn field_needing_caller(policy: &Object, queue: &FairQueue) -> Option<&'static str> {
    let names_account =
        policy.get("fair_by").is_some() && queue.fair_by.parts.contains(&Part::Account);
    queue.tier_names().map(|(field, _)| field).next().or(names_account.then_some("fair_by"))
}

pub fn read(policy: &Object, routes: Option<&[Pattern]>) -> Option<Option<FairQueue>> {
    let is_adaptive = is_adaptive(policy);
    let max_wait = policy.optional("max_wait", None, |node| max_wait(node).map(Some))?;
    if !is_adaptive && max_wait.is_none_or(|wait| wait == Millis::ZERO) {
        for field in ["priority", "fair_by", "weights"] {
            policy
                .useless(field, "no request waits; add a \"max_wait\" to a \"concurrency\" policy");
        }
        return Some(None);
    }
    let priority = policy.optional("priority", vec![], |list| {
        let tiers = list.nonempty_list(MAX_PRIORITIES, |node| node.parsed(tier))?;
        let is_repeated = |tier| tiers.iter().filter(|other| *other == tier).count() > 1;
        if tiers.iter().any(is_repeated) { list.fault("lists a tier twice") } else { Some(tiers) }
    });
    let weights = policy.optional("weights", vec![], |node| {
        let weight = |(name, node): (&str, Node)| {
            let (id, name) = tier(name).map_err(|problem| node.reject(problem)).ok()?;
            match node.called("a weight").number()? {
                weight if (0.01..=MAX_WEIGHT).contains(&weight) => Some((id, name, weight as f32)),
                _ => {
                    node.called("a weight").fault(format_args!("must be from 0.01 to {MAX_WEIGHT}"))
                }
            }
        };
        node.entries()?.into_iter().map(weight).collect()
    });
    let fair_by = match policy.get("fair_by") {
        Some(list) => key::further_key(policy, list, routes),
        None => Some(key::with_parts(policy, vec![Part::Account], routes)),
    };
    Some(Some(FairQueue {
        is_adaptive,
        max_wait,
        priority: priority?,
        weights: weights?,
        fair_by: fair_by?,
    }))
}

fn max_wait(node: Node) -> Option<Millis> {
    let is_zero = (node.is_number() && node.number_as_written() == Some("0"))
        || node.as_text().is_some_and(|text| duration::parse(text) == Ok(Millis::ZERO));
    if is_zero { Some(Millis::ZERO) } else { duration::span(node, MAX_WAIT) }
}

fn tier(text: &str) -> Result<(TierId, String), &'static str> {
    match text.trim() {
        "" | "*" => Err(
            "is not the name of a plan; callers on no listed plan come last, with a weight of 1",
        ),
        name if name.contains(char::is_control) => Err("is not the name of a plan"),
        name => Ok((TierId::of(name.as_bytes()), name.into())),
    }
}

pub fn reject_if_unfit(fields: &Object, policy: &Policy) {
    let reject = |field: &str, is_used: bool, problem: &str| {
        if let Some(node) = fields.get(field).filter(|_| is_used) {
            node.reject(problem);
        }
    };
    if policy.is_adaptive() {
        reject(
            "scope",
            policy.is_central(),
            "must be \"proxy\", as each proxy has its own adaptive limit",
        );
        for field in ["cost", "penalty", "advertise"] {
            fields.useless(field, "an adaptive limit is the origin's, and no client's allowance");
        }
    } else if !policy.holds_permits() {
        fields
            .useless("max_wait", "only \"concurrency\" and \"adaptive\" have permits to wait for");
    } else if policy.fair_queue.is_some() {
        reject(
            "max_wait",
            policy.is_central(),
            "needs \"scope\": \"proxy\", as requests wait on their own proxy",
        );
        reject(
            "max_wait",
            policy.action == Action::Tag,
            "cannot work with \"tag\", which lets every request pass",
        );
        reject(
            "penalty",
            true,
            "cannot work with \"max_wait\", as a long wait may be another caller's fault",
        );
    }
}

/// By default permits are shared among accounts. A file that looks up no caller for any other reason
/// shares them among addresses, so that it needs no limiter.
pub fn settle_tenants(file: &Object, config: &mut Config) {
    let knows_accounts = config.needs_callers() || config.plans.identity.is_some();
    let known: Vec<&str> = config.plans.tiers.values().map(String::as_str).collect();
    let entries = file.get("policies").into_iter().flat_map(|list| list.items());
    for (entry, policy) in entries.zip(&mut config.policies) {
        let Some(queue) = &mut policy.fair_queue else { continue };
        if knows_accounts {
            policy.needs_caller |= queue.fair_by.parts.contains(&Part::Account);
        } else if queue.fair_by.parts == [Part::Account] {
            queue.fair_by.parts = vec![Part::Ip];
        }
        let is_unknown = |(_, name): &(&str, &str)| !known.is_empty() && !known.contains(name);
        if let Some((field, name)) = queue.tier_names().find(is_unknown)
            && let Some(node) = entry.object(POLICY_FIELDS).and_then(|fields| fields.get(field))
        {
            node.note(&format!(
                "names \"{name}\", which is the tier of no policy; {}",
                suggestion(name, &known)
            ));
        }
    }
}
