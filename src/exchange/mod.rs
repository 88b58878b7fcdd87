//! One request's life in a worker: its [`Phase`], and the holds that it has yet to settle.
//!
//! Each method takes an exchange from one phase to the next, and returns it unless nothing is left to
//! do for it. So a request that is decided at once and holds nothing is never stored.

mod context;
mod final_cost;
mod hold;
mod inquiry;
mod intake;

use alloc::rc::Rc;

pub(crate) use context::Context;
use final_cost::Findings;
use hold::{Ending, Hold, Holds};
use inquiry::{Inquiry, Progress};
pub(crate) use intake::Intake;

use crate::client::Update;
use crate::config::{Action, ResponseStatus};
use crate::decision::{Decision, LimitStatus, Outcome};
use crate::local::{CounterStore, LocalCharge};
use crate::prelude::*;
use crate::request::{Response, Stream, StreamId};
use crate::response::{self, Reply, TAG_HEADER};
use crate::telemetry::Stat;
use crate::time::{Millis, Timestamp};
use crate::wire::report::UsageQuestion;

/// What the host should do with a stream after an event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Continue,
    /// Hold the request until the worker asks for it to be woken.
    Wait,
    /// Send this in place of the origin's response.
    Respond(Reply),
    /// Close the connection.
    Close,
}

