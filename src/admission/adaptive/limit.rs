//! Finds how many requests an origin can have in flight, from how it responds.
//!
//! By Little's law, an origin needs its throughput times its baseline in flight to stay busy, where the
//! baseline is its latency without a queue. Any more requests only wait there. The limit of an
//! overloaded origin is a little above that product, and the work is in learning the baseline:
//!
//! - Nothing is shed until more requests in flight have failed to raise the throughput. If the latency
//!   has merely risen, they do raise it, and that latency becomes the baseline.
//! - While requests are being shed anyway, the limit drops for a moment every few seconds. The origin's
//!   queue then empties and the baseline is measured again, so it cannot creep upward.
//! - Those moments follow the wall clock, so the proxies in front of one origin empty its queue together.

use serde::{Deserialize, Serialize};

use super::round::{Observations, Round, square_root};
use crate::algorithm::{MAX_PERMITS, Units};
use crate::time::{Millis, Timestamp};

/// The limit of a healthy origin is this many times its usual requests in flight, and at least
/// [`SMALLEST_HEALTHY_LIMIT`]. So ordinary bursts never wait.
const HEADROOM: f32 = 4.0;
const SMALLEST_HEALTHY_LIMIT: f32 = 32.0;
/// An origin that has slowed under more traffic is likely to be overloaded. Its first raise is just
/// enough to tell, because all that is added may join its queue.
const CAREFUL_RAISE: f32 = 1.6;
/// With two, one slow request cannot hold up all others.
const SMALLEST_LIMIT: f32 = 2.0;
/// An overloaded origin gets this many times the requests that it needs, so that it never runs dry.
const GAIN: f32 = 1.5;
/// The same while the baseline is measured.
const PROBE_GAIN: f32 = 0.8;
/// Two latencies or loads within this factor of each other may differ only by chance.
const TOLERANCE: f32 = 1.4;

const SHORTEST_ROUND: Millis = Millis(100);
/// With fewer, a round's mean latency would mostly be chance.
const RESPONSES_PER_ROUND: f32 = 32.0;
const LARGEST_SPREAD: f32 = 6.0;
/// Overload is over when the limit has not been in full use for this long.
const CALM_AFTER: Millis = Millis(2_000);
/// An older round says nothing about what more requests in flight would do now.
const COMPARABLE_FOR: Millis = Millis::MINUTE;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
enum Phase {
    /// No response has come yet, so there is no limit.
    #[default]
    Unknown,
    Healthy,
    Overloaded,
    /// Overloaded, and the limit is low until this time so that the baseline can be measured.
    Probing(u64),
}

/// Workers share it in postcard's encoding, so its times are plain Unix milliseconds.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct AdaptiveLimit {
    phase: Phase,
    limit: f32,
    /// In milliseconds. It is 0 until it has been measured.
    baseline: f32,
    /// The successes in a millisecond of an overloaded origin.
    capacity: f32,
    /// It is 0 until the origin has been seen with room to spare.
    usual_in_flight: f32,
    usual_failure_share: f32,
    /// See [`Round::spread`].
    usual_spread: f32,
    /// The requests in flight at which the origin turned more away. Near that the limit rises slowly.
    rejects_at: Option<f32>,
    /// The round that later ones are compared with, to see what a change of the limit has done.
    reference: Option<Round>,
    /// The round that showed overload, for as long as that lasts.
    first_overloaded: Round,
    /// Whether a lower limit has yet to prove that round right.
    is_overload_in_doubt: bool,
    observed: Observations,
    round_started_at: u64,
    /// Whether requests that were admitted under a higher limit are still in flight.
    is_draining: bool,
    /// Whether a request has had to wait in this round or the last.
    was_saturated: bool,
    heard_at: u64,
    last_full_at: u64,
    next_probe_at: u64,
}

impl AdaptiveLimit {
    pub fn limit(&self) -> Units {
        match self.phase {
            Phase::Unknown => MAX_PERMITS,
            _ => ((self.limit + 0.5) as Units).min(MAX_PERMITS),
        }
    }

    /// Only then may a request be shed.
    pub fn is_overloaded(&self) -> bool {
        matches!(self.phase, Phase::Overloaded | Phase::Probing(_))
    }

    /// How long the origin takes without a queue.
    pub fn baseline(&self) -> Millis {
        Millis(self.baseline as u64)
    }

    /// How long the requests in flight usually have left. A few slow routes make that many times the baseline.
    pub fn turnover(&self) -> Millis {
        Millis((self.baseline * self.spread()) as u64)
    }

