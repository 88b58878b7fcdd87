//! The limiter's Prometheus metrics. Their labels come from policy files, and never from a client.

use std::sync::atomic::Ordering;
use std::time::Duration;

use levee::telemetry::{POLICY_STATS, PolicyStat};
use levee::wire::{Failure, Item, ItemResult, Purpose};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use super::webhook::WebhookMetrics;
use crate::backend::Backend;
use crate::directory::DirectoryHealth;
use crate::{Pool, Rules};

pub struct Metrics {
    registry: Registry,
    results: Family<[(&'static str, String); 3], Counter>,
    call_seconds: Histogram,
    store_seconds: Histogram,
    store_errors: Counter,
    slow_store_calls: Counter,
    failed_reloads: Counter,
    failed_sign_ins: Counter,
    slow_lookups: Counter,
    unusable_terms: Counter,
    directory_errors: Counter,
    store_up: Gauge,
    directory_up: Gauge,
    counters: Gauge,
    evictions: Family<[(&'static str, &'static str); 1], Counter>,
    webhook: WebhookMetrics,
}

impl Metrics {
    pub fn new() -> Metrics {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let (mut all, seconds) = (Registry::with_prefix("levee_limiter"), || {
            Histogram::new(exponential_buckets(25e-6, 2.0, 16))
        });
        let webhook = WebhookMetrics::default();
        webhook.register(&mut all);
        Metrics {
            webhook,
            results: add(
                &mut all,
                "decisions",
                "Requests decided here, and so not from a lease",
                Family::default(),
            ),
            call_seconds: add(
                &mut all,
                "decision_seconds",
                "Time to decide all requests of a call",
                seconds(),
            ),
            store_seconds: add(
                &mut all,
                "store_seconds",
                "The part of that time spent on counters",
                seconds(),
            ),
            store_errors: add(
                &mut all,
                "store_errors",
                "Items that the store failed",
                Counter::default(),
            ),
            directory_errors: add(
                &mut all,
                "directory_errors",
                "Lookups that the key directory failed",
                Counter::default(),
            ),
            slow_store_calls: add(
                &mut all,
                "slow_store_calls",
                "Calls that the store held up past their requests' wait",
                Counter::default(),
            ),
            slow_lookups: add(
                &mut all,
                "slow_lookups",
                "Lookups that took most of a request's wait, or longer",
                Counter::default(),
            ),
            unusable_terms: add(
                &mut all,
                "unusable_terms",
                "Billing days and limits from the keys endpoint or a token that were ignored",
                Counter::default(),
            ),
            failed_reloads: add(
                &mut all,
                "failed_reloads",
                "Saved files that were turned down",
                Counter::default(),
            ),
            failed_sign_ins: add(
                &mut all,
                "failed_sign_ins",
                "Admin requests with a wrong token",
                Counter::default(),
            ),
            store_up: add(
                &mut all,
                "store_up",
                "Whether all of the store takes writes",
                Gauge::default(),
            ),
            directory_up: add(
                &mut all,
                "directory_up",
                "Whether the last lookup had an answer",
                Gauge::default(),
            ),
            counters: add(&mut all, "counters", "Counters held in this process", Gauge::default()),
            evictions: add(
                &mut all,
                "evictions",
                "Counters forgotten to keep to --max-anonymous-counters",
                Family::default(),
            ),
            registry: all,
        }
    }

    /// Records how long a call took in all and in the backend, and how many items the backend failed.
    pub fn observe_call(&self, total: Duration, in_store: Duration, store_errors: usize) {
        self.call_seconds.observe(total.as_secs_f64());
        self.store_seconds.observe(in_store.as_secs_f64());
        self.store_errors.inc_by(store_errors as u64);
    }

    pub fn webhook(&self) -> WebhookMetrics {
        self.webhook.clone()
    }

    pub fn count_slow_store_call(&self) {
        self.slow_store_calls.inc();
    }

    pub fn count_failed_sign_in(&self) {
        self.failed_sign_ins.inc();
    }

    pub fn set_unusable_terms(&self, total: u64) {
        self.unusable_terms.inner().store(total, Ordering::Relaxed);
    }

    pub fn count_failed_reload(&self) {
        self.failed_reloads.inc();
    }

    /// Counts a call's decisions. Most of them have the same labels, so they are added up first,
    /// and each set of labels is allocated once.
    pub fn count(&self, rules: &Rules, items: &[Item], results: &[Result<ItemResult, Failure>]) {
        let mut sums = Vec::new();
        for (item, result) in
            items.iter().zip(results).filter(|(item, _)| item.purpose == Purpose::Decide)
        {
            let Ok(result @ ItemResult { identity, .. }) = result else { continue };
            let statuses = rules.statuses(item, result);
            let is_admitted = !statuses.clone().any(|status| status.refuses());
            for status in statuses {
                let Some(column) = PolicyStat::of(&status, is_admitted) else { continue };
                let policy = &rules.file.policies[status.policy];
                let tier = policy
                    .needs_caller
                    .then(|| rules.file.plans.tier_name(identity.account))
                    .flatten();
                let labels =
                    [&*policy.name, tier.unwrap_or_default(), POLICY_STATS[column as usize]];
                match sums.iter_mut().find(|(known, _)| *known == labels) {
                    Some((_, sum)) => *sum += 1,
                    None => sums.push((labels, 1)),
                }
            }
        }
        for ([policy, tier, outcome], sum) in sums {
            let labels =
                [("policy", policy.into()), ("tier", tier.into()), ("outcome", outcome.into())];
            self.results.get_or_create(&labels).inc_by(sum);
        }
    }

    /// Updates the gauges, and returns all metrics in the OpenMetrics text format.
    pub fn to_text(&self, backend: &dyn Backend, directory: DirectoryHealth) -> String {
        let mut text = String::new();
        self.directory_errors.inner().store(directory.failed_lookups, Ordering::Relaxed);
        self.slow_lookups.inner().store(directory.slow_lookups, Ordering::Relaxed);
        self.directory_up.set((!directory.is_failing).into());
        self.store_up.set(backend.health().problem().is_none().into());
        self.counters.set(backend.counters_in_memory() as i64);
        for pool in Pool::ALL {
            let evictions = self.evictions.get_or_create(&[("pool", pool.name())]);
            evictions.inner().store(backend.budget().evictions(pool), Ordering::Relaxed);
        }
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}
