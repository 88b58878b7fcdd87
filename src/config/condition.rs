//! A policy's `when` or `unless`: parts of a request, each with the values that it is compared with.

use alloc::sync::Arc;

use hashbrown::HashSet;
use ipnet::IpNet;

use super::fault::quoted;
use super::json::Node;
use super::{callers, key};
use crate::account::AccountId;
use crate::prelude::*;
use crate::request::address::Networks;
use crate::request::key::Part;
use crate::request::letter_case::push_folded;
use crate::request::route::{self, PathReader, Pattern};
use crate::request::wildcard::Wildcard;

const MAX_PARTS: usize = 16;
const MAX_VALUES: usize = 100_000;
const MAX_TEXT_BYTES: usize = 1_024;
/// In all the conditions of a file. A request can be made to pass over a header once for each of them.
pub const MAX_WILDCARDS: usize = 2_000;

/// It holds if every one of its entries does.
#[derive(Clone, Debug)]
pub struct Condition {
    /// Shared, because each change to the live rules copies the file.
    entries: Arc<[Entry]>,
}

/// One part of a request, and the values of which it has to match one.
#[derive(Clone, Debug)]
pub struct Entry {
    pub part: Part,
    /// Whether `true` is among the values.
    pub accepts_present: bool,
    /// Whether `false` is among the values.
    pub accepts_absent: bool,
    /// The other values as they were written, for descriptions. They may be secrets.
    pub written: Vec<String>,
    pub(crate) networks: Networks,
    accounts: HashSet<AccountId>,
    /// The texts without a `*`, in lower case.
    pub(crate) exact: HashSet<Vec<u8>>,
    pub(crate) wildcards: Vec<Wildcard>,
    /// Has the policy's routes only for `path:NAME`.
    pub(crate) path_reader: PathReader,
}

impl Condition {
    pub fn of_networks(networks: Vec<IpNet>) -> Condition {
        let entry = Entry { networks: Networks::new(networks), ..Entry::new(Part::Ip) };
        Condition { entries: [entry].into() }
    }

    pub fn of_accounts(accounts: impl IntoIterator<Item = AccountId>) -> Condition {
        let entry = Entry { accounts: accounts.into_iter().collect(), ..Entry::new(Part::Account) };
        Condition { entries: [entry].into() }
    }

    /// Builds a condition from parts and their values. A part that is given twice may have either value.
    /// Every value is text, `true` and `false` too. The error is a sentence that shows no secret.
    pub fn of_pairs(pairs: &[(impl AsRef<str>, impl AsRef<str>)]) -> Result<Condition, String> {
        let mut builders: Vec<Builder> = Vec::new();
        for (name, value) in pairs {
            let name = name.as_ref();
            let part =
                part(name, Some(&[])).map_err(|why| format!("the part {} {why}", quoted(name)))?;
            if part.is_in_body() {
                return Err(format!("the part {} works only in a policy file", quoted(name)));
            }
            let position = builders.iter().position(|builder| builder.entry.part == part);
            let mut builder = position.map_or_else(|| Builder::new(part), |at| builders.remove(at));
            let added = builder.add(value.as_ref());
            added.map_err(|why| format!("the value of {} {why}", quoted(name)))?;
            builders.push(builder);
            if builders.len() > MAX_PARTS {
                return Err(format!("a condition can have at most {MAX_PARTS} parts"));
            }
        }
        if builders.is_empty() {
            return Err("a condition needs a part and a value".into());
        }
        let condition = Condition::new(builders.into_iter().map(Builder::finish).collect());
        if condition.wildcards() > MAX_WILDCARDS {
            return Err(format!("a condition can have at most {MAX_WILDCARDS} values with \"*\""));
        }
        Ok(condition)
    }

    /// Control planes reorder fields, so the entries are put in an order of their own.
    fn new(unordered: Vec<Entry>) -> Condition {
        let mut entries: Vec<Entry> = Vec::new();
        for entry in unordered {
            entries.insert(entries.partition_point(|other| other.part <= entry.part), entry);
        }
        Condition { entries: entries.into() }
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.entries.iter().map(|entry| &entry.part)
    }

    /// How many of its values have a `*`.
    pub fn wildcards(&self) -> usize {
        self.entries.iter().map(|entry| entry.wildcards.len()).sum()
    }

    pub fn names_account(&self) -> bool {
        self.parts().any(|part| *part == Part::Account)
    }

    pub(crate) fn names_only_account(&self) -> bool {
        self.parts().all(|part| *part == Part::Account)
    }

    /// Whether what it says about the account holds, which is so if it says nothing.
    pub(crate) fn holds_for_account(&self, account: Option<AccountId>) -> bool {
        let mut entries = self.entries.iter().filter(|entry| entry.part == Part::Account);
        entries.all(|entry| match account {
            Some(id) => entry.accepts_present || entry.accounts.contains(&id),
            None => entry.accepts_absent,
        })
    }
}

