//! Builds the statement of what one account or address has used of each limit.

mod html;
mod overage;
mod page;
mod reputation;
pub(crate) mod rows;

use std::net::IpAddr;

use levee::account::{Access, Account, AccountId, TierId};
use levee::config::{Action, Share};
use levee::request::key::Part;
use levee::wire::report::UsageQuestion;
use levee::wire::{CounterResult, Credential, Failure, Hit, Item, ItemResult, Principal, Purpose};
use levee::{Algorithm, LimitStatus, Policy, Rule, Timestamp, Units};
pub use overage::OverageLimit;
pub use page::{allowance, counted_thing, unit};
pub use rows::{Month, UsageRow};
use serde::{Deserialize, Serialize};

use crate::backend::Backend;
use crate::engine::ledger::{Ledger, Period};
use crate::engine::store::Key;
use crate::{Figure, Rules, StoreError};

#[derive(Clone, Copy)]
pub enum Who {
    /// Without a tier, the limits of every tier are looked at.
    Account(AccountId, Option<TierId>),
    Address(IpAddr),
    /// A caller that asks for its own usage. It sees only the counters that it shares with nobody.
    Caller(UsageQuestion),
}

/// The items that read or reset someone's counters. Once they are decided, their results make a
/// [`Statement`].
pub struct UsageQuery {
    pub rules: Rules,
    pub items: Vec<Item>,
    who: Who,
    /// The account's ledgers, once they have been read.
    ledgers: Result<Vec<(Key, Ledger)>, StoreError>,
}

#[derive(Clone, Copy)]
pub(crate) struct Admitted {
    pub used: Units,
    pub overage: Units,
}

#[derive(Serialize, Deserialize)]
pub struct Statement {
    pub tier: Option<String>,
    /// `limited`, `exempt` or `denied`.
    pub access: String,
    pub limits: Vec<Line>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Line {
    pub policy: String,
    /// Empty if it applies to every caller.
    pub tiers: Vec<String>,
    pub routes: Vec<String>,
    /// `None` if the policy is unlimited.
    pub limit: Option<Figure>,
    pub burst: Figure,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_money: bool,
    /// What the figures count, such as `token`, under a cost from the body or a limit on messages.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    /// `None` for a concurrency limit, which has no window.
    pub window: Option<String>,
    pub used: Option<Figure>,
    pub remaining: Option<Figure>,
    /// When the present period began, under a fixed window.
    pub period_start: Option<String>,
    pub reset_seconds: Option<u64>,
    pub resets_at: Option<String>,
    /// The zone whose midnight starts a period, if that is not UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_zone: Option<String>,
    pub blocked_seconds: Option<u64>,
    /// The part of `used` that is billed as overage, if the caller may go past it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overage: Option<Figure>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overage_limit: Option<OverageLimit>,
    /// What may still be used past the limit, if that has a cap.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overage_remaining: Option<Figure>,
    /// Why there are no figures, why the limit is what it is, or that the policy is in shadow mode.
    pub note: Option<String>,
}

impl UsageQuery {
    /// `purpose` is `Look`, or `Reset` for an account.
    pub(crate) fn new(rules: Rules, who: Who, purpose: Purpose) -> UsageQuery {
        let of_account = |id, tier| Principal {
            credential: Credential::Account(Account { id, tier }),
            address: None,
        };
        let tiers = &rules.file.plans.tiers;
        let principals = match who {
            Who::Account(id, Some(tier)) if purpose == Purpose::Look => vec![of_account(id, tier)],
            Who::Account(id, _) if tiers.is_empty() => vec![of_account(id, TierId::of(b""))],
            Who::Account(id, _) => tiers.keys().map(|tier| of_account(id, *tier)).collect(),
            Who::Address(address) => {
                vec![Principal { credential: Credential::None, address: Some(address) }]
            }
            Who::Caller(question) => vec![question.principal],
        };
        let hit = |(index, policy): (usize, &Policy)| {
            let parts = match who {
                _ if !policy.is_central() => None,
                _ if purpose == Purpose::Reset && policy.key.parts != [Part::Account] => None,
                Who::Caller(_) if !policy.is_callers_own() => None,
                Who::Caller(question) if policy.key.parts.contains(&Part::ApiKey) => {
                    question.key_parts.map(Some)
                }
                Who::Address(address) => policy.key.parts_at(Some(address)),
                Who::Account(..) | Who::Caller(_) => policy.key.parts_at(None),
            }?;
            Some(Hit::without_cost(index, parts))
        };
        let hits: Vec<Hit> = rules.written_policies().iter().enumerate().filter_map(hit).collect();
        let item = |principal| Item { principal, purpose, request: 0, hits: hits.clone() };
        UsageQuery {
            items: principals.into_iter().map(item).collect(),
            rules,
            who,
            ledgers: Ok(Vec::new()),
        }
    }

