//! The harness: what a test calls.

mod events;
mod failures;
mod readings;
mod sockets;

use std::rc::Rc;
use std::time::{Duration, SystemTime};

use events::{Event, Thread};
use levee::wire::live::Effect;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use rustc_hash::FxHashMap;
pub use sockets::Socket;

use crate::agenda::Agenda;
use crate::host::{Clock, Program, Proxy};
use crate::limiter::Central;
use crate::network::Network;
use crate::{OriginQueue, Rejected, Request, Response, Setup};

/// Stands for a request that has begun and may not have its response yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ticket(pub(crate) u64);

/// Proxies with `levee.wasm` loaded, an origin and the central limiter, on a clock that moves only
/// when told to.
pub struct Harness {
    /// Its `policy` is kept up to date, so that a crashed proxy restarts with the current file.
    setup: Setup,
    program: Program,
    proxies: Vec<Proxy>,
    central: Central,
    network: Network,
    /// How many requests the origin works on at a time. `None` is any number.
    capacity: Option<usize>,
    origin: OriginQueue,
    clock: Rc<Clock>,
    agenda: Agenda<(Thread, Event)>,
    random: Pcg64Mcg,
    /// Traffic reports have their own generator, so that they do not change which other calls a seed loses.
    random_for_reports: Pcg64Mcg,
    tickets: u64,
    responses: FxHashMap<Ticket, Response>,
}

impl Harness {
    /// Starts with [`Setup`]'s defaults. Panics if the module rejects the policy file.
    #[track_caller]
    pub fn new(policy: impl AsRef<[u8]>) -> Harness {
        Setup::new(policy).start().unwrap_or_else(|rejected| panic!("{rejected}"))
    }

    pub(crate) fn start(mut setup: Setup) -> Result<Harness, Rejected> {
        let (policy, keys) = (std::mem::take(&mut setup.policy), setup.keys.take());
        let mut harness = Harness {
            program: setup.module.as_deref().map_or_else(Program::levee, Program::compile),
            proxies: Vec::new(),
            central: Central::new(setup.store.clone()),
            network: Network::new(),
            capacity: None,
            origin: OriginQueue::default(),
            clock: Rc::new(Clock::new(setup.clock)),
            agenda: Agenda::default(),
            random: Pcg64Mcg::seed_from_u64(setup.seed),
            random_for_reports: Pcg64Mcg::seed_from_u64(!setup.seed),
            tickets: 0,
            responses: FxHashMap::default(),
            setup,
        };
        harness.proxies = (0..harness.setup.proxies).map(|_| harness.new_proxy()).collect();
        harness.reload(policy)?;
        keys.map_or(Ok(()), |keys| harness.reload_keys(keys))?;
        harness.start_limiter();
        Ok(harness)
    }

