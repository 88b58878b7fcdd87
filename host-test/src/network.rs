//! The simulated network between the proxies and the limiter: its delay, loss and outages.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use rand::RngExt;
use rand_pcg::Pcg64Mcg;

use crate::host::CallEnd;

/// A way for calls to fail, each as Envoy reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    /// Envoy knows no such cluster.
    NoCluster,
    /// The cluster has no healthy host.
    NoHealthyHost,
    /// Connections are refused.
    Refused,
    /// Calls time out before they reach the limiter.
    Partitioned,
    /// The limiter carries calls out, but they time out all the same.
    AnswersLost,
    /// The limiter carries calls out, and the connection breaks after the response's headers.
    Reset,
}

impl Outage {
    /// Every kind.
    pub const ALL: [Outage; 6] = [
        Outage::NoCluster,
        Outage::NoHealthyHost,
        Outage::Refused,
        Outage::Partitioned,
        Outage::AnswersLost,
        Outage::Reset,
    ];

    /// The ABI's status for a call that cannot even be started.
    pub(crate) fn dispatch_failure(self) -> Option<u32> {
        match self {
            Outage::NoCluster => Some(2),
            Outage::NoHealthyHost => Some(10),
            _ => None,
        }
    }
}

pub(crate) struct Network {
    /// How long a message takes in one direction.
    pub delay: RangeInclusive<Duration>,
    /// What is added to that for some proxies, by their numbers.
    pub distances: BTreeMap<usize, Duration>,
    /// The share of calls, and of responses, that never arrive.
    pub loss: f64,
    pub outage: Option<Outage>,
}

impl Network {
    pub fn new() -> Network {
        Network {
            delay: Duration::ZERO..=Duration::ZERO,
            distances: BTreeMap::new(),
            loss: 0.0,
            outage: None,
        }
    }

    /// How long one message takes, or `None` if it is lost.
    pub fn transit(&self, random: &mut Pcg64Mcg) -> Option<Duration> {
        let is_lost = self.loss > 0.0 && random.random_bool(self.loss);
        (!is_lost).then(|| {
            if self.delay.end().is_zero() {
                Duration::ZERO
            } else {
                random.random_range(self.delay.clone())
            }
        })
    }
}

pub(crate) fn timed_out() -> CallEnd {
    Some((504, "upstream request timeout".into()))
}

pub(crate) fn refused() -> CallEnd {
    Some((503, "upstream connect error or disconnect/reset before headers. reset reason: remote connection failure".into()))
}
