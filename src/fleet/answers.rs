//! Takes in the end of a call.

use alloc::rc::Rc;

use super::calls::{CallId, OpenCall};
use super::link::Link;
use super::pending::payer_for;
use super::{Ask, Bill, CallFailure, Fleet, Pending, Refusal, Slot, counted};
use crate::account::Hashed;
use crate::edge::{Counter, Site};
use crate::prelude::*;
use crate::tally::{Column, Event};
use crate::verdict::Ledger;
use crate::wire::{self, Answer, Credential, Decision, Failure, Item, Purpose, Ruling};
use crate::{Algorithm, Meter, Outcome, Policy, Span, Standing, Time, Units, Usage};

/// A fixed window's copy that lags by less than one part in so many of what remains is not worth a write.
const MIRROR_PARTS: Units = 10_000;

impl Fleet {
    #[inline]
    pub fn end_call(&mut self, id: CallId, answer: Result<&[u8], CallFailure>, site: &mut Site) {
        let Some(index) = self.open_calls.iter().position(|open| open.id == id) else { return };
        let open = self.open_calls.remove(index);
        if self.config.central.speaks_rls {
            return self.end_rls_call(open, answer, site);
        }
        match answer.and_then(|body| wire::decode(body).ok_or(CallFailure::Rejected)) {
            Ok(Answer::Decisions { is_same_file, decisions })
                if decisions.len() == open.call.items.len() =>
            {
                self.is_urgent |= !self.link.is_healthy();
                (self.link, self.sends_file) = (Link::Healthy, false);
                site.edge.tally.add(Event::OtherPolicyFile, (!is_same_file).into());
                self.distribute(open, decisions, site);
            }
            Ok(Answer::UnknownFile) if open.call.file.is_none() => {
                (self.link, self.sends_file, self.is_urgent) = (Link::Healthy, true, true);
                let chores = open.call.items.len() - open.requests.len();
                open.call
                    .items
                    .into_iter()
                    .take(chores)
                    .for_each(|item| self.keep(item, open.sent_at, site));
                open.requests
                    .into_iter()
                    .rev()
                    .for_each(|pending| self.waiting.push_front(pending));
            }
            Ok(_) => self.fail(open, CallFailure::Rejected, site),
            Err(failure) => self.fail(open, failure, site),
        }
    }

    #[inline(never)]
    pub(super) fn fail(&mut self, open: OpenCall, cause: CallFailure, site: &mut Site) {
        self.link.fail(cause, site.now);
        site.edge.tally.add(Event::of(cause), 1);
        let was_probe = !open.has_items();
        let failure =
            if cause == CallFailure::Lost { Failure::Unconfirmed } else { Failure::NotApplied };
        let decisions = open.call.items.iter().map(|_| Err(failure)).collect();
        self.distribute(open, decisions, site);
        // A failure of the whole call is the link's business, which has its own pause.
        self.retry_bounced(Span::ZERO, site);
        if was_probe || self.link.is_open(site.now) {
            while let Some(pending) = self.waiting.pop_front() {
                let decided = (pending.id, self.fall_back(pending, Failure::NotApplied, site));
                self.decided.push_back(decided);
            }
        }
    }

    #[inline]
    fn distribute(
        &mut self,
        open: OpenCall,
        decisions: Vec<Result<Decision, Failure>>,
        site: &mut Site,
    ) {
        let OpenCall { sent_at, call, requests, .. } = open;
        let chores = core::iter::repeat_with(|| None).take(call.items.len() - requests.len());
        let requests = chores.chain(requests.into_iter().map(Some));
        for ((item, decision), request) in call.items.into_iter().zip(decisions).zip(requests) {
            if let Ok(decision) = &decision {
                self.learn(&item, decision, sent_at, site);
            }
            let Some(pending) = request else {
                let is_kept = match (decision, item.purpose) {
                    (Err(Failure::NotApplied), Purpose::Charge(_) | Purpose::Refund(_)) => true,
                    // A renewal comes again by itself, and a late one could outlive its request.
                    (Err(_), Purpose::Hold) => item.claims.iter().all(|claim| claim.cost == 0),
                    _ => false,
                };
                self.bounced.extend(is_kept.then_some((item, sent_at)));
                continue;
            };
            let id = pending.id;
            let verdict = match decision {
                Ok(decision) if item.claims.is_empty() => {
                    self.resume(Pending { identity: Some(decision.identity), ..pending }, site)
                }
                Ok(decision) => Some(self.apply(pending, &decision, site)),
                Err(_) if item.claims.is_empty() => {
                    Some(self.fall_back(pending, Failure::NotApplied, site))
                }
                Err(failure) => Some(self.fall_back(pending, failure, site)),
            };
            self.decided.extend(verdict.map(|verdict| (id, verdict)));
        }
    }

