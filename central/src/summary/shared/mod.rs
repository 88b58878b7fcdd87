//! Converts the traffic summary to and from the bytes that replicas share in Redis.

mod detail;
mod detail_format;
mod format;

use levee::account::AccountId;
use levee::algorithm::narrow;
use levee::telemetry::PolicyStat;
use levee::wire::report::Kind;
use levee::{Denomination, Timestamp};

use super::{Client, Counts, Member, Quota, Requests, TopClients, TrafficSummary};

/// The columns of [`format::PolicyCounts`], in their stored order.
const STORED_COLUMNS: [PolicyStat; 7] = [
    PolicyStat::Allowed,
    PolicyStat::Refused,
    PolicyStat::ShadowRefused,
    PolicyStat::Tagged,
    PolicyStat::Delayed,
    PolicyStat::Blocks,
    PolicyStat::Counted,
];

/// The shared summary is stored as two values, because replicas of 0.1.0 must find the first as they wrote it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Half {
    /// What 0.1.0 shares too.
    Board,
    /// Networks, user agents and paths, idle proxies, unblocks, and quotas in money or above 32 bits.
    Detail,
}

/// The summary that all replicas add to, with any sections that a later release has appended.
#[derive(Default)]
pub struct SharedSummary {
    summary: TrafficSummary,
    unknown_sections: Vec<format::Section>,
}

impl SharedSummary {
    /// Reads the board. `None` if the bytes are not one.
    pub fn decode(bytes: &[u8]) -> Option<SharedSummary> {
        let (stored, mut rest) = postcard::take_from_bytes(bytes).ok()?;
        let mut unknown_sections = Vec::new();
        while !rest.is_empty() {
            let (section, after) = postcard::take_from_bytes(rest).ok()?;
            unknown_sections.push(section);
            rest = after;
        }
        Some(SharedSummary { summary: from_stored(stored), unknown_sections })
    }

    /// Reads the other half. Bytes that are no such thing count as an empty one.
    pub fn with_detail(mut self, bytes: &[u8]) -> SharedSummary {
        self.summary.detail = detail::decode(bytes).unwrap_or_default();
        for (key, (seen_at, wide)) in &self.summary.detail.wide_quotas {
            if let Some((at, quota)) = self.summary.quotas.get_mut(key)
                && at == seen_at
            {
                (quota.limit, quota.remaining) = (wide.limit, wide.remaining);
                quota.denomination = wide.denomination;
            }
        }
        self
    }

    pub fn encode_detail(&self) -> Vec<u8> {
        detail::encode(&self.summary.detail)
    }

    /// Writes the board.
    pub fn encode(&self) -> Vec<u8> {
        let stored = postcard::to_extend(&to_stored(&self.summary), Vec::new());
        let append = |bytes, section| postcard::to_extend(section, bytes);
        stored
            .and_then(|bytes| self.unknown_sections.iter().try_fold(bytes, append))
            .expect("a summary can always be encoded")
    }

    /// Merges one replica's news in, and drops what is too old or too much.
    pub fn add(&mut self, news: TrafficSummary, now: Timestamp) {
        self.summary.merge(news);
        self.summary.trim(now);
    }

    pub fn into_summary(self) -> TrafficSummary {
        self.summary
    }
}

impl From<TrafficSummary> for SharedSummary {
    fn from(summary: TrafficSummary) -> SharedSummary {
        SharedSummary { summary, unknown_sections: Vec::new() }
    }
}

