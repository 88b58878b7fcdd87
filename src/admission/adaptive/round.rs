//! What workers have seen of an origin, and its averages over one round.

use serde::{Deserialize, Serialize};

use crate::algorithm::Units;
use crate::time::{Millis, Timestamp};

/// The milliseconds for which a freed permit lies idle, until a worker's next tick hands it on. They
/// count as latency, or an origin that is quicker than this would get too few permits.
const HANDOVER: f32 = 1.5;
/// The share of failures, above the usual one, that shows overload.
const FAILURE_MARGIN: f32 = 0.1;
/// An origin that has no room says so at once. An error that took this long counts as a timeout.
const SLOW_REJECTION: Millis = Millis(500);

/// How an origin has dealt with one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OriginResult {
    Served,
    /// The proxy or the client has given up on it.
    TimedOut,
    /// The origin has said that it has no room.
    Rejected,
}

impl OriginResult {
    /// Envoy answers 504 when the origin takes too long, and 502 or 503 when it cannot reach it. A 429
    /// is about one caller's allowance, and any other error is work that the origin has done.
    pub fn of(status: Option<u16>) -> OriginResult {
        match status {
            Some(504) => OriginResult::TimedOut,
            Some(502 | 503 | 529) => OriginResult::Rejected,
            _ => OriginResult::Served,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Observations {
    /// The milliseconds that requests have spent at the origin, added up.
    busy: u64,
    served: u32,
    /// The milliseconds that those took, and their squares, added up.
    durations: f32,
    squares: f32,
    timed_out: u32,
    rejected: u32,
    /// Whether a request has found no permit free.
    is_saturated: bool,
    /// The milliseconds for which all permits were out.
    full_for: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Round {
    pub in_flight: f32,
    /// The requests that were served in a millisecond.
    pub throughput: f32,
    /// The milliseconds spent at the origin for each request that it served. This includes the requests
    /// that have yet to end, so an origin that stalls shows at once.
    pub latency: f32,
    pub responses: f32,
    /// The mean milliseconds of the requests that were served, or 0 if there were none.
    pub served_time: f32,
    /// How unequal the responses' times were. It is 1 for times that are as random as the gaps between arrivals.
    pub spread: f32,
    pub failure_share: f32,
    /// Whether most of the failures were rejections.
    pub is_rejecting: bool,
    /// Whether all permits were out for most of the time.
    pub is_full: bool,
    pub ended_at: u64,
}

impl Observations {
    pub fn add_busy_time(&mut self, requests: u32, time: Millis) {
        self.busy = self.busy.saturating_add(time.times(requests.into()).0);
    }

    pub fn add_response(&mut self, result: OriginResult, took: Millis) {
        if result == OriginResult::Served {
            let duration = took.0 as f32 + HANDOVER;
            (self.durations, self.squares) =
                (self.durations + duration, self.squares + duration * duration);
        }
        let count = match result {
            OriginResult::Served => &mut self.served,
            OriginResult::Rejected if took < SLOW_REJECTION => &mut self.rejected,
            OriginResult::Rejected | OriginResult::TimedOut => &mut self.timed_out,
        };
        *count = count.saturating_add(1);
    }

    pub fn note_saturated(&mut self) {
        self.is_saturated = true;
    }

    pub(super) fn note_full(&mut self, time: Millis) {
        self.full_for = self.full_for.saturating_add(time.0);
    }

    pub(super) fn add(&mut self, more: Observations) {
        self.busy = self.busy.saturating_add(more.busy);
        self.served = self.served.saturating_add(more.served);
        self.timed_out = self.timed_out.saturating_add(more.timed_out);
        self.rejected = self.rejected.saturating_add(more.rejected);
        (self.durations, self.squares) =
            (self.durations + more.durations, self.squares + more.squares);
        self.is_saturated |= more.is_saturated;
    }

    pub(super) fn is_saturated(&self) -> bool {
        self.is_saturated
    }

    pub(super) fn responses(&self) -> f32 {
        self.served as f32 + self.timed_out as f32 + self.rejected as f32
    }

    pub(super) fn in_flight(&self, length: Millis) -> f32 {
        self.busy as f32 / length.0.max(1) as f32
    }

    /// `past_limit` is how many requests are in flight beyond the limit. They have joined during the
    /// round, and are taken to be half done.
    pub(super) fn averaged(&self, length: Millis, past_limit: Units, now: Timestamp) -> Round {
        let done = self.served as f32 + past_limit as f32 / 2.0;
        let failures = self.timed_out as f32 + self.rejected as f32;
        Round {
            in_flight: self.in_flight(length),
            throughput: self.served as f32 / length.0.max(1) as f32,
            latency: self.busy as f32 / done.max(1.0) + HANDOVER,
            responses: self.responses(),
            served_time: self.durations / self.served.max(1) as f32,
            spread: self.squares * self.served as f32
                / (2.0 * self.durations * self.durations).max(1.0),
            failure_share: failures / self.responses().max(1.0),
            is_rejecting: self.rejected > self.timed_out,
            is_full: self.full_for.saturating_mul(10) >= length.times(7).0,
            ended_at: now.0,
        }
    }
}

impl Round {
    /// The throughput for the latency. It is highest at the load that just keeps the origin busy.
    pub fn power(&self) -> f32 {
        self.in_flight / (self.latency * self.latency)
    }

    /// The milliseconds that a served request took, with each weighted by its own time. Unlike the mean,
    /// this follows the slow requests, however many quick ones are mixed with them.
    pub fn slow_time(&self) -> f32 {
        2.0 * self.spread * self.served_time
    }

    /// Whether failures were more frequent than `usual`, by more than chance would explain.
    pub fn fails_more_than(&self, usual: f32) -> bool {
        let excess = (self.failure_share - usual - FAILURE_MARGIN) * self.responses;
        excess > 0.5 + 2.0 * square_root(usual * self.responses)
    }

    pub fn mostly_fails(&self) -> bool {
        self.failure_share > 0.5
    }
}

/// To one decimal. The core has no floating-point library.
pub(super) fn square_root(number: f32) -> f32 {
    ((number * 100.0) as u64).isqrt() as f32 / 10.0
}
