//! Envoy's ABI for dynamic modules, as of 1.40. This is the only file with `unsafe` in it.
//!
//! Three rules make it sound. A pointer to one of Envoy's objects lives in a handle that is cleared when
//! Envoy says that the object is gone. Bytes that Envoy lends are copied before the next call into it.
//! No panic leaves a hook.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_void};
use std::marker::PhantomData;
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use levee::adapter::{Headers, MetricHost, MetricKind};
use levee::client::{Call, CallError};
use levee::worker::Event;

use crate::connections::{Connection, ConnectionFilter};
use crate::faults::guarded;
use crate::http::{Flow, HttpStream};
use crate::plugin::Plugin;
use crate::{calls, faults};

type Ptr = *mut c_void;

/// Bytes that one side lends to the other.
#[repr(C)]
#[derive(Clone, Copy)]
struct Bytes(*const u8, usize);

type Header = [Bytes; 2];
const EMPTY: Bytes = Bytes(null(), 0);

fn lend(bytes: &(impl AsRef<[u8]> + ?Sized)) -> Bytes {
    Bytes(bytes.as_ref().as_ptr(), bytes.as_ref().len())
}

/// The result must not outlive the running hook, or the next call into Envoy.
fn borrowed<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: Envoy gives a length with each pointer, and may give null for an empty list.
    if start.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
}

impl Bytes {
    fn get<'a>(self) -> &'a [u8] {
        borrowed(self.0, self.1)
    }
}

/// Callbacks are looked up by name, so that an older Envoy gets a message and not a crash.
macro_rules! callbacks {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        struct Callbacks { $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)* }

        fn find_callbacks() -> Result<Callbacks, &'static str> {
            // SAFETY: each type is the one that Envoy's abi.h declares for that name.
            Ok(Callbacks { $($name: unsafe {
                std::mem::transmute::<Ptr, unsafe extern "C" fn($($argument),*) $(-> $result)?>(
                    symbol(stringify!($name))?,
                )
            },)* })
        }
    };
}

callbacks! {
    log_v2(Level, Bytes, Bytes, u32);
    get_concurrency() -> u32;
    http_filter_get_worker_index(Ptr) -> u32;
    http_get_header(Ptr, HeaderMap, Bytes, *mut Bytes, usize, *mut usize) -> bool;
    http_get_headers_size(Ptr, HeaderMap) -> usize;
    http_get_headers(Ptr, HeaderMap, *mut Header) -> bool;
    http_set_header(Ptr, HeaderMap, Bytes, Bytes) -> bool;
    http_get_body_size(Ptr, Body) -> usize;
    http_get_body_chunks_size(Ptr, Body) -> usize;
    http_get_body_chunks(Ptr, Body, *mut Bytes) -> bool;
    http_append_body(Ptr, Body, Bytes) -> bool;
    http_drain_body(Ptr, Body, usize) -> bool;
    http_send_response(Ptr, u32, *const Header, usize, Bytes, Bytes);
    http_filter_continue_decoding(Ptr);
    http_filter_continue_encoding(Ptr);
    http_filter_reset_stream(Ptr, u32, Bytes);
    http_filter_get_attribute_string(Ptr, Attribute, *mut Bytes) -> bool;
    http_get_filter_state_bytes(Ptr, Bytes, *mut Bytes) -> bool;
    http_set_filter_state_bytes(Ptr, Bytes, Bytes) -> bool;
    http_has_filter_state(Ptr, Bytes) -> bool;
    http_get_metadata_keys_count(Ptr, u32, Bytes) -> usize;
    http_filter_scheduler_new(Ptr) -> Ptr;
    http_filter_scheduler_commit(Ptr, u64);
    http_filter_scheduler_delete(Ptr);
    http_filter_config_scheduler_new(Ptr) -> Ptr;
    http_filter_config_scheduler_commit(Ptr, u64);
    http_filter_config_scheduler_delete(Ptr);
    http_filter_config_start_http_stream(Ptr, *mut u64, Bytes, *const Header, usize, Bytes, bool, u64) -> u32;
    http_filter_config_reset_http_stream(Ptr, u64);
    http_filter_config_define_counter(Ptr, Bytes, *const Bytes, usize, *mut usize) -> u32;
    http_filter_config_define_gauge(Ptr, Bytes, *const Bytes, usize, *mut usize) -> u32;
    http_filter_config_define_histogram(Ptr, Bytes, *const Bytes, usize, *mut usize) -> u32;
    http_filter_config_increment_counter(Ptr, usize, *const Bytes, usize, u64) -> u32;
    http_filter_config_set_gauge(Ptr, usize, *const Bytes, usize, u64) -> u32;
    http_filter_config_record_histogram_value(Ptr, usize, *const Bytes, usize, u64) -> u32;
    listener_filter_get_worker_index(Ptr) -> u32;
    listener_filter_get_remote_address(Ptr, *mut Bytes, *mut u32) -> bool;
    listener_filter_close_socket(Ptr, Bytes);
    network_filter_get_worker_index(Ptr) -> u32;
    network_filter_get_remote_address(Ptr, *mut Bytes, *mut u32) -> bool;
    network_filter_close(Ptr, u32);
}

