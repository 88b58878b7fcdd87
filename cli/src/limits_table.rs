//! `levee export limits`: writes a table of each plan's limits, for an API's documentation.

use std::collections::BTreeSet;

use levee::config::Action;
use levee::request::key::Part;
use levee::request::route::Pattern;
use levee::{Config, Policy};
use levee_central::usage::{allowance, counted_thing};

use crate::conditions;
use crate::describe::counted_statuses;
use crate::describe_cost;

/// Shadows, tags and policies that have ended refuse nobody, and a denial or an adaptive limit is no allowance, so they are left out.
pub fn to_markdown(config: &Config) -> String {
    let policies: Vec<&Policy> = config
        .policies
        .iter()
        .filter(|policy| policy.is_enforced() && policy.action == Action::Refuse)
        .filter(|policy| {
            !policy.denies() && !policy.is_adaptive() && !policy.has_ended(conditions::now())
        })
        .collect();
    let mut named = BTreeSet::new();
    let plans = policies
        .iter()
        .flat_map(|policy| policy.tiers.named())
        .filter(|(id, _)| named.insert(id.0));
    let of_plans = plans.flat_map(|plan| {
        let own = policies
            .iter()
            .filter(|policy| policy.tiers.named().iter().any(|(id, _)| *id == plan.0));
        own.map(|policy| row(&plan.1, policy))
    });
    let of_all = policies
        .iter()
        .filter(|policy| policy.tiers.named().is_empty())
        .map(|policy| row("All", policy));
    let rows: String = of_plans.chain(of_all).collect();
    format!("| Plan | Requests | Limit | Counted for each |\n|---|---|---|---|\n{rows}")
}

fn row(plan: &str, policy: &Policy) -> String {
    let paths =
        |routes: &[Pattern]| routes.iter().map(|route| &*route.text).collect::<Vec<_>>().join(", ");
    let phrase = |before: &str, list: String| (!list.is_empty()).then(|| format!("{before}{list}"));
    let requests = [
        policy.counts_messages().then(|| "WebSocket messages:".into()),
        phrase("", policy.methods.join(", ")),
        phrase("", paths(&policy.routes))
            .or_else(|| policy.methods.is_empty().then(|| "All".into())),
        phrase("on ", policy.hosts.join(", ")),
        phrase("except ", paths(&policy.except_routes)),
        // The table is for publishing, and the conditions would tell a scraper what to change.
        policy.when.as_ref().map(|_| "that meet certain conditions".into()),
        policy.unless.as_ref().map(|_| "with some exceptions".into()),
        policy.until.map(|until| format!("until {}", conditions::moment(until))),
    ];
    let prices =
        policy.cost.routes.iter().map(|(route, cost)| format!("{} costs {cost}", route.text));
    let statuses =
        policy.count.as_ref().map(|count| counted_statuses(count, |names| names.join(", ")));
    let each = counted_thing(policy);
    let zone = policy.time_zone.as_ref().filter(|_| policy.rule().is_some());
    let limit = [allowance(policy)]
        .into_iter()
        .chain(zone.map(|zone| format!("renews at midnight in {zone}")))
        .chain(describe_cost::published(policy).or_else(|| {
            (policy.cost.default != 1).then(|| format!("a {each} costs {}", policy.cost.default))
        }))
        .chain(
            policy
                .distinct
                .iter()
                .flat_map(|value| &value.parts)
                .map(|part| format!("counts each different {part} once")),
        )
        .chain(
            policy
                .reputation
                .map(|reputation| format!("grows with steady use, up to {}", reputation.max_limit)),
        )
        .chain(prices)
        .chain(
            policy.cost.response_header.as_ref().map(|_| "the cost depends on the answer".into()),
        )
        .chain(phrase("counts answers with ", statuses.unwrap_or_default()));
    let counted = policy.key.parts.iter().map(|part| match part {
        Part::Ip if policy.key.prefixes.ipv4 < 32 => "network".into(),
        Part::Ip => "address".into(),
        Part::ApiKey => "API key".into(),
        Part::Connection => "WebSocket".into(),
        Part::Global => "shared by all".into(),
        part => part.to_string(),
    });
    let cells = [
        plan.into(),
        requests.into_iter().flatten().collect::<Vec<_>>().join(" "),
        limit.collect::<Vec<_>>().join("; "),
        counted.collect::<Vec<String>>().join(" and "),
    ];
    format!("| {} |\n", cells.map(|cell| escaped(&cell)).join(" | "))
}

fn escaped(text: &str) -> String {
    let characters = text.chars().filter(|character| !character.is_control());
    characters
        .flat_map(|character| {
            r"\`*_[]<>|~&$".contains(character).then_some('\\').into_iter().chain([character])
        })
        .collect()
}
