//! Proposes a limit for each policy, and explains how it was chosen.

use std::collections::HashSet;

use levee::request::address::Prefixes;
use levee::request::key::Part;
use levee::{Config, Policy, Rule, Units};
use serde_json::{Value, json};

use super::routes::is_login;
use super::threshold;
use crate::logs::{self, Traffic};
use crate::peaks::Peak;
use crate::policy_json;
use crate::report::Reason;
use crate::terminal::counted;

const OUTLIERS_SHOWN: usize = 5;
/// The addresses in a network share its limit, so that limit leaves room for this many addresses at
/// their own.
const BUSY_ADDRESSES_IN_A_NETWORK: Units = 4;

/// Who wrote the policies that are being tuned.
#[derive(Clone, Copy, PartialEq)]
pub enum Author {
    User,
    Tune,
}

/// Returns the policies to propose when the user gave none. Their limits are starting values, which are
/// kept only if the log has no ordinary client to measure.
pub fn new_policies(routes: Vec<String>) -> Value {
    let mut policies = vec![
        json!({"name": "flood", "limit": 100, "window": "10s"}),
        json!({"name": "sustained", "limit": 1_000, "window": "10m"}),
    ];
    let mut names = HashSet::new();
    for route in routes {
        let words = route.trim_end_matches(".*").replace('/', "-");
        let stem: String = format!("post{words}").chars().take(60).collect();
        let mut name = stem.clone();
        if !names.insert(stem) {
            name += &format!("-{}", policies.len());
        }
        policies.push(json!({"name": name, "route": route, "methods": ["POST"], "limit": 10, "window": "10m"}));
    }
    policies.push(json!({"name": "network", "ipv4_prefix": 24, "ipv6_prefix": 48, "limit": 400, "window": "10s"}));
    policies.into()
}

pub struct Tuner<'a> {
    pub draft: &'a Config,
    pub author: Author,
    pub traffic: &'a Traffic,
    /// The share of ordinary clients that a limit may affect.
    pub touch: f64,
    pub headroom: f64,
}

pub struct Outcome {
    /// There is one reason for each policy that is still in the file.
    pub reasons: Vec<Reason>,
    /// A sentence for each policy that was taken out.
    pub withdrawn: Vec<String>,
}

