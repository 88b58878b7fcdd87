//! One limit, and the requests that it applies to.

use super::name;
use crate::account::{AccountId, TierId};
use crate::algorithm::{Obedience, Penalty, Reputation};
use crate::config::{Body, Condition, Cost, Count, FairQueue, Settlement, Tiers};
use crate::hash::stable_hash;
use crate::prelude::*;
use crate::request::body::FieldName;
use crate::request::body::llm::Measure;
use crate::request::key::{Key, Part};
use crate::request::route::{Fit, Pattern};
use crate::request::{self, Request};
use crate::{Algorithm, Amount, Denomination, Millis, Rule, Timestamp, Units};

#[derive(Clone, Debug)]
pub struct Policy {
    pub name: String,
    pub description: Option<String>,
    /// A hash of what makes this policy's counters the same after a reload: its name, key,
    /// prefixes, algorithm and window, and whether it counts money.
    pub identity: u64,
    /// An empty list means all routes. The same goes for `methods` and `hosts`.
    pub routes: Vec<Pattern>,
    pub except_routes: Vec<Pattern>,
    pub methods: Vec<String>,
    pub hosts: Vec<String>,
    pub when: Option<Condition>,
    pub unless: Option<Condition>,
    /// The time from which it no longer applies.
    pub until: Option<Timestamp>,
    pub key: Key,
    pub tiers: Tiers,
    /// Whether it has a tier, or has `account` in its key or its conditions.
    pub needs_caller: bool,
    pub scope: Scope,
    /// With this, a proxy decides from its copy of a central counter, and tells the limiter this often.
    pub sync_every: Option<Millis>,
    pub unit: Unit,
    pub limit: Limit,
    /// The IANA name of the zone whose midnights start its windows. `None` is UTC.
    pub time_zone: Option<String>,
    pub cost: Cost,
    pub count: Option<Count>,
    /// The part whose different values are counted, in place of requests.
    pub distinct: Option<Key>,
    pub penalty: Option<Penalty>,
    pub fair_queue: Option<FairQueue>,
    pub obedience: Option<Obedience>,
    pub reputation: Option<Reputation>,
    /// What happens to a request that is over the limit, if its key is among those in `enforced`.
    pub action: Action,
    pub settlement: Settlement,
    pub enforced: Share,
    pub advertise: bool,
    /// The body of its refusals, if that is not the file's.
    pub response: Option<Body>,
}

/// What a policy counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Request,
    /// Each whole message that a client sends on a socket whose handshake the policy matches.
    WebSocketMessage,
}

/// What is left to check of a policy's conditions once the caller's account is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AccountCheck {
    /// The `account` of `when`, and an `unless` that names nothing else.
    #[default]
    Usual,
    /// Also the `account` of an `unless` whose other entries hold for this request.
    DecidesUnless,
    /// Nothing, as a proxy that knew the account has checked all.
    Done,
}

/// At which point in a request's life a policy is decided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// By the proxy, as soon as the request's headers arrive.
    Arrival,
    /// By the proxy, once it knows who the caller is. So is any policy that needs more
    /// than one counter, or that counts messages.
    Identified,
    /// By the central limiter.
    Central,
}

/// Who keeps a policy's counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Each proxy keeps its own.
    Proxy,
    /// The central limiter keeps them for all proxies. A strict policy gives out no leases.
    Central { on_failure: OnFailure, is_strict: bool },
}

#[derive(Clone, Copy, Debug)]
pub enum Limit {
    Finite(Rule),
    /// If the policy has a window, this has the rule that an account's override fills in.
    Unlimited(Option<Rule>),
    /// `action: "deny"`. Nothing is counted, and every request that the policy matches gets 403.
    Deny,
}

impl Limit {
    /// `None` if it counts nothing.
    pub fn rule(self) -> Option<Rule> {
        match self {
            Limit::Finite(rule) => Some(rule),
            Limit::Unlimited(_) | Limit::Deny => None,
        }
    }

    /// Its algorithm and window, which an unlimited policy can have too.
    pub fn shape(self) -> Option<Rule> {
        match self {
            Limit::Finite(rule) => Some(rule),
            Limit::Unlimited(rule) => rule,
            Limit::Deny => None,
        }
    }
}

/// What a central policy does without a response from the limiter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnFailure {
    Local,
    Open,
    Closed,
}

/// What becomes of a request that is over a policy's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    Refuse,
    /// It goes on, with a header that tells the origin.
    Tag,
    /// It goes on, and is only reported.
    Shadow,
}

