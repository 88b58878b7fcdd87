//! Builds what clients are told: the responses to refused requests, and the rate-limit headers.

mod dialects;

use crate::config::{Action, HeaderStyle, JSON};
use crate::grpc_status::{INVALID_ARGUMENT, PERMISSION_DENIED, RESOURCE_EXHAUSTED, UNAVAILABLE};
use crate::prelude::*;
use crate::{
    Algorithm, Amount, Config, Decision, LimitStatus, Millis, Outcome, Policy, Timestamp, Units,
};

/// The request header that tells the origin which policies with `action: "tag"` the request has
/// exceeded.
pub const TAG_HEADER: &str = "x-levee-exceeded";
/// Many servers read `_` in a header's name as `-`, so a client could forge the tag under any of these
/// names.
pub const TAG_SPELLINGS: [&str; 4] =
    [TAG_HEADER, "x_levee_exceeded", "x-levee_exceeded", "x_levee-exceeded"];

/// The request header that tells the origin which policies have admitted the request past their limits.
pub const OVERAGE_HEADER: &str = "x-levee-overage";
pub const OVERAGE_SPELLINGS: [&str; 4] =
    [OVERAGE_HEADER, "x_levee_overage", "x-levee_overage", "x_levee-overage"];

/// The response header that tells a client what its GraphQL request has cost.
pub const COST_HEADER: &str = "x-ratelimit-cost";

/// The usage page without the limiter. Its security policy names its style by a hash, so they change together.
const USAGE_UNAVAILABLE: &str = include_str!("usage_unavailable.html");

/// Some SDKs sleep through any `Retry-After`, even one of weeks, unless they are told not to retry.
const LONGEST_AUTOMATIC_RETRY: Millis = Millis::MINUTE;

/// The IETF draft's headers are structured fields, whose parsers reject an integer of 16 digits.
const MAX_STRUCTURED_INTEGER: u64 = 999_999_999_999_999;

/// A response that the proxy gives in place of the origin's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    pub status: u32,
    /// The status that a gRPC caller gets in place of the HTTP status.
    pub grpc_status: u16,
    /// The reason for this response, as one word for the proxy's access log.
    pub details: &'static str,
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
}

impl Reply {
    /// Builds the response for a decision. Returns `None` if the request goes on to the origin.
    pub fn to(decision: &Decision, config: &Config, now: Timestamp) -> Option<Reply> {
        match decision.outcome {
            Outcome::Admitted => None,
            Outcome::Limited => {
                let refusal = decision.refusal()?;
                if let Some(policy) =
                    config.policies.get(refusal.policy).filter(|policy| policy.is_adaptive())
                {
                    return Some(Reply::shed(refusal, policy));
                }
                let plain = Reply::limited(refusal, decision, config, now);
                Some(dialects::limited(plain, refusal, decision, config))
            }
            Outcome::Unreadable(fault) => Some(dialects::unreadable(fault, decision.dialect)),
            Outcome::QueryRefused(refusal) => Some(dialects::refused_query(refusal)),
            Outcome::Unavailable(_) => Some(Reply::unavailable()),
            Outcome::Denied => Some(Reply::denied(decision, config)),
            Outcome::RepeatedKey => Some(Reply::error(400, INVALID_ARGUMENT, "levee_repeated_key")),
        }
    }

    /// Builds the usage page from the limiter's response, which is a status in two bytes and then the
    /// page. Without a response from the limiter, the client gets a 503.
    pub fn usage(response: Option<&[u8]>, is_html: bool) -> Reply {
        let mut reply = match response.and_then(<[u8]>::split_first_chunk) {
            Some((status, page)) => Reply {
                status: u16::from_le_bytes(*status).into(),
                grpc_status: INVALID_ARGUMENT,
                details: "levee_usage",
                headers: uncached(JSON),
                body: String::from_utf8_lossy(page).into(),
            },
            None if is_html => Reply { body: USAGE_UNAVAILABLE.into(), ..Reply::unavailable() },
            None => Reply::unavailable(),
        };
        if is_html {
            dialects::set_header(&mut reply, "content-type", "text/html; charset=utf-8".into());
            // The page has the rest of its security policy itself, but this part works only in a header.
            reply.headers.push(("content-security-policy", "frame-ancestors 'none'".into()));
        }
        reply
    }

    /// Whether [`usage`](Reply::usage) would say that the limiter is unavailable.
    pub(crate) fn is_usage_unavailable(response: Option<&[u8]>) -> bool {
        response
            .and_then(<[u8]>::first_chunk)
            .is_none_or(|status| u16::from_le_bytes(*status) == 503)
    }

    pub fn not_started() -> Reply {
        Reply::error(503, UNAVAILABLE, "levee_rate_limiter_refused_to_start")
    }

    fn unavailable() -> Reply {
        let mut reply = Reply::error(503, UNAVAILABLE, "levee_limiter_unavailable");
        reply.headers.push(("retry-after", "1".into()));
        reply
    }

