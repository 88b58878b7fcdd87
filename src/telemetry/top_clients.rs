//! The clients that a worker has seen most of since its last report to the limiter.

use super::sampler::Period;
use super::top_k::{Counted, TopK};
use crate::account::AccountId;
use crate::prelude::*;
use crate::time::Timestamp;
use crate::wire::report::{ClientSample, Kind};

/// A client under one policy. `Text` is borrowed until the client is listed.
#[derive(Default)]
pub struct Client<Text> {
    pub kind: Kind,
    pub policy: Text,
    pub label: Text,
    pub account: Option<AccountId>,
    pub blocked_until: Option<Timestamp>,
}

#[derive(Default)]
pub struct TopClients {
    /// From every request that was refused or over a limit.
    over_a_limit: TopK<Client<String>>,
    /// From samples of all requests.
    busy: TopK<Client<String>>,
}

impl TopClients {
    pub fn add(&mut self, client: &Client<&str>, requests: u64) {
        let top = if client.kind == Kind::Busy { &mut self.busy } else { &mut self.over_a_limit };
        let is_same = |listed: &Client<String>| {
            (listed.kind, &*listed.label, &*listed.policy)
                == (client.kind, client.label, client.policy)
        };
        if let Some(listed) = top.add(requests, is_same) {
            client.policy.clone_into(&mut listed.policy);
            client.label.clone_into(&mut listed.label);
            listed.kind = client.kind;
            listed.account = client.account;
            listed.blocked_until = client.blocked_until;
        }
    }

    /// `period` is that of the samples from which the busy clients were counted.
    pub fn take(&mut self, period: Period, now: Timestamp) -> Vec<ClientSample> {
        let busy = self.busy.take().map(|counted| Counted {
            requests: period.scale(counted.requests),
            is_whole: counted.is_whole && period.is_exact(),
            ..counted
        });
        let sample = |Counted { item, requests, is_whole }: Counted<Client<String>>| ClientSample {
            kind: item.kind,
            policy: item.policy,
            client: item.label,
            account: item.account,
            requests,
            is_exact: is_whole,
            blocked_for: item.blocked_until.map(|end| end - now),
        };
        self.over_a_limit.take().chain(busy).map(sample).collect()
    }
}
