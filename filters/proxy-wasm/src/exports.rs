//! The callbacks that the host makes, as in version 0.2.1 of the proxy-wasm ABI.
//!
//! The SDK would export every callback, and the host pays for each one on each request. It also
//! panics on much that hosts really do. So the few that Levee needs are exported here directly.

use std::cell::RefCell;

use levee::worker::Event;

use crate::host::Body;
use crate::plugins::Plugins;
use crate::request::HostStream;
use crate::root::Flow;
use crate::{host, logger};

const CONTINUE: u32 = 0;
const PAUSE: u32 = 1;
/// For a body. When its buffer is full, the host then stops reading, where [`PAUSE`] would have it answer 413.
const PAUSE_AND_WATERMARK: u32 = 2;

thread_local! {
    static PLUGINS: RefCell<Plugins> = const { RefCell::new(Plugins::new()) };
}

/// Hosts queue whatever would call back in until the module has returned, so this never fails.
fn with<T>(act: impl FnOnce(&mut Plugins) -> T) -> Option<T> {
    PLUGINS.with(|plugins| Some(act(&mut *plugins.try_borrow_mut().ok()?)))
}

#[unsafe(no_mangle)]
extern "C" fn proxy_abi_version_0_2_1() {}

#[unsafe(no_mangle)]
extern "C" fn _initialize() {
    logger::install();
}

/// Room for a value that the host returns. [`host`] takes it back as a `Vec` of that capacity.
#[unsafe(no_mangle)]
extern "C" fn malloc(size: usize) -> *mut u8 {
    Box::into_raw(Box::<[u8]>::new_uninit_slice(size)).cast()
}

#[unsafe(no_mangle)]
extern "C" fn proxy_on_context_create(context: u32, root: u32) {
    if root != 0 {
        with(|plugins| plugins.open_stream(context, root));
    }
}

/// ngx_wasm_module loads no module without it.
#[unsafe(no_mangle)]
extern "C" fn proxy_on_vm_start(_root: u32, _size: usize) -> bool {
    true
}

#[unsafe(no_mangle)]
extern "C" fn proxy_on_configure(root: u32, size: usize) -> bool {
    with(|plugins| plugins.configure(root, &host::configuration(size))).unwrap_or(false)
}

#[unsafe(no_mangle)]
extern "C" fn proxy_on_tick(root: u32) {
    with(|plugins| plugins.tick(root));
}

#[unsafe(no_mangle)]
extern "C" fn proxy_on_request_headers(stream: u32, _count: usize, is_end: u32) -> u32 {
    match with(|plugins| plugins.on_request(stream, is_end != 0)) {
        Some(false) => PAUSE,
        _ => CONTINUE,
    }
}

#[unsafe(no_mangle)]
extern "C" fn proxy_on_request_body(stream: u32, size: usize, is_end: u32) -> u32 {
    let chunk = HostStream::at_chunk(Body::Request, size, is_end != 0);
    match with(|plugins| plugins.on_upload(stream, Event::RequestBody, &chunk)) {
        Some(Flow::Pause) => PAUSE_AND_WATERMARK,
        Some(Flow::Hold) => PAUSE,
        _ => CONTINUE,
    }
}

/// Without it, trailers would take a body that is held along to the origin.
#[unsafe(no_mangle)]
extern "C" fn proxy_on_request_trailers(stream: u32, _count: usize) -> u32 {
    let trailers = HostStream::at_headers(true);
    match with(|plugins| plugins.on_upload(stream, Event::RequestTrailers, &trailers)) {
        Some(Flow::Pause) => PAUSE,
        _ => CONTINUE,
    }
}

#[unsafe(no_mangle)]
extern "C" fn proxy_on_response_headers(stream: u32, _count: usize, is_end: u32) -> u32 {
    let headers = HostStream::at_headers(is_end != 0);
    match with(|plugins| plugins.on_response(stream, Event::ResponseHeaders, &headers)) {
        Some(Flow::Pause) => PAUSE,
        _ => CONTINUE,
    }
}

#[unsafe(no_mangle)]
extern "C" fn proxy_on_response_body(stream: u32, size: usize, is_end: u32) -> u32 {
    let chunk = HostStream::at_chunk(Body::Response, size, is_end != 0);
    match with(|plugins| plugins.on_response(stream, Event::ResponseBody, &chunk)) {
        Some(Flow::Hold) => PAUSE,
        _ => CONTINUE,
    }
}

/// Comes only for a response that has trailers.
#[unsafe(no_mangle)]
extern "C" fn proxy_on_response_trailers(stream: u32, _count: usize) -> u32 {
    with(|plugins| {
        plugins.on_response(stream, Event::ResponseTrailers, &HostStream::at_headers(true))
    });
    CONTINUE
}

/// For a network filter. Closing here comes before any TLS handshake.
#[unsafe(no_mangle)]
extern "C" fn proxy_on_new_connection(connection: u32) -> u32 {
    match with(|plugins| plugins.on_connection(connection)) {
        Some(false) => PAUSE,
        _ => CONTINUE,
    }
}

/// Comes on the root context, whichever context made the call.
#[unsafe(no_mangle)]
extern "C" fn proxy_on_http_call_response(
    root: u32,
    token: u32,
    headers: usize,
    body_size: usize,
    _trailers: usize,
) {
    with(|plugins| plugins.on_call_end(root, token, headers > 0, body_size));
}

/// This is Levee's own, for a host that pays for each body that it shows. docs/hosts.md lists the bits.
#[unsafe(no_mangle)]
extern "C" fn levee_interest(stream: u32) -> u32 {
    let interest = with(|plugins| plugins.interest(stream)).unwrap_or_default();
    u32::from(interest.awaits_body)
        | u32::from(interest.watches_bodies) << 1
        | u32::from(interest.holds_permit) << 2
        | u32::from(interest.watches_socket) << 3
        | u32::from(interest.reads_frames) << 4
}

/// Comes once for every context, however it ends.
#[unsafe(no_mangle)]
extern "C" fn proxy_on_done(context: u32) -> bool {
    with(|plugins| plugins.close(context)).unwrap_or(true)
}
