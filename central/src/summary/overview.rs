//! The traffic summary as operators read it, in the dashboard and in `levee top`.

use levee::request::key::account_label;
use levee::telemetry::PolicyStat;
use levee::wire::report::{Dimension, Kind, REPORT_INTERVAL};
use serde::{Deserialize, Serialize};

pub use super::members::{MemberRow, ProxyState};
use super::shares::Comparison;
pub use super::shares::{ShareLists, ShareRow};
use super::*;
use crate::Figure;

/// The rows of a list of top clients or names that are shown, unless another limit is asked for.
const SHOWN: usize = 20;
pub const MAX_LIMIT: usize = 1_000;
/// How long after a step its counts are all in: one report, and a write and a read of Redis.
const STEP_SETTLES: Millis = Millis(REPORT_INTERVAL.0 + 3_000);

/// Counts are for the last five minutes. Times are Unix milliseconds.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Overview {
    /// Since when a limiter has been listening. A block from before then is listed only once its
    /// client is refused again.
    pub known_since: u64,
    /// The start of the time that the counts cover.
    pub counted_since: u64,
    /// The start of the traffic that each `share_before` is of.
    pub compared_with: Option<u64>,
    /// All requests, also those under no policy. For proxies of 0.1.0 it is a low estimate.
    pub requests: u64,
    /// The requests that were refused, each once, however many policies refused it. For proxies of
    /// 0.1.0 it is a low estimate.
    pub refused_requests: u64,
    /// The requests that got 403. They also count as refused, under their policy or the deny list.
    pub denied: u64,
    pub policies: Vec<PolicyRow>,
    pub refused: Vec<ClientRow>,
    pub shadow_refused: Vec<ClientRow>,
    pub tagged: Vec<ClientRow>,
    pub busiest: Vec<ClientRow>,
    pub networks: ShareLists,
    pub user_agents: ShareLists,
    pub paths: ShareLists,
    pub blocks: Vec<BlockRow>,
    pub near_quota: Vec<QuotaRow>,
    /// How many rows the limiter holds of each list that is cut off, such as `refused` or `paths.busiest`.
    pub totals: BTreeMap<String, usize>,
    /// Names `blocks` or `near_quota` if the limiter holds as many as it can, so that there may be more.
    pub full_lists: Vec<String>,
    pub proxies: Vec<MemberRow>,
    pub limiters: Vec<MemberRow>,
    /// What is wrong with the proxies, or with the store, the key directory or the files of the limiter
    /// that was asked.
    pub problems: Vec<String>,
}

/// What a live rule needs to match a row's requests.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RuleTarget {
    Targets(Vec<String>),
    When(Vec<String>),
}

#[derive(Serialize, Deserialize)]
pub struct PolicyRow {
    pub policy: String,
    /// Empty if it applies to every caller.
    pub tiers: Vec<String>,
    pub allowed: u64,
    pub refused: u64,
    pub shadow_refused: u64,
    pub tagged: u64,
}

#[derive(Serialize, Deserialize)]
pub struct ClientRow {
    pub client: String,
    /// `None` in the list of the busiest clients, which covers all policies.
    pub policy: Option<String>,
    pub requests: u64,
    pub is_estimate: bool,
    pub rule_target: Option<RuleTarget>,
}

#[derive(Serialize, Deserialize)]
pub struct BlockRow {
    pub client: String,
    pub policy: String,
    pub blocked_seconds: u64,
    pub rule_target: Option<RuleTarget>,
}

#[derive(Serialize, Deserialize)]
pub struct QuotaRow {
    pub client: String,
    pub policy: String,
    pub tier: Option<String>,
    pub limit: Figure,
    pub remaining: Figure,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_money: bool,
    pub reset_seconds: u64,
    pub rule_target: Option<RuleTarget>,
}

impl Overview {
    /// Cuts each list to `limit` rows, or by default the lists of top clients and names to 20. Top
    /// clients are cut for each policy, so that a flood under one hides nothing under another.
    pub fn limited_to(mut self, limit: Option<usize>) -> Overview {
        let (top, other) = (limit.unwrap_or(SHOWN), limit.unwrap_or(usize::MAX));
        let mut note = |name: String, total: usize, kept: usize| {
            if kept < total {
                self.totals.insert(name, total);
            }
        };
        for (name, rows) in [
            ("refused", &mut self.refused),
            ("shadow_refused", &mut self.shadow_refused),
            ("tagged", &mut self.tagged),
            ("busiest", &mut self.busiest),
        ] {
            let (total, mut shown) = (rows.len(), BTreeMap::new());
            rows.retain(|row| {
                *shown.entry(row.policy.clone()).and_modify(|count| *count += 1).or_insert(1) <= top
            });
            note(name.into(), total, rows.len());
        }
        for (name, lists) in [
            ("networks", &mut self.networks),
            ("user_agents", &mut self.user_agents),
            ("paths", &mut self.paths),
        ] {
            for (kind, rows) in [("busiest", &mut lists.busiest), ("refused", &mut lists.refused)] {
                note(format!("{name}.{kind}"), rows.len(), top);
                rows.truncate(top);
            }
        }
        note("blocks".into(), self.blocks.len(), other);
        self.blocks.truncate(other);
        note("near_quota".into(), self.near_quota.len(), other);
        self.near_quota.truncate(other);
        self
    }
}

