//! Waits to hear whose a request's key is, and goes on without that if the lookup is slow or fails.

use super::{Certainty, Inquiry, Progress};
use crate::account::Identity;
use crate::client::{Cause, LookupState};
use crate::exchange::Context;
use crate::exchange::hold::Holds;
use crate::local::CounterStore;
use crate::prelude::*;
use crate::telemetry::Stat;
use crate::terms::Terms;
use crate::wire::{Hit, Principal};

impl Inquiry {
    pub(super) fn await_lookup(
        &mut self,
        state: LookupState,
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Progress {
        let Principal { credential, address } = self.principal;
        if credential.key().is_some_and(|key| {
            context.client.look_up(self.stream, key, address, state, context.now)
        }) {
            Progress::Identifying
        } else {
            self.go_on_without_lookup(holds, context)
        }
    }

    /// A flood can bring this about, so it earns nothing that the proxy did not know the key to have.
    pub(super) fn go_on_without_lookup(
        &mut self,
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Progress {
        let identity = self.last_valid_identity(context);
        match identity {
            Some(identity) => recall_terms(identity, context),
            None => self.take_for_anonymous(context),
        }
        self.identity = Some(identity.unwrap_or_default());
        self.advance(holds, context)
    }

    /// A limiter that works still decides all that it can, or a caller would get one limit from it and another
    /// from each proxy. So `on_failure` applies only if the key's account is unknown, and a policy needs that.
    pub(super) fn go_on_after_failed_lookup(
        &mut self,
        holds: &mut Holds,
        context: &mut Context<impl CounterStore>,
    ) -> Progress {
        if context.client.is_healthy() && self.last_valid_identity(context).is_some() {
            return self.go_on_without_lookup(holds, context);
        }
        let is_for_limiter = |hit: &mut Hit| {
            let policy = context.config.policies.get(hit.policy);
            context.client.is_healthy()
                && policy.is_some_and(|policy| policy.is_central() && !policy.needs_caller)
        };
        let for_limiter: Vec<Hit> = self.hits.extract_if(.., is_for_limiter).collect();
        self.fall_back(Cause::NotApplied, holds, context);
        if for_limiter.is_empty() || !self.decision.is_admitted() {
            return Progress::Decided;
        }
        (self.hits, self.unidentified) = (for_limiter, Some(self.principal));
        self.advance(holds, context)
    }

    pub(super) fn take_for_anonymous(&mut self, context: &mut Context<impl CounterStore>) {
        self.certainty = Certainty::Guessed;
        context.count(Stat::GuessedKey);
    }

    pub(super) fn last_valid_identity(
        &self,
        context: &Context<impl CounterStore>,
    ) -> Option<Identity> {
        self.last_identity(context).filter(|identity| identity.account.is_some())
    }

    /// Who the key last was to any worker. The policy file may have denied or exempted its account since.
    pub(super) fn last_identity(&self, context: &Context<impl CounterStore>) -> Option<Identity> {
        let key = self.principal.credential.key()?;
        let Identity { account, access } = context.local.store().last_identity(&key)?;
        Some(Identity { account, access: access.max(context.config.access_of(account)) })
    }
}

/// For an identity that any worker may have heard, takes the terms that were heard with it.
pub(super) fn recall_terms(identity: Identity, context: &mut Context<impl CounterStore>) {
    if let Some(account) = identity.account {
        let mut terms = context.local.shared_terms(account.id, &context.config, context.now);
        // Workers share only numbers, so this one keeps the name that it has heard itself.
        if let Some(name) = context.client.terms().of(Some(account)).and_then(Terms::name) {
            terms.get_or_insert_default().set_name(name.as_bytes());
        }
        context.client.set_terms(account.id, terms);
    }
}
