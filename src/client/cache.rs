//! What a worker keeps of the limiter's responses, so that most requests need no call and an outage
//! does not start from nothing.

use alloc::sync::Arc;

use super::copies::{Copies, Told};
use super::identities::Identities;
use super::leases::{Grant, Leases, Renewal};
use super::protocol::Form;
use super::protocol::ItemReply;
use super::{Backlog, Charged, KnownTerms, Surroundings};
use crate::account::{Account, AccountId, Identity, KeyHash, Subject};
use crate::algorithm::{Rule, Units, Window};
use crate::config::{Config, Policy};
use crate::decision::LimitStatus;
use crate::hash::Hashed;
use crate::local::{
    Counter, CounterStore, LocalCharge, LocalLimiter, Owner, RefusalCache, is_lasting,
};
use crate::prelude::*;
use crate::telemetry::PolicyStat;
use crate::terms::Terms;
use crate::time::{Millis, Timestamp};
use crate::wire::{CounterRef, CounterResult, Credential, Hit, Item, Note, Principal, Purpose};

/// A policy's position in the file, and a subject under it.
pub(super) type CounterKey = (usize, Hashed<16>);

/// A refusal by the limiter, which holds for requests of this cost or more.
#[derive(Clone, Copy)]
struct Refusal {
    cost: Units,
    status: LimitStatus,
    heard_at: Timestamp,
}

pub struct Cache {
    config: Arc<Config>,
    identities: Identities,
    terms: KnownTerms,
    leases: Leases,
    copies: Copies,
    refusals: RefusalCache<CounterKey, Refusal>,
}

impl Cache {
    pub(super) fn new(config: Arc<Config>) -> Cache {
        Cache {
            config,
            identities: Identities::new(),
            terms: KnownTerms::new(),
            leases: Leases::new(),
            copies: Copies::new(),
            refusals: RefusalCache::new(),
        }
    }

    pub(super) fn set_config(&mut self, config: Arc<Config>) {
        self.config = config;
    }

    pub fn terms(&self) -> &KnownTerms {
        &self.terms
    }

    pub(super) fn set_terms(&mut self, account: AccountId, terms: Option<Arc<Terms>>) {
        self.terms.set(account, terms);
    }

    /// Who a caller is. `None` if only the limiter can tell.
    pub fn identify(
        &mut self,
        credential: Credential,
        backlog: &mut Backlog,
        now: Timestamp,
    ) -> Option<Identity> {
        match credential {
            Credential::None => Some(Identity::default()),
            Credential::Account(account) => Some(Identity {
                account: Some(account),
                access: self.config.access_of(Some(account)),
            }),
            Credential::Key(key) => {
                let identity = self.identities.get(&key, now)?;
                if self.identities.start_refresh_if_due(&key, now) {
                    backlog.post(lookup(Principal { credential, address: None }), now);
                }
                Some(identity)
            }
        }
    }

    /// Has the limiter asked about a key whose requests go by what it last was.
    pub fn refresh_identity(
        &mut self,
        principal: Principal,
        backlog: &mut Backlog,
        now: Timestamp,
    ) {
        if principal.credential.key().is_some_and(|key| self.identities.start_recall(&key, now)) {
            backlog.post(lookup(principal), now);
        }
    }

    /// Whether the limiter last said that the key is nobody's, however long ago.
    pub fn was_invalid(&self, key: &KeyHash) -> bool {
        self.identities.was_invalid(key)
    }

    pub fn may_have_refusals(&self, now: Timestamp) -> bool {
        self.refusals.may_have_any(now)
    }

    /// The status that the limiter has just given such a request, if that was a refusal.
    pub fn refusal(
        &self,
        policy: usize,
        subject: Subject,
        cost: Units,
        now: Timestamp,
    ) -> Option<LimitStatus> {
        let refusal = self.refusals.get(&(policy, Hashed(subject)), now)?;
        (cost >= refusal.cost).then(|| refusal.status.after(now - refusal.heard_at))
    }

    /// Takes a request's cost from a lease if one has that much, and has the lease renewed in time.
    pub fn spend_lease(
        &mut self,
        counter: CounterRef,
        subject: Subject,
        cost: Units,
        backlog: &mut Backlog,
        now: Timestamp,
    ) -> Option<(Grant, LimitStatus)> {
        let (grant, mut status, renewal) =
            self.leases.take(&(counter.policy, Hashed(subject)), cost, now)?;
        // The status is that of another request. This one is overage only if the account was already past its limit.
        status.overage.is_needed = cost > 0 && status.overage.used > 0;
        match renewal {
            Renewal::NotYet => {}
            Renewal::Soon => backlog.post(counter.item(Purpose::Renew, cost), now),
            Renewal::Now => backlog.post_urgently(counter.item(Purpose::Renew, cost), now),
        }
        Some((grant, status))
    }

