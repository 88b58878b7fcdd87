//! One round: reads some counters from Redis, runs the engine on them, and swaps those that
//! changed.

use std::time::Duration;

use hashbrown::HashMap;
use levee::wire::Failure;
use levee::{Millis, Timestamp};
use tokio::sync::mpsc::Permit;

use super::Shared;
use super::index::{Index, Member, Newcomer};
use super::job::{CasResult, Job};
use super::values::{Bytes, StoredCounter, Swap, Swapped};
use crate::engine::Engine;
use crate::engine::store::{Key, Store};

/// Keeps a round short beside a call's timeout.
const MAX_JOBS: usize = 2_048;
const LONGEST_BACKOFF: Duration = Duration::from_micros(1_500);

/// Jobs that go together. No other round has any of their keys.
#[derive(Default)]
pub struct Round {
    pub jobs: Vec<Job>,
    /// The name in Redis of each counter that the jobs need.
    pub keys: HashMap<Key, String>,
}

/// Values that a swap has just shown to be current, which spare the next round its read.
#[derive(Default)]
pub struct Fresh(HashMap<Key, (Bytes, Timestamp)>);

pub struct Ended {
    pub keys: Vec<Key>,
    /// Jobs that have to go again, and refunds.
    pub next: Vec<Job>,
    pub fresh: Fresh,
}

impl Fresh {
    /// The values of all those keys in their order, if they are all here.
    pub fn take(&mut self, keys: &HashMap<Key, String>) -> Option<(Vec<Bytes>, Timestamp)> {
        let taken: Vec<(Bytes, Timestamp)> =
            keys.keys().map(|key| self.0.remove(key)).collect::<Option<_>>()?;
        let now = taken.iter().map(|(_, time)| *time).max()?;
        Some((taken.into_iter().map(|(value, _)| value).collect(), now))
    }
}

impl Round {
    pub fn has_room(&self) -> bool {
        self.jobs.len() < MAX_JOBS
    }

    pub async fn run(self, shared: &Shared, known: Option<(Vec<Bytes>, Timestamp)>) -> Ended {
        let Round { jobs, keys } = self;
        let mut ended = Ended {
            keys: keys.keys().copied().collect(),
            next: Vec::new(),
            fresh: Fresh::default(),
        };
        let names: Vec<&str> = keys.values().map(String::as_str).collect();
        let read = match known {
            Some(known) => Ok(known),
            None => shared.topology.read(&names).await,
        };
        let Ok((values, now)) = read.inspect_err(|error| shared.note_failure(error)) else {
            jobs.into_iter().for_each(|job| job.fail(Failure::NotApplied, &mut ended.next));
            return ended;
        };

        let (mut engine, mut cas_results) = (Engine::new(Store::scratch()), HashMap::new());
        let unmarked = (keys.keys().zip(&values))
            .filter(|(_, value)| !value.is_empty() && !value.is_marked_as_posted());
        (engine.deferred().unmarked)
            .extend(unmarked.map(|(key, value)| (*key, value.ranking().is_some())));
        for ((key, name), value) in keys.iter().zip(&values) {
            match value.decode() {
                Some(stored) => load(&mut engine, *key, stored, now),
                None => {
                    shared.note_failure(&format!(
                        "the key {name} holds something that this release cannot read"
                    ));
                    cas_results.insert(*key, CasResult::Failed(Failure::NotApplied));
                }
            }
        }
        let mut decided = Vec::with_capacity(jobs.len());
        for job in jobs {
            if job.keys().any(|key| cas_results.contains_key(&key)) {
                job.fail(Failure::NotApplied, &mut ended.next);
            } else if job.commit_to() {
                let result = engine.decide(&job.batch.rules, &job.item, job.resolution, now);
                decided.push((result, std::mem::take(&mut engine.deferred().postings), job));
            }
        }

        let readable =
            keys.iter().zip(&values).filter(|((key, _), _)| !cas_results.contains_key(*key));
        let changes: Vec<Change> = readable
            .filter_map(|((key, name), old)| {
                Change::of(*key, name, old, unload(&mut engine, *key), &shared.index, now)
            })
            .collect();
        let swaps: Vec<Swap> = changes.iter().map(Change::swap).collect();
        let results = shared.topology.swap(&swaps).await;
        for (Change { key, new, joining, .. }, swapped) in changes.into_iter().zip(results) {
            let may_be_stored =
                matches!(swapped, Swapped::Yes(_) | Swapped::Failed(Failure::Unconfirmed, _));
            if may_be_stored && let Some((place, newcomer)) = joining {
                place.send(newcomer);
            }
            match swapped {
                Swapped::Yes(time) => drop(ended.fresh.0.insert(key, (new, time))),
                Swapped::Conflict => drop(cas_results.insert(key, CasResult::Conflict)),
                Swapped::Failed(failure, error) => {
                    shared.note_failure(&error);
                    cas_results.insert(key, CasResult::Failed(failure));
                }
            }
        }
        let cas_result = |key| cas_results.get(&key).copied().unwrap_or(CasResult::Committed);
        let mut postings = Vec::new();
        for (_, own, job) in &mut decided {
            let due =
                own.drain(..).filter(|(counter, _)| job.is_billed_after(cas_result(*counter)));
            postings.extend(due.map(|(_, posting)| posting));
        }
        shared.ledgers.post(postings);
        for (item_result, _, job) in decided {
            match item_result {
                Ok(item_result) => job.advance(item_result, cas_result, &mut ended.next),
                Err(failure) => job.fail(failure, &mut ended.next),
            }
        }
        // Replicas that retry at once stay in step, and all but one of them waste each attempt.
        if ended.next.iter().any(|job| job.has_met_conflict) {
            tokio::time::sleep(rand::random_range(Duration::ZERO..LONGEST_BACKOFF)).await;
            ended.fresh = Fresh::default();
        }
        ended
    }
}

