//! Carries the lanes' calls to the limiter, on Envoy's main thread.
//!
//! A call belongs to one of Envoy's configs, its carrier, and ends with it. The best carrier is the
//! config of [`CALLS_FILTER`], which a reload leaves alone. Without one it is the lane's own config,
//! which Envoy keeps for as long as a request waits there. Once that is gone the newest config carries
//! the lane's calls, so a file that has been replaced can still hand over its usage.

use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use levee::Millis;
use levee::adapter::ResponseHead;
use levee::client::{Call, CallId};

use crate::abi::{FilterConfig, MainThread};
use crate::lane::Lane;
use crate::locked;

/// The `filter_name` of a filter that has no policy file, and is only there to carry calls.
pub const CALLS_FILTER: &str = "levee-calls";

/// The time that the main thread gets to end a destroyed config's calls, on top of their own timeouts.
const CANCELLING_TAKES: Duration = Duration::from_secs(2);

static CALLS: Mutex<Calls> = Mutex::new(Calls {
    with_files: Vec::new(),
    for_calls: Vec::new(),
    waiting: Vec::new(),
    open: Vec::new(),
});
static CANCELLED: Condvar = Condvar::new();

/// What kind of config a carrier is.
pub enum Carrier {
    PolicyFile,
    CallsFilter,
}

struct Calls {
    /// The configs with a policy file that Envoy has not begun to destroy. The last is the newest.
    with_files: Vec<Arc<FilterConfig>>,
    /// The same for the configs of [`CALLS_FILTER`].
    for_calls: Vec<Arc<FilterConfig>>,
    waiting: Vec<(Arc<Lane>, Call)>,
    open: Vec<OpenCall>,
}

struct OpenCall {
    config: Arc<FilterConfig>,
    /// That config's number for the call.
    number: u64,
    /// `None` if its worker has been replaced.
    lane: Option<Arc<Lane>>,
    id: CallId,
    sent_at: Instant,
    timeout: Duration,
    head: ResponseHead,
    body: Vec<u8>,
}

impl Calls {
    fn live_configs(&self) -> impl Iterator<Item = &Arc<FilterConfig>> {
        self.with_files.iter().chain(&self.for_calls)
    }

    fn is_live(&self, config: &Arc<FilterConfig>) -> bool {
        self.live_configs().any(|live| Arc::ptr_eq(live, config))
    }

    fn carrier_of<'a>(&'a self, lane: &'a Lane) -> Option<&'a Arc<FilterConfig>> {
        let own = || Some(lane.file().envoy()).filter(|own| self.is_live(own));
        self.for_calls.last().or_else(own).or(self.with_files.last())
    }

    fn take_waiting_for(&mut self, carrier: &Arc<FilterConfig>) -> Vec<(Arc<Lane>, Call)> {
        let (carried, others) =
            std::mem::take(&mut self.waiting).into_iter().partition(|(lane, _)| {
                self.carrier_of(lane).is_some_and(|own| Arc::ptr_eq(own, carrier))
            });
        self.waiting = others;
        carried
    }

    fn position(&self, config: &Arc<FilterConfig>, number: u64) -> Option<usize> {
        self.open.iter().position(|call| call.number == number && Arc::ptr_eq(&call.config, config))
    }
}

pub fn send(lane: &Arc<Lane>, new: Vec<Call>) {
    let mut calls = locked(&CALLS);
    // With no config left, Envoy is ending or has dropped the filter. The worker gives such a call up by itself.
    let Some(carrier) = calls.carrier_of(lane).cloned() else { return };
    let is_first = !calls.waiting.iter().any(|(other, _)| Arc::ptr_eq(other, lane));
    calls.waiting.extend(new.into_iter().map(|call| (Arc::clone(lane), call)));
    drop(calls);
    if is_first {
        carrier.wake_main_thread();
    }
}

/// Call this when `config` has woken the main thread.
pub fn start_waiting(main: MainThread, config: &Arc<FilterConfig>) {
    cancel_orphans(main);
    let carried = locked(&CALLS).take_waiting_for(config);
    for (lane, call) in carried {
        let format = &lane.file().call_format;
        match config.start_call(main, format.cluster(), &format.headers(call.path), &call) {
            Ok(number) => locked(&CALLS).open.push(OpenCall {
                config: Arc::clone(config),
                number,
                lane: Some(lane),
                id: call.id,
                sent_at: Instant::now(),
                timeout: Duration::from_millis(call.timeout.0),
                head: ResponseHead::default(),
                body: Vec::new(),
            }),
            Err(error) => lane.take_reply(call.id, Err(error)),
        }
    }
}

