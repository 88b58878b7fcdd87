//! The calls for decisions and lookups that a worker has open, and how long it waits for each.

use super::patience::Patience;
use super::protocol::Form;
use crate::config::Central;
use crate::prelude::*;
use crate::time::{Millis, Timestamp};
use crate::wire::{Item, LONGEST_CALL, MAX_ITEMS};

/// The calls of each kind that a worker waits for at once. Late ones do not count.
const MAX_AWAITED_CALLS: usize = 4;
/// The calls of each kind that may be open, late ones included, and their items. Past either limit
/// the worker decides alone until some have ended or are overdue. While as many are overdue,
/// new calls end when they would become overdue.
const MAX_OPEN_CALLS: usize = 128;
const MAX_OPEN_ITEMS: usize = 32 * MAX_ITEMS;
/// With a round trip of 300 ms, this many calls sync 13,000 counters a second.
const MAX_SYNC_CALLS: usize = 16;
/// An RLS call carries one request. This is Envoy's default cap on a cluster's open requests.
const MAX_RLS_CALLS: usize = 1_024;
/// With a call out, requests wait to share the next, unless this many do or that call is this old.
const WORTH_A_CALL: usize = 64;
const GATHERING_TIME: Millis = Millis(5);
/// How many more timeouts a call gets while the worker is flooded.
const FLOOD_TIMEOUTS: u64 = 4;
/// A host that has not ended a call this long after its timeout never will.
const HOST_LATENESS: Millis = Millis::SECOND;

/// Names a call until its reply has been handled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallId {
    /// A call for decisions or lookups, which requests wait for.
    Main(u32),
    /// A report, or a question for the usage page.
    Side(u32),
}

/// A POST that the host should send to the limiter.
#[derive(Clone, Debug)]
pub struct Call {
    pub id: CallId,
    pub path: &'static str,
    pub body: Vec<u8>,
    pub timeout: Millis,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    /// It may change counters, so it goes only to a limiter that is known to respond.
    Charges,
    /// The same under a file with `sync_every`, when no request waits for it. It is never late, only
    /// overdue, because the limiter may be far away.
    Syncs,
    /// It asks whose some keys are, or with no items just whether the limiter responds.
    Probe,
}

/// What was sent in a call.
pub struct OpenCall {
    pub kind: CallKind,
    pub items: Vec<Item>,
    /// A date for each of the first items, which came from the backlog.
    pub dates: Vec<Timestamp>,
    pub form: Form,
    pub sent_at: Timestamp,
}

impl OpenCall {
    pub fn new(
        kind: CallKind,
        items: Vec<Item>,
        dates: Vec<Timestamp>,
        now: Timestamp,
    ) -> OpenCall {
        OpenCall { kind, items, dates, form: Form::default(), sent_at: now }
    }
}

#[derive(Clone, Copy)]
enum Wait {
    /// Its requests wait for `central.timeout`.
    Usual(Patience),
    Extended(Patience),
    /// Any requests wait until the host ends it. An RLS call has nothing to settle later.
    UntilEnded,
    /// Its requests have stopped waiting.
    Late,
    /// A working limiter would have responded by now. It holds up no other call any more.
    Overdue,
}

impl Wait {
    fn is_late(&self) -> bool {
        matches!(self, Wait::Late | Wait::Overdue)
    }

    fn is_overdue(&self) -> bool {
        matches!(self, Wait::Overdue)
    }

    fn patience(&self) -> Option<&Patience> {
        match self {
            Wait::Usual(patience) | Wait::Extended(patience) => Some(patience),
            Wait::UntilEnded | Wait::Late | Wait::Overdue => None,
        }
    }
}

struct Entry {
    id: CallId,
    call: OpenCall,
    wait: Wait,
    /// When the host ends it.
    ends_after: Millis,
}

pub struct Calls {
    /// The oldest first.
    entries: Vec<Entry>,
    last_number: u32,
    timeout: Millis,
    overdue_after: Millis,
    speaks_rls: bool,
}

