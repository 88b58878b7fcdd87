//! The path that every front end's items take: look up their callers, decide them on the backend,
//! and record metrics.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};

use levee::Timestamp;
use levee::wire::{Call, Failure, Item, ItemResult};

use super::admin::Operator;
use super::audit::{AuditLog, Change};
use super::metrics::Metrics;
use super::quota_review::QuotaReview;
use super::rule_sync::RuleSync;
use super::takeover::TakeoverState;
use super::webhook::WebhookMetrics;
use crate::backend::{Backend, Health, system_time};
use crate::deadline::Deadline;
use crate::directory::{Directory, Resolution};
use crate::summary::Member;
use crate::throttle::Throttle;
use crate::{Limiter, Rejection, Rules, locked};

pub struct Service {
    limiter: Limiter<dyn Backend>,
    directory: RwLock<Directory>,
    metrics: Metrics,
    rule_sync: RuleSync,
    audit_log: AuditLog,
    /// The files whose last save was turned down.
    rejected_files: Mutex<BTreeSet<String>>,
    /// A random number that tells this replica from the others.
    id: u64,
    slow_store_log: Throttle,
    quota_review: QuotaReview,
    takeover_state: TakeoverState,
}

impl Service {
    pub(super) fn new(limiter: Limiter<dyn Backend>, directory: Directory) -> Service {
        limiter.set_accounts(directory.accounts());
        let (directory, metrics) = (RwLock::new(directory), Metrics::new());
        let audit_log = AuditLog::new(limiter.backend().now());
        Service {
            limiter,
            directory,
            metrics,
            rule_sync: RuleSync::new(),
            audit_log,
            rejected_files: Mutex::default(),
            id: rand::random(),
            slow_store_log: Throttle::default(),
            quota_review: QuotaReview::default(),
            takeover_state: TakeoverState::default(),
        }
    }

    pub fn limiter(&self) -> &Limiter<dyn Backend> {
        &self.limiter
    }

    pub(super) fn rule_sync(&self) -> &RuleSync {
        &self.rule_sync
    }

