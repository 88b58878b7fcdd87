//! The cap on a policy's overage, as people and programs read it.

use std::fmt;

use levee::algorithm::Overage;
use levee::{Policy, Rule};
use serde::{Deserialize, Serialize};

use crate::Figure;

/// In JSON it is a number or `"unlimited"`, as in the policy file.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OverageLimit {
    Unlimited,
    #[serde(untagged)]
    UpTo(Figure),
}

impl OverageLimit {
    /// `None` if the rule has no overage.
    pub fn of(rule: &Rule, policy: &Policy) -> Option<OverageLimit> {
        match rule.overage {
            0 => None,
            Overage::UNLIMITED => Some(OverageLimit::Unlimited),
            units => Some(OverageLimit::UpTo(Figure::new(units, policy.denomination()))),
        }
    }
}

impl fmt::Display for OverageLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            OverageLimit::Unlimited => f.write_str("unlimited overage"),
            OverageLimit::UpTo(cap) => write!(f, "up to {cap} more as overage"),
        }
    }
}