static CALLBACKS: OnceLock<Callbacks> = OnceLock::new();

fn symbol(name: &'static str) -> Result<Ptr, &'static str> {
    let whole = CString::new(format!("envoy_dynamic_module_callback_{name}")).map_err(|_| name)?;
    // SAFETY: the name ends in a NUL.
    let found = unsafe { libc::dlsym(libc::RTLD_DEFAULT, whole.as_ptr()) };
    if found.is_null() { Err(name) } else { Ok(found) }
}

/// Calls Envoy. With a pointer before the `=>`, it does nothing if that has been cleared.
macro_rules! call {
    ($object:expr => $name:ident($($argument:expr),*)) => {
        if $object.is_null() { Default::default() } else { call!($name($object $(, $argument)*)) }
    };
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: see the rules at the top of this file.
        CALLBACKS.get().map(|envoy| unsafe { (envoy.$name)($($argument),*) }).unwrap_or_default()
    };
}

#[repr(u32)]
#[derive(Clone, Copy)]
pub enum Level {
    Warn = 3,
    Error = 4,
    Critical = 5,
}

#[repr(u32)]
#[derive(Clone, Copy)]
pub enum HeaderMap {
    Request = 0,
    Response = 2,
    ResponseTrailers = 3,
}

#[repr(u32)]
#[derive(Clone, Copy)]
pub enum Body {
    RequestChunk = 0,
    HeldRequest = 1,
    ResponseChunk = 2,
    HeldResponse = 3,
}

#[repr(u32)]
#[derive(Clone, Copy)]
pub enum Attribute {
    ResponseDetails = 16,
    SourceAddress = 24,
    DestinationAddress = 26,
    ServerName = 30,
    PeerSubject = 33,
    PeerDnsName = 35,
    PeerUri = 37,
    PeerDigest = 38,
}

pub fn log(level: Level, message: &str) {
    let line = format!("levee: {message}");
    call!(log_v2(level, lend(&line), lend("levee"), 0));
}

pub const HUGE_PAGE: usize = 2 << 20;

/// Fills one huge page, which is never freed.
pub fn fill_huge_page<T>(make: impl Fn() -> T) -> &'static [T] {
    #[repr(align(2097152))]
    struct Page(#[allow(dead_code)] [u8; HUGE_PAGE]);
    let start = Box::leak(Box::<Page>::new_uninit()).as_mut_ptr().cast::<T>();
    let count = HUGE_PAGE / size_of::<T>();
    // SAFETY: the page is ours alone, is aligned for any type, and has room for that many.
    unsafe {
        #[cfg(target_os = "linux")]
        libc::madvise(start.cast(), HUGE_PAGE, libc::MADV_HUGEPAGE);
        (0..count).for_each(|position| start.add(position).write(make()));
        std::slice::from_raw_parts(start, count)
    }
}

