//! One HTTP request and its answer.

use std::cell::RefCell;
use std::rc::Rc;

use levee::response::{self, Headers, Reply};
use levee::{Config, Standing, Verdict};
use proxy_wasm::traits::{Context, HttpContext};
use proxy_wasm::types::Action;

use crate::host;
use crate::worker::Worker;

pub struct Stream {
    worker: Option<Rc<RefCell<Worker>>>,
    /// For the origin's answer. The filter's own replies come by too, and have theirs already.
    advertisement: Headers,
}

impl Stream {
    pub fn new(worker: Option<Rc<RefCell<Worker>>>) -> Stream {
        Stream { worker, advertisement: Headers::new() }
    }
}

impl Context for Stream {}

impl HttpContext for Stream {
    fn on_http_request_headers(&mut self, _: usize, _: bool) -> Action {
        let Some(mut worker) = self.worker.as_ref().and_then(|worker| worker.try_borrow_mut().ok())
        else {
            return Action::Continue;
        };
        let now = host::now();
        let verdict = worker.decide(now);
        let config = &worker.edge.config;
        record_for_access_log(&verdict, config);
        match Reply::to(&verdict, config, now) {
            Some(reply) => {
                host::send(&reply);
                Action::Pause
            }
            None => {
                self.advertisement = response::advertisement(&verdict, config, now);
                Action::Continue
            }
        }
    }

    fn on_http_response_headers(&mut self, _: usize, _: bool) -> Action {
        for (name, value) in self.advertisement.drain(..) {
            host::set_response_header(name, &value);
        }
        Action::Continue
    }
}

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
