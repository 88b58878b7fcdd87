//! Carries out a call's items against the store.

use levee::account::Identity;
use levee::penalty::Record;
use levee::policy::Action;
use levee::wire::{Answer, Call, Claim, Decision, Failure, Item, Purpose, Receipt, Ruling};
use levee::{Config, Span, Standing, Time, Units};

use crate::blocks::Offender;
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
struct Target<'a> {
    claim: Claim,
    counter: Counter,
    up_front: Units,
    needed: Units,
    action: Action,
    /// With the record as it stands, and whether this item has just added to it.
    offender: Option<(Offender<'a>, Record, bool)>,
    /// Whether a request depends on it, so that it can refuse.
    is_decided: bool,
    allows_leases: bool,
    /// Whether the proxy's file has the same rule, so that it can read the counter's amount.
    is_proxy_rule: bool,
    reading: Reading,
    receipt: Option<Receipt>,
    lease: Option<(Units, Span)>,
}

impl Target<'_> {
    fn blocked_for(&self) -> Option<Span> {
        self.offender.and_then(|(_, record, _)| record.blocked_for)
    }

    fn is_over(&self, action: Action) -> bool {
        self.action == action
            && self.is_decided
            && self.reading.wait.or(self.blocked_for()).is_some()
    }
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

    fn decide<'a>(
        &mut self,
        item: &Item,
        resolution: Resolution,
        context: Context<'a>,
        can_write: bool,
        targets: &mut Vec<Target<'a>>,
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
        let is_refused = targets.iter().any(|target| target.is_over(Action::Refuse));
        for target in
            targets.iter_mut().filter(|target| !is_refused || target.action == Action::Refuse)
        {
            self.punish(target, context.now);
        }
        if !is_refused {
            if !can_write && targets.iter().any(|target| target.counter.is_durable()) {
                return Err(Failure::NotApplied);
            }
            self.carry_out(item, targets, context);
        }
        let rulings = targets.iter().map(|target| self.ruling(target, context.now)).collect();
        Ok(Decision { identity, is_guess: resolution == Resolution::NotAsked, rulings })
    }

    fn target<'a>(
        &mut self,
        claim: &Claim,
        item: &Item,
        identity: Identity,
        context: Context<'a>,
    ) -> Option<Target<'a>> {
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
        let needed = policy.needed(claim.cost);
        let reading = counter.read(&mut self.store, needed, now);
        // Shadow is the off switch, so it holds whichever side has it.
        let action = match deciding.action_for(&subject) {
            Action::Shadow => Action::Shadow,
            _ => policy.action_for(&subject),
        };
        let may_block = action != Action::Shadow
            && matches!(item.purpose, Purpose::Decide | Purpose::Renew)
            && policy.is_verified(!claim.is_unverified, account, item.payer.address);
        let offender = deciding.penalty.as_ref().filter(|_| may_block).map(|penalty| {
            let offender = Offender { key: Key { policy: penalty.identity, subject }, penalty };
            (offender, offender.read(&mut self.store, now), false)
        });
        Some(Target {
            is_decided: item.purpose == Purpose::Decide,
            claim: *claim,
            counter,
            up_front: policy.up_front(claim.cost),
            needed,
            action,
            offender,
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

    /// A refusal is no offence while units that lie unspent in leases could still make up for it.
    fn punish(&mut self, target: &mut Target, now: Time) {
        let is_offence = target.reading.wait.is_some() && self.could_return(target, now).is_none();
        if let Some((offender, record, is_new)) = &mut target.offender
            && is_offence
            && record.blocked_for.is_none()
        {
            (*record, *is_new) = (offender.penalty.offend(*record), true);
            offender.write(&mut self.store, *record, now);
        }
    }

    fn could_return(&self, target: &Target, now: Time) -> Option<Span> {
        let lacking = target.needed.saturating_sub(target.reading.remaining);
        self.leases.could_return(target.counter.key, lacking, now)
    }

    fn carry_out(&mut self, item: &Item, targets: &mut [Target], context: Context) {
        let Context { worker, now, .. } = context;
        // Shadow policies are charged as they would be if all of them were enforced.
        let shadow_refuses = targets.iter().any(|target| target.is_over(Action::Shadow));
        let is_charged = |target: &&mut Target| {
            !(target.is_over(Action::Tag) || (target.action == Action::Shadow && shadow_refuses))
        };
        for target in targets.iter_mut().filter(is_charged) {
            let Target { claim, counter, .. } = *target;
            let lineage = self.store.lineage(counter.is_durable()) ^ counter.key.policy;
            let change = match item.purpose {
                Purpose::Decide | Purpose::Hold if counter.rule.holds_slots() => {
                    Change::Hold(claim.cost, worker.wrapping_add(item.request.into()))
                }
                _ if counter.rule.holds_slots() => continue,
                Purpose::Hold => continue,
                Purpose::Decide | Purpose::Renew => {
                    let cost = if target.is_decided { target.up_front } else { 0 };
                    let remaining = target.reading.remaining.saturating_sub(cost);
                    target.lease = (target.allows_leases && target.blocked_for().is_none())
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
        let wait = reading
            .wait
            .map(|wait| self.could_return(target, now).map_or(wait, |soon| soon.min(wait)));
        let standing = Standing {
            policy: target.claim.policy,
            action: target.action,
            limit: counter.rule.limit,
            window: counter.rule.window,
            remaining: reading.remaining,
            reset: wait.unwrap_or(reading.reset),
            wait,
            delay: reading.delay,
        };
        let standing = standing.blocked(target.blocked_for().filter(|_| target.is_decided));
        let record = target.offender.map(|(_, record, is_new)| (record, is_new));
        let amount = reading.usage.filter(|_| target.is_proxy_rule).map(|usage| usage.amount);
        Ruling { standing, amount, receipt: target.receipt, lease: target.lease, record }
    }
}
