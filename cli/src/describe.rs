//! Describes a policy file in plain words.

use std::collections::BTreeSet;
use std::fmt::Display;

use levee::algorithm::MAX_PERMITS;
use levee::config::CallerList;
use levee::config::Central;
use levee::config::Count;
use levee::config::{Action, OnFailure, Scope, Share};
use levee::grpc_status;
use levee::request::client_ip::ClientIp;
use levee::request::key::{ApiKeySource, Key, Part};
use levee::request::route::Pattern;
use levee::response::{OVERAGE_HEADER, TAG_HEADER};
use levee::{Algorithm, Config, Policy, Rule, Window};
use levee_central::usage::OverageLimit;

use crate::describe_adaptation::describe_adaptation;
use crate::describe_cost;
use crate::terminal::counted;

pub fn describe_policy(policy: &Policy, config: &Config) -> Vec<String> {
    let mut sentences = vec![format!("Applies to {}.", coverage(policy))];
    sentences.extend(crate::conditions::describe(policy, config));
    if policy.denies() {
        sentences.push("Denies them all with 403.".into());
        sentences.extend(describe_cost::describe_max_body(policy, config));
        sentences.extend(describe_refusals(policy));
        return sentences;
    }
    let Some(rule) = policy.rule() else {
        sentences.push("Admits them all.".into());
        return sentences;
    };
    sentences.push(allowance(policy, &rule, levee_central::usage::unit(policy)));
    if let Some(overage) = OverageLimit::of(&rule, policy) {
        sentences.push(format!(
            "Past that an account gets {overage}, and those requests have the header {OVERAGE_HEADER}."
        ));
    }
    let place = if policy.is_central() { "across all proxies" } else { "on each proxy alone" };
    sentences.push(format!("Counts {}, {place}.", subject(&policy.key, config)));
    if let Scope::Central { on_failure, is_strict } = policy.scope {
        sentences.push(describe_central(policy, on_failure, is_strict));
    }
    if policy.counts_messages() {
        sentences.push("Over the limit it closes the socket with the code 1008.".into());
    }
    sentences.extend(describe_cost::describe(policy, config));
    sentences.extend(describe_cost::describe_max_body(policy, config));
    sentences.extend(describe_adaptation(policy, config));
    sentences.extend(describe_consequences(policy, config));
    sentences.extend(describe_refusals(policy));
    sentences
}

/// Says whether the policy's refusals are carried out, and what clients are told.
fn describe_refusals(policy: &Policy) -> Vec<String> {
    let mut sentences = Vec::new();
    match policy.enforced {
        Share::ALL => {}
        Share::NONE => sentences.push("In shadow: it reports refusals and makes none.".into()),
        Share(share) => sentences.push(format!(
            "Enforced for {}% of keys, and in shadow for the rest.",
            f64::from(share) / 100.0
        )),
    }
    if let Some(body) = &policy.response {
        sentences.push(format!("Refuses with a body of its own, as {}.", body.content_type));
    }
    if policy.advertise {
        sentences.push("Sends rate-limit headers on admitted requests too.".into());
    }
    sentences
}

/// Such as `status 4xx, or gRPC status NOT_FOUND`. `join` makes one phrase of a list.
pub fn counted_statuses(count: &Count, join: impl Fn(&[String]) -> String) -> String {
    let http: Vec<String> = count.statuses.iter().map(ToString::to_string).collect();
    let names = count.grpc_statuses.iter().map(|&code| grpc_status::NAMES[usize::from(code)]);
    let grpc: Vec<String> = names.map(String::from).collect();
    let lists = [("status", http), ("gRPC status", grpc)];
    let phrases = lists.iter().filter(|(_, list)| !list.is_empty());
    phrases.map(|(kind, list)| format!("{kind} {}", join(list))).collect::<Vec<_>>().join(", or ")
}

fn describe_consequences(policy: &Policy, config: &Config) -> impl Iterator<Item = String> {
    let count = policy.count.as_ref().map(|count| {
        let reserve =
            if count.reserves { ", and requests until they have their answer" } else { "" };
        format!(
            "Counts only answers with {}{reserve}.",
            counted_statuses(count, |names| listed(names, "or"))
        )
    });
    let is_tag = policy.action == Action::Tag;
    let tag = is_tag
        .then(|| format!("Over the limit it forwards all the same, with the header {TAG_HEADER}."));
    let penalty = policy.penalty.as_ref().map(|penalty| {
        let blocks: Vec<String> = penalty.blocks.iter().map(ToString::to_string).collect();
        format!(
            "{} a client that goes over for {}, and forgets that after a quiet {}.",
            if is_tag { "Keeps tagging" } else { "Blocks" },
            blocks.join(", then "),
            penalty.longest()
        )
    });
    let closes = policy.blocks_whole_addresses().then(|| match config.closing_policies().next() {
        Some(_) => "The connection filter closes a blocked peer's new connections.".into(),
        None => "No connection is closed for it, since a peer may be a load balancer or an exempt caller.".into(),
    });
    [count, tag, penalty, closes].into_iter().flatten()
}

