//! The fleet's recent traffic, in bounded memory, for the dashboard and `levee top`. It also
//! carries resets to proxies.
//!
//! Summaries can be merged in any order. So each replica gathers its own, and merges it into one
//! that all share.

mod blocks;
mod breakdown;
mod detail;
mod intake;
mod matched;
mod members;
pub mod overview;
mod replica;
mod sampler;
mod shared;
mod shares;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;

use detail::Detail;
use ipnet::IpNet;
use levee::account::AccountId;
use levee::telemetry::POLICY_STATS;
use levee::wire::report::{Kind, Reset};
use levee::{Denomination, Millis, Timestamp, Units};
pub use matched::Matched;
pub use replica::ReplicaSummary;
pub(crate) use sampler::SharedSampler;
pub use shared::{Half, SharedSummary};

/// The width of one bar in a chart.
pub const STEP: Millis = Millis(6_000);
pub const HISTORY: Millis = Millis::MINUTE.times(15);
/// The time that top clients and totals cover, in whole minutes.
pub const LATELY: Millis = Millis::MINUTE.times(5);
/// How long a reset is kept. It is long because a proxy hears of a reset only when it next has
/// traffic.
pub const RESETS_LAST: Millis = Millis::DAY;
/// For this long after a reset or an unblock, reports of the client's blocks are ignored, since the
/// proxy may not have heard of it yet.
const NEWS_TAKES: Millis = Millis(10_000);

const MAX_SERIES: usize = 64;
/// The most top clients that are kept of each kind, for each minute.
const MAX_CLIENTS: usize = 100;
const MAX_LISTED: usize = 200;
const MAX_MEMBERS: usize = 2_000;

/// A policy's name, and its tiers.
type Series = (String, Vec<String>);
pub type Counts = [u64; POLICY_STATS.len()];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Client {
    policy: String,
    /// The client as an access log shows it, with no secret in it.
    label: String,
    account: Option<AccountId>,
}

#[derive(Clone, Copy, Default)]
struct Requests {
    count: u64,
    is_estimate: bool,
}

#[derive(Clone, Default)]
struct TopClients {
    clients: BTreeMap<Client, Requests>,
    /// Whether any clients were dropped. One that comes back has lost its earlier count, so counts
    /// become estimates.
    is_cut: bool,
}

#[derive(Clone)]
struct Quota {
    tier: String,
    limit: Units,
    remaining: Units,
    denomination: Denomination,
    ends: Timestamp,
    is_near: bool,
}

#[derive(Clone)]
pub struct Member {
    pub name: String,
    /// The digest of its policy file.
    pub digest: u64,
    /// How full a proxy's table of counters is. `None` for a limiter.
    pub table_percent: Option<u32>,
}

/// Values with the time at which each was seen. A merge keeps the later one.
type Latest<K, V> = BTreeMap<K, (Timestamp, V)>;

#[derive(Clone, Default)]
pub struct TrafficSummary {
    /// Each policy's counts, by the start of each 6 s step.
    timeline: BTreeMap<Timestamp, BTreeMap<Series, Counts>>,
    /// The clients with the most requests, by the start of each minute.
    top_clients: BTreeMap<(Timestamp, Kind), TopClients>,
    /// Blocked clients, and when each block ends.
    blocks: Latest<Client, Timestamp>,
    quotas: Latest<(AccountId, String), Quota>,
    members: Latest<u64, Member>,
    /// Events that need an operator's attention, by proxy and the event's name.
    problems: Latest<(u64, String), ()>,
    resets: Latest<AccountId, u64>,
    detail: Detail,
}

impl TrafficSummary {
    pub fn merge(&mut self, other: TrafficSummary) {
        for (step, counted) in other.timeline {
            counted.into_iter().for_each(|(series, counts)| self.count(step, series, counts));
        }
        for (when, top) in other.top_clients {
            self.top_clients.entry(when).or_default().merge(top);
        }
        keep_latest(&mut self.blocks, other.blocks);
        keep_latest(&mut self.quotas, other.quotas);
        keep_latest(&mut self.members, other.members);
        keep_latest(&mut self.problems, other.problems);
        keep_latest(&mut self.resets, other.resets);
        self.detail.merge(other.detail);
    }