    /// Sends a request and waits for its response. The clock moves only if that takes time.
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
        let thread = self.choose_thread(&request);
        let (ticket, patience) = (self.next_ticket(), request.patience);
        let context = self.vm(thread).open(ticket, request, self.setup.use_remote_address);
        self.carry_out_effects(thread);
        if let Some(patience) = patience {
            self.schedule(patience, thread, Event::ClientLeaves { context });
        }
        ticket
    }

    /// Whether the response has come and is yet to be handed out.
    pub fn has_answer(&self, ticket: Ticket) -> bool {
        self.responses.contains_key(&ticket)
    }

    /// The response, if it has come. Each is handed out once.
    pub fn answer(&mut self, ticket: Ticket) -> Option<Response> {
        self.responses.remove(&ticket)
    }

    /// Moves the clock until the request has its response. Panics if it never will.
    pub fn finish(&mut self, ticket: Ticket) -> Response {
        loop {
            if let Some(response) = self.answer(ticket) {
                return response;
            }
            assert!(self.run_next(Duration::MAX), "the request hangs");
        }
    }

    /// Sends requests at one instant to each worker in turn, so that they interleave: a worker is
    /// often stopped between reading a counter and swapping it while others run.
    pub fn race(&mut self, requests: impl IntoIterator<Item = Request>) -> Vec<Response> {
        let mut tickets = Vec::new();
        let mut requests = requests.into_iter().peekable();
        for proxy in (0..self.setup.proxies).cycle() {
            for (index, request) in (0..self.setup.workers).zip(&mut requests) {
                let (vm, ticket) =
                    (Rc::clone(&self.proxies[proxy].threads[index]), self.next_ticket());
                let use_remote_address = self.setup.use_remote_address;
                let rival = move || _ = vm.borrow_mut().open(ticket, request, use_remote_address);
                self.proxies[proxy].process.borrow_mut().rivals.push(Box::new(rival));
                tickets.push(ticket);
            }
            let next_rival = || self.proxies[proxy].process.borrow_mut().rivals.pop();
            std::iter::from_fn(next_rival).for_each(|run| run());
            self.carry_out_all_effects(proxy);
            if requests.peek().is_none() {
                break;
            }
        }
        tickets.into_iter().map(|ticket| self.finish(ticket)).collect()
    }

    /// Lets time pass, with every tick and response that falls due in it.
    pub fn advance(&mut self, by: Duration) {
        let until = self.clock.elapsed.get() + by;
        while self.run_next(until) {}
        self.clock.elapsed.set(until);
    }

    /// Lets time pass until `time`, if that is still to come.
    pub fn advance_to(&mut self, time: SystemTime) {
        self.advance(time.duration_since(self.now()).unwrap_or_default());
    }

    /// The wall clock.
    pub fn now(&self) -> SystemTime {
        self.clock.wall()
    }

    /// Gives every proxy and the limiter a new policy file. In a proxy the old one serves the
    /// requests that it has begun. If the file is rejected, the old one stays.
    pub fn reload(&mut self, policy: impl AsRef<[u8]>) -> Result<(), Rejected> {
        self.reload_proxies(&policy)?;
        self.reload_limiter(policy)
    }

    /// Gives only the proxies a new policy file, as at the start of a rollout.
    pub fn reload_proxies(&mut self, policy: impl AsRef<[u8]>) -> Result<(), Rejected> {
        for proxy in 0..self.proxies.len() {
            self.proxies[proxy].configure(policy.as_ref())?;
            self.carry_out_all_effects(proxy);
        }
        self.setup.policy = policy.as_ref().into();
        Ok(())
    }

    /// Gives only the limiter a new policy file.
    pub fn reload_limiter(&mut self, policy: impl AsRef<[u8]>) -> Result<(), Rejected> {
        self.central.set_policy(policy.as_ref())
    }

    /// Gives the limiter a new keys file.
    pub fn reload_keys(&mut self, keys: impl AsRef<[u8]>) -> Result<(), Rejected> {
        self.central.set_keys(keys.as_ref())
    }

    /// Adds a live rule, as `levee block` and its kin do, and with none of their guards. Proxies follow it
    /// only with [`Setup::live_rules`].
    pub fn add_rule(&mut self, effect: Effect, lasts: Duration) {
        self.central.add_rule(self.random.random(), effect, self.now() + lasts, self.now());
    }

    /// Resets an account's usage, as `levee reset` does.
    pub fn reset(&mut self, account: &str) {
        self.central.reset(account, self.random.random(), self.clock.wall());
    }

    fn new_proxy(&mut self) -> Proxy {
        Proxy::new(self.program.clone(), Rc::clone(&self.clock), &self.setup, self.random.random())
    }

    fn choose_thread(&mut self, request: &Request) -> Thread {
        let proxy = self.choose("proxy", request.proxy, self.setup.proxies);
        Thread { proxy, index: self.choose("worker", request.worker, self.setup.workers) }
    }

    fn choose(&mut self, what: &str, asked: Option<usize>, among: usize) -> usize {
        let chosen = asked
            .unwrap_or_else(|| if among == 1 { 0 } else { self.random.random_range(0..among) });
        assert!(chosen < among, "there is no {what} {chosen}");
        chosen
    }

    fn next_ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }
}
