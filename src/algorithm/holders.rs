//! The central limiter's form of a concurrency counter, which tracks each request separately.

use alloc::collections::{BTreeMap, BTreeSet};

use super::concurrency::RETRY;
use super::{Rule, Units, narrow};
use crate::{Millis, Timestamp};

/// The requests that hold a concurrency counter's permits. Each holder has a number, so a call that
/// takes, renews or frees a permit can be repeated safely. This has no fixed size, so only the central
/// limiter keeps one. It also keeps the values of `count.distinct` so, each as the holder of one unit.
#[derive(Clone, Debug, Default)]
pub struct Holders {
    /// Maps each holder to its permits, and to when it last took or renewed them.
    by_number: BTreeMap<u64, (u32, Timestamp)>,
    by_time: BTreeSet<(Timestamp, u64)>,
    total: u64,
}

impl Holders {
    pub fn entries(&self) -> impl Iterator<Item = (u64, u32, Timestamp)> {
        self.by_number.iter().map(|(holder, (permits, at))| (*holder, *permits, *at))
    }

    pub fn contains(&self, holder: u64) -> bool {
        self.by_number.contains_key(&holder)
    }

    /// Frees the permits that have not been renewed for a `ttl`, which is the rule's window.
    pub fn age(&mut self, rule: &Rule, now: Timestamp) {
        while let Some(&(at, holder)) = self.by_time.last()
            && at.is_before_clock_step(now)
        {
            let permits = self.by_number.get(&holder).map_or(0, |(permits, _)| *permits);
            self.set(holder, permits.into(), now);
        }
        while let Some(&(at, holder)) = self.by_time.first()
            && at + rule.window.length() <= now
        {
            self.set(holder, 0, now);
        }
    }

    /// Sets how many permits a holder has. Zero removes the holder.
    pub fn set(&mut self, holder: u64, permits: Units, now: Timestamp) {
        if let Some((permits, at)) = self.by_number.remove(&holder) {
            self.by_time.remove(&(at, holder));
            self.total -= u64::from(permits);
        }
        let permits = narrow(permits);
        if permits > 0 {
            self.by_number.insert(holder, (permits, now));
            self.by_time.insert((now, holder));
            self.total += u64::from(permits);
        }
    }

    pub fn remaining(&self, rule: &Rule) -> Units {
        rule.limit.saturating_sub(self.total)
    }

    /// Returns how long until `cost` fits, or `None` if it fits now, like
    /// [`Meter::wait`](super::Meter::wait).
    pub fn wait(&self, rule: &Rule, cost: Units) -> Option<Millis> {
        if rule.limit == 0 || cost > rule.limit {
            return Some(rule.window.length());
        }
        (cost > self.remaining(rule)).then_some(RETRY)
    }

    pub fn reset(&self) -> Millis {
        RETRY
    }

    /// Returns when the last holder's permits lapse, unless they are renewed.
    pub fn expiry(&self, rule: &Rule) -> Timestamp {
        self.by_time.last().map_or(Timestamp(0), |(at, _)| *at + rule.window.length())
    }
}
