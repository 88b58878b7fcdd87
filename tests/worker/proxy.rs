//! A host for one worker, in which the test plays the clients, the clock and the limiter.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};

use levee::account::Identity;
use levee::client::{Call, CallError};
use levee::decision::{Assessment, PenaltyState};
use levee::local::{CounterStore, Table, Unshared};
use levee::telemetry::{Metric, Stats};
use levee::wire::{self, CallResponse, CounterResult, Item, ItemResult, Purpose, Receipt};
use levee::worker::{Action, Event, Setup, Step};
use levee::{Config, Millis, Request, Response, Stream, StreamId, Timestamp, Units, Worker};

/// A whole hour, so that no window ends by chance during a test.
const START: Timestamp = Timestamp(1_800_000_000_000);
pub const RECEIPT: Receipt = Receipt { at: START, epoch: 7 };

pub struct FakeStream {
    source: String,
    request_headers: Vec<(&'static str, &'static str)>,
    status: Option<u16>,
    response_headers: RefCell<HashMap<String, String>>,
    trailers: RefCell<HashMap<String, String>>,
}

impl FakeStream {
    pub fn get(path: &'static str) -> FakeStream {
        FakeStream {
            source: "203.0.113.7:50000".into(),
            request_headers: vec![(":method", "GET"), (":path", path)],
            status: None,
            response_headers: RefCell::default(),
            trailers: RefCell::default(),
        }
    }

    pub fn with_key(mut self, key: &'static str) -> FakeStream {
        self.request_headers.push(("x-api-key", key));
        self
    }

    pub fn with_source(self, source: String) -> FakeStream {
        FakeStream { source, ..self }
    }
}

impl Request for FakeStream {
    fn source_address(&self) -> Option<&[u8]> {
        Some(self.source.as_bytes())
    }

    fn headers(&self, name: &str) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
        let named = self.request_headers.iter().filter(move |(sent, _)| *sent == name);
        named.map(|(_, value)| value.as_bytes())
    }

    fn claim(&self, _: &str) -> Option<Cow<'_, [u8]>> {
        None
    }

    fn certificate(&self) -> Option<&[u8]> {
        None
    }
}

impl Response for FakeStream {
    fn status(&self) -> Option<u16> {
        self.status
    }

    fn response_header(&self, name: &str) -> Option<Vec<u8>> {
        self.response_headers.borrow().get(name).cloned().map(String::into_bytes)
    }

    fn trailer(&self, name: &str) -> Option<Vec<u8>> {
        self.trailers.borrow().get(name).cloned().map(String::into_bytes)
    }

    fn take_trailer(&self, name: &str) -> Option<Vec<u8>> {
        self.trailers.borrow_mut().remove(name).map(String::into_bytes)
    }

    fn take_header(&self, name: &str) -> Option<Vec<u8>> {
        self.response_headers.borrow_mut().remove(name).map(String::into_bytes)
    }

    fn set_header(&self, name: &str, value: &str) {
        self.response_headers.borrow_mut().insert(name.into(), value.into());
    }
}

/// No test here reads what the origin or the access log is told.
impl Stream for FakeStream {
    fn is_end(&self) -> bool {
        true
    }

    fn chunk(&self) -> Vec<u8> {
        Vec::new()
    }

    fn replace_chunk(&self, _: &[u8]) {}

    fn set_request_header(&self, _: &str, _: &str) {}
    fn remove_request_header(&self, _: &str) {}
    fn set_log_field(&self, _: &str, _: &str) {}
}

/// A [`Step`] with only the status of its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    Continue,
    Wait,
    Status(u32),
    Close,
}

impl From<Step> for Seen {
    fn from(step: Step) -> Seen {
        match step {
            Step::Continue => Seen::Continue,
            Step::Wait | Step::ReadBody => Seen::Wait,
            Step::Respond(reply) => Seen::Status(reply.status),
            Step::Close => Seen::Close,
            step => panic!("{step:?} is only for a WebSocket"),
        }
    }
}

pub fn table(shared: &Unshared, file: &str) -> Table<Unshared> {
    Table::open(shared.clone(), b"test", parse(file).slots, [1; 16], START).unwrap()
}

fn parse(file: &str) -> Config {
    Config::parse(file.as_bytes()).unwrap_or_else(|faults| panic!("{faults}"))
}

pub fn items(call: &Call) -> Vec<Item> {
    wire::decode::<wire::Call>(&call.body).expect("a call for decisions").items
}

/// The purpose of each of a call's items, with the units of its hits.
pub fn purposes(call: &Call) -> Vec<(Purpose, Units)> {
    let units = |item: &Item| item.hits.iter().map(|hit| hit.cost).sum();
    items(call).iter().map(|item| (item.purpose, units(item))).collect()
}

pub struct Proxy<S: CounterStore = Table<Unshared>> {
    worker: Worker<S>,
    now: Timestamp,
    calls: VecDeque<Call>,
    woken: Vec<u32>,
    counts: HashMap<usize, u64>,
}

impl Proxy {
    pub fn new(file: &str) -> Proxy {
        Proxy::over(table(&Unshared::default(), file), file)
    }
}

impl<S: CounterStore> Proxy<S> {
    pub fn over(store: S, file: &str) -> Proxy<S> {
        let setup = Setup {
            random: 1,
            reports_as: None,
            fetches_rules: false,
            is_transient: false,
            now: START,
        };
        Proxy {
            worker: Worker::new(parse(file), file.as_bytes(), store, setup),
            now: START,
            calls: VecDeque::new(),
            woken: Vec::new(),
            counts: HashMap::new(),
        }
    }