    /// Call this between deciding the items and asking for the statement. A counter also holds what a
    /// killed proxy had on lease, so a quota's use is taken from its ledger.
    pub async fn read_ledgers(
        &mut self,
        backend: &(impl Backend + ?Sized),
        results: &[Result<ItemResult, Failure>],
    ) {
        let Some(account) = results.iter().flatten().find_map(|result| result.identity.account)
        else {
            return;
        };
        let billed = self.rules.written_policies().iter().filter(|policy| policy.is_billed());
        let mut keys: Vec<Key> =
            billed.map(|policy| Ledger::key_under(policy, account.id)).collect();
        keys.dedup();
        if !keys.is_empty() {
            self.ledgers = backend.read_ledgers(&keys).await;
        }
    }

    /// The account's open period under a policy, if it has used anything in that.
    fn open_period(&self, policy: &Policy, now: Timestamp) -> Option<&Period> {
        let (_, ledger) = (self.ledgers.iter().flatten())
            .find(|(key, _)| *key == Ledger::key_under(policy, AccountId(key.subject)))?;
        ledger.periods(now).rfind(|period| period.contains(now))
    }

    /// What a counter has admitted in its window, and the part of that which is billed as overage.
    pub(crate) fn admitted(
        &self,
        policy: &Policy,
        rule: Rule,
        status: LimitStatus,
        now: Timestamp,
    ) -> Admitted {
        let counted = rule.capacity().saturating_sub(status.remaining) + status.overage.used;
        let period = self.open_period(policy, now);
        match period.filter(|_| rule.algorithm == Algorithm::FixedWindow) {
            None => Admitted { used: counted, overage: status.overage.used },
            Some(period) if policy.has_one_counter() => {
                Admitted { used: period.used_of_limit(), overage: period.overage() }
            }
            // The ledger has only the sum of the account's counters.
            Some(period) => Admitted {
                used: counted.min(period.used_of_limit()),
                overage: status.overage.used.min(period.overage()),
            },
        }
    }

    /// `None` if the store or the key directory did not respond.
    pub fn statement(
        &self,
        results: &[Result<ItemResult, Failure>],
        now: Timestamp,
    ) -> Option<Statement> {
        let results: Vec<&ItemResult> =
            results.iter().map(|result| result.as_ref().ok()).collect::<Option<_>>()?;
        self.ledgers.as_ref().ok()?;
        let (plans, identity) = (&self.rules.file.plans, results.first()?.identity);
        let line = |(index, policy): (usize, &Policy)| {
            let applies = |(_, item_result): &(&Item, &&ItemResult)| {
                let account = item_result.identity.account;
                let tier = plans.tier_of(account);
                policy.covers_caller(tier, account.map(|own| own.id), Default::default())
            };
            let (item, item_result) = self.items.iter().zip(&results).find(applies)?;
            let counter_result = item_result
                .counters
                .iter()
                .find(|counter_result| counter_result.status.policy == index);
            let is_enforced = counter_result
                .map_or(policy.enforced == Share::ALL, |counter_result| {
                    counter_result.status.action != Action::Shadow
                });
            let is_theirs =
                policy.is_callers_own() && is_enforced && policy.action == Action::Refuse;
            (is_theirs || !matches!(self.who, Who::Caller(_)))
                .then(|| self.line(policy, item, item_result, counter_result, now))
        };
        let file = &self.rules.file;
        let access = match self.who {
            Who::Address(address) if file.deny.networks.contains(address) => Access::Denied,
            Who::Address(address) if file.exempt.networks.contains(address) => Access::Exempt,
            _ => identity.access,
        };
        let policies = self.rules.written_policies().iter().enumerate().filter(|(_, policy)| {
            access == Access::Limited && !policy.denies() && !policy.has_ended(now)
        });
        Some(Statement {
            tier: plans
                .tier_name(identity.account)
                .filter(|_| results.len() == 1)
                .map(String::from),
            access: format!("{access:?}").to_lowercase(),
            limits: policies.filter_map(line).collect(),
        })
    }

