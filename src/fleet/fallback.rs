//! Decides a request that the limiter did not.

use alloc::rc::Rc;

use super::pending::payer_for;
use super::{Ask, Fleet, Pending, Slot};
use crate::account::Identity;
use crate::edge::Site;
use crate::policy::{Action, OnFailure};
use crate::prelude::*;
use crate::tally::Event;
use crate::verdict::Ledger;
use crate::wire::{Credential, Failure};
use crate::{Outcome, Span, Standing, Time, Verdict};

impl Fleet {
    #[inline(never)]
    pub(super) fn fall_back(
        &mut self,
        mut pending: Pending,
        failure: Failure,
        site: &mut Site,
    ) -> Verdict {
        site.edge.tally.add(Event::DecidedAlone, 1);
        self.expect_slots(&mut pending, failure, site.now);
        // A key that this proxy has never seen counts as anonymous here. Its debt names the key,
        // under every tier, so that the limiter can charge the right account when it is back.
        let mut unseen_asks = None;
        if let (None, Credential::Key(key)) = (pending.identity, pending.payer.credential) {
            let known = site.edge.table.last_known(site.shared, &key);
            match known {
                Some(identity) => pending.payer = payer_for(identity, pending.payer),
                None => unseen_asks = Some(pending.asks.clone()),
            }
            let Identity { account, access } = known.unwrap_or_default();
            let identity = Identity { account, access: access.max(self.config.access_of(account)) };
            if !self.admit_caller(&mut pending, identity, site)
                || !self.count_at_proxy(&mut pending, site)
            {
                return self.conclude_guess(pending, unseen_asks.is_some());
            }
        }
        let is_guess = unseen_asks.is_some();
        if self.apply_failure_modes(&mut pending, site) {
            let owed = unseen_asks.unwrap_or_else(|| core::mem::take(&mut pending.asks));
            self.record_debts(&mut pending, &owed, failure, site);
        }
        self.conclude_guess(pending, is_guess)
    }

    /// A paying caller that was taken for a stranger must not be told to come back next month.
    fn conclude_guess(&mut self, mut pending: Pending, is_guess: bool) -> Verdict {
        for standing in pending
            .verdict
            .standings
            .iter_mut()
            .filter(|standing| is_guess && standing.wait > Some(Span::SECOND))
        {
            (standing.wait, standing.reset) = (Some(Span::SECOND), Span::SECOND);
        }
        self.conclude(pending)
    }

    /// Lets the limiter hear of the request's slots when it is back, and free any that it gave unheard.
    fn expect_slots(&self, pending: &mut Pending, failure: Failure, now: Time) {
        let is_unconfirmed = failure == Failure::Unconfirmed;
        for ask in &pending.asks {
            let policy = self.config.policies.get(ask.policy);
            if policy.is_some_and(|policy| policy.holds_slots() && policy.central.is_some()) {
                let slot = Slot {
                    bill: pending.bill(ask),
                    asked_at: is_unconfirmed.then_some(now),
                    is_unconfirmed,
                };
                pending.verdict.charges.push(ask.charge(ask.cost, Ledger::Slot(slot)));
            }
        }
    }

    /// Returns whether the request is admitted.
    fn apply_failure_modes(&self, pending: &mut Pending, site: &mut Site) -> bool {
        let mut local = Vec::new();
        for ask in &pending.asks {
            let Some(policy) = self.config.policies.get(ask.policy) else { continue };
            match policy.central.map(|scope| scope.on_failure) {
                Some(OnFailure::Local) => local.push(*ask),
                Some(OnFailure::Closed)
                    if policy.action_for(&pending.subject(policy, ask)) != Action::Shadow =>
                {
                    pending.verdict.outcome = Outcome::Unavailable(ask.policy);
                    return false;
                }
                _ => pending.verdict.uncounted.push(ask.policy),
            }
        }
        self.count_locally(pending, &local, site)
    }

    fn record_debts(
        &mut self,
        pending: &mut Pending,
        asks: &[Ask],
        failure: Failure,
        site: &mut Site,
    ) {
        let config = Rc::clone(&self.config);
        for ask in asks {
            let Some(policy) =
                config.policies.get(ask.policy).filter(|policy| policy.falls_back_locally())
            else {
                continue;
            };
            let is_over =
                |standing: &Standing| standing.policy == ask.policy && standing.wait.is_some();
            // Slots and places in a queue are of no account once their time has passed.
            if policy.holds_slots()
                || policy.queues()
                || pending.verdict.standings.iter().any(is_over)
            {
                continue;
            }
            // The limiter may have charged a call whose answer was lost.
            let (bill, is_unpaid) = (pending.bill(ask), failure == Failure::NotApplied);
            let ledger = Ledger::Central { bill, receipt: None };
            if policy.count.is_some() {
                // A debt could not be taken back once it was sent, so it waits for the answer.
                let is_unpaid = is_unpaid || policy.up_front(ask.cost) == 0;
                pending.verdict.charges.extend(is_unpaid.then(|| ask.charge(0, ledger)));
                continue;
            }
            if is_unpaid {
                self.owe(bill, ask.cost, site.now, &mut site.edge.tally);
            }
            pending.verdict.charges.extend(policy.has_sequel.then(|| ask.charge(ask.cost, ledger)));
        }
    }
}
