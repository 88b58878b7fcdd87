//! What a request asks of the policies that match it. The filter and the limiter's RLS front end
//! both go by this, and so arrive at the same counters.

use super::{Caller, Match, Matcher, Repeated};
use crate::account::{Account, AccountId, TierId, key_hash, subject_hash};
use crate::config::{CallerList, Config, Policy};
use crate::decision::Outcome;
use crate::prelude::*;
use crate::request::{self, Request};
use crate::terms::{OwnLimit, Terms};
use crate::time::Timestamp;
use crate::wire::{Credential, Hit, Item, Principal, Purpose};

/// The item that puts a request to every policy that matches it and is `included`, or else why the
/// request is turned away at once.
pub fn item_for_request(
    request: &impl Request,
    config: &Config,
    matcher: &mut Matcher,
    included: impl Fn(&Policy) -> bool,
    now: Timestamp,
) -> Result<Item, Outcome> {
    let (caller, mut matches) = (Caller::new(request, config), Vec::new());
    find_matches(&caller, config, matcher, now, &mut matches)?;
    matches.retain(|matched| config.policies.get(matched.policy).is_some_and(&included));
    let credential = needed_credential(&matches, &caller, config)?;
    let (mut hits, mut subject) = (Vec::with_capacity(matches.len()), Vec::new());
    for matched in matches {
        let Some(policy) = config.policies.get(matched.policy) else { continue };
        add_hits(matched, policy, &caller, &mut subject, &mut hits)?;
    }
    let principal = Principal {
        credential: credential.unwrap_or_default(),
        address: credential.and_then(|_| caller.address()),
    };
    Ok(Item { principal, purpose: Purpose::Decide, request: 0, hits })
}

impl From<Repeated> for Outcome {
    fn from(_: Repeated) -> Outcome {
        Outcome::RepeatedKey
    }
}

/// Replaces `matches` with the policies that apply to a request. The error is for a caller in `deny`.
pub(crate) fn find_matches(
    caller: &Caller<impl Request>,
    config: &Config,
    matcher: &mut Matcher,
    now: Timestamp,
    matches: &mut Vec<Match>,
) -> Result<(), Outcome> {
    matches.clear();
    if is_listed(&config.deny, caller, true) {
        return Err(Outcome::Denied);
    }
    if !is_listed(&config.exempt, caller, false) {
        matcher.find(&config.policies, caller, now, matches);
    }
    // A browser's preflight carries no key, and so spends no plan's units.
    let is_plan = |matched: &Match| {
        config.policies.get(matched.policy).is_some_and(|policy| {
            policy.needs_caller && policy.methods.is_empty() && !policy.is_adaptive()
        })
    };
    if matches.iter().any(is_plan)
        && request::is_preflight(caller.request)
        && !caller.has_key_header()
    {
        matches.retain(|matched| !is_plan(matched));
    }
    Ok(())
}

/// The request's credential, or `None` if it does not matter who the caller is.
pub(crate) fn needed_credential(
    matches: &[Match],
    caller: &Caller<impl Request>,
    config: &Config,
) -> Result<Option<Credential>, Repeated> {
    let mut policies = policies_of(matches, config);
    let denies_accounts = !config.deny.accounts.is_empty();
    let may_be_exempt = !config.exempt.accounts.is_empty() && !matches.is_empty();
    if !(denies_accounts || may_be_exempt || policies.clone().any(|policy| policy.needs_caller)) {
        return Ok(None);
    }
    let is_enforced = |policy: &Policy| policy.needs_caller && policy.is_enforced();
    match credential(caller, config) {
        Err(Repeated) if denies_accounts || policies.any(is_enforced) => Err(Repeated),
        credential => Ok(Some(credential.unwrap_or_default())),
    }
}

/// What the request offers to say who it is from.
pub(crate) fn credential(
    caller: &Caller<impl Request>,
    config: &Config,
) -> Result<Credential, Repeated> {
    let Some(claims) = &config.plans.identity else {
        return Ok(caller
            .api_key()?
            .map_or(Credential::None, |key| Credential::Key(key_hash(&key))));
    };
    let Some(name) = caller.request.claim(&claims.account) else { return Ok(Credential::None) };
    let tier = claims.tier.as_ref().and_then(|claim| caller.request.claim(claim));
    let tier = tier
        .map(|tier| TierId::of(&tier))
        .or(config.plans.anonymous_tier)
        .unwrap_or(TierId::of(b""));
    Ok(Credential::Account(Account { id: AccountId::of(&name), tier }))
}

