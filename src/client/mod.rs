//! A worker's client of the central limiter.
//!
//! Requests hand it their questions, and it batches those into calls. What it learns comes back as an
//! [`Update`] for each request. Its [`Cache`] spares most requests a call, and its [`Backlog`] holds
//! what the limiter has to be told afterwards.

mod accountless;
mod backlog;
mod breaker;
mod cache;
mod calls;
mod copies;
mod identities;
mod known_terms;
mod late;
mod leases;
mod lookups;
mod outbox;
mod patience;
mod protocol;
mod side_calls;
mod syncs;
mod unreported;

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use core::net::IpAddr;

pub(crate) use backlog::{Backlog, CentralPermit, Charged, Spent};
pub use breaker::CallError;
use breaker::CircuitBreaker;
pub(crate) use cache::Cache;
pub use calls::{Call, CallId};
use calls::{CallKind, Calls, OpenCall};
pub(crate) use known_terms::KnownTerms;
pub(crate) use late::LateHit;
pub(crate) use leases::Grant;
pub(crate) use lookups::LookupState;
use lookups::Lookups;
use protocol::{ItemReply, Protocol, Reply};
pub(crate) use side_calls::{SideCall, SideCalls};

use crate::account::{AccountId, Identity, KeyHash};
use crate::config::Config;
use crate::local::{CounterStore, Gap, LocalLimiter};
use crate::prelude::*;
use crate::request::StreamId;
use crate::telemetry::{Stat, Stats};
use crate::terms::Terms;
use crate::time::{Millis, TICK, Timestamp};
use crate::wire::{Credential, Failure, Item, ItemResult, MAX_ITEMS, Note};

/// With [`MAX_ITEMS`], this keeps a call far below the limiter's cap on its size.
const MAX_HITS_PER_CALL: usize = 16_384;
/// After a late call, keys are looked up before anything is charged, until the store answers in time
/// and this long has passed. If it is the store that is slow, invented keys then gain nothing.
const CAUTION_LASTS: Millis = Millis(5_000);
/// With more keys than this waiting that the proxy has never seen, calls get longer before they are
/// late. Such a burst can itself delay the limiter, and must not earn the plan of unseen keys by that.
const FLOOD_OF_KEYS: usize = 128;
/// A worker that has had no request for this long probes a failed limiter only once a minute.
const IDLE_AFTER: Millis = Millis::MINUTE.times(10);

/// News for a request that waits.
pub(crate) enum Update {
    Decided(ItemResult),
    /// The limiter has not decided it, so the proxy has to.
    Undecided(Cause),
    /// The same, and the limiter would not look its key up.
    UndecidedGuess(Cause),
    /// Its key is still being looked up, so it should wait for that.
    LookupPending(LookupState),
    Identified(Identity),
    /// The limiter would not look its key up, because its address sends so many unknown ones.
    NotLookedUp,
    /// Its key could not be looked up, and nothing has been charged. The limiter itself may be working.
    LookupFailed,
    /// Its key's lookup has not ended in time, and a flood may be the cause.
    LookupTimedOut,
    /// No call could take it, so it has to choose its way again.
    Unsent,
}

/// Why the limiter has not decided a request, which tells what it may have charged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// It has charged nothing.
    NotApplied,
    /// It may have charged the request, and will never say.
    Unconfirmed,
    /// The call is still running, and its response will say.
    Late,
}

/// What a request that needs the limiter should do now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Availability {
    Ready,
    /// So many charges are unanswered that only keys can be looked up.
    LookupsOnly,
    Away,
}

/// The rest of the worker, which a response can teach something.
pub(crate) struct Surroundings<'a, S: CounterStore> {
    pub local: &'a mut LocalLimiter<S>,
    pub stats: &'a mut Stats,
    pub now: Timestamp,
}

pub(crate) struct CentralClient {
    protocol: Protocol,
    breaker: CircuitBreaker,
    calls: Calls,
    cache: Cache,
    backlog: Backlog,
    /// The requests that wait for a call to decide them.
    waiting: VecDeque<Item>,
    lookups: Lookups,
    updates: VecDeque<(StreamId, Update)>,
    /// When a call was last late, until the store is seen to be quick again.
    last_late_call_at: Option<Timestamp>,
    last_request_at: Timestamp,
    /// Whether any policy has `sync_every`.
    syncs: bool,
}

