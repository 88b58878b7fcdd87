//! What Levee counts, and what to do about the counts that point to a mistake in the set-up.

use crate::config::Action;
use crate::decision::LimitStatus;

/// Something that is counted once for the whole filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stat {
    Denied,
    RepeatedKey,
    Eviction,
    UnverifiedAddress,
    UntrustedForwarder,
    Call,
    CallFailed,
    CallRejected,
    WrongToken,
    MissingCluster,
    OtherPolicyFile,
    DecidedAlone,
    UnknownTier,
    ChargeDropped,
    QueueFull,
    BlockedConnection,
    LimitedConnection,
    ShadowConnection,
    NoServerLimit,
    LateCall,
    LookupAwaited,
    GuessedKey,
    PresumedKey,
    RefundDropped,
    WaitingFull,
    OlderLimiter,
    UnreadableBody,
    BodiesFull,
    RefusedQuery,
    EstimatedUsage,
    ClosedSocket,
    FloodedSocket,
    BrokenSocket,
    Shed,
    Paused,
    TooManyValues,
}

impl Stat {
    pub const ALL: [Stat; 36] = [
        Stat::Denied,
        Stat::RepeatedKey,
        Stat::Eviction,
        Stat::UnverifiedAddress,
        Stat::UntrustedForwarder,
        Stat::Call,
        Stat::CallFailed,
        Stat::CallRejected,
        Stat::WrongToken,
        Stat::MissingCluster,
        Stat::OtherPolicyFile,
        Stat::DecidedAlone,
        Stat::UnknownTier,
        Stat::ChargeDropped,
        Stat::QueueFull,
        Stat::BlockedConnection,
        Stat::LimitedConnection,
        Stat::ShadowConnection,
        Stat::NoServerLimit,
        Stat::LateCall,
        Stat::LookupAwaited,
        Stat::GuessedKey,
        Stat::PresumedKey,
        Stat::RefundDropped,
        Stat::WaitingFull,
        Stat::OlderLimiter,
        Stat::UnreadableBody,
        Stat::BodiesFull,
        Stat::RefusedQuery,
        Stat::EstimatedUsage,
        Stat::ClosedSocket,
        Stat::FloodedSocket,
        Stat::BrokenSocket,
        Stat::Shed,
        Stat::Paused,
        Stat::TooManyValues,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Stat::Denied => "denied",
            Stat::RepeatedKey => "repeated_key",
            Stat::UnreadableBody => "body.unreadable",
            Stat::BodiesFull => "body.memory_full",
            Stat::RefusedQuery => "graphql.refused",
            Stat::EstimatedUsage => "llm.estimated",
            Stat::ClosedSocket => "websocket.closed",
            Stat::FloodedSocket => "websocket.flooded",
            Stat::BrokenSocket => "websocket.broken",
            Stat::Shed => "shed",
            Stat::Paused => "pauses",
            Stat::TooManyValues => "distinct.exceeded",
            Stat::Eviction => "live_evictions",
            Stat::UnverifiedAddress => "unverified_address",
            Stat::UntrustedForwarder => "untrusted_forwarder",
            Stat::Call => "central.calls",
            Stat::CallFailed => "central.failed_calls",
            Stat::CallRejected => "central.rejected_calls",
            Stat::WrongToken => "central.wrong_token",
            Stat::MissingCluster => "central.missing_cluster",
            Stat::OtherPolicyFile => "central.other_policy_file",
            Stat::DecidedAlone => "central.decided_alone",
            Stat::UnknownTier => "unknown_tier",
            Stat::ChargeDropped => "central.dropped_charges",
            Stat::QueueFull => "queue_full",
            Stat::NoServerLimit => "central.no_server_limit",
            Stat::LateCall => "central.late_calls",
            Stat::LookupAwaited => "central.awaited_lookups",
            Stat::GuessedKey => "central.guessed_keys",
            Stat::PresumedKey => "central.presumed_keys",
            Stat::RefundDropped => "central.dropped_refunds",
            Stat::WaitingFull => "central.waiting_full",
            Stat::OlderLimiter => "central.older_limiter",
            Stat::BlockedConnection => "connections.blocked",
            Stat::LimitedConnection => "connections.limited",
            Stat::ShadowConnection => "connections.shadow_limited",
        }
    }

    /// For a stat that points to a mistake in the set-up: what happened, and the fix.
    pub fn advice(self) -> Option<&'static str> {
        match self {
            Stat::Denied
            | Stat::RepeatedKey
            | Stat::UnreadableBody
            | Stat::RefusedQuery
            | Stat::EstimatedUsage
            | Stat::ClosedSocket
            | Stat::FloodedSocket
            | Stat::BrokenSocket
            | Stat::Shed
            | Stat::Paused
            | Stat::TooManyValues
            | Stat::Call
            | Stat::DecidedAlone
            | Stat::LookupAwaited
            | Stat::PresumedKey
            | Stat::BlockedConnection
            | Stat::LimitedConnection
            | Stat::ShadowConnection => None,
            Stat::NoServerLimit => Some(
                "the rate-limit server has no limit for a descriptor, so it admits those requests. Give \
                 it one for each central policy, in the domain that central.domain names",
            ),
            Stat::BodiesFull => Some(
                "a worker holds 64 MiB of bodies, and answers 503 to the requests that have held most for \
                 longest. Add a per-address policy on that route, or lower max_body",
            ),
            Stat::QueueFull => Some(
                "a worker holds 10000 requests in queues, and refuses more that would have to wait. \
                 Lower burst, or add a per-address limit before the queue",
            ),
            Stat::CallFailed => Some(
                "the limiter did not answer, so central policies follow their on_failure until it \
                 does. Check that `levee serve` runs where the cluster points, and that \
                 central.timeout is long enough",
            ),
            Stat::LateCall => Some(
                "the limiter answers later than central.timeout, so requests follow their on_failure and \
                 are settled afterwards. Move the limiter and its store nearer, or raise central.timeout \
                 above the time that central.call_milliseconds shows",
            ),
            Stat::GuessedKey => Some(
                "some keys were not looked up and count as anonymous, because their address sends many \
                 unknown keys or the directory cannot keep up. Add a per-address policy if that is a \
                 flood, and otherwise make the keys endpoint faster",
            ),
            Stat::RefundDropped => Some(
                "too many refunds wait for the limiter to keep them all, so some callers stay charged for \
                 units that they did not use. Bring the limiter and its store back",
            ),
            Stat::WaitingFull => Some(
                "a worker holds 20000 requests for the limiter, and answers 503 to more, those without a \
                 valid key first. Add a per-address policy, which stops a flood before it gets there",
            ),
            Stat::OlderLimiter => Some(
                "the limiter is older than this module, so calls leave out what it does not know, and \
                 requests that it cannot decide in time follow their on_failure. Upgrade the limiter",
            ),
            Stat::CallRejected => Some(
                "what the limiter's cluster leads to turned a call down. Check that it is `levee \
                 serve`, that both sides agree on TLS, central.protocol and central.domain, and that it \
                 is new enough to read this proxy's policy file",
            ),
            Stat::WrongToken => Some(
                "the limiter refused this proxy's token. Give both the same LEVEE_TOKEN, and in Envoy pass it \
                 to the module with vm_config.environment_variables.host_env_keys",
            ),
            Stat::MissingCluster => Some(
                "the proxy has no cluster for the limiter. Add one named levee that leads to `levee \
                 serve`, or put its name in central.cluster in the policy file",
            ),
            Stat::OtherPolicyFile => Some(
                "the limiter has another policy file than this proxy, and its numbers win. That is \
                 expected during a rollout; otherwise give both the same file",
            ),
            Stat::UnknownTier => Some(
                "a caller has a tier that no policy names, and gets the limits of anonymous_tier. \
                 Add that tier to the policy file, or correct it where keys are kept",
            ),
            Stat::ChargeDropped => Some(
                "too many callers were admitted without the limiter to keep count of them all, so \
                 some will not be charged. Bring the limiter back",
            ),
            Stat::Eviction => Some(
                "the counter table is full, so the least-used live counters are being evicted. \
                 If this is ordinary traffic, raise table.slots in the policy file",
            ),
            Stat::UnverifiedAddress => Some(
                "a request's address is missing or comes from a header that clients can forge. All \
                 such requests share one counter per policy, and are denied if deny lists addresses. \
                 Set use_remote_address: true in Envoy and list your load balancers in \
                 client_ip.trusted_proxies, or set client_ip.trust_proxy_address if Envoy is already \
                 set up to find the real client",
            ),
            Stat::UntrustedForwarder => Some(
                "a peer with a private address forwards for other clients, and they are all counted \
                 as that one peer. If it is your load balancer, list it in client_ip.trusted_proxies",
            ),
        }
    }
}

/// Something that is counted for each policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PolicyStat {
    Allowed,
    Refused,
    ShadowRefused,
    Tagged,
    Delayed,
    Blocks,
    /// Responses that `count` counted.
    Counted,
}

impl PolicyStat {
    /// `None` for a policy that had room for a request which another one refused.
    pub fn of(status: &LimitStatus, is_admitted: bool) -> Option<PolicyStat> {
        match (status.wait, status.action) {
            (Some(_), Action::Refuse) => Some(PolicyStat::Refused),
            (Some(_), Action::Shadow) => Some(PolicyStat::ShadowRefused),
            _ if !is_admitted => None,
            (Some(_), Action::Tag) => Some(PolicyStat::Tagged),
            (None, _) => Some(PolicyStat::Allowed),
        }
    }
}

pub const POLICY_STATS: [&str; 7] =
    ["allowed", "refused", "shadow_refused", "tagged", "delayed", "blocks", "counted"];
