//! The host's metrics.

use std::cell::RefCell;

use levee::adapter::{MetricHost, MetricKind, REJECTED_FILE};
use levee::recent::Recent;

use crate::host;

/// Far more than the names of one policy file.
const NAMES_KEPT: usize = 100_000;

pub struct HostMetrics;

impl MetricHost for HostMetrics {
    /// Envoy keeps a handle for each definition for as long as the VM lives, so a reload must reuse them.
    fn define(&self, kind: MetricKind, name: &str) -> Option<usize> {
        thread_local! {
            static IDS: RefCell<Recent<String, u32>> = RefCell::new(Recent::new(NAMES_KEPT));
        }
        IDS.with_borrow_mut(|ids| {
            let name = String::from(name);
            let id = ids.get(&name).copied().or_else(|| host::define_metric(kind, &name))?;
            ids.insert(name, id);
            Some(id as usize)
        })
    }

    fn record(&self, kind: MetricKind, id: usize, value: u64) {
        match kind {
            MetricKind::Counter => host::increment_counter(id as u32, value),
            MetricKind::Gauge | MetricKind::Histogram => host::record_metric(id as u32, value),
        }
    }
}

/// Shows that the proxy serves with no limits, on a file that was rejected.
pub fn report_rejection() {
    if let Some(id) = HostMetrics.define(MetricKind::Gauge, REJECTED_FILE) {
        HostMetrics.record(MetricKind::Gauge, id, 1);
    }
}
