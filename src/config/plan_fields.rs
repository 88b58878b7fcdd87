//! Parses the fields for tiers and the central limiter: a policy's `tier`, `scope`, `on_failure` and
//! `strict`, and the file's `identity`, `anonymous_tier`, `overrides` and `central`.

use hashbrown::HashMap;

use super::fault::{quoted, suggestion};
use super::json::{Node, Object};
use super::overrides::{Override, Overrides};
use super::policy_entry::POLICY_FIELDS;
use super::{duration, fair_queue, key, rule};
use crate::account::{AccountId, TierId};
use crate::config::{Central, IdentityClaims, Plans, Tiers};
use crate::config::{OnFailure, Scope};
use crate::prelude::*;
use crate::request::key::Part;
use crate::sort::sort;
use crate::{Config, Denomination, Millis, Policy};

pub const IDENTITY_FIELDS: &[&str] = &["account", "tier", "billing_day", "limits"];
pub const CENTRAL_FIELDS: &[&str] = &["cluster", "timeout", "protocol", "domain"];
const MAX_TIERS: usize = 1_000;
const MAX_TIMEOUT: Millis = Millis(10_000);

pub fn tiers(policy: &Object) -> Option<Tiers> {
    policy.optional("tier", Tiers::Untiered, |list| {
        let tiers = list.nonempty_list(MAX_TIERS, |node| {
            node.parsed(|text| match text.trim() {
                name if name.is_empty() || name.contains(char::is_control) => {
                    Err("is not the name of a plan")
                }
                name => Ok((TierId::of(name.as_bytes()), String::from(name))),
            })
        })?;
        match (tiers.iter().any(|(_, name)| name == "*"), tiers.len()) {
            (false, _) => Some(Tiers::Named(tiers)),
            (true, 1) => Some(Tiers::Every),
            (true, _) => list.fault("cannot list \"*\", which is every caller, beside a plan"),
        }
    })
}

/// `None` inside is the scope `proxy`.
pub fn scope(policy: &Object) -> Option<Scope> {
    let is_plan = policy.get("tier").is_some() && !fair_queue::is_adaptive(policy);
    let is_central = policy
        .optional("scope", is_plan, |node| node.choice(&[("proxy", false), ("central", true)]));
    let on_failure = policy.optional("on_failure", OnFailure::Local, |node| {
        node.choice(&[
            ("local", OnFailure::Local),
            ("open", OnFailure::Open),
            ("closed", OnFailure::Closed),
        ])
    });
    let is_strict = policy.optional("strict", false, Node::boolean);
    if !is_central? {
        for field in ["on_failure", "strict"] {
            policy.useless(field, "the policy's \"scope\" is not \"central\"");
        }
        return Some(Scope::Proxy);
    }
    Some(Scope::Central { on_failure: on_failure?, is_strict: is_strict? })
}

/// Reads the file's fields about plans. `policies` is `None` if they had errors, and the checks that
/// need them are then skipped.
pub fn plans(file: &Object, policies: Option<&[Policy]>) -> Option<Plans> {
    let identity = file.optional("identity", None, |node| identity(node).map(Some));
    let overrides = file.optional("overrides", HashMap::new(), |node| overrides(node, policies));
    let tiers: HashMap<TierId, String> =
        policies?.iter().flat_map(|policy| policy.tiers.named()).cloned().collect();
    let anonymous_tier = anonymous_tier(file, &tiers);
    Some(Plans {
        tiers,
        anonymous_tier: anonymous_tier?,
        identity: identity?,
        overrides: overrides?,
        live_overrides: Overrides::new(),
    })
}

fn anonymous_tier(file: &Object, tiers: &HashMap<TierId, String>) -> Option<Option<TierId>> {
    let find = |name: &str| Some(TierId::of(name.as_bytes())).filter(|id| tiers.contains_key(id));
    let mut names: Vec<&str> = tiers.values().map(String::as_str).collect();
    sort(&mut names);
    match (file.get("anonymous_tier"), &names[..]) {
        (_, []) => {
            file.useless("anonymous_tier", "no policy names a tier");
            Some(None)
        }
        (Some(node), _) => node.parsed(|name| {
            find(name)
                .map(Some)
                .ok_or_else(|| format!("is not a tier of any policy; {}", suggestion(name, &names)))
        }),
        (None, [only]) => Some(find(only)),
        (None, _) => find("anonymous").or_else(|| find("free")).map(Some).or_else(|| {
            file.node.fault(format_args!(
                "needs \"anonymous_tier\", to say which plan callers without a valid key get; {}",
                suggestion("", &names)
            ))
        }),
    }
}

