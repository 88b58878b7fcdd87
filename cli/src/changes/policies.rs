//! Compares two versions of a policy file, field by field.

use std::collections::{BTreeMap, BTreeSet};

use levee::config::MAX_FILE_BYTES;
use levee::config::json::{self, Node};

use super::{added_and_removed, listed};
use crate::input_file::PolicyFile;

/// The fields whose values are shown. Any other is only said to have changed. For example, `unless`
/// can hold a header's secret value, and `response` can hold anything.
const SHOWN: &[&str] = &[
    "action",
    "advertise",
    "algorithm",
    "anonymous_tier",
    "api_key",
    "burst",
    "central",
    "client_ip",
    "connections",
    "cost",
    "count",
    "deny",
    "enforce_percent",
    "except_route",
    "exempt",
    "fair_by",
    "hosts",
    "identity",
    "ignore_case",
    "ipv4_prefix",
    "ipv6_prefix",
    "key",
    "limit",
    "log_refusals",
    "max_body",
    "max_wait",
    "methods",
    "mode",
    "obey_retry_after",
    "on_failure",
    "overrides",
    "penalty",
    "prices",
    "priority",
    "reputation",
    "route",
    "scope",
    "strict",
    "sync_every",
    "table",
    "tier",
    "ttl",
    "until",
    "usage_path",
    "weights",
    "window",
];

/// What is kept of the policy file in force, to compare the next save with.
#[derive(Default, PartialEq)]
pub struct PolicyVersion {
    settings: Fields,
    policies: Vec<NamedPolicy>,
}

#[derive(PartialEq)]
struct NamedPolicy {
    name: String,
    fields: Fields,
}

/// Values by their path, such as `central.timeout`.
type Fields = BTreeMap<String, Value>;

#[derive(PartialEq)]
enum Value {
    /// A single value counts as a list of one.
    Shown(Vec<String>),
    /// An object with no fields can have a meaning, as `"central": {}` has.
    Empty,
    /// Only the value's digest is kept.
    Hidden(u64),
}

impl PolicyVersion {
    pub fn of(file: &PolicyFile) -> PolicyVersion {
        let version = json::read(file.text.as_bytes(), MAX_FILE_BYTES, |root| {
            let mut settings = fields(root)?;
            settings.remove("policies");
            let list = root.entries()?.into_iter().find(|(field, _)| *field == "policies");
            let entries = list.into_iter().flat_map(|(_, list)| list.items());
            // The parsed policy also has the name that is derived where the file gives none.
            let policies = entries.zip(&file.config.policies).map(|(entry, policy)| {
                let mut fields = fields(entry)?;
                fields.remove("name");
                Some(NamedPolicy { name: policy.name.clone(), fields })
            });
            Some(PolicyVersion { settings, policies: policies.collect::<Option<_>>()? })
        });
        // A `PolicyFile` has been read once already, so this cannot fail.
        version.map(|(version, _notes)| version).unwrap_or_default()
    }

    /// Moves on to a file that has been applied, and says what that changed. Returns `None` if the
    /// two differ only in spacing, comments and the order of fields.
    pub fn advance_to(&mut self, file: &PolicyFile) -> Option<String> {
        let old = std::mem::replace(self, PolicyVersion::of(file));
        old.changes_to(self)
    }

    fn changes_to(&self, new: &PolicyVersion) -> Option<String> {
        if self == new {
            return None;
        }
        let shared_names: BTreeSet<&str> =
            self.repeated_names().chain(new.repeated_names()).collect();
        let (old_policies, new_policies) =
            (self.by_label(&shared_names), new.by_label(&shared_names));
        let mut changes = differences(&self.settings, &new.settings);
        for label in old_policies.keys().filter(|label| !new_policies.contains_key(*label)) {
            changes.push(format!("removed the policy {label}"));
        }
        for (label, fields) in &new_policies {
            match old_policies.get(label) {
                None => changes.push(format!("added the policy {label}: {}", summary(fields))),
                Some(old) if old == fields => {}
                Some(old) => changes.push(format!(
                    "changed the policy {label}: {}",
                    differences(old, fields).join(", ")
                )),
            }
        }
        if changes.is_empty() {
            changes.push("reordered the policies".into());
        }
        Some(changes.join("; "))
    }

