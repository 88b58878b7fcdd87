//! The fleet's requests by network, user agent and path: those of the last minutes, and a few
//! earlier stretches to compare them with.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use levee::wire::report::{Dimension, MAX_NAME_BYTES, Selection, TopList};
use levee::{Millis, Timestamp};

use super::{LATELY, cut, is_recent, start_of};

const STEP: Millis = Millis(10_000);
/// The steps that "now" consists of, and the fewest that "before" does.
const STEPS_COMPARED: usize = 3;
/// The time that shares "now" cover. It is short, so that a new attack soon fills it.
pub const NOW: Millis = STEP.times(STEPS_COMPARED as u64);
/// A baseline with fewer requests than this takes in more steps.
const FEWEST_COMPARED: u64 = 20;
/// The first steps of each period are kept as a baseline.
const PERIOD: Millis = Millis::MINUTE.times(10);
/// Shares are compared with the oldest baseline, so an attack stands out for at least this long less a period.
const BASELINES_LAST: Millis = Millis::MINUTE.times(40);

/// The most names that are kept in one list.
const MAX_ROWS: usize = 50;
/// The most that are read from one list of a report, and kept between two trims.
const MAX_UNTRIMMED_ROWS: usize = 4 * MAX_ROWS;

#[derive(Clone, Default)]
pub struct Breakdown {
    /// By the start of each of the last minutes.
    pub(super) minutes: BTreeMap<Timestamp, Slot>,
    /// By the start of each step, for the latest steps and the baselines.
    pub(super) steps: BTreeMap<Timestamp, Slot>,
}

/// The traffic of one stretch of time.
#[derive(Clone, Default)]
pub struct Slot {
    pub(super) lists: BTreeMap<(Dimension, Selection), List>,
    /// Requests that got 403.
    pub(super) denied: u64,
    /// About how many requests are in no list, such as those of a proxy of 0.1.0.
    pub(super) undescribed: u64,
}

#[derive(Clone, Default)]
pub struct List {
    /// The requests whose name in this dimension was known, listed or not. Shares are of these, so
    /// traffic that comes without names does not dilute them.
    pub(super) requests: u64,
    pub(super) rows: BTreeMap<String, u64>,
    /// Whether the counts come from samples, or names were dropped.
    pub(super) is_estimate: bool,
}

impl Breakdown {
    pub fn is_empty(&self) -> bool {
        self.minutes.is_empty() && self.steps.is_empty()
    }

    pub fn add(&mut self, list: TopList, now: Timestamp) {
        let TopList { dimension, selection, requests, rows, is_exact } = list;
        let add_to = |slots: &mut BTreeMap<Timestamp, Slot>, length| {
            let slot = slots.entry(start_of(length, now)).or_default();
            let list = slot.lists.entry((dimension, selection)).or_default();
            list.requests = list.requests.saturating_add(requests);
            list.is_estimate |= !is_exact || rows.len() > MAX_UNTRIMMED_ROWS;
            for (name, count) in rows.iter().take(MAX_UNTRIMMED_ROWS) {
                list.add_row(&name[..name.floor_char_boundary(MAX_NAME_BYTES)], *count);
            }
            if list.rows.len() > MAX_UNTRIMMED_ROWS {
                list.trim();
            }
        };
        add_to(&mut self.minutes, Millis::MINUTE);
        // Addresses are kept only to tell what a rule would match, and are compared with nothing.
        if dimension != Dimension::Address {
            add_to(&mut self.steps, STEP);
        }
    }

    pub fn add_denied(&mut self, count: u64, now: Timestamp) {
        let minute = self.minute(now);
        minute.denied = minute.denied.saturating_add(count);
    }

    pub fn add_undescribed(&mut self, count: u64, now: Timestamp) {
        let minute = self.minute(now);
        minute.undescribed = minute.undescribed.saturating_add(count);
    }

    pub fn merge(&mut self, other: Breakdown) {
        for (own, other) in [(&mut self.minutes, other.minutes), (&mut self.steps, other.steps)] {
            other.into_iter().for_each(|(start, slot)| own.entry(start).or_default().merge(&slot));
        }
    }

