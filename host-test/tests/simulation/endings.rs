//! Each request's answer has a cause and comes in time, and each caller gets its own plan.

use crate::callers::Caller;
use crate::ensure;
use crate::limits::ANONYMOUS_QUOTA;
use crate::record::{Record, Route, Sent};
use crate::weather::{Fault, Weather};

pub fn check(record: &Record) -> Result<(), String> {
    for sent in &record.sent {
        check_cause(record, sent)
            .and_then(|()| check_wait(record, sent))
            .map_err(|fault| format!("{fault}: {sent:?}"))?;
    }
    [Caller::Keyless, Caller::Mistyper, Caller::Inventor]
        .into_iter()
        .try_for_each(|stranger| check_stranger(record, stranger))
}

/// A shadow is never a cause.
fn check_cause(record: &Record, sent: &Sent) -> Result<(), String> {
    let answer = &sent.answer;
    let mut enforced = record.setting.limits_on(sent.route).filter(|(_, limit)| !limit.is_shadow);
    let is_explained = match answer.status {
        0 => sent.patience.is_some() || record.setting.weather.is_stormy(),
        429 | 503 if answer.forwarded || answer.number("retry-after") < Some(1) => false,
        429 if sent.is_refused_by("plan") => return check_refusal_by_plan(record, sent),
        429 => enforced.any(|(index, _)| sent.is_refused_by(&format!("p{index}"))),
        503 => {
            enforced.any(|(_, limit)| limit.on_failure == Some("closed"))
                && (record.faults_at(sent).next().is_some() || record.is_endpoint_overtaxed(sent))
        }
        status => answer.forwarded && status == sent.origin.status,
    };
    ensure(is_explained, || "an answer has no cause".into())
}

/// No customer can spend its quota, so only a guess can refuse one, whatever is slow or away.
fn check_refusal_by_plan(record: &Record, sent: &Sent) -> Result<(), String> {
    ensure(sent.route != Route::Watched, || "the plan refused outside its routes".into())?;
    if !sent.caller.is_customer() {
        return Ok(());
    }
    ensure(record.may_be_guess(sent), || "a customer with units left was refused".into())?;
    ensure(sent.answer.number("retry-after") == Some(1), || {
        "a guess asked for more than a second's wait".into()
    })
}

fn check_wait(record: &Record, sent: &Sent) -> Result<(), String> {
    ensure(!sent.answer.forwarded || sent.decided_by() <= sent.left_at(), || {
        "a request was forwarded after its client left".into()
    })?;
    let setting = &record.setting;
    let mut longest = 400 + setting.settling();
    for (_, limit) in setting.limits_on(sent.route) {
        longest += limit.longest_turn();
        if setting.weather == Weather::Unhinged && limit.algorithm == "leaky_bucket" {
            longest += 2_500;
        }
    }
    if sent.caller != Caller::Keyless {
        longest += setting.lookup_wait();
    }
    ensure(sent.waited() <= longest, || "a request waited too long".into())
}

/// A caller without a valid key gets the anonymous quota and no more, unless its key could not be checked.
fn check_stranger(record: &Record, stranger: Caller) -> Result<(), String> {
    let admitted = record.sent.iter().filter(|sent| {
        sent.caller == stranger && sent.route != Route::Watched && sent.answer.forwarded
    });
    let by_limiter = admitted.clone().filter(|sent| {
        record.faults_at(sent).next().is_none() && !record.is_endpoint_overtaxed(sent)
    });
    let by_limiter = by_limiter.count() as u64;
    ensure(by_limiter <= ANONYMOUS_QUOTA, || {
        format!("{stranger:?} had {by_limiter} requests admitted while all was well")
    })?;
    if record.setting.weather != Weather::OneOutage {
        return Ok(());
    }
    let is_known_as_stranger = |sent: &&Sent| {
        stranger == Caller::Keyless
            || (record.faults_at(sent).all(|fault| fault == Fault::StoreFailing)
                && !record.is_endpoint_overtaxed(sent))
    };
    let as_stranger = admitted.filter(is_known_as_stranger).count() as u64;
    ensure(as_stranger <= ANONYMOUS_QUOTA * (1 + record.setting.proxies as u64), || {
        format!("{stranger:?} had {as_stranger} requests admitted through an outage")
    })
}
