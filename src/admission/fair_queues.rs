//! Hands out the permits of `adaptive` policies, and of `concurrency` policies with a `max_wait`.
//!
//! A worker cannot wake another, so while requests wait it looks for free permits every millisecond.

use alloc::collections::VecDeque;

use hashbrown::HashMap;
use rustc_hash::FxBuildHasher;

use super::adaptive::{AdaptiveLimit, Origin, OriginResult, Origins};
use super::backlog::{Backlog, Waiter};
use super::permit::{Permit, Ticket};
use super::queue::Queue;
use super::shares::{Claim, Shares};
use crate::algorithm::Units;
use crate::decision::{Assessment, LimitStatus, PenaltyState};
use crate::hash::stable_hash;
use crate::local::{CounterId, CounterStore, LocalLimiter};
use crate::request::StreamId;
use crate::time::{Millis, Timestamp};

/// The requests that one worker holds for permits. A tenant may fill half of the room that is left.
const MAX_WAITING: usize = 10_000;
/// These bound the work of one tick.
const COUNTERS_PER_TICK: usize = 64;
const GRANTS_PER_COUNTER: usize = 64;

/// Without a `max_wait`, a request waits this long for an overloaded origin, or longer if that is slow.
const WAIT_IN_OVERLOAD: Millis = Millis(250);
/// The same while the origin is healthy and its limit is rising. The request is then let through.
const WAIT_IN_HEALTH: Millis = Millis(5_000);
/// Shed requests are told to come back after 1 to this many seconds, so that they do not all return together.
const LONGEST_RETRY: u64 = 5;

type Map<K, V> = HashMap<K, V, FxBuildHasher>;

/// What has become of a request's ticket.
pub(crate) struct PermitResult {
    pub status: LimitStatus,
    /// A request that only a shadow or a tag would refuse has one too, so that it is measured.
    pub permit: Option<Permit>,
}

pub(crate) struct FairQueues {
    random: u64,
    backlogs: Map<CounterId, Backlog>,
    /// The keys of `backlogs`, in the order in which ticks serve them.
    rota: VecDeque<CounterId>,
    /// The counter and the number of each request that waits.
    places: Map<StreamId, (CounterId, u64)>,
    numbers: u64,
    /// For each policy, the milliseconds for which its permits are usually held.
    hold_times: Map<usize, f32>,
    origins: Origins,
    /// The streams whose permits are due for a review.
    reviews: Queue,
    results: VecDeque<(StreamId, PermitResult)>,
}

impl FairQueues {
    pub fn new(random: u64) -> FairQueues {
        FairQueues {
            random,
            backlogs: Map::default(),
            rota: VecDeque::new(),
            places: Map::default(),
            numbers: 0,
            hold_times: Map::default(),
            origins: Origins::default(),
            reviews: Queue::default(),
            results: VecDeque::new(),
        }
    }

    /// Returns `None` if the request has to wait for [`poll_result`](FairQueues::poll_result).
    pub fn request(
        &mut self,
        stream: StreamId,
        ticket: Ticket,
        local: &mut LocalLimiter<impl CounterStore>,
        now: Timestamp,
    ) -> Option<PermitResult> {
        let mut shares = Shares { local, counter: ticket.counter.id, worker: self.random, now };
        let adaptive = self.adaptive_limit(&ticket, shares.local, now);
        if !ticket.is_enforced()
            || ticket.max_wait == Some(Millis::ZERO)
            || ticket.cost > ticket.counter.rule.limit
        {
            return Some(self.decide_at_once(ticket, adaptive, &mut shares));
        }
        let is_first = ticket.cost == 0
            || (!self.backlogs.contains_key(&ticket.counter.id)
                && (adaptive.is_some_and(|limit| !limit.is_overloaded())
                    || shares.rival_claim().is_none()));
        if is_first && let Some(result) = self.grant(ticket, limit_of(adaptive), None, &mut shares)
        {
            return Some(result);
        }
        if !self.make_room(&ticket, shares.local, now) {
            return Some(self.refusal(&ticket, shares.local, now));
        }
        self.numbers += 1;
        self.places.insert(stream, (ticket.counter.id, self.numbers));
        let head_start = self.head_start(&ticket, adaptive);
        let backlog = self.backlogs.entry(ticket.counter.id).or_insert_with(|| {
            self.rota.push_back(ticket.counter.id);
            Backlog::default()
        });
        let waiter = Waiter { number: self.numbers, stream, ticket, since: now };
        backlog.add(waiter, || shares.starting_tag(&ticket, head_start));
        None
    }

