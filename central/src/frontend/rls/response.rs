//! Turns items' results into an RLS response.

use std::cmp::Reverse;

use levee::account::Access;
use levee::algorithm::narrow;
use levee::config::{Action, OnFailure, Share};
use levee::response::{OVERAGE_HEADER, Reply, advertise};
use levee::wire::{CounterResult, Failure, Hit, Item, ItemResult, Purpose};
use levee::{Algorithm, Config, Decision, LimitStatus, Millis, Outcome, Policy, Timestamp, Window};

use super::{CallError, Inquiry, Question};
use levee::wire::rls::messages::{
    DescriptorStatus, Duration, HeaderValue, OK, OVER_LIMIT, RateLimit, RateLimitResponse,
};

impl Inquiry {
    /// Returns the response, and the items that correct what was charged. The caller must have
    /// those decided too.
    pub fn respond(
        &self,
        results: &[Result<ItemResult, Failure>],
        now: Timestamp,
    ) -> Result<(RateLimitResponse, Vec<Item>), CallError> {
        let config = &*self.rules.file;
        let decisions = self.questions.iter().map(|question| self.decision(question, results));
        let decisions: Vec<Decision> =
            decisions.collect::<Option<_>>().ok_or(CallError::Unavailable)?;
        let status =
            |&place: &usize| status(&decisions[place], self.questions[place].is_direct, config);
        let mut response = RateLimitResponse {
            overall_code: OK,
            statuses: self.places.iter().map(status).collect(),
            ..Default::default()
        };
        let mut add = |key: &'static str, value: &str| {
            response
                .response_headers_to_add
                .push(HeaderValue { key: key.into(), value: value.into() })
        };

        let refused = decisions.iter().filter(|decision| decision.outcome != Outcome::Admitted);
        let longest = refused.max_by_key(|decision| decision.refusal().map(|status| status.wait));
        let Some(reply) = longest.and_then(|decision| Reply::to(decision, config, now)) else {
            let statuses: Vec<LimitStatus> =
                decisions.iter().flat_map(|decision| &decision.statuses).copied().collect();
            advertise(&statuses, config, now, &mut |name, value| add(name, value));
            if let Some(value) =
                (Decision { statuses, ..Decision::default() }).names_in_overage(config)
            {
                let mark = HeaderValue { key: OVERAGE_HEADER.into(), value };
                response.request_headers_to_add.push(mark);
            }
            return Ok((response, self.corrections(results, OK)));
        };
        reply.headers.iter().for_each(|(name, value)| add(name, value));
        Ok((
            RateLimitResponse { overall_code: OVER_LIMIT, raw_body: reply.body.into(), ..response },
            self.corrections(results, OVER_LIMIT),
        ))
    }

    /// The decision on one request. `None` if Envoy's own failure mode has to decide.
    pub(super) fn decision(
        &self,
        question: &Question,
        results: &[Result<ItemResult, Failure>],
    ) -> Option<Decision> {
        let mut decision = Decision::default();
        decision.outcome = match question.item.map(|index| (&self.items[index], &results[index])) {
            Err(outcome) => outcome,
            Ok((_, Ok(item_result))) if item_result.identity.access == Access::Denied => {
                Outcome::Denied
            }
            Ok((item, Ok(item_result))) => {
                decision = self.rules.denials(item, item_result.identity);
                if !decision.is_admitted() {
                    return Some(decision);
                }
                decision.statuses.extend(
                    item_result.counters.iter().map(|counter_result| counter_result.status),
                );
                for status in
                    decision.statuses.iter_mut().filter(|status| status.action == Action::Tag)
                {
                    // Only Levee's filter asks about a tag, and it knows what to make of a refusal.
                    status.action = Action::Refuse;
                }
                if decision.refusal().is_some() { Outcome::Limited } else { Outcome::Admitted }
            }
            Ok((item, Err(_))) => {
                let is_closed = |policy: &Policy| {
                    policy.enforced == Share::ALL && policy.on_failure() == Some(OnFailure::Closed)
                };
                let closed =
                    item.hits.iter().find(|hit| is_closed(&self.rules.file.policies[hit.policy]));
                Outcome::Unavailable(closed.filter(|_| !question.is_direct)?.policy)
            }
        };
        Some(decision)
    }

    /// Charges the hits that count although they did not fit. If the call is refused, also takes back
    /// what its ordinary requests were charged.
    fn corrections(&self, results: &[Result<ItemResult, Failure>], overall_code: i32) -> Vec<Item> {
        let mut corrections = Vec::new();
        for question in &self.questions {
            let Ok(index) = question.item else { continue };
            let (item, Ok(item_result)) = (&self.items[index], &results[index]) else { continue };
            if !question.always_counts && overall_code == OK {
                continue;
            }
            for (&hit, counter_result) in item_result.counters_of(&item.hits) {
                let Some(counter_result) = counter_result else { continue };
                corrections.extend(if question.always_counts {
                    self.missing_charge(item, hit, counter_result)
                } else {
                    self.rules.reversal(item, hit, counter_result)
                });
            }
        }
        corrections
    }

    fn missing_charge(
        &self,
        item: &Item,
        hit: Hit,
        counter_result: &CounterResult,
    ) -> Option<Item> {
        let rule = self.rules.file.policies[hit.policy].shape();
        // A log keeps an entry for each charge, so a client that is refused could grow it without end.
        let is_full_log = counter_result.status.remaining == 0
            && rule.is_some_and(|rule| rule.algorithm == Algorithm::SlidingLog);
        if counter_result.receipt.is_some() || hit.cost == 0 || is_full_log {
            return None;
        }
        Some(Item { purpose: Purpose::Charge(Millis::ZERO), hits: vec![hit], ..*item })
    }
}