    /// Drops what is old, and cuts each list to its maximum length by dropping the least important
    /// entries.
    pub fn trim(&mut self, now: Timestamp) {
        let is_within = |span, at| is_recent(at, span, now);
        self.detail.trim(now);
        self.timeline.retain(|step, _| is_within(HISTORY, *step));
        self.timeline.values_mut().for_each(cut_series);
        self.top_clients.retain(|(minute, _), _| is_within(LATELY, *minute));
        self.top_clients.values_mut().for_each(TopClients::trim);

        self.resets.retain(|_, (at, _)| is_within(RESETS_LAST, *at));
        cut(&mut self.resets, MAX_LISTED, |_, (at, _)| Reverse(*at));
        let reset_at = |account: Option<AccountId>| Some(self.resets.get(&account?)?.0);
        self.blocks.retain(|client, (at, ends)| {
            let freed_at = reset_at(client.account).max(self.detail.unblocked_at(client));
            *ends > now && freed_at.is_none_or(|freed_at| *at > freed_at + NEWS_TAKES)
        });
        self.quotas.retain(|(account, _), (at, quota)| {
            quota.ends > now && reset_at(Some(*account)).is_none_or(|reset| *at > reset)
        });
        cut(&mut self.blocks, MAX_LISTED, |_, (_, ends)| Reverse(*ends));
        cut(&mut self.quotas, MAX_LISTED, |_, (at, quota)| Reverse((quota.is_near, *at)));

        self.members.retain(|_, (at, _)| is_within(HISTORY, *at));
        self.problems.retain(|_, (at, _)| is_within(Millis::MINUTE, *at));
        cut(&mut self.members, MAX_MEMBERS, |_, (at, _)| Reverse(*at));
        cut(&mut self.problems, MAX_MEMBERS, |_, (at, _)| Reverse(*at));
    }

    pub fn resets(&self) -> impl Iterator<Item = Reset> {
        self.resets
            .iter()
            .map(|(account, (_, number))| Reset { number: *number, account: *account })
    }

    /// Whether it says more than which limiters and proxies are still running.
    pub fn has_news(&self) -> bool {
        let TrafficSummary {
            timeline,
            top_clients,
            blocks,
            quotas,
            members,
            problems,
            resets,
            detail,
        } = self;
        let has_report = members.values().any(|(_, member)| member.table_percent.is_some());
        has_report
            || detail.has_news()
            || !timeline.is_empty()
            || !top_clients.is_empty()
            || !blocks.is_empty()
            || !quotas.is_empty()
            || !problems.is_empty()
            || !resets.is_empty()
    }

    /// The halves of the shared summary that it would add to.
    pub fn halves(&self) -> Vec<Half> {
        if self.detail.is_empty() { vec![Half::Board] } else { vec![Half::Board, Half::Detail] }
    }

    /// Drops the request counts of one half. Merging the rest of it a second time changes nothing.
    pub fn drop_counts(&mut self, half: Half) {
        match half {
            Half::Board => {
                self.timeline.clear();
                self.top_clients.clear();
            }
            Half::Detail => self.detail.breakdown = Default::default(),
        }
    }

    fn count(&mut self, step: Timestamp, series: Series, counts: Counts) {
        add_counts(self.timeline.entry(step).or_default().entry(series).or_default(), &counts);
    }
}

impl Client {
    /// The address or network, if the client is no more than that.
    fn network(&self) -> Option<IpNet> {
        network_in(&self.label)
    }
}

/// Reads a label that is an address or a network.
fn network_in(label: &str) -> Option<IpNet> {
    label.parse().ok().or_else(|| label.parse::<IpAddr>().ok().map(IpNet::from))
}

impl TopClients {
    fn add(&mut self, client: Client, more: Requests) {
        let requests = self.clients.entry(client).or_default();
        requests.count = requests.count.saturating_add(more.count);
        requests.is_estimate |= more.is_estimate || self.is_cut;
    }

    fn merge(&mut self, other: TopClients) {
        other.clients.into_iter().for_each(|(client, requests)| self.add(client, requests));
        self.is_cut |= other.is_cut;
    }

    fn trim(&mut self) {
        self.is_cut |= cut(&mut self.clients, MAX_CLIENTS, |_, requests| Reverse(requests.count));
    }
}

fn cut_series(counted: &mut BTreeMap<Series, Counts>) {
    cut(counted, MAX_SERIES, |_, [allowed, others @ ..]| {
        Reverse((others.iter().max().copied(), *allowed))
    });
}

fn add_counts(totals: &mut Counts, more: &Counts) {
    totals.iter_mut().zip(more).for_each(|(total, count)| *total = total.saturating_add(*count));
}

fn keep_latest<K: Ord, V>(own: &mut Latest<K, V>, other: Latest<K, V>) {
    for (key, entry) in other {
        if own.get(&key).is_none_or(|(at, _)| *at <= entry.0) {
            own.insert(key, entry);
        }
    }
}

/// Keeps the `most` entries that sort first by `order`. Returns whether any were dropped.
fn cut<K: Ord, V, O: Ord>(
    map: &mut BTreeMap<K, V>,
    most: usize,
    order: impl Fn(&K, &V) -> O,
) -> bool {
    let is_over = map.len() > most;
    if is_over {
        let mut entries: Vec<(K, V)> = std::mem::take(map).into_iter().collect();
        entries.select_nth_unstable_by_key(most, |(key, value)| order(key, value));
        map.extend(entries.into_iter().take(most));
    }
    is_over
}

/// Whether `at` is less than `span` ago. Replicas' clocks differ, so it may also be a little ahead.
fn is_recent(at: Timestamp, span: Millis, now: Timestamp) -> bool {
    now - at < span && at - now < Millis::MINUTE
}

fn start_of(period: Millis, time: Timestamp) -> Timestamp {
    time - Millis(time.0 % period.0)
}