    #[inline(never)]
    fn resume(&mut self, pending: Pending, site: &mut Site) -> Option<crate::Verdict> {
        self.begin(pending, site)
    }

    /// Queues again what has rested this long.
    #[inline(never)]
    pub(super) fn retry_bounced(&mut self, rest: Span, site: &mut Site) {
        for (item, sent_at) in core::mem::take(&mut self.bounced) {
            match sent_at.is_within(rest, site.now) {
                true => self.bounced.push((item, sent_at)),
                false => self.keep(item, sent_at, site),
            }
        }
    }

    /// Puts back a chore that certainly was not carried out.
    #[inline(never)]
    fn keep(&mut self, item: Item, sent_at: Time, site: &mut Site) {
        let Purpose::Charge(age) = item.purpose else { return self.chores.push(item) };
        for claim in item.claims {
            let bill = Bill { payer: item.payer, policy: claim.policy, parts: claim.parts };
            self.owe(bill, claim.cost, sent_at - age, &mut site.edge.tally);
        }
    }

    /// Remembers what will spare later calls, and what will be needed if the limiter goes away.
    #[inline]
    pub(super) fn learn(
        &mut self,
        item: &Item,
        decision: &Decision,
        sent_at: Time,
        site: &mut Site,
    ) {
        let Decision { identity, is_guess, .. } = *decision;
        if let (Credential::Key(key), false) = (item.payer.credential, is_guess) {
            self.keys.learn(key, identity, sent_at);
            site.edge.table.remember_key(site.shared, &key, identity, site.now);
        }
        let config = Rc::clone(&self.config);
        for ruling in &decision.rulings {
            let index = ruling.standing.policy;
            let claim = item.claims.iter().find(|claim| claim.policy == index);
            let (Some(claim), Some(policy)) = (claim, config.policies.get(index)) else { continue };
            let subject = policy.subject(claim.parts, identity.account, item.payer.address);
            let bill =
                Bill { payer: payer_for(identity, item.payer), policy: index, parts: claim.parts };
            self.leases.learn(
                (index, Hashed(subject)),
                bill,
                ruling,
                claim.want > 0,
                sent_at,
                site.now,
            );
            let is_blocked = ruling.record.is_some_and(|(record, _)| record.blocked_for.is_some());
            let can_be_undone = policy.count.is_some() || policy.holds_slots();
            if ruling.standing.wait.is_some() && (is_blocked || !can_be_undone) {
                let refusal = Refusal {
                    cost: claim.cost,
                    standing: ruling.standing,
                    asked_at: sent_at,
                    heard_at: site.now,
                };
                self.last_refusal_at = site.now;
                self.refusals.insert((index, Hashed(subject)), refusal);
            } else if matches!(item.purpose, Purpose::Refund(_)) {
                self.refusals.remove(&(index, Hashed(subject)));
            }
            let counted = counted(policy, identity.account, &subject, true);
            if let (Some((record, is_new)), Some(penalty)) = (ruling.record, &policy.penalty)
                && let Some(id) = site.block_id(policy, counted.shelf, &subject, true)
            {
                site.edge.tally.add_for_policy(index, Column::Blocks, is_new.into());
                site.mirror_record(id, penalty, record, sent_at);
            }
            if policy.falls_back_locally()
                && !policy.holds_slots()
                && let Some(rule) = config.plans.rule_for(policy, identity.account)
            {
                let is_refund = matches!(item.purpose, Purpose::Refund(_));
                let left_at = if is_refund { sent_at + Span(1) } else { sent_at };
                mirror(site.counter(policy, rule, counted), ruling, sent_at, left_at, site);
            }
        }
    }

