use super::{Arithmetic, Rule, Units, Usage};
use crate::{Span, Time};

/// Counts this window in full, and the previous one by the share of it that is less than one
/// window's length ago. The amount holds both counts.
pub struct SlidingCounter;

#[derive(Clone, Copy)]
struct Counts {
    previous: Units,
    current: Units,
}

impl Counts {
    fn of(usage: Usage) -> Counts {
        Counts { previous: (usage.amount >> 32) as Units, current: usage.amount as Units }
    }

    fn amount(self) -> u64 {
        u64::from(self.previous) << 32 | u64::from(self.current)
    }
}

/// Applies `change` to the count of the window that contains `spent_at`.
fn changed(rule: &Rule, usage: Usage, spent_at: Time, change: impl Fn(Units) -> Units) -> u64 {
    let mut counts = Counts::of(usage);
    let start = rule.window.around(usage.at).start;
    if spent_at >= start {
        counts.current = change(counts.current);
    } else if start - spent_at <= rule.window.length() {
        counts.previous = change(counts.previous);
    }
    counts.amount()
}

/// The longest overlap with a past window of `count` units that weighs no more than `units`.
fn overlap_weighing(units: Units, count: Units, length: Span) -> u64 {
    // A long window times a large count passes 64 bits.
    (u128::from(units) * u128::from(length.0) / u128::from(count.max(1))) as u64
}

impl Arithmetic for SlidingCounter {
    fn aged(&self, rule: &Rule, usage: Usage, now: Time) -> u64 {
        let end = rule.window.around(usage.at).end;
        if now < end {
            usage.amount
        } else if now < end + rule.window.length() {
            Counts { previous: Counts::of(usage).current, current: 0 }.amount()
        } else {
            0
        }
    }

    fn used(&self, rule: &Rule, usage: Usage) -> u64 {
        let Counts { previous, current } = Counts::of(usage);
        if previous == 0 {
            return current.into();
        }
        let overlap = rule.window.around(usage.at).end - usage.at;
        let weight = u128::from(previous) * u128::from(overlap.0);
        weight.div_ceil(rule.window.length().0.into()) as u64 + u64::from(current)
    }

    fn until_used_is(&self, rule: &Rule, usage: Usage, units: Units) -> Span {
        let Counts { previous, current } = Counts::of(usage);
        let (end, length) = (rule.window.around(usage.at).end, rule.window.length());
        let when = match units.checked_sub(current) {
            Some(spare) => end - Span(overlap_weighing(spare, previous, length)),
            None => end + length - Span(overlap_weighing(units, current, length)),
        };
        when - usage.at
    }

    fn charged(&self, rule: &Rule, usage: Usage, units: Units, spent_at: Time) -> u64 {
        changed(rule, usage, spent_at, |count| count.saturating_add(units))
    }

    fn refunded(&self, rule: &Rule, usage: Usage, units: Units, spent_at: Time) -> u64 {
        changed(rule, usage, spent_at, |count| count.saturating_sub(units))
    }
}
