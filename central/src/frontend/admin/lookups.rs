//! The admin API's `usage` and `reset`: shows one account's or address's usage, and clears an
//! account's.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use levee::Policy;
use levee::account::AccountId;
use levee::request::address;
use levee::request::key::{self, address_label};
use levee::wire::Purpose;
use levee::wire::live::Target;
use levee::wire::report::Reset;
use serde::{Deserialize, Serialize};

use super::Operator;
use super::account_ledgers::{AccountLedgers, CounterLine};
use super::rules::{self, RuleView};
use crate::Figure;
use crate::directory::Directory;
use crate::frontend::audit::{Change, checked_reason};
use crate::frontend::service::Service;
use crate::usage::{Statement, UsageQuery, UsageRow, Who};

/// How logs and the dashboard start the label of an account whose name is unknown.
pub(super) const HASHED: &str = "account#";
pub(super) const STORE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub struct Lookup {
    /// The account that was asked about. Exactly one of `account` and `address` is set.
    pub account: Option<String>,
    pub address: Option<String>,
    /// After a reset, the policies with counters of the account that could not be found.
    pub not_reset: Vec<String>,
    /// The live rules that cover the client, the newest first. Rules with conditions are not among them.
    #[serde(default)]
    pub rules: Vec<RuleView>,
    /// The account's counters that are in use, under policies whose key has more than the account.
    #[serde(default)]
    pub counters: Vec<CounterLine>,
    /// The policies under which it has more counters than those.
    #[serde(default)]
    pub partly_listed: Vec<String>,
    /// The account's periods, the open ones included.
    #[serde(default)]
    pub history: Vec<UsageRow>,
    #[serde(flatten)]
    pub statement: Statement,
}

/// An error is a status and its reason. That never quotes `name`, which may be a key typed by mistake.
impl Service {
    /// Clears an account's usage and penalties, under one policy or under all, and adds that to the audit log.
    pub(super) async fn reset(
        &self,
        operator: &Operator,
        name: &str,
        only: Option<&str>,
        reason: Option<&str>,
    ) -> Result<Lookup, (u16, String)> {
        let (name, reason) = (name.trim(), checked_reason(reason)?);
        let who = self.find(name).map_err(|(status, why)| (status, why.into()))?;
        let Who::Account(account, _) = who else {
            return Err((
                400,
                "only an account can be reset; to free an address, unblock it".into(),
            ));
        };
        let mut query = self.limiter().usage_query(who, Purpose::Reset);
        if let Some(policy) = only {
            narrow_to(&mut query, policy)?;
        }
        let before = self.describe(who).await?.statement;
        // Tokens and endpoints cannot be asked whether an account exists.
        let is_seen = self.directory().holder(account).is_some()
            || self
                .limiter()
                .summary()
                .fleet(self.now())
                .account_behind(&key::account_label(account))
                .is_some()
            || before.limits.iter().any(|line| {
                line.used.is_some_and(|used| !used.is_zero()) || line.blocked_seconds.is_some()
            });
        if !is_seen {
            return Err((
                404,
                "the limiter has no usage, block or recent traffic of such an account".into(),
            ));
        }
        let ledgers = self.ledgers_of(account).await?;
        self.statement(&mut query).await?;
        self.listed_counters(&query, &ledgers, only, self.now()).await?;
        // Proxies would clear what they count under other policies too. Under a central policy they need
        // no announcement, because they remember a refusal for only a second.
        if only.is_none() {
            self.limiter().announce(Reset { number: rand::random(), account }, self.now());
        }
        let target =
            if name.starts_with(HASHED) { self.account_name(account) } else { name.into() };
        let details = cleared(&before, query.rules.written_policies(), only);
        self.record_change(
            operator,
            Change { action: "reset".into(), target: target.clone(), details, reason },
        );

        let local = query.rules.written_policies().iter().filter(|policy| {
            !policy.is_central() && policy.counts_accounts() && !policy.has_one_counter()
        });
        let missed =
            local.map(|policy| policy.name.clone()).chain(ledgers.partly_listed(self.now()));
        let not_reset: BTreeSet<String> =
            missed.filter(|policy| only.is_none_or(|name| name == policy)).collect();
        let after = self.describe(who).await?;
        Ok(Lookup { account: Some(target), not_reset: not_reset.into_iter().collect(), ..after })
    }

    pub(super) async fn look_up(&self, name: &str) -> Result<Lookup, (u16, String)> {
        let who = self.find(name.trim()).map_err(|(status, why)| (status, why.into()))?;
        self.describe(who).await
    }

    /// Tokens and endpoints cannot be asked for a list of accounts.
    pub(super) fn knows_every_account(&self) -> bool {
        matches!(self.directory(), Directory::File(_))
            && self.limiter().own_rules().file.plans.identity.is_none()
    }

    fn account_name(&self, account: AccountId) -> String {
        self.directory()
            .holder(account)
            .map_or(key::account_label(account), |(name, _)| name.into())
    }

