//! The key directory, which maps an API key to its account and tier. It is the user's keys file or
//! endpoint.

mod cache;
#[cfg(feature = "server")]
mod endpoint;
mod file;
mod file_accounts;
#[cfg(feature = "server")]
mod source;
mod terms;

pub use cache::{DirectoryHealth, Found, KeyCache};
#[cfg(feature = "server")]
pub use endpoint::Endpoint;
pub use file::{KeyFile, MAX_KEY_FILE_BYTES};
use levee::account::{Account, AccountId, KeyHash, TierId};
use levee::wire::{Credential, Item};
#[cfg(feature = "server")]
pub use source::Directory;
pub use terms::Accounts;
pub(crate) use terms::{Known, TermsBook};

/// An account's name, and its tier unless its keys have several.
pub type Holder = (Box<str>, Option<TierId>);

/// What the directory says of an item's caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resolution {
    Account(Account),
    /// It has no key, or one that the directory does not know.
    Anonymous,
    /// Its address has tried too many unknown keys for this one to be looked up.
    NotAsked,
    /// Its lookup started at once, and is still running.
    Running,
    /// Its lookup has had to wait for its turn, and has not ended.
    Queued,
    /// The directory has failed to respond.
    Unavailable,
}

impl Resolution {
    /// The caller's account, or `Some(None)` for an anonymous caller. `None` if it is not known
    /// which.
    pub(crate) fn account(self) -> Option<Option<Account>> {
        match self {
            Resolution::Account(account) => Some(Some(account)),
            Resolution::Anonymous | Resolution::NotAsked => Some(None),
            Resolution::Running | Resolution::Queued | Resolution::Unavailable => None,
        }
    }

    /// Whether asking again may tell more.
    pub fn is_pending(self) -> bool {
        matches!(self, Resolution::Running | Resolution::Queued)
    }

    fn of(account: Option<Account>) -> Resolution {
        account.map_or(Resolution::Anonymous, Resolution::Account)
    }
}

fn resolve(item: &Item, look_up: impl FnOnce(&KeyHash) -> Resolution) -> Resolution {
    match &item.principal.credential {
        Credential::None => Resolution::Anonymous,
        Credential::Account(account) => Resolution::Account(*account),
        Credential::Key(key) => look_up(key),
    }
}

/// An account's name may be a whole number, as ids often are.
fn account(
    name: &serde_json::Value,
    tier: &serde_json::Value,
) -> Result<(Account, Box<str>), &'static str> {
    let name: Box<str> = match name {
        serde_json::Value::String(name) if !name.trim().is_empty() => name.trim().into(),
        serde_json::Value::Number(id) if !id.is_f64() => id.to_string().into(),
        _ => return Err("needs \"account\", a name that is not empty"),
    };
    let tier = tier
        .as_str()
        .filter(|tier| !tier.trim().is_empty())
        .ok_or("needs \"tier\", the name of a plan")?;
    Ok((Account { id: AccountId::of(name.as_bytes()), tier: TierId::of(tier.as_bytes()) }, name))
}