    /// Gives back what [`Cache::spend_lease`] took for a request that is then refused.
    pub fn refund_to_lease(&mut self, taken: Grant, backlog: &mut Backlog, now: Timestamp) {
        let counter = taken.counter();
        let policy = self.config.policies.get(counter.policy);
        let is_back = policy.is_some_and(|own| self.leases.put_back(&key_of(counter, own), &taken));
        if !is_back {
            backlog.post(taken.into_refund(), now);
        }
    }

    pub fn has_leases(&self) -> bool {
        !self.leases.is_empty()
    }

    /// The units of a counter that this worker has on lease.
    pub fn leased_units(&self, policy: usize, subject: Subject) -> Units {
        self.leases.holding(&(policy, Hashed(subject)))
    }

    pub(super) fn return_ended_leases(&mut self, backlog: &mut Backlog, now: Timestamp) {
        for refund in self.leases.sweep(now) {
            backlog.post(refund, now);
        }
    }

    /// Adds to an outgoing item how many units the worker would like to lease, and how many it holds.
    pub(super) fn ask_for_leases(&mut self, item: &mut Item, now: Timestamp) {
        let is_identified = item.principal.credential.key().is_none();
        if !(is_identified && matches!(item.purpose, Purpose::Decide | Purpose::Renew)) {
            return;
        }
        for hit in &mut item.hits {
            let policy = self.config.policies.get(hit.policy);
            if let Some(policy) = policy.filter(|policy| policy.allows_leases()) {
                let key = key_of(CounterRef::of(item.principal, hit), policy);
                (hit.want, hit.holding) = self.leases.wish(&key, policy, hit.cost, now);
            }
        }
    }

    /// Changes what the limiter has charged a request into `actual` units in the proxy's copy, which
    /// could otherwise keep a reservation for the length of an outage.
    pub fn correct_copy(
        &self,
        charged: &Charged,
        actual: Units,
        local: &mut LocalLimiter<impl CounterStore>,
        now: Timestamp,
    ) {
        let Charged { counter: CounterRef { principal, policy, parts }, units, receipt } = *charged;
        let Some(receipt) = receipt.filter(|_| actual != units) else { return };
        let Some(policy) = self.config.policies.get(policy).filter(|policy| has_copy(policy))
        else {
            return;
        };
        // Until a refund has reached the limiter, a count could put its units back into a synced copy for good.
        if policy.syncs() && actual < units {
            return;
        }
        let account = principal.credential.account();
        let terms = self.terms.of(account);
        let Some(rule) = self.config.plans.rule_for(policy, account, terms) else { return };
        let subject = policy.subject(parts, account, principal.address);
        let owner = Owner::of(policy, account, &subject, true);
        let copy = local.counter(policy, local.with_period(rule, policy, owner, terms, now), owner);
        local.correct(LocalCharge::new(copy, units, receipt.at), actual, now);
    }

