//! Decides a request from the proxy's copies of central counters, and has the limiter told afterwards.
//!
//! That is the rule under `sync_every`. Other policies come here by their `on_failure`.

use alloc::sync::Arc;

use super::lookup::recall_terms;
use super::{Certainty, Inquiry, Progress};
use crate::account::Identity;
use crate::algorithm::Units;
use crate::client::{Cause, CentralPermit, Charged, LateHit, Spent};
use crate::config::{Action, OnFailure, Policy};
use crate::decision::{LimitStatus, Outcome};
use crate::exchange::Context;
use crate::exchange::hold::{Hold, Holds, Place};
use crate::local::{CounterStore, Gap};
use crate::prelude::*;
use crate::telemetry::Stat;
use crate::time::{Millis, Timestamp};
use crate::wire::{CounterRef, Credential, Hit};

impl Inquiry {
    pub(super) fn fall_back(
        &mut self,
        cause: Cause,
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Progress {
        // After a failed lookup a request can come here twice.
        if self.unidentified.is_none() {
            context.count(Stat::DecidedAlone);
        }
        self.expect_permits(cause, holds, context);
        let asked = self.hits.clone();
        if self.identity.is_none() {
            self.assume_identity(holds, context);
        }
        self.apply_failure_modes(holds, context);
        // Usage under a key that may be anyone's is reported for every tier, so that the limiter can
        // charge the right account later.
        let is_for_every_tier = cause == Cause::Late || self.certainty != Certainty::Known;
        for hit in if is_for_every_tier { &asked } else { &self.hits } {
            self.report_later(hit, cause, holds, context);
        }
        // The backlog hears of this request's own usage only when that is released.
        let is_unidentified = cause == Cause::NotApplied
            && self.decision.is_admitted()
            && self.principal.credential.key().is_some();
        if let Some(gap) = context.client.gap().or(is_unidentified.then_some(Gap::UnidentifiedKeys))
        {
            context.local.note_gap(gap, context.now);
        }
        Progress::Decided
    }

    /// Whether a slow limiter still has the reservation of this client's request that has ended and did
    /// not count. More of those would fill the counter, so the proxy decides alone until it can refund that.
    pub(super) fn would_pile_up_reservations(
        &self,
        context: &mut Context<impl CounterStore>,
    ) -> bool {
        if !context.client.has_had_late_call() {
            return false;
        }
        let (policies, backlog) = (&context.config.policies, context.client.backlog());
        let has = |hit: &Hit, trait_of: fn(&Policy) -> bool| {
            policies.get(hit.policy).is_some_and(trait_of)
        };
        self.hits.iter().all(|hit| has(hit, Policy::falls_back_locally))
            && self.hits.iter().any(|hit| {
                has(hit, Policy::reserves)
                    && backlog.awaits_late_refund(&CounterRef::of(self.principal, hit))
            })
    }

    /// Who the key last was to any worker, if that caller's central policies all have `sync_every`. The
    /// limiter is then asked about the key while the request goes on.
    pub(super) fn recall_caller(
        &self,
        context: &mut Context<impl CounterStore>,
    ) -> Option<Identity> {
        let config = &*context.config;
        let identity = self.last_valid_identity(context)?;
        let (tier, deferred) = (config.plans.tier_of(identity.account), self.deferred().iter());
        let positions =
            self.hits.iter().map(|hit| hit.policy).chain(deferred.map(|own| own.policy));
        let mut central = (positions.filter_map(|position| config.policies.get(position)))
            .filter(|policy| policy.is_central() && policy.tiers.cover(tier));
        if !(central.next()?.syncs() && central.all(Policy::syncs)) {
            return None;
        }
        recall_terms(identity, context);
        let (cache, backlog) = context.client.cache_and_backlog();
        cache.refresh_identity(self.principal, backlog, context.now);
        Some(identity)
    }

    /// For a known caller whose remaining policies all have `sync_every`.
    pub(super) fn decide_from_copies(
        &mut self,
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Progress {
        context.client.note_request(context.now);
        let hits = core::mem::take(&mut self.hits);
        self.count_locally(&hits, holds, context);
        for hit in &hits {
            self.report_later(hit, Cause::NotApplied, holds, context);
        }
        Progress::Decided
    }

    /// Lets the limiter hear of the request's permits when it is back, and free any that it gave unheard.
    fn expect_permits(
        &self,
        cause: Cause,
        holds: &mut Holds,
        context: &Context<impl CounterStore>,
    ) {
        for hit in &self.hits {
            let policy = context.config.policies.get(hit.policy);
            if policy.is_some_and(|policy| policy.holds_permits() && policy.is_central()) {
                let counter = CounterRef::of(self.principal, hit);
                let permit = match cause {
                    Cause::NotApplied => CentralPermit::unreported(counter),
                    Cause::Unconfirmed | Cause::Late => {
                        CentralPermit::unconfirmed(counter, context.now)
                    }
                };
                holds.add(Hold::CentralPermit(permit, hit.cost));
            }
        }
    }

    /// Goes by what the proxy last heard of the request's key, and decides the policies of scope `proxy`.
    fn assume_identity(&mut self, holds: &mut Holds, context: &mut Context<impl CounterStore>) {
        let Some(key) = self.principal.credential.key() else { return };
        let last_known = self.last_identity(context);
        if let Some(identity) = last_known.filter(|identity| identity.account.is_some()) {
            self.principal = self.principal.resolved(identity);
            self.certainty = Certainty::Known;
            recall_terms(identity, context);
        } else if last_known.is_some() || context.client.cache().was_invalid(&key) {
            self.certainty = Certainty::Guessed;
        } else if self.certainty == Certainty::Known {
            let config = &context.config;
            let matched = self
                .hits
                .iter()
                .filter_map(|hit| Some((config.policies.get(hit.policy)?, hit.cost)));
            self.certainty = Certainty::Presumed(config.plans.most_generous_tier(matched));
            context.count(Stat::PresumedKey);
        }
        self.take_identity(last_known.unwrap_or_default(), &[], holds, context);
        self.decide_at_proxy(holds, context);
    }

    fn apply_failure_modes(&mut self, holds: &mut Holds, context: &mut Context<impl CounterStore>) {
        let mut local = Vec::new();
        for hit in &self.hits {
            let Some(policy) = context.config.policies.get(hit.policy) else { continue };
            match policy.on_failure() {
                Some(OnFailure::Local) => local.push(*hit),
                Some(OnFailure::Closed)
                    if policy.action_for(&self.subject(policy, hit)) != Action::Shadow =>
                {
                    self.decision.outcome = Outcome::Unavailable(hit.policy);
                    return;
                }
                _ => self.decision.add_uncounted(hit.policy),
            }
        }
        self.count_locally(&local, holds, context);
    }

    /// Sees to it that the limiter ends up charging what the request costs, and never more.
    fn report_later(
        &self,
        hit: &Hit,
        cause: Cause,
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) {
        let (config, now) = (Arc::clone(&context.config), context.now);
        let is_reported = |policy: &&Policy| match cause {
            Cause::Late => policy.corrects_late_calls(),
            Cause::NotApplied | Cause::Unconfirmed => policy.is_charged_later(),
        };
        let Some(policy) = config.policies.get(hit.policy).filter(is_reported) else { return };
        self.note_own_rule(hit, policy, context);
        let action = policy.action_for(&self.subject(policy, hit));
        let own = self.decision.statuses.iter().filter(|status| status.policy == hit.policy);
        // With `enforce_percent`, a policy can have both an enforced and a shadow counter for one request.
        let status = own.min_by_key(|status| status.action != action);
        // What an unlimited account spends may have a report of its own already.
        let has_own_report = holds.has_uncounted(hit);
        // A request that is over a shadow's or a tag's limit is served, so it belongs on the bill.
        let is_billed_anyway =
            || policy.is_billed() && self.principal.credential != Credential::None;
        let is_spent = self.decision.is_admitted()
            && !has_own_report
            && (status.is_none_or(|status| status.wait.is_none()) || is_billed_anyway());
        let counter = CounterRef::of(self.principal, hit);
        let units = if cause == Cause::NotApplied { 0 } else { policy.up_front(hit.cost) };
        let charged = Charged { counter, units, receipt: None };
        let at = spent_at(policy, status, hit.cost, now);
        let late = (cause == Cause::Late).then(|| LateHit::of(self.stream, hit));
        if is_spent {
            // Usage cannot be taken back once it is reported, so that waits until the cost is final.
            let place = late.map_or(Place::Central(charged), |hit| Place::Late(hit, counter));
            return holds.add(Hold::dated_charge(hit.policy, hit.cost, place, at));
        }
        let spent = Spent { units: 0, at };
        match late {
            Some(hit) => context.client.backlog().settle_late_request(hit, counter, spent, now),
            None => context.client.backlog().settle(charged, spent, now),
        }
    }
}

/// The date to report usage under. A bucket refills earlier units first, so new units date from when it has.
fn spent_at(
    policy: &Policy,
    status: Option<&LimitStatus>,
    cost: Units,
    now: Timestamp,
) -> Timestamp {
    let is_bucket = policy.shape().is_some_and(|rule| rule.algorithm.is_bucket());
    let Some(status) = status.filter(|_| is_bucket && !policy.syncs()) else {
        return policy.date_of_usage(now);
    };
    let refill = status.window.length().times(cost).0.div_ceil(status.limit.max(1));
    now.max(now + status.reset - Millis(refill))
}
