//! Tells the limiter afterwards of requests that belong on a bill although no counter had to admit them:
//! those of an unlimited account, and those that are known to be over a shadow's or a tag's quota.
//! The request itself never waits for that.

use alloc::sync::Arc;

use super::Inquiry;
use crate::exchange::Context;
use crate::exchange::hold::{Hold, Holds, Place};
use crate::local::{CounterStore, Owner};
use crate::wire::{CounterRef, Hit};

impl Inquiry {
    /// Call this for a hit that applies to the caller and has no counter.
    pub(super) fn report_unlimited(
        &self,
        hit: &Hit,
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) {
        let (config, account) = (Arc::clone(&context.config), self.decision.account);
        let Some(policy) = config.policies.get(hit.policy) else { return };
        let Some(rule) = policy.unlimited_rule() else { return };
        if account.is_none() || config.central.speaks_rls {
            return;
        }
        let (subject, terms) = (self.subject(policy, hit), context.client.terms().of(account));
        let owner = Owner::of(policy, account, &subject, true);
        let rule = context.local.with_period(rule, policy, owner, terms, context.now);
        let counter = CounterRef::of(self.principal, hit);
        context.client.backlog().note_rule(counter, rule);
        holds.add(Hold::charge(hit.policy, hit.cost, Place::Uncounted(counter)));
    }

    /// Call this for a hit that the worker remembers to be over a limit which does not refuse.
    pub(super) fn report_excess(
        &self,
        hit: &Hit,
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) {
        let config = Arc::clone(&context.config);
        if let Some(policy) = config.policies.get(hit.policy).filter(|policy| policy.is_billed())
            && self.decision.account.is_some()
        {
            self.note_own_rule(hit, policy, context);
            let counter = CounterRef::of(self.principal, hit);
            holds.add(Hold::charge(hit.policy, hit.cost, Place::Uncounted(counter)));
        }
    }
}
