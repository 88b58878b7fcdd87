//! What the policy file says about accounts and tiers.

use hashbrown::HashMap;

use super::overrides::Overrides;
use super::own_limits;
use crate::account::{Access, Account, TierId};
use crate::prelude::*;
use crate::terms::Terms;
use crate::{Config, Millis, Policy, Rule, Units};

/// How long the limiter may go on with a call after its requests have stopped waiting.
pub const GRACE: Millis = Millis(4_000);

/// The callers that a policy applies to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Tiers {
    /// No `tier` is written, so nobody is looked up.
    #[default]
    Untiered,
    /// `"*"`
    Every,
    Named(Vec<(TierId, String)>),
}

impl Tiers {
    pub fn named(&self) -> &[(TierId, String)] {
        match self {
            Tiers::Named(tiers) => tiers,
            Tiers::Untiered | Tiers::Every => &[],
        }
    }

    /// None for every caller.
    pub fn names(&self) -> Vec<String> {
        self.named().iter().map(|(_, name)| name.clone()).collect()
    }

    /// `tier` is from [`Plans::tier_of`].
    pub fn cover(&self, tier: Option<TierId>) -> bool {
        !matches!(self, Tiers::Named(tiers) if tiers.iter().all(|(id, _)| Some(*id) != tier))
    }
}

/// The claims that stand in for a key directory.
#[derive(Clone, Debug)]
pub struct IdentityClaims {
    pub account: String,
    pub tier: Option<String>,
    pub billing_day: Option<String>,
    /// A claim whose value is an object, with a limit for each policy that it names.
    pub limits: Option<String>,
}

/// How the filter reaches the limiter.
#[derive(Clone, Debug)]
pub struct Central {
    pub cluster: String,
    pub timeout: Millis,
    /// Whether the filter calls with Envoy's protocol, in place of Levee's own.
    pub speaks_rls: bool,
    /// For that protocol, whether Levee calls or serves it.
    pub domain: String,
    /// Whether the file has `central`, which asks for reports even if no policy needs the limiter.
    pub is_written: bool,
}

impl Central {
    /// How long a working limiter may take over a call. Its requests wait only for `timeout`.
    pub fn overdue_after(&self) -> Millis {
        self.timeout + GRACE
    }
}

#[derive(Clone, Debug, Default)]
pub struct Plans {
    /// Every tier that some policy names.
    pub tiers: HashMap<TierId, String>,
    /// `None` only if no tier is named.
    pub anonymous_tier: Option<TierId>,
    pub identity: Option<IdentityClaims>,
    /// The file's `overrides`.
    pub overrides: Overrides,
    /// Those of live rules, which come before the file's.
    pub live_overrides: Overrides,
}

impl Plans {
    /// The tier whose limits a caller gets.
    pub fn tier_of(&self, account: Option<Account>) -> Option<TierId> {
        account
            .map(|account| account.tier)
            .filter(|tier| self.tiers.contains_key(tier))
            .or(self.anonymous_tier)
    }

    /// The tier for a key that cannot be looked up: of those with finite limits on the request, the
    /// one that admits most like it. `matched` has the request's policies of every tier, with its cost under each.
    pub fn most_generous_tier<'p>(
        &self,
        matched: impl Iterator<Item = (&'p Policy, Units)>,
    ) -> Option<TierId> {
        // `None` for a tier that has an unlimited policy.
        let mut allowances: HashMap<TierId, Option<[u64; 3]>> = HashMap::new();
        for (policy, cost) in matched {
            let own = policy.rule().map(|rule| allowance(&rule, cost));
            for (tier, _) in policy.tiers.named() {
                let least = allowances.entry(*tier).or_insert(own);
                *least =
                    least.zip(own).map(|([a, b, c], [x, y, z])| [a.min(x), b.min(y), c.min(z)]);
            }
        }
        let finite = allowances.iter().filter_map(|(tier, least)| Some(((*least)?, tier.0)));
        let best = finite.max().map(|(_, tier)| TierId(tier));
        // Where only anonymous callers are limited, a plan that no policy here names is the better one.
        let unnamed = || self.tiers.keys().find(|tier| !allowances.contains_key(*tier)).copied();
        best.filter(|tier| Some(*tier) != self.anonymous_tier)
            .or_else(unnamed)
            .or(self.anonymous_tier)
    }

