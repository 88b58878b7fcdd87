//! Parses a policy's `time_zone`, and checks what that and the window `billing_month` need.

use super::json::Object;
use super::policy_entry::POLICY_FIELDS;
use crate::prelude::*;
use crate::{Algorithm, Config, Policy, Window};

/// Tells what is wrong with a time zone's name, if anything. The module has no database to ask.
pub type ZoneCheck = fn(&str) -> Option<String>;

pub fn time_zone(policy: &Object) -> Option<Option<String>> {
    policy.optional("time_zone", None, |node| node.text().map(|name| Some(name.trim().into())))
}

pub fn reject_unusable(file: &Object, config: &Config, check_zone: ZoneCheck) {
    let entries = file.get("policies").into_iter().flat_map(|list| list.items());
    for (entry, policy) in entries.zip(&config.policies).filter(|(_, policy)| policy.has_calendar())
    {
        let Some(fields) = entry.object(POLICY_FIELDS) else { continue };
        let reject = |field: &str, problem: &str| {
            if let Some(node) = fields.get(field) {
                node.reject(problem);
            }
        };
        if let Some(problem) = policy.time_zone.as_deref().and_then(check_zone) {
            reject("time_zone", &problem);
        }
        let field = if policy.time_zone.is_some() { "time_zone" } else { "window" };
        if let Some(problem) = obstacle(policy, config) {
            reject(field, problem);
        } else if policy.has_billing_month() && !policy.counts_accounts() {
            reject("window", "follows an account's billing day, so it needs \"key\": \"account\"");
        }
    }
}

fn obstacle(policy: &Policy, config: &Config) -> Option<&'static str> {
    let counts_days = policy.shape().is_some_and(|rule| {
        rule.algorithm == Algorithm::FixedWindow && rule.window.cadence().is_some()
    });
    if !counts_days {
        Some("works only with a \"fixed_window\" of whole days or a month")
    } else if !policy.is_central() {
        Some("needs \"scope\": \"central\", as only the limiter keeps a calendar")
    } else if config.central.speaks_rls {
        Some("cannot be honoured with the protocol \"rls\", where the server has the windows")
    } else {
        None
    }
}

impl Policy {
    pub fn has_billing_month(&self) -> bool {
        self.shape().is_some_and(|rule| rule.window == Window::BillingMonth)
    }

    /// Whether its periods depend on a time zone or a billing day.
    pub fn has_calendar(&self) -> bool {
        self.time_zone.is_some() || self.has_billing_month()
    }
}