    fn line(
        &self,
        policy: &Policy,
        item: &Item,
        item_result: &ItemResult,
        counter_result: Option<&CounterResult>,
        now: Timestamp,
    ) -> Line {
        let hit = counter_result.and_then(|counter_result| {
            item.hits.iter().find(|hit| hit.policy == counter_result.status.policy)
        });
        let placed = hit.and_then(|hit| self.rules.place(hit, item, item_result.identity));
        let known = self.rules.terms_of(item, item_result.identity.account);
        let rule = placed.map(|placed| placed.counter.rule).or(self.rules.file.plans.rule_for(
            policy,
            item_result.identity.account,
            known.terms(),
        ));
        let status = counter_result.map(|counter_result| counter_result.status);
        let usual = counter_result.and_then(|counter_result| counter_result.usual);
        let earned = status.filter(|_| usual.is_some()).map(|status| status.limit);
        let reputation = (rule.zip(earned).zip(usual).zip(policy.reputation)).map(
            |(((rule, earned), usual), reputation)| {
                reputation::explain(&reputation, usual, rule.limit, earned)
            },
        );
        let rule = rule.map(|rule| Rule { limit: earned.unwrap_or(rule.limit), ..rule });
        let reset = status.filter(|_| !policy.holds_permits()).map(|status| status.reset);
        let note = match status {
            _ if !policy.is_enforced()
                || status.is_some_and(|status| status.action == Action::Shadow) =>
            {
                Some("in shadow".into())
            }
            None if rule.is_some() && !policy.is_central() => Some("counted on each proxy".into()),
            None if rule.is_some() => {
                let parts: Vec<String> = policy.key.parts.iter().map(Part::to_string).collect();
                Some(format!("counted by {}", parts.join(" and ")))
            }
            _ => None,
        };
        let note =
            note.into_iter().chain(reputation).reduce(|first, second| format!("{first}, {second}"));
        let has_own_unit = policy.counts_messages()
            || policy.distinct.is_some()
            || (policy.cost.body.is_some() && !policy.counts_money());
        // The counter was read a moment before `now`, so adding its reset would miss the period's end.
        let is_fixed = rule.is_some_and(|rule| rule.algorithm == Algorithm::FixedWindow);
        // An unlimited account has no counter to read, so all that is known of it is in its ledger.
        let unlimited = self.open_period(policy, now).filter(|_| rule.is_none());
        let period = status
            .filter(|status| is_fixed && status.blocked_for.is_none())
            .map(|status| status.window.around(now))
            .or(unlimited.map(|period| period.start()..period.end()));
        let admitted =
            rule.zip(status).map(|(rule, status)| self.admitted(policy, rule, status, now));
        let overage = status.map(|status| status.overage).filter(|overage| overage.cap > 0);
        let figure = |units| Figure::new(units, policy.denomination());
        Line {
            policy: policy.name.clone(),
            tiers: policy.tiers.names(),
            routes: policy.routes.iter().map(|route| route.text.clone()).collect(),
            limit: rule.map(|rule| figure(rule.limit)),
            burst: figure(rule.map_or(0, |rule| rule.burst)),
            is_money: policy.counts_money(),
            unit: has_own_unit.then(|| unit(policy).into()),
            window: rule.filter(|rule| !rule.holds_permits()).map(|rule| rule.window.to_string()),
            used: admitted
                .map(|admitted| admitted.used)
                .or(unlimited.map(Period::used))
                .map(figure),
            remaining: status.map(|status| figure(status.remaining)),
            period_start: period.as_ref().and_then(|period| rfc_3339(period.start)),
            reset_seconds: reset.map(|reset| reset.whole_seconds()),
            resets_at: period
                .map(|period| period.end)
                .or(reset.map(|reset| now + reset))
                .and_then(rfc_3339),
            time_zone: policy.time_zone.as_deref().map(String::from),
            blocked_seconds: counter_result
                .and_then(|counter_result| counter_result.offences?.0.blocked_for)
                .map(|left| left.whole_seconds()),
            overage: overage.and(admitted).map(|admitted| figure(admitted.overage)),
            overage_remaining: overage.and_then(|overage| overage.remaining()).map(figure),
            overage_limit: rule.and_then(|rule| OverageLimit::of(&rule, policy)),
            note,
        }
    }
}

/// The time is rounded up to a second.
fn rfc_3339(time: Timestamp) -> Option<String> {
    let seconds = (time - Timestamp(0)).whole_seconds().cast_signed();
    Some(jiff::Timestamp::from_second(seconds).ok()?.to_string())
}
