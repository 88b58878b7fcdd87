//! Each customer is charged what it was served, however slow or absent a dependency is.
//!
//! Only a lost call or a crash leaves any doubt, and only about the requests and leases that it can
//! have touched.

use std::collections::BTreeMap;

use crate::callers::Caller;
use crate::ensure;
use crate::limits::{Plan, UP_FRONT};
use crate::record::{LEASE, Record, Route, Sent};
use crate::weather::Weather;

/// Requests a second, at one worker, from which it asks for leases.
const BUSY: u64 = 8;
/// Past this many debts at one worker, the unseen keys of a crowded address are charged to the address.
const MAX_KEYED_DEBTS: usize = 12_500;

pub fn check(record: &Record) -> Result<(), String> {
    let mut by_caller: BTreeMap<Caller, Vec<&Sent>> = BTreeMap::new();
    for sent in record.sent.iter().filter(|sent| sent.route != Route::Watched) {
        by_caller.entry(sent.caller).or_default().push(sent);
    }
    for (customer, charged) in &record.charged {
        let requests = by_caller.remove(customer).unwrap_or_default();
        let (mut least, mut most) = (0, forfeitable(record, &requests));
        for sent in requests {
            let (own_least, own_most) = charge(record, sent);
            least += own_least;
            most += own_most;
        }
        ensure((least..=most).contains(charged), || {
            format!("{customer:?} was charged {charged}, and not {least} to {most}")
        })?;
    }
    Ok(())
}

/// The least and the most that a request adds to its customer's usage.
fn charge(record: &Record, sent: &Sent) -> (u64, u64) {
    let (up_front, named) = match record.setting.plan {
        Plan::Priced => (UP_FRONT, sent.origin.units),
        Plan::Leased | Plan::Strict => (1, 1),
    };
    let ended_at = sent.ended_at().max(sent.decided_by());
    if record.may_have_lost(sent.proxy, sent.worker, sent.at, ended_at) {
        return (0, if sent.answer.forwarded { up_front.max(named) } else { up_front });
    }
    let (least, most) = match (sent.answer.forwarded, sent.has_left()) {
        (true, false) => (named, named),
        (true, true) => (up_front, up_front),
        // Its client did not leave, so a crash ended its wait, at a time that is not on record.
        (false, true) if sent.patience.is_none() => (0, up_front),
        (false, _) => (0, 0),
    };
    let may_go_to_address = record.may_be_guess(sent) || may_be_crowded_out(record, sent);
    (if may_go_to_address { 0 } else { least }, most)
}

/// Whether invented keys can have filled the worker's room for the debts of this request's address.
fn may_be_crowded_out(record: &Record, sent: &Sent) -> bool {
    if !matches!(sent.caller, Caller::Neighbour(_)) || record.faults_at(sent).next().is_none() {
        return false;
    }
    let earlier = record.sent.iter().take_while(|other| other.at <= sent.ended_at());
    let sharers = earlier.filter(|other| (other.proxy, other.worker) == (sent.proxy, sent.worker));
    // An unseen key has a debt under each limit, and under each of the two plans.
    let debts = sharers.map(|other| 2 + record.setting.limits_on(other.route).count());
    debts.sum::<usize>() > MAX_KEYED_DEBTS
}

/// The units of the leases that can have been lost. A lease is for twice the requests of the current
/// second or the last, and a worker that hears nothing asks twice a second.
fn forfeitable(record: &Record, requests: &[&Sent]) -> u64 {
    if record.setting.plan != Plan::Leased {
        return 0;
    }
    // After a step of the clock, a worker's seconds need not begin where the record's do.
    let skew = if record.setting.weather == Weather::Unhinged { 500 } else { 0 };
    let mut rates: BTreeMap<(usize, usize, u64), u64> = BTreeMap::new();
    for sent in requests {
        for second in sent.at.saturating_sub(skew) / 1_000..=(sent.decided_by() + skew) / 1_000 {
            *rates.entry((sent.proxy, sent.worker, second)).or_default() += 1;
        }
    }
    let mut units = 0;
    for (&(proxy, worker, second), &rate) in &rates {
        let last = second.checked_sub(1).and_then(|last| rates.get(&(proxy, worker, last)));
        let (rate, start) = (rate.max(last.copied().unwrap_or(0)), second * 1_000);
        if rate >= BUSY && record.may_have_lost(proxy, worker, start, start + 1_000 + LEASE) {
            units += 2 * 2 * rate;
        }
    }
    units
}
