//! Adds to the traffic summary: proxies' reports, and what the limiter sees itself.

use levee::account::Account;
use levee::algorithm::MAX_NARROW_UNITS;
use levee::config::Action;
use levee::request::key::Part;
use levee::telemetry::{PolicyStat, Stat};
use levee::wire::report::{
    ClientSample, DENY_LIST, MAX_POLICIES, REPORT_INTERVAL, Report, Reset, TopList,
};
use levee::{Config, LimitStatus, Millis, Timestamp};

use super::detail::WideQuota;
use super::*;

/// An account is near its quota with a fifth of it left, or less.
const NEAR_PARTS: Units = 5;
/// Longer names are cut. The filter's own are far shorter.
const MAX_NAME_BYTES: usize = 512;
const MAX_TIERS_BYTES: usize = 4_096;
/// The most client samples that are read from one report. The filter sends far fewer, and this many
/// keep the summary locked only briefly.
const MAX_SAMPLES: usize = 4_096;
/// The most stats that are read from one report. A newer proxy may have more of them than
/// this release knows.
const MAX_STATS: usize = 256;
/// The most lists that are read from one report.
const MAX_LISTS: usize = 16;
/// A step with more policies than this is trimmed at once. That is room for every policy of two
/// files.
const MAX_UNTRIMMED_SERIES: usize = 4_096;

impl TrafficSummary {
    pub fn take_report(&mut self, report: Report, now: Timestamp) {
        let fewest_requests = fewest_requests(&report);
        let breakdown = report.breakdown;
        let covers = breakdown.as_ref().map_or(REPORT_INTERVAL, |breakdown| breakdown.covers);
        let since = now - covers.min(Millis::MINUTE);
        for (policy, mut tiers, counts) in report.policies.into_iter().take(MAX_POLICIES) {
            let mut bytes = 0;
            tiers.retain(|tier| {
                bytes += size_of::<String>() + tier.len();
                bytes <= MAX_TIERS_BYTES
            });
            self.spread_counts(&(shortened(policy), tiers), counts, since, now);
        }
        for sample in report.samples.into_iter().take(MAX_SAMPLES) {
            self.add_sample(sample, now);
        }
        for (name, count) in report.stats.into_iter().take(MAX_STATS) {
            if [Stat::BlockedConnection.name(), Stat::LimitedConnection.name()].contains(&&*name) {
                self.add_refusals("closed connections", count, since, now);
            }
            if name == Stat::Denied.name() {
                // In 0.1.0 nothing but the list denies.
                let by_list = breakdown.as_ref().map_or(count, |known| known.denied_by_list);
                self.add_refusals(DENY_LIST, by_list, since, now);
                self.add_denied(count, now);
            }
            if Stat::ALL.iter().any(|event| event.name() == name && event.advice().is_some()) {
                self.problems.insert((report.proxy, name), (now, ()));
            }
        }
        match breakdown {
            Some(breakdown) => {
                breakdown
                    .lists
                    .into_iter()
                    .take(MAX_LISTS)
                    .for_each(|list| self.add_list(list, now));
            }
            None => self.add_undescribed(fewest_requests, now),
        }
        for state in report.adaptive {
            self.detail.add_adaptive(report.proxy, state, now);
        }
        let (name, table_percent) = (shortened(report.name), Some(report.table_percent));
        self.add_member(report.proxy, Member { name, digest: report.digest, table_percent }, now);
    }

    pub fn add_member(&mut self, id: u64, member: Member, now: Timestamp) {
        self.members.insert(id, (now, member));
        if self.members.len() > 2 * MAX_MEMBERS {
            self.trim(now);
        }
    }

    pub fn add_reset(&mut self, reset: Reset, now: Timestamp) {
        self.resets.insert(reset.account, (now, reset.number));
    }

    pub fn add_counts(&mut self, series: Series, counts: Counts, at: Timestamp) {
        let step = start_of(STEP, at);
        self.count(step, series, counts);
        if let Some(counted) = self.timeline.get_mut(&step)
            && counted.len() > MAX_UNTRIMMED_SERIES
        {
            cut_series(counted);
        }
    }

    pub fn add_denied(&mut self, count: u64, now: Timestamp) {
        self.detail.breakdown.add_denied(count, now);
    }

    pub fn add_list(&mut self, list: TopList, now: Timestamp) {
        self.detail.breakdown.add(list, now);
    }

    /// Adds requests of which neither address, path nor user agent is known.
    pub fn add_undescribed(&mut self, count: u64, now: Timestamp) {
        self.detail.breakdown.add_undescribed(count, now);
    }

    /// Adds refusals that no policy made, as if one with this name had.
    pub fn add_refusals(&mut self, name: &str, count: u64, since: Timestamp, now: Timestamp) {
        let mut counts = Counts::default();
        counts[PolicyStat::Refused as usize] = count;
        self.spread_counts(&(name.into(), Vec::new()), counts, since, now);
    }

