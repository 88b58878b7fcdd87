//! Everything that one worker thread does about one policy file. Events go in, and actions come out.
//!
//! A host calls [`Worker::handle`], [`Worker::handle_reply`] or [`Worker::handle_timeout`] when something
//! happens. After each it calls [`Worker::poll_action`] until that returns `None`, and sets its timer
//! by [`Worker::poll_timeout`].

mod clearings;
mod interface;

use alloc::collections::VecDeque;
use alloc::sync::Arc;

use hashbrown::{HashMap, HashSet};
use rustc_hash::FxBuildHasher;

use self::clearings::{Resets, carry_out_an_unblock};
pub use self::interface::{Action, Event, Interest, Setup};
use crate::admission::{FairQueues, Queue};
use crate::client::{CallError, CallId, CentralClient, SideCall, SideCalls};
use crate::config::{self, Config};
pub use crate::exchange::Step;
use crate::exchange::{Context, Exchange, HeldBodies, Intake, Sockets};
use crate::live::Feed;
use crate::local::{AddressAudit, ConnectionDecision, CounterStore, LocalLimiter};
use crate::matching::Caller;
use crate::prelude::*;
use crate::request::{self, Stream, StreamId};
use crate::response::{Reply, reserved_headers};
use crate::telemetry::{Output, Reporter, Stat, Telemetry};
use crate::time::{Millis, Timestamp};

pub struct Worker<S: CounterStore> {
    context: Context<S>,
    intake: Intake,
    sockets: Sockets,
    address_audit: AddressAudit,
    exchanges: HashMap<StreamId, Exchange, FxBuildHasher>,
    actions: VecDeque<Action>,
    /// Whether the next call to the limiter should also carry what could have waited.
    has_just_ticked: bool,
    holds_calls: bool,
    /// The headers that the origin relies on, which clients must not be able to send.
    reserved_headers: Vec<&'static str>,
    /// How often permits are looked at for renewal, if there can be any.
    renewal_interval: Option<Millis>,
    renewed_at: Timestamp,
    /// Whether a policy needs to know when each request's body ends.
    times_origin: bool,
    resets: Resets,
    /// `None` if the worker fetches no live rules.
    feed: Option<Feed>,
}

impl<S: CounterStore> Worker<S> {
    /// `file` is the text of `config`.
    pub fn new(config: Config, file: &[u8], store: S, setup: Setup) -> Worker<S> {
        let config = Arc::new(config);
        let feed = (setup.reports_as.clone().filter(|_| setup.fetches_rules))
            .map(|name| Feed::new(Arc::clone(&config), store.proxy_id(), name, setup.is_transient));
        let reporter =
            setup.reports_as.map(|name| Reporter::new(store.proxy_id(), name, setup.random));
        let mut telemetry = Telemetry::new(Arc::clone(&config), reporter);
        if !config.notes.is_empty() && store.is_first("notes", config.digest) {
            config.notes.iter().for_each(|note| telemetry.log(note.to_string()));
        }
        let rules = config
            .policies
            .iter()
            .filter_map(config::Policy::shape)
            .chain(config.connections.concurrent);
        let renewal_age =
            rules.filter(|rule| rule.holds_permits()).map(|rule| rule.renewal_age()).min();
        let times_origin = config.policies.iter().any(config::Policy::is_adaptive);
        // An adaptive limit takes permits back from long polls when it looks at them.
        let longest_interval = if times_origin { Millis::SECOND } else { Millis(u64::MAX) };
        let mut worker = Worker {
            times_origin,
            feed,
            intake: Intake::new(&config),
            sockets: Sockets::new(Arc::clone(&config), setup.random),
            address_audit: AddressAudit::new(&config),
            exchanges: HashMap::default(),
            actions: VecDeque::new(),
            has_just_ticked: false,
            holds_calls: false,
            reserved_headers: reserved_headers(&config),
            renewal_interval: renewal_age.map(|age| Millis(age.0 / 4).min(longest_interval)),
            renewed_at: Timestamp::default(),
            resets: Resets::default(),
            context: Context {
                local: LocalLimiter::new(store),
                client: CentralClient::new(&config, file, setup.random),
                side_calls: SideCalls::default(),
                queue: Queue::default(),
                fair_queues: FairQueues::new(setup.random),
                uploads: HashSet::default(),
                last_stand_in: setup.random,
                bodies: HeldBodies::new(setup.is_transient),
                llm_calls: HashMap::default(),
                telemetry,
                ready_requests: 0,
                rounds: 0,
                now: setup.now,
                config,
            },
        };
        worker.refresh_rules();
        worker
    }

