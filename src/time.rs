//! Instants and lengths of time, in whole milliseconds.

use core::fmt;
use core::ops::{Add, Sub};

use serde::{Deserialize, Serialize};

/// Milliseconds since the Unix epoch.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Time(pub u64);

/// A length of time in milliseconds. Arithmetic on it saturates.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Span(pub u64);

impl Span {
    pub const ZERO: Span = Span(0);
    pub const SECOND: Span = Span(1_000);
    pub const MINUTE: Span = Span(60_000);
    pub const HOUR: Span = Span(3_600_000);
    pub const DAY: Span = Span(86_400_000);

    /// The largest backward step that is taken for disorder among workers, which read the clock
    /// before they take the lock. Anything larger means that someone set the clock.
    pub const CLOCK_JITTER: Span = Span(2_000);

    pub const fn times(self, factor: u64) -> Span {
        Span(self.0.saturating_mul(factor))
    }

    /// Rounded up, so that a client which waits this long has waited long enough.
    pub fn whole_seconds(self) -> u64 {
        self.0.div_ceil(1_000)
    }
}

impl Time {
    /// Whether `now` is less than `span` after this instant. After a step back of the clock it is not.
    pub fn is_within(self, span: Span, now: Time) -> bool {
        self <= now && now - self < span
    }

    /// Whether this instant lies so far ahead of `now` that the clock must have been set back.
    pub fn is_before_clock_step(self, now: Time) -> bool {
        self - now > Span::CLOCK_JITTER
    }
}

impl Add<Span> for Time {
    type Output = Time;
    fn add(self, span: Span) -> Time {
        Time(self.0.saturating_add(span.0))
    }
}

impl Sub<Span> for Time {
    type Output = Time;
    fn sub(self, span: Span) -> Time {
        Time(self.0.saturating_sub(span.0))
    }
}

impl Sub for Time {
    type Output = Span;
    fn sub(self, earlier: Time) -> Span {
        Span(self.0.saturating_sub(earlier.0))
    }
}

impl Add for Span {
    type Output = Span;
    fn add(self, other: Span) -> Span {
        Span(self.0.saturating_add(other.0))
    }
}

/// Uses the largest unit that divides the span, so equal spans always read the same.
impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(Span::DAY, "d"), (Span::HOUR, "h"), (Span::MINUTE, "m"), (Span::SECOND, "s")];
        match units.into_iter().find(|(unit, _)| self.0 > 0 && self.0.is_multiple_of(unit.0)) {
            Some((unit, symbol)) => write!(f, "{}{symbol}", self.0 / unit.0),
            None => write!(f, "{}ms", self.0),
        }
    }
}
