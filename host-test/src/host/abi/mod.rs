//! The functions that the module imports, as in version 0.2.1 of the proxy-wasm ABI.

mod calls;
mod shared;
mod streams;
mod system;

use std::sync::LazyLock;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use wasmtime::{Caller, Config, Engine, InstancePre, Linker, Module, Result};

use super::Host;
use super::state::State;

const OK: u32 = 0;
const NOT_FOUND: u32 = 1;
const BAD_ARGUMENT: u32 = 2;
const CAS_MISMATCH: u32 = 8;

const DOWNSTREAM: u32 = 2;
const REQUEST_HEADERS: u32 = 0;
const RESPONSE_HEADERS: u32 = 2;
const RESPONSE_TRAILERS: u32 = 3;
const CALL_RESPONSE_HEADERS: u32 = 6;
const REQUEST_BODY: u32 = 0;
const RESPONSE_BODY: u32 = 1;
const CALL_RESPONSE_BODY: u32 = 4;
const PLUGIN_CONFIGURATION: u32 = 7;

/// A compiled module, linked to this host.
#[derive(Clone)]
pub struct Program(pub(super) InstancePre<State>);

impl Program {
    /// Compiled once for each process.
    pub fn levee() -> Program {
        static LEVEE: LazyLock<Program> = LazyLock::new(|| Program::compile(crate::MODULE));
        LEVEE.clone()
    }

    pub fn compile(wasm: &[u8]) -> Program {
        let link = || {
            let module = Module::new(&engine()?, wasm)?;
            let mut linker = Linker::new(module.engine());
            system::define(&mut linker)?;
            shared::define(&mut linker)?;
            streams::define(&mut linker)?;
            calls::define(&mut linker)?;
            linker.define_unknown_imports_as_traps(&module)?;
            linker.instantiate_pre(&module)
        };
        Program(link().expect("the module should be a proxy-wasm module"))
    }
}

/// By default wasmtime reserves over 4 GiB of address space for each VM, which spares it bounds checks.
/// Under `ulimit -v` that fails, so there a VM's memory starts small and moves as it grows.
fn engine() -> Result<Engine> {
    let mut config = Config::new();
    let (address_space, _) = getrlimit(Resource::RLIMIT_AS)?;
    if address_space != RLIM_INFINITY {
        config
            .memory_reservation(0)
            .memory_reservation_for_growth(4 << 20)
            .memory_guard_size(64 << 10);
        // Each compiling thread would reserve an arena for malloc.
        config.parallel_compilation(false);
    }
    Engine::new(&config)
}

type Call<'a> = Caller<'a, State>;

/// The module's memory. A range outside it panics, which fails the test as a trap would.
struct Guest<'a>(&'a mut [u8]);

impl Guest<'_> {
    fn bytes(&self, start: u32, length: u32) -> &[u8] {
        &self.0[start as usize..][..length as usize]
    }

    fn text(&self, start: u32, length: u32) -> String {
        String::from_utf8_lossy(self.bytes(start, length)).into_owned()
    }

    fn write(&mut self, start: u32, bytes: &[u8]) {
        self.0[start as usize..][..bytes.len()].copy_from_slice(bytes);
    }
}

fn parts<'c>(call: &'c mut Call) -> (Guest<'c>, &'c mut State) {
    let memory = call.data().guest.as_ref().expect("imports are called after instantiation").0;
    let (bytes, state) = memory.data_and_store_mut(call);
    (Guest(bytes), state)
}

/// Starts a host call, and counts it.
fn enter<'c>(call: &'c mut Call) -> (Guest<'c>, &'c mut State) {
    let (guest, state) = parts(call);
    state.process.borrow_mut().host_calls += 1;
    state.outgoing.clear();
    (guest, state)
}

/// Hands `outgoing` to the module, in memory from its own allocator. Empty is a null pointer.
fn give(call: &mut Call, start_at: u32, length_at: u32) -> Result<u32> {
    let length = call.data().outgoing.len() as u32;
    let start = match call.data().guest.clone() {
        Some(guest) if length > 0 => guest.1.call(&mut *call, length)?,
        _ => 0,
    };
    let (mut guest, state) = parts(call);
    guest.write(start, &state.outgoing);
    guest.write(start_at, &start.to_le_bytes());
    guest.write(length_at, &length.to_le_bytes());
    Ok(OK)
}
