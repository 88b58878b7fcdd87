//! Real servers and clients on loopback, for the demo, the real-Envoy tests and the benchmarks.
//! Whatever goes wrong here panics with its cause.

mod burst;
mod client;
pub mod company;
pub mod live;
mod model;
mod origin;
mod process;
mod relay;
pub mod storm;
mod valkey;
mod websocket;
mod yaml;

pub use burst::{Burst, allow_open_files};
pub use client::{Connection, admitted, connect, is_closed_at_accept, send};
pub use model::INPUT_TOKENS;
pub use origin::Origin;
pub use process::{
    Envoy, Process, TOKEN, envoy_program, free_address, installed, stat, wait_until,
};
pub use relay::Relay;
pub use valkey::Valkey;
pub use websocket::{Ending, SocketClient, SocketOrigin};
pub use yaml::insert_before;
