//! Finds accounts' names in a keys file, so that output can show a name in place of a hash.

use std::collections::HashMap;
use std::path::Path;

use levee::Config;
use levee::account::AccountId;
use levee::request::key::{Part, account_label};
use levee_central::directory::KeyFile;
use serde_json::Value;

const NOTES_SHOWN: usize = 10;

/// The filter labels an account with the start of its hash. This maps such labels back to names.
#[derive(Default)]
pub struct AccountNames {
    /// A label that two accounts share maps to `None`, because either name could be wrong.
    by_label: HashMap<String, Option<String>>,
}

impl AccountNames {
    pub fn new(keys: &KeyFile) -> AccountNames {
        let mut by_label = HashMap::new();
        for (account, name) in keys.accounts() {
            by_label
                .entry(account_label(account))
                .and_modify(|shared| *shared = None)
                .or_insert_with(|| Some(name.replace(char::is_control, "\u{fffd}")));
        }
        AccountNames { by_label }
    }

    /// Replaces each account's hash in a client's label with its name. A label has one comma-separated
    /// part for each part of the policy's key.
    pub fn named(&self, label: &str) -> String {
        let parts = label.split(',').map(|part| match self.by_label.get(part) {
            Some(Some(name)) => format!("account={name}"),
            _ => part.into(),
        });
        parts.collect::<Vec<_>>().join(",")
    }
}

/// Prints a note for each account that the policy file names and `keys` lacks, as it may be mistyped.
/// A `Config` keeps only the hashes of overridden accounts, so their names come from `text`.
pub fn note_unknown(config: &Config, text: &[u8], keys: &KeyFile, keys_path: &Path) {
    if !config.needs_key_directory() {
        return;
    }
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let file: Value = serde_json::from_slice(text).unwrap_or_default();
    let overridden = file["overrides"].as_object().into_iter().flat_map(|accounts| accounts.keys());
    let mut unknown: Vec<(&str, &String)> = overridden
        .map(|name| ("overrides", name))
        .chain(config.exempt.accounts.values().map(|name| ("exempt", name)))
        .chain(config.deny.accounts.values().map(|name| ("deny", name)))
        .chain(named_in_conditions(config))
        .filter(|(_, name)| keys.holder(AccountId::of(name.as_bytes())).is_none())
        .collect();
    unknown.sort_unstable();
    let path = keys_path.display();
    for (field, name) in unknown.iter().take(NOTES_SHOWN) {
        eprintln!(
            "{path}: note: no key has the account {name:?}, so its entry in \"{field}\" has no effect"
        );
    }
    if unknown.len() > NOTES_SHOWN {
        eprintln!("{path}: note: and {} more", unknown.len() - NOTES_SHOWN);
    }
}

/// Each account that a condition names, with the condition's field.
fn named_in_conditions(config: &Config) -> impl Iterator<Item = (&str, &String)> {
    let fields = config
        .policies
        .iter()
        .flat_map(|policy| [("when", &policy.when), ("unless", &policy.unless)]);
    fields.flat_map(|(field, condition)| {
        let entries = condition.iter().flat_map(|condition| condition.entries());
        let accounts = entries.filter(|entry| entry.part == Part::Account);
        accounts.flat_map(|entry| &entry.written).map(move |name| (field, name))
    })
}
