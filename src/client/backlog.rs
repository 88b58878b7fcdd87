//! What the limiter has yet to be told about requests that have been decided: usage that it did not
//! see, refunds, and permits that were kept or freed. No request waits for any of it.

use alloc::sync::Arc;

use super::late::{Half, LateCharges, LateHit};
use super::outbox::{Entry, Outbox};
use super::syncs::Syncs;
use super::unreported::{Unreported, UnreportedUsage};
use crate::account::Subject;
use crate::algorithm::{Rule, Units};
use crate::config::{Action, Config, Policy, Settlement};
use crate::prelude::*;
use crate::recent::Recent;
use crate::request::StreamId;
use crate::telemetry::{Stat, Stats};
use crate::time::{Millis, Timestamp};
use crate::wire::{
    CounterRef, CounterResult, Failure, Hit, Item, ItemResult, MAX_ITEMS, Purpose, Receipt,
};

/// How often what the limiter could not take is sent again.
const RETRY_INTERVAL: Millis = Millis::SECOND;

/// The most counters whose rules of their own are sure to be remembered.
const OWN_RULES: usize = 28_672;

/// What the limiter has charged a request under one policy.
#[derive(Clone, Copy)]
pub struct Charged {
    pub counter: CounterRef,
    pub units: Units,
    /// Without it nothing can be refunded.
    pub receipt: Option<Receipt>,
}

impl Charged {
    /// A request that no counter had to admit is reported like one that the limiter has admitted for nothing.
    pub fn for_nothing(counter: CounterRef) -> Charged {
        Charged { counter, units: 0, receipt: Some(Receipt::default()) }
    }
}

/// What a request turned out to cost under one policy.
#[derive(Clone, Copy)]
pub struct Spent {
    pub units: Units,
    pub at: Timestamp,
}

/// The concurrency permits that the limiter keeps for one request. It knows them by the request's
/// number, so telling it twice does no harm.
#[derive(Clone, Copy, Debug)]
pub struct CentralPermit {
    counter: CounterRef,
    /// When the limiter was last asked to keep them. `None` if it has never been.
    asked_at: Option<Timestamp>,
    /// Whether such a call may yet arrive after the one that frees them.
    is_unconfirmed: bool,
}

impl CentralPermit {
    pub fn granted(counter: CounterRef, now: Timestamp) -> CentralPermit {
        CentralPermit { counter, asked_at: Some(now), is_unconfirmed: false }
    }

    /// For a request whose call may have reached the limiter.
    pub fn unconfirmed(counter: CounterRef, now: Timestamp) -> CentralPermit {
        CentralPermit { counter, asked_at: Some(now), is_unconfirmed: true }
    }

    /// For a request that the limiter knows nothing of yet.
    pub fn unreported(counter: CounterRef) -> CentralPermit {
        CentralPermit { counter, asked_at: None, is_unconfirmed: false }
    }
}

/// The rules that the policy file cannot give, because they come from an account's terms or have a period.
type OwnRules = Recent<CounterRef, Rule>;

pub struct Backlog {
    config: Arc<Config>,
    outbox: Outbox,
    unreported: UnreportedUsage,
    syncs: Syncs,
    own_rules: OwnRules,
    late: LateCharges,
    late_permits: Vec<(StreamId, CounterRef)>,
    /// Whether something should go without waiting for a tick.
    is_urgent: bool,
    /// Whether the policy file has been replaced, so that nothing is gathered any more.
    is_retired: bool,
    retried_at: Timestamp,
    dropped_charges: u64,
}

impl Backlog {
    pub(super) fn new(config: Arc<Config>) -> Backlog {
        Backlog {
            config,
            outbox: Outbox::default(),
            unreported: UnreportedUsage::default(),
            syncs: Syncs::default(),
            own_rules: Recent::new(OWN_RULES),
            late: LateCharges::default(),
            late_permits: Vec::new(),
            is_urgent: false,
            is_retired: false,
            retried_at: Timestamp::default(),
            dropped_charges: 0,
        }
    }

