//! Limits that one proxy enforces alone, from counters that its workers share.

mod address_audit;
mod calendar;
mod clearing;
mod connections;
mod counters;
mod entries;
mod gaps;
mod in_flight;
mod offences;
mod open_reservations;
mod pauses;
mod refusal_cache;
mod reservation;
mod store;
mod table;
mod values;

pub(crate) use address_audit::AddressAudit;
pub use clearing::clients_in;
pub(crate) use connections::ConnectionDecision;
pub(crate) use counters::Counter;
use counters::Counters;
pub use counters::SWAP_ATTEMPTS;
pub(crate) use gaps::Gap;
pub(crate) use refusal_cache::{RefusalCache, is_lasting};
use reservation::Reservation;
pub use store::{CasResult, CounterId, CounterStore, Partition, Rank, StoredCounter};
pub use table::{BUCKET_BYTES, Bucket, Buckets, MAX_BUCKETS, SharedData, Table, Unshared};

use crate::account::Account;
use crate::algorithm::{Meter, Pause, Rule, Units, Usage};
use crate::config::Policy;
use crate::decision::{Assessment, Decision, Outcome, PenaltyState, Write};
use crate::matching::Match;
use crate::prelude::*;
use crate::telemetry::{PolicyStat, Stats};
use crate::terms::Terms;
use crate::time::{Millis, Timestamp};

/// A charge younger than this may belong to a request that another worker is about to refund, so
/// its counter stays out of the refusal cache.
const SETTLING_TIME: Millis = Millis(10);

/// Whose counter it is, under one policy.
#[derive(Clone, Copy)]
pub(crate) struct Owner<'a> {
    pub subject: &'a [u8],
    pub partition: Partition,
    /// False if other clients may share the subject, as all unverified addresses do. Such an owner is never blocked.
    pub is_verified: bool,
}

impl Owner<'_> {
    pub fn of<'a>(
        policy: &Policy,
        account: Option<Account>,
        subject: &'a [u8],
        is_verified: bool,
    ) -> Owner<'a> {
        let is_accounts = account.is_some() && policy.counts_accounts();
        let partition = if is_accounts { Partition::Accounts } else { Partition::Anonymous };
        Owner { subject, partition, is_verified }
    }
}

/// Units that were added to a local counter, with what is needed to take them back.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LocalCharge {
    pub counter: Counter,
    pub units: Units,
    /// See [`Meter::mark`].
    mark: Timestamp,
    /// Under `count.distinct`, the entry of the value that the units are for.
    value: Option<CounterId>,
    /// Where its owner's offences are kept, if it can be blocked.
    offences: Option<CounterId>,
    /// Whether it is counted beside a copy, because the limiter may not have it.
    is_open_reservation: bool,
}

/// What a reservation in a batch is for.
#[derive(Clone, Copy)]
struct Reason {
    policy: usize,
    /// What the request costs if it counts.
    cost: Units,
    /// Where its owner's offences are kept, if it can be blocked.
    offences: Option<CounterId>,
    value: Option<CounterId>,
}

pub(crate) struct LocalLimiter<S: CounterStore> {
    counters: Counters<S>,
    /// While not even the cheapest request fits a counter, no worker can change it. A copy of its
    /// usage is then as good as the original. The same goes for a running block.
    refusals: RefusalCache<CounterId, Usage>,
    gap_noted_at: Timestamp,
    // The two lists of the current batch. They are kept between requests, to spare allocations.
    reservations: Vec<Reservation<S::Version>>,
    reasons: Vec<Reason>,
}

/// The counters of one request, which are decided together.
pub(crate) struct Batch<'a, S: CounterStore> {
    limiter: &'a mut LocalLimiter<S>,
    now: Timestamp,
}

impl<S: CounterStore> LocalLimiter<S> {
    pub fn new(store: S) -> LocalLimiter<S> {
        LocalLimiter {
            counters: Counters::new(store),
            refusals: RefusalCache::new(),
            gap_noted_at: Timestamp::default(),
            reservations: Vec::new(),
            reasons: Vec::new(),
        }
    }

    pub fn store(&self) -> &S {
        self.counters.store()
    }

    pub fn take_evictions(&mut self) -> u64 {
        self.counters.take_evictions()
    }

    pub fn counter(&self, policy: &Policy, rule: Rule, owner: Owner) -> Counter {
        let id = self.store().id_of(owner.partition, policy.identity, owner.subject);
        Counter { id, rule, action: policy.action_for(owner.subject) }
    }

