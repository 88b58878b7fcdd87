//! Works out from a response what its request has cost.

use super::hold::Holds;
use super::llm_call::LlmCall;
use crate::algorithm::Units;
use crate::config::{Config, Policy, ResponseStatus};
use crate::grpc_status;
use crate::prelude::*;
use crate::request::Response;
use crate::request::body::llm::Prices;

/// What a response has told so far that bears on its request's charges.
pub(super) struct Findings<'c> {
    status: ResponseStatus,
    /// The cost headers, or trailers, that held a number.
    costs: Vec<(&'c str, Units)>,
    /// Whether the response has no more to tell.
    is_complete: bool,
    /// The request's call to a language model, once its response is over.
    llm_call: Option<(&'c LlmCall, &'c Prices)>,
}

impl<'c> Findings<'c> {
    /// Removes the cost headers too. Each question is a call into the host, so only what `holds` need is asked.
    pub fn in_headers(response: &impl Response, holds: &Holds, config: &'c Config) -> Findings<'c> {
        let mut status = ResponseStatus::default();
        let mut counts =
            holds.charged_policies(config).filter_map(|policy| policy.count.as_ref()).peekable();
        if counts.peek().is_some() {
            status.http = response.status();
        }
        if counts.any(|count| !count.grpc_statuses.is_empty()) {
            status.grpc = response.response_header(grpc_status::HEADER).and_then(parse_code);
            status.is_grpc = response
                .response_header("content-type")
                .is_some_and(|kind| kind.to_ascii_lowercase().starts_with(b"application/grpc"));
        }
        let costs = take_costs(config, |name| response.take_header(name));
        Findings { status, costs, is_complete: false, llm_call: None }
    }

    /// Removes the cost trailers too. `earlier` is what the headers told.
    pub fn in_trailers(
        response: &impl Response,
        earlier: ResponseStatus,
        config: &'c Config,
    ) -> Findings<'c> {
        let grpc = response.trailer(grpc_status::HEADER).and_then(parse_code);
        let costs = take_costs(config, |name| response.take_trailer(name));
        Findings {
            status: ResponseStatus { grpc, ..earlier },
            costs,
            is_complete: true,
            llm_call: None,
        }
    }

    /// For a response that has ended, or was cut off, with no trailers.
    pub fn at_end(status: ResponseStatus) -> Findings<'c> {
        Findings { status, costs: Vec::new(), is_complete: true, llm_call: None }
    }

    pub fn with_llm_call(self, call: Option<&'c LlmCall>, config: &'c Config) -> Findings<'c> {
        Findings { llm_call: call.map(|call| (call, &config.prices)), ..self }
    }

    pub fn status(&self) -> ResponseStatus {
        self.status
    }

    /// What a request with the `usual` cost owes a policy. `None` if the trailers may yet change that.
    pub fn final_cost(&self, policy: &Policy, usual: Units) -> Option<Units> {
        if let Some(count) = &policy.count {
            let is_counted = match count.covers(self.status) {
                Some(is_counted) => is_counted,
                None if self.is_complete => count.covers_without_grpc_status(self.status),
                None => return None,
            };
            return Some(if is_counted { usual } else { 0 });
        }
        if let Some((cost, (call, prices))) = policy.cost.llm().zip(self.llm_call) {
            return Some(call.final_cost(cost, prices).unwrap_or(usual));
        }
        let header = policy.cost.response_header.as_deref();
        match self.costs.iter().find(|(name, _)| header == Some(*name)) {
            Some((_, cost)) => Some(*cost),
            None => self.is_complete.then_some(usual),
        }
    }
}

/// No client may see a cost, whichever policies its request came under. So all of them are taken.
fn take_costs(config: &Config, take: impl Fn(&str) -> Option<Vec<u8>>) -> Vec<(&str, Units)> {
    let names = config.cost_headers.iter().map(String::as_str);
    names.filter_map(|name| Some((name, parse_cost(&take(name)?)?))).collect()
}

fn parse_code(value: Vec<u8>) -> Option<u16> {
    str::from_utf8(&value).ok()?.trim().parse().ok()
}

/// Reads the value of a cost header. A fraction is rounded up.
fn parse_cost(value: &[u8]) -> Option<Units> {
    let text = str::from_utf8(value).ok()?.trim();
    // The standard parser also reads "inf", which is no cost that an origin could mean.
    let number: f64 =
        text.parse().ok().filter(|_| text.ends_with(|last: char| !last.is_alphabetic()))?;
    let whole = number as Units;
    (number >= 0.0).then(|| whole.saturating_add(((whole as f64) < number).into()))
}
