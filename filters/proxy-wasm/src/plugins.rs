//! The policy files and requests that are alive in this VM, by the host's ids for them.

use std::collections::BTreeMap;

use levee::Config;

use crate::host::{self, Level};
use crate::stream::Stream;
use crate::worker::Worker;

pub struct Plugins {
    /// One for each root context. A reload adds one while the old one drains.
    workers: Vec<Worker>,
    /// Each with its root. Headers follow at once, so there is rarely more than one.
    unstarted: Vec<(u32, u32)>,
    /// Only the requests that have something left to do.
    streams: BTreeMap<u32, Stream>,
}

impl Plugins {
    pub const fn new() -> Plugins {
        Plugins { workers: Vec::new(), unstarted: Vec::new(), streams: BTreeMap::new() }
    }

    /// Returns whether the policy file was accepted.
    pub fn configure(&mut self, root: u32, file: &[u8]) -> bool {
        let config = Config::parse(file).map_err(|faults| {
            faults
                .to_string()
                .lines()
                .map(|fault| format!("policy file rejected: {fault}"))
                .collect()
        });
        let lacking = |what| vec![format!("cannot start, because this host has no {what}")];
        match config.and_then(|config| Worker::start(root, config).map_err(lacking)) {
            Ok(worker) => {
                self.close(root);
                self.workers.push(worker);
                true
            }
            Err(reasons) => {
                reasons.iter().for_each(|reason| host::log(Level::Error, reason));
                false
            }
        }
    }

    pub fn tick(&mut self, root: u32) {
        if let Some(worker) = find(&mut self.workers, root) {
            worker.tick();
        }
    }

    pub fn open_stream(&mut self, id: u32, root: u32) {
        self.unstarted.push((id, root));
    }

    /// Returns whether the request goes on now.
    pub fn on_request(&mut self, id: u32) -> bool {
        let Some(worker) = self.start(id).and_then(|root| find(&mut self.workers, root)) else {
            return true;
        };
        let (goes_on, stream) = Stream::on_request(worker);
        if let Some(stream) = stream {
            self.streams.insert(id, stream);
        }
        goes_on
    }

    pub fn on_response(&mut self, id: u32) {
        if let Some(stream) = self.take_stream(id) {
            stream.on_response();
        }
    }

    /// Ends a stream or a root. Returns whether the host may delete it now.
    pub fn close(&mut self, id: u32) -> bool {
        self.start(id);
        self.take_stream(id);
        if let Some(index) = self.workers.iter().position(|worker| worker.root == id) {
            self.workers.remove(index).report();
        }
        true
    }

    /// The root of a stream that has not had its headers yet.
    fn start(&mut self, id: u32) -> Option<u32> {
        let index = self.unstarted.iter().rposition(|(unstarted, _)| *unstarted == id)?;
        Some(self.unstarted.swap_remove(index).1)
    }

    fn take_stream(&mut self, id: u32) -> Option<Stream> {
        if self.streams.is_empty() { None } else { self.streams.remove(&id) }
    }
}

fn find(workers: &mut [Worker], root: u32) -> Option<&mut Worker> {
    workers.iter_mut().rfind(|worker| worker.root == root)
}
