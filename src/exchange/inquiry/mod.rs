//! Decides the policies that need to know the caller, or need the limiter.
//!
//! An inquiry goes as far as the worker's own memory takes it, and then waits for an [`Update`] from
//! the limiter's client. `fallback` has what it does when the limiter cannot decide, or need not, and
//! `lookup` what it does about a key whose owner is not known.
//!
//! Whatever it charges is held until the request goes on to the origin. Until then another policy can
//! refuse the request, and its client can leave.

mod deferred;
mod extras;
mod fallback;
mod lookup;
mod uncounted;

use alloc::sync::Arc;

use deferred::BodyRound;

use super::Context;
use super::hold::{Hold, Holds, Place};
use crate::account::{Access, AccountId, Identity, Subject, TierId, subject_hash};
use crate::client::{Availability, Cause, CentralPermit, Charged, LookupState, Update};
use crate::config::{AccountCheck, Action, Config, Policy, Stage};
use crate::decision::{Decision, Outcome};
use crate::local::{CounterStore, Owner};
use crate::matching::Match;
use crate::prelude::*;
use crate::request::StreamId;
use crate::telemetry::Stat;
use crate::terms::Terms;
use crate::time::Timestamp;
use crate::wire::{
    CounterRef, CounterResult, Credential, Hit, Item, ItemResult, Principal, Purpose,
};

/// The requests that one worker holds while its calls are out. Past this they are refused rather than
/// failed over, so that a flood cannot earn `open` or `local`.
const MAX_WAITING: usize = 20_000;
/// A request with a key has this much more room, and one whose key is known to be valid twice that.
/// So a flood shuts out nobody who is likelier to be a customer than its senders are.
const RESERVED_WAITING: usize = 10_000;

/// How far an inquiry has got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    Identifying,
    AwaitingLimiter,
    Decided,
}

/// How sure the worker is of who a request's caller is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Certainty {
    Known,
    /// Its key could not be looked up although the directory works, so it counts as anonymous.
    Guessed,
    /// Its key was never seen, and the limiter or the directory is failing. It gets this tier's
    /// limits, and is counted by address.
    Presumed(Option<TierId>),
}

pub(crate) struct Inquiry {
    stream: StreamId,
    started_at: Timestamp,
    /// What has been decided so far.
    decision: Decision,
    principal: Principal,
    /// `None` until the key has been looked up. So long, `hits` has the policies of every tier.
    identity: Option<Identity>,
    certainty: Certainty,
    /// What is yet to be decided.
    hits: Vec<Hit>,
    body_round: BodyRound,
    has_fields_in_url: bool,
    needs_permits: bool,
    /// After a failed lookup the limiter is asked without the key. This keeps the key for the body's round.
    unidentified: Option<Principal>,
}

impl Inquiry {
    pub fn new(
        stream: StreamId,
        decision: Decision,
        principal: Principal,
        identity: Option<Identity>,
        hits: Vec<Hit>,
        now: Timestamp,
    ) -> Inquiry {
        Inquiry {
            stream,
            started_at: now,
            decision,
            principal,
            identity,
            certainty: Certainty::Known,
            hits,
            body_round: BodyRound::NotNeeded,
            has_fields_in_url: false,
            needs_permits: false,
            unidentified: None,
        }
    }

    pub fn stream(&self) -> StreamId {
        self.stream
    }

    pub fn add_hits(&mut self, hits: Vec<Hit>) {
        self.hits.extend(hits);
    }

    /// What has been decided so far.
    pub fn decision(&mut self) -> &mut Decision {
        &mut self.decision
    }

