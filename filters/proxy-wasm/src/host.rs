//! Calls into the host. None of them panics, whatever the host answers.

use std::ptr;

use levee::response::Reply;
use levee::table::SharedData;
use levee::{Span, Time};

use crate::pairs;

const OK: u32 = 0;
const REQUEST_HEADERS: u32 = 0;
const RESPONSE_HEADERS: u32 = 2;
const PLUGIN_CONFIGURATION: u32 = 7;
const COUNTER: u32 = 0;

#[derive(Clone, Copy)]
pub enum Level {
    Warn = 3,
    Error = 4,
    Critical = 5,
}

#[link(wasm_import_module = "env")]
unsafe extern "C" {
    fn proxy_log(level: u32, text: *const u8, len: usize) -> u32;
    fn proxy_set_tick_period_milliseconds(period: u32) -> u32;
    fn proxy_get_buffer_bytes(
        buffer: u32,
        start: usize,
        most: usize,
        value: *mut *mut u8,
        len: *mut usize,
    ) -> u32;
    fn proxy_define_metric(kind: u32, name: *const u8, len: usize, id: *mut u32) -> u32;
    fn proxy_increment_metric(id: u32, by: i64) -> u32;
    fn proxy_get_current_time_nanoseconds(time: *mut u64) -> u32;
    fn proxy_get_property(
        path: *const u8,
        path_len: usize,
        value: *mut *mut u8,
        len: *mut usize,
    ) -> u32;
    fn proxy_set_property(path: *const u8, path_len: usize, value: *const u8, len: usize) -> u32;
    fn proxy_get_header_map_pairs(map: u32, pairs: *mut *mut u8, len: *mut usize) -> u32;
    fn proxy_replace_header_map_value(
        map: u32,
        name: *const u8,
        name_len: usize,
        value: *const u8,
        len: usize,
    ) -> u32;
    fn proxy_get_shared_data(
        key: *const u8,
        key_len: usize,
        value: *mut *mut u8,
        len: *mut usize,
        cas: *mut u32,
    ) -> u32;
    fn proxy_set_shared_data(
        key: *const u8,
        key_len: usize,
        value: *const u8,
        len: usize,
        cas: u32,
    ) -> u32;
    fn proxy_send_local_response(
        status: u32,
        details: *const u8,
        details_len: usize,
        body: *const u8,
        body_len: usize,
        headers: *const u8,
        headers_len: usize,
        grpc_status: u32,
    ) -> u32;
}

#[link(wasm_import_module = "wasi_snapshot_preview1")]
unsafe extern "C" {
    fn random_get(buffer: *mut u8, len: usize) -> u32;
}

/// Takes ownership of the bytes that a call returns. `None` unless its status is OK.
fn returned(call: impl FnOnce(*mut *mut u8, *mut usize) -> u32) -> Option<Vec<u8>> {
    let (mut bytes, mut len) = (ptr::null_mut(), 0);
    if call(&mut bytes, &mut len) != OK {
        return None;
    }
    // SAFETY: the host had the exported `malloc` make exactly `len` bytes, and filled them.
    Some(if bytes.is_null() { Vec::new() } else { unsafe { Vec::from_raw_parts(bytes, len, len) } })
}

// SAFETY, for each call below: every pointer comes with its length from one live slice, or points
// to a local, and the host keeps none of them.

pub fn log(level: Level, message: &str) {
    let line = format!("levee: {message}");
    unsafe { proxy_log(level as u32, line.as_ptr(), line.len()) };
}

pub fn configuration(size: usize) -> Vec<u8> {
    returned(|value, len| unsafe {
        proxy_get_buffer_bytes(PLUGIN_CONFIGURATION, 0, size, value, len)
    })
    .unwrap_or_default()
}

/// For the current context's root. Zero stops its ticks.
pub fn set_tick_period(period: Span) {
    unsafe { proxy_set_tick_period_milliseconds(period.0 as u32) };
}

pub fn define_counter(name: &str) -> Option<u32> {
    let mut id = 0;
    (unsafe { proxy_define_metric(COUNTER, name.as_ptr(), name.len(), &mut id) } == OK)
        .then_some(id)
}

pub fn increment_counter(id: u32, by: u64) {
    unsafe { proxy_increment_metric(id, by.cast_signed()) };
}

pub fn now() -> Time {
    let mut nanoseconds = 0;
    unsafe { proxy_get_current_time_nanoseconds(&mut nanoseconds) };
    Time(nanoseconds / 1_000_000)
}

pub fn random<const N: usize>() -> Option<[u8; N]> {
    let mut bytes = [0; N];
    (unsafe { random_get(bytes.as_mut_ptr(), N) } == OK).then_some(bytes)
}

/// The parts of `path` are separated by NUL. An empty value counts as missing.
pub fn property(path: &[u8]) -> Option<Vec<u8>> {
    returned(|value, len| unsafe { proxy_get_property(path.as_ptr(), path.len(), value, len) })
        .filter(|value| !value.is_empty())
}

/// Shows in Envoy's access logs as the filter state `wasm.NAME`.
pub fn set_filter_state(name: &str, value: &str) {
    unsafe { proxy_set_property(name.as_ptr(), name.len(), value.as_ptr(), value.len()) };
}

/// For [`pairs::decode`].
pub fn request_headers() -> Vec<u8> {
    returned(|pairs, len| unsafe { proxy_get_header_map_pairs(REQUEST_HEADERS, pairs, len) })
        .unwrap_or_default()
}

pub fn set_response_header(name: &str, value: &str) {
    unsafe {
        proxy_replace_header_map_value(
            RESPONSE_HEADERS,
            name.as_ptr(),
            name.len(),
            value.as_ptr(),
            value.len(),
        )
    };
}

/// The host turns this into a gRPC answer if the request was gRPC.
#[inline(never)]
pub fn send(reply: &Reply) {
    let headers = pairs::encode(&reply.headers);
    unsafe {
        proxy_send_local_response(
            reply.status,
            reply.details.as_ptr(),
            reply.details.len(),
            reply.body.as_ptr(),
            reply.body.len(),
            headers.as_ptr(),
            headers.len(),
            reply.grpc_status,
        )
    };
}

pub struct Shared;

impl SharedData for Shared {
    fn get(&self, key: &[u8]) -> (Vec<u8>, Option<u32>) {
        let mut version = 0;
        let value = returned(|value, len| unsafe {
            proxy_get_shared_data(key.as_ptr(), key.len(), value, len, &mut version)
        });
        value.map_or((Vec::new(), None), |value| (value, Some(version)))
    }

    fn swap(&self, key: &[u8], value: &[u8], version: Option<u32>) -> bool {
        // Version 0 would overwrite a key that another worker has just made. Any other version
        // creates a missing key and fails on an existing one.
        let version = version.unwrap_or(u32::MAX);
        unsafe {
            proxy_set_shared_data(key.as_ptr(), key.len(), value.as_ptr(), value.len(), version)
                == OK
        }
    }
}