    /// Takes what one worker has seen since it last told. `permits` is how many the proxy has out.
    /// Unless the limit `is_enforced`, changing it has no effect that could be learnt from.
    pub fn observe(
        &mut self,
        observed: Observations,
        permits: Units,
        is_enforced: bool,
        now: Timestamp,
    ) {
        let last_heard = Timestamp(self.heard_at);
        let has_gap =
            last_heard.is_before_clock_step(now) || now - last_heard > self.long_round().times(3);
        self.heard_at = if has_gap { now.0 } else { now.0.max(self.heard_at) };
        if self.phase == Phase::Unknown {
            if observed.responses() > 0.0 {
                self.phase = Phase::Healthy;
                self.limit = SMALLEST_HEALTHY_LIMIT.max(2.0 * permits as f32);
            }
            return self.start_round(now);
        }
        if has_gap && self.is_overloaded() {
            self.leave_overload();
        }
        // A round that is partly from before the load came would hide what the load does.
        let is_first_wait = observed.is_saturated() && !self.was_saturated && !self.is_overloaded();
        self.was_saturated |= observed.is_saturated();
        if has_gap || is_first_wait {
            return self.start_round(now);
        }
        let length = now - Timestamp(self.round_started_at);
        if self.phase == Phase::Overloaded && is_enforced && now.0 >= self.next_probe_at {
            self.probe_if_shedding(now);
        } else if self.is_draining {
            if permits <= self.limit() || length >= self.long_round().times(8) {
                self.start_round(now);
            }
        } else {
            self.observed.add(observed);
            if permits >= self.limit() || observed.is_saturated() {
                self.observed.note_full(now - last_heard);
            }
            if self.is_round_over(length, now) {
                self.end_round(length, permits, is_enforced, now);
            }
        }
    }

    fn start_round(&mut self, now: Timestamp) {
        self.observed = Observations::default();
        (self.round_started_at, self.is_draining) = (now.0, false);
    }

    /// The more the origin's times differ, the more responses it takes to measure their mean.
    fn spread(&self) -> f32 {
        self.usual_spread.clamp(1.0, LARGEST_SPREAD)
    }

    /// After this long a round makes do with the responses that it has.
    fn long_round(&self) -> Millis {
        Millis::SECOND.max(self.turnover().times(8))
    }

    /// A round lasts until every permit has been used about once.
    fn is_round_over(&self, length: Millis, now: Timestamp) -> bool {
        let responses = self.observed.responses();
        let has_enough = match self.phase {
            Phase::Probing(until) => now.0 >= until,
            _ => responses >= RESPONSES_PER_ROUND * self.spread() || length >= self.long_round(),
        };
        let turnover = self.observed.in_flight(length).min(self.limit).max(1.0);
        let is_stalled = length >= self.long_round().times(3) && self.baseline > 0.0;
        is_stalled || (length >= SHORTEST_ROUND && has_enough && responses >= turnover)
    }

    fn end_round(&mut self, length: Millis, permits: Units, is_enforced: bool, now: Timestamp) {
        let past_limit = if is_enforced { permits.saturating_sub(self.limit()) } else { 0 };
        let round = self.observed.averaged(length, past_limit, now);
        self.was_saturated = self.observed.is_saturated();
        self.start_round(now);
        // A queue at the origin evens the times out.
        if round.latency < 2.0 * self.baseline && !round.is_full {
            self.usual_spread = toward(self.usual_spread, round.spread, 0.2);
        }
        if round.is_full || self.has_unusual_failures(round) {
            self.last_full_at = now.0;
        }
        if !self.is_overloaded() {
            self.follow_healthy(round, is_enforced);
        } else if now - Timestamp(self.last_full_at) > CALM_AFTER {
            self.leave_overload();
        } else if !is_enforced {
            self.follow_unprotected(round);
        } else if self.was_false_alarm(round) {
            self.leave_overload();
        } else if self.phase == Phase::Overloaded {
            self.follow_overloaded(round);
        } else {
            self.follow_probe(round, now);
        }
        self.limit = self.limit.max(SMALLEST_LIMIT).min(MAX_PERMITS as f32);
        self.is_draining = is_enforced && self.is_overloaded() && permits > self.limit();
    }

    fn has_unusual_failures(&self, round: Round) -> bool {
        round.fails_more_than(self.usual_failure_share)
    }

