//! Finds the period that a counter is in, by its policy's time zone and its account's billing day.
//!
//! Either can change while a period is open. So a period ends at the first boundary of the present
//! calendar that leaves it a whole window long. That depends only on its start, so replicas that
//! disagree about the calendar for a while cannot push the end further and further out.

use std::ops::Range;

use jiff::tz::TimeZone;
use levee::algorithm::{Cadence, Period, date_of};
use levee::{Algorithm, Meter, Millis, Rule, Timestamp, Usage, Window};

use super::budget::Pool;
use super::counter::Counter;
use super::store::{Store, Stored};
use crate::time_zones;

/// How long a billing month's counter is kept after its end, so that a change of the billing day is noticed
/// even if the account is idle until then. A period ends on a whole second, so the odd millisecond tells
/// such an expiry from a plain one.
const KEPT_AFTER_END: Millis = Millis(Millis::DAY.times(31).0 + 1);

/// What a hit's periods depend on, besides its window.
#[derive(Clone, Copy)]
pub struct Calendar<'a> {
    pub time_zone: Option<&'a str>,
    /// `None` if this replica has not heard the account's terms.
    pub billing_day: Option<u8>,
}

/// The instants at which a window starts again.
struct Boundaries {
    cadence: Cadence,
    zone: TimeZone,
    billing_day: u8,
}

impl Calendar<'_> {
    /// The counter, with its present period as its window. A window that is the same for all stays as it is.
    pub fn place(self, counter: Counter, store: &mut Store, now: Timestamp) -> Counter {
        let Rule { algorithm, window, .. } = counter.rule;
        let Some(cadence) = window.cadence().filter(|_| algorithm == Algorithm::FixedWindow) else {
            return counter;
        };
        let last = store.get(counter.key).and_then(|stored| last_period(stored, window, now));
        let is_plain = self.time_zone.is_none() && cadence != Cadence::BillingMonth;
        if is_plain && last.as_ref().is_none_or(|last| *last == window.around(now)) {
            return counter;
        }
        let zone = time_zones::of(self.time_zone);
        let mut boundaries =
            Boundaries { cadence, zone, billing_day: self.billing_day.unwrap_or(1) };
        let found = match (last, self.billing_day) {
            (Some(last), None) if cadence == Cadence::BillingMonth => {
                boundaries.following(last, now)
            }
            (last, _) => boundaries.period(last, now),
        };
        let Some(Range { start, end }) = found else { return counter };
        let period = Period { start, end, cadence, utc_offset: boundaries.utc_offset(end) };
        Counter { rule: Rule { window: Window::Period(period), ..counter.rule }, ..counter }
    }
}

/// The period of an instant that is not in the window's present one, as that of usage reported late.
pub fn period_at(window: Window, time_zone: Option<&str>, at: Timestamp) -> Range<Timestamp> {
    let Window::Period(open) = window else { return window.around(at) };
    let mut boundaries =
        Boundaries { cadence: open.cadence, zone: time_zones::of(time_zone), billing_day: 1 };
    // The open period tells the billing day, even where the account's terms are not known.
    boundaries.billing_day = boundaries.billing_day_of(&(open.start..open.end)).unwrap_or(1);
    match boundaries.around(at) {
        Some(found) if at < open.start => found.start..found.end.min(open.start),
        _ => window.around(at),
    }
}

/// A meter as the store keeps it. In a period, the time of its usage is that period's start.
pub fn stored(meter: &Meter, pool: Option<Pool>) -> Stored {
    let (usage, expiry) = (meter.usage(), meter.expiry());
    let Window::Period(period) = meter.rule().window else { return Stored { usage, expiry } };
    let is_kept = period.cadence == Cadence::BillingMonth && pool != Some(Pool::Anonymous);
    // A billing month outlasts a reset or a refund, because only its counter knows when it began.
    if usage.amount == 0 && !is_kept {
        return Stored { usage, expiry };
    }
    Stored {
        usage: Usage { at: period.start, ..usage },
        expiry: if is_kept { period.end + KEPT_AFTER_END } else { period.end },
    }
}

