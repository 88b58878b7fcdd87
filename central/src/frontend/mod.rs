//! The limiter's three front ends, and the server that runs them.
//!
//! `proxies` serves Levee's own filter, `rls` serves Envoy's `ratelimit` filter, and `admin` serves
//! operators. All three decide through one `Service`. `server` accepts their connections.

#[cfg(feature = "server")]
mod admin;
#[cfg(feature = "server")]
mod audit;
#[cfg(feature = "server")]
mod body;
#[cfg(feature = "server")]
mod http;
#[cfg(feature = "server")]
mod metrics;
#[cfg(feature = "server")]
mod proxies;
#[cfg(feature = "server")]
mod quota_review;
pub mod rls;
#[cfg(feature = "server")]
mod rule_sync;
#[cfg(feature = "server")]
pub mod server;
#[cfg(feature = "server")]
mod service;
#[cfg(feature = "server")]
mod takeover;
#[cfg(feature = "server")]
mod webhook;
