//! Caches a keys endpoint's responses, and limits the lookups that clients can cause.
//!
//! It does no I/O and reads no clock, so the harness runs it unchanged.

use std::net::IpAddr;
use std::sync::Arc;

use hashbrown::HashMap;
use levee::account::{Account, AccountId, KeyHash};
use levee::recent::Recent;
use levee::request::address::Prefixes;
use levee::terms::Terms;
use levee::wire::{Item, LOOKUP_TIMEOUT};
use levee::{Millis, Timestamp};

use super::{Holder, Resolution};
use crate::throttle::Throttle;

/// A response is used without asking again for this long.
const FRESH: Millis = Millis(5_000);
/// Until this age it is still used while the endpoint is asked. After that, requests wait briefly
/// for the new response, and get the old one if that does not come.
const USABLE: Millis = Millis(15_000);
/// How soon a key is asked about again after the endpoint failed to respond.
const RETRY: Millis = Millis::SECOND;
/// After this many failures in a row, no request waits for a lookup until one has succeeded.
const FAILURES_TO_BE_DOWN: u32 = 3;

/// How many unknown keys one address may have looked up in 10 s. Running lookups count towards
/// this, and further keys wait to see how those end.
const MISSES_PER_ADDRESS: u32 = 50;
/// Each valid key that an address has brought lets it open one more lookup at once, up to this many.
const MAX_EARNED_LOOKUPS: u32 = 50;
const MISS_PERIOD: Millis = Millis(10_000);
/// The most lookups of new keys that run at once. Known keys have as many again, so a flood cannot
/// make them stale.
pub(super) const MAX_OPEN_LOOKUPS: usize = 128;
/// An address with more misses than this is taken to invent keys. It gets none of the second half
/// of the lookups, and nothing from a failing endpoint.
const FEW_MISSES: u32 = 2;
/// A key that has had no response for this long, counting the wait for its turn, is about to be given up by its proxy.
const LONGEST_QUEUING: Millis = Millis(LOOKUP_TIMEOUT.0 + 100);
/// A proxy asks about a key every 10 ms while requests wait for it. After this long a gap they have
/// gone, and a new request's wait starts afresh.
const LONGEST_GAP: Millis = Millis(500);
/// The weight of the latest lookup in the share of new keys that prove valid.
const VALID_SHARE_STEP: f64 = 1.0 / 16.0;
/// From this share on, a backlog of lookups is one of customers and not a flood.
const MOSTLY_VALID: f64 = 0.75;
/// After this many unknown keys and no valid one, the URL is more likely wrong than the keys.
const SUSPICIOUS_START: u32 = 10;

/// How a lookup ended.
pub enum Found {
    /// The key's account, and that account's name and terms.
    Valid(Account, Box<str>, Option<Arc<Terms>>),
    Unknown,
    /// The endpoint failed, for this reason.
    Failed(String),
}

/// How the endpoint has done since the limiter started.
#[derive(Clone, Copy, Default)]
pub struct DirectoryHealth {
    pub is_failing: bool,
    pub failed_lookups: u64,
    pub slow_lookups: u64,
}

#[derive(Clone, Copy)]
struct Known {
    account: Account,
    learnt_at: Timestamp,
}

/// How one network's lookups of new keys have ended in the current period.
#[derive(Clone, Copy)]
struct History {
    since: Timestamp,
    hits: u32,
    misses: u32,
}

/// `None` for all addresses that cannot be trusted.
type Network = Option<IpAddr>;

struct Lookup {
    started_at: Timestamp,
    /// The network that sent the key, if the key is new.
    network: Option<Network>,
    /// It counts as slow after this long.
    patience: Millis,
}

/// An unbroken wait for one key's lookup.
#[derive(Clone, Copy)]
struct Queued {
    since: Timestamp,
    last_asked_at: Timestamp,
}

pub struct KeyCache {
    valid: Recent<KeyHash, Known>,
    holders: Recent<AccountId, (Holder, Arc<Terms>)>,
    /// Unknown keys have their own cache, so that invented keys cannot push valid ones out.
    unknown: Recent<KeyHash, Timestamp>,
    failed: Recent<KeyHash, Timestamp>,
    histories: Recent<Network, History>,
    open: HashMap<KeyHash, Lookup>,
    /// The open lookups of new keys, in all and for each network.
    open_new: usize,
    open_by_network: HashMap<Network, u32>,
    unstarted: Vec<KeyHash>,
    /// The keys that found no room for their lookup.
    queued: Recent<KeyHash, Queued>,
    /// A moving average over the lookups of new keys.
    valid_share: f64,
    failures_in_a_row: u32,
    health: DirectoryHealth,
    /// Keys found unknown, for as long as none has been found valid.
    unknown_from_the_start: Option<u32>,
    slowness_log: Throttle,
}