    /// Takes a request out of the queue, if it waits there.
    pub fn remove(&mut self, stream: StreamId) -> Option<()> {
        let (counter, number) = self.places.remove(&stream)?;
        self.backlogs.get_mut(&counter)?.remove(number).map(drop)
    }

    /// See [`Permit::send`].
    pub fn send(
        &mut self,
        stream: StreamId,
        permit: &mut Permit,
        is_whole: bool,
        local: &mut LocalLimiter<impl CounterStore>,
        now: Timestamp,
    ) {
        let Some(origin) = origin_of(&mut self.origins, permit.ticket(), local, now) else {
            return;
        };
        if let Some(delay) = permit.send(is_whole, origin, local, now) {
            self.reviews.hold(stream, delay, now);
        }
    }

    /// Keeps a permit from lapsing, or gives it back if it is no longer needed.
    pub fn review(
        &mut self,
        permit: &mut Permit,
        local: &mut LocalLimiter<impl CounterStore>,
        now: Timestamp,
    ) {
        if let Some(origin) = origin_of(&mut self.origins, permit.ticket(), local, now) {
            permit.review(origin, local, now);
        }
        permit.renew(local, now);
    }

    /// `result` is `None` unless a response has come.
    pub fn release(
        &mut self,
        mut permit: Permit,
        result: Option<OriginResult>,
        local: &mut LocalLimiter<impl CounterStore>,
        now: Timestamp,
    ) {
        if let Some(origin) = origin_of(&mut self.origins, permit.ticket(), local, now) {
            permit.report(result, origin, now);
        }
        if let Some(held_for) = permit.give_back(local, now) {
            let usual = self.hold_times.entry(permit.ticket().policy).or_insert(held_for.0 as f32);
            *usual += (held_for.0 as f32 - *usual) / 16.0;
        }
    }

    pub fn handle_timeout(&mut self, local: &mut LocalLimiter<impl CounterStore>, now: Timestamp) {
        for _ in 0..self.rota.len().min(COUNTERS_PER_TICK) {
            let Some(counter) = self.rota.pop_front() else { break };
            let mut shares = Shares { local, counter, worker: self.random, now };
            let claim = self.serve(&mut shares);
            self.end_long_waits(&mut shares);
            let is_empty = self.backlogs.get(&counter).is_none_or(Backlog::is_empty);
            shares.post(claim.filter(|_| !is_empty));
            if is_empty {
                self.backlogs.remove(&counter);
            } else {
                self.rota.push_back(counter);
            }
        }
        self.origins.handle_timeout(local, now);
    }

    pub fn next_timeout(&self, now: Timestamp) -> Option<Millis> {
        if !self.rota.is_empty() {
            return Some(Millis(1));
        }
        self.origins.next_timeout().into_iter().chain(self.reviews.next_timeout(now)).min()
    }

    pub fn poll_result(&mut self) -> Option<(StreamId, PermitResult)> {
        self.results.pop_front()
    }

    /// A stream whose permits are due for [`review`](FairQueues::review).
    pub fn poll_review(&mut self, now: Timestamp) -> Option<StreamId> {
        self.reviews.pop_due(now)
    }

    /// Each adaptive policy whose limit has changed, with that limit and whether its origin is overloaded.
    pub fn take_changed_limits(&mut self) -> impl Iterator<Item = (usize, Units, bool)> + use<> {
        let changes = self.origins.take_changes().into_iter();
        changes.map(|(policy, limit)| (policy, limit.limit(), limit.is_overloaded()))
    }

    /// Gives free permits to the best claims, and returns the best that is left waiting.
    ///
    /// Under an adaptive limit a tenant's newest request goes first. Its oldest may have a client that is
    /// about to give up, and the origin would then work for nobody.
    fn serve(&mut self, shares: &mut Shares<impl CounterStore>) -> Option<Claim> {
        let (rival, now) = (shares.rival_claim(), shares.now);
        let is_newest_first = self.backlogs.get(&shares.counter)?.oldest()?.ticket.is_adaptive;
        for _ in 0..GRANTS_PER_COUNTER {
            let backlog = self.backlogs.get_mut(&shares.counter)?;
            let (claim, Waiter { stream, ticket, since, .. }) = backlog.best(is_newest_first)?;
            // Other workers, and permits that have ended, move a tenant's tag too.
            if backlog.follow_tag(&ticket, shares.tag(&ticket)) {
                continue;
            }
            let turn = Turn { tag: claim.tag, rivals: backlog.weight().max(ticket.weight) };
            let adaptive = self.adaptive_limit(&ticket, shares.local, now);
            let is_behind = rival.is_some_and(|rival| claim.is_behind(rival));
            let granted = if is_behind {
                None
            } else {
                self.grant(ticket, limit_of(adaptive), Some(turn), shares)
            };
            let Some(result) = granted else {
                self.note_saturated(&ticket, shares.local, now);
                return Some(claim);
            };
            self.end_wait(stream, since, result, now);
        }
        self.backlogs.get(&shares.counter)?.best(is_newest_first).map(|(claim, _)| claim)
    }

