//! Turns live blocks and throttles into policies.

use crate::prelude::*;
use crate::wire::live::{Effect, Rate, Target};
use crate::{Config, Policy};

/// How many policies these rules add to a file. Each rule with conditions adds one. Addresses share one for
/// each rate, and so do accounts.
pub fn added_policies<'a>(effects: impl IntoIterator<Item = &'a Effect>) -> usize {
    groups(effects.into_iter().map(|effect| (0, effect))).len()
}

/// The rules that share a policy.
enum Group<'a> {
    Networks(Vec<ipnet::IpNet>),
    Accounts(Vec<crate::account::AccountId>),
    When(u32, &'a [(String, String)]),
}

/// Each group with its rate, or `None` if it blocks.
fn groups<'a>(rules: impl Iterator<Item = (u32, &'a Effect)>) -> Vec<(Option<Rate>, Group<'a>)> {
    let mut networks = alloc::collections::BTreeMap::<_, Vec<_>>::new();
    let mut accounts = alloc::collections::BTreeMap::<_, Vec<_>>::new();
    let mut conditions = Vec::new();
    for (id, effect) in rules {
        let (target, rate) = match effect {
            Effect::Block(target) => (target, None),
            Effect::Throttle(target, rate) => (target, Some(*rate)),
            Effect::Override { .. } | Effect::Unblock(_) => continue,
        };
        match target {
            Target::Network(network) => networks.entry(rate).or_default().push(*network),
            Target::Account(account) => accounts.entry(rate).or_default().push(*account),
            Target::When(entries) => conditions.push((rate, Group::When(id, entries))),
        }
    }
    let networks = networks.into_iter().map(|(rate, all)| (rate, Group::Networks(all)));
    let accounts = accounts.into_iter().map(|(rate, all)| (rate, Group::Accounts(all)));
    networks.chain(accounts).chain(conditions).collect()
}

pub(super) fn build(_: &Config, _: &[(u32, &Effect)]) -> Vec<Policy> {
    Vec::new()
}

pub(super) fn check(_: &Config, _: &Target, _: Option<Rate>) -> Result<(), String> {
    Ok(())
}
