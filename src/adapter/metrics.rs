//! Names a worker's metrics, and hands its counts and readings to the host.

use crate::client::CallId;
use crate::config::{Config, Policy};
use crate::prelude::*;
use crate::telemetry::{Metric, Stats};
use crate::time::Millis;

/// A gauge that is 1 while the proxy serves with no limits, on a file that was rejected.
pub const REJECTED_FILE: &str = "levee.file_rejected";

#[derive(Clone, Copy)]
pub enum MetricKind {
    Counter,
    Gauge,
    Histogram,
}

pub trait MetricHost {
    /// Returns the host's id for the metric, if it gives one.
    fn define(&self, kind: MetricKind, name: &str) -> Option<usize>;
    /// Adds to a counter, sets a gauge, or adds a sample to a histogram.
    fn record(&self, kind: MetricKind, id: usize, value: u64);
}

pub struct Metrics<H> {
    host: H,
    /// In the order of [`Stats::names`].
    counters: Vec<Option<usize>>,
    table_use: Option<usize>,
    breaker: Option<usize>,
    latency: Option<usize>,
    /// For each adaptive policy, by its position: the gauges of its limit and of overload.
    adaptive: Vec<Option<[Option<usize>; 2]>>,
}

impl<H: MetricHost> Metrics<H> {
    pub fn define(host: H, config: &Config) -> Metrics<H> {
        let gauge = |name: &str| host.define(MetricKind::Gauge, name);
        let gauges = |policy: &Policy| {
            ["limit", "overloaded"]
                .map(|what| gauge(&format!("levee.policy.{}.{what}", policy.name)))
        };
        let (rejected, policies) = (gauge(REJECTED_FILE), config.policies.iter());
        let metrics = Metrics {
            breaker: gauge("levee.central.breaker_open"),
            adaptive: policies.map(|policy| policy.is_adaptive().then(|| gauges(policy))).collect(),
            counters: Stats::names(&config.policies)
                .map(|name| host.define(MetricKind::Counter, &name))
                .collect(),
            table_use: gauge("levee.table.used_percent"),
            latency: host.define(MetricKind::Histogram, "levee.central.call_milliseconds"),
            host,
        };
        metrics.send(MetricKind::Gauge, rejected, 0);
        if !config.needs_limiter() {
            // An earlier file may have left it set, and under this one no call would ever clear it.
            metrics.record(Metric::BreakerOpen, 0);
        }
        metrics
    }

    pub fn record(&self, metric: Metric, value: u64) {
        let adaptive = |policy: usize| self.adaptive.get(policy).copied().flatten();
        let gauge = match metric {
            Metric::Counter(position) => {
                let id = self.counters.get(position).copied().flatten();
                return self.send(MetricKind::Counter, id, value);
            }
            Metric::AdaptiveLimit(policy) => adaptive(policy).and_then(|[limit, _]| limit),
            Metric::Overloaded(policy) => adaptive(policy).and_then(|[_, overloaded]| overloaded),
            Metric::TableUse => self.table_use,
            Metric::BreakerOpen => self.breaker,
        };
        self.send(MetricKind::Gauge, gauge, value);
    }

    /// Reports and questions for the usage page are not timed.
    pub fn time_call(&self, call: CallId, took: Millis) {
        if matches!(call, CallId::Main(_)) {
            self.send(MetricKind::Histogram, self.latency, took.0);
        }
    }

    fn send(&self, kind: MetricKind, id: Option<usize>, value: u64) {
        if let Some(id) = id {
            self.host.record(kind, id, value);
        }
    }
}
