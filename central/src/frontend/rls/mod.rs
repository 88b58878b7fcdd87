//! The front end for Envoy's rate-limit protocol, RLS v3. It uses the same counters as Levee's own
//! filter.
//!
//! A call's descriptors become items, and their results become the response. Only `grpc` does I/O,
//! so the harness runs the rest.

pub mod entries;
#[cfg(feature = "server")]
pub(super) mod grpc;
mod response;
mod samples;

use entries::Described;
use levee::account::{Account, AccountId, TierId};
use levee::config::{AccountCheck, Share, quoted};
use levee::matching::claimed_terms;
use levee::wire::rls::messages::{Descriptor, RateLimitRequest};
use levee::wire::rls::{CLIENT, POLICY, PROBE, TIER};
use levee::wire::{Credential, Hit, Item, MAX_ITEMS, Principal, Purpose};
use levee::{Config, Outcome, Timestamp};

use crate::Limiter;
use crate::backend::Backend;
use crate::engine::rules::Rules;

/// Why a call gets a gRPC error.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("{0}")]
    Invalid(String),
    #[error("the store or the key directory did not answer")]
    Unavailable,
}

/// One request that a call asks about.
struct Question {
    /// The position of the request's item, or its outcome if it needs no item.
    item: Result<usize, Outcome>,
    /// Whether the caller is Levee's filter, which names the counter and acts on the response itself.
    is_direct: bool,
    /// Whether its hits count even if it is refused. Envoy reports what a finished request has cost
    /// as a descriptor's own hits, and nothing in the call tells that from a request that waits.
    always_counts: bool,
    /// The entry `remote_address`, or nothing.
    address: Vec<u8>,
    /// Present if the request was picked as a sample.
    sample: Option<samples::Sample>,
}

/// An RLS call that has been turned into items, and waits for their results.
pub struct Inquiry {
    pub rules: Rules,
    pub items: Vec<Item>,
    questions: Vec<Question>,
    /// For each descriptor, the position of its request in `questions`.
    places: Vec<usize>,
}

impl<B: Backend + ?Sized> Limiter<B> {
    pub fn inquire(&self, call: &RateLimitRequest, now: Timestamp) -> Result<Inquiry, CallError> {
        self.read_rls(call, now).map_err(|problem| {
            self.warn_of_rls_caller(&problem);
            CallError::Invalid(problem)
        })
    }

    fn read_rls(&self, call: &RateLimitRequest, now: Timestamp) -> Result<Inquiry, String> {
        let rules = self.own_rules();
        let config = &*rules.file;
        if call.domain != config.central.domain {
            let [given, own] = [&call.domain, &config.central.domain].map(|domain| quoted(domain));
            return Err(format!("the domain {given} is unknown; central.domain is {own}"));
        }
        if call.descriptors.is_empty()
            || call
                .descriptors
                .iter()
                .map(|descriptor| descriptor.entries.len().max(1))
                .sum::<usize>()
                > MAX_ITEMS
        {
            return Err(format!(
                "a call needs at least one descriptor, and may have up to {MAX_ITEMS} entries"
            ));
        }
        let mut requests: Vec<Described> = Vec::new();
        let places = call
            .descriptors
            .iter()
            .map(|descriptor| self.join(descriptor, call, config, &mut requests));
        let places = places.collect::<Result<_, _>>()?;

        let needs_room = requests.iter().any(|request| request.hits == 0);
        let (mut items, mut questions) = (Vec::new(), Vec::new());
        for request in &requests {
            let item = match request.value(POLICY) {
                Some(name) => Ok(direct_item(name, request)?),
                None if request.value(PROBE).is_some() => Err(Outcome::Admitted),
                None => self.described_item(request, &rules, now)?,
            };
            let item = item.map(|mut item| {
                if needs_room {
                    // A route that the policy file makes free must pass when nothing is left.
                    item.hits.retain(|hit| hit.cost > 0);
                }
                item.hits
                    .iter_mut()
                    .for_each(|hit| hit.cost = hit.cost.saturating_mul(request.hits));
                items.push(item);
                items.len() - 1
            });
            questions.push(Question {
                item,
                is_direct: request.value(POLICY).is_some(),
                always_counts: request.has_own_hits,
                address: request.value(entries::ADDRESS).unwrap_or_default().into(),
                sample: self.sample(request, now),
            });
        }
        let mut terms = rules.terms.clone();
        if config.plans.identity.is_some() {
            terms.tell(requests.iter().filter_map(|request| claimed_terms(request, config)));
        }
        Ok(Inquiry { rules: Rules { needs_room, terms, ..rules }, items, questions, places })
    }

