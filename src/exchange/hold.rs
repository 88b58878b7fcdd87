//! What a request has taken and may yet have to give back or pay more for.
//!
//! Settling a hold consumes it, so none can be settled twice.

use alloc::sync::Arc;

use super::Context;
use super::final_cost::Findings;
use super::pause_watch::{PauseWatch, asked_pause};
use crate::admission::{OriginResult, Permit, Ticket};
use crate::algorithm::{Units, fraction_of};
use crate::client::{CentralPermit, Charged, Grant, LateHit, Spent};
use crate::config::{Config, Policy, Settlement};
use crate::decision::LimitStatus;
use crate::local::{CounterStore, LocalCharge};
use crate::prelude::*;
use crate::request::{Response, StreamId};
use crate::telemetry::{PolicyStat, Stat};
use crate::time::Timestamp;
use crate::wire::{CounterRef, Hit};

pub(crate) enum Hold {
    Charge(Charge),
    /// Units taken from a lease, which go back unless the request goes on to the origin.
    Lease(Grant),
    LocalPermit(LocalCharge),
    CentralPermit(CentralPermit, Units),
    /// Permits that the request has yet to ask a fair queue for.
    Ticket(Box<Ticket>),
    /// Permits from a fair queue.
    Permit(Box<Permit>),
    PauseWatch(Box<PauseWatch>),
}

/// Units under one policy whose number is not final yet.
pub(crate) struct Charge {
    policy: usize,
    /// What the request costs if it counts.
    cost: Units,
    place: Place,
    /// Units that have to be reported are dated no earlier than this.
    earliest_date: Timestamp,
}

/// Where a charge was made.
pub(crate) enum Place {
    Local(LocalCharge),
    /// At the limiter. Without a receipt the proxy decided alone, and the limiter has yet to be told.
    Central(Charged),
    /// Nowhere, because no counter had to admit the request. The limiter is told for the bill.
    Uncounted(CounterRef),
    /// The proxy decided alone, and a call that is still running will tell what the limiter charged.
    Late(LateHit, CounterRef),
    /// At the limiter, for this value of `count.distinct`. It has a receipt only if this request added the value.
    Value(Charged, u64),
}

/// How a request ends, short of a response from the origin.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    Refused,
    /// It was admitted and never went on to the origin, as when its client left. So it must not be billed.
    Abandoned,
    /// It was admitted, and whatever no response has settled stands.
    Over,
}

#[derive(Default)]
pub(crate) struct Holds(Vec<Hold>);

impl Hold {
    fn ends_with_status(&self) -> bool {
        match self {
            Hold::Permit(permit) => permit.ticket().is_adaptive,
            hold => matches!(hold, Hold::PauseWatch(_)),
        }
    }

    pub fn local(policy: usize, cost: Units, charge: LocalCharge) -> Hold {
        if charge.counter.rule.holds_permits() {
            Hold::LocalPermit(charge)
        } else {
            Hold::charge(policy, cost, Place::Local(charge))
        }
    }

    pub fn charge(policy: usize, cost: Units, place: Place) -> Hold {
        Hold::dated_charge(policy, cost, place, Timestamp::default())
    }

    pub fn dated_charge(
        policy: usize,
        cost: Units,
        place: Place,
        earliest_date: Timestamp,
    ) -> Hold {
        Hold::Charge(Charge { policy, cost, place, earliest_date })
    }
}

