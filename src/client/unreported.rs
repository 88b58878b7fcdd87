//! Units that were spent without the limiter's knowing, until it can be told.
//!
//! They come from an outage, from a cost that a response has revealed, or from `sync_every`.

use hashbrown::HashMap;

use super::accountless::{Accountless, Room};
use crate::prelude::*;
use crate::time::TICK;
use crate::wire::{CounterRef, Credential};
use crate::{Meter, Millis, Rule, Timestamp, Units, Usage};

/// The counters with unreported usage that one worker keeps.
const MAX_COUNTERS: usize = 100_000;
/// How long after its window has closed a quota's usage is still reported, for the ledger.
const KEPT_FOR_BILLING: Millis = Millis::DAY;

/// Units that can be charged as one, dated by the first of them: those of one window, or all that
/// a bucket has yet to refill.
#[derive(Clone, Copy, Default)]
struct WindowUsage {
    since: Timestamp,
    units: Units,
    /// From then on the units count against no limit, and are too late for a bill.
    expires_at: Timestamp,
}

impl WindowUsage {
    fn new(rule: Rule, units: Units, since: Timestamp) -> WindowUsage {
        let mut expires_at = Meter::read(rule, Usage::default(), since).charge(units).expiry();
        if rule.algorithm.is_bucket() {
            // A few units can refill before the tick that is to send them.
            expires_at = expires_at.max(since + TICK);
        }
        // A bucket is left out, because its later units would join these and be dated too early.
        if rule.window.length() >= Millis::DAY && !rule.algorithm.is_bucket() {
            expires_at = expires_at + KEPT_FOR_BILLING;
        }
        WindowUsage { since, units, expires_at }
    }
}

/// For each counter, the latest window and the one before. No window's algorithm looks further back.
type ByCounter = HashMap<CounterRef, [WindowUsage; 2]>;

/// The usage under one value of `sync_every`, which becomes due all together.
struct Gathering {
    interval: Millis,
    since: Timestamp,
    counters: ByCounter,
}

#[derive(Default)]
pub struct UnreportedUsage {
    gatherings: Vec<Gathering>,
    due: ByCounter,
    /// Usage that the limiter could not take. It waits apart, so that it holds up no other.
    retrying: ByCounter,
    /// It is made afresh whenever retries become due.
    accountless: Accountless,
}

/// Units to be charged, and when they were spent.
#[derive(Clone, Copy)]
pub struct Unreported {
    pub counter: CounterRef,
    pub units: Units,
    pub spent_at: Timestamp,
}

impl UnreportedUsage {
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn names_keys(&self) -> bool {
        self.accountless.names_keys()
    }

    /// With an `interval`, the usage is gathered for up to that long. Returns false if there is no room
    /// for its counter, so that its caller will not be charged.
    pub fn add(
        &mut self,
        usage: Unreported,
        rule: Rule,
        interval: Option<Millis>,
        now: Timestamp,
    ) -> bool {
        match self.accountless.room_for(&usage.counter, self.len()) {
            Room::Enough => {}
            Room::NotForKey => {
                let mut of_address = usage;
                of_address.counter.principal.credential = Credential::None;
                self.add(of_address, rule, None, now);
                return false;
            }
            Room::None => return false,
        }
        if self.len() >= MAX_COUNTERS {
            // A counter that waits already needs no more room, as long as its usage joins it there.
            let gatherings = self.gatherings.iter_mut().map(|gathering| &mut gathering.counters);
            let mut all = gatherings.chain([&mut self.due, &mut self.retrying]);
            let own = all.find(|own| own.contains_key(&usage.counter));
            return own.map(|counters| record(counters, usage, rule, now)).is_some();
        }
        self.accountless.add(usage.counter);
        let is_identified = usage.counter.principal.credential.key().is_none();
        record(self.counters_for(interval.filter(|_| is_identified), now), usage, rule, now);
        true
    }

    /// How long until some of the usage that is being gathered becomes due.
    pub fn next_timeout(&self, now: Timestamp) -> Option<Millis> {
        self.gatherings.iter().map(|gathering| gathering.interval - (now - gathering.since)).min()
    }