/// A descriptor's status. It describes the policy that refuses longest, or else the one with the
/// fewest units left.
fn status(decision: &Decision, is_direct: bool, config: &Config) -> DescriptorStatus {
    let shown =
        decision.statuses.iter().filter(|status| is_direct || status.action != Action::Shadow);
    let nearest = decision
        .refusal()
        .or_else(|| shown.min_by_key(|status| (status.remaining, Reverse(status.reset))));
    // As with envoyproxy/ratelimit in shadow mode, the filter sees a shadow's refusal in a call that is OK.
    let is_over = decision.outcome != Outcome::Admitted
        || nearest.is_some_and(|status| status.wait.is_some());
    DescriptorStatus {
        code: if is_over { OVER_LIMIT } else { OK },
        current_limit: nearest.map(|status| {
            let (unit, unit_multiplier) = in_units(status.window);
            RateLimit {
                requests_per_unit: narrow(status.limit),
                unit,
                name: config.policies[status.policy].name.clone(),
                unit_multiplier,
            }
        }),
        // Without a limit this tells the filter that none is missing.
        limit_remaining: nearest
            .map_or(if is_over { 0 } else { u32::MAX }, |status| narrow(status.remaining)),
        // Envoy drops a fraction of a second, and a client must not come back early.
        duration_until_reset: nearest.map(|status| Duration {
            seconds: status.reset.whole_seconds().cast_signed(),
            nanos: 0,
        }),
    }
}

/// The protocol's longest unit that divides the window, and how many of it if that is more than one.
/// The unit is UNKNOWN for a window that is not whole seconds.
fn in_units(window: Window) -> (i32, Option<u32>) {
    const UNKNOWN: i32 = 0;
    const MONTH: i32 = 5;
    if window.in_utc() == Window::Month {
        return (MONTH, None);
    }
    let length = window.length().0;
    let units = [
        (7, Millis::DAY.times(7)),
        (4, Millis::DAY),
        (3, Millis::HOUR),
        (2, Millis::MINUTE),
        (1, Millis::SECOND),
    ];
    match units.into_iter().find(|(_, unit)| length > 0 && length.is_multiple_of(unit.0)) {
        Some((code, unit)) => {
            (code, u32::try_from(length / unit.0).ok().filter(|count| *count > 1))
        }
        None => (UNKNOWN, None),
    }
}
