//! Units that the limiter has debited ahead, which a worker spends without asking.

use hashbrown::HashMap;

use super::cache::CounterKey;
use crate::algorithm::fraction_of;
use crate::prelude::*;
use crate::recent::Recent;
use crate::wire::{CounterRef, CounterResult, Item, Purpose, Receipt};
use crate::{LimitStatus, Millis, Policy, Timestamp, Units};

/// Past this a worker asks for no more, and its other counters go by batches.
const MAX_LEASES: usize = 4_096;
/// Requests a second, at one worker, from which a counter is worth a lease.
const BUSY: u32 = 8;
/// A lease in use is renewed this long before it ends.
const RENEW_AHEAD: Millis = Millis(400);
/// How long a wish for a lease keeps others from being sent, if its response never comes.
const WISH_LASTS: Millis = Millis(500);

/// Units of one counter, and what they need to go back to their window.
#[derive(Clone, Copy, Debug)]
pub struct Grant {
    counter: CounterRef,
    units: Units,
    /// How many units it began with, if the limiter bills those that were spent.
    billed_of: Option<Units>,
    receipt: Receipt,
    /// Counted from when the call was sent, so that delay can only shorten a lease.
    since: Timestamp,
    lasts: Millis,
}

impl Grant {
    fn is_live(&self, now: Timestamp) -> bool {
        self.since.is_within(self.lasts, now)
    }

    pub fn counter(&self) -> CounterRef {
        self.counter
    }

    pub fn part(self, numerator: u64, denominator: u64) -> Grant {
        Grant { units: fraction_of(self.units, numerator, denominator), ..self }
    }

    pub fn into_refund(self) -> Item {
        self.counter.item(Purpose::Refund(self.receipt), self.units)
    }

    /// What the limiter has to hear once the grant has ended, if anything.
    fn into_ending(self) -> Option<Item> {
        let Some(leased) = self.billed_of else {
            return (self.units > 0).then(|| self.into_refund());
        };
        Some(self.counter.item(Purpose::EndLease { receipt: self.receipt, leased }, self.units))
    }
}

struct Lease {
    /// The oldest first.
    grants: Vec<Grant>,
    /// What the limiter last said, and when.
    status: LimitStatus,
    heard_at: Timestamp,
    /// The size of the newest grant, until a renewal has been asked for.
    renewable: Option<Units>,
}

impl Lease {
    fn holding(&self) -> Units {
        self.grants.iter().fold(0, |sum, grant| sum.saturating_add(grant.units))
    }
}

/// Requests for one counter at this worker.
#[derive(Clone, Copy, Default)]
struct Demand {
    second: u64,
    in_this_second: u32,
    in_the_last: u32,
    wished_at: Option<Timestamp>,
}

/// When a lease should be renewed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Renewal {
    NotYet,
    /// It will end soon.
    Soon,
    /// It is running out of units.
    Now,
}

pub struct Leases {
    leases: HashMap<CounterKey, Lease>,
    demand: Recent<CounterKey, Demand>,
}

impl Leases {
    pub fn new() -> Leases {
        Leases { leases: HashMap::new(), demand: Recent::new(MAX_LEASES - MAX_LEASES / 8) }
    }

    pub fn is_empty(&self) -> bool {
        self.leases.is_empty()
    }

    /// Counts a request, and takes its cost from a lease if one has that much.
    pub fn take(
        &mut self,
        key: &CounterKey,
        cost: Units,
        now: Timestamp,
    ) -> Option<(Grant, LimitStatus, Renewal)> {
        self.count_demand(key, now);
        let lease = self.leases.get_mut(key)?;
        let grant =
            lease.grants.iter_mut().find(|grant| grant.units >= cost && grant.is_live(now))?;
        grant.units -= cost;
        let taken = Grant { units: cost, ..*grant };
        let holding = lease.holding();
        // A grant that the window's end cut short cannot be made longer.
        let ends_soon = |newest: &Grant| {
            newest.lasts > RENEW_AHEAD.times(2) && newest.since + newest.lasts - now < RENEW_AHEAD
        };
        let renewal = match lease.renewable {
            Some(granted) if holding < granted / 3 => Renewal::Now,
            Some(_) if lease.grants.last().is_some_and(ends_soon) => Renewal::Soon,
            _ => Renewal::NotYet,
        };
        lease.renewable = lease.renewable.filter(|_| renewal == Renewal::NotYet);
        let status = lease.status.after(now - lease.heard_at);
        Some((
            taken,
            LimitStatus { remaining: status.remaining.saturating_add(holding), ..status },
            renewal,
        ))
    }

