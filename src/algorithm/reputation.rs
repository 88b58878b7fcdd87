//! Reputation, which gives a client a limit that follows its own usual use.

use super::{Units, Usage, Window};
use crate::{Millis, Timestamp};

/// A stored history has 31 bits for the use of one window.
pub const MAX_REPUTATION_LIMIT: Units = (1 << 31) - 1;

/// A policy's `reputation`.
#[derive(Clone, Copy, Debug)]
pub struct Reputation {
    pub max_limit: Units,
    pub multiple: f32,
    pub memory: Millis,
    /// Histories are stored under this, beside the counters whose limits they set.
    pub identity: u64,
}

/// What is known of one client under one policy, at one instant.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct History {
    /// Its usual use of a window.
    pub usual: f32,
    /// Its use of the present window.
    pub used: Units,
    /// Whether it has been over its limit in the present window, which then teaches nothing.
    pub was_refused: bool,
}

impl Reputation {
    /// Unpacks a history, and learns from its window if that has closed.
    ///
    /// Idle windows do not lower the average, or a client that works by day could earn nothing. A history
    /// fades with the square of an absence instead: hardly at all overnight, and wholly after `memory`.
    pub fn read(&self, stored: Usage, window: Window, now: Timestamp) -> History {
        let history = History {
            usual: f32::from_bits((stored.amount >> 32) as u32),
            used: stored.amount & MAX_REPUTATION_LIMIT,
            was_refused: stored.amount & (1 << 31) != 0,
        };
        let ended_at = window.around(stored.at).end;
        if now < ended_at {
            return history;
        }
        let share_of_memory = |time: Millis| (time.0 as f32 / self.memory.0 as f32).min(1.0);
        let weight = if history.was_refused { 0.0 } else { share_of_memory(window.length()) };
        let learnt = history.usual + (history.used as f32 - history.usual) * weight;
        let absence = share_of_memory(window.around(now).start - ended_at);
        History { usual: learnt * (1.0 - absence * absence), ..History::default() }
    }

    /// Packs a history for the store. Also returns when it has faded to nothing.
    pub fn write(&self, history: History, window: Window, now: Timestamp) -> (Usage, Timestamp) {
        let amount = u64::from(history.usual.to_bits()) << 32
            | u64::from(history.was_refused) << 31
            | history.used.min(MAX_REPUTATION_LIMIT);
        (Usage { at: now, amount }, window.around(now).end + self.memory)
    }

    /// The limit of a client with this history, where a newcomer's is `base`.
    pub fn limit(&self, history: History, base: Units) -> Units {
        ((self.multiple * history.usual) as Units).min(self.max_limit).max(base)
    }
}
