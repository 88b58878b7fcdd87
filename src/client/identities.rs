//! A worker's short memory of whose key is whose.

use crate::account::{Identity, KeyHash};
use crate::hash::Hashed;
use crate::recent::Recent;
use crate::time::{Millis, Timestamp};

/// How long a revoked key or a changed plan can go unnoticed at a proxy.
const FRESH_FOR: Millis = Millis::SECOND;
/// A key in use is asked about again from this age, so that its requests never wait for that.
const REFRESH_AFTER: Millis = Millis(400);
const CAPACITY: usize = 3_584;

struct Entry {
    identity: Identity,
    asked_at: Timestamp,
    is_being_refreshed: bool,
    /// When the other workers were last told of it.
    shared_at: Timestamp,
}

pub struct Identities {
    valid: Recent<Hashed<32>, Entry>,
    /// Invalid keys are kept apart, so that invented ones cannot push valid ones out.
    invalid: Recent<Hashed<32>, Timestamp>,
    /// When keys that are used without a fresh identity were last asked about.
    recalled: Recent<Hashed<32>, Timestamp>,
}

impl Identities {
    pub fn new() -> Identities {
        Identities {
            valid: Recent::new(CAPACITY),
            invalid: Recent::new(CAPACITY),
            recalled: Recent::new(CAPACITY),
        }
    }

    /// The key's identity, if it is fresh.
    pub fn get(&self, key: &KeyHash, now: Timestamp) -> Option<Identity> {
        let (identity, asked_at) = match self.valid.get(&Hashed(*key)) {
            Some(entry) => (entry.identity, entry.asked_at),
            None => (Identity::default(), *self.invalid.get(&Hashed(*key))?),
        };
        asked_at.is_within(FRESH_FOR, now).then_some(identity)
    }

    /// Returns true once, when it is time to ask about a valid key again.
    pub fn start_refresh_if_due(&mut self, key: &KeyHash, now: Timestamp) -> bool {
        let Some(entry) = self.valid.get_mut(&Hashed(*key)) else { return false };
        let is_due = now - entry.asked_at >= REFRESH_AFTER && !entry.is_being_refreshed;
        entry.is_being_refreshed |= is_due;
        is_due
    }

    /// For a key that has no fresh identity. Returns true once a second.
    pub fn start_recall(&mut self, key: &KeyHash, now: Timestamp) -> bool {
        let is_due =
            !self.recalled.get(&Hashed(*key)).is_some_and(|at| at.is_within(FRESH_FOR, now));
        if is_due {
            self.recalled.insert(Hashed(*key), now);
        }
        is_due
    }

    pub fn was_invalid(&self, key: &KeyHash) -> bool {
        self.invalid.get(&Hashed(*key)).is_some()
    }

    /// Returns whether the other workers should be told. For a key in steady use that is once a minute.
    pub fn insert(&mut self, key: KeyHash, identity: Identity, asked_at: Timestamp) -> bool {
        if identity.account.is_none() {
            self.valid.remove(&Hashed(key));
            self.invalid.insert(Hashed(key), asked_at);
            return true;
        }
        let is_as_before = |known: &&Entry| {
            known.identity == identity
                && known.asked_at.is_within(FRESH_FOR, asked_at)
                && known.shared_at.is_within(Millis::MINUTE, asked_at)
        };
        let shared_at =
            self.valid.get(&Hashed(key)).filter(is_as_before).map(|known| known.shared_at);
        let entry = Entry {
            identity,
            asked_at,
            is_being_refreshed: false,
            shared_at: shared_at.unwrap_or(asked_at),
        };
        self.invalid.remove(&Hashed(key));
        self.valid.insert(Hashed(key), entry);
        shared_at.is_none()
    }
}
