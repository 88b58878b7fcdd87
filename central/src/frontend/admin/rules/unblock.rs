//! The admin API's `unblock`, which frees a client from live rules and from its penalties.

use std::collections::BTreeSet;
use std::time::Instant;

use hashbrown::HashSet;
use levee::account::{Account, AccountId, Subject, TierId};
use levee::config::AccountCheck;
use levee::live::{MAX_UNBLOCKED, clients_in};
use levee::request::address::{Networks, Prefixes};
use levee::request::key::Part;
use levee::wire::live::{Effect, Target};
use levee::wire::{Credential, Hit, Item, MAX_ITEMS, Principal, Purpose};
use levee::{Config, Millis, Policy};
use serde::{Deserialize, Serialize};

use super::input::{self, Named};
use super::view::{Removed, RuleView};
use super::{Draft, Refusal, change_to, guards, replace, some_of};
use crate::Rules;
use crate::frontend::admin::Operator;
use crate::frontend::admin::lookups::STORE_TIMEOUT;
use crate::frontend::service::Service;
use crate::live::{Origin, RuleBook, RuleEdit, StoredRule};

/// A proxy that cannot reach the limiter for this long misses an unblock.
const ANNOUNCED_FOR: Millis = Millis::DAY;
/// Beyond this many, the oldest are no longer announced. They do not count as live rules, so that
/// an unblock is never refused.
const MAX_ANNOUNCED: usize = 2 * MAX_UNBLOCKED;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UnblockRequest {
    pub target: Option<String>,
    /// Further targets, to undo a block of many in one call.
    pub targets: Vec<String>,
    pub reason: Option<String>,
}

/// The clients that one request frees.
struct Freed {
    networks: Networks,
    accounts: HashSet<AccountId>,
}

impl Freed {
    fn of(targets: &[Named]) -> Freed {
        let (mut networks, mut accounts) = (Vec::new(), HashSet::new());
        for named in targets {
            match named.target {
                Target::Network(network) => networks.push(network),
                Target::Account(account) => _ = accounts.insert(account),
                Target::When(_) => {}
            }
        }
        Freed { networks: Networks::new(networks), accounts }
    }

    /// Whether a block or throttle is about none but these clients.
    fn ends(&self, rule: &StoredRule) -> bool {
        match restricted(rule) {
            Some(Target::Network(network)) => self.networks.contains(*network),
            Some(Target::Account(account)) => self.accounts.contains(account),
            Some(Target::When(_)) | None => false,
        }
    }
}

impl Service {
    pub(in crate::frontend::admin) async fn unblock(
        &self,
        operator: &Operator,
        request: UnblockRequest,
    ) -> Result<Removed, Refusal> {
        let texts: Vec<String> = request.target.into_iter().chain(request.targets).collect();
        if texts.is_empty() {
            return Err(Refusal::invalid("name an address, a network or an account"));
        }
        let origin = self.origin(operator, request.reason)?;
        let book = self.read_rules().await?;
        let targets = self.targets(&book).read_all(&texts)?;
        let cleared = within_one_walk(&targets);
        let rules = Rules { spares_quotas: true, ..self.limiter().own_rules() };

        // The limiter's penalties go first, or a proxy that has dropped its copy would learn it again.
        let is_whole = self.clear_counters(&rules, cleared).await?;
        let freed = Freed::of(&targets);
        let edit = self.edit_rules(|book| Ok(plan(book, &freed, cleared, &origin))).await?;
        // A network that is too wide keeps some penalties, so the dashboard must go on showing them.
        let fits = |named: &&Named| client_count(&named.target) <= MAX_UNBLOCKED;
        let is_whole = is_whole && cleared.iter().filter(fits).count() == targets.len();
        for named in cleared.iter().filter(fits) {
            self.limiter().summary().note_unblock(&named.target, self.now());
        }
        let removed: Vec<RuleView> =
            edit.removed.iter().filter(|rule| rule.is_listed()).map(RuleView::of).collect();
        let extent = if is_whole { "its" } else { "some of its" };
        let details = format!("lifted {extent} penalties; live rules removed: {}", removed.len());
        self.record_change(operator, change_to(&targets, "unblock", details, &origin));

        let mut notes = input::notes(&targets);
        if !is_whole {
            notes.push(format!(
                "Penalties and counters were cleared only for the first {MAX_UNBLOCKED} clients. \
                 To free another from a penalty, unblock it or a narrower network."
            ));
        }
        let remaining = book.listed(origin.at).filter(|rule| !freed.ends(rule));
        notes.extend(remaining_obstacles(&rules.file, remaining, &targets));
        if !freed.accounts.is_empty() {
            notes.extend(unreachable_penalties(&rules.file));
        }
        notes.extend(self.delivery_note());
        Ok(Removed { removed, notes })
    }