    pub(super) fn set_config(&mut self, config: Arc<Config>) {
        self.config = config;
    }

    /// Takes the rule that a request was counted by. It tells which usage can be reported as one sum,
    /// and how long that is worth reporting.
    pub fn note_rule(&mut self, counter: CounterRef, rule: Rule) {
        if rule_of(&self.config, &self.own_rules, &counter) != Some(rule) {
            self.own_rules.insert(counter, rule);
        }
    }

    /// Has an item sent with the next call, or at the next tick.
    pub fn post(&mut self, item: Item, now: Timestamp) {
        self.outbox.push(Entry::new(item, &self.config, now));
    }

    pub fn post_urgently(&mut self, item: Item, now: Timestamp) {
        self.post(item, now);
        self.is_urgent = true;
    }

    /// Has the limiter charge or refund the difference between what it charged and what was spent.
    pub fn settle(&mut self, charged: Charged, spent: Spent, now: Timestamp) {
        let Charged { counter, receipt, .. } = charged;
        if spent.units < charged.units {
            if let Some(receipt) = receipt {
                self.post_urgently(
                    counter.item(Purpose::Refund(receipt), charged.units - spent.units),
                    now,
                );
            }
            return;
        }
        let Some(policy) = self.config.policies.get(counter.policy) else { return };
        // A copy that only refuses has to be synced too, or it would never learn that there is room again.
        let needs_sync = policy.syncs() && receipt.is_none();
        if (spent.units > charged.units || needs_sync)
            && self.is_owed(&charged)
            && let Some(rule) = rule_of(&self.config, &self.own_rules, &counter)
        {
            // A cost that the response has just revealed should count before the client's next request.
            self.is_urgent |= policy.settlement == Settlement::OnResponse && !policy.syncs();
            let usage =
                Unreported { counter, units: spent.units - charged.units, spent_at: spent.at };
            let is_kept = self.unreported.add(usage, rule, policy.sync_every, now);
            self.dropped_charges += u64::from(!is_kept && usage.units > 0);
        }
    }

    /// RLS has no way to say when units were spent, and `open` promises to charge nothing.
    fn is_owed(&self, charged: &Charged) -> bool {
        let policy = self.config.policies.get(charged.counter.policy);
        !self.config.central.speaks_rls
            && (charged.receipt.is_some() || policy.is_some_and(Policy::falls_back_locally))
    }

    /// As [`settle`](Backlog::settle), for a value under `count.distinct`. Only the request that added a value has a receipt.
    pub fn settle_value(&mut self, charged: Charged, value: u64, spent: Spent, now: Timestamp) {
        let purpose = match charged.receipt {
            Some(receipt) if spent.units == 0 => Purpose::Refund(receipt),
            None if spent.units > 0 => Purpose::Charge(Millis::ZERO),
            Some(_) | None => return,
        };
        let mut item = charged.counter.item(purpose, 1);
        item.hits.iter_mut().for_each(|hit| hit.value = value);
        self.post_urgently(item, now);
    }

    /// Takes what a request has spent whose call is late. Call this once for each of its hits whose
    /// policy [corrects late calls](Policy::corrects_late_calls).
    pub fn settle_late_request(
        &mut self,
        hit: LateHit,
        counter: CounterRef,
        spent: Spent,
        now: Timestamp,
    ) {
        self.add_late_half(hit, Half::Spent(counter, spent), now);
    }

    fn add_late_half(&mut self, hit: LateHit, half: Half, now: Timestamp) {
        let Some((charged, spent)) = self.late.add(hit, half) else { return };
        match hit.value() {
            Some(value) if self.is_owed(&charged) => self.settle_value(charged, value, spent, now),
            Some(_) => {}
            None => self.settle(charged, spent, now),
        }
    }

