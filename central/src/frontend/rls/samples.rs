//! Adds RLS calls to the traffic summary, since their callers send no reports.

use levee::matching::Caller;
use levee::request::address::{self, Prefixes};
use levee::request::key::{account_label, address_label};
use levee::telemetry::{PolicyStat, Profile};
use levee::wire::report::{ClientSample, DENY_LIST, Dimension, Kind, Selection, TopList};
use levee::wire::rls::{POLICY, PROBE};
use levee::wire::{Failure, ItemResult};
use levee::{Decision, Outcome, Request, Timestamp};

use super::entries::Described;
use super::{Inquiry, Question};
use crate::Limiter;
use crate::backend::Backend;
use crate::summary::{Counts, TrafficSummary};

/// A request that stands for several.
pub struct Sample {
    weight: u64,
    /// It has a user agent or a path only if the call has an entry for that.
    names: Vec<(Dimension, String)>,
}

impl<B: Backend + ?Sized> Limiter<B> {
    pub(super) fn sample(&self, request: &Described, now: Timestamp) -> Option<Sample> {
        if request.value(PROBE).is_some() {
            return None;
        }
        let weight = self.rls_sampler().pick(now)?;
        let is_told = |dimension| match dimension {
            _ if request.value(POLICY).is_some() => false,
            // A call without an address is listed as unverified, since every block of an address refuses it.
            Dimension::Address | Dimension::Network => true,
            Dimension::UserAgent => request.headers("user-agent").next().is_some(),
            Dimension::Path => request.headers(":path").next().is_some(),
        };
        let profile = Profile::of(&Caller::new(request, request.config));
        let names = profile.names().filter(|(dimension, _)| is_told(*dimension));
        Some(Sample {
            weight,
            names: names.map(|(dimension, name)| (dimension, name.into())).collect(),
        })
    }

    pub fn record_rls(
        &self,
        inquiry: &Inquiry,
        results: &[Result<ItemResult, Failure>],
        now: Timestamp,
    ) {
        self.summary().record(|summary| inquiry.add_to(summary, results, now));
    }
}

impl Inquiry {
    fn add_to(
        &self,
        summary: &mut TrafficSummary,
        results: &[Result<ItemResult, Failure>],
        now: Timestamp,
    ) {
        for question in &self.questions {
            let decision = self.decision(question, results);
            let outcome = decision.as_ref().map_or(Outcome::Admitted, |decision| decision.outcome);
            if let Some(sample) = &question.sample {
                sample.add_to(summary, outcome, now);
            }
            if let Some(decision) = decision.filter(|_| outcome == Outcome::Denied) {
                self.add_denial(question, &decision, results, summary, now);
            }
            let Ok(index) = question.item else { continue };
            let Ok(item_result) = &results[index] else { continue };
            let statuses = self.rules.statuses(&self.items[index], item_result);
            let is_admitted = !statuses.clone().any(|status| status.refuses());
            for status in statuses {
                let Some(column) = PolicyStat::of(&status, is_admitted) else { continue };
                let (policy, mut counts) =
                    (&self.rules.file.policies[status.policy], Counts::default());
                if policy.denies() && status.refuses() {
                    // It has been added as a denial.
                    continue;
                }
                counts[column as usize] = 1;
                summary.add_counts((policy.name.clone(), policy.tiers.names()), counts, now);
                let kind = match column {
                    PolicyStat::Refused => Kind::Refused,
                    PolicyStat::ShadowRefused => Kind::Shadow,
                    _ => continue,
                };
                let account = item_result
                    .identity
                    .account
                    .filter(|_| policy.counts_accounts() || question.is_direct)
                    .map(|account| account.id);
                let network = || {
                    address::parse(&question.address)
                        .map(|(address, _)| policy.key.prefixes.group(address))
                };
                let sample = ClientSample {
                    kind,
                    policy: policy.name.clone(),
                    client: account.map_or_else(|| address_label(network()), account_label),
                    account,
                    requests: 1,
                    is_exact: true,
                    blocked_for: status.blocked_for,
                };
                summary.add_sample(sample, now);
            }
        }
    }

    fn add_denial(
        &self,
        question: &Question,
        decision: &Decision,
        results: &[Result<ItemResult, Failure>],
        summary: &mut TrafficSummary,
        now: Timestamp,
    ) {
        let policy =
            decision.refusal().map(|status| &*self.rules.file.policies[status.policy].name);
        let result = question.item.ok().and_then(|index| results[index].as_ref().ok());
        let account = result.and_then(|result| result.identity.account).map(|account| account.id);
        let network = address::parse(&question.address)
            .map(|(address, _)| Prefixes::default().group(address));
        let sample = ClientSample {
            kind: Kind::Refused,
            policy: policy.unwrap_or(DENY_LIST).into(),
            client: account.map_or_else(|| address_label(network), account_label),
            account,
            requests: 1,
            is_exact: true,
            blocked_for: None,
        };
        summary.add_denied(1, now);
        summary.add_refusals(&sample.policy, 1, now, now);
        summary.add_sample(sample, now);
    }
}

impl Sample {
    fn add_to(&self, summary: &mut TrafficSummary, outcome: Outcome, now: Timestamp) {
        if self.names.is_empty() {
            summary.add_undescribed(self.weight, now);
        }
        for (dimension, name) in &self.names {
            let list = |selection| TopList {
                dimension: *dimension,
                selection,
                requests: self.weight,
                rows: vec![(name.clone(), self.weight)],
                is_exact: self.weight == 1,
            };
            summary.add_list(list(Selection::All), now);
            if outcome != Outcome::Admitted && Selection::Refused.is_listed_by(*dimension) {
                summary.add_list(list(Selection::Refused), now);
            }
        }
    }
}