impl CentralClient {
    /// `file` is the text of `config`, and `worker` a random number that tells this worker from all others.
    pub fn new(config: &Arc<Config>, file: &[u8], worker: u64) -> CentralClient {
        CentralClient {
            protocol: Protocol::new(Arc::clone(config), file, worker),
            breaker: CircuitBreaker::default(),
            calls: Calls::new(&config.central),
            cache: Cache::new(Arc::clone(config)),
            backlog: Backlog::new(Arc::clone(config)),
            waiting: VecDeque::new(),
            lookups: Lookups::default(),
            updates: VecDeque::new(),
            last_late_call_at: None,
            syncs: config.syncs(),
            last_request_at: Timestamp::default(),
        }
    }

    /// Takes the same policy file with other live rules.
    pub fn set_config(&mut self, config: &Arc<Config>) {
        self.cache.set_config(Arc::clone(config));
        self.backlog.set_config(Arc::clone(config));
    }

    pub fn cache_and_backlog(&mut self) -> (&mut Cache, &mut Backlog) {
        (&mut self.cache, &mut self.backlog)
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    pub fn terms(&self) -> &KnownTerms {
        self.cache.terms()
    }

    /// Takes an account's terms from a token, or from what other workers have heard.
    pub fn set_terms(&mut self, account: AccountId, terms: Option<Terms>) {
        self.cache.set_terms(account, terms.map(Arc::new));
    }

    pub fn backlog(&mut self) -> &mut Backlog {
        &mut self.backlog
    }

    pub fn syncs(&self) -> bool {
        self.syncs
    }

    pub fn is_healthy(&self) -> bool {
        self.breaker.is_healthy()
    }

    /// Whether a call was late lately, so that a key should be looked up before anything is charged.
    pub fn has_had_late_call(&self) -> bool {
        self.last_late_call_at.is_some()
    }

    /// Call this for each request that needs the limiter.
    pub fn availability(
        &mut self,
        local: &LocalLimiter<impl CounterStore>,
        now: Timestamp,
    ) -> Availability {
        self.last_request_at = now;
        // Workers return together. Otherwise the limiter would give one of them the units that the others are spending.
        if self.breaker.is_open(now)
            && let Some(returned_at) = local.last_return(now)
        {
            self.breaker.take_news_of_return(returned_at);
        }
        if self.is_away(now) {
            Availability::Away
        } else if self.calls.is_full(CallKind::Charges) {
            Availability::LookupsOnly
        } else {
            Availability::Ready
        }
    }

    /// Call this for each request that is decided from a copy, so that a failed limiter is looked for.
    pub fn note_request(&mut self, now: Timestamp) {
        self.last_request_at = now;
    }

    /// Why the limiter's counts may lack some of this worker's usage, if they may.
    pub fn gap(&self) -> Option<Gap> {
        if self.breaker.is_cut_off() {
            Some(Gap::Outage)
        } else {
            self.backlog.has_unidentified_usage().then_some(Gap::UnidentifiedKeys)
        }
    }

    /// How many requests wait for a call to take them.
    pub fn unsent_requests(&self) -> usize {
        self.waiting.len()
    }

    /// Has the limiter decide the request that the item names.
    pub fn ask(&mut self, item: Item) {
        self.waiting.push_back(item);
    }

    /// The same for a request that an RLS server has just charged under another policy. It goes
    /// first, or a flood would spend the units of requests that then find no room to wait.
    pub fn ask_further(&mut self, item: Item) {
        self.waiting.push_front(item);
    }

    /// Has the limiter say whose a key is. Returns false if too many requests wait for lookups already.
    pub fn look_up(
        &mut self,
        stream: StreamId,
        key: KeyHash,
        address: Option<IpAddr>,
        state: LookupState,
        now: Timestamp,
    ) -> bool {
        self.lookups.add(stream, key, address, state, now)
    }

    /// Has usage sent at the next tick, whatever its interval.
    pub fn retire(&mut self) {
        self.backlog.retire();
    }

    pub fn poll_update(&mut self) -> Option<(StreamId, Update)> {
        self.updates.pop_front()
    }

    /// Whether nothing is left to tell the limiter or to hear from it.
    pub fn is_settled(&self) -> bool {
        !self.has_requests_or_leases() && self.calls.is_empty() && self.backlog.is_empty()
    }

    /// How soon it needs [`handle_timeout`](CentralClient::handle_timeout).
    pub fn next_timeout(&self, now: Timestamp) -> Option<Millis> {
        if self.is_settled() {
            return None;
        }
        let upkeep = if self.breaker.is_healthy() || self.has_requests_or_leases() {
            TICK
        } else if self.last_request_at.is_within(IDLE_AFTER, now) {
            breaker::PAUSE
        } else {
            Millis::MINUTE
        };
        let sync = self.backlog.next_timeout(now);
        [Some(upkeep), sync, self.calls.next_timeout(now), self.lookups.next_timeout(now)]
            .into_iter()
            .flatten()
            .min()
    }

    /// The next call that is due. `is_tick` also sends what could wait.
    pub fn poll_call(&mut self, is_tick: bool, stats: &mut Stats, now: Timestamp) -> Option<Call> {
        if !(is_tick
            || self.backlog.is_urgent()
            || !self.waiting.is_empty()
            || self.lookups.keys_to_ask() > 0)
        {
            return None;
        }
        let open = self.next_charges(is_tick, now).or_else(|| self.next_probe(is_tick, now))?;
        stats.add(Stat::Call, 1);
        let (path, body, form) = self.protocol.encode(&open.items, self.cache.terms(), now);
        let (id, timeout) = self.calls.open(OpenCall { form, ..open }, now);
        Some(Call { id, path, body, timeout })
    }

    pub fn handle_timeout(&mut self, around: &mut Surroundings<impl CounterStore>) {
        let now = around.now;
        self.cache.return_ended_leases(&mut self.backlog, now);
        self.backlog.handle_timeout(around.stats, now);
        if let Some(gap) = self.gap() {
            around.local.note_gap(gap, now);
        }
        if self.calls.tick(now) {
            self.stop_waiting_for_late_calls(around);
        }
        self.work_around_overdue_calls(around);
        while let Some(lost) = self.calls.forgotten_by_host(now) {
            self.handle_reply(lost, Err(CallError::Lost), around);
        }
        for (stream, state) in self.lookups.handle_timeout(now) {
            let update = match state {
                LookupState::Running => Update::LookupFailed,
                LookupState::Unheard | LookupState::Queued => Update::LookupTimedOut,
            };
            self.updates.push_back((stream, update));
        }
    }

    pub fn handle_reply(
        &mut self,
        id: CallId,
        reply: Result<&[u8], CallError>,
        around: &mut Surroundings<impl CounterStore>,
    ) {
        let Some((open, is_late)) = self.calls.close(id) else { return };
        if is_late {
            self.backlog.note_late_permits(&open.items);
        }
        match self.protocol.decode(&open.items, open.form, reply, around.stats, around.now) {
            Reply::Results(replies) => {
                self.note_response(is_late, around);
                if !is_late && replies.iter().any(ItemReply::has_counters) {
                    self.last_late_call_at.take_if(|at| !at.is_within(CAUTION_LASTS, around.now));
                }
                self.distribute(open, is_late, replies, around);
            }
            Reply::SendAgain => {
                self.note_response(is_late, around);
                self.put_back(open, is_late, around);
            }
            Reply::Failed(error) => self.fail(open, is_late, error, around),
        }
    }

    fn is_away(&self, now: Timestamp) -> bool {
        self.breaker.is_open(now) || self.calls.is_full(CallKind::Probe)
    }

    fn has_requests_or_leases(&self) -> bool {
        self.cache.has_leases()
            || !self.waiting.is_empty()
            || !self.lookups.is_empty()
            || self.calls.has_charges()
    }

    /// Refunds and unreported usage come first, so that the requests after them see their effect.
    fn next_charges(&mut self, is_tick: bool, now: Timestamp) -> Option<OpenCall> {
        let has_work = !self.waiting.is_empty()
            || self.backlog.is_urgent()
            || (is_tick && self.backlog.has_due());
        let kind =
            if self.syncs && self.waiting.is_empty() { CallKind::Syncs } else { CallKind::Charges };
        if !(has_work
            && self.breaker.is_healthy()
            && self.calls.is_worth_opening(kind, self.waiting.len(), is_tick, now))
        {
            return None;
        }
        let (mut items, dates) = self.backlog.take_items(now);
        let mut hits = 0;
        while items.len() < self.protocol.items_per_call()
            && hits < MAX_HITS_PER_CALL
            && let Some(item) = self.waiting.pop_front()
        {
            hits += item.hits.len();
            items.push(item);
        }
        items.iter_mut().for_each(|item| self.cache.ask_for_leases(item, now));
        Some(OpenCall::new(kind, items, dates, now))
    }

    fn next_probe(&mut self, is_tick: bool, now: Timestamp) -> Option<OpenCall> {
        let keys = self.lookups.keys_to_ask();
        let is_due = if self.breaker.is_healthy() {
            keys > 0 && self.calls.is_worth_opening(CallKind::Probe, keys, false, now)
        } else {
            let has_backlog =
                is_tick && self.backlog.has_due() && !self.breaker.has_just_failed(now);
            (keys > 0 || !self.waiting.is_empty() || has_backlog) && self.calls.may_probe()
        };
        if !is_due {
            return None;
        }
        let items = self.lookups.take_items();
        if items.is_empty() && self.breaker.is_healthy() {
            return None;
        }
        Some(OpenCall::new(CallKind::Probe, items, Vec::new(), now))
    }

    /// The calls themselves run on, and their responses settle what the proxy decides meanwhile.
    fn stop_waiting_for_late_calls(&mut self, around: &mut Surroundings<impl CounterStore>) {
        if self.breaker.is_healthy() && self.has_flood_of_keys(around.local.store()) {
            self.calls.extend_patience(around.now);
        }
        while let Some(open) = self.calls.next_late() {
            let kind = open.kind;
            self.backlog.repeat_releases(&open.items, &open.dates);
            let requests = open.items.iter().filter(|item| item.purpose.is_awaited());
            self.updates.extend(
                requests.map(|item| (StreamId(item.request), Update::Undecided(Cause::Late))),
            );
            self.last_late_call_at = Some(around.now);
            // Calls that a slow store holds up together count as one failure, and probes tell the rest.
            if kind == CallKind::Probe || self.breaker.is_healthy() {
                self.breaker.fail(CallError::Lost, around.now);
            }
            around.stats.add(Stat::CallFailed, 1);
            self.release_stranded(kind, true, around.now);
        }
    }

    /// What is safe to send twice goes again now. The rest has to wait until the call ends.
    /// If the call then fails, some of it goes a third time, which does no harm either.
    fn work_around_overdue_calls(&mut self, around: &mut Surroundings<impl CounterStore>) {
        while let Some((open, was_late)) = self.calls.next_overdue(around.now) {
            for (item, date) in open.items.iter().zip(&open.dates) {
                let unconfirmed = Some(Failure::Unconfirmed);
                self.backlog.take_result(item.clone(), unconfirmed, *date, around.now);
            }
            if !was_late {
                self.breaker.fail(CallError::Lost, around.now);
                around.stats.add(Stat::CallFailed, 1);
                self.release_stranded(CallKind::Syncs, false, around.now);
            }
        }
    }

    fn has_flood_of_keys(&self, store: &impl CounterStore) -> bool {
        let items = self.calls.awaited_requests().chain(&self.waiting);
        let sample = items
            .filter_map(|item| item.principal.credential.key())
            .chain(self.lookups.keys())
            .take(MAX_ITEMS);
        sample.filter(|key| store.last_identity(key).is_none()).nth(FLOOD_OF_KEYS).is_some()
    }

    /// Any response shows that the limiter is there, however late it comes.
    fn note_response(&mut self, is_late: bool, around: &mut Surroundings<impl CounterStore>) {
        around.stats.add(Stat::LateCall, is_late.into());
        if !self.breaker.is_healthy() {
            self.breaker.close();
            around.local.note_return(around.now);
            self.backlog.retry_now(around.now);
        }
    }

    /// For a call of which nothing was carried out, and that will work in another form.
    fn put_back(
        &mut self,
        mut open: OpenCall,
        is_late: bool,
        around: &mut Surroundings<impl CounterStore>,
    ) {
        if open.kind == CallKind::Probe {
            for key in open.items.drain(..).filter_map(|item| item.principal.credential.key()) {
                self.lookups.ask_again_later(key);
            }
        }
        let requests = open.items.extract_if(.., |item| item.purpose.is_awaited() && !is_late);
        for item in requests.collect::<Vec<_>>().into_iter().rev() {
            self.waiting.push_front(item);
        }
        let not_applied =
            || ItemReply { result: Err(Failure::NotApplied), note: None, terms: None };
        self.distribute(open, is_late, core::iter::repeat_with(not_applied), around);
        self.backlog.retry_now(around.now);
    }

    fn fail(
        &mut self,
        open: OpenCall,
        is_late: bool,
        error: CallError,
        around: &mut Surroundings<impl CounterStore>,
    ) {
        let kind = open.kind;
        if !is_late || error.stat() != Stat::CallFailed {
            around.stats.add(error.stat(), 1);
        }
        let failure =
            if error == CallError::Lost { Failure::Unconfirmed } else { Failure::NotApplied };
        self.distribute(
            open,
            is_late,
            core::iter::repeat_with(|| ItemReply { result: Err(failure), note: None, terms: None }),
            around,
        );
        // A late call has had its effect on the breaker, and the limiter may have recovered since.
        if !is_late {
            self.breaker.fail(error, around.now);
            self.release_stranded(kind, false, around.now);
        }
        self.breaker.note_error();
    }

    /// After a call of this kind has failed or become late, releases the requests that no call is about to carry.
    fn release_stranded(&mut self, kind: CallKind, is_late: bool, now: Timestamp) {
        let is_away = self.is_away(now);
        let stream_of = |item: Item| StreamId(item.request);
        if kind == CallKind::Probe || is_away {
            // One late probe must not hand a flood's backlog the plan of unseen keys.
            let identifying = if is_late && !is_away {
                self.lookups.take_unanswered()
            } else {
                self.lookups.take_all()
            };
            let streams = identifying.into_iter().chain(self.waiting.drain(..).map(stream_of));
            self.updates
                .extend(streams.map(|stream| (stream, Update::Undecided(Cause::NotApplied))));
        } else if self.calls.is_full(CallKind::Charges) {
            self.updates
                .extend(self.waiting.drain(..).map(|item| (stream_of(item), Update::Unsent)));
        }
    }

    /// `replies` has one for each of the call's items, or more.
    fn distribute(
        &mut self,
        open: OpenCall,
        is_late: bool,
        replies: impl IntoIterator<Item = ItemReply>,
        around: &mut Surroundings<impl CounterStore>,
    ) {
        let mut dates = open.dates.into_iter();
        for (item, reply) in open.items.into_iter().zip(replies) {
            self.cache.learn(&item, &reply, (open.sent_at, open.form), around);
            if open.kind == CallKind::Probe {
                self.take_lookup(&item, reply, is_late);
            } else if !item.purpose.is_awaited() {
                let date = dates.next();
                let is_repeated_already = is_late && item.frees_permits();
                if let Some(date) = date.filter(|_| !is_repeated_already) {
                    self.backlog.take_result(item, reply.result.err(), date, around.now);
                }
            } else if is_late {
                self.backlog.settle_late_response(&item, &reply.result, around.now);
            } else {
                self.updates.push_back((StreamId(item.request), update_for(&item, reply)));
            }
        }
    }

    fn take_lookup(&mut self, item: &Item, reply: ItemReply, is_late: bool) {
        let Credential::Key(key) = item.principal.credential else { return };
        let pending = LookupState::of(reply.note.as_ref());
        // Only the news that a key is queued is taken from a late reply, because that can earn it nothing.
        if let Some(state) = pending.filter(|state| !is_late || *state == LookupState::Queued) {
            self.lookups.note_state(key, state);
        }
        if reply.result.is_err() && is_late {
            // The requests that still wait for the key have had it asked about again.
            return;
        }
        if pending.is_some() {
            return self.lookups.ask_again_later(key);
        }
        let update = || match &reply.result {
            Ok(result) if result.is_guess => Update::NotLookedUp,
            Ok(result) => Update::Identified(result.identity),
            Err(_) => Update::LookupFailed,
        };
        self.updates.extend(self.lookups.take(key).into_iter().map(|stream| (stream, update())));
    }
}

fn update_for(item: &Item, reply: ItemReply) -> Update {
    let cause = match reply.result {
        Ok(result) => return Update::Decided(result),
        Err(Failure::NotApplied) => Cause::NotApplied,
        Err(Failure::Unconfirmed) => Cause::Unconfirmed,
    };
    let is_unidentified = item.principal.credential.key().is_some() && reply.note.is_none();
    match LookupState::of(reply.note.as_ref()) {
        None if is_unidentified && cause == Cause::NotApplied => Update::LookupFailed,
        Some(state) if cause == Cause::NotApplied => Update::LookupPending(state),
        _ if reply.note == Some(Note::NotLookedUp) => Update::UndecidedGuess(cause),
        _ => Update::Undecided(cause),
    }
}
