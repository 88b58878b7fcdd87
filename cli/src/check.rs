//! `levee check`: a policy file in plain words.

use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use levee::client::ClientIp;
use levee::config::CallerList;
use levee::key::{ApiKeySource, Key, Part};
use levee::policy::Share;
use levee::route::Pattern;
use levee::{Algorithm, Config, Policy, Rule, Window};

use crate::policy_file::{Invalid, PolicyFile};

#[derive(clap::Args)]
pub struct Arguments {
    /// The policy file
    file: PathBuf,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let config = match PolicyFile::load(&arguments.file) {
        Ok(file) => file.config,
        Err(error) if error.is::<Invalid>() => {
            eprintln!("{error}");
            return Ok(ExitCode::FAILURE);
        }
        Err(error) => return Err(error),
    };
    let mut out = std::io::stdout().lock();
    writeln!(out, "{} is valid.", arguments.file.display())?;
    for policy in &config.policies {
        writeln!(out, "\n{}", policy.name)?;
        for sentence in describe_policy(policy, &config) {
            writeln!(out, "  {sentence}")?;
        }
    }
    writeln!(out, "\n{}", describe_callers(&config).join("\n"))?;
    Ok(ExitCode::SUCCESS)
}

fn describe_policy(policy: &Policy, config: &Config) -> Vec<String> {
    let mut sentences = vec![format!("Applies to {}.", coverage(policy))];
    let Some(rule) = policy.rule else {
        sentences.push("Admits them all.".into());
        return sentences;
    };
    let is_weighted = policy.cost.all().any(|cost| cost != 1);
    sentences.push(allowance(&rule, if is_weighted { "units" } else { "requests" }));
    sentences.push(format!("Counts {}, on each proxy alone.", subject(&policy.key, config)));
    if is_weighted {
        let priced =
            policy.cost.routes.iter().map(|(route, cost)| format!("; {} costs {cost}", route.text));
        sentences.push(format!(
            "A request costs {}{}.",
            policy.cost.default,
            priced.collect::<String>()
        ));
    }
    match policy.enforced {
        Share::ALL => {}
        Share::NONE => sentences.push("In shadow: it reports refusals and makes none.".into()),
        Share(share) => sentences.push(format!(
            "Enforced for {}% of keys, and in shadow for the rest.",
            f64::from(share) / 100.0
        )),
    }
    if policy.advertise {
        sentences.push("Sends rate-limit headers on admitted requests too.".into());
    }
    sentences
}

fn coverage(policy: &Policy) -> String {
    let paths = |routes: &[Pattern]| listed(routes.iter().map(|route| &route.text), "or");
    let mut text = match policy.methods.is_empty() {
        true => "all requests".into(),
        false => format!("{} requests", listed(&policy.methods, "and")),
    };
    if !policy.routes.is_empty() {
        text += &format!(" for {}", paths(&policy.routes));
    }
    if !policy.hosts.is_empty() {
        text += &format!(" on {}", listed(&policy.hosts, "or"));
    }
    if !policy.except_routes.is_empty() {
        text += &format!(", except those for {}", paths(&policy.except_routes));
    }
    text
}

fn allowance(rule: &Rule, unit: &str) -> String {
    let Rule { limit, window, .. } = rule;
    let words = match (rule.algorithm, window) {
        _ if *limit == 0 => return "Refuses them all.".into(),
        (_, Window::Month) => "in each calendar month, UTC".into(),
        (Algorithm::FixedWindow, _) => format!("in each {window}, aligned to the clock"),
        (Algorithm::SlidingCounter, _) => format!("per sliding {window}"),
        (Algorithm::TokenBucket, _) => {
            format!("per {window}, and up to {} at once", rule.capacity())
        }
    };
    format!("Admits {limit} {unit} {words} ({}).", rule.algorithm.name())
}

fn subject(key: &Key, config: &Config) -> String {
    let address = match key.prefixes.ipv4 {
        32 => format!("address (IPv6 by /{})", key.prefixes.ipv6),
        bits => format!("network (IPv4 by /{bits}, IPv6 by /{})", key.prefixes.ipv6),
    };
    let parts = key.parts.iter().map(|part| match (part, &config.api_key) {
        (Part::Ip | Part::Global, _) => address.clone(),
        (Part::ApiKey, ApiKeySource::Bearer) => "bearer token".into(),
        (Part::ApiKey, ApiKeySource::Header(name)) => format!("API key in the header {name}"),
        (Part::ApiKey, ApiKeySource::Query(name)) => {
            format!("API key in the query parameter {name}")
        }
        (Part::Header(name), _) => format!("value of the header {name}"),
        (Part::Query(name), _) => format!("value of the query parameter {name}"),
        (Part::Cookie(name), _) => format!("value of the cookie {name}"),
        (Part::Claim(name), _) => format!("value of the JWT claim {name}"),
        (Part::ClientCert, _) => "client certificate".into(),
    });
    match key.parts[..] {
        [Part::Global] => "everybody together".into(),
        [Part::Ip] => format!("each {address}"),
        _ => format!(
            "each {}, with the address in place of what a request lacks",
            listed(parts, "and")
        ),
    }
}

fn describe_callers(config: &Config) -> Vec<String> {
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
    sentences.push(format!("Each proxy holds up to {} counters.", config.slots));
    sentences
}

fn members(list: &CallerList) -> Vec<String> {
    let identities = list.spiffe_ids.iter().map(|id| id.escape_ascii().to_string());
    list.networks.as_slice().iter().map(ToString::to_string).chain(identities).collect()
}

/// "a, b and c", with a long list cut short.
fn listed(items: impl IntoIterator<Item = impl Display>, conjunction: &str) -> String {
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
