//! `make bench`: Levee beside its peers, on two cores. docs/performance.md gives the method.

mod edge;
mod load;
mod machine;
mod memory;
mod proxy;
mod replay;
mod rounds;

use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Arguments {
    /// All of them by default
    suites: Vec<Suite>,
    /// Slices of requests for each variant
    #[arg(long, default_value_t = 100)]
    rounds: usize,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    Edge,
    Memory,
    Replay,
}

/// Paths are from the checkout's root, where `make` runs this.
const LEVEE: &str = "dist/levee";
const MODULE: &str = "dist/levee.wasm";
const EMPTY_MODULE: &str =
    "target/empty-filter/wasm32-unknown-unknown/wasm/levee_empty_filter.wasm";

fn main() {
    let Arguments { suites, rounds } = Arguments::parse();
    machine::pin_to(machine::LOAD_CORE);
    for suite in if suites.is_empty() { Suite::value_variants() } else { &suites } {
        match suite {
            Suite::Edge => edge::run(rounds),
            Suite::Memory => memory::run(),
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