impl Calls {
    pub fn new(central: &Central) -> Calls {
        Calls {
            entries: Vec::new(),
            last_number: 0,
            timeout: central.timeout,
            overdue_after: central.overdue_after(),
            speaks_rls: central.speaks_rls,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has_charges(&self) -> bool {
        self.entries.iter().any(|entry| entry.call.kind != CallKind::Probe)
    }

    /// Whether so many calls of this kind are unanswered that requests should not wait for another.
    pub fn is_full(&self, kind: CallKind) -> bool {
        !self.speaks_rls && are_too_many(self.of_kind(kind))
    }

    /// One probe at a time is enough to find out whether a failed limiter is back.
    pub fn may_probe(&self) -> bool {
        self.awaited(CallKind::Probe).next().is_none() && !self.is_full(CallKind::Probe)
    }

    /// Whether so many items should go now, rather than gather for longer.
    pub fn is_worth_opening(
        &self,
        kind: CallKind,
        items: usize,
        is_tick: bool,
        now: Timestamp,
    ) -> bool {
        if self.speaks_rls {
            return self.entries.len() < MAX_RLS_CALLS;
        }
        if kind == CallKind::Syncs {
            return self.of_kind(kind).count() < MAX_SYNC_CALLS;
        }
        let is_pressing = self.awaited(kind).last().is_none_or(|newest| {
            is_tick || items >= WORTH_A_CALL || !newest.call.sent_at.is_within(GATHERING_TIME, now)
        });
        is_pressing && self.awaited(kind).count() < MAX_AWAITED_CALLS && !self.is_full(kind)
    }

    /// The items whose requests still wait for their call.
    pub fn awaited_requests(&self) -> impl Iterator<Item = &Item> {
        let items = self.awaited(CallKind::Charges).flat_map(|entry| &entry.call.items);
        items.filter(|item| item.purpose.is_awaited())
    }

    /// Also returns the time after which the host should end the call.
    pub fn open(&mut self, call: OpenCall, now: Timestamp) -> (CallId, Millis) {
        self.last_number = self.last_number.wrapping_add(1);
        let id = CallId::Main(self.last_number);
        let wait = if self.speaks_rls || call.kind == CallKind::Syncs {
            Wait::UntilEnded
        } else {
            Wait::Usual(Patience::new(self.timeout, now))
        };
        let overdue = self.entries.iter().filter(|entry| entry.wait.is_overdue());
        let ends_after = if self.speaks_rls {
            self.timeout
        } else if call.kind == CallKind::Probe || are_too_many(overdue) {
            self.overdue_after
        } else {
            LONGEST_CALL
        };
        self.entries.push(Entry { id, call, wait, ends_after });
        (id, ends_after)
    }

    /// Returns the call, and whether its requests had stopped waiting for it.
    pub fn close(&mut self, id: CallId) -> Option<(OpenCall, bool)> {
        let entry = self.entries.remove(self.entries.iter().position(|entry| entry.id == id)?);
        Some((entry.call, entry.wait.is_late()))
    }

    pub fn next_timeout(&self, now: Timestamp) -> Option<Millis> {
        if self.speaks_rls {
            return None;
        }
        self.entries.iter().filter_map(|entry| Some(entry.wait.patience()?.next_tick(now))).min()
    }

    /// Returns whether the wait for any call has run out.
    pub fn tick(&mut self, now: Timestamp) -> bool {
        let mut has_run_out = false;
        for entry in &mut self.entries {
            if let Wait::Usual(patience) | Wait::Extended(patience) = &mut entry.wait {
                patience.tick(now);
                has_run_out |= patience.is_spent();
            }
        }
        has_run_out
    }

    /// Gives more time to each call whose usual wait has run out.
    pub fn extend_patience(&mut self, now: Timestamp) {
        for entry in &mut self.entries {
            if matches!(entry.wait, Wait::Usual(patience) if patience.is_spent()) {
                entry.wait = Wait::Extended(Patience::new(self.timeout.times(FLOOD_TIMEOUTS), now));
            }
        }
    }

    /// Marks as late, and returns, a call whose wait has run out.
    pub fn next_late(&mut self) -> Option<&OpenCall> {
        let entry = self
            .entries
            .iter_mut()
            .find(|entry| entry.wait.patience().is_some_and(Patience::is_spent))?;
        entry.wait = Wait::Late;
        Some(&entry.call)
    }

    /// Marks as overdue, and returns, a call that stays open past the limiter's own deadline. Also tells
    /// whether it was late already.
    pub fn next_overdue(&mut self, now: Timestamp) -> Option<(&OpenCall, bool)> {
        let entry = self.entries.iter_mut().find(|entry| {
            matches!(entry.wait, Wait::Late | Wait::UntilEnded)
                && entry.ends_after > self.overdue_after
                && now - entry.call.sent_at > self.overdue_after
        })?;
        let was_late = entry.wait.is_late();
        entry.wait = Wait::Overdue;
        Some((&entry.call, was_late))
    }

    /// A call that the host should have ended by now.
    pub fn forgotten_by_host(&self, now: Timestamp) -> Option<CallId> {
        let is_forgotten =
            |entry: &&Entry| now - entry.call.sent_at > entry.ends_after + HOST_LATENESS;
        self.entries.iter().find(is_forgotten).map(|entry| entry.id)
    }

    /// Overdue calls are left out.
    fn of_kind(&self, kind: CallKind) -> impl Iterator<Item = &Entry> {
        let entries = self.entries.iter().filter(move |entry| entry.call.kind == kind);
        entries.filter(|entry| !entry.wait.is_overdue())
    }

    fn awaited(&self, kind: CallKind) -> impl Iterator<Item = &Entry> {
        self.of_kind(kind).filter(|entry| !entry.wait.is_late())
    }
}

fn are_too_many<'e>(entries: impl Iterator<Item = &'e Entry>) -> bool {
    let (calls, items) =
        entries.fold((0, 0), |(calls, items), entry| (calls + 1, items + entry.call.items.len()));
    calls >= MAX_OPEN_CALLS || items >= MAX_OPEN_ITEMS
}
