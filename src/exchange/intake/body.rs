//! Decides the policies that need a request's body, once those that need only its headers have admitted it.

use super::Intake;
use crate::algorithm::Units;
use crate::config::{BodyCost, Config, Policy};
use crate::decision::{Dialect, Outcome};
use crate::exchange::held_bodies::{Demand, HeldBody};
use crate::exchange::hold::Holds;
use crate::exchange::inquiry::Inquiry;
use crate::exchange::llm_call::LlmCall;
use crate::exchange::{Context, Exchange};
use crate::local::CounterStore;
use crate::matching::{BodyFields, Caller, Match};
use crate::prelude::*;
use crate::request::body::llm::Endpoint;
use crate::request::body::{
    Content, FieldName, GraphQlCost, GraphQlRefusal, Unreadable, count_items, read_fields,
};
use crate::request::{self, Request, Stream, StreamId};
use crate::wire::Hit;

/// Starts to hold the body for the `deferred` policies.
pub(super) fn hold_body(
    id: StreamId,
    deferred: &[Match],
    stream: &impl Stream,
    context: &mut Context<impl CounterStore>,
) {
    let config = &context.config;
    let policies = deferred.iter().filter_map(|matched| config.policies.get(matched.policy));
    let llm_costs = || policies.clone().filter_map(|policy| policy.cost.llm());
    let has_llm_cost = llm_costs().next().is_some();
    let demand = Demand {
        max_bytes: config.max_body,
        takes_prefix: has_llm_cost,
        is_enforced: policies.clone().any(Policy::is_enforced),
    };
    // A gRPC client may wait for a response before it ends its stream, and its messages say nothing to
    // the reader of LLM requests.
    let is_unwanted = request::is_grpc(stream) && !policies.clone().any(Policy::needs_whole_body);
    let length =
        if stream.is_end() || is_unwanted { Some(0) } else { request::body_length(stream) };
    if has_llm_cost {
        let call = LlmCall::start(stream, llm_costs().any(|llm| llm.asks_for_usage));
        context.llm_calls.insert(id, call);
    }
    context.bodies.open(id, demand, length, context.now);
}

/// The form in which the clients of these policies expect a refusal.
pub(super) fn dialect(deferred: &[Match], config: &Config, request: &impl Request) -> Dialect {
    let policies = deferred.iter().filter_map(|matched| config.policies.get(matched.policy));
    for policy in policies.filter(|policy| policy.is_enforced()) {
        match policy.cost.body {
            Some(BodyCost::GraphQl(_)) => return Dialect::GraphQl,
            Some(BodyCost::Llm(_)) => return Dialect::Llm(Endpoint::of(request).api()),
            Some(BodyCost::Items(_)) | None => {}
        }
    }
    Dialect::Plain
}

/// Whether the request has a body, and yet its URL's query has a field that an enforced policy reads.
pub(super) fn has_fields_in_url(deferred: &[Match], config: &Config, stream: &impl Stream) -> bool {
    let url = Content { query: request::query(stream), ..Content::default() };
    if stream.is_end() || url.query.is_empty() {
        return false;
    }
    let policies = deferred.iter().filter_map(|matched| config.policies.get(matched.policy));
    let mut names: Vec<FieldName> = Vec::new();
    for policy in policies.filter(|policy| policy.is_enforced()) {
        names.extend(policy.body_fields().cloned());
        match &policy.cost.body {
            Some(BodyCost::Items(field)) => names.extend(field.clone()),
            Some(BodyCost::GraphQl(_)) => names.extend(GraphQlCost::query_fields().cloned()),
            Some(BodyCost::Llm(_)) | None => {}
        }
    }
    !names.is_empty()
        && !read_fields(&names, &url).is_ok_and(|values| values.iter().all(Option::is_none))
}

impl Intake {
    pub(in crate::exchange) fn decide_by_body(
        &mut self,
        mut inquiry: Inquiry,
        mut holds: Holds,
        body: &HeldBody,
        caller: Caller<'_, impl Request>,
        context: &mut Context<impl CounterStore>,
    ) -> Exchange {
        // What has been charged on arrival stands, so that a flood of refused bodies runs into its limit.
        holds.keep_arrival_charges(&context.config);
        self.matches = inquiry.take_deferred(context.now);
        match self.count_body(&mut inquiry, &mut holds, body, caller, context) {
            Ok(hits) => inquiry.add_hits(hits),
            Err(outcome) => inquiry.decision().outcome = outcome,
        }
        Exchange::inquire(inquiry, holds, context)
    }

