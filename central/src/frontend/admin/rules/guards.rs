//! Guards an operator against a slip, and says what will keep a new rule from acting.

use ipnet::IpNet;
use levee::config::{self, CallerList, Condition};
use levee::matching::{Caller, Matcher};
use levee::request::address::Networks;
use levee::request::client_ip::ClientIp;
use levee::request::key::Part;
use levee::wire::live::{Effect, Target};
use levee::wire::rls::messages::Entry;
use levee::{Config, Timestamp};

use super::input::Named;
use super::some_of;
use crate::frontend::rls::entries::Described;
use crate::summary::Matched;

/// Networks that add up to one of this length are wider than any one attacker's.
const WIDE_IPV4: u8 = 8;
const WIDE_IPV6: u8 = 16;
/// Matching this share of the recent requests counts as matching nearly everyone.
const MOST_PERCENT: u64 = 80;
/// A share of fewer requests than this says nothing about who else is out there.
const FEWEST_REQUESTS: u64 = 50;

/// More than stray clients cause, so that the proxies are probably set up wrongly.
const MANY_UNVERIFIED_PERCENT: u64 = 10;

/// What a browser sends for any page. Conditions that it meets do not tell an attacker from a visitor.
const ORDINARY_REQUEST: [(&str, &str); 7] = [
    ("method", "GET"),
    ("path", "/any/page/of/the/site"),
    ("header::scheme", "https"),
    (
        "header:user-agent",
        "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/0.0.0.0 Safari/537.36",
    ),
    ("header:accept", "*/*"),
    ("header:accept-encoding", "gzip, deflate, br, zstd"),
    ("header:accept-language", "en-US,en;q=0.9"),
];

/// Why a rule for these targets looks like a slip, as the end of a sentence.
pub fn slip(
    file: &Config,
    targets: &[Named],
    matched: Option<Matched>,
    unverified_percent: u64,
) -> Option<String> {
    if let ClientIp::Forwarded { proxies, .. } = &file.client_ip
        && let Some(named) = targets.iter().find(|named| overlaps(proxies, &named.target))
    {
        return Some(format!(
            "{} overlaps client_ip.trusted_proxies, which are your own proxies and not clients",
            named.text
        ));
    }
    if unverified_percent >= MANY_UNVERIFIED_PERCENT
        && targets.iter().any(|named| !networks_of(&named.target).is_empty())
    {
        return Some(format!(
            "{unverified_percent}% of the recent requests had an unverified address, and a rule for any \
             address applies to all of those. Check client_ip in the policy file"
        ));
    }
    let plain = targets.iter().filter(|named| matches!(named.target, Target::Network(_)));
    if is_very_wide(plain.flat_map(|named| networks_of(&named.target)).collect()) {
        return Some(format!(
            "the rule covers as much as an IPv4 /{WIDE_IPV4} or an IPv6 /{WIDE_IPV6}, which would hit very many clients"
        ));
    }
    for named in targets {
        if let Target::When(conditions) = &named.target
            && is_met_by_most(file, conditions)
        {
            return Some(format!("nearly every request would meet {}", named.text));
        }
    }
    let Matched { requests, of, seconds, .. } = matched?;
    (of >= FEWEST_REQUESTS && requests * 100 >= of * MOST_PERCENT).then(|| {
        format!(
            "the rule would have matched {requests} of the {of} requests in the last {seconds} s, which is \
             right only if an attack is nearly all of your traffic"
        )
    })
}

