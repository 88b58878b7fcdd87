//! The limiter's key directory: a keys file, which a test can turn into a slow or failing endpoint.

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use levee::account::KeyHash;
use levee::wire::{Item, LOOKUP_TIMEOUT};
use levee::{Millis, Timestamp};
use levee_central::directory::{Accounts, Found, KeyCache, KeyFile, Resolution};
use rand::RngExt;
use rand_pcg::Pcg64Mcg;

use crate::agenda::Agenda;

#[derive(Default)]
pub struct Directory {
    pub keys: Arc<KeyFile>,
    /// How long a lookup takes. `None` while the directory is a file.
    delay: Option<RangeInclusive<Duration>>,
    cache: Arc<Mutex<KeyCache>>,
    /// The lookups in progress: each one's key, and whether it will time out.
    lookups: Agenda<(KeyHash, bool)>,
    started_lookups: u64,
}

impl Directory {
    pub fn set_delay(&mut self, delay: RangeInclusive<Duration>) {
        self.delay = Some(delay);
    }

    pub fn accounts(&self) -> Accounts {
        match self.delay {
            None => Accounts::File(Arc::clone(&self.keys)),
            Some(_) => Accounts::Endpoint(Arc::clone(&self.cache)),
        }
    }

    pub fn started_lookups(&self) -> u64 {
        self.started_lookups
    }

    /// Drops the cache and the lookups in progress, as the end of the limiter's process would.
    pub fn forget(&mut self) {
        (self.cache, self.lookups) = Default::default();
    }

    /// Finds each item's account in the cache, and starts a lookup for each key that is missing.
    /// The real limiter waits briefly for a lookup. This acts as if every lookup outlasted that wait.
    pub fn resolve(
        &mut self,
        items: &[Item],
        timeout: Millis,
        elapsed: Duration,
        random: &mut Pcg64Mcg,
    ) -> Vec<Resolution> {
        let Some(delay) = self.delay.clone() else { return self.keys.resolve(items) };
        let time = |elapsed: Duration| Timestamp(elapsed.as_millis() as u64);
        let mut cache = self.cache.lock().unwrap();
        while let Some((at, (key, has_timed_out))) = self.lookups.pop(elapsed) {
            let found = if has_timed_out {
                Found::Failed("timed out".into())
            } else {
                self.keys.find(&key)
            };
            cache.learn(key, found, time(at));
        }
        let resolutions =
            items.iter().map(|item| cache.resolve(item, timeout, time(elapsed))).collect();
        let longest = Duration::from_millis(LOOKUP_TIMEOUT.0);
        for key in cache.take_unstarted() {
            let takes = random.random_range(delay.clone());
            self.lookups.schedule(elapsed + takes.min(longest), (key, takes > longest));
            self.started_lookups += 1;
        }
        resolutions
    }
}
