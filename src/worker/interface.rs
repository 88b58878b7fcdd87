//! What a host and a [`Worker`](super::Worker) tell each other.

use crate::client::Call;
use crate::prelude::*;
use crate::request::StreamId;
use crate::telemetry::Metric;
use crate::time::Timestamp;

/// Something that has happened to a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A connection has been accepted.
    Connection,
    RequestHeaders,
    /// A piece of the request's body, which [`Stream::chunk`](crate::request::Stream::chunk) has.
    RequestBody,
    /// Only for a request that has trailers.
    RequestTrailers,
    /// The host is acting on an [`Action::Wake`].
    Woken,
    ResponseHeaders,
    /// A piece of the response's body.
    ResponseBody,
    /// Only for a response that has trailers.
    ResponseTrailers,
    /// The stream is over, whether it was answered or its client left.
    End,
}

impl Event {
    /// Whether the worker has no new action or timeout after this event, unless it has read the clock.
    pub fn may_be_quiet(self) -> bool {
        matches!(self, Event::RequestBody | Event::ResponseHeaders | Event::ResponseBody)
    }
}

/// Something that the host should do.
#[derive(Clone, Debug)]
pub enum Action {
    /// Send [`Event::Woken`] for a stream that waits, as soon as the host can resume or answer it.
    Wake(StreamId),
    /// Call the limiter, and pass the result to [`handle_reply`](super::Worker::handle_reply).
    Call(Call),
    /// Log a warning.
    Log(String),
    Metric(Metric, u64),
}

/// What a worker wants of a stream at present. It is for a host that pays for each body that it shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interest {
    /// The request cannot be decided without more of its body.
    pub awaits_body: bool,
    /// The bodies of the request and the response are read as they pass, and may be edited.
    pub watches_bodies: bool,
    /// Something is held until the response's body has ended.
    pub holds_permit: bool,
    /// The stream is a WebSocket, which the worker may want to close at any time.
    pub watches_socket: bool,
    /// That socket's messages are counted, so its frames have to be shown in both directions.
    pub reads_frames: bool,
}

/// What a worker needs to know of its host.
pub struct Setup {
    /// A random number, which tells this worker from all others.
    pub random: u64,
    /// The proxy's name on the dashboard. With `None` the worker sends no reports.
    pub reports_as: Option<String>,
    /// Whether a worker that reports also fetches live rules, for which a proxy that is not transient
    /// needs ticks even when idle.
    pub fetches_rules: bool,
    /// Whether the host starts and ends proxies as it sees fit, as a serverless one does.
    pub is_transient: bool,
    pub now: Timestamp,
}
