//! What a worker shows of its traffic: metrics, log lines, access-log fields and reports to the limiter.

mod breakdown;
mod masking;
mod refusal_log;
mod reporter;
mod sampler;
mod stat;
mod stats;
mod top_clients;
mod top_k;

use alloc::borrow::Cow;
use alloc::collections::VecDeque;
use alloc::sync::Arc;
use core::net::IpAddr;

pub use breakdown::Profile;
use refusal_log::RefusalLog;
pub(crate) use reporter::Reporter;
pub use sampler::Sampler;
pub use stat::{POLICY_STATS, PolicyStat, Stat};
pub use stats::Stats;

use crate::algorithm::Units;
use crate::config::{Action, Config, Policy};
use crate::decision::{Decision, Outcome};
use crate::matching::Caller;
use crate::prelude::*;
use crate::request::key::address_label;
use crate::request::{self, Stream};
use crate::time::{Millis, TICK, Timestamp};
use crate::wire::report::{AdaptiveState, REPORT_INTERVAL, Report};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    /// The counter at this position in [`Stats::names`]. The value is to be added to it.
    Counter(usize),
    /// A gauge of how full the counter table is, in percent.
    TableUse,
    /// A gauge that is 1 while calls to the limiter fail.
    BreakerOpen,
    /// A gauge of the adaptive limit of the policy at this position.
    AdaptiveLimit(usize),
    /// A gauge that is 1 while that policy takes its origin to be overloaded.
    Overloaded(usize),
}

pub(crate) enum Output {
    Log(String),
    Metric(Metric, u64),
}

pub(crate) struct Telemetry {
    config: Arc<Config>,
    stats: Stats,
    /// `None` unless the worker reports to a limiter.
    reporter: Option<Reporter>,
    refusal_log: RefusalLog,
    outputs: VecDeque<Output>,
    /// Whether the last flush had anything in it. A busy worker flushes on ticks, and a quiet one at once.
    is_busy: bool,
    /// The stats whose advice has been logged, by this worker or another.
    advised: Vec<Stat>,
    was_limiter_healthy: bool,
    /// When the table was last measured, and the percentage in use.
    table_use: (Timestamp, u32),
}

impl Telemetry {
    pub fn new(config: Arc<Config>, reporter: Option<Reporter>) -> Telemetry {
        let mut stats = Stats::new(&config.policies);
        if reporter.is_some() {
            stats.keep_totals();
        }
        Telemetry {
            config,
            stats,
            reporter,
            refusal_log: RefusalLog::default(),
            outputs: VecDeque::new(),
            is_busy: false,
            advised: Vec::new(),
            was_limiter_healthy: true,
            table_use: Default::default(),
        }
    }

    /// Takes the same policy file with other live rules.
    pub fn set_config(&mut self, config: &Arc<Config>) {
        self.config = Arc::clone(config);
    }

    pub fn stats(&mut self) -> &mut Stats {
        &mut self.stats
    }

