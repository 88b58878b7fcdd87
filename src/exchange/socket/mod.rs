//! A worker's WebSockets, from the handshake to the end.
//!
//! Each is reviewed now and then, so that it closes when its caller is shut out. Only those whose messages
//! a policy counts have their bytes read. The handshake itself is an exchange like any other request.

mod closing;
mod counting;
mod downstream;
mod messages;
mod review;
mod upstream;

use alloc::collections::VecDeque;
use alloc::sync::Arc;

use closing::Reason;
use counting::Counting;
use hashbrown::HashMap;
use messages::Messages;
use review::Review;
use rustc_hash::FxBuildHasher;

use super::{Context, Step};
use crate::client::Update;
use crate::config::{Config, Policy};
use crate::decision::Outcome;
use crate::hash::stable_hash;
use crate::local::CounterStore;
use crate::matching::{self, Caller, Match, Matcher};
use crate::prelude::*;
use crate::request::{self, Stream, StreamId};
use crate::telemetry::Stat;
use crate::time::{Millis, TICK, Timestamp};
use crate::wire::Principal;

/// The bytes that wait in one worker, past which more than a few are left with the host.
const BUDGET: usize = 64 << 20;
const REVIEW_INTERVAL: Millis = Millis::SECOND;
/// Reviews are spread out, so that no request waits behind many. This comes to 3,200 a second.
const REVIEWS_AT_ONCE: usize = 32;
const REVIEW_PAUSE: Millis = Millis(10);
/// How often a socket's reviews may ask the limiter something.
const QUESTION_INTERVAL: Millis = Millis(2_000);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The origin has yet to agree to the upgrade.
    Opening,
    Open,
    /// The host has been told to reset the stream.
    Reset,
}

struct Socket {
    phase: Phase,
    /// The value of the part `connection`, which no other socket on any proxy has.
    number: u64,
    /// `None` if no policy counts them.
    messages: Option<Box<Messages>>,
    /// The version of the rules under which it need not be reviewed again.
    cleared_under: Option<u32>,
    is_review_due: bool,
    asked_at: Timestamp,
    /// Whether it was open when the policy file was replaced.
    is_inherited: bool,
}

enum RoundOwner {
    Socket(StreamId),
    /// The round has outlived its socket.
    Ended(Box<Messages>),
}

/// A policy file, with a matcher that also finds the policies which count messages.
struct Rules {
    config: Arc<Config>,
    /// Built on first use, since most workers never see a socket.
    matcher: Option<Matcher>,
}

impl Rules {
    fn new(config: Arc<Config>) -> Rules {
        Rules { config, matcher: None }
    }

    fn parts(&mut self) -> (&Config, &mut Matcher) {
        let policies = &self.config.policies;
        (&self.config, self.matcher.get_or_insert_with(|| Matcher::for_sockets(policies)))
    }
}

pub(crate) struct Sockets {
    sockets: HashMap<StreamId, Socket, FxBuildHasher>,
    /// The rounds that wait for the limiter.
    rounds: HashMap<StreamId, RoundOwner, FxBuildHasher>,
    rules: Rules,
    /// The file that has replaced this worker's.
    successor: Option<Rules>,
    /// Changes whenever either of those does.
    version: u32,
    random: u64,
    opened: u64,
    /// Every open socket, with when its turn last came. The longest ago is first.
    turns: VecDeque<(StreamId, Timestamp)>,
    reviewed_at: Timestamp,
    closing: Vec<StreamId>,
    to_wake: VecDeque<StreamId>,
    /// The sum of the sockets' weights.
    weight: usize,
}

impl Sockets {
    pub fn new(config: Arc<Config>, random: u64) -> Sockets {
        Sockets {
            sockets: HashMap::default(),
            rounds: HashMap::default(),
            rules: Rules::new(config),
            successor: None,
            version: 0,
            random,
            opened: 0,
            turns: VecDeque::new(),
            reviewed_at: Timestamp::default(),
            closing: Vec::new(),
            to_wake: VecDeque::new(),
            weight: 0,
        }
    }