    /// Runs slow work on another thread, because a connection's own thread also decides requests.
    /// `None` if the work panicked.
    pub(super) async fn off_thread<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl AsyncFnOnce(&Service) -> T + Send + 'static,
    ) -> Option<T> {
        let (service, runtime) = (Arc::clone(self), tokio::runtime::Handle::current());
        tokio::task::spawn_blocking(move || runtime.block_on(work(&service))).await.ok()
    }

    pub fn set_directory(&self, directory: Directory) {
        self.limiter.set_accounts(directory.accounts());
        // The old one is dropped after the lock, since freeing a large file takes a while.
        let _old = std::mem::replace(
            &mut *self.directory.write().unwrap_or_else(PoisonError::into_inner),
            directory,
        );
        self.quota_review.make_due();
    }

    pub(super) fn quota_review(&self) -> &QuotaReview {
        &self.quota_review
    }

    pub(super) fn takeover_state(&self) -> &TakeoverState {
        &self.takeover_state
    }

    pub(super) fn directory(&self) -> Directory {
        self.directory.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn note_reload(&self, file: String, is_applied: bool) {
        if is_applied {
            locked(&self.rejected_files).remove(&file);
        } else {
            self.metrics.count_failed_reload();
            locked(&self.rejected_files).insert(file);
        }
    }

    /// Adds a change to the audit log, and a line about it to the limiter's log.
    pub(super) fn record_change(&self, operator: &Operator, change: Change) {
        self.audit_log.add(&operator.name, change, self.now());
    }

    /// Works like [`Service::record_change`], for a saved file that other replicas may load too.
    pub fn record_reload(&self, change: Change) {
        self.audit_log.add_reload(change, self.now());
    }

    pub(super) fn count_failed_sign_in(&self) {
        self.metrics.count_failed_sign_in();
    }

    /// Stores the audit log's new entries now. Any that the store does not take are stored later.
    pub(super) async fn save_audit_log(&self) {
        self.audit_log.save(self.limiter.backend()).await;
    }

    pub(super) fn audit_log(&self) -> &AuditLog {
        &self.audit_log
    }

    pub fn rejected_files(&self) -> BTreeSet<String> {
        locked(&self.rejected_files).clone()
    }

    /// Decides a proxy's call, and returns the response's body.
    pub(super) async fn respond(&self, call: &Call, began: Instant) -> Result<Vec<u8>, Rejection> {
        self.rule_sync.want();
        let Some(rules) = self.limiter.rules(call)? else { return Ok(Limiter::ask_for_file()) };
        let [timeout, grace] = [call.timeout, call.grace].map(|span| Duration::from_millis(span.0));
        let deadline = Deadline::new(began, timeout, grace);
        let resolutions = self.directory().resolve(&call.items, deadline).await;
        let results = self.count(&rules, &call.items, &resolutions, deadline).await;
        Ok(self.limiter.encode(call, &rules, &resolutions, results, system_time()))
    }

    /// Decides items for a caller that has no use for a late response. It waits for `timeout`,
    /// counted from `began`.
    pub(super) async fn decide(
        &self,
        rules: &Rules,
        items: &[Item],
        began: Instant,
        timeout: Duration,
    ) -> Vec<Result<ItemResult, Failure>> {
        let deadline = Deadline::new(began, timeout, Duration::ZERO);
        let resolutions = self.directory().resolve(items, deadline).await;
        self.count(rules, items, &resolutions, deadline).await
    }

    /// Decides the items on the backend, and records the metrics.
    async fn count(
        &self,
        rules: &Rules,
        items: &[Item],
        resolutions: &[Resolution],
        deadline: Deadline,
    ) -> Vec<Result<ItemResult, Failure>> {
        self.limiter.review_terms(rules, items, resolutions);
        let resolved = Instant::now();
        let results = self.limiter.backend().decide(rules, items, resolutions, deadline).await;

        let (metrics, ended) = (&self.metrics, Instant::now());
        if ended >= deadline.for_requests() && ended - resolved > resolved - deadline.began() {
            self.note_slow_store(ended - resolved, deadline);
        }
        let is_failed_by_store = |(result, resolution): &(&Result<_, _>, &Resolution)| {
            result.is_err() && matches!(resolution, Resolution::Account(_) | Resolution::Anonymous)
        };
        let store_errors = results.iter().zip(resolutions).filter(is_failed_by_store).count();
        metrics.observe_call(ended - deadline.began(), ended - resolved, store_errors);
        metrics.count(rules, items, &results);
        self.limiter.summary().record_quotas(&rules.file, results.iter().flatten(), || self.now());
        results
    }

    fn note_slow_store(&self, took: Duration, deadline: Deadline) {
        self.metrics.count_slow_store_call();
        if self.slow_store_log.is_due() {
            log::warn!(
                "the store is slow: a call spent {} ms on it, and requests wait {} before they follow their \
                 on_failure. Move the store nearer, give it less other work, or raise central.timeout",
                took.as_millis(),
                deadline.timeout()
            );
        }
    }

    /// The time on the backend's clock.
    pub(super) fn now(&self) -> Timestamp {
        self.limiter.backend().now()
    }

    /// The status and body of `/healthz`. A limiter that can still decide anything stays in service:
    /// every replica sees the same cluster, so no other could do better.
    pub(super) fn health(&self) -> (u16, String) {
        match self.limiter.backend().health() {
            Health::Healthy => (200, "ok\n".into()),
            Health::Degraded(problem) => (200, problem + "\n"),
            Health::Down(problem) => (503, problem + "\n"),
        }
    }

    pub(super) fn webhook_metrics(&self) -> WebhookMetrics {
        self.metrics.webhook()
    }

    pub(super) fn metrics_text(&self) -> String {
        self.metrics.set_unusable_terms(self.limiter.unusable_terms());
        self.metrics.to_text(self.limiter.backend(), self.directory().health())
    }

    /// Lists this replica in the traffic summary, trims the summary, and shares it with other replicas.
    pub(super) async fn publish_summary(&self) {
        let (now, digest, summary) = (self.now(), self.limiter.digest(), self.limiter.summary());
        let name = std::env::var("HOSTNAME").unwrap_or_else(|_| "limiter".into());
        let member = Member { name, digest, table_percent: None };
        summary.record(|own| own.add_member(self.id, member, now));
        summary.trim(now);
        self.limiter.backend().publish_summary(summary, digest).await;
    }

    /// Call this before responding from the summary, since an idle replica's copy can be 30 s old.
    pub(super) async fn refresh_summary(&self) {
        self.limiter.backend().refresh_summary(self.limiter.summary()).await;
    }
}
