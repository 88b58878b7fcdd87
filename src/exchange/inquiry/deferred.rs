//! The second round of an inquiry, for the policies that need the request's body.

use super::{Certainty, Inquiry};
use crate::client::KnownTerms;
use crate::config::Config;
use crate::matching::Match;
use crate::prelude::*;
use crate::time::Timestamp;

/// Where an inquiry stands with its request's body.
#[derive(Default)]
pub(super) enum BodyRound {
    #[default]
    NotNeeded,
    /// These policies will be decided once the others have admitted the request.
    Ahead(Vec<Match>),
    Begun,
}

impl Inquiry {
    pub fn defer(&mut self, matches: Vec<Match>, has_fields_in_url: bool) {
        self.body_round = BodyRound::Ahead(matches);
        self.has_fields_in_url = has_fields_in_url;
    }

    /// Whether the URL's query has a field that a deferred policy reads, so that the origin could
    /// serve the request without its body.
    pub fn has_fields_in_url(&self) -> bool {
        self.has_fields_in_url
    }

    pub fn has_begun_body_round(&self) -> bool {
        matches!(self.body_round, BodyRound::Begun)
    }

    /// Whether the request may yet be refused for its body, or has been. A refusal then refunds the first
    /// round, so that central policies still charge it all together or not at all.
    pub fn depends_on_body(&self) -> bool {
        !matches!(self.body_round, BodyRound::NotNeeded)
    }

    /// Whether the headers have admitted the request, and the body's round is still to come.
    pub fn awaits_body_round(&self) -> bool {
        self.decision.is_admitted() && matches!(self.body_round, BodyRound::Ahead(_))
    }

    pub(super) fn deferred(&self) -> &[Match] {
        match &self.body_round {
            BodyRound::Ahead(matches) => matches,
            BodyRound::NotNeeded | BodyRound::Begun => &[],
        }
    }

    /// Drops the deferred policies that are not for this caller, and returns whether any is left.
    pub fn narrow_deferred(&mut self, config: &Config, terms: &KnownTerms) -> bool {
        let BodyRound::Ahead(matches) = &mut self.body_round else { return false };
        if let (Some(identity), Certainty::Known) = (self.identity, self.certainty) {
            let (tier, account) = (config.plans.tier_of(identity.account), identity.account);
            matches.retain(|matched| {
                config.policies.get(matched.policy).is_some_and(|policy| {
                    let is_limited =
                        config.plans.rule_for(policy, account, terms.of(account)).is_some();
                    !identity.is_exempt()
                        && policy.covers_caller(
                            tier,
                            account.map(|own| own.id),
                            matched.account_check,
                        )
                        && (is_limited
                            || policy.denies()
                            || (account.is_some() && policy.is_billed()))
                })
            });
        }
        !matches.is_empty()
    }

    /// Begins the body's round, and returns its policies.
    pub fn take_deferred(&mut self, now: Timestamp) -> Vec<Match> {
        // The time spent reading the body counts toward the request's wait in a paced queue.
        let elapsed = now - core::mem::replace(&mut self.started_at, now);
        for status in &mut self.decision.statuses {
            status.delay = status.delay - elapsed;
        }
        // A key that could not be looked up gets another chance.
        self.principal = self.unidentified.take().unwrap_or(self.principal);
        if self.principal.credential.key().is_some() {
            (self.identity, self.certainty) = (None, Certainty::Known);
        }
        self.hits.clear();
        match core::mem::replace(&mut self.body_round, BodyRound::Begun) {
            BodyRound::Ahead(matches) => matches,
            BodyRound::NotNeeded | BodyRound::Begun => Vec::new(),
        }
    }
}
