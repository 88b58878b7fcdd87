//! Routes the host's callbacks to the root context that each belongs to.

use levee::response::Reply;
use levee::worker::{Event, Interest};
use levee::{Config, StreamId};

use crate::redirects::Redirects;
use crate::request::HostStream;
use crate::root::{Flow, Root};
use crate::{host, logger, metrics, survey, traffic_server};

pub struct Plugins {
    /// A reload adds a root while the old one drains.
    roots: Vec<Root>,
    /// The streams that have had no event yet, each with its root. Headers follow a stream's
    /// creation at once, so there is rarely more than one.
    unstarted: Vec<(u32, u32)>,
    /// The last root that refused to start. Some hosts send it requests all the same.
    refused_root: Option<u32>,
    redirects: Redirects,
}

impl Plugins {
    pub const fn new() -> Plugins {
        Plugins {
            roots: Vec::new(),
            unstarted: Vec::new(),
            refused_root: None,
            redirects: Redirects::new(),
        }
    }

    /// Returns whether the policy file was accepted.
    pub fn configure(&mut self, root: u32, file: &[u8]) -> bool {
        let lacking = |what| format!("cannot start, because this host has no {what}");
        let lacks = survey::lacks().map_err(lacking);
        let config = lacks.clone().and_then(|lacks| {
            let rejected = |fault: &str| format!("policy file rejected: {fault}\n");
            Config::parse_for_host(file, &lacks)
                .map_err(|faults| faults.to_string().lines().map(rejected).collect())
        });
        let may_serve_unlimited = lacks.is_ok() && survey::may_serve_unlimited(config.is_ok());
        let lacks = lacks.unwrap_or_default();
        let start = |config| Root::start(root, config, file, &lacks).map_err(lacking);
        match config.and_then(start) {
            Ok(new) => {
                // Envoy configures a root again only with the same file, and that one is in use.
                let is_same = |old: &Root| old.id() == root && old.digest() == new.digest();
                if !self.roots.iter().any(is_same) {
                    self.roots.retain(|old| old.id() != root);
                    self.roots.iter_mut().for_each(|old| old.meet(&new));
                    self.roots.push(new);
                }
                true
            }
            Err(reasons) => {
                reasons.lines().for_each(|reason| log::error!("{reason}"));
                if may_serve_unlimited {
                    logger::critical("nothing is limited until the policy file is mended");
                    metrics::report_rejection();
                } else {
                    self.refused_root = Some(root);
                }
                may_serve_unlimited
            }
        }
    }

    pub fn tick(&mut self, id: u32) {
        self.end_unresumed_requests();
        let Some(root) = self.find(id) else { return };
        let now = host::now();
        root.on_tick(now);
        if root.may_end(now) {
            self.roots.retain(|root| root.id() != id);
            host::finish_root();
        }
    }

    pub fn on_call_end(&mut self, root: u32, token: u32, has_headers: bool, body_size: usize) {
        if let Some(root) = self.find(root) {
            root.on_call_end(token, has_headers, body_size);
        }
    }

    pub fn open_stream(&mut self, id: u32, root: u32) {
        self.unstarted.push((id, root));
    }

    /// Returns whether the request goes on now.
    pub fn on_request(&mut self, id: u32, is_end: bool) -> bool {
        let Some(root_id) = self.start(id) else { return true };
        let is_own = |original| {
            !self.roots.iter().any(|root| root.id() != root_id && root.follows(StreamId(original)))
        };
        if self.redirects.resumes(id, is_own) {
            return true;
        }
        self.end_unresumed_requests();
        if let Some(root) = self.find(root_id) {
            return root.on_stream_event(
                StreamId(id),
                Event::RequestHeaders,
                &HostStream::at_headers(is_end),
            ) == Flow::Continue;
        }
        if self.refused_root == Some(root_id) {
            host::send(id, &Reply::not_started());
            return false;
        }
        true
    }

    /// Takes a piece of a request's body, or its trailers.
    pub fn on_upload(&mut self, id: u32, event: Event, stream: &HostStream) -> Flow {
        self.follow_up(StreamId(id), event, stream)
    }

    pub fn on_response(&mut self, id: u32, event: Event, stream: &HostStream) -> Flow {
        let original = self.redirects.on_response(id);
        self.follow_up(StreamId(original), event, stream)
    }

    pub fn interest(&self, id: u32) -> Interest {
        let root = self.roots.iter().find(|root| root.follows(StreamId(id)));
        root.map(|root| root.interest(StreamId(id))).unwrap_or_default()
    }

    /// Returns whether the connection stays open.
    pub fn on_connection(&mut self, id: u32) -> bool {
        // A connection has no response, and is never redirected.
        self.redirects.on_response(id);
        let root = self.start(id).and_then(|root| self.find(root));
        root.is_none_or(|root| {
            root.on_stream_event(StreamId(id), Event::Connection, &HostStream::default())
                == Flow::Continue
        })
    }

    /// Ends a stream, a connection or a root. Returns whether the host may delete it now.
    pub fn close(&mut self, id: u32) -> bool {
        self.start(id);
        let Some(root) = self.find(id) else {
            self.end_stream(id);
            return true;
        };
        let now = host::now();
        root.retire(now);
        let may_end = root.may_end(now);
        if may_end {
            self.roots.retain(|root| root.id() != id);
        }
        may_end
    }

    fn end_stream(&mut self, id: u32) {
        let ended = if traffic_server::is_host() {
            traffic_server::forget_reply(id);
            Some(id)
        } else {
            self.redirects.on_end(id)
        };
        if let Some(original) = ended {
            self.follow_up(StreamId(original), Event::End, &HostStream::default());
        }
    }

    fn end_unresumed_requests(&mut self) {
        while let Some(original) = self.redirects.take_unresumed() {
            self.follow_up(StreamId(original), Event::End, &HostStream::default());
        }
    }

    fn follow_up(&mut self, id: StreamId, event: Event, stream: &HostStream) -> Flow {
        let root = self.roots.iter_mut().find(|root| root.follows(id));
        root.map_or(Flow::Continue, |root| root.on_stream_event(id, event, stream))
    }

    /// The root of a stream that has had no event yet.
    fn start(&mut self, id: u32) -> Option<u32> {
        let index = self.unstarted.iter().rposition(|(unstarted, _)| *unstarted == id)?;
        Some(self.unstarted.swap_remove(index).1)
    }

    fn find(&mut self, id: u32) -> Option<&mut Root> {
        self.roots.iter_mut().rfind(|root| root.id() == id)
    }
}
