//! Rejects the fields of a policy file that need a feature which the host lacks.

use super::json::Object;
use super::policy_entry::POLICY_FIELDS;
use crate::config::{Action, Condition};
use crate::prelude::*;
use crate::request::client_ip::ClientIp;
use crate::request::key::Part;
use crate::{Config, Millis};

/// `lacks` is a comma-separated list of the host's missing features, such as `queues,calls`.
pub fn reject_unsupported_fields(file: &Object, config: &Config, lacks: &str) {
    const CLAIMS: (&str, &str) = ("claims", "verified JWTs");
    const CERTIFICATES: (&str, &str) = ("certificates", "client certificates");
    const QUEUES: (&str, &str) = ("queues", "way to hold a request until its turn");
    const CALLS: (&str, &str) = ("calls", "way to call the limiter");
    const HEADERS: (&str, &str) = ("headers", "way to read and set whole headers");
    const ANSWERS: (&str, &str) = ("answers", "way to see every answer");
    const BODIES: (&str, &str) = ("bodies", "way to hold and read a request's body");
    const WEBSOCKETS: (&str, &str) = ("websockets", "way to read a WebSocket's frames");
    const HELD_HEADERS: (&str, &str) = (
        "held_headers",
        "way to hold the headers while it reads the body, so the tag would come too late. In Envoy, set \
         allow_on_headers_stop_iteration to true, and the VM's variable LEVEE_HOLDS_HEADERS to 1",
    );
    const DISCONNECTS: (&str, &str) = (
        "disconnects",
        "way to learn that a client has left. In Workers, set the compatibility flag enable_request_signal",
    );
    const UPTIME: (&str, &str) =
        ("uptime", "proxies that last long enough to learn an origin's limit");
    const LONG_SYNCS: (&str, &str) = ("uptime", "proxies that are sure to outlast more than 5s");
    const TRAILERS: (&str, &str) =
        ("trailers", "way to read trailers, which \"grpc_status\" needs");

    let reject = |object: &Object, field: &str, is_used: bool, (name, lacking): (&str, &str)| {
        if is_used && lacks.split(',').any(|lacked| lacked.trim() == name) {
            object.useless(field, &alloc::format!("this host has no {lacking}"));
        }
    };
    reject(file, "connections", true, ("connections", "connection filter"));
    reject(file, "identity", true, CLAIMS);
    reject(file, "client_ip", matches!(config.client_ip, ClientIp::Forwarded { .. }), HEADERS);
    reject(file, "central", true, CALLS);
    reject(file, "central", config.central.speaks_rls, ("grpc", "gRPC for the protocol \"rls\""));
    for (field, list) in [("exempt", &config.exempt), ("deny", &config.deny)] {
        reject(file, field, !list.spiffe_ids.is_empty(), CERTIFICATES);
        reject(file, field, !list.accounts.is_empty() && config.needs_key_directory(), CALLS);
    }
    let entries = file.get("policies").into_iter().flat_map(|list| list.items());
    for (fields, policy) in
        entries.filter_map(|entry| entry.object(POLICY_FIELDS)).zip(&config.policies)
    {
        reject(&fields, "algorithm", policy.queues(), QUEUES);
        reject(&fields, "algorithm", policy.queues() || policy.holds_permits(), DISCONNECTS);
        reject(&fields, "max_wait", policy.fair_queue.is_some(), QUEUES);
        for lacking in [QUEUES, ANSWERS, UPTIME] {
            reject(&fields, "algorithm", policy.is_adaptive(), lacking);
        }
        reject(&fields, "sync_every", policy.sync_every > Some(Millis(5_000)), LONG_SYNCS);
        reject(&fields, "obey_retry_after", policy.obedience.is_some(), ANSWERS);
        reject(&fields, "cost", policy.cost.llm().is_some(), DISCONNECTS);
        let is_in_header = |part: &Part| match part {
            Part::ApiKey => config.api_key.iter().any(|source| source.header().is_some()),
            part => matches!(part, Part::Header(_) | Part::Cookie(_)),
        };
        let readers: [(&str, Vec<&Part>); 3] = [
            ("key", policy.key.parts.iter().collect()),
            ("when", policy.when.iter().flat_map(Condition::parts).collect()),
            ("unless", policy.unless.iter().flat_map(Condition::parts).collect()),
        ];
        let further = policy.further_key().map(|(field, key)| (field, key.parts.iter().collect()));
        for (field, parts) in readers.into_iter().chain(further) {
            reject(&fields, field, parts.iter().any(|part| matches!(part, Part::Claim(_))), CLAIMS);
            reject(&fields, field, parts.contains(&&Part::ClientCert), CERTIFICATES);
            reject(&fields, field, parts.into_iter().any(is_in_header), HEADERS);
        }
        reject(&fields, "action", policy.action == Action::Tag, HEADERS);
        reject(&fields, "overage", policy.has_overage(), HEADERS);
        if let Some(field) = policy.field_reading_body() {
            reject(&fields, field, true, BODIES);
            reject(&fields, "action", policy.action == Action::Tag, HELD_HEADERS);
            reject(&fields, "overage", policy.has_overage(), HELD_HEADERS);
        }
        reject(&fields, "unit", policy.counts_messages(), WEBSOCKETS);
        reject(&fields, "advertise", policy.advertise, HEADERS);
        reject(&fields, "count", policy.count.is_some(), ANSWERS);
        reject(&fields, "count", policy.counts_grpc_statuses(), TRAILERS);
        reject(&fields, "cost", policy.cost.response_header.is_some(), ANSWERS);
        let field = match fields.get("tier") {
            Some(_) => "tier",
            None if policy.is_central() => "scope",
            None => policy.field_needing_caller(),
        };
        let needs_limiter =
            policy.is_central() || (policy.needs_caller && config.needs_key_directory());
        reject(&fields, field, needs_limiter, CALLS);
    }
}
