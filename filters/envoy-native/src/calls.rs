//! Carries the lanes' calls to the limiter, on Envoy's main thread.
//!
//! A call belongs to one of Envoy's configs, and ends with it. All calls go through the newest config,
//! which is here called the carrier, so a file that has been replaced can still hand over its usage.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use levee::Millis;
use levee::adapter::ResponseHead;
use levee::client::{Call, CallError, CallId};

use crate::abi::{FilterConfig, MainThread};
use crate::lane::Lane;
use crate::locked;

/// Envoy can end a call before it has told its number. No call has this one.
const STARTING: u64 = 0;

static CALLS: Mutex<Calls> =
    Mutex::new(Calls { configs: Vec::new(), waiting: Vec::new(), open: BTreeMap::new() });

struct Calls {
    /// The last is the carrier.
    configs: Vec<Arc<FilterConfig>>,
    waiting: Vec<(Arc<Lane>, Call)>,
    /// By the carrier's numbers for them.
    open: BTreeMap<u64, OpenCall>,
}

struct OpenCall {
    /// `None` if its worker has been replaced.
    lane: Option<Arc<Lane>>,
    id: CallId,
    sent_at: Instant,
    head: ResponseHead,
    body: Vec<u8>,
}

impl Calls {
    fn is_carrier(&self, config: &Arc<FilterConfig>) -> bool {
        self.configs.last().is_some_and(|carrier| Arc::ptr_eq(carrier, config))
    }

    fn key_of(&self, number: u64) -> u64 {
        if self.open.contains_key(&number) { number } else { STARTING }
    }
}

impl OpenCall {
    fn fail(self, error: CallError) {
        self.lane.inspect(|lane| lane.take_reply(self.id, Err(error)));
    }
}

pub fn send(lane: &Arc<Lane>, new: Vec<Call>) {
    let mut calls = locked(&CALLS);
    // With no config left, Envoy is ending. The worker gives such a call up by itself.
    let Some(carrier) = calls.configs.last().cloned() else { return };
    let is_first = calls.waiting.is_empty();
    calls.waiting.extend(new.into_iter().map(|call| (Arc::clone(lane), call)));
    drop(calls);
    if is_first {
        carrier.wake_main_thread();
    }
}

pub fn start_waiting(main: MainThread, carrier: &Arc<FilterConfig>) {
    let mut calls = locked(&CALLS);
    let waiting =
        if calls.is_carrier(carrier) { std::mem::take(&mut calls.waiting) } else { Vec::new() };
    drop(calls);
    for (lane, call) in waiting {
        let open = OpenCall {
            lane: Some(Arc::clone(&lane)),
            id: call.id,
            sent_at: Instant::now(),
            head: ResponseHead::default(),
            body: Vec::new(),
        };
        locked(&CALLS).open.insert(STARTING, open);
        let format = &lane.file().call_format;
        let started = carrier.start_call(main, format.cluster(), &format.headers(call.path), &call);
        let Some(open) = locked(&CALLS).open.remove(&STARTING) else { continue };
        match started {
            Ok(number) => drop(locked(&CALLS).open.insert(number, open)),
            Err(error) => open.fail(error),
        }
    }
}

/// Takes a response's headers or its trailers.
pub fn take_headers<'a>(number: u64, headers: impl Iterator<Item = [&'a [u8]; 2]>) {
    change(number, |call| {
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

pub fn take_data<'a>(number: u64, pieces: impl Iterator<Item = &'a [u8]>) {
    change(number, |call| pieces.for_each(|piece| call.body.extend_from_slice(piece)));
}

pub fn end(number: u64, is_whole: bool) {
    let mut calls = locked(&CALLS);
    let key = calls.key_of(number);
    let Some(call) = calls.open.remove(&key) else { return };
    drop(calls);
    match &call.lane {
        Some(lane) if is_whole => {
            let (file, took) = (lane.file(), Millis(call.sent_at.elapsed().as_millis() as u64));
            lane.take_reply(call.id, file.call_format.read_reply(&call.body, || Some(call.head)));
            file.metrics.time_call(call.id, took);
        }
        _ => call.fail(CallError::Lost),
    }
}

/// Makes a new config the carrier. The calls of the last one are cancelled now, because Envoy may destroy
/// that one on a worker, from where cancelling them is not safe.
pub fn add_carrier(main: MainThread, config: &Arc<FilterConfig>) {
    let mut calls = locked(&CALLS);
    let (former, open) = (calls.configs.last().cloned(), std::mem::take(&mut calls.open));
    calls.configs.push(Arc::clone(config));
    drop(calls);
    for (number, call) in open {
        former.iter().for_each(|former| former.cancel_call(main, number));
        call.fail(CallError::Lost);
    }
    config.wake_main_thread();
}

/// Call this when Envoy destroys a config.
pub fn remove_carrier(config: &Arc<FilterConfig>) {
    let mut calls = locked(&CALLS);
    let was_carrier = calls.is_carrier(config);
    calls.configs.retain(|other| !Arc::ptr_eq(other, config));
    if !was_carrier {
        return;
    }
    let (next, open) = (calls.configs.last().cloned(), std::mem::take(&mut calls.open));
    drop(calls);
    open.into_values().for_each(|call| call.fail(CallError::Lost));
    next.inspect(|carrier| carrier.wake_main_thread());
}

/// Drops the calls of a lane whose worker has been replaced, because the new one gives out the same ids.
pub fn forget(lane: &Arc<Lane>) {
    let mut calls = locked(&CALLS);
    calls.waiting.retain(|(other, _)| !Arc::ptr_eq(other, lane));
    for call in calls.open.values_mut() {
        call.lane.take_if(|other| Arc::ptr_eq(other, lane));
    }
}

fn change(number: u64, change: impl FnOnce(&mut OpenCall)) {
    let mut calls = locked(&CALLS);
    let key = calls.key_of(number);
    calls.open.get_mut(&key).map(change);
}
