//! Holds a request to a policy's `when` and `unless`.
//!
//! Where a request can be read in several ways, the policy applies if it would under any of them. So
//! `when` needs one reading to match, and `unless` needs all.

use super::Caller;
use super::values::Values;
use crate::config::{AccountCheck, Condition, Entry, Policy};
use crate::request::Request;
use crate::request::key::Part;

/// `None` if the policy does not apply. Otherwise tells what is left to check once the account is known.
pub fn check(
    policy: &Policy,
    caller: &Caller<impl Request>,
    values: &mut Values,
) -> Option<AccountCheck> {
    if let Some(when) = &policy.when
        && !about_request(when).all(|entry| may_hold(entry, caller, values))
    {
        return None;
    }
    let Some(unless) = policy.unless.as_ref().filter(|unless| !unless.names_only_account()) else {
        return Some(AccountCheck::Usual);
    };
    if !about_request(unless).all(|entry| surely_holds(entry, caller, values)) {
        Some(AccountCheck::Usual)
    } else if unless.names_account() {
        Some(AccountCheck::DecidesUnless)
    } else {
        None
    }
}

fn about_request(condition: &Condition) -> impl Iterator<Item = &Entry> {
    condition.entries().iter().filter(|entry| entry.part != Part::Account)
}

fn may_hold(entry: &Entry, caller: &Caller<impl Request>, values: &mut Values) -> bool {
    if caller.has_yet_to_read(&entry.part) {
        return true;
    }
    if entry.part == Part::Ip {
        // An unverified address may be anyone's.
        return accepts_address(entry, caller).unwrap_or(true);
    }
    let readings = values.for_entry(entry, caller);
    (readings.may_be_absent && entry.accepts_absent)
        || readings.values().any(|value| entry.accepts_text(value))
}

fn surely_holds(entry: &Entry, caller: &Caller<impl Request>, values: &mut Values) -> bool {
    if caller.has_yet_to_read(&entry.part) {
        return false;
    }
    if entry.part == Part::Ip {
        return accepts_address(entry, caller).unwrap_or(false);
    }
    let readings = values.for_entry(entry, caller);
    // An empty value counts as absent, so `false` accepts it.
    let accepts =
        |value: &[u8]| entry.accepts_text(value) || (value.is_empty() && entry.accepts_absent);
    (!readings.may_be_absent || entry.accepts_absent) && readings.values().all(accepts)
}

/// `None` if the address is unverified.
fn accepts_address(entry: &Entry, caller: &Caller<impl Request>) -> Option<bool> {
    caller.address().map(|address| entry.accepts_present || entry.networks.contains(address))
}
