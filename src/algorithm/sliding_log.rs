//! The sliding log, which is exact because it remembers when each unit was spent.

use alloc::collections::VecDeque;

use super::{Rule, Units, narrow};
use crate::{Millis, Timestamp};

/// A record of every charge in the last window. It has no fixed size, so only the central limiter keeps
/// one.
#[derive(Clone, Debug, Default)]
pub struct SlidingLog {
    /// The entries are in order of time. Charges in the same millisecond share an entry.
    entries: VecDeque<(Timestamp, u32)>,
    total: u64,
}

impl SlidingLog {
    pub fn entries(&self) -> impl Iterator<Item = (Timestamp, u32)> {
        self.entries.iter().copied()
    }

    /// Drops the entries that have left the window. Returns true if the clock was set back, in which
    /// case the entries have been moved back with it.
    pub fn age(&mut self, rule: &Rule, now: Timestamp) -> bool {
        let latest =
            self.entries.back().map(|(at, _)| *at).filter(|at| at.is_before_clock_step(now));
        if let Some(latest) = latest {
            self.entries.iter_mut().for_each(|(at, _)| *at = *at - (latest - now));
        }
        while let Some((_, units)) =
            self.entries.pop_front_if(|(at, _)| *at + rule.window.length() <= now)
        {
            self.total -= u64::from(units);
        }
        latest.is_some()
    }

    /// Records a charge at the given time. Negative `units` are a refund.
    pub fn change(&mut self, at: Timestamp, units: i64) {
        let index = self.entries.partition_point(|(earlier, _)| *earlier < at);
        let existing =
            self.entries.get(index).filter(|(time, _)| *time == at).map(|(_, units)| *units);
        let before = existing.unwrap_or(0);
        let after = narrow(u64::from(before).saturating_add_signed(units));
        self.total = self.total - u64::from(before) + u64::from(after);
        if existing.is_some() {
            self.entries.remove(index);
        }
        if after > 0 {
            self.entries.insert(index, (at, after));
        }
    }

    pub fn remaining(&self, rule: &Rule) -> Units {
        rule.limit.saturating_sub(self.total)
    }

    /// Returns how long until `cost` fits, or `None` if it fits now, like
    /// [`Meter::wait`](super::Meter::wait).
    pub fn wait(&self, rule: &Rule, cost: Units, now: Timestamp) -> Option<Millis> {
        let Some(room) = rule.limit.checked_sub(cost).filter(|_| rule.limit > 0) else {
            return Some(rule.window.length());
        };
        let mut excess = self.total.checked_sub(room).filter(|&excess| excess > 0 && cost > 0)?;
        let (last_to_leave, _) = self.entries().find(|(_, units)| {
            excess = excess.saturating_sub((*units).into());
            excess == 0
        })?;
        Some(last_to_leave + rule.window.length() - now)
    }

    /// Returns how long until the oldest charge leaves the window. It is never sooner than the next free
    /// unit.
    pub fn reset(&self, rule: &Rule, now: Timestamp) -> Millis {
        let oldest =
            self.entries.front().map_or(Millis::ZERO, |(at, _)| *at + rule.window.length() - now);
        oldest.max(self.wait(rule, 1, now).unwrap_or_default())
    }
}
