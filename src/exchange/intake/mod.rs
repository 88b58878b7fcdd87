//! Starts an exchange from a request's headers.
//!
//! The policies that need nothing but the headers are decided first, so that a flood never reaches
//! the limiter.

mod before_body;
mod body;
mod usage_page;

use super::hold::{Hold, Holds};
use super::inquiry::Inquiry;
use super::{Context, Exchange};
use crate::account::{Access, Identity};
use crate::config::{Config, Policy, Settlement, Stage};
use crate::decision::{Decision, Outcome};
use crate::local::{CounterStore, Owner};
use crate::matching::{self, Caller, Match, Matcher};
use crate::prelude::*;
use crate::request::{Request, Stream, StreamId};
use crate::wire::{Credential, Hit, Principal};

pub(crate) struct Intake {
    matcher: Matcher,
    /// Whether what is learnt about a caller later can undo a charge that is made on arrival.
    may_undo_charges: bool,
    reads_bodies: bool,
    takes_terms_from_claims: bool,
    // These are kept between requests, to spare allocations.
    matches: Vec<Match>,
    subject: Vec<u8>,
}

impl Intake {
    pub fn new(config: &Config) -> Intake {
        let counts_callers_here = config
            .policies
            .iter()
            .any(|policy| policy.stage() == Stage::Identified && !policy.counts_messages());
        Intake {
            matcher: Matcher::new(&config.policies),
            may_undo_charges: counts_callers_here || !config.exempt.accounts.is_empty(),
            reads_bodies: config.policies.iter().any(Policy::reads_body),
            takes_terms_from_claims: config.takes_terms_from_claims(),
            matches: Vec::new(),
            subject: Vec::new(),
        }
    }

