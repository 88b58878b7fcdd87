//! Writes and reads ledgers, each under a key of its own.
//!
//! A counter and its ledger lie in different hash slots, so no script can change both. A posting is
//! therefore queued only once its counter's swap has ended, and a task then makes it with a swap of
//! its own. So a ledger never has a request that was not admitted, and no decision waits for one.
//!
//! This is a stored format. A key is `PREFIX:1:ledger1:` and the hex of the ledger's key. A value has
//! the head of every value, and then a [`Ledger`] in postcard's encoding.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use levee::Timestamp;
use levee::wire::Failure;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;

use super::Shared;
use super::copy::unreadable;
use super::events::UnsavedEvents;
use super::scan::KeyScan;
use super::topology::Topology;
use super::values::{Bytes, Swap, Swapped};
use crate::StoreError;
use crate::backend::{BoxFuture, LedgerPage, LedgerScan};
use crate::engine::ledger::{Changed, Event, Ledger, Posting};
use crate::engine::store::Key;
use crate::throttle::Throttle;

/// Decisions share the connection, and wait behind this many commands at most.
pub const AT_ONCE: usize = 500;
/// The pause between two passes, so that a busy account's postings share one swap.
const PAUSE: Duration = Duration::from_millis(5);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(200);
/// For ledgers that other replicas are changing too.
const ATTEMPTS: usize = 16;
const LONGEST_BACKOFF: Duration = Duration::from_micros(1_500);
/// The postings that may wait for a primary that is away, in about 100 MB. Those of one account and
/// period mostly count as one.
const MAX_WAITING: usize = 250_000;

/// With this many postings yet to be tried, decisions are outrunning the task, and wait for it.
const MAX_UNTRIED: usize = 30_000;

enum Message {
    Postings(Vec<Posting>),
    /// Asks whether all earlier postings have been stored, once they have been tried.
    Settle(oneshot::Sender<bool>),
}

/// The queue to the task that writes ledgers.
pub struct LedgerQueue {
    sender: UnboundedSender<Message>,
    untried: AtomicUsize,
}

pub struct LedgerWriter {
    queue: UnboundedReceiver<Message>,
    waiting: HashMap<Key, Waiting>,
    posting_count: usize,
    loss_log: Throttle,
    events: UnsavedEvents,
}

/// The postings that one ledger has yet to take.
#[derive(Default)]
struct Waiting {
    postings: Vec<Posting>,
    /// A swap that may or may not have been made. Its postings are no longer in `postings`.
    unconfirmed: Option<Write>,
}

struct Write {
    old: Bytes,
    new: Bytes,
    expiry: Timestamp,
}

impl LedgerQueue {
    pub fn new() -> (LedgerQueue, LedgerWriter) {
        let (sender, queue) = mpsc::unbounded_channel();
        let (waiting, loss_log) = (HashMap::new(), Throttle::default());
        let events = UnsavedEvents::default();
        (
            LedgerQueue { sender, untried: AtomicUsize::new(0) },
            LedgerWriter { queue, waiting, posting_count: 0, loss_log, events },
        )
    }

    pub fn post(&self, postings: Vec<Posting>) {
        if !postings.is_empty() {
            self.untried.fetch_add(postings.len(), Ordering::Relaxed);
            let _ = self.sender.send(Message::Postings(postings));
        }
    }

    /// Call this before deciding, so that a replica at its limit slows down and drops no usage. Postings
    /// that a primary has failed do not count, so they hold up no decision.
    pub async fn keep_pace(&self, deadline: Instant) {
        if self.untried.load(Ordering::Relaxed) > MAX_UNTRIED {
            let _ = tokio::time::timeout_at(deadline.into(), self.settle()).await;
        }
    }

    /// Waits until all that this replica has posted so far is in Redis.
    pub async fn settle(&self) -> Result<(), StoreError> {
        let (sender, is_stored) = oneshot::channel();
        let _ = self.sender.send(Message::Settle(sender));
        if is_stored.await == Ok(true) {
            return Ok(());
        }
        Err(StoreError::Redis("it has not taken the latest usage for the ledgers".into()))
    }
}

impl LedgerWriter {
    /// Runs as long as the runtime, and sends nothing while nothing is posted.
    pub(super) async fn run(mut self, shared: Arc<Shared>) {
        loop {
            let (mut askers, mut taken) = (Vec::new(), 0);
            if self.waiting.is_empty() && self.events.is_empty() {
                let Some(message) = self.queue.recv().await else { return };
                taken += self.take(message, &mut askers);
            }
            while let Ok(message) = self.queue.try_recv() {
                taken += self.take(message, &mut askers);
            }
            self.events.save(&shared, Vec::new()).await;
            self.write_all(&shared).await;
            shared.ledgers.untried.fetch_sub(taken, Ordering::Relaxed);
            let is_stored = self.waiting.is_empty();
            for asker in askers {
                let _ = asker.send(is_stored);
            }
            let has_failed = !is_stored || !self.events.is_empty();
            tokio::time::sleep(if has_failed { PAUSE_AFTER_FAILURE } else { PAUSE }).await;
        }
    }

