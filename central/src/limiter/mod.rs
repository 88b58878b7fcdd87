//! What all front ends share: the token, the policy files, the live rules, the traffic summary and
//! the backend.

mod live_rules;

use std::sync::{Arc, Mutex};

use levee::config::Share;
use levee::wire::report::{Report, Reset, UsageQuestion};
use levee::wire::{self, Call, CallResponse, Credential, Failure, Item, ItemResult, Note, Purpose};
use levee::{Config, Timestamp};

use crate::backend::{Backend, Embedded};
use crate::directory::{Accounts, Resolution, TermsBook};
use crate::engine::files::Files;
use crate::engine::ledger::Retention;
use crate::engine::rules::Rules;
use crate::engine::store::Store;
use crate::live::{self, AppliedRules, KnownRules, RuleBook};
use crate::locked;
use crate::summary::{ReplicaSummary, SharedSampler, TrafficSummary};
use crate::throttle::LoggedLines;
use crate::token::Token;
use crate::usage::{UsageQuery, Who};

/// Why a call is turned down. Nothing in it has been carried out.
#[derive(Debug, thiserror::Error)]
pub enum Rejection {
    #[error("the call needs the header \"authorization: Bearer LEVEE_TOKEN\"")]
    WrongToken,
    #[error(
        "the call is over the limit of {} items or {} bytes",
        wire::MAX_ITEMS,
        wire::MAX_CALL_BYTES
    )]
    TooLarge,
    #[error("the call is malformed")]
    Malformed,
    #[error("this limiter cannot read the proxy's policy file; upgrade the limiter first")]
    UnreadableFile,
    #[error("the call's body took too long to arrive")]
    TooSlow,
    #[error("the limiter holds too many other calls in memory; try again")]
    Busy,
    #[error("the limiter cannot read the live rules from its store")]
    RulesUnknown,
}

impl Rejection {
    pub fn status(&self) -> u16 {
        match self {
            Rejection::WrongToken => 401,
            Rejection::TooSlow => 408,
            Rejection::TooLarge => 413,
            // Only a 4xx tells a proxy that nothing was charged.
            Rejection::Busy => 429,
            Rejection::RulesUnknown => 503,
            Rejection::Malformed | Rejection::UnreadableFile => 400,
        }
    }
}

/// A limiter on the backend `B`. A server has a `Limiter<dyn Backend>`.
pub struct Limiter<B: ?Sized = Embedded> {
    token: Token,
    previous_token: Option<Token>,
    files: Mutex<Files>,
    terms: Mutex<TermsBook>,
    known_rules: Mutex<KnownRules>,
    /// Locked while the file is rebuilt, which decisions and proxies' questions do not wait for.
    applied_rules: Mutex<AppliedRules>,
    share: Share,
    retention: Retention,
    rls_warnings: LoggedLines,
    rls_sampler: SharedSampler,
    summary: ReplicaSummary,
    backend: Box<B>,
}

/// On the embedded backend a limiter needs no runtime and no clock, which is how the harness runs it.
impl Limiter {
    pub fn new(config: Config, store: Store, token: &str) -> Limiter {
        let book = RuleBook::read(&store.set(live::SET));
        let limiter = Limiter::with_backend(config, Box::new(Embedded::new(store)), token);
        locked(&limiter.known_rules).confirm(Arc::new(book));
        limiter
    }

    pub fn read(body: &[u8]) -> Result<Call, Rejection> {
        let call = Call::decode(body).ok_or(Rejection::Malformed)?;
        if call.items.len() > wire::MAX_ITEMS { Err(Rejection::TooLarge) } else { Ok(call) }
    }

    /// Decides a proxy's call, and returns the response's body. `resolutions` has one entry per
    /// item.
    pub fn respond(
        &self,
        call: &Call,
        resolutions: &[Resolution],
        now: Timestamp,
    ) -> Result<Vec<u8>, Rejection> {
        let Some(rules) = self.rules(call)? else { return Ok(Limiter::ask_for_file()) };
        let results = self.decide(&rules, &call.items, resolutions, now);
        Ok(self.encode(call, &rules, resolutions, results, now))
    }

    /// The response body that asks a proxy to upload its policy file.
    pub fn ask_for_file() -> Vec<u8> {
        wire::encode(wire::RESPONSE_MARK, &CallResponse::UnknownFile)
    }