fn returned(get: impl FnOnce(*mut Bytes) -> bool) -> Option<Vec<u8>> {
    let mut value = EMPTY;
    get(&mut value).then(|| value.get().into())
}

fn lend_all(headers: &[(&str, impl AsRef<[u8]>)]) -> Vec<Header> {
    headers.iter().map(|(name, value)| [lend(name), lend(value)]).collect()
}

/// One request's filter in Envoy. It stays on its thread, and does nothing once the stream is complete.
pub struct Filter(Cell<Ptr>);

impl Filter {
    pub fn worker(&self) -> usize {
        let index: u32 = call!(self.0.get() => http_filter_get_worker_index());
        index as usize
    }

    pub fn attribute(&self, which: Attribute) -> Option<Vec<u8>> {
        returned(|value| call!(self.0.get() => http_filter_get_attribute_string(which, value)))
    }

    pub fn header(&self, map: HeaderMap, name: &str) -> Option<Vec<u8>> {
        returned(
            |value| call!(self.0.get() => http_get_header(map, lend(name), value, 0, null_mut())),
        )
    }

    pub fn request_headers(&self) -> Headers {
        let count = call!(self.0.get() => http_get_headers_size(HeaderMap::Request));
        let mut all = vec![[EMPTY; 2]; count];
        let _: bool = call!(self.0.get() => http_get_headers(HeaderMap::Request, all.as_mut_ptr()));
        Headers::copy_of(all.iter().map(|header| header.map(Bytes::get)))
    }

    /// An empty value removes the header.
    pub fn set_header(&self, map: HeaderMap, name: &str, value: &str) -> bool {
        call!(self.0.get() => http_set_header(map, lend(name), lend(value)))
    }

    pub fn body_size(&self, body: Body) -> usize {
        call!(self.0.get() => http_get_body_size(body))
    }

    pub fn body(&self, body: Body) -> Vec<u8> {
        let mut pieces = vec![EMPTY; call!(self.0.get() => http_get_body_chunks_size(body))];
        let _: bool = call!(self.0.get() => http_get_body_chunks(body, pieces.as_mut_ptr()));
        pieces.iter().map(|piece| piece.get()).collect::<Vec<_>>().concat()
    }

    pub fn clear_body(&self, body: Body) -> bool {
        call!(self.0.get() => http_drain_body(body, usize::MAX))
    }

    pub fn append_to_body(&self, body: Body, bytes: &[u8]) -> bool {
        call!(self.0.get() => http_append_body(body, lend(bytes)))
    }

    pub fn state(&self, key: &str) -> Option<Vec<u8>> {
        returned(|value| call!(self.0.get() => http_get_filter_state_bytes(lend(key), value)))
    }

    pub fn has_state(&self, key: &str) -> bool {
        call!(self.0.get() => http_has_filter_state(lend(key)))
    }

    pub fn set_state(&self, key: &str, value: &str) -> bool {
        call!(self.0.get() => http_set_filter_state_bytes(lend(key), lend(value)))
    }

    pub fn has_metadata(&self, filter: &str) -> bool {
        let keys: usize = call!(self.0.get() => http_get_metadata_keys_count(0, lend(filter)));
        keys > 0
    }

    // Envoy can run hooks inside each of the next four, so no lock may be held.

    pub fn respond(&self, status: u32, headers: &[(&str, String)], body: &str, details: &str) {
        let (all, body, details) = (lend_all(headers), lend(body), lend(details));
        call!(self.0.get() => http_send_response(status, all.as_ptr(), all.len(), body, details))
    }

    pub fn resume_request(&self) {
        call!(self.0.get() => http_filter_continue_decoding())
    }

