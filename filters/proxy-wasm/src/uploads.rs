//! The requests whose bodies the worker reads, and whether their headers can wait meanwhile.
//!
//! Envoy shows a filter the body behind paused headers only if `allow_on_headers_stop_iteration` is
//! set, and does not tell the filter whether it is. So the first requests find out. Their headers are
//! paused for a moment. If the body comes, headers can wait. If it comes just as they are let go, they
//! cannot, and later requests have only their bodies held.

use std::collections::VecDeque;
use std::rc::Rc;

use levee::adapter::Headers;
use levee::{Millis, StreamId, Timestamp};

use crate::request::{ByStream, HostStream};

/// How long headers are paused to find out. Most clients send the body right behind them.
const TRIAL: Millis = Millis(50);
/// A body that comes this soon after its headers were let go was waiting behind them.
const AT_ONCE: Millis = Millis(2);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum HostBehaviour {
    #[default]
    Unknown,
    ShowsBodyBehindHeaders,
    StopsBodyWithHeaders,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum HeaderState {
    Paused,
    OnTrial,
    /// They were paused for a whole trial, and no body came.
    Tried,
    LetGo(Timestamp),
}

#[derive(Default)]
pub struct Uploads {
    behaviour: HostBehaviour,
    open: ByStream<(Rc<Headers>, HeaderState)>,
    /// The streams on trial, each with the time at which that ends.
    trials: VecDeque<(StreamId, Timestamp)>,
}

impl Uploads {
    /// A host that `holds_headers` for certain needs no trial.
    pub fn new(holds_headers: bool) -> Uploads {
        let behaviour = if holds_headers {
            HostBehaviour::ShowsBodyBehindHeaders
        } else {
            HostBehaviour::Unknown
        };
        Uploads { behaviour, ..Uploads::default() }
    }

    /// Keeps the headers of a request that has just arrived.
    pub fn open(&mut self, id: StreamId, stream: &HostStream) {
        self.open.insert(id.0, (Rc::clone(stream.all_headers()), HeaderState::Paused));
    }

    /// Call this before each later event of a request, so that its headers can still be read.
    pub fn restore_headers(&self, id: StreamId, stream: &HostStream) {
        if let Some((headers, _)) = self.open.get(&id.0) {
            stream.use_headers(headers);
        }
    }

    /// Takes the worker's wish for a request's body. Returns whether the request's headers have to be let go now.
    pub fn await_body(&mut self, id: StreamId, now: Timestamp) -> bool {
        let Some((_, state)) = self.open.get_mut(&id.0) else { return false };
        match (self.behaviour, *state) {
            (HostBehaviour::ShowsBodyBehindHeaders, _) | (_, HeaderState::LetGo(_)) => false,
            (HostBehaviour::StopsBodyWithHeaders, _) | (_, HeaderState::Tried) => {
                *state = HeaderState::LetGo(now);
                true
            }
            (HostBehaviour::Unknown, HeaderState::OnTrial) => false,
            (HostBehaviour::Unknown, HeaderState::Paused) => {
                *state = HeaderState::OnTrial;
                self.trials.push_back((id, now + TRIAL));
                false
            }
        }
    }

    /// Learns from the arrival of a piece of a request's body.
    pub fn note_chunk(&mut self, id: StreamId, clock: impl Fn() -> Timestamp) {
        match self.open.get(&id.0) {
            Some((_, HeaderState::LetGo(at))) => {
                if self.behaviour == HostBehaviour::Unknown && at.is_within(AT_ONCE, clock()) {
                    self.behaviour = HostBehaviour::StopsBodyWithHeaders;
                }
            }
            Some(_) => self.behaviour = HostBehaviour::ShowsBodyBehindHeaders,
            None => {}
        }
    }

    pub fn close(&mut self, id: StreamId) {
        self.open.remove(&id.0);
    }

    pub fn next_trial_end(&self) -> Option<Timestamp> {
        self.trials.front().map(|(_, end)| *end)
    }

    /// The next stream whose trial has ended with no body. It has to be woken.
    pub fn pop_tried(&mut self, now: Timestamp) -> Option<StreamId> {
        let has_ended = |(_, end): &mut (StreamId, Timestamp)| *end <= now || *end - now > TRIAL;
        while let Some((id, _)) = self.trials.pop_front_if(has_ended) {
            if self.behaviour != HostBehaviour::ShowsBodyBehindHeaders
                && let Some((_, state @ HeaderState::OnTrial)) = self.open.get_mut(&id.0)
            {
                *state = HeaderState::Tried;
                return Some(id);
            }
        }
        None
    }
}