impl Default for KeyCache {
    fn default() -> KeyCache {
        KeyCache {
            valid: Recent::new(1_800_000),
            holders: Recent::new(1_800_000),
            unknown: Recent::new(50_000),
            failed: Recent::new(50_000),
            histories: Recent::new(50_000),
            open: HashMap::new(),
            open_new: 0,
            open_by_network: HashMap::new(),
            unstarted: Vec::new(),
            queued: Recent::new(50_000),
            valid_share: 0.0,
            failures_in_a_row: 0,
            health: DirectoryHealth::default(),
            unknown_from_the_start: Some(0),
            slowness_log: Throttle::default(),
        }
    }
}

impl KeyCache {
    /// An account's name and tier, if one of its keys has been looked up.
    pub fn holder(&self, account: AccountId) -> Option<Holder> {
        self.holders.get(&account).map(|(holder, _)| holder.clone())
    }

    /// What came with the last of an account's keys to be looked up. `None` if none has been.
    pub(super) fn terms(&self, account: AccountId) -> Option<Arc<Terms>> {
        self.holders.get(&account).map(|(_, terms)| terms.clone())
    }

    pub fn health(&self) -> DirectoryHealth {
        self.health
    }

    /// Who an item's caller is, as far as is known now. Call it again for a key that is pending:
    /// that is how a queued key gets its lookup. `timeout` is how long the item's request waits.
    pub fn resolve(&mut self, item: &Item, timeout: Millis, now: Timestamp) -> Resolution {
        super::resolve(item, |key| {
            let patience = lookup_patience(timeout);
            match self.valid.get(key).copied() {
                Some(known) => self.resolve_known(key, known, patience, now),
                None => self.resolve_new(key, network(item), patience, now),
            }
        })
    }

    /// What stands in for a pending resolution when the caller cannot wait any longer.
    pub fn give_up(&self, item: &Item, now: Timestamp) -> Resolution {
        super::resolve(item, |key| match self.valid.get(key) {
            Some(known) => Resolution::Account(known.account),
            // An address that invents keys must not be admitted by `on_failure: open`.
            None if self.history_of(network(item), now).misses > 0 => Resolution::NotAsked,
            None => Resolution::Unavailable,
        })
    }

    /// The keys to ask the endpoint about. Each must come back through [`learn`](KeyCache::learn).
    pub fn take_unstarted(&mut self) -> Vec<KeyHash> {
        std::mem::take(&mut self.unstarted)
    }

    pub fn learn(&mut self, key: KeyHash, found: Found, now: Timestamp) {
        let Some(lookup) = self.open.remove(&key) else { return };
        if let Some(network) = lookup.network {
            self.open_new -= 1;
            self.queued.remove(&key);
            let is_valid = f64::from(u8::from(matches!(found, Found::Valid(..))));
            self.valid_share += (is_valid - self.valid_share) * VALID_SHARE_STEP;
            self.open_by_network
                .entry(network)
                .and_replace_entry_with(|_, open| (open > 1).then(|| open - 1));
            let mut history = self.history_of(network, now);
            history.hits += u32::from(matches!(found, Found::Valid(..)));
            history.misses += u32::from(matches!(found, Found::Unknown));
            self.histories.insert(network, history);
        }
        self.note_health(&found, &lookup, now);
        match found {
            Found::Valid(account, name, terms) => {
                // A proxy passes the name on with the terms, so that any replica can put it on the bill.
                let mut terms = terms.map(Arc::unwrap_or_clone).unwrap_or_default();
                terms.set_name(name.as_bytes());
                terms.set_date(now);
                self.holders.insert(account.id, ((name, Some(account.tier)), Arc::new(terms)));
                self.valid.insert(key, Known { account, learnt_at: now });
                self.unknown_from_the_start = None;
            }
            Found::Unknown => {
                self.valid.remove(&key);
                self.unknown.insert(key, now);
                self.unknown_from_the_start =
                    self.unknown_from_the_start.map(|count| count.saturating_add(1));
                if self.unknown_from_the_start == Some(SUSPICIOUS_START) {
                    log::warn!(
                        "the key directory has answered 404 for every key so far; check the path in --keys"
                    );
                }
            }
            Found::Failed(_) => self.failed.insert(key, now),
        }
    }

