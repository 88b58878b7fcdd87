//! Copies the limiter's counts into the proxy's store, which is where `on_failure: local` and
//! `sync_every` start from.
//!
//! A count raises a copy. It lowers one only if the copy is unlikely to know more, as it does
//! from a later response, from usage that has not been sent, or from a reservation that is still open.

use crate::algorithm::{Algorithm, Meter, Rule, Units, Usage};
use crate::config::{Policy, Settlement};
use crate::local::{Counter, CounterId, CounterStore, LocalCharge, LocalLimiter};
use crate::recent::Recent;
use crate::time::{Millis, TICK, Timestamp};
use crate::wire::{CounterResult, Receipt};

/// A fixed window's copy is not written while it lags by less than one part in so many of what remains.
const LAG_PARTS: Units = 10_000;
const REMEMBERED_COUNTS: usize = 7_168;
/// How long a request under `sync_every` is taken to keep a reservation, which only the copy has.
const LONGEST_RESERVATION: Millis = Millis::MINUTE.times(10);
/// A pause is copied for no longer than this at a time, because no response can end the copy early.
const LONGEST_COPIED_PAUSE: Millis = Millis::SECOND.times(5);

pub struct Copies {
    /// What the limiter last told this worker of each synced counter.
    last_told: Recent<CounterId, Usage>,
}

/// One counter's result, from a call that left at `sent_at`.
#[derive(Clone, Copy)]
pub struct Told<'a> {
    pub policy: &'a Policy,
    pub result: &'a CounterResult,
    pub cost: Units,
    /// The charge and the units that the call has refunded, if it has.
    pub refund: Option<(Receipt, Units)>,
    pub sent_at: Timestamp,
    /// Whether it took so long that requests have been decided without it.
    pub is_late: bool,
}

impl Told<'_> {
    /// What is left of the counter's pause. The wire does not name one, but nothing else makes the
    /// limiter refuse a client that has room and is not blocked.
    fn pause(&self, rule: Rule, now: Timestamp) -> Option<Millis> {
        let Told { policy, result, cost, sent_at, .. } = *self;
        let wait = result.status.wait.filter(|_| policy.obedience.is_some())?;
        let count = Meter::read(rule, Usage { at: sent_at, amount: result.amount? }, sent_at);
        let has_room = count.wait(policy.needed(cost)).is_none();
        let is_paused = has_room && result.status.blocked_for.is_none() && !rule.queues();
        is_paused.then(|| wait - (now - sent_at))
    }
}

impl Copies {
    pub fn new() -> Copies {
        Copies { last_told: Recent::new(REMEMBERED_COUNTS) }
    }

    pub fn update(
        &mut self,
        local: &mut LocalLimiter<impl CounterStore>,
        counter: Counter,
        told: Told,
        now: Timestamp,
    ) {
        let (Told { result, sent_at, .. }, rule) = (told, counter.rule);
        if let Some(left) = told.pause(rule, now).filter(|_| told.is_late) {
            local.pause(counter, left.min(LONGEST_COPIED_PAUSE), now);
        }
        let count = match result.amount {
            Some(amount) => Meter::read(rule, Usage { at: sent_at, amount }, now),
            None => Meter::read(rule, Usage::default(), now)
                .charge(rule.capacity().saturating_sub(result.status.remaining))
                .charge(result.status.overage.used),
        };
        let has_fallen = told.policy.syncs() && self.has_fallen(counter, count, now);
        // A synced copy has usage that the count lacks, so a refund takes only its own units off it.
        if let Some((receipt, units)) = told.refund.filter(|_| told.policy.syncs()) {
            let has_reached_counter = result.receipt.is_some();
            if has_reached_counter {
                local.correct(LocalCharge::new(counter, units, receipt.at), 0, now);
            }
            return;
        }
        let count = if told.policy.reserves_at_limiter() {
            local.count_or_open_reservations(counter, count, now)
        } else {
            count
        };
        let knows_more_from = match told.policy.sync_every {
            // A copy that was written in the millisecond in which a refund left is older than the refund.
            _ if told.refund.is_some() => Some(sent_at + Millis(1)),
            None => Some(sent_at),
            Some(_) if has_fallen => None,
            Some(_) if told.policy.settlement == Settlement::OnResponse => {
                Some(sent_at - LONGEST_RESERVATION)
            }
            // Other workers may have charged the copy this long ago, and not have been heard yet.
            Some(interval) => Some(sent_at - interval - (now - sent_at) - TICK),
        };
        // Any other counter drains from the time of its last write, so that time has to be right.
        let may_lag = rule.algorithm == Algorithm::FixedWindow && result.status.wait.is_none();
        local.overwrite(counter, count, now, |local, stored, current| {
            let may_know_more = knows_more_from.is_some_and(|from| stored.at >= from);
            match count.used().checked_sub(current.used()) {
                Some(0) if may_know_more => true,
                Some(lag) => may_lag && lag < count.remaining() / LAG_PARTS,
                // Looking for a gap takes calls into the host, so that comes last.
                None => {
                    may_know_more || (!told.policy.syncs() && local.may_be_ahead(counter.id, now))
                }
            }
        });
    }

    /// Whether a fixed window's count is under half of the last one, as after a reset. Responses that
    /// overtake each other differ by less. Any other algorithm forgets a wrong count by itself.
    fn has_fallen(&mut self, counter: Counter, count: Meter, now: Timestamp) -> bool {
        if counter.rule.algorithm != Algorithm::FixedWindow {
            return false;
        }
        let last = self.last_told.get(&counter.id).copied().unwrap_or_default();
        self.last_told.insert(counter.id, count.usage());
        count.used() < Meter::read(counter.rule, last, now).used() / 2
    }
}
