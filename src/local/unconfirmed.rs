//! Counts the reservations that a proxy has made in a copy of a central counter, for requests that
//! are still in flight.
//!
//! The limiter's count may lack them until those requests end. If that count could replace the copy,
//! a client that holds its requests open would get its whole limit again after each response.

use super::{Counter, CounterStore, LocalCharge, LocalLimiter};
use crate::algorithm::Meter;
use crate::time::Timestamp;

impl<S: CounterStore> LocalLimiter<S> {
    pub(super) fn add_unconfirmed(&mut self, charge: &mut LocalCharge, now: Timestamp) {
        charge.is_unconfirmed =
            self.charge(self.unconfirmed_of(charge.counter), charge.units, now).is_some();
    }

    pub(super) fn end_unconfirmed(&mut self, charge: &LocalCharge, now: Timestamp) {
        if charge.is_unconfirmed {
            let counter = self.unconfirmed_of(charge.counter);
            self.correct(LocalCharge::new(counter, charge.units, charge.mark), 0, now);
        }
    }

    /// The limiter's count of a copy, or the copy's open reservations if they are more.
    pub fn at_least_unconfirmed(&self, copy: Counter, count: Meter, now: Timestamp) -> Meter {
        count.charge(self.used(&self.unconfirmed_of(copy), now).saturating_sub(count.used()))
    }

    fn unconfirmed_of(&self, copy: Counter) -> Counter {
        Counter { id: self.beside(copy.id, b"unconfirmed", 0), ..copy }
    }
}