    /// Returns how many postings the message had.
    fn take(&mut self, message: Message, askers: &mut Vec<oneshot::Sender<bool>>) -> usize {
        let postings = match message {
            Message::Settle(asker) => {
                askers.push(asker);
                return 0;
            }
            Message::Postings(postings) => postings,
        };
        let count = postings.len();
        for posting in postings {
            let last =
                self.waiting.get_mut(&posting.ledger).and_then(|own| own.postings.last_mut());
            if last.is_some_and(|last| last.absorb(&posting)) {
                continue;
            }
            if self.posting_count < MAX_WAITING {
                self.posting_count += 1;
                // Most ledgers have one posting waiting, and a list would take room for four.
                let first = || Waiting { postings: Vec::with_capacity(1), unconfirmed: None };
                self.waiting.entry(posting.ledger).or_insert_with(first).postings.push(posting);
            } else if self.loss_log.is_due() {
                log::error!("Redis takes no writes to ledgers, so some usage will not be exported");
            }
        }
        count
    }

    /// Tries each waiting ledger, and leaves those that have failed.
    async fn write_all(&mut self, shared: &Shared) {
        // A primary that is away must not fail the ledgers of the others.
        let mut by_primary: HashMap<Option<usize>, Vec<Key>> = HashMap::new();
        for key in self.waiting.keys() {
            let primary = shared.topology.primary_of(&name_of(&shared.topology, *key));
            by_primary.entry(primary.map(|node| Arc::as_ptr(&node).addr())).or_default().push(*key);
        }
        for keys in by_primary.into_values() {
            for chunk in keys.chunks(AT_ONCE) {
                if let Err(error) = self.write_chunk(shared, chunk.to_vec()).await {
                    shared.note_failure(&error);
                    break;
                }
            }
        }
        self.waiting.retain(|_, own| !own.postings.is_empty() || own.unconfirmed.is_some());
        self.posting_count = self.waiting.values().map(|own| own.postings.len()).sum();
        self.waiting.shrink_to(AT_ONCE);
    }

    async fn write_chunk(&mut self, shared: &Shared, mut keys: Vec<Key>) -> Result<(), StoreError> {
        for _ in 0..ATTEMPTS {
            keys = self.attempt(shared, &keys).await?;
            if keys.is_empty() {
                break;
            }
            tokio::time::sleep(rand::random_range(Duration::ZERO..LONGEST_BACKOFF)).await;
        }
        Ok(())
    }

    /// Reads and swaps each ledger once. Returns those that should be tried again at once.
    async fn attempt(&mut self, shared: &Shared, keys: &[Key]) -> Result<Vec<Key>, StoreError> {
        let topology = &shared.topology;
        let names: Vec<String> = keys.iter().map(|key| name_of(topology, *key)).collect();
        let (values, now) =
            topology.read(&names.iter().map(String::as_str).collect::<Vec<_>>()).await?;
        let mut writes = Vec::new();
        let mut events = shared.event_listener.get().map(|_| Vec::new());
        for ((key, name), value) in keys.iter().zip(&names).zip(values) {
            let waiting = self.waiting.entry(*key).or_default();
            match waiting.next_write(name, value, events.as_mut()) {
                Ok(write) => writes.extend(write.map(|write| (*key, name, write))),
                Err(error) => {
                    shared.note_failure(&error);
                    *waiting = Waiting::default();
                }
            }
        }
        // Events go first, since a ledger that has passed a threshold will not find its event again.
        if let Some(events) = events.filter(|events| !events.is_empty()) {
            self.events.save(shared, events).await;
        }
        let swaps: Vec<Swap> = (writes.iter())
            .map(|(_, name, (Write { old, new, expiry }, _))| Swap {
                name,
                old,
                new,
                lifetime: *expiry - now,
            })
            .collect();
        let results = topology.swap(&swaps).await;
        let mut again = Vec::new();
        for ((key, _, (write, is_repeat)), swapped) in writes.into_iter().zip(results) {
            let waiting = self.waiting.entry(key).or_default();
            match swapped {
                Swapped::Failed(failure, error) => {
                    shared.note_failure(&error);
                    if is_repeat {
                        waiting.unconfirmed = Some(write);
                    } else if failure == Failure::Unconfirmed {
                        *waiting = Waiting { postings: Vec::new(), unconfirmed: Some(write) };
                    }
                }
                Swapped::Yes(_) if !is_repeat => waiting.postings.clear(),
                Swapped::Yes(_) | Swapped::Conflict => again.push(key),
            }
        }
        Ok(again)
    }
}