    /// Takes in the reply to an item of a call that left at `sent_at`.
    pub(super) fn learn(
        &mut self,
        item: &Item,
        reply: &ItemReply,
        (sent_at, form): (Timestamp, Form),
        around: &mut Surroundings<impl CounterStore>,
    ) {
        // Later responses may have overtaken an overdue one. Only its leases matter, which have to go back.
        let is_overdue = around.now - sent_at > self.config.central.overdue_after();
        if let Some(key) = item.principal.credential.key().filter(|_| !is_overdue) {
            self.learn_identity(key, reply, sent_at, around);
        }
        let (Ok(result), config) = (&reply.result, Arc::clone(&self.config)) else { return };
        let (account, now) = (result.identity.account, around.now);
        let is_late = now - sent_at > config.central.timeout;
        for (hit, counter) in result.counters_of(&item.hits) {
            let (Some(counter), Some(policy)) = (counter, config.policies.get(hit.policy)) else {
                continue;
            };
            let subject = policy.subject(hit.parts, account, item.principal.address);
            let key = (hit.policy, Hashed(subject));
            let reference = CounterRef::of(item.principal.resolved(result.identity), hit);
            let is_billed = form.ends_leases() && policy.is_billed() && account.is_some();
            self.leases.learn(key, (reference, is_billed), counter, hit.want > 0, sent_at, now);
            if is_overdue {
                continue;
            }
            // A guess's refusal has had its wait cut short, so it is not the address's own.
            if !result.is_guess && !policy.syncs() {
                self.learn_refusal(key, policy, hit, counter, sent_at, now);
            }
            let refund = item.purpose.refunded().map(|receipt| (receipt, hit.cost));
            if refund.is_some() {
                self.refusals.remove(&key);
            }
            let owner = Owner::of(policy, account, &subject, true);
            if let Some((offences, is_new)) = counter.offences {
                around.stats.add_for_policy(hit.policy, PolicyStat::Blocks, is_new.into());
                // A refund may have withdrawn the very block that was stored while it was under way.
                let knows_more_from = if refund.is_some() { now + Millis(1) } else { sent_at };
                around.local.mirror_offences(policy, owner, offences, knows_more_from, now);
            }
            let Some(copy) = self.copy_of(policy, owner, account, counter, around) else {
                continue;
            };
            // The limiter leases at most half of what remains. Just after an outage it may not know what
            // other workers have spent, so a lease that breaks that rule by the copy goes back unused.
            if counter.lease.is_some_and(|(units, _)| {
                around.local.is_ahead_without_room(&copy, units.saturating_mul(2), now)
            }) {
                self.leases.end_newest(&key);
            }
            let told = Told { policy, result: counter, cost: hit.cost, refund, sent_at, is_late };
            self.copies.update(around.local, copy, told, now);
            if hit.value != 0 && counter.receipt.is_some() {
                around.local.mirror_value(copy, hit.value, refund.is_none(), now);
            }
        }
    }

    fn learn_identity(
        &mut self,
        key: KeyHash,
        reply: &ItemReply,
        sent_at: Timestamp,
        around: &mut Surroundings<impl CounterStore>,
    ) {
        let identity = match (&reply.result, &reply.note) {
            (Ok(result), _) if !result.is_guess => result.identity,
            (_, Some(Note::Identified(identity))) => *identity,
            _ => return,
        };
        if let Some(account) = identity.account {
            let shared = reply.terms.as_deref().filter(|terms| terms.bear_on_limits());
            // A key in steady use whose account still has no terms has nothing to tell the other workers.
            let is_as_before = shared.is_none()
                && !self.terms.of(Some(account)).is_some_and(Terms::bear_on_limits)
                && self.identities.get(&key, around.now).is_some();
            if !is_as_before {
                around.local.share_terms(account.id, shared, around.now);
            }
            self.terms.set(account.id, reply.terms.clone());
        }
        if self.identities.insert(key, identity, sent_at) {
            around.local.store().remember_identity(&key, identity, around.now);
        }
    }

    /// The proxy's copy of a counter, if it keeps one. This also shares the counter's period with the other workers.
    fn copy_of(
        &self,
        policy: &Policy,
        owner: Owner,
        account: Option<Account>,
        result: &CounterResult,
        around: &mut Surroundings<impl CounterStore>,
    ) -> Option<Counter> {
        if !has_copy(policy) {
            return None;
        }
        let mut rule = self.config.plans.rule_for(policy, account, self.terms.of(account))?;
        if let Window::Period(period) = result.status.window
            && policy.has_calendar()
        {
            around.local.share_period(policy, owner, period, around.now);
            rule = Rule { window: Window::Period(period), ..rule };
        }
        Some(around.local.counter(policy, rule, owner))
    }

    fn learn_refusal(
        &mut self,
        key: CounterKey,
        policy: &Policy,
        hit: &Hit,
        counter: &CounterResult,
        sent_at: Timestamp,
        now: Timestamp,
    ) {
        let is_blocked =
            counter.offences.is_some_and(|(offences, _)| offences.blocked_for.is_some());
        // A counter of distinct values that refuses a new one still admits those that it has.
        if let Some(wait) = counter.status.wait
            && is_lasting(policy, is_blocked)
            && (is_blocked || policy.distinct.is_none())
        {
            let refusal = Refusal { cost: hit.cost, status: counter.whole_status(), heard_at: now };
            self.refusals.insert(key, refusal, sent_at, wait, now);
        }
    }
}

fn has_copy(policy: &Policy) -> bool {
    policy.falls_back_locally() && !policy.holds_permits()
}

/// `policy` is the one that `counter` names.
fn key_of(counter: CounterRef, policy: &Policy) -> CounterKey {
    let Principal { credential, address } = counter.principal;
    (counter.policy, Hashed(policy.subject(counter.parts, credential.account(), address)))
}

fn lookup(principal: Principal) -> Item {
    Item { principal, purpose: Purpose::Renew, request: 0, hits: Vec::new() }
}
