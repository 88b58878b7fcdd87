//! An overloaded origin behind no limiter, behind Envoy's `adaptive_concurrency` and behind Levee.

use levee_host_test::Setup;
use levee_test_support::allow_open_files;
use levee_test_support::storm::{self, Case, Tally};
use serde_json::{Value, json};

use crate::limiter::{self, Limiter};
use crate::proxy::{self, Proxy};

/// No test uses these seeds.
const SEEDS: std::ops::Range<u64> = 1_000..1_005;
const COLUMNS: &str = "served when calm, goodput in the storm, pro served, light served, pro's median latency against calm, served after";

/// The case that the targets are for.
pub fn run() {
    let case = Case::named("usual");
    println!("\nOverload in Envoy: {COLUMNS}");
    print_row("no limiter", &figures(&case, &in_envoy(&case, 1, |_| None)));
    print_row(
        "adaptive_concurrency",
        &figures(&case, &in_envoy(&case, 1, |_| adaptive_concurrency())),
    );
    let levee = figures(&case, &in_envoy(&case, 1, levee));
    print_row("Levee", &levee);
    let [calm, goodput, pro, light, latency, _] = levee;
    crate::judge("share not served when calm", 1.0 - calm, 0.001);
    crate::judge("share of capacity lost in the storm", 1.0 - goodput, 0.1);
    crate::judge("share of pro not served", 1.0 - pro, 0.01);
    crate::judge("share of the light account not served", 1.0 - light, 0.05);
    crate::judge("pro's median latency against calm", latency, 3.0);
}

/// Every case in the harness, with the worst figure of several seeds.
pub fn run_cases_in_harness() {
    println!("\nOverload in the harness, the worst of {} seeds: {COLUMNS}", SEEDS.count());
    for case in storm::cases() {
        for workers in [1, 4] {
            let runs = SEEDS.map(|seed| {
                let setup = Setup::new(storm::POLICY).keys(storm::KEYS).seed(seed);
                let mut harness = setup.proxies(case.proxies).workers(workers).start().unwrap();
                figures(&case, &storm::play_in_harness(&case, &mut harness, seed))
            });
            let worst = runs.reduce(|a, b| {
                std::array::from_fn(|i| if i == 4 { a[i].max(b[i]) } else { a[i].min(b[i]) })
            });
            print_row(&format!("{}, {workers} workers", case.name), &worst.unwrap());
        }
    }
}

pub fn run_cases_in_envoy() {
    println!("\nOverload in Envoy: {COLUMNS}");
    for case in storm::cases() {
        for workers in [1, 4] {
            print_row(
                &format!("{}, {workers} workers", case.name),
                &figures(&case, &in_envoy(&case, workers, levee)),
            );
        }
    }
}

/// Each of the case's proxies is a listener with a filter, and so with shared data, of its own.
fn in_envoy(case: &Case, workers: usize, filter: impl Fn(usize) -> Option<Value>) -> Vec<Tally> {
    allow_open_files(16_384);
    let folder = limiter::files(&serde_json::from_str(storm::POLICY).unwrap(), 0);
    std::fs::write(folder.path().join("keys.json"), storm::KEYS).unwrap();
    let (limiter, origin) = (Limiter::start(folder.path(), &[]), storm::start_origin());
    let mut queueing = proxy::cluster("queueing", origin.address);
    let most = json!({"max_connections": 100_000, "max_pending_requests": 100_000, "max_requests": 100_000});
    queueing["circuit_breakers"] = json!({ "thresholds": [most] });
    let filters: Vec<Option<Value>> = (0..case.proxies).map(filter).collect();
    let clusters = vec![queueing, proxy::cluster("levee", limiter.address)];
    let proxy = Proxy::start_with(&filters, clusters, workers, |_, listener| {
        let chain = &mut listener["filter_chains"][0];
        let hosts = &mut chain["filters"][0]["typed_config"]["route_config"]["virtual_hosts"];
        hosts[0]["routes"][0]["route"] = json!({"cluster": "queueing", "timeout": "0s"});
    });
    storm::play_over_http(case, &proxy.listeners, SEEDS.start)
}

fn levee(number: usize) -> Option<Value> {
    proxy::wasm(
        &format!("levee-{number}"),
        crate::MODULE,
        &serde_json::from_str(storm::POLICY).unwrap(),
    )
}

/// It has no defaults for the two intervals, so these are those of the example in Envoy's manual.
fn adaptive_concurrency() -> Option<Value> {
    let gradient = json!({"concurrency_limit_params": {"concurrency_update_interval": "0.1s"}, "min_rtt_calc_params": {"interval": "60s"}});
    proxy::filter(
        "adaptive_concurrency.v3.AdaptiveConcurrency",
        json!({ "gradient_controller_config": gradient }),
    )
}

/// In the order of [`COLUMNS`]. A case that starts in its storm is compared with the calm after it.
fn figures(case: &Case, tallies: &[Tally]) -> [f64; 6] {
    let [storm, after] = ["storm", "after"].map(|name| case.position_of(name).unwrap());
    let calm = &tallies[case.position_of("calm").unwrap_or(after)];
    [
        calm.served_share(),
        tallies[storm].goodput(&case.phases[storm]),
        tallies[storm].served_share_of("pro"),
        tallies[storm].served_share_of("light"),
        tallies[storm].median_latency_of("pro") / calm.median_latency_of("pro"),
        tallies[after].served_share(),
    ]
}

fn print_row(name: &str, figures: &[f64; 6]) {
    let [calm, goodput, pro, light, _, after] = figures.map(|share| 100.0 * share);
    println!(
        "  {name:40} {calm:5.1}% {goodput:5.1}% {pro:5.1}% {light:5.1}% {:5.1} {after:5.1}%",
        figures[4]
    );
}