    fn end_long_waits(&mut self, shares: &mut Shares<impl CounterStore>) {
        let now = shares.now;
        while let Some(Waiter { stream, ticket, since, .. }) =
            self.backlogs.get(&shares.counter).and_then(Backlog::oldest)
        {
            let origin = origin_of(&mut self.origins, &ticket, shares.local, now);
            let is_healthy = origin.as_ref().is_some_and(|origin| {
                !origin.limit().is_overloaded()
                    && origin.limit().limit() < ticket.counter.rule.limit
            });
            let wait = ticket.max_wait.or(origin.map(|origin| default_wait(origin, is_healthy)));
            if now - since < wait.unwrap_or_default() && !since.is_before_clock_step(now) {
                return;
            }
            let granted =
                if is_healthy { self.grant(ticket, Units::MAX, None, shares) } else { None };
            let result = granted.unwrap_or_else(|| self.refusal(&ticket, shares.local, now));
            self.end_wait(stream, since, result, now);
        }
    }

    fn end_wait(
        &mut self,
        stream: StreamId,
        since: Timestamp,
        mut result: PermitResult,
        now: Timestamp,
    ) {
        self.remove(stream);
        if result.permit.is_some() {
            result.status.delay = now - since;
        }
        self.results.push_back((stream, result));
    }

    /// For a request that may not wait. With no queue to put them first, callers with a better claim than
    /// those being shed may go a little past an adaptive limit, which leaves less for the rest.
    fn decide_at_once(
        &mut self,
        ticket: Ticket,
        adaptive: Option<AdaptiveLimit>,
        shares: &mut Shares<impl CounterStore>,
    ) -> PermitResult {
        let now = shares.now;
        let mut granted;
        if let Some(overloaded) = adaptive.filter(AdaptiveLimit::is_overloaded) {
            let (limit, head_start) = (overloaded.limit(), self.head_start(&ticket, adaptive));
            let claim =
                Claim { priority: ticket.priority, tag: shares.starting_tag(&ticket, head_start) };
            let is_preferred =
                shares.last_shed().is_some_and(|shed| shed.is_well_behind(claim, head_start));
            let room = if is_preferred { limit + limit / 2 + 2 } else { limit };
            granted = self.grant(
                ticket,
                room,
                Some(Turn { tag: claim.tag, rivals: 4.0 * ticket.weight }),
                shares,
            );
            if granted.is_none() {
                shares.note_shed(claim, Millis::SECOND.max(overloaded.baseline()));
                self.note_saturated(&ticket, shares.local, now);
            }
        } else {
            granted = self.grant(ticket, limit_of(adaptive), None, shares);
            if granted.is_none() && adaptive.is_some() {
                self.note_saturated(&ticket, shares.local, now);
                granted = self.grant(ticket, Units::MAX, None, shares);
            }
        }
        granted.unwrap_or_else(|| self.refusal(&ticket, shares.local, now))
    }

    /// Takes the ticket's permits if they fit within `limit`. A `turn` is given while permits are short.
    fn grant(
        &mut self,
        ticket: Ticket,
        limit: Units,
        turn: Option<Turn>,
        shares: &mut Shares<impl CounterStore>,
    ) -> Option<PermitResult> {
        let (counter, now) = (ticket.counter_within(limit), shares.now);
        if ticket.obeys_pauses && shares.local.pause_of(counter.id, now).left > Millis::ZERO {
            return None;
        }
        let (charge, remaining) = shares.local.take_permits(counter, ticket.cost, now)?;
        let advance = turn.map(|Turn { tag, rivals }| {
            let (next, advance) = shares.advance(&ticket, tag, self.hold_time(&ticket), rivals);
            if let Some(backlog) = self.backlogs.get_mut(&counter.id) {
                backlog.note_served(&ticket, next);
            }
            advance
        });
        let assessment = Assessment::new(counter.action, None, PenaltyState::Immune);
        Some(PermitResult {
            status: assessment.status(ticket.policy, &counter.rule, remaining, Millis::SECOND),
            permit: Some(Permit::new(ticket, Some(charge), advance, now)),
        })
    }

