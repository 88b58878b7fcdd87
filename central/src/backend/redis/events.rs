//! Adds the events that the ledgers' writer finds to the outbox.

use std::collections::BTreeMap;

use levee::Timestamp;

use super::Shared;
use crate::StoreError;
use crate::backend::SetWrite;
use crate::engine::outbox::{self, Event, Listener};

/// Ledgers wait meanwhile, so after this many conflicts the events wait for the next pass instead.
const ATTEMPTS: usize = 16;

/// The events that Redis has yet to take. They wait here so that a failing outbox holds up no billing.
#[derive(Default)]
pub struct UnsavedEvents(BTreeMap<u64, Event>);

impl UnsavedEvents {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Tries to store these events, and any that are left from earlier tries.
    pub(super) async fn save(&mut self, shared: &Shared, events: Vec<Event>) {
        let Some(listener) = shared.event_listener.get() else { return };
        for event in events {
            if self.0.len() < outbox::MAX_WAITING {
                self.0.entry(outbox::record_id(&event)).or_insert(event);
            } else {
                listener.note_overflow(1);
            }
        }
        if self.is_empty() {
            return;
        }
        match self.write(shared, &**listener, shared.now()).await {
            Ok(()) => self.0.clear(),
            Err(error) => shared.note_failure(&error),
        }
    }

    async fn write(
        &self,
        shared: &Shared,
        listener: &dyn Listener,
        now: Timestamp,
    ) -> Result<(), StoreError> {
        let Shared { sets, topology, .. } = shared;
        for _ in 0..ATTEMPTS {
            let set = sets.read(topology, outbox::SET_NAME).await?;
            let (edit, overflow) = outbox::add(&set, self.0.values(), now);
            if !edit.is_empty() {
                match sets.write(topology, outbox::SET_NAME, &set, edit, now).await? {
                    SetWrite::Stored(_) => listener.note_added(),
                    SetWrite::Conflict => continue,
                }
            }
            listener.note_overflow(overflow);
            return Ok(());
        }
        Err(StoreError::Contended)
    }
}
