//! Picks samples of the requests that the limiter sees itself, as a worker does of its own.

use std::sync::Mutex;

use levee::Timestamp;
use levee::telemetry::Sampler;
use levee::wire::report::REPORT_INTERVAL;

use crate::locked;

/// A sampler, and when it last started afresh.
pub struct SharedSampler(Mutex<(Sampler, Timestamp)>);

impl Default for SharedSampler {
    fn default() -> SharedSampler {
        SharedSampler(Mutex::new((Sampler::new(0), Timestamp::default())))
    }
}

impl SharedSampler {
    /// Counts a request. If it is to be a sample, returns how many requests it stands for.
    pub fn pick(&self, now: Timestamp) -> Option<u64> {
        let (sampler, started_at) = &mut *locked(&self.0);
        // Threads read the clock before they take the lock, so an earlier time is no new period.
        if now.0.abs_diff(started_at.0) >= REPORT_INTERVAL.0 {
            sampler.restart();
            *started_at = now;
        }
        sampler.pick()
    }
}
