//! Finds an account's terms, which reach a replica in three ways: from its keys file, from its keys
//! endpoint, and with a proxy's call.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use hashbrown::HashMap;
use levee::account::{Account, AccountId};
use levee::config::quoted;
use levee::recent::Recent;
use levee::request::key::account_label;
use levee::terms::{OwnLimit, Terms};
use levee::wire::{Item, Purpose};
use levee::{Config, Timestamp};
use serde_json::Value;

use super::{KeyCache, KeyFile};
use crate::locked;
use crate::throttle::LoggedLines;

/// The accounts whose terms a replica is sure to remember after it has heard them.
const HEARD_ACCOUNTS: usize = 200_000;

/// Where the key directory keeps what it knows of accounts.
#[derive(Clone)]
pub enum Accounts {
    File(Arc<KeyFile>),
    Endpoint(Arc<Mutex<KeyCache>>),
}

pub(crate) enum Known {
    Terms(Arc<Terms>),
    NoTerms,
    /// The account may have terms that this replica has not heard.
    Nothing,
}

impl Known {
    fn of(terms: Option<Arc<Terms>>) -> Known {
        terms.map_or(Known::NoTerms, Known::Terms)
    }

    pub fn terms(&self) -> Option<&Terms> {
        match self {
            Known::Terms(terms) => Some(terms),
            Known::NoTerms | Known::Nothing => None,
        }
    }

    pub fn billing_day(&self) -> Option<u8> {
        match self {
            Known::Terms(terms) => Some(terms.billing_day()),
            Known::NoTerms => Some(1),
            Known::Nothing => None,
        }
    }
}

/// The terms that calls have brought. They serve look-ups and late reports, and show when terms are new and need a check.
struct Heard {
    /// Each with the digest of the policy file that it was checked against.
    terms: Mutex<Recent<AccountId, (Arc<Terms>, u64)>>,
    logged: LoggedLines,
    unusable: AtomicU64,
}

/// All sources of terms, for the items of one call.
#[derive(Clone)]
pub(crate) struct TermsBook {
    accounts: Accounts,
    heard: Arc<Heard>,
    /// What the caller has sent.
    told: Option<Arc<HashMap<AccountId, Arc<Terms>>>>,
    /// Whether the caller is a proxy that keeps terms, and so sends all that its requests' accounts have.
    are_known_to_caller: bool,
}

impl Default for TermsBook {
    fn default() -> TermsBook {
        let heard = Heard {
            terms: Mutex::new(Recent::new(HEARD_ACCOUNTS)),
            logged: LoggedLines::default(),
            unusable: AtomicU64::new(0),
        };
        TermsBook {
            accounts: Accounts::File(Arc::default()),
            heard: Arc::new(heard),
            told: None,
            are_known_to_caller: false,
        }
    }
}

impl TermsBook {
    /// Returns the former, which can be slow to free.
    pub fn replace_accounts(&mut self, accounts: Accounts) -> Accounts {
        std::mem::replace(&mut self.accounts, accounts)
    }

    /// Adds the terms that came with a call.
    pub fn tell(&mut self, told: impl IntoIterator<Item = (AccountId, Terms)>) {
        let told: HashMap<_, _> =
            told.into_iter().map(|(account, terms)| (account, Arc::new(terms))).collect();
        self.told = (!told.is_empty()).then(|| Arc::new(told));
    }

    pub fn set_known_to_caller(&mut self, are_known: bool) {
        self.are_known_to_caller = are_known;
    }

    pub fn are_known_to_caller(&self) -> bool {
        self.are_known_to_caller
    }

    /// `file` is the caller's policy file.
    pub fn of(&self, account: AccountId, item: &Item, file: &Config) -> Known {
        if let Some(keys) = self.keys_file(file) {
            return Known::of(keys.terms(account));
        }
        if item.principal.credential.key().is_some() {
            let own = self.looked_up(account).or_else(|| self.heard(account));
            return own.map_or(Known::Nothing, Known::Terms);
        }
        // A proxy that has forgotten a keys endpoint's terms may still send the name, but with no date.
        let has_tokens = file.plans.identity.is_some();
        let is_whole = |terms: &&Arc<Terms>| has_tokens || terms.date() != Timestamp::default();
        let told = self.told(account).filter(is_whole).cloned();
        // A decision follows within a second on the token or on the key's lookup, maybe at another replica.
        let is_decision = matches!(item.purpose, Purpose::Decide | Purpose::Renew);
        if is_decision && (told.is_some() || (has_tokens && self.are_known_to_caller)) {
            return Known::of(told);
        }
        // Usage can be reported long after its request. Of terms with equal dates, the last are taken.
        let candidates = [self.heard(account), self.looked_up(account), told].into_iter().flatten();
        candidates.max_by_key(|terms| terms.date()).map_or(Known::Nothing, Known::Terms)
    }

