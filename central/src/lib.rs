//! Levee's central limiter, which counts across all proxies.
//!
//! [`Limiter`] on its embedded backend is synchronous and takes the time as an argument, so the
//! harness runs it without I/O. The `server` feature adds the HTTP and gRPC ports, the Redis
//! backend and the keys endpoint.
//!
//! Each module imports only those after it in this list: `frontend`, `limiter`, `live`, `backend`, `usage`,
//! `summary`, `engine`, `directory`.

#![forbid(unsafe_code)]

pub mod backend;
#[cfg(feature = "server")]
mod cryptography;
mod deadline;
pub mod directory;
mod engine;
mod figure;
mod frontend;
#[cfg(feature = "server")]
mod http_client;
mod limiter;
pub mod live;
pub mod markup;
pub mod summary;
mod throttle;
mod time_zones;
mod token;
pub mod usage;

#[cfg(feature = "server")]
pub use backend::redis;
#[cfg(feature = "server")]
pub use cryptography::cryptography;
pub use deadline::Deadline;
pub use engine::budget::{Budget, Pool};
pub use engine::ledger::{Ledger, Period, Retention};
pub use engine::rules::Rules;
pub use engine::store::{Store, StoreError};
pub use figure::Figure;
pub use frontend::rls;
#[cfg(feature = "server")]
pub use frontend::server;
pub use limiter::{Limiter, Rejection};
pub use time_zones::parse_policy_file;

/// Locks a mutex even if it is poisoned, because a panic in one call must not fail all later calls.
fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
