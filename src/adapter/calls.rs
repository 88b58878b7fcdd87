//! The HTTP form of a call to the limiter, and what Envoy means by the responses that it makes up for one
//! which failed.

use crate::client::CallError;
use crate::config::Config;
use crate::grpc_status::{
    INVALID_ARGUMENT, NOT_FOUND, PERMISSION_DENIED, UNAUTHENTICATED, UNIMPLEMENTED,
};
use crate::prelude::*;
use crate::wire::{self, rls};

/// Envoy makes up a 503 both when it cannot connect and when the connection breaks. Only these words
/// in its body tell that the call was never sent.
const NEVER_SENT: [&str; 4] =
    ["connection failure", "connection timeout", "no healthy upstream", "overflow"];

pub struct CallFormat {
    cluster: String,
    speaks_rls: bool,
    authorization: Option<String>,
}

#[derive(Clone, Copy, Default)]
pub struct ResponseHead {
    pub status: Option<u16>,
    /// From the headers or the trailers.
    pub grpc_status: Option<u16>,
}

impl CallFormat {
    pub fn new(config: &Config, token: Option<&str>) -> CallFormat {
        // A token that cannot go in a header is as good as none, and gets the same advice.
        let token =
            token.map(str::trim).filter(|token| token.bytes().all(|byte| byte.is_ascii_graphic()));
        CallFormat {
            cluster: config.central.cluster.clone(),
            speaks_rls: config.central.speaks_rls,
            authorization: token.map(|token| format!("Bearer {token}")),
        }
    }

    pub fn cluster(&self) -> &str {
        &self.cluster
    }

    pub fn headers<'a>(&'a self, path: &'a str) -> Vec<(&'a str, &'a str)> {
        let mut headers = vec![(":method", "POST"), (":path", path), (":authority", "levee")];
        if let Some(authorization) = &self.authorization {
            headers.push(("authorization", authorization));
        }
        if self.speaks_rls {
            headers.extend([("content-type", "application/grpc"), ("te", "trailers")]);
        }
        headers
    }

    /// The message in a response's body, or the reason that it has none. `head` is asked only for that
    /// reason, and gives `None` for a call that was cut off.
    pub fn read_reply<'b>(
        &self,
        body: &'b [u8],
        head: impl FnOnce() -> Option<ResponseHead>,
    ) -> Result<&'b [u8], CallError> {
        let message = if self.speaks_rls {
            rls::unframe(body)
        } else {
            body.strip_prefix(wire::RESPONSE_MARK)
        };
        message.ok_or_else(|| match head() {
            None => CallError::Lost,
            Some(ResponseHead { grpc_status: Some(status), .. }) if self.speaks_rls => {
                error_of_grpc_status(status)
            }
            Some(head) => error_of_status(head.status, body),
        })
    }
}

fn error_of_status(status: Option<u16>, body: &[u8]) -> CallError {
    let body = str::from_utf8(body).unwrap_or_default();
    match status {
        Some(400) => CallError::NotUnderstood,
        Some(401 | 403) => CallError::WrongToken,
        // A limiter that stops sends this ahead of any call that it will no longer read.
        Some(408) => CallError::Unreachable,
        Some(300..500) => CallError::Rejected,
        Some(503) if NEVER_SENT.iter().any(|reason| body.contains(reason)) => {
            CallError::Unreachable
        }
        _ => CallError::Lost,
    }
}

/// Envoy makes up status 4 or 14 for a gRPC call that got no response.
fn error_of_grpc_status(status: u16) -> CallError {
    match status {
        PERMISSION_DENIED | UNAUTHENTICATED => CallError::WrongToken,
        INVALID_ARGUMENT | NOT_FOUND | UNIMPLEMENTED => CallError::Rejected,
        _ => CallError::Lost,
    }
}