    pub fn resume_response(&self) {
        call!(self.0.get() => http_filter_continue_encoding())
    }

    pub fn reset(&self) {
        call!(self.0.get() => http_filter_reset_stream(0, EMPTY))
    }

    pub fn waker(&self) -> Waker {
        Waker(Shared(call!(self.0.get() => http_filter_scheduler_new())))
    }
}

/// A pointer to something of Envoy's that any thread may use.
#[derive(Default)]
struct Shared(Ptr);
// SAFETY: it is a scheduler, which exists to be used from other threads, or a config. Calls on a config
// that need the main thread take a `MainThread`.
unsafe impl Send for Shared {}
unsafe impl Sync for Shared {}

/// Has Envoy call [`HttpStream::on_wake`] on the request's own thread. Drop it before the stream is
/// destroyed, or a waking thread could hold the last reference to Envoy's filter.
#[derive(Default)]
pub struct Waker(Shared);

impl Waker {
    pub fn wake(&self) {
        call!(self.0.0 => http_filter_scheduler_commit(0))
    }
}

impl Drop for Waker {
    fn drop(&mut self) {
        call!(self.0.0 => http_filter_scheduler_delete())
    }
}

/// Proof that the code runs on Envoy's main thread.
#[derive(Clone, Copy)]
pub struct MainThread(PhantomData<Ptr>);
const MAIN: MainThread = MainThread(PhantomData);

impl MainThread {
    pub fn workers(self) -> usize {
        let workers: u32 = call!(get_concurrency());
        workers as usize
    }
}

/// One HTTP filter's config in Envoy. It does nothing once Envoy has destroyed that.
pub struct FilterConfig {
    config: RwLock<Shared>,
    scheduler: Shared,
}

impl FilterConfig {
    /// Envoy can call back into the module inside `act`, so a thread may come here while it holds the lock.
    /// It must not then wait behind a thread that is clearing the config, so that config counts as gone.
    fn with<T>(&self, act: impl FnOnce(Ptr) -> T) -> T {
        let config = self.config.try_read();
        act(config.as_ref().map_or(null_mut(), |config| config.0))
    }

    fn clear(&self) {
        self.config.write().unwrap_or_else(PoisonError::into_inner).0 = null_mut();
    }

    /// Has Envoy call [`calls::start_waiting`]. It can destroy the config inside this, so no lock may be held.
    pub fn wake_main_thread(&self) {
        call!(self.scheduler.0 => http_filter_config_scheduler_commit(0))
    }

    /// Returns Envoy's number for the call.
    pub fn start_call(
        &self,
        _: MainThread,
        cluster: &str,
        headers: &[(&str, &str)],
        call: &Call,
    ) -> Result<u64, CallError> {
        let (mut number, all, body) = (0, lend_all(headers), lend(&call.body));
        let result: u32 = self.with(|config| {
            call!(config => http_filter_config_start_http_stream(
                &mut number, lend(cluster), all.as_ptr(), all.len(), body, true, call.timeout.0
            ))
        });
        match result {
            0 if number > 0 => Ok(number),
            2 => Err(CallError::NoCluster),
            _ => Err(CallError::Unreachable),
        }
    }

    pub fn cancel_call(&self, _: MainThread, number: u64) {
        self.with(|config| call!(config => http_filter_config_reset_http_stream(number)))
    }
}

impl Drop for FilterConfig {
    fn drop(&mut self) {
        call!(self.scheduler.0 => http_filter_config_scheduler_delete())
    }
}

#[derive(Clone)]
pub struct ConfigMetrics(pub Arc<FilterConfig>);

thread_local! {
    static IS_MAIN_THREAD: Cell<bool> = const { Cell::new(false) };
}

