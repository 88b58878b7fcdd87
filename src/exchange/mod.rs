//! One request's life in a worker: its [`Phase`], and the holds that it has yet to settle.
//!
//! Each method takes an exchange from one phase to the next, and returns it unless nothing is left to
//! do for it. So a request that is decided at once and holds nothing is never stored.

mod context;
mod early_response;
mod final_cost;
mod held_bodies;
mod hold;
mod inquiry;
mod intake;
mod llm_call;
mod pause_watch;
mod reservations;
mod socket;
mod waiting;

use alloc::sync::Arc;

pub(crate) use context::Context;
use final_cost::Findings;
pub(crate) use held_bodies::HeldBodies;
use hold::{Ending, Hold, Holds};
use inquiry::{Inquiry, Progress};
pub(crate) use intake::Intake;
use llm_call::LlmCall;
pub(crate) use socket::Sockets;

use crate::algorithm::Units;
use crate::client::Update;
use crate::config::{Action, ResponseStatus};
use crate::decision::{Decision, LimitStatus, Outcome};
use crate::local::{CounterStore, LocalCharge};
use crate::matching::Caller;
use crate::prelude::*;
use crate::request::{Response, Stream, StreamId};
use crate::response::{self, COST_HEADER, OVERAGE_HEADER, Reply, TAG_HEADER};
use crate::telemetry::Stat;
use crate::time::{Millis, Timestamp};
use crate::wire::report::UsageQuestion;

/// What the host should do with a stream after an event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Continue,
    /// Hold the request until the worker asks for it to be woken.
    Wait,
    /// Hold the request as well, but send the worker its body. The headers may go on if they would stop that.
    ReadBody,
    /// Send this in place of the origin's response.
    Respond(Reply),
    /// Close the connection.
    Close,
    /// Pause this direction of a WebSocket, in such a way that bytes can be added when it is woken.
    Hold,
    /// Add these bytes to the request, which is on hold, and resume it.
    SendToOrigin(Vec<u8>),
    /// The same for the response.
    SendToClient(Vec<u8>),
    /// End the stream at once.
    Reset,
}

enum Phase {
    /// Its key is being looked up.
    Identifying(Box<Inquiry>),
    AwaitingLimiter(Box<Inquiry>),
    /// Its headers have been admitted, and other policies need its body.
    ReadingBody(Box<Inquiry>),
    /// The client left while it waited. The inquiry runs on, so that what it charges is settled.
    Abandoned(Box<Inquiry>),
    /// It is admitted, and waits for this turn in the worker's queue.
    Queued(Decision, Millis),
    /// Its turn has come, and the limiter is being asked whether a pause has put that back.
    ConfirmingTurn(Decision),
    /// It is admitted, and waits in a fair queue.
    AwaitingPermit(Decision),
    /// It is decided, and waits for the host to release it.
    Ready(Decision),
    /// It asks for the usage page, which the limiter has yet to send.
    AwaitingUsage {
        wants_html: bool,
    },
    UsageReady(Box<Reply>),
    /// It has gone on to the origin.
    Forwarded {
        statuses: Vec<LimitStatus>,
        decided_at: Timestamp,
        /// What its client is told that its GraphQL has cost.
        cost: Option<Units>,
    },
    /// Its response has begun with this status. Its body or its trailers may settle a charge, or
    /// have something to remove.
    AwaitingEnd(ResponseStatus),
    /// Its response has begun, or it is a connection. Only permits are left to free.
    Streaming,
}

pub(crate) struct Exchange {
    phase: Phase,
    holds: Holds,
}

impl Exchange {
    /// A connection that holds a permit for as long as it is open.
    pub fn connection(permit: LocalCharge) -> Exchange {
        let mut holds = Holds::default();
        holds.add(Hold::LocalPermit(permit));
        Exchange { phase: Phase::Streaming, holds }
    }

    /// A request that is turned away before any policy has counted it.
    pub fn turned_away(
        id: StreamId,
        outcome: Outcome,
        context: &mut Context<impl CounterStore>,
    ) -> Exchange {
        Exchange::decided(
            id,
            Decision { outcome, ..Decision::default() },
            Holds::default(),
            context,
        )
    }

    /// Whether it waits only for the host to call [`release`](Exchange::release).
    pub fn is_ready(&self) -> bool {
        matches!(self.phase, Phase::Ready(_) | Phase::UsageReady(_))
    }

    /// Whether the host has something to do for it, after news that came outside its own events.
    pub fn needs_waking(&self) -> bool {
        self.is_ready() || self.is_reading_body()
    }

