//! Finds out at start what the host cannot do, so that the module refuses rather than half works.

use levee::local::SharedData;

use crate::host::{self, Shared};
use crate::traffic_server;

/// A host that is written for Levee lists here what it lacks. Others show who they are by how they fail.
const LACKS: &[u8] = b"levee\0host_lacks";
const INTERNAL_FAILURE: u32 = 10;

/// What the host lacks for some policy files, or else what it lacks for all.
pub fn lacks() -> Result<String, &'static str> {
    let mut listed = match host::property_or_status(LACKS) {
        // This is ngx_wasm_module, where any further call at this point could crash the worker.
        Err(INTERNAL_FAILURE) => {
            return Err("properties outside a request, nor shared data that keeps every key");
        }
        Err(_) => String::new(),
        // Traffic Server has an empty value for any name at all.
        Ok(listed) if listed.is_empty() && host::property_or_status(b"levee\0unknown").is_ok() => {
            traffic_server::adapt().into()
        }
        Ok(listed) => String::from_utf8_lossy(&listed).into(),
    };
    // No host tells whether it shows a body behind paused headers, so whoever sets it up has to.
    if host::variable("LEVEE_HOLDS_HEADERS").is_none() {
        listed.push_str(",held_headers");
    }
    // Some hosts say that they took a write, and keep nothing.
    mark(b"levee#probe").then_some(listed).ok_or("shared data")
}

/// Whether the host itself vouches for that. An operator's word is still put to the test, because Envoy
/// would otherwise stall every body if its setting were missing.
pub fn always_holds_headers() -> bool {
    host::variable("LEVEE_HOLDS_HEADERS").is_some_and(|value| value == "always")
}

/// Live rules need a tick every half second. A host with a fake clock can decline them, so that skipping
/// a month costs it nothing.
pub fn can_fetch_rules(lacks: &str) -> bool {
    !lacks.split(',').any(|lacked| matches!(lacked.trim(), "live_rules" | "calls"))
}

/// A serverless host ends an instance whenever it likes, and runs it only while it has requests.
pub fn is_transient(lacks: &str) -> bool {
    lacks.split(',').any(|lacked| lacked.trim() == "uptime")
}

/// Whether a file that is rejected should leave the proxy serving with no limits.
///
/// Istio makes a new pod fail every request then. Where an earlier file is in force, the host keeps that one.
pub fn may_serve_unlimited(is_accepted: bool) -> bool {
    if host::variable("LEVEE_SERVE_IF_REJECTED").is_none() {
        return false;
    }
    let key =
        [b"levee#accepted#", &host::property(b"plugin_name").unwrap_or_default()[..]].concat();
    if is_accepted {
        mark(&key);
    }
    Shared.get(&key).0.is_empty()
}

/// Returns whether the key then has a value.
fn mark(key: &[u8]) -> bool {
    (0..levee::local::SWAP_ATTEMPTS).any(|_| {
        Shared.swap(key, b"1", None);
        !Shared.get(key).0.is_empty()
    })
}
