//! Measures each client's peak: the most that it would have used under a policy if nothing were refused.
//!
//! The core's own matcher, keys and meters do the counting, so a peak is the smallest limit that would
//! not have refused the client. For a bucket or a sliding log, it is a sliding counter's estimate of
//! that.

use std::borrow::Cow;
use std::collections::HashMap;

use anyhow::Result;
use levee::Policy;
use levee::config::Share;
use levee::matching::Caller;
use levee::matching::Matcher;
use levee::request::client_ip::FORWARDED_FOR;
use levee::request::is_same_header;
use levee::{Algorithm, Config, Meter, Rule, Timestamp, Units, Usage};

use crate::logs::{Record, Traffic};

pub struct Peak {
    pub client: String,
    pub units: Units,
    usage: Usage,
}

/// A logged request, presented to the core as a proxy would present it.
pub struct Presented<'a> {
    record: &'a Record<'a>,
    peer: String,
}

impl<'a> Presented<'a> {
    pub fn new(record: &'a Record<'a>) -> Presented<'a> {
        Presented { record, peer: record.peer.to_string() }
    }
}

impl levee::Request for Presented<'_> {
    fn source_address(&self) -> Option<&[u8]> {
        Some(self.peer.as_bytes())
    }

    fn headers(&self, name: &str) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
        let added = match name {
            ":path" => Some(&*self.record.path),
            ":method" => Some(&*self.record.method),
            ":authority" => Some(&*self.record.host),
            FORWARDED_FOR => Some(&*self.peer),
            _ => None,
        };
        let logged = self
            .record
            .headers
            .iter()
            .filter(move |header| header.name == name)
            .map(|header| &*header.value);
        logged.chain(added).map(str::as_bytes)
    }

    fn headers_in_any_spelling(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        let respelled = self.record.headers.iter().filter(move |header| {
            header.name != name && is_same_header(header.name.as_bytes(), name)
        });
        self.headers(name).chain(respelled.map(|header| header.value.as_bytes()))
    }

    fn claim(&self, _: &str) -> Option<Cow<'_, [u8]>> {
        None
    }

    fn certificate(&self) -> Option<&[u8]> {
        None
    }
}

/// Returns the clients' peaks for each policy, the highest first. The list is empty for a queue, for a
/// policy that depends on a plan, a body or the origin's response, and for one that the log cannot test.
pub fn measure(config: &Config, traffic: &mut Traffic) -> Result<Vec<Vec<Peak>>> {
    let is_testable: Vec<bool> = (config.policies.iter())
        .map(|policy| crate::logs::gap(policy, config, traffic).is_none())
        .collect();
    let rules: Vec<Option<Rule>> = (config.policies.iter().zip(&is_testable))
        .map(|(policy, is_testable)| {
            let is_measurable = !policy.needs_caller
                && !policy.reads_body()
                && policy.distinct.is_none()
                && policy.reputation.is_none()
                && policy.settlement == levee::config::Settlement::AtOnce
                && *is_testable;
            let rule = policy.rule().filter(|rule| is_measurable && rule.limit > 0)?;
            // A bucket's level depends on the limit, which is not known yet. So a sliding counter over
            // the same window is used instead.
            let algorithm = if rule.algorithm == Algorithm::FixedWindow {
                rule.algorithm
            } else {
                Algorithm::SlidingCounter
            };
            Some(Rule { algorithm, limit: algorithm.max_units(), burst: 0, ..rule })
        })
        .collect();
    let mut clients: Vec<HashMap<Vec<u8>, Peak>> = rules.iter().map(|_| HashMap::new()).collect();
    let (mut matcher, mut matches, mut subject) =
        (Matcher::new(&config.policies), Vec::new(), Vec::new());
    traffic.for_each("Measuring clients", |_, record| {
        let request = Presented::new(&record);
        let caller = Caller::new(&request, config);
        if caller.address().is_some_and(|address| {
            config.exempt.networks.contains(address) || config.deny.networks.contains(address)
        }) {
            return Ok(());
        }
        let now = Timestamp(record.time.as_millis() as u64);
        matcher.find(&config.policies, &caller, now, &mut matches);
        let is_denial = |policy: &Policy| {
            policy.denies()
                && policy.enforced == Share::ALL
                && !policy.needs_caller
                && !policy.reads_body()
        };
        let is_denied = matches.iter().any(|matched| {
            is_denial(&config.policies[matched.policy]) && is_testable[matched.policy]
        });
        if is_denied {
            return Ok(());
        }
        for matched in &matches {
            let (Some(rule), key) = (rules[matched.policy], &config.policies[matched.policy].key)
            else {
                continue;
            };
            let _ = caller.subject(key, 0, &mut subject);
            let clients = &mut clients[matched.policy];
            let peak = match clients.get_mut(&subject) {
                Some(peak) => peak,
                None => clients.entry(subject.clone()).or_insert(Peak {
                    client: caller.label(key, None),
                    units: 0,
                    usage: Usage::default(),
                }),
            };
            let meter = Meter::read(rule, peak.usage, now).charge(matched.cost);
            (peak.usage, peak.units) =
                (meter.usage(), peak.units.max(meter.used().min(rule.limit)));
        }
        Ok(())
    })?;
    let sorted = |clients: HashMap<Vec<u8>, Peak>| {
        let mut peaks: Vec<Peak> = clients.into_values().collect();
        peaks.sort_unstable_by(|a, b| b.units.cmp(&a.units).then_with(|| a.client.cmp(&b.client)));
        peaks
    };
    Ok(clients.into_iter().map(sorted).collect())
}
