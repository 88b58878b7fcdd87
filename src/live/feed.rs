//! Keeps a worker's copy of the live rules current.
//!
//! One worker of a proxy asks the limiter, and leaves the rules in the memory that all workers share.
//! So they outlast a reload and a limiter that is away, and a proxy's calls do not grow with its workers.
//!
//! A transient proxy runs only on its requests' time, and makes calls at their expense. So it looks for
//! rules only after a request, and needs no tick while it is idle.

use alloc::sync::Arc;

use serde::{Deserialize, Serialize};

use super::positions::Positions;
use crate::config::Config;
use crate::local::CounterStore;
use crate::prelude::*;
use crate::time::{Millis, Timestamp};
use crate::wire;
use crate::wire::live::{Effect, LiveRule, POLL_INTERVAL, RuleSet, RulesQuestion, RulesResponse};

/// How often a worker looks for rules that another worker has fetched, and for rules that have ended.
const CHECK_INTERVAL: Millis = Millis(500);

const RULES: &str = "rules";
/// Changes whenever [`RULES`] does, and is much cheaper to read.
const STAMP: &str = "rules-stamp";
const TURN: &str = "rules-turn";

/// What the limiter last sent to any worker of this proxy.
#[derive(Default, Serialize, Deserialize)]
struct Received {
    /// In milliseconds since the Unix epoch.
    at: u64,
    set: RuleSet,
}

impl Received {
    fn end_of(&self, rule: &LiveRule) -> Timestamp {
        Timestamp(self.at) + rule.lasts
    }
}

pub(crate) struct Feed {
    /// The policy file, without live rules.
    file: Arc<Config>,
    proxy_id: u64,
    proxy_name: String,
    is_transient: bool,
    received: Received,
    stamp: Vec<u8>,
    positions: Positions,
    /// When a rule next ends, or the policy of one that has ended can be dropped.
    next_end: Option<Timestamp>,
    /// The positions in `received` of the unblocks that this worker has yet to look at.
    unblocks: Vec<usize>,
    checked_at: Option<Timestamp>,
    /// Whether a client has sent anything since `checked_at`.
    has_had_traffic: bool,
}

impl Feed {
    pub fn new(file: Arc<Config>, proxy_id: u64, proxy_name: String, is_transient: bool) -> Feed {
        Feed {
            file,
            proxy_id,
            proxy_name,
            is_transient,
            received: Received::default(),
            stamp: Vec::new(),
            positions: Positions::default(),
            next_end: None,
            unblocks: Vec::new(),
            checked_at: None,
            has_had_traffic: false,
        }
    }

    pub fn next_timeout(&self, now: Timestamp) -> Option<Millis> {
        if self.is_due(now) || !self.unblocks.is_empty() {
            return Some(Millis::ZERO);
        }
        (!self.is_transient).then(|| CHECK_INTERVAL - Millis(self.own_time(now) % CHECK_INTERVAL.0))
    }

    pub fn note_traffic(&mut self) {
        self.has_had_traffic = true;
    }

    /// Whether the worker still has the policy of a rule that it should be rid of by `now`.
    pub fn has_ended_rule(&self, now: Timestamp) -> bool {
        self.next_end.is_some_and(|end| end <= now)
    }

    pub fn is_due(&self, now: Timestamp) -> bool {
        if self.is_transient && !self.has_had_traffic {
            return false;
        }
        let interval = |time| self.own_time(time) / CHECK_INTERVAL.0;
        self.checked_at.is_none_or(|checked_at| interval(checked_at) != interval(now))
    }

    /// The question for the limiter, if it is time to ask and no other worker has.
    pub fn take_turn(
        &mut self,
        store: &impl CounterStore,
        now: Timestamp,
    ) -> Option<RulesQuestion> {
        (self.checked_at, self.has_had_traffic) = (Some(now), false);
        store.is_first(TURN, self.own_time(now) / POLL_INTERVAL.0).then(|| RulesQuestion {
            proxy: self.proxy_id,
            name: self.proxy_name.clone(),
            digest: self.file.digest,
            version: self.received.set.version,
            is_transient: self.is_transient,
        })
    }

    /// Takes the body of the limiter's response. [`refresh`](Feed::refresh) then puts it in force.
    pub fn receive(response: &[u8], store: &impl CounterStore, now: Timestamp) {
        if let Some(RulesResponse::Changed(set)) = wire::decode(response) {
            let stamp = wire::encode(&[], &(set.version, now.0));
            store.publish(RULES, &wire::encode(&[], &Received { at: now.0, set }));
            store.publish(STAMP, &stamp);
        }
    }

    /// The policy file with the rules that hold now, if those have changed since the last call.
    pub fn refresh(&mut self, store: &impl CounterStore, now: Timestamp) -> Option<Arc<Config>> {
        let stamp = store.published(STAMP);
        if stamp != self.stamp {
            self.stamp = stamp;
            self.received = wire::decode(&store.published(RULES))?;
            let rules = self.received.set.rules.iter().enumerate();
            let unblocks = rules.filter(|(_, rule)| matches!(rule.effect, Effect::Unblock(_)));
            self.unblocks = unblocks.map(|(position, _)| position).collect();
        } else if !self.has_ended_rule(now) {
            return None;
        }
        let in_force = self.received.set.rules.iter().filter(|rule| {
            now < self.received.end_of(rule) && !matches!(rule.effect, Effect::Unblock(_))
        });
        let ends = in_force.clone().map(|rule| self.received.end_of(rule));
        let mut config = super::apply(&self.file, in_force.map(|rule| (rule.id, &rule.effect)));
        self.positions.arrange(config.policies.split_off(self.file.policies.len()), now);
        config.policies.extend(self.positions.policies().cloned());
        self.next_end = ends.chain(self.positions.next_drop()).min();
        if self.next_end.is_none() {
            return Some(Arc::clone(&self.file));
        }
        Some(Arc::new(config))
    }

    /// The next unblock, the newest first. Some worker may have carried it out already.
    pub fn next_unblock(&mut self) -> Option<&LiveRule> {
        self.received.set.rules.get(self.unblocks.pop()?)
    }

    /// The time, shifted so that the workers of one proxy agree, and the proxies of a fleet do not all ask at once.
    fn own_time(&self, now: Timestamp) -> u64 {
        now.0.wrapping_add(self.proxy_id % POLL_INTERVAL.0)
    }
}
