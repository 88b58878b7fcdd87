//! What an inquiry does for policies that need more than a counter: fair queues, pauses and distinct values.

use super::Inquiry;
use crate::admission::Ticket;
use crate::config::Policy;
use crate::exchange::Context;
use crate::exchange::hold::{Hold, Holds};
use crate::exchange::pause_watch::PauseWatch;
use crate::hash::stable_hash;
use crate::local::{Counter, CounterStore, Owner};
use crate::prelude::*;
use crate::request::key::{Part, push_address};
use crate::wire::{CounterRef, Hit, Receipt};

impl Inquiry {
    /// Whether the request will ask a fair queue for permits once it is admitted.
    pub fn needs_permits(&self) -> bool {
        self.needs_permits
    }

    /// Turns the hits of fair queues into tickets, and gives each hit that counts distinct values one.
    /// Call this once the caller is known.
    pub(super) fn prepare_hits(
        &mut self,
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) {
        let config = alloc::sync::Arc::clone(&context.config);
        let mut hits = core::mem::take(&mut self.hits);
        hits.retain_mut(|hit| {
            let Some(policy) = config.policies.get(hit.policy) else { return true };
            if let Some(key) = policy.distinct.as_ref().filter(|_| hit.value == 0) {
                let account = self.decision.account.filter(|_| key.parts == [Part::Account]);
                hit.value = account
                    .map_or_else(|| context.next_stand_in(), |own| stable_hash(&[&own.id.0]) | 1);
            }
            let Some(ticket) = self.ticket(hit, policy, context) else { return true };
            holds.add(Hold::Ticket(Box::new(ticket)));
            self.needs_permits = true;
            self.watch_pauses(hit, policy, None, holds, context);
            false
        });
        self.hits = hits;
    }

    /// `receipt` is the limiter's, if it has charged the hit.
    pub(super) fn watch_pauses(
        &self,
        hit: &Hit,
        policy: &Policy,
        receipt: Option<Receipt>,
        holds: &mut Holds,
        context: &Context<impl CounterStore>,
    ) {
        let Some(obedience) = policy.obedience else { return };
        let Some(local) = self.local_counter(hit, policy, context) else { return };
        holds.add(Hold::PauseWatch(Box::new(PauseWatch {
            policy: hit.policy,
            local,
            central: policy.is_central().then(|| CounterRef::of(self.principal, hit)),
            place: receipt.filter(|_| policy.queues()).map(|receipt| (receipt, hit.cost)),
            longest: obedience.longest,
            paused_for: context.local.pause_of(local.id, context.now).total,
        })));
    }

    pub(super) fn local_counter(
        &self,
        hit: &Hit,
        policy: &Policy,
        context: &Context<impl CounterStore>,
    ) -> Option<Counter> {
        let (account, subject) = (self.decision.account, self.subject(policy, hit));
        let rule =
            context.config.plans.rule_for(policy, account, context.client.terms().of(account))?;
        Some(context.local.counter(policy, rule, Owner::of(policy, account, &subject, true)))
    }

    fn ticket(
        &self,
        hit: &Hit,
        policy: &Policy,
        context: &Context<impl CounterStore>,
    ) -> Option<Ticket> {
        let (queue, account) = (policy.fair_queue.as_ref()?, self.decision.account);
        let (priority, weight) = (queue.priority_of(account) as u64, queue.weight_of(account));
        let mut caller = Vec::new();
        if queue.fair_by.parts.contains(&Part::Account) {
            match account {
                Some(account) => caller.extend(account.id.0),
                None => push_address(self.principal.address, queue.fair_by.prefixes, &mut caller),
            }
        }
        let standing = [hit.tenant, priority, weight.to_bits().into()].map(u64::to_le_bytes);
        Some(Ticket {
            policy: hit.policy,
            counter: self.local_counter(hit, policy, context)?,
            cost: hit.cost,
            is_adaptive: queue.is_adaptive,
            obeys_pauses: policy.obedience.is_some(),
            max_wait: queue.max_wait,
            tenant: stable_hash(&[&caller, standing.as_flattened()]),
            priority,
            weight,
        })
    }
}