    pub fn batch(&mut self, now: Timestamp) -> Batch<'_, S> {
        self.reservations.clear();
        self.reasons.clear();
        Batch { limiter: self, now }
    }

    /// Adds units to a counter, whether they fit or not.
    pub fn charge(
        &mut self,
        counter: Counter,
        units: Units,
        now: Timestamp,
    ) -> Option<LocalCharge> {
        let meter = self.counters.update(&counter, now, |_, meter| Some(meter.charge(units)))?;
        Some(LocalCharge::new(counter, units, meter.mark()))
    }

    /// Takes permits if they are free. Also returns how many are free afterwards.
    pub fn take_permits(
        &mut self,
        counter: Counter,
        units: Units,
        now: Timestamp,
    ) -> Option<(LocalCharge, Units)> {
        let take = |_, meter: Meter| meter.wait(units).is_none().then(|| meter.charge(units));
        let Some(meter) = self.counters.update(&counter, now, take) else {
            // Writing it again dates it from now. Otherwise no permit would lapse until the clock had caught up.
            self.counters.update(&counter, now, |stored, meter| {
                stored.usage.at.is_before_clock_step(now).then_some(meter)
            });
            return None;
        };
        Some((LocalCharge::new(counter, units, meter.mark()), meter.remaining()))
    }

    pub fn used(&self, counter: &Counter, now: Timestamp) -> Units {
        self.meter(counter, now).used()
    }

    fn meter(&self, counter: &Counter, now: Timestamp) -> Meter {
        Meter::read(counter.rule, self.counters.load(counter, now).0.usage, now)
    }

    /// Changes a charge into one of `actual` units.
    pub fn correct(&mut self, charge: LocalCharge, actual: Units, now: Timestamp) {
        self.close_reservation(&charge, now);
        if let Some(value) = charge.value
            && !self.settle_value(&charge, value, actual, now)
        {
            return;
        }
        self.counters.update(&charge.counter, now, |_, meter| {
            Some(match actual.checked_sub(charge.units) {
                Some(more) => meter.charge(more),
                None => meter.refund(charge.units - actual, charge.mark),
            })
        });
    }

    /// Keeps a request's permits from lapsing, if they are due to be renewed.
    pub fn renew_permits(&mut self, charge: &mut LocalCharge, now: Timestamp) {
        let LocalCharge { counter, units, mark, .. } = *charge;
        if now - mark >= counter.rule.renewal_age() || mark.is_before_clock_step(now) {
            let renewed = self
                .counters
                .update(&counter, now, |_, meter| Some(meter.refund(units, mark).charge(units)));
            charge.mark = renewed.map_or(mark, |meter| meter.mark());
        }
    }

    /// Replaces a counter with the limiter's copy of it, unless `is_kept` prefers the one that is stored.
    pub fn overwrite(
        &mut self,
        counter: Counter,
        new: Meter,
        now: Timestamp,
        is_kept: impl Fn(&Self, Usage, Meter) -> bool,
    ) {
        for _ in 0..SWAP_ATTEMPTS {
            let (stored, version) = self.counters.load(&counter, now);
            if is_kept(self, stored.usage, Meter::read(counter.rule, stored.usage, now)) {
                return;
            }
            if self.counters.swap(version, StoredCounter::of(&new, counter.action), now) {
                return;
            }
        }
    }

    fn cache_refusal(&mut self, id: CounterId, usage: Usage, wait: Millis, now: Timestamp) {
        if now - usage.at >= SETTLING_TIME {
            self.refusals.insert(id, usage, now, wait, now);
        }
    }

    fn reserve(
        &self,
        counter: Counter,
        amounts: (Units, Units),
        penalty: PenaltyState,
        now: Timestamp,
    ) -> Reservation<S::Version> {
        // Another worker may just have cleared the counter for an unblock, and an offence that rested on
        // the old copy would block the client again.
        let cached = match penalty {
            PenaltyState::Liable => None,
            _ => self.refusals.get(&counter.id, now),
        };
        Reservation::new(&self.counters, counter, amounts, cached, penalty, now)
    }
}

