//! Shared data and metrics.

use super::*;

pub fn define(linker: &mut Linker<State>) -> Result<()> {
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
            let to_nul =
                guest.0[name as usize..].iter().take_while(|byte| **byte != 0).count() as u32;
            let length =
                if state.process.borrow().host == Host::TrafficServer { to_nul } else { length };
            let id = state.process.borrow_mut().define_metric(guest.text(name, length));
            state.metric_handles += 1;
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
    linker.func_wrap("env", "proxy_record_metric", |mut call: Call, id: u32, value: u64| {
        let (_, state) = enter(&mut call);
        state.process.borrow_mut().metrics.get_mut(id as usize).map_or(NOT_FOUND, |metric| {
            *metric = value;
            OK
        })
    })?;
    Ok(())
}
