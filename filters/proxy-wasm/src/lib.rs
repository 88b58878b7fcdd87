//! Levee as a proxy-wasm module. It translates between the host and the core, and holds no policy.
//!
//! A panic here is a trap, and a trap takes the worker's VM down, so the lints forbid the usual
//! ways into one.

#![cfg(target_arch = "wasm32")]
#![deny(clippy::panic, clippy::unwrap_used, clippy::expect_used, clippy::unreachable)]
#![deny(clippy::indexing_slicing, clippy::string_slice)]

mod certificates;
mod claims;
mod exports;
mod host;
mod limiter;
mod logger;
mod metrics;
mod pairs;
mod plugins;
mod redirects;
mod request;
mod root;
mod survey;
mod timer;
mod traffic_server;
mod uploads;