    /// Takes the same policy file with other live rules.
    pub fn set_config(&mut self, config: &Arc<Config>) {
        self.rules = Rules::new(Arc::clone(config));
        self.version = self.version.wrapping_add(1);
    }

    pub fn set_successor(&mut self, config: Arc<Config>) {
        self.successor = (!self.sockets.is_empty()).then(|| Rules::new(config));
        self.version = self.version.wrapping_add(1);
        self.sockets.values_mut().for_each(|socket| socket.is_inherited = true);
    }

    pub fn is_empty(&self) -> bool {
        self.sockets.is_empty()
    }

    pub fn has(&self, id: StreamId) -> bool {
        !self.sockets.is_empty() && self.sockets.contains_key(&id)
    }

    /// Starts to follow a handshake. The error tells why it has to be turned away.
    pub fn open(
        &mut self,
        id: StreamId,
        stream: &impl Stream,
        now: Timestamp,
    ) -> Result<(), Outcome> {
        self.opened += 1;
        let number = stable_hash(&[&self.random.to_le_bytes(), &self.opened.to_le_bytes()]);
        let counting = self.find_policies(number, stream, now)?;
        let mask = (number as u32).to_le_bytes();
        let socket = Socket {
            phase: Phase::Opening,
            number,
            messages: counting.map(|counting| Box::new(Messages::new(counting, mask))),
            cleared_under: None,
            is_review_due: false,
            asked_at: Timestamp::default(),
            is_inherited: false,
        };
        self.sockets.insert(id, socket);
        Ok(())
    }

    /// Whether the policies count this socket's messages, so that its chunks have to be read.
    pub fn reads(&self, id: StreamId) -> bool {
        self.sockets.get(&id).is_some_and(|socket| socket.messages.is_some())
    }

    /// `can_hold` is false while the handshake's headers are held, as they are resumed together with its body.
    pub fn take_request_chunk(
        &mut self,
        id: StreamId,
        can_hold: bool,
        stream: &impl Stream,
        context: &mut Context<impl CounterStore>,
    ) -> Step {
        let has_memory = self.weight < BUDGET;
        self.change(id, context, &mut |messages, phase, context| match phase {
            Phase::Opening => messages.take_early_chunk(can_hold, stream, context),
            Phase::Open => messages.take_request_chunk(has_memory, stream, context),
            Phase::Reset => Step::Wait,
        })
    }

    /// Trailers would take the bytes that wait along to the origin.
    pub fn take_request_trailers(&self, id: StreamId) -> Step {
        let messages = self.sockets.get(&id).and_then(|socket| socket.messages.as_ref());
        if messages.is_some_and(|messages| messages.is_paused()) {
            Step::Wait
        } else {
            Step::Continue
        }
    }

    pub fn take_response_headers(
        &mut self,
        id: StreamId,
        response: &impl Stream,
        context: &mut Context<impl CounterStore>,
    ) {
        let Some(socket) =
            self.sockets.get_mut(&id).filter(|socket| socket.phase == Phase::Opening)
        else {
            return;
        };
        if !request::agrees_to_websocket(response) {
            // Bytes that came early never go on, and so neither may those that follow them.
            if socket.messages.as_ref().is_none_or(|messages| messages.weight() == 0) {
                self.end(id, context);
            }
            return;
        }
        socket.phase = Phase::Open;
        self.turns.push_back((id, context.now));
        self.change(id, context, &mut |messages, _, context| {
            messages.start(response, context);
            Step::Continue
        });
    }

    /// `clock` is read only for a socket that is closing.
    pub fn take_response_chunk(
        &mut self,
        id: StreamId,
        stream: &impl Stream,
        clock: impl FnOnce() -> Timestamp,
    ) -> Step {
        match self.sockets.get_mut(&id) {
            Some(Socket { phase: Phase::Open, messages: Some(messages), .. }) => {
                let now = if messages.is_closing() { clock() } else { Timestamp::default() };
                messages.take_response_chunk(stream, now)
            }
            _ => Step::Continue,
        }
    }

