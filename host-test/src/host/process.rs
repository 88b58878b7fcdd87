//! What all threads of one proxy share.

use std::cell::Cell;
use std::time::{Duration, SystemTime};

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Host;

pub struct Clock {
    /// The time since the harness started. Timers use it, because unlike the wall clock it never steps.
    pub elapsed: Cell<Duration>,
    /// The time that the wall clock was last set to, and `elapsed` at that moment.
    set: Cell<(SystemTime, Duration)>,
}

impl Clock {
    pub fn new(wall: SystemTime) -> Clock {
        Clock { elapsed: Cell::default(), set: Cell::new((wall, Duration::ZERO)) }
    }

    pub fn wall(&self) -> SystemTime {
        let (wall, when) = self.set.get();
        wall + (self.elapsed.get() - when)
    }

    pub fn set_wall(&self, wall: SystemTime) {
        self.set.set((wall, self.elapsed.get()));
    }
}

pub struct Process {
    pub host: Host,
    pub random: Pcg64Mcg,
    /// Keys are inline, which spares a replay a cache miss for each counter.
    pub shared_data: FxHashMap<SmallVec<[u8; 24]>, (Vec<u8>, u32)>,
    last_version: u32,
    pub swap_conflicts: f64,
    pub fetches_rules: bool,
    /// Envoy's `allow_on_headers_stop_iteration`.
    pub holds_headers: bool,
    /// Requests on other workers that are to run in the middle of someone's read and swap.
    pub rivals: Vec<Box<dyn FnOnce()>>,
    metric_ids: FxHashMap<String, usize>,
    pub metrics: Vec<u64>,
    pub logs: Vec<String>,
    pub host_calls: u64,
    /// `NAME=VALUE` entries, each ended by NUL.
    pub environment: Vec<u8>,
    /// The status with which starting a call fails, if it does.
    pub dispatch_failure: Option<u32>,
}

impl Process {
    pub fn new(host: Host, seed: u64) -> Process {
        Process {
            host,
            random: Pcg64Mcg::seed_from_u64(seed),
            shared_data: FxHashMap::default(),
            last_version: 0,
            swap_conflicts: 0.0,
            fetches_rules: false,
            holds_headers: false,
            rivals: Vec::new(),
            metric_ids: FxHashMap::default(),
            metrics: Vec::new(),
            logs: Vec::new(),
            host_calls: 0,
            environment: Vec::new(),
            dispatch_failure: None,
        }
    }

    /// Compare-and-swap on shared data. Returns whether the host reports success, which FastEdge does
    /// even though it stores nothing.
    pub fn swap(&mut self, key: &[u8], value: &[u8], version: u32) -> bool {
        if version != 0 && self.swap_conflicts > 0.0 && self.random.random_bool(self.swap_conflicts)
        {
            return false;
        }
        self.last_version = self.last_version.checked_add(1).unwrap_or(1);
        match self.shared_data.get_mut(key) {
            _ if self.host == Host::FastEdge => {}
            stored
                if !self
                    .host
                    .takes_write(version, stored.as_ref().map(|(_, current)| *current)) =>
            {
                return false;
            }
            Some((stored, current)) => {
                value.clone_into(stored);
                *current = self.last_version;
            }
            None => drop(self.shared_data.insert(key.into(), (value.into(), self.last_version))),
        }
        true
    }

    /// At random, takes another worker's request to run between this worker's read and its swap.
    pub fn take_rival(&mut self) -> Option<Box<dyn FnOnce()>> {
        (!self.rivals.is_empty() && self.random.random_bool(0.7)).then(|| self.rivals.pop())?
    }

    pub fn define_metric(&mut self, name: String) -> usize {
        *self.metric_ids.entry(name).or_insert_with(|| {
            self.metrics.push(0);
            self.metrics.len() - 1
        })
    }

    pub fn metric(&self, name: &str) -> Option<u64> {
        self.metric_ids.get(name).map(|&id| self.metrics[id])
    }
}