    /// Whether a request has spent nothing of this counter, and its late call has yet to tell what to refund.
    pub fn awaits_late_refund(&self, counter: &CounterRef) -> bool {
        self.late.awaits_refund(counter)
    }

    /// Keeps a request's permits from lapsing, if that is due.
    pub fn renew_permit(
        &mut self,
        stream: StreamId,
        permit: &mut CentralPermit,
        units: Units,
        is_limiter_healthy: bool,
        now: Timestamp,
    ) {
        let rule = rule_of(&self.config, &self.own_rules, &permit.counter);
        let is_fresh = permit
            .asked_at
            .zip(rule)
            .is_some_and(|(at, rule)| at.is_within(rule.renewal_age(), now));
        // While the limiter is away one item is enough, to keep the worker looking for it.
        if !is_fresh && (is_limiter_healthy || self.outbox.is_empty()) {
            self.post(
                Item { request: stream.0, ..permit.counter.item(Purpose::Permits, units) },
                now,
            );
            *permit = CentralPermit::unconfirmed(permit.counter, now);
        }
    }

    pub fn free_permit(&mut self, stream: StreamId, permit: CentralPermit, now: Timestamp) {
        if permit.asked_at.is_none() {
            return;
        }
        let release = Item { request: stream.0, ..permit.counter.item(Purpose::Permits, 0) };
        if permit.is_unconfirmed {
            self.outbox.retry_later(Entry::new(release.clone(), &self.config, now));
        }
        self.post_urgently(release, now);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.outbox.is_empty() && self.unreported.is_empty() && self.syncs.is_empty()
    }

    /// Whether it has usage under keys that were never looked up. The answer can be a second old.
    pub(super) fn has_unidentified_usage(&self) -> bool {
        self.unreported.names_keys()
    }

    pub(super) fn has_due(&self) -> bool {
        self.outbox.has_due()
            || self.syncs.has_due()
            || (self.unreported.has_due() && self.syncs.has_room())
    }

    pub(super) fn next_timeout(&self, now: Timestamp) -> Option<Millis> {
        self.unreported.next_timeout(now)
    }

    pub(super) fn retire(&mut self) {
        self.is_retired = true;
    }

    pub(super) fn is_urgent(&self) -> bool {
        self.is_urgent && self.has_due()
    }

    /// The items for the start of a call, which leave half of it to requests. Each comes with the date
    /// that [`take_result`](Backlog::take_result) needs: when usage was spent, or when any other item expires.
    pub(super) fn take_items(&mut self, now: Timestamp) -> (Vec<Item>, Vec<Timestamp>) {
        let entries = core::iter::from_fn(|| self.outbox.pop(now)).take(MAX_ITEMS / 4);
        let (mut items, mut dates): (Vec<Item>, Vec<Timestamp>) =
            entries.map(|entry| (entry.item, entry.expires_at)).unzip();
        let resent = core::iter::from_fn(|| self.syncs.pop_due(now));
        items.extend(resent.take(MAX_ITEMS / 2 - items.len()));
        dates.resize(items.len(), now);
        let most = if self.syncs.has_room() { (MAX_ITEMS / 2 - items.len()) / 2 } else { 0 };
        for (counter, sums) in self.unreported.take_due(most, now) {
            let (subject, before) = (synced_subject(&self.config, &counter), items.len());
            for usage in sums {
                items.push(match subject {
                    Some(subject) => self.syncs.open(subject, usage, now),
                    None => counter.item(Purpose::Charge(now - usage.spent_at), usage.units),
                });
                dates.push(usage.spent_at);
            }
            if subject.is_some() && items.len() == before {
                items.push(counter.item(Purpose::Renew, 0));
                dates.push(now);
            }
        }
        self.is_urgent = self.has_due();
        (items, dates)
    }

