//! What the workers of a proxy tell each other so that they share one counter's permits fairly.
//!
//! This is start-time fair queueing. Each tenant has a *tag*: the time for which it has held permits,
//! divided by its weight. The waiting tenant with the lowest tag goes next. Each priority has a clock
//! that follows the tags being served, and a tenant that has been away starts near that clock, so idle
//! time earns no credit. Tags move only while permits are short.

use super::permit::Ticket;
use crate::algorithm::Usage;
use crate::local::{CounterId, CounterStore, LocalLimiter, Rank, StoredCounter};
use crate::time::{Millis, Timestamp};

/// A tag counts this many steps for each millisecond, so that the greatest weight still moves it.
const STEPS_PER_MILLISECOND: f32 = 1_024.0;
/// A tenant that has had no permit for this long starts afresh.
const TAG_LASTS: Millis = Millis::MINUTE;
/// A claim is dropped this soon unless its worker repeats it, so a worker that dies holds up nobody.
const CLAIM_LASTS: Millis = Millis(20);
const TAG_BITS: u32 = 48;
const WORKER_BITS: u32 = 10;

/// How strongly a tenant is owed the next permit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Claim {
    pub priority: u64,
    pub tag: u64,
}

/// What a tenant's tag was moved by for a permit, before it was known how long that would be held.
#[derive(Clone, Copy, Debug)]
pub(super) struct Advance {
    tag: CounterId,
    estimate: Millis,
    /// The tag's steps for each millisecond.
    pace: f32,
}

/// The shared entries of one counter, at one instant.
pub(super) struct Shares<'a, S: CounterStore> {
    pub local: &'a mut LocalLimiter<S>,
    pub counter: CounterId,
    /// A random number that tells this worker from the others.
    pub worker: u64,
    pub now: Timestamp,
}

impl Claim {
    /// Workers share only the low bits of a tag, so tags are compared as points on a circle.
    pub fn is_behind(self, other: Claim) -> bool {
        let lead = (self.tag.wrapping_sub(other.tag) << (u64::BITS - TAG_BITS)).cast_signed();
        self.priority > other.priority || (self.priority == other.priority && lead > 0)
    }

    /// The same by more than half of a newcomer's `head_start`.
    pub fn is_well_behind(self, other: Claim, head_start: Millis) -> bool {
        self.is_behind(Claim { tag: other.tag.saturating_add(steps(head_start, 0.5)), ..other })
    }
}

impl Advance {
    /// Makes the tag count the time for which the permit was really held.
    pub fn correct(
        self,
        held_for: Millis,
        local: &mut LocalLimiter<impl CounterStore>,
        now: Timestamp,
    ) {
        let error = ((held_for.0.max(1) as f32 - self.estimate.0 as f32) * self.pace) as i64;
        if error != 0 {
            local.update_entry(self.tag, now, |tag| {
                (tag.amount > 0)
                    .then(|| entry(tag.amount.saturating_add_signed(error), TAG_LASTS, now))
            });
        }
    }
}

