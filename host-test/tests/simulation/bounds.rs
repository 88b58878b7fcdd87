//! The bounds of docs/guarantees.md, as checks on a run's record. Nothing here knows how Levee counts.
//!
//! A request is decided at some instant between its arrival and its answer, so each check gives it the benefit of that doubt.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::callers::Caller;
use crate::ensure;
use crate::limits::{BLOCK, Limit, MONTH};
use crate::record::{LEASE, Record, Sent};
use crate::weather::{Fault, Weather};

/// After an outage, for each worker to notice its end and pay its debts.
const REPAYMENT: u64 = 2_000;
/// For a call to be answered in slow weather, and the refund that follows it to arrive.
const SLOW_SETTLING: u64 = 6_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Account(Caller),
    Address(&'static str),
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct CounterId {
    limit: usize,
    subject: Subject,
    /// The proxy that keeps it, or `None` for the limiter.
    keeper: Option<usize>,
    /// How often its keeper has lost it.
    generation: usize,
}

/// One counter's requests, in order of arrival.
struct Counter<'r> {
    record: &'r Record,
    limit: &'r Limit,
    policy: String,
    subject: Subject,
    requests: Vec<&'r Sent>,
    /// When other policies refused its requests, in order.
    refused_elsewhere: Vec<u64>,
}

pub fn check(record: &Record) -> Result<(), String> {
    for (id, requests) in counters(record) {
        let (limit, policy) = (&record.setting.limits[id.limit], format!("p{}", id.limit));
        let refused =
            requests.iter().filter(|sent| sent.is_refused() && !sent.is_refused_by(&policy));
        let mut refused_elsewhere: Vec<u64> = refused.map(|sent| sent.decided_by()).collect();
        refused_elsewhere.sort_unstable();
        let counter =
            Counter { record, limit, policy, subject: id.subject, requests, refused_elsewhere };
        counter
            .check_admissions()
            .and_then(|()| counter.check_refusals())
            .map_err(|fault| format!("{id:?}: {fault}"))?;
    }
    record.free_slots.iter().try_for_each(|&(index, free)| {
        ensure(free == record.setting.limits[index].limit, || {
            format!("p{index} has {free} free slots in the end")
        })
    })
}

/// The requests under each enforced counter, for as long as nothing may have lost it.
fn counters(record: &Record) -> BTreeMap<CounterId, Vec<&Sent>> {
    let mut counters: BTreeMap<_, Vec<&Sent>> = BTreeMap::new();
    for sent in &record.sent {
        for (index, limit) in record.setting.limits_on(sent.route) {
            let subject = match sent.caller {
                _ if limit.is_shadow => continue,
                Caller::Regular(_) if limit.by_account => Subject::Account(sent.caller),
                // At the shared addresses, the record does not tell who was counted by address.
                caller if limit.by_account && caller != Caller::Keyless => continue,
                caller => Subject::Address(caller.address()),
            };
            let keeper = limit.on_failure.is_none().then_some(sent.proxy);
            let is_on_disk =
                keeper.is_none() && limit.window == MONTH && limit.algorithm != "concurrency";
            let loss = keeper.map_or(Fault::LimiterKilled, |proxy| Fault::ProxyCrash { proxy });
            let losses =
                record.troubles.iter().filter(|trouble| trouble.fault == loss && !is_on_disk);
            let mut losses = losses.map(|trouble| trouble.from);
            let generation = losses.clone().filter(|at| *at < sent.at).count();
            let doubt = if limit.is_leased() { LEASE } else { 0 };
            if !losses.any(|at| (sent.at.saturating_sub(doubt)..=sent.decided_by()).contains(&at)) {
                let id = CounterId { limit: index, subject, keeper, generation };
                counters.entry(id).or_default().push(sent);
            }
        }
    }
    counters
}

