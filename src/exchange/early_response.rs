//! Takes a response that comes before its request's body has been decided.
//!
//! Where a host cannot hold a request's headers while it shows the body, the origin gets them first,
//! and may answer from them alone. A client can bring that about by announcing a body and not sending it.

use alloc::sync::Arc;

use super::final_cost::Findings;
use super::{Context, Exchange, Phase, Step};
use crate::decision::{Decision, Outcome};
use crate::local::CounterStore;
use crate::request::body::Unreadable;
use crate::request::{Stream, StreamId};
use crate::response::Reply;

impl Exchange {
    /// Whether the request's body must not go on to the origin yet, though its headers may have.
    pub fn withholds_body(&self) -> bool {
        match &self.phase {
            Phase::ReadingBody(_) => true,
            Phase::Identifying(inquiry) | Phase::AwaitingLimiter(inquiry) => {
                inquiry.has_begun_body_round()
            }
            Phase::Ready(decision) => !decision.is_admitted(),
            _ => false,
        }
    }

    /// Replaces the response if it may hold what a policy has yet to admit. Otherwise the response goes
    /// on and settles what has been charged so far, and the body is still decided when it comes.
    pub fn take_early_response(
        mut self,
        id: StreamId,
        response: &impl Stream,
        context: &mut Context<impl CounterStore>,
    ) -> (Step, Option<Exchange>) {
        let (Phase::ReadingBody(inquiry)
        | Phase::Identifying(inquiry)
        | Phase::AwaitingLimiter(inquiry)) = &mut self.phase
        else {
            return self.release(id, response, context);
        };
        let config = Arc::clone(&context.config);
        let has_origin_failed = response.status().is_some_and(|status| status >= 500);
        if inquiry.has_fields_in_url() && !has_origin_failed {
            let refusal = Decision {
                outcome: Outcome::Unreadable(Unreadable::AnsweredEarly),
                dialect: inquiry.decision().dialect,
                ..Decision::default()
            };
            context.telemetry.stats().add_decision(&refusal);
            let reply = Reply::to(&refusal, &config, context.now);
            return (reply.map_or(Step::Continue, Step::Respond), self.end(id, context));
        }
        self.holds.settle_on_release(context);
        let findings = Findings::in_headers(response, &self.holds, &config);
        self.holds.settle_on_response(&findings, &mut [], context);
        (Step::Continue, Some(self))
    }
}
