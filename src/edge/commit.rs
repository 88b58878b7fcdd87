//! Charges several counters, all or none, with nothing but compare-and-swap.
//!
//! A race may briefly refuse too much. It never admits too much.

use crate::table::{ATTEMPTS, Conflict, CounterId, Entry, SharedData, Table};
use crate::{Meter, Rule, Span, Time, Units, Usage};

/// What a request that lost every swap is told to wait.
const CONTENDED: Span = Span::SECOND;

/// What one request asks of one counter.
pub struct Claim {
    pub id: CounterId,
    pub cost: Units,
    /// The counter as last read or written.
    pub meter: Meter,
    /// Set if the counter refuses.
    pub wait: Option<Span>,
    /// `None` if the counter was recalled rather than read, or has been written since.
    entry: Option<Entry>,
}

impl Claim {
    #[inline(always)]
    pub fn recalled(id: CounterId, rule: Rule, cost: Units, usage: Usage, now: Time) -> Claim {
        let meter = Meter::read(rule, usage, now);
        Claim { id, cost, meter, wait: meter.wait(cost), entry: None }
    }

    /// What was read from the table, if the claim is still as it was read.
    pub fn stored(&self) -> Option<Usage> {
        self.entry.as_ref().map(|entry| entry.usage)
    }
}

/// The table at one instant.
pub struct Counters<'a, S> {
    pub table: &'a Table,
    pub shared: &'a S,
    pub now: Time,
    /// Live counters that made room for others.
    pub evictions: u64,
}

impl<S: SharedData> Counters<'_, S> {
    #[inline(always)]
    pub fn read(&self, id: CounterId, rule: Rule, cost: Units) -> Claim {
        let entry = self.table.read(self.shared, id, &rule, self.now);
        let claim = Claim::recalled(id, rule, cost, entry.usage, self.now);
        Claim { entry: Some(entry), ..claim }
    }

    /// Charges every claim and returns true, or leaves none charged and at least one with a wait.
    #[inline]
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
                self.update(claim.id, *claim.meter.rule(), |meter| meter.refund(cost, spent_at));
            claim.meter = refunded.unwrap_or(claim.meter);
        }
        false
    }

    /// Changes a counter whatever its limit says. `None` if every swap was lost.
    #[cold]
    pub fn update(
        &mut self,
        id: CounterId,
        rule: Rule,
        change: impl Fn(Meter) -> Meter,
    ) -> Option<Meter> {
        (0..ATTEMPTS).find_map(|_| {
            let Claim { meter, entry, .. } = self.read(id, rule, 0);
            let meter = change(meter);
            self.count(entry?.write(self.shared, &meter, self.now)).then_some(meter)
        })
    }

    /// Protects a refusing counter from eviction. Returns whether that is done.
    #[cold]
    pub fn mark_refused(&mut self, claim: &mut Claim) -> bool {
        claim.entry.take().is_some_and(|entry| {
            self.count(entry.mark_refused(self.shared, &claim.meter, self.now))
        })
    }

    #[inline]
    fn charge(&mut self, claim: &mut Claim) -> bool {
        if claim.cost == 0 {
            return true;
        }
        for _ in 0..ATTEMPTS {
            let charged = claim.meter.charge(claim.cost);
            let written =
                claim.entry.take().map(|entry| entry.write(self.shared, &charged, self.now));
            if written.is_some_and(|written| self.count(written)) {
                claim.meter = charged;
                return true;
            }
            *claim = self.read(claim.id, *claim.meter.rule(), claim.cost);
            if claim.wait.is_some() {
                return false;
            }
        }
        (claim.wait, claim.entry) = (Some(CONTENDED), None);
        false
    }

    fn count(&mut self, written: Result<bool, Conflict>) -> bool {
        written.inspect(|&evicted| self.evictions += u64::from(evicted)).is_ok()
    }
}
