//! Gathers what waits into calls.

use super::{Ask, CallFailure, Fleet, Pending};
use crate::account::Hashed;
use crate::edge::Site;
use crate::prelude::*;
use crate::tally::Event;
use crate::wire::{self, Call, Credential, Item, MAX_ITEMS, Purpose};
use crate::{Span, Time};

const MAX_OPEN_CALLS: usize = 4;
/// With a call out, requests wait to share the next, unless this many do or that call is this slow.
const WORTH_A_CALL: usize = 64;
const SLOW: Span = Span(5);
/// With [`MAX_ITEMS`], this keeps a call far below the limiter's cap on its size.
const MAX_CLAIMS: usize = 16_384;
/// A host that has not ended a call this long after its timeout never will.
const GRACE: Span = Span::SECOND;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallId(u32);

pub(super) struct OpenCall {
    pub id: CallId,
    pub sent_at: Time,
    pub call: Call,
    /// The requests of the last items, one each.
    pub requests: Vec<Pending>,
}

impl OpenCall {
    /// A call without any is a probe.
    pub fn has_items(&self) -> bool {
        !self.call.items.is_empty()
    }
}

impl Fleet {
    #[inline]
    pub fn is_eager(&self) -> bool {
        self.is_urgent || !self.waiting.is_empty()
    }

    #[inline]
    pub fn next_call(&mut self, is_tick: bool, site: &mut Site) -> Option<(CallId, Vec<u8>)> {
        if is_tick {
            self.leases.sweep(&mut self.chores, site.now);
            self.give_up_overdue_calls(site);
            self.retry_bounced(Span::SECOND, site);
        } else if !self.is_eager() {
            return None;
        }
        let call = match self.config.central.speaks_rls {
            true => self.open_rls_call(site.now),
            false => self.open_call(is_tick, site.now),
        }?;
        site.edge.tally.add(Event::Call, 1);
        Some(call)
    }

    #[inline]
    fn open_call(&mut self, is_tick: bool, now: Time) -> Option<(CallId, Vec<u8>)> {
        let has_chores = !(self.chores.is_empty() && self.debts.is_empty());
        let (items, requests) = if !self.link.is_healthy() {
            let is_needed = !self.waiting.is_empty()
                || (is_tick && has_chores && !self.link.has_just_failed(now));
            (is_needed && !self.is_probing()).then(Default::default)?
        } else {
            let is_worth_it = self.open_calls.last().is_none_or(|newest| {
                is_tick
                    || self.waiting.len() >= WORTH_A_CALL
                    || !newest.sent_at.is_within(SLOW, now)
            });
            let has_work = has_chores || !self.waiting.is_empty();
            self.is_urgent &= has_chores;
            (has_work && is_worth_it && self.open_calls.len() < MAX_OPEN_CALLS)
                .then(|| self.gather(now))?
        };
        let file = self.sends_file.then(|| self.file.clone());
        let call = Call {
            digest: self.config.digest,
            file,
            worker: self.worker,
            timeout: self.config.central.timeout,
            items,
        };
        let body = wire::encode(&[], &call);
        Some((self.register(call, requests, now), body))
    }

    #[inline]
    pub(super) fn register(&mut self, call: Call, requests: Vec<Pending>, now: Time) -> CallId {
        self.last_call.0 = self.last_call.0.wrapping_add(1);
        self.open_calls.push(OpenCall { id: self.last_call, sent_at: now, call, requests });
        self.last_call
    }

    pub(super) fn is_probing(&self) -> bool {
        self.open_calls.iter().any(|call| !call.has_items())
    }

    /// Refunds and debts come first, so that the requests after them see their effect.
    #[inline]
    fn gather(&mut self, now: Time) -> (Vec<Item>, Vec<Pending>) {
        let mut items: Vec<Item> =
            self.chores.drain(..self.chores.len().min(MAX_ITEMS / 4)).collect();
        self.debts.collect(&mut items, MAX_ITEMS / 2, now);
        self.is_urgent = !(self.chores.is_empty() && self.debts.is_empty());
        let (mut requests, mut claims) = (Vec::with_capacity(self.waiting.len().min(MAX_ITEMS)), 0);
        while items.len() < MAX_ITEMS
            && claims < MAX_CLAIMS
            && let Some(pending) = self.waiting.pop_front()
        {
            claims += pending.asks.len();
            items.push(self.item_for(&pending));
            requests.push(pending);
        }
        items.iter_mut().for_each(|item| self.add_wishes(item, now));
        (items, requests)
    }

    #[inline]
    pub(super) fn item_for(&self, pending: &Pending) -> Item {
        // Policies of scope `proxy` come before central ones, so with any the call only asks who it is.
        let only_identifies = pending.asks.iter().any(|ask| self.is_counted_at_proxy(ask));
        let asks = pending.asks.iter().filter(|_| !only_identifies);
        let claims = asks.map(Ask::claim);
        Item {
            payer: pending.payer,
            purpose: Purpose::Decide,
            request: pending.id,
            claims: claims.collect(),
        }
    }

    #[inline]
    fn add_wishes(&mut self, item: &mut Item, now: Time) {
        let account = match (item.purpose, item.payer.credential) {
            (Purpose::Decide | Purpose::Renew, Credential::Account(account)) => Some(account),
            (Purpose::Decide | Purpose::Renew, Credential::None) => None,
            _ => return,
        };
        for claim in &mut item.claims {
            if let Some(policy) =
                self.config.policies.get(claim.policy).filter(|policy| policy.allows_leases())
            {
                let key = (
                    claim.policy,
                    Hashed(policy.subject(claim.parts, account, item.payer.address)),
                );
                (claim.want, claim.holding) = self.leases.wish(&key, claim.cost, now);
            }
        }
    }

    #[inline(never)]
    fn give_up_overdue_calls(&mut self, site: &mut Site) {
        let (now, patience) = (site.now, self.config.central.timeout + GRACE);
        while let Some(overdue) = self.open_calls.iter().find(|call| now - call.sent_at > patience)
        {
            self.end_call(overdue.id, Err(CallFailure::Lost), site);
        }
    }
}
