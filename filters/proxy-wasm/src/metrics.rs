//! Hands a worker's counts and readings to the host.

use std::cell::RefCell;

use levee::client::CallId;
use levee::recent::Recent;
use levee::telemetry::{Metric, Stats};
use levee::{Config, Millis, Policy};

use crate::host::{self, MetricKind};

/// Far more than the names of one policy file.
const NAMES_KEPT: usize = 100_000;

/// Envoy keeps a handle for each definition for as long as the VM lives, so a reload must reuse them.
fn define(kind: MetricKind, name: &str) -> Option<u32> {
    thread_local! {
        static IDS: RefCell<Recent<String, u32>> = RefCell::new(Recent::new(NAMES_KEPT));
    }
    IDS.with_borrow_mut(|ids| {
        let name = String::from(name);
        let id = ids.get(&name).copied().or_else(|| host::define_metric(kind, &name))?;
        ids.insert(name, id);
        Some(id)
    })
}

/// Whether the proxy serves with no limits, on a file that was rejected.
pub fn report_rejection(is_unlimited: bool) {
    host::record_metric(define(MetricKind::Gauge, "levee.file_rejected"), is_unlimited.into());
}

/// The host's id for each metric, if it has given one.
pub struct Metrics {
    /// In the order of [`Stats::names`].
    counters: Vec<Option<u32>>,
    table_use: Option<u32>,
    breaker: Option<u32>,
    latency: Option<u32>,
    /// For each adaptive policy, by its position: the gauges of its limit and of overload.
    adaptive: Vec<Option<[Option<u32>; 2]>>,
}

impl Metrics {
    pub fn define(config: &Config) -> Metrics {
        report_rejection(false);
        let breaker = define(MetricKind::Gauge, "levee.central.breaker_open");
        if !config.needs_limiter() {
            // An earlier file may have left it set, and under this one no call would ever clear it.
            host::record_metric(breaker, 0);
        }
        let gauges = |policy: &Policy| {
            ["limit", "overloaded"].map(|what| {
                define(MetricKind::Gauge, &format!("levee.policy.{}.{what}", policy.name))
            })
        };
        Metrics {
            adaptive: config
                .policies
                .iter()
                .map(|policy| policy.is_adaptive().then(|| gauges(policy)))
                .collect(),
            counters: Stats::names(&config.policies)
                .map(|name| define(MetricKind::Counter, &name))
                .collect(),
            table_use: define(MetricKind::Gauge, "levee.table.used_percent"),
            breaker,
            latency: define(MetricKind::Histogram, "levee.central.call_milliseconds"),
        }
    }

    pub fn record(&self, metric: Metric, value: u64) {
        match metric {
            Metric::Counter(position) => {
                if let Some(&Some(id)) = self.counters.get(position) {
                    host::increment_counter(id, value);
                }
            }
            Metric::AdaptiveLimit(policy) | Metric::Overloaded(policy) => {
                if let Some(&Some([limit, overloaded])) = self.adaptive.get(policy) {
                    host::record_metric(
                        if metric == Metric::Overloaded(policy) { overloaded } else { limit },
                        value,
                    );
                }
            }
            Metric::TableUse => host::record_metric(self.table_use, value),
            Metric::BreakerOpen => host::record_metric(self.breaker, value),
        }
    }

    /// Only the calls that requests wait for are timed.
    pub fn time_call(&self, call: CallId, took: Millis) {
        if matches!(call, CallId::Main(_)) {
            host::record_metric(self.latency, took.0);
        }
    }
}
