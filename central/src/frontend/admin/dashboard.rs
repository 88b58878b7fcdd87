//! What the dashboard asks for at each refresh: the overview, and the figures for its charts.

use std::collections::BTreeSet;

use levee::Timestamp;
use levee::telemetry::PolicyStat;
use serde::Serialize;

use super::{HttpResponse, in_json};
use crate::frontend::service::Service;
use crate::summary::overview::Overview;
use crate::summary::{Counts, STEP, TrafficSummary};

#[derive(Serialize)]
struct Dashboard {
    /// The limiter's time in Unix milliseconds, since the browser's clock may be wrong.
    now: u64,
    overview: Overview,
    /// One for each of the overview's policies, in their order.
    charts: Vec<Chart>,
    /// The names of the file's policies for which no requests were reported.
    uncharted: BTreeSet<String>,
}

/// One policy's requests in each bar of its chart, oldest first.
#[derive(Serialize)]
struct Chart {
    /// When the first bar begins, in Unix milliseconds.
    start: u64,
    /// The width of a bar, in milliseconds.
    step: u64,
    allowed: Vec<u64>,
    refused: Vec<u64>,
    shadow_refused: Vec<u64>,
    tagged: Vec<u64>,
}

impl Chart {
    /// `end` is when the last of `bars` ends.
    fn new(bars: &[Counts], end: Timestamp) -> Chart {
        let layer = |stat: PolicyStat| bars.iter().map(|counts| counts[stat as usize]).collect();
        Chart {
            start: end.0 - STEP.0 * bars.len() as u64,
            step: STEP.0,
            allowed: layer(PolicyStat::Allowed),
            refused: layer(PolicyStat::Refused),
            shadow_refused: layer(PolicyStat::ShadowRefused),
            tagged: layer(PolicyStat::Tagged),
        }
    }
}

pub fn respond(service: &Service, summary: &TrafficSummary, overview: Overview) -> HttpResponse {
    let now = service.now();
    let end = TrafficSummary::history_end(now);
    let charts =
        overview.policies.iter().map(|row| Chart::new(&summary.history(row, now), end)).collect();
    let file = service.limiter().policy_file();
    let uncharted = (file.policies.iter())
        .filter(|policy| overview.policies.iter().all(|row| row.policy != policy.name))
        .map(|policy| policy.name.clone())
        .collect();
    in_json(200, &Dashboard { now: now.0, overview, charts, uncharted })
}
