//! Reads and changes one counter in the store, whether its algorithm keeps a meter, a log or
//! permits.

use levee::algorithm::narrow;
use levee::{Algorithm, Meter, Millis, Rule, SlidingLog, Timestamp, Units, Usage, Window};

use super::budget::{Pool, Rank, Ranking};
use super::calendar;
use super::store::{Key, Store, Stored};

#[derive(Clone, Copy)]
pub struct Counter {
    pub key: Key,
    pub rule: Rule,
    /// `None` if it is never evicted.
    pub pool: Option<Pool>,
    /// Whether its policy only reports, so that it must not push out a counter that is enforced.
    pub is_shadow: bool,
    /// Under `count.distinct`, the value at hand. The counter is then the set of values in its window.
    pub value: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct CounterState {
    pub remaining: Units,
    pub reset: Millis,
    /// How long until the units that were asked for would fit. `None` if they fit now.
    pub wait: Option<Millis>,
    /// For a charge that was just made, how long it waits in a queue.
    pub delay: Millis,
    /// The meter's raw state. `None` for a sliding log or a concurrency counter.
    pub usage: Option<Usage>,
}

impl CounterState {
    /// The units that a fixed window has been charged, those on lease included.
    pub fn count(&self) -> Units {
        self.usage.map_or(0, |usage| usage.amount)
    }

    /// The units that would still be admitted, within the limit or as overage.
    pub fn room(&self, rule: &Rule) -> Units {
        if rule.overage > 0 { rule.ceiling().saturating_sub(self.count()) } else { self.remaining }
    }
}

#[derive(Clone, Copy)]
pub enum Change {
    /// Units, and when they were spent if not just now.
    Charge(Units, Option<Timestamp>),
    /// Units, and when they were charged.
    Refund(Units, Timestamp),
    /// Sets how many permits a holder has. The fields are that number and the holder's id.
    Hold(Units, u64),
    /// Moves a queue's next free turn back.
    Postpone(Millis),
}

impl Counter {
    /// Whether its changes reach the journal before the response is sent, as they do for windows of
    /// an hour or longer.
    pub fn is_durable(&self) -> bool {
        self.rule.window.length() >= Millis::HOUR && !self.rule.holds_permits()
    }

    pub fn read(&self, store: &mut Store, needed: Units, now: Timestamp) -> CounterState {
        if self.rule.holds_permits() {
            return self.of_holders(store, None, needed, now);
        }
        if self.value.is_some() {
            return self.of_values(store, None, needed, now);
        }
        if self.rule.algorithm == Algorithm::SlidingLog {
            return match store.aged_log(self.key, &self.rule, self.is_durable(), now) {
                Some(log) => self.of_log(log, needed, now),
                None => self.of_log(&SlidingLog::default(), needed, now),
            };
        }
        Counter::of_meter(&self.meter(store, now), needed)
    }

    /// Makes the change whether it fits or not.
    pub fn apply(&self, store: &mut Store, change: Change, now: Timestamp) -> CounterState {
        let state = self.change(store, change, now);
        let ranking = self.pool.map(|pool| Ranking { pool, rank: self.rank(state.remaining) });
        store.rank(self.key, ranking, self.is_durable());
        state
    }

    fn rank(&self, remaining: Units) -> Rank {
        if self.is_shadow {
            Rank::UNUSED
        } else if self.rule.holds_permits() && remaining < self.rule.limit {
            Rank::HOLDS_PERMITS
        } else {
            Rank::of_use(remaining, self.rule.capacity())
        }
    }

    fn change(&self, store: &mut Store, change: Change, now: Timestamp) -> CounterState {
        let (units, at, is_refund) = match change {
            Change::Hold(units, holder) => {
                return self.of_holders(store, Some((holder, units)), 0, now);
            }
            Change::Postpone(time) => {
                let meter = self.meter(store, now).postponed(time);
                self.save(store, &meter);
                return Counter::of_meter(&meter, 0);
            }
            Change::Charge(..) | Change::Refund(..) if self.value.is_some() => {
                return self.of_values(store, Some(change), 0, now);
            }
            Change::Charge(units, at) => (units, at, false),
            Change::Refund(units, at) => (units, Some(at), true),
        };
        if self.rule.algorithm == Algorithm::SlidingLog {
            // Aged first, so that a step back of the clock does not move this change too.
            store.aged_log(self.key, &self.rule, self.is_durable(), now);
            let units = i64::from(narrow(units));
            let units = if is_refund { -units } else { units };
            let expiry = now + self.rule.window.length();
            store.change_log(self.key, at.unwrap_or(now), units, expiry, self.is_durable());
            return CounterState { wait: None, ..self.read(store, 0, now) };
        }
        let meter = match (self.meter(store, now), at) {
            (meter, None) => meter.charge(units),
            (meter, Some(at)) if is_refund => meter.refund(units, at),
            (meter, Some(at)) => meter.charge_as_of(units, at),
        };
        self.save(store, &meter);
        CounterState { wait: None, delay: meter.delay(units), ..Counter::of_meter(&meter, 0) }
    }

