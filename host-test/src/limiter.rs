//! The real central limiter, in this process.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use levee::account::AccountId;
use levee::wire::live::{Effect, RULES_PATH};
use levee::wire::report::{REPORT_PATH, Report, Reset, USAGE_PATH};
use levee::wire::rls;
use levee::wire::rls::messages::RateLimitRequest;
use levee::wire::{self, Failure, ItemResult, Purpose};
use levee::{Config, Timestamp};
use levee_central::backend::Backend;
use levee_central::directory::{KeyFile, Resolution};
use levee_central::live::{Origin, RuleEdit, StoredRule};
use levee_central::summary::TrafficSummary;
use levee_central::summary::overview::Overview;
use levee_central::usage::{UsageQuery, Who};
use levee_central::{Ledger, Limiter, Period, Rejection, Store, StoreError};
use prost::Message;
use rand::RngExt;
use rand_pcg::Pcg64Mcg;

use crate::Rejected;
use crate::directory::Directory;
use crate::host::{Call, Clock};

pub const TOKEN: &str = "harness-token";
/// The limiter's housekeeping runs after this many calls and not on a timer, so that a test can skip a
/// month at no cost.
const CALLS_BETWEEN_UPKEEP: u64 = 512;

pub struct Central {
    config: Option<Config>,
    pub directory: Directory,
    /// How long the store takes over a call.
    pub store_delay: RangeInclusive<Duration>,
    pub is_store_failing: bool,
    /// Whether it rejects calls that have additions to the wire, as 0.1.0 does.
    pub is_older: bool,
    /// Whether it asks for the proxies' policy file, and then rejects it.
    pub is_file_unreadable: bool,
    folder: Option<PathBuf>,
    /// `None` before the start, after a kill, and after a stop with the store on disk.
    limiter: Option<Limiter>,
    pub is_running: bool,
    pub calls: u64,
    pub reports: u64,
}

impl Central {
    pub fn new(folder: Option<PathBuf>) -> Central {
        Central {
            config: None,
            directory: Directory::default(),
            store_delay: Duration::ZERO..=Duration::ZERO,
            is_store_failing: false,
            is_older: false,
            is_file_unreadable: false,
            folder,
            limiter: None,
            is_running: false,
            calls: 0,
            reports: 0,
        }
    }

    pub fn set_policy(&mut self, file: &[u8]) -> Result<(), Rejected> {
        let config = levee_central::parse_policy_file(file)
            .map_err(|errors| Rejected(errors.to_string()))?;
        if let Some(limiter) = &self.limiter {
            limiter.reload(config.clone());
        }
        self.config = Some(config);
        Ok(())
    }

    pub fn set_keys(&mut self, file: &[u8]) -> Result<(), Rejected> {
        self.directory.keys =
            KeyFile::parse(file).map_err(|errors| Rejected(errors.to_string()))?.into();
        Ok(())
    }

    pub fn start(&mut self, random: u64) {
        self.is_running = true;
        if let (None, Some(config)) = (&self.limiter, &self.config) {
            let store = self
                .folder
                .as_ref()
                .map_or(Ok(Store::in_memory(random)), |folder| Store::open(folder, random));
            self.limiter = Some(Limiter::new(
                config.clone(),
                store.unwrap_or_else(|error| panic!("{error}")),
                TOKEN,
            ));
        }
    }

    /// Without a store on disk, the counters wait in memory as if they had been saved.
    pub fn stop(&mut self) {
        self.is_running = false;
        if let Some(limiter) = self.limiter.take_if(|_| self.folder.is_some()) {
            limiter.backend().close().unwrap_or_else(|error| panic!("{error}"));
        }
    }

    pub fn kill(&mut self) {
        (self.is_running, self.limiter) = (false, None);
        self.directory.forget();
    }

    /// What `levee top` would show. Panics if the limiter is not running.
    pub fn overview(&self, now: SystemTime) -> Overview {
        let limiter = self.limiter.as_ref().expect("the limiter should be running");
        limiter
            .traffic(time(now))
            .overview(
                limiter.digest(),
                &|id| Some(self.directory.keys.holder(id)?.0.into()),
                time(now),
            )
            .limited_to(None)
    }

    /// Panics if the limiter is not running.
    pub fn traffic(&self, now: SystemTime) -> TrafficSummary {
        self.limiter.as_ref().expect("the limiter should be running").traffic(time(now))
    }

    /// Panics if the limiter is not running.
    pub fn periods(&self, account: &str, policy: &str, now: SystemTime) -> Vec<Period> {
        let ledger = self.ledger(account, policy);
        ledger.iter().flat_map(|ledger| ledger.periods(time(now))).cloned().collect()
    }

    /// Panics if the limiter is not running.
    pub fn ledger(&self, account: &str, policy: &str) -> Option<Ledger> {
        let limiter = self.limiter.as_ref().expect("the limiter should be running");
        let keys = [Ledger::key(policy, AccountId::of(account.as_bytes()))];
        let mut found =
            at_once(limiter.backend().read_ledgers(&keys)).expect("the store should answer");
        found.pop().map(|(_, ledger)| ledger)
    }

    /// Resets the named account's usage. Panics if the limiter is not running.
    pub fn reset(&self, name: &str, number: u64, now: SystemTime) {
        let (limiter, account) = (
            self.limiter.as_ref().expect("the limiter should be running"),
            AccountId::of(name.as_bytes()),
        );
        let query = limiter.usage_query(Who::Account(account, None), Purpose::Reset);
        carry_out(limiter, &query, &self.directory.keys, time(now));
        limiter.announce(Reset { number, account }, time(now));
    }

