//! Validates or derives a policy's name, and computes the identity under which its counters are stored.

use hashbrown::HashMap;

use super::fault::quoted;
use super::json::{Node, Object};
use crate::config::{Limit, Tiers};
use crate::hash::stable_hash;
use crate::prelude::*;
use crate::request::key::{Key, Part};
use crate::request::route::Pattern;
use crate::sort::sort;
use crate::{Denomination, Millis, Policy, Rule};

const MAX_BYTES: usize = 64;

/// The policy names seen so far, in lower case, each with the tiers that it is used for.
#[derive(Default)]
pub struct Names(HashMap<String, Vec<Tiers>>);

impl Names {
    /// Records a policy's name, with an error if it is taken. Two policies may share a name only if no
    /// caller falls under both.
    pub fn take(&mut self, policy: &Object, name: &str, tiers: &Tiers) {
        let overlap = |other: &Tiers| {
            tiers.named().is_empty() || tiers.named().iter().any(|(id, _)| other.cover(Some(*id)))
        };
        let earlier = self.0.entry(name.to_ascii_lowercase()).or_default();
        if earlier.iter().any(overlap) {
            policy.get("name").unwrap_or(policy.node).called("the name").reject(format_args!(
                "{} is taken by an earlier policy for the same callers; give each its own \"name\"",
                quoted(name)
            ));
        }
        earlier.push(tiers.clone());
    }
}

/// Rejects policies of one name that count different things. They share counters and overrides.
pub fn reject_mixed_units(list: Node, policies: &[Policy]) {
    let mut first_units: HashMap<&str, &str> = HashMap::new();
    for (entry, policy) in list.items().zip(policies).filter(|(_, policy)| policy.shape().is_some())
    {
        let unit = match policy.cost.llm() {
            Some(_) if policy.counts_money() => "money",
            Some(_) => "tokens",
            None if policy.distinct.is_some() => "distinct values",
            None => "requests",
        };
        let first = *first_units.entry(&policy.name).or_insert(unit);
        if unit != first {
            entry.called("this policy").reject(format_args!(
                "counts {unit}, and an earlier one named {} counts {first}; give both the same \"cost\", or each its own \"name\"",
                quoted(&policy.name)
            ));
        }
    }
}

/// Validates a name that the user wrote. Names go unescaped into metrics, headers and logs, so only safe
/// characters are allowed.
pub fn written(text: &str) -> Result<String, String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    if (1..=MAX_BYTES).contains(&text.len()) && text.bytes().all(is_allowed) {
        Ok(text.into())
    } else {
        Err(format!("must be 1 to {MAX_BYTES} letters, digits, \"_\", \"-\" or \".\""))
    }
}

pub fn derived(policy: &Object, routes: &[Pattern], tiers: &Tiers, limit: Limit) -> Option<String> {
    let rule = limit.shape();
    if rule.is_some_and(|rule| rule.window.length() >= Millis::DAY && !rule.holds_permits()) {
        return policy.node.fault(
            "needs a \"name\", because its window is a day or longer and usage is kept by name",
        );
    }
    // The name ignores ".*", so that a policy keeps its counters when "/login" is widened to "/login.*".
    let mut words = slugs(routes.iter().map(|route| route.text.trim_end_matches(".*")));
    if words.is_empty() {
        words.push("all".into());
    }
    words.extend(slugs(tiers.named().iter().map(|(_, name)| name.as_str())));
    words.extend((*tiers == Tiers::Every).then(|| "any".into()));
    let mut name = words.join("-");
    if name.len() > MAX_BYTES - 20 {
        let hash = stable_hash(&[name.as_bytes()]) as u32;
        name.truncate(MAX_BYTES - 29);
        name = format!("{name}-{hash:08x}");
    }
    Some(match rule {
        None if matches!(limit, Limit::Deny) => name + "-deny",
        None => name + "-unlimited",
        Some(_) if super::fair_queue::is_adaptive(policy) => name + "-adaptive",
        Some(rule) if rule.holds_permits() => name + "-concurrency",
        Some(rule) => format!("{name}-{}", rule.window),
    })
}

fn slugs<'t>(texts: impl Iterator<Item = &'t str>) -> Vec<String> {
    let mut slugs: Vec<String> = texts.map(slug).collect();
    sort(&mut slugs);
    slugs
}

fn slug(text: &str) -> String {
    let text = text.to_ascii_lowercase().replace('*', "/any/");
    let words = text
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '-')
        .filter(|word| !word.is_empty());
    Some(words.collect::<Vec<_>>().join("_"))
        .filter(|slug| !slug.is_empty())
        .unwrap_or("root".into())
}

/// The identity of a policy's counters. One without a `rule` has none. A billing day and a time zone are no
/// part of it, so usage outlasts a change of either.
pub fn counters_identity(
    name: &str,
    key: &Key,
    rule: Option<Rule>,
    denomination: Denomination,
) -> u64 {
    let Some(Rule { algorithm, window, .. }) = rule else { return 0 };
    let kind = match denomination {
        Denomination::Count => algorithm.name().into(),
        Denomination::Money => format!("{} of money", algorithm.name()),
    };
    identity(name, key, &kind, &window.in_utc().to_string())
}

/// Returns the hash under which a policy's usage is stored. It must be the same in every release, or an
/// upgrade would lose that usage.
pub fn identity(name: &str, key: &Key, kind: &str, window: &str) -> u64 {
    let parts: Vec<String> = key.parts.iter().map(Part::to_string).collect();
    stable_hash(&[
        name.as_bytes(),
        parts.join("\n").as_bytes(),
        &[key.prefixes.ipv4, key.prefixes.ipv6],
        kind.as_bytes(),
        window.as_bytes(),
    ])
}
