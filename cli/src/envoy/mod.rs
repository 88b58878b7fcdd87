//! Configuring and running Envoy.

pub mod config;
mod process;

pub use process::{Admin, Envoy};
