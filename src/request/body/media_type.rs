//! What a `Content-Type` tells an origin to do with a body.

use super::Unreadable;
use super::text::{check_charset, is_one_of, mentions, starts_with};
use crate::request::{split_at_byte, unquoted};

/// RFC 2046 allows 70 bytes, and Django 201.
const MAX_BOUNDARY: usize = 201;

/// Every format that the headers name. When there are several, origins differ in which they take,
/// so the body is read as each.
#[derive(Default)]
pub(super) struct Formats<'a> {
    pub json: bool,
    pub json_lines: bool,
    pub form: bool,
    pub multipart: bool,
    pub graphql: bool,
    pub boundary: Option<&'a [u8]>,
}

impl<'a> Formats<'a> {
    pub fn of(content_types: &[&'a [u8]]) -> Result<Self, Unreadable> {
        // Rack reads a body that has no type as a form.
        let mut formats = Formats { form: content_types.is_empty(), ..Formats::default() };
        let mut is_boundary_unclear = false;
        for header in content_types {
            // A proxy joins repeated headers with commas. Quotes protect no separator here,
            // because they protect none in Rack.
            for (index, piece) in header.split(|byte| b";,".contains(byte)).enumerate() {
                let piece = piece.trim_ascii();
                let (name, value) = split_at_byte(piece, b'=');
                if index == 0 || name.contains(&b'/') {
                    formats.add(piece);
                } else if starts_with(name, "charset") {
                    check_charset(value)?;
                }
                if mentions(piece, "boundary") {
                    let boundary = plain_boundary(name, value);
                    is_boundary_unclear |= boundary.is_none()
                        || formats.boundary.is_some_and(|earlier| Some(earlier) != boundary);
                    formats.boundary = boundary;
                }
            }
        }
        if formats.multipart && is_boundary_unclear {
            return Err(Unreadable::MalformedMultipart);
        }
        // Rack falls back to a form when it finds no boundary.
        formats.form |= formats.multipart && formats.boundary.is_none();
        Ok(formats)
    }

    fn add(&mut self, media_type: &[u8]) {
        // PHP ends the type at a space.
        let media_type = split_at_byte(media_type, b' ').0;
        let subtype = media_type.rsplit(|byte| b"/+".contains(byte)).next().unwrap_or_default();
        self.json |= is_one_of(subtype, &["json", "x-json", "jsonrequest"]);
        self.json_lines |= is_one_of(subtype, &["x-ndjson", "ndjson", "jsonl", "x-jsonlines"]);
        self.form |=
            media_type.is_empty() || starts_with(media_type, "application/x-www-form-urlencoded");
        self.multipart |= starts_with(media_type, "multipart/");
        self.graphql |= media_type.eq_ignore_ascii_case(b"application/graphql");
    }
}

/// The boundary that a parameter gives, if every origin finds the same one in it.
fn plain_boundary<'a>(name: &[u8], value: &'a [u8]) -> Option<&'a [u8]> {
    let boundary = unquoted(value);
    let is_quoted = boundary.len() < value.len();
    let is_allowed = |byte: &u8| match byte {
        b'"' | b'\\' => false,
        b' ' => is_quoted,
        _ => byte.is_ascii_graphic(),
    };
    // PHP looks for the word in lower case first, and Rack for the last `boundary=`, so either
    // could find it inside the value.
    let hides_another =
        mentions(boundary, "boundary=") || (name != b"boundary" && boundary.contains(&b'='));
    let is_plain = name.eq_ignore_ascii_case(b"boundary")
        && (1..=MAX_BOUNDARY).contains(&boundary.len())
        && boundary.trim_ascii() == boundary
        && boundary.iter().all(is_allowed)
        && !hides_another;
    is_plain.then_some(boundary)
}

/// Refuses any real coding. Some Java clients put their charset in this header, which is harmless.
pub(super) fn check_uncompressed(content_encodings: &[&[u8]]) -> Result<(), Unreadable> {
    let mut codings =
        content_encodings.iter().flat_map(|header| header.split(|&byte| byte == b','));
    if codings.all(|coding| is_one_of(coding.trim_ascii(), &["", "identity", "utf-8", "utf8"])) {
        Ok(())
    } else {
        Err(Unreadable::Compressed)
    }
}