    /// Shares the counts out evenly over the time that they cover. If each report went to the step
    /// in which it arrives, steady traffic would be drawn with spikes.
    fn spread_counts(&mut self, series: &Series, counts: Counts, since: Timestamp, now: Timestamp) {
        let length = u128::from((now - since).0);
        let counted_by = |time: Timestamp| {
            let elapsed = u128::from((time - since).0);
            counts.map(|count| {
                (u128::from(count) * elapsed).checked_div(length).map_or(count, |part| part as u64)
            })
        };
        let mut added = Counts::default();
        for step in (start_of(STEP, since).0..=now.0).step_by(STEP.0 as usize).map(Timestamp) {
            let due = counted_by((step + STEP).min(now));
            if due != added {
                let more = std::array::from_fn(|column| due[column] - added[column]);
                self.add_counts(series.clone(), more, step);
                added = due;
            }
        }
    }

    pub fn add_sample(&mut self, sample: ClientSample, now: Timestamp) {
        let ClientSample { kind, account, requests: count, is_exact, blocked_for, .. } = sample;
        let client =
            Client { policy: shortened(sample.policy), label: shortened(sample.client), account };
        if let Some(left) = blocked_for {
            self.blocks.insert(client.clone(), (now, now + left));
        }
        let top = self.top_clients.entry((start_of(Millis::MINUTE, now), kind)).or_default();
        top.add(client, Requests { count, is_estimate: !is_exact });
        if top.clients.len() > 4 * MAX_CLIENTS || self.blocks.len() > 4 * MAX_LISTED {
            self.trim(now);
        }
    }

    /// Whether the account is listed as near a quota. If so its next status is recorded even when
    /// it is not near, as after a change of plan.
    pub fn lists_near_quota(&self, account: AccountId) -> bool {
        let mut own = self
            .quotas
            .range((account, String::new())..)
            .take_while(|((listed, _), _)| *listed == account);
        own.any(|(_, (_, quota))| quota.is_near)
    }

    /// The accounts that are listed as near a quota, each with the name of its tier.
    pub fn accounts_near_quota(&self) -> BTreeMap<AccountId, String> {
        let near = self.quotas.iter().filter(|(_, (_, quota))| quota.is_near);
        near.map(|((account, _), (_, quota))| (*account, quota.tier.clone())).collect()
    }

    /// Takes the account off the list, under each policy for which `fleet` has it.
    pub(super) fn unlist_quotas(
        &mut self,
        fleet: &TrafficSummary,
        account: AccountId,
        now: Timestamp,
    ) {
        for (key, (_, quota)) in fleet.quotas.iter().filter(|((listed, _), _)| *listed == account) {
            self.quotas.insert(key.clone(), (now, Quota { is_near: false, ..quota.clone() }));
        }
    }

    pub fn is_near_quota(status: &LimitStatus) -> bool {
        status.remaining <= status.limit / NEAR_PARTS
            && status.window.length() >= Millis::HOUR
            && status.action != Action::Shadow
    }

    pub fn add_quota(
        &mut self,
        file: &Config,
        account: Account,
        status: &LimitStatus,
        now: Timestamp,
    ) {
        let policy = &file.policies[status.policy];
        if policy.key.parts == [Part::Account]
            && !policy.holds_permits()
            && status.blocked_for.is_none()
        {
            let tier = file.plans.tier_name(Some(account)).unwrap_or_default().into();
            let quota = Quota {
                tier,
                limit: status.limit,
                remaining: status.remaining,
                denomination: policy.denomination(),
                ends: now + status.reset,
                is_near: TrafficSummary::is_near_quota(status),
            };
            let key = (account.id, policy.name.clone());
            if quota.is_near && (quota.limit > MAX_NARROW_UNITS || policy.counts_money()) {
                let Quota { limit, remaining, denomination, ends, .. } = quota;
                let wide = WideQuota { limit, remaining, denomination, ends };
                self.detail.wide_quotas.insert(key.clone(), (now, wide));
            }
            self.quotas.insert(key, (now, quota));
            if self.quotas.len() > 4 * MAX_LISTED {
                self.trim(now);
            }
        }
    }
}

/// A report of 0.1.0 has no total, but each of its counts is a lower bound.
fn fewest_requests(report: &Report) -> u64 {
    let busy = report.samples.iter().filter(|sample| sample.kind == Kind::Busy);
    let sampled = busy.map(|sample| sample.requests).fold(0, u64::saturating_add);
    let of_policy = |counts: &Counts| {
        counts[PolicyStat::Allowed as usize].saturating_add(counts[PolicyStat::Refused as usize])
    };
    report.policies.iter().map(|(_, _, counts)| of_policy(counts)).fold(sampled, u64::max)
}

pub(super) fn shortened(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(MAX_NAME_BYTES));
    text
}
