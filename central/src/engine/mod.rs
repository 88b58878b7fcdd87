//! Decides a call's items against counters in memory. Both backends run this code.
//!
//! An item is one request, or one correction to an earlier charge. It has a hit for each policy
//! that matched. The engine reads each hit's counter, lets [`decision::decide`] choose the writes,
//! and makes them. It then records what an account was admitted in that account's [`ledger`].

pub mod bookkeeping;
pub mod budget;
mod calendar;
mod counter;
pub mod files;
mod history;
pub mod leases;
pub mod ledger;
mod offender;
pub mod outbox;
mod pauses;
pub mod rules;
pub mod store;
pub mod takeover;

use levee::algorithm::{Algorithm, History, Offences, Overage, Pause, Refund};
use levee::config::Action;
use levee::decision::{self, Assessment, PenaltyState, Write};
use levee::wire::{CounterResult, Failure, Hit, Item, ItemResult, Purpose, RESENT_FOR, Receipt};
use levee::{Meter, Millis, Outcome, Timestamp, Units};

use self::bookkeeping::{Deferred, LedgerRef};
use self::counter::{Change, Counter, CounterState};
use self::history::Historian;
use self::leases::{Leases, RETURN_TAKES};
use self::offender::Offender;
use self::rules::{Placed, Rules};
use self::store::{Key, Store};
use crate::directory::Resolution;

/// A frozen replica may read a sum as long after another has counted it as a call stays open. This is well past that.
const READ_LATE_FOR: Millis = levee::wire::LONGEST_CALL.times(2);

pub struct Engine {
    store: Store,
    leases: Leases,
    /// Whether the last write to the journal succeeded.
    can_write: bool,
    /// `None` if the ledgers are in the engine's own store.
    deferred: Option<Deferred>,
}

/// Results that must not be sent before the journal has been flushed.
pub struct Unwritten {
    results: Vec<Result<ItemResult, Failure>>,
    /// The positions of the results that changed a durable counter.
    durable: Vec<usize>,
}

impl Unwritten {
    pub fn needs_write(&self) -> bool {
        !self.durable.is_empty()
    }

    pub fn into_results(mut self, is_written: bool) -> Vec<Result<ItemResult, Failure>> {
        // These charges stand in memory, and reach the disk if it recovers.
        for index in self.durable.into_iter().filter(|_| !is_written) {
            self.results[index] = Err(Failure::Unconfirmed);
        }
        self.results
    }
}

/// A hit that applies to the caller, with the current state of its counter.
struct Target<'a> {
    hit: Hit,
    counter: Counter,
    up_front: Units,
    needed: Units,
    assessment: Assessment,
    /// If the policy has a penalty: the client's offences, and whether this item has just added
    /// one.
    offender: Option<(Offender<'a>, Offences, bool)>,
    pause: Option<(Key, Pause)>,
    history: Option<(Historian, History)>,
    /// Whether the counter has the hit's value already, so that it costs nothing.
    has_value: bool,
    /// Whether a request waits for this hit. Other hits, such as refunds, are never refused.
    is_decided: bool,
    allows_leases: bool,
    /// Whether the proxy's file has the same rule, so that it can read the counter's amount.
    is_proxy_rule: bool,
    outlasts_reset: bool,
    /// Whether a change of calendar moves the end of its open period, which the ledger has to follow.
    has_new_end: bool,
    ledger: Option<LedgerRef<'a>>,
    /// The counter as the item found it.
    before: CounterState,
    state: CounterState,
    receipt: Option<Receipt>,
    lease: Option<(Units, Millis)>,
}

