//! Takes an admitted request through what it may still have to wait for: its turn in a paced queue,
//! and then the permits of fair queues.
//!
//! Permits come last so that none is held during another wait. A request that gets none is refunded.

use super::hold::{Ending, Hold, Holds};
use super::{Context, Exchange, Phase};
use crate::admission::PermitResult;
use crate::client::{Availability, Update};
use crate::config::Action;
use crate::decision::{Decision, Outcome};
use crate::local::CounterStore;
use crate::prelude::*;
use crate::request::StreamId;
use crate::telemetry::Stat;
use crate::time::Millis;

impl Exchange {
    /// Takes a request that its counters have admitted or refused.
    pub(super) fn decided(
        stream: StreamId,
        decision: Decision,
        holds: Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Exchange {
        match decision.delay() {
            delay if decision.is_admitted() && delay > Millis::ZERO => {
                Exchange::queue(stream, decision, delay, holds, context)
            }
            _ => Exchange::seek_permits(stream, decision, holds, context),
        }
    }

    /// Takes a queued request whose turn has come, unless a pause has put that back.
    pub fn take_turn(self, stream: StreamId, context: &mut Context<impl CounterStore>) -> Exchange {
        let Exchange { phase: Phase::Queued(decision, _), mut holds } = self else { return self };
        let postponements = holds.pause_watches().map(|watch| watch.take_postponement(context));
        let postponement = postponements.max().unwrap_or_default();
        let question = holds.pause_watches().find_map(|watch| watch.question(stream));
        if postponement == Millis::ZERO
            && let Some(item) = question
            && context.client.availability(&context.local, context.now) == Availability::Ready
        {
            context.client.ask(item);
            return Exchange { phase: Phase::ConfirmingTurn(decision), holds };
        }
        Exchange::after_turn(stream, decision, postponement, holds, context)
    }

    /// Takes the limiter's word on a turn. Without one, the turn stands.
    pub(super) fn confirm_turn(
        stream: StreamId,
        decision: Decision,
        update: &Update,
        mut holds: Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Exchange {
        let told = match update {
            Update::Decided(result) => result.counters.first().map(|counter| counter.status.delay),
            _ => None,
        };
        // The limiter's delay is the whole of it, so the proxy's own pauses so far are not added later.
        let own = holds.pause_watches().map(|watch| watch.take_postponement(context)).max();
        Exchange::after_turn(stream, decision, told.max(own).unwrap_or_default(), holds, context)
    }

    /// Takes the end of a request's wait for a permit.
    pub fn take_permit_result(
        self,
        stream: StreamId,
        result: PermitResult,
        context: &mut Context<impl CounterStore>,
    ) -> Exchange {
        let Exchange { phase: Phase::AwaitingPermit(mut decision), mut holds } = self else {
            return self;
        };
        apply(result, &mut decision, &mut holds, context);
        Exchange::seek_permits(stream, decision, holds, context)
    }

    fn after_turn(
        stream: StreamId,
        mut decision: Decision,
        postponement: Millis,
        holds: Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Exchange {
        if postponement > Millis::ZERO {
            return Exchange::queue(stream, decision, postponement, holds, context);
        }
        let waited = decision.delay();
        for status in &mut decision.statuses {
            *status = status.after(waited);
        }
        Exchange::seek_permits(stream, decision, holds, context)
    }

    fn queue(
        stream: StreamId,
        mut decision: Decision,
        delay: Millis,
        mut holds: Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Exchange {
        if let Some(turn) = context.queue.hold(stream, delay, context.now) {
            return Exchange { phase: Phase::Queued(decision, turn), holds };
        }
        context.count(Stat::QueueFull);
        decision.outcome = Outcome::Limited;
        holds.refund_central(context);
        for status in &mut decision.statuses {
            if status.action == Action::Refuse && status.delay > Millis::ZERO {
                *status = status.turned_away(status.delay);
            }
        }
        Exchange::seek_permits(stream, decision, holds, context)
    }

    fn seek_permits(
        stream: StreamId,
        mut decision: Decision,
        mut holds: Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Exchange {
        while decision.is_admitted()
            && let Some(ticket) = holds.take_ticket()
        {
            match context.fair_queues.request(stream, ticket, &mut context.local, context.now) {
                Some(result) => apply(result, &mut decision, &mut holds, context),
                None => return Exchange { phase: Phase::AwaitingPermit(decision), holds },
            }
        }
        if decision.is_admitted() {
            refuse_if_paused(&mut decision, &mut holds, context);
        }
        if !decision.is_admitted() {
            core::mem::take(&mut holds).close(stream, Ending::Refused, context);
        }
        context.telemetry.stats().add_decision(&decision);
        Exchange { phase: Phase::Ready(decision), holds }
    }
}

/// A pause may have begun under one policy while the request waited for its body or for another policy.
fn refuse_if_paused(
    decision: &mut Decision,
    holds: &mut Holds,
    context: &mut Context<impl CounterStore>,
) {
    for watch in holds.pause_watches() {
        let left = context.local.pause_of(watch.local.id, context.now).left;
        let own = decision.statuses.iter().find(|status| status.policy == watch.policy);
        if let Some(status) = own.filter(|_| left > Millis::ZERO) {
            decision.add(status.turned_away(left));
        }
    }
    if !decision.is_admitted() {
        holds.withdraw(context);
    }
}

fn apply(
    result: PermitResult,
    decision: &mut Decision,
    holds: &mut Holds,
    context: &mut Context<impl CounterStore>,
) {
    decision.add(result.status);
    match result.permit {
        Some(permit) => holds.add(Hold::Permit(Box::new(permit))),
        None => holds.withdraw(context),
    }
}
