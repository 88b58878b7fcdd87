//! Decides in which formats an origin may read a request, and searches it in each.

use super::json::{Json, Kind, opens_as_json, opens_as_wide_json};
use super::media_type::{Formats, check_uncompressed};
use super::search::{Place, Search};
use super::text::without_byte_order_mark;
use super::{FieldName, Unreadable, form, multipart};

/// Rails gives a body that is a JSON array this name, so a client may also send a batch under it.
pub(super) const ARRAY_IN_RAILS: FieldName = FieldName::fixed("_json");

/// The parts of a request that can carry fields.
///
/// The body is read as JSON if its type says so, or if it begins like JSON under any type. It is
/// read as a form if its type says so or it has none, and as multipart under any `multipart/` type.
/// A body can be in several formats at once, and then they have to agree.
///
/// A form or a query may have 50,000 fields, and a multipart body 4,096 parts with 8 KB of headers
/// each. JSON may nest to any depth.
#[derive(Clone, Copy, Default)]
pub struct Content<'a> {
    /// Every `Content-Type` header.
    pub content_types: &'a [&'a [u8]],
    /// Every `Content-Encoding` header.
    pub content_encodings: &'a [&'a [u8]],
    /// The URL's query as it was sent, without the `?`.
    pub query: &'a [u8],
    /// The whole body.
    pub body: &'a [u8],
}

/// What a body is, apart from its fields.
pub(super) enum Body<'a> {
    /// It is empty, or has been searched for fields.
    Fields,
    /// It is a JSON array, which is checked for errors only if its type says JSON.
    Array(Json<'a>),
    /// It may be meant as plain text.
    Text(&'a [u8]),
}

impl<'a> Content<'a> {
    pub(super) fn search(&self, search: &mut Search<'_, 'a>) -> Result<Body<'a>, Unreadable> {
        if self.query.is_empty() && self.body.is_empty() {
            return Ok(Body::Fields);
        }
        form::read(self.query, Place::Query, search)?;
        let formats = match Formats::of(self.content_types) {
            // With no body, only the charset matters, by which Django decodes the query.
            Err(Unreadable::MalformedMultipart) if self.body.is_empty() => Formats::default(),
            formats => formats?,
        };
        let text = without_byte_order_mark(self.body);
        if text.trim_ascii().is_empty() {
            return Ok(Body::Fields);
        }
        check_uncompressed(self.content_encodings)?;
        if opens_as_wide_json(self.body) {
            return Err(Unreadable::Charset);
        }

        let is_json = formats.json || opens_as_json(text);
        let mut body = Body::Fields;
        if is_json {
            body = search_json(text, &formats, search)?;
        } else if formats.graphql || !(formats.form || formats.multipart) {
            body = Body::Text(text);
        }
        if formats.form {
            form::read(text, Place::Form, search)?;
        }
        if formats.multipart {
            match formats.boundary {
                Some(boundary) if !is_json || multipart::has_parts(self.body, boundary) => {
                    multipart::read(self.body, boundary, search)?;
                }
                None if !is_json => return Err(Unreadable::MalformedMultipart),
                _ => {}
            }
        }
        Ok(body)
    }
}

fn search_json<'a>(
    text: &'a [u8],
    formats: &Formats<'_>,
    search: &mut Search<'_, 'a>,
) -> Result<Body<'a>, Unreadable> {
    let is_lines = formats.json_lines && !formats.json;
    let mut body = Body::Fields;
    let mut add = |text: &'a [u8]| {
        let json = Json::new(text)?;
        match json.kind() {
            Kind::Object => return search.add_object(json, Place::Json),
            // An origin that expects one value reads the first.
            Kind::Array if matches!(body, Body::Fields) => body = Body::Array(json),
            _ => {}
        }
        if formats.json || is_lines { json.check() } else { Ok(()) }
    };
    if is_lines {
        let lines = text.split(|&byte| byte == b'\n');
        lines.filter(|line| !line.trim_ascii().is_empty()).try_for_each(add)?;
    } else {
        add(text)?;
    }
    Ok(body)
}