    fn error(status: u32, grpc_status: u16, details: &'static str) -> Reply {
        let body = format!(r#"{{"error": "{}"}}"#, details.trim_start_matches("levee_"));
        Reply { status, grpc_status, details, headers: uncached(JSON), body }
    }

    /// The client has used up nothing of its own, so it gets no rate-limit headers.
    fn shed(refusal: &LimitStatus, policy: &Policy) -> Reply {
        let mut reply = Reply::error(503, UNAVAILABLE, "levee_overloaded");
        let retry_after = refusal.reset.whole_seconds().max(1).to_string();
        if let Some(own) = &policy.response {
            reply.headers = uncached(&own.content_type);
            reply.body = own.filled_in(&retry_after, &refusal.limit.to_string(), &policy.name);
        }
        reply.headers.push(("retry-after", retry_after));
        reply
    }

    fn denied(decision: &Decision, config: &Config) -> Reply {
        let mut reply = Reply::error(403, PERMISSION_DENIED, "levee_denied");
        if let Some(policy) =
            decision.refusal().and_then(|status| config.policies.get(status.policy))
            && let Some(own) = policy.response.as_ref().filter(|_| policy.denies())
        {
            reply.headers = uncached(&own.content_type);
            reply.body = own.text.replace("{policy}", &policy.name);
        }
        reply
    }

    fn limited(
        refusal: &LimitStatus,
        decision: &Decision,
        config: &Config,
        now: Timestamp,
    ) -> Reply {
        let seconds = refusal.reset.whole_seconds().max(1);
        let (wait, retry_after) = (Millis::SECOND.times(seconds), seconds.to_string());
        let template = &config.response;
        let policy = config.policies.get(refusal.policy);
        let own = policy.and_then(|policy| policy.response.as_ref()).unwrap_or(&template.body);
        let limit = amount(refusal, refusal.limit, config).to_string();
        let body = own.filled_in(&retry_after, &limit, policy.map_or("", |policy| &policy.name));
        let mut headers = uncached(&own.content_type);
        let states_wait = template.max_retry_after.is_none_or(|longest| wait <= longest);
        if states_wait {
            headers.push(("retry-after", retry_after));
        }
        // An SDK that is not told how long to wait would retry within seconds, and be refused again.
        if wait > LONGEST_AUTOMATIC_RETRY || !states_wait {
            headers.push(("x-should-retry", "false".into()));
        }
        let shown = decision.statuses.iter().filter(|s| s.refuses() || is_advertised(s, config));
        describe(refusal, shown, config, now, &mut |name, value| {
            headers.push((name, value.into()))
        });
        Reply {
            status: 429,
            grpc_status: RESOURCE_EXHAUSTED,
            details: "levee_rate_limited",
            headers,
            body,
        }
    }
}

/// The request headers that only Levee may send to the origin under this file, in every spelling.
pub fn reserved_headers(config: &Config) -> Vec<&'static str> {
    let mut names = Vec::new();
    if config.policies.iter().any(|policy| policy.action == Action::Tag) {
        names.extend(TAG_SPELLINGS);
    }
    if config.policies.iter().any(Policy::has_overage) {
        names.extend(OVERAGE_SPELLINGS);
    }
    names
}

/// Returns the headers that every reply starts with. A reply is about one caller, so no cache may serve
/// it to another.
fn uncached(content_type: &str) -> Vec<(&'static str, String)> {
    vec![("content-type", content_type.into()), ("cache-control", "no-store".into())]
}

/// Whether the origin's response to an admitted request gets any rate-limit header.
pub fn advertises(statuses: &[LimitStatus], config: &Config) -> bool {
    statuses.iter().any(|status| is_advertised(status, config))
}

