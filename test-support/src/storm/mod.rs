//! Overload on an origin with a capacity, played in the harness or over HTTP.
//!
//! Three accounts send at random times. `pro` is on the plan of that name, and `light` and `heavy` on `free`.

mod cases;
mod http;

use std::collections::VecDeque;
use std::time::Duration;

pub use cases::{Case, Phase, Shape, cases};
pub use http::{play_over_http, start_origin};
use levee_host_test::{Harness, Request};
use rand::{RngExt, SeedableRng};

/// Each is also its account's key.
pub const CALLERS: [&str; 3] = ["pro", "light", "heavy"];
pub const KEYS: &str = r#"{"keys": [{"key": "pro", "account": "pro", "tier": "pro"},
    {"key": "light", "account": "light", "tier": "free"}, {"key": "heavy", "account": "heavy", "tier": "free"}]}"#;
pub const POLICY: &str =
    r#"{"policies": [{"name": "origin", "algorithm": "adaptive", "priority": ["pro", "free"]}]}"#;
/// How long a streamed response goes on after its headers.
const STREAM_LASTS: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
struct Arrival {
    at: Duration,
    phase: usize,
    caller: usize,
    proxy: usize,
    work: Duration,
    is_stream: bool,
}

/// What became of the requests that were sent in one phase, for each of [`CALLERS`].
#[derive(Clone, Default)]
pub struct Tally {
    sent: [usize; 3],
    /// The time to the headers of each response that came from the origin in time.
    latencies: [Vec<Duration>; 3],
}

impl Tally {
    pub fn served(&self) -> usize {
        self.latencies.iter().map(Vec::len).sum()
    }

    pub fn served_share(&self) -> f64 {
        self.served() as f64 / self.sent.iter().sum::<usize>() as f64
    }

    pub fn served_share_of(&self, caller: &str) -> f64 {
        self.latencies[position(caller)].len() as f64 / self.sent[position(caller)] as f64
    }

    /// What was served, as a share of the most that the origin could have.
    pub fn goodput(&self, phase: &Phase) -> f64 {
        let possible = phase.capacity() * phase.length.as_secs_f64();
        self.served() as f64 / possible.min(self.sent.iter().sum::<usize>() as f64)
    }

    /// In seconds. It is not a number if the caller was never served.
    pub fn median_latency_of(&self, caller: &str) -> f64 {
        let mut latencies = self.latencies[position(caller)].clone();
        latencies.sort();
        latencies.get(latencies.len() / 2).map_or(f64::NAN, Duration::as_secs_f64)
    }

    fn add(&mut self, caller: usize, latency: Option<Duration>) {
        self.sent[caller] += 1;
        self.latencies[caller].extend(latency);
    }
}

fn position(caller: &str) -> usize {
    CALLERS.iter().position(|name| *name == caller).unwrap()
}

fn arrivals(case: &Case, seed: u64) -> Vec<Arrival> {
    let (mut random, mut all) = (rand_pcg::Pcg64Mcg::seed_from_u64(seed), Vec::new());
    let mut start = Duration::ZERO;
    for (index, phase) in case.phases.iter().enumerate() {
        for (caller, rate) in phase.rates.into_iter().enumerate() {
            let mut at = start;
            loop {
                at += Duration::from_secs_f64(exponential(&mut random) / rate);
                if at >= start + phase.length {
                    break;
                }
                let mean = match case.shape {
                    Shape::Mixed if random.random_bool(0.1) => phase.mean.mul_f64(9.1),
                    Shape::Mixed => phase.mean.mul_f64(0.1),
                    Shape::Plain | Shape::Streams => phase.mean,
                };
                let (work, proxy) =
                    (mean.mul_f64(exponential(&mut random)), random.random_range(0..case.proxies));
                let is_stream = case.shape == Shape::Streams && random.random_bool(0.5);
                all.push(Arrival { at, phase: index, caller, proxy, work, is_stream });
            }
        }
        start += phase.length;
    }
    all.sort_by_key(|arrival| arrival.at);
    all
}

/// A random number whose mean is 1, as the gaps between independent events are.
fn exponential(random: &mut impl RngExt) -> f64 {
    -(1.0 - random.random::<f64>()).ln()
}

/// Returns a tally for each phase. The harness needs [`KEYS`], and as many proxies as the case has.
pub fn play_in_harness(case: &Case, harness: &mut Harness, seed: u64) -> Vec<Tally> {
    let (mut tallies, began) = (vec![Tally::default(); case.phases.len()], harness.now());
    let mut open = VecDeque::new();
    let mut arrivals = arrivals(case, seed).into_iter().peekable();
    while let Some(arrival) = arrivals.next() {
        harness.advance_to(began + arrival.at);
        harness.set_origin_capacity(Some(case.phases[arrival.phase].workers));
        let mut request = Request::get("/")
            .key(CALLERS[arrival.caller])
            .on_proxy(arrival.proxy)
            .takes(arrival.work);
        if arrival.is_stream {
            request = request.origin_chunk(STREAM_LASTS, "end");
        }
        open.push_back((arrival, harness.begin(request.leaves_after(case.patience))));
        let is_last = arrivals.peek().is_none();
        while let Some((arrival, ticket)) =
            open.pop_front_if(|(_, ticket)| is_last || harness.has_answer(*ticket))
        {
            let response = harness.finish(ticket);
            tallies[arrival.phase]
                .add(arrival.caller, (response.status == 200).then_some(response.latency));
        }
    }
    tallies
}
