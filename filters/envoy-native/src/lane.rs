//! One of the core's workers behind a lock, and what carries out its actions.

use std::cell::OnceCell;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hashbrown::HashMap;
use levee::adapter::LINGER;
use levee::client::{CallError, CallId};
use levee::time::TICK;
use levee::worker::{Action, Event, Step};
use levee::{Stream, StreamId, Timestamp, Worker};

use crate::abi::{self, Level, Waker};
use crate::faults::guarded;
use crate::memory::NativeTable;
use crate::plugin::File;
use crate::{calls, locked, now, timer};

/// The core has the numbers at the top of the range for its own use.
const STREAM_IDS: u32 = 1 << 31;

pub struct Lane {
    file: Arc<File>,
    state: Mutex<State>,
}

struct State {
    worker: Worker<NativeTable>,
    /// For each stream that the worker has made wait, or may want to close.
    wakers: HashMap<StreamId, Waker, rustc_hash::FxBuildHasher>,
    /// The stream whose wake lets the next call start. Envoy delivers a wake after the other requests
    /// that it has ready, so those share the call.
    first_in_batch: Option<StreamId>,
    last_id: u32,
    /// How often the worker has been replaced after a panic.
    generation: u32,
    next_tick_at: Option<Timestamp>,
    retired_at: Option<Timestamp>,
}

/// Names a request or a connection to its lane.
#[derive(Clone, Copy)]
pub struct Ticket {
    id: StreamId,
    generation: u32,
}

pub struct Handled {
    pub step: Step,
    /// `None` if further events of the stream do not matter.
    pub ticket: Option<Ticket>,
}

impl Lane {
    pub fn new(file: &Arc<File>) -> Option<Arc<Lane>> {
        let state = State {
            worker: file.new_worker()?,
            wakers: HashMap::default(),
            first_in_batch: None,
            last_id: 0,
            generation: 0,
            next_tick_at: None,
            retired_at: None,
        };
        Some(Arc::new(Lane { file: Arc::clone(file), state: Mutex::new(state) }))
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// A stream's first event has no ticket. `None` if the worker has panicked, now or since that event.
    pub fn handle(
        self: &Arc<Lane>,
        ticket: Option<Ticket>,
        event: Event,
        stream: &impl Stream,
        waker: impl FnOnce() -> Waker,
    ) -> Option<Handled> {
        let time = OnceCell::new();
        let clock = || *time.get_or_init(now);
        let is_quiet = || event.may_be_quiet() && time.get().is_none();
        let handled = self.with_unless_quiet(is_quiet, clock, |state| {
            let ticket = ticket.unwrap_or_else(|| state.next_ticket());
            let (id, worker) = (ticket.id, &mut state.worker);
            if ticket.generation != state.generation {
                return None;
            }
            let step = worker.handle(id, event, stream, clock);
            let is_followed = event != Event::End && worker.follows(id);
            if !is_followed {
                state.forget_waker(id);
            } else if matches!(step, Step::Wait | Step::ReadBody) || worker.has_socket(id) {
                state.wakers.entry(id).or_insert_with(waker);
            }
            state.follow_batch(id, event, &step);
            Some(Handled { step, ticket: is_followed.then_some(ticket) })
        });
        handled.flatten()
    }

    /// For a stream that Envoy ends while its request goes on in another.
    pub fn forget_waker(&self, ticket: Ticket) {
        locked(&self.state).forget_waker(ticket.id);
    }

    pub fn take_reply(self: &Arc<Lane>, call: CallId, reply: Result<&[u8], CallError>) {
        self.with(|state| state.worker.handle_reply(call, reply, now()));
    }

    pub fn tick(self: &Arc<Lane>) {
        self.with(|state| {
            (state.next_tick_at, state.first_in_batch) = (None, None);
            state.worker.handle_timeout(now());
        });
        self.file.count_panics();
    }

    /// Takes note of the lane of a file that has been loaded in place of this one's.
    pub fn precede(self: &Arc<Lane>, successor: &Lane) {
        self.with(|state| state.worker.precede(&locked(&successor.state).worker));
    }

    pub fn retire(self: &Arc<Lane>) {
        self.with(|state| {
            let now = now();
            state.retired_at = Some(now);
            state.worker.retire(now);
            state.worker.flush_stats();
        });
    }

    /// Lets `act` use the worker, and carries out what that leads to. `None` after a panic.
    fn with<T>(self: &Arc<Lane>, act: impl FnOnce(&mut State) -> T) -> Option<T> {
        self.with_unless_quiet(|| false, now, act)
    }

    /// The same where `is_quiet` can tell afterwards that there is nothing to carry out.
    fn with_unless_quiet<T>(
        self: &Arc<Lane>,
        is_quiet: impl Fn() -> bool,
        clock: impl Fn() -> Timestamp,
        act: impl FnOnce(&mut State) -> T,
    ) -> Option<T> {
        let (mut state, mut new_calls) = (locked(&self.state), Vec::new());
        let result = guarded(|| {
            let result = act(&mut state);
            if is_quiet() {
                return result;
            }
            let is_batching = state.first_in_batch.is_some();
            state.worker.hold_calls(is_batching);
            while let Some(action) = state.worker.poll_action() {
                match action {
                    Action::Wake(id) => state.wakers.get(&id).into_iter().for_each(Waker::wake),
                    Action::Call(call) => new_calls.push(call),
                    Action::Log(line) => abi::log(Level::Warn, &line),
                    Action::Metric(metric, value) => self.file.metrics.record(metric, value),
                }
            }
            self.ensure_tick(&mut state, clock);
            result
        });
        if result.is_none() {
            self.start_again(&mut state);
            return None;
        }
        drop(state);
        if !new_calls.is_empty() {
            calls::send(self, new_calls);
        }
        result
    }

    /// Brings the next tick forward, unless it comes in time anyway.
    fn ensure_tick(self: &Arc<Lane>, state: &mut State, clock: impl Fn() -> Timestamp) {
        let Some(deadline) = state.worker.poll_timeout() else { return };
        let now = clock();
        // A tick that looks overdue may still be far off, because the clock has stepped forward.
        let is_in_time = state.next_tick_at.is_some_and(|at| at <= deadline && now <= at + TICK);
        // Connections outlive the config, and their permits have to be renewed.
        let is_done =
            |at| !state.worker.has_streams() && (state.worker.is_settled() || now - at > LINGER);
        let has_ended = || state.retired_at.is_some_and(is_done);
        if !is_in_time && !has_ended() {
            state.next_tick_at = Some(deadline.max(now));
            timer::set(self, Duration::from_millis((deadline - now).0.max(1)));
        }
    }

    /// A panic may have left the worker in any state, so it is replaced. Counters are kept. The streams
    /// that waited are woken, and find that their tickets are void.
    fn start_again(self: &Arc<Lane>, state: &mut State) {
        state.generation = state.generation.wrapping_add(1);
        state.wakers.drain().for_each(|(_, waker)| waker.wake());
        (state.next_tick_at, state.first_in_batch) = (None, None);
        if let Some(mut worker) = self.file.new_worker() {
            if state.retired_at.is_some() {
                worker.retire(now());
            }
            state.worker = worker;
        }
        calls::forget(self);
        timer::set(self, Duration::from_millis(TICK.0));
        self.file.count_panics();
    }
}

impl State {
    fn next_ticket(&mut self) -> Ticket {
        loop {
            self.last_id = (self.last_id + 1) % STREAM_IDS;
            let id = StreamId(self.last_id);
            if !self.worker.follows(id) {
                return Ticket { id, generation: self.generation };
            }
        }
    }

