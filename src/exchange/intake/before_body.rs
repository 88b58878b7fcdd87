//! Prepares at a request's headers for the policies that need its body.

use crate::config::{BodyCost, Config, Policy};
use crate::decision::Dialect;
use crate::exchange::Context;
use crate::exchange::held_bodies::Demand;
use crate::exchange::llm_call::LlmCall;
use crate::local::CounterStore;
use crate::matching::{Match, policies_of};
use crate::prelude::*;
use crate::request::body::llm::Endpoint;
use crate::request::body::{Content, FieldName, GraphQlCost, read_fields};
use crate::request::{self, Request, Stream, StreamId};

/// Starts to hold the body for the `deferred` policies.
pub(super) fn hold_body(
    id: StreamId,
    deferred: &[Match],
    stream: &impl Stream,
    context: &mut Context<impl CounterStore>,
) {
    let config = &context.config;
    let policies = policies_of(deferred, config);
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
    for policy in policies_of(deferred, config).filter(|policy| policy.is_enforced()) {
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
    let mut names: Vec<FieldName> = Vec::new();
    for policy in policies_of(deferred, config).filter(|policy| policy.is_enforced()) {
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