    fn repeated_names(&self) -> impl Iterator<Item = &str> {
        let mut seen = BTreeSet::new();
        self.policies.iter().map(|policy| &*policy.name).filter(move |name| !seen.insert(*name))
    }

    /// Policies for different tiers can share a name, and then the label has the tier too.
    fn by_label(&self, shared_names: &BTreeSet<&str>) -> BTreeMap<String, &Fields> {
        let label = |NamedPolicy { name, fields }: &NamedPolicy| match fields.get("tier") {
            Some(Value::Shown(tiers)) if shared_names.contains(name.as_str()) => {
                format!("{name} ({})", tiers.join(", "))
            }
            _ => name.clone(),
        };
        self.policies.iter().map(|policy| (label(policy), &policy.fields)).collect()
    }
}

fn fields(object: Node) -> Option<Fields> {
    let mut fields = Fields::new();
    for (name, node) in object.entries()? {
        if SHOWN.contains(&name) {
            flatten(name.into(), node, &mut fields)?;
        } else {
            fields.insert(name.into(), Value::Hidden(node.digest()));
        }
    }
    Some(fields)
}

fn flatten(path: String, node: Node, fields: &mut Fields) -> Option<()> {
    if !node.is_object() {
        fields.insert(path, Value::Shown(node.items().map(scalar).collect::<Option<_>>()?));
        return Some(());
    }
    let entries = node.entries()?;
    for (name, inner) in &entries {
        flatten(format!("{path}.{name}"), *inner, fields)?;
    }
    if entries.is_empty() {
        fields.insert(path, Value::Empty);
    }
    Some(())
}

fn scalar(node: Node) -> Option<String> {
    match node.as_text() {
        Some(text) => Some(text.into()),
        None if node.is_number() => node.number().map(|number| number.to_string()),
        None => node.boolean().map(|flag| flag.to_string()),
    }
}

/// Such as `limit 5, window 1m`.
fn summary(fields: &Fields) -> String {
    let field = |(path, value): (&String, &Value)| match value {
        Value::Shown(items) => format!("{path} {}", shown(items)),
        Value::Empty | Value::Hidden(_) => format!("{path} set"),
    };
    fields.iter().map(field).collect::<Vec<_>>().join(", ")
}

fn differences(old: &Fields, new: &Fields) -> Vec<String> {
    let paths: BTreeSet<&String> = old.keys().chain(new.keys()).collect();
    // An object that gains its first field, or loses its last, is still there.
    let is_still_there = |path: &String| {
        let prefix = format!("{path}.");
        [old, new].iter().any(|fields| fields.get(path) == Some(&Value::Empty))
            && paths.iter().any(|other| other.starts_with(&prefix))
    };
    let changed =
        paths.iter().filter(|path| old.get(**path) != new.get(**path) && !is_still_there(path));
    changed.map(|path| format!("{path} {}", difference(old.get(*path), new.get(*path)))).collect()
}

fn difference(old: Option<&Value>, new: Option<&Value>) -> String {
    match (old, new) {
        (None, Some(Value::Shown(new))) => format!("set to {}", shown(new)),
        (None, _) => "set".into(),
        (Some(Value::Shown(old)), None) => format!("unset (was {})", shown(old)),
        (_, None) => "unset".into(),
        (Some(Value::Shown(old)), Some(Value::Shown(new))) if old.len() == 1 && new.len() == 1 => {
            format!("from {} to {}", shown(old), shown(new))
        }
        (Some(Value::Shown(old)), Some(Value::Shown(new))) => {
            let [before, after] =
                [old, new].map(|items| BTreeSet::from_iter(items.iter().cloned()));
            added_and_removed(&(&after - &before), &(&before - &after))
                .unwrap_or_else(|| format!("from {} to {}", shown(old), shown(new)))
        }
        _ => "changed".into(),
    }
}

fn shown(items: &[String]) -> String {
    match items {
        [one] => one.clone(),
        _ => format!("[{}]", listed(items)),
    }
}