fn describe_central(policy: &Policy, on_failure: OnFailure, is_strict: bool) -> String {
    if let Some(interval) = policy.sync_every {
        return format!(
            "Each proxy decides at once from the last known usage, and tells the limiter every {interval}."
        );
    }
    let failure = match on_failure {
        OnFailure::Local => "each proxy enforces it alone",
        OnFailure::Open => "it admits all",
        OnFailure::Closed if policy.counts_messages() => "it closes the socket",
        OnFailure::Closed => "it answers 503",
    };
    format!(
        "{}Without the limiter, {failure}.",
        if is_strict { "Asks the limiter every time. " } else { "" }
    )
}

fn coverage(policy: &Policy) -> String {
    let paths = |routes: &[Pattern]| listed(routes.iter().map(|route| &route.text), "or");
    let mut text = match policy.methods.is_empty() {
        _ if policy.counts_messages() => "the messages that clients send on WebSockets".into(),
        true => "all requests".into(),
        false => format!("{} requests", listed(&policy.methods, "and")),
    };
    if !policy.routes.is_empty() {
        text += &format!(" for {}", paths(&policy.routes));
    }
    if !policy.hosts.is_empty() {
        text += &format!(" on {}", listed(&policy.hosts, "or"));
    }
    if let tiers @ [_, ..] = policy.tiers.named() {
        text += &format!(" from the tier {}", listed(tiers.iter().map(|(_, name)| name), "or"));
    }
    if !policy.except_routes.is_empty() {
        text += &format!(", except those for {}", paths(&policy.except_routes));
    }
    text
}

fn allowance(policy: &Policy, rule: &Rule, unit: &str) -> String {
    let Rule { limit, window, .. } = rule;
    if policy.is_adaptive() {
        let ceiling = if *limit < MAX_PERMITS { format!(", up to {limit}") } else { String::new() };
        return format!(
            "Admits as many requests in flight as the origin can take{ceiling}, and sheds the rest with 503 (adaptive)."
        );
    }
    let time_zone = policy.time_zone.as_deref();
    let words = match (rule.algorithm, window) {
        _ if rule.ceiling() == 0 => return "Refuses them all.".into(),
        (_, Window::Month) => format!("in each calendar month, {}", time_zone.unwrap_or("UTC")),
        (_, Window::BillingMonth) => {
            format!("in each month from the account's billing day, {}", time_zone.unwrap_or("UTC"))
        }
        _ if let Some(zone) = time_zone => format!("in each {window}, from midnight in {zone}"),
        (Algorithm::FixedWindow, _) => format!("in each {window}, aligned to the clock"),
        (Algorithm::SlidingCounter, _) => format!("per sliding {window}"),
        (Algorithm::SlidingLog, _) => format!("in any {window}"),
        (Algorithm::Concurrency, _) => {
            format!("in flight, and frees a dead proxy's within {window}")
        }
        (Algorithm::LeakyBucket, _) if rule.burst == 0 => {
            format!("per {window} at an even pace, and lets none wait")
        }
        (Algorithm::LeakyBucket, _) => {
            format!(
                "per {window} at an even pace, and lets {} wait up to {}",
                rule.burst,
                rule.longest_wait()
            )
        }
        (Algorithm::TokenBucket, _) => {
            format!("per {window}, and up to {} at once", policy.amount(rule.capacity()))
        }
    };
    let amount = if policy.counts_money() {
        format!("calls worth {} in the prices' currency", policy.amount(*limit))
    } else {
        counted(*limit, unit)
    };
    format!("Admits {amount} {words} ({}).", rule.algorithm.name())
}

pub fn subject(key: &Key, config: &Config) -> String {
    let address = match key.prefixes.ipv4 {
        32 => format!("address (IPv6 by /{})", key.prefixes.ipv6),
        bits => format!("network (IPv4 by /{bits}, IPv6 by /{})", key.prefixes.ipv6),
    };
    let parts = key.parts.iter().map(|part| match part {
        Part::Ip | Part::Global => address.clone(),
        Part::ApiKey => listed(config.api_key.iter().map(api_key_source), "or"),
        Part::Header(name) => format!("value of the header {name}"),
        Part::Query(name) => format!("value of the query parameter {name}"),
        Part::Cookie(name) => format!("value of the cookie {name}"),
        Part::Claim(name) => format!("value of the JWT claim {name}"),
        Part::Account => "account".into(),
        Part::Connection => "WebSocket".into(),
        Part::ClientCert => "client certificate".into(),
        Part::Body(name) => format!("value of the body's field {}", name.as_str()),
        Part::Path => "path".into(),
        Part::PathSegment(name) => format!("value of {{{name}}} in the path"),
    });
    let parts = listed(parts, "and");
    let case = if key.ignores_case {
        " in any letter case"
    } else if !key.parts.iter().any(|part| key.ignores_case_of(part)) {
        ""
    } else if key.parts.len() == 1 {
        " in any letter case"
    } else {
        ", a body's field in any letter case"
    };
    match key.parts[..] {
        [Part::Global] => "everybody together".into(),
        [Part::Account] => "each account, and callers without one by address".into(),
        _ if key
            .parts
            .iter()
            .all(|part| matches!(part, Part::Ip | Part::Connection) || part.is_in_path()) =>
        {
            format!("each {parts}{case}")
        }
        _ => format!("each {parts}{case}, with the address in place of what a request lacks"),
    }
}

