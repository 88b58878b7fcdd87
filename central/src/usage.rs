//! How one account or address stands under each limit that applies to it.

use std::net::IpAddr;

use jiff::Timestamp;
use levee::account::{Access, Account, AccountId, TierId};
use levee::key::Part;
use levee::policy::{Action, Share};
use levee::report::UsageQuestion;
use levee::wire::{Claim, Credential, Decision, Failure, Item, Payer, Purpose, Ruling};
use levee::{Policy, Time, Units};
use serde::{Deserialize, Serialize};

use crate::Rules;
use crate::markup::escaped;

#[derive(Clone, Copy)]
pub enum Who {
    /// Without a tier, the limits of every tier are looked at.
    Account(AccountId, Option<TierId>),
    Address(IpAddr),
    /// It may see only the counters that are its alone.
    Caller(UsageQuestion),
}

/// A question that waits for its items' decisions.
pub struct Survey {
    pub rules: Rules,
    pub items: Vec<Item>,
    who: Who,
}

#[derive(Serialize, Deserialize)]
pub struct Statement {
    pub tier: Option<String>,
    /// `limited`, `exempt` or `denied`.
    pub access: String,
    pub limits: Vec<Line>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Line {
    pub policy: String,
    pub tier: String,
    pub routes: Vec<String>,
    /// `None` is unlimited.
    pub limit: Option<Units>,
    pub burst: Units,
    /// `None` for requests in flight.
    pub window: Option<String>,
    pub used: Option<Units>,
    pub remaining: Option<Units>,
    pub reset_seconds: Option<u64>,
    pub resets_at: Option<String>,
    pub blocked_seconds: Option<u64>,
    /// Why there are no figures, or that it is a shadow.
    pub note: Option<String>,
}

impl Survey {
    /// `purpose` is `Look`, or `Reset` for an account.
    pub(crate) fn new(rules: Rules, who: Who, purpose: Purpose) -> Survey {
        let of_account = |id, tier| Payer {
            credential: Credential::Account(Account { id, tier }),
            address: None,
        };
        let tiers = &rules.file.plans.tiers;
        let payers = match who {
            Who::Account(id, Some(tier)) if purpose == Purpose::Look => vec![of_account(id, tier)],
            Who::Account(id, _) if tiers.is_empty() => vec![of_account(id, TierId::of(b""))],
            Who::Account(id, _) => tiers.keys().map(|tier| of_account(id, *tier)).collect(),
            Who::Address(address) => {
                vec![Payer { credential: Credential::None, address: Some(address) }]
            }
            Who::Caller(question) => vec![question.payer],
        };
        let claim = |(index, policy): (usize, &Policy)| {
            let parts = match who {
                _ if policy.central.is_none() => None,
                _ if purpose == Purpose::Reset && policy.key.parts != [Part::Account] => None,
                Who::Caller(_) if !policy.is_callers_own() => None,
                Who::Caller(question) if policy.key.parts.contains(&Part::ApiKey) => {
                    question.key_parts.map(Some)
                }
                Who::Address(address) => policy.key.parts_at(Some(address)),
                Who::Account(..) | Who::Caller(_) => policy.key.parts_at(None),
            }?;
            Some(Claim {
                policy: index,
                parts,
                is_unverified: false,
                cost: 0,
                want: 0,
                holding: None,
            })
        };
        let claims: Vec<Claim> = rules.file.policies.iter().enumerate().filter_map(claim).collect();
        let item = |payer| Item { payer, purpose, request: 0, claims: claims.clone() };
        Survey { items: payers.into_iter().map(item).collect(), rules, who }
    }

    /// `None` if the store or the key directory did not answer.
    pub fn statement(&self, results: &[Result<Decision, Failure>], now: Time) -> Option<Statement> {
        let decisions: Vec<&Decision> =
            results.iter().map(|result| result.as_ref().ok()).collect::<Option<_>>()?;
        let (plans, identity) = (&self.rules.file.plans, decisions.first()?.identity);
        let line = |(index, policy): (usize, &Policy)| {
            let applies = |(_, decision): &(&Item, &&Decision)| {
                policy.tiers.cover(plans.tier_of(decision.identity.account))
            };
            let (item, decision) = self.items.iter().zip(&decisions).find(applies)?;
            let ruling = decision.rulings.iter().find(|ruling| ruling.standing.policy == index);
            let is_enforced = ruling.map_or(policy.enforced == Share::ALL, |ruling| {
                ruling.standing.action != Action::Shadow
            });
            let is_theirs =
                policy.is_callers_own() && is_enforced && policy.action == Action::Refuse;
            (is_theirs || !matches!(self.who, Who::Caller(_)))
                .then(|| self.line(policy, item, decision, ruling, now))
        };
        let file = &self.rules.file;
        let access = match self.who {
            Who::Address(address) if file.deny.networks.contains(address) => Access::Denied,
            Who::Address(address) if file.exempt.networks.contains(address) => Access::Exempt,
            _ => identity.access,
        };
        let policies = file.policies.iter().enumerate().filter(|_| access == Access::Limited);
        Some(Statement {
            tier: plans
                .tier_name(identity.account)
                .filter(|_| decisions.len() == 1)
                .map(String::from),
            access: format!("{access:?}").to_lowercase(),
            limits: policies.filter_map(line).collect(),
        })
    }

