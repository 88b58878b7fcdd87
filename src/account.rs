//! Accounts and their tiers. Counters and calls identify them by hashes of their names, which have a fixed size.

use sha2::{Digest, Sha256};

use crate::hash::stable_hash;

/// The SHA-256 of an API key.
pub type KeyHash = [u8; 32];

/// A hash that says whose counter it is under one policy, such as an address's or an account's.
pub type Subject = [u8; 16];

pub fn key_hash(key: &[u8]) -> KeyHash {
    Sha256::digest(key).into()
}

pub(crate) fn subject_hash(bytes: &[u8]) -> Subject {
    key_hash(bytes).first_chunk().copied().unwrap_or_default()
}

/// The hash of an account's name. It is also the [`Subject`] of a policy that counts by account alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AccountId(pub Subject);

impl AccountId {
    /// Stands for an account whose name is not known. No name has this hash.
    pub(crate) const UNKNOWN: AccountId = AccountId([0; 16]);

    pub fn of(name: &[u8]) -> AccountId {
        // No other kind of subject has this prefix, so an account's name cannot be mistaken for an
        // address.
        AccountId(subject_hash(&[b"a", name].concat()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TierId(pub u64);

impl TierId {
    pub fn of(name: &[u8]) -> TierId {
        TierId(stable_hash(&[&name.trim_ascii().to_ascii_lowercase()]))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Account {
    pub id: AccountId,
    pub tier: TierId,
}

/// What `exempt` and `deny` say about an account. If both apply, the later variant wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    #[default]
    Limited,
    Exempt,
    Denied,
}

/// The result of looking up a caller. The default is an unauthenticated client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub account: Option<Account>,
    pub access: Access,
}

impl Identity {
    pub fn is_exempt(self) -> bool {
        self.access == Access::Exempt
    }
}