    /// Decides the items and saves the changes. `resolutions` and the results have one entry per item.
    pub fn decide(
        &self,
        rules: &Rules,
        items: &[Item],
        resolutions: &[Resolution],
        now: Timestamp,
    ) -> Vec<Result<ItemResult, Failure>> {
        self.review_terms(rules, items, resolutions);
        let results = self.backend.decide_at(rules, items, resolutions, now);
        self.summary.record_quotas(&rules.file, results.iter().flatten(), || now);
        results
    }
}

impl<B: Backend + ?Sized> Limiter<B> {
    pub fn with_backend(config: Config, backend: Box<B>, token: &str) -> Self {
        let summary = ReplicaSummary::default();
        for (reset, made_at) in backend.saved_resets() {
            summary.record(|own| own.add_reset(reset, made_at));
        }
        let applied_rules = AppliedRules::new(config);
        Limiter {
            token: Token::new(token),
            previous_token: None,
            files: Mutex::new(Files::new(applied_rules.own_file())),
            terms: Mutex::default(),
            known_rules: Mutex::default(),
            applied_rules: Mutex::new(applied_rules),
            share: Share::ALL,
            retention: Retention::default(),
            rls_warnings: LoggedLines::default(),
            rls_sampler: SharedSampler::default(),
            summary,
            backend,
        }
    }

    pub fn backend(&self) -> &B {
        &self.backend
    }

    pub fn summary(&self) -> &ReplicaSummary {
        &self.summary
    }

    /// The traffic of the whole fleet, as operators are shown it.
    pub fn traffic(&self, now: Timestamp) -> TrafficSummary {
        let mut fleet = self.summary.fleet(now);
        fleet.follow_file(&self.own_rules().file, now);
        fleet
    }

    /// Gives it the key directory's names and terms. Call this again when the directory is replaced.
    pub fn set_accounts(&self, accounts: Accounts) {
        // The old one is dropped after the lock, since it may hold a large keys file.
        let _old = locked(&self.terms).replace_accounts(accounts);
    }

    /// Remembers the terms that come with items, and reports those that cannot be used.
    pub(crate) fn review_terms(&self, rules: &Rules, items: &[Item], resolutions: &[Resolution]) {
        for (item, resolution) in items.iter().zip(resolutions) {
            if let Resolution::Account(account) = resolution {
                rules.terms.review(*account, item, &rules.file, &rules.own.config);
            }
        }
    }

    /// How many terms from an endpoint or a token have been found unusable.
    pub fn unusable_terms(&self) -> u64 {
        locked(&self.terms).unusable()
    }

    /// Makes it enforce only this much of each limit, as one of several regions.
    pub fn with_share(self, share: Share) -> Self {
        Limiter { share, ..self }
    }

    /// Sets how long ledgers keep a period after its end.
    pub fn with_retention(self, retention: Retention) -> Self {
        Limiter { retention, ..self }
    }

    /// Makes it accept a second token, while proxies move from that one to the first.
    pub fn with_previous_token(self, token: Option<&str>) -> Self {
        Limiter { previous_token: token.map(Token::new), ..self }
    }

    /// `header` is the value of the call's `authorization`.
    pub fn authorize(&self, header: &[u8]) -> Result<(), Rejection> {
        let is_previous = || self.previous_token.is_some_and(|token| token.is_in(header));
        if self.token.is_in(header) || is_previous() { Ok(()) } else { Err(Rejection::WrongToken) }
    }

    /// The rules for a call's items. `None` if the proxy has yet to upload its policy file.
    pub fn rules(&self, call: &Call) -> Result<Option<Rules>, Rejection> {
        if let Some(file) = call.file.as_ref().filter(|_| !locked(&self.files).knows(call.digest)) {
            let config = Config::parse(file.as_bytes()).map_err(|_| Rejection::UnreadableFile)?;
            locked(&self.files).add(call.digest, config);
        }
        let mut terms = locked(&self.terms).clone();
        terms.set_known_to_caller(call.carries_terms());
        terms.tell(call.terms.iter().filter_map(|(item, terms)| {
            Some((call.items.get(*item)?.principal.credential.account()?.id, terms.into()))
        }));
        let files = locked(&self.files);
        Ok(files.find(call.digest).map(|file| Rules {
            own: files.own(),
            file,
            share: self.share,
            worker: call.worker,
            terms,
            needs_room: false,
            spares_quotas: false,
            ends_leases: call.ends_leases(),
            retention: self.retention,
        }))
    }

