//! Pairs what a late call charged with what its request turned out to cost.
//!
//! The worker decides such a request alone, and so learns its cost. The late response tells what it
//! was charged. Either can come first.

use hashbrown::HashMap;

use super::backlog::{Charged, Spent};
use crate::account::Subject;
use crate::request::StreamId;
use crate::wire::{CounterRef, Hit};

/// Tells one hit of a late call from all others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LateHit {
    stream: StreamId,
    policy: usize,
    parts: Option<Subject>,
    value: u64,
}

pub enum Half {
    /// `None` if the policy does not count this caller's request at all.
    Charged(Option<Charged>),
    Spent(CounterRef, Spent),
}

#[derive(Default)]
pub struct LateCharges {
    /// The half that came first.
    halves: HashMap<LateHit, Half>,
    /// For each counter, how many of those halves say that nothing was spent. Counters of values are
    /// left out, because the limiter would never hear of the values that a proxy admits alone.
    unspent: HashMap<CounterRef, usize>,
}

impl LateHit {
    pub fn of(stream: StreamId, hit: &Hit) -> LateHit {
        LateHit { stream, policy: hit.policy, parts: hit.parts, value: hit.value }
    }

    /// Its value under `count.distinct`.
    pub fn value(self) -> Option<u64> {
        (self.value != 0).then_some(self.value)
    }
}

impl LateCharges {
    /// Returns both halves if this is the second, and there is anything to compare.
    pub fn add(&mut self, hit: LateHit, half: Half) -> Option<(Charged, Spent)> {
        let unspent_counter =
            |half: &Half| half.unspent_counter().filter(|_| hit.value().is_none());
        let Some(first) = self.halves.remove(&hit) else {
            if let Some(counter) = unspent_counter(&half) {
                *self.unspent.entry(counter).or_default() += 1;
            }
            self.halves.insert(hit, half);
            return None;
        };
        if let Some(counter) = unspent_counter(&first)
            && let Some(count @ 2..) = self.unspent.remove(&counter)
        {
            self.unspent.insert(counter, count - 1);
        }
        match (first, half) {
            (Half::Charged(charged), Half::Spent(_, spent))
            | (Half::Spent(_, spent), Half::Charged(charged)) => Some((charged?, spent)),
            _ => None,
        }
    }

    pub fn awaits_refund(&self, counter: &CounterRef) -> bool {
        self.unspent.contains_key(counter)
    }
}

impl Half {
    fn unspent_counter(&self) -> Option<CounterRef> {
        match self {
            Half::Spent(counter, Spent { units: 0, .. }) => Some(*counter),
            Half::Spent(..) | Half::Charged(_) => None,
        }
    }
}
