//! Works out what a policy file needs from the connection filter.

use super::{Action, Config, Policy, Tiers};
use crate::algorithm::Rule;
use crate::request::client_ip::ClientIp;
use crate::request::key::Part;
use crate::request::route::Pattern;

/// The policy file's `connections`. Each limit applies to one address.
#[derive(Clone, Copy, Debug, Default)]
pub struct ConnectionLimits {
    pub rate: Option<Rule>,
    pub concurrent: Option<Rule>,
}

impl ConnectionLimits {
    pub fn is_set(&self) -> bool {
        self.rate.is_some() || self.concurrent.is_some()
    }
}

impl Config {
    /// Returns the policies whose blocks cover every request from an address, so that its connections
    /// can be closed as soon as they are accepted.
    pub fn closing_policies(&self) -> impl Iterator<Item = &Policy> {
        // A blocked address may be shared with an exempt caller, who cannot be recognised before the TLS
        // handshake.
        let may_close = !matches!(self.client_ip, ClientIp::TrustHost)
            && self.exempt.accounts.is_empty()
            && self.exempt.spiffe_ids.is_empty();
        self.policies.iter().filter(move |policy| may_close && policy.blocks_whole_addresses())
    }

    /// Whether to note the peers that forward for other clients, so that their connections are never
    /// closed. This includes files whose blocks close no connection yet, because a reload can widen a
    /// policy.
    pub(crate) fn looks_for_forwarders(&self) -> bool {
        let blocks_addresses =
            |policy: &Policy| policy.penalty.is_some() && policy.key.parts == [Part::Ip];
        !matches!(self.client_ip, ClientIp::TrustHost)
            && (self.uses_connection_filter() || self.policies.iter().any(blocks_addresses))
    }

    /// Whether the proxy needs the connection filter. The result ignores shadow mode, so that enforcing
    /// a file later needs no change to the proxy's filters.
    pub fn uses_connection_filter(&self) -> bool {
        self.connections.is_set() || self.closing_policies().next().is_some()
    }
}

impl Policy {
    pub fn blocks_whole_addresses(&self) -> bool {
        self.penalty.is_some()
            && !self.counts_messages()
            && self.action == Action::Refuse
            && self.key.parts == [Part::Ip]
            && self.tiers == Tiers::Untiered
            && (self.routes.is_empty() || self.routes.iter().any(Pattern::matches_everything))
            && self.except_routes.is_empty()
            && self.methods.is_empty()
            && self.hosts.is_empty()
            && self.conditions().next().is_none()
            && self.until.is_none()
    }
}
