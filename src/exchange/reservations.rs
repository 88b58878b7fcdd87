//! Tells a limit that is spent from one that is only reserved by calls to a language model.
//!
//! Most of a reservation comes back when its call ends. So a client that finds no room because of its
//! own parallel calls must be told to try again soon, and not to wait for the window's end.

use super::Context;
use super::inquiry::Inquiry;
use crate::algorithm::Units;
use crate::local::{CounterId, CounterStore, LocalLimiter};
use crate::prelude::*;
use crate::time::{Millis, Timestamp};
use crate::wire::Hit;

/// About as long as a short call takes.
const RETRY_AFTER: Millis = Millis::SECOND.times(5);

#[derive(Default)]
pub(crate) struct Reservations {
    wanted: Vec<Hit>,
    held: Vec<(CounterId, Units)>,
}

impl Reservations {
    pub fn want(&mut self, hits: Vec<Hit>) {
        self.wanted.extend(hits);
    }

    pub fn release(&mut self, local: &mut LocalLimiter<impl CounterStore>, now: Timestamp) {
        for (tally, units) in self.held.drain(..) {
            local.remove_in_flight(tally, units, now);
        }
    }
}

/// Adds an admitted call to the tallies. A refused call's wait is cut short if it could fit once
/// the calls in flight have ended.
pub(super) fn review(inquiry: &mut Inquiry, context: &mut Context<impl CounterStore>) {
    let Context { llm_calls, local, config, now, .. } = context;
    let Some(call) = llm_calls.get_mut(&inquiry.stream()) else { return };
    let reservations = call.reservations();
    for hit in core::mem::take(&mut reservations.wanted) {
        let Some(policy) = config.policies.get(hit.policy) else { continue };
        let tally = local.tally_of(policy, &inquiry.subject(policy, &hit));
        let decision = inquiry.decision();
        let is_admitted = decision.is_admitted();
        let mut statuses = decision.statuses.iter_mut();
        let Some(status) = statuses.find(|status| status.policy == hit.policy) else { continue };
        if is_admitted {
            local.add_in_flight(tally, hit.cost, *now);
            reservations.held.push((tally, hit.cost));
        } else if status.wait > Some(RETRY_AFTER) {
            let reserved = local.in_flight(tally, *now);
            let needed = hit.cost.saturating_sub(hit.optional);
            // A block hides what remains, and a refund may withdraw it.
            let could_fit =
                status.blocked_for.is_some() || status.remaining.saturating_add(reserved) >= needed;
            if reserved > 0 && could_fit {
                (status.wait, status.reset) = (Some(RETRY_AFTER), RETRY_AFTER);
            }
        }
    }
}