/// A key's new value.
struct Change<'a> {
    key: Key,
    name: &'a str,
    old: &'a Bytes,
    new: Bytes,
    lifetime: Millis,
    /// For a counter that joins a pool by this change, its place in the queue to the index.
    joining: Option<(Permit<'a, Newcomer>, Newcomer)>,
}

impl<'a> Change<'a> {
    /// `None` if nothing is to be written.
    fn of(
        key: Key,
        name: &'a str,
        old: &'a Bytes,
        mut stored: StoredCounter,
        index: &'a Index,
        now: Timestamp,
    ) -> Option<Change<'a>> {
        let (mut new, expiry) = (stored.encode(), stored.expiry());
        if (old.is_empty() && expiry <= now) || new.says_the_same(old) {
            return None;
        }
        let mut joining = None;
        if let Some(pool) = stored.ranking.map(|ranking| ranking.pool)
            && old.ranking().is_none_or(|ranking| ranking.pool != pool)
        {
            let member = Member { key, epoch: stored.epoch };
            match index.reserve(pool) {
                Some(place) => joining = Some((place, Newcomer { member, expiry })),
                // Nothing could ever evict it, so it is forgotten now and its request stands.
                None if old.is_empty() => {
                    index.note_dropped(pool, now);
                    return None;
                }
                // It takes no new room, and tries to join again at its next change.
                None => {
                    stored.ranking = None;
                    new = stored.encode();
                }
            }
        }
        Some(Change { key, name, old, new, lifetime: expiry - now, joining })
    }

    fn swap(&self) -> Swap<'_> {
        Swap { name: self.name, old: self.old, new: &self.new, lifetime: self.lifetime }
    }
}

fn load(
    engine: &mut Engine,
    key: Key,
    StoredCounter { epoch, record, leases, ranking, senders }: StoredCounter,
    now: Timestamp,
) {
    engine.store().adopt_senders(key, senders, now);
    engine.store().adopt(key, epoch, record);
    engine.store().rank(key, ranking, false);
    engine.leases().adopt(key, leases);
}

fn unload(engine: &mut Engine, key: Key) -> StoredCounter {
    StoredCounter {
        epoch: engine.store().epoch(key, false),
        record: engine.store().record_of(key),
        leases: engine.leases().take(key),
        ranking: engine.store().ranking_of(key),
        senders: engine.store().take_senders(key),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::engine::budget::{Budget, Pool, Rank, Ranking};
    use crate::engine::store::Record;

    const KEY: Key = Key { policy: 1, subject: [2; 16] };

    fn stored(amount: u64, pool: Option<Pool>) -> StoredCounter {
        StoredCounter {
            epoch: 3,
            record: Some(Record::Meter {
                key: KEY,
                at: Timestamp(0),
                amount,
                expiry: Timestamp(1_000),
            }),
            leases: Vec::new(),
            senders: Vec::new(),
            ranking: pool.map(|pool| Ranking { pool, rank: Rank::SPENT }),
        }
    }

    #[test]
    fn a_full_queue_stops_only_the_new_counters_of_its_own_pool() {
        let budget = Arc::new(Budget::new(Budget::DEFAULT_COUNTERS));
        let (index, _idle_indexers) = Index::new(Arc::clone(&budget));
        let _places: Vec<_> = std::iter::from_fn(|| index.reserve(Pool::Anonymous)).collect();
        let written = |old: &Bytes, pool| {
            Change::of(KEY, "name", old, stored(2, pool), &index, Timestamp(0))
                .map(|change| change.new)
        };
        let (absent, anonymous) = (Bytes::default(), Some(Pool::Anonymous));

        assert!(written(&absent, anonymous).is_none());
        assert_eq!(budget.evictions(Pool::Anonymous), 1);
        assert!(written(&absent, Some(Pool::Accounts)).is_some());
        assert!(written(&absent, None).is_some());
        assert!(written(&stored(1, anonymous).encode(), anonymous).unwrap().ranking().is_some());
        assert!(written(&stored(1, None).encode(), anonymous).unwrap().ranking().is_none());
    }
}
