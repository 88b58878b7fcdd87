//! Which sums of usage under `sync_every` each counter has taken, so that none is counted twice.
//!
//! They are stored with their counter, in the same frame of the journal or the same value in Redis. A
//! counter has about 20 bytes for each worker that has synced it within its window, and at most an hour.

use levee::Timestamp;
use levee::wire::Sequence;
use serde::{Deserialize, Serialize};

use super::{Key, Record, Store, stored_time};

/// What one counter has had from one worker. This is a stored format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sender {
    #[serde(with = "postcard::fixint::le")]
    worker: u64,
    /// The worker is done with all lower numbers, so one that still arrives is a stray copy.
    oldest_open: u64,
    /// The numbers from there on that have been counted.
    counted: Vec<u64>,
    #[serde(with = "stored_time")]
    expiry: Timestamp,
}

impl Sender {
    pub fn expiry(&self) -> Timestamp {
        self.expiry
    }
}

impl Store {
    /// Returns false if the counter has had this number from the worker before. Otherwise it is kept
    /// until `expiry`.
    pub(crate) fn take_sequence(
        &mut self,
        key: Key,
        worker: u64,
        Sequence { number, oldest_open }: Sequence,
        expiry: Timestamp,
        is_durable: bool,
    ) -> bool {
        let senders = self.shard(key).senders.get(&key);
        let known = senders.into_iter().flatten().find(|sender| sender.worker == worker);
        let mut sender = known.cloned().unwrap_or(Sender { worker, ..Sender::default() });
        if number < sender.oldest_open || sender.counted.contains(&number) {
            return false;
        }
        sender.oldest_open = sender.oldest_open.max(oldest_open);
        sender.counted.retain(|counted| *counted >= oldest_open);
        sender.counted.push(number);
        sender.expiry = expiry;
        self.record(Record::Sender { key, sender }, is_durable);
        true
    }

    pub(crate) fn set_sender(&mut self, key: Key, sender: Sender) {
        let senders = self.shard(key).senders.entry(key).or_default();
        match senders.iter_mut().find(|known| known.worker == sender.worker) {
            Some(known) => *known = sender,
            None => senders.push(sender),
        }
    }

    /// Loads a counter's senders from Redis, which has no sweep to drop those that have expired.
    #[cfg(feature = "server")]
    pub(crate) fn adopt_senders(&mut self, key: Key, mut senders: Vec<Sender>, now: Timestamp) {
        senders.retain(|sender| sender.expiry > now);
        if !senders.is_empty() {
            self.shard(key).senders.insert(key, senders);
        }
    }

    #[cfg(feature = "server")]
    pub(crate) fn take_senders(&mut self, key: Key) -> Vec<Sender> {
        self.shard(key).senders.remove(&key).unwrap_or_default()
    }
}