impl Counter<'_> {
    /// The least and the most that an admitted request has weighed on the limit.
    fn weight(&self, sent: &Sent) -> (u64, u64) {
        let (cost, named) = (self.limit.cost, sent.origin.cost);
        if self.limit.counts_failures && sent.origin.status != 401 {
            (0, cost)
        } else if self.limit.is_priced_by_origin {
            (named.min(cost), named.max(cost))
        } else {
            (cost, cost)
        }
    }

    fn refill(&self, span: u64) -> u64 {
        (span * self.limit.limit).div_ceil(self.limit.window)
    }

    /// The most that can be admitted from `from` to `to`, or `None` if no one bound covers that span.
    fn allowance(&self, from: u64, to: u64) -> Option<u64> {
        let (limit, setting) = (self.limit, &self.record.setting);
        match limit.algorithm {
            "fixed_window" | "sliding_counter" => {
                (from / limit.window == to / limit.window).then_some(limit.limit)
            }
            "sliding_log" => (to - from < limit.window).then_some(limit.limit),
            "token_bucket" => {
                let leased = if limit.is_leased() { limit.capacity() / 8 } else { 0 };
                Some(limit.capacity() + self.refill(to - from) + leased)
            }
            // No request goes before the limiter has answered for it, which can take twice the timeout.
            _ => {
                let timeouts = if setting.weather == Weather::Calm { 0 } else { 100 };
                let is_turn_first = limit.on_failure.is_none() && !limit.by_account;
                let lookup = if is_turn_first { setting.lookup_wait() } else { 0 };
                Some(
                    1 + self.refill(to - from + setting.settling() + timeouts + lookup)
                        + self.turns_given_back(from, to),
                )
            }
        }
    }

    /// A proxy's queue gives a turn before the limiter is asked. If that refuses, the queue moves up
    /// by one, so a later request shares its turn with one that is already waiting.
    fn turns_given_back(&self, from: u64, to: u64) -> u64 {
        if self.limit.on_failure.is_some() {
            return 0;
        }
        let start = from.saturating_sub(self.limit.longest_turn() + self.record.setting.settling());
        let recent =
            &self.refused_elsewhere[self.refused_elsewhere.partition_point(|at| *at < start)..];
        (recent.partition_point(|at| *at <= to) as u64).min(self.limit.burst)
    }

    /// How many times over the limit can be admitted, or `None` if there is no bound.
    fn multiple(&self) -> Option<u64> {
        let (limit, setting) = (self.limit, &self.record.setting);
        let is_slots = limit.algorithm == "concurrency";
        // A key that a proxy has not seen counts by address until the limiter is back.
        let counters_per_proxy = 1 + u64::from(matches!(self.subject, Subject::Account(_)));
        // For the keys that it cannot keep up with, a slow endpoint is an outage. But a limit that needs no
        // account does not depend on the endpoint.
        let weather = match setting.weather {
            Weather::Calm if limit.by_account && self.meets_overtaxed_endpoint() => {
                Weather::OneOutage
            }
            Weather::OneOutage if !limit.by_account && self.fails_only_directory() => Weather::Calm,
            weather => weather,
        };
        match (limit.on_failure, weather) {
            (_, Weather::Unhinged) if is_slots || limit.window != MONTH => None,
            (_, Weather::Calm) => Some(1),
            (None, _) => Some(counters_per_proxy),
            (Some("closed"), _) if !is_slots => Some(1),
            (Some("local"), Weather::OneOutage) => {
                Some(1 + counters_per_proxy * setting.proxies as u64)
            }
            _ => None,
        }
    }

    fn fails_only_directory(&self) -> bool {
        self.record.troubles.iter().all(|trouble| trouble.fault == Fault::DirectoryFailing)
    }

    fn meets_overtaxed_endpoint(&self) -> bool {
        self.limit.on_failure.is_some()
            && self.requests.iter().any(|sent| self.record.is_endpoint_overtaxed(sent))
    }

    /// Whether the limiter decided the request with all the debts of the run's one outage paid.
    fn is_after_repayment(&self, sent: &Sent) -> bool {
        let setting = &self.record.setting;
        let [outage] = self.record.troubles[..] else { return false };
        // The debt of an unseen key is sent each second until the key has been looked up, and an
        // address has 50 lookups at a time.
        let is_crowded = [Caller::Mistyper, Caller::Inventor]
            .iter()
            .any(|caller| self.subject == Subject::Address(caller.address()));
        let retries = if is_crowded && setting.lookup.is_some() { 3_000 } else { 0 };
        setting.weather == Weather::OneOutage
            && self.limit.on_failure == Some("local")
            && outage.fault != Fault::DirectoryFailing
            && !(self.limit.counts_failures || self.limit.is_priced_by_origin)
            && sent.at >= outage.to + REPAYMENT + setting.all_lookups() + retries
    }

    /// Like [`allowance`](Counter::allowance), for a span that ends with such a request.
    fn allowance_after_repayment(&self, from: u64, to: u64) -> Option<u64> {
        let (setting, outage) = (&self.record.setting, self.record.troubles[0]);
        match self.limit.algorithm {
            // Each worker's debt is credited with what the bucket refilled until it was paid.
            "token_bucket" => {
                let unpaid = (outage.to + REPAYMENT).saturating_sub(from.max(outage.from));
                let workers = (setting.proxies * setting.workers) as u64;
                Some(self.allowance(from, to)? + workers * self.refill(unpaid))
            }
            "fixed_window" => self.allowance(from, to),
            _ => None,
        }
    }

    fn check_admissions(&self) -> Result<(), String> {
        let Some(multiple) = self.multiple() else { return Ok(()) };
        let weighs = |sent: &&Sent| sent.answer.forwarded && self.weight(sent).0 > 0;
        let mut admitted: Vec<&Sent> = self.requests.iter().copied().filter(weighs).collect();
        admitted.sort_by_key(|sent| sent.decided_by());
        if self.limit.algorithm == "concurrency" {
            return self.check_slots(admitted, multiple * self.limit.limit);
        }
        let is_queue = self.limit.algorithm == "leaky_bucket";
        let began = |sent: &Sent| if is_queue { sent.decided_by() } else { sent.at };
        for from in admitted.iter().map(|sent| began(sent)).collect::<BTreeSet<_>>() {
            let mut units = 0;
            for sent in admitted.iter().filter(|sent| began(sent) >= from) {
                units += self.weight(sent).0;
                let to = sent.decided_by();
                let mut most = self.allowance(from, to).map_or(u64::MAX, |most| multiple * most);
                if self.is_after_repayment(sent) {
                    most = most.min(self.allowance_after_repayment(from, to).unwrap_or(most));
                }
                ensure(units <= most, || {
                    format!("{units} units passed from {from} to {to}, over {most}")
                })?;
            }
        }
        Ok(())
    }

    fn check_slots(&self, mut admitted: Vec<&Sent>, most: u64) -> Result<(), String> {
        // A crash ends a request at a time that is not on record.
        admitted.retain(|sent| !sent.has_left() || !self.record.setting.weather.is_stormy());
        let mut ends = Vec::new();
        for sent in admitted {
            let now = sent.decided_by();
            ends.push(sent.ended_at());
            ends.retain(|end| *end > now);
            ensure(ends.len() as u64 <= most, || {
                format!("{} were in flight at {now}", ends.len())
            })?;
        }
        Ok(())
    }

    /// Nobody is refused with room left, also while a dependency is slow or away.
    fn check_refusals(&self) -> Result<(), String> {
        let (limit, setting) = (self.limit, &self.record.setting);
        if setting.weather.is_stormy() {
            return Ok(());
        }
        let is_exact =
            setting.weather == Weather::Calm || (limit.on_failure.is_none() && !limit.by_account);
        if limit.has_penalty {
            return if is_exact { self.check_block() } else { Ok(()) };
        }
        let settling = if is_exact { setting.settling() } else { SLOW_SETTLING };
        let mut loads: Vec<Load> =
            self.requests.iter().filter_map(|sent| self.load(sent, is_exact, settling)).collect();
        loads.sort_by_key(|load| Reverse(load.until));
        let refused = self.requests.iter().filter(|sent| sent.is_refused_by(&self.policy));
        let refusals: BTreeSet<_> = refused.map(|sent| (sent.at, sent.decided_by())).collect();
        refusals.into_iter().try_for_each(|(asked, told)| {
            let loads = loads.iter().filter(|load| load.from <= told);
            ensure(self.is_full(loads, asked, settling), || {
                format!("the request at {asked} was refused with room left")
            })
        })
    }

    /// `None` if the request cannot have been counted even for a moment.
    fn load(&self, sent: &Sent, is_exact: bool, settling: u64) -> Option<Load> {
        let (limit, setting) = (self.limit, &self.record.setting);
        let may_be_counted = match sent.is_refused() {
            false => true,
            // A late call charges a request that its proxy has refused, until the refund.
            true if setting.weather == Weather::Slow && !is_exact => true,
            true if sent.is_refused_by(&self.policy) => false,
            // A proxy counts, and a lease is drawn on, before the limiter's policies have their say.
            true => limit.on_failure.is_none() || limit.is_leased(),
        };
        let until = if sent.has_left() && !sent.answer.forwarded {
            sent.left_at() + setting.lookup_wait() + settling
        } else if limit.is_priced_by_origin || limit.algorithm == "concurrency" {
            sent.ended_at() + settling
        } else if is_exact {
            sent.decided_by()
        } else {
            sent.decided_by() + settling
        };
        may_be_counted.then_some(Load { from: sent.at, until, units: self.weight(sent).1 })
    }

    /// Whether these loads, the latest first, can have left no room for a request at `asked`.
    fn is_full<'l>(
        &self,
        loads: impl Iterator<Item = &'l Load>,
        asked: u64,
        settling: u64,
    ) -> bool {
        let limit = self.limit;
        let room = if limit.is_leased() { limit.capacity() * 7 / 8 } else { limit.capacity() };
        let window_start = asked - asked % limit.window;
        let start = match limit.algorithm {
            "concurrency" => asked,
            "fixed_window" => window_start,
            "sliding_counter" => window_start
                .saturating_sub(limit.window + if limit.is_leased() { LEASE } else { 0 }),
            "sliding_log" => asked.saturating_sub(limit.window),
            algorithm => {
                let room = if algorithm == "leaky_bucket" { limit.burst + 1 } else { room };
                // A refusal is remembered for a second.
                let remembered = if limit.on_failure.is_some() { LEASE + settling } else { 0 };
                let mut units = limit.cost;
                return loads.into_iter().any(|load| {
                    units += load.units;
                    let refilling = asked.saturating_sub(remembered + load.until + settling);
                    units * limit.window > room * limit.window + refilling * limit.limit
                });
            }
        };
        let units: u64 = loads.take_while(|load| load.until >= start).map(|load| load.units).sum();
        units + limit.cost > room
    }

    /// Nothing passes during the block that the first refusal begins.
    fn check_block(&self) -> Result<(), String> {
        let Some(first) = self.requests.iter().find(|sent| sent.is_refused_by(&self.policy)) else {
            return Ok(());
        };
        let (asked, told) = (first.at, first.decided_by());
        // A request that left, or whose refusal names another policy, may have begun the block unseen.
        let may_be_older = self.requests.iter().any(|sent| {
            sent.at <= told && !sent.answer.forwarded && !sent.is_refused_by(&self.policy)
        });
        let has_passed = self.requests.iter().any(|sent| {
            sent.answer.forwarded
                && sent.at > told
                && sent.decided_by() + self.record.setting.settling() < asked + BLOCK
        });
        ensure(may_be_older || !has_passed, || format!("the block at {asked} did not hold"))
    }
}

/// Units that were counted at some instant from `from` until `until`, or slots held for that long.
struct Load {
    from: u64,
    until: u64,
    units: u64,
}
