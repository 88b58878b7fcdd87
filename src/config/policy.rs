//! One entry of `policies`.

use alloc::collections::BTreeSet;

use super::fault::quoted;
use super::json::{Node, Object};
use super::matching::{self, MAX_ENTRIES};
use super::{key, rule};
use crate::key::{Key, Part};
use crate::policy::{Share, stable_hash};
use crate::prelude::*;
use crate::route::Pattern;
use crate::{Policy, Rule, Span, Window};

pub const MAX_POLICIES: usize = 2_000;
const MAX_NAME_BYTES: usize = 64;

pub const POLICY_FIELDS: &[&str] = &[
    "name",
    "route",
    "except_route",
    "methods",
    "hosts",
    "key",
    "ipv4_prefix",
    "ipv6_prefix",
    "algorithm",
    "limit",
    "window",
    "burst",
    "cost",
    "mode",
    "enforce_percent",
    "advertise",
];

pub fn policies(list: Node) -> Option<Vec<Policy>> {
    let mut names = BTreeSet::new();
    list.list(MAX_POLICIES, |node| {
        policy(&node.called("this policy").object(POLICY_FIELDS)?, &mut names)
    })
}

/// Whether `mode` says `shadow`.
pub fn is_shadow(fields: &Object) -> Option<bool> {
    fields.optional("mode", false, |node| node.choice(&[("enforce", false), ("shadow", true)]))
}

fn policy(fields: &Object, names: &mut BTreeSet<String>) -> Option<Policy> {
    let routes = matching::routes(fields);
    let known_routes = routes.as_deref().unwrap_or_default();
    let except_routes = matching::except_routes(fields, known_routes);
    let methods = fields
        .optional("methods", vec![], |list| list.nonempty_list(MAX_ENTRIES, matching::method));
    let hosts =
        fields.optional("hosts", vec![], |list| list.nonempty_list(MAX_ENTRIES, matching::host));
    let key = key::key(fields);
    let numbers = rule::read(fields);
    let cost = matching::cost(fields, known_routes, numbers.and_then(|(rule, _)| rule));
    let enforced = enforced(fields, key.as_ref());
    let advertise = fields.optional("advertise", false, Node::boolean);
    let name = match fields.get("name") {
        Some(node) => node.parsed(written_name),
        None => derived_name(fields, routes.as_deref()?, numbers?.1),
    }?;
    if !names.insert(name.to_ascii_lowercase()) {
        fields.get("name").unwrap_or(fields.node).called("the name").reject(format_args!(
            "{} is taken by an earlier policy; give each its own \"name\"",
            quoted(&name)
        ));
    }
    let (key, rule) = (key?, numbers?.0);
    Some(Policy {
        identity: rule.map_or(0, |rule| identity(&name, &key, &rule)),
        name,
        routes: routes?,
        except_routes: except_routes?,
        methods: methods?,
        hosts: hosts?,
        key,
        rule,
        cost: cost?,
        enforced: enforced?,
        advertise: advertise?,
    })
}

fn enforced(fields: &Object, key: Option<&Key>) -> Option<Share> {
    let share = fields.optional("enforce_percent", Share::ALL, |node| match node.number()? {
        percent if !(0.0..=100.0).contains(&percent) => node.fault("must be from 0 to 100"),
        percent => Some(Share((percent * 100.0 + 0.5) as u16)),
    });
    let is_global = key.is_some_and(|key| key.parts == [Part::Global]);
    if is_global && share.is_some_and(|share| share != Share::ALL && share != Share::NONE) {
        fields.useless("enforce_percent", "it picks among keys, and \"global\" is one key");
    }
    if is_shadow(fields)? { Some(Share::NONE) } else { share }
}

/// Names go into metrics, headers and logs as they are, so they hold nothing that needs escaping.
pub fn written_name(text: &str) -> Result<String, String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    if (1..=MAX_NAME_BYTES).contains(&text.len()) && text.bytes().all(is_allowed) {
        Ok(text.into())
    } else {
        Err(format!("must be 1 to {MAX_NAME_BYTES} letters, digits, \"_\", \"-\" or \".\""))
    }
}

fn derived_name(fields: &Object, routes: &[Pattern], window: Option<Window>) -> Option<String> {
    if window.is_some_and(|window| window.length() >= Span::DAY) {
        return fields.node.fault(
            "needs a \"name\", because its window is a day or longer and usage is kept by name",
        );
    }
    let mut slugs: Vec<String> = routes.iter().map(|route| slug(&route.text)).collect();
    slugs.sort();
    let mut name = if slugs.is_empty() { "all".into() } else { slugs.join("-") };
    if name.len() > MAX_NAME_BYTES - 20 {
        let hash = stable_hash(&[name.as_bytes()]) as u32;
        name.truncate(MAX_NAME_BYTES - 29);
        name = format!("{name}-{hash:08x}");
    }
    Some(window.map_or_else(|| format!("{name}-unlimited"), |window| format!("{name}-{window}")))
}

fn slug(route: &str) -> String {
    let route = route.to_ascii_lowercase().replace('*', "/any/");
    let words = route
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '-')
        .filter(|word| !word.is_empty());
    Some(words.collect::<Vec<_>>().join("_"))
        .filter(|slug| !slug.is_empty())
        .unwrap_or("root".into())
}

fn identity(name: &str, key: &Key, rule: &Rule) -> u64 {
    let parts: Vec<String> = key.parts.iter().map(Part::to_string).collect();
    stable_hash(&[
        name.as_bytes(),
        parts.join("\n").as_bytes(),
        &[key.prefixes.ipv4, key.prefixes.ipv6],
        rule.algorithm.name().as_bytes(),
        rule.window.to_string().as_bytes(),
    ])
}