    pub fn name_of(&self, account: AccountId) -> Option<Box<str>> {
        let holder = match &self.accounts {
            Accounts::File(keys) => keys.holder(account),
            Accounts::Endpoint(cache) => locked(cache).holder(account),
        };
        holder.map(|(name, _)| name).or_else(|| {
            let terms = self.told(account).cloned().or_else(|| self.heard(account))?;
            terms.name().map(Box::from)
        })
    }

    /// Remembers the terms of an item's account, and reports those that `own`, the limiter's policy file,
    /// has no use for. A keys file is checked when it is loaded instead.
    pub fn review(&self, caller: Account, item: &Item, file: &Config, own: &Config) {
        if self.keys_file(file).is_some() {
            return;
        }
        let account = caller.id;
        let Known::Terms(terms) = self.of(account, item, file) else { return };
        let is_same =
            |(heard, digest): &(Arc<Terms>, u64)| heard.agree_with(&terms) && *digest == own.digest;
        {
            let mut heard = locked(&self.heard.terms);
            let is_checked = heard.get(&account).is_some_and(is_same);
            heard.insert(account, (Arc::clone(&terms), own.digest));
            if is_checked {
                return;
            }
        }
        for problem in own.unusable_terms(&terms, Some(caller)) {
            self.heard.unusable.fetch_add(1, Ordering::Relaxed);
            if self.heard.logged.is_new(&problem) {
                let name =
                    self.name_of(account).map_or(account_label(account), |name| quoted(&name));
                log::warn!(
                    "a term of the account {name}, and of any other that has it, is ignored: {problem}"
                );
            }
        }
    }

    /// How many terms from an endpoint or a token have been found unusable.
    pub fn unusable(&self) -> u64 {
        self.heard.unusable.load(Ordering::Relaxed)
    }

    /// The keys file, if that has the last word on the accounts of this policy file.
    fn keys_file(&self, file: &Config) -> Option<&KeyFile> {
        match &self.accounts {
            Accounts::File(keys) if file.plans.identity.is_none() => Some(keys),
            Accounts::File(_) | Accounts::Endpoint(_) => None,
        }
    }

    fn looked_up(&self, account: AccountId) -> Option<Arc<Terms>> {
        match &self.accounts {
            Accounts::Endpoint(cache) => locked(cache).terms(account),
            Accounts::File(_) => None,
        }
    }

    fn told(&self, account: AccountId) -> Option<&Arc<Terms>> {
        self.told.as_ref()?.get(&account)
    }

    fn heard(&self, account: AccountId) -> Option<Arc<Terms>> {
        locked(&self.heard.terms).get(&account).map(|(terms, _)| Arc::clone(terms))
    }
}

/// Reads the fields `billing_day` and `limits`. A null is the same as no value. `None` if there are no terms.
pub(super) fn read(billing_day: &Value, limits: &Value) -> Option<Arc<Terms>> {
    let mut terms = Terms::default();
    match billing_day {
        Value::Null => {}
        Value::String(text) => terms.set_billing_day_from_text(text.as_bytes()),
        other => {
            let day = other.as_f64().filter(|day| day.fract() == 0.0);
            terms.set_billing_day(day.map(|day| day as u64));
        }
    }
    match limits {
        Value::Null => {}
        Value::Object(limits) => {
            for (policy, value) in limits.iter().filter(|(_, value)| !value.is_null()) {
                let limit = match value {
                    Value::String(text) => OwnLimit::of_text(text.as_bytes()),
                    other => other.as_f64().map_or(OwnLimit::UNREADABLE, OwnLimit::of_number),
                };
                terms.add_limit(policy.trim().as_bytes(), limit);
            }
        }
        // PHP writes an empty map as an empty list.
        Value::Array(items) if items.is_empty() => {}
        _ => terms.add_limit(b"", OwnLimit::UNREADABLE),
    }
    (!terms.is_empty()).then(|| Arc::new(terms))
}