    /// Decides what the proxy can at once, and returns the hits that are left for the inquiry.
    fn count_body(
        &mut self,
        inquiry: &mut Inquiry,
        holds: &mut Holds,
        body: &HeldBody,
        caller: Caller<'_, impl Request>,
        context: &mut Context<impl CounterStore>,
    ) -> Result<Vec<Hit>, Outcome> {
        if let Some(fault) = body.fault.filter(|_| body.is_lost) {
            return Err(fault.into());
        }
        let (request, config) = (caller.request, caller.config());
        let content_types: Vec<&[u8]> = request.headers("content-type").collect();
        let content_encodings: Vec<&[u8]> = request.headers("content-encoding").collect();
        let content = Content {
            content_types: &content_types,
            content_encodings: &content_encodings,
            query: request::query(request),
            body: &body.bytes,
        };
        let content = body.fault.map_or(Ok(content), Err);

        let fields = self.read_fields(content, config)?;
        let caller = caller.with_body(&fields);
        self.matcher.check_again(&config.policies, &caller, &mut self.matches);
        for matched in &mut self.matches {
            let Some(policy) = config.policies.get(matched.policy) else { continue };
            let priced = match &policy.cost.body {
                None => continue,
                Some(BodyCost::Items(field)) => price_items(field.as_ref(), matched.cost, content),
                Some(BodyCost::GraphQl(graphql)) => price_graphql(graphql, content),
                Some(BodyCost::Llm(llm)) => {
                    let Some(call) = context.llm_calls.get(&inquiry.stream()) else { continue };
                    let reservation = call.reservation(llm, &config.prices);
                    matched.optional = reservation.guessed;
                    Ok(reservation.units)
                }
            };
            match priced {
                Ok(units) => matched.cost = units,
                Err(outcome) if policy.is_enforced() => return Err(outcome),
                Err(_) => {}
            }
            let needed = matched.cost.saturating_sub(matched.optional);
            inquiry.decision().body_costs.push((matched.policy, needed));
        }
        if let Some(call) = context.llm_call(inquiry.stream()) {
            let hits = self.later_hits(&caller, config, |policy| policy.cost.llm().is_some())?;
            call.reservations().want(hits);
        }
        self.deny_on_arrival(config, inquiry.decision())?;
        self.decide_on_arrival(&caller, config, inquiry.decision(), holds, context)?;
        self.later_hits(&caller, config, |policy| !policy.is_decided_on_arrival())
    }

    /// A shadow never turns a request away. If its fields cannot be read, they count as absent.
    fn read_fields<'a>(
        &self,
        content: Result<Content<'a>, Unreadable>,
        config: &Config,
    ) -> Result<BodyFields<'a>, Unreadable> {
        let mut fields = BodyFields::default();
        for wanted_by_enforced in [true, false] {
            let policies =
                self.matches.iter().filter_map(|found| config.policies.get(found.policy));
            let mut names: Vec<FieldName> = policies
                .filter(|policy| policy.is_enforced() == wanted_by_enforced)
                .flat_map(Policy::body_fields)
                .cloned()
                .collect();
            names.sort();
            names.dedup();
            if names.is_empty() {
                continue;
            }
            match content.and_then(|content| read_fields(&names, &content)) {
                Ok(values) => fields.extend(names, values),
                Err(fault) if wanted_by_enforced => return Err(fault),
                Err(_) => {}
            }
        }
        Ok(fields)
    }
}

/// `each` is what the policy charges on this route for one item.
fn price_items(
    field: Option<&FieldName>,
    each: Units,
    content: Result<Content, Unreadable>,
) -> Result<u64, Outcome> {
    // An empty batch still makes work for the origin.
    Ok(count_items(field, &content?)?.max(1).saturating_mul(each))
}

fn price_graphql(cost: &GraphQlCost, content: Result<Content, Unreadable>) -> Result<u64, Outcome> {
    cost.price(&content?).map_err(|refusal| match refusal {
        GraphQlRefusal::Unreadable(fault) => fault.into(),
        refusal => Outcome::QueryRefused(refusal),
    })
}