impl MetricHost for ConfigMetrics {
    fn define(&self, kind: MetricKind, name: &str) -> Option<usize> {
        let (mut id, name) = (usize::MAX, lend(name));
        let _: u32 = self.0.with(|own| match kind {
            MetricKind::Counter => {
                call!(own => http_filter_config_define_counter(name, null(), 0, &mut id))
            }
            MetricKind::Gauge => {
                call!(own => http_filter_config_define_gauge(name, null(), 0, &mut id))
            }
            MetricKind::Histogram => {
                call!(own => http_filter_config_define_histogram(name, null(), 0, &mut id))
            }
        });
        (id != usize::MAX).then_some(id)
    }

    fn record(&self, kind: MetricKind, id: usize, value: u64) {
        let _: u32 = self.0.with(|own| match kind {
            MetricKind::Counter => {
                call!(own => http_filter_config_increment_counter(id, null(), 0, value))
            }
            MetricKind::Gauge => call!(own => http_filter_config_set_gauge(id, null(), 0, value)),
            // On a thread that is not Envoy's, a histogram would crash it.
            MetricKind::Histogram if !IS_MAIN_THREAD.get() => 0,
            MetricKind::Histogram => {
                call!(own => http_filter_config_record_histogram_value(id, null(), 0, value))
            }
        });
    }
}

