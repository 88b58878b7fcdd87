//! Calls into the host. None of them panics, whatever the host answers.

use std::ptr;

use levee::adapter::MetricKind;
use levee::client::CallError;
use levee::local::SharedData;
use levee::response::Reply;
use levee::{Millis, Timestamp};

use crate::{pairs, traffic_server};

const OK: u32 = 0;
const BAD_ARGUMENT: u32 = 2;
const REQUEST_HEADERS: u32 = 0;
const RESPONSE_HEADERS: u32 = 2;
const RESPONSE_TRAILERS: u32 = 3;
const PLUGIN_CONFIGURATION: u32 = 7;
const CALL_RESPONSE_HEADERS: u32 = 6;
const CALL_RESPONSE_TRAILERS: u32 = 7;
const CALL_RESPONSE_BODY: u32 = 4;
const HTTP_REQUEST: u32 = 0;
const DOWNSTREAM: u32 = 2;

#[derive(Clone, Copy)]
pub enum LogLevel {
    Trace = 0,
    Debug = 1,
    Info = 2,
    Warn = 3,
    Error = 4,
    Critical = 5,
}

#[derive(Clone, Copy)]
pub enum Body {
    Request = 0,
    Response = 1,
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
    fn proxy_set_buffer_bytes(
        buffer: u32,
        start: usize,
        replaced: usize,
        value: *const u8,
        len: usize,
    ) -> u32;
    fn proxy_define_metric(kind: u32, name: *const u8, len: usize, id: *mut u32) -> u32;
    fn proxy_increment_metric(id: u32, by: i64) -> u32;
    fn proxy_record_metric(id: u32, value: u64) -> u32;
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
    fn proxy_get_header_map_value(
        map: u32,
        name: *const u8,
        name_len: usize,
        value: *mut *mut u8,
        len: *mut usize,
    ) -> u32;
    fn proxy_remove_header_map_value(map: u32, name: *const u8, name_len: usize) -> u32;
    fn proxy_set_effective_context(context: u32) -> u32;
    fn proxy_continue_stream(stream: u32) -> u32;
    fn proxy_close_stream(stream: u32) -> u32;
    fn proxy_done() -> u32;
    fn proxy_http_call(
        cluster: *const u8,
        cluster_len: usize,
        headers: *const u8,
        headers_len: usize,
        body: *const u8,
        body_len: usize,
        trailers: *const u8,
        trailers_len: usize,
        timeout: u32,
        token: *mut u32,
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
    fn environ_sizes_get(count: *mut usize, len: *mut usize) -> u32;
    fn environ_get(starts: *mut *mut u8, buffer: *mut u8) -> u32;
    fn random_get(buffer: *mut u8, len: usize) -> u32;
}

/// Takes ownership of the bytes that a call returns. `None` unless its status is OK.
fn returned(call: impl FnOnce(*mut *mut u8, *mut usize) -> u32) -> Option<Vec<u8>> {
    returned_or_status(call).ok()
}

fn returned_or_status(call: impl FnOnce(*mut *mut u8, *mut usize) -> u32) -> Result<Vec<u8>, u32> {
    let (mut bytes, mut len) = (ptr::null_mut(), 0);
    match call(&mut bytes, &mut len) {
        OK if bytes.is_null() => Ok(Vec::new()),
        // SAFETY: the host had the exported `malloc` make exactly `len` bytes, and filled them.
        OK => Ok(unsafe { Vec::from_raw_parts(bytes, len, len) }),
        status => Err(status),
    }
}

// SAFETY, for each call below: every pointer comes with its length from one live slice, or points
// to a local, and the host keeps none of them.

pub fn log(level: LogLevel, message: &str) {
    let line = format!("levee: {message}");
    unsafe { proxy_log(level as u32, line.as_ptr(), line.len()) };
}

pub fn configuration(size: usize) -> Vec<u8> {
    buffer(PLUGIN_CONFIGURATION, size)
}

/// The piece of a body that the running callback is for.
pub fn chunk(body: Body, size: usize) -> Vec<u8> {
    buffer(body as u32, size)
}

/// `size` is that of the piece that is replaced.
pub fn replace_chunk(body: Body, size: usize, bytes: &[u8]) {
    unsafe { proxy_set_buffer_bytes(body as u32, 0, size, bytes.as_ptr(), bytes.len()) };
}

fn buffer(which: u32, size: usize) -> Vec<u8> {
    returned(|value, len| unsafe { proxy_get_buffer_bytes(which, 0, size, value, len) })
        .unwrap_or_default()
}

/// For the current context's root. Zero stops its ticks.
pub fn set_tick_period(period: Millis) {
    // Traffic Server takes zero for no pause at all, and any change only after the next tick.
    let period = if traffic_server::is_host() { levee::time::TICK } else { period };
    unsafe { proxy_set_tick_period_milliseconds(period.0 as u32) };
}

pub fn define_metric(kind: MetricKind, name: &str) -> Option<u32> {
    let kind = match kind {
        MetricKind::Counter => 0,
        MetricKind::Gauge => 1,
        MetricKind::Histogram => 2,
    };
    // Traffic Server reads on to a NUL, whatever the length.
    let (terminated, mut id) = (format!("{name}\0"), 0);
    (unsafe { proxy_define_metric(kind, terminated.as_ptr(), name.len(), &mut id) } == OK)
        .then_some(id)
}

pub fn increment_counter(id: u32, by: u64) {
    unsafe { proxy_increment_metric(id, by.cast_signed()) };
}

pub fn record_metric(id: u32, value: u64) {
    unsafe { proxy_record_metric(id, value) };
}

pub fn now() -> Timestamp {
    let mut nanoseconds = 0;
    unsafe { proxy_get_current_time_nanoseconds(&mut nanoseconds) };
    Timestamp(nanoseconds / 1_000_000)
}

pub fn random<const N: usize>() -> Option<[u8; N]> {
    let mut bytes = [0; N];
    (unsafe { random_get(bytes.as_mut_ptr(), N) } == OK).then_some(bytes)
}

/// A variable of the VM's environment.
pub fn variable(name: &str) -> Option<String> {
    let (mut count, mut len) = (0, 0);
    unsafe { environ_sizes_get(&mut count, &mut len) };
    let (mut starts, mut buffer) = (vec![ptr::null_mut(); count], vec![0; len]);
    unsafe { environ_get(starts.as_mut_ptr(), buffer.as_mut_ptr()) };
    let value = buffer
        .split(|&byte| byte == 0)
        .find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
    String::from_utf8(value?.into()).ok()
}

/// The parts of `path` are separated by NUL. An empty value counts as missing.
pub fn property(path: &[u8]) -> Option<Vec<u8>> {
    property_or_status(path).ok().filter(|value| !value.is_empty())
}

pub fn property_or_status(path: &[u8]) -> Result<Vec<u8>, u32> {
    returned_or_status(|value, len| unsafe {
        proxy_get_property(path.as_ptr(), path.len(), value, len)
    })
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

pub fn set_request_header(name: &str, value: &str) {
    set_header(REQUEST_HEADERS, name, value);
}

pub fn remove_request_header(name: &str) {
    remove_header(REQUEST_HEADERS, name);
}

pub fn response_status() -> Option<u16> {
    number(RESPONSE_HEADERS, ":status")
}

pub fn response_header(name: &str) -> Option<Vec<u8>> {
    header(RESPONSE_HEADERS, name)
}

pub fn take_response_header(name: &str) -> Option<Vec<u8>> {
    take_header(RESPONSE_HEADERS, name)
}

pub fn response_trailer(name: &str) -> Option<Vec<u8>> {
    header(RESPONSE_TRAILERS, name)
}

pub fn take_response_trailer(name: &str) -> Option<Vec<u8>> {
    take_header(RESPONSE_TRAILERS, name)
}

pub fn set_response_header(name: &str, value: &str) {
    set_header(RESPONSE_HEADERS, name, value);
}

fn set_header(map: u32, name: &str, value: &str) {
    unsafe {
        proxy_replace_header_map_value(map, name.as_ptr(), name.len(), value.as_ptr(), value.len())
    };
}

fn take_header(map: u32, name: &str) -> Option<Vec<u8>> {
    header(map, name).inspect(|_| remove_header(map, name))
}

fn remove_header(map: u32, name: &str) {
    unsafe { proxy_remove_header_map_value(map, name.as_ptr(), name.len()) };
}

fn number(map: u32, name: &str) -> Option<u16> {
    str::from_utf8(&header(map, name)?).ok()?.parse().ok()
}

fn header(map: u32, name: &str) -> Option<Vec<u8>> {
    returned(|value, len| unsafe {
        proxy_get_header_map_value(map, name.as_ptr(), name.len(), value, len)
    })
}

/// Makes later calls act on this context, until the module returns.
pub fn act_on(context: u32) -> bool {
    unsafe { proxy_set_effective_context(context) == OK }
}

pub fn resume_request() {
    unsafe { proxy_continue_stream(HTTP_REQUEST) };
}

/// Adds bytes to a body that is on hold with nothing in its buffer, and resumes it.
pub fn resume_with(body: Body, bytes: &[u8]) {
    replace_chunk(body, 0, bytes);
    unsafe { proxy_continue_stream(body as u32) };
}

pub fn reset_stream() {
    unsafe { proxy_close_stream(HTTP_REQUEST) };
}

pub fn close_connection() {
    unsafe { proxy_close_stream(DOWNSTREAM) };
}

/// Lets the host delete a root whose end was put off.
pub fn finish_root() {
    unsafe { proxy_done() };
}

/// Starts an HTTP call, and returns the token that its answer will come with.
pub fn call(cluster: &str, headers: &[u8], body: &[u8], timeout: Millis) -> Result<u32, CallError> {
    let (no_trailers, mut token) = ([0; 4], 0);
    let status = unsafe {
        proxy_http_call(
            cluster.as_ptr(),
            cluster.len(),
            headers.as_ptr(),
            headers.len(),
            body.as_ptr(),
            body.len(),
            no_trailers.as_ptr(),
            no_trailers.len(),
            timeout.0 as u32,
            &mut token,
        )
    };
    match status {
        OK => Ok(token),
        BAD_ARGUMENT => Err(CallError::NoCluster),
        _ => Err(CallError::Unreachable),
    }
}

pub fn call_status() -> Option<u16> {
    number(CALL_RESPONSE_HEADERS, ":status")
}

/// An answer with no message has it among its headers.
pub fn call_grpc_status() -> Option<u16> {
    [CALL_RESPONSE_HEADERS, CALL_RESPONSE_TRAILERS]
        .into_iter()
        .find_map(|map| number(map, "grpc-status"))
}

pub fn call_body(size: usize) -> Vec<u8> {
    buffer(CALL_RESPONSE_BODY, size)
}

/// The host turns this into a gRPC answer if the request was gRPC.
pub fn send(stream: u32, reply: &Reply) {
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
            reply.grpc_status.into(),
        )
    };
    if traffic_server::is_host() {
        traffic_server::keep_reply(stream, headers);
    }
}

#[derive(Clone)]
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
