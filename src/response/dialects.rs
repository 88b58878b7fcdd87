//! The refusals of policies that read a body, in the form that each kind of client expects.

use super::{COST_HEADER, Reply, uncached};
use crate::config::JSON;
use crate::decision::{Dialect, ImpossibleCost};
use crate::grpc_status::{INVALID_ARGUMENT, UNAVAILABLE};
use crate::prelude::*;
use crate::request::body::llm::{Api, Refusal};
use crate::request::body::{GraphQlRefusal, Unreadable};
use crate::{Config, Decision, LimitStatus, Millis};

/// Rewords the `plain` 429 for `refusal`. A policy's own `response` is left as it is.
pub fn limited(plain: Reply, refusal: &LimitStatus, decision: &Decision, config: &Config) -> Reply {
    let impossible = decision.impossible_cost(config);
    let mut reply = plain;
    if impossible.is_some() {
        // No `Retry-After` could come true.
        reply.headers.retain(|(name, _)| *name != "retry-after");
        set_header(&mut reply, "x-should-retry", "false".into());
    }
    let position = impossible.as_ref().map_or(refusal.policy, |impossible| impossible.policy);
    let Some(policy) = config.policies.get(position).filter(|policy| policy.response.is_none())
    else {
        return reply;
    };
    match (decision.dialect, impossible) {
        (Dialect::Plain, None) => return reply,
        (Dialect::Plain, Some(impossible)) => {
            reply.body =
                format!(r#"{{"error": "cost_over_limit", "message": "{}"}}"#, explain(&impossible));
        }
        (Dialect::GraphQl, impossible) => {
            let cost = decision.graphql_cost(config);
            let (code, message) = match impossible {
                Some(impossible) => ("cost_over_limit", explain(&impossible)),
                None => {
                    let seconds = refusal.reset.whole_seconds().max(1);
                    ("rate_limited", format!("Rate limit reached. Try again in {seconds} s."))
                }
            };
            reply.body = GraphQlRefusal::body_of(code, &message, cost);
            reply.headers.extend(cost.map(|cost| (COST_HEADER, cost.to_string())));
        }
        (Dialect::Llm(api), impossible) => {
            reword_for_llm(
                &mut reply,
                api,
                llm_refusal(refusal, impossible.is_some()),
                &policy.name,
            );
        }
    }
    set_header(&mut reply, "content-type", JSON.into());
    reply
}

pub fn unreadable(fault: Unreadable, dialect: Dialect) -> Reply {
    let body = match dialect {
        Dialect::GraphQl => GraphQlRefusal::Unreadable(fault).body(),
        Dialect::Plain | Dialect::Llm(_) => {
            format!(r#"{{"error": "{}", "message": "{fault}"}}"#, fault.code())
        }
    };
    let mut reply = refused_body(fault.status(), "levee_unreadable_body", body);
    if fault == Unreadable::NoRoom {
        reply.headers.push(("retry-after", "1".into()));
        reply.grpc_status = UNAVAILABLE;
    }
    reply
}

pub fn refused_query(refusal: GraphQlRefusal) -> Reply {
    refused_body(refusal.status(), "levee_query_refused", refusal.body())
}

fn refused_body(status: u16, details: &'static str, body: String) -> Reply {
    let headers = uncached(JSON);
    Reply { status: status.into(), grpc_status: INVALID_ARGUMENT, details, headers, body }
}

fn explain(ImpossibleCost { cost, capacity, .. }: &ImpossibleCost) -> String {
    format!(
        "The request costs {cost}, and the limit allows at most {capacity} at once. Send a smaller one."
    )
}

/// A limit over a day or longer is a budget, which an SDK should not wait for.
fn llm_refusal(refusal: &LimitStatus, is_impossible: bool) -> Refusal {
    if is_impossible {
        Refusal::NeverFits
    } else if refusal.window.length() >= Millis::DAY
        && refusal.reset > super::LONGEST_AUTOMATIC_RETRY
    {
        Refusal::OutOfBudget
    } else {
        Refusal::SlowDown { wait: refusal.reset }
    }
}

fn reword_for_llm(reply: &mut Reply, api: Api, refusal: Refusal, policy: &str) {
    let error = refusal.response(api, policy);
    let states_wait = reply.headers.iter().any(|(name, _)| *name == "retry-after");
    for (name, value) in error.headers {
        if name != "retry-after-ms" || states_wait {
            set_header(reply, name, value);
        }
    }
    (reply.status, reply.body) = (error.status.into(), error.body);
}

pub fn set_header(reply: &mut Reply, name: &'static str, value: String) {
    reply.headers.retain(|(present, _)| *present != name);
    reply.headers.push((name, value));
}