/// Exports Envoy's hooks. One that panics returns its type's default, which is null or "continue".
macro_rules! hooks {
    ($($name:ident($($argument:tt: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[unsafe(export_name = concat!("envoy_dynamic_module_on_", stringify!($name)))]
        extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            guarded(|| $body).unwrap_or_default()
        }
    )*};
}

fn give<T>(own: T) -> Ptr {
    Box::into_raw(Box::new(own)).cast()
}

/// Uses what [`give`] has handed to Envoy. That is null if the hook which should have made it has panicked.
fn with<T, R: Default>(own: Ptr, act: impl FnOnce(&T) -> R) -> R {
    // SAFETY: each hook names the type that its `new` hook made, and Envoy destroys it only afterwards.
    unsafe { own.cast::<T>().as_ref() }.map(act).unwrap_or_default()
}

fn take<T>(own: Ptr) -> Option<Box<T>> {
    // SAFETY: Envoy calls a `destroy` hook once, and no hook after it.
    (!own.is_null()).then(|| unsafe { Box::from_raw(own.cast()) })
}

/// A stream is counted by reference, so that it outlives a hook in which Envoy destroys it.
fn with_stream<R: Default>(own: Ptr, act: impl FnOnce(&HttpStream) -> R) -> R {
    if own.is_null() {
        return R::default();
    }
    // SAFETY: it came from `Rc::into_raw`, and Envoy holds that reference until `http_filter_destroy`.
    let stream = unsafe {
        Rc::increment_strong_count(own.cast::<HttpStream>());
        Rc::from_raw(own.cast::<HttpStream>())
    };
    act(&stream)
}

/// Envoy's status for headers and trailers is 1 to pause.
fn on_headers(own: Ptr, event: Event, is_end: bool) -> u32 {
    with_stream(own, |stream| u32::from(stream.on_event(event, is_end) != Flow::Continue))
}

/// With status 2 Envoy stops reading when its buffer is full, where with 1 it would answer 413.
fn on_chunk(own: Ptr, event: Event, is_end: bool) -> u32 {
    with_stream(own, |stream| match stream.on_event(event, is_end) {
        Flow::Continue => 0,
        Flow::Hold => 1,
        Flow::Pause => 2,
    })
}

fn end_stream(stream: &HttpStream) {
    guarded(|| stream.on_complete());
    stream.filter().0.set(null_mut());
}

fn peer(get: impl FnOnce(*mut Bytes, *mut u32) -> bool) -> Vec<u8> {
    returned(|address| get(address, &mut 0)).unwrap_or_default()
}

/// The hook keeps a reference of its own, because ending a call can end the config.
fn calls_of(own: Ptr, act: impl FnOnce(&Arc<FilterConfig>)) {
    with(own, |(_, config): &OwnConfig| Some(Arc::clone(config))).as_ref().map(act);
}

fn call_headers(own: Ptr, number: u64, headers: &[Header]) {
    let headers = headers.iter().map(|header| header.map(Bytes::get));
    calls_of(own, |config| calls::take_headers(config, number, headers));
}

/// The filter that only carries calls has no plugin.
type OwnConfig = (Option<Arc<Plugin>>, Arc<FilterConfig>);

hooks! {
    program_init() -> *const c_char {
        IS_MAIN_THREAD.set(true);
        match find_callbacks() {
            Ok(found) => drop(CALLBACKS.set(found)),
            Err(missing) => {
                faults::explain_old_envoy(missing);
                return null();
            }
        }
        faults::log_panics();
        c"v0.2.0".as_ptr()
    }

    http_filter_config_new(envoy: Ptr, name: Bytes, file: Bytes) -> Ptr {
        let (name, file) = (name.get().to_vec(), file.get().to_vec());
        let scheduler = Shared(call!(envoy => http_filter_config_scheduler_new()));
        let config = Arc::new(FilterConfig { config: RwLock::new(Shared(envoy)), scheduler });
        if name == calls::CALLS_FILTER.as_bytes() && file.is_empty() {
            calls::add_config(calls::Carrier::CallsFilter, &config);
            return give::<OwnConfig>((None, config));
        }
        let Some(plugin) = guarded(|| Plugin::start(MAIN, &config, name, file)).flatten() else {
            config.clear();
            return null_mut();
        };
        give::<OwnConfig>((Some(plugin), config))
    }
    http_filter_config_destroy(own: Ptr) {
        with(own, |(plugin, config): &OwnConfig| {
            guarded(|| plugin.iter().for_each(Plugin::retire));
            guarded(|| calls::remove_config(IS_MAIN_THREAD.get().then_some(MAIN), config));
            config.clear();
        });
        drop(take::<OwnConfig>(own))
    }
    http_filter_config_scheduled(_: Ptr, own: Ptr, _: u64) {
        calls_of(own, |config| calls::start_waiting(MAIN, config))
    }
    http_filter_config_http_stream_headers(_: Ptr, own: Ptr, number: u64, headers: *const Header, count: usize, _: bool) {
        call_headers(own, number, borrowed(headers, count))
    }
    http_filter_config_http_stream_trailers(_: Ptr, own: Ptr, number: u64, headers: *const Header, count: usize) {
        call_headers(own, number, borrowed(headers, count))
    }
    http_filter_config_http_stream_data(_: Ptr, own: Ptr, number: u64, pieces: *const Bytes, count: usize, _: bool) {
        calls_of(own, |config| calls::take_data(config, number, borrowed(pieces, count).iter().map(|piece| piece.get())))
    }
    http_filter_config_http_stream_complete(_: Ptr, own: Ptr, number: u64) {
        calls_of(own, |config| calls::end(config, number, true))
    }
    http_filter_config_http_stream_reset(_: Ptr, own: Ptr, number: u64, _: u32) {
        calls_of(own, |config| calls::end(config, number, false))
    }

    http_filter_new(config: Ptr, envoy: Ptr) -> Ptr {
        with(config, |(plugin, _): &OwnConfig| {
            let stream = HttpStream::new(plugin.as_deref(), Filter(Cell::new(envoy)));
            Rc::into_raw(Rc::new(stream)).cast_mut().cast()
        })
    }
    http_filter_request_headers(_: Ptr, own: Ptr, is_end: bool) -> u32 { on_headers(own, Event::RequestHeaders, is_end) }
    http_filter_request_body(_: Ptr, own: Ptr, is_end: bool) -> u32 { on_chunk(own, Event::RequestBody, is_end) }
    http_filter_request_trailers(_: Ptr, own: Ptr) -> u32 { on_headers(own, Event::RequestTrailers, true) }
    http_filter_response_headers(_: Ptr, own: Ptr, is_end: bool) -> u32 { on_headers(own, Event::ResponseHeaders, is_end) }
    http_filter_response_body(_: Ptr, own: Ptr, is_end: bool) -> u32 { on_chunk(own, Event::ResponseBody, is_end) }
    http_filter_response_trailers(_: Ptr, own: Ptr) -> u32 { on_headers(own, Event::ResponseTrailers, true) }
    http_filter_scheduled(_: Ptr, own: Ptr, _: u64) { with_stream(own, HttpStream::on_wake) }
    http_filter_stream_complete(_: Ptr, own: Ptr) { with_stream(own, end_stream) }
    http_filter_destroy(own: Ptr) {
        with_stream(own, |stream| {
            end_stream(stream);
            // SAFETY: this gives up the reference that Envoy has held.
            unsafe { Rc::decrement_strong_count(own.cast::<HttpStream>()) }
        })
    }

    listener_filter_config_new(_: Ptr, name: Bytes, _: Bytes) -> Ptr { give(ConnectionFilter::in_listener(name.get())) }
    listener_filter_config_destroy(own: Ptr) { drop(take::<ConnectionFilter>(own)) }
    // Envoy keeps a config for as long as it has filters, so these need no state of their own.
    listener_filter_new(config: Ptr, _: Ptr) -> Ptr { config }
    listener_filter_on_accept(envoy: Ptr, own: Ptr) -> u32 {
        with(own, |filter: &ConnectionFilter| {
            let worker: u32 = call!(envoy => listener_filter_get_worker_index());
            let peer = peer(|address, port| call!(envoy => listener_filter_get_remote_address(address, port)));
            let is_closed = !Connection::new(filter).accept(worker as usize, peer);
            if is_closed {
                call!(listener_filter_close_socket(envoy, lend("levee_closed")))
            }
            is_closed.into()
        })
    }

    network_filter_config_new(_: Ptr, name: Bytes, _: Bytes) -> Ptr { give(ConnectionFilter::in_filter_chain(name.get())) }
    network_filter_config_destroy(own: Ptr) { drop(take::<ConnectionFilter>(own)) }
    network_filter_new(config: Ptr, _: Ptr) -> Ptr { with(config, |filter| give(Connection::new(filter))) }
    network_filter_new_connection(envoy: Ptr, own: Ptr) -> u32 {
        let worker: u32 = call!(envoy => network_filter_get_worker_index());
        let peer = peer(|address, port| call!(envoy => network_filter_get_remote_address(address, port)));
        let is_closed = with(own, |connection: &Connection| !connection.accept(worker as usize, peer));
        if is_closed {
            const WITHOUT_FLUSH: u32 = 1;
            call!(network_filter_close(envoy, WITHOUT_FLUSH))
        }
        is_closed.into()
    }
    network_filter_destroy(own: Ptr) { drop(take::<Connection>(own)) }
}

/// Envoy loads no module without these. They read no argument, and 0 means "continue" or "nothing".
macro_rules! unused_hooks {
    ($($name:ident)*) => { hooks! { $($name() -> usize { 0 })* } };
}

unused_hooks! {
    http_filter_http_callout_done http_filter_http_stream_headers http_filter_http_stream_data
    http_filter_http_stream_trailers http_filter_http_stream_complete http_filter_http_stream_reset
    http_filter_downstream_above_write_buffer_high_watermark
    http_filter_downstream_below_write_buffer_low_watermark
    listener_filter_destroy listener_filter_on_data listener_filter_on_close listener_filter_scheduled
    listener_filter_get_max_read_bytes network_filter_read network_filter_write network_filter_event
}

#[cfg(test)]
impl FilterConfig {
    /// One that Envoy has never had.
    pub fn detached() -> (MainThread, Arc<FilterConfig>) {
        let (config, scheduler) = (RwLock::new(Shared(null_mut())), Shared(null_mut()));
        (MAIN, Arc::new(FilterConfig { config, scheduler }))
    }
}