impl Tuner<'_> {
    /// Sets each measured policy's limit in `file`, and puts it in shadow. A policy that is taken
    /// out of the file is taken out of `peaks` too.
    pub fn tune(&self, file: &mut Value, peaks: &mut Vec<Vec<Peak>>) -> Outcome {
        // A client that is an outlier under one policy is set aside under all, because a slow scraper is
        // not an ordinary client in the short window either.
        let suspects: HashSet<String> = (self.draft.policies.iter().zip(&*peaks))
            .flat_map(|(policy, peaks)| &peaks[..threshold::outliers(peaks, policy)])
            .map(|peak| peak.client.clone())
            .collect();
        let is_all_in_shadow = file["mode"] == "shadow";
        let mut outcome = Outcome { reasons: Vec::new(), withdrawn: Vec::new() };
        let all_peaks = std::mem::take(peaks);
        let is_suspect = |peak: &&Peak| suspects.contains(&peak.client);
        let (left_out, ordinary): (Vec<Vec<&Peak>>, Vec<Vec<&Peak>>) =
            all_peaks.iter().map(|clients| clients.iter().partition(is_suspect)).unzip();
        let (mut entries, mut kept) = (Vec::new(), HashSet::new());
        let drafts = policy_json::policies(file).iter().cloned().zip(&self.draft.policies);
        for (index, (mut entry, policy)) in drafts.enumerate() {
            let floor = self.floor(policy, &ordinary);
            let mut reason = match self.measured(policy, &ordinary[index], floor) {
                Some((limit, reason)) => {
                    entry["limit"] = limit.into();
                    if !is_all_in_shadow {
                        entry["mode"] = "shadow".into();
                    }
                    reason
                }
                None if self.is_a_guess(policy) => {
                    outcome.withdrawn.push(format!(
                        "No limit is proposed for POST {}, because the log shows no ordinary client of it to measure.",
                        policy.routes[0].text
                    ));
                    continue;
                }
                None => self.unmeasured(policy, &all_peaks[index]),
            };
            reason.cautions.extend(self.left_out(&left_out[index]));
            outcome.reasons.push(reason);
            entries.push(entry);
            kept.insert(index);
        }
        let numbered = all_peaks.into_iter().enumerate();
        peaks.extend(
            numbered.filter_map(|(index, clients)| kept.contains(&index).then_some(clients)),
        );
        file["policies"] = entries.into();
        outcome
    }

    /// Whether `tune` proposed this policy for a route that is not a login. No starting limit is safe
    /// for such a route.
    fn is_a_guess(&self, policy: &Policy) -> bool {
        self.author == Author::Tune && policy.routes.iter().any(|route| !is_login(&route.text))
    }

    /// Returns the lowest limit that a policy may get, and the reason. `ordinary` has each policy's peaks.
    fn floor(&self, policy: &Policy, ordinary: &[Vec<&Peak>]) -> (Units, String) {
        let window = |policy: &Policy| policy.rule().map(|rule| rule.window);
        let is_same_by_address = |(other, _): &(&Policy, _)| {
            counts_networks(policy)
                && other.key.parts == [Part::Ip]
                && !counts_networks(other)
                && other.routes == policy.routes
                && window(other) == window(policy)
        };
        let others = self.draft.policies.iter().zip(ordinary);
        let per_address = others.filter(is_same_by_address).find_map(|(other, peaks)| {
            match self.measured(other, peaks, self.floor(other, ordinary)) {
                Some((limit, _)) => Some((&other.name, limit)),
                None if self.is_a_guess(other) => None,
                None => Some((&other.name, other.rule()?.limit)),
            }
        });
        match per_address {
            Some((name, limit)) => (
                limit.saturating_mul(BUSY_ADDRESSES_IN_A_NETWORK),
                format!(
                    "{BUSY_ADDRESSES_IN_A_NETWORK} times that of {name}, since neighbours share it"
                ),
            ),
            None => {
                (policy.cost.all().max().unwrap_or(1), "the cost of the dearest request".into())
            }
        }
    }

    fn measured(
        &self,
        policy: &Policy,
        ordinary: &[&Peak],
        (floor, floor_basis): (Units, String),
    ) -> Option<(Units, Reason)> {
        if policy.key.parts == [Part::Global] {
            return None;
        }
        let Rule { window, algorithm, .. } = policy.rule()?;
        let peak = threshold::peak_to_spare(ordinary, self.touch)?;
        let (limit, basis) = match threshold::limit(peak, self.headroom).min(algorithm.max_units())
        {
            limit if limit < floor => (floor, floor_basis),
            limit => (limit, format!("{} times a peak of {peak}, rounded up", self.headroom)),
        };
        let noun = if counts_networks(policy) { "ordinary network" } else { "ordinary client" };
        let (median, most) = (ordinary[ordinary.len() / 2].units, ordinary[0].units);
        let text = format!(
            "{}: {limit} per {window}, which is {basis}. Among {}, the median peak is {median} and the highest {most}.",
            policy.name,
            counted(ordinary.len() as u64, noun)
        );
        let mut cautions = Vec::new();
        if ordinary.len() < threshold::FEW_CLIENTS {
            cautions.push("That is too few clients to trust; check this limit yourself.".into());
        }
        Some((limit, Reason { text, cautions }))
    }

    fn unmeasured(&self, policy: &Policy, clients: &[Peak]) -> Reason {
        let cause = if let Some(what) = logs::gap(policy, self.draft, self.traffic) {
            format!("the log lacks {what}")
        } else if policy.denies() {
            "it denies all that it matches".into()
        } else if policy.needs_caller {
            "it is part of a plan".into()
        } else if policy.reads_body() {
            "it reads the body, which only a replay does".into()
        } else if policy.distinct.is_some() || policy.reputation.is_some() {
            "it depends on what a client has sent before, which only a replay follows".into()
        } else if policy.key.parts == [Part::Global] {
            "its one counter holds the attackers' requests too".into()
        } else if policy.settlement != levee::config::Settlement::AtOnce {
            "it is a queue, or depends on the origin's responses".into()
        } else if policy.rule().is_none_or(|rule| rule.limit == 0) {
            "it admits everything or nothing".into()
        } else if clients.is_empty() {
            "it counts no request in the log".into()
        } else {
            "each of its clients is too busy to be taken for ordinary".into()
        };
        let text = match (self.author, policy.rule()) {
            (Author::Tune, Some(rule)) => format!(
                "{}: {} per {}, which is a starting value and not measured, because {cause}.",
                policy.name, rule.limit, rule.window
            ),
            _ => format!("{} is kept as it is, because {cause}.", policy.name),
        };
        Reason { text, cautions: Vec::new() }
    }

    fn left_out(&self, clients: &[&Peak]) -> Option<String> {
        if clients.is_empty() {
            return None;
        }
        let shown: Vec<String> = clients
            .iter()
            .take(OUTLIERS_SHOWN)
            .map(|peak| format!("{} ({})", self.traffic.name(&peak.client), peak.units))
            .collect();
        Some(format!(
            "Left out {} too busy to be ordinary, here or under another policy; exempt any that is yours: {}",
            counted(clients.len() as u64, "client"),
            shown.join(", ")
        ))
    }
}

fn counts_networks(policy: &Policy) -> bool {
    policy.key.parts == [Part::Ip] && policy.key.prefixes.ipv4 < Prefixes::default().ipv4
}
