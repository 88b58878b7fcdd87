//! One item on its way through Redis, and the call that waits for it.

use std::sync::{Arc, Mutex};

use levee::Span;
use levee::account::Identity;
use levee::wire::{Claim, Decision, Failure, Item, Purpose, Ruling};
use tokio::sync::Notify;
use tokio::time::{Duration, Instant};

use crate::directory::Resolution;
use crate::locked;
use crate::rules::Rules;
use crate::store::Key;

/// What a request that lost every swap is told to wait.
const CONTENDED: Span = Span::SECOND;
/// How long a refund that no call waits for keeps trying.
const REVERSAL_PATIENCE: Duration = Duration::from_secs(2);

pub struct Batch {
    pub rules: Rules,
    /// From then on a contended request is refused, while its call can still take that answer.
    gives_up_at: Instant,
    progress: Mutex<Progress>,
    finished: Notify,
}

struct Progress {
    /// For each item, what is to be said of it if the call has to be answered now.
    results: Vec<Result<Decision, Failure>>,
    open: usize,
    is_answered: bool,
}

impl Batch {
    pub fn new(rules: Rules, items: usize, gives_up_at: Instant) -> Arc<Batch> {
        let progress = Progress {
            results: vec![Err(Failure::NotApplied); items],
            open: items,
            is_answered: false,
        };
        Arc::new(Batch {
            rules,
            gives_up_at,
            progress: Mutex::new(progress),
            finished: Notify::new(),
        })
    }

    /// Items that are not done by the deadline fail, and nothing more is sent for them.
    pub async fn results(&self, deadline: Instant) -> Vec<Result<Decision, Failure>> {
        if locked(&self.progress).open > 0 {
            let _ = tokio::time::timeout_at(deadline, self.finished.notified()).await;
        }
        let mut progress = locked(&self.progress);
        progress.is_answered = true;
        std::mem::take(&mut progress.results)
    }

    /// Returns false if it is too late.
    fn record(&self, index: usize, result: Result<Decision, Failure>, is_final: bool) -> bool {
        let mut progress = locked(&self.progress);
        if !progress.is_answered {
            progress.results[index] = result;
            progress.open -= usize::from(is_final);
            if progress.open == 0 {
                self.finished.notify_one();
            }
        }
        !progress.is_answered
    }
}

/// What became of a key in one round.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    /// It was swapped, or had not changed.
    Stands,
    Conflict,
    Failed(Failure),
}

pub struct Job {
    pub batch: Arc<Batch>,
    index: usize,
    /// With only the claims that are yet to be carried out.
    pub item: Item,
    pub resolution: Resolution,
    /// For each of those claims, its counter and any record of offences.
    keys: Vec<(Key, Option<Key>)>,
    /// The claims that earlier rounds carried out.
    done: Vec<(Claim, Ruling)>,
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
        let mut keys = Vec::with_capacity(item.claims.len());
        let mut claims = std::mem::take(&mut item.claims);
        claims.retain(|claim| {
            let placed =
                identity.ok().and_then(|identity| batch.rules.place(claim, &item, identity));
            placed
                .map(|placed| keys.push((placed.counter.key, placed.penalty.map(|(key, _)| key))))
                .is_some()
        });
        if keys.is_empty() {
            let is_guess = resolution == Resolution::NotAsked;
            let decision =
                |identity: Identity| Decision { identity, is_guess, rulings: Vec::new() };
            batch.record(index, identity.map(decision), true);
            return None;
        }
        Some(Job {
            batch: Arc::clone(batch),
            index,
            item: Item { claims, ..item },
            resolution,
            keys,
            done: Vec::new(),
            has_met_conflict: false,
        })
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.keys.iter().flat_map(|(counter, record)| [Some(*counter), *record]).flatten()
    }

    pub fn is_wanted(&self) -> bool {
        !locked(&self.batch.progress).is_answered
    }

    /// Call this before a swap leaves for it. Returns false if its call has been answered.
    pub fn commit_to(&self) -> bool {
        self.batch.record(self.index, Err(Failure::Unconfirmed), false)
    }

    pub fn fail(self, failure: Failure) {
        self.batch.record(self.index, Err(self.at_least(failure)), true);
    }

    /// Takes what a round decided and what became of its keys, and adds any further work to `next`.
    ///
    /// As at the edge, a counter that was in conflict is decided again, and if it then refuses, the
    /// others are refunded.
    pub fn advance(
        mut self,
        mut decision: Decision,
        fate: impl Fn(Key) -> Fate,
        next: &mut Vec<Job>,
    ) {
        let is_late = Instant::now() >= self.batch.gives_up_at;
        if decision.rulings.iter().any(|ruling| ruling.standing.refuses()) {
            // The refusal may rest on other items' charges, which a conflict has undone.
            return match !is_late && self.keys().any(|key| fate(key) == Fate::Conflict) {
                true => self.go_again(next),
                false => self.refuse(decision, next),
            };
        }
        let (mut failure, claims) = (None, std::mem::take(&mut self.item.claims));
        let rulings = std::mem::take(&mut decision.rulings);
        for ((claim, keys), ruling) in
            claims.into_iter().zip(std::mem::take(&mut self.keys)).zip(rulings)
        {
            match fate(keys.0) {
                Fate::Stands => self.done.push((claim, ruling)),
                Fate::Failed(cause) => {
                    failure =
                        failure.filter(|earlier| *earlier == Failure::Unconfirmed).or(Some(cause))
                }
                Fate::Conflict => {
                    self.item.claims.push(claim);
                    self.keys.push(keys);
                    let standing = ruling.standing.turned_away(CONTENDED);
                    decision.rulings.push(Ruling {
                        standing,
                        amount: None,
                        receipt: None,
                        lease: None,
                        ..ruling
                    });
                }
            }
        }
        match failure {
            Some(failure) => self.fail(failure),
            None if self.keys.is_empty() => self.finish(decision),
            None if !is_late => self.go_again(next),
            None if self.item.purpose != Purpose::Decide => self.fail(Failure::NotApplied),
            // Failing it would let a flood earn `open` or `local`.
            None if decision.rulings.iter().any(|ruling| ruling.standing.refuses()) => {
                self.refuse(decision, next)
            }
            // Only shadows and tags are left, and they let it pass uncounted.
            None => self.finish(Decision { rulings: Vec::new(), ..decision }),
        }
    }

    fn go_again(mut self, next: &mut Vec<Job>) {
        self.has_met_conflict = true;
        if self.batch.record(self.index, Err(self.at_least(Failure::NotApplied)), false) {
            next.push(self);
        }
    }

    fn refuse(mut self, decision: Decision, next: &mut Vec<Job>) {
        let rules = &self.batch.rules;
        for item in self
            .done
            .drain(..)
            .filter_map(|(claim, ruling)| rules.reversal(&self.item, claim, &ruling))
        {
            let batch = Batch::new(rules.clone(), 1, Instant::now() + REVERSAL_PATIENCE);
            next.extend(Job::new(&batch, 0, item, self.resolution));
        }
        self.finish(decision);
    }

    fn finish(self, mut decision: Decision) {
        decision.rulings.extend(self.done.into_iter().map(|(_, ruling)| ruling));
        decision.rulings.sort_by_key(|ruling| ruling.standing.policy);
        self.batch.record(self.index, Ok(decision), true);
    }

    /// Once part of an item is charged, it must never be sent again.
    fn at_least(&self, failure: Failure) -> Failure {
        if self.done.is_empty() { failure } else { Failure::Unconfirmed }
    }
}
