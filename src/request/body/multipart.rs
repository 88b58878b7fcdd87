//! Reads a multipart body.
//!
//! Origins agree only on the plainest multipart. Django ends a part wherever the boundary appears,
//! PHP takes a bare line feed for a line's end, and Rack finds a part's name even inside another
//! parameter's quotes. A general parser picks one reading, while this one has to notice that there
//! are several.

use alloc::borrow::Cow;

use memchr::memmem;
use percent_encoding::percent_decode;

use super::Unreadable::{self, MalformedMultipart};
use super::media_type::Formats;
use super::search::{FormField, Place, Search, Value};
use super::text::{check_charset, decoded, is_one_of, mentions, starts_with};
use crate::prelude::*;
use crate::request::split_at_byte;

/// Rack's default, which is the highest among the common origins.
const MAX_PARTS: usize = 4_096;

/// The most bytes of headers in one part.
const MAX_HEAD: usize = 8_192;

/// Whether the body holds any delimiter.
pub(super) fn has_parts(body: &[u8], boundary: &[u8]) -> bool {
    memmem::find(body, &[b"--", boundary].concat()).is_some()
}

pub(super) fn read<'a>(
    body: &'a [u8],
    boundary: &[u8],
    search: &mut Search<'_, 'a>,
) -> Result<(), Unreadable> {
    let delimiter = [b"--", boundary].concat();
    let finder = memmem::Finder::new(&delimiter);
    let split = |text: &'a [u8]| {
        let (before, rest) = text.split_at_checked(finder.find(text)?)?;
        Some((before, rest.get(delimiter.len()..)?))
    };

    let (preamble, mut rest) = split(body).ok_or(MalformedMultipart)?;
    if !(preamble.is_empty() || preamble.ends_with(b"\r\n")) || could_be_a_part(preamble) {
        return Err(MalformedMultipart);
    }
    for _ in 0..=MAX_PARTS {
        if let Some(epilogue) = rest.strip_prefix(b"--") {
            if split(epilogue).is_some() || could_be_a_part(epilogue) {
                return Err(MalformedMultipart);
            }
            return Ok(());
        }
        let (part, after) = split(rest).ok_or(MalformedMultipart)?;
        Part::parse(part).ok_or(MalformedMultipart)?.add_to(search)?;
        rest = after;
    }
    Err(Unreadable::TooManyFields)
}

/// Django reads the text before the first delimiter and after the last as parts too.
fn could_be_a_part(text: &[u8]) -> bool {
    mentions(text, "content-disposition")
}

struct Part<'a> {
    /// Each header's name and value.
    headers: Vec<(&'a [u8], &'a [u8])>,
    content: &'a [u8],
}

impl<'a> Part<'a> {
    /// `text` is all that lies between two delimiters.
    fn parse(text: &'a [u8]) -> Option<Self> {
        let mut rest = text.strip_prefix(b"\r\n")?;
        let mut headers = Vec::new();
        while !rest.starts_with(b"\r\n") {
            let end = rest.iter().position(|byte| matches!(byte, b'\r' | b'\n' | 0))?;
            let (line, after) = rest.split_at_checked(end)?;
            let (name, value) = split_at_byte(line, b':');
            // This refuses a folded line too, which begins with a space.
            let is_header = name.len() < line.len() && name.iter().all(u8::is_ascii_graphic);
            rest = after.strip_prefix(b"\r\n")?;
            if !is_header || text.len() - rest.len() > MAX_HEAD {
                return None;
            }
            headers.push((name, value.trim_ascii()));
        }
        // An empty part may have one line break for both its head's end and its own.
        let content = match rest.get(2..)? {
            b"" => b"",
            content => content.strip_suffix(b"\r\n")?,
        };
        Some(Part { headers, content })
    }

    fn header(&self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        let named = |header: &&(&[u8], &[u8])| header.0.eq_ignore_ascii_case(name.as_bytes());
        self.headers.iter().filter(named).map(|header| header.1)
    }

    fn add_to(&self, search: &mut Search<'_, 'a>) -> Result<(), Unreadable> {
        let mut names = Vec::new();
        let mut is_file = false;
        for (_, value) in &self.headers {
            for (parameter, rest) in name_parameters(value) {
                if parameter.eq_ignore_ascii_case(b"name") {
                    names.push(name_at(rest)?);
                }
                is_file |= parameter.eq_ignore_ascii_case(b"filename");
            }
        }
        if names.is_empty() {
            // Rack then names the part by this header.
            names.extend(self.header("content-id").map(|id| decoded(id.into())));
        }
        if !is_file {
            // Rack decodes the name by the part's charset as well, so any field could be wanted.
            is_file = Formats::of(&self.header("content-type").collect::<Vec<_>>())?.multipart;
        }
        for name in &names {
            if name == "_charset_" {
                // RFC 7578 lets this field set the charset of the others.
                check_charset(self.content)?;
            }
            let field = FormField { key: name, place: Place::Multipart, is_plain: false };
            search.add_form_field(field, &|| match (is_file, names.len()) {
                (true, _) => Ok(Value::Other),
                (false, 1) => self.text(),
                (false, _) => Err(MalformedMultipart),
            })?;
        }
        Ok(())
    }

    /// Django decodes base64 and Go quoted-printable, while PHP and Rack decode neither.
    fn text(&self) -> Result<Value<'a>, Unreadable> {
        let mut encodings = self.header("content-transfer-encoding");
        if !encodings.all(|encoding| is_one_of(encoding, &["7bit", "8bit", "binary"])) {
            return Err(Unreadable::TransferEncoding);
        }
        Ok(Value::Text(decoded(self.content.into())))
    }
}

/// Each word that ends in `name` and comes before `=` or `*`, inside quotes or not, with the rest
/// of the header from that sign on.
fn name_parameters(header: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    memchr::memchr2_iter(b'=', b'*', header).filter_map(|sign| {
        let (before, rest) = header.split_at_checked(sign)?;
        let word = before.trim_ascii_end().rsplit(|byte| !byte.is_ascii_alphanumeric()).next()?;
        starts_with(word.last_chunk::<4>()?, "name").then_some((word, rest))
    })
}

/// The name that follows the `=` at the start of `rest`, without any quotes or escapes.
fn name_at(rest: &[u8]) -> Result<Cow<'static, str>, Unreadable> {
    // Some origins decode `name*=UTF-8''user`, which RFC 7578 forbids.
    let value = rest.strip_prefix(b"=").ok_or(MalformedMultipart)?.trim_ascii_start();
    let (quote, value) = match value {
        // PHP takes single quotes too.
        [quote @ (b'"' | b'\''), quoted @ ..] => (Some(*quote), quoted),
        _ => (None, value),
    };
    let is_inside = |byte: &u8| match quote {
        Some(quote) => *byte != quote,
        None => !b" \t;,:=\"/?@(){}<>".contains(byte),
    };
    let name: Vec<u8> =
        value.iter().copied().take_while(is_inside).filter(|&byte| byte != b'\\').collect();
    // Java's FileUpload decodes a mail header's `=?UTF-8?B?dXNlcg==?=`.
    if value.starts_with(b"=?") || mentions(&name, "=?") {
        return Err(MalformedMultipart);
    }
    Ok(decoded(percent_decode(&name).collect()))
}
