//! One HTTP request and its answer.

use levee::response::{self, Headers, Reply};
use levee::{Config, Standing, Verdict};

use crate::host;
use crate::worker::Worker;

pub struct Stream {
    /// For the origin's answer.
    advertisement: Headers,
}

impl Stream {
    /// Returns whether the request goes on, and what to keep until its answer.
    pub fn on_request(worker: &mut Worker) -> (bool, Option<Stream>) {
        let now = host::now();
        let verdict = worker.decide(now);
        let config = &worker.edge.config;
        if verdict.client.is_some() {
            record_for_access_log(&verdict, config);
        }
        match Reply::to(&verdict, config, now) {
            Some(reply) => {
                host::send(&reply);
                (false, None)
            }
            None => {
                let advertisement = response::advertisement(&verdict, config, now);
                (true, (!advertisement.is_empty()).then_some(Stream { advertisement }))
            }
        }
    }

    pub fn on_response(self) {
        for (name, value) in self.advertisement {
            host::set_response_header(name, &value);
        }
    }
}

#[inline(never)]
fn record_for_access_log(verdict: &Verdict, config: &Config) {
    let Some(client) = &verdict.client else { return };
    let name = |standing: &Standing| Some(config.policies.get(standing.policy)?.name.as_str());
    host::set_filter_state("levee.client", client);
    if let Some(policy) = verdict.refusal().and_then(name) {
        host::set_filter_state("levee.policy", policy);
    }
    let shadows: Vec<&str> = verdict.shadow_refusals().filter_map(name).collect();
    if !shadows.is_empty() {
        host::set_filter_state("levee.shadow", &shadows.join(","));
    }
}
