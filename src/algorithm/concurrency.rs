//! Counts the permits of a concurrency limit in a fixed size, so that they fit a proxy's counter table.

use super::{Arithmetic, Rule, Units, Usage};
use crate::{Millis, Timestamp};

/// Counts the permits in use. The rule's window is the policy's `ttl`.
///
/// Time is cut into periods of half a `ttl`. The permits that were taken or renewed in one period form a
/// generation, which lapses one `ttl` after the first of them. So a permit that nobody renews is free
/// after at most a `ttl`, however busy its counter is, and one that is renewed within half a `ttl` never
/// lapses.
pub struct Concurrency;

/// The wait that a refused client is told. It is fixed, because nothing predicts when a running request
/// will end.
pub const RETRY: Millis = Millis::SECOND;
pub const MAX_PERMITS: Units = (1 << PERMIT_BITS) - 1;

const PERMIT_BITS: u32 = 16;
/// A period has 32 steps, and each generation records the step in which it began.
const STEP_BITS: u32 = 5;
const BITS: u32 = PERMIT_BITS + STEP_BITS;
const GENERATIONS: u64 = 3;

#[derive(Clone, Copy)]
struct Generation {
    permits: Units,
    step: u64,
}

/// Returns the number of the period that contains `time`, and the step within that period.
fn period(rule: &Rule, time: Timestamp) -> (u64, u64) {
    let length = (rule.window.length().0 / 2).max(1);
    (time.0 / length, ((time.0 % length) << STEP_BITS) / length)
}

/// Unpacks one generation. An `age` of 0 is the period of the counter's timestamp, and 1 is the period
/// before.
fn generation(amount: u64, age: u64) -> Generation {
    let bits = amount >> (u64::from(BITS) * age);
    Generation { permits: bits & MAX_PERMITS, step: bits >> PERMIT_BITS & ((1 << STEP_BITS) - 1) }
}

fn with_generation(amount: u64, age: u64, Generation { permits, step }: Generation) -> u64 {
    let bits = if permits == 0 { 0 } else { step << PERMIT_BITS | permits.min(MAX_PERMITS) };
    let shift = u64::from(BITS) * age;
    amount & !(((1 << BITS) - 1) << shift) | bits << shift
}

impl Arithmetic for Concurrency {
    fn aged(rule: &Rule, usage: Usage, now: Timestamp) -> u64 {
        let (current, step) = period(rule, now);
        let passed = current - period(rule, usage.at).0;
        (passed..GENERATIONS).fold(0, |amount, age| {
            let generation = generation(usage.amount, age - passed);
            let has_lapsed = age == GENERATIONS - 1 && generation.step <= step;
            if has_lapsed { amount } else { with_generation(amount, age, generation) }
        })
    }

    fn used(_: &Rule, usage: Usage) -> u64 {
        (0..GENERATIONS).map(|age| generation(usage.amount, age).permits).sum()
    }

    fn until_used_is(_: &Rule, _: Usage, _: Units) -> Millis {
        RETRY
    }

    fn charged(rule: &Rule, usage: Usage, units: Units, _: Timestamp) -> u64 {
        let Generation { permits, step } = generation(usage.amount, 0);
        let step = if permits == 0 { period(rule, usage.at).1 } else { step };
        with_generation(
            usage.amount,
            0,
            Generation { permits: permits.saturating_add(units), step },
        )
    }

    fn refunded(rule: &Rule, usage: Usage, units: Units, spent_at: Timestamp) -> u64 {
        let holds_them = |age: &u64| generation(usage.amount, *age).permits >= units;
        let age = match period(rule, usage.at).0.checked_sub(period(rule, spent_at).0) {
            Some(age) if spent_at <= usage.at => Some(age).filter(|age| *age < GENERATIONS),
            // The clock was set back, and the generations have moved with it.
            _ => (0..GENERATIONS).rev().find(holds_them),
        };
        age.map_or(usage.amount, |age| {
            let Generation { permits, step } = generation(usage.amount, age);
            with_generation(
                usage.amount,
                age,
                Generation { permits: permits.saturating_sub(units), step },
            )
        })
    }

    fn reset(_: &Rule, usage: Usage) -> Timestamp {
        usage.at + RETRY
    }
}
