//! Finds the policies that cannot be replayed, because the log lacks something that they need.

use anyhow::{Result, bail};
use levee::request::HOST_HEADERS;
use levee::request::client_ip::ClientIp;
use levee::request::key::{ApiKeySource, Part};
use levee::request::route::OVERRIDE_HEADERS;
use levee::{Config, Policy};
use serde_json::{Value, json};

use super::Traffic;

/// The headers that matter under any policy file.
pub const ALWAYS_READ: [&str; 8] = [
    "x-forwarded-for",
    "authorization",
    "cookie",
    "content-type",
    "content-length",
    "transfer-encoding",
    "origin",
    "access-control-request-method",
];

/// Returns the further headers that this policy file reads.
pub fn headers_read(config: &Config) -> Vec<String> {
    let parts = config.policies.iter().flat_map(Policy::parts);
    let mut names: Vec<String> = parts
        .filter_map(|part| if let Part::Header(name) = part { Some(name.clone()) } else { None })
        .collect();
    names.extend(config.api_key.iter().filter_map(ApiKeySource::header).map(String::from));
    if config.policies.iter().any(Policy::reads_body) {
        names.push("content-encoding".into());
    }
    if let ClientIp::Forwarded { header, .. } = &config.client_ip {
        names.push(header.clone());
    }
    if config.policies.iter().any(|policy| !policy.methods.is_empty()) {
        names.extend(OVERRIDE_HEADERS.map(String::from));
    }
    if config.policies.iter().any(|policy| !policy.hosts.is_empty()) {
        names.extend(HOST_HEADERS.map(String::from));
    }
    names
}

/// Returns the query parameters and cookies that this policy file reads.
pub fn parameters_read(config: &Config) -> impl Iterator<Item = String> {
    let api_key = config.api_key.iter().filter_map(|source| {
        if let ApiKeySource::Query(name) = source { Some(name.clone()) } else { None }
    });
    let parts = config.policies.iter().flat_map(Policy::parts);
    parts
        .filter_map(|part| {
            if let Part::Query(name) | Part::Cookie(name) = part {
                Some(name.clone())
            } else {
                None
            }
        })
        .chain(api_key)
}

/// Returns what the policy needs and the log lacks, if anything.
pub fn gap(policy: &Policy, config: &Config, traffic: &Traffic) -> Option<String> {
    if policy.counts_messages() {
        return Some("WebSocket messages".into());
    }
    let contents = &traffic.contents;
    let unless = |is_there: bool, what: &str| (!is_there).then(|| what.to_owned());
    let reads_path = policy.needs_path() || !policy.except_routes.is_empty();
    let reads_method = !policy.methods.is_empty();
    let path_gap = unless(!reads_path || contents.has_path, "the path");
    if let Some(bodies) = contents.bodies.gap(policy) {
        return path_gap.or(Some(bodies.into()));
    }
    // Levee's own format leaves nothing else out. A missing header was not sent, and a line with a path and
    // no method is a GET.
    if !contents.is_partial {
        let knows_method = contents.has_method || contents.has_path;
        return path_gap.or_else(|| unless(!reads_method || knows_method, "the method"));
    }
    let header = |name: &str| match name {
        ":authority" => unless(contents.has_host, "the host"),
        ":path" => unless(contents.has_path, "the path"),
        ":method" => unless(contents.has_method, "the method"),
        _ => unless(contents.headers.contains(name), &format!("the header {name}")),
    };
    let query =
        |name: &str| unless(contents.has_parameter(name), &format!("the query parameter {name}"));
    let of_source = |source: &ApiKeySource| match source {
        ApiKeySource::Query(name) => query(name),
        source => header(source.header()?),
    };
    let of_part = |part: &Part| match part {
        Part::Ip
        | Part::Global
        | Part::Connection
        | Part::Path
        | Part::PathSegment(_)
        | Part::Body(_) => None,
        Part::Claim(_) => unless(false, "JWT claims"),
        Part::Account if config.plans.identity.is_some() => unless(false, "JWT claims"),
        Part::ClientCert => unless(false, "client certificates"),
        Part::Cookie(name) => unless(contents.has_parameter(name), &format!("the cookie {name}")),
        Part::Query(name) => query(name),
        Part::Header(name) => header(name),
        // Clients may all use the same one of several places, so any one of them is enough.
        Part::Account | Part::ApiKey => {
            let mut gaps: Vec<String> =
                config.api_key.iter().map(of_source).collect::<Option<_>>()?;
            gaps.dedup();
            Some(gaps.join(" and "))
        }
    };
    let caller = (!policy.tiers.named().is_empty()).then_some(&Part::Account);
    let reads_status = policy.count.as_ref().is_some_and(|count| !count.statuses.is_empty());
    let cost = policy.cost.response_header.as_ref();
    // Without accounts a fair queue shares by address, which every log has.
    let is_needed = |part: &&Part| {
        **part != Part::Account || policy.fair_queue.is_none() || policy.counts_accounts()
    };
    (policy.parts().filter(is_needed).chain(caller).find_map(of_part))
        .or_else(|| unless(policy.hosts.is_empty() || contents.has_host, "the host"))
        .or(path_gap)
        .or_else(|| unless(!reads_method || contents.has_method, "the method"))
        .or_else(|| unless(!reads_status || contents.has_status, "the status"))
        .or_else(|| {
            let has_code = contents.response_headers.contains(levee::grpc_status::HEADER);
            unless(!policy.counts_grpc_statuses() || has_code, "the gRPC status")
        })
        .or_else(|| unless(!policy.holds_permits() || contents.has_duration, "the duration"))
        .or_else(|| {
            cost.and_then(|name| {
                unless(
                    contents.response_headers.contains(name),
                    &format!("the origin's header {name}"),
                )
            })
        })
}

/// Returns the policy file with each policy disabled that this traffic cannot test, and warns about
/// each.
pub fn without_gaps(text: &str, config: &Config, traffic: &mut Traffic) -> Result<String> {
    if let ClientIp::Forwarded { proxies, header } = &config.client_ip
        && traffic.contents.is_partial
        && !traffic.contents.headers.contains(header)
    {
        traffic.for_each("Checking addresses", |_, record| match proxies.contains(record.peer) {
            true => bail!("the log lacks the client address: its peers are trusted proxies, and it has no {header}"),
            false => Ok(()),
        })?;
    }
    let mut file: Value = serde_json::from_str(text)?;
    let (mut left_out, mut named) = (0, std::collections::HashSet::new());
    for (entry, policy) in crate::policy_json::policies(&mut file).iter_mut().zip(&config.policies)
    {
        if let Some(what) = gap(policy, config, traffic) {
            if named.insert(&policy.name) {
                let problem =
                    format!("the policy {} is left out, because the log lacks {what}", policy.name);
                log::warn!("{}", traffic.unread_fields.explain(&problem));
            }
            // The policy gets a host that never matches. Removing it could leave other fields without
            // effect, which would make the file invalid.
            entry["hosts"] = json!("left-out.invalid");
            left_out += 1;
        }
    }
    if left_out > 0 && left_out == config.policies.len() {
        bail!("the log lacks what every policy needs");
    }
    Ok(if left_out == 0 { text.into() } else { file.to_string() })
}
