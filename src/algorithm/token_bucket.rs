//! The token bucket, which refills at a steady rate. Queues use the same arithmetic.

use super::{Arithmetic, MAX_NARROW_UNITS, Rule, Units, Usage};
use crate::{Millis, Timestamp};

/// The stored amount is the number of missing tokens, times the window's length in milliseconds. At that
/// scale the bucket regains exactly `limit` each millisecond, so a refill never has to round.
pub struct TokenBucket;

fn scaled(rule: &Rule, units: Units) -> u64 {
    units.min(MAX_NARROW_UNITS).saturating_mul(rule.window.length().0)
}

fn refill(rule: &Rule, elapsed: Millis) -> u64 {
    elapsed.0.saturating_mul(rule.limit)
}

impl Arithmetic for TokenBucket {
    fn aged(rule: &Rule, usage: Usage, now: Timestamp) -> u64 {
        usage.amount.saturating_sub(refill(rule, now - usage.at))
    }

    fn used(rule: &Rule, usage: Usage) -> u64 {
        usage.amount.div_ceil(rule.window.length().0)
    }

    fn until_used_is(rule: &Rule, usage: Usage, units: Units) -> Millis {
        let excess = usage.amount.saturating_sub(scaled(rule, units));
        Millis(excess.div_ceil(rule.limit.max(1)))
    }

    fn charged(rule: &Rule, usage: Usage, units: Units, spent_at: Timestamp) -> u64 {
        let still_missing = scaled(rule, units).saturating_sub(refill(rule, usage.at - spent_at));
        usage.amount.saturating_add(still_missing)
    }

    /// Units that have already refilled are not given back a second time.
    fn refunded(rule: &Rule, usage: Usage, units: Units, refilled_at: Timestamp) -> u64 {
        let still_missing = scaled(rule, units).min(refill(rule, refilled_at - usage.at));
        usage.amount.saturating_sub(still_missing)
    }

    fn reset(rule: &Rule, usage: Usage) -> Timestamp {
        usage.at + Self::until_used_is(rule, usage, 0)
    }
}
