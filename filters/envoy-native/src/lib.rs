//! Levee as a dynamic module for Envoy. It translates between Envoy and the core, and holds no policy.
//!
//! Three kinds of thread meet here. Envoy's workers bring the requests. Its main thread makes the calls
//! to the limiter, because a call that a request makes would end with that request. Any time
//! for which the main thread is busy therefore counts against `central.timeout`. A thread of the
//! module's own is the timer, which Envoy does not offer. So each of the core's workers is in a [`lane`],
//! behind a lock.

#![deny(unsafe_code)]
#![cfg_attr(
    not(test),
    deny(clippy::panic, clippy::unwrap_used, clippy::expect_used, clippy::indexing_slicing)
)]
#![deny(clippy::string_slice, clippy::unreachable)]

#[allow(unsafe_code)]
mod abi;
mod calls;
mod claims;
mod connections;
mod faults;
mod http;
mod lane;
mod memory;
mod plugin;
mod stream;
mod timer;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

pub use calls::CALLS_FILTER;
use levee::Timestamp;
pub use memory::{Memory, NativeTable};
pub use stream::{CERTIFICATE_STATE, CLAIMS_STATE};

/// A panic under one lock must not stop every later request too.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn now() -> Timestamp {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Timestamp(elapsed.as_secs() * 1_000 + u64::from(elapsed.subsec_millis()))
}