impl Target<'_> {
    fn blocked_for(&self) -> Option<Millis> {
        self.offender.and_then(|(_, record, _)| record.blocked_for)
    }

    /// The time to put on the receipt, by which a refund finds the charge that was just made.
    fn mark(&self, now: Timestamp) -> Timestamp {
        let rule = self.counter.rule;
        let mark = self.state.usage.map_or(now, |usage| Meter::read(rule, usage, now).mark());
        match self.lease {
            // A lease is debited before it is spent, so its units do not count as refilled meanwhile.
            Some((_, lasts)) if rule.algorithm.is_bucket() => mark + lasts + RETURN_TAKES,
            _ => mark - self.turns_put_back(),
        }
    }

    /// How far pauses have moved a queue's turns so far. A receipt's time leaves that out.
    fn turns_put_back(&self) -> Millis {
        let pause = self.pause.filter(|_| self.counter.rule.queues());
        pause.map_or(Millis::ZERO, |(_, pause)| pause.total)
    }

    /// Whether this is the quota of a shadow or a tag, which serves and bills any number over its limit.
    fn bills_excess(&self) -> bool {
        self.assessment.action != Action::Refuse
            && self.ledger.is_some_and(|ledger| ledger.is_billed())
    }

    /// Whether that excess goes into the counter too, so that a limit which is raised and then enforced
    /// agrees with the bill. Only a fixed window takes it, because any other would be left in debt.
    fn counts_excess(&self) -> bool {
        self.bills_excess() && self.counter.rule.algorithm == Algorithm::FixedWindow
    }

    /// How many of a report's units go on the bill and not into the counter.
    fn excess(&self) -> Units {
        let is_spared = self.bills_excess() && !self.counts_excess();
        if is_spared { self.hit.cost.saturating_sub(self.before.remaining) } else { 0 }
    }

    /// Only an item that decides a request can meet a block or start one.
    fn penalty_state(&self, could_leases_cover: bool) -> PenaltyState {
        match self.blocked_for() {
            _ if !self.is_decided => PenaltyState::Immune,
            Some(left) => PenaltyState::Blocked(left),
            // A refusal is no offence while units that lie unspent in leases could still cover it.
            None if could_leases_cover => PenaltyState::Immune,
            None => PenaltyState::Liable,
        }
    }
}

impl AsMut<Assessment> for Target<'_> {
    fn as_mut(&mut self) -> &mut Assessment {
        &mut self.assessment
    }
}

impl Engine {
    pub fn new(store: Store) -> Engine {
        Engine { store, leases: Leases::default(), can_write: true, deferred: None }
    }

    /// For a backend that stores the ledgers itself. After this call, postings collect in the result.
    #[cfg(feature = "server")]
    pub fn deferred(&mut self) -> &mut Deferred {
        self.deferred.get_or_insert_default()
    }

    /// For the backend's own work on the counters: flushing, sweeping, loading and saving.
    pub fn store(&mut self) -> &mut Store {
        &mut self.store
    }

    /// For the backend's own work on the leases: sweeping, loading and saving.
    pub fn leases(&mut self) -> &mut Leases {
        &mut self.leases
    }

    pub fn decide_all(
        &mut self,
        rules: &Rules,
        items: &[Item],
        resolutions: &[Resolution],
        now: Timestamp,
    ) -> Unwritten {
        self.can_write = self.store.is_writable();
        if items.len() > 1 {
            self.warm(rules, items, resolutions);
        }
        let mut written = Vec::new();
        let mut results = Vec::with_capacity(items.len());
        for (item, resolution) in items.iter().zip(resolutions) {
            let unwritten = self.store.unwritten_bytes();
            results.push(self.decide(rules, item, *resolution, now));
            if self.store.unwritten_bytes() > unwritten {
                written.push(results.len() - 1);
            }
        }
        self.store.keep_to_budget(now);
        Unwritten { results, durable: written }
    }

    /// Loads all of a call's counters into the CPU's cache. A rarely used counter costs mostly a
    /// cache miss, and in one tight loop the misses overlap.
    fn warm(&mut self, rules: &Rules, items: &[Item], resolutions: &[Resolution]) {
        let mut keys = Vec::with_capacity(items.len());
        for (item, resolution) in items.iter().zip(resolutions) {
            let Ok(identity) = rules.identify(item, *resolution) else { continue };
            let placed = item.hits.iter().filter_map(|hit| rules.place(hit, item, identity));
            keys.extend(placed.map(|placed| (placed.counter.key, placed.ledger)));
        }
        for (key, ledger) in keys {
            std::hint::black_box(self.store.get(key));
            let ledger = ledger.and_then(|ledger| self.store.ledger(ledger.key));
            std::hint::black_box(ledger.map(ledger::Ledger::latest_figures));
        }
    }

