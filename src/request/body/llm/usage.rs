//! What a call is expected to use, and what it used.

use crate::prelude::*;

/// The tokens to reserve before a request is forwarded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Estimate {
    pub input: u64,
    pub output: u64,
    /// `None` if the request names no model, or two that differ.
    pub model: Option<String>,
    /// Whether `output` rests on the default, and not on a maximum that the client asked for. Such a
    /// request should not be refused for its output alone.
    pub output_is_default: bool,
    /// Whether the request only fetches or deletes something. The usage in its response was charged
    /// when that response was made.
    pub is_free: bool,
}

/// The tokens that a call used, counted in the same way for every API.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// All of the input, including `cached_input` and `cache_write`.
    pub input: u64,
    /// The part of the input that was read from the provider's cache.
    pub cached_input: u64,
    /// The part of the input that was written to the provider's cache.
    pub cache_write: u64,
    /// All of the output, including reasoning.
    pub output: u64,
    /// The model as the response names it.
    pub model: Option<String>,
    /// The models that Anthropic names for single turns, such as an advisor or a fallback.
    pub turn_models: Vec<String>,
}

/// What a call is to be charged for, in place of its reservation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Charge {
    /// The response reported its usage in full.
    Reported(Usage),
    /// What the response reported, with estimates for the rest.
    Estimated(Usage),
    /// The origin refused or failed and reported no usage, or the request was free.
    Nothing,
}

/// Collects a model's name from the pieces of a JSON string.
#[derive(Debug, Default)]
pub(super) struct ModelName(Vec<u8>);

impl ModelName {
    /// A Bedrock ARN, the longest kind of name in use, has about 100 bytes.
    const MAX_BYTES: usize = 256;

    pub fn push(&mut self, piece: &[u8]) {
        self.0.extend(piece.iter().take(Self::MAX_BYTES + 1 - self.0.len()));
    }

    /// Starts a new name. The old one is `None` if it is empty, too long or not UTF-8.
    pub fn take(&mut self) -> Option<String> {
        let name = String::from_utf8(core::mem::take(&mut self.0)).ok()?;
        (1..=Self::MAX_BYTES).contains(&name.len()).then_some(name)
    }
}