    pub(super) fn handle_timeout(&mut self, stats: &mut Stats, now: Timestamp) {
        if !self.retried_at.is_within(RETRY_INTERVAL, now) {
            self.make_retries_due(now);
        }
        let rule_of = |counter: &CounterRef| rule_of(&self.config, &self.own_rules, counter);
        self.unreported.end_intervals(self.is_retired, rule_of, now);
        stats.add(
            Stat::ChargeDropped,
            core::mem::take(&mut self.dropped_charges) + self.syncs.take_dropped(),
        );
        stats.add(Stat::RefundDropped, self.outbox.take_dropped_refunds());
    }

    /// Sends all that waits at once, for a limiter that has come back.
    pub(super) fn retry_now(&mut self, now: Timestamp) {
        self.make_retries_due(now);
        self.is_urgent = self.has_due();
    }

    /// Takes the result of an item that [`take_items`](Backlog::take_items) gave with this date.
    pub(super) fn take_result(
        &mut self,
        item: Item,
        failure: Option<Failure>,
        date: Timestamp,
        now: Timestamp,
    ) {
        if let (Purpose::Sync(_, sequence), Some(hit)) = (item.purpose, item.hits.first()) {
            let subject = synced_subject(&self.config, &CounterRef::of(item.principal, hit));
            if let Some(usage) =
                subject.and_then(|own| self.syncs.close((own, sequence.number), failure))
            {
                self.retry_usage(usage, now);
            }
        } else if let Some(failure) = failure {
            self.retry_later(item, failure, date, now);
        }
    }

    fn retry_usage(&mut self, usage: Unreported, now: Timestamp) {
        if let Some(rule) = rule_of(&self.config, &self.own_rules, &usage.counter) {
            self.unreported.retry_later(usage, rule, now);
        }
    }

    /// Keeps an item that failed, if sending it again is both safe and of use.
    fn retry_later(&mut self, item: Item, failure: Failure, date: Timestamp, now: Timestamp) {
        let is_kept = match item.purpose {
            Purpose::Charge(_) | Purpose::Refund(_) | Purpose::EndLease { .. } => {
                failure == Failure::NotApplied
            }
            Purpose::Pause(_) => true,
            // The key's lookup may have ended by then, and its next request may not come for long.
            Purpose::Renew if item.hits.is_empty() => true,
            // A renewal comes again by itself, and a late one could outlive its request.
            _ => item.frees_permits(),
        };
        if !is_kept {
            return;
        }
        // A value cannot be added to a sum, so it is sent again as it is.
        if matches!(item.purpose, Purpose::Charge(_)) && item.hits.iter().all(|hit| hit.value == 0)
        {
            for hit in &item.hits {
                let counter = CounterRef::of(item.principal, hit);
                self.retry_usage(Unreported { counter, units: hit.cost, spent_at: date }, now);
            }
        } else {
            self.outbox.retry_later(Entry { item, expires_at: date });
        }
    }

    /// Freeing a permit twice does no harm, so the releases in a late call need not wait to learn whether it is lost.
    pub(super) fn repeat_releases(&mut self, items: &[Item], dates: &[Timestamp]) {
        for (item, expires_at) in items.iter().zip(dates).filter(|(item, _)| item.frees_permits()) {
            self.outbox.retry_later(Entry { item: item.clone(), expires_at: *expires_at });
        }
    }

    /// Takes the items of a late call that has ended. It may have taken permits after their requests had freed them.
    pub(super) fn note_late_permits(&mut self, items: &[Item]) {
        let takes_permits = |hit: &&Hit| {
            hit.cost > 0 && self.config.policies.get(hit.policy).is_some_and(Policy::holds_permits)
        };
        for item in items {
            let counters = item
                .hits
                .iter()
                .filter(takes_permits)
                .map(|hit| CounterRef::of(item.principal, hit));
            self.late_permits.extend(counters.map(|counter| (StreamId(item.request), counter)));
        }
    }

