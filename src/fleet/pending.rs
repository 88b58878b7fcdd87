//! Takes a request as far as it goes without a call.

use alloc::rc::Rc;

use super::leases::{Grant, Renewal};
use super::{Bill, Fleet, counted};
use crate::account::{Access, Hashed, Identity, Subject};
use crate::edge::Site;
use crate::prelude::*;
use crate::tally::Event;
use crate::verdict::{Charge, Ledger};
use crate::wire::{Claim, Credential, Failure, Payer, Purpose};
use crate::{Outcome, Policy, Span, Standing, Time, Units, Verdict};

/// How long a raised limit can go unnoticed by a refused client.
const REFUSAL_LASTS: Span = Span::SECOND;
/// Requests that one worker holds while its calls are out. Past this they are refused, not failed,
/// so that a flood cannot earn `open` or `local`.
const MAX_WAITING: usize = 20_000;

/// A policy that matches and is yet to be decided.
#[derive(Clone, Copy)]
pub struct Ask {
    pub policy: usize,
    pub parts: Option<Subject>,
    /// Whether an unverified address went into `parts`.
    pub is_unverified: bool,
    pub cost: Units,
}

impl Ask {
    pub fn claim(&self) -> Claim {
        let Ask { policy, parts, is_unverified, cost } = *self;
        Claim { policy, parts, is_unverified, cost, want: 0, holding: None }
    }

    pub(super) fn charge(&self, cost: Units, ledger: Ledger) -> Charge {
        Charge { policy: self.policy, cost, price: self.cost, ledger }
    }
}

/// A request on its way to a verdict.
pub struct Pending {
    pub(super) id: u32,
    pub(super) verdict: Verdict,
    pub(super) payer: Payer,
    /// `None` until the key has been looked up, and so long `asks` has every tier's policies.
    pub(super) identity: Option<Identity>,
    pub(super) asks: Vec<Ask>,
    /// Taken from leases. They go back if another policy refuses.
    pub(super) leased: Vec<Grant>,
}

impl Pending {
    pub fn new(
        id: u32,
        verdict: Verdict,
        payer: Payer,
        identity: Option<Identity>,
        asks: Vec<Ask>,
    ) -> Pending {
        Pending { id, verdict, payer, identity, asks, leased: Vec::new() }
    }

    pub(super) fn bill(&self, ask: &Ask) -> Bill {
        Bill { payer: self.payer, policy: ask.policy, parts: ask.parts }
    }

    #[inline(always)]
    pub(super) fn subject(&self, policy: &Policy, ask: &Ask) -> Subject {
        policy.subject(ask.parts, self.verdict.account, self.payer.address)
    }
}

impl Fleet {
    /// `None` if the request has joined those that wait for a call.
    #[inline(always)]
    pub fn begin(&mut self, mut pending: Pending, site: &mut Site) -> Option<Verdict> {
        self.last_request_at = site.now;
        if let Some(identity) = pending.identity {
            pending.payer = payer_for(identity, pending.payer);
            if !self.admit_caller(&mut pending, identity, site)
                || !self.count_at_proxy(&mut pending, site)
                || !self.decide_from_memory(&mut pending, site.now)
                || pending.asks.is_empty()
            {
                return Some(self.conclude(pending));
            }
        }
        self.queue(pending, site)
    }

    #[inline]
    fn queue(&mut self, mut pending: Pending, site: &mut Site) -> Option<Verdict> {
        if self.config.central.speaks_rls {
            // A server would take a cost of 0 for 1.
            pending
                .verdict
                .uncounted
                .extend(pending.asks.extract_if(.., |ask| ask.cost == 0).map(|ask| ask.policy));
            if pending.asks.is_empty() {
                return Some(self.conclude(pending));
            }
        }
        if self.link.is_open(site.now) {
            return Some(self.fall_back(pending, Failure::NotApplied, site));
        }
        if self.waiting.len() >= MAX_WAITING {
            pending.verdict.outcome =
                Outcome::Unavailable(pending.asks.first().map_or(usize::MAX, |ask| ask.policy));
            return Some(self.conclude(pending));
        }
        self.waiting.push_back(pending);
        None
    }

    /// Applies `exempt` and `deny`, and drops other tiers' policies. Returns whether limits apply.
    #[inline(always)]
    pub(super) fn admit_caller(
        &self,
        pending: &mut Pending,
        identity: Identity,
        site: &mut Site,
    ) -> bool {
        let is_new = pending.verdict.account != identity.account;
        (pending.identity, pending.verdict.account) = (Some(identity), identity.account);
        match identity.access {
            Access::Limited => {}
            Access::Denied => {
                pending.verdict.outcome = Outcome::Denied;
                return false;
            }
            Access::Exempt => {
                site.undo(&mut pending.verdict);
                let charges = core::mem::take(&mut pending.verdict.charges);
                pending.verdict = Verdict { charges, ..Verdict::default() };
                return false;
            }
        }
        let plans = &self.config.plans;
        let tier = plans.tier_of(identity.account);
        if is_new
            && identity.account.is_some_and(|account| tier.is_some_and(|tier| tier != account.tier))
        {
            site.edge.tally.add(Event::UnknownTier, 1);
        }
        pending.asks.retain(|ask| {
            let policy =
                self.config.policies.get(ask.policy).filter(|policy| policy.tiers.cover(tier));
            let is_unlimited =
                policy.is_some_and(|policy| plans.rule_for(policy, identity.account).is_none());
            pending.verdict.uncounted.extend(is_unlimited.then_some(ask.policy));
            policy.is_some() && !is_unlimited
        });
        true
    }

