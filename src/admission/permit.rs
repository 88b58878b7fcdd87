//! A request's wish for permits from a fair queue, and the permits once it has them.

use super::adaptive::{Origin, OriginResult};
use super::shares::Advance;
use crate::algorithm::Units;
use crate::config::Action;
use crate::local::{Counter, CounterStore, LocalCharge, LocalLimiter};
use crate::time::{Millis, Timestamp};

/// A request that is still being sent after this long gives its permit back until it has ended.
pub(super) const UPLOAD_GRACE: Millis = Millis(50);
/// A client that leaves after this long, or after twice the usual time, has timed out.
const PATIENCE: Millis = Millis(500);
/// A request that has been at the origin for this long, and for many times the usual, is taken to be a
/// long poll. It gives its permit back, or a few of them could shut out all other requests.
const LONG_POLL: Millis = Millis(3_000);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    pub policy: usize,
    /// Under an adaptive limit, its rule has the ceiling.
    pub counter: Counter,
    pub cost: Units,
    pub is_adaptive: bool,
    pub obeys_pauses: bool,
    pub max_wait: Option<Millis>,
    /// A hash of who the caller is, of its priority and of its weight.
    pub tenant: u64,
    pub priority: u64,
    pub weight: f32,
}

/// How far a request under an adaptive limit has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Trip {
    Granted,
    /// Its headers went to the origin at this time, and its body has not ended.
    Uploading(Timestamp),
    /// The origin has had all of it since this time.
    AtOrigin(Timestamp),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Permit {
    ticket: Ticket,
    /// `None` while it is given back, and for a request that a shadow would have shed.
    charge: Option<LocalCharge>,
    granted_at: Timestamp,
    advance: Option<Advance>,
    trip: Trip,
}

impl Ticket {
    pub(super) fn is_enforced(&self) -> bool {
        self.counter.action == Action::Refuse
    }

    /// Its counter with another limit, if that is lower.
    pub(super) fn counter_within(&self, limit: Units) -> Counter {
        let mut counter = self.counter;
        counter.rule.limit = counter.rule.limit.min(limit);
        counter
    }
}

impl Permit {
    pub(super) fn new(
        ticket: Ticket,
        charge: Option<LocalCharge>,
        advance: Option<Advance>,
        now: Timestamp,
    ) -> Permit {
        Permit { ticket, charge, granted_at: now, advance, trip: Trip::Granted }
    }

    pub fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    /// Call this when the request goes on to the origin, and again when its body ends. Returns when it
    /// should be [reviewed](Permit::review).
    pub(super) fn send(
        &mut self,
        is_whole: bool,
        origin: &mut Origin,
        local: &mut LocalLimiter<impl CounterStore>,
        now: Timestamp,
    ) -> Option<Millis> {
        match self.trip {
            Trip::Granted if !is_whole => {
                self.trip = Trip::Uploading(now);
                return Some(UPLOAD_GRACE);
            }
            // It is too late to refuse the request, so it takes a permit whether one is free or not.
            Trip::Uploading(_) if self.charge.is_none() && self.ticket.is_enforced() => {
                (self.charge, self.granted_at) =
                    (local.charge(self.ticket.counter, self.ticket.cost, now), now);
            }
            Trip::Granted | Trip::Uploading(_) => {}
            Trip::AtOrigin(_) => return None,
        }
        self.trip = Trip::AtOrigin(now);
        origin.start_request(now);
        self.imagined_time(origin).filter(|_| self.charge.is_some())
    }

    /// Gives the permit back early if the request no longer stands for work at the origin.
    pub(super) fn review(
        &mut self,
        origin: &Origin,
        local: &mut LocalLimiter<impl CounterStore>,
        now: Timestamp,
    ) {
        let (since, longest) = match self.trip {
            Trip::Granted => return,
            Trip::Uploading(since) => (since, UPLOAD_GRACE),
            Trip::AtOrigin(since) => {
                let long_poll = LONG_POLL.max(origin.limit().turnover().times(16));
                (since, self.imagined_time(origin).unwrap_or(long_poll))
            }
        };
        if !since.is_within(longest, now) {
            self.give_back(local, now);
        }
    }

    /// In shadow the origin's queue grows. A permit then ends when it would have under the limit.
    fn imagined_time(&self, origin: &Origin) -> Option<Millis> {
        let is_imagined = !self.ticket.is_enforced() && origin.limit().is_overloaded();
        is_imagined.then(|| Millis(origin.limit().baseline().0 * 7 / 4 + 1))
    }

    pub fn renew(&mut self, local: &mut LocalLimiter<impl CounterStore>, now: Timestamp) {
        if let Some(charge) = &mut self.charge {
            local.renew_permits(charge, now);
        }
    }

    /// Tells the origin's measure how the request has ended. `None` is for a client that has left.
    pub(super) fn report(&self, result: Option<OriginResult>, origin: &mut Origin, now: Timestamp) {
        let Trip::AtOrigin(since) = self.trip else { return };
        // A client that leaves at once says nothing of the origin, and must not be able to lower its limit.
        let has_timed_out =
            now - since >= PATIENCE.min(origin.limit().baseline().times(2).max(UPLOAD_GRACE));
        origin.end_request(
            result.or(has_timed_out.then_some(OriginResult::TimedOut)),
            now - since,
            now,
        );
    }

    /// Returns how long it was held, if it still was.
    pub(super) fn give_back(
        &mut self,
        local: &mut LocalLimiter<impl CounterStore>,
        now: Timestamp,
    ) -> Option<Millis> {
        local.correct(self.charge.take()?, 0, now);
        let held_for = (now - self.granted_at).min(Millis::HOUR);
        if let Some(advance) = self.advance.take() {
            advance.correct(held_for, local, now);
        }
        Some(held_for)
    }
}
