//! The numbers that the APIs report, and how they add up to a [`Usage`].

use crate::request::body::llm::usage::Usage;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    /// The input, including what was cached.
    Prompt,
    /// The input, without `ExtraCacheRead` and `ExtraCacheWrite`.
    Input,
    /// Gemini's input from tools, which its `Prompt` leaves out.
    ToolInput,
    IncludedCacheRead,
    IncludedCacheWrite,
    ExtraCacheRead,
    ExtraCacheWrite,
    Output,
    /// Gemini's reasoning, which its `Output` leaves out.
    Thoughts,
    Total,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts([Option<u64>; Count::Total as usize + 1]);

impl Counts {
    fn get(&self, count: Count) -> Option<u64> {
        self.0.get(count as usize).copied().flatten()
    }

    fn sum(&self, counts: &[Count]) -> u64 {
        counts.iter().filter_map(|&count| self.get(count)).fold(0, u64::saturating_add)
    }

    pub fn set(&mut self, count: Count, value: u64) {
        if let Some(old) = self.0.get_mut(count as usize) {
            *old = Some(value);
        }
    }

    pub fn add(&mut self, count: Count, value: u64) {
        self.set(count, self.sum(&[count]).saturating_add(value));
    }

    /// Some servers fill every chunk's usage with zeros, which report nothing.
    pub fn is_empty(&self) -> bool {
        self.0.iter().flatten().all(|&value| value == 0)
    }

    pub fn has_output(&self) -> bool {
        self.get(Count::Output).or(self.get(Count::Thoughts)).is_some()
    }

    /// Counts in a stream are cumulative, so each that is reported again replaces the earlier one.
    pub fn update(&mut self, later: &Counts) {
        for (old, new) in self.0.iter_mut().zip(later.0) {
            *old = new.or(*old);
        }
    }

    pub fn usage(&self) -> Usage {
        let total = self.sum(&[Count::Total]);
        let input = match (self.get(Count::Prompt), self.get(Count::Input)) {
            // Gateways that translate Anthropic's answers to OpenAI's form give the cache's counts in both ways.
            (Some(_), _) => self.sum(&[Count::Prompt, Count::ToolInput]),
            (None, Some(_)) => {
                self.sum(&[Count::Input, Count::ExtraCacheRead, Count::ExtraCacheWrite])
            }
            (None, None) => total.saturating_sub(self.sum(&[Count::Output, Count::Thoughts])),
        };
        let larger = |one, other| self.get(one).max(self.get(other)).unwrap_or(0);
        Usage {
            input,
            cached_input: larger(Count::IncludedCacheRead, Count::ExtraCacheRead),
            cache_write: larger(Count::IncludedCacheWrite, Count::ExtraCacheWrite),
            // Some servers that follow OpenAI count reasoning only in the total.
            output: self.sum(&[Count::Output, Count::Thoughts]).max(total.saturating_sub(input)),
            ..Usage::default()
        }
    }
}