/// A share of a policy's keys, in hundredths of a percent. A shadow policy enforces on none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Share(pub u16);

impl Share {
    pub const NONE: Share = Share(0);
    pub const ALL: Share = Share(10_000);
}

impl Policy {
    /// Whether it is enforced for any share of its clients. Otherwise it is a shadow.
    pub fn is_enforced(&self) -> bool {
        self.enforced != Share::NONE
    }

    /// A policy that no file has: each proxy applies `limit` to each address whose request meets `when`.
    pub(crate) fn for_each_address(name: String, when: Condition, limit: Limit) -> Policy {
        let key = Key { parts: vec![Part::Ip], ..Key::default() };
        Policy {
            identity: name::counters_identity(&name, &key, limit.shape(), Denomination::Count),
            name,
            description: None,
            routes: Vec::new(),
            except_routes: Vec::new(),
            methods: Vec::new(),
            hosts: Vec::new(),
            needs_caller: when.names_account(),
            when: Some(when),
            unless: None,
            until: None,
            key,
            tiers: Tiers::Untiered,
            scope: Scope::Proxy,
            sync_every: None,
            unit: Unit::Request,
            limit,
            time_zone: None,
            cost: Cost::flat(1),
            count: None,
            distinct: None,
            penalty: None,
            fair_queue: None,
            obedience: None,
            reputation: None,
            action: Action::Refuse,
            settlement: Settlement::AtOnce,
            enforced: Share::ALL,
            advertise: false,
            response: None,
        }
    }

    pub fn rule(&self) -> Option<Rule> {
        self.limit.rule()
    }

    pub fn shape(&self) -> Option<Rule> {
        self.limit.shape()
    }

    pub fn has_overage(&self) -> bool {
        self.rule().is_some_and(|rule| rule.overage > 0)
    }

    pub fn denies(&self) -> bool {
        matches!(self.limit, Limit::Deny)
    }

    pub fn counts_messages(&self) -> bool {
        self.unit == Unit::WebSocketMessage
    }

