//! The filter's side of Envoy's rate-limit protocol, RLS v3.
//!
//! Each call is about one policy, because Limitador answers for a call as a whole and takes one cost.

pub mod messages;

use prost::Message;
use prost::bytes::Bytes;

use self::messages::{
    Descriptor, DescriptorStatus, Duration, Entry, HeaderValue, OK, OVER_LIMIT, RateLimitRequest,
    RateLimitResponse,
};
use crate::account::Subject;
use crate::algorithm::narrow;
use crate::config::Action;
use crate::prelude::*;
use crate::request::key::hex;
use crate::{LimitStatus, Millis, Rule, Units};

pub const PATH: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";

// The entries of the filter's descriptors.
pub const POLICY: &str = "policy";
pub const TIER: &str = "tier";
pub const CLIENT: &str = "client";
/// The only entry of a call that just asks whether the server is back.
pub const PROBE: &str = "probe";

/// The most that a client is told to wait when the server does not say.
const LONGEST_GUESS: Millis = Millis::MINUTE;

/// What a server said of one descriptor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Status {
    is_over: bool,
    is_refused: bool,
    limit: Option<Units>,
    remaining: Option<Units>,
    reset: Option<Millis>,
    /// The server has said that none of its limits matches.
    pub is_unmatched: bool,
}

pub(crate) fn probe(domain: &str) -> Vec<u8> {
    call(domain, &[(PROBE, "levee")], 1)
}

pub(crate) fn ask(
    domain: &str,
    policy: &str,
    tier: Option<&str>,
    client: &Subject,
    cost: Units,
) -> Vec<u8> {
    let (policy, client) = ((POLICY, policy), hex(client));
    match tier {
        Some(tier) => call(domain, &[policy, (TIER, tier), (CLIENT, &client)], cost),
        None => call(domain, &[policy, (CLIENT, &client)], cost),
    }
}

/// A RateLimitRequest in its gRPC frame.
fn call(domain: &str, entries: &[(&str, &str)], hits: Units) -> Vec<u8> {
    let entry = |(key, value): &(&str, &str)| Entry {
        key: Bytes::copy_from_slice(key.as_bytes()),
        value: Bytes::copy_from_slice(value.as_bytes()),
    };
    let descriptor =
        Descriptor { entries: entries.iter().map(entry).collect(), ..Descriptor::default() };
    let request = RateLimitRequest {
        domain: domain.into(),
        descriptors: vec![descriptor],
        hits_addend: narrow(hits),
    };
    frame(&request.encode_to_vec())
}

pub fn frame(message: &[u8]) -> Vec<u8> {
    [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat()
}

/// The message in a gRPC body, unless the body is something else.
pub fn unframe(body: &[u8]) -> Option<&[u8]> {
    let (length, message) = body.strip_prefix(&[0])?.split_first_chunk()?;
    (u32::from_be_bytes(*length) as usize == message.len()).then_some(message)
}

impl Status {
    /// Reads a RateLimitResponse. `None` if it is malformed, or neither admits nor refuses.
    pub fn read(message: &[u8]) -> Option<Status> {
        let response = RateLimitResponse::decode(message).ok()?;
        let is_refused = match response.overall_code {
            OK => false,
            OVER_LIMIT => true,
            _ => return None,
        };
        Some(match response.statuses.first() {
            Some(status) => Status::from_descriptor(status, is_refused),
            None => Status::from_headers(&response.response_headers_to_add, is_refused),
        })
    }

    fn from_descriptor(status: &DescriptorStatus, is_refused: bool) -> Status {
        let limit = status.current_limit.as_ref().map(|limit| limit.requests_per_unit.into());
        let is_over = is_refused || status.code == OVER_LIMIT;
        Status {
            is_over,
            is_refused,
            limit,
            remaining: limit.is_some().then_some(status.limit_remaining.into()),
            reset: status.duration_until_reset.as_ref().map(rounded_up),
            is_unmatched: limit.is_none() && status.limit_remaining == 0 && !is_over,
        }
    }

    /// Limitador gives no statuses. If asked to, it gives headers, with the reset rounded down.
    fn from_headers(headers: &[HeaderValue], is_refused: bool) -> Status {
        let leading_number = |name: &str| {
            let header =
                headers.iter().find(|header| header.key.eq_ignore_ascii_case(name.as_bytes()))?;
            header
                .value
                .split(|letter: char| !letter.is_ascii_digit())
                .next()?
                .parse::<Units>()
                .ok()
        };
        Status {
            is_over: is_refused,
            is_refused,
            limit: leading_number("x-ratelimit-limit"),
            remaining: leading_number("x-ratelimit-remaining"),
            reset: leading_number("x-ratelimit-reset")
                .map(|seconds| Millis::SECOND.times(seconds.saturating_add(1))),
            is_unmatched: false,
        }
    }

    /// `None` if the request passes and the server has not said what is left.
    pub fn limit_status(self, policy: usize, action: Action, rule: &Rule) -> Option<LimitStatus> {
        let reset = self.reset.unwrap_or(rule.window.length().min(LONGEST_GUESS));
        Some(LimitStatus {
            policy,
            // A server in shadow mode passes the call, and says over the limit only for the descriptor.
            action: if self.is_over && !self.is_refused { Action::Shadow } else { action },
            limit: self.limit.unwrap_or(rule.limit),
            window: rule.window,
            remaining: self.remaining.or(self.is_over.then_some(0))?,
            reset,
            wait: self.is_over.then_some(reset),
            delay: Millis::ZERO,
            blocked_for: None,
            overage: Default::default(),
        })
    }
}

/// A negative duration means that the time has come, so it counts as zero.
fn rounded_up(duration: &Duration) -> Millis {
    let seconds = u64::try_from(duration.seconds).unwrap_or(0);
    let nanoseconds = u64::try_from(duration.nanos).unwrap_or(0);
    Millis::SECOND.times(seconds) + Millis(nanoseconds.div_ceil(1_000_000))
}