    /// Clears the limiter's own counters and penalties. Returns whether it reached all of them.
    async fn clear_counters(&self, rules: &Rules, targets: &[Named]) -> Result<bool, Refusal> {
        let (mut items, mut is_whole) = (Vec::new(), true);
        let policies = rules.file.policies.iter().enumerate();
        for (index, policy) in policies.filter(|(_, policy)| policy.is_central()) {
            let tier = policy.tiers.named().first().map_or(TierId::of(b""), |(tier, _)| *tier);
            let mut addresses = Vec::new();
            for named in targets {
                match named.target {
                    Target::Network(network) => {
                        let room = (MAX_UNBLOCKED + 1).saturating_sub(addresses.len());
                        addresses.extend(clients_in(network, policy.key.prefixes).take(room));
                    }
                    Target::Account(id) if has_penalty_by_account(policy) => {
                        items.push(reset(index, of_account(id, tier), None));
                    }
                    Target::Account(_) | Target::When(_) => {}
                }
            }
            is_whole &= addresses.len() <= MAX_UNBLOCKED;
            for address in addresses.into_iter().take(MAX_UNBLOCKED) {
                let Some(subject) = policy.subject_of_address(address) else { break };
                items.push(if policy.counts_accounts() {
                    let anonymous =
                        Principal { credential: Credential::None, address: Some(address) };
                    reset(index, anonymous, policy.key.parts_at(Some(address)).flatten())
                } else {
                    // Only the tier matters here, since the counter is the same for every account.
                    reset(index, of_account(AccountId::of(b""), tier), subject.try_into().ok())
                });
            }
        }
        for chunk in items.chunks(MAX_ITEMS) {
            let results = self.decide(rules, chunk, Instant::now(), STORE_TIMEOUT).await;
            if results.iter().any(Result::is_err) {
                return Err(Refusal::Failed(503, "the store did not answer; try again".into()));
            }
        }
        Ok(is_whole)
    }
}

/// The first targets, up to the one with which they have [`MAX_UNBLOCKED`] clients. This bounds the
/// work that one request gives each proxy.
fn within_one_walk(targets: &[Named]) -> &[Named] {
    let mut clients = 0usize;
    let count = targets.iter().take_while(|named| {
        let has_room = clients < MAX_UNBLOCKED;
        clients = clients.saturating_add(client_count(&named.target));
        has_room
    });
    &targets[..count.count()]
}

fn client_count(target: &Target) -> usize {
    match target {
        Target::Network(network) => {
            clients_in(*network, Prefixes::default()).take(MAX_UNBLOCKED + 1).count()
        }
        Target::Account(_) | Target::When(_) => 1,
    }
}

/// Removes the clients' blocks and throttles, and tells the proxies to lift their penalties.
fn plan(book: &RuleBook, freed: &Freed, cleared: &[Named], origin: &Origin) -> RuleEdit {
    let drafts: Vec<Draft> =
        cleared.iter().map(|named| (Effect::Unblock(named.target.clone()), None)).collect();
    let mut edit =
        replace(book, &drafts, ANNOUNCED_FOR, &Origin { reason: None, ..origin.clone() });
    let announced = book.current(origin.at).rev().filter(|rule| !rule.is_listed());
    edit.removed.extend(announced.skip(MAX_ANNOUNCED - edit.added.len()).cloned());
    edit.removed.extend(book.listed(origin.at).filter(|rule| freed.ends(rule)).cloned());
    edit
}

/// The target of a block or a throttle.
fn restricted(rule: &StoredRule) -> Option<&Target> {
    match &rule.effect {
        Effect::Block(target) | Effect::Throttle(target, _) => Some(target),
        Effect::Override { .. } | Effect::Unblock(_) => None,
    }
}

/// Sentences on what may still turn the targets away.
fn remaining_obstacles<'a>(
    file: &Config,
    rules: impl Iterator<Item = &'a StoredRule>,
    targets: &[Named],
) -> Vec<String> {
    let freed = Freed::of(targets).networks;
    let (mut wider, mut conditional) = (Vec::new(), Vec::new());
    for rule in rules {
        let describe = || {
            let view = RuleView::of(rule);
            format!("the {} {} of {}", view.kind, view.id, view.target)
        };
        match restricted(rule) {
            Some(target @ Target::Network(_)) if guards::overlaps(&freed, target) => {
                wider.push(describe())
            }
            Some(Target::When(_)) => conditional.push(describe()),
            _ => {}
        }
    }
    let denied = targets.iter().filter(|named| guards::is_listed(&file.deny, &named.target));
    let obstacles = [
        ("A wider rule still covers it", some_of(wider.iter().map(String::as_str))),
        ("The policy file's deny still covers", some_of(denied.map(|named| &*named.text))),
        ("Its requests may still meet", some_of(conditional.iter().map(String::as_str))),
    ];
    let found = obstacles.into_iter().filter(|(_, names)| !names.is_empty());
    found.map(|(start, names)| format!("{start}: {names}.")).collect()
}

/// A sentence on the penalties that an account can have under a subject that cannot be worked out.
fn unreachable_penalties(file: &Config) -> Option<String> {
    let policies = file.policies.iter().filter(|policy| {
        policy.penalty.is_some() && policy.counts_accounts() && !has_penalty_by_account(policy)
    });
    let names: BTreeSet<&str> = policies.map(|policy| &*policy.name).collect();
    (!names.is_empty()).then(|| {
        format!("A penalty under {} stays, as the key is not just the account.", some_of(names))
    })
}

fn has_penalty_by_account(policy: &Policy) -> bool {
    policy.penalty.is_some() && policy.key.parts == [Part::Account]
}

fn of_account(id: AccountId, tier: TierId) -> Principal {
    Principal { credential: Credential::Account(Account { id, tier }), address: None }
}

fn reset(policy: usize, principal: Principal, parts: Option<Subject>) -> Item {
    let hit = Hit { account_check: AccountCheck::Done, ..Hit::without_cost(policy, parts) };
    Item { principal, purpose: Purpose::Reset, request: 0, hits: vec![hit] }
}