    pub fn is_reading_body(&self) -> bool {
        matches!(self.phase, Phase::ReadingBody(_))
    }

    pub fn holds_permit(&self) -> bool {
        self.holds.has_permits()
    }

    /// Whether the request has gone on to the origin.
    pub fn is_released(&self) -> bool {
        matches!(self.phase, Phase::Forwarded { .. } | Phase::AwaitingEnd(_) | Phase::Streaming)
    }

    /// Whether the response's headers or trailers need the time. Reading it is a call into the host.
    pub fn needs_time_for_response(&self) -> bool {
        self.holds.has_charges() || self.holds.reads_status() || !self.is_released()
    }

    /// Takes news from the limiter's client.
    pub fn update(
        self,
        id: StreamId,
        update: Update,
        context: &mut Context<impl CounterStore>,
    ) -> Option<Exchange> {
        let Exchange { phase, mut holds } = self;
        match phase {
            Phase::Identifying(mut inquiry) | Phase::AwaitingLimiter(mut inquiry) => {
                let progress = inquiry.update(update, &mut holds, context);
                Some(Exchange::after(progress, *inquiry, holds, context))
            }
            Phase::Abandoned(mut inquiry) => {
                if inquiry.update(update, &mut holds, context) != Progress::Decided {
                    holds.free_local_permits(context);
                    return Some(Exchange { phase: Phase::Abandoned(inquiry), holds });
                }
                if inquiry.depends_on_body() || inquiry.needs_permits() {
                    Exchange::drop_unread(inquiry.stream(), holds, context);
                    return None;
                }
                let (stream, decision) =
                    (inquiry.stream(), inquiry.into_decision(&context.config, context.now));
                context.telemetry.stats().add_decision(&decision);
                holds.close(
                    stream,
                    if decision.is_admitted() { Ending::Abandoned } else { Ending::Refused },
                    context,
                );
                None
            }
            Phase::ConfirmingTurn(decision) => {
                Some(Exchange::confirm_turn(id, decision, &update, holds, context))
            }
            phase => Some(Exchange { phase, holds }),
        }
    }

    /// Takes the limiter's response to a question about usage, or `None` if there is none.
    pub fn take_usage_page(self, response: Option<&[u8]>) -> Exchange {
        let Phase::AwaitingUsage { wants_html } = self.phase else { return self };
        Exchange {
            phase: Phase::UsageReady(Box::new(Reply::usage(response, wants_html))),
            holds: self.holds,
        }
    }

    /// Decides the policies that need the body, if it is their turn and no more of the body will be held.
    pub fn take_body(
        self,
        id: StreamId,
        stream: &impl Stream,
        intake: &mut Intake,
        context: &mut Context<impl CounterStore>,
    ) -> Exchange {
        let Phase::ReadingBody(inquiry) = self.phase else { return self };
        let Some(body) = context.bodies.take_finished(id) else {
            return Exchange { phase: Phase::ReadingBody(inquiry), holds: self.holds };
        };
        let config = Arc::clone(&context.config);
        intake.decide_by_body(*inquiry, self.holds, &body, Caller::new(stream, &config), context)
    }

    /// Carries out the decision, if there is one yet.
    pub fn release(
        self,
        id: StreamId,
        stream: &impl Stream,
        context: &mut Context<impl CounterStore>,
    ) -> (Step, Option<Exchange>) {
        let Exchange { phase, mut holds } = self;
        let (step, statuses, cost) = match phase {
            Phase::Ready(decision) => {
                context.telemetry.observe(&decision, stream, context.now);
                if let Some(reply) = Reply::to(&decision, &context.config, context.now) {
                    return (Step::Respond(reply), None);
                }
                add_tags(&decision, &context.config, stream);
                let cost = decision.graphql_cost(&context.config);
                (Step::Continue, decision.statuses, cost)
            }
            Phase::UsageReady(page) => {
                // Not every host shows a filter the response that the filter itself has made.
                let status =
                    ResponseStatus { http: page.status.try_into().ok(), ..Default::default() };
                holds.settle_on_response(&Findings::at_end(status), &mut [], context);
                (Step::Respond(*page), Vec::new(), None)
            }
            Phase::ReadingBody(mut inquiry) => {
                // Some hosts let the headers go before they show the body, so this is a tag's last chance.
                add_tags(inquiry.decision(), &context.config, stream);
                let phase = Phase::ReadingBody(inquiry);
                return (Step::ReadBody, Some(Exchange { phase, holds }));
            }
            phase => return (Step::Wait, Some(Exchange { phase, holds })),
        };
        holds.settle_on_release(context);
        holds.send_permits(id, context);
        let config = &*context.config;
        let needs_response = !holds.is_empty()
            || !config.cost_headers.is_empty()
            || cost.is_some()
            || context.has_llm_call(id)
            || response::advertises(&statuses, config);
        let phase = Phase::Forwarded { statuses, decided_at: context.now, cost };
        (step, needs_response.then_some(Exchange { phase, holds }))
    }

