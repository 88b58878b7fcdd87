//! The request bodies that a worker holds while it waits to read them, within a budget of memory and time.

use hashbrown::HashMap;
use rustc_hash::FxBuildHasher;

use crate::prelude::*;
use crate::request::body::Unreadable;
use crate::request::{Stream, StreamId};
use crate::time::{Millis, Timestamp};

/// The bytes of all held bodies on one worker.
const BUDGET: usize = 64 << 20;
/// The same on a serverless host, which has about 128 MB for everything. A buffer that grows can take
/// twice its length, and the largest `max_body` has to fit.
const SERVERLESS_BUDGET: usize = 20 << 20;
/// What a request costs beside its body, in its headers and its place in the worker.
const OVERHEAD: usize = 4 << 10;
/// How long a client has to send its body. A megabyte takes that long at 140 kbit/s.
const PATIENCE: Millis = Millis::MINUTE;
/// The same if only shadow policies want the body. They then go on without it.
const SHADOW_PATIENCE: Millis = Millis::SECOND;
/// A host stops reading once it holds as much as its buffer takes, which is 32 KiB in Envoy Gateway. So
/// only this much stays with the host. The rest is taken out of the stream, and put back with the last piece.
const LEFT_WITH_HOST: usize = 16 << 10;
const SWEEP_INTERVAL: Millis = Millis(250);

/// What a request's policies want of its body.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    /// The most that is held.
    pub max_bytes: usize,
    /// Whether the start of a longer body is of use.
    pub takes_prefix: bool,
    /// False if all the policies are shadows, which must never harm a request.
    pub is_enforced: bool,
}

/// A body that has been held for as long as it will be.
pub(crate) struct HeldBody {
    /// With [`Unreadable::TooLarge`], this has the body's start if that was of use.
    pub bytes: Vec<u8>,
    /// Why `bytes` is not the whole body, if it is not.
    pub fault: Option<Unreadable>,
    /// Whether the request cannot go on, because bytes that were taken out of its stream may be gone.
    pub is_lost: bool,
}

struct Entry {
    demand: Demand,
    since: Timestamp,
    body: HeldBody,
    /// How many of the body's first bytes are still in the host's buffer.
    left_with_host: usize,
    is_finished: bool,
}

impl Entry {
    fn weight(&self) -> usize {
        if self.has_failed() { 0 } else { OVERHEAD + self.body.bytes.len() }
    }

    fn has_failed(&self) -> bool {
        self.body.fault.is_some_and(|fault| fault != Unreadable::TooLarge)
    }

    /// Whether some of the body has been taken out of the stream.
    fn has_taken_any(&self) -> bool {
        self.left_with_host < self.body.bytes.len()
    }

    fn fail(&mut self, fault: Unreadable) {
        self.body =
            HeldBody { bytes: Vec::new(), fault: Some(fault), is_lost: self.demand.is_enforced };
        self.is_finished = true;
    }

    fn add_chunk(&mut self, stream: &impl Stream) {
        let has_taken_any = self.has_taken_any();
        let (bytes, chunk) = (&mut self.body.bytes, stream.chunk());
        if bytes.is_empty() {
            *bytes = chunk;
        } else {
            bytes.extend_from_slice(&chunk);
        }
        if bytes.len() > self.demand.max_bytes {
            self.body.fault = Some(Unreadable::TooLarge);
        }
        self.is_finished = stream.is_end() || self.body.fault.is_some();
        if self.is_finished {
            if has_taken_any {
                stream.replace_chunk(bytes.get(self.left_with_host..).unwrap_or_default());
            }
            self.left_with_host = bytes.len();
        } else if bytes.len() <= LEFT_WITH_HOST || !self.demand.is_enforced {
            self.left_with_host = bytes.len();
        } else {
            stream.replace_chunk(&[]);
        }
    }
}

pub(crate) struct HeldBodies {
    budget: usize,
    entries: HashMap<StreamId, Entry, FxBuildHasher>,
    /// The sum of the entries' weights.
    weight: usize,
    swept_at: Timestamp,
    /// The streams whose bodies were given up, until they have been woken.
    given_up: Vec<StreamId>,
}

impl HeldBodies {
    pub fn new(is_serverless: bool) -> HeldBodies {
        HeldBodies {
            budget: if is_serverless { SERVERLESS_BUDGET } else { BUDGET },
            entries: HashMap::default(),
            weight: 0,
            swept_at: Timestamp::default(),
            given_up: Vec::new(),
        }
    }

