//! One item on its way through Redis, including its retries after conflicts and any refunds.

use std::sync::Arc;

use levee::account::Identity;
use levee::config::{Action, OnFailure};
use levee::wire::{CounterResult, Failure, Hit, Item, ItemResult, Purpose};
use tokio::time::{Duration, Instant};

use super::batch::{Batch, Interest};
use crate::directory::Resolution;
use crate::engine::rules::Keys;
use crate::engine::store::Key;

/// How long an item that no call waits for keeps trying.
pub const AFTERMATH: Duration = Duration::from_secs(3);

/// The result of one key's compare-and-swap in a round.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CasResult {
    /// It was swapped, or had not changed.
    Committed,
    Conflict,
    Failed(Failure),
}

pub struct Job {
    pub batch: Arc<Batch>,
    index: usize,
    /// The item, with only the hits that are yet to be carried out.
    pub item: Item,
    pub resolution: Resolution,
    /// One for each of those hits.
    keys: Vec<Keys>,
    /// The hits that earlier rounds carried out.
    done: Vec<(Hit, CounterResult)>,
    pub has_met_conflict: bool,
}

impl Job {
    /// `None` if the item needs no counter, and so has its result already.
    pub fn new(
        batch: &Arc<Batch>,
        index: usize,
        mut item: Item,
        resolution: Resolution,
    ) -> Option<Job> {
        let identity = batch.rules.identify(&item, resolution);
        let mut keys = Vec::with_capacity(item.hits.len());
        let mut hits = std::mem::take(&mut item.hits);
        hits.retain(|hit| {
            let placed = identity.ok().and_then(|identity| batch.rules.place(hit, &item, identity));
            placed.map(|placed| keys.push(placed.keys())).is_some()
        });
        if keys.is_empty() {
            let is_guess = resolution == Resolution::NotAsked;
            let item_result =
                |identity: Identity| ItemResult { identity, is_guess, counters: Vec::new() };
            batch.record(index, identity.map(item_result), true);
            return None;
        }
        Some(Job {
            batch: Arc::clone(batch),
            index,
            item: Item { hits, ..item },
            resolution,
            keys,
            done: Vec::new(),
            has_met_conflict: false,
        })
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        let all = |keys: &Keys| [Some(keys.counter), keys.pause, keys.offences, keys.history];
        self.keys.iter().flat_map(all).flatten()
    }

    pub fn is_wanted(&self) -> bool {
        match self.batch.interest(self.index) {
            Interest::Awaited => true,
            Interest::Unheard => !self.done.is_empty() || Instant::now() < self.batch.gives_up_at,
            Interest::Withdrawn => false,
        }
    }

    /// Call this before a swap leaves for it. Returns false if it must not be carried out any more.
    pub fn commit_to(&self) -> bool {
        self.batch.record(self.index, Err(Failure::Unconfirmed), false) != Interest::Withdrawn
    }

    /// Whether the ledger takes the item, after this result of its counter's swap.
    ///
    /// A report tells what a proxy has served already, and is not sent again if it is unconfirmed. So it
    /// belongs on the bill whether or not the counter has taken it. A sum under `sync_every` is sent again.
    pub fn is_billed_after(&self, cas_result: CasResult) -> bool {
        match cas_result {
            CasResult::Committed => true,
            CasResult::Failed(Failure::Unconfirmed) => matches!(
                self.item.purpose,
                Purpose::Charge(_) | Purpose::Refund(_) | Purpose::EndLease { .. }
            ),
            CasResult::Failed(Failure::NotApplied) | CasResult::Conflict => false,
        }
    }

    /// Adds to `next` the refunds of what earlier rounds gave and no caller will hear of.
    pub fn fail(self, failure: Failure, next: &mut Vec<Job>) {
        self.batch.record(self.index, Err(self.at_least(failure)), true);
        self.return_unheard(next);
    }

