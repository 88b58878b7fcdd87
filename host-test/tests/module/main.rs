//! The built `levee.wasm`, in the harness.

mod addresses;
mod counting;
mod harness;
mod keys;
mod matching;
mod refusal;
mod robustness;
mod table;

use std::time::Duration;

use levee_host_test::{Harness, Request};

/// A file with one policy that has these fields.
fn policy(fields: &str) -> String {
    file("", fields)
}

/// The same, with top-level fields that end in a comma.
fn file(top_level: &str, fields: &str) -> String {
    format!(r#"{{{top_level} "policies": [{{{fields}}}]}}"#)
}

const ONE_A_MINUTE: &str = r#""name": "one", "limit": 1, "window": "1m""#;

fn from(address: &str) -> Request {
    Request::get("/").from(address)
}

/// A different client for each number.
fn stranger(number: u32) -> Request {
    Request {
        peer: Some(std::net::Ipv4Addr::from_bits(0x2000_0000 + number).into()),
        ..Request::get("/")
    }
}

fn statuses(proxy: &mut Harness, requests: impl IntoIterator<Item = Request>) -> Vec<u16> {
    requests.into_iter().map(|request| proxy.send(request).status).collect()
}

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}
