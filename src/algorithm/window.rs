//! The periods that limits are counted over.

use core::fmt;
use core::num::{NonZeroU16, NonZeroU64};
use core::ops::Range;

use super::{Cadence, Period};
use crate::{Millis, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Window {
    /// A window of this many milliseconds, aligned to the Unix epoch.
    Every(NonZeroU64),
    /// A calendar month in UTC.
    Month,
    /// A month that starts on an account's billing day. Until a counter's [`Period`] takes its place, that is the 1st.
    BillingMonth,
    /// What a window with a time zone or a billing day is for one counter, at present.
    Period(Period),
}

impl Window {
    pub fn every(span: Millis) -> Option<Window> {
        NonZeroU64::new(span.0).map(Window::Every)
    }

    /// Returns the window's length. A month counts as 31 days.
    pub fn length(self) -> Millis {
        match self {
            Window::Every(length) => Millis(length.get()),
            Window::Month | Window::BillingMonth => Millis::DAY.times(31),
            Window::Period(Period { cadence: Cadence::Days(days), .. }) => {
                Millis::DAY.times(days.get().into())
            }
            Window::Period(_) => Millis::DAY.times(31),
        }
    }

    /// `None` if the window is not made of whole days.
    pub fn cadence(self) -> Option<Cadence> {
        match self {
            Window::Every(length) if length.get().is_multiple_of(Millis::DAY.0) => {
                let days = u16::try_from(length.get() / Millis::DAY.0).ok()?;
                NonZeroU16::new(days).map(Cadence::Days)
            }
            Window::Every(_) => None,
            Window::Month => Some(Cadence::Month),
            Window::BillingMonth => Some(Cadence::BillingMonth),
            Window::Period(period) => Some(period.cadence),
        }
    }

    /// The nearest window that needs no time zone and no billing day.
    pub fn in_utc(self) -> Window {
        match self.cadence() {
            Some(Cadence::BillingMonth) => Window::Month,
            Some(cadence) => cadence.window(),
            None => self,
        }
    }

    /// Returns the start and end of the window that contains `time`.
    pub fn around(self, time: Timestamp) -> Range<Timestamp> {
        match self {
            Window::Every(length) => {
                let start = time - Millis(time.0 % length);
                start..start + self.length()
            }
            Window::Month | Window::BillingMonth => {
                let Period { start, end, .. } = Cadence::Month.period_at(time, 1, 0);
                start..end
            }
            Window::Period(period) => period.around(time),
        }
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Window::Every(_) => self.length().fmt(f),
            Window::Month => f.write_str("month"),
            Window::BillingMonth => f.write_str("billing_month"),
            Window::Period(period) => period.cadence.window().fmt(f),
        }
    }
}