/// Sentences on what in the policy file keeps the rule from acting, or makes it needless.
pub fn hindrances(file: &Config, targets: &[Named], is_throttle: bool) -> Vec<String> {
    let mut notes = Vec::new();
    let exempt = targets.iter().filter(|named| {
        overlaps(&file.exempt.networks, &named.target) || is_listed(&file.exempt, &named.target)
    });
    let exempt = some_of(exempt.map(|named| &*named.text));
    if !exempt.is_empty() {
        notes.push(format!(
            "The policy file's exempt covers all or part of {exempt}, and wins over a live rule."
        ));
    }
    let denied = targets.iter().filter(|named| is_listed(&file.deny, &named.target));
    let denied = some_of(denied.map(|named| &*named.text));
    if !denied.is_empty() {
        notes.push(format!("The policy file's deny already covers {denied}."));
    }
    if is_throttle && file.is_shadow {
        notes.push(
            "The policy file is in shadow mode, so the throttle will refuse nothing. A block would."
                .into(),
        );
    }
    notes
}

/// Whether the list covers the whole target.
pub fn is_listed(list: &CallerList, target: &Target) -> bool {
    match target {
        Target::Network(network) => list.networks.contains(*network),
        Target::Account(account) => list.accounts.contains_key(account),
        Target::When(_) => false,
    }
}

fn networks_of(target: &Target) -> Vec<IpNet> {
    match target {
        Target::Network(network) => vec![*network],
        Target::Account(_) => Vec::new(),
        Target::When(pairs) => match Condition::of_pairs(pairs) {
            Ok(condition) => condition.entries().iter().flat_map(networks_in).collect(),
            Err(_) => Vec::new(),
        },
    }
}

fn networks_in(entry: &config::Entry) -> impl Iterator<Item = IpNet> {
    let addresses = entry.written.iter().filter(|_| entry.part == Part::Ip);
    addresses.filter_map(|value| config::network(value).ok())
}

pub fn overlaps(set: &Networks, target: &Target) -> bool {
    networks_of(target).into_iter().any(|network| {
        let sorted = set.as_slice();
        let next = sorted.get(sorted.partition_point(|other| other.addr() < network.addr()));
        set.contains(network) || next.is_some_and(|other| network.contains(other))
    })
}

fn is_very_wide(networks: Vec<IpNet>) -> bool {
    let networks = Networks::new(networks);
    [(true, WIDE_IPV4), (false, WIDE_IPV6)].into_iter().any(|(is_ipv4, wide)| {
        let family =
            networks.as_slice().iter().filter(|network| network.addr().is_ipv4() == is_ipv4);
        let shares =
            family.map(|network| 2f64.powi(i32::from(wide) - i32::from(network.prefix_len())));
        shares.sum::<f64>() >= 1.0
    })
}

/// Whether most requests meet every one of these conditions.
fn is_met_by_most(file: &Config, pairs: &[(String, String)]) -> bool {
    let Ok(condition) = Condition::of_pairs(pairs) else { return false };
    condition.entries().iter().all(|entry| match &entry.part {
        Part::Ip => is_very_wide(networks_in(entry).collect()),
        Part::Account => false,
        // A site has few hosts, so each has much of its traffic.
        Part::Header(name) if name == "host" || name == ":authority" => true,
        _ if entry.written.iter().any(|value| is_only_wildcards(value)) => true,
        _ => accepts_ordinary_request(file, entry),
    })
}

fn is_only_wildcards(value: &str) -> bool {
    !value.is_empty() && value.chars().all(|character| character == '*')
}

fn accepts_ordinary_request(file: &Config, entry: &config::Entry) -> bool {
    let pairs = entry.written.iter().map(|value| (entry.part.to_string(), value.clone()));
    let block = Effect::Block(Target::When(pairs.collect()));
    let config =
        levee::live::apply(&Config { policies: Vec::new(), ..file.clone() }, [(0, &block)]);
    let entries = ORDINARY_REQUEST
        .map(|(key, value)| Entry { key: key.as_bytes().into(), value: value.as_bytes().into() });
    let request = Described {
        entries: entries.iter().collect(),
        hits: 1,
        has_own_hits: false,
        config: &config,
    };
    let (caller, mut matches) = (Caller::new(&request, &config), Vec::new());
    Matcher::new(&config.policies).find(&config.policies, &caller, Timestamp(0), &mut matches);
    !matches.is_empty()
}