    pub fn wake(
        &mut self,
        id: StreamId,
        stream: &impl Stream,
        context: &mut Context<impl CounterStore>,
    ) -> Step {
        let Some(socket) = self.sockets.get_mut(&id).filter(|socket| socket.phase == Phase::Open)
        else {
            return Step::Wait;
        };
        if core::mem::take(&mut socket.is_review_due)
            && let Some(reason) = self.review(id, stream, context)
        {
            context.count(Stat::ClosedSocket);
            let can_say_why = self.change(id, context, &mut |messages, _, context| {
                if messages.close(reason, context.now) { Step::Wait } else { Step::Continue }
            }) == Step::Wait;
            if !can_say_why {
                return self.reset(id);
            }
        }
        if !self.reads(id) {
            return Step::Wait;
        }
        self.change(id, context, &mut |messages, _, context| messages.wake(stream, context))
    }

    /// Whether the limiter's client knows a round of messages by this id.
    pub fn has_round(&self, round: StreamId) -> bool {
        self.rounds.contains_key(&round)
    }

    pub fn update(
        &mut self,
        round: StreamId,
        update: Update,
        context: &mut Context<impl CounterStore>,
    ) {
        match self.rounds.get_mut(&round) {
            Some(&mut RoundOwner::Socket(id)) => {
                let mut update = Some(update);
                self.change(id, context, &mut |messages, _, context| {
                    if let Some(update) = update.take() {
                        messages.update(update, context);
                    }
                    Step::Wait
                });
            }
            Some(RoundOwner::Ended(messages)) => {
                messages.update(update, context);
                messages.settle(context);
                if messages.awaited_round().is_none() {
                    self.rounds.remove(&round);
                }
            }
            None => {}
        }
    }

    /// A round that is still out runs on, so that what it charges is settled.
    pub fn end(&mut self, id: StreamId, context: &mut Context<impl CounterStore>) {
        let Some(Socket { messages: Some(mut messages), .. }) = self.sockets.remove(&id) else {
            return;
        };
        self.weight -= messages.weight();
        messages.abandon(context);
        if let Some(round) = messages.awaited_round() {
            self.rounds.insert(round, RoundOwner::Ended(messages));
        }
    }

    pub fn poll_wake(&mut self) -> Option<StreamId> {
        self.to_wake.pop_front()
    }

    pub fn next_timeout(&self, now: Timestamp) -> Option<Millis> {
        let (_, last_turn) = self.turns.front()?;
        let until_turn = (*last_turn + REVIEW_INTERVAL - now).clamp(REVIEW_PAUSE, REVIEW_INTERVAL);
        Some(if self.closing.is_empty() { until_turn } else { until_turn.min(TICK) })
    }

    pub fn handle_timeout(&mut self, now: Timestamp) {
        if self.turns.is_empty() || self.reviewed_at.is_within(Millis(REVIEW_PAUSE.0 / 2), now) {
            return;
        }
        self.reviewed_at = now;
        self.closing.retain(|id| match self.sockets.get(id) {
            Some(Socket { phase: Phase::Open, messages: Some(messages), .. }) => {
                if messages.needs_waking(now) {
                    self.to_wake.push_back(*id);
                }
                true
            }
            _ => false,
        });
        let mut reviews = 0;
        while reviews < REVIEWS_AT_ONCE
            && let Some((id, _)) =
                self.turns.pop_front_if(|(_, last_turn)| !last_turn.is_within(REVIEW_INTERVAL, now))
        {
            let Some(socket) = self.sockets.get_mut(&id) else { continue };
            self.turns.push_back((id, now));
            let is_closing = socket.messages.as_ref().is_some_and(|messages| messages.is_closing());
            if socket.cleared_under != Some(self.version) && !is_closing {
                socket.is_review_due = true;
                self.to_wake.push_back(id);
                reviews += 1;
            }
        }
    }

