//! One replica's view of the fleet's traffic: what it has seen itself, and what the others have shared.

use std::sync::Mutex;

use levee::account::AccountId;
use levee::wire::ItemResult;
use levee::wire::live::{RulesQuestion, Target};
use levee::wire::report::{Report, Reset};
use levee::{Config, Timestamp};

use super::detail::Listening;
use super::{Half, TrafficSummary};
use crate::locked;

#[derive(Default)]
pub struct ReplicaSummary(Mutex<Parts>);

#[derive(Default)]
struct Parts {
    /// What this replica has seen and not yet published. A lone limiter keeps everything here.
    own: TrafficSummary,
    /// What all replicas have published, as of the last read.
    shared: TrafficSummary,
    /// When this replica first knew the time.
    started_at: Option<Timestamp>,
    /// Whether a proxy has called that the other replicas do not know to be running.
    has_new_proxy: bool,
}

impl Parts {
    fn note_running(&mut self, now: Timestamp) {
        let since = now.min(*self.started_at.get_or_insert(now));
        self.own.detail.add_listening(Listening { since, until: now });
    }
}

impl ReplicaSummary {
    /// Adds what this replica has seen. Decisions wait for the same lock, so `add` must be quick.
    pub(crate) fn record(&self, add: impl FnOnce(&mut TrafficSummary)) {
        add(&mut locked(&self.0).own);
    }

    pub(crate) fn take_report(&self, report: Report, now: Timestamp) {
        let mut parts = locked(&self.0);
        parts.note_running(now);
        parts.own.take_report(report, now);
    }

    /// Notes the accounts that these results leave near a quota, or no longer near it.
    pub(crate) fn record_quotas<'a>(
        &self,
        file: &Config,
        results: impl Iterator<Item = &'a ItemResult>,
        clock: impl Fn() -> Timestamp,
    ) {
        let Parts { own, shared, .. } = &mut *locked(&self.0);
        for result in results {
            let Some(account) = result.identity.account else { continue };
            let is_listed = own.lists_near_quota(account.id) || shared.lists_near_quota(account.id);
            for counter in &result.counters {
                if is_listed || TrafficSummary::is_near_quota(&counter.status) {
                    own.add_quota(file, account, &counter.status, clock());
                }
            }
        }
    }

    /// Lists an account's quotas as `result` has them, in place of all that `fleet` has of it.
    pub fn replace_quotas(
        &self,
        fleet: &TrafficSummary,
        account: AccountId,
        file: &Config,
        result: &ItemResult,
        now: Timestamp,
    ) {
        self.record(|own| {
            own.unlist_quotas(fleet, account, now);
            let Some(account) = result.identity.account else { return };
            for counter in &result.counters {
                own.add_quota(file, account, &counter.status, now);
            }
        });
    }

    /// Notes that a proxy has asked for live rules, which it does even when it is idle. That reaches
    /// other replicas with the next heartbeat, unless the proxy is new to them.
    pub fn note_proxy(&self, question: &RulesQuestion, now: Timestamp) {
        let mut parts = locked(&self.0);
        parts.note_running(now);
        parts.has_new_proxy |= !parts.shared.detail.vouches_for(question, now);
        parts.own.detail.add_poll(question, now);
    }

    /// Takes the target's blocks off the list, because an operator has lifted them.
    pub fn note_unblock(&self, target: &Target, now: Timestamp) {
        self.record(|own| own.detail.add_unblock(target, now));
    }

    /// The resets that were made lately at any replica.
    pub fn resets(&self) -> Vec<Reset> {
        let parts = locked(&self.0);
        parts.shared.resets().chain(parts.own.resets()).collect()
    }

    /// The traffic of the whole fleet.
    pub fn fleet(&self, now: Timestamp) -> TrafficSummary {
        let (mut fleet, own) = {
            let mut parts = locked(&self.0);
            parts.note_running(now);
            (parts.shared.clone(), parts.own.clone())
        };
        fleet.merge(own);
        fleet.trim(now);
        fleet
    }

    pub fn trim(&self, now: Timestamp) {
        let mut parts = locked(&self.0);
        parts.note_running(now);
        parts.own.trim(now);
        // While Redis is down, this copy grows with each attempt to publish and is never replaced.
        parts.shared.trim(now);
    }

    /// Whether there is more to publish than the fact that this replica and its proxies are running.
    pub fn has_news(&self) -> bool {
        let parts = locked(&self.0);
        parts.has_new_proxy || parts.own.has_news()
    }

    /// Takes what has yet to be published. Its resets and blocks stay visible here meanwhile.
    pub fn take_news(&self) -> TrafficSummary {
        let mut parts = locked(&self.0);
        let news = std::mem::take(&mut parts.own);
        let mut visible = news.clone();
        [Half::Board, Half::Detail].into_iter().for_each(|half| visible.drop_counts(half));
        parts.shared.merge(visible);
        parts.has_new_proxy = false;
        news
    }

    pub fn replace_shared(&self, shared: TrafficSummary) {
        locked(&self.0).shared = shared;
    }
}

#[cfg(test)]
mod tests {
    use levee::account::AccountId;

    use super::*;

    #[test]
    fn the_copy_of_the_shared_summary_stays_small_while_redis_is_down() {
        let (summary, now) = (ReplicaSummary::default(), Timestamp(1 << 40));
        for number in 0..1_000 {
            let reset = Reset { number, account: AccountId::of(&number.to_le_bytes()) };
            summary.record(|own| own.add_reset(reset, now));
            summary.take_news();
        }
        summary.trim(now);
        assert_eq!(summary.resets().len(), 200);
    }
}
