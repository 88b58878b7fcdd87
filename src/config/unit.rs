//! Parses a policy's `unit`, and rejects the fields that cannot work on WebSocket messages.

use super::json::Object;
use crate::Policy;
use crate::config::{Action, Unit};
use crate::request::key::Part;

pub fn unit(policy: &Object) -> Option<Unit> {
    policy.optional("unit", Unit::Request, |node| {
        node.choice(&[("request", Unit::Request), ("websocket_message", Unit::WebSocketMessage)])
    })
}

pub fn reject_unfit_fields(fields: &Object, policy: &Policy) {
    let reject = |field: &str, is_used: bool, why: &str| {
        if let Some(node) = fields.get(field).filter(|_| is_used) {
            node.reject(format_args!("cannot work with the unit \"websocket_message\", {why}"));
        }
    };
    let is_for_one_socket = policy.key.parts.contains(&Part::Connection);
    if !policy.counts_messages() {
        if let Some(key) = fields.get("key").filter(|_| is_for_one_socket) {
            key.reject("has \"connection\", which is one WebSocket and needs \"unit\": \"websocket_message\"");
        }
        return;
    }
    reject(
        "algorithm",
        policy.holds_permits(),
        "as a message is never in flight; to limit open sockets, leave \"unit\" out",
    );
    reject("algorithm", policy.queues(), "as messages are not queued; use \"token_bucket\"");
    reject("count", true, "as a message has no response, and what it says is not read");
    reject("obey_retry_after", true, "as a message has no response");
    reject("cost", policy.cost.response_header.is_some(), "as a message has no response");
    if let Some(field) = policy.field_reading_body() {
        reject(field, true, "as a handshake has no body, and what a message says is not read");
    }
    reject("action", policy.action == Action::Tag, "as a message has no header for a tag");
    reject("overage", true, "as a message has no header to mark it with");
    reject("advertise", true, "as a message has no response to carry headers");
    reject("response", true, "as the client gets a Close frame, which has no body");
    reject("methods", true, "as every handshake is a GET");
    if is_for_one_socket {
        fields.useless(
            "penalty",
            "a socket that is over its limit is closed, and the next has another key",
        );
    }
}
