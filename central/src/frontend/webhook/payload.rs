//! An event as its receiver gets it.

use levee::account::AccountId;
use serde_json::json;

use crate::backend::outbox::Event;
use crate::usage::rows::{UsageRow, in_utc};

/// The value of `webhook-id`.
pub fn id(event: &Event) -> String {
    format!("evt_{:032x}", event.id())
}

/// Its data is the period's row of an export, and the threshold.
pub fn body(event: &Event) -> String {
    let mut data = json!(UsageRow::of_policy(&account(event), &event.policy, &event.period));
    data["threshold"] = event.threshold.into();
    json!({"type": "quota.threshold_reached", "timestamp": in_utc(event.at), "data": data})
        .to_string()
}

pub fn account(event: &Event) -> String {
    event
        .account_name
        .as_deref()
        .map_or_else(|| UsageRow::nameless(AccountId(event.account)), String::from)
}
