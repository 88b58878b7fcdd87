//! One worker's use of the proxy's own counters.

mod commit;
mod refusals;

use alloc::rc::Rc;

use commit::{Claim, Counters};
use refusals::Refusals;

use crate::prelude::*;
use crate::table::{CounterId, SharedData, Table};
use crate::tally::{Event, Tally};
use crate::verdict::{Charge, Ledger};
use crate::{Config, Meter, Outcome, Policy, Rule, Standing, Time, Units, Usage, Verdict};

pub struct Edge {
    pub config: Rc<Config>,
    pub table: Table,
    pub tally: Tally,
    refusals: Refusals,
    /// Whether what is learnt about a caller later can undo a charge made here.
    keeps_all_charges: bool,
    // Kept between requests, to spare allocations.
    enforced: Vec<PolicyClaim>,
    shadowed: Vec<PolicyClaim>,
}

/// The worker's side of the proxy, at one instant.
pub struct Site<'a, S> {
    pub edge: &'a mut Edge,
    pub shared: &'a S,
    pub now: Time,
}

/// A counter in the table, and the rule to read it by.
#[derive(Clone, Copy, Debug)]
pub struct Counter {
    pub id: CounterId,
    pub rule: Rule,
    pub is_shadow: bool,
}

struct PolicyClaim {
    policy: usize,
    claim: Claim,
}

impl AsMut<Claim> for PolicyClaim {
    fn as_mut(&mut self) -> &mut Claim {
        &mut self.claim
    }
}

impl Edge {
    pub fn new(config: Config, table: Table) -> Edge {
        let counts_callers_here =
            config.policies.iter().any(|policy| policy.needs_caller && policy.central.is_none());
        Edge {
            table,
            tally: Tally::new(&config.policies),
            refusals: Refusals::new(),
            keeps_all_charges: counts_callers_here || !config.exempt.accounts.is_empty(),
            config: Rc::new(config),
            enforced: Vec::new(),
            shadowed: Vec::new(),
        }
    }
}

impl<S: SharedData> Site<'_, S> {
    /// Reads a counter for the next [`commit`](Site::commit). `index` is that of `policy`.
    #[inline(always)]
    pub fn stage(&mut self, index: usize, policy: &Policy, counter: Counter, cost: Units) {
        let Edge { table, refusals, enforced, shadowed, .. } = self.edge;
        let claim = match refusals.recall(counter.id, self.now) {
            Some(usage) => {
                Claim::recalled(counter, cost, policy.cost.needed(cost), usage, self.now)
            }
            None => Counters::new(table, self.shared, self.now).read(
                counter,
                cost,
                policy.cost.needed(cost),
            ),
        };
        (if counter.is_shadow { shadowed } else { enforced })
            .push(PolicyClaim { policy: index, claim });
    }

    /// Forgets what was staged.
    pub fn abandon(&mut self) {
        self.edge.enforced.clear();
        self.edge.shadowed.clear();
    }

    /// Charges all that was staged or none of it, and returns whether the request may go on.
    #[inline(always)]
    pub fn commit(&mut self, verdict: &mut Verdict) -> bool {
        let Edge { config, table, tally, refusals, keeps_all_charges, enforced, shadowed } =
            self.edge;
        let mut counters = Counters::new(table, self.shared, self.now);
        let mut is_charged = true;
        // Shadow policies are charged as they would be if all of them were enforced.
        for (group, is_enforced) in [(enforced, true), (shadowed, false)] {
            is_charged = is_charged && counters.commit(group);
            if is_enforced && !is_charged {
                verdict.outcome = Outcome::Limited;
            }
            for PolicyClaim { policy: index, claim } in group.iter_mut() {
                let Some(policy) = config.policies.get(*index) else { continue };
                verdict.standings.push(Standing::of(*index, is_enforced, &claim.meter, claim.wait));
                let is_provisional = policy.cost.response_header.is_some();
                if is_charged && (is_provisional || *keeps_all_charges) {
                    let ledger =
                        Ledger::Edge { counter: claim.counter(), at: claim.meter.usage().at };
                    verdict.charges.push(Charge { policy: *index, cost: claim.cost, ledger });
                }
                if let (Some(usage), Some(_)) = (claim.stored(), claim.wait)
                    && counters.mark_refused(claim)
                    && !is_provisional
                    && let Some(spent_for) = claim.meter.wait(policy.cost.cheapest())
                {
                    refusals.remember(claim.id, usage, spent_for, self.now);
                }
            }
            group.clear();
        }
        tally.add(Event::Eviction, counters.evictions);
        verdict.outcome == Outcome::Admitted
    }

    /// Changes a charge of `cost`, made at `at`, into one of `actual`.
    pub fn correct(&mut self, counter: Counter, at: Time, cost: Units, actual: Units) {
        self.update(counter, &|_, meter| {
            Some(match actual.checked_sub(cost) {
                Some(more) => meter.charge(more),
                None => meter.refund(cost - actual, at),
            })
        });
    }

    /// Refunds every charge that was kept.
    pub fn undo(&mut self, verdict: &mut Verdict) {
        for Charge { cost, ledger, .. } in verdict.charges.drain(..) {
            if let Ledger::Edge { counter, at } = ledger {
                self.correct(counter, at, cost, 0);
            }
        }
    }

    /// Stores what `change` makes of a counter, given also as it is stored. `None` leaves it be.
    pub fn update(&mut self, counter: Counter, change: &dyn Fn(Usage, Meter) -> Option<Meter>) {
        let mut counters = Counters::new(&self.edge.table, self.shared, self.now);
        counters.update(counter, change);
        self.edge.tally.add(Event::Eviction, counters.evictions);
    }
}
