//! Levee as a proxy-wasm module. It translates between the host and the core, and holds no policy.
//!
//! A panic here is a trap, and a trap takes the worker's VM down, so the lints forbid the usual
//! ways into one.

#![cfg(target_arch = "wasm32")]
#![deny(clippy::panic, clippy::unwrap_used, clippy::expect_used, clippy::unreachable)]
#![deny(clippy::indexing_slicing, clippy::string_slice)]

mod claims;
mod host;
mod pairs;
mod request;
mod root;
mod stream;
mod worker;

use proxy_wasm::traits::RootContext;
use proxy_wasm::types::LogLevel;

proxy_wasm::main! {{
    proxy_wasm::set_log_level(LogLevel::Info);
    proxy_wasm::set_root_context(|_| -> Box<dyn RootContext> { Box::<root::Root>::default() });
}}