    /// A valid key's response never expires, which is what serves it while the endpoint is down.
    fn resolve_known(
        &mut self,
        key: &KeyHash,
        known: Known,
        patience: Millis,
        now: Timestamp,
    ) -> Resolution {
        let age = now - known.learnt_at;
        if age >= FRESH
            && !self.open.contains_key(key)
            && !self.has_just_failed(key, now)
            && self.open.len() - self.open_new < MAX_OPEN_LOOKUPS
        {
            self.start(key, Lookup { started_at: now, network: None, patience });
        }
        let is_worth_waiting = age >= USABLE
            && !self.health.is_failing
            && self.open.get(key).is_some_and(|lookup| lookup.started_at.is_within(patience, now));
        if is_worth_waiting { Resolution::Running } else { Resolution::Account(known.account) }
    }

    fn resolve_new(
        &mut self,
        key: &KeyHash,
        network: Network,
        patience: Millis,
        now: Timestamp,
    ) -> Resolution {
        if self.unknown.get(key).is_some_and(|learnt_at| learnt_at.is_within(FRESH, now)) {
            return Resolution::Anonymous;
        }
        let History { hits, misses, .. } = self.history_of(network, now);
        let invents_keys = misses > FEW_MISSES;
        let failed = if invents_keys { Resolution::NotAsked } else { Resolution::Unavailable };
        if self.has_just_failed(key, now) {
            return failed;
        }
        let mut queued = self
            .queued
            .get(key)
            .copied()
            .filter(|queued| queued.last_asked_at.is_within(LONGEST_GAP, now));
        if !self.open.contains_key(key) {
            let room = if invents_keys { MAX_OPEN_LOOKUPS / 2 } else { MAX_OPEN_LOOKUPS };
            let has_room = self.open_new < room;
            if misses >= MISSES_PER_ADDRESS || (invents_keys && !has_room) {
                return Resolution::NotAsked;
            }
            let open = self.open_by_network.get(&network).copied().unwrap_or(0);
            if has_room && misses + open < MISSES_PER_ADDRESS + hits.min(MAX_EARNED_LOOKUPS) {
                self.open_new += 1;
                self.open_by_network.insert(network, open + 1);
                self.start(key, Lookup { started_at: now, network: Some(network), patience });
            } else if queued.is_none() {
                queued = Some(Queued { since: now, last_asked_at: now });
            }
        }
        if let Some(queued) = queued {
            self.queued.insert(*key, Queued { last_asked_at: now, ..queued });
        }
        // An endpoint that cannot keep up with real customers fails them just as one that is down does.
        let is_overtaxed = self.valid_share >= MOSTLY_VALID
            && queued.is_some_and(|queued| now - queued.since >= LONGEST_QUEUING);
        if self.failures_in_a_row >= FAILURES_TO_BE_DOWN || is_overtaxed {
            failed
        } else if queued.is_some() {
            Resolution::Queued
        } else {
            Resolution::Running
        }
    }

    fn start(&mut self, key: &KeyHash, lookup: Lookup) {
        self.open.insert(*key, lookup);
        self.unstarted.push(*key);
    }

    fn has_just_failed(&self, key: &KeyHash, now: Timestamp) -> bool {
        self.failed.get(key).is_some_and(|failed_at| failed_at.is_within(RETRY, now))
    }

    fn history_of(&self, network: Network, now: Timestamp) -> History {
        let current = self
            .histories
            .get(&network)
            .filter(|history| history.since.is_within(MISS_PERIOD, now));
        current.copied().unwrap_or(History { since: now, hits: 0, misses: 0 })
    }

    fn note_health(&mut self, found: &Found, lookup: &Lookup, now: Timestamp) {
        if let Found::Failed(reason) = found {
            if !self.health.is_failing {
                log::warn!(
                    "the key directory fails: {reason}. Keys that it knew keep their plans meanwhile"
                );
            }
            self.health.is_failing = true;
            self.health.failed_lookups += 1;
            self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
            return;
        }
        if self.health.is_failing {
            log::info!("the key directory answers again");
        }
        (self.health.is_failing, self.failures_in_a_row) = (false, 0);
        let took = now - lookup.started_at;
        if took > lookup.patience {
            self.health.slow_lookups += 1;
            if self.slowness_log.is_due() {
                log::warn!(
                    "the key directory is slow: a lookup took {took}. Requests with a new key wait that long, \
                     or over RLS follow their on_failure. Make the endpoint answer within {}, or give --keys a file",
                    lookup.patience
                );
            }
        }
    }
}

/// How long a lookup can take and still leave a request that waits for `timeout` time for the store.
pub(super) fn lookup_patience(timeout: Millis) -> Millis {
    Millis(timeout.0 * 3 / 5)
}

fn network(item: &Item) -> Network {
    item.principal.address.map(|address| Prefixes::default().mask(address))
}