    pub fn clear(&self, store: &mut Store, now: Timestamp) -> CounterState {
        if matches!(self.rule.window, Window::Period(_)) && store.get(self.key).is_some() {
            self.save(store, &Meter::read(self.rule, Usage::default(), now));
        } else if self.value.is_some() {
            store.with_holders(self.key, &self.rule, std::mem::take);
            store.keep_holders(self.key, now);
        } else {
            store.clear(self.key, self.is_durable(), now);
        }
        self.read(store, 0, now)
    }

    fn of_holders(
        &self,
        store: &mut Store,
        change: Option<(u64, Units)>,
        needed: Units,
        now: Timestamp,
    ) -> CounterState {
        store.with_holders(self.key, &self.rule, |holders| {
            holders.age(&self.rule, now);
            if let Some((holder, units)) = change {
                holders.set(holder, units, now);
            }
            CounterState {
                remaining: holders.remaining(&self.rule),
                reset: holders.reset(),
                wait: holders.wait(&self.rule, needed).filter(|_| change.is_none()),
                delay: Millis::ZERO,
                usage: None,
            }
        })
    }

    pub fn has_value(&self, store: &mut Store, now: Timestamp) -> bool {
        self.value.is_some_and(|value| {
            store.with_holders(self.key, &self.rule, |values| {
                values.age(&self.rule, now);
                values.contains(value) || values.contains(confirmed(value))
            })
        })
    }

    /// Values date from their window's start, so they all lapse at its end.
    fn of_values(
        &self,
        store: &mut Store,
        change: Option<Change>,
        needed: Units,
        now: Timestamp,
    ) -> CounterState {
        let window = self.rule.window.around(now);
        let remaining = store.with_holders(self.key, &self.rule, |values| {
            values.age(&self.rule, now);
            match self.value.zip(change) {
                Some((value, Change::Charge(_, None))) => values.set(value, 1, window.start),
                Some((value, Change::Charge(_, Some(_)))) => {
                    values.set(value, 0, window.start);
                    values.set(confirmed(value), 1, window.start);
                }
                Some((value, Change::Refund(_, at))) if window.contains(&at) => {
                    values.set(value, 0, window.start);
                }
                _ => {}
            }
            values.remaining(&self.rule)
        });
        if change.is_some() && self.is_durable() {
            store.keep_holders(self.key, now);
        }
        let reset = window.end - now;
        let wait = (needed > remaining || self.rule.limit == 0).then_some(reset);
        CounterState { remaining, reset, wait, delay: Millis::ZERO, usage: None }
    }

    fn meter(&self, store: &mut Store, now: Timestamp) -> Meter {
        let Stored { usage, expiry } = store.get(self.key).unwrap_or_default();
        let adjusted = usage.under_former_rate(&self.rule, expiry, now);
        let meter = Meter::read(self.rule, adjusted.unwrap_or(usage), now);
        let has_new_end = match self.rule.window {
            Window::Period(_) => {
                let is_in_period = meter.used() > 0 || (usage.amount == 0 && expiry > now);
                is_in_period && calendar::stored(&meter, self.pool).expiry != expiry
            }
            _ => meter.expiry() > expiry.max(now),
        };
        // A counter that only refuses must still learn of a new clock, rate or calendar, or it would
        // drain at the wrong time.
        if adjusted.is_some() || usage.at.is_before_clock_step(now) || has_new_end {
            self.save(store, &meter);
        }
        meter
    }

    fn save(&self, store: &mut Store, meter: &Meter) {
        store.put(self.key, calendar::stored(meter, self.pool), self.is_durable());
    }

    fn of_meter(meter: &Meter, needed: Units) -> CounterState {
        CounterState {
            remaining: meter.remaining(),
            reset: meter.reset(),
            wait: meter.wait(needed),
            delay: Millis::ZERO,
            usage: Some(meter.usage()),
        }
    }

    fn of_log(&self, log: &SlidingLog, needed: Units, now: Timestamp) -> CounterState {
        let rule = &self.rule;
        CounterState {
            remaining: log.remaining(rule),
            reset: log.reset(rule, now),
            wait: log.wait(rule, needed, now),
            delay: Millis::ZERO,
            usage: None,
        }
    }
}

/// The number under which a value is kept once a response has counted it, where the refund of another
/// request with that value cannot reach it. A value's own number is always odd.
fn confirmed(value: u64) -> u64 {
    value ^ 1
}
