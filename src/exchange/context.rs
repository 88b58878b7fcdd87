//! The parts of a worker that its exchanges share.

use alloc::sync::Arc;

use hashbrown::{HashMap, HashSet};
use rustc_hash::FxBuildHasher;

use super::HeldBodies;
use super::llm_call::LlmCall;
use crate::admission::{FairQueues, Queue};
use crate::client::{CentralClient, SideCalls, Surroundings};
use crate::config::Config;
use crate::local::{CounterStore, LocalLimiter};
use crate::request::StreamId;
use crate::telemetry::{Stat, Telemetry};
use crate::time::Timestamp;

/// It lets an exchange borrow the worker's parts together, with the little that no part owns.
pub(crate) struct Context<S: CounterStore> {
    pub config: Arc<Config>,
    pub local: LocalLimiter<S>,
    pub client: CentralClient,
    pub side_calls: SideCalls,
    pub queue: Queue,
    pub fair_queues: FairQueues,
    /// Under a file with an adaptive limit, the requests whose bodies have not ended.
    pub uploads: HashSet<StreamId, FxBuildHasher>,
    pub bodies: HeldBodies,
    pub llm_calls: HashMap<StreamId, LlmCall, FxBuildHasher>,
    pub telemetry: Telemetry,
    /// How many requests are decided, and wait only for the host to release them.
    pub ready_requests: usize,
    /// How many rounds of messages have been started.
    pub rounds: u32,
    /// It starts at a random number, and grows with each request that lacks the value which a policy counts.
    pub last_stand_in: u64,
    /// The time of the event that is being handled.
    pub now: Timestamp,
}

impl<S: CounterStore> Context<S> {
    pub fn count(&mut self, stat: Stat) {
        self.telemetry.stats().add(stat, 1);
    }

    /// An id for the limiter's client to know a round of messages by. A late call is settled by its id, so
    /// a socket's rounds cannot share one. Hosts number their streams from the other end.
    pub fn next_round_id(&mut self) -> StreamId {
        self.rounds = (self.rounds + 1) % (1 << 24);
        StreamId(u32::MAX - self.rounds)
    }

    /// A value for `count.distinct` that no other request has.
    pub fn next_stand_in(&mut self) -> u64 {
        self.last_stand_in = self.last_stand_in.wrapping_add(2);
        self.last_stand_in | 1
    }

    pub fn has_llm_call(&self, id: StreamId) -> bool {
        !self.llm_calls.is_empty() && self.llm_calls.contains_key(&id)
    }

    pub fn llm_call(&mut self, id: StreamId) -> Option<&mut LlmCall> {
        if self.llm_calls.is_empty() { None } else { self.llm_calls.get_mut(&id) }
    }

    pub fn end_llm_call(&mut self, id: StreamId) -> Option<LlmCall> {
        let mut call = self.llm_calls.remove(&id)?;
        call.reservations().release(&mut self.local, self.now);
        Some(call)
    }

    pub fn client_and_surroundings(&mut self) -> (&mut CentralClient, Surroundings<'_, S>) {
        let around =
            Surroundings { local: &mut self.local, stats: self.telemetry.stats(), now: self.now };
        (&mut self.client, around)
    }
}