impl Waiting {
    /// The swap to make on this value, and whether it repeats the unconfirmed one.
    ///
    /// That one is repeated only while the value is still the one that it replaces, so at most one of
    /// the two succeeds. On any other value it counts as made, because nothing may be billed twice.
    fn next_write(
        &mut self,
        name: &str,
        value: Bytes,
        mut events: Option<&mut Vec<Event>>,
    ) -> Result<Option<(Write, bool)>, StoreError> {
        if let Some(write) = self.unconfirmed.take()
            && write.old.stamp() == value.stamp()
        {
            return Ok(Some((write, true)));
        }
        let mut ledger = decode(name, &value)?.unwrap_or_default();
        let post = |posting| match &mut events {
            Some(events) => ledger.post_and_watch(posting, events),
            None => ledger.post(posting),
        };
        let changed = self.postings.iter().map(post).max();
        if changed <= Some(Changed::Nothing) {
            self.postings.clear();
            return Ok(None);
        }
        let write = Write { old: value, new: Bytes::stamped(&ledger), expiry: ledger.expiry() };
        Ok(Some((write, false)))
    }
}

/// Starts the name of every ledger.
fn key_prefix(topology: &Topology) -> String {
    topology.namespace() + "ledger1:"
}

pub fn name_of(topology: &Topology, key: Key) -> String {
    format!("{}{:016x}{:032x}", key_prefix(topology), key.policy, u128::from_be_bytes(key.subject))
}

/// `None` if the key has no value.
pub fn decode(name: &str, value: &Bytes) -> Result<Option<Ledger>, StoreError> {
    if value.is_empty() {
        return Ok(None);
    }
    value.content().map(Some).ok_or_else(|| unreadable(name))
}

/// The ledgers that exist under those keys.
pub async fn read(topology: &Topology, keys: &[Key]) -> Result<Vec<(Key, Ledger)>, StoreError> {
    let mut ledgers = Vec::new();
    for chunk in keys.chunks(AT_ONCE) {
        let names: Vec<String> = chunk.iter().map(|key| name_of(topology, *key)).collect();
        let (values, _) =
            topology.read(&names.iter().map(String::as_str).collect::<Vec<_>>()).await?;
        for ((key, name), value) in chunk.iter().zip(&names).zip(&values) {
            ledgers.extend(decode(name, value)?.map(|ledger| (*key, ledger)));
        }
    }
    Ok(ledgers)
}

pub struct Scan<'a> {
    topology: &'a Topology,
    keys: KeyScan<'a>,
}

impl Scan<'_> {
    pub fn new(topology: &Topology) -> Scan<'_> {
        Scan { topology, keys: KeyScan::new(topology, key_prefix(topology)) }
    }
}

impl LedgerScan for Scan<'_> {
    fn next_page(&mut self) -> BoxFuture<'_, Result<Option<LedgerPage>, StoreError>> {
        Box::pin(async move {
            let Some(keys) = self.keys.next_page().await? else { return Ok(None) };
            read(self.topology, &keys).await.map(Some)
        })
    }
}

#[cfg(test)]
mod tests {
    use levee::account::AccountId;

    use super::*;
    use crate::backend::redis::{Address, Passwords};

    fn value(stamp: u64) -> Bytes {
        Bytes::with_stamp(stamp, &Ledger::default())
    }

    #[test]
    fn keys_and_values_of_format_1_are_found_and_read_whole() {
        let address = Address::parse("redis://localhost", Passwords::default()).unwrap();
        let fixture = include_str!("../../../tests/fixtures/redis-ledger1.txt");
        let (name, digits) = fixture.trim().split_once(' ').unwrap();
        let key = Ledger::key("quota", AccountId::of(b"0"));
        assert_eq!(name_of(&Topology::new(address).unwrap(), key), name);
        let payload = &hex::decode(digits).unwrap()[9..];
        let ledger = decode(name, &Bytes::new(payload)).unwrap().unwrap();
        assert_eq!((ledger.policy(), ledger.account_name()), ("quota", Some("zero")));
        let periods = ledger.periods(Timestamp(0));
        let figures = periods.map(|period| (period.used(), period.forgiven(), period.overage()));
        assert!(figures.eq([(100_015, 10, 5), (7, 0, 0)]));
    }

    #[test]
    fn an_unconfirmed_swap_is_repeated_only_on_the_value_that_it_replaces() {
        let repeated_on = |stamp| {
            let write = Write { old: value(1), new: value(2), expiry: Timestamp(0) };
            let mut waiting = Waiting { postings: Vec::new(), unconfirmed: Some(write) };
            waiting
                .next_write("name", value(stamp), None)
                .unwrap()
                .map(|(write, _)| write.new.stamp())
        };
        assert_eq!([1, 2, 3].map(repeated_on), [Some(2), None, None]);
    }
}
