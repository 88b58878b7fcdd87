//! The proxies and limiters in the overview, and what is wrong with them.

use std::collections::BTreeSet;

use levee::telemetry::Stat;
use levee::wire::report::AdaptiveState;
use levee::{Millis, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Member, TrafficSummary};

/// A proxy that has reported traffic this recently is serving.
const SERVING_FOR: Millis = Millis(10_000);
/// A proxy that misses its calls for live rules for this long is gone.
const GONE_AFTER: Millis = Millis(10_000);
/// It may be calling another replica, which says so only every 30 s.
pub const GONE_AMONG_REPLICAS: Millis = Millis(45_000);
/// Nothing tells a proxy that has failed from one that was scaled away. So while others are left, its
/// going is a problem for only this long.
const MISSED_FOR: Millis = Millis::MINUTE.times(2);
/// The most proxies that one problem names.
const NAMED: usize = 3;

#[derive(Serialize, Deserialize)]
pub struct MemberRow {
    pub name: String,
    /// `None` for a limiter.
    pub state: Option<ProxyState>,
    pub silent_seconds: u64,
    /// Whether its policy file is that of the limiter that was asked.
    pub has_same_file: bool,
    /// `None` for a limiter, and for a proxy that has had no traffic lately.
    pub table_percent: Option<u32>,
    /// Where each of a proxy's adaptive policies stands.
    pub adaptive: Vec<AdaptiveState>,
    pub problems: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProxyState {
    Serving,
    Idle,
    /// It calls only when it has traffic, so it may be idle or gone.
    Silent,
    Gone,
}

impl MemberRow {
    /// Such as `origin: 18 in flight, overloaded`.
    pub fn adaptive_in_words(&self) -> impl Iterator<Item = String> {
        self.adaptive.iter().map(|AdaptiveState { policy, limit, is_overloaded }| {
            format!(
                "{policy}: {limit} in flight{}",
                if *is_overloaded { ", overloaded" } else { "" }
            )
        })
    }

    pub(super) fn is_running(&self) -> bool {
        matches!(self.state, Some(ProxyState::Serving | ProxyState::Idle))
    }
}

impl TrafficSummary {
    pub(super) fn limiters(&self, digest: u64, now: Timestamp) -> Vec<MemberRow> {
        let limiters = self.members.iter().filter(|(_, (_, member))| !member.is_proxy());
        limiters.map(|(id, (at, member))| self.row(*id, member, now - *at, digest)).collect()
    }

    /// Those that are running come first.
    pub(super) fn proxies(&self, digest: u64, now: Timestamp) -> Vec<MemberRow> {
        let reporting = self.members.iter().filter(|(_, (_, member))| member.is_proxy());
        let gone_after = self.gone_after();
        let ids: BTreeSet<u64> =
            reporting.map(|(id, _)| *id).chain(self.detail.polls.keys().copied()).collect();
        let mut rows: Vec<MemberRow> =
            ids.into_iter().filter_map(|id| self.proxy(id, digest, gone_after, now)).collect();
        rows.sort_by(|a, b| (!a.is_running(), &a.name).cmp(&(!b.is_running(), &b.name)));
        rows
    }

    /// Whether any proxy has asked for live rules lately.
    pub fn has_polling_proxy(&self, now: Timestamp) -> bool {
        let gone_after = self.gone_after();
        self.detail.polls.values().any(|(at, _)| now - *at < gone_after)
    }

    fn gone_after(&self) -> Millis {
        let limiters = self.members.values().filter(|(_, member)| !member.is_proxy());
        if limiters.count() > 1 { GONE_AMONG_REPLICAS } else { GONE_AFTER }
    }

    fn proxy(&self, id: u64, digest: u64, gone_after: Millis, now: Timestamp) -> Option<MemberRow> {
        let (report, poll) = (self.members.get(&id), self.detail.polls.get(&id));
        let reported_at = report.map(|(at, _)| *at);
        let heard_at = reported_at.max(poll.map(|(at, _)| *at))?;
        let member = match poll {
            // After a reload, the last report still has the old file's digest.
            Some((_, poll)) => Member {
                name: poll.name.clone(),
                digest: poll.digest,
                table_percent: report.and_then(|(_, member)| member.table_percent),
            },
            None => report?.1.clone(),
        };
        let state = match poll {
            _ if reported_at.is_some_and(|at| now - at < SERVING_FOR) => ProxyState::Serving,
            Some(_) if now - heard_at < gone_after => ProxyState::Idle,
            // A proxy cannot be blamed for a time in which no limiter was listening.
            Some((_, poll)) if !poll.is_transient && now - self.known_since(now) >= gone_after => {
                ProxyState::Gone
            }
            _ => ProxyState::Silent,
        };
        Some(MemberRow { state: Some(state), ..self.row(id, &member, now - heard_at, digest) })
    }

    fn row(&self, id: u64, member: &Member, silence: Millis, digest: u64) -> MemberRow {
        let has = |event: &&Stat| self.problems.contains_key(&(id, event.name().into()));
        let advice = Stat::ALL.iter().filter(has).filter_map(|event| event.advice());
        let adaptive = self
            .detail
            .adaptive
            .range((id, String::new())..)
            .take_while(|((proxy, _), _)| *proxy == id);
        MemberRow {
            adaptive: adaptive.map(|(_, (_, state))| state.clone()).collect(),
            name: format!("{} {:04x}", member.name, id >> 48).trim().into(),
            state: None,
            silent_seconds: silence.0 / 1_000,
            has_same_file: member.digest == digest,
            table_percent: member.table_percent,
            problems: advice.map(String::from).collect(),
        }
    }
}

impl Member {
    fn is_proxy(&self) -> bool {
        self.table_percent.is_some()
    }
}

/// A sentence for the proxies that are gone, one for those that run another file, and one for overload.
pub fn problems(proxies: &[MemberRow]) -> Vec<String> {
    let is_any_running = proxies.iter().any(MemberRow::is_running);
    let is_missed = |proxy: &&MemberRow| {
        proxy.state == Some(ProxyState::Gone)
            && (!is_any_running || proxy.silent_seconds < MISSED_FOR.whole_seconds())
    };
    let has_other_file = |proxy: &&MemberRow| proxy.is_running() && !proxy.has_same_file;
    let gone = sentence(
        proxies.iter().filter(is_missed),
        ["is", "are"],
        "gone, or cannot reach the limiter",
    );
    let other = sentence(
        proxies.iter().filter(has_other_file),
        ["runs", "run"],
        "another policy file than this limiter",
    );
    let sheds = |proxy: &&MemberRow| {
        proxy.state == Some(ProxyState::Serving)
            && proxy.adaptive.iter().any(|state| state.is_overloaded)
    };
    let shedding =
        sentence(proxies.iter().filter(sheds), ["finds", "find"], "an origin overloaded");
    gone.into_iter().chain(other).chain(shedding).collect()
}

fn sentence<'a>(
    proxies: impl Iterator<Item = &'a MemberRow>,
    [singular, plural]: [&str; 2],
    rest: &str,
) -> Option<String> {
    let names: Vec<&str> = proxies.map(|proxy| &*proxy.name).collect();
    Some(match names.len() {
        0 => return None,
        1 => format!("the proxy {} {singular} {rest}", names[0]),
        2..=NAMED => format!("the proxies {} {plural} {rest}", names.join(", ")),
        count => {
            let (named, more) = (names[..NAMED].join(", "), count - NAMED);
            format!("the proxies {named} and {more} more {plural} {rest}")
        }
    })
}
