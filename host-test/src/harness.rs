//! The harness: sends requests, moves the clock, and runs whatever falls due.

use std::cell::RefMut;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use rustc_hash::FxHashMap;

use crate::agenda::Agenda;
use crate::host::{Clock, Effect, Program, Proxy, Vm};
use crate::{Rejected, Request, Response, Setup};

/// Stands for a request that has begun and may not have its answer yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ticket(u64);

enum Event {
    Tick { root: u32, generation: u64 },
    OriginAnswers { context: u32 },
    ClientLeaves { context: u32 },
}

/// A proxy with `levee.wasm` loaded, before an origin, on a clock that moves only when told to.
pub struct Harness {
    proxy: Proxy,
    clock: Rc<Clock>,
    /// Each event with the thread that it happens on.
    agenda: Agenda<(usize, Event)>,
    random: Pcg64Mcg,
    tickets: u64,
    answered: FxHashMap<Ticket, Response>,
    workers: usize,
    use_remote_address: bool,
}

impl Harness {
    /// Starts with [`Setup`]'s defaults. Panics if the module rejects the policy file.
    #[track_caller]
    pub fn new(policy: impl AsRef<[u8]>) -> Harness {
        Setup::new(policy).start().unwrap_or_else(|rejected| panic!("{rejected}"))
    }

    pub(crate) fn start(setup: Setup) -> Result<Harness, Rejected> {
        let program = setup.module.as_deref().map_or_else(Program::levee, Program::compile);
        let clock = Rc::new(Clock::new(setup.clock));
        let mut random = Pcg64Mcg::seed_from_u64(setup.seed);
        let proxy = Proxy::new(program, Rc::clone(&clock), setup.workers, random.random());
        proxy.process.borrow_mut().swap_conflicts = setup.swap_conflicts;
        let mut harness = Harness {
            proxy,
            clock,
            agenda: Agenda::new(),
            random,
            tickets: 0,
            answered: FxHashMap::default(),
            workers: setup.workers,
            use_remote_address: setup.use_remote_address,
        };
        harness.reload(&setup.policy)?;
        Ok(harness)
    }

    /// Sends a request and waits for its answer. The clock moves only if that takes time.
    pub fn send(&mut self, request: impl Into<Request>) -> Response {
        let ticket = self.begin(request);
        self.finish(ticket)
    }

    /// Sends `request` this many times, one after another, and counts those that reach the origin.
    pub fn admitted(&mut self, times: usize, request: &Request) -> usize {
        (0..times).filter(|_| self.send(request).forwarded).count()
    }

    /// Sends a request without waiting for it.
    pub fn begin(&mut self, request: impl Into<Request>) -> Ticket {
        let request = request.into();
        let worker = request.worker.unwrap_or_else(|| self.random.random_range(0..self.workers));
        assert!(worker < self.workers, "there is no worker {worker}");
        let (ticket, patience) = (self.next_ticket(), request.patience);
        let context = self.vm(worker).open(ticket, request, self.use_remote_address);
        self.carry_out_effects(worker);
        if let Some(patience) = patience {
            self.schedule(patience, worker, Event::ClientLeaves { context });
        }
        ticket
    }

    /// The answer, if it has come. Each is handed out once.
    pub fn answer(&mut self, ticket: Ticket) -> Option<Response> {
        self.answered.remove(&ticket)
    }

    /// Moves the clock until the request has its answer. Panics if it never will.
    pub fn finish(&mut self, ticket: Ticket) -> Response {
        loop {
            if let Some(response) = self.answer(ticket) {
                return response;
            }
            assert!(self.run_next(Duration::MAX), "the request hangs");
        }
    }

    /// Sends requests at one instant, a worker each, so that they interleave: a worker is often
    /// stopped between reading a counter and swapping it while others run.
    pub fn race(&mut self, requests: impl IntoIterator<Item = Request>) -> Vec<Response> {
        let mut tickets = Vec::new();
        let mut requests = requests.into_iter().peekable();
        while requests.peek().is_some() {
            for (worker, request) in (0..self.workers).zip(&mut requests) {
                let (vm, ticket) = (Rc::clone(&self.proxy.threads[worker]), self.next_ticket());
                let use_remote_address = self.use_remote_address;
                let rival = move || _ = vm.borrow_mut().open(ticket, request, use_remote_address);
                self.proxy.process.borrow_mut().rivals.push(Box::new(rival));
                tickets.push(ticket);
            }
            let next_rival = || self.proxy.process.borrow_mut().rivals.pop();
            std::iter::from_fn(next_rival).for_each(|run| run());
            (0..self.workers).for_each(|worker| self.carry_out_effects(worker));
        }
        tickets.into_iter().map(|ticket| self.finish(ticket)).collect()
    }

