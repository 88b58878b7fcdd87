//! Counts the reservations that a proxy has made in a copy of a central counter, for requests that
//! are still in flight.
//!
//! The limiter's count may lack them until those requests end. If that count could replace the copy,
//! a client that holds its requests open would get its whole limit again after each response.

use super::{Counter, CounterId, CounterStore, LocalCharge, LocalLimiter};
use crate::algorithm::Meter;
use crate::time::Timestamp;

impl<S: CounterStore> LocalLimiter<S> {
    pub(super) fn open_reservation(&mut self, charge: &mut LocalCharge, now: Timestamp) {
        let open = self.open_reservations_of(charge.counter);
        charge.is_open_reservation = self.charge(open, charge.units, now).is_some();
    }

    /// Call this for a charge that stays as it is. [`LocalLimiter::correct`] does so for any other.
    pub fn close_reservation(&mut self, charge: &LocalCharge, now: Timestamp) {
        if charge.is_open_reservation {
            let open = self.open_reservations_of(charge.counter);
            self.correct(LocalCharge::new(open, charge.units, charge.mark), 0, now);
        }
    }

    /// The limiter's count of a copy, or the copy's open reservations if they are more. Those keep
    /// their dates, so that each refund finds its units.
    pub fn count_or_open_reservations(&self, copy: Counter, count: Meter, now: Timestamp) -> Meter {
        let open = self.meter(&self.open_reservations_of(copy), now);
        if open.used() > count.used() { open } else { count }
    }

    pub(super) fn open_reservations_id(&self, copy: CounterId) -> CounterId {
        self.beside(copy, b"open reservations", 0)
    }

    fn open_reservations_of(&self, copy: Counter) -> Counter {
        Counter { id: self.open_reservations_id(copy.id), ..copy }
    }
}