    pub fn start<'a>(
        &mut self,
        stream: StreamId,
        caller: &Caller<'a, impl Stream>,
        config: &'a Config,
        context: &mut Context<impl CounterStore>,
    ) -> Exchange {
        let (mut decision, mut holds) = (Decision::default(), Holds::default());
        match self.decide_or_inquire(stream, caller, config, &mut decision, &mut holds, context) {
            Ok(Some(inquiry)) => return Exchange::inquire(inquiry, holds, context),
            Ok(None) => {}
            Err(outcome) => decision.outcome = outcome,
        }
        Exchange::decided(stream, decision, holds, context)
    }

    /// Returns an inquiry if the request has passed so far, and more is to be decided. The error
    /// tells why the request is turned away.
    fn decide_or_inquire<'a>(
        &mut self,
        stream: StreamId,
        caller: &Caller<'a, impl Stream>,
        config: &'a Config,
        decision: &mut Decision,
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Result<Option<Inquiry>, Outcome> {
        matching::find_matches(caller, config, &mut self.matcher, context.now, &mut self.matches)?;
        let needed = matching::needed_credential(&self.matches, caller, config)?;
        let deferred = self.take_body_matches(config);
        decision.dialect = before_body::dialect(&deferred, config, caller.request);
        let credential = needed.unwrap_or_default();
        self.take_claimed_terms(credential, caller.request, context);
        let (cache, backlog) = context.client.cache_and_backlog();
        let identity = cache.identify(credential, backlog, context.now);
        // Denials yield to `exempt`, so they wait for the inquiry if the caller may be an exempt account.
        let defers_denials = !config.exempt.accounts.is_empty()
            && identity.is_none_or(|identity| identity.access == Access::Exempt);
        if !defers_denials {
            self.deny_on_arrival(config, decision)?;
        }
        if self.likely_access(identity, credential, context) == Access::Limited {
            self.decide_on_arrival(caller, config, decision, holds, context)?;
        }

        // Until the key has been looked up, any tier's policies may be the ones that apply.
        let hits = self.later_hits(caller, config, |policy| {
            (!policy.is_decided_on_arrival() || (defers_denials && policy.denies()))
                && identity.is_none_or(|identity| {
                    policy.tiers.cover(config.plans.tier_of(identity.account))
                })
        })?;
        if needed.is_none() && hits.is_empty() && deferred.is_empty() {
            return Ok(None);
        }
        let has_account = identity.is_some_and(|identity| identity.account.is_some());
        let address = if has_account || needed.is_none() { None } else { caller.address() };
        let principal = Principal { credential, address };
        let decision = core::mem::take(decision);
        let mut inquiry = Inquiry::new(stream, decision, principal, identity, hits, context.now);
        if !deferred.is_empty() {
            before_body::hold_body(stream, &deferred, caller.request, context);
            let has_fields_in_url =
                before_body::has_fields_in_url(&deferred, config, caller.request);
            inquiry.defer(deferred, has_fields_in_url);
        }
        Ok(Some(inquiry))
    }

    fn take_claimed_terms(
        &self,
        credential: Credential,
        request: &impl Request,
        context: &mut Context<impl CounterStore>,
    ) {
        if self.takes_terms_from_claims
            && credential.account().is_some()
            && let Some((account, terms)) = matching::claimed_terms(request, &context.config)
        {
            context.client.set_terms(account, Some(terms));
        }
    }

    /// Takes the policies that need the body out of the matches.
    fn take_body_matches(&mut self, config: &Config) -> Vec<Match> {
        if !self.reads_bodies {
            return Vec::new();
        }
        let reads_body = |matched: &mut Match| {
            config.policies.get(matched.policy).is_some_and(Policy::reads_body)
        };
        self.matches.extract_if(.., reads_body).collect()
    }

    /// What the request asks of the matching policies that are `left` for its inquiry.
    fn later_hits<'a>(
        &mut self,
        caller: &Caller<'a, impl Request>,
        config: &'a Config,
        left: impl Fn(&Policy) -> bool,
    ) -> Result<Vec<Hit>, Outcome> {
        let mut hits = Vec::new();
        for matched in &self.matches {
            if let Some(policy) = config.policies.get(matched.policy).filter(|policy| left(policy))
            {
                matching::add_hits(*matched, policy, caller, &mut self.subject, &mut hits)?;
            }
        }
        Ok(hits)
    }

    fn deny_on_arrival(&self, config: &Config, decision: &mut Decision) -> Result<(), Outcome> {
        for matched in &self.matches {
            if let Some(policy) = config.policies.get(matched.policy)
                && policy.denies()
                && policy.is_decided_on_arrival()
            {
                decision.add_denial(matched.policy, policy);
            }
        }
        if decision.is_admitted() { Ok(()) } else { Err(decision.outcome) }
    }

    /// An exempt account must get past a flood policy that refuses its address, or its key could
    /// never be looked up again. So a key that is not in the cache goes by what it last was.
    fn likely_access(
        &self,
        identity: Option<Identity>,
        credential: Credential,
        context: &Context<impl CounterStore>,
    ) -> Access {
        let may_be_exempt = !context.config.exempt.accounts.is_empty() && !self.matches.is_empty();
        let last_known =
            || context.local.store().last_identity(&credential.key().filter(|_| may_be_exempt)?);
        identity.or_else(last_known).unwrap_or_default().access
    }

    fn decide_on_arrival<'a>(
        &mut self,
        caller: &Caller<'a, impl Request>,
        config: &'a Config,
        decision: &mut Decision,
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Result<(), Outcome> {
        let mut batch = context.local.batch(context.now);
        for &matched in &self.matches {
            let index = matched.policy;
            let Some(policy) = config
                .policies
                .get(index)
                .filter(|policy| policy.is_decided_on_arrival() && !policy.denies())
            else {
                continue;
            };
            let Some(rule) = policy.rule() else {
                decision.uncounted.push(index);
                continue;
            };
            matching::for_each_subject(
                policy,
                caller,
                &mut self.subject,
                |subject, is_verified| {
                    batch.add(matched, policy, rule, Owner::of(policy, None, subject, is_verified));
                },
            )?;
        }
        let outcome = batch.commit(
            &config.policies,
            decision,
            context.telemetry.stats(),
            |index, cost, charge| {
                let is_final = config
                    .policies
                    .get(index)
                    .is_some_and(|policy| policy.settlement == Settlement::AtOnce);
                if self.may_undo_charges || !is_final {
                    holds.add(Hold::local(index, cost, charge));
                }
            },
        );
        if outcome == Outcome::Admitted { Ok(()) } else { Err(outcome) }
    }
}
