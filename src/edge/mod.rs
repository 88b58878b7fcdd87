//! One worker's decisions on the proxy's own counters.

mod commit;
mod refusals;
mod tally;

use alloc::rc::Rc;

use commit::{Claim, Counters};
use refusals::Refusals;
pub use tally::{Event, Tally};

use crate::client::{self, ClientIp};
use crate::config::CallerList;
use crate::key::{self, Caller, Repeated};
use crate::prelude::*;
use crate::route::{Match, Matcher};
use crate::table::{SharedData, Table};
use crate::{Config, Outcome, Request, Standing, Time, Verdict};

/// Looking for an untrusted load balancer needs the request's headers, which a plain per-address
/// policy would not fetch at all. So only this many requests a second are looked at.
const FORWARDER_CHECKS_PER_SECOND: u32 = 64;

pub struct Edge {
    pub config: Rc<Config>,
    pub table: Table,
    pub tally: Tally,
    matcher: Matcher,
    refusals: Refusals,
    /// A second, and the checks made in it.
    forwarder_checks: (u64, u32),
    // Kept between requests, to spare allocations.
    matches: Vec<Match>,
    subject: Vec<u8>,
    enforced: Vec<PolicyClaim>,
    shadowed: Vec<PolicyClaim>,
}

struct PolicyClaim {
    policy: usize,
    claim: Claim,
}

impl AsMut<Claim> for PolicyClaim {
    fn as_mut(&mut self) -> &mut Claim {
        &mut self.claim
    }
}

impl Edge {
    pub fn new(config: Config, table: Table) -> Edge {
        Edge {
            table,
            tally: Tally::new(&config.policies),
            matcher: Matcher::new(&config.policies),
            refusals: Refusals::new(),
            config: Rc::new(config),
            forwarder_checks: (0, 0),
            matches: Vec::new(),
            subject: Vec::new(),
            enforced: Vec::new(),
            shadowed: Vec::new(),
        }
    }

    pub fn decide(
        &mut self,
        request: &impl Request,
        shared: &impl SharedData,
        now: Time,
    ) -> Verdict {
        let config = Rc::clone(&self.config);
        let caller = Caller::new(request, &config);
        let mut verdict = Verdict::default();
        if is_listed(&config.deny, &caller, true) {
            verdict.outcome = Outcome::Denied;
            verdict.client = Some(key::address_label(caller.address().map(Into::into)));
        } else if !is_listed(&config.exempt, &caller, false) {
            self.matcher.find(&config.policies, request, &mut self.matches);
            self.apply_policies(&config, &caller, shared, now, &mut verdict);
            let refusal = verdict.refusal().or_else(|| verdict.shadow_refusals().next());
            let policy = refusal.and_then(|standing| config.policies.get(standing.policy));
            verdict.client = policy.map(|policy| caller.label(&policy.key));
        }
        self.tally.add_verdict(&verdict);
        self.inspect_address(&caller, now);
        verdict
    }

    fn apply_policies<'a>(
        &mut self,
        config: &'a Config,
        caller: &Caller<'a, impl Request>,
        shared: &impl SharedData,
        now: Time,
        verdict: &mut Verdict,
    ) {
        let mut counters = Counters { table: &self.table, shared, now, evictions: 0 };
        self.enforced.clear();
        self.shadowed.clear();
        for &Match { policy: index, cost } in &self.matches {
            let Some(policy) = config.policies.get(index) else { continue };
            let Some(rule) = policy.rule else { continue };
            let repeated = caller.subject(&policy.key, &mut self.subject);
            let is_enforced = policy.is_enforced_for(&self.subject);
            if is_enforced && repeated == Err(Repeated) {
                verdict.outcome = Outcome::RepeatedKey;
                return;
            }
            let id = self.table.counter(policy.identity, &self.subject);
            let claim = match self.refusals.recall(id, now) {
                Some(usage) => Claim::recalled(id, rule, cost, usage, now),
                None => counters.read(id, rule, cost),
            };
            let group = if is_enforced { &mut self.enforced } else { &mut self.shadowed };
            group.push(PolicyClaim { policy: index, claim });
        }

        // Shadow policies are charged as they would be if all of them were enforced.
        if counters.commit(&mut self.enforced) {
            counters.commit(&mut self.shadowed);
            let policies = self.matches.iter().map(|matched| matched.policy);
            let is_unlimited =
                |&index: &usize| config.policies.get(index).is_some_and(|p| p.rule.is_none());
            policies.filter(is_unlimited).for_each(|index| self.tally.add_allowed(index));
        } else {
            verdict.outcome = Outcome::Limited;
        }

        for (group, is_enforced) in [(&mut self.enforced, true), (&mut self.shadowed, false)] {
            for PolicyClaim { policy, claim } in group {
                verdict.standings.push(Standing::of(
                    *policy,
                    is_enforced,
                    &claim.meter,
                    claim.wait,
                ));
                if let (Some(usage), Some(_)) = (claim.stored(), claim.wait)
                    && counters.mark_refused(claim)
                    && let Some(cheapest) = config.policies.get(*policy).map(|p| p.cost.cheapest())
                    && let Some(spent_for) = claim.meter.wait(cheapest)
                {
                    self.refusals.remember(claim.id, usage, spent_for, now);
                }
            }
        }
        self.tally.add(Event::Eviction, counters.evictions);
    }

    /// Counts the signs that addresses are not what the operator thinks they are.
    fn inspect_address(&mut self, caller: &Caller<impl Request>, now: Time) {
        match caller.address_if_used() {
            Some(None) => self.tally.add(Event::UnverifiedAddress, 1),
            Some(Some(peer)) if matches!(self.config.client_ip, ClientIp::Peer) => {
                let second = now.0 / 1_000;
                let made =
                    if self.forwarder_checks.0 == second { self.forwarder_checks.1 } else { 0 };
                if made < FORWARDER_CHECKS_PER_SECOND && crate::address::is_private(peer) {
                    self.forwarder_checks = (second, made + 1);
                    let forwards = client::forwards_for_others(caller.request, peer);
                    self.tally.add(Event::UntrustedForwarder, forwards.into());
                }
            }
            _ => {}
        }
    }
}

/// An unverified address may be anyone's, so it counts as listed where that is the safe answer.
#[inline(always)]
fn is_listed(list: &CallerList, caller: &Caller<impl Request>, if_unverified: bool) -> bool {
    let by_address =
        || caller.address().map_or(if_unverified, |address| list.networks.contains(address));
    let by_identity =
        || caller.request.certificate().is_some_and(|id| list.spiffe_ids.contains(id));
    (!list.networks.is_empty() && by_address()) || (!list.spiffe_ids.is_empty() && by_identity())
}
