//! The functions that the module imports, as in version 0.2.1 of the proxy-wasm ABI.

use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};

use rand::Rng;
use wasmtime::{Caller, Engine, InstancePre, Linker, Module, Result};

use super::pairs;
use super::state::{Effect, State};
use super::stream::Phase;

const OK: u32 = 0;
const NOT_FOUND: u32 = 1;
const BAD_ARGUMENT: u32 = 2;
const CAS_MISMATCH: u32 = 8;

const REQUEST_HEADERS: u32 = 0;
const RESPONSE_HEADERS: u32 = 2;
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
            let module = Module::new(&Engine::default(), wasm)?;
            let mut linker = Linker::new(module.engine());
            define_system(&mut linker)?;
            define_shared_state(&mut linker)?;
            define_streams(&mut linker)?;
            linker.define_unknown_imports_as_traps(&module)?;
            linker.instantiate_pre(&module)
        };
        Program(link().expect("the module should be a proxy-wasm module"))
    }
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

fn define_system(linker: &mut Linker<State>) -> Result<()> {
    linker.func_wrap(
        "env",
        "proxy_log",
        |mut call: Call, _level: u32, text: u32, length: u32| {
            let (guest, state) = enter(&mut call);
            state.process.borrow_mut().logs.push(guest.text(text, length));
            OK
        },
    )?;
    linker.func_wrap(
        "env",
        "proxy_get_current_time_nanoseconds",
        |mut call: Call, time_at: u32| {
            let (mut guest, state) = enter(&mut call);
            let now = (state.clock.wall() - state.clock_lag)
                .duration_since(UNIX_EPOCH)
                .unwrap_or_default();
            guest.write(time_at, &(now.as_nanos() as u64).to_le_bytes());
            OK
        },
    )?;
    linker.func_wrap(
        "env",
        "proxy_set_tick_period_milliseconds",
        |mut call: Call, milliseconds: u32| {
            let (_, state) = enter(&mut call);
            let (id, period) = (state.root_id(), Duration::from_millis(milliseconds.into()));
            if let Some(root) = state.roots.get_mut(&id) {
                root.tick_period = period;
                root.timer_generation += 1;
                state.effects.push_back(Effect::Timer {
                    root: id,
                    generation: root.timer_generation,
                    period,
                });
            }
            OK
        },
    )?;
    linker.func_wrap(
        "wasi_snapshot_preview1",
        "random_get",
        |mut call: Call, start: u32, length: u32| {
            let (guest, state) = enter(&mut call);
            state
                .process
                .borrow_mut()
                .random
                .fill_bytes(&mut guest.0[start as usize..][..length as usize]);
            OK
        },
    )?;
    linker.func_wrap(
        "env",
        "proxy_get_buffer_bytes",
        |mut call: Call, buffer: u32, start: u32, most: u32, start_at: u32, length_at: u32| {
            let (_, state) = enter(&mut call);
            let bytes = match (buffer, state.roots.get(&state.context)) {
                (PLUGIN_CONFIGURATION, Some(root)) => &root.policy[..],
                _ => return Ok(NOT_FOUND),
            };
            state.outgoing.extend(bytes.iter().skip(start as usize).take(most as usize));
            give(&mut call, start_at, length_at)
        },
    )?;
    Ok(())
}