impl Entry {
    fn new(part: Part) -> Entry {
        Entry {
            part,
            accepts_present: false,
            accepts_absent: false,
            written: Vec::new(),
            networks: Networks::default(),
            accounts: HashSet::new(),
            exact: HashSet::new(),
            wildcards: Vec::new(),
            path_reader: PathReader::default(),
        }
    }

    /// `folded` is one value of the part, in lower case.
    pub(crate) fn accepts_text(&self, folded: &[u8]) -> bool {
        self.accepts_present
            || self.exact.contains(folded)
            || self.wildcards.iter().any(|wildcard| wildcard.matches(folded))
    }
}

/// An entry whose values are still being added.
struct Builder {
    entry: Entry,
    networks: Vec<IpNet>,
}

impl Builder {
    fn new(part: Part) -> Builder {
        Builder { entry: Entry::new(part), networks: Vec::new() }
    }

    /// The error quotes only addresses and accounts, since any other value may be a secret.
    fn add(&mut self, text: &str) -> Result<(), String> {
        let text = text.trim();
        if text.len() > MAX_TEXT_BYTES {
            return Err(format!("is longer than the limit of {MAX_TEXT_BYTES} bytes"));
        }
        match self.entry.part {
            Part::Ip => {
                let network = callers::network(text);
                self.networks.push(network.map_err(|why| format!("{} {why}", quoted(text)))?);
            }
            Part::Account if text.is_empty() || text.contains('*') => {
                return Err(format!(
                    "{} must be an account's whole name, because proxies know accounts only by hash",
                    quoted(text)
                ));
            }
            Part::Account => _ = self.entry.accounts.insert(AccountId::of(text.as_bytes())),
            _ => {
                let mut folded = Vec::new();
                if self.entry.part == Part::Path {
                    push_folded(&route::condition_path(text)?, &mut folded);
                } else if matches!(self.entry.part, Part::Cookie(_)) {
                    // A cookie's value is read with a plus for each space.
                    push_folded(text.replace(' ', "+").as_bytes(), &mut folded);
                } else {
                    push_folded(text.as_bytes(), &mut folded);
                }
                match Wildcard::new(&folded) {
                    Some(wildcard) => self.entry.wildcards.push(wildcard),
                    None => _ = self.entry.exact.insert(folded),
                }
            }
        }
        self.entry.written.push(text.into());
        Ok(())
    }

    fn finish(self) -> Entry {
        Entry { networks: Networks::new(self.networks), ..self.entry }
    }
}

fn part(name: &str, routes: Option<&[Pattern]>) -> Result<Part, String> {
    match key::part(name)? {
        Part::Global => Err("is the same for every request, so it cannot be a condition".into()),
        Part::Connection => Err("has no value to compare, so it cannot be a condition".into()),
        part => key::check_routes(&part, routes).map(|()| part),
    }
}

/// Reads `when` or `unless`. `routes` is `None` if they have a fault of their own.
pub fn read(node: Node, routes: Option<&[Pattern]>) -> Option<Condition> {
    let fields = node.entries()?;
    if fields.is_empty() {
        return node.fault("is empty; add an entry such as \"header:user-agent\": \"*bot*\"");
    }
    if fields.len() > MAX_PARTS {
        return node.fault(format_args!("has more than the limit of {MAX_PARTS} entries"));
    }
    // Every entry is read before any failure counts, so that one run finds all the errors.
    let entries: Vec<_> =
        fields.into_iter().map(|(name, values)| entry(name, values, routes)).collect();
    entries.into_iter().collect::<Option<_>>().map(Condition::new)
}

fn entry(name: &str, values: Node, routes: Option<&[Pattern]>) -> Option<Entry> {
    let mut builder = match part(name, routes) {
        Ok(part) => Builder::new(part),
        Err(why) => return values.called("the part").fault(format_args!("{} {why}", quoted(name))),
    };
    if let (Part::PathSegment(_), Some(routes)) = (&builder.entry.part, routes) {
        builder.entry.path_reader = PathReader::new(routes);
    }
    let label = format!("the value of {}", quoted(name));
    values.called(&label).nonempty_list(MAX_VALUES, |value| {
        match (value.as_boolean(), value.as_text()) {
            (Some(true), _) => builder.entry.accepts_present = true,
            (Some(false), _) => builder.entry.accepts_absent = true,
            (None, Some(text)) => {
                return builder.add(text).map_or_else(|why| value.fault(why), Some);
            }
            (None, None) => return value.fault("must be text in quotes, true or false"),
        }
        Some(())
    })?;
    Some(builder.finish())
}
