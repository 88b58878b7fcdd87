//! Decides which connections are closed as soon as they are accepted.

use core::net::IpAddr;

use super::{
    Counter, CounterId, CounterStore, LocalCharge, LocalLimiter, Owner, Partition, StoredCounter,
    reservation,
};
use crate::algorithm::Rule;
use crate::config::{Action, Config, Policy};
use crate::decision::PenaltyState;
use crate::hash::stable_hash;
use crate::prelude::*;
use crate::request::address::{self, Prefixes};
use crate::request::key::push_address;
use crate::time::{Millis, Timestamp};

/// A load balancer that has been idle is still one, and once closed it could never show that again.
const FORWARDER_MEMORY: Millis = Millis::DAY.times(800);

pub(crate) enum ConnectionDecision<'a> {
    /// With the permit that it holds until it ends, if connections are counted so.
    Admitted(Option<LocalCharge>),
    /// Its peer is over a limit in `connections`.
    Limited(IpAddr),
    /// Its peer is serving a block under this policy, with this long left.
    Blocked(IpAddr, &'a Policy, Millis),
}

impl<S: CounterStore> LocalLimiter<S> {
    /// `source` is the peer as the host reports it.
    pub fn decide_connection<'a>(
        &mut self,
        config: &'a Config,
        source: &[u8],
        now: Timestamp,
    ) -> ConnectionDecision<'a> {
        let Some((peer, _)) = address::parse(source) else {
            return ConnectionDecision::Admitted(None);
        };
        let is_spared = config.exempt.networks.contains(peer)
            || config.client_ip.trusts(peer)
            || (address::is_private(peer)
                && (self.is_forwarder(Some(peer), now) || self.is_forwarder(None, now)));
        if is_spared {
            return ConnectionDecision::Admitted(None);
        }
        for policy in config.closing_policies() {
            if let Some(left) = self.block_of(policy, peer, now) {
                return ConnectionDecision::Blocked(peer, policy, left);
            }
        }
        self.count_connection(config, peer, now)
    }

    /// Spares a private peer from now on. `None` stands for one that the host has hidden behind the
    /// client that it forwards for, and spares all private peers.
    pub(super) fn note_forwarder(&mut self, peer: Option<IpAddr>, now: Timestamp) {
        self.counters.update_entry(self.forwarder_id(peer), FORWARDER_MEMORY, now, |stored| {
            let is_fresh = stored.usage.amount > 0 && stored.usage.at.is_within(Millis::DAY, now);
            (!is_fresh).then(|| StoredCounter::flag(now, FORWARDER_MEMORY))
        });
    }

    fn is_forwarder(&self, peer: Option<IpAddr>, now: Timestamp) -> bool {
        let (stored, _) = self.store().load(self.forwarder_id(peer), || FORWARDER_MEMORY, now);
        stored.usage.amount > 0
    }

    /// Forwarders are kept in the partition that unauthenticated clients cannot fill.
    fn forwarder_id(&self, peer: Option<IpAddr>) -> CounterId {
        let whole = Prefixes { ipv4: 32, ipv6: 128 };
        self.store().id_of(Partition::Accounts, stable_hash(&[b"forwarder"]), &subject(peer, whole))
    }

    fn block_of(&mut self, policy: &Policy, peer: IpAddr, now: Timestamp) -> Option<Millis> {
        let subject = policy.subject_of_address(peer)?;
        self.running_block(policy, Owner::of(policy, None, &subject, true), now)
    }

    pub(super) fn connection_counter(&self, rule: Rule, peer: IpAddr) -> CounterId {
        let window = rule.window.length().0.to_le_bytes();
        let identity = stable_hash(&[b"connections", rule.algorithm.name().as_bytes(), &window]);
        self.store().id_of(
            Partition::Anonymous,
            identity,
            &subject(Some(peer), Prefixes::default()),
        )
    }

    fn count_connection(
        &mut self,
        config: &Config,
        peer: IpAddr,
        now: Timestamp,
    ) -> ConnectionDecision<'static> {
        let action = if config.is_shadow { Action::Shadow } else { Action::Refuse };
        let mut reservations = Vec::new();
        for rule in [config.connections.rate, config.connections.concurrent].into_iter().flatten() {
            let id = self.connection_counter(rule, peer);
            reservations.push(self.reserve(
                Counter { id, rule, action },
                (1, 1),
                PenaltyState::Immune,
                now,
            ));
        }
        reservation::commit(&mut self.counters, &mut reservations, now);
        let mut is_limited = false;
        for reservation in
            reservations.iter_mut().filter(|reservation| reservation.assessment().is_exceeded())
        {
            reservation.mark_refused(&mut self.counters, now);
            is_limited = true;
        }
        if is_limited {
            return ConnectionDecision::Limited(peer);
        }
        let permit =
            reservations.iter().find(|reservation| reservation.counter().rule.holds_permits());
        ConnectionDecision::Admitted(permit.map(LocalCharge::of))
    }
}

fn subject(peer: Option<IpAddr>, prefixes: Prefixes) -> Vec<u8> {
    let mut subject = Vec::new();
    push_address(peer, prefixes, &mut subject);
    subject
}