fn define_shared_state(linker: &mut Linker<State>) -> Result<()> {
    linker.func_wrap(
        "env",
        "proxy_get_shared_data",
        |mut call: Call,
         key: u32,
         key_length: u32,
         start_at: u32,
         length_at: u32,
         version_at: u32| {
            let (mut guest, state) = enter(&mut call);
            match state.process.borrow().shared_data.get(guest.bytes(key, key_length)) {
                Some((value, version)) => {
                    state.outgoing.extend_from_slice(value);
                    guest.write(version_at, &version.to_le_bytes());
                }
                None => return Ok(NOT_FOUND),
            }
            give(&mut call, start_at, length_at)
        },
    )?;
    linker.func_wrap(
        "env",
        "proxy_set_shared_data",
        |mut call: Call, key: u32, key_length: u32, value: u32, length: u32, version: u32| {
            let (guest, state) = enter(&mut call);
            let rival = state.process.borrow_mut().take_rival();
            if let Some(run) = rival {
                run();
            }
            let swapped = state.process.borrow_mut().swap(
                guest.bytes(key, key_length),
                guest.bytes(value, length),
                version,
            );
            if swapped { OK } else { CAS_MISMATCH }
        },
    )?;
    linker.func_wrap(
        "env",
        "proxy_define_metric",
        |mut call: Call, _kind: u32, name: u32, length: u32, id_at: u32| {
            let (mut guest, state) = enter(&mut call);
            let id = state.process.borrow_mut().define_metric(guest.text(name, length));
            guest.write(id_at, &(id as u32).to_le_bytes());
            OK
        },
    )?;
    linker.func_wrap("env", "proxy_increment_metric", |mut call: Call, id: u32, offset: i64| {
        let (_, state) = enter(&mut call);
        match state.process.borrow_mut().metrics.get_mut(id as usize) {
            Some(counter) if offset > 0 => *counter += offset.unsigned_abs(),
            Some(_) => return BAD_ARGUMENT,
            None => return NOT_FOUND,
        }
        OK
    })?;
    Ok(())
}

fn define_streams(linker: &mut Linker<State>) -> Result<()> {
    linker.func_wrap(
        "env",
        "proxy_get_property",
        |mut call: Call, path: u32, path_length: u32, start_at: u32, length_at: u32| {
            let (guest, state) = enter(&mut call);
            let found = match (guest.bytes(path, path_length), state.streams.get(&state.context)) {
                (b"plugin_name", _) => {
                    state.outgoing.extend(b"levee");
                    Some(())
                }
                (path, stream) => {
                    stream.and_then(|stream| stream.property(path, &mut state.outgoing))
                }
            };
            found.map_or(Ok(NOT_FOUND), |()| give(&mut call, start_at, length_at))
        },
    )?;
    linker.func_wrap(
        "env",
        "proxy_set_property",
        |mut call: Call, name: u32, name_length: u32, value: u32, length: u32| {
            let (guest, state) = enter(&mut call);
            let Some(stream) = state.stream() else { return NOT_FOUND };
            stream.set_filter_state(guest.bytes(name, name_length), guest.text(value, length));
            OK
        },
    )?;
    linker.func_wrap(
        "env",
        "proxy_get_header_map_pairs",
        |mut call: Call, map: u32, start_at: u32, length_at: u32| {
            let (_, state) = enter(&mut call);
            match (map, state.streams.get(&state.context)) {
                (REQUEST_HEADERS, Some(stream)) if stream.phase == Phase::Held => {
                    stream.encode_request_headers(&mut state.outgoing);
                }
                // Envoy gives an empty map for one that is not available.
                _ => pairs::encode([].into_iter(), &mut state.outgoing),
            }
            give(&mut call, start_at, length_at)
        },
    )?;
    linker.func_wrap(
        "env",
        "proxy_replace_header_map_value",
        |mut call: Call, map: u32, name: u32, name_length: u32, value: u32, length: u32| {
            let (guest, state) = enter(&mut call);
            let answering = state.stream().filter(|stream| stream.phase == Phase::Answering);
            let (RESPONSE_HEADERS, Some(stream)) = (map, answering) else { return BAD_ARGUMENT };
            let name = guest.text(name, name_length);
            stream.response.headers.retain(|(present, _)| *present != name);
            stream.response.headers.push((name, guest.text(value, length)));
            OK
        },
    )?;
    linker.func_wrap(
        "env",
        "proxy_send_local_response",
        |mut call: Call,
         status: u32,
         _details: u32,
         _details_length: u32,
         body: u32,
         body_length: u32,
         headers: u32,
         headers_length: u32,
         grpc_status: u32| {
            let (guest, state) = enter(&mut call);
            if let Some(stream) = state.stream() {
                let headers = pairs::decode(guest.bytes(headers, headers_length));
                stream.reply(status as u16, headers, guest.text(body, body_length), grpc_status);
                state.effects.push_back(Effect::Reply { context: state.context });
            }
            OK
        },
    )?;
    Ok(())
}
