//! The readers of calls to language models, with no proxy around them.

mod estimates;
mod json;
mod memory;
mod prices;
mod refusals;
mod responses;
mod rewriting;
mod samples;
mod support;
mod usage_chunk;
