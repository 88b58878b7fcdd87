//! Logs, time, randomness, the environment and buffers.

use std::time::{Duration, UNIX_EPOCH};

use rand::Rng;

use super::*;
use crate::host::Effect;
use crate::host::Toward;

pub fn define(linker: &mut Linker<State>) -> Result<()> {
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
            let host = state.process.borrow().host;
            assert!(
                host != Host::TrafficServer || milliseconds > 0,
                "Traffic Server would tick without a pause"
            );
            assert!(
                host != Host::Nginx || state.context == state.root_id(),
                "nginx traps when a stream sets the tick"
            );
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
                (CALL_RESPONSE_BODY, _) if let Some((_, body)) = &state.call_end => body,
                (REQUEST_BODY | RESPONSE_BODY, _)
                    if let Some(stream) = state.streams.get(&state.context)
                        && let Some(chunk) = &stream.chunk =>
                {
                    chunk
                }
                _ => return Ok(NOT_FOUND),
            };
            state.outgoing.extend(bytes.iter().skip(start as usize).take(most as usize));
            give(&mut call, start_at, length_at)
        },
    )?;
    linker.func_wrap(
        "env",
        "proxy_set_buffer_bytes",
        |mut call: Call, buffer: u32, start: u32, replaced: u32, bytes: u32, length: u32| {
            let (guest, state) = enter(&mut call);
            let paused = state.stream().filter(|stream| stream.chunk.is_none());
            if let Some(tunnel) = paused.and_then(|stream| stream.tunnel.as_ref()) {
                tunnel.borrow_mut().toward(Toward::of(buffer)).prepend(guest.bytes(bytes, length));
                return OK;
            }
            let chunk = state.stream().and_then(|stream| stream.chunk.as_mut());
            let (REQUEST_BODY | RESPONSE_BODY, 0, Some(chunk)) = (buffer, start, chunk) else {
                return BAD_ARGUMENT;
            };
            let replaced = chunk.len().min(replaced as usize);
            chunk.splice(..replaced, guest.bytes(bytes, length).iter().copied());
            OK
        },
    )?;
    linker.func_wrap(
        "wasi_snapshot_preview1",
        "environ_sizes_get",
        |mut call: Call, count_at: u32, size_at: u32| {
            let (mut guest, state) = enter(&mut call);
            let environment = &state.process.borrow().environment;
            guest.write(
                count_at,
                &(environment.iter().filter(|&&byte| byte == 0).count() as u32).to_le_bytes(),
            );
            guest.write(size_at, &(environment.len() as u32).to_le_bytes());
            OK
        },
    )?;
    linker.func_wrap(
        "wasi_snapshot_preview1",
        "environ_get",
        |mut call: Call, mut starts_at: u32, mut buffer: u32| {
            let (mut guest, state) = enter(&mut call);
            for entry in state.process.borrow().environment.split_inclusive(|&byte| byte == 0) {
                guest.write(starts_at, &buffer.to_le_bytes());
                guest.write(buffer, entry);
                (starts_at, buffer) = (starts_at + 4, buffer + entry.len() as u32);
            }
            OK
        },
    )?;
    linker.func_wrap("env", "proxy_done", |mut call: Call| {
        let (_, state) = enter(&mut call);
        let root = state.context;
        if !state.roots.get(&root).is_some_and(|root| root.is_ending) {
            return NOT_FOUND;
        }
        state.effects.push_back(Effect::RootDone { root });
        OK
    })?;
    Ok(())
}