    /// The policy file, with the live rules that are in force.
    pub fn config(&self) -> &Config {
        &self.context.config
    }

    /// Whether further events of this stream matter. Sending others does no harm.
    pub fn follows(&self, id: StreamId) -> bool {
        self.exchanges.contains_key(&id) || self.sockets.has(id)
    }

    /// Whether this stream is a WebSocket or its handshake. The worker needs its headers with every event.
    pub fn has_socket(&self, id: StreamId) -> bool {
        self.sockets.has(id)
    }

    /// Call this when the host has loaded a file in place of this worker's, with that file's worker. The
    /// sockets that are open here then close if the new file denies their callers.
    pub fn precede(&mut self, successor: &Worker<S>) {
        self.sockets.set_successor(Arc::clone(&successor.context.config));
    }

    pub fn interest(&self, id: StreamId) -> Interest {
        let exchange = self.exchanges.get(&id);
        Interest {
            awaits_body: exchange.is_some_and(Exchange::is_reading_body),
            watches_bodies: self.context.has_llm_call(id),
            holds_permit: exchange.is_some_and(Exchange::holds_permit),
            watches_socket: self.sockets.has(id),
            reads_frames: self.sockets.reads(id),
        }
    }

    /// Whether the worker is going to read this request's body, and needs its headers again for that.
    pub fn holds_body(&self, id: StreamId) -> bool {
        self.context.bodies.holds(id)
    }

    /// Whether it follows any request or connection.
    pub fn has_streams(&self) -> bool {
        !self.exchanges.is_empty() || !self.sockets.is_empty()
    }

    /// Whether requests wait for a call to take them.
    pub fn has_unsent_requests(&self) -> bool {
        self.context.client.unsent_requests() > 0
    }

    /// While this is set, no call for decisions starts. A host that knows when its present batch of
    /// requests ends can so have them all share one.
    pub fn hold_calls(&mut self, holds_calls: bool) {
        self.holds_calls = holds_calls;
    }

    /// Whether nothing is left to tell the limiter or to hear from it.
    pub fn is_settled(&self) -> bool {
        let Context { client, side_calls, telemetry, ready_requests, .. } = &self.context;
        client.is_settled()
            && *ready_requests == 0
            && !telemetry.has_unreported()
            && !side_calls.is_reporting()
    }

    /// `clock` is read only if the event needs the time, because that is a call into the host.
    pub fn handle(
        &mut self,
        id: StreamId,
        event: Event,
        stream: &impl Stream,
        clock: impl Fn() -> Timestamp,
    ) -> Step {
        if !self.sockets.has(id) {
            return self.handle_for_exchange(id, event, stream, clock);
        }
        let exchange = self.exchanges.get(&id);
        let (has_exchange, is_released) =
            (exchange.is_some(), exchange.is_none_or(Exchange::is_released));
        let step = self.handle_for_socket(id, event, is_released, stream, &clock);
        if !has_exchange || step == Step::Reset {
            return step;
        }
        let handshakes_step = self.handle_for_exchange(id, event, stream, clock);
        if is_released { step } else { handshakes_step }
    }

