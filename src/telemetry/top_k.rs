//! The most frequent few of any number of things, in fixed memory: the Space-Saving algorithm.

use crate::prelude::*;

const KEPT: usize = 32;

#[derive(Default)]
pub struct TopK<T>(Vec<Entry<T>>);

#[derive(Default)]
struct Entry<T> {
    item: T,
    requests: u64,
    /// The count of the entry that this one replaced. It decides who stays, and is never reported,
    /// so a report holds only requests that were made.
    inherited: u64,
}

pub struct Counted<T> {
    pub item: T,
    pub requests: u64,
    /// False if the item took another's place, so that earlier requests of its own may be lost.
    pub is_whole: bool,
}

impl<T: Default> TopK<T> {
    /// Counts requests for the item that `is_same` finds, and returns its place, which the caller must
    /// fill. A new item takes over the buffers of the one it replaces, so a flood allocates nothing here.
    pub fn add(&mut self, requests: u64, is_same: impl Fn(&T) -> bool) -> Option<&mut T> {
        let entry = match self.0.iter().position(|entry| is_same(&entry.item)) {
            Some(position) => self.0.get_mut(position)?,
            None if self.0.len() < KEPT => {
                self.0.push(Entry::default());
                self.0.last_mut()?
            }
            None => {
                let least =
                    self.0.iter_mut().min_by_key(|entry| entry.requests + entry.inherited)?;
                least.inherited += core::mem::take(&mut least.requests);
                least
            }
        };
        entry.requests += requests;
        Some(&mut entry.item)
    }

    pub fn take(&mut self) -> impl Iterator<Item = Counted<T>> {
        self.0.drain(..).map(|Entry { item, requests, inherited }| Counted {
            item,
            requests,
            is_whole: inherited == 0,
        })
    }
}
