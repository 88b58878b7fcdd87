//! The key directory of a running server: whichever of the two kinds `--keys` names.

use std::sync::Arc;

use levee::account::AccountId;
use levee::wire::Item;

use super::{Accounts, DirectoryHealth, Endpoint, Holder, KeyFile, Resolution};
use crate::deadline::Deadline;

#[derive(Clone)]
pub enum Directory {
    File(Arc<KeyFile>),
    Endpoint(Arc<Endpoint>),
}

impl Directory {
    /// Finds out who each item's caller is.
    pub(crate) async fn resolve(&self, items: &[Item], deadline: Deadline) -> Vec<Resolution> {
        match self {
            Directory::File(keys) => keys.resolve(items),
            Directory::Endpoint(endpoint) => Box::pin(endpoint.resolve(items, deadline)).await,
        }
    }

    pub(crate) fn holder(&self, account: AccountId) -> Option<Holder> {
        match self {
            Directory::File(keys) => keys.holder(account),
            Directory::Endpoint(endpoint) => endpoint.holder(account),
        }
    }

    pub(crate) fn accounts(&self) -> Accounts {
        match self {
            Directory::File(keys) => Accounts::File(Arc::clone(keys)),
            Directory::Endpoint(endpoint) => endpoint.accounts(),
        }
    }

    pub(crate) fn health(&self) -> DirectoryHealth {
        match self {
            Directory::File(_) => DirectoryHealth::default(),
            Directory::Endpoint(endpoint) => endpoint.health(),
        }
    }
}
