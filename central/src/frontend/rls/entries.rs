//! Reads descriptors' entries as an HTTP request, and lists the entries that a policy file needs
//! Envoy to send.

use std::borrow::Cow;
use std::collections::BTreeSet;

use levee::config::{Action, Condition, OnFailure};
use levee::is_same_header;
use levee::request::HOST_HEADERS;
use levee::request::client_ip::{ClientIp, FORWARDED_FOR};
use levee::request::key::{ApiKeySource, Part};
use levee::request::route::OVERRIDE_HEADERS;
use levee::{Config, Policy};

use levee::terms::OwnLimit;
use levee::wire::rls::messages::Entry;

pub const ADDRESS: &str = "remote_address";
pub const API_KEY: &str = "api_key";
/// The entries that stand for pseudo-headers, each with its header.
pub const PSEUDO_HEADERS: [(&str, &str); 3] =
    [("path", ":path"), ("method", ":method"), ("host", ":authority")];
pub const HEADER: &str = "header:";
pub const CLAIM: &str = "claim:";
/// What tells a browser's preflight, which spends no plan's units, from any other OPTIONS.
/// It also matters whether there is an `authorization`, but not what that holds.
const PREFLIGHT_HEADERS: [&str; 4] =
    ["origin", "access-control-request-method", "content-length", "transfer-encoding"];

/// One request, as one or more descriptors describe it.
pub struct Described<'a> {
    pub entries: Vec<&'a Entry>,
    pub hits: levee::Units,
    /// Whether a descriptor gave the hits itself, and not the call.
    pub has_own_hits: bool,
    pub config: &'a Config,
}

impl Described<'_> {
    pub fn value(&self, key: &str) -> Option<&[u8]> {
        self.prefixed("", key)
    }

    fn prefixed(&self, prefix: &str, name: &str) -> Option<&[u8]> {
        let is_named = |entry: &&&Entry| match entry.key.strip_prefix(prefix.as_bytes()) {
            Some(rest) if prefix == HEADER => rest.eq_ignore_ascii_case(name.as_bytes()),
            rest => rest == Some(name.as_bytes()),
        };
        self.entries.iter().find(is_named).map(|entry| &*entry.value)
    }
}

impl levee::Request for Described<'_> {
    fn source_address(&self) -> Option<&[u8]> {
        self.value(ADDRESS)
    }

    fn headers(&self, name: &str) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
        let own = PSEUDO_HEADERS.iter().find(|(_, header)| *header == name).map(|(key, _)| *key);
        let is_key = self
            .config
            .api_key
            .iter()
            .any(|source| matches!(source, ApiKeySource::Header(header) if header == name));
        let own = own.or(is_key.then_some(API_KEY)).and_then(|key| self.value(key));
        own.or_else(|| self.prefixed(HEADER, name)).into_iter()
    }

    fn headers_in_any_spelling(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        let respelled = self.entries.iter().filter(move |entry| {
            entry.key.strip_prefix(HEADER.as_bytes()).is_some_and(|sent| {
                is_same_header(sent, name) && !sent.eq_ignore_ascii_case(name.as_bytes())
            })
        });
        self.headers(name).chain(respelled.map(|entry| &*entry.value))
    }

    fn claim(&self, name: &str) -> Option<Cow<'_, [u8]>> {
        self.prefixed(CLAIM, name).filter(|value| !value.is_empty()).map(Cow::from)
    }

    /// Envoy sends each member of the claim as an entry of its own.
    fn claimed_limits(&self, name: &str, each: &mut dyn FnMut(&[u8], OwnLimit)) {
        let prefix = format!("{CLAIM}{name}.");
        for entry in &self.entries {
            if let Some(policy) = entry.key.strip_prefix(prefix.as_bytes()) {
                each(policy, OwnLimit::of_text(&entry.value));
            }
        }
    }

    fn certificate(&self) -> Option<&[u8]> {
        None
    }

    fn api_key(&self) -> Option<&[u8]> {
        self.value(API_KEY)
    }
}

pub fn is_known(key: &[u8]) -> bool {
    let plain = [ADDRESS, API_KEY].into_iter().chain(PSEUDO_HEADERS.map(|(key, _)| key));
    plain.into_iter().any(|known| known.as_bytes() == key)
        || [HEADER, CLAIM].iter().any(|prefix| key.starts_with(prefix.as_bytes()))
}

/// Why Envoy's `ratelimit` filter cannot have this policy, if it cannot.
pub fn obstacle(policy: &Policy) -> Option<&'static str> {
    let names_certificate = |condition: &Option<Condition>| {
        condition.iter().flat_map(Condition::parts).any(|part| *part == Part::ClientCert)
    };
    match policy.beyond_rls() {
        _ if !policy.is_central() && !policy.denies() => {
            Some("its scope is proxy, which only Levee's own filter counts")
        }
        _ if policy.reads_body() => Some("the protocol does not show the request's body"),
        _ if policy.distinct.is_some() => Some("the protocol only counts hits, not values"),
        Some("algorithm") => Some("the protocol can neither hold a request nor tell of its end"),
        Some(_) => Some("the protocol does not show the origin's answer"),
        None if policy.action == Action::Tag => Some("the protocol cannot remove a forged tag"),
        None if names_certificate(&policy.when) => {
            Some("its \"when\" has client_cert, for which Envoy has no action")
        }
        None if names_certificate(&policy.unless) => {
            Some("its \"unless\" has client_cert, for which Envoy has no action")
        }
        None => policy
            .key
            .parts
            .contains(&Part::ClientCert)
            .then_some("Envoy has no action for a client certificate"),
    }
}

