//! The user's own HTTP endpoint as the key directory, behind a cache.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use levee::Timestamp;
use levee::account::{AccountId, KeyHash};
use levee::wire::{Item, LOOKUP_TIMEOUT, Purpose};
use serde_json::Value;
use tokio::sync::watch;
use ureq::http::Uri;

use super::cache::{MAX_OPEN_LOOKUPS, lookup_patience};
use super::{Accounts, DirectoryHealth, Found, Holder, KeyCache, Resolution};
use crate::deadline::Deadline;
use crate::http_client::http_client;

const MAX_RESPONSE_BYTES: u64 = 64 << 10;

pub struct Endpoint {
    url: Uri,
    token: Option<String>,
    agent: ureq::Agent,
    cache: Arc<Mutex<KeyCache>>,
    /// Tells of the end of each lookup.
    ended: watch::Sender<()>,
    /// The cache's time counts from here, so that no step of the wall clock disturbs it.
    started_at: Instant,
}

impl Endpoint {
    pub fn new(url: &str, token: Option<String>) -> Result<Endpoint, &'static str> {
        let url: Uri =
            url.parse().ok().filter(|url: &Uri| url.host().is_some()).ok_or("is not a URL")?;
        Ok(Endpoint {
            url,
            token,
            agent: http_client(Duration::from_millis(LOOKUP_TIMEOUT.0), MAX_OPEN_LOOKUPS),
            cache: Arc::default(),
            ended: watch::Sender::new(()),
            started_at: Instant::now(),
        })
    }

    /// An account's name and tier, if one of its keys has been looked up.
    pub fn holder(&self, account: AccountId) -> Option<Holder> {
        self.cache().holder(account)
    }

    pub(super) fn accounts(&self) -> Accounts {
        Accounts::Endpoint(Arc::clone(&self.cache))
    }

    pub fn health(&self) -> DirectoryHealth {
        self.cache().health()
    }

    /// Finds out who each item's caller is. A lookup that outlasts the deadline goes on, and serves
    /// the next call.
    pub(crate) async fn resolve(
        self: &Arc<Self>,
        items: &[Item],
        deadline: Deadline,
    ) -> Vec<Resolution> {
        let stop_waiting_at = deadline.began() + longest_wait(deadline);
        let mut ended = self.ended.subscribe();
        let mut resolutions = vec![Resolution::Running; items.len()];
        // A proxy that only asks whose a key is does so again in 10 ms, which is better than holding
        // up the other keys in its call.
        let is_awaited = |(item, resolution): (&Item, &Resolution)| {
            resolution.is_pending() && item.purpose != Purpose::Renew
        };
        loop {
            self.resolve_pending(items, &mut resolutions, deadline);
            let is_over = !items.iter().zip(&resolutions).any(is_awaited)
                || Instant::now() >= stop_waiting_at;
            if is_over {
                break;
            }
            let _ = tokio::time::timeout_at(stop_waiting_at.into(), ended.changed()).await;
        }
        if !deadline.asks_again() {
            let (cache, now) = (self.cache(), self.now());
            for (item, resolution) in items.iter().zip(&mut resolutions) {
                if resolution.is_pending() {
                    *resolution = cache.give_up(item, now);
                }
            }
        }
        resolutions
    }

    fn resolve_pending(
        self: &Arc<Self>,
        items: &[Item],
        resolutions: &mut [Resolution],
        deadline: Deadline,
    ) {
        let unstarted = {
            let (mut cache, now) = (self.cache(), self.now());
            for (item, resolution) in items.iter().zip(resolutions) {
                if resolution.is_pending() {
                    *resolution = cache.resolve(item, deadline.timeout(), now);
                }
            }
            cache.take_unstarted()
        };
        for key in unstarted {
            let endpoint = Arc::clone(self);
            tokio::task::spawn_blocking(move || {
                let found = endpoint.ask(&key).unwrap_or_else(Found::Failed);
                endpoint.cache().learn(key, found, endpoint.now());
                endpoint.ended.send_replace(());
            });
        }
    }

    fn ask(&self, key: &KeyHash) -> Result<Found, String> {
        let mut request = self.agent.post(&self.url).content_type("application/json");
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let mut response = request
            .send(format!(r#"{{"sha256": "{}"}}"#, hex::encode(key)))
            .map_err(|error| error.to_string())?;
        let body = response.body_mut().with_config().limit(MAX_RESPONSE_BYTES).read_to_vec();
        match response.status().as_u16() {
            200 => {
                let body = body.map_err(|error| error.to_string())?;
                let fields: Value =
                    serde_json::from_slice(&body).map_err(|_| "its answer is not JSON")?;
                let terms = super::terms::read(&fields["billing_day"], &fields["limits"]);
                super::account(&fields["account"], &fields["tier"])
                    .map(|(account, name)| Found::Valid(account, name, terms))
                    .map_err(|problem| format!("its answer {problem}"))
            }
            404 => Ok(Found::Unknown),
            status => Err(format!("it answered {status}, not 200 or 404")),
        }
    }

    fn cache(&self) -> MutexGuard<'_, KeyCache> {
        crate::locked(&self.cache)
    }

    fn now(&self) -> Timestamp {
        Timestamp(self.started_at.elapsed().as_millis() as u64)
    }
}

/// How long a call waits for lookups. Waiting holds up the call's other requests, so a caller that can
/// ask again waits for only a tenth of its timeout.
fn longest_wait(deadline: Deadline) -> Duration {
    if deadline.asks_again() {
        return Duration::from_millis(deadline.timeout().0) / 10;
    }
    Duration::from_millis(lookup_patience(deadline.timeout()).0)
}