impl<S: CounterStore> Shares<'_, S> {
    /// The tag with which a tenant starts to wait. One that has been away gets `head_start` on the clock,
    /// so that a light user goes ahead of those with a backlog.
    pub fn starting_tag(&self, ticket: &Ticket, head_start: Millis) -> u64 {
        let clock = self.local.entry(self.clock_id(ticket), self.now).amount;
        self.tag(ticket).max(clock.saturating_sub(steps(head_start, 1.0)))
    }

    pub fn tag(&self, ticket: &Ticket) -> u64 {
        self.local.entry(self.tag_id(ticket), self.now).amount
    }

    /// Moves the tag of a tenant that has been given a permit at `tag`, and returns its next one.
    /// `rivals` is the weight of all the tenants that wait with it.
    pub fn advance(
        &mut self,
        ticket: &Ticket,
        tag: u64,
        estimate: Millis,
        rivals: f32,
    ) -> (u64, Advance) {
        let (id, now) = (self.tag_id(ticket), self.now);
        let share = ticket.cost as f32 / ticket.weight;
        let is_newcomer = self.tag(ticket) < tag.max(1);
        let next = |stored: u64| stored.max(tag).saturating_add(steps(estimate, share));
        self.local.update_entry(id, now, |stored| Some(entry(next(stored.amount), TAG_LASTS, now)));
        // If only newcomers were served the clock would stand still, and nobody else would get a turn.
        let tick = if is_newcomer { steps(estimate, ticket.cost as f32 / rivals) } else { 0 };
        self.local.update_entry(self.clock_id(ticket), now, |clock| {
            let moved = entry(clock.amount.max(tag).saturating_add(tick), TAG_LASTS.times(60), now);
            Some(StoredCounter { rank: Rank::HELD, ..moved })
        });
        (next(0), Advance { tag: id, estimate, pace: share * STEPS_PER_MILLISECOND })
    }

    /// The best claim that another worker has waiting, as far as it is known.
    pub fn rival_claim(&self) -> Option<Claim> {
        let (claim, worker) = unpack(self.local.entry(self.front_id(), self.now), self.now)?;
        (worker != self.own_number()).then_some(claim)
    }

    /// Tells other workers of this worker's best claim, unless theirs is better. `None` withdraws it.
    pub fn post(&mut self, claim: Option<Claim>) {
        let (id, now, own_number) = (self.front_id(), self.now, self.own_number());
        let amount = claim.map_or(0, |claim| pack(claim, own_number));
        self.local.update_entry(id, now, |stored| {
            let is_kept = match unpack(stored, now) {
                None => claim.is_none(),
                Some((front, worker)) if worker != own_number => {
                    claim.is_none_or(|claim| !front.is_behind(claim))
                }
                Some(_) => {
                    stored.amount == amount && stored.at.is_within(Millis(CLAIM_LASTS.0 / 4), now)
                }
            };
            (!is_kept)
                .then(|| StoredCounter { rank: Rank::HELD, ..entry(amount, CLAIM_LASTS, now) })
        });
    }

    /// The claim of the last request that was turned away without waiting, if there was one lately.
    pub fn last_shed(&self) -> Option<Claim> {
        let stored = self.local.entry(self.local.beside(self.counter, b"shed", 0), self.now);
        unpack(stored, self.now).map(|(claim, _)| claim)
    }

    pub fn note_shed(&mut self, claim: Claim, lasts: Millis) {
        let (id, now) = (self.local.beside(self.counter, b"shed", 0), self.now);
        self.local.update_entry(id, now, |_| Some(entry(pack(claim, 1), lasts, now)));
    }

    /// It is never 0, so neither is a packed claim.
    fn own_number(&self) -> u64 {
        self.worker % ((1 << WORKER_BITS) - 1) + 1
    }

    fn front_id(&self) -> CounterId {
        self.local.beside(self.counter, b"front", 0)
    }

    fn tag_id(&self, ticket: &Ticket) -> CounterId {
        self.local.beside(self.counter, b"tag", ticket.tenant)
    }

    fn clock_id(&self, ticket: &Ticket) -> CounterId {
        self.local.beside(self.counter, b"clock", ticket.priority)
    }
}

fn steps(time: Millis, share: f32) -> u64 {
    ((time.0 as f32 * share * STEPS_PER_MILLISECOND) as u64).max(1)
}

fn entry(amount: u64, lasts: Millis, now: Timestamp) -> StoredCounter {
    StoredCounter { usage: Usage { at: now, amount }, expiry: now + lasts, rank: Rank::default() }
}

fn pack(claim: Claim, worker: u64) -> u64 {
    (claim.priority << WORKER_BITS | worker) << TAG_BITS | claim.tag & ((1 << TAG_BITS) - 1)
}

/// A claim, and the number of the worker that has it.
fn unpack(stored: Usage, now: Timestamp) -> Option<(Claim, u64)> {
    let head = stored.amount >> TAG_BITS;
    let claim = Claim { priority: head >> WORKER_BITS, tag: stored.amount & ((1 << TAG_BITS) - 1) };
    let is_live = stored.amount > 0 && !stored.at.is_before_clock_step(now);
    is_live.then_some((claim, head & ((1 << WORKER_BITS) - 1)))
}
