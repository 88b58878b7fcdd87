//! The sliding window counter, which estimates the last window's usage from two fixed windows.

use super::{Arithmetic, Rule, Units, Usage, narrow};
use crate::{Millis, Timestamp};

/// Counts the current window in full, and the previous window in proportion to its overlap with the
/// sliding one. For example, 15 s into a one-minute window, 75% of the previous minute still counts. The
/// stored amount holds both counts.
pub struct SlidingCounter;

impl SlidingCounter {
    pub fn current_count(usage: Usage) -> Units {
        Counts::of(usage).current.into()
    }
}

#[derive(Clone, Copy)]
struct Counts {
    previous: u32,
    current: u32,
}

impl Counts {
    fn of(usage: Usage) -> Counts {
        Counts { previous: (usage.amount >> 32) as u32, current: usage.amount as u32 }
    }

    fn amount(self) -> u64 {
        u64::from(self.previous) << 32 | u64::from(self.current)
    }
}

/// Applies `change` to the count of the window that contains `spent_at`.
fn changed(rule: &Rule, usage: Usage, spent_at: Timestamp, change: impl Fn(u32) -> u32) -> u64 {
    let mut counts = Counts::of(usage);
    let start = rule.window.around(usage.at).start;
    if spent_at >= start {
        counts.current = change(counts.current);
    } else if start - spent_at <= rule.window.length() {
        counts.previous = change(counts.previous);
    }
    counts.amount()
}

/// Returns the longest overlap, in milliseconds, at which a past window of `count` units counts as at
/// most `units`.
fn overlap_weighing(units: u32, count: u32, length: Millis) -> u64 {
    times_over(units, length.0, count.max(1).into()).0
}

/// Returns `count * factor / divisor`, and whether there is a remainder. It uses 128 bits only for a
/// large factor, because WebAssembly has no instruction for such a division.
fn times_over(count: u32, factor: u64, divisor: u64) -> (u64, bool) {
    if factor <= u32::MAX.into() {
        let product = u64::from(count) * factor;
        return (product / divisor, !product.is_multiple_of(divisor));
    }
    let product = u128::from(count) * u128::from(factor);
    ((product / u128::from(divisor)) as u64, !product.is_multiple_of(divisor.into()))
}

impl Arithmetic for SlidingCounter {
    fn aged(rule: &Rule, usage: Usage, now: Timestamp) -> u64 {
        let end = rule.window.around(usage.at).end;
        if now < end {
            usage.amount
        } else if now < end + rule.window.length() {
            Counts { previous: Counts::of(usage).current, current: 0 }.amount()
        } else {
            0
        }
    }

    fn used(rule: &Rule, usage: Usage) -> u64 {
        let Counts { previous, current } = Counts::of(usage);
        if previous == 0 {
            return current.into();
        }
        let overlap = rule.window.around(usage.at).end - usage.at;
        let (weight, has_fraction) = times_over(previous, overlap.0, rule.window.length().0);
        weight + u64::from(has_fraction) + u64::from(current)
    }

    fn until_used_is(rule: &Rule, usage: Usage, units: Units) -> Millis {
        let Counts { previous, current } = Counts::of(usage);
        let (end, length) = (rule.window.around(usage.at).end, rule.window.length());
        let units = narrow(units);
        let when = match units.checked_sub(current) {
            Some(spare) => end - Millis(overlap_weighing(spare, previous, length)),
            None => end + length - Millis(overlap_weighing(units, current, length)),
        };
        when - usage.at
    }

    fn charged(rule: &Rule, usage: Usage, units: Units, spent_at: Timestamp) -> u64 {
        changed(rule, usage, spent_at, |count| count.saturating_add(narrow(units)))
    }

    fn refunded(rule: &Rule, usage: Usage, units: Units, spent_at: Timestamp) -> u64 {
        changed(rule, usage, spent_at, |count| count.saturating_sub(narrow(units)))
    }
}