    /// The rules for callers that have no policy file of their own: RLS and the admin port.
    pub(crate) fn own_rules(&self) -> Rules {
        let own = locked(&self.files).own();
        Rules {
            file: Arc::clone(&own.config),
            own,
            share: self.share,
            worker: 0,
            terms: locked(&self.terms).clone(),
            needs_room: false,
            spares_quotas: false,
            ends_leases: false,
            retention: self.retention,
        }
    }

    /// Encodes the response's body. `resolutions` and `results` have one entry per item.
    pub fn encode(
        &self,
        call: &Call,
        rules: &Rules,
        resolutions: &[Resolution],
        mut results: Vec<Result<ItemResult, Failure>>,
        now: Timestamp,
    ) -> Vec<u8> {
        if !call.reads_wide_units() {
            results.iter_mut().flatten().for_each(ItemResult::narrow);
        }
        let mut notes = Vec::new();
        for (index, (item, resolution)) in call.items.iter().zip(resolutions).enumerate() {
            if results[index].is_err() && call.reads_notes() {
                notes.extend(note(rules, item, *resolution).map(|note| (index, note)));
            }
            if let (Resolution::Account(account), Credential::Key(_)) =
                (resolution, item.principal.credential)
                && call.carries_terms()
                && let Some(terms) = rules.terms_of(item, Some(*account)).terms()
            {
                notes.push((index, Note::Terms(terms.into())));
            }
        }
        let is_same_file = locked(&self.files).is_current(call.digest, now);
        wire::encode(wire::RESPONSE_MARK, &CallResponse::Results { is_same_file, results, notes })
    }

    pub fn reload(&self, config: Config) {
        let mut applied_rules = locked(&self.applied_rules);
        let former = applied_rules.replace_file(config);
        let own = applied_rules.own_file();
        locked(&self.files).replace_own(own, former);
    }

    /// The digest of the limiter's own policy file.
    pub fn digest(&self) -> u64 {
        locked(&self.files).own().config.digest
    }

    /// Adds a proxy's report to the traffic summary. Returns the response's body, which lists recent resets.
    pub fn take_report(&self, body: &[u8], now: Timestamp) -> Result<Vec<u8>, Rejection> {
        let report: Report = wire::decode(body).ok_or(Rejection::Malformed)?;
        self.summary.take_report(report, now);
        Ok(wire::encode(wire::RESPONSE_MARK, &self.summary.resets()))
    }

    /// Reads a caller's question about its own usage.
    pub fn read_question(&self, body: &[u8]) -> Result<(UsageQuestion, UsageQuery), Rejection> {
        let (question, terms) = wire::decode_question(body).ok_or(Rejection::Malformed)?;
        let mut query = self.usage_query(Who::Caller(question), Purpose::Look);
        let told = question.principal.credential.account().zip(terms);
        query.rules.terms.tell(told.map(|(account, terms)| (account.id, (&terms).into())));
        Ok((question, query))
    }

    pub fn usage_query(&self, who: Who, purpose: Purpose) -> UsageQuery {
        UsageQuery::new(self.own_rules(), who, purpose)
    }

    /// Has each proxy clear what it holds of the account, after that proxy's next report.
    pub fn announce(&self, reset: Reset, now: Timestamp) {
        self.summary.record(|own| own.add_reset(reset, now));
        self.backend.save_reset(reset, now);
    }

    pub(crate) fn rls_sampler(&self) -> &SharedSampler {
        &self.rls_sampler
    }

    /// Logs a mistake in how an RLS caller is set up, unless the same line has been logged before.
    pub(crate) fn warn_of_rls_caller(&self, line: &str) {
        if self.rls_warnings.is_new(line) {
            log::warn!("RLS: {line}");
        }
    }
}

/// For an item that failed, what is known of its API key. The proxy uses this to decide the request
/// alone.
fn note(rules: &Rules, item: &Item, resolution: Resolution) -> Option<Note> {
    let Credential::Key(_) = item.principal.credential else { return None };
    match resolution {
        Resolution::Running => Some(Note::LookupRunning),
        Resolution::Queued => Some(Note::LookupQueued),
        Resolution::NotAsked => Some(Note::NotLookedUp),
        Resolution::Unavailable => None,
        Resolution::Account(_) | Resolution::Anonymous => {
            rules.identify(item, resolution).ok().map(Note::Identified)
        }
    }
}
