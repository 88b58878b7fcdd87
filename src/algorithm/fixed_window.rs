//! The fixed window, which counts from zero again at the start of each window.

use super::{Arithmetic, Rule, Units, Usage};
use crate::{Millis, Timestamp};

/// The stored amount is the units spent in the window that contains the counter's timestamp.
pub struct FixedWindow;

fn if_same_window(rule: &Rule, usage: Usage, other: Timestamp, amount: u64) -> u64 {
    if rule.window.around(usage.at).contains(&other) { amount } else { 0 }
}

impl Arithmetic for FixedWindow {
    fn aged(rule: &Rule, usage: Usage, now: Timestamp) -> u64 {
        if_same_window(rule, usage, now, usage.amount)
    }

    fn used(_: &Rule, usage: Usage) -> u64 {
        usage.amount
    }

    fn until_used_is(rule: &Rule, usage: Usage, _: Units) -> Millis {
        rule.window.around(usage.at).end - usage.at
    }

    fn charged(rule: &Rule, usage: Usage, units: Units, spent_at: Timestamp) -> u64 {
        usage.amount.saturating_add(if_same_window(rule, usage, spent_at, units))
    }

    fn refunded(rule: &Rule, usage: Usage, units: Units, spent_at: Timestamp) -> u64 {
        usage.amount.saturating_sub(if_same_window(rule, usage, spent_at, units))
    }
}
