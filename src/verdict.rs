//! What was decided about a request.

use serde::{Deserialize, Serialize};

use crate::account::Account;
use crate::edge::Counter;
use crate::fleet::Bill;
use crate::prelude::*;
use crate::wire::Receipt;
use crate::{Meter, Span, Time, Units, Window};

/// Where a request left its client under one policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    /// The policy's position in the file.
    pub policy: usize,
    /// False in shadow, where a refusal is only reported.
    pub enforced: bool,
    pub limit: Units,
    pub window: Window,
    pub remaining: Units,
    pub reset: Span,
    /// If the policy refuses the request, how long until it would not.
    pub wait: Option<Span>,
}

impl Standing {
    #[inline]
    pub fn of(policy: usize, enforced: bool, meter: &Meter, wait: Option<Span>) -> Standing {
        let (limit, window) = (meter.rule().limit, meter.rule().window);
        let reset = wait.unwrap_or_else(|| meter.reset());
        Standing { policy, enforced, limit, window, remaining: meter.remaining(), reset, wait }
    }

    /// As it reads once `elapsed` has passed.
    #[inline]
    pub fn after(self, elapsed: Span) -> Standing {
        let shortened = |span: Span| Span(span.0.saturating_sub(elapsed.0));
        Standing { reset: shortened(self.reset), wait: self.wait.map(shortened), ..self }
    }

    #[inline]
    pub fn refuses(&self) -> bool {
        self.enforced && self.wait.is_some()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outcome {
    #[default]
    Admitted,
    /// Refused by a policy; [`Verdict::refusal`] tells which.
    Limited,
    /// The caller is in `deny`, or might be.
    Denied,
    RepeatedKey,
    /// The limiter gave no answer, and the policy at this position fails closed.
    Unavailable(usize),
}

/// A charge that may yet have to be corrected.
#[derive(Clone, Copy, Debug)]
pub struct Charge {
    pub policy: usize,
    pub(crate) cost: Units,
    pub(crate) ledger: Ledger,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Ledger {
    Edge {
        counter: Counter,
        at: Time,
    },
    /// Without a receipt, the charge is a debt that the limiter has yet to hear of.
    Central {
        bill: Bill,
        receipt: Option<Receipt>,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Verdict {
    pub outcome: Outcome,
    /// One for each policy that counted the request.
    pub standings: Vec<Standing>,
    /// The policies that applied without counting, being unlimited or failing open.
    pub uncounted: Vec<usize>,
    pub charges: Vec<Charge>,
    pub account: Option<Account>,
}

impl Verdict {
    /// Of the enforced policies that refuse, the one that does so longest.
    #[inline]
    pub fn refusal(&self) -> Option<&Standing> {
        self.standings
            .iter()
            .filter(|standing| standing.refuses())
            .rev()
            .max_by_key(|standing| standing.wait)
    }

    pub fn refusing_policy(&self) -> Option<usize> {
        match self.outcome {
            Outcome::Unavailable(policy) => Some(policy),
            _ => self.refusal().map(|standing| standing.policy),
        }
    }

    /// The policies that would have refused, had they been enforced.
    pub fn shadow_refusals(&self) -> impl Iterator<Item = &Standing> {
        self.standings.iter().filter(|standing| !standing.enforced && standing.wait.is_some())
    }
}