    pub fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.when.iter().chain(&self.unless)
    }

    pub fn is_adaptive(&self) -> bool {
        self.fair_queue.as_ref().is_some_and(|queue| queue.is_adaptive)
    }

    /// The identity of something that is stored beside each of its counters.
    pub fn identity_for(&self, purpose: &str) -> u64 {
        stable_hash(&[&self.identity.to_le_bytes(), purpose.as_bytes()])
    }

    /// The parts that it reads beside those of its key, with the field that names them.
    pub fn further_key(&self) -> Option<(&'static str, &Key)> {
        let tenant = self.fair_queue.as_ref().map(|queue| ("fair_by", &queue.fair_by));
        self.distinct.as_ref().map(|value| ("count", value)).or(tenant)
    }

    /// The key by which logs name whom it refuses. Where all share one counter, its tenants say more.
    pub fn key_of_clients(&self) -> &Key {
        let queue = self.fair_queue.as_ref().filter(|_| self.key.parts == [Part::Global]);
        queue.map_or(&self.key, |queue| &queue.fair_by)
    }

    /// The parts of a request that it names in any field.
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        let further = self.further_key().map_or(&[][..], |(_, key)| &key.parts);
        self.key.parts.iter().chain(further).chain(self.conditions().flat_map(Condition::parts))
    }

    /// The fields of the body that it names.
    pub fn body_fields(&self) -> impl Iterator<Item = &FieldName> {
        self.parts().filter_map(|part| match part {
            Part::Body(name) => Some(name),
            _ => None,
        })
    }

    /// Whether it can be decided only once the request's body has been read.
    pub fn reads_body(&self) -> bool {
        self.cost.body.is_some() || self.body_fields().next().is_some()
    }

    /// Whether it refuses a body that is larger than `max_body`.
    pub fn needs_whole_body(&self) -> bool {
        self.body_fields().next().is_some()
            || (self.cost.body.is_some() && self.cost.llm().is_none())
    }

    /// Whether its units are millionths of the prices' currency.
    pub fn counts_money(&self) -> bool {
        self.cost.llm().is_some_and(|llm| llm.measure == Measure::Money)
    }

    pub fn denomination(&self) -> Denomination {
        if self.counts_money() { Denomination::Money } else { Denomination::Count }
    }

    /// So many of its units, as people read them.
    pub fn amount(&self, units: Units) -> Amount {
        self.denomination().amount(units)
    }

    /// The first of its fields that reads the body, for an error message.
    pub fn field_reading_body(&self) -> Option<&'static str> {
        let reads = |condition: &Option<Condition>| {
            condition.iter().flat_map(Condition::parts).any(Part::is_in_body)
        };
        let fields = [
            ("key", self.key.parts.iter().any(Part::is_in_body)),
            ("when", reads(&self.when)),
            ("unless", reads(&self.unless)),
            ("cost", self.cost.body.is_some()),
        ];
        let further =
            self.further_key().map(|(field, key)| (field, key.parts.iter().any(Part::is_in_body)));
        fields.into_iter().chain(further).find(|(_, reads)| *reads).map(|(field, _)| field)
    }

    pub fn is_decided_on_arrival(&self) -> bool {
        self.stage() == Stage::Arrival
    }

    pub fn reads(&self, part: &Part) -> bool {
        self.parts().any(|own| own == part)
    }

    /// The first of its fields that needs to know who the caller is, for an error message.
    pub(super) fn field_needing_caller(&self) -> &'static str {
        if self.tiers != Tiers::Untiered {
            "tier"
        } else if self.when.as_ref().is_some_and(Condition::names_account) {
            "when"
        } else if self.unless.as_ref().is_some_and(Condition::names_account) {
            "unless"
        } else if self.key.parts.contains(&Part::Account) {
            "key"
        } else {
            match &self.fair_queue {
                Some(queue) if !queue.priority.is_empty() => "priority",
                Some(queue) if !queue.weights.is_empty() => "weights",
                _ => self.further_key().map_or("key", |(field, _)| field),
            }
        }
    }

    pub fn has_ended(&self, now: Timestamp) -> bool {
        self.until.is_some_and(|until| until <= now)
    }

    /// Whether both its tiers and its conditions let it apply to this caller.
    pub fn covers_caller(
        &self,
        tier: Option<TierId>,
        account: Option<AccountId>,
        check: AccountCheck,
    ) -> bool {
        self.tiers.cover(tier) && self.covers_account(account, check)
    }

    /// Whether its conditions let it apply to a caller with this account, or with none.
    fn covers_account(&self, account: Option<AccountId>, check: AccountCheck) -> bool {
        let spares = |unless: &Condition| {
            (check == AccountCheck::DecidesUnless || unless.names_only_account())
                && unless.holds_for_account(account)
        };
        check == AccountCheck::Done
            || (self.when.as_ref().is_none_or(|when| when.holds_for_account(account))
                && !self.unless.as_ref().is_some_and(spares))
    }

    pub fn is_central(&self) -> bool {
        self.scope != Scope::Proxy
    }

    pub fn syncs(&self) -> bool {
        self.sync_every.is_some()
    }

    /// The date under which units that are spent now are reported. A bucket takes off what has refilled
    /// since that date, from each worker's sum alike. So its synced units date from when they are sent,
    /// or every worker would get the bucket's whole rate.
    pub(crate) fn date_of_usage(&self, now: Timestamp) -> Timestamp {
        let is_bucket = || self.shape().is_some_and(|rule| rule.algorithm.is_bucket());
        now + self.sync_every.filter(|_| is_bucket()).unwrap_or_default()
    }

    pub fn stage(&self) -> Stage {
        if self.is_central() {
            Stage::Central
        } else if self.needs_caller
            || self.counts_messages()
            || self.further_key().is_some()
            || self.obedience.is_some()
        {
            Stage::Identified
        } else {
            Stage::Arrival
        }
    }

    /// Whether it cannot be applied to a request whose path is unknown.
    pub fn needs_path(&self) -> bool {
        !self.routes.is_empty() || self.parts().any(Part::is_in_path)
    }

    pub fn counts_grpc_statuses(&self) -> bool {
        self.count.as_ref().is_some_and(|count| !count.grpc_statuses.is_empty())
    }

    pub fn holds_permits(&self) -> bool {
        self.shape().is_some_and(|rule| rule.holds_permits())
    }

    pub fn queues(&self) -> bool {
        self.shape().is_some_and(|rule| rule.queues())
    }

    /// The field that needs more than RLS's one call, if any does.
    pub fn beyond_rls(&self) -> Option<&'static str> {
        if self.obedience.is_some() {
            return Some("obey_retry_after");
        }
        if self.distinct.is_some() {
            return Some("count");
        }
        let field = match &self.count {
            Some(_) => "count",
            None if self.cost.response_header.is_some() || self.cost.llm().is_some() => "cost",
            None => "algorithm",
        };
        (self.settlement != Settlement::AtOnce).then_some(field)
    }

    /// What a request is charged before its response is known.
    pub fn up_front(&self, cost: Units) -> Units {
        if self.count.as_ref().is_some_and(|count| !count.reserves) { 0 } else { cost }
    }

    /// Whether a response can take back some of what its request was charged. A client's offence may
    /// then rest on requests in flight, and is withdrawn if the refund of one makes room.
    pub fn withdraws_offences(&self) -> bool {
        self.settlement == Settlement::OnResponse && (self.count.is_none() || self.reserves())
    }

    /// Whether a request is charged while nobody knows if it counts.
    pub fn reserves(&self) -> bool {
        self.count.as_ref().is_some_and(|count| count.reserves)
    }

    /// Whether the limiter holds those reservations, unless it is slow or down.
    pub fn reserves_at_limiter(&self) -> bool {
        self.reserves() && self.is_central() && !self.syncs()
    }

    /// The units that must fit for a request to pass. A request whose cost the response will name needs
    /// at least one. In a queue it needs only one, since its cost just sets how long the next request waits.
    pub fn needed(&self, cost: Units) -> Units {
        if self.queues() {
            cost.min(1)
        } else {
            cost.max(self.cost.response_header.is_some().into())
        }
    }

    /// `None` for a policy that the proxy decides alone.
    pub fn on_failure(&self) -> Option<OnFailure> {
        match self.scope {
            Scope::Proxy => None,
            Scope::Central { on_failure, .. } => Some(on_failure),
        }
    }

    pub fn falls_back_locally(&self) -> bool {
        self.on_failure() == Some(OnFailure::Local)
    }

    /// Whether what a late call has charged is compared with what its request has cost. Permits and
    /// places in a queue are of no account once their time has passed.
    pub fn corrects_late_calls(&self) -> bool {
        self.is_central() && !self.holds_permits() && !self.queues()
    }

    /// Whether the limiter should also learn what a request cost that it never saw. Values cannot be
    /// added up, so those of a whole outage would take unbounded memory.
    pub fn is_charged_later(&self) -> bool {
        self.corrects_late_calls() && self.distinct.is_none()
    }

    /// Whether a worker may spend units that the limiter debited ahead.
    pub fn allows_leases(&self) -> bool {
        matches!(self.scope, Scope::Central { is_strict: false, .. })
            && self.settlement == Settlement::AtOnce
            && self.distinct.is_none()
            && self.obedience.is_none()
            && !self.syncs()
            && self.shape().is_some_and(|rule| rule.algorithm != Algorithm::SlidingLog)
    }

    /// Whether the limiter keeps each account's periods under it, for `levee export usage`.
    pub fn is_billed(&self) -> bool {
        let is_long = |rule: Rule| rule.window.length() >= Millis::DAY && !rule.holds_permits();
        self.is_central()
            && self.counts_accounts()
            && self.distinct.is_none()
            && self.shape().is_some_and(is_long)
    }

    /// The rule under which an unlimited account's use is added up, if the policy is billed.
    pub fn unlimited_rule(&self) -> Option<Rule> {
        let shape = self.shape().filter(|_| self.is_billed())?;
        let algorithm = Algorithm::FixedWindow;
        Some(Rule { algorithm, limit: algorithm.max_units(), burst: 0, ..shape })
    }

    /// The action for one subject, which is `Shadow` outside the share that `enforce_percent` picks. The hash
    /// has no secret, so every proxy picks the same subjects, and a larger share keeps those of a smaller one.
    pub fn action_for(&self, subject: &[u8]) -> Action {
        let is_enforced = self.enforced == Share::ALL
            || stable_hash(&[self.name.as_bytes(), subject]) % u64::from(Share::ALL.0)
                < u64::from(self.enforced.0);
        if is_enforced { self.action } else { Action::Shadow }
    }

    /// `None` if the request is for none of the policy's hosts.
    pub(crate) fn host_fit(&self, request: &impl Request) -> Option<Fit> {
        let covers =
            |host: &[u8]| self.hosts.iter().any(|pattern| host_matches(pattern.as_bytes(), host));
        if self.hosts.is_empty() || covers(request::host(request)) {
            Some(Fit::Direct)
        } else {
            request::forwarded_hosts(request).any(covers).then_some(Fit::Implied)
        }
    }
}

pub(crate) fn host_matches(pattern: &[u8], host: &[u8]) -> bool {
    match pattern.strip_prefix(b"*") {
        Some(ending) => host
            .rchunks(ending.len().max(1))
            .next()
            .unwrap_or_default()
            .eq_ignore_ascii_case(ending),
        None => host.eq_ignore_ascii_case(pattern),
    }
}