    /// Takes what a round decided and what became of its keys, and adds any further work to `next`.
    ///
    /// As at the edge, a counter that was in conflict is decided again, and if it then refuses, the
    /// others are refunded.
    pub fn advance(
        mut self,
        item_result: ItemResult,
        cas_result: impl Fn(Key) -> CasResult,
        next: &mut Vec<Job>,
    ) {
        if item_result.counters.iter().any(|counter_result| counter_result.status.refuses()) {
            // The refusal may rest on other items' charges, which a conflict has undone.
            if self.keys().any(|key| cas_result(key) == CasResult::Conflict) {
                return self.go_again(next);
            }
            self.reverse(next);
            // The proxy pairs one policy's hits and results by their order, so none may be left out.
            self.done
                .retain(|(done, _)| self.item.hits.iter().any(|hit| hit.policy == done.policy));
            for (_, refunded) in &mut self.done {
                (refunded.receipt, refunded.lease) = (None, None);
            }
            return self.finish(item_result, next);
        }
        let (mut failure, hits) = (None, std::mem::take(&mut self.item.hits));
        for ((hit, keys), counter_result) in
            hits.into_iter().zip(std::mem::take(&mut self.keys)).zip(item_result.counters)
        {
            // Starting a pause twice does no harm, so it goes again until it is stored.
            let pause = keys.pause.filter(|_| matches!(self.item.purpose, Purpose::Pause(_)));
            match cas_result(pause.unwrap_or(keys.counter)) {
                CasResult::Committed => self.done.push((hit, counter_result)),
                CasResult::Failed(cause) => {
                    failure =
                        failure.filter(|earlier| *earlier == Failure::Unconfirmed).or(Some(cause))
                }
                CasResult::Conflict => {
                    self.item.hits.push(hit);
                    self.keys.push(keys);
                }
            }
        }
        match failure {
            Some(failure) => self.fail(failure, next),
            None if self.keys.is_empty() => {
                self.finish(ItemResult { counters: Vec::new(), ..item_result }, next)
            }
            None => self.go_again(next),
        }
    }

    /// Queues the job for another round. A lost swap says nothing about the counter, so it never
    /// becomes a refusal.
    fn go_again(mut self, next: &mut Vec<Job>) {
        if Instant::now() >= self.batch.gives_up_at {
            return self.fail(Failure::NotApplied, next);
        }
        self.has_met_conflict = true;
        self.batch.record(self.index, Err(self.at_least(Failure::NotApplied)), false);
        next.push(self);
    }

    fn finish(self, mut item_result: ItemResult, next: &mut Vec<Job>) {
        let latest = self.item.hits.iter().copied().zip(item_result.counters);
        let mut counters: Vec<(Hit, CounterResult)> =
            latest.chain(self.done.iter().copied()).collect();
        counters.sort_by_key(|(hit, _)| (hit.policy, hit.parts));
        item_result.counters = counters.into_iter().map(|(_, counter)| counter).collect();
        if self.batch.record(self.index, Ok(item_result), true) != Interest::Awaited {
            self.return_unheard(next);
        }
    }

    /// Refunds what a caller was granted and will never hear of. Leases always go back. The request
    /// itself has followed `on_failure`, so it keeps its charge unless that refused it.
    fn return_unheard(&self, next: &mut Vec<Job>) {
        let fails_closed = |(hit, counter_result): &(Hit, CounterResult)| {
            let policy = &self.batch.rules.file.policies[hit.policy];
            counter_result.status.action != Action::Shadow
                && policy.on_failure() == Some(OnFailure::Closed)
        };
        if self.item.purpose == Purpose::Decide && self.done.iter().any(fails_closed) {
            return self.reverse(next);
        }
        for (hit, counter_result) in
            self.done.iter().filter(|(_, counter_result)| counter_result.lease.is_some())
        {
            self.refund(Hit { cost: 0, ..*hit }, counter_result, next);
        }
    }

    /// Takes back all that earlier rounds gave.
    fn reverse(&self, next: &mut Vec<Job>) {
        self.done.iter().for_each(|(hit, counter_result)| self.refund(*hit, counter_result, next));
    }

    fn refund(&self, hit: Hit, counter_result: &CounterResult, next: &mut Vec<Job>) {
        let rules = &self.batch.rules;
        if let Some(item) = rules.reversal(&self.item, hit, counter_result) {
            let batch = Batch::new(rules.clone(), 1, Instant::now() + AFTERMATH);
            next.extend(Job::new(&batch, 0, item, self.resolution));
        }
    }

    /// Reports a partly charged item as unconfirmed, so that the proxy does not send it again.
    fn at_least(&self, failure: Failure) -> Failure {
        if self.done.is_empty() { failure } else { Failure::Unconfirmed }
    }
}
