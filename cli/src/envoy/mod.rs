//! Generates Envoy's configuration and runs Envoy, for `levee run` and `levee export envoy`.

pub mod access_log;
pub mod certificate;
pub mod config;
pub mod discovery;
pub mod module;
mod options;
mod origin;
mod process;
pub mod ratelimit;

pub use options::Options;
pub use process::{Admin, Envoy, Resource};
