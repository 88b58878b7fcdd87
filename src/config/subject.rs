//! Whose counter a request is charged to under one policy.

use core::net::IpAddr;

use crate::account::{Account, Subject, subject_hash};
use crate::config::{Policy, Stage};
use crate::prelude::*;
use crate::request::key::{Part, push_address, push_text};

impl Policy {
    /// Whether only a valid key or token can have a counter of its own.
    pub fn counts_accounts(&self) -> bool {
        self.needs_caller
            && self.key.parts.iter().any(|part| matches!(part, Part::Account | Part::ApiKey))
    }

    /// Whether its key is the account alone.
    pub fn has_one_counter(&self) -> bool {
        self.key.parts == [Part::Account]
    }

    /// Whether a caller's counter is its own, with nothing in its key that it could choose freely.
    pub fn is_callers_own(&self) -> bool {
        self.needs_caller
            && self.key.parts.iter().all(|part| matches!(part, Part::Account | Part::ApiKey))
    }

    /// Whether such a subject is one client's alone. `in_parts` says so of the key's other parts.
    pub fn is_verified(
        &self,
        in_parts: bool,
        account: Option<Account>,
        address: Option<IpAddr>,
    ) -> bool {
        in_parts && (account.is_some() || address.is_some() || !self.counts_accounts())
    }

    /// Joins who the caller is to the hash of the key's other `parts`.
    pub fn subject(
        &self,
        parts: Option<Subject>,
        account: Option<Account>,
        address: Option<IpAddr>,
    ) -> Subject {
        match (account, parts) {
            // The key is just the account, since any other part would have a hash.
            (Some(account), None) => account.id.0,
            _ => self.joined_subject(parts, account, address),
        }
    }

    /// The subject under which a proxy counts a request that has nothing but this address to tell its
    /// caller by. `None` if all callers share one counter.
    pub fn subject_of_address(&self, address: IpAddr) -> Option<Vec<u8>> {
        if self.key.parts == [Part::Global] {
            return None;
        }
        let mut parts = Vec::new();
        for part in &self.key.parts {
            match part {
                Part::Account => {}
                Part::Global => push_text(b"", &mut parts),
                _ => push_address(Some(address), self.key.prefixes, &mut parts),
            }
        }
        if self.stage() == Stage::Arrival {
            return Some(parts);
        }
        let parts = (!parts.is_empty()).then(|| subject_hash(&parts));
        Some(self.subject(parts, None, Some(address)).into())
    }

    fn joined_subject(
        &self,
        parts: Option<Subject>,
        account: Option<Account>,
        address: Option<IpAddr>,
    ) -> Subject {
        let has = |part| self.key.parts.contains(&part);
        let mut joined = Vec::new();
        match (account, parts) {
            _ if !self.counts_accounts() => return parts.unwrap_or_default(),
            (Some(_), Some(parts)) if !has(Part::Account) => return parts,
            (Some(account), _) => joined.extend(b"+".iter().chain(&account.id.0)),
            (None, _) => push_address(address, self.key.prefixes, &mut joined),
        }
        // An invented key must not earn a counter of its own.
        joined.extend(parts.filter(|_| account.is_some() || !has(Part::ApiKey)).iter().flatten());
        subject_hash(&joined)
    }
}
