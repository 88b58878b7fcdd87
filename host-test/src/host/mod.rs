//! A proxy-wasm host that behaves as Envoy does.

mod abi;
mod metadata;
mod pairs;
mod process;
mod profile;
mod proxy;
mod state;
mod stream;
mod tunnel;
mod upload;
mod vm;

pub use abi::Program;
pub use process::Clock;
pub use profile::Host;
pub use proxy::Proxy;
pub use state::{Call, CallEnd, Effect};
pub use tunnel::{Toward, Tunnel};
pub use vm::Vm;
