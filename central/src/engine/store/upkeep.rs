//! Work on the store that no decision waits for: freeing what has expired, waiting for the disk,
//! and rewriting the journal without what has been superseded.

use std::io;

use levee::Timestamp;

use super::journal::{Journal, Segment, write_failed};
use super::{Record, SHARDS, Shard, Store, StoreError};

/// At two rounds a second, every shard is swept once in eight seconds.
const SWEPT_PER_ROUND: usize = 16;
/// Keeps a long rewrite from delaying the syncs that bound what a power cut costs.
const SHARDS_BETWEEN_SYNCS: usize = 16;

/// Runs one short step with the store locked.
pub type Access<'a> = &'a dyn Fn(&mut dyn FnMut(&mut Store));

fn with_journal<T>(access: Access, mut step: impl FnMut(&mut Journal, &[Shard]) -> T) -> Option<T> {
    let mut result = None;
    access(&mut |store| {
        result = store.journal.as_mut().map(|journal| step(journal, &store.shards))
    });
    result
}

pub fn keep_up(access: Access, now: Timestamp) {
    for _ in 0..SWEPT_PER_ROUND {
        access(&mut |store| {
            store.next_to_sweep = (store.next_to_sweep + 1) % SHARDS;
            store.shards[store.next_to_sweep].sweep(now);
            store.sweep_rankings(store.next_to_sweep);
        });
    }
    sync(access);
    let is_due = with_journal(access, |journal, _| journal.is_rewrite_due());
    if is_due == Some(true)
        && let Err(error) = rewrite(access)
    {
        log::error!("{error}");
    }
}

fn sync(access: Access) {
    let unsynced = with_journal(access, |journal, _| journal.unsynced());
    if let Some(segment) = unsynced.flatten() {
        let result = segment.sync();
        with_journal(access, |journal, _| journal.note_sync(&segment, &result));
    }
}

/// Replaces the journal with one that holds each counter once. Decisions go on meanwhile.
pub fn rewrite(access: Access) -> Result<(), StoreError> {
    let Some((folder, id)) =
        with_journal(access, |journal, _| (journal.folder().to_owned(), journal.id()))
    else {
        return Ok(());
    };
    let result = Segment::create(&folder, id).and_then(|next| fill_and_switch(access, next));
    with_journal(access, |journal, _| journal.end_rewrite());
    sync(access);
    result.map_err(|cause| StoreError::Io { path: folder, cause })
}

fn fill_and_switch(access: Access, next: Segment) -> io::Result<()> {
    with_journal(access, |journal, _| journal.begin_rewrite(next.clone()));
    let mut filled = Err(write_failed());
    access(&mut |store| {
        let sets = store.encode_sets();
        if let Some(journal) = &mut store.journal {
            filled = journal.copy_to_next(&sets);
        }
    });
    let mut filled = filled?;
    for index in 0..SHARDS {
        let copy =
            |journal: &mut Journal, shards: &[Shard]| journal.copy_to_next(&shards[index].encode());
        filled = with_journal(access, copy).ok_or_else(write_failed)??;
        if index % SHARDS_BETWEEN_SYNCS == 0 {
            sync(access);
        }
    }
    filled.sync()?;
    let (_old, folder) =
        with_journal(access, |journal, _| journal.switch()).ok_or_else(write_failed)??;
    folder.sync_all()
}

impl Shard {
    fn sweep(&mut self, now: Timestamp) {
        self.meters.retain(|_, stored| stored.expiry > now);
        self.logs.retain(|_, (_, expiry)| *expiry > now);
        self.holders.retain(|_, (_, expiry)| *expiry > now);
        self.senders.retain(|_, senders| {
            senders.retain(|sender| sender.expiry() > now);
            !senders.is_empty()
        });
        self.ledgers.retain(|_, ledger| ledger.expiry() > now);
        // Gives memory back only once three quarters are gone, so that a steady size never rehashes.
        if self.meters.len() < self.meters.capacity() / 4 {
            self.meters.shrink_to_fit();
        }
        if self.logs.len() < self.logs.capacity() / 4 {
            self.logs.shrink_to_fit();
        }
    }

    fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let ledgers = (self.ledgers.iter())
            .map(|(key, ledger)| Record::Ledger { key: *key, ledger: Box::new(ledger.clone()) });
        let senders = self.senders.iter().flat_map(|(key, senders)| {
            senders.iter().map(|sender| Record::Sender { key: *key, sender: sender.clone() })
        });
        self.records()
            .chain(senders)
            .chain(ledgers)
            .chain(self.rankings.records())
            .for_each(|record| record.append_to(&mut bytes));
        bytes
    }
}
