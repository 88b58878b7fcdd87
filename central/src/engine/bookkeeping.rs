//! Turns what an item did to its counters into postings. This is the one place that adds to a ledger.

use hashbrown::HashMap;
use levee::account::AccountId;
use levee::algorithm::Cadence;
use levee::decision::Write;
use levee::wire::{Item, Purpose, Receipt};
use levee::{Algorithm, Millis, Outcome, Policy, Rule, Timestamp, Units, Usage};

use super::ledger::{Earlier, Entry, Ledger, Names, PeriodRule, Posting, Spending};
use super::rules::Rules;
use super::store::Key;
use super::{Engine, Target, calendar};
use crate::time_zones;

/// A short window's counter is listed a minute at a time, so that its ledger seldom changes.
const LISTING_STEP: Millis = Millis::MINUTE;

/// The ledger in which a hit is recorded.
#[derive(Clone, Copy)]
pub(crate) struct LedgerRef<'a> {
    pub key: Key,
    pub policy: &'a Policy,
    pub limit: AccountLimit,
}

/// Whether an account has a limit under a policy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AccountLimit {
    Usual,
    /// It has one only by a live override, which the proxy may not have heard of.
    OnlyByOverride,
    Unlimited,
}

impl<'a> LedgerRef<'a> {
    /// `None` if the policy has neither periods to bill nor counters to list.
    pub fn of(
        policy: &'a Policy,
        account: AccountId,
        limit: AccountLimit,
    ) -> Option<LedgerRef<'a>> {
        let has_ledger =
            policy.is_billed() || (policy.counts_accounts() && !policy.has_one_counter());
        has_ledger.then(|| LedgerRef { key: Ledger::key_under(policy, account), policy, limit })
    }

    pub fn is_unlimited(&self) -> bool {
        self.limit == AccountLimit::Unlimited
    }

    pub fn is_billed(&self) -> bool {
        self.policy.is_billed()
    }
}

/// Postings that wait until their counters have been saved in another store.
#[derive(Default)]
pub struct Deferred {
    /// Each with the key of its counter.
    pub postings: Vec<(Key, Posting)>,
    /// The counters whose last write may have been by 0.1.0, and whether that write has a ranking.
    pub unmarked: HashMap<Key, bool>,
}

impl Engine {
    /// Records an item, after its counters have been changed.
    pub(super) fn keep_books(
        &mut self,
        rules: &Rules,
        item: &Item,
        outcome: Outcome,
        targets: &mut [Target],
        now: Timestamp,
    ) {
        for target in targets {
            let Some(ledger) = target.ledger else { continue };
            // A counter keeps its own time if the clock reads a little earlier, and so must its period.
            let now = target.before.usage.map_or(now, |usage| usage.at);
            let mut entry = if outcome == Outcome::Admitted {
                target.entry(item.purpose, rules.ends_leases_of(target.hit), now)
            } else {
                Entry::Nothing
            };
            if let (Entry::Spent(spending, _), Some(_)) = (&mut entry, item.purpose.age_of_usage())
            {
                match ledger.limit {
                    AccountLimit::Usual => {}
                    AccountLimit::OnlyByOverride => spending.past_limit = 0,
                    AccountLimit::Unlimited => *spending = Spending::without_limit(spending.units),
                }
            }
            let earlier = self.unrecorded_usage(ledger, target, entry, now);
            if matches!(entry, Entry::Nothing) && earlier.is_none() && !target.has_new_end {
                continue;
            }
            let rule = target.counter.rule;
            let posting = Posting {
                listed: target.hit.parts.map(|id| (id, listed_until(&rule, now))),
                earlier,
                ..self.posting(rules, ledger, rule, entry, now)
            };
            // A request over a shadow's or a tag's limit may be in the ledger alone. Its receipt has an
            // epoch that the counter does not, so that a refund too reaches the ledger alone.
            if target.is_decided && target.receipt.is_none() && ledger.policy.is_billed() {
                let epoch = !self.epoch_of(&target.counter);
                target.receipt =
                    matches!(entry, Entry::Spent(..)).then_some(Receipt { at: now, epoch });
            }
            self.post(target.counter.key, posting, target.counter.is_durable());
        }
    }

    fn posting(
        &mut self,
        rules: &Rules,
        ledger: LedgerRef,
        rule: Rule,
        entry: Entry,
        now: Timestamp,
    ) -> Posting {
        let has_names =
            self.store.ledger(ledger.key).is_some_and(|own| own.account_name().is_some());
        let names = (!has_names).then(|| Names {
            policy: ledger.policy.name.as_str().into(),
            account: rules.account_name(AccountId(ledger.key.subject)),
        });
        let period_rule = ledger.policy.is_billed().then(|| {
            let current = rule.window.around(now);
            let earlier = match entry {
                Entry::Spent(_, at) if !current.contains(&at) => {
                    calendar::period_at(rule.window, ledger.policy.time_zone.as_deref(), at)
                }
                _ => current.clone(),
            };
            let limit = (!ledger.is_unlimited()).then_some(rule.limit);
            let is_money = ledger.policy.counts_money();
            let time_zone = time_zones::of(ledger.policy.time_zone.as_deref());
            let is_billing_month = rule.window.cadence() == Some(Cadence::BillingMonth);
            PeriodRule { current, earlier, is_billing_month, time_zone, limit, is_money }
        });
        Posting {
            ledger: ledger.key,
            now,
            names,
            listed: None,
            rule: period_rule,
            entry,
            earlier: None,
            retention: rules.retention,
        }
    }

