//! Requests and their responses.

use super::*;
use crate::host::stream::Phase;
use crate::host::{Effect, Toward, pairs, profile};

pub fn define(linker: &mut Linker<State>) -> Result<()> {
    linker.func_wrap(
        "env",
        "proxy_get_property",
        |mut call: Call, path: u32, path_length: u32, start_at: u32, length_at: u32| {
            let (guest, state) = enter(&mut call);
            let (host, stream) = (state.process.borrow().host, state.streams.get(&state.context));
            let path = guest.bytes(path, path_length);
            if path == b"levee\0host_lacks"
                && host == Host::Envoy
                && !state.process.borrow().fetches_rules
            {
                state.outgoing.extend(b"live_rules");
                return give(&mut call, start_at, length_at);
            }
            let found = host.property(path, stream, &mut state.outgoing);
            found.map_or_else(Ok, |()| give(&mut call, start_at, length_at))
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
                (REQUEST_HEADERS, Some(stream))
                    if state.process.borrow().host == Host::TrafficServer =>
                {
                    pairs::encode(
                        profile::traffic_server_headers(stream).into_iter(),
                        &mut state.outgoing,
                    );
                }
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
            set_header(state, map, guest.text(name, name_length), Some(guest.text(value, length)))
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
            assert_may_release(state);
            if let Some(stream) = state.stream() {
                stream.reply_headers_at =
                    Some(headers as usize..(headers + headers_length) as usize);
                let headers = pairs::decode(guest.bytes(headers, headers_length));
                stream.reply(status as u16, headers, guest.text(body, body_length), grpc_status);
                state.effects.push_back(Effect::Reply { context: state.context });
            }
            OK
        },
    )?;
    linker.func_wrap(
        "env",
        "proxy_get_header_map_value",
        |mut call: Call, map: u32, name: u32, name_length: u32, start_at: u32, length_at: u32| {
            let (guest, state) = enter(&mut call);
            let name = guest.text(name, name_length);
            let value = match (map, state.streams.get(&state.context), &state.call_end) {
                (RESPONSE_HEADERS, Some(stream), _) if stream.phase == Phase::Responding => {
                    let status = (name == ":status").then(|| stream.response.status.to_string());
                    status.or_else(|| stream.response.header(&name).map(String::from))
                }
                (RESPONSE_TRAILERS, Some(stream), _) if stream.phase == Phase::Trailing => {
                    stream.response.trailer(&name).map(String::from)
                }
                (CALL_RESPONSE_HEADERS, _, Some((status, _))) => {
                    let value = if name == "grpc-status" {
                        state.grpc_status
                    } else {
                        (name == ":status").then_some(*status)
                    };
                    value.map(|value| value.to_string())
                }
                _ => return Ok(BAD_ARGUMENT),
            };
            let Some(value) = value else { return Ok(NOT_FOUND) };
            state.outgoing.extend(value.bytes());
            give(&mut call, start_at, length_at)
        },
    )?;
    linker.func_wrap(
        "env",
        "proxy_remove_header_map_value",
        |mut call: Call, map: u32, name: u32, length: u32| {
            let (guest, state) = enter(&mut call);
            set_header(state, map, guest.text(name, length), None)
        },
    )?;
    // Like Envoy, this may accept a stream that is gone.
    linker.func_wrap("env", "proxy_set_effective_context", |mut call: Call, context: u32| {
        enter(&mut call).1.context = context;
        OK
    })?;
    linker.func_wrap("env", "proxy_continue_stream", |mut call: Call, which: u32| {
        let (_, state) = enter(&mut call);
        assert_may_release(state);
        let forwarded = state.stream().filter(|stream| stream.response.forwarded);
        if let Some(tunnel) = forwarded.and_then(|stream| stream.tunnel.as_ref()) {
            tunnel.borrow_mut().toward(Toward::of(which)).resume();
            return OK;
        }
        state.effects.push_back(Effect::Forward { context: state.context });
        OK
    })?;
    linker.func_wrap("env", "proxy_close_stream", |mut call: Call, which: u32| {
        let (_, state) = enter(&mut call);
        if which != DOWNSTREAM && state.stream().is_some_and(|stream| stream.tunnel.is_some()) {
            state.effects.push_back(Effect::Reset { context: state.context });
            return OK;
        }
        let connection = state.stream().filter(|stream| stream.request.is_connection);
        let (DOWNSTREAM, Some(connection)) = (which, connection) else { return BAD_ARGUMENT };
        connection.phase = Phase::Replied;
        state.effects.push_back(Effect::Reply { context: state.context });
        OK
    })?;
    Ok(())
}

/// Replaces every header of that name, with nothing if there is no value.
fn set_header(state: &mut State, map: u32, name: String, value: Option<String>) -> u32 {
    let Some(stream) = state.stream() else { return BAD_ARGUMENT };
    match (map, stream.phase) {
        (REQUEST_HEADERS, Phase::Held) => {
            stream.request.headers.retain(|(present, _)| *present != name);
            stream
                .request
                .headers
                .extend(value.map(|value| (name.into(), value.into_bytes().into())));
        }
        (RESPONSE_HEADERS, Phase::Responding) | (RESPONSE_TRAILERS, Phase::Trailing) => {
            let response = &mut stream.response;
            let fields = if map == RESPONSE_TRAILERS {
                &mut response.trailers
            } else {
                &mut response.headers
            };
            fields.retain(|(present, _)| *present != name);
            fields.extend(value.map(|value| (name, value)));
        }
        _ => return BAD_ARGUMENT,
    }
    OK
}

fn assert_may_release(state: &State) {
    assert!(
        state.streams.contains_key(&state.context),
        "the module replied to or resumed a stream that is gone"
    );
    assert!(
        state.called == state.context || state.roots.contains_key(&state.called),
        "the module replied to or resumed one stream inside another's callback, which stalls that one in Envoy"
    );
}
