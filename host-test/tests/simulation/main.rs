//! A whole fleet on the real module and limiter, with random policy files, traffic and faults.
//!
//! `make simulate SEEDS=123` replays one seed, and `SEEDS=0..10000` runs many.

mod adaptation;
mod bodies;
mod bounds;
mod callers;
mod charges;
mod endings;
mod limits;
mod record;
mod regions;
mod weather;
mod world;

use std::ops::Range;
use std::time::Duration;

fn seeds() -> Range<u64> {
    let text = std::env::var("SEEDS").unwrap_or_else(|_| "0..300".into());
    let number = |text: &str| text.parse::<u64>().expect("SEEDS is a number, or FIRST..END");
    text.split_once("..")
        .map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end))
}

fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

fn ensure(holds: bool, fault: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault()) }
}

fn simulate(seed: u64) {
    let record = world::run(seed);
    for check in [endings::check, bounds::check, charges::check] {
        if let Err(fault) = check(&record) {
            panic!("seed {seed}: {fault}\n{:?}\n{:?}", record.setting, record.troubles);
        }
    }
}

#[test]
fn every_request_ends_once_and_every_bound_of_the_guarantees_holds() {
    try_seeds(simulate);
}

#[test]
fn queues_pauses_values_and_reputations_keep_their_bounds() {
    try_seeds(adaptation::simulate);
}

#[test]
fn synced_limits_keep_their_bound_and_bill_each_request_once() {
    try_seeds(regions::simulate);
}

#[test]
fn bodies_cut_anywhere_arrive_whole_and_are_billed_as_served() {
    try_seeds(bodies::simulate);
}

fn try_seeds(simulate: fn(u64)) {
    let fails = |seed: &u64| std::panic::catch_unwind(|| simulate(*seed)).is_err();
    let failed: Vec<u64> = seeds().filter(fails).take(5).collect();
    assert!(
        failed.is_empty(),
        "the seeds {failed:?} fail; replay one with `make simulate SEEDS={}`",
        failed[0]
    );
}