impl Holds {
    pub fn add(&mut self, hold: Hold) {
        self.0.push(hold);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_permits(&self) -> bool {
        self.0.iter().any(|hold| {
            matches!(hold, Hold::LocalPermit(_) | Hold::CentralPermit(..) | Hold::Permit(_))
        })
    }

    pub fn has_charges(&self) -> bool {
        self.0.iter().any(|hold| matches!(hold, Hold::Charge(_)))
    }

    pub fn has_uncounted(&self, hit: &Hit) -> bool {
        self.0.iter().any(|hold| {
            matches!(hold, Hold::Charge(Charge { place: Place::Uncounted(counter), .. })
                if (counter.policy, counter.parts) == (hit.policy, hit.parts))
        })
    }

    /// Whether the response's status bears on an adaptive limit or a pause.
    pub fn reads_status(&self) -> bool {
        self.0.iter().any(Hold::ends_with_status)
    }

    /// An adaptive limit comes last, so that its permits are not held during a wait for others. The
    /// rest go in the file's order, so that no two requests can wait for each other.
    pub fn take_ticket(&mut self) -> Option<Ticket> {
        let tickets = self.0.iter().enumerate().filter_map(|(position, hold)| match hold {
            Hold::Ticket(ticket) => Some((position, **ticket)),
            _ => None,
        });
        let (position, ticket) =
            tickets.min_by_key(|(_, ticket)| (ticket.is_adaptive, ticket.policy))?;
        self.0.remove(position);
        Some(ticket)
    }

    pub fn pause_watches(&mut self) -> impl Iterator<Item = &mut PauseWatch> {
        self.0.iter_mut().filter_map(|hold| match hold {
            Hold::PauseWatch(watch) => Some(&mut **watch),
            _ => None,
        })
    }

    /// Tells adaptive limits that the request has gone on to the origin, or that the rest of it has.
    pub fn send_permits(&mut self, stream: StreamId, context: &mut Context<impl CounterStore>) {
        for hold in &mut self.0 {
            if let Hold::Permit(permit) = hold {
                let is_whole = !context.uploads.contains(&stream);
                context.fair_queues.send(stream, permit, is_whole, &mut context.local, context.now);
            }
        }
    }

    /// Frees the permits of adaptive limits, so that a long response holds none, and starts any pause.
    pub fn take_status(
        &mut self,
        response: &impl Response,
        context: &mut Context<impl CounterStore>,
    ) {
        if !self.reads_status() {
            return;
        }
        let (status, now) = (response.status(), context.now);
        for hold in self.0.extract_if(.., |hold| hold.ends_with_status()) {
            match hold {
                Hold::Permit(permit) => {
                    context.fair_queues.release(
                        *permit,
                        Some(OriginResult::of(status)),
                        &mut context.local,
                        now,
                    );
                }
                Hold::PauseWatch(watch) => {
                    if let Some(length) = asked_pause(status, response, now) {
                        context.count(Stat::Paused);
                        watch.start_pause(length, context);
                    }
                }
                _ => {}
            }
        }
    }

    /// Gives back what a request that gets no permit has been charged. Limits that were decided on
    /// arrival go on counting it, so that a flood still runs into them.
    pub fn withdraw(&mut self, context: &mut Context<impl CounterStore>) {
        self.keep_arrival_charges(&context.config);
        self.refund_local(context);
        self.refund_central(context);
    }

    /// Gives back all that the request has taken from the proxy's own counters.
    pub fn refund_local(&mut self, context: &mut Context<impl CounterStore>) {
        self.0.retain(|hold| match hold {
            Hold::LocalPermit(charge)
            | Hold::Charge(Charge { place: Place::Local(charge), .. }) => {
                context.local.correct(*charge, 0, context.now);
                false
            }
            _ => true,
        });
    }

    /// Frees the permits that the proxy itself keeps for the request.
    pub fn free_local_permits(&mut self, context: &mut Context<impl CounterStore>) {
        for hold in self.0.extract_if(.., |hold| matches!(hold, Hold::LocalPermit(_))) {
            if let Hold::LocalPermit(charge) = hold {
                context.local.correct(charge, 0, context.now);
            }
        }
    }

    /// Gives back all that the request has been charged under central policies.
    pub fn refund_central(&mut self, context: &mut Context<impl CounterStore>) {
        self.settle_charges(context, |_, policy| policy.is_central().then_some(0));
    }

    /// Makes final the charges of the policies that were decided on arrival, if nothing else is open about them.
    pub fn keep_arrival_charges(&mut self, config: &Config) {
        let is_final = |policy: &Policy| {
            policy.is_decided_on_arrival() && policy.settlement == Settlement::AtOnce
        };
        self.0.retain(|hold| match hold {
            Hold::Charge(charge) => !config.policies.get(charge.policy).is_some_and(is_final),
            _ => true,
        });
    }

    /// Settles the holds that are final once the request goes on to the origin.
    pub fn settle_on_release(&mut self, context: &mut Context<impl CounterStore>) {
        if self.0.is_empty() {
            return;
        }
        self.0.retain(|hold| !matches!(hold, Hold::Lease(_)));
        self.settle_charges(context, |charge, policy| {
            (policy.settlement != Settlement::OnResponse).then_some(charge.cost)
        });
    }

    /// Settles each charge for which `actual` gives a cost.
    fn settle_charges(
        &mut self,
        context: &mut Context<impl CounterStore>,
        actual: impl Fn(&Charge, &Policy) -> Option<Units>,
    ) {
        let config = Arc::clone(&context.config);
        let cost_of = |hold: &Hold| {
            let Hold::Charge(charge) = hold else { return None };
            // The policy of a live rule may have ended since.
            config.policies.get(charge.policy).map_or(Some(charge.cost), |own| actual(charge, own))
        };
        for hold in self.0.extract_if(.., |hold| cost_of(hold).is_some()) {
            if let (Some(cost), Hold::Charge(charge)) = (cost_of(&hold), hold) {
                charge.settle(cost, context);
            }
        }
    }

    pub fn charged_policies<'c>(&self, config: &'c Config) -> impl Iterator<Item = &'c Policy> {
        self.0.iter().filter_map(|hold| match hold {
            Hold::Charge(charge) => config.policies.get(charge.policy),
            _ => None,
        })
    }

    /// Corrects each charge whose cost the response has made final. `statuses` are changed to show what
    /// is left afterwards.
    pub(super) fn settle_on_response(
        &mut self,
        findings: &Findings,
        statuses: &mut [LimitStatus],
        context: &mut Context<impl CounterStore>,
    ) {
        let config = Arc::clone(&context.config);
        let final_cost = |hold: &Hold| {
            let Hold::Charge(charge) = hold else { return None };
            let policy = config.policies.get(charge.policy)?;
            Some((policy, findings.final_cost(policy, charge.cost)?))
        };
        let mut last_counted = None;
        for hold in self.0.extract_if(.., |hold| final_cost(hold).is_some()) {
            let (Some((policy, actual)), Hold::Charge(charge)) = (final_cost(&hold), hold) else {
                continue;
            };
            if policy.count.is_some() && charge.has_decided() && last_counted != Some(charge.policy)
            {
                last_counted = Some(charge.policy);
                context.telemetry.stats().add_for_policy(
                    charge.policy,
                    PolicyStat::Counted,
                    (actual > 0).into(),
                );
                for status in statuses.iter_mut().filter(|status| status.policy == charge.policy) {
                    *status = status.corrected(policy.up_front(charge.cost), actual);
                }
            }
            charge.settle(actual, context);
        }
    }

    /// Settles all that is left.
    pub fn close(self, stream: StreamId, ending: Ending, context: &mut Context<impl CounterStore>) {
        let now = context.now;
        for hold in self.0 {
            match hold {
                Hold::Charge(charge) => {
                    let Some(policy) = context.config.policies.get(charge.policy) else { continue };
                    let actual = charge.cost_at(ending, policy);
                    charge.settle(actual, context);
                }
                Hold::Lease(grant) if ending != Ending::Over => {
                    let (cache, backlog) = context.client.cache_and_backlog();
                    cache.refund_to_lease(grant, backlog, now);
                }
                Hold::Lease(_) | Hold::Ticket(_) | Hold::PauseWatch(_) => {}
                Hold::Permit(permit) => {
                    context.fair_queues.release(*permit, None, &mut context.local, now)
                }
                Hold::LocalPermit(charge) => context.local.correct(charge, 0, now),
                Hold::CentralPermit(permit, _) => {
                    context.client.backlog().free_permit(stream, permit, now)
                }
            }
        }
    }

    /// Settles a round that has paid for `paid` messages, of which only `used` have gone on to the origin.
    pub fn close_in_part(
        mut self,
        round: StreamId,
        (used, paid): (Units, Units),
        context: &mut Context<impl CounterStore>,
    ) {
        self.settle_charges(context, |charge, _| Some(fraction_of(charge.cost, used, paid)));
        for hold in &mut self.0 {
            if let Hold::Lease(grant) = hold {
                *grant = grant.part(paid - used, paid);
            }
        }
        // What is left is the unused part of each lease, which goes back.
        self.close(round, Ending::Abandoned, context);
    }

    /// Keeps the request's permits from lapsing while it is in flight.
    pub fn renew_permits(&mut self, stream: StreamId, context: &mut Context<impl CounterStore>) {
        for hold in &mut self.0 {
            match hold {
                Hold::LocalPermit(charge) => context.local.renew_permits(charge, context.now),
                Hold::CentralPermit(permit, units) => {
                    let is_healthy = context.client.is_healthy();
                    context.client.backlog().renew_permit(
                        stream,
                        permit,
                        *units,
                        is_healthy,
                        context.now,
                    );
                }
                Hold::Permit(permit) => {
                    context.fair_queues.review(permit, &mut context.local, context.now)
                }
                Hold::Charge(_) | Hold::Lease(_) | Hold::Ticket(_) | Hold::PauseWatch(_) => {}
            }
        }
    }
}

