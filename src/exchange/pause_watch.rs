//! Follows one request under a policy with `obey_retry_after`: its response may start a pause, and
//! another's may put off its turn in a queue.

use super::Context;
use crate::algorithm::Units;
use crate::config::instant::parse_http_date;
use crate::local::{Counter, CounterStore};
use crate::request::{Response, StreamId};
use crate::time::{Millis, Timestamp};
use crate::wire::{CounterRef, Item, Purpose, Receipt};

#[derive(Clone, Copy)]
pub(crate) struct PauseWatch {
    pub policy: usize,
    /// The proxy keeps the pauses of a central policy too, so that it can obey them without the limiter.
    pub local: Counter,
    pub central: Option<CounterRef>,
    /// The limiter's proof of the request's place in a queue, and its cost there.
    pub place: Option<(Receipt, Units)>,
    pub longest: Millis,
    /// The proxy's pauses, added up, when the request's turn was last set.
    pub paused_for: Millis,
}

impl PauseWatch {
    /// How far the proxy's pauses have put the request's turn back since this was last asked.
    pub fn take_postponement(&mut self, context: &Context<impl CounterStore>) -> Millis {
        if !self.local.rule.queues() {
            return Millis::ZERO;
        }
        let pause = context.local.pause_of(self.local.id, context.now);
        (pause.total - core::mem::replace(&mut self.paused_for, pause.total)).max(pause.left)
    }

    /// The item that asks the limiter whether another proxy's pause has done so.
    pub fn question(&self, stream: StreamId) -> Option<Item> {
        let (counter, (receipt, cost)) = self.central.zip(self.place)?;
        Some(Item { request: stream.0, ..counter.item(Purpose::Turn(receipt), cost) })
    }

    pub fn start_pause(self, asked: Millis, context: &mut Context<impl CounterStore>) {
        let (length, now) = (asked.min(self.longest), context.now);
        context.local.pause(self.local, length, now);
        if let Some(counter) = self.central {
            context.client.backlog().post_urgently(counter.item(Purpose::Pause(length), 0), now);
        }
    }
}

/// The pause that a response asks for, if it does.
pub(super) fn asked_pause(
    status: Option<u16>,
    response: &impl Response,
    now: Timestamp,
) -> Option<Millis> {
    let header = |name| {
        response
            .response_header(name)
            .and_then(|value| alloc::string::String::from_utf8(value).ok())
    };
    if !matches!(status, Some(429 | 503)) {
        return None;
    }
    let text = header("retry-after")?;
    let length = match text.trim().parse::<f64>() {
        Ok(seconds) => Millis((seconds * 1_000.0) as u64),
        // The origin's clock may differ from the proxy's, so its own date is the one to count from.
        Err(_) => {
            parse_http_date(&text)?
                - header("date").and_then(|date| parse_http_date(&date)).unwrap_or(now)
        }
    };
    (length > Millis::ZERO).then_some(length)
}
