//! A worker's part in adaptive limits: it measures its own requests, and adds that to the state that all
//! workers share a hundred times a second. So a request itself touches only the count of permits.

mod limit;
mod round;

use hashbrown::HashMap;
pub(crate) use limit::AdaptiveLimit;
use round::Observations;
pub(crate) use round::OriginResult;
use rustc_hash::FxBuildHasher;

use crate::config::Action;
use crate::local::{Counter, CounterId, CounterStore, LocalLimiter};
use crate::prelude::*;
use crate::time::{Millis, Timestamp};
use crate::wire;

const SHARING_INTERVAL: Millis = Millis(10);
/// Shared data never frees a key, so limits are kept in a fixed number of values. Each value holds the
/// limits that were last used, and one that is dropped is learnt again.
const SHARED_VALUES: u64 = 128;
const LIMITS_PER_VALUE: usize = 8;

/// The origins that this worker has requests for, each by the counter of its permits.
#[derive(Default)]
pub(super) struct Origins {
    origins: HashMap<CounterId, Origin, FxBuildHasher>,
    /// Each policy whose limit has changed since this was last taken, with that limit.
    changes: Vec<(usize, AdaptiveLimit)>,
}

pub(super) struct Origin {
    policy: usize,
    counter: Counter,
    /// A copy of the shared state.
    limit: AdaptiveLimit,
    /// Whether more permits are out than the limit allows, because it has just dropped.
    is_draining: bool,
    in_flight: u32,
    observed: Observations,
    /// Up to when `observed` has the time of the requests in flight.
    counted_at: Timestamp,
    shared_at: Timestamp,
    /// Whether anything has asked for it since then.
    is_in_use: bool,
}

impl Origins {
    pub fn get(
        &mut self,
        policy: usize,
        counter: Counter,
        local: &LocalLimiter<impl CounterStore>,
        now: Timestamp,
    ) -> &mut Origin {
        let origin = self.origins.entry(counter.id).or_insert_with(|| {
            let mut origin = Origin {
                policy,
                counter,
                limit: AdaptiveLimit::default(),
                is_draining: false,
                in_flight: 0,
                observed: Observations::default(),
                counted_at: now,
                shared_at: now,
                is_in_use: true,
            };
            origin.share(local, now);
            self.changes.push((policy, origin.limit));
            origin
        });
        origin.is_in_use = true;
        origin
    }

    pub fn handle_timeout(&mut self, local: &LocalLimiter<impl CounterStore>, now: Timestamp) {
        self.origins.retain(|_, origin| {
            if origin.shared_at.is_within(SHARING_INTERVAL - Millis(1), now) {
                return true;
            }
            let before = (origin.limit.limit(), origin.limit.is_overloaded());
            origin.share(local, now);
            if before != (origin.limit.limit(), origin.limit.is_overloaded()) {
                self.changes.push((origin.policy, origin.limit));
            }
            core::mem::take(&mut origin.is_in_use) || origin.in_flight > 0
        });
    }

    pub fn next_timeout(&self) -> Option<Millis> {
        (!self.origins.is_empty()).then_some(SHARING_INTERVAL)
    }

    pub fn take_changes(&mut self) -> Vec<(usize, AdaptiveLimit)> {
        core::mem::take(&mut self.changes)
    }
}

impl Origin {
    pub fn limit(&self) -> &AdaptiveLimit {
        &self.limit
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    pub fn note_saturated(&mut self) {
        self.observed.note_saturated();
    }

    /// Call this when the whole of a request has gone to the origin.
    pub fn start_request(&mut self, now: Timestamp) {
        self.count_time(now);
        self.in_flight += 1;
    }

    /// With `None` the request says nothing about the origin.
    pub fn end_request(&mut self, result: Option<OriginResult>, took: Millis, now: Timestamp) {
        self.count_time(now);
        self.in_flight = self.in_flight.saturating_sub(1);
        if let Some(result) = result {
            self.observed.add_response(result, took);
        }
    }

    /// Ticks come far more often than a clock's jitter lasts, so a longer time is a step of the clock.
    fn count_time(&mut self, now: Timestamp) {
        let time = now - core::mem::replace(&mut self.counted_at, now);
        if time <= Millis::CLOCK_JITTER {
            self.observed.add_busy_time(self.in_flight, time);
        }
    }

    fn share(&mut self, local: &LocalLimiter<impl CounterStore>, now: Timestamp) {
        self.count_time(now);
        let (id, observed) = (self.counter.id, core::mem::take(&mut self.observed));
        let (permits, is_enforced) =
            (local.used(&self.counter, now), self.counter.action == Action::Refuse);
        local.store().revise(&format!("adaptive1:{}", id.place % SHARED_VALUES), &mut |stored| {
            let mut limits: Vec<(u64, AdaptiveLimit)> = wire::decode(stored).unwrap_or_default();
            let own = limits.extract_if(.., |(owner, _)| *owner == id.fingerprint).next();
            self.limit = own.unwrap_or_default().1;
            self.limit.observe(observed, permits, is_enforced, now);
            limits.insert(0, (id.fingerprint, self.limit));
            limits.truncate(LIMITS_PER_VALUE);
            wire::encode(&[], &limits)
        });
        (self.shared_at, self.is_draining) = (now, permits > self.limit.limit());
    }
}
