//! What was decided about a request.

use crate::prelude::*;
use crate::{Meter, Span, Units, Window};

/// Where a request left its client under one policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
}

#[derive(Clone, Debug, Default)]
pub struct Verdict {
    pub outcome: Outcome,
    /// One for each policy that counted the request.
    pub standings: Vec<Standing>,
    /// Who was refused, in earnest or in shadow.
    pub client: Option<String>,
}

impl Verdict {
    /// Of the enforced policies that refuse, the one that does so longest.
    #[inline]
    pub fn refusal(&self) -> Option<&Standing> {
        let refusing = self.standings.iter().filter(|s| s.enforced && s.wait.is_some());
        refusing.rev().max_by_key(|standing| standing.wait)
    }

    /// The policies that would have refused, had they been enforced.
    pub fn shadow_refusals(&self) -> impl Iterator<Item = &Standing> {
        self.standings.iter().filter(|standing| !standing.enforced && standing.wait.is_some())
    }
}