    /// `None` if no policy counts the messages of this handshake's socket.
    fn find_policies(
        &mut self,
        number: u64,
        stream: &impl Stream,
        now: Timestamp,
    ) -> Result<Option<Counting>, Outcome> {
        if !self.rules.config.policies.iter().any(Policy::counts_messages) {
            return Ok(None);
        }
        let (config, matcher) = self.rules.parts();
        let (caller, mut matches) = (Caller::new(stream, config).on_socket(number), Vec::new());
        matching::find_matches(&caller, config, matcher, now, &mut matches)?;
        let policy_of = |matched: &Match| config.policies.get(matched.policy);
        matches.retain(|matched| policy_of(matched).is_some_and(Policy::counts_messages));
        if matches.is_empty() {
            return Ok(None);
        }
        let credential = matching::needed_credential(&matches, &caller, config)?;
        let (mut hits, mut subject) = (Vec::new(), Vec::new());
        for matched in &matches {
            let Some(policy) = policy_of(matched) else { continue };
            matching::add_hits(*matched, policy, &caller, &mut subject, &mut hits)?;
        }
        let address = credential.and_then(|_| caller.address());
        let principal = Principal { credential: credential.unwrap_or_default(), address };
        let claimed =
            matching::claimed_terms(stream, config).filter(|_| config.takes_terms_from_claims());
        Ok(Some(Counting::new(principal, claimed.map(|(_, terms)| terms), hits, config)))
    }

    /// Returns why the socket has to close, if it does.
    fn review(
        &mut self,
        id: StreamId,
        stream: &impl Stream,
        context: &mut Context<impl CounterStore>,
    ) -> Option<Reason> {
        let socket = self.sockets.get_mut(&id)?;
        let may_ask = !socket.asked_at.is_within(QUESTION_INTERVAL, context.now);
        if may_ask {
            socket.asked_at = context.now;
        }
        let (config, matcher) = self.rules.parts();
        let caller = Caller::new(stream, config).on_socket(socket.number);
        let own = Review::of(&caller, matcher, may_ask, context);
        if !own.decision.is_admitted() {
            context.telemetry.observe_excess(&own.decision, stream, context.now);
            return Some(Reason::of(own.decision.outcome));
        }
        if let Some(messages) = &mut socket.messages {
            messages.set_exempt(own.is_exempt);
        }
        let mut is_provisional = own.is_provisional;
        if let Some(successor) = self.successor.as_mut().filter(|_| socket.is_inherited) {
            let (config, matcher) = successor.parts();
            let caller = Caller::new(stream, config).on_socket(socket.number);
            let newer = Review::of(&caller, matcher, may_ask, context);
            if !newer.decision.is_admitted() {
                return Some(Reason::of(newer.decision.outcome));
            }
            is_provisional |= newer.is_provisional;
        }
        socket.cleared_under = (!is_provisional).then_some(self.version);
        None
    }

    fn reset(&mut self, id: StreamId) -> Step {
        if let Some(socket) = self.sockets.get_mut(&id) {
            socket.phase = Phase::Reset;
        }
        Step::Reset
    }

    /// Moves a socket's messages on, and keeps the lists here in step with them. For a socket whose messages
    /// are not counted it returns [`Step::Continue`].
    fn change<S: CounterStore>(
        &mut self,
        id: StreamId,
        context: &mut Context<S>,
        change: &mut dyn FnMut(&mut Messages, Phase, &mut Context<S>) -> Step,
    ) -> Step {
        let Some(Socket { phase, messages: Some(messages), .. }) = self.sockets.get_mut(&id) else {
            return Step::Continue;
        };
        let before = (messages.weight(), messages.awaited_round(), messages.is_closing());
        let step = change(messages, *phase, context);
        messages.settle(context);
        if step == Step::Reset {
            *phase = Phase::Reset;
        }
        let (weight, round, was_closing) = before;
        self.weight = self.weight - weight + messages.weight();
        if round != messages.awaited_round() {
            if let Some(round) = round {
                self.rounds.remove(&round);
            }
            if let Some(round) = messages.awaited_round() {
                self.rounds.insert(round, RoundOwner::Socket(id));
            }
        }
        if messages.is_closing() && !was_closing {
            self.closing.push(id);
        }
        if *phase == Phase::Open && messages.needs_waking(context.now) {
            self.to_wake.push_back(id);
        }
        step
    }
}
