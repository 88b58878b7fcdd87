//! The core of Levee: policy files, matching, the algorithms and the counter table.
//!
//! It does no I/O, reads no clock and calls no host, which `no_std` enforces. It runs inside the
//! proxy, where a panic ends limiting on that worker, which the lints below guard against.

#![no_std]
#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    deny(clippy::panic, clippy::unwrap_used, clippy::expect_used, clippy::indexing_slicing)
)]
#![deny(clippy::string_slice, clippy::unreachable)]

extern crate alloc;

pub mod account;
pub mod adapter;
mod admission;
pub mod algorithm;
mod amount;
pub mod client;
pub mod config;
pub mod decision;
mod exchange;
pub mod grpc_status;
mod hash;
pub mod live;
pub mod local;
pub mod matching;
pub mod recent;
pub mod request;
pub mod response;
mod sort;
pub mod telemetry;
pub mod terms;
pub mod time;
pub mod wire;
pub mod worker;

pub use algorithm::{Algorithm, Holders, Meter, Rule, SlidingLog, Units, Usage, Window};
pub use amount::{Amount, Denomination};
pub use config::{Config, Policy};
pub use decision::{Decision, LimitStatus, Outcome};
pub use matching::item_for_request;
pub use request::{Request, Response, Stream, StreamId, is_same_header};
pub use time::{Millis, Timestamp};
pub use worker::Worker;

mod prelude {
    pub use alloc::borrow::ToOwned;
    pub use alloc::boxed::Box;
    pub use alloc::string::{String, ToString};
    pub use alloc::vec::Vec;
    pub use alloc::{format, vec};
}
