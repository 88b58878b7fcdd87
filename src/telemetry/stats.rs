//! Counts that a worker gathers between flushes, since each flush costs calls into the host.

use super::{POLICY_STATS, PolicyStat, Stat};
use crate::config::{Action, Policy, Tiers};
use crate::decision::{Decision, Outcome};
use crate::prelude::*;
use crate::request::body::Unreadable;
use crate::time::Millis;
use crate::wire::report::{MAX_POLICIES, PolicyCounts};

/// The policies that live rules add are counted together under this name, because a host never frees a metric.
const LIVE_RULES: &str = "live-rules";

/// Counters by position: first those of the whole filter, then each policy's, and last those of live rules.
pub struct Stats {
    /// How many policies the file has.
    policies: usize,
    counts: Vec<u64>,
    /// The positions that are not 0, so that a report costs nothing for idle policies.
    changed: Vec<usize>,
    /// What has been drained since the limiter was last told. Empty if it is never told.
    totals: Vec<u64>,
    has_totals: bool,
}

impl Stats {
    pub fn new(policies: &[Policy]) -> Stats {
        Stats {
            policies: policies.len(),
            counts: vec![0; Stats::names(policies).count()],
            changed: Vec::new(),
            totals: Vec::new(),
            has_totals: false,
        }
    }

    /// The metric for each position.
    pub fn names(policies: &[Policy]) -> impl Iterator<Item = String> {
        let stats = Stat::ALL.into_iter().map(|stat| format!("levee.{}", stat.name()));
        let of_policy = |name| POLICY_STATS.map(|what| format!("levee.policy.{name}.{what}"));
        let names = policies.iter().map(|policy| policy.name.as_str());
        stats.chain(names.chain([LIVE_RULES]).flat_map(of_policy))
    }

    pub fn is_empty(&self) -> bool {
        self.changed.is_empty()
    }

    pub fn add(&mut self, stat: Stat, count: u64) {
        self.add_at(stat as usize, count);
    }

    pub fn add_decision(&mut self, decision: &Decision) {
        self.add_decisions(decision, 1);
    }

    /// For a decision that admits several messages together.
    pub fn add_decisions(&mut self, decision: &Decision, count: u64) {
        match decision.outcome {
            Outcome::Denied => self.add(Stat::Denied, 1),
            Outcome::RepeatedKey => self.add(Stat::RepeatedKey, 1),
            Outcome::Unreadable(Unreadable::NoRoom) => self.add(Stat::BodiesFull, 1),
            Outcome::Unreadable(_) => self.add(Stat::UnreadableBody, 1),
            Outcome::QueryRefused(_) => self.add(Stat::RefusedQuery, 1),
            Outcome::Admitted => decision
                .uncounted
                .iter()
                .for_each(|&policy| self.add_for_policy(policy, PolicyStat::Allowed, count)),
            Outcome::Unavailable(policy) => self.add_for_policy(policy, PolicyStat::Refused, 1),
            Outcome::Limited => {}
        }
        for status in &decision.statuses {
            let Some(stat) = PolicyStat::of(status, decision.outcome == Outcome::Admitted) else {
                continue;
            };
            self.add_for_policy(status.policy, stat, count);
            if status.delay > Millis::ZERO && status.action == Action::Refuse {
                self.add_for_policy(status.policy, PolicyStat::Delayed, 1);
            }
        }
    }

    /// Hands over each count since the last call, with its position and, unless it is a policy's, its stat.
    pub fn drain(&mut self, mut report: impl FnMut(usize, u64, Option<Stat>)) {
        for position in self.changed.drain(..) {
            let count = self.counts.get_mut(position).map_or(0, core::mem::take);
            if let Some(total) = self.totals.get_mut(position) {
                (*total, self.has_totals) = (*total + count, true);
            }
            report(position, count, Stat::ALL.get(position).copied());
        }
    }

    pub(super) fn keep_totals(&mut self) {
        self.totals = vec![0; self.counts.len()];
    }

    pub(super) fn has_totals(&self) -> bool {
        self.has_totals
    }

    /// The counts of the filter and of each policy that has any, as a [`Report`](crate::wire::report::Report) has them.
    pub(super) fn take_totals(
        &mut self,
        policies: &[Policy],
    ) -> (Vec<(String, u64)>, Vec<PolicyCounts>) {
        let (of_filter, of_policies) =
            self.totals.split_at_checked(Stat::ALL.len()).unwrap_or_default();
        let (mut stats, mut counted) = (Vec::new(), Vec::new());
        for (stat, &count) in Stat::ALL.iter().zip(of_filter).filter(|(_, count)| **count > 0) {
            stats.push((stat.name().into(), count));
        }
        let own = policies.iter().take(self.policies).map(|policy| (&*policy.name, &policy.tiers));
        let named = own.chain([(LIVE_RULES, &Tiers::Untiered)]);
        for ((name, tiers), counts) in named.zip(of_policies.as_chunks().0) {
            if *counts != [0; POLICY_STATS.len()] && counted.len() < MAX_POLICIES {
                counted.push((name.into(), tiers.names(), *counts));
            }
        }
        self.totals.fill(0);
        self.has_totals = false;
        (stats, counted)
    }

    pub fn add_for_policy(&mut self, policy: usize, stat: PolicyStat, count: u64) {
        let first = Stat::ALL.len() + policy.min(self.policies) * POLICY_STATS.len();
        self.add_at(first + stat as usize, count);
    }

    fn add_at(&mut self, position: usize, count: u64) {
        if let Some(total) = self.counts.get_mut(position).filter(|_| count > 0) {
            if *total == 0 {
                self.changed.push(position);
            }
            *total = total.saturating_add(count);
        }
    }
}