/// The account that a request's token names, and what the token says of its terms.
pub fn claimed_terms(request: &impl Request, config: &Config) -> Option<(AccountId, Terms)> {
    let claims = config.plans.identity.as_ref()?;
    let (name, mut terms) = (request.claim(&claims.account)?, Terms::default());
    terms.set_name(&name);
    if let Some(day) = claims.billing_day.as_ref().and_then(|claim| request.claim(claim)) {
        terms.set_billing_day_from_text(&day);
    }
    if let Some(claim) = &claims.limits {
        request.claimed_limits(claim, &mut |policy, limit| terms.add_limit(policy, limit));
        if request.claim(claim).is_some() {
            // It is not an object. A limit for no policy has the limiter report that.
            terms.add_limit(b"", OwnLimit::UNREADABLE);
        }
    }
    Some((AccountId::of(&name), terms))
}

/// Hands `count` the subject of each of the request's counters under a policy, and whether that is free of
/// unverified addresses. `subject` is scratch space. A shadow policy never turns a request away, so it
/// counts one with a repeated key by its address.
pub(crate) fn for_each_subject<'a>(
    policy: &'a Policy,
    caller: &Caller<'a, impl Request>,
    subject: &mut Vec<u8>,
    mut count: impl FnMut(&[u8], bool),
) -> Result<(), Repeated> {
    let mut reading = 0;
    loop {
        match caller.subject(&policy.key, reading, subject) {
            Ok(found) => {
                count(subject, found.is_verified);
                reading += 1;
                if reading >= found.readings {
                    return Ok(());
                }
            }
            Err(Repeated) if policy.is_enforced() => return Err(Repeated),
            Err(Repeated) => {
                count(subject, false);
                return Ok(());
            }
        }
    }
}

/// Adds what a request asks of one policy. `subject` is scratch space.
pub(crate) fn add_hits<'a>(
    matched: Match,
    policy: &'a Policy,
    caller: &Caller<'a, impl Request>,
    subject: &mut Vec<u8>,
    hits: &mut Vec<Hit>,
) -> Result<(), Repeated> {
    let first = hits.len();
    let further = match policy.further_key().map(|(_, key)| caller.fingerprint(key)) {
        Some(Err(Repeated)) if policy.is_enforced() => return Err(Repeated),
        further => further.and_then(Result::ok),
    };
    let value = further.filter(|found| policy.distinct.is_some() && found.is_whole);
    let tenant = further.filter(|_| policy.fair_queue.is_some());
    for_each_subject(policy, caller, subject, |subject, is_verified| {
        hits.push(Hit {
            is_unverified: !is_verified,
            cost: matched.cost,
            account_check: matched.account_check,
            optional: matched.optional,
            value: value.map_or(0, |found| found.hash),
            tenant: tenant.map_or(0, |found| found.hash),
            ..Hit::without_cost(
                matched.policy,
                (!subject.is_empty()).then(|| subject_hash(subject)),
            )
        });
    })?;
    // A limiter that carries hits out in several rounds gives their results back in this order.
    hits.get_mut(first..).unwrap_or_default().sort_unstable_by_key(|hit| hit.parts);
    Ok(())
}

/// An unverified address may be anyone's, so it counts as listed where that is the safe answer. So
/// does an unverified certificate that names a listed identity: forging one can shut out only the forger.
fn is_listed(list: &CallerList, caller: &Caller<impl Request>, if_unverified: bool) -> bool {
    let by_address =
        || caller.address().map_or(if_unverified, |address| list.networks.contains(address));
    let by_identity = || {
        let request = caller.request;
        let is_named =
            request.presented_certificate().is_some_and(|id| list.spiffe_ids.contains(id));
        is_named && (if_unverified || request.certificate().is_some())
    };
    (!list.networks.is_empty() && by_address()) || (!list.spiffe_ids.is_empty() && by_identity())
}

pub fn policies_of<'c>(
    matches: &[Match],
    config: &'c Config,
) -> impl Iterator<Item = &'c Policy> + Clone {
    matches.iter().filter_map(|matched| config.policies.get(matched.policy))
}