    fn follow_batch(&mut self, id: StreamId, event: Event, step: &Step) {
        if self.first_in_batch == Some(id) && (event == Event::Woken || *step != Step::Wait) {
            self.first_in_batch = None;
        } else if self.first_in_batch.is_none()
            && (event, step) == (Event::RequestHeaders, &Step::Wait)
            && self.worker.has_unsent_requests()
        {
            self.first_in_batch = Some(id);
            self.wakers.get(&id).into_iter().for_each(Waker::wake);
        }
    }

    fn forget_waker(&mut self, id: StreamId) {
        if !self.wakers.is_empty() {
            self.wakers.remove(&id);
        }
    }
}

#[cfg(test)]
mod tests {
    use levee::adapter::Peer;

    use super::*;
    use crate::abi::FilterConfig;
    use crate::plugin::Plugin;

    #[test]
    fn after_a_panic_the_lane_goes_on_with_its_counters_and_old_tickets_are_void() {
        let (main, envoy) = FilterConfig::detached();
        let file = br#"{"connections": {"concurrent": 2}}"#;
        let plugin = Plugin::start(main, &envoy, b"panics".into(), file.into()).unwrap();
        let (lane, peer) = (plugin.lane(0).unwrap(), Peer(b"192.0.2.1".into()));
        let handle = |ticket, event| lane.handle(ticket, event, &peer, Waker::default);
        let first = handle(None, Event::Connection).unwrap();

        assert!(lane.with(|_| panic!("a planted fault")).is_none());

        assert!(handle(first.ticket, Event::End).is_none());
        let steps = [(); 2].map(|()| handle(None, Event::Connection).unwrap().step);
        assert_eq!(steps, [Step::Continue, Step::Close]);
    }
}
