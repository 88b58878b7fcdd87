//! Starts a request for the usage page.

use super::Intake;
use crate::account::{Access, subject_hash};
use crate::config::Config;
use crate::decision::Decision;
use crate::exchange::hold::Holds;
use crate::exchange::{Context, Exchange};
use crate::local::CounterStore;
use crate::matching::{self, Caller};
use crate::prelude::*;
use crate::request::key::{Key, Part};
use crate::request::{Request, StreamId};
use crate::wire::Principal;
use crate::wire::report::UsageQuestion;

impl Intake {
    /// The request counts only under the policies that are decided on arrival.
    pub fn start_usage_page<'a>(
        &mut self,
        stream: StreamId,
        caller: &Caller<'a, impl Request>,
        config: &'a Config,
        context: &mut Context<impl CounterStore>,
    ) -> Exchange {
        let (mut decision, mut holds) = (Decision::default(), Holds::default());
        let credential = matching::find_matches(
            caller,
            config,
            &mut self.matcher,
            context.now,
            &mut self.matches,
        )
        .and_then(|()| {
            self.take_body_matches(config);
            let credential = matching::credential(caller, config)?;
            self.take_claimed_terms(credential, caller.request, context);
            let (cache, backlog) = context.client.cache_and_backlog();
            let identity = cache.identify(credential, backlog, context.now);
            if self.likely_access(identity, credential, context) != Access::Exempt {
                self.deny_on_arrival(config, &mut decision)?;
            }
            self.decide_on_arrival(caller, config, &mut decision, &mut holds, context)?;
            Ok(credential)
        });
        let credential = match credential {
            Ok(credential) => credential,
            Err(outcome) => {
                return Exchange::decided(stream, Decision { outcome, ..decision }, holds, context);
            }
        };
        context.telemetry.stats().add_decision(&decision);
        let by_key = Key { parts: vec![Part::ApiKey], ..Key::default() };
        let has_key = caller.api_key().is_ok_and(|key| key.is_some())
            && Caller::new(caller.request, config).subject(&by_key, 0, &mut self.subject).is_ok();
        let question = UsageQuestion {
            principal: Principal { credential, address: caller.address() },
            key_parts: has_key.then(|| subject_hash(&self.subject)),
            wants_html: caller.request.header("accept").starts_with(b"text/html"),
            // Nothing can stand in for the limiter here, so the page waits for a slow one.
            timeout: config.central.overdue_after(),
        };
        Exchange::ask_usage(stream, question, holds, context)
    }
}