    pub fn step(&mut self, id: u32, event: Event, stream: &FakeStream) -> Step {
        let step = self.worker.handle(StreamId(id), event, stream, || self.now);
        self.take_actions();
        step
    }

    pub fn send(&mut self, id: u32, request: &FakeStream) -> Seen {
        self.step(id, Event::RequestHeaders, request).into()
    }

    pub fn request(&mut self, id: u32) -> Seen {
        self.send(id, &FakeStream::get("/"))
    }

    /// Takes the origin's response, and returns the headers that the client gets.
    pub fn respond(
        &mut self,
        id: u32,
        status: u16,
        headers: &[(&str, &str)],
    ) -> HashMap<String, String> {
        let stream = FakeStream { status: Some(status), ..FakeStream::get("/") };
        for (name, value) in headers {
            stream.set_header(name, value);
        }
        assert_eq!(self.step(id, Event::ResponseHeaders, &stream), Step::Continue);
        stream.response_headers.take()
    }

    pub fn send_trailer(&mut self, id: u32, name: &str, value: &str) {
        let stream = FakeStream::get("/");
        stream.trailers.borrow_mut().insert(name.into(), value.into());
        assert_eq!(self.step(id, Event::ResponseTrailers, &stream), Step::Continue);
    }

    pub fn end(&mut self, id: u32) {
        self.step(id, Event::End, &FakeStream::get("/"));
    }

    pub fn wake(&mut self, id: u32) -> Step {
        self.step(id, Event::Woken, &FakeStream::get("/"))
    }

    /// Wakes the streams that the worker has asked to have woken.
    pub fn release(&mut self) -> Vec<(u32, Seen)> {
        std::mem::take(&mut self.woken).into_iter().map(|id| (id, self.wake(id).into())).collect()
    }

    /// Lets time pass, with a timeout at each instant that the worker asks for and at no other.
    pub fn pass(&mut self, span: Millis) {
        let end = self.now + span;
        while let Some(deadline) = self.worker.poll_timeout().filter(|at| *at <= end) {
            self.now = self.now.max(deadline);
            self.worker.handle_timeout(self.now);
            self.take_actions();
            assert!(self.worker.poll_timeout().is_none_or(|next| next > self.now), "timer spins");
        }
        self.now = end;
    }

    /// Lets time pass until the worker makes a call, and returns how long that took.
    #[track_caller]
    pub fn pass_until_call(&mut self) -> Millis {
        let start = self.now;
        while self.calls.is_empty() {
            assert!(self.now - start < Millis::MINUTE, "no call within a minute");
            self.pass(Millis(1));
        }
        self.now - start
    }

    #[track_caller]
    pub fn next_call(&mut self) -> Call {
        self.calls.pop_front().expect("a call to the limiter")
    }

    pub fn unread_calls(&self) -> usize {
        self.calls.len()
    }

    pub fn end_call(&mut self, call: &Call, reply: Result<&[u8], CallError>) {
        self.worker.handle_reply(call.id, reply, self.now);
        self.take_actions();
    }

    /// Responds that each hit is charged, or else with `wait` that it is refused.
    pub fn answer(&mut self, call: &Call, identity: Identity, wait: Option<Millis>) {
        let counter = |hit: &wire::Hit| {
            let policy = &self.worker.config().policies[hit.policy];
            let rule = policy.shape().unwrap();
            let remaining = if wait.is_some() { 0 } else { rule.limit - 1 };
            let assessment = Assessment::new(policy.action, wait, PenaltyState::Immune);
            CounterResult {
                status: assessment.status(hit.policy, &rule, remaining, Millis::MINUTE),
                amount: None,
                receipt: wait.is_none().then_some(RECEIPT),
                lease: None,
                offences: None,
                usual: None,
            }
        };
        let result = |item: &Item| {
            let counters = item.hits.iter().map(counter).collect();
            Ok(ItemResult { identity, is_guess: false, counters })
        };
        let results = items(call).iter().map(result).collect();
        let response = CallResponse::Results { is_same_file: true, results, notes: Vec::new() };
        self.end_call(call, Ok(&wire::encode(&[], &response)));
    }

    pub fn admit(&mut self, call: &Call) {
        self.answer(call, Identity::default(), None);
    }

    /// Admits the next call, and returns its [`purposes`].
    #[track_caller]
    pub fn admit_next(&mut self) -> Vec<(Purpose, Units)> {
        let call = self.next_call();
        self.admit(&call);
        purposes(&call)
    }

    pub fn follows(&self, id: u32) -> bool {
        self.worker.follows(StreamId(id))
    }

    pub fn has_timeout(&self) -> bool {
        self.worker.poll_timeout().is_some()
    }

    /// The sum so far of the counter with this name.
    pub fn count(&self, name: &str) -> u64 {
        let position = Stats::names(&self.worker.config().policies).position(|own| own == name);
        self.counts.get(&position.expect("a counter's name")).copied().unwrap_or_default()
    }

    /// Checks that the worker has nothing more to say, and that its timer stops.
    #[track_caller]
    pub fn assert_comes_to_rest(&mut self) {
        self.pass(Millis::MINUTE);
        assert_eq!(self.calls.iter().map(purposes).collect::<Vec<_>>(), Vec::<Vec<_>>::new());
        assert!(self.worker.is_settled());
        assert_eq!(self.worker.poll_timeout(), None);
    }

    fn take_actions(&mut self) {
        while let Some(action) = self.worker.poll_action() {
            match action {
                Action::Wake(id) => self.woken.push(id.0),
                Action::Call(call) => self.calls.push_back(call),
                Action::Metric(Metric::Counter(position), count) => {
                    *self.counts.entry(position).or_default() += count;
                }
                Action::Metric(..) | Action::Log(_) => {}
            }
        }
    }
}