impl Charge {
    /// Whether this is the charge that admitted the request. Without the limiter a central policy has
    /// a second one, which only tells the limiter later.
    fn has_decided(&self) -> bool {
        match self.place {
            // A value that was known already has been charged nothing that its status would have to show.
            Place::Local(charge) => charge.units > 0 || !charge.is_for_value(),
            Place::Central(charged) | Place::Value(charged, _) => charged.receipt.is_some(),
            Place::Uncounted(_) | Place::Late(..) => false,
        }
    }

    fn cost_at(&self, ending: Ending, policy: &Policy) -> Units {
        match (ending, &self.place) {
            // A turn in a queue passes unused, which keeps the pace even for the others. But it is never billed.
            (Ending::Abandoned, _) if policy.queues() && !policy.is_billed() => {
                policy.up_front(self.cost)
            }
            // Only central policies refund. A proxy's own go on counting, so that a flood still runs into them.
            (Ending::Abandoned, _) if policy.is_central() => 0,
            // A client that is refused elsewhere must not fill a queue for the rest.
            (Ending::Refused, _) if policy.count.is_some() || policy.queues() => 0,
            (Ending::Refused, _) if policy.cost.llm().is_some() => 0,
            (Ending::Refused, Place::Central(charged)) => charged.units,
            (Ending::Refused, Place::Uncounted(_)) => 0,
            // The limiter is not going to be told of it, so the copy must not count it either.
            (Ending::Refused, Place::Local(_)) if policy.is_central() => 0,
            (Ending::Refused, Place::Value(charged, _)) => charged.receipt.is_some().into(),
            _ => policy.up_front(self.cost),
        }
    }

