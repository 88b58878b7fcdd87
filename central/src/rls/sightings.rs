//! Puts RLS calls on the board, since their callers send no reports.

use levee::Time;
use levee::address;
use levee::key::{account_label, address_label};
use levee::report::{Kind, Sighting};
use levee::tally::Column;
use levee::wire::{Decision, Failure};

use super::Inquiry;
use crate::board::Counts;
use crate::{Limiter, locked};

impl Limiter {
    pub fn watch_rls(&self, inquiry: &Inquiry, results: &[Result<Decision, Failure>], now: Time) {
        let board = &mut locked(&self.boards).own;
        for question in &inquiry.questions {
            let Ok(Ok(decision)) = question.item.map(|index| &results[index]) else { continue };
            let is_admitted = !decision.rulings.iter().any(|ruling| ruling.standing.refuses());
            for standing in decision.rulings.iter().map(|ruling| ruling.standing) {
                let Some(column) = Column::of(&standing, is_admitted) else { continue };
                let (policy, mut counts) =
                    (&inquiry.rules.file.policies[standing.policy], Counts::default());
                counts[column as usize] = 1;
                board.add_counts((policy.name.clone(), policy.tiers.names()), counts, now);
                let kind = match column {
                    Column::Refused => Kind::Refused,
                    Column::ShadowRefused => Kind::Shadow,
                    _ => continue,
                };
                let account = decision
                    .identity
                    .account
                    .filter(|_| policy.counts_accounts() || question.is_direct)
                    .map(|account| account.id);
                let network = || {
                    address::parse(&question.address)
                        .map(|(address, _)| policy.key.prefixes.group(address))
                };
                let sighting = Sighting {
                    kind,
                    policy: policy.name.clone(),
                    client: account.map_or_else(|| address_label(network()), account_label),
                    account,
                    requests: 1,
                    is_exact: true,
                    blocked_for: standing.wait.filter(|_| standing.is_blocked),
                };
                board.add_sighting(sighting, now);
            }
        }
    }
}
