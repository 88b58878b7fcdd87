//! Keeps a replica's live rules within a second of the store's, for as long as anyone asks.
//!
//! Metered services bill each command, so one task reads the store for all callers, and an idle
//! replica does not read it at all.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, MutexGuard, Notify, watch};

use super::service::Service;
use crate::StoreError;
use crate::live::RuleBook;

const FRESH_FOR: Duration = Duration::from_secs(1);
/// Steady traffic keeps the rules younger than this, so only a decision after a pause waits for them.
const USABLE_FOR: Duration = Duration::from_secs(2);
/// How long a proxy's question waits for the store.
const PATIENCE: Duration = Duration::from_millis(500);

pub struct RuleSync {
    is_wanted: Notify,
    /// When the last try to read the store ended.
    tried_at: watch::Sender<Option<Instant>>,
    /// Held while the rules are read or changed, so that a slow read cannot undo a later change.
    turn: Mutex<()>,
}

impl RuleSync {
    pub fn new() -> RuleSync {
        RuleSync {
            is_wanted: Notify::new(),
            tried_at: watch::Sender::new(None),
            turn: Mutex::new(()),
        }
    }

    /// Starts a read if one is due, and does not wait for it.
    pub fn want(&self) {
        if !self.was_tried_within(FRESH_FOR) {
            self.is_wanted.notify_one();
        }
    }

    /// Like [`want`](RuleSync::want), but a replica that has been idle waits up to `patience`.
    pub async fn before_decision(&self, patience: Duration) {
        if self.was_tried_within(USABLE_FOR) {
            self.want();
        } else {
            self.wait_for_read(patience).await;
        }
    }

    pub async fn take_turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().await
    }

    fn was_tried_within(&self, span: Duration) -> bool {
        self.tried_at.borrow().is_some_and(|at| at.elapsed() < span)
    }

    /// Returns whether the store has been tried within the last second.
    async fn wait_for_read(&self, patience: Duration) -> bool {
        let mut tries = self.tried_at.subscribe();
        if self.was_tried_within(FRESH_FOR) {
            return true;
        }
        self.is_wanted.notify_one();
        tokio::time::timeout(patience, tries.changed()).await.is_ok()
    }
}

impl Service {
    /// Reads the store whenever that is wanted and due. It runs as long as the runtime.
    pub(super) async fn sync_rules(self: Arc<Self>) {
        loop {
            self.rule_sync().is_wanted.notified().await;
            if !self.rule_sync().was_tried_within(FRESH_FOR) {
                self.off_thread(async |service| drop(service.read_rules().await)).await;
            }
        }
    }

    /// Call this before answering a proxy's question about the rules.
    pub(super) async fn freshen_rules(&self) {
        if !self.rule_sync().wait_for_read(PATIENCE).await {
            self.limiter().doubt_rules();
        }
    }

    /// The rules as the store has them now.
    pub(super) async fn read_rules(&self) -> Result<Arc<RuleBook>, StoreError> {
        let _turn = self.rule_sync().take_turn().await;
        let result = self.limiter().read_rules(self.now()).await;
        self.rule_sync().tried_at.send_replace(Some(Instant::now()));
        result
    }
}
