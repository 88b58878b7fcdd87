//! The user's own HTTP endpoint as the key directory, behind a cache.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use levee::account::{Account, AccountId, KeyHash};
use levee::address::Prefixes;
use levee::recent::Recent;
use levee::wire::Item;
use serde_json::Value;
use tokio::sync::watch;
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};

use super::{Holder, Resolution};

/// An answer is used without asking again for this long.
const FRESH: Duration = Duration::from_secs(5);
/// Until this age it is still used while the endpoint is asked. After that, requests wait for the
/// new answer, and get the old one only if that does not come.
const USABLE: Duration = Duration::from_secs(15);
/// How soon a key is asked about again after the endpoint failed to answer.
const RETRY: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ANSWER_BYTES: u64 = 64 << 10;

/// For each address, the lookups of new keys that may be open or have found nothing, in a period.
const MISSES_PER_ADDRESS: u32 = 50;
const MISS_PERIOD: Duration = Duration::from_secs(10);
/// For new keys. As many again are kept for keys that are known, so a flood cannot make those stale.
const MAX_OPEN_LOOKUPS: usize = 128;
/// An address with more misses than this gets none of the second half of those lookups.
const FEW_MISSES: u32 = 2;
/// After this many unknown keys and no valid one, the URL is more likely wrong than the keys.
const SUSPICIOUS_START: u32 = 10;

#[derive(Clone, Copy)]
struct Known {
    account: Account,
    answered_at: Instant,
    failed_at: Option<Instant>,
}

/// One network's lookups of new keys in the current period.
#[derive(Clone, Copy)]
struct Misses {
    since: Instant,
    /// Those that have not found a key, or not yet.
    count: u32,
    /// Whether any was of a key that turned out to be unknown.
    has_invented: bool,
}

struct Cache {
    valid: Recent<KeyHash, Known>,
    holders: Recent<AccountId, Holder>,
    failures: u64,
    /// Apart, so that invented keys cannot push valid ones out.
    unknown: Recent<KeyHash, Instant>,
    misses: Recent<Option<IpAddr>, Misses>,
    /// Keys found unknown, for as long as none has been found valid.
    unknown_from_the_start: Option<u32>,
    /// Each channel closes when its lookup ends.
    open: HashMap<KeyHash, watch::Receiver<()>>,
    is_failing: bool,
}

pub struct Endpoint {
    url: Uri,
    token: Option<String>,
    agent: ureq::Agent,
    cache: Mutex<Cache>,
}

