//! One stored counter under its rule, whichever kind of state its algorithm keeps.

use levee::{Algorithm, Meter, Rule, SlidingLog, Span, Time, Units, Usage};

use crate::store::{Key, Store, Stored};

#[derive(Clone, Copy)]
pub struct Counter {
    pub key: Key,
    pub rule: Rule,
}

#[derive(Clone, Copy)]
pub struct Reading {
    pub remaining: Units,
    pub reset: Span,
    /// For what was asked about.
    pub wait: Option<Span>,
    /// `None` for a log.
    pub usage: Option<Usage>,
}

#[derive(Clone, Copy)]
pub enum Change {
    /// Units, and when they were spent if not just now.
    Charge(Units, Option<Time>),
    /// Units, and when they were charged.
    Refund(Units, Time),
}

impl Counter {
    /// Whether its changes are written before they are acknowledged.
    pub fn is_durable(&self) -> bool {
        self.rule.window.length() >= Span::HOUR
    }

    pub fn read(&self, store: &mut Store, needed: Units, now: Time) -> Reading {
        if self.rule.algorithm == Algorithm::SlidingLog {
            return match store.aged_log(self.key, &self.rule, self.is_durable(), now) {
                Some(log) => self.of_log(log, needed, now),
                None => self.of_log(&SlidingLog::default(), needed, now),
            };
        }
        Counter::of_meter(&self.meter(store, now), needed)
    }

    /// Makes the change whether it fits or not.
    pub fn apply(&self, store: &mut Store, change: Change, now: Time) -> Reading {
        if self.rule.algorithm == Algorithm::SlidingLog {
            // Aged first, so that a step back of the clock does not move this change too.
            store.aged_log(self.key, &self.rule, self.is_durable(), now);
            let (at, units) = match change {
                Change::Charge(units, at) => (at.unwrap_or(now), i64::from(units)),
                Change::Refund(units, at) => (at, -i64::from(units)),
            };
            store.change_log(
                self.key,
                at,
                units,
                now + self.rule.window.length(),
                self.is_durable(),
            );
            return Reading { wait: None, ..self.read(store, 0, now) };
        }
        let meter = match (self.meter(store, now), change) {
            (meter, Change::Charge(units, None)) => meter.charge(units),
            (meter, Change::Charge(units, Some(at))) => meter.charge_as_of(units, at),
            (meter, Change::Refund(units, at)) => meter.refund(units, at),
        };
        self.save(store, &meter);
        Reading { wait: None, ..Counter::of_meter(&meter, 0) }
    }

    fn meter(&self, store: &mut Store, now: Time) -> Meter {
        let Stored { usage, expiry } = store.get(self.key).unwrap_or_default();
        let adjusted = usage.under_former_rate(&self.rule, expiry, now);
        let meter = Meter::read(self.rule, adjusted.unwrap_or(usage), now);
        // A counter that only refuses must still learn of a new clock or rate, or it would never drain.
        if adjusted.is_some()
            || usage.at.is_before_clock_step(now)
            || meter.expiry() > expiry.max(now)
        {
            self.save(store, &meter);
        }
        meter
    }

    fn save(&self, store: &mut Store, meter: &Meter) {
        store.put(
            self.key,
            Stored { usage: meter.usage(), expiry: meter.expiry() },
            self.is_durable(),
        );
    }

    fn of_meter(meter: &Meter, needed: Units) -> Reading {
        Reading {
            remaining: meter.remaining(),
            reset: meter.reset(),
            wait: meter.wait(needed),
            usage: Some(meter.usage()),
        }
    }

    fn of_log(&self, log: &SlidingLog, needed: Units, now: Time) -> Reading {
        let rule = &self.rule;
        Reading {
            remaining: log.remaining(rule),
            reset: log.reset(rule, now),
            wait: log.wait(rule, needed, now),
            usage: None,
        }
    }
}