    /// Adds a live rule. Panics if the limiter is not running.
    pub fn add_rule(&self, id: u32, effect: Effect, expiry: SystemTime, now: SystemTime) {
        let limiter = self.limiter.as_ref().expect("the limiter should be running");
        let rule =
            StoredRule { id, expiry: time(expiry), effect, label: None, origin: Origin::default() };
        let edit = RuleEdit { added: vec![rule], ..RuleEdit::default() };
        at_once(limiter.edit_rules(time(now), |_| Ok::<_, StoreError>(edit.clone())))
            .unwrap_or_else(|error| panic!("{error}"));
    }

    /// How long the store delays a call. A call that names no counter skips the store, and has no delay.
    pub fn store_takes(&self, call: &Call, random: &mut Pcg64Mcg) -> Duration {
        let names_counter = || {
            Limiter::read(&call.body)
                .is_ok_and(|call| call.items.iter().any(|item| !item.hits.is_empty()))
        };
        if self.store_delay.end().is_zero() || call.path != wire::PATH || !names_counter() {
            return Duration::ZERO;
        }
        random.random_range(self.store_delay.clone())
    }

    /// The status and body of the response, or `None` if the limiter is not running.
    pub fn respond(
        &mut self,
        call: &Call,
        clock: &Clock,
        random: &mut Pcg64Mcg,
    ) -> Option<(u16, Vec<u8>)> {
        let limiter = self.limiter.as_ref().filter(|_| self.is_running)?;
        let now = time(clock.wall());
        self.reports += u64::from(call.path == REPORT_PATH);
        self.calls += u64::from(call.path != REPORT_PATH);
        if (self.calls + self.reports).is_multiple_of(CALLS_BETWEEN_UPKEEP) {
            limiter.backend().keep_up(now);
            limiter.summary().trim(now);
        }
        limiter.follow_rules(now);
        limiter.set_accounts(self.directory.accounts());
        let mut serve = || -> Result<Vec<u8>, Rejection> {
            limiter.authorize(call.authorization.as_bytes())?;
            match &*call.path {
                rls::PATH => respond_to_rls(limiter, &call.body, now).ok_or(Rejection::Malformed),
                REPORT_PATH if self.is_older && has_breakdown(&call.body) => {
                    Err(Rejection::Malformed)
                }
                RULES_PATH => limiter.answer_rules(&call.body, now),
                REPORT_PATH => limiter.take_report(&call.body, now),
                USAGE_PATH => {
                    let (_, mut query) = limiter.read_question(&call.body)?;
                    let results = carry_out(limiter, &query, &self.directory.keys, now);
                    at_once(query.read_ledgers(limiter.backend(), &results));
                    Ok(query.page(&results, now))
                }
                _ => {
                    let call = Limiter::read(&call.body)?;
                    if self.is_older && call.reads_notes() {
                        return Err(Rejection::Malformed);
                    }
                    if self.is_file_unreadable {
                        return match call.file {
                            Some(_) => Err(Rejection::UnreadableFile),
                            None => Ok(Limiter::ask_for_file()),
                        };
                    }
                    let resolutions = self.directory.resolve(
                        &call.items,
                        call.timeout,
                        clock.elapsed.get(),
                        random,
                    );
                    if self.is_store_failing {
                        respond_without_store(limiter, &call, &resolutions, now)
                    } else {
                        limiter.respond(&call, &resolutions, now)
                    }
                }
            }
        };
        Some(serve().map_or_else(
            |rejection| (rejection.status(), rejection.to_string().into()),
            |body| (200, body),
        ))
    }
}

fn has_breakdown(report: &[u8]) -> bool {
    wire::decode::<Report>(report).is_some_and(|report| report.breakdown.is_some())
}

/// Runs one of the embedded store's futures, which are ready at once.
fn at_once<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("the embedded store should never wait"),
    }
}

fn carry_out(
    limiter: &Limiter,
    query: &UsageQuery,
    keys: &KeyFile,
    now: Timestamp,
) -> Vec<Result<ItemResult, Failure>> {
    limiter.decide(&query.rules, &query.items, &keys.resolve(&query.items), now)
}

pub fn time(wall: SystemTime) -> Timestamp {
    Timestamp(wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64)
}

/// Responds while the store is failing: each item that needs a counter fails, and the others succeed.
fn respond_without_store(
    limiter: &Limiter,
    call: &wire::Call,
    resolutions: &[Resolution],
    now: Timestamp,
) -> Result<Vec<u8>, Rejection> {
    let Some(rules) = limiter.rules(call)? else { return Ok(Limiter::ask_for_file()) };
    let mut results = Vec::new();
    for (item, resolution) in call.items.chunks(1).zip(resolutions) {
        if item[0].hits.is_empty() {
            results.extend(limiter.decide(&rules, item, &[*resolution], now));
        } else {
            results.push(Err(Failure::NotApplied));
        }
    }
    Ok(limiter.encode(call, &rules, resolutions, results, now))
}

/// Serves a call in Envoy's RLS protocol. The module's descriptors hold no API key, so this needs no
/// key directory.
fn respond_to_rls(limiter: &Limiter, body: &[u8], now: Timestamp) -> Option<Vec<u8>> {
    let inquiry =
        limiter.inquire(&RateLimitRequest::decode(rls::unframe(body)?).ok()?, now).ok()?;
    let results = limiter.decide(
        &inquiry.rules,
        &inquiry.items,
        &KeyFile::default().resolve(&inquiry.items),
        now,
    );
    Some(rls::frame(&inquiry.respond(&results, now).ok()?.0.encode_to_vec()))
}