    /// Whether some requests hang or take long, while the origin serves the others as quickly as ever.
    /// Those others have met no queue, so the fault is one route's and not the load's.
    fn is_held_up_by_a_few(&self, round: Round) -> bool {
        let is_quick = round.throughput > 0.0 && round.served_time < 2.0 * self.baseline;
        let has_slow_failures = self.has_unusual_failures(round) && !round.is_rejecting;
        let is_baseline_sure = self.usual_in_flight > 0.0;
        let has_stragglers = round.latency > 4.0 * self.baseline * self.spread();
        is_quick && is_baseline_sure && (has_slow_failures || has_stragglers)
    }

    /// Whether the round had requests that were far slower than any that the origin usually gets.
    fn has_new_slow_requests(&self, round: Round) -> bool {
        round.slow_time() > 8.0 * self.baseline * self.usual_spread.max(1.0)
    }

    fn follow_healthy(&mut self, round: Round, is_enforced: bool) {
        if self.baseline == 0.0 {
            if round.mostly_fails() && round.in_flight > SMALLEST_HEALTHY_LIMIT / 2.0 {
                return self.enter_overload(round, is_enforced);
            }
            (self.baseline, self.usual_failure_share) = (round.latency, round.failure_share);
            self.usual_spread = round.spread;
            self.usual_in_flight = if self.was_saturated { 0.0 } else { round.in_flight };
        }
        // Failures that come with no more load than usual have another cause, such as a broken route.
        let is_busier = round.in_flight > 1.25 * self.usual_in_flight + SMALLEST_LIMIT;
        if self.is_held_up_by_a_few(round) {
            if self.was_saturated {
                self.limit = self.limit.max(2.0 * round.in_flight);
                return;
            }
        } else if is_busier && self.has_unusual_failures(round) {
            return self.enter_overload(round, is_enforced);
        }
        if self.was_saturated {
            return self.raise(round, is_enforced);
        }
        // More permits have ended the waiting and slowed nothing, so the latency has risen for good.
        let is_no_slower = |full: &mut Round| {
            round.latency < 1.1 * full.latency && round.in_flight > 1.15 * full.in_flight
        };
        if self.reference.take_if(is_no_slower).is_some() {
            self.baseline = round.latency;
        }
        // A queue evens the times out, so times that have grown more unequal show new slow routes instead.
        if round.spread > 2.0 * self.usual_spread.max(1.0) {
            self.baseline = toward(self.baseline, round.latency, 0.3);
            self.usual_spread = toward(self.usual_spread, round.spread, 0.2);
        }
        if round.throughput > 0.0 && (round.latency < TOLERANCE * self.baseline || !is_busier) {
            // A queue that grows slowly must not be learnt, so a rise needs the usual load.
            if round.latency < self.baseline || round.in_flight <= self.usual_in_flight {
                self.baseline = toward(self.baseline, round.latency.min(2.0 * self.baseline), 0.1);
            }
            let needed = round.throughput * self.baseline;
            self.usual_in_flight = toward(self.usual_in_flight, needed, 0.2);
            self.usual_failure_share = toward(self.usual_failure_share, round.failure_share, 0.2);
            self.limit = self.limit.max(HEADROOM * needed);
        }
        let enough = SMALLEST_HEALTHY_LIMIT.max(HEADROOM * round.in_flight);
        self.limit = self.limit.min(toward(self.limit, enough, 0.05));
    }

    /// Gives a healthy origin more requests, unless the last raises have only lengthened its queue.
    fn raise(&mut self, round: Round, is_enforced: bool) {
        let is_recent = |best: &Round| round.ended_at.abs_diff(best.ended_at) < COMPARABLE_FOR.0;
        let is_slow = round.latency > TOLERANCE * self.baseline;
        let recent = self.reference.filter(is_recent);
        match recent {
            Some(best) if round.in_flight > TOLERANCE * best.in_flight => {
                let margin = if self.usual_in_flight == 0.0 { 0.7 } else { 0.9 };
                // More calls to a slow route raise the mean latency too, but only a queue makes them slower.
                let is_another_mix = self.has_new_slow_requests(best)
                    && round.throughput > 0.0
                    && round.slow_time() < 1.25 * best.slow_time();
                if is_slow && round.power() <= margin * best.power() && !is_another_mix {
                    return self.enter_overload(round, is_enforced);
                }
                if round.power() > TOLERANCE * best.power() {
                    self.reference = Some(round);
                }
            }
            _ => self.reference = Some(round),
        }
        let has_more_traffic = round.throughput * self.baseline > self.usual_in_flight;
        let factor = if self.usual_in_flight == 0.0 {
            2.0
        } else if !is_slow {
            HEADROOM
        } else if has_more_traffic && recent.is_none() {
            CAREFUL_RAISE
        } else {
            2.0
        };
        self.limit = self.limit.max(factor * round.in_flight);
    }

