//! Finds accounts' names in a keys file, so that output can show a name in place of a hash.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use levee::account::{Account, AccountId};
use levee::config::Fault;
use levee::request::key::{Part, account_label};
use levee::{Config, Policy};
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
    note_unusable_terms(config, keys, keys_path);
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

/// Prints a note for each thing in the keys file's `accounts` that has no effect under this policy file.
fn note_unusable_terms(config: &Config, keys: &KeyFile, keys_path: &Path) {
    let path = keys_path.display();
    // Many accounts tend to share a mistake, so each is shown once, with the first account that has it.
    let mut problems: BTreeMap<String, (&str, usize)> = BTreeMap::new();
    let has_billing_month = config.policies.iter().any(Policy::has_billing_month);
    for (name, terms) in keys.accounts_with_terms() {
        let id = AccountId::of(name.as_bytes());
        let tier = keys.holder(id).and_then(|(_, tier)| tier);
        let mut own = config.unusable_terms(terms, tier.map(|tier| Account { id, tier }));
        if config.plans.identity.is_some() {
            own = vec!["with \"identity\", terms come from claims and not from this file".into()];
        } else if terms.billing_day() > 1 && !has_billing_month {
            own.push(
                "it has a \"billing_day\", but no policy has the window \"billing_month\"".into(),
            );
        }
        for problem in own {
            let (first, accounts) = problems.entry(problem).or_insert((name, 0));
            (*first, *accounts) = (name.min(*first), *accounts + 1);
        }
    }
    let unusable = problems.iter().map(|(problem, (first, accounts))| {
        let others =
            if *accounts > 1 { format!(" and {} more", accounts - 1) } else { String::new() };
        format!("{path}: note: ignored for the account {first:?}{others}: {problem}")
    });
    let keyless = keys.keyless_accounts();
    let places = keyless.listed.iter().map(|Fault { line, column, message, .. }| {
        format!("{path}:{line}:{column}: note: {message}")
    });
    for note in unusable.chain(places).take(NOTES_SHOWN) {
        eprintln!("{note}");
    }
    if let Some(more @ 1..) = (problems.len() + keyless.count()).checked_sub(NOTES_SHOWN) {
        eprintln!("{path}: note: and {more} more");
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