    /// Starts to hold a body. `length` is its size if the request's headers tell that.
    pub fn open(&mut self, id: StreamId, demand: Demand, length: Option<u64>, now: Timestamp) {
        let is_refused =
            !demand.takes_prefix && length.is_some_and(|length| length > demand.max_bytes as u64);
        let entry = Entry {
            demand,
            since: now,
            body: HeldBody {
                bytes: Vec::new(),
                fault: is_refused.then_some(Unreadable::TooLarge),
                is_lost: false,
            },
            left_with_host: 0,
            is_finished: is_refused || length == Some(0),
        };
        self.weight += entry.weight();
        self.entries.insert(id, entry);
        self.make_room(now);
    }

    pub fn holds(&self, id: StreamId) -> bool {
        !self.entries.is_empty() && self.entries.contains_key(&id)
    }

    /// Takes the piece of the body that `stream` has, if more of the body is wanted.
    pub fn add_chunk(&mut self, id: StreamId, stream: &impl Stream, now: Timestamp) {
        self.change(id, |entry| {
            if !entry.is_finished {
                entry.add_chunk(stream);
            }
        });
        self.make_room(now);
    }

    /// Takes the end of a body that has trailers. Nothing can be put back into the stream from there.
    pub fn end_at_trailers(&mut self, id: StreamId) {
        self.change(id, |entry| {
            if entry.has_taken_any() {
                entry.fail(Unreadable::HasTrailers);
            }
            entry.is_finished = true;
        });
    }

    /// The body, once no more of it will be held.
    pub fn take_finished(&mut self, id: StreamId) -> Option<HeldBody> {
        if self.entries.get(&id)?.is_finished { self.remove(id) } else { None }
    }

    /// Stops holding a body that turns out not to be wanted. Returns false if it has to be held to its
    /// end all the same, because some of it has been taken out of the stream.
    pub fn let_go(&mut self, id: StreamId) -> bool {
        if self.entries.get(&id).is_some_and(|entry| entry.has_taken_any() || entry.has_failed()) {
            return false;
        }
        self.remove(id);
        true
    }

    pub fn remove(&mut self, id: StreamId) -> Option<HeldBody> {
        if self.entries.is_empty() {
            return None;
        }
        let entry = self.entries.remove(&id)?;
        self.weight -= entry.weight();
        Some(entry.body)
    }

    pub fn next_timeout(&self) -> Option<Millis> {
        (!self.entries.is_empty()).then_some(SWEEP_INTERVAL)
    }

    /// Gives up the bodies that have taken too long.
    pub fn handle_timeout(&mut self, now: Timestamp) {
        if self.entries.is_empty() || self.swept_at.is_within(Millis(SWEEP_INTERVAL.0 / 2), now) {
            return;
        }
        self.swept_at = now;
        let mut late = Vec::new();
        for (id, entry) in &mut self.entries {
            // If the clock is set back, the wait starts again.
            entry.since = entry.since.min(now);
            let patience = if entry.demand.is_enforced { PATIENCE } else { SHADOW_PATIENCE };
            if !entry.is_finished && now - entry.since >= patience {
                late.push(*id);
            }
        }
        late.into_iter().for_each(|id| self.give_up(id, Unreadable::TooSlow));
    }

    /// The next stream that has to be woken, because its body was given up.
    pub fn poll_given_up(&mut self) -> Option<StreamId> {
        self.given_up.pop()
    }

    /// Over the budget, gives up the bodies that have held most memory for longest. So slow clients push
    /// out each other, and not a request that is sent at an ordinary pace. Freeing an eighth of the
    /// budget at once keeps the sorting rare.
    fn make_room(&mut self, now: Timestamp) {
        if self.weight <= self.budget {
            return;
        }
        let burden = |entry: &Entry| entry.weight() as u64 * ((now - entry.since).0 + 1);
        let mut ranked: Vec<_> =
            self.entries.iter().map(|(id, entry)| (burden(entry), id.0)).collect();
        ranked.sort_unstable();
        while self.weight > self.budget - self.budget / 8
            && let Some((_, id)) = ranked.pop()
        {
            self.give_up(StreamId(id), Unreadable::NoRoom);
        }
    }

    fn give_up(&mut self, id: StreamId, fault: Unreadable) {
        self.change(id, |entry| entry.fail(fault));
        self.given_up.push(id);
    }

    fn change(&mut self, id: StreamId, change: impl FnOnce(&mut Entry)) {
        if let Some(entry) = self.entries.get_mut(&id) {
            self.weight -= entry.weight();
            change(entry);
            self.weight += entry.weight();
        }
    }
}
