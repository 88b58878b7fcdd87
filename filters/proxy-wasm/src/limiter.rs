//! Carries the worker's calls to the central limiter, and reads what the host reports of their end.

use levee::adapter::{CallFormat, ResponseHead};
use levee::client::{Call, CallError, CallId};
use levee::{Config, Timestamp};

use crate::{host, pairs};

pub struct Limiter {
    format: CallFormat,
    /// The path of the last call and its encoded headers. Nearly all calls have the same.
    last_headers: (&'static str, Vec<u8>),
    /// The host's token for each open call, and when the call was sent.
    open: Vec<(u32, CallId, Timestamp)>,
}

impl Limiter {
    pub fn new(config: &Config, is_called: bool) -> Limiter {
        let token = is_called.then(|| host::variable("LEVEE_TOKEN")).flatten();
        Limiter {
            format: CallFormat::new(config, token.as_deref()),
            last_headers: ("", Vec::new()),
            open: Vec::new(),
        }
    }

    pub fn send(&mut self, call: &Call, now: Timestamp) -> Result<(), CallError> {
        if self.last_headers.0 != call.path {
            self.last_headers = (call.path, pairs::encode(&self.format.headers(call.path)));
        }
        let token =
            host::call(self.format.cluster(), &self.last_headers.1, &call.body, call.timeout)?;
        self.open.push((token, call.id, now));
        Ok(())
    }

    /// The call that has this token, and when it was sent.
    pub fn close(&mut self, token: u32) -> Option<(CallId, Timestamp)> {
        let index = self.open.iter().position(|(open, ..)| *open == token)?;
        let (_, call, sent_at) = self.open.swap_remove(index);
        Some((call, sent_at))
    }

    /// The message in the body of the call that has just ended, or the reason that it has none.
    pub fn read_reply<'b>(&self, has_headers: bool, body: &'b [u8]) -> Result<&'b [u8], CallError> {
        let head =
            || ResponseHead { status: host::call_status(), grpc_status: host::call_grpc_status() };
        self.format.read_reply(body, || has_headers.then(head))
    }
}
