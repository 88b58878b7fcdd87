//! Parses `client_ip`, which says how to find a client's address, and the lists `exempt` and `deny`.

use core::net::IpAddr;

use hashbrown::{HashMap, HashSet};
use ipnet::IpNet;

use super::json::{Node, Object};
use super::key::header_name;
use crate::account::AccountId;
use crate::prelude::*;
use crate::request::address::{self, Networks};
use crate::request::client_ip::{ClientIp, FORWARDED_FOR};

pub const CLIENT_IP_FIELDS: &[&str] = &["trust_proxy_address", "trusted_proxies", "header"];
const MAX_ENTRIES: usize = 100_000;

/// The entries of `exempt` or `deny`.
#[derive(Clone, Debug, Default)]
pub struct CallerList {
    pub networks: Networks,
    pub spiffe_ids: HashSet<Vec<u8>>,
    /// Maps each account's hash to its name, for messages.
    pub accounts: HashMap<AccountId, String>,
}

enum Entry<'a> {
    Network(IpNet),
    SpiffeId(&'a str),
    Account(&'a str),
}

/// Reads `exempt` and `deny`, and returns them in that order.
pub fn lists(file: &Object) -> Option<(CallerList, CallerList)> {
    let nobody = CallerList::default();
    let deny = list(file, "deny", &nobody);
    let exempt = list(file, "exempt", deny.as_ref().unwrap_or(&nobody));
    Some((exempt?, deny?))
}

fn list(file: &Object, field: &str, denied: &CallerList) -> Option<CallerList> {
    let entries = file.optional(field, vec![], |list| {
        list.list(MAX_ENTRIES, |node| {
            node.parsed(|text| {
                let entry = entry(text.trim())?;
                let is_denied = match entry {
                    Entry::Network(network) => denied.networks.contains(network),
                    Entry::Account(name) => {
                        denied.accounts.contains_key(&AccountId::of(name.as_bytes()))
                    }
                    Entry::SpiffeId(id) => denied.spiffe_ids.contains(id.as_bytes()),
                };
                if is_denied {
                    return Err(
                        "can never take effect, because \"deny\" covers it and comes first".into(),
                    );
                }
                Ok::<_, String>(entry)
            })
        })
    })?;
    let (mut networks, mut list) = (Vec::new(), CallerList::default());
    for entry in entries {
        match entry {
            Entry::Network(network) => networks.push(network),
            Entry::Account(name) => {
                drop(list.accounts.insert(AccountId::of(name.as_bytes()), name.into()))
            }
            Entry::SpiffeId(id) => drop(list.spiffe_ids.insert(id.into())),
        }
    }
    Some(CallerList { networks: Networks::new(networks), ..list })
}

fn entry(text: &str) -> Result<Entry<'_>, String> {
    if let Some((_, name)) =
        text.split_once(':').filter(|(kind, _)| kind.eq_ignore_ascii_case("account"))
    {
        return Some(name.trim())
            .filter(|name| !name.is_empty())
            .map(Entry::Account)
            .ok_or("names no account".into());
    }
    match text.strip_prefix("spiffe://") {
        Some(rest) if rest.is_empty() || rest.contains(['*', ' ']) => {
            Err("must be one whole identity, such as \"spiffe://example.org/billing\"".into())
        }
        Some(_) => Ok(Entry::SpiffeId(text)),
        None => network(text).map(Entry::Network),
    }
}

/// Reads an address or a network. The error is the end of a sentence about the text.
pub fn network(text: &str) -> Result<IpNet, String> {
    const EXPECTED: &str =
        "is not an address or a network such as \"10.0.0.0/8\" or \"2001:db8::/32\"";
    let text = text.trim();
    let (written, length) =
        text.split_once('/').map_or((text, None), |(a, length)| (a, Some(length)));
    let written: IpAddr = written.parse().map_err(|_| EXPECTED)?;
    let network = match length {
        Some(length) => {
            IpNet::new(written, length.parse().map_err(|_| EXPECTED)?).map_err(|_| EXPECTED)?
        }
        None => written.into(),
    };
    if network != network.trunc() {
        return Err(format!(
            "could mean the network \"{}\" or the one address \"{written}\"; write one of them",
            network.trunc()
        ));
    }
    // Requests from mapped and NAT64 addresses are compared as IPv4.
    Ok(match (address::canonical(written), network.prefix_len().checked_sub(96)) {
        (v4 @ IpAddr::V4(_), Some(length)) => IpNet::new(v4, length).unwrap_or(network),
        _ => network,
    })
}

pub fn client_ip(node: Node) -> Option<ClientIp> {
    let fields = node.object(CLIENT_IP_FIELDS)?;
    let trusts_host = fields.optional("trust_proxy_address", false, Node::boolean);
    let header = fields.optional("header", FORWARDED_FOR.into(), |node| node.parsed(header_name));
    let Some(proxies) = fields.get("trusted_proxies") else {
        fields.useless("header", "no \"trusted_proxies\" are listed");
        return Some(if trusts_host? { ClientIp::TrustHost } else { ClientIp::Peer });
    };
    if trusts_host == Some(true) {
        fields.useless("trusted_proxies", "\"trust_proxy_address\" leaves the address to the host");
    }
    let proxies = proxies.nonempty_list(MAX_ENTRIES, |node| node.parsed(network))?;
    Some(ClientIp::Forwarded { proxies: Networks::new(proxies), header: header? })
}
