//! Renders a usage statement as an HTML page, as JSON or as the rows of a table.

use levee::config::BodyCost;
use levee::request::body::llm::Measure;
use levee::wire::{Credential, Failure, ItemResult};
use levee::{Policy, Timestamp};

use super::{OverageLimit, Statement, UsageQuery, Who, html};
use crate::Figure;

impl UsageQuery {
    /// The response's body for a proxy. It holds the status and the page that the proxy sends to
    /// its caller.
    pub fn page(&self, results: &[Result<ItemResult, Failure>], now: Timestamp) -> Vec<u8> {
        let is_html = matches!(self.who, Who::Caller(question) if question.wants_html);
        let is_unauthenticated =
            results.iter().flatten().any(|item_result| item_result.identity.account.is_none());
        let config = &*self.rules.file;
        let failure = |status: u16, word: &str, sentence: &str| {
            if is_html {
                (status, html::document(config, None, sentence))
            } else {
                (status, format!(r#"{{"error": "{word}"}}"#))
            }
        };
        let (status, page) = match self.statement(results, now) {
            None => failure(
                503,
                "limiter_unavailable",
                "Usage cannot be read just now. Try again in a moment.",
            ),
            Some(_) if is_unauthenticated => {
                failure(401, "invalid_key", self.request_for_credential())
            }
            Some(statement) if statement.access == "denied" => {
                failure(403, "denied", "This account is denied.")
            }
            Some(statement) if is_html => (200, html::document(config, Some(&statement), "")),
            Some(statement) => (200, serde_json::to_string(&statement).unwrap_or_default()),
        };
        [levee::wire::RESPONSE_MARK, &status.to_le_bytes(), page.as_bytes()].concat()
    }

    /// What a caller without an account is told.
    fn request_for_credential(&self) -> &'static str {
        if self.rules.file.plans.identity.is_some() {
            "This page needs a valid token."
        } else if self.items.iter().all(|item| item.principal.credential == Credential::None) {
            "Enter your API key to see what you have used."
        } else {
            "This page needs a valid API key."
        }
    }
}

impl Statement {
    pub const COLUMNS: [&str; 7] =
        ["Policy", "Routes", "Limit", "Used", "Left", "Resets (UTC)", "Note"];

    /// One row for each limit, with a cell for each of [`COLUMNS`](Statement::COLUMNS).
    pub fn rows(&self) -> impl Iterator<Item = [String; 7]> {
        let figure =
            |figure: Option<Figure>| figure.map_or("-".into(), |figure| figure.to_string());
        self.limits.iter().map(move |line| {
            let blocked = line.blocked_seconds.map(|seconds| format!("blocked for {seconds} s"));
            let overage = line.overage.filter(|used| !used.is_zero());
            let overage = overage.map(|used| format!("{used} in overage"));
            let tier = (self.tier.is_none() && !line.tiers.is_empty())
                .then(|| format!("on {}", line.tiers.join(", ")));
            [
                line.policy.clone(),
                if line.routes.is_empty() { "all".into() } else { line.routes.join(" ") },
                with_overage(
                    in_words(line.limit, line.burst, line.window.as_deref()),
                    line.overage_limit,
                ),
                figure(line.used),
                figure(line.remaining),
                line.resets_at.as_deref().unwrap_or("-").replace('T', " ").replace('Z', ""),
                [
                    overage,
                    blocked,
                    tier,
                    line.unit.as_ref().map(|unit| format!("in {unit}s")),
                    line.note.clone(),
                ]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(", "),
            ]
        })
    }
}

/// What the policy's limit is a number of, in the singular.
pub fn unit(policy: &Policy) -> &'static str {
    let cost = &policy.cost;
    let is_one_each = cost.response_header.is_none() && cost.all().all(|units| units == 1);
    match &cost.body {
        None if is_one_each => counted_thing(policy),
        Some(BodyCost::Items(_)) if is_one_each => "item",
        Some(BodyCost::Llm(llm)) => match llm.measure {
            Measure::Tokens => "token",
            Measure::InputTokens => "input token",
            Measure::OutputTokens => "output token",
            Measure::Money => "unit",
        },
        _ => "unit",
    }
}

pub fn counted_thing(policy: &Policy) -> &'static str {
    if policy.counts_messages() {
        "message"
    } else if policy.distinct.is_some() {
        "distinct value"
    } else {
        "request"
    }
}

/// A policy's limit in a few words.
pub fn allowance(policy: &Policy) -> String {
    if policy.is_adaptive() {
        return "as many at a time as the origin can take".into();
    }
    let (rule, figure) = (policy.rule(), |units| Figure::new(units, policy.denomination()));
    let window = rule.filter(|rule| !rule.holds_permits()).map(|rule| rule.window.to_string());
    let burst = figure(rule.map_or(0, |rule| rule.burst));
    let limit = in_words(rule.map(|rule| figure(rule.limit)), burst, window.as_deref());
    with_overage(limit, rule.and_then(|rule| OverageLimit::of(&rule, policy)))
}

fn with_overage(limit: String, overage: Option<OverageLimit>) -> String {
    match overage {
        Some(overage) => format!("{limit}, then {overage}"),
        None => limit,
    }
}

/// Without a window the limit is for requests in flight.
pub(super) fn in_words(limit: Option<Figure>, burst: Figure, window: Option<&str>) -> String {
    match (limit, window.map(|window| window.replace('_', " "))) {
        (None, _) => "unlimited".into(),
        (Some(limit), None) => format!("{limit} at a time"),
        (Some(limit), Some(window)) if burst.is_zero() => format!("{limit} per {window}"),
        (Some(limit), Some(window)) => format!("{limit} per {window}, burst {burst}"),
    }
}
