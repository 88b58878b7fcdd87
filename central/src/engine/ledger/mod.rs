//! The ledger: what one account has used under one policy, period by period, for billing.
//!
//! A counter enforces a limit and then forgets. A ledger only records, and keeps closed periods. It
//! is found by the policy's name, so it carries on when the policy's key, algorithm or window
//! changes. Every change to it is a [`Posting`], which [`Ledger::post`] applies on both backends.
//!
//! This is a stored format. Another layout needs a new version of the journal, and another name than
//! `ledger1` in Redis.

mod counters;
mod event;
mod period;
mod posting;

pub use counters::{CounterId, CounterList};
pub use event::Event;
use levee::account::AccountId;
use levee::{Millis, Timestamp};
pub use period::{Figures, Period};
pub use posting::{Earlier, Entry, Names, PeriodRule, Posting, Spending};
use serde::{Deserialize, Serialize};

use super::store::{Key, stored_time};

/// For how many months a period is kept after its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention(pub u16);

impl Default for Retention {
    /// A month can then be compared with the same month of the year before.
    fn default() -> Retention {
        Retention(13)
    }
}

impl Retention {
    /// Each month counts as 31 days, so no period goes early.
    fn span(self) -> Millis {
        Millis::DAY.times(31 * u64::from(self.0))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    policy: Box<str>,
    account: Option<Box<str>>,
    /// The oldest first. They never overlap, and a period without use is left out.
    periods: Vec<Period>,
    counters: CounterList,
    retention: Retention,
    #[serde(with = "stored_time")]
    expiry: Timestamp,
}

/// How much of a ledger a posting has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Changed {
    Nothing,
    /// Only the [`Figures`] of its latest period.
    LatestFigures,
    More,
}

impl Ledger {
    /// The key of an account's ledger under the policy with this name, whose hash is FNV-1a.
    pub fn key(policy: &str, account: AccountId) -> Key {
        let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        Key { policy: policy.bytes().fold(0xcbf2_9ce4_8422_2325, step), subject: account.0 }
    }

    /// Money has a ledger of its own, because it cannot be added to a count when a policy changes its unit.
    pub fn key_of_money(policy: &str, account: AccountId) -> Key {
        let key = Ledger::key(policy, account);
        Key { policy: !key.policy, ..key }
    }

    /// The key of the ledger in which the policy records the account's usage now.
    pub fn key_under(policy: &levee::Policy, account: AccountId) -> Key {
        let key = if policy.counts_money() { Ledger::key_of_money } else { Ledger::key };
        key(&policy.name, account)
    }

    pub fn policy(&self) -> &str {
        &self.policy
    }

    pub fn account_name(&self) -> Option<&str> {
        self.account.as_deref()
    }

    /// The periods that are still kept, the oldest first.
    pub fn periods(&self, now: Timestamp) -> impl DoubleEndedIterator<Item = &Period> {
        self.periods.iter().filter(move |period| period.end() + self.retention.span() > now)
    }

    /// The account's counters, if the policy's key has more than the account.
    pub fn counters(&self) -> &CounterList {
        &self.counters
    }

    /// From then on it holds nothing that has to be kept.
    pub fn expiry(&self) -> Timestamp {
        self.expiry
    }

    pub fn post(&mut self, posting: &Posting) -> Changed {
        let mut changed = self.take_names(posting.names.as_ref());
        let mut is_new_counter = false;
        if let Some((counter, until)) = posting.listed {
            is_new_counter = self.counters.is_surely_new(counter, posting.now);
            changed = changed.max(self.counters.add(counter, until, posting.now));
            is_new_counter &= self.counters.contains(counter);
        }
        if let Some(rule) = &posting.rule {
            changed = changed.max(self.catch_up(posting, rule, is_new_counter));
            changed = changed.max(self.enter(posting, rule));
        }
        if changed == Changed::More || self.retention != posting.retention {
            self.retention = posting.retention;
            self.drop_old_periods(posting.now);
            return Changed::More;
        }
        changed
    }

    pub fn latest_figures(&self) -> Option<Figures> {
        self.periods.last().map(Period::figures)
    }

    /// Repeats a change of [`Changed::LatestFigures`] from the journal.
    pub fn restore_latest_figures(&mut self, figures: Figures) {
        if let Some(latest) = self.periods.last_mut() {
            latest.restore(figures);
        }
    }