    /// Returns units to the grant that they were taken from, if that has yet to be billed. A refund
    /// would lower the account's figure by units that are not in it.
    pub fn put_back(&mut self, key: &CounterKey, taken: &Grant) -> bool {
        let is_source = |grant: &&mut Grant| {
            (grant.receipt, grant.since) == (taken.receipt, taken.since)
                && grant.billed_of.is_some_and(|leased| taken.units <= leased - grant.units)
        };
        let source =
            self.leases.get_mut(key).and_then(|lease| lease.grants.iter_mut().find(is_source));
        source.map(|grant| grant.units += taken.units).is_some()
    }

    /// The `want` and `holding` of a hit that is being sent. `cost` is that of a typical request.
    pub fn wish(
        &mut self,
        key: &CounterKey,
        policy: &Policy,
        cost: Units,
        now: Timestamp,
    ) -> (Units, Option<Units>) {
        let holding = Some(self.holding(key));
        let has_room = self.leases.len() < MAX_LEASES || self.leases.contains_key(key);
        let Some(demand) = self.demand.get_mut(key) else { return (0, holding) };
        if demand.wished_at.is_some_and(|at| at.is_within(WISH_LASTS, now)) {
            return (0, None);
        }
        let rate = demand.in_this_second.max(demand.in_the_last);
        if rate < BUSY || !has_room || cost == 0 {
            return (0, holding);
        }
        demand.wished_at = Some(now);
        // Twice the rate, so that a steady client's lease ends by time, and renewals can share a call.
        // A quota gets half of that, because it never regains what a proxy holds when it is killed.
        let seconds = if policy.is_billed() { 1 } else { 2 };
        ((seconds * Units::from(rate)).saturating_mul(cost), holding)
    }

    pub fn holding(&self, key: &CounterKey) -> Units {
        self.leases.get(key).map_or(0, Lease::holding)
    }

    /// Takes in the result of a hit. `wished` says whether that hit wanted a lease.
    pub fn learn(
        &mut self,
        key: CounterKey,
        (counter, is_billed): (CounterRef, bool),
        result: &CounterResult,
        wished: bool,
        sent_at: Timestamp,
        now: Timestamp,
    ) {
        if wished && let Some(demand) = self.demand.get_mut(&key) {
            demand.wished_at = None;
        }
        let status = LimitStatus { wait: None, ..result.status };
        if let (Some((units, lasts)), Some(receipt)) = (result.lease, result.receipt) {
            let new = || Lease { grants: Vec::new(), status, heard_at: now, renewable: None };
            let lease = self.leases.entry(key).or_insert_with(new);
            let billed_of = is_billed.then_some(units);
            lease.grants.push(Grant { counter, units, billed_of, receipt, since: sent_at, lasts });
            lease.renewable = Some(units);
        }
        if let Some(lease) = self.leases.get_mut(&key) {
            (lease.status, lease.heard_at) = (status, now);
        }
    }

    /// Keeps a counter's newest grant from being spent, so that it all goes back.
    pub fn end_newest(&mut self, key: &CounterKey) {
        if let Some(grant) = self.leases.get_mut(key).and_then(|lease| lease.grants.last_mut()) {
            grant.lasts = Millis::ZERO;
        }
    }

    /// Drops the grants that have ended, and returns what the limiter has to hear of them.
    pub fn sweep(&mut self, now: Timestamp) -> Vec<Item> {
        let mut refunds = Vec::new();
        self.leases.retain(|_, lease| {
            if lease.grants.iter().all(|grant| grant.is_live(now)) {
                return true;
            }
            let ended: Vec<Grant> =
                lease.grants.extract_if(.., |grant| !grant.is_live(now)).collect();
            for mut refund in ended.into_iter().filter_map(Grant::into_ending) {
                refund.hits.iter_mut().for_each(|hit| hit.holding = Some(lease.holding()));
                refunds.push(refund);
            }
            !lease.grants.is_empty()
        });
        refunds
    }

    fn count_demand(&mut self, key: &CounterKey, now: Timestamp) {
        let second = now.0 / 1_000;
        let Some(demand) = self.demand.get_mut(key) else {
            return self
                .demand
                .insert(*key, Demand { second, in_this_second: 1, ..Demand::default() });
        };
        if demand.second != second {
            let in_the_last = if demand.second + 1 == second { demand.in_this_second } else { 0 };
            *demand = Demand { second, in_this_second: 0, in_the_last, ..*demand };
        }
        demand.in_this_second = demand.in_this_second.saturating_add(1);
    }
}
