//! Carries out a call's items against the store.

use levee::account::Identity;
use levee::wire::{Answer, Call, Claim, Decision, Failure, Item, Purpose, Receipt, Ruling};
use levee::{Config, Span, Standing, Time, Units};

use crate::counter::{Change, Counter, Reading};
use crate::directory::Resolution;
use crate::files::{Files, Own};
use crate::leases::Leases;
use crate::store::{Key, Store};

pub struct Engine {
    pub files: Files,
    pub store: Store,
    pub leases: Leases,
}

/// A claim that applies to the caller, with its counter as it stands.
struct Target {
    claim: Claim,
    counter: Counter,
    needed: Units,
    is_enforced: bool,
    allows_leases: bool,
    /// Whether the proxy's file has the same rule, so that it can read the counter's amount.
    is_proxy_rule: bool,
    reading: Reading,
    receipt: Option<Receipt>,
    lease: Option<(Units, Span)>,
}

/// What is the same for all items of a call.
#[derive(Clone, Copy)]
struct Context<'a> {
    own: &'a Own,
    file: &'a Config,
    worker: u64,
    now: Time,
}

impl Engine {
    pub fn new(config: Config, store: Store) -> Engine {
        Engine { files: Files::new(config), store, leases: Leases::default() }
    }

    pub fn answer(&mut self, call: &Call, resolutions: &[Resolution], now: Time) -> Answer {
        let Some(file) = self.files.find(call.digest) else { return Answer::UnknownFile };
        let own = std::sync::Arc::clone(&self.files.own);
        let context = Context { own: &own, file: &file, worker: call.worker, now };
        let can_write = self.store.flush();
        let mut targets = Vec::new();
        let mut written = Vec::new();
        let mut decisions = Vec::with_capacity(call.items.len());
        for (item, resolution) in call.items.iter().zip(resolutions) {
            let unwritten = self.store.unwritten_bytes();
            decisions.push(self.decide(item, *resolution, context, can_write, &mut targets));
            if self.store.unwritten_bytes() > unwritten {
                written.push(decisions.len() - 1);
            }
        }
        // These charges stand in memory, and reach the disk if it recovers.
        if !self.store.flush() {
            written.into_iter().for_each(|index| decisions[index] = Err(Failure::Unconfirmed));
        }
        Answer::Decisions { is_same_file: self.files.is_current(call.digest, now), decisions }
    }

    fn decide(
        &mut self,
        item: &Item,
        resolution: Resolution,
        context: Context,
        can_write: bool,
        targets: &mut Vec<Target>,
    ) -> Result<Decision, Failure> {
        // A debt can wait for its key to be looked up, and must not go to the wrong payer.
        let is_guessed_debt =
            resolution == Resolution::NotAsked && matches!(item.purpose, Purpose::Charge(_));
        let account =
            resolution.account().filter(|_| !is_guessed_debt).ok_or(Failure::NotApplied)?;
        let access = context.own.config.access_of(account).max(context.file.access_of(account));
        let identity = Identity { account, access };
        targets.clear();
        if access == Default::default() {
            targets.extend(
                item.claims.iter().filter_map(|claim| self.target(claim, item, identity, context)),
            );
        }
        let is_refused = item.purpose == Purpose::Decide
            && targets.iter().any(|t| t.is_enforced && t.reading.wait.is_some());
        if !is_refused {
            if !can_write && targets.iter().any(|target| target.counter.is_durable()) {
                return Err(Failure::NotApplied);
            }
            self.carry_out(item.purpose, targets, context);
        }
        let rulings = targets.iter().map(|target| self.ruling(target, context.now)).collect();
        Ok(Decision { identity, is_guess: resolution == Resolution::NotAsked, rulings })
    }

    fn target(
        &mut self,
        claim: &Claim,
        item: &Item,
        identity: Identity,
        context: Context,
    ) -> Option<Target> {
        let Context { file, own, worker, now } = context;
        let account = identity.account;
        let policy = file
            .policies
            .get(claim.policy)
            .filter(|policy| policy.tiers.cover(file.plans.tier_of(account)))?;
        let proxy_rule = file.plans.rule_for(policy, account)?;
        let (deciding_file, deciding) = own.counterpart(file, policy, account);
        let rule = deciding_file.plans.rule_for(deciding, account)?;
        let subject = policy.subject(claim.parts, account, item.payer.address);
        let counter = Counter { key: Key { policy: deciding.identity, subject }, rule };
        self.leases.note(counter.key, worker, claim.holding);
        let needed = policy.cost.needed(claim.cost);
        let reading = counter.read(&mut self.store, needed, now);
        Some(Target {
            claim: *claim,
            counter,
            needed,
            // Shadow is the off switch, so it holds whichever side has it.
            is_enforced: policy.is_enforced_for(&subject) && deciding.is_enforced_for(&subject),
            allows_leases: policy.allows_leases() && deciding.allows_leases(),
            is_proxy_rule: rule == proxy_rule,
            reading: Reading {
                wait: reading.wait.filter(|_| item.purpose == Purpose::Decide),
                ..reading
            },
            receipt: None,
            lease: None,
        })
    }

    fn carry_out(&mut self, purpose: Purpose, targets: &mut [Target], context: Context) {
        let Context { worker, now, .. } = context;
        // Shadow policies are charged as they would be if all of them were enforced.
        let shadow_refuses = targets.iter().any(|target| target.reading.wait.is_some());
        for target in targets.iter_mut().filter(|target| target.is_enforced || !shadow_refuses) {
            let Target { claim, counter, .. } = *target;
            let lineage = self.store.lineage(counter.is_durable()) ^ counter.key.policy;
            let change = match purpose {
                Purpose::Decide | Purpose::Renew => {
                    let cost = if purpose == Purpose::Decide { claim.cost } else { 0 };
                    let remaining = target.reading.remaining.saturating_sub(cost);
                    target.lease = target
                        .allows_leases
                        .then(|| self.leases.grant(&counter, &claim, remaining, worker, now))
                        .flatten();
                    Change::Charge(cost + target.lease.map_or(0, |(units, _)| units), None)
                }
                Purpose::Charge(age) => Change::Charge(claim.cost, Some(now - age)),
                Purpose::Refund(receipt) if receipt.lineage == lineage => {
                    Change::Refund(claim.cost, receipt.at)
                }
                // The charge was lost with its counter, so a refund would free someone else's units.
                Purpose::Refund(_) => continue,
            };
            if !matches!(change, Change::Charge(0, _)) {
                target.reading = counter.apply(&mut self.store, change, now);
            }
            target.receipt =
                Some(Receipt { at: target.reading.usage.map_or(now, |usage| usage.at), lineage });
        }
    }

    fn ruling(&self, target: &Target, now: Time) -> Ruling {
        let Target { counter, reading, .. } = target;
        // A client must not be told to wait a month for units that may be back in a second.
        let lacking = target.needed.saturating_sub(reading.remaining);
        let wait = reading.wait.map(|wait| {
            self.leases.could_return(counter.key, lacking, now).map_or(wait, |soon| soon.min(wait))
        });
        let standing = Standing {
            policy: target.claim.policy,
            enforced: target.is_enforced,
            limit: counter.rule.limit,
            window: counter.rule.window,
            remaining: reading.remaining,
            reset: wait.unwrap_or(reading.reset),
            wait,
        };
        let amount = reading.usage.filter(|_| target.is_proxy_rule).map(|usage| usage.amount);
        Ruling { standing, amount, receipt: target.receipt, lease: target.lease }
    }
}
