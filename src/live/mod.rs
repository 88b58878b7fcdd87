//! Live rules: the blocks, throttles and overrides that an operator adds to a running fleet.
//!
//! They are carried out by the same code as a policy file. [`apply`] makes a copy of the file with the
//! rules in it, and both the proxies and the limiter then run on that copy.

mod feed;
mod policies;
mod positions;

pub(crate) use feed::Feed;
pub use policies::added_policies;

use crate::config::{self, Config, Override};
pub use crate::local::clients_in;
use crate::prelude::*;
use crate::request::key::Part;
use crate::wire::live::{Effect, NewLimit};
use crate::{Denomination, Policy};

/// The most addresses, or IPv6 networks, whose counters one unblock clears under a policy. Counters are
/// stored under hashes, so each address has to be tried.
pub const MAX_UNBLOCKED: usize = 1_024;

/// The file with these rules in it, each with its id. Of two overrides of one limit, the later holds. The
/// digest and the positions of the file's own policies stay the same.
pub fn apply<'a>(file: &Config, rules: impl IntoIterator<Item = (u32, &'a Effect)>) -> Config {
    let rules: Vec<_> = rules.into_iter().collect();
    let mut config = file.clone();
    for (_, effect) in &rules {
        if let Effect::Override { account, policy, limit } = effect {
            let own = config.plans.live_overrides.entry(*account).or_default();
            own.insert(0, (policy.clone(), to_override(*limit)));
        }
    }
    let added = policies::build(file, &rules);
    config.counts_certificates |= added.iter().any(|policy| policy.reads(&Part::ClientCert));
    config.policies.extend(added);
    config
}

/// Says why a rule could not take effect under this file, as a sentence for the operator.
pub fn check(file: &Config, effect: &Effect) -> Result<(), String> {
    match effect {
        Effect::Block(target) => policies::check(file, target, None),
        Effect::Throttle(target, rate) => policies::check(file, target, Some(*rate)),
        Effect::Override { policy, limit, .. } => check_override(file, policy, *limit),
        Effect::Unblock(_) => Ok(()),
    }
}

fn check_override(file: &Config, name: &str, limit: NewLimit) -> Result<(), String> {
    let named: Vec<&Policy> = file.policies.iter().filter(|policy| policy.name == name).collect();
    if named.is_empty() {
        let names: Vec<&str> = file.policies.iter().map(|policy| &*policy.name).collect();
        let hint = config::suggestion(name, &names);
        return Err(format!("{} is no policy's name; {hint}", config::quoted(name)));
    }
    match named.iter().find_map(|policy| to_override(limit).problem(policy)) {
        Some(problem) => Err(format!("the override {problem}")),
        None => Ok(()),
    }
}

fn to_override(limit: NewLimit) -> Override {
    match limit {
        NewLimit::Units(units) => Override::Units(units, Denomination::Count),
        NewLimit::Money(units) => Override::Units(units, Denomination::Money),
        NewLimit::Percent(percent) => Override::Percent(percent),
        NewLimit::Unlimited => Override::Unlimited,
    }
}
