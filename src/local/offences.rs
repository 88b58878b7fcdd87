//! Keeps each client's offences under a policy's penalty, and the block that the last one has started.

use super::{CounterId, CounterStore, LocalCharge, LocalLimiter, Owner, Rank, StoredCounter};
use crate::algorithm::{Offences, Penalty, Refund, Units};
use crate::config::{Action, Policy};
use crate::time::{Millis, Timestamp};

impl<S: CounterStore> LocalLimiter<S> {
    /// As [`correct`](LocalLimiter::correct), and lifts a block that has rested on the units which come back.
    pub fn correct_reservation(
        &mut self,
        charge: LocalCharge,
        actual: Units,
        policy: &Policy,
        now: Timestamp,
    ) {
        let block = (charge.offences.zip(policy.penalty.as_ref())).filter(|(id, penalty)| {
            actual < charge.units && self.blocked_for(*id, penalty, now).is_some()
        });
        let Some((id, penalty)) = block else { return self.correct(charge, actual, now) };
        let counter = &charge.counter;
        let room = |local: &Self| counter.rule.ceiling().saturating_sub(local.used(counter, now));
        let room_before = room(self);
        self.correct(charge, actual, now);
        let refund = Refund {
            units: charge.units - actual,
            room_before,
            room_after: room(self),
            counted_until: counter.rule.counts_until(charge.mark),
        };
        let withdraw = |_, offences| penalty.withdraw(offences, refund, now);
        if self.update_offences(id, penalty, now, withdraw) {
            self.refusals.remove(&id);
            self.refusals.remove(&counter.id);
        }
    }

    /// Copies what the limiter said of an owner's offences. A block that was stored at or after
    /// `knows_more_from` stays, because it may come from a later response.
    pub fn mirror_offences(
        &mut self,
        policy: &Policy,
        owner: Owner,
        told: Offences,
        knows_more_from: Timestamp,
        now: Timestamp,
    ) {
        let Some((id, penalty)) = self.offences_of(policy, owner).zip(policy.penalty.as_ref())
        else {
            return;
        };
        self.update_offences(id, penalty, now, |stored_at, own| {
            let is_news = if told.blocked_for.is_some() {
                told.count != own.count || own.blocked_for.is_none()
            } else {
                own.blocked_for.is_some() && stored_at < knows_more_from
            };
            is_news.then_some(told)
        });
    }

    /// What is left of an owner's block under a policy's penalty, if one is running.
    pub fn running_block(
        &mut self,
        policy: &Policy,
        owner: Owner,
        now: Timestamp,
    ) -> Option<Millis> {
        let id = self.offences_of(policy, owner)?;
        self.blocked_for(id, policy.penalty.as_ref()?, now)
    }

    /// Where an owner's offences are kept. `None` if it cannot be blocked, as under a shadow.
    pub(super) fn offences_of(&self, policy: &Policy, owner: Owner) -> Option<CounterId> {
        let penalty = policy.penalty.as_ref()?;
        let can_be_blocked =
            owner.is_verified && policy.action_for(owner.subject) != Action::Shadow;
        can_be_blocked.then(|| self.store().id_of(owner.partition, penalty.identity, owner.subject))
    }

    /// What is left of a running block.
    pub(super) fn blocked_for(
        &mut self,
        id: CounterId,
        penalty: &Penalty,
        now: Timestamp,
    ) -> Option<Millis> {
        if let Some(cached) = self.refusals.get(&id, now) {
            return penalty.read(cached, now).blocked_for;
        }
        let usage = self.store().load(id, || penalty.memory(), now).0.usage;
        let left = penalty.read(usage, now).blocked_for?;
        if usage.at.is_before_clock_step(now) {
            // Writing it again dates it from now. Otherwise it would not run until the clock had caught up.
            self.update_offences(id, penalty, now, |_, offences| Some(offences));
        }
        self.cache_refusal(id, usage, left, now);
        Some(left)
    }

    /// `change` gets the time of the last write too. Returns whether anything was written.
    pub(super) fn update_offences(
        &mut self,
        id: CounterId,
        penalty: &Penalty,
        now: Timestamp,
        change: impl Fn(Timestamp, Offences) -> Option<Offences>,
    ) -> bool {
        self.counters.update_entry(id, penalty.memory(), now, |stored| {
            let (usage, expiry) =
                penalty.write(change(stored.usage.at, penalty.read(stored.usage, now))?, now);
            Some(StoredCounter { usage, expiry, rank: Rank::BLOCKED })
        })
    }
}
