//! Turns the bytes that a client sent into text.

use alloc::borrow::Cow;

use super::Unreadable;
use crate::prelude::*;
use crate::request::unquoted;

/// The labels under which ASCII means itself, and other bytes are UTF-8 or Latin-1. Java's HTTP
/// clients label their forms ISO-8859-1 by default, and `file --mime` labels uploads `binary`.
const CHARSETS: [&str; 8] =
    ["utf-8", "utf8", "us-ascii", "ascii", "iso-8859-1", "latin1", "windows-1252", "binary"];

pub(super) fn check_charset(label: &[u8]) -> Result<(), Unreadable> {
    let label = unquoted(label.trim_ascii());
    if label.is_empty() || is_one_of(label, &CHARSETS) { Ok(()) } else { Err(Unreadable::Charset) }
}

/// Reads UTF-8, and any byte that is not UTF-8 as Latin-1. A browser sends a form in its page's
/// charset with no label, and this way `%E9` and `%C3%A9` are the same letter.
pub(super) fn decoded(bytes: Cow<'_, [u8]>) -> Cow<'_, str> {
    if let Cow::Borrowed(bytes) = bytes
        && let Ok(text) = str::from_utf8(bytes)
    {
        return Cow::Borrowed(text);
    }
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|&byte| char::from(byte)));
    }
    Cow::Owned(text)
}

pub(super) fn without_byte_order_mark(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

/// Letter case is ignored.
pub(super) fn is_one_of(word: &[u8], words: &[&str]) -> bool {
    words.iter().any(|known| word.eq_ignore_ascii_case(known.as_bytes()))
}

/// Letter case is ignored.
pub(super) fn starts_with(text: &[u8], start: &str) -> bool {
    text.get(..start.len()).is_some_and(|head| head.eq_ignore_ascii_case(start.as_bytes()))
}

/// Letter case is ignored.
pub(super) fn mentions(text: &[u8], word: &str) -> bool {
    text.windows(word.len()).any(|window| window.eq_ignore_ascii_case(word.as_bytes()))
}
