//! Parses the fields that say what a policy counts by: `key`, the address prefixes, `ignore_case`
//! and `api_key`.

use super::fault::{quoted, suggestion};
use super::json::{Node, Object};
use super::{distinct, fair_queue};
use crate::prelude::*;
use crate::request::address::Prefixes;
use crate::request::authorization;
use crate::request::body::FieldName;
use crate::request::key::{ApiKeySource, Key, Part};
use crate::request::route::{PathReader, Pattern};
use crate::sort::sort;

const MAX_PARTS: usize = 8;
const MAX_API_KEY_SOURCES: usize = 8;
const KINDS: [&str; 13] = [
    "ip",
    "account",
    "api_key",
    "header:NAME",
    "query:NAME",
    "cookie:NAME",
    "claim:NAME",
    "path",
    "path:NAME",
    "body:NAME",
    "client_cert",
    "connection",
    "global",
];

/// `routes` is `None` if they have a fault of their own.
pub fn key(policy: &Object, routes: Option<&[Pattern]>) -> Option<Key> {
    let default = if fair_queue::is_adaptive(policy) {
        Part::Global
    } else if policy.get("tier").is_some() {
        Part::Account
    } else {
        Part::Ip
    };
    let parts = policy.optional("key", vec![default], |list| parts(list, routes));
    let default = Prefixes::default();
    let length = |field, default: u8, max| {
        if parts.as_deref() == Some(&[Part::Global]) {
            policy.useless(field, "the key \"global\" uses no address");
        }
        policy.optional(field, default, |node| node.integer(0..=max).map(|bits| bits as u8))
    };
    let (ipv4, ipv6) =
        (length("ipv4_prefix", default.ipv4, 32), length("ipv6_prefix", default.ipv6, 128));
    let ignores_case = ignores_case(policy, parts.as_deref());
    let parts = parts?;
    let path_reader = path_reader(&parts, routes);
    let prefixes = Prefixes { ipv4: ipv4?, ipv6: ipv6? };
    let ignores_case = ignores_case?;
    let keeps_case_in_body = !ignores_case && policy.get("ignore_case").is_some();
    Some(Key { parts, prefixes, ignores_case, keeps_case_in_body, path_reader })
}

/// Reads parts that a policy uses beside its key, as in `fair_by`.
pub fn further_key(policy: &Object, list: Node, routes: Option<&[Pattern]>) -> Option<Key> {
    let parts = parts(list, routes)?;
    if parts.iter().any(|part| matches!(part, Part::Global | Part::Connection)) {
        return list.fault(
            "must name something in which requests differ, such as \"ip\" or \"header:x-user\"",
        );
    }
    Some(with_parts(policy, parts, routes))
}

/// The policy's `ignore_case` holds for them too. Its prefixes do not, so that a key can be a network
/// whose addresses are told apart.
pub fn with_parts(policy: &Object, parts: Vec<Part>, routes: Option<&[Pattern]>) -> Key {
    let ignores_case = policy.get("ignore_case").and_then(Node::as_boolean);
    Key {
        path_reader: path_reader(&parts, routes),
        parts,
        prefixes: Prefixes::default(),
        ignores_case: ignores_case == Some(true),
        keeps_case_in_body: ignores_case == Some(false),
    }
}

fn parts(list: Node, routes: Option<&[Pattern]>) -> Option<Vec<Part>> {
    let mut parts = list.nonempty_list(MAX_PARTS, |node| {
        node.parsed(|text| {
            let part = part(text)?;
            check_routes(&part, routes).map(|()| part)
        })
    })?;
    sort(&mut parts);
    parts.dedup();
    if parts.len() > 1 && parts.contains(&Part::Global) {
        return list
            .fault("cannot join \"global\", which is one counter for everybody, with other parts");
    }
    Some(parts)
}

fn path_reader(parts: &[Part], routes: Option<&[Pattern]>) -> PathReader {
    if parts.iter().any(Part::is_in_path) {
        PathReader::new(routes.unwrap_or_default())
    } else {
        PathReader::default()
    }
}

fn ignores_case(policy: &Object, parts: Option<&[Part]>) -> Option<bool> {
    let has_further_key = distinct::written(policy).or(policy.get("fair_by")).is_some();
    if let Some(parts) = parts.filter(|_| !has_further_key) {
        let looks_up_keys = policy.get("tier").is_some() || parts.contains(&Part::Account);
        let is_free_text = |part: &Part| match part {
            Part::Ip | Part::Account | Part::Global | Part::Connection => false,
            Part::ApiKey => !looks_up_keys,
            _ => true,
        };
        if !parts.iter().any(is_free_text) {
            policy.useless("ignore_case", "no part of the key is text that a client can respell");
        }
    }
    policy.optional("ignore_case", false, Node::boolean)
}

