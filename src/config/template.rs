//! Parses `response`. The file's sets the body of a refusal and the style of the rate-limit headers,
//! and a policy's sets the body of its own refusals.

use super::duration;
use super::fault::{quoted, suggestion};
use super::json::{Node, Object};
use crate::prelude::*;
use crate::time::Millis;

pub const RESPONSE_FIELDS: &[&str] = &["headers", "body", "content_type", "max_retry_after"];
pub const POLICY_RESPONSE_FIELDS: &[&str] = &["body", "content_type"];
const MAX_BODY_BYTES: usize = 64 << 10;
const DEFAULT_BODY: &str = r#"{"error": "rate_limited", "retry_after": {retry_after}}"#;
const PLACEHOLDERS: &[&str] = &["retry_after", "limit", "policy"];
/// A denial has no limit, and no time at which to retry.
const DENIAL_PLACEHOLDERS: &[&str] = &["policy"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeaderStyle {
    XRateLimit,
    RateLimit,
    /// The headers of draft-ietf-httpapi-ratelimit-headers-11.
    Draft11,
}

impl HeaderStyle {
    pub const NAMES: [(&str, HeaderStyle); 3] = [
        ("x-ratelimit", HeaderStyle::XRateLimit),
        ("ratelimit", HeaderStyle::RateLimit),
        ("draft-11", HeaderStyle::Draft11),
    ];
}

/// The policy file's `response`.
#[derive(Clone, Debug)]
pub struct Template {
    pub styles: Vec<HeaderStyle>,
    pub body: Body,
    /// A refusal with a longer wait than this has no `Retry-After`.
    pub max_retry_after: Option<Millis>,
}

/// The body of a refusal, with its placeholders.
#[derive(Clone, Debug)]
pub struct Body {
    pub text: String,
    pub content_type: String,
}

pub(crate) const JSON: &str = "application/json";

impl Default for Template {
    fn default() -> Template {
        Template {
            styles: vec![HeaderStyle::XRateLimit],
            body: Body { text: DEFAULT_BODY.into(), content_type: JSON.into() },
            max_retry_after: None,
        }
    }
}

/// Reads the file's `response`.
pub fn read(node: Node) -> Option<Template> {
    let fields = node.object(RESPONSE_FIELDS)?;
    let styles = fields.optional("headers", Template::default().styles, |list| {
        let listed =
            list.list(HeaderStyle::NAMES.len(), |node| node.choice(&HeaderStyle::NAMES))?;
        let styles = HeaderStyle::NAMES.into_iter().map(|(_, style)| style);
        Some(styles.filter(|style| listed.contains(style)).collect())
    });
    let text = fields.optional("body", DEFAULT_BODY.into(), |node| body_text(node, PLACEHOLDERS));
    let body = with_content_type(text, &fields);
    let max_retry_after =
        fields.optional("max_retry_after", None, |node| max_retry_after(node).map(Some));
    Some(Template { styles: styles?, body: body?, max_retry_after: max_retry_after? })
}

/// Reads a policy's `response`.
pub fn read_for_policy(node: Node, is_denial: bool) -> Option<Body> {
    let fields = node.object(POLICY_RESPONSE_FIELDS)?;
    let placeholders = if is_denial { DENIAL_PLACEHOLDERS } else { PLACEHOLDERS };
    let text = fields.require("body").and_then(|node| body_text(node, placeholders));
    with_content_type(text, &fields)
}

fn with_content_type(text: Option<String>, fields: &Object) -> Option<Body> {
    let written = fields.optional("content_type", None, |node| node.parsed(media_type).map(Some));
    let text = text?;
    Some(Body { content_type: written?.unwrap_or(guess_media_type(&text)).into(), text })
}

fn media_type(text: &str) -> Result<&str, &'static str> {
    if text.contains('/') && text.len() <= 256 && text.bytes().all(|b| (b' '..=b'~').contains(&b)) {
        Ok(text.trim())
    } else {
        Err("is not a media type such as \"text/html; charset=utf-8\"")
    }
}

fn guess_media_type(body: &str) -> &'static str {
    match body.trim_start().as_bytes() {
        [b'{', rest @ ..] if rest.trim_ascii_start().starts_with(b"\"") => JSON,
        [b'<', ..] => "text/html; charset=utf-8",
        _ => "text/plain; charset=utf-8",
    }
}

fn max_retry_after(node: Node) -> Option<Millis> {
    let longest = duration::span(node, duration::MAX_WINDOW)?;
    if longest < Millis::SECOND {
        return node.fault("must be at least 1s, since Retry-After is in whole seconds");
    }
    Some(longest)
}

fn body_text(node: Node, placeholders: &[&str]) -> Option<String> {
    let body = node.text()?;
    if body.len() > MAX_BODY_BYTES {
        return node
            .fault(format_args!("is longer than the limit of {} KiB", MAX_BODY_BYTES >> 10));
    }
    let is_word = |name: &&str| {
        !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphabetic() || b"_-".contains(&b))
    };
    let names = body.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    match names.filter(is_word).find(|name| !placeholders.contains(name)) {
        Some(name) => node.fault(format_args!(
            "has the unknown placeholder {}; {}",
            quoted(name),
            suggestion(name, placeholders)
        )),
        None => Some(body.into()),
    }
}

impl Body {
    pub fn filled_in(&self, retry_after: &str, limit: &str, policy: &str) -> String {
        let values = [("retry_after}", retry_after), ("limit}", limit), ("policy}", policy)];
        let (mut pieces, mut body) = (self.text.split('{'), String::with_capacity(self.text.len()));
        body.extend(pieces.next());
        for piece in pieces {
            let filled =
                values.iter().find_map(|(name, value)| Some([*value, piece.strip_prefix(name)?]));
            body.extend(filled.unwrap_or(["{", piece]));
        }
        body
    }
}
