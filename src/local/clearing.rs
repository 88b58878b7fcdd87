//! Clears counters, pauses and blocks at an operator's request. Permits stay, because their requests are still in flight.

use core::net::IpAddr;

use ipnet::IpNet;

use super::{CounterStore, LocalLimiter, Partition, Rank, StoredCounter};
use crate::account::AccountId;
use crate::algorithm::Usage;
use crate::config::{Config, Policy};
use crate::hash::stable_hash;
use crate::request::address::Prefixes;
use crate::request::key::Part;
use crate::time::{Millis, Timestamp};

/// A proxy remembers that it has carried out a request for longer than the limiter announces one.
const MEMORY: Millis = Millis::DAY.times(2);

impl<S: CounterStore> LocalLimiter<S> {
    /// True for only the first worker that asks about the request of this kind and number.
    pub fn take_on(&mut self, kind: &str, number: u64, now: Timestamp) -> bool {
        let identity = stable_hash(&[kind.as_bytes()]);
        let id = self.store().id_of(Partition::Accounts, identity, &number.to_le_bytes());
        self.counters.update_entry(id, MEMORY, now, |stored| {
            (stored.usage.amount == 0).then(|| StoredCounter::flag(now, MEMORY))
        })
    }

    /// Clears an account's counters and blocks.
    pub fn reset(&mut self, account: AccountId, config: &Config, now: Timestamp) {
        for policy in config.policies.iter().filter(|policy| policy.key.parts == [Part::Account]) {
            self.clear(policy, Partition::Accounts, &account.0, now);
        }
    }

    /// Lifts an account's blocks. Its usage of a quota stays, because that may be billed.
    pub fn unblock_account(&mut self, account: AccountId, config: &Config, now: Timestamp) {
        for policy in config.policies.iter().filter(|policy| policy.key.parts == [Part::Account]) {
            let Some(penalty) = &policy.penalty else { continue };
            if policy.shape().is_some_and(|rule| rule.window.length() >= Millis::DAY) {
                self.clear_entry(Partition::Accounts, penalty.identity, &account.0, now);
            } else {
                self.clear(policy, Partition::Accounts, &account.0, now);
            }
        }
    }

    /// Clears the counters and blocks of a network's addresses, and at most `most` under each policy.
    pub fn unblock_network(
        &mut self,
        network: IpNet,
        most: usize,
        config: &Config,
        now: Timestamp,
    ) {
        for policy in config.policies.iter().filter(|policy| policy.shape().is_some()) {
            for address in clients_in(network, policy.key.prefixes).take(most) {
                if let Some(subject) = policy.subject_of_address(address) {
                    self.clear(policy, Partition::Anonymous, &subject, now);
                }
            }
        }
        if let Some(rate) = config.connections.rate {
            for address in clients_in(network, Prefixes::default()).take(most) {
                let id = self.connection_counter(rate, address);
                self.clear_id(id, now);
            }
        }
    }

    fn clear(&mut self, policy: &Policy, partition: Partition, subject: &[u8], now: Timestamp) {
        let counter = Some(policy.identity).filter(|_| !policy.holds_permits());
        let offences = policy.penalty.as_ref().map(|penalty| penalty.identity);
        for identity in counter.into_iter().chain(offences) {
            self.clear_entry(partition, identity, subject, now);
        }
        let id = self.store().id_of(partition, policy.identity, subject);
        if policy.obedience.is_some() {
            self.end_pause(id, now);
        }
        if policy.reserves_at_limiter() {
            self.clear_id(self.open_reservations_id(id), now);
        }
    }

    fn clear_entry(&mut self, partition: Partition, identity: u64, subject: &[u8], now: Timestamp) {
        self.clear_id(self.store().id_of(partition, identity, subject), now);
    }

    pub(super) fn clear_id(&mut self, id: super::CounterId, now: Timestamp) {
        let cleared = StoredCounter {
            usage: Usage { at: now, amount: 0 },
            expiry: now,
            rank: Rank::default(),
        };
        self.counters.update_entry(id, Millis(u64::MAX), now, |stored| {
            (stored.usage.amount > 0).then_some(cleared)
        });
        self.refusals.remove(&id);
    }
}

/// One address of each client in a network, where a client is what these prefixes count as one.
pub fn clients_in(network: IpNet, prefixes: Prefixes) -> impl Iterator<Item = IpAddr> {
    let length = if network.addr().is_ipv4() { prefixes.ipv4 } else { prefixes.ipv6 };
    let clients = network.subnets(length.max(network.prefix_len()));
    clients.into_iter().flatten().map(|client| client.addr())
}