/// Passes each rate-limit header for an admitted request to `set`. `now` is when the request was
/// decided.
pub fn advertise(
    statuses: &[LimitStatus],
    config: &Config,
    now: Timestamp,
    set: &mut impl FnMut(&'static str, &str),
) {
    let shown = statuses.iter().filter(|s| is_advertised(s, config));
    let is_money =
        |s: &LimitStatus| config.policies.get(s.policy).is_some_and(Policy::counts_money);
    // Money and a count can be compared only by the share that is left of each, here in millionths.
    let has_money = shown.clone().any(is_money);
    let left = |s: &LimitStatus| {
        if has_money {
            u128::from(s.remaining) * 1_000_000 / u128::from(s.limit.max(1))
        } else {
            s.remaining.into()
        }
    };
    if let Some(nearest) = shown.clone().min_by_key(|s| (left(s), core::cmp::Reverse(s.reset))) {
        describe(nearest, shown, config, now, set);
    }
}

fn amount(status: &LimitStatus, units: Units, config: &Config) -> Amount {
    config.policies.get(status.policy).map(Policy::denomination).unwrap_or_default().amount(units)
}

/// The limit as a header gives it. Clients parse every style's numbers as integers.
fn limit(status: &LimitStatus, config: &Config) -> u64 {
    amount(status, status.limit, config).whole()
}

fn remaining(status: &LimitStatus, config: &Config) -> u64 {
    amount(status, status.remaining, config).whole()
}

fn is_advertised(status: &LimitStatus, config: &Config) -> bool {
    status.action != Action::Shadow
        && config.policies.get(status.policy).is_some_and(|policy| policy.advertise)
}

/// Writes the headers of each configured style. A header with one value describes `nearest`, the limit
/// that matters most to the client. The IETF draft's headers list every limit in `shown`.
fn describe<'s>(
    nearest: &LimitStatus,
    shown: impl Iterator<Item = &'s LimitStatus> + Clone,
    config: &Config,
    now: Timestamp,
    set: &mut impl FnMut(&'static str, &str),
) {
    if !config.response.styles.is_empty()
        && let Some(status) = shown.clone().find(|status| status.overage.used > 0)
    {
        describe_overage(status, config, set);
    }
    for style in &config.response.styles {
        let (names, reset) = match style {
            HeaderStyle::XRateLimit => (
                ["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"],
                reset_time(nearest, config, now) - Timestamp(0),
            ),
            HeaderStyle::RateLimit => {
                (["ratelimit-limit", "ratelimit-remaining", "ratelimit-reset"], nearest.reset)
            }
            HeaderStyle::Draft11 => {
                list(&shown.clone().collect::<Vec<_>>(), config, now, set);
                continue;
            }
        };
        for (name, value) in names.into_iter().zip([
            limit(nearest, config),
            remaining(nearest, config),
            reset.whole_seconds(),
        ]) {
            set(name, itoa::Buffer::new().format::<u64>(value));
        }
    }
}

/// The limiter measures the time to a reset a moment before its response arrives. Adding that time to
/// `now` would pass the end of a fixed window, and be rounded up to the second after it.
fn reset_time(status: &LimitStatus, config: &Config, now: Timestamp) -> Timestamp {
    let (estimate, end) = (now + status.reset, status.window.around(now).end);
    let shape = config.policies.get(status.policy).and_then(Policy::shape);
    let is_fixed = shape.is_some_and(|rule| rule.algorithm == Algorithm::FixedWindow);
    let is_end = is_fixed && status.blocked_for.is_none() && estimate - end < Millis::SECOND;
    if is_end { estimate.min(end) } else { estimate }
}

/// No style has a place for overage, so all of them share these headers.
fn describe_overage(
    status: &LimitStatus,
    config: &Config,
    set: &mut dyn FnMut(&'static str, &str),
) {
    let whole = |units| amount(status, units, config).whole().to_string();
    set("x-ratelimit-overage", &whole(status.overage.used));
    if let Some(remaining) = status.overage.remaining() {
        set("x-ratelimit-overage-remaining", &whole(remaining));
    }
}

fn list(
    shown: &[&LimitStatus],
    config: &Config,
    now: Timestamp,
    set: &mut dyn FnMut(&'static str, &str),
) {
    let joined = |parameters: &dyn Fn(&LimitStatus) -> String| {
        let item = |s: &&LimitStatus| {
            Some(format!("\"{}\";{}", config.policies.get(s.policy)?.name, parameters(s)))
        };
        shown.iter().filter_map(item).collect::<Vec<_>>().join(", ")
    };
    set(
        "ratelimit",
        &joined(&|s| {
            let remaining = remaining(s, config).min(MAX_STRUCTURED_INTEGER);
            format!("r={remaining};t={}", until_more(s, config).whole_seconds())
        }),
    );
    set("ratelimit-policy", &joined(&|s| quota_policy(s, config, now)));
}

/// Returns the draft's `t` parameter. A client that is told `r=0` waits for `t` seconds, so for an empty
/// bucket this is the time until its next token, and not until it is full.
fn until_more(status: &LimitStatus, config: &Config) -> Millis {
    let is_bucket = config
        .policies
        .get(status.policy)
        .and_then(|policy| policy.shape())
        .is_some_and(|rule| rule.algorithm.is_bucket());
    match is_bucket && status.remaining == 0 && status.wait.is_none() {
        true => status.reset.min(Millis(status.window.length().0.div_ceil(status.limit.max(1)))),
        false => status.reset,
    }
}

fn quota_policy(status: &LimitStatus, config: &Config, now: Timestamp) -> String {
    if config.policies.get(status.policy).is_some_and(Policy::holds_permits) {
        return format!("q={};qu=\"concurrent-requests\"", status.limit);
    }
    let window = status.window.around(now);
    let length = window.end - window.start;
    let limit = limit(status, config).min(MAX_STRUCTURED_INTEGER);
    // The draft's window is optional and in whole seconds, and rounding it would misstate the rate.
    match length.0.is_multiple_of(Millis::SECOND.0) {
        true => format!("q={limit};w={}", length.whole_seconds()),
        false => format!("q={limit}"),
    }
}
