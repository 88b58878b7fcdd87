//! Finds out whether the caller of an open socket has been blocked or denied since its handshake.

use crate::account::{Access, Identity};
use crate::config::{Action, Config, Policy};
use crate::decision::{Assessment, Decision, Outcome, PenaltyState};
use crate::exchange::Context;
use crate::local::{CounterStore, Owner};
use crate::matching::{self, Caller, Match, Matcher};
use crate::prelude::*;
use crate::request::Request;
use crate::time::Millis;
use crate::wire::{Credential, Item, Principal, Purpose};

#[derive(Default)]
pub(super) struct Review {
    /// It admits the caller, or tells why the socket has to close.
    pub decision: Decision,
    pub is_exempt: bool,
    /// Whether the result can change while the rules stay the same, as when a penalty starts.
    pub is_provisional: bool,
}

impl Review {
    /// Holds a handshake to the denials in its caller's policy file, and to the penalties that are running.
    /// It charges nothing, and waits for nothing. If it `may_ask`, what the limiter alone knows is asked
    /// for, and a later review finds the answer.
    pub fn of<'a>(
        caller: &Caller<'a, impl Request>,
        matcher: &mut Matcher,
        may_ask: bool,
        context: &mut Context<impl CounterStore>,
    ) -> Review {
        let (config, mut review, mut matches) = (caller.config(), Review::default(), Vec::new());
        if let Err(outcome) =
            matching::find_matches(caller, config, matcher, context.now, &mut matches)
        {
            review.decision.outcome = outcome;
            return review;
        }
        let policy_of = |matched: &Match| config.policies.get(matched.policy);
        let is_counted = matches.iter().filter_map(policy_of).any(Policy::counts_messages);
        matches.retain(|matched| policy_of(matched).is_some_and(can_shut_out));
        let credential = if is_counted && !config.exempt.accounts.is_empty() {
            matching::credential(caller, config).ok()
        } else {
            matching::needed_credential(&matches, caller, config).ok().flatten()
        };
        review.is_provisional = !matches.is_empty() || credential.is_some();

        let may_ask = may_ask && context.config.has_limiter() && context.client.is_healthy();
        let identity = identify(credential.unwrap_or_default(), may_ask, context);
        let account = identity.and_then(|identity| identity.account);
        let access = identity.unwrap_or_default().access.max(config.access_of(account));
        review.decision.account = account;
        match access {
            Access::Denied => review.decision.outcome = Outcome::Denied,
            Access::Exempt => review.is_exempt = true,
            // A key that has yet to be looked up may be an exempt account's.
            Access::Limited if identity.is_none() && !config.exempt.accounts.is_empty() => {}
            Access::Limited => {
                for matched in matches {
                    if let Some(policy) = policy_of(&matched)
                        && applies(policy, matched, identity, config)
                    {
                        review.add(matched, policy, caller, may_ask, context);
                    }
                }
            }
        }
        review
    }

    fn add<'a>(
        &mut self,
        matched: Match,
        policy: &'a Policy,
        caller: &Caller<'a, impl Request>,
        may_ask: bool,
        context: &mut Context<impl CounterStore>,
    ) {
        if policy.denies() {
            return self.decision.add_denial(matched.policy, policy);
        }
        let (account, address, now) = (self.decision.account, caller.address(), context.now);
        let terms = context.client.terms().of(account);
        let Some(rule) = caller.config().plans.rule_for(policy, account, terms) else { return };
        let mut look_at = |owner: Owner| {
            if let Some(left) = context.local.running_block(policy, owner, now) {
                let blocked = Assessment::new(Action::Refuse, None, PenaltyState::Blocked(left));
                self.decision.add(blocked.status(matched.policy, &rule, 0, Millis::ZERO));
            }
        };
        // A handshake with a repeated key has no counter of its own that could be blocked.
        let (mut subject, mut hits) = (Vec::new(), Vec::new());
        if policy.is_decided_on_arrival() {
            let _ =
                matching::for_each_subject(policy, caller, &mut subject, |subject, is_verified| {
                    look_at(Owner::of(policy, None, subject, is_verified));
                });
            return;
        }
        let _ = matching::add_hits(matched, policy, caller, &mut subject, &mut hits);
        for hit in &hits {
            let subject = policy.subject(hit.parts, account, address);
            let is_verified = policy.is_verified(!hit.is_unverified, account, address);
            look_at(Owner::of(policy, account, &subject, is_verified));
        }
        // The answer leaves a block that another proxy's request has started among this proxy's own.
        if may_ask && policy.is_central() && caller.config().digest == context.config.digest {
            let credential = account.map_or(Credential::None, Credential::Account);
            let principal =
                Principal { credential, address: address.filter(|_| account.is_none()) };
            let item = Item { principal, purpose: Purpose::Renew, request: 0, hits };
            context.client.backlog().post(item, now);
        }
    }
}

fn can_shut_out(policy: &Policy) -> bool {
    (policy.denies() || policy.penalty.is_some())
        && policy.action == Action::Refuse
        && policy.is_enforced()
        && !policy.reads_body()
}

/// `None` if the proxy has never heard whose the key is.
fn identify(
    credential: Credential,
    may_ask: bool,
    context: &mut Context<impl CounterStore>,
) -> Option<Identity> {
    let (cache, backlog) = context.client.cache_and_backlog();
    if let Some(identity) = cache.identify(credential, backlog, context.now) {
        return Some(identity);
    }
    if may_ask {
        let principal = Principal { credential, address: None };
        let item = Item { principal, purpose: Purpose::Renew, request: 0, hits: Vec::new() };
        backlog.post(item, context.now);
    }
    context.local.store().last_identity(&credential.key()?)
}

fn applies(policy: &Policy, matched: Match, identity: Option<Identity>, config: &Config) -> bool {
    let Some(Identity { account, .. }) = identity else { return !policy.needs_caller };
    let tier = config.plans.tier_of(account);
    policy.covers_caller(tier, account.map(|account| account.id), matched.account_check)
}