    fn settle(self, actual: Units, context: &mut Context<impl CounterStore>) {
        let now = context.now;
        let policy = context.config.policies.get(self.policy);
        let date = policy.map_or(now, |policy| policy.date_of_usage(now));
        let spent = Spent { units: actual, at: date.max(self.earliest_date) };
        let is_up_front = || policy.is_some_and(|policy| policy.up_front(self.cost) > 0);
        match self.place {
            Place::Local(charge)
                if charge.units == actual
                    || (charge.is_value_of_past_window(now) && is_up_front()) =>
            {
                context.local.close_reservation(&charge, now)
            }
            Place::Local(charge) => match policy.filter(|own| own.withdraws_offences()) {
                Some(policy) => context.local.correct_reservation(charge, actual, policy, now),
                None => context.local.correct(charge, actual, now),
            },
            Place::Central(charged) => {
                context.client.cache().correct_copy(&charged, actual, &mut context.local, now);
                context.client.backlog().settle(charged, spent, now);
            }
            Place::Uncounted(counter) => {
                context.client.backlog().settle(Charged::for_nothing(counter), spent, now)
            }
            Place::Value(charged, value) => {
                context.client.backlog().settle_value(charged, value, spent, now)
            }
            Place::Late(hit, counter) => {
                context.client.backlog().settle_late_request(hit, counter, spent, now)
            }
        }
    }
}