/// Takes a response's headers or its trailers.
pub fn take_headers<'a>(
    config: &Arc<FilterConfig>,
    number: u64,
    headers: impl Iterator<Item = [&'a [u8]; 2]>,
) {
    change(config, number, |call| {
        for [name, value] in headers {
            let number = || str::from_utf8(value).ok()?.parse().ok();
            match name {
                b":status" => call.head.status = number(),
                b"grpc-status" => call.head.grpc_status = number(),
                _ => {}
            }
        }
    });
}

pub fn take_data<'a>(
    config: &Arc<FilterConfig>,
    number: u64,
    pieces: impl Iterator<Item = &'a [u8]>,
) {
    change(config, number, |call| pieces.for_each(|piece| call.body.extend_from_slice(piece)));
}

pub fn end(config: &Arc<FilterConfig>, number: u64, is_whole: bool) {
    let mut calls = locked(&CALLS);
    let Some(position) = calls.position(config, number) else { return };
    let OpenCall { lane, id, sent_at, head, body, .. } = calls.open.swap_remove(position);
    if !calls.is_live(config) {
        CANCELLED.notify_all();
    }
    drop(calls);
    let Some(lane) = lane else { return };
    let (file, took) = (lane.file(), Millis(sent_at.elapsed().as_millis() as u64));
    lane.take_reply(id, file.call_format.read_reply(&body, || is_whole.then_some(head)));
    file.metrics.time_call(id, took);
}

pub fn add_config(carrier: Carrier, config: &Arc<FilterConfig>) {
    match carrier {
        Carrier::PolicyFile => locked(&CALLS).with_files.push(Arc::clone(config)),
        Carrier::CallsFilter => locked(&CALLS).for_calls.push(Arc::clone(config)),
    }
    config.wake_main_thread();
}

/// Call this when Envoy begins to destroy a config. It would go on to cancel the config's calls from this
/// thread, which is safe only if that is the main one. So this has the main thread cancel them first.
/// If no config is left through which to wake that thread, this waits for the calls to end by themselves.
pub fn remove_config(main: Option<MainThread>, config: &Arc<FilterConfig>) {
    let mut calls = locked(&CALLS);
    calls.with_files.retain(|other| !Arc::ptr_eq(other, config));
    calls.for_calls.retain(|other| !Arc::ptr_eq(other, config));
    let others: Vec<_> = calls.live_configs().cloned().collect();
    drop(calls);
    others.iter().for_each(|other| other.wake_main_thread());
    if let Some(main) = main {
        cancel_orphans(main);
    } else {
        let is_own = |call: &&OpenCall| Arc::ptr_eq(&call.config, config);
        let calls = locked(&CALLS);
        let longest = calls.open.iter().filter(is_own).map(|call| call.timeout).max();
        let patience = longest.unwrap_or_default() + CANCELLING_TAKES;
        let has_calls = |calls: &mut Calls| calls.open.iter().any(|call| is_own(&call));
        drop(CANCELLED.wait_timeout_while(calls, patience, has_calls));
    }
}

/// Drops the calls of a lane whose worker has been replaced, because the new one gives out the same ids.
pub fn forget(lane: &Arc<Lane>) {
    let mut calls = locked(&CALLS);
    calls.waiting.retain(|(other, _)| !Arc::ptr_eq(other, lane));
    for call in &mut calls.open {
        call.lane.take_if(|other| Arc::ptr_eq(other, lane));
    }
}

fn cancel_orphans(main: MainThread) {
    let calls = locked(&CALLS);
    let orphans = calls.open.iter().filter(|call| !calls.is_live(&call.config));
    let orphans: Vec<_> = orphans.map(|call| (Arc::clone(&call.config), call.number)).collect();
    drop(calls);
    for (config, number) in orphans {
        config.cancel_call(main, number);
        end(&config, number, false);
    }
}

fn change(config: &Arc<FilterConfig>, number: u64, change: impl FnOnce(&mut OpenCall)) {
    let mut calls = locked(&CALLS);
    calls.position(config, number).and_then(|position| calls.open.get_mut(position)).map(change);
}
