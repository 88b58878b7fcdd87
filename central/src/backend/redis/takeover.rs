//! Looks for counters that 0.1.0 wrote last, and brings their usage into the ledgers.

use std::time::{Duration, Instant};

use super::Redis;
use super::ledgers::AT_ONCE;
use super::scan::KeyScan;
use crate::StoreError;
use crate::deadline::Deadline;
use crate::engine::store::Key;
use crate::engine::takeover::Takeover;

const TIMEOUT: Duration = Duration::from_secs(5);

impl Redis {
    /// Returns how many such counters there are. A look leaves a counter as it is, so it is found again.
    pub(super) async fn take_over_all(&self, takeover: &Takeover<'_>) -> Result<usize, StoreError> {
        let topology = &self.shared.topology;
        let (mut scan, mut found) = (KeyScan::new(topology, topology.namespace()), 0);
        loop {
            match scan.next_page().await {
                Ok(Some(keys)) => found += self.take_over_keys(takeover, keys).await?,
                Ok(None) => return Ok(found),
                Err(StoreError::MayNotScan) => return self.take_over_known(takeover).await,
                Err(error) => return Err(error),
            }
        }
    }

    /// The ACL that 0.1.0 documents has no SCAN, and the usage would be gone once someone adds it.
    async fn take_over_known(&self, takeover: &Takeover<'_>) -> Result<usize, StoreError> {
        let (mut keys, mut found) = (takeover.possible_keys().ok_or(StoreError::MayNotScan)?, 0);
        loop {
            let chunk: Vec<Key> = keys.by_ref().take(AT_ONCE).collect();
            if chunk.is_empty() {
                return Ok(found);
            }
            found += self.take_over_keys(takeover, chunk).await?;
        }
    }

    async fn take_over_keys(
        &self,
        takeover: &Takeover<'_>,
        mut keys: Vec<Key>,
    ) -> Result<usize, StoreError> {
        keys.retain(|key| takeover.ledger_of(*key).is_some());
        if keys.is_empty() {
            return Ok(0);
        }
        let topology = &self.shared.topology;
        let names: Vec<String> = keys.iter().map(|key| topology.name_of(*key)).collect();
        let (values, _) =
            topology.read(&names.iter().map(String::as_str).collect::<Vec<_>>()).await?;
        let (items, resolutions): (Vec<_>, Vec<_>) = (keys.iter().zip(&values))
            .filter(|(_, value)| !value.is_empty() && !value.is_marked_as_posted())
            .filter_map(|(key, value)| takeover.item(*key, value.ranking().is_some()))
            .unzip();
        if items.is_empty() {
            return Ok(0);
        }
        let deadline = Deadline::new(Instant::now(), TIMEOUT, Duration::ZERO);
        let results = self.run_jobs(takeover.rules, &items, &resolutions, deadline).await;
        if results.iter().any(Result::is_err) {
            return Err(StoreError::Redis("it did not respond".into()));
        }
        // Waiting also keeps the search from outrunning the task that writes ledgers.
        self.shared.ledgers.settle().await?;
        Ok(items.len())
    }
}