    /// `is_released` tells whether the handshake has gone on to the origin.
    fn handle_for_socket(
        &mut self,
        id: StreamId,
        event: Event,
        is_released: bool,
        stream: &impl Stream,
        clock: impl Fn() -> Timestamp,
    ) -> Step {
        let Worker { sockets, context, .. } = self;
        match event {
            Event::RequestBody if sockets.reads(id) => {
                context.now = clock();
                let is_traffic = stream.chunk_len() > 0;
                let step = sockets.take_request_chunk(id, is_released, stream, context);
                if is_traffic {
                    self.note_traffic();
                }
                return step;
            }
            Event::RequestTrailers => return sockets.take_request_trailers(id),
            Event::ResponseBody => return sockets.take_response_chunk(id, stream, clock),
            Event::Woken => {
                context.now = clock();
                return sockets.wake(id, stream, context);
            }
            Event::ResponseHeaders => {
                context.now = clock();
                sockets.take_response_headers(id, stream, context);
            }
            Event::End => {
                context.now = clock();
                sockets.end(id, context);
            }
            Event::Connection
            | Event::RequestHeaders
            | Event::RequestBody
            | Event::ResponseTrailers => {}
        }
        Step::Continue
    }

    fn handle_for_exchange(
        &mut self,
        id: StreamId,
        event: Event,
        stream: &impl Stream,
        clock: impl FnOnce() -> Timestamp,
    ) -> Step {
        let mut known = match event {
            Event::Connection | Event::RequestHeaders => None,
            _ => self.take(id),
        };
        let ends_upload = self.times_origin && self.follow_upload(id, event, stream);
        if ends_upload || needs_time(event, stream, known.as_ref()) {
            self.context.now = clock();
        }
        let context = &mut self.context;
        if let Some(exchange) = known.as_mut().filter(|_| ends_upload) {
            exchange.end_upload(id, context);
        }
        if event == Event::RequestBody
            && let Some(call) = context.llm_call(id)
        {
            call.take_request_chunk(stream);
        }
        let (step, exchange) = match (event, known) {
            (Event::Connection, _) => self.accept_connection(stream),
            (Event::RequestHeaders, _) => {
                let exchange = self.start_request(id, stream);
                self.move_on(id, exchange, stream)
            }
            (Event::RequestBody | Event::RequestTrailers, Some(exchange))
                if exchange.is_released() =>
            {
                (Step::Continue, Some(exchange))
            }
            (Event::RequestBody, Some(exchange)) => {
                context.bodies.add_chunk(id, stream, context.now);
                self.move_on(id, exchange, stream)
            }
            (Event::RequestTrailers, Some(exchange)) => {
                context.bodies.end_at_trailers(id);
                self.actions.push_back(Action::Wake(id));
                (Step::Wait, Some(exchange))
            }
            (Event::Woken, Some(exchange)) => self.move_on(id, exchange, stream),
            (Event::Woken, None) => (Step::Wait, None),
            (Event::ResponseHeaders, Some(exchange)) if exchange.withholds_body() => {
                exchange.take_early_response(id, stream, context)
            }
            (Event::ResponseHeaders, Some(exchange)) => {
                (Step::Continue, exchange.respond(id, stream, context))
            }
            (Event::ResponseBody, Some(exchange)) => {
                (Step::Continue, exchange.take_response_chunk(id, stream, context))
            }
            (Event::ResponseTrailers, Some(exchange)) => {
                (Step::Continue, exchange.take_trailers(id, stream, context))
            }
            (Event::End, Some(exchange)) => (Step::Continue, exchange.end(id, context)),
            (_, None) => (Step::Continue, None),
        };
        self.keep(id, exchange);
        step
    }

    /// Returns whether the event is the end of a request's body.
    fn follow_upload(&mut self, id: StreamId, event: Event, stream: &impl Stream) -> bool {
        match event {
            Event::RequestHeaders if !stream.is_end() => {
                self.context.uploads.insert(id);
                false
            }
            Event::RequestBody if stream.is_end() => self.context.uploads.remove(&id),
            Event::RequestTrailers => self.context.uploads.remove(&id),
            _ => false,
        }
    }

