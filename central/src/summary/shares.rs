//! The overview's lists of networks, user agents and paths, with the share that each has and had.

use levee::Timestamp;
use levee::wire::report::{Dimension, MASK, Selection};
use serde::{Deserialize, Serialize};

use super::breakdown::{Breakdown, Slot};
use super::overview::RuleTarget;

pub const USER_AGENT_PART: &str = "header:user-agent";
pub const PATH_PART: &str = "path";

#[derive(Default, Serialize, Deserialize)]
pub struct ShareLists {
    pub busiest: Vec<ShareRow>,
    pub refused: Vec<ShareRow>,
}

#[derive(Serialize, Deserialize)]
pub struct ShareRow {
    /// Has `*` for text that is masked.
    pub name: String,
    pub requests: u64,
    /// Its part of the last 30 s of all requests, or of the refused ones. From 0 to 1.
    pub share: f64,
    /// `None` if there is no earlier traffic to compare with.
    pub share_before: Option<f64>,
    pub is_exact: bool,
    pub rule_target: Option<RuleTarget>,
}

/// The three stretches of time from which rows are made.
pub struct Comparison {
    pub lately: Slot,
    now: Slot,
    before: Option<(Timestamp, Slot)>,
}

impl Comparison {
    pub fn new(breakdown: &Breakdown, now: Timestamp) -> Comparison {
        Comparison {
            lately: breakdown.lately(),
            now: breakdown.now(now),
            before: breakdown.before(now),
        }
    }

    pub fn compared_with(&self) -> Option<Timestamp> {
        self.before.as_ref().map(|(start, _)| *start)
    }

    pub fn lists(&self, dimension: Dimension) -> ShareLists {
        ShareLists {
            busiest: self.rows(dimension, Selection::All),
            refused: self.rows(dimension, Selection::Refused),
        }
    }

    /// The largest share first.
    fn rows(&self, dimension: Dimension, selection: Selection) -> Vec<ShareRow> {
        let Some(lately) = self.lately.list(dimension, selection) else { return Vec::new() };
        let share = |slot: &Slot, name: &str| {
            slot.list(dimension, selection).map_or(0.0, |list| list.share_of(name))
        };
        // Earlier traffic with no refusals in it still shows that refusals are new.
        let before = (self.before.as_ref().map(|(_, slot)| slot))
            .filter(|slot| slot.list(dimension, Selection::All).is_some());
        // A name that is new may not have made the list of its minute yet.
        let mut counts = lately.rows.clone();
        for (name, count) in self.now.list(dimension, selection).iter().flat_map(|now| &now.rows) {
            let known = counts.entry(name.clone()).or_default();
            *known = (*known).max(*count);
        }
        let row = |(name, requests): (String, u64)| ShareRow {
            name: if name.is_empty() { "(none)".into() } else { name.replace(MASK, "*") },
            requests,
            share: share(&self.now, &name),
            share_before: before.map(|slot| share(slot, &name)),
            is_exact: !lately.is_estimate && self.lately.undescribed == 0,
            rule_target: rule_target(dimension, &name),
        };
        let mut rows: Vec<ShareRow> = counts.into_iter().map(row).collect();
        rows.sort_by(|a, b| b.share.total_cmp(&a.share).then(b.requests.cmp(&a.requests)));
        rows
    }
}

/// `None` unless a rule can match the requests that have this name without matching nearly all others.
fn rule_target(dimension: Dimension, name: &str) -> Option<RuleTarget> {
    let part = match dimension {
        Dimension::Address | Dimension::Network => {
            return super::network_in(name).map(|_| RuleTarget::Targets(vec![name.into()]));
        }
        Dimension::UserAgent => USER_AGENT_PART,
        Dimension::Path => PATH_PART,
    };
    // A client that sends a wildcard of its own must not get an operator to block others with it.
    let has_wildcard = name.contains('*');
    let is_all_masked = name.contains(MASK) && !name.chars().any(char::is_alphanumeric);
    if name.is_empty() || has_wildcard || is_all_masked {
        return None;
    }
    Some(RuleTarget::When(vec![format!("{part}={}", name.replace(MASK, "*"))]))
}
