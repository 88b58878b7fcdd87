//! Carries the core's calls to the central limiter, and their answers back.

use levee::fleet::{CallFailure, CallId};
use levee::{Config, Gate, Time, rls, wire};

use crate::host::{self, Shared};
use crate::pairs;

pub struct Limiter {
    /// The same for every call, so encoded once.
    headers: Vec<u8>,
    /// The host's token for each open call.
    open: Vec<(u32, CallId)>,
}

impl Limiter {
    pub fn new(config: &Config) -> Limiter {
        let token = config.needs_limiter().then(|| host::variable("LEVEE_TOKEN")).flatten();
        // One that cannot go in a header is as good as none, and gets the same advice.
        let token = token
            .as_deref()
            .map(str::trim)
            .filter(|token| token.bytes().all(|byte| byte.is_ascii_graphic()));
        let authorization = format!("Bearer {}", token.unwrap_or_default());
        let mut headers = vec![
            (":method", "POST"),
            (":path", if config.central.speaks_rls { rls::PATH } else { wire::PATH }),
            (":authority", "levee"),
        ];
        headers.extend(token.and(Some(("authorization", authorization.as_str()))));
        if config.central.speaks_rls {
            headers.extend([("content-type", "application/grpc"), ("te", "trailers")]);
        }
        Limiter { headers: pairs::encode(&headers), open: Vec::new() }
    }

    /// Makes every call that is due.
    #[inline]
    pub fn send(&mut self, gate: &mut Gate, is_tick: bool, now: Time) {
        if is_tick || gate.may_have_call() {
            self.send_due(gate, is_tick, now);
        }
    }

    #[inline(never)]
    fn send_due(&mut self, gate: &mut Gate, mut is_tick: bool, now: Time) {
        while let Some((call, body)) = gate.next_call(std::mem::take(&mut is_tick), &Shared, now) {
            let central = &gate.config().central;
            match host::call(&central.cluster, &self.headers, &body, central.timeout) {
                Ok(token) => self.open.push((token, call)),
                Err(failure) => gate.end_call(call, Err(failure), &Shared, now),
            }
        }
    }

    /// A call that was cut off ends with no headers.
    pub fn receive(
        &mut self,
        gate: &mut Gate,
        token: u32,
        has_headers: bool,
        body_size: usize,
        now: Time,
    ) {
        let Some((_, call)) = self.open.extract_if(.., |(open, _)| *open == token).next() else {
            return;
        };
        let body = if body_size > 0 { host::call_body(body_size) } else { Vec::new() };
        let speaks_rls = gate.config().central.speaks_rls;
        let failure = || match (has_headers && speaks_rls).then(host::call_grpc_status).flatten() {
            Some(status) => CallFailure::of_grpc(status),
            None => CallFailure::of(has_headers.then(host::call_status).flatten(), &body),
        };
        let answer =
            if speaks_rls { rls::unframe(&body) } else { body.strip_prefix(wire::ANSWER_MARK) };
        gate.end_call(call, answer.ok_or_else(failure), &Shared, now);
    }
}
