//! Live rules as the admin API shows them.

use levee::account::key_hash;
use levee::config::{Condition, Entry};
use levee::request::key::address_label;
use levee::wire::live::{Effect, NewLimit, Rate, Target};
use levee::{Config, Denomination};
use serde::{Deserialize, Serialize};

use crate::live::StoredRule;
use crate::summary::Matched;

/// Its times are Unix milliseconds.
#[derive(Serialize, Deserialize)]
pub struct RuleView {
    pub id: String,
    /// `block`, `throttle` or `override`.
    pub kind: String,
    pub target: String,
    pub policy: Option<String>,
    pub limit: Option<String>,
    pub created_at: u64,
    pub expires_at: u64,
    pub by: String,
    pub reason: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct RulePage {
    pub total: usize,
    /// The newest first.
    pub rules: Vec<RuleView>,
}

#[derive(Serialize, Deserialize)]
pub struct Added {
    pub rules: Vec<RuleView>,
    /// How much recent traffic the rules would have matched, where that is known.
    pub matched: Option<Matched>,
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Removed {
    pub removed: Vec<RuleView>,
    pub notes: Vec<String>,
}

impl RuleView {
    pub(super) fn of(rule: &StoredRule) -> RuleView {
        let label = || rule.label.clone().unwrap_or_default();
        let text = |target: &Target| match target {
            Target::Network(network) => address_label(Some(*network)),
            Target::Account(_) | Target::When(_) => label(),
        };
        let (kind, target, policy, limit) = match &rule.effect {
            Effect::Block(target) => ("block", text(target), None, None),
            Effect::Unblock(target) => ("unblock", text(target), None, None),
            Effect::Throttle(target, rate) => {
                ("throttle", text(target), None, Some(rate_text(*rate)))
            }
            Effect::Override { policy, limit, .. } => {
                ("override", label(), Some(policy.clone()), Some(limit_text(*limit)))
            }
        };
        RuleView {
            id: format!("{:08x}", rule.id),
            kind: kind.into(),
            target,
            policy,
            limit,
            created_at: rule.origin.at.0,
            expires_at: rule.expiry.0,
            by: rule.origin.by.clone(),
            reason: rule.origin.reason.clone(),
        }
    }
}

/// A value that may be a secret is shown as the start of its hash, as in the refusal log.
pub fn conditions_text(condition: &Condition, file: &Config) -> String {
    let describe = |entry: &Entry| {
        let values = entry.written.iter().map(|value| {
            if file.is_secret(&entry.part) {
                format!("{}#{}", entry.part, hex::encode(&key_hash(value.as_bytes())[..4]))
            } else {
                format!("{}={value}", entry.part)
            }
        });
        values.collect::<Vec<_>>().join(" or ")
    };
    condition.entries().iter().map(describe).collect::<Vec<_>>().join(" and ")
}

pub fn rate_text(rate: Rate) -> String {
    format!("{}/{}", rate.limit, rate.window)
}

pub fn limit_text(limit: NewLimit) -> String {
    match limit {
        NewLimit::Units(units) => units.to_string(),
        NewLimit::Money(units) => Denomination::Money.amount(units).to_string(),
        NewLimit::Percent(percent) => format!("{}x", f64::from(percent) / 100.0),
        NewLimit::Unlimited => "unlimited".into(),
    }
}
