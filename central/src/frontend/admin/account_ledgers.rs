//! What an account's ledgers add to its look-up: its history, and its counters under policies whose
//! key has more than the account.

use std::collections::BTreeSet;
use std::time::Instant;

use levee::account::AccountId;
use levee::request::key::Part;
use levee::wire::{Hit, Item, Purpose};
use levee::{Policy, Rule, Timestamp};
use serde::{Deserialize, Serialize};

use super::lookups::{STORE_TIMEOUT, store_failure};
use crate::Figure;
use crate::engine::ledger::{CounterId, Ledger};
use crate::frontend::service::Service;
use crate::usage::{UsageQuery, UsageRow};

/// Enough for 13 months of a daily quota. An export has every period.
const MAX_PERIODS_SHOWN: usize = 500;

/// One of an account's counters under a policy.
#[derive(Serialize, Deserialize)]
pub struct CounterLine {
    pub policy: String,
    /// The names of the key's parts, and something that tells their values apart without showing them.
    pub counter: String,
    pub limit: Figure,
    pub used: Figure,
    pub remaining: Figure,
    pub is_money: bool,
    pub blocked_seconds: Option<u64>,
}

/// An account's ledgers under the policies that the limiter's file has now.
#[derive(Default)]
pub(super) struct AccountLedgers(Vec<Ledger>);

impl AccountLedgers {
    /// The newest period of each policy first.
    pub fn history(&self, account: &str, now: Timestamp) -> Vec<UsageRow> {
        let mut rows = Vec::new();
        for ledger in &self.0 {
            let periods = ledger.periods(now).rev().take(MAX_PERIODS_SHOWN);
            rows.extend(periods.map(|period| UsageRow::new(account, ledger, period)));
        }
        rows
    }

    /// The policies under which the account has more counters than can be listed.
    pub fn partly_listed(&self, now: Timestamp) -> Vec<String> {
        let partial = self.0.iter().filter(|ledger| !ledger.counters().is_complete(now));
        partial.map(|ledger| ledger.policy().into()).collect()
    }

    /// In ascending order, in which the Redis backend returns one policy's results.
    fn counters_under(&self, policy: &Policy) -> Vec<CounterId> {
        let ledgers = self.0.iter().filter(|ledger| ledger.policy() == policy.name);
        let ids: BTreeSet<_> = ledgers.flat_map(|ledger| ledger.counters().ids()).collect();
        ids.into_iter().collect()
    }
}

impl Service {
    pub(super) async fn ledgers_of(
        &self,
        account: AccountId,
    ) -> Result<AccountLedgers, (u16, String)> {
        let rules = self.limiter().own_rules();
        let policies = rules.written_policies().iter();
        let names: BTreeSet<&str> = policies
            .filter(|policy| policy.is_central() && policy.counts_accounts())
            .map(|policy| policy.name.as_str())
            .collect();
        let keys: Vec<_> = names
            .into_iter()
            .flat_map(|name| [Ledger::key(name, account), Ledger::key_of_money(name, account)])
            .collect();
        let reading = self.limiter().backend().read_ledgers(&keys);
        let Ok(Ok(found)) = tokio::time::timeout(STORE_TIMEOUT, reading).await else {
            return Err(store_failure());
        };
        Ok(AccountLedgers(found.into_iter().map(|(_, ledger)| ledger).collect()))
    }

    /// Does to each listed counter what the query does to the account's own, under the one policy
    /// that is named or else under all. Returns those that are in use afterwards.
    pub(super) async fn listed_counters(
        &self,
        query: &UsageQuery,
        ledgers: &AccountLedgers,
        only: Option<&str>,
        now: Timestamp,
    ) -> Result<Vec<CounterLine>, (u16, String)> {
        let policies = query.rules.written_policies();
        let mut hits = Vec::new();
        for (index, policy) in policies.iter().enumerate() {
            let is_listed =
                policy.is_central() && policy.counts_accounts() && !policy.has_one_counter();
            if is_listed && only.is_none_or(|name| name == policy.name) {
                let ids = ledgers.counters_under(policy);
                hits.extend(ids.into_iter().map(|id| Hit::without_cost(index, Some(id))));
            }
        }
        if hits.is_empty() {
            return Ok(Vec::new());
        }
        let items: Vec<Item> =
            query.items.iter().map(|item| Item { hits: hits.clone(), ..item.clone() }).collect();
        let results = self.decide(&query.rules, &items, Instant::now(), STORE_TIMEOUT).await;
        let (mut lines, mut shown) = (Vec::new(), BTreeSet::new());
        for (item, result) in items.iter().zip(results) {
            let result = result.map_err(|_| store_failure())?;
            for (hit, counter) in
                result.counters_of(&hits).filter(|_| item.purpose == Purpose::Look)
            {
                let placed = query.rules.place(hit, item, result.identity);
                let Some((counter, placed)) = counter.zip(placed) else { continue };
                // Under a reputation, only the result has the counter's own limit.
                let (policy, rule) =
                    (placed.policy, Rule { limit: counter.status.limit, ..placed.counter.rule });
                let used = query.admitted(policy, rule, counter.status, now).used;
                let blocked_for = counter.offences.and_then(|(offences, _)| offences.blocked_for);
                // Where the account's tier is not known, each tier's item finds the same counter.
                if (used == 0 && blocked_for.is_none())
                    || !shown.insert((policy.identity, hit.parts))
                {
                    continue;
                }
                let figure = |units| Figure::new(units, policy.denomination());
                lines.push(CounterLine {
                    policy: policy.name.clone(),
                    counter: label(policy, hit.parts.unwrap_or_default(), lines.len() + 1),
                    limit: figure(rule.limit),
                    used: figure(used),
                    remaining: figure(counter.status.remaining),
                    is_money: policy.counts_money(),
                    blocked_seconds: blocked_for.map(|left| left.whole_seconds()),
                });
            }
        }
        Ok(lines)
    }
}

fn label(policy: &Policy, id: CounterId, line_number: usize) -> String {
    let others = policy.key.parts.iter().filter(|part| **part != Part::Account);
    let names = others.map(Part::to_string).collect::<Vec<_>>().join(",");
    // A field of a body may be a user name or a password, which is easy to guess from its hash.
    if policy.key.parts.iter().any(Part::is_in_body) {
        format!("{names} ({line_number})")
    } else {
        format!("{names} ({})", hex::encode(&id[..4]))
    }
}