    pub fn trim(&mut self, now: Timestamp) {
        self.minutes.retain(|minute, _| is_recent(*minute, LATELY, now));
        let (mut period, mut baseline) = (Timestamp::default(), Baseline::default());
        self.steps.retain(|step, slot| {
            if period != start_of(PERIOD, *step) {
                (period, baseline) = (start_of(PERIOD, *step), Baseline::default());
            }
            let is_baseline = baseline.takes(slot) && is_recent(period, BASELINES_LAST, now);
            is_baseline || is_recent(*step, NOW, now)
        });
        for slot in self.minutes.values_mut().chain(self.steps.values_mut()) {
            slot.lists.values_mut().for_each(List::trim);
        }
    }

    /// The traffic of the last five minutes.
    pub fn lately(&self) -> Slot {
        sum(self.minutes.values())
    }

    pub fn now(&self, now: Timestamp) -> Slot {
        sum(self.steps.iter().filter(|(step, _)| is_recent(**step, NOW, now)).map(|(_, slot)| slot))
    }

    /// The earliest traffic that is known, and when it began. An average of all earlier traffic would
    /// soon consist of the attack that it is meant to show up.
    pub fn before(&self, now: Timestamp) -> Option<(Timestamp, Slot)> {
        let mut earlier = self.steps.iter().filter(|(step, _)| now - **step >= NOW).peekable();
        let (start, mut baseline) = (*earlier.peek()?.0, Baseline::default());
        Some((start, sum(earlier.map(|(_, slot)| slot).take_while(|slot| baseline.takes(slot)))))
    }

    fn minute(&mut self, now: Timestamp) -> &mut Slot {
        self.minutes.entry(start_of(Millis::MINUTE, now)).or_default()
    }
}

/// Counts steps from the oldest, until they are enough to compare with.
#[derive(Default)]
struct Baseline {
    steps: usize,
    requests: u64,
}

impl Baseline {
    fn takes(&mut self, slot: &Slot) -> bool {
        let is_needed = self.steps < STEPS_COMPARED || self.requests < FEWEST_COMPARED;
        self.steps += 1;
        self.requests = self.requests.saturating_add(slot.requests());
        is_needed
    }
}

impl Slot {
    pub fn list(&self, dimension: Dimension, selection: Selection) -> Option<&List> {
        self.lists.get(&(dimension, selection))
    }

    /// The requests that were described in any dimension.
    pub fn requests(&self) -> u64 {
        self.lists.values().map(|list| list.requests).max().unwrap_or(0)
    }

    /// The refused requests that were described in any dimension.
    pub fn refused(&self) -> u64 {
        let lists =
            self.lists.iter().filter(|((_, selection), _)| *selection == Selection::Refused);
        lists.map(|(_, list)| list.requests).max().unwrap_or(0)
    }

    fn merge(&mut self, other: &Slot) {
        for (key, more) in &other.lists {
            let list = self.lists.entry(*key).or_default();
            list.requests = list.requests.saturating_add(more.requests);
            list.is_estimate |= more.is_estimate;
            more.rows.iter().for_each(|(name, count)| list.add_row(name, *count));
        }
        self.denied = self.denied.saturating_add(other.denied);
        self.undescribed = self.undescribed.saturating_add(other.undescribed);
    }
}

impl List {
    /// From 0 to 1.
    pub fn share_of(&self, name: &str) -> f64 {
        let count = self.rows.get(name).copied().unwrap_or(0);
        count.min(self.requests) as f64 / self.requests.max(1) as f64
    }

    fn add_row(&mut self, name: &str, count: u64) {
        match self.rows.get_mut(name) {
            Some(total) => *total = total.saturating_add(count),
            None => drop(self.rows.insert(name.into(), count)),
        }
    }

    fn trim(&mut self) {
        self.is_estimate |= cut(&mut self.rows, MAX_ROWS, |_, count| Reverse(*count));
    }
}

fn sum<'a>(slots: impl Iterator<Item = &'a Slot>) -> Slot {
    let mut total = Slot::default();
    slots.for_each(|slot| total.merge(slot));
    total
}