    /// Lets time pass, with every tick and answer that falls due in it.
    pub fn advance(&mut self, by: Duration) {
        let until = self.clock.elapsed.get() + by;
        while self.run_next(until) {}
        self.clock.elapsed.set(until);
    }

    /// Lets time pass until `time`, if that is still to come.
    pub fn advance_to(&mut self, time: SystemTime) {
        self.advance(time.duration_since(self.now()).unwrap_or_default());
    }

    /// The proxy's wall clock.
    pub fn now(&self) -> SystemTime {
        self.clock.wall()
    }

    /// Steps the wall clock, forward or back, with no time passing.
    pub fn set_clock(&mut self, time: SystemTime) {
        self.clock.set_wall(time);
    }

    /// Makes one worker read the clock this much too early.
    pub fn lag_clock(&mut self, worker: usize, lag: Duration) {
        self.vm(worker).state().clock_lag = lag;
    }

    /// Loads a new policy file beside the old one, which serves the requests that it has begun.
    /// If the module rejects the file, the old one stays.
    pub fn reload(&mut self, policy: impl AsRef<[u8]>) -> Result<(), Rejected> {
        let result = self.proxy.configure(policy.as_ref());
        (0..self.proxy.threads.len()).for_each(|thread| self.carry_out_effects(thread));
        result
    }

    /// A counter by its name in Envoy without `wasmcustom.`, such as `levee.policy.flood.refused`.
    /// Workers report every 100 ms, so [`advance`](Harness::advance) first.
    pub fn counter(&self, name: &str) -> Option<u64> {
        self.proxy.process.borrow().metric(name)
    }

    /// How many metrics the module has defined.
    pub fn metric_count(&self) -> usize {
        self.proxy.process.borrow().metrics.len()
    }

    /// Every line that the module has logged.
    pub fn logs(&self) -> Vec<String> {
        self.proxy.process.borrow().logs.clone()
    }

    /// How many keys the shared-data map holds.
    pub fn shared_keys(&self) -> usize {
        self.proxy.process.borrow().shared_data.len()
    }

    /// The size of all VMs' memories together.
    pub fn module_memory(&self) -> usize {
        self.proxy.threads.iter().map(|vm| vm.borrow().memory_bytes()).sum()
    }

    /// How often the module has called the host. These calls are most of its cost in Envoy.
    pub fn host_calls(&self) -> u64 {
        self.proxy.process.borrow().host_calls
    }

    fn vm(&self, thread: usize) -> RefMut<'_, Vm> {
        self.proxy.threads[thread].borrow_mut()
    }

    fn next_ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }

    fn schedule(&mut self, after: Duration, thread: usize, event: Event) {
        self.agenda.schedule(self.clock.elapsed.get() + after, (thread, event));
    }

    /// Runs the next event that is due by `until`, if there is one.
    fn run_next(&mut self, until: Duration) -> bool {
        let Some((at, (thread, event))) = self.agenda.pop(until) else { return false };
        self.clock.elapsed.set(at);
        self.run(thread, event);
        self.carry_out_effects(thread);
        true
    }

    fn run(&mut self, thread: usize, event: Event) {
        let ended = match event {
            Event::Tick { root, generation } => {
                let period = self.vm(thread).tick(root, generation);
                if let Some(period) = period {
                    self.schedule(period, thread, event);
                }
                None
            }
            Event::OriginAnswers { context } => self.vm(thread).answer(context),
            Event::ClientLeaves { context } => self.vm(thread).close(context),
        };
        self.answered.extend(ended);
    }

    fn carry_out_effects(&mut self, thread: usize) {
        loop {
            let Some(effect) = self.vm(thread).state().effects.pop_front() else { return };
            match effect {
                Effect::Timer { period: Duration::ZERO, .. } => {}
                Effect::Timer { root, generation, period } => {
                    self.schedule(period, thread, Event::Tick { root, generation });
                }
                Effect::Reply { context } => {
                    let ended = self.vm(thread).answer(context);
                    self.answered.extend(ended);
                }
                Effect::Forward { context } => {
                    let duration = self.vm(thread).forward(context);
                    match duration {
                        Some(Duration::ZERO) => self.run(thread, Event::OriginAnswers { context }),
                        Some(duration) => {
                            self.schedule(duration, thread, Event::OriginAnswers { context })
                        }
                        None => {}
                    }
                }
            }
        }
    }
}
