//! A socket whose messages are counted: its frames in both directions, and its rounds with the policies.

use super::closing::{Closing, Reason};
use super::counting::{Admitted, Counting, Verdict};
use super::downstream::Downstream;
use super::upstream::{Outlook, Upstream};
use crate::algorithm::Units;
use crate::client::Update;
use crate::decision::Decision;
use crate::exchange::{Context, Step};
use crate::local::CounterStore;
use crate::prelude::*;
use crate::request::{Stream, StreamId};
use crate::telemetry::Stat;
use crate::time::{Millis, Timestamp};

/// Waiting bytes go on together. So a client that sends faster than the limiter answers would never have
/// them all decided. After this long a round also pays for the messages that will come while it is out.
const LONGEST_CHASE: Millis = Millis(20);
/// The most messages that a round pays for ahead.
const MOST_AHEAD: Units = 64;

pub(super) struct Messages {
    counting: Counting,
    upstream: Upstream,
    downstream: Downstream,
    /// For the Close that goes to the origin.
    mask: [u8; 4],
    closing: Option<Closing>,
    /// What the client has done wrong, until the messages before that are decided.
    fault: Option<Reason>,
    undecided_since: Option<Timestamp>,
    /// How many messages have come since the last round started.
    newcomers: Units,
    /// The last decision that was over a limit, until an event comes whose stream can name the client.
    unobserved: Option<Decision>,
    /// The rounds whose messages still wait, the oldest first.
    unsettled: Vec<Admitted>,
}

impl Messages {
    pub fn new(counting: Counting, mask: [u8; 4]) -> Messages {
        Messages {
            counting,
            upstream: Upstream::new(),
            downstream: Downstream::new(),
            mask,
            closing: None,
            fault: None,
            undecided_since: None,
            newcomers: 0,
            unobserved: None,
            unsettled: Vec::new(),
        }
    }

    pub fn weight(&self) -> usize {
        self.upstream.weight()
    }

    pub fn is_closing(&self) -> bool {
        self.closing.is_some()
    }

    pub fn is_paused(&self) -> bool {
        self.upstream.is_paused()
    }

    pub fn awaited_round(&self) -> Option<StreamId> {
        self.counting.awaited_round()
    }

    /// Drops and refunds the waiting messages of a socket that has ended. The round that is out is its last.
    pub fn abandon(&mut self, context: &mut Context<impl CounterStore>) {
        (self.upstream, self.fault) = (Upstream::new(), None);
        self.settle_rounds(Units::MAX, context);
    }

    /// Once no bytes wait, makes their charges final, and refunds what was paid ahead for messages that have
    /// not come. Call this after each event.
    pub fn settle(&mut self, context: &mut Context<impl CounterStore>) {
        if self.weight() == 0 && !self.is_paused() {
            // Where only shadows count, every message has gone on without waiting. An RLS server
            // cannot refund, so there the next messages use what was paid ahead.
            let refunds = self.counting.is_enforced() && !context.config.central.speaks_rls;
            let surplus = if refunds { self.upstream.take_surplus() } else { 0 };
            self.settle_rounds(surplus, context);
        }
    }

    pub fn set_exempt(&mut self, is_exempt: bool) {
        self.counting.set_exempt(is_exempt);
    }

    pub fn needs_waking(&self, now: Timestamp) -> bool {
        let is_due = |closing: Closing| {
            closing.is_overdue(now)
                || (self.downstream.is_held() && closing.has_awaited_answers(now))
        };
        self.unobserved.is_some()
            || self.upstream.can_resume(self.is_closing())
            || self.closing.is_some_and(is_due)
    }

    /// Takes bytes that the client sends before the origin has agreed, which RFC 6455 forbids.
    pub fn take_early_chunk(
        &mut self,
        can_hold: bool,
        stream: &impl Stream,
        context: &mut Context<impl CounterStore>,
    ) -> Step {
        if !self.counting.is_enforced() {
            self.upstream.read(&mut stream.chunk(), false, context.now);
            return Step::Continue;
        }
        if !self.upstream.take_early_chunk(stream) {
            context.count(Stat::BrokenSocket);
            return Step::Reset;
        }
        if can_hold { self.upstream.await_upgrade() } else { Step::Continue }
    }

    /// Takes the origin's agreement to the upgrade.
    pub fn start(&mut self, response: &impl Stream, context: &mut Context<impl CounterStore>) {
        let extensions = response.response_header("sec-websocket-extensions").unwrap_or_default();
        self.downstream.start(&extensions);
        self.fault = self.upstream.start(&extensions, context.now);
        self.decide(context);
    }

