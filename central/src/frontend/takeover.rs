//! Decides when the limiter looks for usage that 0.1.0 has stored, to bring it into the ledgers.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;

use super::service::Service;
use crate::StoreError;
use crate::directory::Directory;
use crate::engine::takeover::Takeover;

/// The pauses double from this, so a store that is away at the start is soon tried again, and the
/// counters of idle accounts are not read all month.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(6 * 3_600);

/// Whether a search has found no counter that 0.1.0 wrote last. Until then, replicas of 0.1.0 may still
/// be running. It is locked during a search, so an export waits for that.
#[derive(Default)]
pub struct TakeoverState(Mutex<bool>);

impl Service {
    /// Does nothing once there is nothing left to find.
    pub(super) async fn take_over_usage(&self) -> Result<(), StoreError> {
        let mut is_done = self.takeover_state().0.lock().await;
        let (rules, directory) = (self.limiter().own_rules(), self.directory());
        let takeover = Takeover {
            rules: &rules,
            holder: &|account| directory.holder(account),
            all_accounts: match &directory {
                Directory::File(keys) if rules.file.plans.identity.is_none() => Some(keys),
                _ => None,
            },
        };
        if !*is_done {
            *is_done =
                !takeover.is_needed() || self.limiter().backend().take_over(&takeover).await? == 0;
        }
        Ok(())
    }

    /// Runs until there is nothing left to find.
    pub(super) async fn keep_taking_over(self: Arc<Self>) {
        let mut pause = FIRST_PAUSE;
        while !*self.takeover_state().0.lock().await {
            if let Err(error) = self.take_over_usage().await {
                log::warn!(
                    "an export may lack idle accounts' usage from before the upgrade from 0.1.0: {error}"
                );
                if matches!(error, StoreError::MayNotScan) {
                    return;
                }
            }
            tokio::time::sleep(pause).await;
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }
}