    /// Makes the usage due whose interval has ended, or all of it if the worker `is_ending`.
    pub fn end_intervals(
        &mut self,
        is_ending: bool,
        rule_of: impl Fn(&CounterRef) -> Option<Rule>,
        now: Timestamp,
    ) {
        let has_ended = |own: &mut Gathering| is_ending || !own.since.is_within(own.interval, now);
        for gathering in self.gatherings.extract_if(.., has_ended) {
            merge(&mut self.due, gathering.counters, &rule_of, now);
        }
    }

    /// Keeps usage that the limiter could not take. It has had its room already.
    pub fn retry_later(&mut self, usage: Unreported, rule: Rule, now: Timestamp) {
        record(&mut self.retrying, usage, rule, now);
    }

    /// Makes what failed earlier due again, and drops all that has expired.
    pub fn make_retries_due(
        &mut self,
        rule_of: impl Fn(&CounterRef) -> Option<Rule>,
        now: Timestamp,
    ) {
        self.due.retain(|_, windows| live(*windows, now).next().is_some());
        merge(&mut self.due, core::mem::take(&mut self.retrying), rule_of, now);
        self.accountless = Accountless::default();
        let gathered = self.gatherings.iter().flat_map(|gathering| gathering.counters.keys());
        gathered.chain(self.due.keys()).for_each(|counter| self.accountless.add(*counter));
    }

    /// Takes out up to `most` counters that are due, each with its sums. There are up to two, and none if
    /// its requests were all refused.
    pub fn take_due(
        &mut self,
        most: usize,
        now: Timestamp,
    ) -> impl Iterator<Item = (CounterRef, impl Iterator<Item = Unreported>)> {
        self.due
            .extract_if(|_, _| true)
            .take(most)
            .map(move |(counter, windows)| (counter, sums(counter, windows, now)))
    }

    fn len(&self) -> usize {
        let gathered: usize = self.gatherings.iter().map(|own| own.counters.len()).sum();
        gathered + self.due.len() + self.retrying.len()
    }

    fn counters_for(&mut self, interval: Option<Millis>, now: Timestamp) -> &mut ByCounter {
        let Some(interval) = interval else { return &mut self.due };
        if !self.gatherings.iter().any(|own| own.interval == interval) {
            self.gatherings.push(Gathering { interval, since: now, counters: ByCounter::new() });
        }
        let own = self.gatherings.iter_mut().find(|own| own.interval == interval);
        own.map_or(&mut self.due, |gathering| &mut gathering.counters)
    }
}

fn merge(
    counters: &mut ByCounter,
    more: ByCounter,
    rule_of: impl Fn(&CounterRef) -> Option<Rule>,
    now: Timestamp,
) {
    if counters.is_empty() {
        *counters = more;
        return;
    }
    for (counter, windows) in more {
        let Some(rule) = rule_of(&counter) else { continue };
        counters.entry(counter).or_default();
        sums(counter, windows, now).for_each(|usage| record(counters, usage, rule, now));
    }
}

fn sums(
    counter: CounterRef,
    windows: [WindowUsage; 2],
    now: Timestamp,
) -> impl Iterator<Item = Unreported> {
    live(windows, now).map(move |own| Unreported { counter, units: own.units, spent_at: own.since })
}

fn live(windows: [WindowUsage; 2], now: Timestamp) -> impl Iterator<Item = WindowUsage> {
    windows.into_iter().filter(move |entry| entry.expires_at > now)
}

fn record(
    counters: &mut ByCounter,
    Unreported { counter, units, spent_at }: Unreported,
    rule: Rule,
    now: Timestamp,
) {
    let windows = counters.entry(counter).or_default();
    if units == 0 {
        return;
    }
    let window = rule.window.around(spent_at);
    let can_take_it = |entry: &&mut WindowUsage| {
        entry.expires_at > now && (rule.algorithm.is_bucket() || window.contains(&entry.since))
    };
    if let Some(entry) = windows.iter_mut().find(can_take_it) {
        *entry =
            WindowUsage::new(rule, entry.units.saturating_add(units), entry.since.min(spent_at));
    } else if let Some(oldest) = windows.iter_mut().min_by_key(|entry| entry.expires_at) {
        let new = WindowUsage::new(rule, units, spent_at);
        if new.expires_at > oldest.expires_at {
            *oldest = new;
        }
    }
}
