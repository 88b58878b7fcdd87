//! Describes a policy's `when`, `unless` and `until` in words, and notes what may not work as meant.

use levee::config::{Condition, Entry, parse_part};
use levee::request::key::Part;
use levee::{Config, Policy, Timestamp};
use serde_json::Value;

use crate::describe::listed;
use crate::policy_json;
use crate::terminal::counted;

pub fn describe(policy: &Policy, config: &Config) -> impl Iterator<Item = String> {
    let clauses = |condition: &Condition| {
        let clauses = condition.entries().iter().map(|entry| clause(entry, config));
        clauses.collect::<Vec<_>>().join(", and ")
    };
    let when = policy.when.as_ref().map(|when| format!("Only if {}.", clauses(when)));
    let unless = policy.unless.as_ref().map(|unless| format!("Not if {}.", clauses(unless)));
    let until = policy.until.map(|until| format!("Ends at {}.", moment(until)));
    [when, unless, until].into_iter().flatten()
}

pub fn moment(time: Timestamp) -> String {
    crate::logs::moment(std::time::Duration::from_millis(time.0))
}

pub fn now() -> Timestamp {
    Timestamp(jiff::Timestamp::now().as_millisecond().try_into().unwrap_or(0))
}

/// Replaces the secret values in the conditions of `file`, which is `config` as JSON.
pub fn hide_secrets(file: &mut Value, config: &Config) {
    for policy in policy_json::policies(file) {
        for field in ["when", "unless"] {
            let entries = policy.get_mut(field).and_then(Value::as_object_mut);
            for (name, values) in entries.into_iter().flatten() {
                if !values.is_boolean()
                    && parse_part(name).is_ok_and(|part| config.is_secret(&part))
                {
                    *values = "(not shown)".into();
                }
            }
        }
    }
}

/// What `levee check` remarks on.
pub fn notes(policy: &Policy, now: Timestamp) -> impl Iterator<Item = String> {
    let name = &policy.name;
    let forgeable =
        policy.unless.as_ref().filter(|unless| unless.entries().iter().all(is_forgeable));
    let forgeable = forgeable.map(|unless| {
        format!(
            "the \"unless\" of the policy {name} rests on {}, which clients can forge; any client that does so escapes the policy",
            listed(unless.parts().map(|part| part.to_string().escape_debug().to_string()), "and")
        )
    });
    let ended = policy.until.filter(|_| policy.has_ended(now)).map(|until| {
        format!(
            "the \"until\" of the policy {name} has passed, so it has not applied since {}",
            moment(until)
        )
    });
    forgeable.into_iter().chain(ended)
}

/// Whether a client can satisfy the entry at will. Any client can leave a part out, or invent an API key.
fn is_forgeable(entry: &Entry) -> bool {
    match entry.part {
        Part::Ip => false,
        Part::Account | Part::Claim(_) | Part::ClientCert => entry.accepts_absent,
        Part::ApiKey => {
            entry.accepts_absent
                || entry.accepts_present
                || entry.written.iter().any(|value| value.contains('*'))
        }
        _ => true,
    }
}

fn clause(entry: &Entry, config: &Config) -> String {
    let subject = match &entry.part {
        Part::Ip => "the address".into(),
        Part::Account => "the account".into(),
        Part::ApiKey => "the API key".into(),
        Part::ClientCert => "the client certificate".into(),
        Part::Header(name) => format!("the header {name}"),
        Part::Query(name) => format!("the query parameter {name}"),
        Part::Cookie(name) => format!("the cookie {name}"),
        Part::Claim(name) => format!("the JWT claim {name}"),
        Part::Body(name) => format!("the body's field {}", name.as_str()),
        Part::Path => "the path".into(),
        Part::PathSegment(name) => format!("the path's segment {{{name}}}"),
        Part::Global | Part::Connection => entry.part.to_string(),
    };
    let quoted = || listed(entry.written.iter().map(|value| format!("{value:?}")), "or");
    let values = match entry.part {
        _ if entry.written.is_empty() => None,
        _ if config.is_secret(&entry.part) => {
            Some(format!("matches {} (not shown)", counted(entry.written.len() as u64, "value")))
        }
        Part::Ip => Some(format!("is in {}", listed(&entry.written, "or"))),
        _ if entry.written.iter().any(|value| value.contains('*')) => {
            Some(format!("matches {}", quoted()))
        }
        _ => Some(format!("is {}", quoted())),
    };
    let (present, absent) = if entry.part == Part::Ip {
        ("is any", "is unverified")
    } else {
        ("is present", "is absent")
    };
    let flags = [(entry.accepts_present, present), (entry.accepts_absent, absent)];
    let flags = flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, words)| words.into());
    format!("{subject} {}", values.into_iter().chain(flags).collect::<Vec<_>>().join(" or "))
}
