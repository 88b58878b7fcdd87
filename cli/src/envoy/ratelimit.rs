//! Configures Envoy's own `ratelimit` filter to send the limiter every part of a request that the policy
//! file needs.

use levee::response::OVERAGE_SPELLINGS;
use levee::{Config, Millis, Policy};
use levee_central::rls::entries::{self, CLAIM, HEADER, PSEUDO_HEADERS};
use serde_json::json;

use super::config::fill;

const PRESENCE: &str = r#"# Says only that the header is there, since a browser's preflight never has it.
- actions:
    - header_value_match:
        descriptor_key: "header:authorization"
        descriptor_value: present
        headers: [{ name: authorization, present_match: true }]"#;

pub fn filter(config: &Config) -> String {
    let [headers, claims] = entries::needed(config);
    let presence = if headers.contains("authorization") { "" } else { PRESENCE };
    let pseudo = PSEUDO_HEADERS.map(|(key, name)| (key.to_owned(), name));
    let headers =
        pseudo.into_iter().chain(headers.iter().map(|name| (format!("{HEADER}{name}"), &**name)));
    let headers = headers.map(|(key, name)| json!({"request_headers": {"header_name": name, "descriptor_key": key, "skip_if_absent": true}}));
    let limits =
        entries::limit_claims(config).into_iter().map(|(name, policy)| (name, Some(policy)));
    let claims = claims.iter().map(|name| (name.as_str(), None)).chain(limits).map(|(name, member)| {
        // A JWT claim may be named by a URL, whose dots do not separate levels.
        let levels = if name.contains('/') { vec![name] } else { name.split('.').collect() };
        let path: Vec<_> = ["jwt"].into_iter().chain(levels).chain(member).map(|key| json!({ "key": key })).collect();
        let source = json!({"key": "envoy.filters.http.jwt_authn", "path": path});
        let name = member.map_or(name.into(), |member| format!("{name}.{member}"));
        json!({"metadata": {"metadata_key": source, "descriptor_key": format!("{CLAIM}{name}"), "skip_if_absent": true}})
    });
    let actions: Vec<String> = headers.chain(claims).map(|action| format!("- {action}")).collect();
    fill(
        include_str!("ratelimit.yaml"),
        &[
            ("$DOMAIN", &json!(config.central.domain).to_string()),
            (
                "$TIMEOUT",
                &format!("{}s", config.central.timeout.max(Millis::SECOND).0 as f64 / 1e3),
            ),
            ("$CLUSTER", &json!(config.central.cluster).to_string()),
            ("$PRESENCE", presence),
            ("$ACTIONS", &actions.join("\n")),
        ],
    )
}

/// The limiter can add a header to a request but cannot remove one, so a filter ahead of it does that.
pub fn forgery_remover(config: &Config) -> Option<String> {
    if !config.policies.iter().any(Policy::has_overage) {
        return None;
    }
    let removals = OVERAGE_SPELLINGS.map(|name| json!({ "remove": name }));
    Some(format!(
        r#"# Only the limiter may mark a request as overage.
- name: envoy.filters.http.header_mutation
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
    mutations: {}"#,
        json!({ "request_mutations": removals })
    ))
}