    fn refusal(
        &mut self,
        ticket: &Ticket,
        local: &LocalLimiter<impl CounterStore>,
        now: Timestamp,
    ) -> PermitResult {
        let counter = ticket.counter_within(limit_of(self.adaptive_limit(ticket, local, now)));
        let mut wait = Millis::SECOND;
        if ticket.is_adaptive {
            self.numbers += 1;
            wait = wait.times(
                1 + stable_hash(&[&(self.random ^ self.numbers).to_le_bytes()]) % LONGEST_RETRY,
            );
        }
        if ticket.obeys_pauses {
            wait = wait.max(local.pause_of(counter.id, now).left);
        }
        let assessment = Assessment::new(counter.action, Some(wait), PenaltyState::Immune);
        PermitResult {
            status: assessment.status(ticket.policy, &counter.rule, 0, wait),
            permit: (!ticket.is_enforced()).then(|| Permit::new(*ticket, None, None, now)),
        }
    }

    /// Returns whether the request may wait. When all room is taken, one of a lower priority gives way.
    fn make_room(
        &mut self,
        ticket: &Ticket,
        local: &LocalLimiter<impl CounterStore>,
        now: Timestamp,
    ) -> bool {
        let backlog = self.backlogs.get(&ticket.counter.id);
        let own = backlog.map_or(0, |backlog| backlog.waiting_of(ticket.tenant));
        if own < MAX_WAITING.saturating_sub(self.places.len()) {
            return true;
        }
        let lower = backlog
            .and_then(Backlog::worst)
            .filter(|worst| worst.ticket.priority > ticket.priority);
        let Some(Waiter { stream, ticket, since, .. }) = lower else { return false };
        let result = self.refusal(&ticket, local, now);
        self.end_wait(stream, since, result, now);
        true
    }

    fn hold_time(&self, ticket: &Ticket) -> Millis {
        Millis(self.hold_times.get(&ticket.policy).map_or(0, |time| *time as u64).max(1))
    }

    /// A tenant that has been away can have each permit once before those with a backlog go on.
    fn head_start(&self, ticket: &Ticket, adaptive: Option<AdaptiveLimit>) -> Millis {
        self.hold_time(ticket).times(ticket.counter_within(limit_of(adaptive)).rule.limit)
    }

    fn adaptive_limit(
        &mut self,
        ticket: &Ticket,
        local: &LocalLimiter<impl CounterStore>,
        now: Timestamp,
    ) -> Option<AdaptiveLimit> {
        origin_of(&mut self.origins, ticket, local, now).map(|origin| *origin.limit())
    }

    fn note_saturated(
        &mut self,
        ticket: &Ticket,
        local: &LocalLimiter<impl CounterStore>,
        now: Timestamp,
    ) {
        if let Some(origin) = origin_of(&mut self.origins, ticket, local, now) {
            origin.note_saturated();
        }
    }
}

/// A tenant's tag when it is given a permit, and the weight of the tenants that want one.
#[derive(Clone, Copy)]
struct Turn {
    tag: u64,
    rivals: f32,
}

fn origin_of<'a>(
    origins: &'a mut Origins,
    ticket: &Ticket,
    local: &LocalLimiter<impl CounterStore>,
    now: Timestamp,
) -> Option<&'a mut Origin> {
    ticket.is_adaptive.then(|| origins.get(ticket.policy, ticket.counter, local, now))
}

fn limit_of(adaptive: Option<AdaptiveLimit>) -> Units {
    adaptive.map_or(Units::MAX, |adaptive| adaptive.limit())
}

/// No permit comes free just after the limit has dropped, so the callers that are owed one wait longer then.
fn default_wait(origin: &Origin, is_healthy: bool) -> Millis {
    let turnover = origin.limit().turnover();
    if is_healthy {
        return WAIT_IN_HEALTH.max(turnover.times(8));
    }
    WAIT_IN_OVERLOAD.max(turnover.times(2)).times(if origin.is_draining() { 4 } else { 1 })
}
