//! Keeps the policy of each live rule at one position while other rules come and go.
//!
//! A request that waits, as for its key's lookup, remembers the policies that it matched by their
//! positions. If those shifted, it would be decided by a rule that it never matched.

use crate::Policy;
use crate::prelude::*;
use crate::time::{Millis, Timestamp};

/// How long a policy keeps its position after its rule has ended. A request waits a few seconds at most.
const RESERVED_FOR: Millis = Millis::MINUTE;

#[derive(Default)]
pub(super) struct Positions(Vec<Position>);

struct Position {
    policy: Policy,
    /// When another policy may take this position. `None` while the rule is in force.
    free_at: Option<Timestamp>,
}

impl Position {
    fn is_free(&self, now: Timestamp) -> bool {
        self.free_at.is_some_and(|free_at| free_at <= now)
    }
}

impl Positions {
    /// Takes the policies of the rules that are in force. Each keeps the position that its name had. A
    /// policy whose rule has ended stays in its position, and matches no new request.
    pub fn arrange(&mut self, mut in_force: Vec<Policy>, now: Timestamp) {
        for position in &mut self.0 {
            let name = &position.policy.name;
            if let Some(index) = in_force.iter().position(|policy| policy.name == *name) {
                *position = Position { policy: in_force.remove(index), free_at: None };
            } else if position.free_at.is_none() {
                position.policy.until = Some(Timestamp(0));
                position.free_at = Some(now + RESERVED_FOR);
            }
        }
        for policy in in_force {
            let new = Position { policy, free_at: None };
            match self.0.iter_mut().find(|position| position.is_free(now)) {
                Some(free) => *free = new,
                None => self.0.push(new),
            }
        }
        while self.0.last().is_some_and(|last| last.is_free(now)) {
            self.0.pop();
        }
    }

    pub fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.0.iter().map(|position| &position.policy)
    }

    /// When [`arrange`](Positions::arrange) can next drop a policy whose rule has ended.
    pub fn next_drop(&self) -> Option<Timestamp> {
        self.0.last()?.free_at
    }
}
