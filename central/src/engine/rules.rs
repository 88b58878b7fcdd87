//! Finds the counter, the limit and the action that apply to each hit.

use std::sync::Arc;

use levee::account::{Access, Account, AccountId, Identity};
use levee::algorithm::{Overage, Penalty, Reputation, fraction_of};
use levee::config::{Action, Share};
use levee::request::key::Part;
use levee::terms::Terms;
use levee::wire::{CounterResult, Failure, Hit, Item, ItemResult, Purpose};
use levee::{Config, Decision, LimitStatus, Millis, Policy, Rule, Units};

use super::bookkeeping::{AccountLimit, LedgerRef};
use super::budget::Pool;
use super::calendar::Calendar;
use super::counter::Counter;
use super::files::OwnFile;
use super::history::Historian;
use super::ledger::Retention;
use super::store::Key;
use crate::directory::{Known, Resolution, TermsBook};

/// The policy files and settings that apply to all items of one call.
#[derive(Clone)]
pub struct Rules {
    pub(crate) own: Arc<OwnFile>,
    /// The caller's policy file. A hit names its policy by its position in this file.
    pub file: Arc<Config>,
    /// How much of each limit this limiter gives out.
    pub(crate) share: Share,
    pub(crate) worker: u64,
    pub(crate) terms: TermsBook,
    /// Whether a hit that costs nothing is refused when nothing is left. An RLS call with zero hits
    /// asks that.
    pub(crate) needs_room: bool,
    /// Whether a reset only lifts the penalty where an account's counter lasts a day or longer.
    pub(crate) spares_quotas: bool,
    /// Whether the caller tells how much of each lease it has spent. A 0.1.0 proxy is billed for a lease
    /// when it gets one, less what it gives back.
    pub(crate) ends_leases: bool,
    pub(crate) retention: Retention,
}

/// A hit that applies to its caller, with the counter and the rule that were found for it.
pub(crate) struct Placed<'a> {
    /// The policy as the caller's file has it.
    pub policy: &'a Policy,
    /// Its rule has the window as the file writes it, until `calendar` has placed it in a period.
    pub counter: Counter,
    pub calendar: Calendar<'a>,
    /// The units that must be left for the request to pass.
    pub needed: Units,
    pub action: Action,
    /// The key of the client's offences and the penalty, if this item can meet or start a block.
    pub penalty: Option<(Key, &'a Penalty)>,
    /// The key of the counter's pauses, if the policy obeys `Retry-After`.
    pub pause: Option<Key>,
    pub historian: Option<Historian>,
    pub allows_leases: bool,
    /// Whether the caller's file has the same rule, so that it can read the counter's amount.
    pub is_proxy_rule: bool,
    /// Whether a reset leaves the counter as it is.
    pub outlasts_reset: bool,
    pub ledger: Option<LedgerRef<'a>>,
}

/// All that deciding one hit may read or write.
#[cfg(feature = "server")]
pub(crate) struct Keys {
    pub counter: Key,
    pub pause: Option<Key>,
    pub offences: Option<Key>,
    pub history: Option<Key>,
}

#[cfg(feature = "server")]
impl Placed<'_> {
    pub fn keys(&self) -> Keys {
        Keys {
            counter: self.counter.key,
            pause: self.pause,
            offences: self.penalty.map(|(key, _)| key),
            history: self.historian.map(|historian| historian.key),
        }
    }
}

impl Rules {
    /// The policies of the limiter's own file, without those that live rules add.
    pub(crate) fn written_policies(&self) -> &[Policy] {
        &self.own.config.policies[..self.own.written_policies]
    }

    /// Whether the caller will tell how much it has spent of a lease for this hit. It goes by its own file.
    pub(crate) fn ends_leases_of(&self, hit: Hit) -> bool {
        self.ends_leases && self.file.policies.get(hit.policy).is_some_and(Policy::is_billed)
    }

    /// What is known of the terms of an item's caller.
    pub(crate) fn terms_of(&self, item: &Item, account: Option<Account>) -> Known {
        match account {
            Some(account) => self.terms.of(account.id, item, &self.file),
            None => Known::NoTerms,
        }
    }

    /// An account's name, from the key directory or from a token.
    pub(crate) fn account_name(&self, account: AccountId) -> Option<Box<str>> {
        self.terms.name_of(account)
    }

