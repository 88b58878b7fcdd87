//! Where Apache Traffic Server departs from the ABI.

use std::cell::{Cell, RefCell};

use crate::{host, pairs};

thread_local! {
    static IS_HOST: Cell<bool> = const { Cell::new(false) };
    /// By stream. It reads a reply's headers from the module's memory only when it sends them.
    static REPLIES: RefCell<Vec<(u32, Vec<u8>)>> = const { RefCell::new(Vec::new()) };
}

/// Returns what it lacks. Its headers end at their first comma, and its cache answers unseen.
pub fn adapt() -> &'static str {
    IS_HOST.set(true);
    "connections,claims,certificates,calls,queues,headers,answers,bodies,websockets"
}

pub fn is_host() -> bool {
    IS_HOST.get()
}

/// It writes IPv6 without brackets, and the port with its bytes swapped.
pub fn without_port(mut address: Vec<u8>) -> Vec<u8> {
    address.truncate(address.iter().rposition(|byte| *byte == b':').unwrap_or(address.len()));
    address
}

/// For [`pairs::decode`]. It has them only as properties.
pub fn pseudo_headers() -> Vec<u8> {
    let value = |path: &[u8]| {
        String::from_utf8_lossy(&host::property(path).unwrap_or_default()).into_owned()
    };
    pairs::encode(&[
        (":path", value(b"request\0path")),
        (":method", value(b"request\0method")),
        (":authority", value(b"request\0host")),
    ])
}

pub fn keep_reply(stream: u32, headers: Vec<u8>) {
    REPLIES.with_borrow_mut(|replies| replies.push((stream, headers)));
}

pub fn forget_reply(stream: u32) {
    REPLIES.with_borrow_mut(|replies| replies.retain(|(kept, _)| *kept != stream));
}
