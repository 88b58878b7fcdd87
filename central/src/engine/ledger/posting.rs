//! One change to a ledger. It says all that is needed to make it, so the Redis backend can make it
//! later, and again on a newer copy after a conflict.

use std::ops::Range;

use jiff::tz::TimeZone;
use levee::{Timestamp, Units};

use super::{CounterId, Retention};
use crate::engine::store::Key;

#[derive(Clone, Debug)]
pub struct Posting {
    pub ledger: Key,
    pub now: Timestamp,
    /// `None` if the ledger is known to have them.
    pub names: Option<Names>,
    /// For a policy whose key has more than the account: the counter, and a time by which it is empty.
    pub listed: Option<(CounterId, Timestamp)>,
    /// `None` for a window under a day, whose ledger only lists counters.
    pub rule: Option<PeriodRule>,
    pub entry: Entry,
    /// What the counter held before the entry, if the ledger may not have heard of all of that.
    pub earlier: Option<Earlier>,
    pub retention: Retention,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Names {
    pub policy: Box<str>,
    pub account: Option<Box<str>>,
}

/// What a policy's rule says about an account's periods.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeriodRule {
    /// The window around the posting's `now`.
    pub current: Range<Timestamp>,
    /// The window in which the units were spent. It differs from `current` only for late usage.
    pub earlier: Range<Timestamp>,
    pub is_billing_month: bool,
    pub time_zone: TimeZone,
    /// `None` if the account is unlimited.
    pub limit: Option<Units>,
    pub is_money: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Entry {
    Nothing,
    /// With the time that decides its period.
    Spent(Spending, Timestamp),
    Reset,
}

/// Units that were admitted. The numbers of a refund are negative.
#[derive(Clone, Copy, Debug)]
pub struct Spending {
    pub units: i64,
    /// How many of them were over the counter's limit.
    pub past_limit: i64,
    /// How much the counter's own count of the current window has changed.
    pub counted: i64,
    /// How many of them were spent while the account had no limit.
    pub unlimited: i64,
}

/// The units that a counter has been charged in the current window.
#[derive(Clone, Copy, Debug)]
pub enum Earlier {
    Exactly(Units),
    /// A bucket has forgotten the units that have refilled.
    AtLeast(Units),
}

impl Spending {
    pub fn within_limit(units: Units) -> Spending {
        let units = i64::try_from(units).unwrap_or(i64::MAX);
        Spending { units, past_limit: 0, counted: units, unlimited: 0 }
    }

    /// The account's own counter does not change, and nothing is past a limit.
    pub fn without_limit(units: i64) -> Spending {
        Spending { units, past_limit: 0, counted: 0, unlimited: units }
    }
}

impl Posting {
    /// Adds the next posting of the same ledger to this one, if that has the effect of making both.
    /// Returns whether it has.
    #[cfg(feature = "server")]
    pub fn absorb(&mut self, next: &Posting) -> bool {
        let is_alike = next.earlier.is_none()
            && (&self.names, self.listed, &self.rule) == (&next.names, next.listed, &next.rule);
        match (&mut self.entry, next.entry) {
            (Entry::Spent(own, _), Entry::Spent(more, _)) if is_alike => {
                own.units = own.units.saturating_add(more.units);
                own.past_limit = own.past_limit.saturating_add(more.past_limit);
                own.counted = own.counted.saturating_add(more.counted);
                own.unlimited = own.unlimited.saturating_add(more.unlimited);
                true
            }
            _ => false,
        }
    }
}