impl Endpoint {
    pub fn new(url: &str, token: Option<String>) -> Result<Endpoint, &'static str> {
        let url: Uri =
            url.parse().ok().filter(|url: &Uri| url.host().is_some()).ok_or("is not a URL")?;
        let agent = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_global(Some(TIMEOUT))
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None)
            .max_idle_connections(MAX_OPEN_LOOKUPS)
            .max_idle_connections_per_host(MAX_OPEN_LOOKUPS);
        let cache = Cache {
            valid: Recent::new(1_800_000),
            holders: Recent::new(1_800_000),
            failures: 0,
            unknown: Recent::new(50_000),
            misses: Recent::new(50_000),
            unknown_from_the_start: Some(0),
            open: HashMap::new(),
            is_failing: false,
        };
        Ok(Endpoint { url, token, agent: agent.build().new_agent(), cache: Mutex::new(cache) })
    }

    /// Only for an account whose key has been looked up.
    pub fn holder(&self, account: AccountId) -> Option<Holder> {
        self.cache().holders.get(&account).cloned()
    }

    /// Whether the last lookup failed, and how many have.
    pub fn failures(&self) -> (bool, u64) {
        let cache = self.cache();
        (cache.is_failing, cache.failures)
    }

    /// One for each item, by the deadline. A lookup that takes longer goes on, and serves the next request.
    pub async fn resolve(
        self: &Arc<Self>,
        items: &[Item],
        deadline: tokio::time::Instant,
    ) -> Vec<Resolution> {
        let mut awaited = Vec::new();
        let mut resolutions = {
            let (mut cache, now) = (self.cache(), Instant::now());
            super::resolve_each(items, |key, item| {
                self.begin(&mut cache, key, item.payer.address, now).unwrap_or_else(|lookup| {
                    awaited.push((*key, network(item.payer.address), lookup));
                    Resolution::Unavailable
                })
            })
        };
        let waiting =
            resolutions.iter_mut().filter(|resolution| **resolution == Resolution::Unavailable);
        for (resolution, (key, network, lookup)) in waiting.zip(awaited) {
            if let Some(mut lookup) = lookup {
                let _ = tokio::time::timeout_at(deadline, lookup.changed()).await;
            }
            let (cache, now) = (self.cache(), Instant::now());
            // Failing a late key of an address that invents them would let it earn `open`.
            let late = if cache.misses_of(network, now).has_invented {
                Resolution::NotAsked
            } else {
                Resolution::Unavailable
            };
            *resolution = cache.recall(&key, now).unwrap_or(late);
        }
        resolutions
    }

    /// Answers from the cache, or else gives the lookup to wait for, if there is room for one.
    fn begin(
        self: &Arc<Self>,
        cache: &mut Cache,
        key: &KeyHash,
        address: Option<IpAddr>,
        now: Instant,
    ) -> Result<Resolution, Option<watch::Receiver<()>>> {
        let Some(known) = cache.valid.get(key).copied() else {
            let misses = cache.misses_of(network(address), now);
            let room =
                if misses.count > FEW_MISSES { MAX_OPEN_LOOKUPS / 2 } else { MAX_OPEN_LOOKUPS };
            return match (cache.recall(key, now), cache.open.get(key).cloned()) {
                (Some(resolution), _) => Ok(resolution),
                (None, None) if cache.open.len() < room && misses.count < MISSES_PER_ADDRESS => {
                    cache
                        .misses
                        .insert(network(address), Misses { count: misses.count + 1, ..misses });
                    Err(Some(self.look_up(cache, *key, Some(network(address)))))
                }
                (None, None) if misses.count > FEW_MISSES && !cache.is_failing => {
                    Ok(Resolution::NotAsked)
                }
                (None, lookup) => Err(lookup),
            };
        };
        let age = now - known.answered_at;
        let is_due =
            age >= FRESH && known.failed_at.is_none_or(|failed_at| now - failed_at >= RETRY);
        let lookup = match cache.open.get(key) {
            None if is_due && cache.open.len() < 2 * MAX_OPEN_LOOKUPS => {
                Some(self.look_up(cache, *key, None))
            }
            open => open.cloned(),
        };
        lookup
            .filter(|_| age >= USABLE && !cache.is_failing)
            .map_or(Ok(Resolution::Account(known.account)), |lookup| Err(Some(lookup)))
    }

    /// `charged` is the network that has been counted a miss for this lookup.
    fn look_up(
        self: &Arc<Self>,
        cache: &mut Cache,
        key: KeyHash,
        charged: Option<Option<IpAddr>>,
    ) -> watch::Receiver<()> {
        let (ended, lookup) = watch::channel(());
        cache.open.insert(key, lookup.clone());
        let endpoint = Arc::clone(self);
        tokio::task::spawn_blocking(move || {
            let answer = endpoint.ask(&key);
            endpoint.cache().learn(key, answer, charged, Instant::now());
            drop(ended);
        });
        lookup
    }

    /// `Ok(None)` is an unknown key.
    fn ask(&self, key: &KeyHash) -> Result<Option<(Account, Box<str>)>, String> {
        let mut request = self.agent.post(&self.url).content_type("application/json");
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let mut answer = request
            .send(format!(r#"{{"sha256": "{}"}}"#, hex::encode(key)))
            .map_err(|error| error.to_string())?;
        let body = answer.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec();
        match answer.status().as_u16() {
            200 => {
                let body = body.map_err(|error| error.to_string())?;
                let fields: Value =
                    serde_json::from_slice(&body).map_err(|_| "its answer is not JSON")?;
                super::account(&fields["account"], &fields["tier"])
                    .map(Some)
                    .map_err(|problem| format!("its answer {problem}"))
            }
            404 => Ok(None),
            status => Err(format!("it answered {status}, not 200 or 404")),
        }
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        crate::locked(&self.cache)
    }
}

fn network(address: Option<IpAddr>) -> Option<IpAddr> {
    address.map(|address| Prefixes::default().mask(address))
}

impl Cache {
    /// A valid key's answer has no expiry here, which is what serves it while the endpoint is down.
    fn recall(&self, key: &KeyHash, now: Instant) -> Option<Resolution> {
        let is_unknown = || self.unknown.get(key).filter(|answered_at| now - **answered_at < FRESH);
        self.valid
            .get(key)
            .map(|known| Resolution::Account(known.account))
            .or_else(|| is_unknown().map(|_| Resolution::Anonymous))
    }

    fn misses_of(&self, network: Option<IpAddr>, now: Instant) -> Misses {
        let current = self.misses.get(&network).filter(|misses| now - misses.since < MISS_PERIOD);
        current.copied().unwrap_or(Misses { since: now, count: 0, has_invented: false })
    }

    fn learn(
        &mut self,
        key: KeyHash,
        answer: Result<Option<(Account, Box<str>)>, String>,
        charged: Option<Option<IpAddr>>,
        now: Instant,
    ) {
        self.open.remove(&key);
        self.failures += u64::from(answer.is_err());
        match (&answer, std::mem::replace(&mut self.is_failing, answer.is_err())) {
            (Err(why), false) => log::warn!(
                "the key directory fails: {why}. Keys that it knew keep their plans meanwhile"
            ),
            (Ok(_), true) => log::info!("the key directory answers again"),
            _ => {}
        }
        let misses = charged.and_then(|network| self.misses.get_mut(&network));
        match answer {
            Ok(Some((account, name))) => {
                self.holders.insert(account.id, (name, Some(account.tier)));
                self.valid.insert(key, Known { account, answered_at: now, failed_at: None });
                self.unknown_from_the_start = None;
                misses.into_iter().for_each(|misses| misses.count = misses.count.saturating_sub(1));
            }
            Ok(None) => {
                self.valid.remove(&key);
                self.unknown.insert(key, now);
                misses.into_iter().for_each(|misses| misses.has_invented = true);
                self.unknown_from_the_start =
                    self.unknown_from_the_start.map(|count| count.saturating_add(1));
                if self.unknown_from_the_start == Some(SUSPICIOUS_START) {
                    log::warn!(
                        "the key directory has answered 404 for every key so far; check the path in --keys"
                    );
                }
            }
            Err(_) => {
                self.valid.get_mut(&key).into_iter().for_each(|known| known.failed_at = Some(now))
            }
        }
    }
}