    fn post(&mut self, counter: Key, posting: Posting, is_durable: bool) {
        match &mut self.deferred {
            Some(deferred) => deferred.postings.push((counter, posting)),
            None => self.store.post(&posting, is_durable),
        }
    }

    /// What the counter held before this item, if some of that may never have been posted.
    fn unrecorded_usage(
        &mut self,
        ledger: LedgerRef,
        target: &Target,
        entry: Entry,
        now: Timestamp,
    ) -> Option<Earlier> {
        let Target { counter, before, .. } = target;
        let may_be_unrecorded = match &mut self.deferred {
            // A random stamp of 0.1.0 can look like a ranking, which only a counter in a pool can have.
            Some(deferred) => (deferred.unmarked.remove(&counter.key))
                .is_some_and(|has_ranking| !has_ranking || counter.pool.is_none()),
            None => self
                .store
                .ledger(ledger.key)
                .is_none_or(|own| target.hit.parts.is_some_and(|id| !own.counters().contains(id))),
        };
        // 0.1.0 kept no counter for an unlimited account.
        if !may_be_unrecorded
            || ledger.is_unlimited()
            || before.remaining == counter.rule.capacity()
        {
            return None;
        }
        if let Some(units) = count_of_window(&counter.rule, before.usage) {
            return Some(Earlier::Exactly(units));
        }
        let mut units = counter.rule.capacity() - before.remaining;
        if counter.rule.algorithm == Algorithm::SlidingLog && !matches!(entry, Entry::Reset) {
            // A log also holds the end of the period before.
            let start = counter.rule.window.around(now).start;
            let log = self.store.aged_log(counter.key, &counter.rule, counter.is_durable(), now);
            let older = log.iter().flat_map(|log| log.entries()).filter(|(at, _)| *at < start);
            units = units.saturating_sub(older.map(|(_, units)| Units::from(units)).sum());
        }
        Some(Earlier::AtLeast(units))
    }
}

impl Target<'_> {
    /// What an admitted item means for the ledger.
    fn entry(&self, purpose: Purpose, ends_leases: bool, now: Timestamp) -> Entry {
        let cost = signed(self.hit.cost);
        let (units, at) = match purpose {
            Purpose::Decide | Purpose::Renew => {
                let own = if self.is_decided { self.up_front } else { 0 };
                let leased = self.lease.filter(|_| !ends_leases).map_or(0, |(units, _)| units);
                (signed(own.saturating_add(leased)), now)
            }
            Purpose::Charge(age) | Purpose::Sync(age, _) => (cost, now - age),
            // A bucket's receipt has the time at which the units refill.
            Purpose::Refund(receipt) => (-cost, receipt.at.min(now)),
            Purpose::EndLease { receipt, leased } => (signed(leased) - cost, receipt.at.min(now)),
            Purpose::Reset if !self.outlasts_reset => return Entry::Reset,
            Purpose::Reset
            | Purpose::Look
            | Purpose::Permits
            | Purpose::Pause(_)
            | Purpose::Turn(_) => return Entry::Nothing,
        };
        let count = |usage| count_of_window(&self.counter.rule, usage).unwrap_or(0);
        let (before, after) = (count(self.before.usage), count(self.state.usage));
        if units == 0 && before == after {
            return Entry::Nothing;
        }
        // A lease lies wholly within the limit.
        let past_limit = match purpose {
            Purpose::EndLease { .. } => 0,
            Purpose::Charge(_) | Purpose::Sync(..) if self.excess() > 0 => signed(self.excess()),
            _ => units.signum() * signed(self.past_limit(units.unsigned_abs(), before, after)),
        };
        let counted = signed(after) - signed(before);
        Entry::Spent(Spending { units, past_limit, counted, unlimited: 0 }, at)
    }

    /// How many of the units were over the limit, by the counter's count before and after them.
    fn past_limit(&self, units: Units, before: Units, after: Units) -> Units {
        let rule = &self.counter.rule;
        if self.assessment.write != Write::Charge {
            return if self.assessment.is_exceeded() { units } else { 0 };
        }
        if rule.algorithm != Algorithm::FixedWindow {
            return 0;
        }
        if before == after {
            // The counter has not taken them, as when their window has closed. If the account has no
            // other counter, its period's limit then tells how many are overage.
            let is_refund = self.receipt.is_none();
            return if self.hit.parts.is_none() && !is_refund { units } else { 0 };
        }
        units.min(before.max(after).saturating_sub(rule.limit))
    }
}

fn signed(units: Units) -> i64 {
    i64::try_from(units).unwrap_or(i64::MAX)
}

fn count_of_window(rule: &Rule, usage: Option<Usage>) -> Option<Units> {
    usage?.count_of_window(rule.algorithm)
}

/// A time by which a counter that is charged now is empty again.
fn listed_until(rule: &Rule, now: Timestamp) -> Timestamp {
    let end = rule.window.around(now).end;
    let empty_at = if rule.algorithm == Algorithm::FixedWindow { end } else { end + rule.memory() };
    Timestamp(empty_at.0.div_ceil(LISTING_STEP.0).saturating_mul(LISTING_STEP.0))
}