fn identity(node: Node) -> Option<IdentityClaims> {
    let fields = node.object(IDENTITY_FIELDS)?;
    let claim = |node: Node| {
        node.parsed(|text| match key::part(text) {
            Ok(Part::Claim(name)) => Ok(name),
            _ => Err("must be a claim of a verified JWT, such as \"claim:sub\", since clients can forge the rest"),
        })
    };
    let account = fields.require("account").and_then(claim);
    let [tier, billing_day, limits] = ["tier", "billing_day", "limits"]
        .map(|field| fields.optional(field, None, |node| claim(node).map(Some)));
    Some(IdentityClaims {
        account: account?,
        tier: tier?,
        billing_day: billing_day?,
        limits: limits?,
    })
}

/// Rejects plans that count by API key in a file with `identity`. Such a file has no key directory, so
/// nothing tells a valid key from an invented one, and a token's holder would get a new allowance for
/// each key that it made up.
pub fn reject_unchecked_api_keys(file: &Object, config: &Config) {
    if config.plans.identity.is_none() {
        return;
    }
    let entries = file.get("policies").into_iter().flat_map(|list| list.items());
    for (entry, policy) in entries.zip(&config.policies) {
        if policy.needs_caller
            && policy.key.parts.contains(&Part::ApiKey)
            && let Some(fields) = entry.object(POLICY_FIELDS)
            && let Some(key) = fields.get("key")
        {
            key.reject(
                "would give each invented API key a new allowance, because with \"identity\" no key is checked; \
                 in place of \"api_key\", write \"account\" or a claim such as \"claim:client_id\"",
            );
        }
    }
}

fn overrides(node: Node, policies: Option<&[Policy]>) -> Option<Overrides> {
    let mut by_name: HashMap<&str, Vec<&Policy>> = HashMap::new();
    for policy in policies.unwrap_or_default() {
        by_name.entry(&policy.name).or_default().push(policy);
    }
    let mut overrides = HashMap::new();
    for (account, limits) in node.entries()? {
        let mut own = Vec::new();
        for (name, node) in limits.called("an account's overrides").entries().unwrap_or_default() {
            let node = node.called("the override");
            match by_name.get(name) {
                Some(named) => own.extend(own_limit(node, named).map(|limit| (name.into(), limit))),
                None if policies.is_none() || node.has_too_many_faults() => {}
                None => {
                    let names: Vec<&str> =
                        policies.unwrap_or_default().iter().map(|policy| &*policy.name).collect();
                    node.reject(format_args!(
                        "is for {}, which is no policy's name; {}",
                        quoted(name),
                        suggestion(name, &names)
                    ));
                }
            }
        }
        overrides.insert(AccountId::of(account.as_bytes()), own);
    }
    Some(overrides)
}

fn own_limit(node: Node, named: &[&Policy]) -> Option<Override> {
    let denomination = Denomination::of_namesakes(named.iter().copied());
    let limit = rule::limit(node, denomination)?;
    let limit = limit.map_or(Override::Unlimited, |units| Override::Units(units, denomination));
    match named.iter().find_map(|policy| limit.problem(policy)) {
        Some(problem) => node.fault(problem),
        None => Some(limit),
    }
}

pub fn central(file: &Object) -> Option<Central> {
    let default = Central {
        cluster: "levee".into(),
        timeout: Millis(50),
        speaks_rls: false,
        domain: "levee".into(),
        is_written: false,
    };
    let Some(node) = file.get("central") else { return Some(default) };
    let fields = node.object(CENTRAL_FIELDS)?;
    let name = |node: Node| {
        node.parsed(|name| match name.is_empty() || name.contains(char::is_control) {
            true => Err("is empty or has a control character"),
            false => Ok(name.into()),
        })
    };
    let (cluster, domain) = (
        fields.optional("cluster", default.cluster, name),
        fields.optional("domain", default.domain, name),
    );
    let timeout =
        fields.optional("timeout", default.timeout, |node| duration::span(node, MAX_TIMEOUT));
    let speaks_rls =
        fields.optional("protocol", false, |node| node.choice(&[("levee", false), ("rls", true)]));
    Some(Central {
        cluster: cluster?,
        timeout: timeout?,
        speaks_rls: speaks_rls?,
        domain: domain?,
        is_written: true,
    })
}