fn api_key_source(source: &ApiKeySource) -> String {
    match source {
        ApiKeySource::Header(name) => format!("API key in the header {name}"),
        ApiKeySource::Query(name) => format!("API key in the query parameter {name}"),
        ApiKeySource::Bearer => "bearer token".into(),
        ApiKeySource::Basic => "API key in Basic credentials".into(),
    }
}

pub fn describe_callers(config: &Config) -> Vec<String> {
    let mut sentences = vec![match &config.client_ip {
        ClientIp::Peer => "The client's address is the connection's peer.".into(),
        ClientIp::TrustHost => "The client's address is the one that the proxy works out.".into(),
        ClientIp::Forwarded { proxies, header } => format!(
            "The client's address comes from {header} when the peer is in {}.",
            listed(proxies.as_slice(), "or")
        ),
    }];
    for (list, fate) in [(&config.exempt, "Never limited"), (&config.deny, "Denied with 403")] {
        let members = members(list);
        if !members.is_empty() {
            sentences.push(format!("{fate}: {}.", listed(members, "and")));
        }
    }
    sentences.extend(describe_connections(config));
    sentences.extend(describe_plans(config));
    sentences.push(format!("Each proxy holds up to {} counters.", config.slots));
    sentences
}

pub fn describe_connections(config: &Config) -> Option<String> {
    let rate =
        config.connections.rate.map(|rule| format!("open {} per {}", rule.limit, rule.window));
    let concurrent = config.connections.concurrent.map(|rule| format!("keep {} open", rule.limit));
    let limits: Vec<String> = rate.into_iter().chain(concurrent).collect();
    let mode = if config.is_shadow { ", in shadow" } else { "" };
    (!limits.is_empty()).then(|| {
        format!(
            "Connections{mode}: each address (IPv6 by /64) may {}, on each proxy.",
            listed(limits, "and")
        )
    })
}

fn describe_plans(config: &Config) -> impl Iterator<Item = String> {
    let plans = &config.plans;
    let source = match &plans.identity {
        Some(claims) => Some(format!("A caller's account is the JWT claim {}.", claims.account)),
        None => config
            .needs_key_directory()
            .then(|| "A caller's account and tier come from the key directory (--keys).".into()),
    };
    let claimed_terms = plans.identity.iter().flat_map(|claims| {
        let day = claims
            .billing_day
            .iter()
            .map(|claim| format!(" Its billing day is the claim {claim}."));
        day.chain(
            claims.limits.iter().map(|claim| format!(" Its own limits are in the claim {claim}.")),
        )
    });
    let source = source.map(|source| source + &claimed_terms.collect::<String>());
    let anonymous = plans.anonymous_tier.and_then(|tier| plans.tiers.get(&tier));
    let anonymous = anonymous.map(|tier| {
        format!("Callers with no account, or a tier that no policy names, get the tier {tier}.")
    });
    let overrides = (!plans.overrides.is_empty())
        .then(|| format!("Accounts with limits of their own: {}.", plans.overrides.len()));
    let Central { cluster, timeout, speaks_rls, domain, .. } = &config.central;
    let limiter = config.needs_limiter().then(|| {
        let server = match speaks_rls {
            true => format!("a rate-limit server, whose own limits for the domain {domain} count,"),
            false => "`levee serve`".into(),
        };
        format!("Proxies ask {server} through the cluster {cluster}, and wait up to {timeout}.")
    });
    let reports = (config.has_limiter() && !config.needs_limiter()).then(|| {
        format!("Proxies report their traffic to `levee serve` through the cluster {cluster}.")
    });
    let usage = config
        .usage_path
        .as_ref()
        .map(|path| format!("Callers can read their own usage at {path}."));
    let log = config
        .logs_refusals
        .then(|| "Refusals are logged, up to 10 a second on each worker.".into());
    [source, anonymous, overrides, limiter, reports, usage, log].into_iter().flatten()
}

fn members(list: &CallerList) -> Vec<String> {
    let identities = list.spiffe_ids.iter().map(|id| id.escape_ascii().to_string());
    let accounts =
        list.accounts.values().map(|name| format!("the account {}", name.escape_debug()));
    let identities: BTreeSet<String> = identities.chain(accounts).collect();
    list.networks.as_slice().iter().map(ToString::to_string).chain(identities).collect()
}

/// Joins items as "a, b and c". A long list is cut short after eight.
pub fn listed(items: impl IntoIterator<Item = impl Display>, conjunction: &str) -> String {
    const MOST: usize = 8;
    let mut items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.len() > MOST + 1 {
        let more = items.split_off(MOST).len();
        items.push(format!("{more} more"));
    }
    match items.split_last() {
        Some((last, rest)) if !rest.is_empty() => {
            format!("{} {conjunction} {last}", rest.join(", "))
        }
        _ => items.concat(),
    }
}