    fn enter_overload(&mut self, round: Round, is_enforced: bool) {
        let now = Timestamp(round.ended_at);
        (self.phase, self.last_full_at) = (Phase::Overloaded, now.0);
        (self.capacity, self.reference) = (round.throughput, Some(round));
        (self.first_overloaded, self.is_overload_in_doubt) = (round, true);
        self.next_probe_at = self.probe_after(now);
        if self.has_unusual_failures(round) {
            self.back_off(round);
        } else if self.usual_in_flight == 0.0 && is_enforced {
            // The origin has been overloaded since the start, so its baseline includes a queue.
            self.baseline /= 2.0;
            self.start_probe(now);
        } else {
            self.limit = self.limit_for_capacity().min(round.in_flight / 2.0);
        }
    }

    /// Whether the origin does no better with half the load that seemed to overload it. How it does
    /// is then taken as usual.
    fn was_false_alarm(&mut self, round: Round) -> bool {
        // An origin that serves nothing and says so at once is down, and no limit will help it.
        if round.throughput == 0.0 && round.is_rejecting {
            return true;
        }
        let is_route_broken = self.is_held_up_by_a_few(round) && self.has_unusual_failures(round);
        if is_route_broken || self.is_route_slow(round) {
            self.limit = self.first_overloaded.in_flight;
            return true;
        }
        // While most requests fail, the origin may still be working off its queue.
        let first = self.first_overloaded;
        let is_telling = round.in_flight < 0.6 * first.in_flight
            && round.throughput > 0.0
            && !round.mostly_fails();
        if !(is_telling && self.is_overload_in_doubt) {
            return false;
        }
        self.is_overload_in_doubt = false;
        let is_no_better = round.latency > 0.75 * first.latency
            && round.failure_share >= 0.6 * first.failure_share;
        if is_no_better {
            self.baseline = round.latency.min(first.latency);
            (self.usual_in_flight, self.usual_failure_share) =
                (first.in_flight, round.failure_share.max(first.failure_share));
            self.limit = first.in_flight;
        }
        is_no_better
    }

    /// Whether a new slow route is as slow at half the load, while quick requests have met no queue at either.
    /// The mean cannot show that, because fair queuing favours quick requests as the limit falls.
    fn is_route_slow(&self, round: Round) -> bool {
        let first = self.first_overloaded;
        self.has_new_slow_requests(round)
            && round.spread > 3.0 * self.spread()
            && first.spread > 1.0
            && round.in_flight < 0.6 * first.in_flight
            && round.slow_time() > 0.5 * first.slow_time()
    }

    fn leave_overload(&mut self) {
        self.phase = Phase::Healthy;
        self.limit = SMALLEST_HEALTHY_LIMIT.max(2.0 * self.limit);
        (self.reference, self.rejects_at) = (None, None);
    }

    fn follow_overloaded(&mut self, round: Round) {
        if self.has_unusual_failures(round) {
            return self.back_off(round);
        }
        if round.throughput == 0.0 {
            return;
        }
        let is_at_bottom = self.limit() <= SMALLEST_LIMIT as Units && round.is_full;
        let has_changed = round.latency < self.baseline / TOLERANCE
            || (is_at_bottom && round.latency > 3.0 * self.baseline);
        if self.baseline == 0.0 || has_changed {
            self.baseline = round.latency;
        }
        if !round.is_full {
            return;
        }
        match self.reference {
            // Half the requests take just as long, so the origin has become slower, and has no queue.
            Some(first) if round.in_flight < 0.6 * first.in_flight => {
                if round.latency > 0.85 * first.latency && round.latency > 2.0 * self.baseline {
                    self.baseline = round.latency.min(first.latency);
                }
                self.reference = Some(round);
            }
            Some(first) if round.in_flight < 0.9 * first.in_flight => {}
            _ => self.reference = Some(round),
        }
        let has_no_queue = round.latency < 1.15 * self.baseline;
        let weight = if has_no_queue { 1.0 } else { 0.5 };
        self.capacity = toward(self.capacity, round.throughput, weight);
        self.rejects_at.take_if(|rejects_at| self.limit > 1.2 * *rejects_at + 1.0);
        let growth = if self.rejects_at.is_some() { 1.02 } else { 2.0 };
        self.limit = self.limit_for_capacity().min(growth * self.limit);
    }

