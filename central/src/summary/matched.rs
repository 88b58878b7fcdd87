//! Tells how many recent requests a live rule would have matched.

use ipnet::IpNet;
use levee::Timestamp;
use levee::account::AccountId;
use levee::request::letter_case::push_folded;
use levee::request::route::condition_path;
use levee::request::wildcard::Wildcard;
use levee::wire::live::Target;
use levee::wire::report::{Dimension, Kind, MASK, Selection};
use serde::{Deserialize, Serialize};

use super::breakdown::Slot;
use super::shares::{PATH_PART, USER_AGENT_PART};
use super::{TrafficSummary, network_in};

/// An answer is given only if the requests that may or may not match are at most this part of those that do.
const DOUBT_PARTS: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Matched {
    pub requests: u64,
    /// All the requests that were looked at.
    pub of: u64,
    /// The time that they cover, up to now.
    pub seconds: u64,
    pub is_exact: bool,
}

/// Whether the requests that are listed under one name match a rule.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    None,
    Unknown,
    All,
    /// All do, and no request under any other name can.
    AllAndOnly,
}

impl TrafficSummary {
    /// `None` where the summary cannot tell, as for a header that is not sampled, conditions on several
    /// parts, or a target that may hide among the names that were too rare to keep.
    pub fn matched(&self, target: &Target, now: Timestamp) -> Option<Matched> {
        let lately = self.detail.breakdown.lately();
        let seconds = (now - self.counted_since(now)).whole_seconds().max(1);
        let count = |dimension, judge: &dyn Fn(&str) -> Verdict| {
            count_matching(&lately, dimension, judge, seconds)
        };
        match target {
            Target::Network(network) => {
                let judge = |name: &str| judge_network(*network, name);
                count(Dimension::Network, &judge).or_else(|| count(Dimension::Address, &judge))
            }
            Target::Account(account) => self.matched_account(*account, &lately, seconds),
            Target::When(entries) => {
                let (part, _) = entries.first()?;
                if entries.iter().any(|(other, _)| !other.eq_ignore_ascii_case(part)) {
                    return None;
                }
                let dimension = match &*part.to_ascii_lowercase() {
                    USER_AGENT_PART => Dimension::UserAgent,
                    PATH_PART => Dimension::Path,
                    _ => return None,
                };
                let patterns = entries.iter().map(|(_, value)| Pattern::new(dimension, value));
                let patterns: Vec<Pattern> = patterns.collect::<Option<_>>()?;
                count(dimension, &|name| {
                    let name = folded(name.as_bytes());
                    let verdicts = patterns.iter().map(|pattern| pattern.judge(&name));
                    let best = verdicts.max().unwrap_or(Verdict::None);
                    if entries.len() > 1 { best.min(Verdict::All) } else { best }
                })
            }
        }
    }

    /// The share of the recent requests whose address was not verified, in percent.
    pub fn unverified_percent(&self) -> u64 {
        let lately = self.detail.breakdown.lately();
        let label = levee::request::key::address_label(None);
        let judge = |name: &str| if name == label { Verdict::AllAndOnly } else { Verdict::None };
        let matched = count_matching(&lately, Dimension::Network, &judge, 1);
        matched.map_or(0, |matched| matched.requests.saturating_mul(100) / matched.of.max(1))
    }

    /// A proxy looks up a key only where a policy needs the account, so the count is never known to be whole.
    fn matched_account(&self, account: AccountId, lately: &Slot, seconds: u64) -> Option<Matched> {
        let busy = self.top_clients.iter().filter(|((_, kind), _)| *kind == Kind::Busy);
        let requests = (busy.flat_map(|(_, top)| &top.clients))
            .filter(|(client, _)| client.account == Some(account))
            .fold(0, |sum: u64, (_, requests)| sum.saturating_add(requests.count));
        let of = lately.requests().max(requests);
        (requests > 0 && lately.undescribed == 0).then_some(Matched {
            requests,
            of,
            seconds,
            is_exact: false,
        })
    }
}

fn count_matching(
    lately: &Slot,
    dimension: Dimension,
    judge: &dyn Fn(&str) -> Verdict,
    seconds: u64,
) -> Option<Matched> {
    let list = lately.list(dimension, Selection::All)?;
    let (mut matching, mut others, mut is_only_name) = (0_u64, 0_u64, false);
    for (name, count) in &list.rows {
        let verdict = judge(name);
        is_only_name |= verdict == Verdict::AllAndOnly;
        match verdict {
            Verdict::All | Verdict::AllAndOnly => matching = matching.saturating_add(*count),
            Verdict::None => others = others.saturating_add(*count),
            Verdict::Unknown => {}
        }
    }
    let doubtful = list.requests.saturating_sub(matching.saturating_add(others));
    let is_whole =
        !list.is_estimate && lately.undescribed == 0 && list.requests == lately.requests();
    let is_exact = is_whole && (doubtful == 0 || is_only_name);
    // Samples cannot show that there was no such request.
    let is_close = matching > 0 && (is_only_name || doubtful <= matching / DOUBT_PARTS);
    (is_exact || is_close).then_some(Matched {
        requests: matching.min(list.requests),
        of: list.requests,
        seconds,
        is_exact,
    })
}

fn judge_network(target: IpNet, name: &str) -> Verdict {
    match network_in(name) {
        Some(listed) if listed == target => Verdict::AllAndOnly,
        Some(listed) if target.contains(&listed) => Verdict::All,
        Some(listed) if !listed.contains(&target) => Verdict::None,
        // The target is a part of the listed network, or the address was not verified.
        _ => Verdict::Unknown,
    }
}

/// One value of a condition, read as the proxies read it.
struct Pattern {
    folded: Vec<u8>,
    wildcard: Option<Wildcard>,
}

impl Pattern {
    /// `None` for a path that no condition can have.
    fn new(dimension: Dimension, value: &str) -> Option<Pattern> {
        let folded = match dimension {
            Dimension::Path => folded(&condition_path(value.trim()).ok()?),
            _ => folded(value.trim().as_bytes()),
        };
        Some(Pattern { wildcard: Wildcard::new(&folded), folded })
    }

    /// `name` is in lower case.
    fn judge(&self, name: &[u8]) -> Verdict {
        match &self.wildcard {
            None if self.folded == name => return Verdict::AllAndOnly,
            // Only a star can match a mask, and it would match whatever the mask hides.
            Some(wildcard) if !name.is_empty() && wildcard.matches(name) => return Verdict::All,
            _ => {}
        }
        let Some(mask) = name.iter().position(|byte| char::from(*byte) == MASK) else {
            return Verdict::None;
        };
        let shown = &name[..mask];
        let start = self.folded.split(|byte| *byte == b'*').next().unwrap_or_default();
        if start.starts_with(shown) || (self.wildcard.is_some() && shown.starts_with(start)) {
            Verdict::Unknown
        } else {
            Verdict::None
        }
    }
}

fn folded(text: &[u8]) -> Vec<u8> {
    let mut folded = Vec::new();
    push_folded(text, &mut folded);
    folded
}
