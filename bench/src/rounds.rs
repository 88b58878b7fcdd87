//! Compares variants on a machine whose speed drifts: short slices in shuffled order, and the
//! median of each variant's difference from the bare proxy in the same round.

use std::time::Duration;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use serde_json::Value;

use crate::load::Load;
use crate::machine::cpu_time;
use crate::proxy::Proxy;
use crate::traffic::Traffic;

/// How the requests of each variant are cut up.
#[derive(Clone, Copy)]
pub struct Slices {
    /// The requests before any is timed.
    pub warm_up: u32,
    pub requests: u32,
    /// A slice is charged for the work that follows its requests within this time.
    pub aftermath: Duration,
}

/// The warm-up has as many requests as there are quiet keys, so that the limiter has seen each before it is timed.
pub const USUAL: Slices = Slices { warm_up: 50_000, requests: 400, aftermath: Duration::ZERO };
/// Without keys, a warm-up only has to meet each client and let V8 optimise the module.
pub const KEYLESS: Slices = Slices { warm_up: 10_000, ..USUAL };

impl Slices {
    pub fn total(self, rounds: usize) -> u64 {
        u64::from(self.warm_up) + rounds as u64 * u64::from(self.requests)
    }
}

pub struct Variant {
    pub name: &'static str,
    pub filter: Option<Value>,
    pub traffic: Traffic,
    /// A server that the filter calls, whose CPU time is reported too.
    pub server: Option<u32>,
}

/// In microseconds a request.
#[derive(Clone, Copy)]
pub struct Figures {
    /// CPU time in Envoy.
    pub total: f64,
    /// CPU time in Envoy, over that of the first variant.
    pub added: f64,
    pub in_server: f64,
    /// The median.
    pub latency: f64,
}

pub fn start(variants: &[Variant], clusters: Vec<Value>) -> Proxy {
    Proxy::start(
        &variants.iter().map(|variant| variant.filter.clone()).collect::<Vec<_>>(),
        clusters,
    )
}

/// Prints a table. The first variant is the bare proxy.
pub fn compare<const N: usize>(
    proxy: &Proxy,
    variants: &[Variant; N],
    connections: usize,
    rounds: usize,
) -> [Figures; N] {
    compare_in_slices(proxy, variants, connections, rounds, USUAL)
}

pub fn compare_in_slices<const N: usize>(
    proxy: &Proxy,
    variants: &[Variant; N],
    connections: usize,
    rounds: usize,
    Slices { warm_up, requests: slice, aftermath }: Slices,
) -> [Figures; N] {
    let mut loads: [Load; N] = std::array::from_fn(|i| {
        Load::connect(proxy.listeners[i], connections, variants[i].traffic)
    });
    for load in &mut loads {
        // One alone first, so that Envoy has learnt how many streams a gRPC server takes.
        load.send(1);
        load.send(warm_up - 1);
    }
    let mut random = rand_pcg::Pcg32::seed_from_u64(1);
    let mut order: [usize; N] = std::array::from_fn(|i| i);
    let mut latencies = [const { Vec::new() }; N];
    let mut costs: Vec<[[f64; 2]; N]> = Vec::new();
    for _ in 0..rounds {
        order.shuffle(&mut random);
        let mut round = [[0.0; 2]; N];
        for i in order {
            let spent =
                || [cpu_time(proxy.envoy.process.id()), variants[i].server.map_or(0.0, cpu_time)];
            let before = spent();
            latencies[i].extend(loads[i].send(slice));
            std::thread::sleep(aftermath);
            let after = spent();
            round[i] = [0, 1].map(|process| (after[process] - before[process]) / f64::from(slice));
        }
        costs.push(round);
    }

    println!(
        "\n  {:<44}{:>9}{:>9}{:>11}{:>9}{:>9}",
        format!("{connections} connection(s), µs a request"),
        "Envoy",
        "added",
        "in server",
        "p50",
        "p99"
    );
    std::array::from_fn(|i| {
        let median = |cost: &dyn Fn(&[[f64; 2]; N]) -> f64| {
            quantile(&mut costs.iter().map(cost).collect::<Vec<_>>(), 0.5)
        };
        let (total, added) =
            (median(&|round| round[i][0]), median(&|round| round[i][0] - round[0][0]));
        // A server that is called in few slices would have a median of 0.
        let in_server = costs.iter().map(|round| round[i][1]).sum::<f64>() / rounds as f64;
        let [latency, tail] = [0.5, 0.99].map(|share| quantile(&mut latencies[i], share));
        println!(
            "  {:<44}{total:>9.1}{added:>+9.2}{in_server:>11.1}{latency:>9.0}{tail:>9.0}",
            variants[i].name
        );
        Figures { total, added, in_server, latency }
    })
}

pub fn quantile(values: &mut [f64], share: f64) -> f64 {
    *values.select_nth_unstable_by((values.len() as f64 * share) as usize, f64::total_cmp).1
}