impl<S: CounterStore> Batch<'_, S> {
    /// See [`LocalLimiter::with_period`].
    pub fn with_period(
        &self,
        rule: Rule,
        policy: &Policy,
        owner: Owner,
        terms: Option<&Terms>,
    ) -> Rule {
        self.limiter.with_period(rule, policy, owner, terms, self.now)
    }

    /// Loads the counter that a request comes under. `policy` is the one that `matched` names.
    pub fn add(&mut self, matched: Match, policy: &Policy, rule: Rule, owner: Owner) {
        self.add_with_value(matched, policy, rule, owner, 0);
    }

    /// The same where the policy may count distinct values. See [`Hit::value`](crate::wire::Hit::value).
    pub fn add_with_value(
        &mut self,
        matched: Match,
        policy: &Policy,
        rule: Rule,
        owner: Owner,
        value: u64,
    ) {
        let Match { policy: index, cost, optional, .. } = matched;
        let (limiter, now) = (&mut *self.limiter, self.now);
        let offences = limiter.offences_of(policy, owner);
        let penalty = match offences.zip(policy.penalty.as_ref()) {
            Some((id, penalty)) => limiter
                .blocked_for(id, penalty, now)
                .map_or(PenaltyState::Liable, PenaltyState::Blocked),
            None => PenaltyState::Immune,
        };
        let mut counter = limiter.counter(policy, rule, owner);
        let value = (value != 0).then(|| limiter.value_id(&counter, value));
        let amounts = if value.is_some_and(|id| limiter.has_value(&counter, id, now)) {
            (0, 0)
        } else {
            (policy.up_front(cost), policy.needed(cost.saturating_sub(optional)))
        };
        let mut pause = Pause::default();
        if policy.obedience.is_some() {
            pause = limiter.pause_of(counter.id, now);
            counter.rule = pause.widen(rule);
        }
        let mut reservation = limiter.reserve(counter, amounts, penalty, now);
        if let Some(left) = pause.refusal(&rule) {
            reservation.turn_away(left);
        }
        // Enforced policies go first, so that tags and shadows are charged only for a request that passes them.
        let place =
            limiter.reservations.partition_point(|other| other.counter().action <= counter.action);
        limiter.reservations.insert(place, reservation);
        limiter.reasons.insert(place, Reason { policy: index, cost, offences, value });
    }

    /// Decides the request and adds each counter's status to `decision`. `keep` gets each charge
    /// that was made, with its policy's position and the request's cost under that policy.
    pub fn commit(
        self,
        policies: &[Policy],
        decision: &mut Decision,
        stats: &mut Stats,
        mut keep: impl FnMut(usize, Units, LocalCharge),
    ) -> Outcome {
        let Batch { limiter, now } = self;
        let mut reservations = core::mem::take(&mut limiter.reservations);
        let reasons = core::mem::take(&mut limiter.reasons);
        let outcome = reservation::commit(&mut limiter.counters, &mut reservations, now);
        for (reservation, reason) in reservations.iter_mut().zip(&reasons) {
            let Some(policy) = policies.get(reason.policy) else { continue };
            let mut assessment = reservation.assessment();
            if assessment.is_exceeded() {
                assessment = follow_up_refusal(limiter, reservation, *reason, policy, stats, now);
            }
            let meter = reservation.meter();
            let mut status =
                assessment.status(reason.policy, meter.rule(), meter.remaining(), meter.reset());
            status.overage = reservation.overage();
            if assessment.write == Write::Charge {
                status.delay = meter.delay(reservation.units());
                let mut charge = LocalCharge::of(reservation);
                // Another worker may have been charged for the same new value at the same moment.
                if let Some(id) = reason.value.filter(|_| charge.units > 0)
                    && !limiter.add_value(&charge.counter, id, now)
                {
                    limiter.correct(charge, 0, now);
                    charge.units = 0;
                }
                if policy.reserves_at_limiter() && charge.units > 0 {
                    limiter.open_reservation(&mut charge, now);
                }
                let Reason { policy, cost, offences, value } = *reason;
                keep(policy, cost, LocalCharge { value, offences, ..charge });
            }
            decision.add(status);
        }
        (limiter.reservations, limiter.reasons) = (reservations, reasons);
        outcome
    }
}

impl LocalCharge {
    /// Units that a counter has, also if it is a copy that has them from the limiter's count.
    pub fn new(counter: Counter, units: Units, mark: Timestamp) -> LocalCharge {
        LocalCharge {
            counter,
            units,
            mark,
            value: None,
            offences: None,
            is_open_reservation: false,
        }
    }

    pub fn is_for_value(&self) -> bool {
        self.value.is_some()
    }

    pub fn has_window_ended(&self, now: Timestamp) -> bool {
        now >= self.counter.rule.window.around(self.mark).end
    }

    fn of<V>(reservation: &Reservation<V>) -> LocalCharge {
        LocalCharge::new(reservation.counter(), reservation.units(), reservation.meter().mark())
    }
}

/// Starts the block that an offence earns, and remembers the refusal. Returns the assessment with that block in it.
fn follow_up_refusal<S: CounterStore>(
    limiter: &mut LocalLimiter<S>,
    reservation: &mut Reservation<S::Version>,
    reason: Reason,
    policy: &Policy,
    stats: &mut Stats,
    now: Timestamp,
) -> Assessment {
    let mut assessment = reservation.assessment();
    if let (Write::Offence, Some(id), Some(penalty)) =
        (assessment.write, reason.offences, &policy.penalty)
    {
        // Another worker may have just started the block.
        let is_new = limiter.update_offences(id, penalty, now, |_, offences| {
            offences.blocked_for.is_none().then(|| penalty.offend(offences))
        });
        stats.add_for_policy(reason.policy, PolicyStat::Blocks, is_new.into());
        if let Some(left) = limiter.blocked_for(id, penalty, now) {
            assessment.penalty = PenaltyState::Blocked(left);
        }
    }
    let blocked_for = match assessment.penalty {
        PenaltyState::Blocked(left) => Some(left),
        PenaltyState::Immune | PenaltyState::Liable => None,
    };
    // Where a refund can make room, the copy must not outlast the block, or it could start the next.
    let full_for = reservation
        .meter()
        .wait(policy.needed(policy.cost.cheapest()))
        .filter(|_| is_lasting(policy, false));
    if let Some(usage) = reservation.mark_refused(&mut limiter.counters, now)
        && let Some(wait) = full_for.max(blocked_for)
    {
        limiter.cache_refusal(reservation.counter().id, usage, wait, now);
    }
    assessment
}
