//! Finds the accounts behind counters that 0.1.0 wrote, which has no ledgers.
//!
//! Any item on such a counter brings its usage into the ledger. An account may send nothing more before
//! its period ends, so each backend also looks for these counters, and decides an item that only looks.

use levee::Policy;
use levee::account::{Account, AccountId, TierId};
use levee::config::AccountCheck;
use levee::wire::{Credential, Hit, Item, Principal, Purpose};

use super::ledger::Ledger;
use super::rules::Rules;
use super::store::Key;
use crate::directory::{Holder, KeyFile, Resolution};

pub struct Takeover<'a> {
    pub rules: &'a Rules,
    pub holder: &'a (dyn Fn(AccountId) -> Option<Holder> + Sync),
    /// The keys file, if it has every account that can make a request.
    pub all_accounts: Option<&'a KeyFile>,
}

impl Takeover<'_> {
    /// Whether there is any policy whose counters can be taken over.
    pub fn is_needed(&self) -> bool {
        self.policies().next().is_some()
    }

    /// The key of the ledger that a counter would have, if it is under such a policy.
    pub fn ledger_of(&self, counter: Key) -> Option<Key> {
        let (_, policy) = self.policies().find(|(_, policy)| policy.identity == counter.policy)?;
        Some(Ledger::key_under(policy, AccountId(counter.subject)))
    }

    /// Every key that an account in the keys file could have, for a store that cannot be listed.
    #[cfg(feature = "server")]
    pub fn possible_keys(&self) -> Option<impl Iterator<Item = Key> + Send> {
        let identities: std::collections::BTreeSet<u64> =
            self.policies().map(|(_, policy)| policy.identity).collect();
        let accounts: Vec<AccountId> = self.all_accounts?.accounts().map(|(id, _)| id).collect();
        Some(accounts.into_iter().flat_map(move |account| {
            identities.clone().into_iter().map(move |policy| Key { policy, subject: account.0 })
        }))
    }

    /// The item that looks at a counter, or `None` if it is no account's. `may_be_evicted` tells that the
    /// counter seems to have a ranking, as those of anonymous clients have had since 0.1.0.
    pub fn item(&self, key: Key, may_be_evicted: bool) -> Option<(Item, Resolution)> {
        let (id, plans) = (AccountId(key.subject), &self.rules.file.plans);
        let sharing = || self.policies().filter(|(_, policy)| policy.identity == key.policy);
        let holder = (self.holder)(id);
        // An address's counter looks like an account's. In doubt it is kept, so that no usage is lost.
        let may_be_anonymous = sharing().any(|(_, policy)| policy.tiers.cover(plans.tier_of(None)));
        if holder.is_none() && may_be_anonymous && (may_be_evicted || self.all_accounts.is_some()) {
            return None;
        }
        let own = holder.and_then(|(_, tier)| {
            let account = Account { id, tier: tier? };
            let tier = plans.tier_of(Some(account));
            Some((sharing().find(|(_, policy)| policy.tiers.cover(tier))?.0, account))
        });
        // A counter does not tell its tier, so the most generous stands until the account's next request.
        let guessed = || {
            let limit = |policy: &Policy| policy.rule().map(|rule| rule.limit);
            let (index, policy) = sharing().max_by_key(|(_, policy)| limit(policy))?;
            let tier = policy.tiers.named().first().map_or(TierId::of(b""), |(tier, _)| *tier);
            Some((index, Account { id, tier }))
        };
        let own = own.filter(|(index, _)| self.rules.file.policies[*index].rule().is_some());
        let (index, account) = own.or_else(guessed)?;
        let item = Item {
            principal: Principal { credential: Credential::Account(account), address: None },
            purpose: Purpose::Look,
            request: 0,
            hits: vec![Hit { account_check: AccountCheck::Done, ..Hit::without_cost(index, None) }],
        };
        Some((item, Resolution::Account(account)))
    }

    /// Under a key with other parts, nothing leads from a counter to its account.
    fn policies(&self) -> impl Iterator<Item = (usize, &Policy)> {
        let all = self.rules.written_policies().iter().enumerate();
        all.filter(|(_, policy)| policy.is_billed() && policy.has_one_counter())
    }
}
