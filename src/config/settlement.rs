//! The point in a request's life at which its cost under a policy is known.

use crate::Rule;
use crate::config::{Cost, Count};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settlement {
    /// As soon as the policy admits the request. A central one still refunds a request that never goes on.
    AtOnce,
    /// When the request leaves the queue. One that another policy refuses gives its place back.
    OnRelease,
    /// When the response tells whether the request counts, or what it cost.
    OnResponse,
    /// The request holds a permit, and frees it when it ends.
    OnEnd,
}

impl Settlement {
    pub(super) fn of(rule: Option<Rule>, cost: &Cost, count: Option<&Count>) -> Settlement {
        if rule.is_some_and(|rule| rule.holds_permits()) {
            Settlement::OnEnd
        } else if cost.response_header.is_some() || cost.llm().is_some() || count.is_some() {
            Settlement::OnResponse
        } else if rule.is_some_and(|rule| rule.queues()) {
            Settlement::OnRelease
        } else {
            Settlement::AtOnce
        }
    }

    /// Whether the end of one request can make room for another.
    pub fn can_free_room(self) -> bool {
        matches!(self, Settlement::OnResponse | Settlement::OnEnd)
    }
}
