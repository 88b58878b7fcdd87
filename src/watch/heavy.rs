//! The most frequent few of any number of things, in fixed memory: the Space-Saving algorithm.

use crate::prelude::*;
use crate::report::Sighting;

const KEPT: usize = 32;

#[derive(Default)]
pub struct Heavy(Vec<Entry>);

struct Entry {
    sighting: Sighting,
    /// The count of the entry that this one replaced. It decides who stays, and is never reported,
    /// so a report holds only requests that the client made.
    inherited: u64,
}

impl Heavy {
    pub fn add(&mut self, new: Sighting) {
        let is_same = |old: &Sighting| {
            (old.kind, &old.policy, &old.client) == (new.kind, &new.policy, &new.client)
        };
        if let Some(Entry { sighting: old, .. }) =
            self.0.iter_mut().find(|entry| is_same(&entry.sighting))
        {
            *old = Sighting {
                requests: old.requests + new.requests,
                is_exact: old.is_exact && new.is_exact,
                ..new
            };
        } else if self.0.len() < KEPT {
            self.0.push(Entry { sighting: new, inherited: 0 });
        } else if let Some(least) =
            self.0.iter_mut().min_by_key(|entry| entry.sighting.requests + entry.inherited)
        {
            let inherited = least.sighting.requests + least.inherited;
            *least = Entry { sighting: Sighting { is_exact: false, ..new }, inherited };
        }
    }

    pub fn take(&mut self) -> impl Iterator<Item = Sighting> {
        self.0.drain(..).map(|entry| entry.sighting)
    }
}