    /// Takes what `other` has beyond this ledger, for a copy between stores. Of two periods that overlap
    /// the one with more use stays, because adding them would bill twice if the copy were repeated.
    pub fn merge(&mut self, other: &Ledger, now: Timestamp) -> Changed {
        let before = self.clone();
        self.take_names(Some(&Names {
            policy: other.policy.clone(),
            account: other.account.clone(),
        }));
        for period in other.periods(now) {
            let rivals = self.periods.iter().filter(|own| own.overlaps(period));
            if rivals.map(Period::used).reduce(u64::saturating_add) < Some(period.used()) {
                self.periods.retain(|own| !own.overlaps(period));
                let place = self.periods.partition_point(|own| own.start() < period.start());
                self.periods.insert(place, period.clone());
            }
        }
        self.counters.merge(&other.counters, now);
        if *self == before {
            return Changed::Nothing;
        }
        if before.policy.is_empty() {
            self.retention = other.retention;
        }
        self.drop_old_periods(now);
        Changed::More
    }

    fn take_names(&mut self, names: Option<&Names>) -> Changed {
        let Some(names) = names else { return Changed::Nothing };
        if !self.policy.is_empty() && (self.account.is_some() || names.account.is_none()) {
            return Changed::Nothing;
        }
        self.policy.clone_from(&names.policy);
        self.account.clone_from(&names.account);
        Changed::More
    }

    /// Adds what 0.1.0, which keeps no ledger, has charged to the posting's counter.
    fn catch_up(&mut self, posting: &Posting, rule: &PeriodRule, is_new_counter: bool) -> Changed {
        let missing = match posting.earlier {
            None => 0,
            Some(Earlier::Exactly(units) | Earlier::AtLeast(units)) if is_new_counter => units,
            Some(_) if posting.listed.is_some() => 0,
            Some(Earlier::Exactly(units)) => {
                let period = self.periods.iter().rfind(|period| period.contains(posting.now));
                units.saturating_sub(period.map_or(0, Period::counted))
            }
            Some(Earlier::AtLeast(units)) if self.periods.is_empty() => units,
            Some(Earlier::AtLeast(_)) => 0,
        };
        if missing == 0 {
            return Changed::Nothing;
        }
        let (index, _) = self.find_or_open(posting.now, rule);
        self.periods[index].add(Spending::within_limit(missing));
        Changed::More
    }

    fn enter(&mut self, posting: &Posting, rule: &PeriodRule) -> Changed {
        let (spending, at) = match posting.entry {
            Entry::Nothing => {
                let open = self.periods.last_mut().filter(|last| last.contains(posting.now));
                // The limit stays, because a look may only have guessed the account's tier.
                return open.map_or(Changed::Nothing, |open| open.follow_end(rule));
            }
            Entry::Reset => {
                let open = self.periods.iter_mut().rfind(|period| period.contains(posting.now));
                let Some(open) = open else { return Changed::Nothing };
                open.forgive();
                return Changed::More;
            }
            Entry::Spent(spending, at) => (spending, at),
        };
        let mut changed = Changed::LatestFigures;
        if let Some(open) = self.periods.last_mut().filter(|last| last.contains(posting.now)) {
            changed = changed.max(open.follow(rule));
        }
        let (index, opening) = self.find_or_open(at, rule);
        self.periods[index].add(spending);
        if index + 1 < self.periods.len() { Changed::More } else { changed.max(opening) }
    }

    /// The position of the period that contains `at`. A new one is cut to fit between its neighbours.
    fn find_or_open(&mut self, at: Timestamp, rule: &PeriodRule) -> (usize, Changed) {
        let next = self.periods.iter().rposition(|one| one.start() <= at).map_or(0, |one| one + 1);
        let previous = next.checked_sub(1).map(|index| &self.periods[index]);
        if previous.is_some_and(|previous| previous.contains(at)) {
            return (next - 1, Changed::Nothing);
        }
        let mut span =
            if rule.current.contains(&at) { &rule.current } else { &rule.earlier }.clone();
        span.start = previous.map_or(span.start, |previous| span.start.max(previous.end()));
        span.end = self.periods.get(next).map_or(span.end, |next| span.end.min(next.start()));
        // With a million accounts, spare room in each list would take more memory than the periods.
        self.periods.reserve_exact(1);
        self.periods.insert(next, Period::new(span, rule));
        (next, Changed::More)
    }

    fn drop_old_periods(&mut self, now: Timestamp) {
        let span = self.retention.span();
        self.periods.retain(|period| period.end() + span > now);
        let last_period = self.periods.last().map(|period| period.end() + span);
        self.expiry = last_period.unwrap_or_default().max(self.counters.expiry());
    }
}