    pub fn log(&mut self, line: String) {
        self.outputs.push_back(Output::Log(line));
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// Notes a request as its decision is carried out.
    pub fn observe(&mut self, decision: &Decision, stream: &impl Stream, now: Timestamp) {
        if let Some(reporter) = &mut self.reporter {
            reporter.add_request(decision, &Caller::new(stream, &self.config), now);
        }
        if !decision.is_clean() {
            self.observe_excess(decision, stream, now);
        }
    }

    /// `block` is the policy that blocks the peer and the block's end, unless it is over `connections`.
    pub fn observe_closed_connection(&mut self, peer: IpAddr, block: Option<(&Policy, Timestamp)>) {
        self.stats.add(
            if block.is_some() { Stat::BlockedConnection } else { Stat::LimitedConnection },
            1,
        );
        if let Some(reporter) = &mut self.reporter {
            reporter.add_closed_connection(peer, block);
        }
    }

    pub fn observe_adaptive_limit(&mut self, position: usize, limit: Units, is_overloaded: bool) {
        let Some(policy) = self.config.policies.get(position) else { return };
        let limit = policy.rule().map_or(limit, |rule| limit.min(rule.limit));
        self.outputs.push_back(Output::Metric(Metric::AdaptiveLimit(position), limit));
        self.outputs.push_back(Output::Metric(Metric::Overloaded(position), is_overloaded.into()));
        if let Some(reporter) = &mut self.reporter {
            reporter.set_adaptive_limit(AdaptiveState {
                policy: policy.name.clone(),
                limit,
                is_overloaded,
            });
        }
    }

    /// Whether counts wait that no tick is about to flush.
    pub fn needs_flush(&self) -> bool {
        !self.is_busy && !self.stats.is_empty()
    }

    /// Turns the counts so far into outputs. `is_first` tells whether no other worker has logged the
    /// advice of this name.
    pub fn flush(&mut self, is_limiter_healthy: bool, is_first: impl Fn(&str) -> bool) {
        self.is_busy = !self.stats.is_empty();
        let mut has_news_of_limiter = self.was_limiter_healthy != is_limiter_healthy;
        self.was_limiter_healthy = is_limiter_healthy;
        self.stats.drain(|position, count, stat| {
            self.outputs.push_back(Output::Metric(Metric::Counter(position), count));
            let Some(stat) = stat else { return };
            has_news_of_limiter |=
                matches!(stat, Stat::Call | Stat::CallFailed | Stat::DecidedAlone);
            if !self.advised.contains(&stat) {
                self.advised.push(stat);
                if let Some(advice) = stat.advice().filter(|_| is_first(stat.name())) {
                    self.outputs.push_back(Output::Log(advice.into()));
                }
            }
        });
        // Workers share the gauge, so it shows what the last of them to try has found.
        if has_news_of_limiter {
            self.outputs
                .push_back(Output::Metric(Metric::BreakerOpen, (!is_limiter_healthy).into()));
        }
    }

    /// Does what no request should wait for. Returns a report for the limiter, if one is due.
    pub fn handle_timeout(
        &mut self,
        measure_table: impl Fn() -> u32,
        now: Timestamp,
    ) -> Option<Report> {
        if let Some(line) = self.refusal_log.closing_line(now) {
            self.log(line);
        }
        if !self.table_use.0.is_within(REPORT_INTERVAL, now) {
            self.table_use = (now, measure_table());
            self.outputs.push_back(Output::Metric(Metric::TableUse, self.table_use.1.into()));
        }
        self.reporter.as_mut()?.take_report(&mut self.stats, &self.config, self.table_use.1, now)
    }

    pub fn next_timeout(&self) -> Option<Millis> {
        if self.is_busy {
            Some(TICK)
        } else {
            self.until_report().or(self.refusal_log.has_left_out().then_some(REPORT_INTERVAL))
        }
    }

    /// Whether there are counts that the limiter has yet to be sent.
    pub fn has_unreported(&self) -> bool {
        self.until_report().is_some()
    }

    /// Has each report sent at the next tick, because the worker is about to end.
    pub fn retire(&mut self) {
        if let Some(reporter) = &mut self.reporter {
            reporter.retire();
        }
    }

    pub fn note_report_not_understood(&mut self, now: Timestamp) {
        if let Some(reporter) = &mut self.reporter {
            reporter.note_not_understood(now);
        }
    }

    fn until_report(&self) -> Option<Millis> {
        self.reporter.as_ref()?.next_timeout(&self.stats)
    }

    /// Tells the access log, the refusal log and the next report about a request that is over a limit or denied.
    pub fn observe_excess(&mut self, decision: &Decision, stream: &impl Stream, now: Timestamp) {
        let config = Arc::clone(&self.config);
        let caller = Caller::new(stream, &config);
        if decision.outcome == Outcome::Denied {
            let client = match decision.account {
                Some(account) => caller.account_label(account),
                None => address_label(caller.address().map(Into::into)),
            };
            stream.set_log_field("levee.client", &client);
            if let Some(reporter) = self.reporter.as_mut().filter(|_| decision.refusal().is_none())
            {
                reporter.add_denial_by_list(decision, &client);
            }
        }
        for status in decision.statuses.iter().filter(|status| status.wait.is_some()) {
            let Some(policy) = config.policies.get(status.policy) else { continue };
            self.stats.add(Stat::Shed, (policy.is_adaptive() && status.refuses()).into());
            self.stats.add(Stat::TooManyValues, policy.distinct.is_some().into());
        }
        let Some(named) = decision.named_policy().and_then(|policy| config.policies.get(policy))
        else {
            return;
        };
        let client = caller.label(named.key_of_clients(), decision.account);
        if decision.outcome != Outcome::Denied {
            stream.set_log_field("levee.client", &client);
        }
        if decision.refusing_policy().is_some() {
            stream.set_log_field("levee.policy", &named.name);
        }
        if let Some(shadows) = decision.names_exceeded(Action::Shadow, &config) {
            stream.set_log_field("levee.shadow", &shadows);
        }
        if let Some(reporter) = &mut self.reporter {
            reporter.add_excess(decision, &config, now, |policy| {
                if policy.key_of_clients() == named.key_of_clients() {
                    Cow::from(&client)
                } else {
                    Cow::from(caller.label(policy.key_of_clients(), decision.account))
                }
            });
        }
        if let Some(refusal) =
            decision.refusal().filter(|_| config.logs_refusals && !named.denies())
            && let Some(line) = self.refusal_log.line(
                &named.name,
                &client,
                named.key.loggable_path(request::path(stream)),
                refusal.reset,
                now,
            )
        {
            self.log(line);
        }
    }
}
