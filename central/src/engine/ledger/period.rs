//! One period of a ledger, which is one row of an export.

use std::ops::Range;

use jiff::tz::{Offset, TimeZone};
use levee::{Timestamp, Units};
use serde::{Deserialize, Serialize};

use super::{Changed, PeriodRule, Spending};
use crate::engine::store::stored_time;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Period {
    #[serde(with = "stored_time")]
    start: Timestamp,
    #[serde(with = "stored_time")]
    end: Timestamp,
    /// How many minutes the policy's time zone is ahead of UTC at the start.
    utc_offset: i16,
    /// Whether its units are millionths of a currency.
    is_money: bool,
    /// The limit at the account's last request. `None` if it had none.
    limit: Option<Units>,
    /// What had been used at the last reset.
    forgiven: Units,
    figures: Figures,
}

/// The numbers that each request changes. They have a sign because, with several replicas, a refund can
/// reach the ledger before its charge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Figures {
    used: i64,
    /// The part of `used` that was over its counter's limit when it was spent.
    past_limit: i64,
    /// What the account's counter would hold if only postings had changed it. Whatever it holds beyond
    /// that was charged by a replica of 0.1.0.
    counted: i64,
    /// The part of `used` since the last reset that was spent while the account had no limit.
    unlimited: i64,
}

impl Period {
    pub(super) fn new(span: Range<Timestamp>, rule: &PeriodRule) -> Period {
        Period {
            start: span.start,
            end: span.end,
            utc_offset: minutes_ahead(&rule.time_zone, span.start),
            is_money: rule.is_money,
            limit: rule.limit,
            forgiven: 0,
            figures: Figures::default(),
        }
    }

    pub fn start(&self) -> Timestamp {
        self.start
    }

    pub fn end(&self) -> Timestamp {
        self.end
    }

    pub fn contains(&self, time: Timestamp) -> bool {
        (self.start..self.end).contains(&time)
    }

    /// The year and month in which it began, in its policy's time zone.
    pub fn month(&self) -> Option<(i16, i8)> {
        let offset = Offset::from_seconds(i32::from(self.utc_offset) * 60).ok()?;
        let date = offset.to_datetime(instant(self.start)?).date();
        Some((date.year(), date.month()))
    }

    pub fn is_money(&self) -> bool {
        self.is_money
    }

    pub fn limit(&self) -> Option<Units> {
        self.limit
    }

    /// The units that were admitted. A reset does not lower it.
    pub fn used(&self) -> Units {
        self.figures.used.try_into().unwrap_or(0)
    }

    /// The part of [`used`](Period::used) that resets have taken off the account's counter.
    pub fn forgiven(&self) -> Units {
        self.forgiven.min(self.used())
    }

    /// The part of [`used`](Period::used) that is taken from the limit. What came before the last reset,
    /// or while the account was unlimited, is not.
    pub fn used_of_limit(&self) -> Units {
        let unlimited = self.figures.unlimited.try_into().unwrap_or(0);
        (self.used() - self.forgiven()).saturating_sub(unlimited)
    }

    /// What was used above the limit since the last reset. A unit that was within the limit when it was
    /// spent is never overage, as when a plan is downgraded or each of several keys has the limit.
    pub fn overage(&self) -> Units {
        let Some(limit) = self.limit else { return 0 };
        let above_limit = self.used_of_limit().saturating_sub(limit);
        above_limit.min(self.figures.past_limit.try_into().unwrap_or(0))
    }

    pub(super) fn counted(&self) -> Units {
        self.figures.counted.try_into().unwrap_or(0)
    }

    pub(super) fn overlaps(&self, other: &Period) -> bool {
        self.start < other.end && other.start < self.end
    }

    pub(super) fn figures(&self) -> Figures {
        self.figures
    }

    pub(super) fn restore(&mut self, figures: Figures) {
        self.figures = figures;
    }

    pub(super) fn add(&mut self, spending: Spending) {
        let figures = &mut self.figures;
        figures.used = figures.used.saturating_add(spending.units);
        figures.past_limit = figures.past_limit.saturating_add(spending.past_limit);
        figures.counted = figures.counted.saturating_add(spending.counted);
        figures.unlimited = figures.unlimited.saturating_add(spending.unlimited);
    }

    pub(super) fn forgive(&mut self) {
        self.forgiven = self.used();
        self.figures = Figures { used: self.figures.used, ..Figures::default() };
    }

    /// Gives an open period the end and the limit that its account has now.
    pub(super) fn follow(&mut self, rule: &PeriodRule) -> Changed {
        let changed = self.follow_end(rule);
        // Without its limit a period would lose the overage that came before the account was unlimited.
        if self.limit == rule.limit || (rule.limit.is_none() && self.overage() > 0) {
            return changed;
        }
        self.limit = rule.limit;
        Changed::More
    }

    pub(super) fn follow_end(&mut self, rule: &PeriodRule) -> Changed {
        // A new counter of the account does not know that a change of billing day has lengthened the period.
        let is_unaware =
            rule.is_billing_month && rule.current.start < self.start && rule.current.end < self.end;
        if is_unaware || self.end == rule.current.end {
            return Changed::Nothing;
        }
        self.end = rule.current.end;
        Changed::More
    }
}

fn instant(time: Timestamp) -> Option<jiff::Timestamp> {
    jiff::Timestamp::from_millisecond(time.0.try_into().ok()?).ok()
}

fn minutes_ahead(zone: &TimeZone, time: Timestamp) -> i16 {
    instant(time).map_or(0, |instant| (zone.to_offset(instant).seconds() / 60) as i16)
}