    /// Decides what the worker can by itself, and asks the limiter for the rest.
    pub fn advance(
        &mut self,
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Progress {
        if self.has_begun_body_round() && self.is_decided() {
            return Progress::Decided;
        }
        if self.identity.is_none() && context.client.syncs() {
            self.identity = self.recall_caller(context);
        }
        if let Some(identity) = self.identity {
            self.principal = self.principal.resolved(identity);
            self.take_identity(identity, &[], holds, context);
            self.decide_at_proxy(holds, context);
            self.decide_from_cache(holds, context);
            if self.is_decided() {
                return Progress::Decided;
            }
            if self.hits.iter().all(|hit| is_synced(hit, &context.config)) {
                return self.decide_from_copies(holds, context);
            }
        }
        self.ask_limiter(holds, context)
    }

    pub fn update(
        &mut self,
        update: Update,
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Progress {
        match update {
            Update::Decided(result) => self.take_result(&result, holds, context),
            Update::Undecided(cause) => self.fall_back(cause, holds, context),
            Update::UndecidedGuess(cause) => {
                self.take_for_anonymous(context);
                self.fall_back(cause, holds, context)
            }
            Update::LookupPending(state) => {
                context.count(Stat::LookupAwaited);
                self.await_lookup(state, holds, context)
            }
            Update::Identified(identity) => {
                self.identity = Some(identity);
                self.advance(holds, context)
            }
            Update::NotLookedUp => {
                self.take_for_anonymous(context);
                self.identity = Some(Identity::default());
                self.advance(holds, context)
            }
            Update::LookupFailed => self.go_on_after_failed_lookup(holds, context),
            Update::LookupTimedOut => self.go_on_without_lookup(holds, context),
            Update::Unsent => self.ask_limiter(holds, context),
        }
    }

    /// The decision, once progress is [`Progress::Decided`].
    pub fn into_decision(mut self, config: &Config, now: Timestamp) -> Decision {
        for status in &mut self.decision.statuses {
            if self.certainty != Certainty::Known {
                *status = status.for_guess();
            }
            // Such a queue gave the request its turn before the limiter was asked, and that turn stands.
            if config
                .policies
                .get(status.policy)
                .is_some_and(|policy| policy.stage() == Stage::Arrival)
            {
                status.delay = status.delay - (now - self.started_at);
            }
        }
        self.decision
    }

    fn is_decided(&self) -> bool {
        !self.decision.is_admitted() || self.hits.is_empty()
    }

    pub fn subject(&self, policy: &Policy, hit: &Hit) -> Subject {
        policy.subject(hit.parts, self.decision.account, self.principal.address)
    }

    /// Tells the backlog of a rule that it cannot find in the policy file, before any usage is reported under it.
    fn note_own_rule(&self, hit: &Hit, policy: &Policy, context: &mut Context<impl CounterStore>) {
        let account = self.decision.account;
        let terms = context.client.terms().of(account);
        if (terms.is_some_and(Terms::bear_on_limits) || policy.has_calendar())
            && let Some(rule) = context.config.plans.rule_for(policy, account, terms)
        {
            let subject = self.subject(policy, hit);
            let owner = Owner::of(policy, account, &subject, true);
            let rule = context.local.with_period(rule, policy, owner, terms, context.now);
            context.client.backlog().note_rule(CounterRef::of(self.principal, hit), rule);
        }
    }

    /// Applies `exempt`, `deny` and the policies that deny. Drops the hits of policies that are unlimited,
    /// or are for other callers. A policy that the limiter has `counted` has a limit, even if the proxy
    /// has yet to hear of it.
    fn take_identity(
        &mut self,
        identity: Identity,
        counted: &[CounterResult],
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) {
        let is_news = self.decision.account != identity.account;
        (self.identity, self.decision.account) = (Some(identity), identity.account);
        match identity.access {
            Access::Limited => {}
            Access::Denied => {
                self.decision.outcome = Outcome::Denied;
                return self.hits.clear();
            }
            Access::Exempt => {
                holds.refund_local(context);
                self.decision = Decision::default();
                return self.hits.clear();
            }
        }
        let config = &*context.config;
        let (tier, account) = match self.certainty {
            Certainty::Presumed(tier) => (tier, Some(AccountId::UNKNOWN)),
            Certainty::Known | Certainty::Guessed => {
                (config.plans.tier_of(identity.account), identity.account.map(|account| account.id))
            }
        };
        let terms = context.client.terms().of(identity.account);
        let mut unlimited = Vec::new();
        self.hits.retain(|hit| {
            let applies = |policy: &&Policy| policy.covers_caller(tier, account, hit.account_check);
            let Some(policy) = config.policies.get(hit.policy).filter(applies) else {
                return false;
            };
            if policy.denies() {
                self.decision.add_denial(hit.policy, policy);
                return false;
            }
            let is_limited = config.plans.rule_for(policy, identity.account, terms).is_some()
                || counted.iter().any(|counter| counter.status.policy == hit.policy);
            if !is_limited {
                self.decision.add_uncounted(hit.policy);
                if policy.is_billed() {
                    unlimited.push(*hit);
                }
            }
            is_limited
        });
        if self.decision.outcome == Outcome::Denied {
            self.hits.clear();
        }
        if is_news && identity.account.zip(tier).is_some_and(|(account, tier)| account.tier != tier)
        {
            context.count(Stat::UnknownTier);
        }
        for hit in &unlimited {
            self.report_unlimited(hit, holds, context);
        }
    }

    /// Decides the policies of scope `proxy` that had to know the caller.
    fn decide_at_proxy(&mut self, holds: &mut Holds, context: &mut Context<impl CounterStore>) {
        let has_further_key = |hit: &Hit| {
            context
                .config
                .policies
                .get(hit.policy)
                .is_some_and(|policy| policy.further_key().is_some())
        };
        if self.hits.iter().any(has_further_key) {
            self.prepare_hits(holds, context);
        }
        let hits: Vec<Hit> =
            self.hits.extract_if(.., |hit| is_for_proxy(hit, &context.config)).collect();
        if !hits.is_empty() && self.count_locally(&hits, holds, context) != Outcome::Admitted {
            // The policies that were decided on arrival have the same scope, so they give back what they took.
            holds.refund_local(context);
            self.hits.clear();
        }
    }

    fn count_locally(
        &mut self,
        hits: &[Hit],
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Outcome {
        let (config, account) = (&*context.config, self.decision.account);
        for hit in hits {
            if let Some(policy) = config.policies.get(hit.policy) {
                self.watch_pauses(hit, policy, None, holds, context);
            }
        }
        let terms = context.client.terms().of(account);
        let mut batch = context.local.batch(context.now);
        for hit in hits {
            let Some(policy) = config.policies.get(hit.policy) else { continue };
            let Some(rule) = config.plans.rule_for(policy, account, terms) else { continue };
            let mut subject = self.subject(policy, hit);
            // Plans often share a counter, and what a better plan allows must not use up the
            // allowance of the address's anonymous callers.
            let is_presumed = matches!(self.certainty, Certainty::Presumed(_))
                && !policy.tiers.cover(config.plans.anonymous_tier);
            if is_presumed {
                subject = subject_hash(&[b"presumed", subject.as_slice()].concat());
            }
            let is_verified = !is_presumed
                && policy.is_verified(!hit.is_unverified, account, self.principal.address);
            let Hit { policy: index, cost, optional, account_check, .. } = *hit;
            let matched = Match { policy: index, cost, optional, account_check };
            let owner = Owner::of(policy, account, &subject, is_verified);
            let rule = batch.with_period(rule, policy, owner, terms);
            batch.add_with_value(matched, policy, rule, owner, hit.value);
        }
        batch.commit(
            &config.policies,
            &mut self.decision,
            context.telemetry.stats(),
            |policy, cost, charge| {
                holds.add(Hold::local(policy, cost, charge));
            },
        )
    }

    /// Decides what remembered refusals and leases can.
    fn decide_from_cache(&mut self, holds: &mut Holds, context: &mut Context<impl CounterStore>) {
        let (config, now) = (&*context.config, context.now);
        let (cache, backlog) = context.client.cache_and_backlog();
        let (mut hits, mut excess) = (core::mem::take(&mut self.hits), Vec::new());
        if cache.may_have_refusals(now) {
            hits.retain(|hit| {
                let policy = config.policies.get(hit.policy);
                let refusal = policy.and_then(|policy| {
                    cache.refusal(hit.policy, self.subject(policy, hit), hit.cost, now)
                });
                if let Some(status) = refusal {
                    self.decision.add(status);
                    if status.action != Action::Refuse {
                        excess.push(*hit);
                    }
                }
                refusal.is_none()
            });
        }
        if self.decision.is_admitted() {
            hits.retain(|hit| {
                let Some(policy) =
                    config.policies.get(hit.policy).filter(|policy| policy.allows_leases())
                else {
                    return true;
                };
                let counter = CounterRef::of(self.principal, hit);
                let Some((grant, status)) =
                    cache.spend_lease(counter, self.subject(policy, hit), hit.cost, backlog, now)
                else {
                    return true;
                };
                self.decision.add(status);
                holds.add(Hold::Lease(grant));
                false
            });
        }
        self.hits = hits;
        excess.iter().for_each(|hit| self.report_excess(hit, holds, context));
    }

    fn ask_limiter(
        &mut self,
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Progress {
        if context.config.central.speaks_rls {
            // An RLS server would take a cost of 0 for 1.
            for free in self.hits.extract_if(.., |hit| hit.cost == 0) {
                self.decision.add_uncounted(free.policy);
            }
            if self.hits.is_empty() {
                return Progress::Decided;
            }
        }
        let availability = context.client.availability(&context.local, context.now);
        // Policies of scope `proxy` come before central ones, and need to know the caller. So may a value.
        let looks_up_first = self.identity.is_none()
            && (self.hits.is_empty()
                || self.hits.iter().any(|hit| {
                    is_for_proxy(hit, &context.config) || lacks_value(hit, &context.config)
                })
                || self.hits.iter().any(|hit| hit.account_check != AccountCheck::Usual)
                || context.client.has_had_late_call());
        match availability {
            Availability::Away => self.fall_back(Cause::NotApplied, holds, context),
            _ if looks_up_first => self.await_lookup(LookupState::Unheard, holds, context),
            Availability::LookupsOnly => self.fall_back(Cause::NotApplied, holds, context),
            Availability::Ready if self.would_pile_up_reservations(context) => {
                self.fall_back(Cause::NotApplied, holds, context)
            }
            Availability::Ready if !self.has_room_to_wait(context) => {
                self.turn_away(holds, context)
            }
            Availability::Ready => {
                context.client.ask(self.next_item(&context.config));
                Progress::AwaitingLimiter
            }
        }
    }

    fn next_item(&self, config: &Config) -> Item {
        let hits = self.hits.iter().take(self.hits_in_call(config)).copied().collect();
        Item { principal: self.principal, purpose: Purpose::Decide, request: self.stream.0, hits }
    }

    /// An RLS server answers for a call as a whole, so each policy needs a call of its own.
    fn hits_in_call(&self, config: &Config) -> usize {
        if config.central.speaks_rls { self.hits.len().min(1) } else { self.hits.len() }
    }

    fn has_room_to_wait(&self, context: &Context<impl CounterStore>) -> bool {
        let held = context.client.unsent_requests() + context.ready_requests;
        let reserved = || match self.principal.credential {
            Credential::None => 0,
            Credential::Key(_) if self.last_valid_identity(context).is_none() => RESERVED_WAITING,
            Credential::Key(_) | Credential::Account(_) => 2 * RESERVED_WAITING,
        };
        held < MAX_WAITING || held < MAX_WAITING + reserved()
    }

    /// Decides a request that there is no room to hold. Shadows and tags never refuse one.
    fn turn_away(
        &mut self,
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Progress {
        context.count(Stat::WaitingFull);
        let refuses = |hit: &&Hit| {
            let policy = context.config.policies.get(hit.policy);
            policy.is_some_and(|policy| {
                policy.action_for(&self.subject(policy, hit)) == Action::Refuse
            })
        };
        if let Some(hit) = self.hits.iter().find(refuses) {
            self.decision.outcome = Outcome::Unavailable(hit.policy);
            return Progress::Decided;
        }
        if self.identity.is_none() {
            self.certainty = Certainty::Guessed;
        }
        self.fall_back(Cause::NotApplied, holds, context)
    }

    fn take_result(
        &mut self,
        result: &ItemResult,
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Progress {
        let config = Arc::clone(&context.config);
        self.principal = self.principal.resolved(result.identity);
        if result.is_guess {
            self.take_for_anonymous(context);
        }
        self.take_identity(result.identity, &result.counters, holds, context);
        let later = self.hits.split_off(self.hits_in_call(&config));
        let asked = core::mem::replace(&mut self.hits, later);
        for (hit, counter) in result.counters_of(&asked) {
            match counter.zip(config.policies.get(hit.policy)) {
                Some((counter, policy)) => self.take_counter(hit, policy, counter, holds, context),
                None => {
                    self.decision.add_uncounted(hit.policy);
                    self.report_unlimited(hit, holds, context);
                }
            }
        }
        if self.is_decided() {
            return Progress::Decided;
        }
        context.client.ask_further(self.next_item(&config));
        Progress::AwaitingLimiter
    }

    fn take_counter(
        &mut self,
        hit: &Hit,
        policy: &Policy,
        result: &CounterResult,
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) {
        let mut status = result.whole_status();
        if status.wait.is_none() && context.client.cache().has_leases() {
            let leased = context.client.cache().leased_units(hit.policy, self.subject(policy, hit));
            status.remaining = status.remaining.saturating_add(leased);
        }
        self.decision.add(status);
        self.watch_pauses(hit, policy, result.receipt, holds, context);
        let counter = CounterRef::of(self.principal, hit);
        let may_change = result.receipt.is_some() || policy.settlement.can_free_room();
        if policy.distinct.is_some() && status.wait.is_none() && may_change {
            let place = Place::Value(
                Charged { counter, units: hit.cost, receipt: result.receipt },
                hit.value,
            );
            return holds.add(Hold::charge(hit.policy, hit.cost, place));
        }
        if result.receipt.is_none() {
            return;
        }
        if !policy.holds_permits() {
            self.note_own_rule(hit, policy, context);
            let charged =
                Charged { counter, units: policy.up_front(hit.cost), receipt: result.receipt };
            return holds.add(Hold::charge(hit.policy, hit.cost, Place::Central(charged)));
        }
        holds.add(Hold::CentralPermit(CentralPermit::granted(counter, context.now), hit.cost));
        // The proxy counts its own requests in flight too, which is where `on_failure: local` starts from.
        if policy.falls_back_locally()
            && let Some(own) = self.local_counter(hit, policy, context)
            && let Some(permit) = context.local.charge(own, hit.cost, context.now)
        {
            holds.add(Hold::LocalPermit(permit));
        }
    }
}

fn is_for_proxy(hit: &Hit, config: &Config) -> bool {
    config.policies.get(hit.policy).is_some_and(|policy| !policy.is_central())
}

fn is_synced(hit: &Hit, config: &Config) -> bool {
    config.policies.get(hit.policy).is_some_and(Policy::syncs)
}

fn lacks_value(hit: &Hit, config: &Config) -> bool {
    hit.value == 0
        && config.policies.get(hit.policy).is_some_and(|policy| policy.distinct.is_some())
}
