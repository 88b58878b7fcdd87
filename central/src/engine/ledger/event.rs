//! Finds the moments at which an account reaches a share of its quota.

use levee::account::Subject;
use levee::{Timestamp, Units};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Changed, Entry, Ledger, Period, Posting};
use crate::engine::store::stored_time;

/// In percent of the limit.
const THRESHOLDS: [u8; 2] = [80, 100];

/// An account has reached a threshold. This is part of the outbox's stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub account: Subject,
    pub account_name: Option<Box<str>>,
    pub policy: Box<str>,
    pub threshold: u8,
    /// As it was just afterwards.
    pub period: Period,
    #[serde(with = "stored_time")]
    pub at: Timestamp,
}

impl Event {
    /// The same wherever and whenever the event is found. A reset or another limit gives the account a
    /// new allowance, whose events have new ids. The period's end is left out because it can move.
    pub fn id(&self) -> u128 {
        let hash = Sha256::new()
            .chain_update(self.account)
            .chain_update([self.threshold])
            .chain_update(self.period.start().0.to_be_bytes())
            .chain_update(self.period.limit().unwrap_or(0).to_be_bytes())
            .chain_update(self.period.forgiven().to_be_bytes())
            .chain_update(self.policy.as_bytes())
            .finalize();
        u128::from_be_bytes(std::array::from_fn(|index| hash[index]))
    }
}

impl Ledger {
    /// Works like [`Ledger::post`], and adds to `events` the thresholds that the posting has reached.
    pub fn post_and_watch(&mut self, posting: &Posting, events: &mut Vec<Event>) -> Changed {
        // Where each of an account's counters has the limit, their sum is no share of it.
        if posting.listed.is_some() {
            return self.post(posting);
        }
        let spent_at = match posting.entry {
            Entry::Spent(_, at) => at,
            Entry::Nothing | Entry::Reset => posting.now,
        };
        let before = [spent_at, posting.now].map(|time| (time, self.period_at(time).cloned()));
        let changed = self.post(posting);
        let mut last_start = None;
        for (time, before) in before {
            let Some(period) = self.period_at(time) else { continue };
            if last_start.replace(period.start()) == Some(period.start()) {
                continue;
            }
            for threshold in THRESHOLDS {
                if is_newly_reached(threshold, before.as_ref(), period) {
                    events.push(Event {
                        account: posting.ledger.subject,
                        account_name: self.account.clone(),
                        policy: self.policy.clone(),
                        threshold,
                        period: period.clone(),
                        at: posting.now,
                    });
                }
            }
        }
        changed
    }

    fn period_at(&self, time: Timestamp) -> Option<&Period> {
        self.periods.iter().rfind(|period| period.contains(time))
    }
}

/// One posting can bring both a new limit and more use. The threshold is old news only if the earlier
/// use reached it under both limits.
fn is_newly_reached(threshold: u8, before: Option<&Period>, after: &Period) -> bool {
    let was_reached = |before: &Period| {
        reaches(before, threshold, before.limit()) && reaches(before, threshold, after.limit())
    };
    reaches(after, threshold, after.limit()) && !before.is_some_and(was_reached)
}

fn reaches(period: &Period, threshold: u8, limit: Option<Units>) -> bool {
    let used = u128::from(period.used_of_limit());
    limit.is_some_and(|limit| limit > 0 && used * 100 >= u128::from(limit) * u128::from(threshold))
}
