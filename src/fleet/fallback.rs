//! Decides a request that the limiter did not.

use alloc::rc::Rc;

use super::pending::payer_for;
use super::{Ask, Fleet, Pending};
use crate::account::Identity;
use crate::edge::Site;
use crate::policy::OnFailure;
use crate::prelude::*;
use crate::table::SharedData;
use crate::tally::Event;
use crate::verdict::{Charge, Ledger};
use crate::wire::{Credential, Failure};
use crate::{Outcome, Verdict};

impl Fleet {
    #[inline(never)]
    pub(super) fn fall_back(
        &mut self,
        mut pending: Pending,
        failure: Failure,
        site: &mut Site<impl SharedData>,
    ) -> Verdict {
        site.edge.tally.add(Event::DecidedAlone, 1);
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
                return self.conclude(pending);
            }
        }
        if self.apply_failure_modes(&mut pending, site) {
            let owed = unseen_asks.unwrap_or_else(|| core::mem::take(&mut pending.asks));
            self.record_debts(&mut pending, &owed, failure, site);
        }
        self.conclude(pending)
    }

    /// Returns whether the request is admitted.
    fn apply_failure_modes(&self, pending: &mut Pending, site: &mut Site<impl SharedData>) -> bool {
        let mut local = Vec::new();
        for ask in &pending.asks {
            let Some(policy) = self.config.policies.get(ask.policy) else { continue };
            match policy.central.map(|scope| scope.on_failure) {
                Some(OnFailure::Local) => local.push(*ask),
                Some(OnFailure::Closed)
                    if policy.is_enforced_for(&pending.subject(policy, ask)) =>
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
        site: &mut Site<impl SharedData>,
    ) {
        let config = Rc::clone(&self.config);
        for ask in asks {
            let Some(policy) =
                config.policies.get(ask.policy).filter(|policy| policy.falls_back_locally())
            else {
                continue;
            };
            if pending.verdict.shadow_refusals().any(|standing| standing.policy == ask.policy) {
                continue;
            }
            let bill = pending.bill(ask);
            // The limiter may have charged a call whose answer was lost.
            if failure == Failure::NotApplied {
                self.owe(bill, ask.cost, site.now, &mut site.edge.tally);
            }
            if policy.cost.response_header.is_some() {
                let ledger = Ledger::Central { bill, receipt: None };
                pending.verdict.charges.push(Charge { policy: ask.policy, cost: ask.cost, ledger });
            }
        }
    }
}