    #[inline]
    fn apply(
        &mut self,
        mut pending: Pending,
        decision: &Decision,
        site: &mut Site,
    ) -> crate::Verdict {
        pending.payer = payer_for(decision.identity, pending.payer);
        if self.admit_caller(&mut pending, decision.identity, site) {
            self.take_rulings(&mut pending, decision, site);
        }
        self.conclude(pending)
    }

    #[inline]
    pub(super) fn take_rulings(&self, pending: &mut Pending, decision: &Decision, site: &mut Site) {
        for ask in core::mem::take(&mut pending.asks) {
            let ruling =
                decision.rulings.iter().find(|ruling| ruling.standing.policy == ask.policy);
            let (Some(ruling), Some(policy)) = (ruling, self.config.policies.get(ask.policy))
            else {
                pending.verdict.uncounted.push(ask.policy);
                continue;
            };
            let mut standing = ruling.standing;
            if standing.wait.is_none() && !self.leases.is_empty() {
                let holding =
                    self.leases.holding(&(ask.policy, Hashed(pending.subject(policy, &ask))));
                standing.remaining = standing.remaining.saturating_add(holding);
            }
            pending.verdict.standings.push(standing);
            if ruling.receipt.is_some() && policy.is_provisional() {
                self.keep_charge(pending, policy, &ask, ruling, site);
            }
        }
        if pending.verdict.standings.iter().any(Standing::refuses) {
            pending.verdict.outcome = Outcome::Limited;
        }
    }

    /// Notes a charge that the request's answer or end will have to correct.
    #[inline(never)]
    fn keep_charge(
        &self,
        pending: &mut Pending,
        policy: &Policy,
        ask: &Ask,
        ruling: &Ruling,
        site: &mut Site,
    ) {
        let (bill, account) = (pending.bill(ask), pending.verdict.account);
        let ledger = match policy.holds_slots() {
            true => Ledger::Slot(Slot { bill, asked_at: Some(site.now), is_unconfirmed: false }),
            false => Ledger::Central { bill, receipt: ruling.receipt },
        };
        pending.verdict.charges.push(ask.charge(policy.up_front(ask.cost), ledger));
        // The table counts this proxy's own requests in flight, which is where `local` starts from.
        if policy.holds_slots()
            && policy.falls_back_locally()
            && let Some(rule) = self.config.plans.rule_for(policy, account)
        {
            let subject = pending.subject(policy, ask);
            let counter = site.counter(policy, rule, counted(policy, account, &subject, true));
            let taken = site.counters().update(counter, &|_, meter| Some(meter.charge(ask.cost)));
            let ledger = taken.map(|meter| Ledger::Edge { counter, at: meter.usage().at });
            pending.verdict.charges.extend(ledger.map(|ledger| ask.charge(ask.cost, ledger)));
        }
    }
}

/// Copies the limiter's count into the proxy's table, which is where `local` will start from.
/// `left_at` is the first instant that is certain to be no earlier than the call.
#[inline]
fn mirror(counter: Counter, ruling: &Ruling, sent_at: Time, left_at: Time, site: &mut Site) {
    let (rule, now) = (counter.rule, site.now);
    let told = match ruling.amount {
        Some(amount) => Meter::read(rule, Usage { at: sent_at, amount }, now),
        None => Meter::read(rule, Usage::default(), now)
            .charge(rule.capacity().saturating_sub(ruling.standing.remaining)),
    };
    // Any other counter drains from the time of its last write, so that time has to be right.
    let may_lag = rule.algorithm == Algorithm::FixedWindow && ruling.standing.wait.is_none();
    site.counters().update(counter, &|stored, current| {
        // Another worker's answer may be the later one, if it was stored after this call left.
        let may_be_stale = stored.at >= left_at && current.used() >= told.used();
        let lag = told.used().checked_sub(current.used()).filter(|_| may_lag);
        let is_close = lag.is_some_and(|lag| lag < u64::from(told.remaining() / MIRROR_PARTS));
        (!may_be_stale && !is_close).then_some(told)
    });
}