    /// The body of the answer to a proxy, with the status and the page for its caller.
    pub fn page(&self, results: &[Result<Decision, Failure>], now: Time) -> Vec<u8> {
        let is_html = matches!(self.who, Who::Caller(question) if question.wants_html);
        let is_stranger =
            results.iter().flatten().any(|decision| decision.identity.account.is_none());
        let failure = |status: u16, word: &str, sentence: &str| match is_html {
            true => (status, format!("{PAGE}<p>{sentence}</p>")),
            false => (status, format!(r#"{{"error": "{word}"}}"#)),
        };
        let (status, page) = match self.statement(results, now) {
            None => failure(
                503,
                "limiter_unavailable",
                "Usage cannot be read just now. Try again in a moment.",
            ),
            Some(_) if is_stranger => {
                failure(401, "invalid_key", "This page needs a valid API key.")
            }
            Some(statement) if statement.access == "denied" => {
                failure(403, "denied", "This account is denied.")
            }
            Some(statement) if is_html => (200, statement.to_html()),
            Some(statement) => (200, serde_json::to_string(&statement).unwrap_or_default()),
        };
        [levee::wire::ANSWER_MARK, &status.to_le_bytes(), page.as_bytes()].concat()
    }

    fn line(
        &self,
        policy: &Policy,
        item: &Item,
        decision: &Decision,
        ruling: Option<&Ruling>,
        now: Time,
    ) -> Line {
        let claim = ruling.and_then(|ruling| {
            item.claims.iter().find(|claim| claim.policy == ruling.standing.policy)
        });
        let placed = claim.and_then(|claim| self.rules.place(claim, item, decision.identity));
        let rule = placed.map(|placed| placed.counter.rule).or(self
            .rules
            .file
            .plans
            .rule_for(policy, decision.identity.account));
        let standing = ruling.map(|ruling| ruling.standing);
        let reset = standing.filter(|_| !policy.holds_slots()).map(|standing| standing.reset);
        let note = match standing {
            _ if policy.enforced == Share::NONE
                || standing.is_some_and(|standing| standing.action == Action::Shadow) =>
            {
                Some("in shadow".into())
            }
            None if rule.is_some() && policy.central.is_none() => {
                Some("counted on each proxy".into())
            }
            None if rule.is_some() => {
                let parts: Vec<String> = policy.key.parts.iter().map(Part::to_string).collect();
                Some(format!("counted by {}", parts.join(" and ")))
            }
            _ => None,
        };
        Line {
            policy: policy.name.clone(),
            tier: policy.tiers.label(),
            routes: policy.routes.iter().map(|route| route.text.clone()).collect(),
            limit: rule.map(|rule| rule.limit),
            burst: rule.map_or(0, |rule| rule.burst),
            window: rule.filter(|rule| !rule.holds_slots()).map(|rule| rule.window.to_string()),
            used: rule
                .zip(standing)
                .map(|(rule, standing)| rule.capacity().saturating_sub(standing.remaining)),
            remaining: standing.map(|standing| standing.remaining),
            reset_seconds: reset.map(|reset| reset.whole_seconds()),
            resets_at: reset
                .and_then(|reset| {
                    Timestamp::from_second((now + reset - Time(0)).whole_seconds().cast_signed())
                        .ok()
                })
                .map(|time| time.to_string()),
            blocked_seconds: ruling
                .and_then(|ruling| ruling.record?.0.blocked_for)
                .map(|left| left.whole_seconds()),
            note,
        }
    }
}

const PAGE: &str = r#"<!doctype html><html lang="en"><meta charset="utf-8"><title>Your usage</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width"><style>body { font: 16px/1.5 system-ui, sans-serif; margin: 2rem }
td, th { text-align: left; padding: .2rem 1.5rem .2rem 0 }</style><h1>Your usage</h1>"#;

impl Statement {
    pub const COLUMNS: [&str; 7] =
        ["Policy", "Routes", "Limit", "Used", "Left", "Resets (UTC)", "Note"];

    /// Under [`COLUMNS`](Statement::COLUMNS).
    pub fn rows(&self) -> impl Iterator<Item = [String; 7]> {
        let figure = |units: Option<Units>| units.map_or("-".into(), |units| units.to_string());
        self.limits.iter().map(move |line| {
            let blocked = line.blocked_seconds.map(|seconds| format!("blocked for {seconds} s"));
            let tier =
                (self.tier.is_none() && !line.tier.is_empty()).then(|| format!("on {}", line.tier));
            [
                line.policy.clone(),
                if line.routes.is_empty() { "all".into() } else { line.routes.join(" ") },
                allowance(line.limit, line.burst, line.window.as_deref()),
                figure(line.used),
                figure(line.remaining),
                line.resets_at.as_deref().unwrap_or("-").replace('T', " ").replace('Z', ""),
                [blocked, tier, line.note.clone()]
                    .into_iter()
                    .flatten()
                    .collect::<Vec<_>>()
                    .join(", "),
            ]
        })
    }

    fn to_html(&self) -> String {
        let plan = self
            .tier
            .as_ref()
            .map(|tier| format!("<p>Plan: {}</p>", escaped(tier)))
            .unwrap_or_default();
        let table = crate::markup::table(Statement::COLUMNS, self.rows());
        format!("{PAGE}{plan}{}", if table.is_empty() { "<p>No limits apply.</p>" } else { &table })
    }
}

/// A limit in a few words. Without a window it is for requests in flight.
pub fn allowance(limit: Option<Units>, burst: Units, window: Option<&str>) -> String {
    match (limit, window) {
        (None, _) => "unlimited".into(),
        (Some(limit), None) => format!("{limit} at a time"),
        (Some(limit), Some(window)) if burst == 0 => format!("{limit} per {window}"),
        (Some(limit), Some(window)) => format!("{limit} per {window}, burst {burst}"),
    }
}