/// A client as a row shows it.
struct Named {
    name: String,
    rule_target: Option<RuleTarget>,
}

impl Named {
    fn new(client: &Client, name_of: &dyn Fn(AccountId) -> Option<String>) -> Named {
        let name = client.account.and_then(name_of).unwrap_or_else(|| plain_label(&client.label));
        let target = match (client.account, network_in(&name)) {
            // A rule would take such an account's name for an address.
            (Some(account), Some(_)) => Some(account_label(account)),
            (Some(_), None) => Some(name.clone()),
            (None, _) => client.network().map(|_| client.label.clone()),
        };
        Named { name, rule_target: target.map(|target| RuleTarget::Targets(vec![target])) }
    }
}

impl TrafficSummary {
    /// Builds the overview, with every row that is known. `digest` identifies the limiter's policy
    /// file, and `name_of` gives an account's name from the key directory.
    pub fn overview(
        &self,
        digest: u64,
        name_of: &dyn Fn(AccountId) -> Option<String>,
        now: Timestamp,
    ) -> Overview {
        let name = |client: &Client| Named::new(client, name_of);
        let top = |kind| self.top(kind, &name);
        let block = |(client, (_, ends)): (&Client, &(Timestamp, Timestamp))| {
            let Named { name, rule_target } = name(client);
            let (policy, blocked_seconds) = (client.policy.clone(), (*ends - now).whole_seconds());
            BlockRow { client: name, policy, blocked_seconds, rule_target }
        };
        let mut blocks: Vec<BlockRow> = self.blocks.iter().map(block).collect();
        blocks.sort_by_key(|block| Reverse(block.blocked_seconds));
        let comparison = Comparison::new(&self.detail.breakdown, now);
        let proxies = self.proxies(digest, now);
        let near_quota = self.near_quota(&name, now);
        let full_lists = [("blocks", blocks.len()), ("near_quota", near_quota.len())]
            .into_iter()
            .filter(|(_, rows)| *rows >= MAX_LISTED)
            .map(|(list, _)| list.into())
            .collect();
        let policies = self.totals(now);
        // A proxy of 0.1.0 counts refusals only by policy.
        let by_one_policy = policies.iter().map(|policy| policy.refused).max().unwrap_or(0);
        Overview {
            known_since: self.known_since(now).0,
            counted_since: self.counted_since(now).0,
            compared_with: comparison.compared_with().map(|start| start.0),
            requests: comparison.lately.requests().saturating_add(comparison.lately.undescribed),
            refused_requests: comparison.lately.refused().max(by_one_policy),
            denied: comparison.lately.denied,
            policies,
            refused: top(Kind::Refused),
            shadow_refused: top(Kind::Shadow),
            tagged: top(Kind::Tagged),
            busiest: top(Kind::Busy),
            networks: comparison.lists(Dimension::Network),
            user_agents: comparison.lists(Dimension::UserAgent),
            paths: comparison.lists(Dimension::Path),
            blocks,
            near_quota,
            full_lists,
            totals: BTreeMap::new(),
            problems: members::problems(&proxies),
            proxies,
            limiters: self.limiters(digest, now),
        }
    }

    /// One policy's counts in each step, up to [`history_end`](TrafficSummary::history_end).
    pub fn history(&self, row: &PolicyRow, now: Timestamp) -> Vec<Counts> {
        let (series, end) = ((row.policy.clone(), row.tiers.clone()), Self::history_end(now));
        let first =
            self.timeline.keys().next().map_or(end, |first| *first).min(end - Millis::MINUTE);
        let counts = |step| self.timeline.get(&Timestamp(step))?.get(&series).copied();
        (first.0..end.0)
            .step_by(STEP.0 as usize)
            .map(|step| counts(step).unwrap_or_default())
            .collect()
    }

    /// The end of the last step whose reports have all arrived. A later one would be drawn as a dip.
    pub fn history_end(now: Timestamp) -> Timestamp {
        start_of(STEP, now - STEP_SETTLES)
    }

    pub(super) fn known_since(&self, now: Timestamp) -> Timestamp {
        self.detail.listening.map_or(now, |listening| listening.since)
    }

