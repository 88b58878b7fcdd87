//! Keeps each pool of the embedded store within its budget.

use std::sync::Arc;

use hashbrown::HashMap;
use levee::Timestamp;

use super::{Key, Record, Shard, Store};
use crate::engine::budget::{Budget, EvictionOrder, Pool, Ranking};

/// A batch evicts one in this many of a shard's counters, so ranking them costs each new counter
/// about this many lookups.
const EVICTED_ONE_IN: usize = 16;

/// The rankings of one shard's counters. They are kept apart from the counters so that accounts' own
/// counters, which have none, take no more memory.
#[derive(Default)]
pub(super) struct Rankings {
    entries: HashMap<Key, Entry>,
    pool_sizes: [usize; Pool::ALL.len()],
}

#[derive(Clone, Copy)]
struct Entry {
    ranking: Ranking,
    /// Whether the journal has the counter, and so has to be told of its eviction.
    is_durable: bool,
}

impl Rankings {
    pub(super) fn get(&self, key: Key) -> Option<Ranking> {
        self.entries.get(&key).map(|entry| entry.ranking)
    }

    /// Returns the ranking that the counter had.
    fn set(&mut self, key: Key, ranking: Option<Ranking>, is_durable: bool) -> Option<Ranking> {
        let former = match ranking {
            Some(ranking) => {
                self.pool_sizes[ranking.pool as usize] += 1;
                self.entries.insert(key, Entry { ranking, is_durable })
            }
            None => self.entries.remove(&key),
        }?;
        self.pool_sizes[former.ranking.pool as usize] -= 1;
        Some(former.ranking)
    }

    fn retain(&mut self, has_counter: impl Fn(&Key) -> bool) {
        for (_, entry) in self.entries.extract_if(|key, _| !has_counter(key)) {
            self.pool_sizes[entry.ranking.pool as usize] -= 1;
        }
        if self.entries.len() < self.entries.capacity() / 4 {
            self.entries.shrink_to_fit();
        }
    }

    pub(super) fn records(&self) -> impl Iterator<Item = Record> {
        self.entries
            .iter()
            .map(|(key, entry)| Record::Ranking { key: *key, ranking: Some(entry.ranking) })
    }

    fn pool_size(&self, pool: Pool) -> usize {
        self.pool_sizes[pool as usize]
    }
}

/// A counter that may be evicted.
struct Candidate {
    /// `None` if it has expired, which sorts first.
    order: Option<EvictionOrder>,
    key: Key,
    is_durable: bool,
}

impl Store {
    /// Replaces the default budget, and evicts what a larger one had left in the store.
    pub fn with_budget(mut self, budget: Arc<Budget>, now: Timestamp) -> Store {
        self.budget = budget;
        self.keep_to_budget(now);
        self
    }

    pub(crate) fn budget(&self) -> Arc<Budget> {
        Arc::clone(&self.budget)
    }

    /// Call this after each change to a counter. Without a ranking the counter is never evicted.
    pub(crate) fn rank(&mut self, key: Key, ranking: Option<Ranking>, is_durable: bool) {
        let former = self.set_ranking(key, ranking, is_durable);
        if is_durable
            && former != ranking
            && let Some(journal) = &mut self.journal
        {
            journal.append(&Record::Ranking { key, ranking });
        }
    }

    /// Changes only what is in memory. Returns the ranking that the counter had.
    pub(super) fn set_ranking(
        &mut self,
        key: Key,
        ranking: Option<Ranking>,
        is_durable: bool,
    ) -> Option<Ranking> {
        let former = self.shard(key).rankings.set(key, ranking, is_durable);
        if let Some(ranking) = ranking {
            self.pool_sizes[ranking.pool as usize] += 1;
        }
        if let Some(former) = former {
            self.pool_sizes[former.pool as usize] -= 1;
        }
        former
    }

    /// Drops the rankings of one shard whose counters are gone.
    pub(super) fn sweep_rankings(&mut self, shard: usize) {
        let Shard { meters, logs, holders, rankings, .. } = &mut self.shards[shard];
        let before = rankings.pool_sizes;
        rankings.retain(|key| {
            meters.contains_key(key) || logs.contains_key(key) || holders.contains_key(key)
        });
        for pool in Pool::ALL {
            self.pool_sizes[pool as usize] -= before[pool as usize] - rankings.pool_size(pool);
        }
    }

    /// Call this after each call's items, so that none of them loses a counter halfway.
    pub(crate) fn keep_to_budget(&mut self, now: Timestamp) {
        for pool in Pool::ALL {
            while self.pool_sizes[pool as usize] > self.budget.counters() {
                self.evict_batch(pool, now);
            }
        }
    }

    /// Clients cannot choose their shard, so the lowest ranks of one shard stand for those of all.
    fn evict_batch(&mut self, pool: Pool, now: Timestamp) {
        let largest = self.shards.iter().max_by_key(|shard| shard.rankings.pool_size(pool));
        let victims = largest.map(|shard| shard.first_to_evict(pool, now)).unwrap_or_default();
        for victim in &victims {
            self.record(Record::Evicted { key: victim.key }, victim.is_durable);
        }
        let live = victims.iter().filter(|victim| victim.order.is_some()).count();
        self.budget.note_evictions(pool, live, now);
    }
}

impl Shard {
    fn first_to_evict(&self, pool: Pool, now: Timestamp) -> Vec<Candidate> {
        let members = self.rankings.entries.iter().filter(|(_, entry)| entry.ranking.pool == pool);
        let mut candidates: Vec<Candidate> = members
            .map(|(key, entry)| Candidate {
                order: self.eviction_order(key, entry.ranking, now),
                key: *key,
                is_durable: entry.is_durable,
            })
            .collect();
        let count = candidates.len().div_ceil(EVICTED_ONE_IN);
        if count < candidates.len() {
            // The subject settles ties, so that a simulation evicts the same counters in every run.
            candidates.select_nth_unstable_by_key(count, |one| (one.order, one.key.subject));
            candidates.truncate(count);
        }
        candidates
    }

    fn eviction_order(&self, key: &Key, ranking: Ranking, now: Timestamp) -> Option<EvictionOrder> {
        let (expiry, changed_at) = if let Some(stored) = self.meters.get(key) {
            (stored.expiry, Some(stored.usage.at))
        } else if let Some((_, expiry)) = self.logs.get(key) {
            (*expiry, None)
        } else {
            (self.holders.get(key)?.1, None)
        };
        (expiry > now).then(|| EvictionOrder::new(ranking.rank, expiry, changed_at))
    }
}
