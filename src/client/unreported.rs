//! Units that were spent without the limiter's knowing, until it can be told.
//!
//! They come from an outage, from a cost that a response has revealed, or from `sync_every`.

use core::net::IpAddr;

use hashbrown::{HashMap, HashSet};

use crate::prelude::*;
use crate::request::address::Prefixes;
use crate::time::TICK;
use crate::wire::{CounterRef, Credential};
use crate::{Meter, Millis, Rule, Timestamp, Units, Usage};

/// The counters with unreported usage that one worker keeps. Unauthenticated clients get a quarter of
/// them, so that they cannot crowd out accounts.
const MAX_COUNTERS: usize = 100_000;
/// From this many counters on room is scarce, and one address must not crowd out the keys of others.
const SCARCE_FROM: usize = MAX_COUNTERS / 8;
/// The counters that an address then gets for keys that were never looked up. What it spends under
/// further keys is charged to the address.
const MAX_KEYED_COUNTERS: usize = 1_000;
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
    /// Each address's counters that name a key, also while a call has them. They are listed afresh
    /// whenever retries become due.
    keyed: HashMap<Option<IpAddr>, HashSet<CounterRef>>,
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
        !self.keyed.is_empty()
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
        if self.is_past_share_of_address(&usage.counter) {
            let mut anonymous = usage;
            anonymous.counter.principal.credential = Credential::None;
            self.add(anonymous, rule, None, now);
            return false;
        }
        let room = if usage.counter.principal.credential.account().is_some() {
            MAX_COUNTERS
        } else {
            MAX_COUNTERS / 4
        };
        if self.len() >= room {
            // A counter that is due already needs no more room, as long as its usage joins it there.
            let gatherings = self.gatherings.iter_mut().map(|gathering| &mut gathering.counters);
            let own =
                gatherings.chain([&mut self.due]).find(|own| own.contains_key(&usage.counter));
            return own.map(|counters| record(counters, usage, rule, now)).is_some();
        }
        let network = keyed_network(&usage.counter);
        if let Some(network) = network {
            self.keyed.entry(network).or_default().insert(usage.counter);
        }
        record(self.counters_for(interval.filter(|_| network.is_none()), now), usage, rule, now);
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
        self.keyed.clear();
        for counter in self.due.keys() {
            if let Some(network) = keyed_network(counter) {
                self.keyed.entry(network).or_default().insert(*counter);
            }
        }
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

    fn is_past_share_of_address(&self, counter: &CounterRef) -> bool {
        let own = keyed_network(counter).and_then(|network| self.keyed.get(&network));
        own.is_some_and(|own| own.len() >= MAX_KEYED_COUNTERS && !own.contains(counter))
            && self.len() >= SCARCE_FROM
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

/// The network that a counter's caller is in, if the counter names a key.
fn keyed_network(counter: &CounterRef) -> Option<Option<IpAddr>> {
    let network = counter.principal.address.map(|address| Prefixes::default().mask(address));
    matches!(counter.principal.credential, Credential::Key(_)).then_some(network)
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
