//! The rules that turn the states of a request's counters into a decision. The proxy and the
//! central limiter both decide with [`decide`], so they cannot disagree.

use crate::Amount;
use crate::account::Account;
use crate::algorithm::{Overage, Rule, Units, Window};
use crate::config::{Action, Config, Policy};
use crate::prelude::*;
use crate::request::body::llm::Api;
use crate::request::body::{GraphQlRefusal, Unreadable};
use crate::time::Millis;

/// How a client stands with a policy's penalty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PenaltyState {
    /// Going over the limit starts no block. For example, the policy has no penalty.
    Immune,
    /// Going over the limit starts a block.
    Liable,
    /// A block is running, and has this long left.
    Blocked(Millis),
}

/// What a decision does to one counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    Nothing,
    /// Add the request's cost to the counter.
    Charge,
    /// Record an offence, which starts a block.
    Offence,
}

/// One counter's part in deciding a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Assessment {
    pub action: Action,
    /// How long until the request fits the counter. `None` if it fits now.
    pub wait: Option<Millis>,
    pub penalty: PenaltyState,
    /// Whether the origin has asked for a pause, in which nothing remains.
    pub is_paused: bool,
    /// Set by [`decide`].
    pub write: Write,
}

/// Sets each counter's [`Write`], and returns whether the request is admitted or limited.
///
/// - Enforced policies are charged all together or not at all.
/// - A request that they refuse is neither charged nor punished under tags and shadows.
/// - A tag turns nobody away, so each is charged if it has room, whatever the others have.
/// - Shadows are charged as they would be if all of them were enforced.
pub fn decide(counters: &mut [impl AsMut<Assessment>]) -> Outcome {
    let (mut is_refused, mut shadow_would_refuse) = (false, false);
    for counter in counters.iter_mut().map(AsMut::as_mut) {
        is_refused |= counter.action == Action::Refuse && counter.is_exceeded();
        shadow_would_refuse |= counter.action == Action::Shadow && counter.is_exceeded();
    }
    for counter in counters.iter_mut().map(AsMut::as_mut) {
        let is_offence = counter.wait.is_some() && counter.penalty == PenaltyState::Liable;
        counter.write = match counter.action {
            Action::Tag | Action::Shadow if is_refused => Write::Nothing,
            _ if is_offence => Write::Offence,
            Action::Refuse if is_refused => Write::Nothing,
            Action::Tag if counter.is_exceeded() => Write::Nothing,
            Action::Shadow if shadow_would_refuse => Write::Nothing,
            _ => Write::Charge,
        };
    }
    if is_refused { Outcome::Limited } else { Outcome::Admitted }
}

impl Assessment {
    pub fn new(action: Action, wait: Option<Millis>, penalty: PenaltyState) -> Assessment {
        Assessment { action, wait, penalty, is_paused: false, write: Write::Nothing }
    }

    /// The same during a pause that has this long left. The client has done nothing wrong.
    #[must_use]
    pub fn paused(self, left: Millis) -> Assessment {
        let penalty =
            if self.penalty == PenaltyState::Liable { PenaltyState::Immune } else { self.penalty };
        Assessment { wait: self.wait.max(Some(left)), penalty, is_paused: true, ..self }
    }

    /// Whether the request is over the limit, or its client is blocked.
    pub fn is_exceeded(&self) -> bool {
        self.wait.is_some() || matches!(self.penalty, PenaltyState::Blocked(_))
    }

    /// What the client is told. `remaining` and `reset` describe the counter after the write.
    pub fn status(
        &self,
        policy: usize,
        rule: &Rule,
        remaining: Units,
        reset: Millis,
    ) -> LimitStatus {
        let status = LimitStatus {
            policy,
            action: self.action,
            limit: rule.limit,
            window: rule.window,
            remaining: if self.is_paused { 0 } else { remaining },
            reset: self.wait.unwrap_or(reset),
            wait: self.wait,
            delay: Millis::ZERO,
            blocked_for: None,
            overage: Overage::default(),
        };
        match self.penalty {
            PenaltyState::Blocked(left) => {
                LimitStatus { blocked_for: Some(left), ..status.turned_away(left) }
            }
            PenaltyState::Immune | PenaltyState::Liable => status,
        }
    }
}

impl AsMut<Assessment> for Assessment {
    fn as_mut(&mut self) -> &mut Assessment {
        self
    }
}

