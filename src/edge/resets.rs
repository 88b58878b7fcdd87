//! Clears what a proxy holds of an account, when an operator has reset it.

use super::Site;
use crate::key::Part;
use crate::policy::stable_hash;
use crate::report::Reset;
use crate::table::{Rank, Shelf};
use crate::{Config, Span, Usage};

/// Longer than the limiter tells of a reset.
const REMEMBERED: Span = Span::DAY.times(2);

impl Site<'_> {
    /// Only the first worker to hear of it acts. Slots stay, as their requests are still in flight.
    pub fn reset_once(&mut self, reset: &Reset, config: &Config) {
        let now = self.now;
        let mark = self.edge.table.counter(
            Shelf::Accounts,
            stable_hash(&[b"reset"]),
            &reset.number.to_le_bytes(),
        );
        let done = (Usage { at: now, amount: 1 }, now + REMEMBERED, Rank::BLOCKED);
        if !self.counters().change(mark, REMEMBERED, &|stored| (stored.amount == 0).then_some(done))
        {
            return;
        }
        for policy in config.policies.iter().filter(|policy| policy.key.parts == [Part::Account]) {
            let counter = Some(policy.identity).filter(|_| !policy.holds_slots());
            for identity in
                counter.into_iter().chain(policy.penalty.as_ref().map(|penalty| penalty.identity))
            {
                let id = self.edge.table.counter(Shelf::Accounts, identity, &reset.account.0);
                let cleared = (Usage { at: now, amount: 0 }, now, Rank::default());
                self.counters()
                    .change(id, Span(u64::MAX), &|stored| (stored.amount > 0).then_some(cleared));
            }
        }
    }
}
