//! Runs the real `levee.wasm` under a fake clock, so that a policy file can be tested in
//! milliseconds and without a proxy.
//!
//! ```
//! use levee_host_test::{Harness, Request};
//! use std::time::Duration;
//!
//! let mut proxy = Harness::new(r#"{"policies": [{"limit": 5, "window": "1m", "burst": 0}]}"#);
//! let flooder = Request::get("/").from("203.0.113.7");
//!
//! assert_eq!(proxy.admitted(20, &flooder), 5);
//! assert_eq!(proxy.send(&flooder).header("retry-after"), Some("12"));
//! assert_eq!(proxy.send(Request::get("/").from("203.0.113.8")).status, 200);
//!
//! proxy.advance(Duration::from_secs(12));
//! assert_eq!(proxy.admitted(20, &flooder), 1);
//! ```
//!
//! The host behaves as Envoy does, and the real central limiter runs beside it on the same clock.
//! [`Setup`] chooses proxies, workers, keys, seed, clock and host. The same seed gives the same run.
//! A trap in the module panics, which fails the test.

#![warn(missing_docs)]

mod agenda;
mod directory;
pub mod frame;
mod harness;
mod host;
mod limiter;
mod message;
mod network;
mod origin;
mod setup;

pub use harness::{Harness, Socket, Ticket};
pub use host::Host;
pub use levee_central::Figure;
pub use levee_central::summary::overview::Overview;
pub use message::{Chunk, Received, Request, Response};
pub use network::Outage;
pub use origin::OriginQueue;
pub use setup::{Rejected, Setup};

/// `levee.wasm`, as built from this source.
pub const MODULE: &[u8] = include_bytes!(env!("LEVEE_MODULE"));

/// `liblevee.so`, as built from this source. The harness does not run it.
#[cfg(feature = "native")]
pub static NATIVE_MODULE: &[u8] = include_bytes!(env!("LEVEE_NATIVE_MODULE"));

#[cfg(doctest)]
#[doc = include_str!("../../docs/harness.md")]
struct Manual;
