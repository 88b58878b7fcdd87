//! One HTTP request and its answer.

use levee::response::{self, Reply};
use levee::{Charge, Gate, Outcome, Standing, Time, Units, Verdict};

use crate::host::{self, Shared};
use crate::request::HostRequest;
use crate::worker::Worker;

/// A request that the filter is not yet done with.
pub enum Stream {
    /// Paused, until the limiter answers or fails to.
    Waiting,
    Forwarded {
        root: u32,
        decided_at: Time,
        standings: Vec<Standing>,
        charges: Vec<Charge>,
    },
}

/// What became of a request that has its verdict.
pub enum Fate {
    Refused,
    /// With what is needed for its answer, if anything is.
    Admitted(Option<Stream>),
}

/// Acts on the verdict in the current context, short of resuming the request.
#[inline(always)]
pub fn carry_out(verdict: Verdict, request: &HostRequest, worker: &Worker, now: Time) -> Fate {
    let config = worker.gate.config();
    if verdict.outcome != Outcome::Admitted || verdict.shadow_refusals().next().is_some() {
        record_for_access_log(&verdict, request, &worker.gate);
    }
    if let Some(reply) = Reply::to(&verdict, config, now) {
        host::send(&reply);
        return Fate::Refused;
    }
    let is_needed =
        response::advertises(&verdict.standings, config) || !worker.cost_headers.is_empty();
    Fate::Admitted(is_needed.then_some(Stream::Forwarded {
        root: worker.root,
        decided_at: now,
        standings: verdict.standings,
        charges: verdict.charges,
    }))
}

/// Charges what the origin says that the request cost, and hides that from the client.
#[inline(never)]
pub fn settle(charges: &[Charge], worker: &mut Worker) {
    let now = host::now();
    for name in &worker.cost_headers {
        let Some(cost) = host::take_response_header(name).and_then(|value| units(&value)) else {
            continue;
        };
        for charge in charges {
            let policy = worker.gate.config().policies.get(charge.policy);
            if policy.is_some_and(|policy| policy.cost.response_header.as_ref() == Some(name)) {
                worker.gate.settle(charge, cost, &Shared, now);
            }
        }
    }
    worker.limiter.send(&mut worker.gate, false, now);
    worker.wake(now);
}

/// A fraction is rounded up.
fn units(value: &[u8]) -> Option<Units> {
    let number: f64 = str::from_utf8(value).ok()?.trim().parse().ok()?;
    (number >= 0.0).then(|| number.ceil() as Units)
}

#[inline(never)]
fn record_for_access_log(verdict: &Verdict, request: &HostRequest, gate: &Gate) {
    let name = |policy: usize| Some(gate.config().policies.get(policy)?.name.as_str());
    if let Some(client) = gate.client_label(verdict, request) {
        host::set_filter_state("levee.client", &client);
    }
    if let Some(policy) = verdict.refusing_policy().and_then(name) {
        host::set_filter_state("levee.policy", policy);
    }
    let shadows: Vec<&str> =
        verdict.shadow_refusals().filter_map(|standing| name(standing.policy)).collect();
    if !shadows.is_empty() {
        host::set_filter_state("levee.shadow", &shadows.join(","));
    }
}
