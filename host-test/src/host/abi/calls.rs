//! HTTP calls.

use std::time::Duration;

use super::*;
use crate::host::{self, Effect, pairs};

pub fn define(linker: &mut Linker<State>) -> Result<()> {
    linker.func_wrap(
        "env",
        "proxy_http_call",
        |mut call: Call,
         _cluster: u32,
         _cluster_length: u32,
         headers: u32,
         headers_length: u32,
         body: u32,
         body_length: u32,
         _trailers: u32,
         _trailers_length: u32,
         timeout: u32,
         token_at: u32| {
            let (mut guest, state) = enter(&mut call);
            assert!(
                state.process.borrow().host != Host::TrafficServer,
                "Traffic Server would send the token to the host named levee"
            );
            let headers = pairs::decode(guest.bytes(headers, headers_length));
            let header = |wanted: &str| {
                headers.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.clone())
            };
            if [":method", ":path", ":authority"].into_iter().any(|name| header(name).is_none()) {
                return BAD_ARGUMENT;
            }
            if let Some(status) = state.process.borrow().dispatch_failure {
                return status;
            }
            state.last_token += 1;
            guest.write(token_at, &state.last_token.to_le_bytes());
            state.effects.push_back(Effect::Call(host::Call {
                root: state.root_id(),
                token: state.last_token,
                path: header(":path").unwrap_or_default(),
                authorization: header("authorization").unwrap_or_default(),
                is_grpc: header("content-type").is_some_and(|kind| kind == "application/grpc"),
                body: guest.bytes(body, body_length).into(),
                timeout: Duration::from_millis(timeout.into()),
            }));
            OK
        },
    )?;
    Ok(())
}