/// A line for each thing in the file that does not hold for callers of the RLS front end.
pub fn shortfalls(config: &Config) -> Vec<String> {
    let left_out = config.policies.iter().filter_map(|policy| {
        Some(format!(
            "the policy {} is not enforced over RLS, because {}",
            policy.name,
            obstacle(policy)?
        ))
    });
    let fails_closed = carried(config).any(|policy| policy.on_failure() == Some(OnFailure::Closed));
    let reads_list =
        matches!(&config.client_ip, ClientIp::Forwarded { header, .. } if header != FORWARDED_FOR);
    let mut compared = carried(config).flat_map(Policy::conditions).flat_map(Condition::parts);
    let others = [
        (
            compared.any(|part| matches!(part, Part::Header(_))),
            "over RLS, \"when\" and \"unless\" see only the first line of a header that is sent twice",
        ),
        (
            carried(config).any(Policy::denies),
            "over RLS, a request that a policy denies gets 429 and not 403",
        ),
        (
            reads_list,
            "over RLS, only the first line of client_ip.header is read, so your load balancer must replace a client's own",
        ),
        (
            config.connections.is_set(),
            "connections is not enforced over RLS, because only Levee's own filter sees connections",
        ),
        (
            config.usage_path.is_some(),
            "usage_path is not answered over RLS, because only Levee's own filter does that",
        ),
        (
            config
                .plans
                .identity
                .as_ref()
                .is_some_and(|claims| claims.billing_day.is_some() || claims.limits.is_some()),
            "over RLS, Envoy sends only claims that are text, so a token needs its billing day and its limits in quotes",
        ),
        (
            fails_closed,
            "over RLS, on_failure closed holds only while Envoy reaches the limiter; otherwise its failure_mode_deny decides",
        ),
        (
            !config.deny.networks.is_empty() || !config.deny.accounts.is_empty(),
            "over RLS, a caller in deny gets 429 and not 403",
        ),
        (
            !config.deny.spiffe_ids.is_empty() || !config.exempt.spiffe_ids.is_empty(),
            "over RLS, identities in deny and exempt have no effect",
        ),
    ];
    left_out
        .chain(others.into_iter().filter(|(holds, _)| *holds).map(|(_, line)| line.into()))
        .collect()
}

/// The headers and the claims that the file's policies read, besides the pseudo-headers.
pub fn needed(config: &Config) -> [BTreeSet<String>; 2] {
    let [mut headers, mut claims] = [BTreeSet::<&str>::new(), BTreeSet::new()];
    let mut reads_key = config.needs_key_directory();
    for part in carried(config).flat_map(Policy::parts) {
        match part {
            Part::Header(name) if !name.starts_with(':') || name == ":scheme" => {
                _ = headers.insert(&**name)
            }
            Part::Cookie(_) => _ = headers.insert("cookie"),
            Part::Claim(name) => _ = claims.insert(&**name),
            part => reads_key |= *part == Part::ApiKey,
        }
    }
    if reads_key {
        headers.extend(config.api_key.iter().filter_map(ApiKeySource::header));
    }
    if carried(config).any(|policy| !policy.methods.is_empty()) {
        headers.extend(OVERRIDE_HEADERS);
    }
    if carried(config).any(|policy| !policy.hosts.is_empty()) {
        headers.extend(HOST_HEADERS);
    }
    // Envoy sends only the headers that it is asked for by name.
    let respelled: Vec<String> = headers.iter().map(|name| name.replace('-', "_")).collect();
    headers.extend(respelled.iter().map(String::as_str));
    headers.extend(
        PREFLIGHT_HEADERS.into_iter().filter(|_| carried(config).any(|policy| policy.needs_caller)),
    );
    if let ClientIp::Forwarded { header, .. } = &config.client_ip {
        headers.insert(header);
    }
    claims.extend(
        config
            .plans
            .identity
            .iter()
            .flat_map(|identity| {
                identity.tier.iter().chain(&identity.billing_day).chain([&identity.account])
            })
            .map(|name| &**name),
    );
    [headers, claims].map(|names| names.into_iter().map(String::from).collect())
}

/// The claim that has an account's limits, with each policy that it can name.
pub fn limit_claims(config: &Config) -> BTreeSet<(&str, &str)> {
    let claim = config.plans.identity.as_ref().and_then(|claims| claims.limits.as_deref());
    let policies = carried(config).filter(|policy| policy.needs_caller && !policy.denies());
    policies.filter_map(|policy| Some((claim?, &*policy.name))).collect()
}

fn carried(config: &Config) -> impl Iterator<Item = &Policy> {
    config.policies.iter().filter(|policy| obstacle(policy).is_none())
}