    /// Decides one item. The result lists a counter for each hit that applies, in the order of the
    /// hits.
    pub fn decide(
        &mut self,
        rules: &Rules,
        item: &Item,
        resolution: Resolution,
        now: Timestamp,
    ) -> Result<ItemResult, Failure> {
        let identity = rules.identify(item, resolution)?;
        let target = |hit| {
            Some(self.target(
                hit,
                rules.place(hit, item, identity)?,
                item.purpose,
                rules.worker,
                now,
            ))
        };
        let mut targets: Vec<Target> = item.hits.iter().filter_map(target).collect();
        let outcome = decision::decide(&mut targets);
        for target in targets.iter_mut().filter(|target| target.assessment.write == Write::Offence)
        {
            self.record_offence(target, now);
        }
        for target in targets.iter_mut().filter(|target| target.assessment.is_exceeded()) {
            self.record_refusal(target, now);
        }
        if outcome == Outcome::Admitted && item.purpose != Purpose::Look {
            if !self.can_write && targets.iter().any(|target| target.counter.is_durable()) {
                return Err(Failure::NotApplied);
            }
            for target in targets.iter_mut().filter(|target| target.counts_excess()) {
                target.assessment.write = Write::Charge;
            }
            self.carry_out(item, &mut targets, rules.worker, now);
        }
        self.keep_books(rules, item, outcome, &mut targets, now);
        if item.purpose == Purpose::Look {
            // Units on lease are still the client's to spend.
            for Target { counter, state, .. } in &mut targets {
                let leased = self.leases.held(counter.key, now);
                state.remaining =
                    state.remaining.saturating_add(leased).min(counter.rule.capacity());
            }
        }
        let mut counters: Vec<CounterResult> =
            targets.iter().map(|target| self.counter_result(target, now)).collect();
        let is_guess = resolution == Resolution::NotAsked;
        if is_guess {
            for counter in &mut counters {
                counter.status = counter.status.for_guess();
            }
        }
        Ok(ItemResult { identity, is_guess, counters })
    }