    /// Settles the charges that depend on the response, and adds the rate-limit headers.
    pub fn respond(
        self,
        id: StreamId,
        response: &impl Stream,
        context: &mut Context<impl CounterStore>,
    ) -> Option<Exchange> {
        let Exchange { phase, mut holds } = self;
        let (mut statuses, decided_at, cost) = match phase {
            Phase::Forwarded { statuses, decided_at, cost } => (statuses, decided_at, cost),
            Phase::AwaitingEnd(_) | Phase::Streaming => {
                return Some(Exchange { phase, holds });
            }
            // Where its headers could not be held with its body, the origin has answered from them alone.
            // It has been served, so it is charged as if it had been released.
            Phase::Queued(decision, turn) if !is_timeout_or_failure(response) => {
                context.queue.remove(id, turn);
                holds.settle_on_release(context);
                (decision.statuses, context.now, None)
            }
            Phase::ConfirmingTurn(decision)
            | Phase::AwaitingPermit(decision)
            | Phase::Ready(decision)
                if !is_timeout_or_failure(response) =>
            {
                context.fair_queues.remove(id);
                holds.settle_on_release(context);
                (decision.statuses, context.now, None)
            }
            // Another filter has responded to a request that waits, as after a timeout.
            phase => return Exchange { phase, holds }.end(id, context),
        };
        let config = Arc::clone(&context.config);
        let findings = Findings::in_headers(response, &holds, &config);
        holds.take_status(response, context);
        if holds.has_charges() {
            holds.settle_on_response(&findings, &mut statuses, context);
        }
        response::advertise(&statuses, &config, decided_at, &mut |name, value| {
            response.set_header(name, value)
        });
        if let Some(cost) = cost {
            response.set_header(COST_HEADER, &cost.to_string());
        }
        if let Some(call) = context.llm_call(id) {
            call.take_response_headers(response);
        }
        if holds.has_charges() || !config.cost_headers.is_empty() || context.has_llm_call(id) {
            return Some(Exchange { phase: Phase::AwaitingEnd(findings.status()), holds });
        }
        Exchange::streaming(holds)
    }

    /// Reads a piece of the response's body. The last one settles what is open before it goes on, so that
    /// the client's next request meets the right count.
    pub fn take_response_chunk(
        mut self,
        id: StreamId,
        stream: &impl Stream,
        context: &mut Context<impl CounterStore>,
    ) -> Option<Exchange> {
        let Phase::AwaitingEnd(status) = self.phase else { return Some(self) };
        if let Some(call) = context.llm_call(id) {
            call.take_response_chunk(stream);
        }
        if !stream.is_end() {
            return Some(self);
        }
        self.settle_finally(id, Findings::at_end(status), context);
        Exchange::streaming(self.holds)
    }

    /// Settles the charges that the response's headers left open.
    pub fn take_trailers(
        mut self,
        id: StreamId,
        response: &impl Response,
        context: &mut Context<impl CounterStore>,
    ) -> Option<Exchange> {
        let Phase::AwaitingEnd(status) = self.phase else { return Some(self) };
        let config = Arc::clone(&context.config);
        let findings = Findings::in_trailers(response, status, &config);
        self.settle_finally(id, findings, context);
        Exchange::streaming(self.holds)
    }

    /// Takes the end of the stream, however that came.
    pub fn end(
        mut self,
        id: StreamId,
        context: &mut Context<impl CounterStore>,
    ) -> Option<Exchange> {
        let ending = if self.is_released() { Ending::Over } else { Ending::Abandoned };
        match self.phase {
            Phase::Identifying(inquiry)
            | Phase::AwaitingLimiter(inquiry)
            | Phase::Abandoned(inquiry) => {
                context.bodies.remove(id);
                self.holds.free_local_permits(context);
                return Some(Exchange { phase: Phase::Abandoned(inquiry), holds: self.holds });
            }
            Phase::ReadingBody(_) => {
                Exchange::drop_unread(id, self.holds, context);
                return None;
            }
            Phase::Queued(_, turn) => context.queue.remove(id, turn),
            Phase::AwaitingPermit(_) => {
                context.fair_queues.remove(id);
                self.holds.withdraw(context);
                self.holds.close(id, Ending::Refused, context);
                return None;
            }
            Phase::AwaitingEnd(status) => {
                self.settle_finally(id, Findings::at_end(status), context);
            }
            Phase::Forwarded { .. } if context.has_llm_call(id) => {
                context.count(Stat::EstimatedUsage)
            }
            Phase::Ready(_)
            | Phase::ConfirmingTurn(_)
            | Phase::AwaitingUsage { .. }
            | Phase::UsageReady(_)
            | Phase::Forwarded { .. }
            | Phase::Streaming => {}
        }
        self.holds.close(id, ending, context);
        None
    }