    /// Frees those permits again. A request that still runs keeps its own, and frees them when it ends.
    pub fn free_late_permits(&mut self, is_running: impl Fn(StreamId) -> bool, now: Timestamp) {
        while let Some((stream, counter)) = self.late_permits.pop() {
            if !is_running(stream) {
                self.free_permit(stream, CentralPermit::granted(counter, now), now);
            }
        }
    }

    /// Takes what the limiter charged a request that had stopped waiting.
    pub(super) fn settle_late_response(
        &mut self,
        item: &Item,
        result: &Result<ItemResult, Failure>,
        now: Timestamp,
    ) {
        let config = Arc::clone(&self.config);
        let counters: Vec<Option<&CounterResult>> = match result {
            Ok(result) => result.counters_of(&item.hits).map(|(_, counter)| counter).collect(),
            Err(_) => vec![None; item.hits.len()],
        };
        for (hit, counter) in item.hits.iter().zip(counters) {
            let policy = config.policies.get(hit.policy);
            if let Some(policy) = policy.filter(|policy| policy.corrects_late_calls()) {
                let half = Half::Charged(late_charge(&config, item, hit, policy, result, counter));
                self.add_late_half(LateHit::of(StreamId(item.request), hit), half, now);
            }
        }
    }

    fn make_retries_due(&mut self, now: Timestamp) {
        self.retried_at = now;
        self.outbox.make_retries_due(now);
        self.syncs.make_retries_due();
        self.unreported
            .make_retries_due(|counter| rule_of(&self.config, &self.own_rules, counter), now);
    }
}

fn rule_of(config: &Config, own_rules: &OwnRules, counter: &CounterRef) -> Option<Rule> {
    if let Some(rule) = own_rules.get(counter) {
        return Some(*rule);
    }
    let policy = config.policies.get(counter.policy)?;
    config.plans.rule_for(policy, counter.principal.credential.account(), None).or(policy.shape())
}

/// The subject of a counter whose policy has `sync_every`. Under a key that has not been looked up the
/// subject is unknown, and such usage goes without a number.
fn synced_subject(config: &Config, counter: &CounterRef) -> Option<Subject> {
    let CounterRef { principal, policy, parts } = *counter;
    let policy = config.policies.get(policy).filter(|policy| policy.syncs())?;
    let account = principal.credential.account();
    principal.credential.key().is_none().then(|| policy.subject(parts, account, principal.address))
}

/// What a late response says that one hit was charged. `None` if its policy does not count the request.
fn late_charge(
    config: &Config,
    item: &Item,
    hit: &Hit,
    policy: &Policy,
    result: &Result<ItemResult, Failure>,
    counter: Option<&CounterResult>,
) -> Option<Charged> {
    let up_front = policy.up_front(hit.cost);
    let (principal, units, receipt) = match result {
        Err(Failure::NotApplied) => (item.principal, 0, None),
        // It may have been charged, and nothing is ever charged twice.
        Err(Failure::Unconfirmed) => (item.principal, up_front, None),
        // The limiter has no counter for an unlimited account, and the proxy may not know of that yet.
        Ok(ItemResult { identity, .. }) if counter.is_none() => {
            let is_billed = policy.is_billed()
                && identity.account.is_some()
                && policy.tiers.cover(config.plans.tier_of(identity.account));
            let counter = CounterRef::of(item.principal.resolved(*identity), hit);
            return is_billed.then(|| Charged::for_nothing(counter));
        }
        Ok(result) => {
            let CounterResult { status, receipt, .. } = *counter?;
            // A request that is over a tag's or a shadow's limit spends nothing there, unless it is billed.
            if status.wait.is_some() && status.action != Action::Refuse && receipt.is_none() {
                return None;
            }
            (
                item.principal.resolved(result.identity),
                if receipt.is_some() { up_front } else { 0 },
                receipt,
            )
        }
    };
    Some(Charged { counter: CounterRef::of(principal, hit), units, receipt })
}
