//! Periods that follow a calendar of their own: a time zone's, or an account's billing day.
//!
//! This file counts whole days. Only the limiter knows when a day begins in a time zone.

use core::num::{NonZeroU16, NonZeroU64};
use core::ops::Range;

use jiff::civil::Date;
use jiff::tz::Offset;

use super::Window;
use crate::{Millis, Timestamp};

const DAY: i64 = Millis::DAY.0.cast_signed();
const MINUTE: i64 = Millis::MINUTE.0.cast_signed();

/// How a window that is made of whole days repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cadence {
    Days(NonZeroU16),
    Month,
    BillingMonth,
}

/// One counter's current window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Period {
    pub start: Timestamp,
    pub end: Timestamp,
    pub cadence: Cadence,
    /// How many minutes its time zone is ahead of UTC when it ends.
    pub utc_offset: i16,
}

impl Period {
    pub fn contains(&self, time: Timestamp) -> bool {
        self.start <= time && time < self.end
    }

    /// For a time outside the period, all that is known is that it belongs to another.
    pub(super) fn around(&self, time: Timestamp) -> Range<Timestamp> {
        let length = self.cadence.window().length();
        if time < self.start {
            time.min(self.start - length)..self.start
        } else if time < self.end {
            self.start..self.end
        } else {
            self.end..time.max(self.end) + length
        }
    }
}

impl Cadence {
    /// The window as a policy file has it.
    pub fn window(self) -> Window {
        match self {
            Cadence::Days(days) => {
                let length = Millis::DAY.times(days.get().into());
                Window::Every(NonZeroU64::new(length.0).unwrap_or(NonZeroU64::MIN))
            }
            Cadence::Month => Window::Month,
            Cadence::BillingMonth => Window::BillingMonth,
        }
    }

    /// The days of the window that contains `day`. All are counted from 1 January 1970.
    pub fn days_around(self, day: i64, billing_day: u8) -> Option<Range<i64>> {
        match self {
            Cadence::Days(days) => {
                let start = day - day.rem_euclid(days.get().into());
                Some(start..start + i64::from(days.get()))
            }
            Cadence::Month => month_around(day, 1),
            Cadence::BillingMonth => month_around(day, billing_day),
        }
    }

    /// The period that contains `time`, in a zone that is always `utc_offset` minutes ahead of UTC.
    pub fn period_at(self, time: Timestamp, billing_day: u8, utc_offset: i16) -> Period {
        let shift = i64::from(utc_offset) * MINUTE;
        let midnight = |day: i64| Timestamp((day * DAY - shift).max(0).cast_unsigned());
        let day = time.0.saturating_add_signed(shift) / Millis::DAY.0;
        let (start, end) = match self.days_around(day.cast_signed(), billing_day) {
            Some(days) => (midnight(days.start), midnight(days.end)),
            // The calendar library ends in the year 9999, so any later time is in one endless window.
            None => (time, Timestamp(u64::MAX)),
        };
        Period { start, end, cadence: self, utc_offset }
    }
}

/// The date of a day that is counted from 1 January 1970.
pub fn date_of(day: i64) -> Option<Date> {
    let instant = jiff::Timestamp::from_millisecond(day.checked_mul(DAY)?).ok()?;
    Some(Offset::UTC.to_datetime(instant).date())
}

fn month_around(day: i64, billing_day: u8) -> Option<Range<i64>> {
    // The days of the calendar month that contains a day.
    let month_of = |day: i64| {
        let date = date_of(day)?;
        let first = day - i64::from(date.day() - 1);
        Some(first..first + i64::from(date.days_in_month()))
    };
    let billing_day_in =
        |month: &Range<i64>| (month.start + i64::from(billing_day)).min(month.end) - 1;
    let month = month_of(day)?;
    let this_months = billing_day_in(&month);
    if day < this_months {
        Some(billing_day_in(&month_of(month.start - 1)?)..this_months)
    } else {
        Some(this_months..billing_day_in(&month_of(month.end)?))
    }
}
