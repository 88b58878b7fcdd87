//! Rejects the fields that cannot work with `central.protocol: "rls"`.

use super::json::Object;
use super::policy_entry::POLICY_FIELDS;
use crate::Config;

pub fn reject_unhonoured_fields(file: &Object, config: &Config) {
    let reject = |object: &Object, field: &str, because: &str| {
        if let Some(node) = object.get(field) {
            node.reject(format_args!("cannot be honoured with the protocol \"rls\", {because}"));
        }
    };
    let no_keys =
        config.needs_key_directory().then_some("which looks up no keys; use \"identity\"");
    reject(file, "usage_path", "which cannot list a caller's limits");
    reject(file, "overrides", "where the server has the limits");
    if config.plans.identity.as_ref().is_some_and(|claims| claims.limits.is_some()) {
        reject(file, "identity", "where the server has the limits; remove its \"limits\"");
    }
    for (field, list) in [("exempt", &config.exempt), ("deny", &config.deny)] {
        no_keys
            .filter(|_| !list.accounts.is_empty())
            .inspect(|because| reject(file, field, because));
    }
    let entries = file.get("policies").into_iter().flat_map(|list| list.items());
    for (fields, policy) in
        entries.filter_map(|entry| entry.object(POLICY_FIELDS)).zip(&config.policies)
    {
        if let Some(because) = no_keys.filter(|_| policy.needs_caller) {
            reject(&fields, policy.field_needing_caller(), because);
        }
        if policy.is_central() {
            for field in policy.beyond_rls().into_iter().chain(["penalty", "overage", "reputation"])
            {
                reject(
                    &fields,
                    field,
                    "which only counts hits; it works with \"scope\": \"proxy\"",
                );
            }
            reject(&fields, "sync_every", "which cannot say when units were spent");
            for node in ["algorithm", "burst"].into_iter().filter_map(|field| fields.get(field)) {
                node.note("holds only while the server is away, as with the protocol \"rls\" it counts in its own way");
            }
        }
    }
}