    pub(crate) fn identify(
        &self,
        item: &Item,
        resolution: Resolution,
    ) -> Result<Identity, Failure> {
        // Usage that is reported afterwards can wait for its key to be looked up, and must not be
        // charged to the wrong caller.
        let is_usage_of_unknown_caller =
            resolution == Resolution::NotAsked && item.purpose.age_of_usage().is_some();
        let account = resolution
            .account()
            .filter(|_| !is_usage_of_unknown_caller)
            .ok_or(Failure::NotApplied)?;
        Ok(Identity {
            account,
            access: self.own.config.access_of(account).max(self.file.access_of(account)),
        })
    }

    pub(crate) fn place(&self, hit: &Hit, item: &Item, identity: Identity) -> Option<Placed<'_>> {
        let (file, account) = (&*self.file, identity.account);
        let policy =
            file.policies.get(hit.policy).filter(|policy| self.covers(policy, hit, identity))?;
        let known = self.terms_of(item, account);
        let terms = known.terms();
        let proxy_rule = file.plans.rule_for(policy, account, terms);
        let (deciding_file, deciding) = self.own.counterpart(file, policy, account);
        // Nothing is decided for an unlimited account, but what it has used is reported afterwards.
        let is_billed = account.is_some() && deciding.is_billed();
        let is_report = is_billed && item.purpose.age_of_usage().is_some();
        let is_refund = is_billed && item.purpose.refunded().is_some();
        let limited = deciding_file.plans.rule_for(deciding, account, terms);
        let (rule, counters) = match limited {
            Some(rule) if proxy_rule.is_some() || is_report || is_refund => {
                (self.share_of(rule, policy), deciding.identity)
            }
            // That use has a counter apart, so that it takes nothing from a limit that the account gets later.
            None if is_report => (deciding.unlimited_rule()?, !deciding.identity),
            // The charge was made while the account still had a limit.
            None if is_refund => (deciding.shape()?, deciding.identity),
            _ => return None,
        };
        let subject = policy.subject(hit.parts, account, item.principal.address);
        // Shadow is the off switch, so it holds whichever side has it.
        let action = match deciding.action_for(&subject) {
            Action::Shadow => Action::Shadow,
            _ => policy.action_for(&subject),
        };
        let meets_blocks = match item.purpose {
            Purpose::Decide | Purpose::Renew => action != Action::Shadow,
            Purpose::Refund(_) => action != Action::Shadow && policy.withdraws_offences(),
            purpose => matches!(purpose, Purpose::Look | Purpose::Reset),
        };
        let may_block =
            meets_blocks && policy.is_verified(!hit.is_unverified, account, item.principal.address);
        let penalty = deciding.penalty.as_ref().filter(|_| may_block);
        // The proxy may not have heard of a live override yet.
        let has_live_override =
            account.is_some_and(|account| file.plans.live_overrides.contains_key(&account.id));
        let is_unlimited_but_for_that = has_live_override
            && file.plans.rule_without_live_overrides(policy, account, terms).is_none();
        let limit = match limited {
            None => AccountLimit::Unlimited,
            Some(_) if is_unlimited_but_for_that => AccountLimit::OnlyByOverride,
            Some(_) => AccountLimit::Usual,
        };
        let pool = self.pool_of(policy, account);
        // A limit that an override or the account's terms have set is meant as it is.
        let reputation = deciding.reputation.filter(|_| limited == deciding.rule());
        let historian = reputation.map(|reputation| {
            let max_limit =
                self.share_of(Rule { limit: reputation.max_limit, ..rule }, policy).limit;
            Historian {
                key: Key { policy: reputation.identity, subject },
                reputation: Reputation { max_limit, ..reputation },
                window: rule.window,
                may_be_evicted: pool.is_some(),
            }
        });
        Some(Placed {
            policy,
            pause: deciding.obedience.map(|obedience| Key { policy: obedience.identity, subject }),
            historian,
            counter: Counter {
                key: Key { policy: counters, subject },
                rule,
                pool,
                value: policy.distinct.is_some().then_some(hit.value),
                is_shadow: action == Action::Shadow,
            },
            calendar: Calendar {
                time_zone: deciding.time_zone.as_deref(),
                billing_day: known.billing_day(),
            },
            needed: policy
                .needed(hit.cost.saturating_sub(hit.optional))
                .max(self.needs_room.into()),
            action,
            penalty: penalty.map(|penalty| (Key { policy: penalty.identity, subject }, penalty)),
            allows_leases: policy.allows_leases() && deciding.allows_leases(),
            is_proxy_rule: Some(rule) == proxy_rule
                && !has_live_override
                && (!terms.is_some_and(Terms::bear_on_limits) || self.terms.are_known_to_caller()),
            outlasts_reset: self.spares_quotas
                && account.is_some()
                && policy.counts_accounts()
                && rule.window.length() >= Millis::DAY,
            ledger: account.and_then(|account| LedgerRef::of(deciding, account.id, limit)),
        })
    }

    /// The item that records an admitted request under the policies in which its account is unlimited.
    /// Levee's filter sends such items itself, so this is for callers over RLS.
    #[cfg(feature = "server")]
    pub(crate) fn unlimited_usage(&self, item: &Item, result: &ItemResult) -> Option<Item> {
        if item.purpose != Purpose::Decide || result.counters.len() == item.hits.len() {
            return None;
        }
        let principal = item.principal.resolved(result.identity);
        let report = Item {
            principal,
            purpose: Purpose::Charge(Millis::ZERO),
            request: 0,
            hits: Vec::new(),
        };
        let is_unlimited = |hit: &&Hit| {
            let ledger = self.place(hit, &report, result.identity).and_then(|placed| placed.ledger);
            hit.cost > 0 && ledger.is_some_and(|ledger| ledger.is_unlimited())
        };
        let hits: Vec<Hit> = item.hits.iter().filter(is_unlimited).copied().collect();
        (!hits.is_empty()).then_some(Item { hits, ..report })
    }

    /// What the policies that deny make of an item. Only items from RLS have hits under them, because
    /// Levee's filter denies by itself.
    pub(crate) fn denials(&self, item: &Item, identity: Identity) -> Decision {
        let mut decision = Decision::default();
        for hit in &item.hits {
            if let Some(policy) = self.file.policies.get(hit.policy)
                && policy.denies()
                && self.covers(policy, hit, identity)
            {
                decision.add_denial(hit.policy, policy);
            }
        }
        decision
    }

    /// Where an item left its caller under each policy, those that deny included.
    pub(crate) fn statuses(
        &self,
        item: &Item,
        result: &ItemResult,
    ) -> impl Iterator<Item = LimitStatus> + Clone {
        let counted = result.counters.iter().map(|counter_result| counter_result.status);
        self.denials(item, result.identity).statuses.into_iter().chain(counted)
    }

    fn covers(&self, policy: &Policy, hit: &Hit, Identity { account, access }: Identity) -> bool {
        let (tier, account) = (self.file.plans.tier_of(account), account.map(|account| account.id));
        access == Access::Limited && policy.covers_caller(tier, account, hit.account_check)
    }

    /// `None` for a counter that no client can multiply, which is never evicted.
    fn pool_of(&self, policy: &Policy, account: Option<Account>) -> Option<Pool> {
        let is_global = policy.key.parts.iter().all(|part| *part == Part::Global);
        if is_global || (account.is_some() && policy.is_callers_own()) {
            return None;
        }
        let covers_anonymous = policy.tiers.cover(self.file.plans.tier_of(None));
        if account.is_some() && (policy.counts_accounts() || !covers_anonymous) {
            Some(Pool::Accounts)
        } else {
            Some(Pool::Anonymous)
        }
    }

    /// The item that refunds what `hit` was charged, or frees its permit. `None` if it was charged
    /// nothing.
    pub(crate) fn reversal(
        &self,
        item: &Item,
        hit: Hit,
        counter_result: &CounterResult,
    ) -> Option<Item> {
        let (policy, receipt) = (self.file.policies.get(hit.policy)?, counter_result.receipt?);
        let (purpose, cost) = if policy.holds_permits() {
            (Purpose::Permits, 0)
        } else {
            let leased = counter_result.lease.map_or(0, |(units, _)| units);
            let purpose = if self.ends_leases_of(hit) {
                Purpose::EndLease { receipt, leased }
            } else {
                Purpose::Refund(receipt)
            };
            (purpose, policy.up_front(hit.cost).saturating_add(leased))
        };
        Some(Item {
            purpose,
            hits: vec![Hit { cost, want: 0, ..hit }],
            principal: item.principal,
            request: item.request,
        })
    }

    /// This region's share of a rule. It is rounded down, so that the regions together stay within
    /// the limit, but it always fits one request.
    fn share_of(&self, rule: Rule, policy: &Policy) -> Rule {
        if self.share == Share::ALL {
            return rule;
        }
        let part = |units| fraction_of(units, self.share.0.into(), Share::ALL.0.into());
        let dearest = policy.cost.all().map(|cost| policy.needed(cost)).fold(1, Units::max);
        let limit = part(rule.limit).max(dearest.min(rule.limit));
        Rule {
            limit,
            burst: part(rule.burst).max(dearest.saturating_sub(limit).min(rule.burst)),
            overage: match rule.overage {
                Overage::UNLIMITED => Overage::UNLIMITED,
                overage => part(overage).max(dearest.min(overage)),
            },
            ..rule
        }
    }
}
