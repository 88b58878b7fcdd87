//! A worker's memory of the terms of the accounts that it has served lately.

use alloc::sync::Arc;

use crate::account::{Account, AccountId};
use crate::hash::Hashed;
use crate::prelude::*;
use crate::recent::Recent;
use crate::terms::Terms;
use crate::wire::{Item, TermsForm};

/// Twice that of the identities, so that an account's terms outlast every fresh identity that names it.
const CAPACITY: usize = 7_168;

pub struct KnownTerms {
    with_limits: Recent<Hashed<16>, Arc<Terms>>,
    /// Most accounts have only a name, and must not push out those whose terms bear on their limits.
    only_named: Recent<Hashed<16>, Arc<Terms>>,
}

impl KnownTerms {
    pub(super) fn new() -> KnownTerms {
        KnownTerms { with_limits: Recent::new(CAPACITY), only_named: Recent::new(CAPACITY) }
    }

    pub fn of(&self, account: Option<Account>) -> Option<&Terms> {
        let id = Hashed(account?.id.0);
        self.with_limits.get(&id).or_else(|| self.only_named.get(&id)).map(|terms| &**terms)
    }

    pub fn set(&mut self, account: AccountId, terms: Option<Arc<Terms>>) {
        let id = Hashed(account.0);
        self.with_limits.remove(&id);
        self.only_named.remove(&id);
        match terms {
            Some(terms) if terms.bear_on_limits() => self.with_limits.insert(id, terms),
            Some(terms) => self.only_named.insert(id, terms),
            None => {}
        }
    }

    /// The terms that go with a call's items. They may reach a replica that has never heard of their accounts.
    pub(super) fn for_call(&self, items: &[Item]) -> Vec<(usize, TermsForm)> {
        let (mut listed, mut last_listed) = (Vec::new(), None);
        for (position, item) in items.iter().enumerate().filter(|(_, item)| !item.hits.is_empty()) {
            let account = item.principal.credential.account();
            if let Some(terms) = self.of(account).filter(|_| account != last_listed) {
                listed.push((position, terms.into()));
                last_listed = account;
            }
        }
        listed
    }
}