    /// For a round with failures. If half the load has made them no rarer and the origin no quicker, they have another cause.
    /// That cannot be told while most requests fail, since the origin may still be working off its queue.
    fn back_off(&mut self, round: Round) {
        match self.reference.filter(|first| self.has_unusual_failures(*first)) {
            Some(first) if round.in_flight < 0.5 * first.in_flight => {
                self.reference = Some(round);
                let is_no_better = round.failure_share > 0.7 * first.failure_share
                    && round.latency > 0.5 * first.latency;
                if is_no_better && !round.mostly_fails() {
                    self.usual_failure_share = round.failure_share;
                    self.baseline = self.baseline.max(round.latency.min(first.latency));
                    (self.limit, self.rejects_at) = (first.in_flight, None);
                    return;
                }
            }
            Some(_) => {}
            None => self.reference = Some(round),
        }
        // An origin that turns requests away at once has no queue to show its overload.
        self.rejects_at = round.is_rejecting.then_some(round.in_flight + 1.0);
        self.capacity = round.throughput;
        self.limit = self.limit_for_capacity().min(0.9 * self.limit).min(round.in_flight);
    }

    /// In shadow the origin's queue stays, so the limit is only what its throughput would need.
    fn follow_unprotected(&mut self, round: Round) {
        if !self.has_unusual_failures(round) {
            self.capacity = toward(self.capacity, round.throughput, 0.3);
            if round.latency < TOLERANCE * self.baseline {
                return self.leave_overload();
            }
        }
        self.limit = self.limit_for_capacity();
    }

    fn probe_if_shedding(&mut self, now: Timestamp) {
        let is_shedding = now - Timestamp(self.last_full_at) <= self.long_round();
        let due_at = Timestamp(self.next_probe_at);
        self.next_probe_at = self.probe_after(now);
        let has_queue = self.reference.is_some_and(|last| last.latency > 1.15 * self.baseline);
        if is_shedding && has_queue && self.rejects_at.is_none() && self.baseline > 0.0 {
            self.start_probe(due_at);
            self.start_round(now);
            self.is_draining = true;
        }
    }

    fn start_probe(&mut self, at: Timestamp) {
        self.phase = Phase::Probing(at.0 + self.probe_period() / 8);
        self.limit =
            (PROBE_GAIN * self.capacity * self.baseline).min(self.limit).max(SMALLEST_LIMIT);
    }

    fn follow_probe(&mut self, round: Round, now: Timestamp) {
        let is_telling = round.throughput > 0.0 && !self.has_unusual_failures(round);
        // The throughput has held up, so even this limit may have left a queue.
        let may_have_queue = round.latency < 0.85 * self.baseline && self.limit > SMALLEST_LIMIT;
        if is_telling && may_have_queue && round.is_full {
            self.baseline = 0.75 * round.latency;
            return self.start_probe(now);
        }
        let is_no_quicker =
            self.reference.is_some_and(|before| round.latency > 0.85 * before.latency);
        if is_telling && is_no_quicker {
            self.baseline = toward(self.baseline, round.latency.min(2.0 * self.baseline), 0.9);
        } else if is_telling {
            let certainty =
                (round.responses / (2.0 * RESPONSES_PER_ROUND * self.spread())).min(1.0);
            self.baseline = toward(self.baseline, round.latency, 0.7 * certainty);
        }
        (self.phase, self.reference) = (Phase::Overloaded, None);
        self.limit = self.limit_for_capacity();
        self.next_probe_at = self.probe_after(now);
    }

    /// In milliseconds. It is a power of two, so that proxies which reckon it differently still probe together.
    fn probe_period(&self) -> u64 {
        self.turnover().times(40).0.clamp(4_096, 1 << 20).next_power_of_two()
    }

    fn probe_after(&self, now: Timestamp) -> u64 {
        (now.0 / self.probe_period() + 1) * self.probe_period()
    }

    /// The square root gives a small origin room for chance, and draws the limits of several proxies together.
    fn limit_for_capacity(&self) -> f32 {
        let needed = self.capacity * self.baseline;
        GAIN * needed + square_root(needed * self.spread())
    }
}

fn toward(from: f32, to: f32, share: f32) -> f32 {
    from + (to - from) * share
}
