//! Gathers the reports from which the limiter's dashboard shows traffic.

use alloc::borrow::Cow;
use core::cell::LazyCell;
use core::net::IpAddr;

use super::Stats;
use super::breakdown::{Profile, TopNames};
use super::sampler::Sampler;
use super::top_clients::{Client, TopClients};
use crate::config::{Action, Config, Policy};
use crate::decision::Decision;
use crate::matching::Caller;
use crate::prelude::*;
use crate::request::Request;
use crate::request::address::Prefixes;
use crate::request::key::{Part, address_label};
use crate::time::{Millis, TICK, Timestamp};
use crate::wire::report::{
    AdaptiveState, Breakdown, DENY_LIST, Kind, REPORT_INTERVAL, Report, Selection,
};

pub struct Reporter {
    proxy_id: u64,
    /// What the host calls this proxy.
    proxy_name: String,
    clients: TopClients,
    all: Sampled,
    refused: Sampled,
    denied_by_list: u64,
    adaptive: Vec<AdaptiveState>,
    reported_at: Timestamp,
    /// The time of the first request that has yet to be reported.
    first_request_at: Option<Timestamp>,
    /// When the limiter last failed to read a report, as 0.1.0 does with one that has a breakdown.
    not_understood_at: Option<Timestamp>,
    /// Whether the worker is about to end, so that a report must not wait for its time.
    is_retiring: bool,
}

struct Sampled {
    sampler: Sampler,
    names: TopNames,
}

impl Reporter {
    pub fn new(proxy_id: u64, proxy_name: String, random: u64) -> Reporter {
        let sampled =
            |random| Sampled { sampler: Sampler::new(random), names: TopNames::default() };
        Reporter {
            proxy_id,
            proxy_name,
            clients: TopClients::default(),
            all: sampled(random),
            refused: sampled(!random),
            denied_by_list: 0,
            adaptive: Vec::new(),
            reported_at: Timestamp::default(),
            first_request_at: None,
            not_understood_at: None,
            is_retiring: false,
        }
    }

    /// Counts a request. Nothing is read of it unless it is picked as a sample.
    pub fn add_request(
        &mut self,
        decision: &Decision,
        caller: &Caller<impl Request>,
        now: Timestamp,
    ) {
        let profile = LazyCell::new(|| Profile::of(caller));
        if let Some(weight) = self.all.sampler.pick() {
            self.first_request_at.get_or_insert(now);
            self.all.names.add(&profile, weight);
            let client = Client {
                kind: Kind::Busy,
                label: &*caller_label(decision, caller),
                account: decision.account.map(|account| account.id),
                ..Client::default()
            };
            self.clients.add(&client, weight);
        }
        if !decision.is_admitted()
            && let Some(weight) = self.refused.sampler.pick()
        {
            self.refused.names.add(&profile, weight);
        }
    }

    /// Notes a request's client under each policy that it is over. `label` names it by a policy's key.
    pub fn add_excess<'a, 'l>(
        &mut self,
        decision: &Decision,
        config: &'a Config,
        now: Timestamp,
        label: impl Fn(&'a Policy) -> Cow<'l, str>,
    ) {
        for status in decision.statuses.iter().filter(|status| status.wait.is_some()) {
            let kind = match status.action {
                Action::Refuse => Kind::Refused,
                Action::Shadow => Kind::Shadow,
                Action::Tag if decision.is_admitted() => Kind::Tagged,
                Action::Tag => continue,
            };
            let Some(policy) = config.policies.get(status.policy) else { continue };
            let account =
                decision.account.filter(|_| policy.key_of_clients().parts == [Part::Account]);
            let client = Client {
                kind,
                policy: &*policy.name,
                label: &*label(policy),
                account: account.map(|account| account.id),
                blocked_until: status.blocked_for.map(|left| now + left),
            };
            self.clients.add(&client, 1);
        }
    }

    /// Notes a request that the file's `deny` turned away.
    pub fn add_denial_by_list(&mut self, decision: &Decision, label: &str) {
        self.denied_by_list += 1;
        let account = decision.account.map(|account| account.id);
        let client =
            Client { kind: Kind::Refused, policy: DENY_LIST, label, account, blocked_until: None };
        self.clients.add(&client, 1);
    }

    /// `block` is the policy that blocks the peer and the block's end, unless it is over `connections`.
    pub fn add_closed_connection(&mut self, peer: IpAddr, block: Option<(&Policy, Timestamp)>) {
        let (name, prefixes) = block.map_or(("connections", Prefixes::default()), |(policy, _)| {
            (&policy.name, policy.key.prefixes)
        });
        let client = Client {
            kind: Kind::Refused,
            policy: name,
            label: &*address_label(Some(prefixes.group(peer))),
            account: None,
            blocked_until: block.map(|(_, end)| end),
        };
        self.clients.add(&client, 1);
    }

    pub fn set_adaptive_limit(&mut self, state: AdaptiveState) {
        self.adaptive.retain(|known| known.policy != state.policy);
        self.adaptive.push(state);
    }

    /// Leaves the breakdown out of reports for a minute.
    pub fn note_not_understood(&mut self, now: Timestamp) {
        self.not_understood_at = Some(now);
    }

    pub fn retire(&mut self) {
        self.is_retiring = true;
    }

    /// How long the next report may wait, if there is anything to report. A request that no policy
    /// matches is in no stat, and is traffic all the same.
    pub fn next_timeout(&self, stats: &Stats) -> Option<Millis> {
        let has_news = stats.has_totals() || self.first_request_at.is_some();
        has_news.then_some(if self.is_retiring { TICK } else { REPORT_INTERVAL })
    }

    /// The next report, if there is news and it is time.
    pub fn take_report(
        &mut self,
        stats: &mut Stats,
        config: &Config,
        table_percent: u32,
        now: Timestamp,
    ) -> Option<Report> {
        // A tick that comes a little early must not put the report off for another interval.
        if self.reported_at.is_within(self.next_timeout(stats)? - TICK, now) {
            return None;
        }
        let (period, mut lists) = (self.all.sampler.restart(), Vec::new());
        self.all.names.take(Selection::All, period, &mut lists);
        self.refused.names.take(Selection::Refused, self.refused.sampler.restart(), &mut lists);
        let denied_by_list = core::mem::take(&mut self.denied_by_list);
        let breakdown = Breakdown { covers: self.time_covered(now), denied_by_list, lists };
        let is_older = self.not_understood_at.is_some_and(|at| at.is_within(Millis::MINUTE, now));
        (self.reported_at, self.first_request_at) = (now, None);

        let (totals, policies) = stats.take_totals(&config.policies);
        Some(Report {
            proxy: self.proxy_id,
            name: self.proxy_name.clone(),
            digest: config.digest,
            policies,
            stats: totals,
            samples: self.clients.take(period, now),
            table_percent,
            breakdown: (!is_older).then_some(breakdown),
            adaptive: if is_older { Vec::new() } else { self.adaptive.clone() },
        })
    }

    /// The reports of steady traffic adjoin. After a pause, a report starts with its first request.
    fn time_covered(&self, now: Timestamp) -> Millis {
        match self.first_request_at {
            Some(first) if self.reported_at.is_within(REPORT_INTERVAL, first) => {
                now - self.reported_at
            }
            Some(first) => now - first,
            None => REPORT_INTERVAL,
        }
    }
}

/// Names a caller apart from any policy: by its account, or else by its address.
fn caller_label(decision: &Decision, caller: &Caller<impl Request>) -> String {
    match decision.account {
        Some(account) => caller.account_label(account),
        None => address_label(caller.address().map(|address| Prefixes::default().group(address))),
    }
}