/// Where a request left its client under one policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LimitStatus {
    /// The policy's position in the file.
    pub policy: usize,
    pub action: Action,
    pub limit: Units,
    pub window: Window,
    pub remaining: Units,
    pub reset: Millis,
    /// If the request is over this limit, how long until it would not be.
    pub wait: Option<Millis>,
    /// How long the request has to wait in the policy's queue.
    pub delay: Millis,
    /// What is left of the client's block under the policy's penalty. The wait is longer if the
    /// counter will still be full by then.
    pub blocked_for: Option<Millis>,
    pub overage: Overage,
}

impl LimitStatus {
    /// The status of a client that has to wait at least this long, whatever the counter says.
    pub fn turned_away(self, wait: Millis) -> LimitStatus {
        let wait = wait.max(self.wait.unwrap_or_default());
        LimitStatus { remaining: 0, reset: wait, wait: Some(wait), delay: Millis::ZERO, ..self }
    }

    /// The status for a caller whose key was not looked up. That may be a paying customer, who must
    /// not be told to come back next month.
    pub fn for_guess(self) -> LimitStatus {
        if self.wait > Some(Millis::SECOND) {
            LimitStatus { wait: Some(Millis::SECOND), reset: Millis::SECOND, ..self }
        } else {
            self
        }
    }

    /// The status once `elapsed` has passed.
    pub fn after(self, elapsed: Millis) -> LimitStatus {
        LimitStatus {
            reset: self.reset - elapsed,
            wait: self.wait.map(|wait| wait - elapsed),
            blocked_for: self.blocked_for.map(|left| left - elapsed),
            ..self
        }
    }

    /// The status once a charge of `charged` units has turned out to be one of `actual` units.
    pub(crate) fn corrected(mut self, charged: Units, actual: Units) -> LimitStatus {
        let room = self.remaining.saturating_add(charged);
        let taken = actual.saturating_add(self.overage.used);
        self.remaining = room.saturating_sub(taken);
        if self.overage.cap > 0 {
            self.overage.used = taken.saturating_sub(room);
        }
        self
    }

    pub fn refuses(&self) -> bool {
        self.action == Action::Refuse && self.wait.is_some()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outcome {
    #[default]
    Admitted,
    /// A policy refuses the request. [`Decision::refusal`] tells which.
    Limited,
    /// The caller is in `deny`, or has an unverified address that might be. Or a policy denies the
    /// request, and [`Decision::refusal`] tells which.
    Denied,
    /// The request carries a key twice, so the origin could read either.
    RepeatedKey,
    /// A policy needs the request's body, which Levee cannot read as the origin would.
    Unreadable(Unreadable),
    /// A GraphQL request is over a policy's `max` or `max_depth`.
    QueryRefused(GraphQlRefusal),
    /// The limiter could not decide, and the policy at this position does not let the request through without it.
    Unavailable(usize),
}

impl From<Unreadable> for Outcome {
    fn from(fault: Unreadable) -> Outcome {
        Outcome::Unreadable(fault)
    }
}

/// A refusal for a cost that no wait could make room for.
pub(crate) struct ImpossibleCost {
    pub policy: usize,
    pub cost: Amount,
    pub capacity: Amount,
}

/// The form in which a request's client expects a refusal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    #[default]
    Plain,
    GraphQl,
    Llm(Api),
}

/// What was decided about one request.
#[derive(Clone, Debug, Default)]
pub struct Decision {
    pub outcome: Outcome,
    /// One for each policy that counted the request.
    pub statuses: Vec<LimitStatus>,
    /// The policies that applied without counting, because they are unlimited or failed open.
    pub uncounted: Vec<usize>,
    /// The policies whose cost the body has set, each with the units that have to fit.
    pub body_costs: Vec<(usize, Units)>,
    pub dialect: Dialect,
    pub account: Option<Account>,
}

impl Decision {
    pub fn is_admitted(&self) -> bool {
        self.outcome == Outcome::Admitted
    }

    /// Whether the request is admitted and over no limit, not even a shadow's or a tag's.
    pub fn is_clean(&self) -> bool {
        self.is_admitted() && self.statuses.iter().all(|status| status.wait.is_none())
    }

    /// Adds a counter's status. If that refuses, so does the decision. Of several counters under one
    /// policy, the client is told about the one that limits it most.
    pub(crate) fn add(&mut self, status: LimitStatus) {
        if status.refuses() && self.outcome != Outcome::Denied {
            self.outcome = Outcome::Limited;
        }
        let is_alike = |other: &&mut LimitStatus| {
            (other.policy, other.action) == (status.policy, status.action)
        };
        let Some(other) = self.statuses.iter_mut().find(is_alike) else {
            return self.statuses.push(status);
        };
        let delay = other.delay.max(status.delay);
        let needs_overage = other.overage.is_needed || status.overage.is_needed;
        if (status.wait, other.remaining) > (other.wait, status.remaining) {
            *other = status;
        }
        other.delay = delay;
        other.overage.is_needed = needs_overage;
    }

