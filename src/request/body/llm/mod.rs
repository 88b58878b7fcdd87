//! Reads what a call to a language model will cost from its request, and what it did cost from its response.
//!
//! 1. [`Endpoint::of`] tells from the request's headers which API is called.
//! 2. A [`RequestReader`] gives an [`Estimate`], and [`Measure::reserve`] turns that into units.
//! 3. If they do not fit, a [`Refusal`] says so in the form that the caller's SDK expects.
//! 4. A [`RequestRewriter`] asks OpenAI's streams to report their usage, which they otherwise omit.
//! 5. A [`ResponseReader`] gives the [`Charge`], and [`Measure::settle`] turns that into units.
//!
//! Each reader takes chunks that are cut anywhere, and its memory does not grow with the body.

mod decimal;
mod endpoint;
pub mod json;
mod prices;
mod refusal;
mod request;
mod response;
mod rewriter;
mod tokens;
mod usage;

pub use decimal::millionths;
pub use endpoint::{Api, Endpoint, model_in_path};
pub use prices::{Measure, Price, Prices};
pub use refusal::{ErrorResponse, Refusal};
pub use request::RequestReader;
pub use response::{Forward, ResponseReader, UsageChunk, readable_encodings};
pub use rewriter::RequestRewriter;
pub use usage::{Charge, Estimate, Usage};
