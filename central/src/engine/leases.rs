//! Leases: units that a proxy's worker is charged in advance, and spends without calling the
//! limiter.
//!
//! This file tracks what each worker holds, and so how much more of a counter may be leased.

use hashbrown::HashMap;
use levee::algorithm::{MAX_NARROW_UNITS, narrow};
use levee::wire::Hit;
use levee::{Algorithm, Millis, Timestamp, Units};
use serde::{Deserialize, Serialize};

use super::counter::Counter;
use super::store::{Key, stored_time};

/// Below this capacity nothing is leased, so small limits are exact.
const SMALLEST_LEASED: Units = 500;
/// Leases together hold at most an eighth of a counter. So a client that stays under seven eighths
/// of its limit is never refused for units that lie unspent at another worker.
const BUDGET_PARTS: Units = 8;
/// Under a rule with overage, a worker gets a lease only while the limit has room for this many like it
/// at each worker. Leases have then mostly ended when the limit is reached, and the limiter knows which
/// request is the first past it.
const LEASES_BEFORE_OVERAGE: Units = 8;
const LIFETIME: Millis = Millis::SECOND;
/// A lease that the window's end would cut shorter than this is not worth its refund.
const SHORTEST: Millis = Millis(20);
/// The time for a worker's next tick, and its call, to bring unspent units back.
pub const RETURN_TAKES: Millis = Millis(200);
/// After this long past its lease, a holder that has said nothing has spent it all or crashed.
const GRACE: Millis = Millis::SECOND;

#[derive(Serialize, Deserialize)]
pub struct LeaseHolder {
    worker: u64,
    /// Replicas of 0.1.0 read this from Redis, so it has 32 bits.
    units: u32,
    #[serde(with = "stored_time")]
    ends: Timestamp,
}

impl LeaseHolder {
    pub fn expiry(&self) -> Timestamp {
        self.ends + GRACE
    }

    fn is_current(&self, now: Timestamp) -> bool {
        now < self.expiry() && !self.ends.is_before_clock_step(now)
    }
}

#[derive(Default)]
pub struct Leases(HashMap<Key, Vec<LeaseHolder>>);

impl Leases {
    /// Records how many leased units a worker says that it has left.
    pub fn note(&mut self, key: Key, worker: u64, holding: Option<Units>) {
        if let Some(units) = holding
            && let Some(holder) =
                self.0.get_mut(&key).into_iter().flatten().find(|holder| holder.worker == worker)
        {
            holder.units = narrow(units);
        }
    }

    /// Grants part or all of the lease that a hit asks for. Returns the units to charge, and how
    /// long the worker may spend them.
    pub fn grant(
        &mut self,
        counter: &Counter,
        hit: &Hit,
        remaining: Units,
        worker: u64,
        now: Timestamp,
    ) -> Option<(Units, Millis)> {
        let rule = counter.rule;
        if hit.want == 0 || rule.capacity() < SMALLEST_LEASED {
            return None;
        }
        let holders = self.0.entry(counter.key).or_default();
        holders.retain(|holder| holder.is_current(now));
        let index =
            holders.iter().position(|holder| holder.worker == worker).unwrap_or_else(|| {
                holders.push(LeaseHolder { worker, units: 0, ends: now });
                holders.len() - 1
            });
        let workers = holders.len() as Units;
        let budget = (rule.capacity() / BUDGET_PARTS).min(MAX_NARROW_UNITS);
        let unleased =
            holders.iter().fold(budget, |left, holder| left.saturating_sub(holder.units.into()));
        let is_near_overage =
            rule.overage > 0 && remaining / (LEASES_BEFORE_OVERAGE * workers) < hit.want;
        let want = if is_near_overage { 0 } else { hit.want };
        let units = want.min(unleased).min(budget / workers).min(remaining / (2 * workers));
        let requests = units / hit.cost.max(1);
        let lasts = match rule.algorithm {
            Algorithm::TokenBucket => LIFETIME.min(rule.window.length()),
            _ => LIFETIME.min(rule.window.around(now).end - now),
        };
        let holder = &mut holders[index];
        holder.ends = holder.ends.max(now);
        (requests >= 2 && lasts >= SHORTEST).then(|| {
            let units = requests * hit.cost.max(1);
            (holder.units, holder.ends) = (holder.units.saturating_add(narrow(units)), now + lasts);
            (units, lasts)
        })
    }

    /// The most units of a counter that may lie unspent at workers.
    pub fn held(&self, key: Key, now: Timestamp) -> Units {
        let holders =
            self.0.get(&key).into_iter().flatten().filter(|holder| holder.is_current(now));
        holders.map(|holder| Units::from(holder.units)).sum()
    }

    /// How soon at least `lacking` units could come back unspent, if they could.
    pub fn could_return(&self, key: Key, lacking: Units, now: Timestamp) -> Option<Millis> {
        let holders =
            self.0.get(&key)?.iter().filter(|holder| holder.units > 0 && holder.is_current(now));
        let held: u64 = holders.clone().map(|holder| u64::from(holder.units)).sum();
        let last = holders.map(|holder| holder.ends).max().filter(|_| held >= lacking)?;
        Some((last - now) + RETURN_TAKES)
    }

    /// Loads a counter's leases from Redis.
    #[cfg(feature = "server")]
    pub fn adopt(&mut self, key: Key, holders: Vec<LeaseHolder>) {
        if !holders.is_empty() {
            self.0.insert(key, holders);
        }
    }

    #[cfg(feature = "server")]
    pub fn take(&mut self, key: Key) -> Vec<LeaseHolder> {
        self.0.remove(&key).unwrap_or_default()
    }

    pub fn sweep(&mut self, now: Timestamp) {
        self.0.retain(|_, holders| holders.iter().any(|holder| holder.is_current(now)));
    }
}
