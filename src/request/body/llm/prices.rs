//! Turns tokens into the units that a policy counts.

use super::usage::{Charge, Estimate, Usage};
use crate::prelude::*;
use crate::request::letter_case::trimmed_and_folded;
use crate::request::wildcard::Wildcard;

/// What a million tokens of each kind cost, in millionths of the currency.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Price {
    input: u64,
    output: u64,
    cached_input: u64,
    cache_write: u64,
}

impl Price {
    /// The defaults are the most that a provider asks. Cached input costs as much as other input. A write
    /// to the cache costs twice that, as it does in Anthropic's cache of one hour.
    pub fn new(
        input: u64,
        output: u64,
        cached_input: Option<u64>,
        cache_write: Option<u64>,
    ) -> Price {
        Price {
            input,
            output,
            cached_input: cached_input.unwrap_or(input),
            cache_write: cache_write.unwrap_or(input.saturating_mul(2)),
        }
    }

    /// In millionths of the currency, rounded up. It saturates.
    pub fn cost(&self, usage: &Usage) -> u64 {
        let uncached =
            usage.input.saturating_sub(usage.cached_input).saturating_sub(usage.cache_write);
        let parts = [
            (uncached, self.input),
            (usage.cached_input, self.cached_input),
            (usage.cache_write, self.cache_write),
            (usage.output, self.output),
        ];
        let products = parts.map(|(tokens, price)| u128::from(tokens) * u128::from(price));
        let total = products.into_iter().fold(0, u128::saturating_add);
        u64::try_from(total.div_ceil(1_000_000)).unwrap_or(u64::MAX)
    }

    /// The higher price for each kind of token.
    fn max(self, other: Price) -> Price {
        Price {
            input: self.input.max(other.input),
            output: self.output.max(other.output),
            cached_input: self.cached_input.max(other.cached_input),
            cache_write: self.cache_write.max(other.cache_write),
        }
    }
}

/// The prices of models, by patterns in which `*` is any text and letter case is ignored.
///
/// A name with no `*` is the most specific, and then the pattern with the most other characters. Among
/// equally specific patterns the highest prices count. A model that none matches has the highest of all.
#[derive(Clone, Debug, Default)]
pub struct Prices {
    entries: Vec<Entry>,
    highest: Price,
}

#[derive(Clone, Debug)]
struct Entry {
    pattern: Vec<u8>,
    wildcard: Option<Wildcard>,
    price: Price,
}

impl Entry {
    /// How specific the pattern is, if it matches. A lone `*` gives 0.
    fn specificity(&self, model: &[u8]) -> Option<usize> {
        match &self.wildcard {
            Some(wildcard) => wildcard
                .matches(model)
                .then(|| self.pattern.iter().filter(|&&byte| byte != b'*').count()),
            None => (self.pattern == model).then_some(usize::MAX),
        }
    }
}

impl Prices {
    pub fn insert(&mut self, pattern: &str, price: Price) {
        let pattern = trimmed_and_folded(pattern.as_bytes());
        self.entries.push(Entry { wildcard: Wildcard::new(&pattern), pattern, price });
        self.highest = self.highest.max(price);
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The patterns, in lower case.
    pub fn models(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().filter_map(|entry| str::from_utf8(&entry.pattern).ok())
    }

    pub fn of(&self, model: Option<&str>) -> Price {
        self.best_match(model.as_slice())
    }

    /// The response's name decides, because a server may ignore the name in the request. The request's name
    /// also counts where it is another name for the same model.
    fn of_call(&self, requested: Option<&str>, reported: Option<&str>) -> Price {
        match (requested, reported) {
            (Some(requested), Some(reported)) if is_same_model(requested, reported) => {
                self.best_match(&[requested, reported])
            }
            _ => self.of(reported.or(requested)),
        }
    }

    /// The price of the most specific pattern that matches any of a model's names.
    fn best_match(&self, names: &[&str]) -> Price {
        let mut best: Option<(usize, Price)> = None;
        for name in names.iter().map(|name| trimmed_and_folded(name.as_bytes())) {
            for entry in &self.entries {
                let Some(specificity) = entry.specificity(&name) else { continue };
                best = match best {
                    Some((most, _)) if most > specificity => best,
                    Some((most, price)) if most == specificity => {
                        Some((most, price.max(entry.price)))
                    }
                    _ => Some((specificity, entry.price)),
                };
            }
        }
        best.map_or(self.highest, |(_, price)| price)
    }
}

/// OpenAI answers `gpt-4o` as `gpt-4o-2024-08-06`. Bedrock answers `us.anthropic.NAME-v1:0` as `NAME`.
fn is_same_model(requested: &str, reported: &str) -> bool {
    let is_date = |suffix: &str| {
        suffix.len() > "-0.0".len()
            && suffix.bytes().all(|byte| byte == b'-' || byte.is_ascii_digit())
    };
    let without_vendor = requested.rsplit('.').next().unwrap_or(requested);
    let is_version = |suffix: &str| suffix.is_empty() || suffix.starts_with("-v");
    reported.strip_prefix(requested).is_some_and(is_date)
        || without_vendor.strip_prefix(reported).is_some_and(is_version)
}

/// What a policy counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    Tokens,
    InputTokens,
    OutputTokens,
    /// Millionths of the prices' currency.
    Money,
}

impl Measure {
    /// The units to reserve. All input is priced as if no cache were used.
    pub fn reserve(self, estimate: &Estimate, prices: &Prices) -> u64 {
        let usage = Usage { input: estimate.input, output: estimate.output, ..Usage::default() };
        self.units(&usage, estimate, prices)
    }

    /// The units that the call costs in all, in place of those that were reserved.
    pub fn settle(self, charge: &Charge, estimate: &Estimate, prices: &Prices) -> u64 {
        match charge {
            Charge::Reported(usage) | Charge::Estimated(usage) => {
                self.units(usage, estimate, prices)
            }
            Charge::Nothing => 0,
        }
    }

    fn units(self, usage: &Usage, estimate: &Estimate, prices: &Prices) -> u64 {
        match self {
            Measure::Tokens => usage.input.saturating_add(usage.output),
            Measure::InputTokens => usage.input,
            Measure::OutputTokens => usage.output,
            Measure::Money => {
                // A client could otherwise reach a dear model at the price of a cheap one.
                let of_model = |name| prices.of_call(estimate.model.as_deref(), name);
                let of_turns = usage.turn_models.iter().map(|name| of_model(Some(name)));
                of_turns.fold(of_model(usage.model.as_deref()), Price::max).cost(usage)
            }
        }
    }
}