    /// Envoy's actions often spread one request over several descriptors. So a descriptor joins the
    /// first request that it does not contradict, and nothing is charged twice. Returns its position.
    fn join<'a>(
        &self,
        descriptor: &'a Descriptor,
        call: &RateLimitRequest,
        config: &'a Config,
        requests: &mut Vec<Described<'a>>,
    ) -> Result<usize, String> {
        if descriptor.is_negative_hits {
            return Err("is_negative_hits is not supported".into());
        }
        if descriptor.limit.is_some() {
            self.warn_of_rls_caller(
                "a descriptor's own limit is ignored, as the policy file has the limits",
            );
        }
        let hits = descriptor.hits_addend.unwrap_or(call.hits_addend.max(1).into());
        let agrees = |request: &Described| {
            let mut pairs = request
                .entries
                .iter()
                .flat_map(|old| descriptor.entries.iter().map(move |new| (old, new)));
            let is_read = |key: &[u8]| {
                entries::is_known(key)
                    || [POLICY, TIER, CLIENT].iter().any(|own| own.as_bytes() == key)
            };
            request.hits == hits
                && pairs.all(|(old, new)| {
                    old.key != new.key || old.value == new.value || !is_read(&old.key)
                })
        };
        let place = requests.iter().position(agrees).unwrap_or_else(|| {
            requests.push(Described { entries: Vec::new(), hits, has_own_hits: false, config });
            requests.len() - 1
        });
        requests[place].entries.extend(&descriptor.entries);
        requests[place].has_own_hits |= descriptor.hits_addend.is_some();
        Ok(place)
    }

    fn described_item(
        &self,
        request: &Described,
        rules: &Rules,
        now: Timestamp,
    ) -> Result<Result<Item, Outcome>, String> {
        for entry in request.entries.iter().filter(|entry| !entries::is_known(&entry.key)) {
            self.warn_of_rls_caller(&format!(
                "the entry {} is unknown, and is ignored",
                quoted(&String::from_utf8_lossy(&entry.key))
            ));
        }
        if !request.entries.iter().any(|entry| entries::is_known(&entry.key)) {
            return Err("a descriptor has no entry that Levee knows; `levee export envoy --rls` writes the actions".into());
        }
        if rules.own.reads_path && request.value("path").is_none() {
            self.warn_of_rls_caller(
                "a call has no entry \"path\", so policies with a route do not apply to it, and the key \"path\" counts it as /",
            );
        }
        if request.value(entries::ADDRESS).is_none() {
            self.warn_of_rls_caller("a call has no entry \"remote_address\", so it shares one counter with all such calls wherever addresses are counted");
        }
        let is_carried = |policy: &levee::Policy| entries::obstacle(policy).is_none();
        let item = levee::item_for_request(
            request,
            request.config,
            &mut rules.own.matcher(),
            is_carried,
            now,
        );
        Ok(item.map(|item| without_needless_hits(item, request.config)))
    }
}

/// A request that is denied whoever sent it needs no lookup and no counter. Any other denial is known only
/// with the caller, and what the request was charged is then given back.
fn without_needless_hits(mut item: Item, config: &Config) -> Item {
    let denies_anyone = |hit: &Hit| {
        let policy = &config.policies[hit.policy];
        policy.denies() && !policy.needs_caller
    };
    let is_enforced = |hit: &Hit| config.policies[hit.policy].enforced == Share::ALL;
    let may_be_exempt =
        !config.exempt.accounts.is_empty() && item.principal.credential != Credential::None;
    if !may_be_exempt && item.hits.iter().any(|hit| denies_anyone(hit) && is_enforced(hit)) {
        item.hits.retain(denies_anyone);
        item.principal = Principal::default();
    }
    item
}

/// The item for a descriptor from Levee's own filter, which names the policy and the counter's
/// subject. The subject is passed as an account's id, because that is used as a subject unchanged.
fn direct_item(name: &[u8], request: &Described) -> Result<Item, String> {
    let subject = request.value(CLIENT).and_then(|client| hex::FromHex::from_hex(client).ok());
    let id = AccountId(
        subject.ok_or("a descriptor with \"policy\" needs \"client\", in 32 hex digits")?,
    );
    let account = Account { id, tier: TierId::of(request.value(TIER).unwrap_or_default()) };
    let (config, tier) = (request.config, request.config.plans.tier_of(Some(account)));
    let is_meant = |policy: &levee::Policy| {
        policy.name.as_bytes() == name
            && policy.tiers.cover(tier)
            && policy.is_central()
            && policy.beyond_rls().is_none()
            // The subject may be an address's, which must get no overage.
            && !policy.has_overage()
    };
    let policy = config.policies.iter().position(is_meant).ok_or_else(|| {
        format!(
            "there is no central policy {} for RLS to count",
            quoted(&String::from_utf8_lossy(name))
        )
    })?;
    let hit = Hit {
        is_unverified: true,
        cost: 1,
        account_check: AccountCheck::Done,
        ..Hit::without_cost(policy, None)
    };
    let principal = Principal { credential: Credential::Account(account), address: None };
    Ok(Item { principal, purpose: Purpose::Decide, request: 0, hits: vec![hit] })
}
