//! An account's own limit under a policy.

use hashbrown::HashMap;

use super::rule;
use crate::account::AccountId;
use crate::prelude::*;
use crate::{Denomination, Policy, Rule, Units};

/// Each account's overrides, with the names of their policies.
pub type Overrides = HashMap<AccountId, Vec<(String, Override)>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Override {
    Units(Units, Denomination),
    /// This many hundredths of the limit and of the burst.
    Percent(u32),
    Unlimited,
}

impl Override {
    /// `rule` is what the account would have without this override. `None` is unlimited.
    pub fn applied_to(self, rule: Option<Rule>, policy: &Policy) -> Option<Rule> {
        match self {
            // A live override can outlast the unit that it was written in.
            Override::Units(_, denomination) if denomination != policy.denomination() => rule,
            // An operator who sets a limit to 0 means to stop the account, so it gets no overage either.
            Override::Units(0, _) => Some(Rule { limit: 0, overage: 0, ..policy.shape()? }),
            Override::Percent(0) => Some(Rule { limit: 0, burst: 0, overage: 0, ..rule? }),
            Override::Units(limit, _) => {
                let shape = policy.shape()?;
                // A live override can outlast the algorithm that it was checked against.
                let most = shape.algorithm.max_units() - shape.burst;
                Some(Rule { limit: limit.min(most), ..shape })
            }
            Override::Percent(percent) => {
                let scaled = |units: Units| {
                    let exact = (u128::from(units) * u128::from(percent)).div_ceil(100);
                    Units::try_from(exact).unwrap_or(Units::MAX)
                };
                let rule = rule?;
                let changed = Rule { limit: scaled(rule.limit), burst: scaled(rule.burst), ..rule };
                // A multiple of an account's own limit can be more than its algorithm holds.
                let is_too_large = rule::excess(&changed, policy.denomination()).is_some();
                Some(if is_too_large { rule } else { changed })
            }
            Override::Unlimited => None,
        }
    }

    /// Why it could not take effect under this policy, as the end of a sentence about the override.
    pub fn problem(self, policy: &Policy) -> Option<String> {
        if !policy.needs_caller {
            return Some(
                "can never take effect, because its policy has no tier and is not keyed by account"
                    .into(),
            );
        }
        match (self, policy.shape()) {
            (Override::Units(..), None) => {
                Some("needs a \"window\" in the unlimited policy of that name".into())
            }
            (Override::Units(_, denomination), _) if denomination != policy.denomination() => {
                Some("is not in the unit that its policy counts".into())
            }
            (Override::Units(limit, denomination), Some(rule)) => {
                rule::excess(&Rule { limit, ..rule }, denomination)
            }
            (Override::Percent(percent), Some(rule)) if percent > 100 && rule.limit > 0 => {
                let is_too_large = self.applied_to(Some(rule), policy) == Some(rule);
                is_too_large.then(|| "is more than the policy's algorithm can count".into())
            }
            (Override::Percent(_) | Override::Unlimited, _) => None,
        }
    }
}

impl Denomination {
    /// That of the policies which share a name. An unlimited one among them may count nothing.
    pub fn of_namesakes<'p>(mut named: impl Iterator<Item = &'p Policy>) -> Denomination {
        if named.any(Policy::counts_money) { Denomination::Money } else { Denomination::Count }
    }
}
