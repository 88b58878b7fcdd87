//! What a proxy's workers share of accounts' terms and counters' periods, so that each of them goes by
//! both while the limiter is away. They are entries in the counter table, beside the counters.

use super::{CounterId, CounterStore, LocalLimiter, Owner, Partition, Rank, StoredCounter};
use crate::account::AccountId;
use crate::algorithm::{Period, Rule, Usage, Window};
use crate::config::{Config, Policy};
use crate::hash::stable_hash;
use crate::terms::{OwnLimit, Terms};
use crate::time::{Millis, Timestamp};

/// An entry of terms that has not changed is written again this often, so that accounts in use stay.
const REFRESH: Millis = Millis::HOUR;
const TERMS_LAST: Millis = Millis::DAY.times(2);
/// Set in an account's first entry, so that its amount is never 0. The billing day is in the byte
/// below this bit, and the digest of the limits above it.
const HAS_TERMS: u64 = 1 << 8;

impl<S: CounterStore> LocalLimiter<S> {
    /// Leaves an account's terms for the other workers, or takes away those that it no longer has.
    pub fn share_terms(&mut self, account: AccountId, terms: Option<&Terms>, now: Timestamp) {
        let summary = terms.map_or(0, |terms| {
            terms.limits_digest() << 9 | HAS_TERMS | u64::from(terms.billing_day())
        });
        let id = self.terms_entry(account, 0, "");
        let stored = self.last_entry(id, now);
        if stored.amount == summary && (summary == 0 || stored.at.is_within(REFRESH, now)) {
            return;
        }
        // The limits go first, so that no worker finds the summary without them.
        for (policy, _) in terms.map(Terms::limits).unwrap_or_default() {
            if let Some(limit) = terms.and_then(|terms| terms.limit(policy)) {
                let id = self.terms_entry(account, summary, policy);
                self.set_entry(id, !limit.to_bits(), now + TERMS_LAST, Rank::HELD, now);
            }
        }
        let expiry = if summary == 0 { now } else { now + TERMS_LAST };
        self.set_entry(id, summary, expiry, Rank::HELD, now);
    }

    /// The terms that any worker last heard of an account, dated by when it shared them.
    pub fn shared_terms(
        &self,
        account: AccountId,
        config: &Config,
        now: Timestamp,
    ) -> Option<Terms> {
        let Usage { amount: summary, at } = self.last_entry(self.terms_entry(account, 0, ""), now);
        if summary == 0 {
            return None;
        }
        let mut terms = Terms::default();
        terms.set_date(at);
        terms.set_billing_day(Some(summary % HAS_TERMS));
        let has_limits = summary >> 9 != 0;
        for policy in config.policies.iter().filter(|policy| has_limits && policy.needs_caller) {
            if terms.limit(&policy.name).is_none() {
                let amount =
                    self.last_entry(self.terms_entry(account, summary, &policy.name), now).amount;
                if amount != 0 {
                    terms.add_limit(policy.name.as_bytes(), OwnLimit::from_bits(!amount));
                }
            }
        }
        Some(terms)
    }

    /// Keeps the period that the limiter has found for a counter, and its time zone's offset for the policy.
    pub fn share_period(&mut self, policy: &Policy, owner: Owner, period: Period, now: Timestamp) {
        let id = self.period_entry(policy, Some(owner));
        let minutes = |time: Timestamp| time.0 / Millis::MINUTE.0;
        let bounds = minutes(period.start) << 32 | minutes(period.end);
        if now < period.end && self.last_entry(id, now).amount != bounds {
            // Losing the period loses the count, so it ranks as a counter that is half used.
            self.set_entry(id, bounds, period.end, Rank::of_share(1, 2), now);
            let (zone, offset) =
                (self.period_entry(policy, None), period.utc_offset.cast_unsigned());
            self.set_entry(zone, offset.into(), period.end + TERMS_LAST, Rank::HELD, now);
        }
    }

    /// A rule with the window that a counter has now. That is the period which the limiter last gave
    /// it. Failing that, the policy's time zone is taken to keep the offset that it was last seen with.
    pub fn with_period(
        &self,
        rule: Rule,
        policy: &Policy,
        owner: Owner,
        terms: Option<&Terms>,
        now: Timestamp,
    ) -> Rule {
        if !policy.has_calendar() {
            return rule;
        }
        let Some(cadence) = rule.window.cadence() else { return rule };
        let offset = self.last_entry(self.period_entry(policy, None), now).amount as i16;
        let billing_day = terms.map_or(1, Terms::billing_day);
        let bounds = self.last_entry(self.period_entry(policy, Some(owner)), now).amount;
        let [start, end] = [bounds >> 32, bounds & u64::from(u32::MAX)]
            .map(|minutes| Timestamp(minutes * Millis::MINUTE.0));
        let mut period = cadence.period_at(now, billing_day, offset);
        if start <= now && now < end {
            (period.start, period.end) = (start, end);
        } else if end <= now {
            // An offset that is out by daylight saving must not leave a sliver of a period after the known one.
            let next = cadence.period_at(end + Millis::HOUR.times(3), billing_day, offset);
            if now < next.end {
                (period.start, period.end) = (end, next.end);
            }
        }
        Rule { window: Window::Period(period), ..rule }
    }

    fn terms_entry(&self, account: AccountId, summary: u64, policy: &str) -> CounterId {
        let identity = stable_hash(&[b"terms", &summary.to_le_bytes(), policy.as_bytes()]);
        self.store().id_of(Partition::Accounts, identity, &account.0)
    }

    /// Without an owner, this is the entry of the policy's offset.
    fn period_entry(&self, policy: &Policy, owner: Option<Owner>) -> CounterId {
        let identity = policy.identity.to_le_bytes();
        match owner {
            Some(owner) => self.store().id_of(
                owner.partition,
                stable_hash(&[b"period", &identity]),
                owner.subject,
            ),
            // Plans that share a counter can each have their own zone.
            None => {
                let zone = policy.time_zone.as_deref().unwrap_or_default();
                self.store().id_of(
                    Partition::Accounts,
                    stable_hash(&[b"zone", &identity]),
                    zone.as_bytes(),
                )
            }
        }
    }

    /// It is read even if it has expired.
    fn last_entry(&self, id: CounterId, now: Timestamp) -> Usage {
        self.store().load(id, || Millis(u64::MAX), now).0.usage
    }

    fn set_entry(
        &mut self,
        id: CounterId,
        amount: u64,
        expiry: Timestamp,
        rank: Rank,
        now: Timestamp,
    ) {
        let entry = StoredCounter { usage: Usage { at: now, amount }, expiry, rank };
        self.counters.update_entry(id, Millis(u64::MAX), now, |_| Some(entry));
    }
}
