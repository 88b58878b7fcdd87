//! Parses the keys file. No error quotes the file, since any part of it might be a key.

use std::borrow::Cow;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use levee::account::{Account, AccountId, KeyHash, key_hash};
use levee::config::{Faults, json, suggestion};
use levee::terms::Terms;
use levee::wire::Item;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::file_accounts::{self, Members};
use super::{Found, Holder, Resolution};

pub const MAX_KEY_FILE_BYTES: usize = 1 << 30;
const FIELDS: [&str; 4] = ["key", "sha256", "account", "tier"];

#[derive(Default)]
pub struct KeyFile {
    keys: HashMap<KeyHash, Account>,
    holders: HashMap<AccountId, Holder>,
    terms: HashMap<AccountId, Arc<Terms>>,
    /// The entries of `accounts` that no key has.
    keyless: Faults,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct File<'a> {
    #[serde(borrow)]
    keys: Vec<&'a RawValue>,
    #[serde(borrow, default)]
    accounts: Members<'a>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry<'a> {
    #[serde(borrow)]
    key: Option<Cow<'a, str>>,
    sha256: Option<Cow<'a, str>>,
    #[serde(default)]
    account: Value,
    #[serde(default)]
    tier: Value,
}

impl KeyFile {
    pub fn parse(bytes: &[u8]) -> Result<KeyFile, Faults> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let (mut keys, mut errors) = (HashMap::new(), Faults::default());
        let plain = plain_json(bytes);
        let start = plain.as_deref().map_or(0, |plain| plain.as_ptr().addr());
        let File { keys: entries, accounts } =
            plain.as_deref().map_err(Clone::clone).and_then(entries).unwrap_or_else(
                |(offset, message)| {
                    errors.add(offset, || message);
                    File::default()
                },
            );
        keys.reserve(entries.len());
        let mut holders: HashMap<AccountId, Holder> = HashMap::new();
        for raw in entries {
            let stored = read_entry(raw).and_then(|(key, (account, name))| {
                match keys.insert(key, account) {
                    Some(earlier) if earlier != account => {
                        Err("has the key of an earlier entry, with another account or tier".into())
                    }
                    _ => {
                        let (_, tier) =
                            holders.entry(account.id).or_insert((name, Some(account.tier)));
                        tier.take_if(|tier| *tier != account.tier);
                        Ok(())
                    }
                }
            });
            if let Err(problem) = stored {
                errors.add(raw.get().as_ptr().addr() - start, || format!("this entry {problem}"));
            }
        }
        let (mut terms, mut keyless, mut listed) =
            (HashMap::new(), Faults::default(), HashSet::new());
        for (name, raw) in accounts.0 {
            let (account, offset) =
                (AccountId::of(name.trim().as_bytes()), raw.get().as_ptr().addr() - start);
            match file_accounts::read_entry(raw) {
                Err(problem) => errors.add(offset, || format!("this account {problem}")),
                Ok(_) if !listed.insert(account) => {
                    errors.add(offset, || "this account is listed twice".into())
                }
                Ok(_) if !holders.contains_key(&account) => {
                    keyless.add(offset, || {
                        "no key has this account, so its terms have no effect".into()
                    });
                }
                Ok(own) => terms.extend(own.map(|own| (account, own))),
            }
        }
        if errors.count() == 0 {
            Ok(KeyFile { keys, holders, terms, keyless: keyless.with_lines(bytes) })
        } else {
            Err(errors.with_lines(bytes))
        }
    }

    pub fn holder(&self, account: AccountId) -> Option<Holder> {
        self.holders.get(&account).cloned()
    }

    pub(super) fn terms(&self, account: AccountId) -> Option<Arc<Terms>> {
        self.terms.get(&account).cloned()
    }

    /// The name of every account that has terms, and those terms, in no particular order.
    pub fn accounts_with_terms(&self) -> impl Iterator<Item = (&str, &Terms)> {
        self.terms.iter().map(|(account, terms)| (&*self.holders[account].0, &**terms))
    }

