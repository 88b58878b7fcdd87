//! The half of the traffic summary that replicas of 0.1.0 do not know.

use std::cmp::Reverse;

use ipnet::IpNet;
use levee::account::AccountId;
use levee::wire::live::{RulesQuestion, Target};
use levee::wire::report::AdaptiveState;
use levee::{Denomination, Millis, Timestamp, Units};

use super::breakdown::Breakdown;
use super::intake::shortened;
use super::members::GONE_AMONG_REPLICAS;
use super::{Client, HISTORY, Latest, MAX_LISTED, MAX_MEMBERS, cut, is_recent, keep_latest};

/// A longer gap between replicas' signs of life means that no limiter was running.
const LONGEST_GAP: Millis = Millis::MINUTE;

#[derive(Clone, Default)]
pub struct Detail {
    pub(super) breakdown: Breakdown,
    /// Each proxy's last call for live rules.
    pub(super) polls: Latest<u64, Poll>,
    pub(super) unblocks: Latest<Unblocked, ()>,
    pub(super) listening: Option<Listening>,
    /// By account and policy, like the quotas that they complete.
    pub(super) wide_quotas: Latest<(AccountId, String), WideQuota>,
    /// By proxy and policy.
    pub(super) adaptive: Latest<(u64, String), AdaptiveState>,
}

/// The numbers of a quota that does not fit the other half, which stores whole numbers of 32 bits.
#[derive(Clone, Copy)]
pub struct WideQuota {
    pub limit: Units,
    pub remaining: Units,
    pub denomination: Denomination,
    pub ends: Timestamp,
}

#[derive(Clone)]
pub struct Poll {
    pub name: String,
    /// The digest of the proxy's policy file.
    pub digest: u64,
    /// Whether the proxy ends without notice as a matter of course.
    pub is_transient: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unblocked {
    Network(IpNet),
    Account(AccountId),
}

/// A time throughout which some limiter was there to take reports.
#[derive(Clone, Copy)]
pub struct Listening {
    pub since: Timestamp,
    pub until: Timestamp,
}

impl Detail {
    /// Whether it has more than signs of life, which can wait for a heartbeat.
    pub fn has_news(&self) -> bool {
        !self.breakdown.is_empty()
            || !self.unblocks.is_empty()
            || !self.wide_quotas.is_empty()
            || !self.adaptive.is_empty()
    }

    /// A limiter that no proxy calls has nothing to share here.
    pub fn is_empty(&self) -> bool {
        !self.has_news() && self.polls.is_empty()
    }

    pub fn add_poll(&mut self, question: &RulesQuestion, now: Timestamp) {
        let (name, digest) = (shortened(question.name.clone()), question.digest);
        self.polls.insert(
            question.proxy,
            (now, Poll { name, digest, is_transient: question.is_transient }),
        );
        if self.polls.len() > 2 * MAX_MEMBERS {
            self.trim(now);
        }
    }

    pub fn add_adaptive(&mut self, proxy: u64, state: AdaptiveState, now: Timestamp) {
        let policy = shortened(state.policy);
        self.adaptive.insert((proxy, policy.clone()), (now, AdaptiveState { policy, ..state }));
        if self.adaptive.len() > 2 * MAX_MEMBERS {
            self.trim(now);
        }
    }

    /// Whether it shows this proxy with this file, and will for some seconds more.
    pub fn vouches_for(&self, question: &RulesQuestion, now: Timestamp) -> bool {
        self.polls.get(&question.proxy).is_some_and(|(at, poll)| {
            poll.digest == question.digest && now - *at < GONE_AMONG_REPLICAS - Millis(5_000)
        })
    }

    pub fn add_unblock(&mut self, target: &Target, now: Timestamp) {
        let unblocked = match target {
            Target::Network(network) => Unblocked::Network(*network),
            Target::Account(account) => Unblocked::Account(*account),
            Target::When(_) => return,
        };
        self.unblocks.insert(unblocked, (now, ()));
    }

    /// When an operator last lifted this client's blocks.
    pub fn unblocked_at(&self, client: &Client) -> Option<Timestamp> {
        let network = if self.unblocks.is_empty() { None } else { client.network() };
        let is_freed = |unblocked: &Unblocked| match unblocked {
            Unblocked::Account(account) => client.account == Some(*account),
            // A policy may count a whole network as one client, and freeing any of it frees it all.
            Unblocked::Network(freed) => {
                network.is_some_and(|own| freed.contains(&own) || own.contains(freed))
            }
        };
        let freeing = self.unblocks.iter().filter(|(unblocked, _)| is_freed(unblocked));
        freeing.map(|(_, (at, ()))| *at).max()
    }

    /// Keeps the later of the two times, or joins them if they adjoin.
    pub fn add_listening(&mut self, other: Listening) {
        let own = self.listening.unwrap_or(other);
        let (earlier, later) = if own.since <= other.since { (own, other) } else { (other, own) };
        self.listening = Some(if later.since - earlier.until <= LONGEST_GAP {
            Listening { since: earlier.since, until: earlier.until.max(later.until) }
        } else {
            later
        });
    }

    pub fn merge(&mut self, other: Detail) {
        self.breakdown.merge(other.breakdown);
        keep_latest(&mut self.polls, other.polls);
        keep_latest(&mut self.unblocks, other.unblocks);
        keep_latest(&mut self.wide_quotas, other.wide_quotas);
        keep_latest(&mut self.adaptive, other.adaptive);
        if let Some(listening) = other.listening {
            self.add_listening(listening);
        }
    }

    pub fn trim(&mut self, now: Timestamp) {
        self.breakdown.trim(now);
        // The last proxies to go are remembered for a day, since a fleet with none is not a healthy one.
        let latest = self.polls.values().map(|(at, _)| *at).max().unwrap_or(now).min(now);
        self.polls.retain(|_, (at, _)| latest - *at < HISTORY && is_recent(*at, Millis::DAY, now));
        cut(&mut self.polls, MAX_MEMBERS, |_, (at, _)| Reverse(*at));
        self.unblocks.retain(|_, (at, ())| is_recent(*at, HISTORY, now));
        cut(&mut self.unblocks, MAX_LISTED, |_, (at, ())| Reverse(*at));
        self.adaptive.retain(|_, (at, _)| is_recent(*at, Millis::MINUTE, now));
        cut(&mut self.adaptive, MAX_MEMBERS, |_, (at, _)| Reverse(*at));
        self.wide_quotas.retain(|_, (_, quota)| quota.ends > now);
        cut(&mut self.wide_quotas, MAX_LISTED, |_, (at, _)| Reverse(*at));
    }
}
