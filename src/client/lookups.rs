//! The requests that wait to hear whose their key is.
//!
//! Their calls charge nothing. So those need no store, are safe to lose, and can be repeated for as
//! long as the limiter says that the key's lookup is still running.

use alloc::collections::VecDeque;
use core::net::IpAddr;

use hashbrown::HashMap;

use crate::account::KeyHash;
use crate::hash::Hashed;
use crate::prelude::*;
use crate::request::StreamId;
use crate::wire::{Credential, Item, LOOKUP_TIMEOUT, MAX_ITEMS, Note, Principal, Purpose};
use crate::{Millis, Timestamp};

/// How many requests a worker holds for lookups. They are counted apart from those that wait for a
/// decision, so that a slow directory cannot take their room.
const MAX_REQUESTS: usize = 20_000;
/// How often the limiter is asked about a lookup that is still running.
const POLL_INTERVAL: Millis = Millis(10);
/// A little longer than a lookup can take, so that the worker hears of one that has timed out.
const LONGEST_WAIT: Millis = Millis(LOOKUP_TIMEOUT.0 + 250);
/// The most that the time between two polls adds to a wait. So neither one step of the clock nor a
/// busy worker makes a guess of a key whose lookup is still running.
const LONGEST_STEP: Millis = Millis(100);

/// What the limiter has said of a key's lookup. A state only ever moves down this list.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LookupState {
    Unheard,
    /// It started at once. So if it outlasts the wait, the limiter has been slow or has restarted.
    Running,
    /// It has had to wait for its turn, here or at the limiter, which a flood of invented keys can bring about.
    Queued,
}

impl LookupState {
    /// `None` unless the note tells the worker to ask again.
    pub fn of(note: Option<&Note>) -> Option<LookupState> {
        match note? {
            Note::LookupRunning => Some(LookupState::Running),
            Note::LookupQueued => Some(LookupState::Queued),
            Note::Identified(_) | Note::NotLookedUp | Note::Terms(_) => None,
        }
    }
}

struct Waiters {
    /// The first request's address. The limiter counts the lookup against it.
    address: Option<IpAddr>,
    /// The value of [`Lookups::polled_for`] at which they stop waiting.
    deadline: Millis,
    state: LookupState,
    requests: Vec<StreamId>,
}

impl Waiters {
    fn hear(&mut self, state: LookupState, polled_for: Millis) {
        let has_time_for_lookup = polled_for + LOOKUP_TIMEOUT <= self.deadline;
        self.state = match (self.state, state) {
            (LookupState::Unheard, LookupState::Running) if !has_time_for_lookup => {
                LookupState::Queued
            }
            (former, state) => former.max(state),
        };
    }
}

#[derive(Default)]
pub struct Lookups {
    by_key: HashMap<Hashed<32>, Waiters>,
    requests: usize,
    /// The keys for the next call. Any of them may have had its result by another way since.
    to_ask: VecDeque<KeyHash>,
    /// The keys for the next poll.
    running: VecDeque<KeyHash>,
    polled_at: Timestamp,
    /// The steps between all polls so far, added up.
    polled_for: Millis,
}

impl Lookups {
    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    pub fn keys(&self) -> impl Iterator<Item = KeyHash> {
        self.by_key.keys().map(|key| key.0)
    }

    pub fn keys_to_ask(&self) -> usize {
        self.to_ask.len()
    }

    /// Returns false if too many requests wait already.
    pub fn add(
        &mut self,
        stream: StreamId,
        key: KeyHash,
        address: Option<IpAddr>,
        state: LookupState,
        now: Timestamp,
    ) -> bool {
        if self.requests >= MAX_REQUESTS {
            return false;
        }
        if self.is_empty() {
            self.polled_at = now;
        }
        let deadline = self.polled_for + LONGEST_WAIT;
        let waiters = self.by_key.entry(Hashed(key)).or_insert_with(|| {
            self.to_ask.push_back(key);
            Waiters { address, deadline, state, requests: Vec::new() }
        });
        waiters.hear(state, self.polled_for);
        waiters.requests.push(stream);
        self.requests += 1;
        true
    }

    /// The items of the next call.
    pub fn take_items(&mut self) -> Vec<Item> {
        let keys = core::iter::from_fn(|| self.to_ask.pop_front());
        let item = |key| {
            let address = self.by_key.get(&Hashed(key))?.address;
            let principal = Principal { credential: Credential::Key(key), address };
            Some(Item { principal, purpose: Purpose::Renew, request: 0, hits: Vec::new() })
        };
        keys.filter_map(item).take(MAX_ITEMS).collect()
    }

    pub fn note_state(&mut self, key: KeyHash, state: LookupState) {
        if let Some(waiters) = self.by_key.get_mut(&Hashed(key)) {
            waiters.hear(state, self.polled_for);
        }
    }

    pub fn ask_again_later(&mut self, key: KeyHash) {
        if self.by_key.contains_key(&Hashed(key)) {
            self.running.push_back(key);
        }
    }

    /// Makes the running lookups due to be asked about, and returns the requests that have waited too long.
    pub fn handle_timeout(&mut self, now: Timestamp) -> Vec<(StreamId, LookupState)> {
        if self.polled_at.is_within(POLL_INTERVAL, now) {
            return Vec::new();
        }
        let polled_for = self.polled_for + (now - self.polled_at).min(LONGEST_STEP);
        (self.polled_at, self.polled_for) = (now, polled_for);
        self.to_ask.append(&mut self.running);
        self.take_if(|waiters| waiters.deadline <= polled_for)
    }

    pub fn next_timeout(&self, now: Timestamp) -> Option<Millis> {
        let left = POLL_INTERVAL.0.saturating_sub((now - self.polled_at).0);
        (!self.is_empty()).then_some(Millis(left.max(1)))
    }

    pub fn take(&mut self, key: KeyHash) -> Vec<StreamId> {
        let requests =
            self.by_key.remove(&Hashed(key)).map_or(Vec::new(), |waiters| waiters.requests);
        self.requests -= requests.len();
        requests
    }

    /// Returns the requests whose keys the limiter has said nothing of, and has the rest asked about again.
    pub fn take_unanswered(&mut self) -> Vec<StreamId> {
        let requests = self.take_if(|waiters| waiters.state == LookupState::Unheard);
        self.running.clear();
        self.to_ask = self.keys().collect();
        without_states(requests)
    }

    pub fn take_all(&mut self) -> Vec<StreamId> {
        self.to_ask.clear();
        self.running.clear();
        without_states(self.take_if(|_| true))
    }

    fn take_if(&mut self, is_taken: impl Fn(&Waiters) -> bool) -> Vec<(StreamId, LookupState)> {
        let mut requests = Vec::new();
        for (_, waiters) in self.by_key.extract_if(|_, waiters| is_taken(waiters)) {
            requests.extend(waiters.requests.into_iter().map(|stream| (stream, waiters.state)));
        }
        self.requests -= requests.len();
        requests
    }
}

fn without_states(requests: Vec<(StreamId, LookupState)>) -> Vec<StreamId> {
    requests.into_iter().map(|(stream, _)| stream).collect()
}