fn to_stored(summary: &TrafficSummary) -> format::Version1 {
    let TrafficSummary {
        timeline,
        top_clients,
        blocks,
        quotas,
        members,
        problems,
        resets,
        detail: _,
    } = summary;
    let timeline = timeline.iter().map(|(start, policies)| {
        let policies = policies.iter().map(|((policy, tiers), counts)| format::PolicyCounts {
            policy: policy.clone(),
            tiers: tiers.clone(),
            counts: STORED_COLUMNS.map(|column| counts[column as usize]),
        });
        format::Step { start: start.0, policies: policies.collect() }
    });
    let top_clients = top_clients.iter().map(|((minute, kind), top)| {
        let clients = top.clients.iter().map(|(client, requests)| format::ClientRequests {
            client: client.into(),
            count: requests.count,
            is_estimate: requests.is_estimate,
        });
        format::TopClients {
            minute: minute.0,
            kind: (*kind).into(),
            clients: clients.collect(),
            is_cut: top.is_cut,
        }
    });
    let blocks = blocks.iter().map(|(client, (at, ends))| format::Block {
        client: client.into(),
        seen_at: at.0,
        ends: ends.0,
    });
    let quotas = quotas.iter().map(|((account, policy), (at, quota))| format::Quota {
        account: account.0,
        policy: policy.clone(),
        seen_at: at.0,
        tier: quota.tier.clone(),
        limit: narrow(quota.denomination.amount(quota.limit).whole()),
        remaining: narrow(quota.denomination.amount(quota.remaining).whole()),
        ends: quota.ends.0,
        is_near: quota.is_near,
    });
    let members = members.iter().map(|(id, (at, member))| format::Member {
        id: *id,
        seen_at: at.0,
        name: member.name.clone(),
        digest: member.digest,
        table_percent: member.table_percent,
    });
    let problems = problems.iter().map(|((member, event), (at, ()))| format::Problem {
        member: *member,
        event: event.clone(),
        seen_at: at.0,
    });
    let resets = resets.iter().map(|(account, (at, number))| format::Reset {
        account: account.0,
        made_at: at.0,
        number: *number,
    });
    format::Version1 {
        timeline: timeline.collect(),
        top_clients: top_clients.collect(),
        blocks: blocks.collect(),
        quotas: quotas.collect(),
        members: members.collect(),
        problems: problems.collect(),
        resets: resets.collect(),
    }
}

fn from_stored(stored: format::Version1) -> TrafficSummary {
    let mut summary = TrafficSummary::default();
    for step in stored.timeline {
        for format::PolicyCounts { policy, tiers, counts: stored_counts } in step.policies {
            let mut counts = Counts::default();
            for (column, count) in STORED_COLUMNS.into_iter().zip(stored_counts) {
                counts[column as usize] = count;
            }
            summary.count(Timestamp(step.start), (policy, tiers), counts);
        }
    }
    for format::TopClients { minute, kind, clients, is_cut } in stored.top_clients {
        let clients = clients.into_iter().map(|entry| {
            (entry.client.into(), Requests { count: entry.count, is_estimate: entry.is_estimate })
        });
        let top = TopClients { clients: clients.collect(), is_cut };
        summary.top_clients.insert((Timestamp(minute), kind.into()), top);
    }
    for format::Block { client, seen_at, ends } in stored.blocks {
        summary.blocks.insert(client.into(), (Timestamp(seen_at), Timestamp(ends)));
    }
    for quota in stored.quotas {
        let format::Quota { account, policy, seen_at, tier, limit, remaining, ends, is_near } =
            quota;
        let quota = Quota {
            tier,
            limit: limit.into(),
            remaining: remaining.into(),
            denomination: Denomination::Count,
            ends: Timestamp(ends),
            is_near,
        };
        summary.quotas.insert((AccountId(account), policy), (Timestamp(seen_at), quota));
    }
    for format::Member { id, seen_at, name, digest, table_percent } in stored.members {
        summary.members.insert(id, (Timestamp(seen_at), Member { name, digest, table_percent }));
    }
    for format::Problem { member, event, seen_at } in stored.problems {
        summary.problems.insert((member, event), (Timestamp(seen_at), ()));
    }
    for format::Reset { account, made_at, number } in stored.resets {
        summary.resets.insert(AccountId(account), (Timestamp(made_at), number));
    }
    summary
}

impl From<&Client> for format::Client {
    fn from(client: &Client) -> format::Client {
        let Client { policy, label, account } = client.clone();
        format::Client { policy, label, account: account.map(|id| id.0) }
    }
}

impl From<format::Client> for Client {
    fn from(format::Client { policy, label, account }: format::Client) -> Client {
        Client { policy, label, account: account.map(AccountId) }
    }
}

impl From<Kind> for format::Kind {
    fn from(kind: Kind) -> format::Kind {
        match kind {
            Kind::Refused => format::Kind::Refused,
            Kind::Shadow => format::Kind::Shadow,
            Kind::Tagged => format::Kind::Tagged,
            Kind::Busy => format::Kind::Busy,
        }
    }
}

impl From<format::Kind> for Kind {
    fn from(kind: format::Kind) -> Kind {
        match kind {
            format::Kind::Refused => Kind::Refused,
            format::Kind::Shadow => Kind::Shadow,
            format::Kind::Tagged => Kind::Tagged,
            format::Kind::Busy => Kind::Busy,
        }
    }
}
