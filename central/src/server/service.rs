//! What the front ends share: the limiter, its key directory and its store.

use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use levee::Time;
use levee::wire::{Decision, Failure, Item};
use tokio::time::Instant;

use crate::directory::{Endpoint, KeyFile};
use crate::redis::Redis;
use crate::{Limiter, Rules};

/// The longest `central.timeout`.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub enum Directory {
    File(Arc<KeyFile>),
    Endpoint(Arc<Endpoint>),
}

pub struct Service {
    pub limiter: Limiter,
    pub(super) directory: RwLock<Directory>,
    /// In place of the limiter's own store.
    pub(super) redis: Option<Redis>,
}

impl Service {
    pub fn set_directory(&self, directory: Directory) {
        // The old one is dropped after the lock, since freeing a large file takes a while.
        let _old = std::mem::replace(
            &mut *self.directory.write().unwrap_or_else(PoisonError::into_inner),
            directory,
        );
    }

    /// One result for each item, in time for a caller that waits `timeout` from when it `began`.
    pub(super) async fn decide(
        &self,
        rules: &Rules,
        items: &[Item],
        began: Instant,
        timeout: Duration,
    ) -> Vec<Result<Decision, Failure>> {
        let deadline = |tenths| began + timeout.min(LONGEST_WAIT) * tenths / 10;
        let directory = self.directory.read().unwrap_or_else(PoisonError::into_inner).clone();
        let resolutions = match directory {
            Directory::File(keys) => keys.resolve(items),
            Directory::Endpoint(endpoint) => Box::pin(endpoint.resolve(items, deadline(6))).await,
        };
        match &self.redis {
            Some(redis) => {
                Box::pin(redis.decide(rules, items.to_vec(), &resolutions, deadline(8))).await
            }
            None => {
                let unwritten = self.limiter.begin(rules, items, &resolutions, super::now());
                if unwritten.needs_write() {
                    super::threads::let_others_run().await;
                }
                self.limiter.confirm(unwritten)
            }
        }
    }

    /// By the store's clock.
    pub(super) fn now(&self) -> Time {
        self.redis.as_ref().and_then(Redis::now).unwrap_or_else(super::now)
    }

    /// A status and a line. Every replica sees the same cluster, so one that has lost only some of
    /// its primaries stays in service: no other could do better.
    pub(super) fn health(&self) -> (u16, String) {
        match self.redis.as_ref().map(Redis::writable) {
            Some((0, _)) => (503, "the store takes no writes\n".into()),
            Some((writable, all)) if writable < all => {
                (200, format!("{writable} of the store's {all} primaries take writes\n"))
            }
            _ => (200, "ok\n".into()),
        }
    }
}
