//! The company's servers, which count what they serve to one account in the units of its plans.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use super::KEY;
use crate::{INPUT_TOKENS, Origin, SocketOrigin};

/// The units used under each policy. Money is in millionths.
pub type Bill = BTreeMap<String, u64>;

pub(super) struct BillingOrigin {
    http: Origin,
    /// Only the account opens WebSockets.
    sockets: SocketOrigin,
    bill: Arc<Mutex<Bill>>,
}

impl BillingOrigin {
    pub fn start() -> BillingOrigin {
        let bill = Arc::<Mutex<Bill>>::default();
        let shared = Arc::clone(&bill);
        let http = Origin::serve(move |request| respond(request, shared));
        BillingOrigin { http, sockets: SocketOrigin::start(), bill }
    }

    pub fn address(&self) -> SocketAddr {
        self.http.address
    }

    pub fn socket_address(&self) -> SocketAddr {
        self.sockets.address
    }

    pub fn bill(&self) -> Bill {
        charge(&self.bill, "messages", self.sockets.take_received() as u64);
        self.bill.lock().unwrap().clone()
    }
}

fn charge(bill: &Mutex<Bill>, policy: &str, units: u64) {
    *bill.lock().unwrap().entry(policy.into()).or_default() += units;
}

async fn respond(request: Request, bill: Arc<Mutex<Bill>>) -> Response {
    let (head, body) = request.into_parts();
    let body = to_bytes(body, usize::MAX).await.unwrap_or_default();
    let json: Value = serde_json::from_slice(&body).unwrap_or_default();
    let is_chat = head.uri.path() == "/v1/chat/completions";
    if head.headers.get("x-api-key").is_some_and(|key| key == KEY) {
        if head.uri.path().starts_with("/v1/") {
            charge(&bill, "quota", 1);
        }
        if let Some(events) = json["events"].as_array() {
            charge(&bill, "events", events.len() as u64);
        }
        if is_chat {
            // The file's prices for a million tokens are 2.5 for input and 10 for output.
            charge(
                &bill,
                "spend",
                INPUT_TOKENS * 5 / 2 + json["max_tokens"].as_u64().unwrap() * 10,
            );
        }
    }
    if is_chat {
        crate::model::respond(Request::from_parts(head, Body::from(body))).await
    } else {
        crate::origin::respond(head.uri, head.headers).await.into_response()
    }
}
