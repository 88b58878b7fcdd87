//! Charges several counters, all or none, with nothing but compare-and-swap.
//!
//! A race may briefly refuse too much. It never admits too much.

use super::counters::{Counter, Counters, SWAP_ATTEMPTS};
use super::store::{CounterStore, Rank, StoredCounter};
use crate::algorithm::{Meter, Overage, Units, Usage};
use crate::decision::{self, Assessment, Outcome, PenaltyState, Write};
use crate::time::{Millis, Timestamp};

/// What a request that lost every swap is told to wait.
const CONTENDED_WAIT: Millis = Millis::SECOND;

/// What one request wants of one counter, and how far it has got.
pub struct Reservation<V> {
    counter: Counter,
    /// What is charged now.
    units: Units,
    /// What has to fit. It differs from `units` when the real cost comes later.
    needed: Units,
    /// The counter as last loaded or written.
    meter: Meter,
    assessment: Assessment,
    /// `None` if the usage came from the refusal cache, or the counter has been written since.
    loaded: Option<(StoredCounter, V)>,
    is_charged: bool,
}

impl<V> AsMut<Assessment> for Reservation<V> {
    fn as_mut(&mut self) -> &mut Assessment {
        &mut self.assessment
    }
}

impl<V> Reservation<V> {
    /// With `cached` usage, the store is not read.
    pub fn new<S: CounterStore<Version = V>>(
        counters: &Counters<S>,
        counter: Counter,
        (units, needed): (Units, Units),
        cached: Option<Usage>,
        penalty: PenaltyState,
        now: Timestamp,
    ) -> Reservation<V> {
        let loaded = cached.is_none().then(|| counters.load(&counter, now));
        let usage = loaded.as_ref().map_or(cached.unwrap_or_default(), |(stored, _)| stored.usage);
        let meter = Meter::read(counter.rule, usage, now);
        let assessment = Assessment::new(counter.action, meter.wait(needed), penalty);
        Reservation { counter, units, needed, meter, assessment, loaded, is_charged: false }
    }

    /// Refuses the request for at least `wait`, whatever the counter holds. That is no offence.
    pub fn turn_away(&mut self, wait: Millis) {
        self.assessment = self.assessment.paused(wait);
    }

    pub fn counter(&self) -> Counter {
        self.counter
    }

    pub fn units(&self) -> Units {
        self.units
    }

    pub fn meter(&self) -> &Meter {
        &self.meter
    }

    pub fn overage(&self) -> Overage {
        let rule = self.meter.rule();
        if rule.overage == 0 {
            return Overage::default();
        }
        let after = self.meter.used();
        let before = if self.is_charged { after.saturating_sub(self.units) } else { after };
        Overage::of(rule, before, after, self.needed)
    }

    pub fn assessment(&self) -> Assessment {
        self.assessment
    }

    /// Protects a counter that refused a request from eviction by a spray of other clients. The
    /// time of its last charge stays, unless the clock was set back. Returns the usage that the
    /// store is then known to hold.
    pub fn mark_refused<S: CounterStore<Version = V>>(
        &mut self,
        counters: &mut Counters<S>,
        now: Timestamp,
    ) -> Option<Usage> {
        let (stored, version) = self.loaded.take()?;
        let rank = if self.counter.rule.holds_permits() { Rank::HELD } else { Rank::REFUSED };
        let usage = if stored.usage.at.is_before_clock_step(now) {
            self.meter.usage()
        } else {
            stored.usage
        };
        let marked = StoredCounter {
            usage,
            expiry: self.meter.expiry(),
            rank: rank.under(self.counter.action),
        };
        let needs_write =
            usage.amount > 0 && (marked.usage, marked.rank) != (stored.usage, stored.rank);
        if needs_write && !counters.swap(version, marked, now) {
            return None;
        }
        Some(stored.usage)
    }

    /// Returns false if the counter turns out to have no room, which its assessment then says.
    fn charge<S: CounterStore<Version = V>>(
        &mut self,
        counters: &mut Counters<S>,
        now: Timestamp,
    ) -> bool {
        for _ in 0..SWAP_ATTEMPTS {
            let charged = self.meter.charge(self.units);
            let new = StoredCounter::of(&charged, self.counter.action);
            if self.loaded.take().is_some_and(|(_, version)| counters.swap(version, new, now)) {
                (self.meter, self.is_charged) = (charged, true);
                self.assessment.write = Write::Charge;
                return true;
            }
            let amounts = (self.units, self.needed);
            *self = Reservation::new(
                counters,
                self.counter,
                amounts,
                None,
                self.assessment.penalty,
                now,
            );
            if self.assessment.wait.is_some() {
                return false;
            }
        }
        // Losing every swap is no offence, and says nothing that is worth remembering.
        self.assessment =
            Assessment::new(self.counter.action, Some(CONTENDED_WAIT), PenaltyState::Immune);
        self.loaded = None;
        false
    }

    fn refund<S: CounterStore<Version = V>>(&mut self, counters: &mut Counters<S>, now: Timestamp) {
        let mark = self.meter.mark();
        let refunded =
            counters.update(&self.counter, now, |_, meter| Some(meter.refund(self.units, mark)));
        (self.meter, self.is_charged) = (refunded.unwrap_or(self.meter), false);
    }
}

/// Makes the charges that [`decision::decide`] calls for. If another worker has meanwhile filled one
/// of the counters, the request is decided again, and charges that no longer hold are refunded.
pub fn commit<S: CounterStore>(
    counters: &mut Counters<S>,
    reservations: &mut [Reservation<S::Version>],
    now: Timestamp,
) -> Outcome {
    // A counter that has once had no room is never tried again, so this ends.
    'decide: loop {
        let outcome = decision::decide(reservations);
        for reservation in reservations.iter_mut().filter(|reservation| reservation.units > 0) {
            let is_wanted = reservation.assessment.write == Write::Charge;
            if !is_wanted && reservation.is_charged {
                reservation.refund(counters, now);
            } else if is_wanted && !reservation.is_charged && !reservation.charge(counters, now) {
                continue 'decide;
            }
        }
        return outcome;
    }
}
