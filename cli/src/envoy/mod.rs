//! Configuring and running Envoy.

pub mod config;
mod process;
pub mod ratelimit;

pub use process::{Admin, Envoy};
