//! One root context: the core's worker for one policy file, and what carries out its actions.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::rc::Rc;

use levee::adapter::{Headers, LINGER, LimiterRole, Metrics, REPORT_VARIABLE};
use levee::local::Table;
use levee::time::TICK;
use levee::worker::{Action, Event, Interest, Setup, Step};
use levee::{Config, Request, StreamId, Timestamp, Worker};

use crate::host::{self, Body, Shared};
use crate::limiter::Limiter;
use crate::metrics::HostMetrics;
use crate::request::{ByStream, HostStream};
use crate::survey;
use crate::timer::{SHORTEST_PERIOD, Timer};
use crate::uploads::Uploads;

/// Envoy runs the replies and resumes of one callback nested, each inside the one before, and V8's
/// stack ends about 300 deep. This leaves most of it to other filters. The rest go on the next ticks.
const MAX_RELEASES_PER_CALLBACK: usize = 64;

/// What becomes of the headers or the piece of a body that a callback has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    Continue,
    Pause,
    /// A pause during which a callback of the root can add to the body.
    Hold,
}

pub struct Root {
    id: u32,
    /// The name of its counter table, which a root that replaces it has too.
    name: Vec<u8>,
    worker: Worker<Table<Shared>>,
    limiter: Limiter,
    metrics: Metrics<HostMetrics>,
    timer: Timer,
    uploads: Uploads,
    /// The headers of each WebSocket's handshake, which the host no longer shows once they have gone on.
    handshakes: ByStream<Rc<Headers>>,
    /// The streams that the worker wants woken. Only a callback of the root may answer or resume them.
    to_wake: VecDeque<StreamId>,
    /// When the host asked this root to end.
    retired_at: Option<Timestamp>,
}

