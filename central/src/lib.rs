//! Levee's central limiter.
//!
//! [`Limiter`] is synchronous and takes the time as an argument, so the harness runs it as it is.
//! The `server` feature puts it behind HTTP.

#![forbid(unsafe_code)]

mod blocks;
mod counter;
pub mod directory;
mod engine;
mod files;
mod leases;
mod limiter;
#[cfg(feature = "server")]
pub mod server;
mod store;

pub use limiter::{Limiter, Rejection};
pub use store::{Store, StoreError};