    /// Takes the end of the request's body.
    pub fn end_upload(&mut self, id: StreamId, context: &mut Context<impl CounterStore>) {
        if self.is_released() {
            self.holds.send_permits(id, context);
        }
    }

    pub fn renew_permits(&mut self, id: StreamId, context: &mut Context<impl CounterStore>) {
        self.holds.renew_permits(id, context);
    }

    /// Settles the open charges by a response that has no more to tell.
    fn settle_finally(
        &mut self,
        id: StreamId,
        findings: Findings,
        context: &mut Context<impl CounterStore>,
    ) {
        let (call, config) = (context.end_llm_call(id), Arc::clone(&context.config));
        if call.as_ref().is_some_and(LlmCall::is_estimated) && self.holds.has_charges() {
            context.count(Stat::EstimatedUsage);
        }
        let findings = findings.with_llm_call(call.as_ref(), &config);
        self.holds.settle_on_response(&findings, &mut [], context);
    }

    /// Settles a request whose body never goes on to the origin.
    fn drop_unread(id: StreamId, mut holds: Holds, context: &mut Context<impl CounterStore>) {
        context.bodies.remove(id);
        holds.refund_central(context);
        holds.close(id, Ending::Refused, context);
    }

    fn streaming(holds: Holds) -> Option<Exchange> {
        (!holds.is_empty()).then_some(Exchange { phase: Phase::Streaming, holds })
    }

    fn inquire(
        mut inquiry: Inquiry,
        mut holds: Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Exchange {
        let progress = inquiry.advance(&mut holds, context);
        Exchange::after(progress, inquiry, holds, context)
    }

    fn after(
        progress: Progress,
        mut inquiry: Inquiry,
        mut holds: Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Exchange {
        match progress {
            Progress::Identifying => {
                Exchange { phase: Phase::Identifying(Box::new(inquiry)), holds }
            }
            Progress::AwaitingLimiter => {
                Exchange { phase: Phase::AwaitingLimiter(Box::new(inquiry)), holds }
            }
            Progress::Decided => {
                let stream = inquiry.stream();
                if inquiry.awaits_body_round()
                    && (inquiry.narrow_deferred(&context.config, context.client.terms())
                        || !context.bodies.let_go(stream))
                {
                    return Exchange { phase: Phase::ReadingBody(Box::new(inquiry)), holds };
                }
                if inquiry.depends_on_body() && !inquiry.decision().is_admitted() {
                    Exchange::drop_unread(stream, core::mem::take(&mut holds), context);
                }
                if context.has_llm_call(stream) {
                    reservations::review(&mut inquiry, context);
                }
                let decision = inquiry.into_decision(&context.config, context.now);
                Exchange::decided(stream, decision, holds, context)
            }
        }
    }

    fn ask_usage(
        stream: StreamId,
        question: UsageQuestion,
        holds: Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Exchange {
        let exchange =
            Exchange { phase: Phase::AwaitingUsage { wants_html: question.wants_html }, holds };
        let terms = context.client.terms().of(question.principal.credential.account());
        if context.side_calls.ask_usage(stream, question, terms.map(Into::into)) {
            exchange
        } else {
            exchange.take_usage_page(None)
        }
    }
}

fn is_timeout_or_failure(response: &impl Response) -> bool {
    matches!(response.status(), Some(408 | 500..))
}

/// Tells the origin which policies with the action `tag` the request is over, and which admit it as overage.
fn add_tags(decision: &Decision, config: &crate::Config, stream: &impl Stream) {
    if !decision.is_clean()
        && let Some(tags) = decision.names_exceeded(Action::Tag, config)
    {
        stream.set_request_header(TAG_HEADER, &tags);
    }
    if decision.statuses.iter().any(|status| status.overage.is_needed)
        && let Some(policies) = decision.names_in_overage(config)
    {
        stream.set_request_header(OVERAGE_HEADER, &policies);
    }
}
