//! The circuit breaker.
//!
//! After any failure only probes go out until a call gets a response. So no request and no usage is
//! put into a call that is likely to be lost.

use crate::telemetry::Stat;
use crate::time::{Millis, Timestamp};

const FAILURES_TO_OPEN: u32 = 3;
/// How long an open breaker stays so, and how often a worker with a backlog probes.
pub const PAUSE: Millis = Millis(500);

/// Why a call has no response. The host adapter works this out from what its proxy reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallError {
    /// The host knows no such cluster.
    NoCluster,
    /// No connection could be made, or it was being closed. So the limiter never read the call.
    Unreachable,
    /// It timed out or was cut off, and may have been carried out.
    Lost,
    WrongToken,
    /// The limiter could not read the call or its policy file, as when it is older than the proxy.
    NotUnderstood,
    /// Something responded that it would not take the call.
    Rejected,
}

impl CallError {
    pub(super) fn stat(self) -> Stat {
        match self {
            CallError::NoCluster => Stat::MissingCluster,
            CallError::Unreachable | CallError::Lost => Stat::CallFailed,
            CallError::WrongToken => Stat::WrongToken,
            CallError::NotUnderstood | CallError::Rejected => Stat::CallRejected,
        }
    }
}

#[derive(Default)]
pub struct CircuitBreaker {
    /// `None` while the last call had a response.
    failed_at: Option<Timestamp>,
    /// Calls in a row that had no response of any kind. A refusal comes quickly, so it is not worth sparing requests.
    silent_calls: u32,
    is_cut_off: bool,
}

impl CircuitBreaker {
    pub fn is_healthy(&self) -> bool {
        self.failed_at.is_none()
    }

    /// Whether requests are decided without the limiter at once.
    pub fn is_open(&self, now: Timestamp) -> bool {
        self.silent_calls >= FAILURES_TO_OPEN && self.has_just_failed(now)
    }

    pub fn has_just_failed(&self, now: Timestamp) -> bool {
        self.failed_at.is_some_and(|at| at.is_within(PAUSE, now))
    }

    /// Whether a call has ended in an error since the last response. A limiter that is only slow causes none.
    pub fn is_cut_off(&self) -> bool {
        self.is_cut_off
    }

    /// Takes the end of a call that has failed. A late one says nothing new if the limiter has responded since.
    pub fn note_error(&mut self) {
        self.is_cut_off = !self.is_healthy();
    }

    /// Lets the next request try the limiter, if that was found to be back after the last failure.
    pub fn take_news_of_return(&mut self, returned_at: Timestamp) {
        if self.failed_at < Some(returned_at) {
            self.silent_calls = self.silent_calls.min(FAILURES_TO_OPEN - 1);
        }
    }

    pub fn close(&mut self) {
        *self = CircuitBreaker::default();
    }

    pub fn fail(&mut self, error: CallError, now: Timestamp) {
        self.failed_at = Some(now);
        self.silent_calls = match error {
            CallError::WrongToken | CallError::NotUnderstood | CallError::Rejected => 0,
            CallError::NoCluster | CallError::Unreachable | CallError::Lost => {
                self.silent_calls.saturating_add(1)
            }
        };
    }
}
