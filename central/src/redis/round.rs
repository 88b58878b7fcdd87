//! Reads some counters, runs the engine on a copy of them, and swaps those that changed.

use std::time::Duration;

use hashbrown::HashMap;
use levee::Time;
use levee::wire::Failure;

use super::Shared;
use super::cells::{Bytes, Cell, Swap, Swapped};
use super::job::{Fate, Job};
use crate::engine::Engine;
use crate::store::{Key, Store};

/// Keeps a round short beside a call's timeout.
const MAX_JOBS: usize = 2_048;
const LONGEST_BACKOFF: Duration = Duration::from_micros(1_500);

/// Jobs that go together. No other round has any of their keys.
#[derive(Default)]
pub struct Round {
    pub jobs: Vec<Job>,
    /// Each key's name.
    pub keys: HashMap<Key, String>,
}

/// Values that a swap has just shown to be current, which spare the next round its read.
#[derive(Default)]
pub struct Fresh(HashMap<Key, (Bytes, Time)>);

pub struct Ended {
    pub keys: Vec<Key>,
    /// Jobs that have to go again, and refunds.
    pub next: Vec<Job>,
    pub fresh: Fresh,
}

impl Fresh {
    /// The values of all those keys in their order, if they are all here.
    pub fn take(&mut self, keys: &HashMap<Key, String>) -> Option<(Vec<Bytes>, Time)> {
        let taken: Vec<(Bytes, Time)> =
            keys.keys().map(|key| self.0.remove(key)).collect::<Option<_>>()?;
        let now = taken.iter().map(|(_, time)| *time).max()?;
        Some((taken.into_iter().map(|(value, _)| value).collect(), now))
    }
}

impl Round {
    pub fn has_room(&self) -> bool {
        self.jobs.len() < MAX_JOBS
    }

    pub async fn run(self, shared: &Shared, known: Option<(Vec<Bytes>, Time)>) -> Ended {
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
            jobs.into_iter().for_each(|job| job.fail(Failure::NotApplied));
            return ended;
        };

        let (mut engine, mut fates) = (Engine::new(Store::scratch()), HashMap::new());
        for ((key, name), value) in keys.iter().zip(&values) {
            match value.decode() {
                Some(cell) => load(&mut engine, *key, cell),
                None => {
                    shared.note_failure(&format!(
                        "the key {name} holds something that this release cannot read"
                    ));
                    fates.insert(*key, Fate::Failed(Failure::NotApplied));
                }
            }
        }
        let mut decided = Vec::with_capacity(jobs.len());
        for job in jobs {
            if job.keys().any(|key| fates.contains_key(&key)) {
                job.fail(Failure::NotApplied);
            } else if job.commit_to() {
                decided
                    .push((engine.decide(&job.batch.rules, &job.item, job.resolution, now), job));
            }
        }

        let readable = keys.iter().zip(&values).filter(|((key, _), _)| !fates.contains_key(*key));
        let changes: Vec<_> = readable
            .filter_map(|((key, name), old)| {
                let cell = unload(&mut engine, *key);
                let new = cell.encode();
                let is_blank = old.is_empty() && cell.expiry() <= now;
                (!is_blank && !new.says_the_same(old))
                    .then(|| (*key, name, old, new, cell.expiry() - now))
            })
            .collect();
        let swaps: Vec<Swap> = changes
            .iter()
            .map(|(_, name, old, new, lifetime)| Swap { name, old, new, lifetime: *lifetime })
            .collect();
        let results = shared.topology.swap(&swaps).await;
        for ((key, _, _, new, _), swapped) in changes.into_iter().zip(results) {
            match swapped {
                Swapped::Yes(time) => drop(ended.fresh.0.insert(key, (new, time))),
                Swapped::Conflict => drop(fates.insert(key, Fate::Conflict)),
                Swapped::Failed(failure, error) => {
                    shared.note_failure(&error);
                    fates.insert(key, Fate::Failed(failure));
                }
            }
        }
        for (decision, job) in decided {
            match decision {
                Ok(decision) => job.advance(
                    decision,
                    |key| fates.get(&key).copied().unwrap_or(Fate::Stands),
                    &mut ended.next,
                ),
                Err(failure) => job.fail(failure),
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

fn load(engine: &mut Engine, key: Key, Cell { lineage, record, leases }: Cell) {
    engine.store.adopt(key, lineage, record);
    engine.leases.adopt(key, leases);
}

fn unload(engine: &mut Engine, key: Key) -> Cell {
    Cell {
        lineage: engine.store.lineage(key, false),
        record: engine.store.record_of(key),
        leases: engine.leases.take(key),
    }
}