    fn target<'a>(
        &mut self,
        hit: &Hit,
        placed: Placed<'a>,
        purpose: Purpose,
        worker: u64,
        now: Timestamp,
    ) -> Target<'a> {
        let Placed {
            policy,
            counter,
            calendar,
            needed,
            action,
            penalty,
            pause,
            historian,
            allows_leases,
            is_proxy_rule,
            outlasts_reset,
            ledger,
        } = placed;
        let mut counter = calendar.place(counter, &mut self.store, now);
        let base = counter.rule.limit;
        let history = historian.map(|historian| (historian, historian.read(&mut self.store, now)));
        if let Some((historian, history)) = history {
            counter.rule.limit = historian.reputation.limit(history, base);
        }
        let is_proxy_rule = is_proxy_rule && counter.rule.limit == base;
        let pause = pause.map(|key| (key, pauses::read(&mut self.store, key, now)));
        let paused_for = pause.and_then(|(_, pause)| pause.refusal(&counter.rule));
        if let Some((_, pause)) = pause {
            counter.rule = pause.widen(counter.rule);
            if purpose == Purpose::Decide {
                pauses::hold_queue(&mut self.store, pause, &counter, now);
            }
        }
        let has_value = counter.has_value(&mut self.store, now);
        let needed = if has_value { 0 } else { needed };
        let has_new_end = calendar::has_new_end(&counter, &mut self.store, now);
        self.leases.note(counter.key, worker, hit.holding);
        let is_decided = purpose == Purpose::Decide;
        let state = counter.read(&mut self.store, needed, now);
        let offender = penalty.map(|(key, penalty)| Offender { key, penalty, pool: counter.pool });
        let wait = state.wait.filter(|_| is_decided);
        let mut target = Target {
            hit: *hit,
            counter,
            up_front: policy.up_front(hit.cost),
            needed,
            assessment: Assessment::new(action, wait, PenaltyState::Immune),
            offender: offender
                .map(|offender| (offender, offender.read(&mut self.store, now), false)),
            pause,
            history,
            has_value,
            is_decided,
            allows_leases,
            is_proxy_rule,
            outlasts_reset,
            has_new_end,
            ledger,
            before: state,
            state,
            receipt: None,
            lease: None,
        };
        if target.offender.is_some() {
            let could_leases_cover = self.could_return(&target, now).is_some();
            target.assessment.penalty = target.penalty_state(could_leases_cover);
        }
        if let Some(left) = paused_for.filter(|_| is_decided) {
            target.assessment = target.assessment.paused(left);
        }
        target
    }

    /// A window in which a client was over its limit teaches nothing, and a block costs it all that it has earned.
    fn record_refusal(&mut self, target: &mut Target, now: Timestamp) {
        let is_blocked = target.blocked_for().is_some();
        let Some((historian, history)) = &mut target.history else { return };
        let usual = if is_blocked { 0.0 } else { history.usual };
        let marked = History { usual, was_refused: true, ..*history };
        if marked != *history {
            *history = marked;
            historian.write(&mut self.store, marked, now);
        }
    }

    fn record_use(&mut self, target: &mut Target, change: Change, now: Timestamp) {
        let Some((historian, history)) = &mut target.history else { return };
        history.used = match change {
            Change::Charge(units, None) => history.used.saturating_add(units),
            Change::Charge(units, Some(at)) if historian.window.around(now).contains(&at) => {
                history.used.saturating_add(units)
            }
            Change::Refund(units, _) => history.used.saturating_sub(units),
            Change::Charge(..) | Change::Hold(..) | Change::Postpone(_) => return,
        };
        // A cost that comes with the response can be far past the limit, and must earn no more than the limit.
        history.used = history.used.min(target.counter.rule.capacity());
        historian.write(&mut self.store, *history, now);
    }

    fn record_offence(&mut self, target: &mut Target, now: Timestamp) {
        let Some((offender, record, is_new)) = &mut target.offender else { return };
        (*record, *is_new) = (offender.penalty.offend(*record), true);
        offender.write(&mut self.store, *record, now);
        if let Some(left) = record.blocked_for {
            target.assessment.penalty = PenaltyState::Blocked(left);
        }
    }

    /// Lifts a block that has rested on the units which have just been refunded.
    fn review_block(&mut self, target: &mut Target, mark: Timestamp, now: Timestamp) {
        let rule = &target.counter.rule;
        let refund = Refund {
            units: target.hit.cost,
            room_before: target.before.room(rule),
            room_after: target.state.room(rule),
            counted_until: rule.counts_until(mark),
        };
        if let Some((offender, record, _)) = &mut target.offender
            && let Some(withdrawn) = offender.penalty.withdraw(*record, refund, now)
        {
            *record = withdrawn;
            offender.write(&mut self.store, withdrawn, now);
        }
    }

    fn could_return(&self, target: &Target, now: Timestamp) -> Option<Millis> {
        let lacking = target.needed.saturating_sub(target.state.room(&target.counter.rule));
        self.leases.could_return(target.counter.key, lacking, now)
    }

    fn epoch_of(&self, counter: &Counter) -> u64 {
        self.store.epoch(counter.key, counter.is_durable()) ^ counter.key.policy
    }

    fn carry_out(&mut self, item: &Item, targets: &mut [Target], worker: u64, now: Timestamp) {
        for target in targets.iter_mut().filter(|target| target.assessment.write == Write::Charge) {
            let Target { hit, counter, .. } = *target;
            let epoch = self.epoch_of(&counter);
            let change = match item.purpose {
                Purpose::Look => continue,
                Purpose::Reset => {
                    self.reset(target, now);
                    continue;
                }
                Purpose::Pause(length) => {
                    if let Some((key, _)) = target.pause {
                        pauses::start(&mut self.store, key, &counter, length, now);
                        target.state = counter.read(&mut self.store, 0, now);
                    }
                    continue;
                }
                Purpose::Turn(receipt) => {
                    let pause = target.pause.map(|(_, pause)| pause).unwrap_or_default();
                    target.state.delay =
                        pauses::wait_for_turn(pause, &counter, receipt, hit.cost, now);
                    continue;
                }
                // Only a request that adds a value gets a receipt, with which it can take the value out again.
                Purpose::Decide if target.has_value => continue,
                Purpose::Decide if counter.value.is_some() && target.up_front == 0 => continue,
                Purpose::Decide | Purpose::Permits if counter.rule.holds_permits() => {
                    Change::Hold(hit.cost, worker.wrapping_add(item.request.into()))
                }
                _ if counter.rule.holds_permits() => continue,
                Purpose::Permits => continue,
                Purpose::Decide | Purpose::Renew => {
                    let cost = if target.is_decided { target.up_front } else { 0 };
                    let remaining = target.state.remaining.saturating_sub(cost);
                    target.lease = (target.allows_leases && target.blocked_for().is_none())
                        .then(|| self.leases.grant(&counter, &hit, remaining, worker, now))
                        .flatten();
                    let leased = target.lease.map_or(0, |(units, _)| units);
                    Change::Charge(cost.saturating_add(leased), None)
                }
                Purpose::Charge(age) => Change::Charge(hit.cost - target.excess(), Some(now - age)),
                Purpose::Sync(age, sequence) => {
                    let expiry = now + counter.rule.memory().min(RESENT_FOR) + READ_LATE_FOR;
                    let is_durable = counter.is_durable();
                    if !self.store.take_sequence(counter.key, worker, sequence, expiry, is_durable)
                    {
                        target.hit.cost = 0;
                    }
                    Change::Charge(target.hit.cost - target.excess(), Some(now - age))
                }
                Purpose::Refund(receipt) | Purpose::EndLease { receipt, .. }
                    if receipt.epoch == epoch =>
                {
                    Change::Refund(hit.cost, receipt.at + target.turns_put_back())
                }
                // The charge was lost with its counter, so a refund would free someone else's units.
                Purpose::Refund(_) | Purpose::EndLease { .. } => continue,
            };
            if !matches!(change, Change::Charge(0, _) | Change::Refund(0, _)) {
                target.state = counter.apply(&mut self.store, change, now);
                self.record_use(target, change, now);
            }
            if let Change::Refund(_, mark) = change {
                self.review_block(target, mark, now);
            }
            target.receipt = Some(Receipt { at: target.mark(now), epoch });
        }
    }

    /// Clears a counter, its pause and its offences. Concurrency permits stay, because their requests are
    /// still in flight.
    fn reset(&mut self, target: &mut Target, now: Timestamp) {
        if !target.outlasts_reset {
            target.state = target.counter.clear(&mut self.store, now);
        }
        if let Some((key, _)) = target.pause {
            self.store.clear(key, true, now);
        }
        if let Some((offender, record, _)) = &mut target.offender
            && *record != Offences::default()
        {
            *record = Offences::default();
            offender.write(&mut self.store, *record, now);
        }
    }

    fn counter_result(&self, target: &Target, now: Timestamp) -> CounterResult {
        let Target { counter, state, .. } = target;
        // A client must not be told to wait a month for units that may be back in a second.
        let shortened = |wait| self.could_return(target, now).map_or(wait, |soon| soon.min(wait));
        let assessment =
            Assessment { wait: target.assessment.wait.map(shortened), ..target.assessment };
        let mut status =
            assessment.status(target.hit.policy, &counter.rule, state.remaining, state.reset);
        if status.blocked_for.is_none() {
            status.delay = state.delay;
        }
        let record = target.offender.map(|(_, record, is_new)| (record, is_new));
        let mut amount = state.usage.filter(|_| target.is_proxy_rule).map(|usage| usage.amount);
        if counter.rule.overage > 0 {
            // Units on lease may never be spent, so they put nobody past the limit, not even in the
            // copy that a proxy counts on from in an outage.
            let held = self.leases.held(counter.key, now);
            let newly_leased = target.lease.map_or(0, |(units, _)| units);
            let before = target.before.count().saturating_sub(held.saturating_sub(newly_leased));
            let after = state.count().saturating_sub(held);
            status.overage = Overage::of(&counter.rule, before, after, target.needed);
            amount = amount.map(|_| after);
        }
        CounterResult {
            status,
            amount,
            receipt: target.receipt,
            lease: target.lease,
            offences: record,
            usual: target.history.map(|(_, history)| history.usual),
        }
    }
}
