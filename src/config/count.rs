//! A policy's `count`: which responses are charged.

use core::fmt;

use super::json::{Node, Object};
use crate::config::Cost;
use crate::prelude::*;
use crate::{Algorithm, Rule, grpc_status};

pub const COUNT_FIELDS: &[&str] = &["status", "grpc_status", "reserve", "distinct"];
const MAX_STATUSES: usize = 500;
const LOWEST_ERROR_STATUS: u16 = 400;

/// The responses that a policy counts, if not all. At least one of the lists has an entry.
#[derive(Clone, Debug)]
pub struct Count {
    pub statuses: Vec<StatusPattern>,
    pub grpc_statuses: Vec<u16>,
    /// Whether a request is charged while its response is unknown.
    pub reserves: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatusPattern {
    Exactly(u16),
    /// The statuses that start with this digit, as in `4xx`.
    Class(u16),
}

/// What a response has told of its result so far.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ResponseStatus {
    pub http: Option<u16>,
    pub grpc: Option<u16>,
    /// Whether its content type is gRPC's, so that it owes a `grpc-status`.
    pub is_grpc: bool,
}

impl Count {
    /// Whether a response counts. `None` if a `grpc-status` in its trailers may yet decide that.
    ///
    /// A response whose status the host does not give is counted, since it may be a failure.
    pub(crate) fn covers(&self, status: ResponseStatus) -> Option<bool> {
        if status.http.is_none_or(|http| self.statuses.iter().any(|listed| listed.covers(http))) {
            Some(true)
        } else if self.grpc_statuses.is_empty() {
            Some(false)
        } else {
            status.grpc.map(|code| self.grpc_statuses.contains(&code))
        }
    }

    /// Whether a response counts that has ended with no `grpc-status`. One that is not gRPC is left to
    /// `status`. Without that field any error counts, so that a client cannot escape by another protocol.
    pub(crate) fn covers_without_grpc_status(&self, status: ResponseStatus) -> bool {
        let is_error = status.http.is_none_or(|http| http >= LOWEST_ERROR_STATUS);
        status.is_grpc || (is_error && self.statuses.is_empty())
    }
}

impl StatusPattern {
    fn covers(self, status: u16) -> bool {
        match self {
            StatusPattern::Exactly(listed) => status == listed,
            StatusPattern::Class(digit) => status / 100 == digit,
        }
    }
}

impl fmt::Display for StatusPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            StatusPattern::Exactly(status) => write!(f, "{status}"),
            StatusPattern::Class(digit) => write!(f, "{digit}xx"),
        }
    }
}

pub fn count(policy: &Object, rule: Option<Rule>, cost: Option<&Cost>) -> Option<Option<Count>> {
    let Some(node) = policy.get("count") else { return Some(None) };
    let fields = node.object(COUNT_FIELDS)?;
    if fields.get("distinct").is_some()
        && fields.get("status").or(fields.get("grpc_status")).is_none()
    {
        fields.useless("reserve", "without \"status\" every request counts at once");
        return Some(None);
    }
    let algorithm = rule.map(|rule| rule.algorithm);
    if algorithm == Some(Algorithm::LeakyBucket) {
        node.reject(
            "cannot work on a queue, which has to pace a request before its answer is known",
        );
    } else if algorithm == Some(Algorithm::Concurrency) {
        node.reject(
            "cannot work with \"concurrency\", which frees a permit whatever the answer is",
        );
    } else if cost.is_some_and(|cost| cost.response_header.is_some()) {
        node.reject("cannot work with \"response_header\", as both say what an answer costs");
    } else if cost.is_some_and(|cost| cost.llm().is_some()) {
        node.reject("cannot work with \"llm\", as both say what an answer costs");
    }
    let grpc_statuses =
        fields.optional("grpc_status", vec![], |list| list.nonempty_list(MAX_STATUSES, grpc_code));
    let read_statuses = |list: Node| list.nonempty_list(MAX_STATUSES, status_pattern);
    let statuses = match fields.get("grpc_status") {
        Some(_) => fields.optional("status", vec![], read_statuses),
        None => fields.require("status").and_then(read_statuses),
    };
    let reserves = fields.optional("reserve", true, Node::boolean);
    Some(Some(Count { statuses: statuses?, grpc_statuses: grpc_statuses?, reserves: reserves? }))
}

fn status_pattern(node: Node) -> Option<StatusPattern> {
    if node.as_text().is_none() {
        return node.integer(100..=599).map(|status| StatusPattern::Exactly(status as u16));
    }
    node.parsed(|text| match text.trim().as_bytes() {
        [digit @ b'1'..=b'5', b'x' | b'X', b'x' | b'X'] => {
            Ok(StatusPattern::Class((digit - b'0').into()))
        }
        _ => Err("must be a number without quotes, or a class from \"1xx\" to \"5xx\""),
    })
}

fn grpc_code(node: Node) -> Option<u16> {
    let named: Vec<(&str, u16)> = grpc_status::NAMES.into_iter().zip(0..).collect();
    match node.as_text() {
        Some(_) => node.choice(&named),
        None => node.integer(0..=named.len() as u32 - 1).map(|code| code as u16),
    }
}
