//! Decides the policies that need a request's body, once those that need only its headers have admitted it.

use super::Intake;
use crate::algorithm::Units;
use crate::config::{BodyCost, Config, Policy};
use crate::decision::Outcome;
use crate::exchange::held_bodies::HeldBody;
use crate::exchange::hold::Holds;
use crate::exchange::inquiry::Inquiry;
use crate::exchange::{Context, Exchange};
use crate::local::CounterStore;
use crate::matching::{BodyFields, Caller, policies_of};
use crate::prelude::*;
use crate::request::body::{
    Content, FieldName, GraphQlCost, GraphQlRefusal, Unreadable, count_items, read_fields,
};
use crate::request::{self, Request};
use crate::wire::Hit;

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
            let mut names: Vec<FieldName> = policies_of(&self.matches, config)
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