impl Root {
    /// `file` is the text of `config`. The error names what the host lacks.
    pub fn start(id: u32, config: Config, file: &[u8], lacks: &str) -> Result<Root, &'static str> {
        let name = match &config.table_name {
            Some(name) => name.clone().into_bytes(),
            None => host::property(b"plugin_name").unwrap_or_default(),
        };
        let (secret, random) = host::random().zip(host::random()).ok_or("source of randomness")?;
        let now = host::now();
        let table = Table::open(Shared, &name, config.slots, secret, now).ok_or("shared data")?;
        let role = LimiterRole::of(&config, || host::variable(REPORT_VARIABLE).is_some());
        let node = || {
            String::from_utf8_lossy(&host::property(b"xds\0node\0id").unwrap_or_default()).into()
        };
        let mut root = Root {
            id,
            name,
            limiter: Limiter::new(&config, role != LimiterRole::Absent),
            metrics: Metrics::define(HostMetrics, &config),
            worker: Worker::new(
                config,
                file,
                table,
                Setup {
                    random: u64::from_le_bytes(random),
                    reports_as: role.reports_as(node),
                    fetches_rules: survey::can_fetch_rules(lacks),
                    is_transient: survey::is_transient(lacks),
                    now,
                },
            ),
            timer: Timer::default(),
            uploads: Uploads::new(survey::always_holds_headers()),
            handshakes: ByStream::default(),
            to_wake: VecDeque::new(),
            retired_at: None,
        };
        root.carry_out_actions(|| now);
        root.ensure_tick(|| now);
        Ok(root)
    }

    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn digest(&self) -> u64 {
        self.worker.config().digest
    }

    pub fn follows(&self, stream: StreamId) -> bool {
        self.worker.follows(stream)
    }

    pub fn interest(&self, stream: StreamId) -> Interest {
        self.worker.interest(stream)
    }

    /// Takes note of a root that has just started, which may be in place of this one.
    pub fn meet(&mut self, newer: &Root) {
        if self.name == newer.name && self.digest() != newer.digest() {
            self.worker.precede(&newer.worker);
        }
    }

    /// Handles an event of the current stream.
    pub fn on_stream_event(&mut self, id: StreamId, event: Event, stream: &HostStream) -> Flow {
        let time = OnceCell::new();
        let clock = || *time.get_or_init(host::now);
        if event == Event::RequestHeaders && self.worker.config().counts_certificates {
            // Envoy vouches for a certificate only on its first connection, where no request may
            // match the policy. Asking now has it remembered for the sessions that resume this one.
            stream.certificate();
        }
        let mut step = self.handle(id, event, stream, clock);
        if event.may_be_quiet() && time.get().is_none() {
            return take_step(id, &step);
        }
        self.carry_out_actions(clock);
        // A call can fail at once. Other requests that waited for it are left to a callback of the
        // root, because answering them from here would stall this one. Trailers are left to it too:
        // if they go on from their own callback, Envoy can drop the body that was held before them.
        // So is a socket, whose step is meant for a stream that the host has paused.
        if event != Event::RequestTrailers
            && !self.worker.has_socket(id)
            && self.to_wake.pop_back_if(|woken| *woken == id).is_some()
            && step == Step::Wait
        {
            step = self.handle(id, Event::Woken, stream, clock);
            self.carry_out_actions(clock);
        }
        self.ensure_tick(clock);
        take_step(id, &step)
    }

    pub fn on_tick(&mut self, now: Timestamp) {
        self.worker.handle_timeout(now);
        self.to_wake.extend(std::iter::from_fn(|| self.uploads.pop_tried(now)));
        self.carry_out_actions(|| now);
        self.release_streams(now);
        self.timer.restart(self.deadline(|| now), now);
    }

    /// A call that was cut off ends with no headers.
    pub fn on_call_end(&mut self, token: u32, has_headers: bool, body_size: usize) {
        let Some((call, sent_at)) = self.limiter.close(token) else { return };
        let now = host::now();
        let body = if body_size > 0 { host::call_body(body_size) } else { Vec::new() };
        self.worker.handle_reply(call, self.limiter.read_reply(has_headers, &body), now);
        self.metrics.time_call(call, now - sent_at);
        self.carry_out_actions(|| now);
        self.release_streams(now);
        self.ensure_tick(|| now);
    }

    /// Takes the host's wish to end this root. One that holds leases or unreported usage stays until
    /// its ticks have handed them over.
    pub fn retire(&mut self, now: Timestamp) {
        self.retired_at = Some(now);
        self.worker.retire(now);
        self.worker.flush_stats();
        self.carry_out_actions(|| now);
        self.ensure_tick(|| now);
    }

    pub fn may_end(&self, now: Timestamp) -> bool {
        self.retired_at
            .is_some_and(|retired_at| self.worker.is_settled() || now - retired_at > LINGER)
    }

    /// Passes an event to the worker. Where the headers have to go on before the body can be read, the
    /// step for that is [`Step::Continue`].
    fn handle(
        &mut self,
        id: StreamId,
        event: Event,
        stream: &HostStream,
        clock: impl Fn() -> Timestamp,
    ) -> Step {
        self.uploads.restore_headers(id, stream);
        if let Some(headers) = self.handshakes.get(&id.0) {
            stream.use_headers(headers);
        }
        if event == Event::RequestBody {
            self.uploads.note_chunk(id, &clock);
        }
        let step = self.worker.handle(id, event, stream, &clock);
        if event == Event::RequestHeaders && self.worker.holds_body(id) {
            self.uploads.open(id, stream);
        }
        if event == Event::RequestHeaders && self.worker.has_socket(id) {
            self.handshakes.insert(id.0, Rc::clone(stream.all_headers()));
        } else if matches!(event, Event::ResponseHeaders | Event::End)
            && !self.worker.has_socket(id)
        {
            self.handshakes.remove(&id.0);
        }
        match step {
            Step::ReadBody if self.uploads.await_body(id, clock()) => return Step::Continue,
            Step::ReadBody | Step::Wait => {}
            // A response can begin before its request's body is decided, which needs the headers.
            Step::Continue if self.worker.holds_body(id) => {}
            _ => self.uploads.close(id),
        }
        step
    }

    fn carry_out_actions(&mut self, clock: impl Fn() -> Timestamp) {
        while let Some(action) = self.worker.poll_action() {
            match action {
                Action::Wake(stream) => self.to_wake.push_back(stream),
                Action::Call(call) => {
                    if let Err(error) = self.limiter.send(&call, clock()) {
                        self.worker.handle_reply(call.id, Err(error), clock());
                    }
                }
                Action::Log(line) => log::warn!("{line}"),
                Action::Metric(metric, value) => self.metrics.record(metric, value),
            }
        }
    }

    fn release_streams(&mut self, now: Timestamp) {
        let mut released = 0;
        while released < MAX_RELEASES_PER_CALLBACK
            && let Some(id) = self.to_wake.pop_front()
        {
            if !self.worker.follows(id) {
                continue;
            }
            released += 1;
            let event = if host::act_on(id.0) { Event::Woken } else { Event::End };
            let step = self.handle(id, event, &HostStream::default(), || now);
            if event == Event::Woken && take_step(id, &step) == Flow::Continue {
                host::resume_request();
            }
        }
        if released > 0 {
            // A retired root has to be the current context to tell the host that it is done.
            if self.retired_at.is_some() {
                host::act_on(self.id);
            }
            self.carry_out_actions(|| now);
        }
    }

    fn deadline(&self, clock: impl Fn() -> Timestamp) -> Option<Timestamp> {
        if !self.to_wake.is_empty() {
            return Some(clock() + SHORTEST_PERIOD);
        }
        // Only a tick can end a retired root.
        let deadlines = [self.worker.poll_timeout(), self.uploads.next_trial_end()];
        deadlines.into_iter().flatten().min().or_else(|| self.retired_at.map(|_| clock() + TICK))
    }

    fn ensure_tick(&mut self, clock: impl Fn() -> Timestamp) {
        if let Some(deadline) = self.deadline(&clock) {
            self.timer.ensure(deadline, clock);
        }
    }
}

/// Acts in the current context, short of resuming a stream that goes on as it is.
fn take_step(id: StreamId, step: &Step) -> Flow {
    match step {
        Step::Continue => return Flow::Continue,
        Step::Hold => return Flow::Hold,
        Step::Wait | Step::ReadBody => {}
        Step::Respond(reply) => host::send(id.0, reply),
        Step::Close => host::close_connection(),
        Step::SendToOrigin(bytes) => host::resume_with(Body::Request, bytes),
        Step::SendToClient(bytes) => host::resume_with(Body::Response, bytes),
        Step::Reset => host::reset_stream(),
    }
    Flow::Pause
}
