//! The events that wait for the webhook, as a set of records that replicas share.
//!
//! A backend adds an event before it stores the posting that caused it. A crash between the two can
//! then repeat the event, but cannot lose it. A replica claims an event by making it due later, so the
//! claim of a replica that has died lapses by itself.
//!
//! This is a stored format. A record is a [`State`], followed by its [`Event`] while that waits.

use levee::{Millis, Timestamp};
use serde::{Deserialize, Serialize};

pub use super::ledger::Event;
use super::store::sets::{RecordSet, SetEdit, SetRecord};
use super::store::stored_time;

pub const SET_NAME: &str = "events";
/// Redis writes the whole set for each change. At this size, that is about 600 KB.
pub const MAX_WAITING: usize = 5_000;
/// Refunds can take an account back and forth over a threshold, and replicas can find one event at
/// the same time. So the ids of this many finished events are remembered.
const MAX_FINISHED: usize = 5_000;
/// Far longer than an event is retried, so a record expires only if no limiter with a webhook runs.
const KEPT_FOR: Millis = Millis::DAY.times(31);

/// Hears what a backend does with new events. It may be called while decisions wait.
pub trait Listener: Send + Sync {
    fn note_added(&self);
    /// The outbox had no room for this many events.
    fn note_overflow(&self, events: usize);
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum State {
    Waiting {
        #[serde(with = "stored_time")]
        due: Timestamp,
        attempts: u32,
    },
    Finished {
        #[serde(with = "stored_time")]
        at: Timestamp,
    },
}

/// An event that this replica may post.
#[derive(Clone)]
pub struct Claim {
    pub event: Event,
    /// The first attempt is number 1.
    pub attempt: u32,
}

/// What becomes of a claimed event.
#[derive(Clone, Copy)]
pub enum NextStep {
    /// It was delivered or given up.
    Finished,
    RetryAt(Timestamp),
}

pub fn record_id(event: &Event) -> u64 {
    event.id() as u64
}

/// The edit that adds the events which the set does not know, and how many of them find no room.
pub fn add<'a>(
    set: &RecordSet,
    events: impl IntoIterator<Item = &'a Event>,
    now: Timestamp,
) -> (SetEdit, usize) {
    let mut put: Vec<SetRecord> = (events.into_iter())
        .filter(|event| set.get(record_id(event), now).is_none())
        .map(|event| waiting_record(event, now, 0))
        .collect();
    let room = MAX_WAITING.saturating_sub(due_times(set, now).count());
    let overflow = put.len().saturating_sub(room);
    put.truncate(room);
    (SetEdit { remove: Vec::new(), put }, overflow)
}

/// When each waiting event is due, with its record.
pub fn due_times(set: &RecordSet, now: Timestamp) -> impl Iterator<Item = (Timestamp, &SetRecord)> {
    set.live(now).filter_map(|record| match record.content()? {
        State::Waiting { due, .. } => Some((due, record)),
        State::Finished { .. } => None,
    })
}

/// The edit that claims up to `count` events, those that have been due longest.
pub fn claim(
    set: &RecordSet,
    count: usize,
    lasts: Millis,
    now: Timestamp,
) -> (SetEdit, Vec<Claim>) {
    let mut due: Vec<_> = due_times(set, now).filter(|(due, _)| *due <= now).collect();
    due.sort_by_key(|(due, _)| *due);
    let next_attempt = |(_, record): (Timestamp, &SetRecord)| match record.content()? {
        (State::Waiting { attempts, .. }, event) => Some(Claim { event, attempt: attempts + 1 }),
        (State::Finished { .. }, _) => None,
    };
    let claims: Vec<Claim> = due.into_iter().filter_map(next_attempt).take(count).collect();
    let put = claims.iter().map(|claim| waiting_record(&claim.event, now + lasts, claim.attempt));
    (SetEdit { remove: Vec::new(), put: put.collect() }, claims)
}

/// The edit that ends these claims, and forgets the oldest finished events to make room.
pub fn settle(set: &RecordSet, steps: &[(Claim, NextStep)], now: Timestamp) -> SetEdit {
    let mut put = Vec::new();
    for (Claim { event, attempt }, step) in steps {
        let id = record_id(event);
        match (*step, set.get(id, now).and_then(SetRecord::content)) {
            (NextStep::Finished, _) => {
                // Late usage can still reach a period that has ended.
                let expiry = event.period.end().max(now) + Millis::HOUR;
                put.push(SetRecord::new(id, expiry, &State::Finished { at: now }));
            }
            (NextStep::RetryAt(due), Some(State::Waiting { attempts, .. }))
                if attempts == *attempt =>
            {
                put.push(waiting_record(event, due, attempts));
            }
            // The claim has lapsed, and another replica has taken the event over.
            (NextStep::RetryAt(_), _) => {}
        }
    }
    let mut finished: Vec<(Timestamp, u64)> = (set.live(now))
        .filter_map(|record| match record.content()? {
            State::Finished { at } => Some((at, record.id)),
            State::Waiting { .. } => None,
        })
        .collect();
    finished.sort_unstable();
    finished.truncate((finished.len() + put.len()).saturating_sub(MAX_FINISHED));
    SetEdit { remove: finished.into_iter().map(|(_, id)| id).collect(), put }
}

fn waiting_record(event: &Event, due: Timestamp, attempts: u32) -> SetRecord {
    SetRecord::new(record_id(event), due + KEPT_FOR, &(State::Waiting { due, attempts }, event))
}
