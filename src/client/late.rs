//! Pairs what a late call charged with what its request turned out to cost.
//!
//! The worker decides such a request alone, and so learns its cost. The late response tells what it
//! was charged. Either can come first.

use hashbrown::HashMap;

use super::backlog::{Charged, Spent};
use crate::account::Subject;
use crate::request::StreamId;
use crate::wire::CounterRef;

pub enum Half {
    /// `None` if the policy does not count this caller's request at all.
    Charged(Option<Charged>),
    Spent(CounterRef, Spent),
}

#[derive(Default)]
pub struct LateCharges {
    /// The half that came first, by request, policy and the hash of the key's parts.
    halves: HashMap<(StreamId, usize, Option<Subject>), Half>,
    /// For each counter, how many of those halves say that nothing was spent.
    unspent: HashMap<CounterRef, usize>,
}

impl LateCharges {
    /// Returns both halves if this is the second, and there is anything to compare.
    pub fn add(
        &mut self,
        stream: StreamId,
        policy: usize,
        parts: Option<Subject>,
        half: Half,
    ) -> Option<(Charged, Spent)> {
        let Some(first) = self.halves.remove(&(stream, policy, parts)) else {
            if let Some(counter) = half.unspent_counter() {
                *self.unspent.entry(counter).or_default() += 1;
            }
            self.halves.insert((stream, policy, parts), half);
            return None;
        };
        if let Some(counter) = first.unspent_counter()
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
