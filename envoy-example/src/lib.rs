//! Real servers and clients on loopback, for the demo, the real-Envoy tests and the benchmarks.
//! Whatever goes wrong here panics with its cause.

mod client;
pub mod live;
mod origin;
mod process;
mod valkey;

pub use client::{Connection, admitted, connect, is_closed_at_accept, send};
pub use origin::Origin;
pub use process::{Envoy, Process, TOKEN, envoy_program, free_address, installed, wait_until};
pub use valkey::Valkey;
