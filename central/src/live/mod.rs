//! The limiter's side of live rules: what a replica knows of them, and what it tells proxies.

mod book;

use std::collections::VecDeque;
use std::sync::Arc;

pub use book::{Origin, RuleBook, RuleEdit, StoredRule};
use levee::wire::live::{Effect, RulesResponse};
use levee::{Config, Timestamp};

use crate::engine::files::OwnFile;

/// The name of the store's set that holds the rules.
pub(crate) const SET: &str = "rules";
const FORMER_VERSIONS_KEPT: usize = 64;

/// The rules as this replica last read or wrote them.
#[derive(Default)]
pub(crate) struct KnownRules {
    /// `None` until the store has been read, which is not the same as having no rules.
    book: Option<Arc<RuleBook>>,
    /// Whether the last try to read the store failed, so that another replica may know better.
    is_doubtful: bool,
    /// The versions that are known to be older than `book`, the newest first.
    former_versions: VecDeque<u64>,
}

impl KnownRules {
    pub fn book(&self) -> Option<Arc<RuleBook>> {
        self.book.clone()
    }

    pub fn confirm(&mut self, book: Arc<RuleBook>) {
        if let Some(former) = self.book.as_ref().filter(|old| old.version() != book.version()) {
            self.former_versions.push_front(former.version());
            self.former_versions.truncate(FORMER_VERSIONS_KEPT);
        }
        (self.book, self.is_doubtful) = (Some(book), false);
    }

    pub fn doubt(&mut self) {
        self.is_doubtful = true;
    }

    /// The rules for a proxy that has this version. `None` if they might be older than the proxy's.
    pub fn book_for(&self, version: u64) -> Option<Arc<RuleBook>> {
        let book = self.book()?;
        let is_no_newer =
            version == 0 || version == book.version() || self.former_versions.contains(&version);
        (is_no_newer || !self.is_doubtful).then_some(book)
    }
}

pub(crate) fn response(book: &RuleBook, proxy_version: u64, now: Timestamp) -> RulesResponse {
    if book.version() == proxy_version {
        RulesResponse::Unchanged
    } else {
        RulesResponse::Changed(book.for_proxies(now))
    }
}

/// The limiter's policy file, and the live rules that the limiter has put into it.
pub(crate) struct AppliedRules {
    file: Config,
    version: u64,
    effects: Vec<(u32, Effect)>,
    /// When the first of these rules ends.
    next_end: Option<Timestamp>,
}

impl AppliedRules {
    pub fn new(file: Config) -> AppliedRules {
        AppliedRules { file, version: 0, effects: Vec::new(), next_end: None }
    }

    pub fn file(&self) -> &Config {
        &self.file
    }

    /// Returns the former file, without live rules.
    pub fn replace_file(&mut self, file: Config) -> Config {
        std::mem::replace(&mut self.file, file)
    }

    /// Returns the file with the rules that hold now, if those have changed since the last call.
    pub fn update(&mut self, book: &RuleBook, now: Timestamp) -> Option<Arc<OwnFile>> {
        if book.version() == self.version && self.next_end.is_none_or(|end| now < end) {
            return None;
        }
        self.version = book.version();
        self.effects = book.listed(now).map(|rule| (rule.id, rule.effect.clone())).collect();
        self.next_end = book.listed(now).map(|rule| rule.expiry).min();
        Some(self.own_file())
    }

    pub fn own_file(&self) -> Arc<OwnFile> {
        OwnFile::new(&self.file, &self.effects)
    }
}