    pub(super) fn counted_since(&self, now: Timestamp) -> Timestamp {
        // Replicas may have counted before a gap in which none was running.
        let first_minute = self.detail.breakdown.minutes.keys().next().copied();
        let since = self.known_since(now);
        let before_gap = first_minute.filter(|minute| *minute + Millis::MINUTE <= since);
        before_gap.unwrap_or(since).max(lately_since(now))
    }

    /// The account that logs show by this label, if it has been seen lately.
    pub fn account_behind(&self, label: &str) -> Option<AccountId> {
        let clients =
            self.top_clients.values().flat_map(|top| top.clients.keys()).chain(self.blocks.keys());
        let mut accounts = clients
            .filter_map(|client| client.account)
            .chain(self.quotas.keys().map(|(account, _)| *account));
        accounts.find(|account| account_label(*account) == label)
    }

    fn totals(&self, now: Timestamp) -> Vec<PolicyRow> {
        let mut totals: BTreeMap<&Series, Counts> = BTreeMap::new();
        let since = lately_since(now);
        for (step, counted) in &self.timeline {
            for (series, counts) in counted {
                add_counts(
                    totals.entry(series).or_default(),
                    if *step >= since { counts } else { &[0; POLICY_STATS.len()] },
                );
            }
        }
        let row = |((policy, tiers), counts): (&Series, Counts)| PolicyRow {
            policy: policy.clone(),
            tiers: tiers.clone(),
            allowed: counts[PolicyStat::Allowed as usize],
            refused: counts[PolicyStat::Refused as usize],
            shadow_refused: counts[PolicyStat::ShadowRefused as usize],
            tagged: counts[PolicyStat::Tagged as usize],
        };
        let mut rows: Vec<PolicyRow> = totals.into_iter().map(row).collect();
        rows.sort_by_key(|row| Reverse((row.refused, row.shadow_refused, row.tagged, row.allowed)));
        rows
    }

    fn top(&self, kind: Kind, name: &dyn Fn(&Client) -> Named) -> Vec<ClientRow> {
        let mut all = TopClients::default();
        let minutes = self.top_clients.iter().filter(|((_, ranked), _)| *ranked == kind);
        minutes.for_each(|(_, top)| all.merge(top.clone()));
        let mut clients: Vec<(&Client, &Requests)> = all.clients.iter().collect();
        clients.sort_by_key(|(_, requests)| Reverse(requests.count));
        let row = |(client, requests): (&Client, &Requests)| {
            let Named { name, rule_target } = name(client);
            ClientRow {
                client: name,
                policy: unless_empty(&client.policy),
                requests: requests.count,
                is_estimate: requests.is_estimate,
                rule_target,
            }
        };
        clients.into_iter().map(row).collect()
    }

    fn near_quota(&self, name: &dyn Fn(&Client) -> Named, now: Timestamp) -> Vec<QuotaRow> {
        // Only proxies know the names in tokens.
        let sampled = self.top_clients.values().flat_map(|top| top.clients.keys());
        let sampled: BTreeMap<_, _> = sampled.map(|client| (client.account, client)).collect();
        let row = |((id, policy), (_, quota)): (&(AccountId, String), &(Timestamp, Quota))| {
            let unnamed =
                Client { policy: String::new(), label: account_label(*id), account: Some(*id) };
            let named = name(sampled.get(&Some(*id)).copied().unwrap_or(&unnamed));
            QuotaRow {
                client: named.name,
                rule_target: named.rule_target,
                policy: policy.clone(),
                tier: unless_empty(&quota.tier),
                limit: Figure::new(quota.limit, quota.denomination),
                remaining: Figure::new(quota.remaining, quota.denomination),
                is_money: quota.denomination == Denomination::Money,
                reset_seconds: (quota.ends - now).whole_seconds(),
            }
        };
        let mut near: Vec<_> = self.quotas.iter().filter(|(_, (_, quota))| quota.is_near).collect();
        near.sort_by_key(|(_, (_, quota))| {
            (quota.remaining.saturating_mul(1_000) / quota.limit.max(1), Reverse(quota.limit))
        });
        near.into_iter().map(row).collect()
    }
}

/// The start of the oldest minute whose counts are kept.
fn lately_since(now: Timestamp) -> Timestamp {
    start_of(Millis::MINUTE, now + Millis::MINUTE) - LATELY
}

/// Turns the label `account=NAME`, of an account from a JWT, into the name that `levee usage`
/// takes.
fn plain_label(label: &str) -> String {
    match label.strip_prefix("account=").filter(|name| !name.contains(',')) {
        Some(name) => percent_encoding::percent_decode_str(name).decode_utf8_lossy().into(),
        None => label.into(),
    }
}

fn unless_empty(name: &str) -> Option<String> {
    (!name.is_empty()).then(|| name.into())
}
