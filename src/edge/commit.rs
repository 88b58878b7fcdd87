//! Charges several counters, all or none, with nothing but compare-and-swap.
//!
//! A race may briefly refuse too much. It never admits too much.

use super::Counter;
use crate::table::{ATTEMPTS, Conflict, CounterId, Entry, SharedData, Table};
use crate::{Meter, Span, Time, Units, Usage};

/// What a request that lost every swap is told to wait.
const CONTENDED: Span = Span::SECOND;

/// What one request asks of one counter.
pub struct Claim {
    pub id: CounterId,
    is_shadow: bool,
    pub cost: Units,
    /// What has to fit, which can be more than the cost.
    needed: Units,
    /// The counter as last read or written.
    pub meter: Meter,
    /// Set if the counter refuses.
    pub wait: Option<Span>,
    /// `None` if the counter was recalled rather than read, or has been written since.
    entry: Option<Entry>,
}

impl Claim {
    #[inline(always)]
    pub fn recalled(
        counter: Counter,
        cost: Units,
        needed: Units,
        usage: Usage,
        now: Time,
    ) -> Claim {
        let meter = Meter::read(counter.rule, usage, now);
        Claim {
            id: counter.id,
            is_shadow: counter.is_shadow,
            cost,
            needed,
            meter,
            wait: meter.wait(needed),
            entry: None,
        }
    }

    pub fn counter(&self) -> Counter {
        Counter { id: self.id, rule: *self.meter.rule(), is_shadow: self.is_shadow }
    }

    /// What was read from the table, if the claim is still as it was read.
    pub fn stored(&self) -> Option<Usage> {
        self.entry.as_ref().map(|entry| entry.usage)
    }
}

/// The table at one instant.
pub struct Counters<'a, S> {
    table: &'a Table,
    shared: &'a S,
    now: Time,
    /// Live counters that made room for others.
    pub evictions: u64,
}

impl<'a, S: SharedData> Counters<'a, S> {
    pub fn new(table: &'a Table, shared: &'a S, now: Time) -> Counters<'a, S> {
        Counters { table, shared, now, evictions: 0 }
    }

    #[inline(always)]
    pub fn read(&self, counter: Counter, cost: Units, needed: Units) -> Claim {
        let entry = self.table.read(self.shared, counter.id, &counter.rule, self.now);
        let claim = Claim::recalled(counter, cost, needed, entry.usage, self.now);
        Claim { entry: Some(entry), ..claim }
    }

    /// Charges every claim and returns true, or leaves none charged and at least one with a wait.
    #[inline(always)]
    pub fn commit<T: AsMut<Claim>>(&mut self, claims: &mut [T]) -> bool {
        if claims.iter_mut().any(|claim| claim.as_mut().wait.is_some()) {
            return false;
        }
        let Some(refused) = claims.iter_mut().position(|claim| !self.charge(claim.as_mut())) else {
            return true;
        };
        for claim in claims.iter_mut().take(refused).map(T::as_mut) {
            let (cost, spent_at) = (claim.cost, claim.meter.usage().at);
            let refunded =
                self.update(claim.counter(), &|_, meter| Some(meter.refund(cost, spent_at)));
            claim.meter = refunded.unwrap_or(claim.meter);
        }
        false
    }

    /// Changes a counter whatever its limit says. `None` if it was left as it is.
    #[inline(never)]
    pub fn update(
        &mut self,
        counter: Counter,
        change: &dyn Fn(Usage, Meter) -> Option<Meter>,
    ) -> Option<Meter> {
        for _ in 0..ATTEMPTS {
            let entry = self.table.read(self.shared, counter.id, &counter.rule, self.now);
            let meter = change(entry.usage, Meter::read(counter.rule, entry.usage, self.now))?;
            if self.count(entry.write(self.shared, &meter, counter.is_shadow, self.now)) {
                return Some(meter);
            }
        }
        None
    }

    /// Protects a refusing counter from eviction. Returns whether that is done.
    #[cold]
    pub fn mark_refused(&mut self, claim: &mut Claim) -> bool {
        claim.entry.take().is_some_and(|entry| {
            self.count(entry.mark_refused(self.shared, &claim.meter, claim.is_shadow, self.now))
        })
    }

    #[inline(always)]
    fn charge(&mut self, claim: &mut Claim) -> bool {
        if claim.cost == 0 {
            return true;
        }
        for _ in 0..ATTEMPTS {
            let charged = claim.meter.charge(claim.cost);
            let written = claim
                .entry
                .take()
                .map(|entry| entry.write(self.shared, &charged, claim.is_shadow, self.now));
            if written.is_some_and(|written| self.count(written)) {
                claim.meter = charged;
                return true;
            }
            self.read_again(claim);
            if claim.wait.is_some() {
                return false;
            }
        }
        (claim.wait, claim.entry) = (Some(CONTENDED), None);
        false
    }

    #[cold]
    fn read_again(&self, claim: &mut Claim) {
        *claim = self.read(claim.counter(), claim.cost, claim.needed);
    }

    fn count(&mut self, written: Result<bool, Conflict>) -> bool {
        written.inspect(|&evicted| self.evictions += u64::from(evicted)).is_ok()
    }
}
