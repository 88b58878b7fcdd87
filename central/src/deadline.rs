//! How long the limiter may take over a call.
//!
//! Requests stop waiting at `central.timeout`. The proxy expects a response for a grace period
//! after that, because a late response still settles charges and leases.

use std::time::{Duration, Instant};

use levee::Millis;

/// The longest `central.timeout`.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub struct Deadline {
    began: Instant,
    /// How long the call's requests wait.
    timeout: Duration,
    /// How much longer the proxy expects a late response.
    grace: Duration,
}

impl Deadline {
    pub fn new(began: Instant, timeout: Duration, grace: Duration) -> Deadline {
        Deadline { began, timeout: timeout.min(LONGEST_WAIT), grace: grace.min(LONGEST_WAIT) }
    }

    pub fn began(&self) -> Instant {
        self.began
    }

    pub fn timeout(&self) -> Millis {
        Millis(self.timeout.as_millis() as u64)
    }

    /// Whether the caller can hold a request and ask about its key again.
    pub fn asks_again(&self) -> bool {
        !self.grace.is_zero()
    }

    /// When a response must leave to reach its requests: after 40 ms of a 50 ms timeout, which
    /// leaves 10 ms for the network.
    pub fn for_requests(&self) -> Instant {
        self.began + self.timeout * 4 / 5
    }

    /// When a response must leave to reach the proxy before the grace period ends.
    pub fn for_call(&self) -> Instant {
        self.began + (self.timeout + self.grace) * 4 / 5
    }
}
