//! The real central limiter, in this process.

use std::path::PathBuf;
use std::time::SystemTime;

use levee::account::AccountId;
use levee::report::{REPORT_PATH, Reset, USAGE_PATH};
use levee::wire::{Decision, Failure, Purpose};
use levee::{Config, Time, rls};
use levee_central::board::overview::Overview;
use levee_central::directory::KeyFile;
use levee_central::rls::messages::RateLimitRequest;
use levee_central::usage::{Survey, Who};
use levee_central::{Limiter, Rejection, Store};
use prost::Message;

use crate::Rejected;
use crate::host::Call;

pub const TOKEN: &str = "harness-token";
/// Upkeep goes by calls rather than by time, so that an idle month costs nothing.
const CALLS_BETWEEN_UPKEEP: u64 = 512;

pub struct Central {
    config: Option<Config>,
    keys: KeyFile,
    folder: Option<PathBuf>,
    /// `None` while its process would be gone.
    limiter: Option<Limiter>,
    pub is_running: bool,
    pub calls: u64,
    pub reports: u64,
}

impl Central {
    pub fn new(folder: Option<PathBuf>) -> Central {
        Central {
            config: None,
            keys: KeyFile::default(),
            folder,
            limiter: None,
            is_running: false,
            calls: 0,
            reports: 0,
        }
    }

    pub fn set_policy(&mut self, file: &[u8]) -> Result<(), Rejected> {
        let config = Config::parse(file).map_err(|faults| Rejected(faults.to_string()))?;
        if let Some(limiter) = &self.limiter {
            limiter.reload(config.clone());
        }
        self.config = Some(config);
        Ok(())
    }

    pub fn set_keys(&mut self, file: &[u8]) -> Result<(), Rejected> {
        self.keys = KeyFile::parse(file).map_err(|faults| Rejected(faults.to_string()))?;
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
            limiter.close().unwrap_or_else(|error| panic!("{error}"));
        }
    }

    pub fn kill(&mut self) {
        (self.is_running, self.limiter) = (false, None);
    }

    /// Panics if the limiter is not running, like the next.
    pub fn overview(&self, now: SystemTime) -> Overview {
        let limiter = self.limiter.as_ref().expect("the limiter should be running");
        limiter.board(time(now)).overview(
            limiter.digest(),
            &|id| Some(self.keys.holder(id)?.0.into()),
            time(now),
        )
    }

    pub fn reset(&self, name: &str, number: u64, now: SystemTime) {
        let (limiter, account) = (
            self.limiter.as_ref().expect("the limiter should be running"),
            AccountId::of(name.as_bytes()),
        );
        self.carry_out(
            limiter,
            &limiter.survey(Who::Account(account, None), Purpose::Reset),
            time(now),
        );
        limiter.announce(Reset { number, account }, time(now));
    }

    fn carry_out(
        &self,
        limiter: &Limiter,
        survey: &Survey,
        now: Time,
    ) -> Vec<Result<Decision, Failure>> {
        limiter.decide(&survey.rules, &survey.items, &self.keys.resolve(&survey.items), now)
    }

    /// The status and body of the answer, or `None` if the limiter is not running.
    pub fn answer(&mut self, call: &Call, now: SystemTime) -> Option<(u16, Vec<u8>)> {
        let limiter = self.limiter.as_ref().filter(|_| self.is_running)?;
        let now = time(now);
        self.reports += u64::from(call.path == REPORT_PATH);
        self.calls += u64::from(call.path != REPORT_PATH);
        if (self.calls + self.reports).is_multiple_of(CALLS_BETWEEN_UPKEEP) {
            limiter.keep_up(now);
            limiter.trim_board(now);
        }
        let answer = || -> Result<Vec<u8>, Rejection> {
            limiter.authorize(call.authorization.as_bytes())?;
            match &*call.path {
                rls::PATH => answer_rls(limiter, &call.body, now).ok_or(Rejection::Malformed),
                REPORT_PATH => limiter.take_report(&call.body, now),
                USAGE_PATH => {
                    let (_, survey) = limiter.read_question(&call.body)?;
                    Ok(survey.page(&self.carry_out(limiter, &survey, now), now))
                }
                _ => {
                    let call = Limiter::read(&call.body)?;
                    limiter.answer(&call, &self.keys.resolve(&call.items), now)
                }
            }
        };
        Some(answer().map_or_else(
            |rejection| (rejection.status(), rejection.to_string().into()),
            |body| (200, body),
        ))
    }
}

fn time(wall: SystemTime) -> Time {
    Time(wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64)
}

/// The filter's descriptors name no key, and it asks about one counter at a time.
fn answer_rls(limiter: &Limiter, body: &[u8], now: Time) -> Option<Vec<u8>> {
    let inquiry = limiter.inquire(&RateLimitRequest::decode(rls::unframe(body)?).ok()?).ok()?;
    let decisions = limiter.decide(
        &inquiry.rules,
        &inquiry.items,
        &KeyFile::default().resolve(&inquiry.items),
        now,
    );
    Some(rls::frame(&inquiry.answer(&decisions, now).ok()?.0.encode_to_vec()))
}