    #[inline(always)]
    pub(super) fn is_counted_at_proxy(&self, ask: &Ask) -> bool {
        self.config.policies.get(ask.policy).is_some_and(|policy| policy.central.is_none())
    }

    /// Decides the policies of scope `proxy` that had to know the caller. Returns whether they admit.
    #[inline(always)]
    pub(super) fn count_at_proxy(&self, pending: &mut Pending, site: &mut Site) -> bool {
        !pending.asks.iter().any(|ask| self.is_counted_at_proxy(ask))
            || self.count_some_at_proxy(pending, site)
    }

    #[inline(never)]
    fn count_some_at_proxy(&self, pending: &mut Pending, site: &mut Site) -> bool {
        let asks: Vec<Ask> =
            pending.asks.extract_if(.., |ask| self.is_counted_at_proxy(ask)).collect();
        let is_admitted = self.count_locally(pending, &asks, site);
        if !is_admitted {
            // The plain policies are in the same scope, so they give back what they took.
            site.undo(&mut pending.verdict);
        }
        is_admitted
    }

    #[inline(never)]
    pub(super) fn count_locally(
        &self,
        pending: &mut Pending,
        asks: &[Ask],
        site: &mut Site,
    ) -> bool {
        let account = pending.verdict.account;
        for ask in asks {
            let Some(policy) = self.config.policies.get(ask.policy) else { continue };
            let Some(rule) = self.config.plans.rule_for(policy, account) else { continue };
            let subject = pending.subject(policy, ask);
            let is_verified =
                policy.is_verified(!ask.is_unverified, account, pending.payer.address);
            site.stage(
                ask.policy,
                policy,
                rule,
                counted(policy, account, &subject, is_verified),
                ask.cost,
            );
        }
        site.commit(&self.config, &mut pending.verdict)
    }

    /// Settles what remembered refusals and leases can. Returns false if the request is refused.
    #[inline(always)]
    fn decide_from_memory(&mut self, pending: &mut Pending, now: Time) -> bool {
        let config = Rc::clone(&self.config);
        let mut asks = core::mem::take(&mut pending.asks);
        if self.last_refusal_at.is_within(REFUSAL_LASTS, now)
            && !self.recall_refusals(pending, &mut asks, now)
        {
            return false;
        }
        let mut index = 0;
        while let Some(&ask) = asks.get(index) {
            let policy = config.policies.get(ask.policy).filter(|policy| policy.allows_leases());
            let key = policy.map(|policy| (ask.policy, Hashed(pending.subject(policy, &ask))));
            let Some((grant, standing, renewal)) =
                key.and_then(|key| self.leases.take(&key, ask.cost, now))
            else {
                index += 1;
                continue;
            };
            asks.swap_remove(index);
            pending.verdict.standings.push(standing);
            // With nothing else to ask, nothing can refuse the request any more.
            if !asks.is_empty() {
                pending.leased.push(grant);
            }
            if renewal != Renewal::NotYet {
                self.renew(pending.bill(&ask), ask.cost, renewal);
            }
        }
        pending.asks = asks;
        true
    }

    #[cold]
    fn renew(&mut self, bill: Bill, cost: Units, renewal: Renewal) {
        if self.link.is_healthy() {
            self.chores.push(bill.item(Purpose::Renew, cost));
            self.is_urgent |= renewal == Renewal::Now;
        }
    }

    /// Drops the asks that the limiter has just refused. Returns false if any of them is enforced.
    #[inline(never)]
    fn recall_refusals(&self, pending: &mut Pending, asks: &mut Vec<Ask>, now: Time) -> bool {
        let recall = |pending: &Pending, ask: &Ask| {
            let key =
                (ask.policy, Hashed(pending.subject(self.config.policies.get(ask.policy)?, ask)));
            let refusal = self.refusals.get(&key).filter(|refusal| ask.cost >= refusal.cost)?;
            let holds = refusal.asked_at.is_within(refusal.standing.wait?.min(REFUSAL_LASTS), now);
            holds.then(|| refusal.standing.after(now - refusal.heard_at))
        };
        asks.retain(|ask| {
            let refusal = recall(pending, ask);
            pending.verdict.standings.extend(refusal);
            refusal.is_none()
        });
        if pending.verdict.standings.iter().any(Standing::refuses) {
            pending.verdict.outcome = Outcome::Limited;
        }
        pending.verdict.outcome == Outcome::Admitted
    }

    #[inline(always)]
    pub(super) fn conclude(&mut self, pending: Pending) -> Verdict {
        if pending.verdict.outcome != Outcome::Admitted {
            self.chores.extend(pending.leased.into_iter().map(Grant::into_refund));
        }
        pending.verdict
    }
}

/// Names the account rather than the key, which spares the limiter a lookup.
#[inline(always)]
pub(super) fn payer_for(identity: Identity, payer: Payer) -> Payer {
    match identity.account {
        Some(account) => Payer { credential: Credential::Account(account), address: None },
        None => Payer { credential: Credential::None, ..payer },
    }
}
