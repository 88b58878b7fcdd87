//! A thread that ticks the lanes, because Envoy gives an HTTP filter no timer.

use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crate::faults::guarded;
use crate::lane::Lane;
use crate::locked;

/// At most one for each lane. This is also what keeps a retired lane alive.
static TICKS: Mutex<Vec<(Instant, Arc<Lane>)>> = Mutex::new(Vec::new());
static CHANGED: Condvar = Condvar::new();

/// Returns whether the thread runs.
pub fn start() -> bool {
    static IS_RUNNING: OnceLock<bool> = OnceLock::new();
    let thread = || std::thread::Builder::new().name("levee-timer".into()).spawn(run).is_ok();
    *IS_RUNNING.get_or_init(thread)
}

/// Replaces the lane's next tick.
pub fn set(lane: &Arc<Lane>, wait: Duration) {
    let (due, mut ticks) = (Instant::now() + wait, locked(&TICKS));
    let is_first = ticks.iter().all(|(other, _)| due < *other);
    match ticks.iter_mut().find(|(_, other)| Arc::ptr_eq(other, lane)) {
        Some((own, _)) => *own = due,
        None => ticks.push((due, Arc::clone(lane))),
    }
    drop(ticks);
    if is_first {
        CHANGED.notify_one();
    }
}

fn run() {
    loop {
        for lane in wait_for_due() {
            guarded(|| lane.tick());
        }
    }
}

fn wait_for_due() -> Vec<Arc<Lane>> {
    let mut ticks = locked(&TICKS);
    loop {
        let now = Instant::now();
        let first = ticks.iter().map(|(due, _)| due.saturating_duration_since(now)).min();
        if first == Some(Duration::ZERO) {
            return ticks.extract_if(.., |(due, _)| *due <= now).map(|(_, lane)| lane).collect();
        }
        let wait = first.unwrap_or(Duration::MAX);
        (ticks, _) = CHANGED.wait_timeout(ticks, wait).unwrap_or_else(PoisonError::into_inner);
    }
}