    pub fn tier_name(&self, account: Option<Account>) -> Option<&str> {
        self.tiers.get(&self.tier_of(account)?).map(String::as_str)
    }

    /// The policy's rule for this caller, or `None` if it is unlimited. A live override comes first, then
    /// the file's, and then the account's own `terms`.
    pub fn rule_for(
        &self,
        policy: &Policy,
        account: Option<Account>,
        terms: Option<&Terms>,
    ) -> Option<Rule> {
        let rule = self.rule_without_live_overrides(policy, account, terms);
        match account.filter(|_| policy.needs_caller) {
            Some(account) => overridden(rule, policy, account, &self.live_overrides),
            None => rule,
        }
    }

    /// The same without live overrides, which a proxy hears of some seconds after the limiter.
    pub fn rule_without_live_overrides(
        &self,
        policy: &Policy,
        account: Option<Account>,
        terms: Option<&Terms>,
    ) -> Option<Rule> {
        let Some(account) = account.filter(|_| policy.needs_caller) else {
            // Overage is billed, and a caller without an account cannot be.
            return policy.rule().map(|rule| Rule { overage: 0, ..rule });
        };
        let mut rule = policy.rule();
        if let Some(limit) = terms.and_then(|terms| terms.limit(&policy.name))
            && let Ok(own) = own_limits::to_override(limit, policy)
        {
            rule = own.applied_to(rule, policy);
        }
        overridden(rule, policy, account, &self.overrides)
    }
}

fn overridden(
    rule: Option<Rule>,
    policy: &Policy,
    account: Account,
    overrides: &Overrides,
) -> Option<Rule> {
    let own =
        overrides.get(&account.id).into_iter().flatten().find(|(name, _)| *name == policy.name);
    own.map_or(rule, |(_, limit)| limit.applied_to(rule, policy))
}

/// The requests of this cost that a rule admits in an hour, in a month and at once. The hour comes
/// first, because few outages last longer.
fn allowance(rule: &Rule, cost: Units) -> [u64; 3] {
    [Millis::HOUR, Millis::DAY.times(31), Millis::ZERO].map(|span| {
        if rule.holds_permits() && rule.limit > 0 && span > Millis::ZERO {
            return u64::MAX;
        }
        let renewed = (span.0 / rule.window.length().0).saturating_mul(rule.limit);
        renewed.saturating_add(rule.capacity()) / cost.max(1)
    })
}

impl Config {
    pub fn access_of(&self, account: Option<Account>) -> Access {
        match account {
            Some(account) if self.deny.accounts.contains_key(&account.id) => Access::Denied,
            Some(account) if self.exempt.accounts.contains_key(&account.id) => Access::Exempt,
            _ => Access::Limited,
        }
    }

    /// Whether anything depends on who a caller is.
    pub fn needs_callers(&self) -> bool {
        self.policies.iter().any(|policy| policy.needs_caller)
            || !self.deny.accounts.is_empty()
            || !self.exempt.accounts.is_empty()
    }

    /// Whether a token has more to tell of its account than the tier. The limiter needs the name only
    /// to keep the usage of a day or longer.
    pub fn takes_terms_from_claims(&self) -> bool {
        let claims = self.plans.identity.as_ref();
        claims.is_some_and(|claims| {
            claims.limits.is_some() || self.policies.iter().any(Policy::is_billed)
        })
    }

    pub fn needs_key_directory(&self) -> bool {
        self.plans.identity.is_none() && self.needs_callers()
    }

    /// Whether the filter calls a limiter at all, if only to report.
    pub fn has_limiter(&self) -> bool {
        self.needs_limiter() || self.central.is_written
    }

    pub fn needs_limiter(&self) -> bool {
        self.needs_key_directory() || self.policies.iter().any(|policy| policy.is_central())
    }
}
