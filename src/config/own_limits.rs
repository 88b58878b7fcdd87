//! Applies an account's own limits to a file's policies, and says which of them cannot be used.

use super::{Config, Override, Policy, quoted, suggestion};
use crate::Denomination;
use crate::account::Account;
use crate::prelude::*;
use crate::terms::{MAX_OWN_LIMITS, OwnLimit, Terms};

/// The override that a limit stands for under a policy. The error is the end of a sentence about the limit.
pub(super) fn to_override(limit: OwnLimit, policy: &Policy) -> Result<Override, String> {
    let own = match limit.number() {
        None if limit == OwnLimit::UNLIMITED => Override::Unlimited,
        None => return Err("must be a number that is not negative, or \"unlimited\"".into()),
        Some(money) if policy.counts_money() => {
            let millionths = money * Denomination::MILLIONTHS as f64;
            Override::Units((millionths + 0.5) as u64, Denomination::Money)
        }
        Some(units) if units < 1e16 && units as u64 as f64 != units => {
            return Err("must be a whole number".into());
        }
        Some(units) => Override::Units(units as u64, Denomination::Count),
    };
    own.problem(policy).map_or(Ok(own), Err)
}

impl Config {
    /// A sentence, without its full stop, for each of an account's terms that is ignored. Without
    /// `account`, a limit has to suit the policies of every tier.
    pub fn unusable_terms(&self, terms: &Terms, account: Option<Account>) -> Vec<String> {
        let mut problems = Vec::new();
        if terms.given_billing_day() == Some(0) {
            problems.push("\"billing_day\" must be a whole number from 1 to 31".into());
        }
        if terms.limits().len() > MAX_OWN_LIMITS {
            problems.push(format!("\"limits\" can have at most {MAX_OWN_LIMITS} entries"));
        }
        let applies =
            |policy: &&Policy| account.is_none() || policy.tiers.cover(self.plans.tier_of(account));
        for (name, limit) in terms.limits() {
            let named = self.policies.iter().filter(|policy| policy.name == *name);
            if name.is_empty() {
                problems.push("\"limits\" must map the names of policies to limits".into());
            } else if named.clone().next().is_none() {
                let names: Vec<&str> = self.policies.iter().map(|policy| &*policy.name).collect();
                problems.push(format!(
                    "\"limits\" has {}, which is no policy's name; {}",
                    quoted(name),
                    suggestion(name, &names)
                ));
            } else if !named.clone().any(|policy| applies(&policy)) {
                problems.push(format!("the policy {} does not apply to its tier", quoted(name)));
            } else if let Some(problem) =
                named.filter(applies).find_map(|policy| to_override(*limit, policy).err())
            {
                problems.push(format!("the limit for {} {problem}", quoted(name)));
            }
        }
        problems
    }
}
