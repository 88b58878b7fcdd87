//! Puts a socket's messages to the policies that count them, in rounds.
//!
//! A round is an inquiry like a request's, at the cost of several messages. It takes at most half of the
//! room that the last one left, and so single messages near the limit. So no message that fits is refused
//! for the others of its round.

use crate::algorithm::Units;
use crate::client::Update;
use crate::config::{Action, Config};
use crate::decision::{Decision, Outcome};
use crate::exchange::Context;
use crate::exchange::hold::{Ending, Holds};
use crate::exchange::inquiry::{Inquiry, Progress};
use crate::local::CounterStore;
use crate::prelude::*;
use crate::request::StreamId;
use crate::terms::Terms;
use crate::wire::{Hit, Principal};

struct Round {
    inquiry: Inquiry,
    holds: Holds,
    messages: Units,
}

/// A round that has been admitted. Its charges are final only once its messages have gone on to the origin.
pub(super) struct Admitted {
    id: StreamId,
    holds: Holds,
    messages: Units,
    decision: Decision,
}

impl Admitted {
    pub fn messages(&self) -> Units {
        self.messages
    }

    pub fn decision(&self) -> &Decision {
        &self.decision
    }

    /// Refunds so many of its messages, and makes the rest final.
    pub fn settle(self, unused: Units, context: &mut Context<impl CounterStore>) {
        let used = self.messages - unused;
        if used == 0 {
            return self.holds.close(self.id, Ending::Abandoned, context);
        }
        context.telemetry.stats().add_decisions(&self.decision, used);
        if unused == 0 {
            self.holds.close(self.id, Ending::Over, context);
        } else {
            self.holds.close_in_part(self.id, (used, self.messages), context);
        }
    }
}

/// How a round has ended.
pub(super) enum Verdict {
    Admitted(Admitted),
    /// For this many messages.
    Refused(Units, Decision),
    /// They did not fit together, so fewer have to be tried.
    TooMany,
}

pub(super) struct Counting {
    principal: Principal,
    /// Those of the handshake's token. The socket can outlast the worker's memory of them.
    claimed_terms: Option<Terms>,
    /// What one message asks of each policy, of any tier.
    hits: Vec<Hit>,
    /// False if all the policies are shadows, which must never hold a message up.
    is_enforced: bool,
    is_exempt: bool,
    /// How many more messages the last round left room for. At first, what the smallest limit takes.
    room: Units,
    is_room_known: bool,
    /// The round that waits for the limiter.
    round: Option<Box<Round>>,
}

impl Counting {
    pub fn new(
        principal: Principal,
        claimed_terms: Option<Terms>,
        hits: Vec<Hit>,
        config: &Config,
    ) -> Counting {
        let enforced = hits.iter().filter_map(|hit| {
            let policy = config.policies.get(hit.policy)?;
            let capacity = policy.rule().map_or(Units::MAX, |rule| rule.capacity());
            policy.is_enforced().then(|| capacity / hit.cost.max(1))
        });
        let room = enforced.min();
        Counting {
            principal,
            claimed_terms,
            hits,
            is_enforced: room.is_some(),
            is_exempt: false,
            room: room.unwrap_or_default(),
            is_room_known: false,
            round: None,
        }
    }

    pub fn is_enforced(&self) -> bool {
        self.is_enforced
    }

    /// Whether a flood or a broken frame closes the socket.
    pub fn is_guarded(&self) -> bool {
        self.is_enforced && !self.is_exempt
    }

    pub fn set_exempt(&mut self, is_exempt: bool) {
        self.is_exempt = is_exempt;
    }

    pub fn has_room_for(&self, messages: Units) -> bool {
        messages <= self.room
    }

    /// The id under which the limiter's client knows the round that waits.
    pub fn awaited_round(&self) -> Option<StreamId> {
        self.round.as_ref().map(|round| round.inquiry.stream())
    }

    /// Starts a round for some of the `wanted` messages. `None` if it has to wait for the limiter.
    pub fn start_round(
        &mut self,
        id: StreamId,
        wanted: Units,
        context: &mut Context<impl CounterStore>,
    ) -> Option<Verdict> {
        let most = if self.is_room_known { (self.room / 2).max(1) } else { 1 };
        let (messages, now) = (wanted.min(most), context.now);
        let applies = |hit: &&Hit| {
            context.config.policies.get(hit.policy).is_some_and(|policy| !policy.has_ended(now))
        };
        let hits = self.hits.iter().filter(applies);
        let hits =
            hits.map(|hit| Hit { cost: hit.cost.saturating_mul(messages), ..*hit }).collect();
        if let Some(account) = self.principal.credential.account()
            && context.client.terms().of(Some(account)).is_none()
        {
            context.client.set_terms(account.id, self.claimed_terms.clone());
        }
        let (cache, backlog) = context.client.cache_and_backlog();
        let identity = cache.identify(self.principal.credential, backlog, now);
        let mut principal = self.principal;
        if let Some(identity) = identity {
            self.is_exempt = identity.is_exempt();
            principal.address = principal.address.filter(|_| identity.account.is_none());
        }
        let inquiry = Inquiry::new(id, Decision::default(), principal, identity, hits, now);
        let mut round = Round { inquiry, holds: Holds::default(), messages };
        if round.inquiry.advance(&mut round.holds, context) != Progress::Decided {
            self.round = Some(Box::new(round));
            return None;
        }
        Some(self.finish(round, context))
    }

    /// Takes news of the round that waits. `None` if it has to wait on.
    pub fn update(
        &mut self,
        update: Update,
        context: &mut Context<impl CounterStore>,
    ) -> Option<Verdict> {
        let mut round = self.round.take()?;
        if round.inquiry.update(update, &mut round.holds, context) != Progress::Decided {
            self.round = Some(round);
            return None;
        }
        Some(self.finish(*round, context))
    }

    fn finish(&mut self, round: Round, context: &mut Context<impl CounterStore>) -> Verdict {
        let Round { inquiry, mut holds, messages } = round;
        let id = inquiry.stream();
        let decision = inquiry.into_decision(&context.config, context.now);
        let is_blocked = decision.refusal().is_some_and(|status| status.blocked_for.is_some());
        if decision.outcome == Outcome::Limited && messages > 1 && !is_blocked {
            holds.refund_local(context);
            holds.close(id, Ending::Refused, context);
            self.is_room_known = false;
            return Verdict::TooMany;
        }
        // A shadow that is over its limit has no more room to measure out.
        let bounding = (decision.statuses.iter())
            .filter(|status| status.action == Action::Refuse || status.wait.is_none());
        let rooms = bounding.filter_map(|status| {
            let hit = self.hits.iter().find(|hit| hit.policy == status.policy)?;
            status.remaining.checked_div(hit.cost)
        });
        (self.room, self.is_room_known) = (rooms.min().unwrap_or(Units::MAX), true);
        if decision.is_admitted() {
            return Verdict::Admitted(Admitted { id, holds, messages, decision });
        }
        holds.close(id, Ending::Refused, context);
        Verdict::Refused(messages, decision)
    }
}