enum Phase {
    /// Its key is being looked up.
    Identifying(Box<Inquiry>),
    AwaitingLimiter(Box<Inquiry>),
    /// The client left while it waited. The inquiry runs on, so that what it charges is settled.
    Abandoned(Box<Inquiry>),
    /// It is admitted, and waits for this turn in the worker's queue.
    Queued(Decision, Millis),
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
    },
    /// Its response has begun with this status. Trailers may settle a charge, or hold a cost to remove.
    AwaitingTrailers(ResponseStatus),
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

    /// Whether it waits only for the host to call [`release`](Exchange::release).
    pub fn is_ready(&self) -> bool {
        matches!(self.phase, Phase::Ready(_) | Phase::UsageReady(_))
    }

    /// Whether the response's headers or trailers need the time. Reading it is a call into the host.
    pub fn needs_time_for_response(&self) -> bool {
        self.holds.has_charges()
            || !matches!(
                self.phase,
                Phase::Forwarded { .. } | Phase::AwaitingTrailers(_) | Phase::Streaming
            )
    }

    /// Takes news from the limiter's client.
    pub fn update(
        self,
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
                    return Some(Exchange { phase: Phase::Abandoned(inquiry), holds });
                }
                let (stream, decision) =
                    (inquiry.stream(), inquiry.into_decision(&context.config, context.now));
                context.telemetry.stats().add_decision(&decision);
                holds.close(
                    stream,
                    if decision.is_admitted() { Ending::Over } else { Ending::Refused },
                    context,
                );
                None
            }
            phase => Some(Exchange { phase, holds }),
        }
    }

    /// Takes a queued request whose turn has come.
    pub fn take_turn(self, context: &mut Context<impl CounterStore>) -> Exchange {
        let Phase::Queued(mut decision, _) = self.phase else { return self };
        context.telemetry.stats().add_decision(&decision);
        let waited = decision.delay();
        for status in &mut decision.statuses {
            *status = status.after(waited);
        }
        Exchange { phase: Phase::Ready(decision), holds: self.holds }
    }

    /// Takes the limiter's response to a question about usage, or `None` if there is none.
    pub fn take_usage_page(self, response: Option<&[u8]>) -> Exchange {
        let Phase::AwaitingUsage { wants_html } = self.phase else { return self };
        Exchange {
            phase: Phase::UsageReady(Box::new(Reply::usage(response, wants_html))),
            holds: self.holds,
        }
    }

    /// Carries out the decision, if there is one yet.
    pub fn release(
        self,
        stream: &impl Stream,
        context: &mut Context<impl CounterStore>,
    ) -> (Step, Option<Exchange>) {
        let Exchange { phase, mut holds } = self;
        let (step, statuses) = match phase {
            Phase::Ready(decision) => {
                context.telemetry.observe(&decision, stream, context.now);
                if let Some(reply) = Reply::to(&decision, &context.config, context.now) {
                    return (Step::Respond(reply), None);
                }
                if !decision.is_clean()
                    && let Some(tags) = decision.names_exceeded(Action::Tag, &context.config)
                {
                    stream.set_request_header(TAG_HEADER, &tags);
                }
                (Step::Continue, decision.statuses)
            }
            Phase::UsageReady(page) => (Step::Respond(*page), Vec::new()),
            phase => return (Step::Wait, Some(Exchange { phase, holds })),
        };
        let config = &*context.config;
        holds.settle_on_release(config);
        let needs_response = !holds.is_empty()
            || !config.cost_headers.is_empty()
            || response::advertises(&statuses, config);
        let phase = Phase::Forwarded { statuses, decided_at: context.now };
        (step, needs_response.then_some(Exchange { phase, holds }))
    }

    /// Settles the charges that depend on the response, and adds the rate-limit headers.
    pub fn respond(
        self,
        id: StreamId,
        response: &impl Response,
        context: &mut Context<impl CounterStore>,
    ) -> Option<Exchange> {
        let Exchange { phase, mut holds } = self;
        let (mut statuses, decided_at) = match phase {
            Phase::Forwarded { statuses, decided_at } => (statuses, decided_at),
            Phase::AwaitingTrailers(_) | Phase::Streaming => {
                return Some(Exchange { phase, holds });
            }
            // Another filter has responded to a request that waits, as after a timeout.
            phase => return Exchange { phase, holds }.end(id, context),
        };
        let config = Rc::clone(&context.config);
        let findings = Findings::in_headers(response, &holds, &config);
        if holds.has_charges() {
            holds.settle_on_response(id, &findings, &mut statuses, context);
        }
        response::advertise(&statuses, &config, decided_at, &mut |name, value| {
            response.set_header(name, value)
        });
        if holds.has_charges() || !config.cost_headers.is_empty() {
            return Some(Exchange { phase: Phase::AwaitingTrailers(findings.status()), holds });
        }
        Exchange::streaming(holds)
    }

    /// Settles the charges that the response's headers left open.
    pub fn take_trailers(
        mut self,
        id: StreamId,
        response: &impl Response,
        context: &mut Context<impl CounterStore>,
    ) -> Option<Exchange> {
        let Phase::AwaitingTrailers(status) = self.phase else { return Some(self) };
        let config = Rc::clone(&context.config);
        let findings = Findings::in_trailers(response, status, &config);
        self.holds.settle_on_response(id, &findings, &mut [], context);
        Exchange::streaming(self.holds)
    }

    /// Takes the end of the stream, however that came.
    pub fn end(
        mut self,
        id: StreamId,
        context: &mut Context<impl CounterStore>,
    ) -> Option<Exchange> {
        match self.phase {
            Phase::Identifying(inquiry)
            | Phase::AwaitingLimiter(inquiry)
            | Phase::Abandoned(inquiry) => {
                return Some(Exchange { phase: Phase::Abandoned(inquiry), holds: self.holds });
            }
            Phase::Queued(_, turn) => context.queue.remove(id, turn),
            Phase::AwaitingTrailers(status) => {
                self.holds.settle_on_response(id, &Findings::at_end(status), &mut [], context);
            }
            Phase::Ready(_)
            | Phase::AwaitingUsage { .. }
            | Phase::UsageReady(_)
            | Phase::Forwarded { .. }
            | Phase::Streaming => {}
        }
        self.holds.close(id, Ending::Over, context);
        None
    }

    pub fn renew_permits(&mut self, id: StreamId, context: &mut Context<impl CounterStore>) {
        self.holds.renew_permits(id, context);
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
        inquiry: Inquiry,
        holds: Holds,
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
                let (stream, decision) =
                    (inquiry.stream(), inquiry.into_decision(&context.config, context.now));
                Exchange::decided(stream, decision, holds, context)
            }
        }
    }

    /// Queues an admitted request that has to wait for its turn, and settles one that is refused.
    fn decided(
        stream: StreamId,
        mut decision: Decision,
        mut holds: Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Exchange {
        let delay = decision.delay();
        if decision.is_admitted() && delay > Millis::ZERO {
            if let Some(turn) = context.queue.hold(stream, delay, context.now) {
                return Exchange { phase: Phase::Queued(decision, turn), holds };
            }
            context.count(Stat::QueueFull);
            decision.outcome = Outcome::Limited;
            for status in &mut decision.statuses {
                if status.action == Action::Refuse && status.delay > Millis::ZERO {
                    *status = status.turned_away(status.delay);
                }
            }
        }
        if !decision.is_admitted() {
            core::mem::take(&mut holds).close(stream, Ending::Refused, context);
        }
        context.telemetry.stats().add_decision(&decision);
        Exchange { phase: Phase::Ready(decision), holds }
    }

    fn ask_usage(
        stream: StreamId,
        question: UsageQuestion,
        holds: Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Exchange {
        let exchange =
            Exchange { phase: Phase::AwaitingUsage { wants_html: question.wants_html }, holds };
        if context.side_calls.ask_usage(stream, question) {
            exchange
        } else {
            exchange.take_usage_page(None)
        }
    }
}