/// Whether a counter's open period is stored with another end than [`Calendar::place`] has given it.
pub fn has_new_end(counter: &Counter, store: &mut Store, now: Timestamp) -> bool {
    let window @ Window::Period(period) = counter.rule.window else { return false };
    let last = store.get(counter.key).and_then(|stored| last_period(stored, window.in_utc(), now));
    last.is_some_and(|last| now < last.end && last.end != period.end)
}

/// The period in which a stored counter was last used. It may have ended.
fn last_period(stored: Stored, window: Window, now: Timestamp) -> Option<Range<Timestamp>> {
    let Stored { usage, expiry } = stored;
    if expiry <= now.max(usage.at) || usage.at.is_before_clock_step(now) {
        return None;
    }
    let end = if expiry.0 % Millis::SECOND.0 == 1 { expiry - KEPT_AFTER_END } else { expiry };
    // Under a window in UTC, the time is that of the last change.
    let in_utc = window.around(usage.at);
    Some(if in_utc.end == end { in_utc } else { usage.at..end })
}

impl Boundaries {
    fn period(&self, last: Option<Range<Timestamp>>, now: Timestamp) -> Option<Range<Timestamp>> {
        let Some(last) = last else { return self.around(now) };
        let is_open = now < last.end;
        let start = if is_open { last.start } else { last.end };
        match self.end_of_period_from(start)? {
            end if now < end => Some(start..end),
            // The calendar has changed back, too late for the end that the period had under it.
            _ if is_open => Some(last),
            _ => self.around(now),
        }
    }

    /// The period for an account whose billing day is not known. It is taken to be what it was.
    fn following(&mut self, last: Range<Timestamp>, now: Timestamp) -> Option<Range<Timestamp>> {
        if now < last.end {
            return Some(last);
        }
        self.billing_day = self.billing_day_of(&last)?;
        self.period(Some(last), now)
    }

    fn billing_day_of(&self, period: &Range<Timestamp>) -> Option<u8> {
        let day_of = |time| Some(self.zone.to_datetime(instant(time)?).date());
        let (first, next) = (day_of(period.start)?, day_of(period.end)?);
        // The last day of a short month stands for any later one.
        let day =
            if next == next.last_of_month() { next.day().max(first.day()) } else { next.day() };
        Some(day.cast_unsigned())
    }

    fn end_of_period_from(&self, start: Timestamp) -> Option<Timestamp> {
        let window = self.around(start)?;
        Some(if window.start == start { window.end } else { self.around(window.end)?.end })
    }

    fn around(&self, time: Timestamp) -> Option<Range<Timestamp>> {
        let instant = instant(time)?;
        let local_second = instant.as_second() + i64::from(self.zone.to_offset(instant).seconds());
        let mut days =
            self.cadence.days_around(local_second.div_euclid(86_400), self.billing_day)?;
        // A clock that is set back across midnight shows yesterday again, but the new day has begun.
        if self.start_of(days.end)? <= time {
            days = self.cadence.days_around(days.end, self.billing_day)?;
        } else if time < self.start_of(days.start)? {
            days = self.cadence.days_around(days.start - 1, self.billing_day)?;
        }
        Some(self.start_of(days.start)?..self.start_of(days.end)?)
    }

    /// A day starts at its first midnight, or at the moment when the clock skips midnight.
    fn start_of(&self, day: i64) -> Option<Timestamp> {
        let start = self.zone.to_timestamp(date_of(day)?.into()).ok()?;
        Some(Timestamp(start.as_millisecond().max(0).cast_unsigned()))
    }

    fn utc_offset(&self, time: Timestamp) -> i16 {
        instant(time).map_or(0, |instant| (self.zone.to_offset(instant).seconds() / 60) as i16)
    }
}

fn instant(time: Timestamp) -> Option<jiff::Timestamp> {
    jiff::Timestamp::from_millisecond(time.0.try_into().ok()?).ok()
}
