//! The policy files and requests that are alive in this VM, by the host's ids for them.

use std::hash::BuildHasherDefault;

use hashbrown::HashMap;
use levee::{Config, Time, response};
use rustc_hash::FxHasher;

use crate::host::{self, Level, Shared};
use crate::request::HostRequest;
use crate::stream::{self, Fate, Stream};
use crate::worker::Worker;

pub struct Plugins {
    /// One for each root context. A reload adds one while the old one drains.
    workers: Vec<Worker>,
    /// Each with its root. Headers follow at once, so there is rarely more than one.
    unstarted: Vec<(u32, u32)>,
    /// Only the requests that have something left to do.
    streams: HashMap<u32, Stream, BuildHasherDefault<FxHasher>>,
}

impl Plugins {
    pub const fn new() -> Plugins {
        Plugins {
            workers: Vec::new(),
            unstarted: Vec::new(),
            streams: HashMap::with_hasher(BuildHasherDefault::new()),
        }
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
        match config.and_then(|config| Worker::start(root, config, file).map_err(lacking)) {
            Ok(worker) => {
                // Envoy configures a root again only with the same file, and that one is in use.
                let is_same = |old: &Worker| {
                    old.root == root && old.gate.config().digest == worker.gate.config().digest
                };
                if !self.workers.iter().any(is_same) {
                    self.workers.retain(|old| old.root != root);
                    self.workers.push(worker);
                }
                true
            }
            Err(reasons) => {
                reasons.iter().for_each(|reason| host::log(Level::Error, reason));
                false
            }
        }
    }

    pub fn tick(&mut self, root: u32) {
        let Some(worker) = find(&mut self.workers, root) else { return };
        let now = host::now();
        worker.limiter.send(&mut worker.gate, true, now);
        self.release_decided(root, now);
        if let Some(worker) = find(&mut self.workers, root) {
            worker.report_and_plan(now);
            if worker.may_end(now) {
                self.workers.retain(|worker| worker.root != root);
                host::finish_root();
            }
        }
    }

    pub fn on_call_end(&mut self, root: u32, token: u32, has_headers: bool, body_size: usize) {
        let Some(worker) = find(&mut self.workers, root) else { return };
        let now = host::now();
        worker.limiter.receive(&mut worker.gate, token, has_headers, body_size, now);
        worker.limiter.send(&mut worker.gate, false, now);
        worker.wake(now);
        self.release_decided(root, now);
    }

    pub fn open_stream(&mut self, id: u32, root: u32) {
        self.unstarted.push((id, root));
    }

    /// Returns whether the request goes on now.
    #[inline]
    pub fn on_request(&mut self, id: u32) -> bool {
        let Some(worker) = self.start(id).and_then(|root| find(&mut self.workers, root)) else {
            return true;
        };
        let (request, now) = (HostRequest::default(), host::now());
        let verdict = worker.gate.decide(id, &request, &Shared, now);
        worker.limiter.send(&mut worker.gate, false, now);
        // A call can fail at once. Others that waited for it are left to a callback of the root,
        // because answering them from here would stall this request.
        let verdict = verdict.or_else(|| Some(worker.gate.next_verdict(Some(id))?.1));
        worker.wake(now);
        let (goes_on, stream) =
            match verdict.map(|verdict| stream::carry_out(verdict, &request, worker, now)) {
                Some(Fate::Refused) => (false, None),
                Some(Fate::Admitted(stream)) => (true, stream),
                None => (false, Some(Stream::Waiting)),
            };
        if let Some(stream) = stream {
            self.streams.insert(id, stream);
        }
        goes_on
    }

    #[inline]
    pub fn on_response(&mut self, id: u32) {
        let Some(Stream::Forwarded { root, decided_at, standings, charges }) = self.take_stream(id)
        else {
            return;
        };
        let Some(worker) = find(&mut self.workers, root) else { return };
        response::advertise(
            &standings,
            worker.gate.config(),
            decided_at,
            &mut host::set_response_header,
        );
        if !worker.cost_headers.is_empty() {
            stream::settle(&charges, worker);
        }
    }

    /// Ends a stream or a root. Returns whether the host may delete it now.
    #[inline]
    pub fn close(&mut self, id: u32) -> bool {
        self.start(id);
        self.take_stream(id);
        find(&mut self.workers, id).is_none() || self.retire(id)
    }

    /// A root that holds leases or owes charges stays until its ticks have handed them over.
    #[cold]
    fn retire(&mut self, root: u32) -> bool {
        let now = host::now();
        let ended = self.workers.extract_if(.., |worker| {
            worker.root == root && {
                worker.retired_at = Some(now);
                worker.report_and_plan(now);
                worker.may_end(now)
            }
        });
        ended.count() > 0
    }

    fn release_decided(&mut self, root: u32, now: Time) {
        let Some(worker) = find(&mut self.workers, root) else { return };
        let mut has_left_root = false;
        while let Some((id, verdict)) = worker.gate.next_verdict(None) {
            // The host may accept the id of a stream that is gone, so only this map can tell.
            if self.streams.remove(&id).is_none() || !host::act_on(id) {
                continue;
            }
            has_left_root = true;
            if let Fate::Admitted(stream) =
                stream::carry_out(verdict, &HostRequest::default(), worker, now)
            {
                self.streams.extend(stream.map(|stream| (id, stream)));
                host::resume_request();
            }
        }
        if has_left_root && worker.retired_at.is_some() {
            host::act_on(root);
        }
    }

    /// The root of a stream that has not had its headers yet.
    fn start(&mut self, id: u32) -> Option<u32> {
        let index = self.unstarted.iter().rposition(|(unstarted, _)| *unstarted == id)?;
        Some(self.unstarted.swap_remove(index).1)
    }

    #[inline(always)]
    fn take_stream(&mut self, id: u32) -> Option<Stream> {
        if self.streams.is_empty() { None } else { self.streams.remove(&id) }
    }
}

fn find(workers: &mut [Worker], root: u32) -> Option<&mut Worker> {
    workers.iter_mut().rfind(|worker| worker.root == root)
}