    /// Takes the body of the limiter's response to a call, or the reason that there is none.
    pub fn handle_reply(&mut self, call: CallId, reply: Result<&[u8], CallError>, now: Timestamp) {
        self.context.now = now;
        match self.context.side_calls.close(call) {
            Some(SideCall::Report) if reply == Err(CallError::NotUnderstood) => {
                self.context.telemetry.note_report_not_understood(now);
            }
            Some(SideCall::Report) => self.resets.carry_out(reply.ok(), &mut self.context),
            Some(SideCall::Rules) => {
                Feed::receive(reply.unwrap_or_default(), self.context.local.store(), now);
                self.refresh_rules();
            }
            Some(SideCall::UsagePage(stream)) => self.take_usage_page(stream, reply.ok()),
            None => {
                let (client, mut around) = self.context.client_and_surroundings();
                client.handle_reply(call, reply, &mut around);
                self.apply_updates();
            }
        }
    }

    /// Call this at the time that [`poll_timeout`](Worker::poll_timeout) gave. Earlier does no harm.
    pub fn handle_timeout(&mut self, now: Timestamp) {
        (self.context.now, self.has_just_ticked) = (now, true);
        self.renew_permits();
        self.follow_rules();
        self.context.bodies.handle_timeout(now);
        self.sockets.handle_timeout(now);
        let (client, mut around) = self.context.client_and_surroundings();
        client.handle_timeout(&mut around);
        self.apply_updates();
        while let Some(id) = self.context.queue.pop_due(now) {
            self.change(id, |exchange, context| Some(exchange.take_turn(id, context)));
        }
        self.serve_fair_queues();
        self.flush_stats();
        let Context { telemetry, local, side_calls, .. } = &mut self.context;
        if let Some(report) = telemetry.handle_timeout(|| local.store().percent_used(now), now) {
            self.actions.push_back(Action::Call(side_calls.report(&report)));
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        while let Some((id, result)) = self.context.fair_queues.poll_result() {
            self.change(id, |exchange, context| {
                Some(exchange.take_permit_result(id, result, context))
            });
        }
        let Context { local, client, side_calls, telemetry, bodies, now, .. } = &mut self.context;
        let is_tick = core::mem::take(&mut self.has_just_ticked);
        let call = if self.holds_calls {
            None
        } else {
            client.poll_call(is_tick, telemetry.stats(), *now)
        };
        if let Some(call) = call.or_else(|| side_calls.poll_call()) {
            return Some(Action::Call(call));
        }
        if let Some(action) = self.actions.pop_front() {
            return Some(action);
        }
        if let Some(id) = bodies.poll_given_up().or_else(|| self.sockets.poll_wake()) {
            return Some(Action::Wake(id));
        }
        // An admitted connection counts nothing else that would bring a flush about.
        telemetry.stats().add(Stat::Eviction, local.take_evictions());
        if telemetry.needs_flush() {
            self.flush_stats();
        }
        Some(match self.context.telemetry.poll_output()? {
            Output::Log(line) => Action::Log(line),
            Output::Metric(metric, value) => Action::Metric(metric, value),
        })
    }

    /// When [`handle_timeout`](Worker::handle_timeout) is next needed, if at all.
    pub fn poll_timeout(&self) -> Option<Timestamp> {
        let Context { client, queue, fair_queues, bodies, telemetry, now, .. } = &self.context;
        let renewal = self.renewal_interval.filter(|_| !self.exchanges.is_empty());
        let waits = [
            telemetry.next_timeout(),
            client.next_timeout(*now),
            queue.next_timeout(*now),
            fair_queues.next_timeout(*now),
            bodies.next_timeout(),
            self.sockets.next_timeout(*now),
            renewal,
            self.feed.as_ref().and_then(|feed| feed.next_timeout(*now)),
        ];
        Some(*now + waits.into_iter().flatten().min()?)
    }

    fn start_request(&mut self, id: StreamId, stream: &impl Stream) -> Exchange {
        self.note_traffic();
        let config = Arc::clone(&self.context.config);
        let caller = Caller::new(stream, &config);
        if caller.is_for_usage_page() {
            return self.intake.start_usage_page(id, &caller, &config, &mut self.context);
        }
        for name in &self.reserved_headers {
            // Changing a header makes Envoy find the route again, so only those that were sent are removed.
            if stream.headers(name).next().is_some() {
                stream.remove_request_header(name);
            }
        }
        // A handshake never ends with its headers, so most requests are spared a look at them.
        if !stream.is_end()
            && request::asks_for_websocket(stream)
            && let Err(outcome) = self.sockets.open(id, stream, self.context.now)
        {
            return Exchange::turned_away(id, outcome, &mut self.context);
        }
        let exchange = self.intake.start(id, &caller, &config, &mut self.context);
        let Context { local, telemetry, now, .. } = &mut self.context;
        self.address_audit.inspect(&caller, &config.client_ip, local, telemetry.stats(), *now);
        exchange
    }

    /// Takes a request that is held as far toward the origin as it can go.
    fn move_on(
        &mut self,
        id: StreamId,
        exchange: Exchange,
        stream: &impl Stream,
    ) -> (Step, Option<Exchange>) {
        let context = &mut self.context;
        exchange.take_body(id, stream, &mut self.intake, context).release(id, stream, context)
    }

    fn accept_connection(&mut self, stream: &impl Stream) -> (Step, Option<Exchange>) {
        let Context { config, local, telemetry, now, .. } = &mut self.context;
        match local.decide_connection(config, stream.source_address().unwrap_or_default(), *now) {
            ConnectionDecision::Admitted(permit) => {
                return (Step::Continue, permit.map(Exchange::connection));
            }
            ConnectionDecision::Limited(_) if config.is_shadow => {
                telemetry.stats().add(Stat::ShadowConnection, 1);
                return (Step::Continue, None);
            }
            ConnectionDecision::Limited(peer) => telemetry.observe_closed_connection(peer, None),
            ConnectionDecision::Blocked(peer, policy, left) => {
                telemetry.observe_closed_connection(peer, Some((policy, *now + left)))
            }
        }
        (Step::Close, None)
    }

    fn apply_updates(&mut self) {
        while let Some((id, update)) = self.context.client.poll_update() {
            if self.sockets.has_round(id) {
                self.sockets.update(id, update, &mut self.context);
            } else {
                self.change(id, |exchange, context| exchange.update(id, update, context));
            }
        }
        let is_running = |id| self.exchanges.contains_key(&id);
        self.context.client.backlog().free_late_permits(is_running, self.context.now);
    }

    fn take_usage_page(&mut self, stream: StreamId, response: Option<&[u8]>) {
        self.change(stream, |exchange, _| Some(exchange.take_usage_page(response)));
        // If the limiter has failed, the questions that wait for their turn would fail too.
        if Reply::is_usage_unavailable(response) {
            for waiting in self.context.side_calls.take_waiting() {
                self.change(waiting, |exchange, _| Some(exchange.take_usage_page(None)));
            }
        }
    }

    /// A transient proxy has no tick while it is idle, so a rule may have ended unnoticed.
    fn note_traffic(&mut self) {
        let Some(feed) = &mut self.feed else { return };
        feed.note_traffic();
        if feed.has_ended_rule(self.context.now) {
            self.refresh_rules();
        }
    }

    fn follow_rules(&mut self) {
        let now = self.context.now;
        if self.feed.as_ref().is_some_and(|feed| feed.is_due(now)) {
            self.refresh_rules();
            let store = self.context.local.store();
            if let Some(question) = self.feed.as_mut().and_then(|feed| feed.take_turn(store, now)) {
                let call = self.context.side_calls.ask_for_rules(&question);
                self.actions.push_back(Action::Call(call));
            }
        }
        if let Some(feed) = &mut self.feed {
            carry_out_an_unblock(feed, &mut self.context);
        }
    }

    fn refresh_rules(&mut self) {
        let Context { config, local, client, telemetry, now, .. } = &mut self.context;
        if let Some(changed) = self.feed.as_mut().and_then(|feed| feed.refresh(local.store(), *now))
        {
            self.intake = Intake::new(&changed);
            self.sockets.set_config(&changed);
            client.set_config(&changed);
            telemetry.set_config(&changed);
            *config = changed;
        }
    }

    fn serve_fair_queues(&mut self) {
        let Context { fair_queues, local, telemetry, now, .. } = &mut self.context;
        fair_queues.handle_timeout(local, *now);
        for (policy, limit, is_overloaded) in fair_queues.take_changed_limits() {
            telemetry.observe_adaptive_limit(policy, limit, is_overloaded);
        }
        while let Some(id) = self.context.fair_queues.poll_review(self.context.now) {
            if let Some(exchange) = self.exchanges.get_mut(&id) {
                exchange.renew_permits(id, &mut self.context);
            }
        }
    }

    fn renew_permits(&mut self) {
        let now = self.context.now;
        if self.renewal_interval.is_some_and(|interval| !self.renewed_at.is_within(interval, now)) {
            self.renewed_at = now;
            for (id, exchange) in &mut self.exchanges {
                exchange.renew_permits(*id, &mut self.context);
            }
        }
    }

    /// Call this when the policy file has been replaced. The worker then sends its last report, and leaves
    /// the live rules to the worker that has the new file.
    pub fn retire(&mut self, now: Timestamp) {
        self.context.now = now;
        self.feed = None;
        self.context.client.retire();
        self.context.telemetry.retire();
    }

    /// Turns the counts so far into actions without waiting for a tick, as before the worker is dropped.
    pub fn flush_stats(&mut self) {
        let Context { config, local, client, telemetry, .. } = &mut self.context;
        telemetry.flush(client.is_healthy(), |topic| local.store().is_first(topic, config.digest));
    }

    /// Moves a stored exchange on, and has its stream woken if that makes it ready.
    fn change(
        &mut self,
        id: StreamId,
        change: impl FnOnce(Exchange, &mut Context<S>) -> Option<Exchange>,
    ) {
        let Some(exchange) = self.take(id) else { return };
        let exchange = change(exchange, &mut self.context);
        if exchange.as_ref().is_some_and(Exchange::needs_waking) {
            self.actions.push_back(Action::Wake(id));
        }
        self.keep(id, exchange);
    }

    fn take(&mut self, id: StreamId) -> Option<Exchange> {
        let exchange = self.exchanges.remove(&id)?;
        self.context.ready_requests -= usize::from(exchange.is_ready());
        Some(exchange)
    }

    fn keep(&mut self, id: StreamId, exchange: Option<Exchange>) {
        if let Some(exchange) = exchange {
            self.context.ready_requests += usize::from(exchange.is_ready());
            self.exchanges.insert(id, exchange);
            return;
        }
        if self.context.has_llm_call(id) {
            self.context.end_llm_call(id);
        }
        if self.times_origin {
            self.context.uploads.remove(&id);
        }
    }
}

/// Whether handling this event needs the time. Reading it is a call into the host.
fn needs_time(event: Event, stream: &impl Stream, exchange: Option<&Exchange>) -> bool {
    match event {
        Event::Connection | Event::RequestHeaders | Event::Woken | Event::End => true,
        Event::RequestBody | Event::RequestTrailers => {
            exchange.is_some_and(|exchange| !exchange.is_released())
        }
        Event::ResponseHeaders | Event::ResponseTrailers => {
            exchange.is_some_and(Exchange::needs_time_for_response)
        }
        Event::ResponseBody => {
            stream.is_end() && exchange.is_some_and(Exchange::needs_time_for_response)
        }
    }
}
