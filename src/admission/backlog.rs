//! The requests that wait on one worker for one counter's permits, ordered by tenant and by age.

use alloc::collections::{BTreeMap, BTreeSet};

use hashbrown::HashMap;
use rustc_hash::FxBuildHasher;

use super::permit::Ticket;
use super::shares::Claim;
use crate::request::StreamId;
use crate::time::Timestamp;

#[derive(Clone, Copy)]
pub(super) struct Waiter {
    /// It grows with each request that starts to wait.
    pub number: u64,
    pub stream: StreamId,
    pub ticket: Ticket,
    pub since: Timestamp,
}

struct Tenant {
    tag: u64,
    waiting: usize,
    /// Until then its tag may be the one that it started to wait with, which no other worker knows.
    has_been_served: bool,
}

#[derive(Default)]
pub(super) struct Backlog {
    by_number: BTreeMap<u64, Waiter>,
    /// Each waiter's tenant and number, and a 0. A set of another type would add its own code to the module.
    by_tenant: BTreeSet<[u64; 3]>,
    /// Each tenant after its priority and its tag.
    by_claim: BTreeSet<[u64; 3]>,
    tenants: HashMap<u64, Tenant, FxBuildHasher>,
    weight: f32,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.by_number.is_empty()
    }

    /// The weights of its tenants, added up.
    pub fn weight(&self) -> f32 {
        self.weight
    }

    pub fn waiting_of(&self, tenant: u64) -> usize {
        self.tenants.get(&tenant).map_or(0, |own| own.waiting)
    }

    /// `tag` is asked for only if the tenant has no other request here.
    pub fn add(&mut self, waiter: Waiter, tag: impl FnOnce() -> u64) {
        let Ticket { tenant, priority, weight, .. } = waiter.ticket;
        let own = self.tenants.entry(tenant).or_insert_with(|| {
            let tag = tag();
            self.by_claim.insert([priority, tag, tenant]);
            self.weight += weight;
            Tenant { tag, waiting: 0, has_been_served: false }
        });
        own.waiting += 1;
        self.by_tenant.insert([tenant, waiter.number, 0]);
        self.by_number.insert(waiter.number, waiter);
    }

    pub fn remove(&mut self, number: u64) -> Option<Waiter> {
        let waiter = self.by_number.remove(&number)?;
        let Ticket { tenant, priority, weight, .. } = waiter.ticket;
        self.by_tenant.remove(&[tenant, number, 0]);
        let own = self.tenants.get_mut(&tenant)?;
        own.waiting -= 1;
        if own.waiting == 0 {
            self.by_claim.remove(&[priority, own.tag, tenant]);
            self.tenants.remove(&tenant);
            self.weight = (self.weight - weight).max(0.0);
        }
        Some(waiter)
    }

    /// Takes a tenant's tag as all workers have it, and returns whether that has moved the tenant.
    pub fn follow_tag(&mut self, ticket: &Ticket, shared: u64) -> bool {
        let has_moved = self.tenants.get(&ticket.tenant).is_some_and(|own| {
            shared > own.tag || (shared < own.tag && shared > 0 && own.has_been_served)
        });
        if has_moved {
            self.set_tag(ticket, shared);
        }
        has_moved
    }

    pub fn note_served(&mut self, ticket: &Ticket, next_tag: u64) {
        self.set_tag(ticket, next_tag);
        self.tenants.entry(ticket.tenant).and_modify(|own| own.has_been_served = true);
    }

    fn set_tag(&mut self, ticket: &Ticket, tag: u64) {
        if let Some(own) = self.tenants.get_mut(&ticket.tenant) {
            self.by_claim.remove(&[ticket.priority, own.tag, ticket.tenant]);
            self.by_claim.insert([ticket.priority, tag, ticket.tenant]);
            own.tag = tag;
        }
    }

    pub fn oldest(&self) -> Option<Waiter> {
        self.by_number.values().next().copied()
    }

    /// The oldest or the newest request of the tenant with the best claim.
    pub fn best(&self, is_newest_first: bool) -> Option<(Claim, Waiter)> {
        let &[priority, tag, tenant] = self.by_claim.first()?;
        Some((Claim { priority, tag }, self.of_tenant(tenant, is_newest_first)?))
    }

    /// The newest request of the tenant with the worst claim.
    pub fn worst(&self) -> Option<Waiter> {
        let &[.., tenant] = self.by_claim.last()?;
        self.of_tenant(tenant, true)
    }

    fn of_tenant(&self, tenant: u64, is_newest: bool) -> Option<Waiter> {
        let mut own = self.by_tenant.range([tenant, 0, 0]..=[tenant, u64::MAX, 0]);
        let [_, number, _] = if is_newest { own.next_back() } else { own.next() }?;
        self.by_number.get(number).copied()
    }
}