    /// Adds the status of a policy with `action: "deny"` that matches. `index` is its position in the file.
    pub fn add_denial(&mut self, index: usize, policy: &Policy) {
        let action = policy.action_for(&[]);
        if action == Action::Refuse {
            self.outcome = Outcome::Denied;
        }
        self.add(LimitStatus {
            policy: index,
            action,
            limit: 0,
            window: Window::Every(core::num::NonZeroU64::MIN),
            remaining: 0,
            reset: Millis::ZERO,
            wait: Some(Millis::ZERO),
            delay: Millis::ZERO,
            blocked_for: None,
            overage: Overage::default(),
        });
    }

    pub(crate) fn add_uncounted(&mut self, policy: usize) {
        if self.uncounted.last() != Some(&policy) {
            self.uncounted.push(policy);
        }
    }

    /// Of the enforced policies that refuse, the first of those that refuse longest.
    pub fn refusal(&self) -> Option<&LimitStatus> {
        let refusals = self.statuses.iter().filter(|status| status.refuses());
        refusals.rev().max_by_key(|status| status.wait)
    }

    /// What the request's GraphQL costs. Where policies price it differently, this is the most.
    pub(crate) fn graphql_cost(&self, config: &Config) -> Option<Units> {
        let is_graphql = |policy: &Policy| policy.cost.graphql().is_some();
        let costs = self.body_costs.iter().filter(|_| self.dialect == Dialect::GraphQl);
        let costs =
            costs.filter(|(policy, _)| config.policies.get(*policy).is_some_and(is_graphql));
        costs.map(|(_, cost)| *cost).max()
    }

    pub(crate) fn impossible_cost(&self, config: &Config) -> Option<ImpossibleCost> {
        self.statuses.iter().filter(|status| status.refuses()).find_map(|status| {
            let (_, cost) = self.body_costs.iter().find(|(policy, _)| *policy == status.policy)?;
            let policy = config.policies.get(status.policy)?;
            let shape = policy.shape().filter(|rule| !rule.queues())?;
            let capacity =
                Rule { limit: status.limit, overage: status.overage.cap, ..shape }.ceiling();
            (*cost > capacity).then_some(ImpossibleCost {
                policy: status.policy,
                cost: policy.amount(*cost),
                capacity: policy.amount(capacity),
            })
        })
    }

    pub fn refusing_policy(&self) -> Option<usize> {
        match self.outcome {
            Outcome::Unavailable(policy) => Some(policy),
            _ => self.refusal().map(|status| status.policy),
        }
    }

    /// The policy whose key names the client in logs: the one that refuses, or else a shadow or a tag.
    pub(crate) fn named_policy(&self) -> Option<usize> {
        self.refusing_policy()
            .or_else(|| self.exceeded(Action::Shadow).next())
            .or_else(|| self.exceeded(Action::Tag).next())
    }

    /// The policies with this action whose limits the request is over.
    pub fn exceeded(&self, action: Action) -> impl Iterator<Item = usize> {
        let is_over = move |status: &&LimitStatus| status.action == action && status.wait.is_some();
        self.statuses.iter().filter(is_over).map(|status| status.policy)
    }

    /// Their names with commas between them, if there are any.
    pub(crate) fn names_exceeded(&self, action: Action, config: &Config) -> Option<String> {
        names(&mut self.exceeded(action), config)
    }

    /// The same for the enforced policies that admit the request only as overage.
    pub fn names_in_overage(&self, config: &Config) -> Option<String> {
        let is_overage =
            |status: &&LimitStatus| status.overage.is_needed && status.action == Action::Refuse;
        names(&mut self.statuses.iter().filter(is_overage).map(|status| status.policy), config)
    }

    /// How long the request waits for its turn in a queue.
    pub(crate) fn delay(&self) -> Millis {
        let enforced = self.statuses.iter().filter(|status| status.action == Action::Refuse);
        enforced.map(|status| status.delay).max().unwrap_or_default()
    }
}

fn names(positions: &mut dyn Iterator<Item = usize>, config: &Config) -> Option<String> {
    let policies = positions.filter_map(|policy| config.policies.get(policy));
    let names: Vec<&str> = policies.map(|policy| policy.name.as_str()).collect();
    (!names.is_empty()).then(|| names.join(","))
}
