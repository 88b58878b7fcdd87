//! Why a socket is closed, and how long its two ends get to close it by themselves.

use crate::decision::Outcome;
use crate::prelude::*;
use crate::request::body::frames::close_frame;
use crate::time::{Millis, Timestamp};

/// How long the origin's answers to the last admitted messages still reach the client.
const ANSWER_TIME: Millis = Millis(300);
/// After this long the stream is reset.
const GRACE: Millis = Millis::SECOND;

const PROTOCOL_ERROR: u16 = 1002;
const POLICY_VIOLATION: u16 = 1008;
const TRY_AGAIN_LATER: u16 = 1013;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reason {
    Limited,
    Denied,
    LimiterUnavailable,
    Flood,
    BrokenFraming,
}

impl Reason {
    /// For an outcome other than [`Outcome::Admitted`].
    pub fn of(outcome: Outcome) -> Reason {
        match outcome {
            Outcome::Limited => Reason::Limited,
            Outcome::Unavailable(_) => Reason::LimiterUnavailable,
            _ => Reason::Denied,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Closing {
    reason: Reason,
    since: Timestamp,
}

impl Closing {
    pub fn new(reason: Reason, now: Timestamp) -> Closing {
        Closing { reason, since: now }
    }

    pub fn has_awaited_answers(self, now: Timestamp) -> bool {
        !self.since.is_within(ANSWER_TIME, now)
    }

    pub fn is_overdue(self, now: Timestamp) -> bool {
        !self.since.is_within(GRACE, now)
    }

    /// The Close frame. One that goes to the origin needs a `mask`.
    pub fn frame(self, mask: Option<[u8; 4]>) -> Vec<u8> {
        let (code, text) = match self.reason {
            Reason::Limited => (POLICY_VIOLATION, "rate_limited"),
            Reason::Denied => (POLICY_VIOLATION, "denied"),
            Reason::Flood => (POLICY_VIOLATION, "too_many_control_frames"),
            Reason::BrokenFraming => (PROTOCOL_ERROR, "broken_framing"),
            Reason::LimiterUnavailable => (TRY_AGAIN_LATER, "limiter_unavailable"),
        };
        close_frame(code, text, mask)
    }
}