/// Checks that each of a policy's routes has the segment that a part names.
pub fn check_routes(part: &Part, routes: Option<&[Pattern]>) -> Result<(), String> {
    let (Part::PathSegment(name), Some(routes)) = (part, routes) else { return Ok(()) };
    let placeholder = quoted(&format!("{{{name}}}")).to_string();
    if routes.is_empty() {
        return Err(format!("needs a \"route\" with the segment {placeholder}"));
    }
    match routes.iter().find(|route| route.positions_of(name).count() != 1) {
        Some(route) => Err(format!(
            "needs the segment {placeholder} exactly once in the route {}",
            quoted(&route.text)
        )),
        None => Ok(()),
    }
}

pub fn part(text: &str) -> Result<Part, String> {
    let (kind, name) =
        text.split_once(':').map_or((text, None), |(kind, name)| (kind, Some(name.trim())));
    match (kind.trim().to_ascii_lowercase().replace('-', "_").as_str(), name) {
        ("ip", None) => Ok(Part::Ip),
        ("account", None) => Ok(Part::Account),
        ("api_key", None) => Ok(Part::ApiKey),
        ("client_cert", None) => Ok(Part::ClientCert),
        ("connection", None) => Ok(Part::Connection),
        ("global", None) => Ok(Part::Global),
        ("path", None) => Ok(Part::Path),
        ("path", Some("")) => Err("needs a name after its colon, such as \"path:id\"".into()),
        ("body", None) => Err("needs a field after a colon, such as \"body:email\"".into()),
        ("header" | "query" | "cookie" | "claim", None | Some("")) => {
            Err("needs a name after a colon, such as \"header:x-user\"".into())
        }
        ("header", Some(name)) => Ok(Part::Header(header_name(name)?)),
        (_, Some(name)) if name.contains(char::is_control) => Err("has a control character".into()),
        ("query", Some(name)) => Ok(Part::Query(name.into())),
        ("cookie", Some(name)) => Ok(Part::Cookie(name.into())),
        ("claim", Some(name)) => Ok(Part::Claim(name.into())),
        ("path", Some(name)) => Ok(Part::PathSegment(name.trim_matches(['{', '}']).into())),
        ("body", Some(name)) => Ok(Part::Body(FieldName::parse(name)?)),
        (kind, _) => Err(format!("is unknown; {}", suggestion(kind, &KINDS))),
    }
}

/// Validates a header's name, and returns it as the proxy spells it: in lower case, with `:authority`
/// for `host`.
pub fn header_name(text: &str) -> Result<String, String> {
    let name = text.trim().to_ascii_lowercase();
    let is_token = |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
    match name.as_str() {
        "host" => Ok(":authority".into()),
        ":authority" | ":method" | ":path" | ":scheme" => Ok(name),
        _ if !name.is_empty() && name.bytes().all(is_token) => Ok(name),
        _ => Err("does not name an HTTP header".into()),
    }
}

pub fn api_key_sources(list: Node) -> Option<Vec<ApiKeySource>> {
    let sources = list.nonempty_list(MAX_API_KEY_SOURCES, api_key_source)?;
    let has_scheme =
        sources.contains(&ApiKeySource::Bearer) || sources.contains(&ApiKeySource::Basic);
    if has_scheme && sources.contains(&ApiKeySource::Header(authorization::HEADER.into())) {
        return list.fault(
            "cannot join \"header:authorization\" with \"bearer\" or \"basic\", as one header \
             would then hold two different keys",
        );
    }
    Some(sources)
}

fn api_key_source(node: Node) -> Option<ApiKeySource> {
    node.parsed(|text| match part(text) {
        _ if text.trim().eq_ignore_ascii_case("bearer") => Ok(ApiKeySource::Bearer),
        _ if text.trim().eq_ignore_ascii_case("basic") => Ok(ApiKeySource::Basic),
        Ok(Part::Header(name)) => Ok(ApiKeySource::Header(name)),
        Ok(Part::Query(name)) => Ok(ApiKeySource::Query(name)),
        _ => Err("must be \"header:NAME\", \"query:NAME\", \"bearer\" or \"basic\""),
    })
}
