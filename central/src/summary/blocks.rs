//! The blocks that proxies have reported, and which of them still hold.

use levee::account::AccountId;
use levee::{Config, Millis, Timestamp};

use super::{Client, TrafficSummary};

impl TrafficSummary {
    /// What is left of a block that some proxy has reported.
    pub fn block_of(
        &self,
        policy: &str,
        account: Option<AccountId>,
        label: &str,
        now: Timestamp,
    ) -> Option<Millis> {
        let is_meant = |client: &Client| {
            client.policy == policy
                && account.map_or(client.label == label, |id| client.account == Some(id))
        };
        self.blocks.iter().find(|(client, _)| is_meant(client)).map(|(_, (_, ends))| *ends - now)
    }

    /// Drops or shortens the blocks that a change of the policy file has lifted or shortened. While a
    /// proxy runs another file, its blocks may well hold, so all are left as they are.
    pub fn follow_file(&mut self, file: &Config, now: Timestamp) {
        let proxies = self.proxies(file.digest, now);
        if proxies.iter().any(|proxy| proxy.is_running() && !proxy.has_same_file) {
            return;
        }
        self.blocks.retain(|client, (seen_at, ends)| {
            let named = file.policies.iter().filter(|policy| policy.name == client.policy);
            let longest = named.filter_map(|policy| Some(policy.penalty.as_ref()?.longest())).max();
            *ends = (*ends).min(*seen_at + longest.unwrap_or_default());
            let is_exempt = client.account.is_some_and(|id| file.exempt.accounts.contains_key(&id))
                || client.network().is_some_and(|network| file.exempt.networks.contains(network));
            longest.is_some() && *ends > now && !is_exempt
        });
    }
}