    async fn describe(&self, who: Who) -> Result<Lookup, (u16, String)> {
        let (account, address) = match who {
            Who::Account(id, _) => (Some(id), None),
            Who::Address(address) => (None, Some(address)),
            Who::Caller(_) => (None, None),
        };
        let rules = self.limiter().own_rules();
        let mut query = self.limiter().usage_query(who, Purpose::Look);
        let mut statement = self.statement(&mut query).await?;
        let book = self.read_rules().await.map_err(|error| (503, error.to_string()))?;
        let ledgers = match account {
            Some(account) => self.ledgers_of(account).await?,
            None => AccountLedgers::default(),
        };
        let counters = self.listed_counters(&query, &ledgers, None, self.now()).await?;
        let (name, now) = (account.map(|account| self.account_name(account)), self.now());
        let summary = self.limiter().traffic(now);
        for line in &mut statement.limits {
            let own = counters.iter().filter(|counter| counter.policy == line.policy);
            line.used = line.used.or(own.clone().map(|counter| counter.used).reduce(Figure::plus));
            let blocked = own.filter_map(|counter| counter.blocked_seconds).max();
            line.blocked_seconds = line.blocked_seconds.or(blocked);
            let policy = rules
                .file
                .policies
                .iter()
                .find(|policy| policy.name == line.policy && !policy.is_central());
            let label = policy.map(|policy| {
                address_label(address.map(|address| policy.key.prefixes.group(address)))
            });
            let reported =
                label.and_then(|label| summary.block_of(&line.policy, account, &label, now));
            line.blocked_seconds =
                line.blocked_seconds.or(reported.map(|left| left.whole_seconds()));
        }
        let client =
            account.map(Target::Account).or(address.map(|one| Target::Network(one.into())));
        let covering =
            client.map(|client| rules::covering(&book, &client, now)).unwrap_or_default();
        if statement.access == "limited" && covering.iter().any(|rule| rule.kind == "block") {
            statement.access = "denied".into();
        }
        Ok(Lookup {
            rules: covering,
            history: ledgers.history(name.as_deref().unwrap_or_default(), now),
            partly_listed: ledgers.partly_listed(now),
            counters,
            account: name,
            not_reset: Vec::new(),
            address: address.map(|address| address.to_string()),
            statement,
        })
    }

    fn find(&self, name: &str) -> Result<Who, (u16, &'static str)> {
        let id = if name.starts_with(HASHED) {
            let summary = self.limiter().summary().fleet(self.now());
            summary
                .account_behind(name)
                .ok_or((404, "no account with that label has had traffic lately"))?
        } else {
            AccountId::of(name.as_bytes())
        };
        let directory = self.directory();
        // The dashboard shows a network with its prefix.
        let address = address::parse(name.split('/').next().unwrap_or_default().as_bytes());
        match (directory.holder(id), address) {
            (Some((_, tier)), _) => Ok(Who::Account(id, tier)),
            (None, Some((address, _))) => Ok(Who::Address(address)),
            (None, None) if self.knows_every_account() || name.is_empty() => {
                Err((404, "that is neither an address nor an account in the keys file"))
            }
            (None, None) => Ok(Who::Account(id, None)),
        }
    }

    async fn statement(&self, query: &mut UsageQuery) -> Result<Statement, (u16, String)> {
        let results = self.decide(&query.rules, &query.items, Instant::now(), STORE_TIMEOUT).await;
        query.read_ledgers(self.limiter().backend(), &results).await;
        query.statement(&results, self.now()).ok_or_else(store_failure)
    }
}

pub(super) fn store_failure() -> (u16, String) {
    (503, "the store did not answer; try again".into())
}

/// Leaves a reset only its hits under the policy with this name.
fn narrow_to(query: &mut UsageQuery, name: &str) -> Result<(), (u16, String)> {
    let policies = query.rules.written_policies();
    let named = || policies.iter().filter(|policy| policy.name == name && policy.counts_accounts());
    if named().next().is_none() {
        return Err((404, "no policy of that name counts accounts".into()));
    }
    if !named().any(|policy| policy.is_central()) {
        return Err((
            400,
            "each proxy counts that policy itself, and can only reset all of an account's policies"
                .into(),
        ));
    }
    for item in &mut query.items {
        item.hits.retain(|hit| policies[hit.policy].name == name);
    }
    Ok(())
}

/// Says what a reset cleared, from the account's statement before it.
fn cleared(before: &Statement, policies: &[Policy], only: Option<&str>) -> String {
    let used: Vec<String> = (before.limits.iter())
        .filter(|line| only.is_none_or(|name| name == line.policy))
        .filter(|line| {
            policies.iter().any(|policy| policy.name == line.policy && policy.counts_accounts())
        })
        .filter_map(|line| {
            Some(format!("{} of {}", line.used.filter(|used| !used.is_zero())?, line.policy))
        })
        .collect();
    let scope = only.map(|name| format!(" under {name}")).unwrap_or_default();
    if used.is_empty() {
        format!("cleared its usage and penalties{scope}")
    } else {
        format!("cleared its usage and penalties{scope}; it had used {}", used.join(", "))
    }
}
