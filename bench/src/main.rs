//! `make bench`: Levee beside its peers, on two cores. docs/performance.md gives the method.

mod abuse;
mod adaptation;
mod admin;
mod bodies;
mod calls;
mod conditions;
mod edge;
mod handshakes;
mod limiter;
mod load;
mod machine;
mod memory;
mod mixed;
mod overload;
mod plans;
mod proxy;
mod regions;
mod replay;
mod rls;
mod rounds;
mod served;
mod soak;
mod traffic;
mod valkey;
mod websockets;

use std::net::SocketAddr;

use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Arguments {
    /// All of them by default
    suites: Vec<Suite>,
    /// Slices of requests for each variant
    #[arg(long, default_value_t = 50)]
    rounds: usize,
    /// Compare with this rate-limit server, such as Limitador, rather than one that always says OK
    #[arg(long, value_name = "ADDR", requires = "rls_pid")]
    rls: Option<SocketAddr>,
    /// That server's process id, to read its CPU time
    #[arg(long, value_name = "PID", requires = "rls")]
    rls_pid: Option<u32>,
    /// Soak a whole stack on this module instead
    #[arg(long, value_name = "MODULE", conflicts_with = "suites")]
    soak: Option<proxy::Module>,
    /// How long the soak lasts
    #[arg(long, default_value_t = 20, requires = "soak", value_parser = clap::value_parser!(u64).range(2..=28))]
    minutes: u64,
    #[arg(long, hide = true)]
    serve_rls: Option<SocketAddr>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    Edge,
    Conditions,
    Bodies,
    Websockets,
    Contention,
    Memory,
    Abuse,
    Adaptation,
    Overload,
    StormsInHarness,
    StormsInEnvoy,
    Handshakes,
    Plans,
    Regions,
    Mixed,
    Limiter,
    Rls,
    Valkey,
    Admin,
    Replay,
}

/// Paths are from the checkout's root, where `make` runs this.
const LEVEE: &str = "dist/levee";
const MODULE: &str = "dist/levee.wasm";
const NATIVE_MODULE: &str = "dist/liblevee.so";
const EMPTY_MODULE: &str =
    "target/empty-filter/wasm32-unknown-unknown/wasm/levee_empty_filter.wasm";

fn main() {
    let Arguments { suites, rounds, rls, rls_pid, soak, minutes, serve_rls } = Arguments::parse();
    if let Some(address) = serve_rls {
        return rls::serve(address);
    }
    if let Some(module) = soak {
        return soak::run(module, minutes);
    }
    machine::pin_to(machine::LOAD_CORE);
    for suite in if suites.is_empty() { Suite::value_variants() } else { &suites } {
        match suite {
            Suite::Edge => edge::run(rounds),
            Suite::Conditions => conditions::run(rounds),
            Suite::Bodies => bodies::run(rounds),
            Suite::Websockets => websockets::run(rounds),
            Suite::Contention => edge::contend(rounds),
            Suite::Admin => admin::run(),
            Suite::Memory => memory::run(),
            Suite::Abuse => abuse::run(rounds),
            Suite::Adaptation => adaptation::run(rounds),
            Suite::Overload => overload::run(),
            Suite::StormsInHarness => overload::run_cases_in_harness(),
            Suite::StormsInEnvoy => overload::run_cases_in_envoy(),
            Suite::Handshakes => handshakes::run(rounds),
            Suite::Plans => plans::run(rounds, rls.zip(rls_pid)),
            Suite::Regions => regions::run(),
            Suite::Mixed => mixed::run(rounds),
            Suite::Limiter => limiter::run(),
            Suite::Rls => served::run(rounds),
            Suite::Valkey => valkey::run(rounds),
            Suite::Replay => replay::run(),
        }
    }
}

/// Prints a figure beside its target, which is the most that it may be.
fn judge(what: &str, figure: f64, target: f64) {
    let verdict = if figure <= target { "met" } else { "MISSED" };
    let digits = if figure < 0.1 { 4 } else { 2 };
    println!("  {what}: {figure:.digits$} (target {target}: {verdict})");
}