    /// `has_memory` tells whether the worker can spare any for bytes that wait.
    pub fn take_request_chunk(
        &mut self,
        has_memory: bool,
        stream: &impl Stream,
        context: &mut Context<impl CounterStore>,
    ) -> Step {
        if let Some(closing) = self.closing {
            return self.upstream.drop_chunk(&closing.frame(Some(self.mask)), stream);
        }
        if self.fault.is_none() && self.upstream.passes_unread(stream) {
            return Step::Continue;
        }
        let mut chunk = stream.chunk();
        if self.fault.is_some() {
            chunk.clear();
        } else {
            let before = self.upstream.undecided();
            self.fault = self.upstream.read(&mut chunk, self.counting.is_guarded(), context.now);
            self.newcomers = self.newcomers.saturating_add(self.upstream.undecided() - before);
        }
        self.decide(context);
        self.observe(stream, context);
        if !self.counting.is_enforced() {
            self.upstream.forget_decided();
            return Step::Continue;
        }
        let expects_refusal = !self.counting.has_room_for(self.upstream.undecided());
        let close = self.closing.map(|closing| closing.frame(Some(self.mask)));
        self.upstream.place(
            chunk,
            close.as_deref(),
            Outlook { has_memory, expects_refusal },
            stream,
        )
    }

    pub fn take_response_chunk(&mut self, stream: &impl Stream, now: Timestamp) -> Step {
        if let Some(closing) = self.closing {
            let is_due = closing.has_awaited_answers(now);
            return self.downstream.take_last_chunk(&closing.frame(None), is_due, stream);
        }
        if self.counting.is_enforced() {
            self.downstream.follow(stream);
        }
        Step::Continue
    }

    /// Takes news of the round that waits for the limiter.
    pub fn update(&mut self, update: Update, context: &mut Context<impl CounterStore>) {
        if let Some(verdict) = self.counting.update(update, context) {
            self.take_verdict(verdict, context);
            self.decide(context);
        }
    }

    pub fn wake(&mut self, stream: &impl Stream, context: &mut Context<impl CounterStore>) -> Step {
        self.observe(stream, context);
        if self.upstream.can_resume(self.is_closing()) {
            let close = self.closing.map(|closing| closing.frame(Some(self.mask)));
            return self.upstream.resume(close.as_deref());
        }
        match self.closing {
            Some(closing)
                if self.downstream.is_held() && closing.has_awaited_answers(context.now) =>
            {
                self.downstream.release(&closing.frame(None))
            }
            Some(closing) if closing.is_overdue(context.now) => Step::Reset,
            _ => Step::Wait,
        }
    }

    /// Returns false if no Close can be sent, because the frames of this socket are only counted.
    pub fn close(&mut self, reason: Reason, now: Timestamp) -> bool {
        if self.counting.is_enforced() {
            self.closing.get_or_insert(Closing::new(reason, now));
        }
        self.is_closing()
    }

    /// Runs rounds until all messages are decided, one is refused, or the limiter has to be waited for.
    fn decide(&mut self, context: &mut Context<impl CounterStore>) {
        while !self.is_closing() && self.awaited_round().is_none() {
            let undecided = self.upstream.undecided();
            if undecided == 0 {
                self.undecided_since = None;
                return self.close_for_fault(context);
            }
            let since = *self.undecided_since.get_or_insert(context.now);
            let is_chasing =
                self.counting.is_enforced() && !since.is_within(LONGEST_CHASE, context.now);
            let newcomers = core::mem::take(&mut self.newcomers);
            let ahead = if is_chasing { newcomers.saturating_mul(2).min(MOST_AHEAD) } else { 0 };
            let (id, wanted) = (context.next_round_id(), undecided.saturating_add(ahead));
            if let Some(verdict) = self.counting.start_round(id, wanted, context) {
                self.take_verdict(verdict, context);
            }
        }
    }

    fn take_verdict(&mut self, verdict: Verdict, context: &mut Context<impl CounterStore>) {
        match verdict {
            Verdict::Admitted(round) => {
                if !round.decision().is_clean() {
                    self.unobserved = Some(round.decision().clone());
                }
                self.upstream.admit(round.messages());
                self.unsettled.push(round);
            }
            Verdict::Refused(messages, decision) => {
                context.telemetry.stats().add_decision(&decision);
                if self.close(Reason::of(decision.outcome), context.now) {
                    context.count(Stat::ClosedSocket);
                } else {
                    // Only `deny` can refuse where all policies are shadows, and a review then ends the socket.
                    self.upstream.admit(messages);
                }
                self.unobserved = Some(decision);
            }
            Verdict::TooMany => {}
        }
    }

    /// The last `unused` messages that the rounds have paid for are refunded.
    fn settle_rounds(&mut self, mut unused: Units, context: &mut Context<impl CounterStore>) {
        for round in self.unsettled.drain(..).rev() {
            let own = unused.min(round.messages());
            unused -= own;
            round.settle(own, context);
        }
    }

    fn close_for_fault(&mut self, context: &mut Context<impl CounterStore>) {
        if let Some(reason) = self.fault {
            self.close(reason, context.now);
            context.count(if reason == Reason::Flood {
                Stat::FloodedSocket
            } else {
                Stat::BrokenSocket
            });
        }
    }

    fn observe(&mut self, stream: &impl Stream, context: &mut Context<impl CounterStore>) {
        if let Some(decision) = self.unobserved.take() {
            context.telemetry.observe_excess(&decision, stream, context.now);
        }
    }
}
