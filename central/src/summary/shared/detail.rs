//! Converts the summary's second half to and from its stored form.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use levee::account::AccountId;
use levee::wire::report::{AdaptiveState, Dimension, MAX_NAME_BYTES, Selection};
use levee::{Denomination, Timestamp};

use super::detail_format as format;
use crate::summary::breakdown::{Breakdown, List, Slot};
use crate::summary::detail::{Detail, Listening, Poll, Unblocked, WideQuota};

pub fn encode(detail: &Detail) -> Vec<u8> {
    let Detail {
        breakdown: Breakdown { minutes, steps },
        polls,
        unblocks,
        listening,
        wide_quotas,
        adaptive,
    } = detail;
    let lists = minutes.values().chain(steps.values()).flat_map(|slot| slot.lists.values());
    let names: BTreeSet<&String> = lists.flat_map(|list| list.rows.keys()).collect();
    let positions: BTreeMap<&String, usize> = names.iter().copied().zip(0..).collect();
    let stored_slot = |(start, slot): (&Timestamp, &Slot)| {
        let lists = slot.lists.iter().map(|((dimension, selection), list)| format::List {
            dimension: (*dimension).into(),
            is_of_refused: *selection == Selection::Refused,
            requests: list.requests,
            rows: list.rows.iter().map(|(name, count)| (positions[name], *count)).collect(),
            is_estimate: list.is_estimate,
        });
        let (denied, undescribed) = (slot.denied, slot.undescribed);
        format::Slot { start: start.0, lists: lists.collect(), denied, undescribed }
    };
    let polls = polls.iter().map(|(proxy, (at, poll))| format::Poll {
        proxy: *proxy,
        seen_at: at.0,
        name: poll.name.clone(),
        digest: poll.digest,
        is_transient: poll.is_transient,
    });
    let unblocks = unblocks.iter().map(|(unblocked, (at, ()))| match unblocked {
        Unblocked::Network(network) => {
            (format::Unblocked::Network(network.addr(), network.prefix_len()), at.0)
        }
        Unblocked::Account(account) => (format::Unblocked::Account(account.0), at.0),
    });
    let adaptive = adaptive.iter().map(|((proxy, _), (at, state))| format::AdaptiveLimit {
        proxy: *proxy,
        policy: state.policy.clone(),
        seen_at: at.0,
        limit: state.limit,
        is_overloaded: state.is_overloaded,
    });
    let stored = format::Version1 {
        adaptive: adaptive.collect(),
        names: names.into_iter().cloned().collect(),
        minutes: minutes.iter().map(stored_slot).collect(),
        steps: steps.iter().map(stored_slot).collect(),
        polls: polls.collect(),
        unblocks: unblocks.collect(),
        listening: listening.map(|Listening { since, until }| (since.0, until.0)),
    };
    let mut wide_quotas =
        wide_quotas.iter().map(|((account, policy), (at, quota))| format::WideQuota {
            account: account.0,
            policy: policy.clone(),
            seen_at: at.0,
            limit: quota.limit,
            remaining: quota.remaining,
            is_money: quota.denomination == Denomination::Money,
            ends: quota.ends.0,
        });
    postcard::to_extend(&stored, Vec::new())
        .and_then(|bytes| {
            wide_quotas.try_fold(bytes, |bytes, quota| postcard::to_extend(&quota, bytes))
        })
        .expect("a summary can always be encoded")
}

pub fn decode(bytes: &[u8]) -> Option<Detail> {
    let (stored, mut rest) = postcard::take_from_bytes::<format::Version1>(bytes).ok()?;
    let mut detail = Detail {
        breakdown: Breakdown {
            minutes: read_slots(stored.minutes, &stored.names)?,
            steps: read_slots(stored.steps, &stored.names)?,
        },
        listening: (stored.listening)
            .map(|(since, until)| Listening { since: Timestamp(since), until: Timestamp(until) }),
        ..Detail::default()
    };
    for format::Poll { proxy, seen_at, name, digest, is_transient } in stored.polls {
        detail.polls.insert(proxy, (Timestamp(seen_at), Poll { name, digest, is_transient }));
    }
    for format::AdaptiveLimit { proxy, policy, seen_at, limit, is_overloaded } in stored.adaptive {
        let state = AdaptiveState { policy: policy.clone(), limit, is_overloaded };
        detail.adaptive.insert((proxy, policy), (Timestamp(seen_at), state));
    }
    for (unblocked, at) in stored.unblocks {
        let unblocked = match unblocked {
            format::Unblocked::Network(address, length) => {
                Unblocked::Network(IpNet::new(address, length).ok()?)
            }
            format::Unblocked::Account(account) => Unblocked::Account(AccountId(account)),
        };
        detail.unblocks.insert(unblocked, (Timestamp(at), ()));
    }
    while !rest.is_empty() {
        let (stored, after) = postcard::take_from_bytes(rest).ok()?;
        let format::WideQuota { account, policy, seen_at, limit, remaining, is_money, ends } =
            stored;
        let denomination = if is_money { Denomination::Money } else { Denomination::Count };
        let quota = WideQuota { limit, remaining, denomination, ends: Timestamp(ends) };
        detail.wide_quotas.insert((AccountId(account), policy), (Timestamp(seen_at), quota));
        rest = after;
    }
    Some(detail)
}

fn read_slots(stored: Vec<format::Slot>, names: &[String]) -> Option<BTreeMap<Timestamp, Slot>> {
    let row = |(position, count): (usize, u64)| {
        Some((names.get(position).filter(|name| name.len() <= MAX_NAME_BYTES)?.clone(), count))
    };
    let list = |list: format::List| {
        let selection = if list.is_of_refused { Selection::Refused } else { Selection::All };
        let rows = list.rows.into_iter().map(row).collect::<Option<_>>()?;
        let (requests, is_estimate) = (list.requests, list.is_estimate);
        Some(((list.dimension.into(), selection), List { requests, rows, is_estimate }))
    };
    let slot = |format::Slot { start, lists, denied, undescribed }| {
        let lists = lists.into_iter().map(list).collect::<Option<_>>()?;
        Some((Timestamp(start), Slot { lists, denied, undescribed }))
    };
    stored.into_iter().map(slot).collect()
}

impl From<Dimension> for format::Dimension {
    fn from(dimension: Dimension) -> format::Dimension {
        match dimension {
            Dimension::Address => format::Dimension::Address,
            Dimension::Network => format::Dimension::Network,
            Dimension::UserAgent => format::Dimension::UserAgent,
            Dimension::Path => format::Dimension::Path,
        }
    }
}

impl From<format::Dimension> for Dimension {
    fn from(dimension: format::Dimension) -> Dimension {
        match dimension {
            format::Dimension::Address => Dimension::Address,
            format::Dimension::Network => Dimension::Network,
            format::Dimension::UserAgent => Dimension::UserAgent,
            format::Dimension::Path => Dimension::Path,
        }
    }
}