    /// Where `accounts` lists an account that no key has.
    pub fn keyless_accounts(&self) -> &Faults {
        &self.keyless
    }

    /// Every account with its name, in no particular order.
    pub fn accounts(&self) -> impl Iterator<Item = (AccountId, &str)> {
        self.holders.iter().map(|(account, (name, _))| (*account, &**name))
    }

    /// Finds out who each item's caller is.
    pub fn resolve(&self, items: &[Item]) -> Vec<Resolution> {
        let look_up = |key: &KeyHash| Resolution::of(self.keys.get(key).copied());
        items.iter().map(|item| super::resolve(item, look_up)).collect()
    }

    /// What a keys endpoint with these keys would respond.
    pub fn find(&self, key: &KeyHash) -> Found {
        match self.keys.get(key) {
            Some(account) => {
                Found::Valid(*account, self.holders[&account.id].0.clone(), self.terms(account.id))
            }
            None => Found::Unknown,
        }
    }
}

fn plain_json(bytes: &[u8]) -> Result<Cow<'_, [u8]>, (usize, String)> {
    if bytes.len() > MAX_KEY_FILE_BYTES {
        return Err((0, "the file is larger than the limit of 1 GiB".into()));
    }
    let text = str::from_utf8(bytes).map_err(|error| {
        (error.valid_up_to(), "this is not UTF-8; save the file as UTF-8".into())
    })?;
    Ok(json::to_plain(text))
}

fn entries(text: &[u8]) -> Result<File<'_>, (usize, String)> {
    const SHAPE: &str = r#"expected just {"keys": [{"key": "...", "account": "...", "tier": "..."}, ...]}, and optionally "accounts": {"NAME": {...}}"#;
    if !text.trim_ascii_start().starts_with(b"{") {
        return Err((0, SHAPE.into()));
    }
    serde_json::from_slice::<File>(text).map_err(|error| {
        let before: usize = text
            .split_inclusive(|byte| *byte == b'\n')
            .take(error.line().saturating_sub(1))
            .map(<[u8]>::len)
            .sum();
        // Unlike the others, an error of syntax quotes nothing.
        let cause = error
            .to_string()
            .replace(&format!(" at line {} column {}", error.line(), error.column()), "");
        let message =
            if error.is_data() { SHAPE.into() } else { format!("not valid JSON: {cause}") };
        (before + error.column().saturating_sub(1), message)
    })
}

fn read_entry(raw: &RawValue) -> Result<(KeyHash, (Account, Box<str>)), String> {
    let entry =
        serde_json::from_str::<Entry>(raw.get()).ok().filter(|_| raw.get().starts_with('{'));
    let entry = entry.ok_or_else(|| misshapen(raw))?;
    let key = match (entry.key.as_deref().map(str::trim), entry.sha256) {
        (Some(key), None) if !key.is_empty() => key_hash(key.as_bytes()),
        (None, Some(digits)) => hex::FromHex::from_hex(digits.trim())
            .map_err(|_| "needs 64 hex digits in \"sha256\"")?,
        _ => return Err("needs either \"key\" or \"sha256\", and not empty".into()),
    };
    Ok((key, super::account(&entry.account, &entry.tier)?))
}

fn misshapen(raw: &RawValue) -> String {
    let fields =
        serde_json::from_str::<serde_json::Map<String, Value>>(raw.get()).unwrap_or_default();
    match fields.keys().find(|name| !FIELDS.contains(&name.as_str())) {
        Some(term) if ["billing_day", "limits"].contains(&term.as_str()) => {
            format!("has \"{term}\", which belongs in the file's \"accounts\"")
        }
        Some(unknown) => format!("has an unknown field; {}", suggestion(unknown, &FIELDS)),
        None => {
            "must be an object with each field once, and \"key\" or \"sha256\" in quotes".into()
        }
    }
}
