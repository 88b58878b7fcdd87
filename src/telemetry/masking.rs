//! Makes a path or a user agent fit to show to an operator: short, and with no id or secret in it.
//!
//! Whatever is left out is replaced by [`MASK`], and nothing else changes that a condition would
//! notice. So the result, with a wildcard for each mask, matches the request that it came from.

use alloc::borrow::Cow;

use percent_encoding::percent_decode;

use crate::prelude::*;
use crate::request::route::path as paths;
use crate::wire::report::{MASK, MAX_NAME_BYTES};

/// A longer segment is a token, or the title of one article among many.
const LONGEST_SEGMENT: usize = 32;
/// No word of a path or a product's name is this long.
const TOKEN_LENGTH: usize = 20;

/// The cleaned path. `path` has no query, and `key` is the request's API key or empty.
pub fn path(path: &[u8], key: &[u8]) -> String {
    let mut cleaned = Vec::new();
    paths::clean(path, &mut cleaned);
    // Cleaning folds the letter case, which is all that gives some tokens away.
    let sent: Cow<[u8]> = percent_decode(path).into();
    let sent_segments = sent.split(|byte| b"/\\;".contains(byte));
    let mut tokens: Vec<Vec<u8>> = (sent_segments.filter(|segment| has_random_case(segment)))
        .map(<[u8]>::to_ascii_lowercase)
        .collect();
    tokens.sort_unstable();
    let key = key.to_ascii_lowercase();

    let mut name = Name::default();
    for segment in paths::segments(&cleaned).take(MAX_NAME_BYTES) {
        name.push(b"/");
        let is_token = tokens.binary_search_by(|token| token.as_slice().cmp(segment)).is_ok();
        if is_token || is_id(segment) || holds_key(segment, &key) {
            name.mask();
        } else {
            name.push(segment);
        }
    }
    if cleaned.is_empty() {
        name.push(b"/");
    }
    name.text
}

/// Versions and a crawler's contact address are what tell user agents apart, so only long tokens are masked.
pub fn user_agent(header: &[u8], key: &[u8]) -> String {
    let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
    let is_token = |word: &[u8]| {
        word.len() >= TOKEN_LENGTH && (word.iter().any(u8::is_ascii_digit) || has_random_case(word))
    };
    let mut name = Name::default();
    for word in header.trim_ascii().chunk_by(|a, b| is_in_word(a) == is_in_word(b)) {
        if name.is_full {
            break;
        }
        if is_token(word) || holds_key(word, key) {
            name.mask();
        } else {
            name.push(word);
        }
    }
    name.text
}

/// Whether a segment looks like a number, a hash, a token, a mail address or an encoded query. Names such as
/// `v2beta1` and `oauth2` do not.
fn is_id(segment: &[u8]) -> bool {
    let digits = segment.iter().filter(|byte| byte.is_ascii_digit()).count();
    let is_plain = |byte: &u8| !byte.is_ascii() || byte.is_ascii_alphanumeric();
    let mut words = segment.split(|byte| !byte.is_ascii_alphanumeric());
    digits == segment.len()
        || digits >= 3
        || (digits > 0 && segment.len() >= 8)
        || segment.len() > LONGEST_SEGMENT
        || segment.iter().any(|byte| !is_plain(byte) && !b"-_.".contains(byte))
        || words.any(|word| word.len() >= TOKEN_LENGTH)
}

/// Whether capitals and small letters mix more evenly than they do in `getUserById`.
fn has_random_case(text: &[u8]) -> bool {
    let capitals = text.iter().filter(|byte| byte.is_ascii_uppercase()).count();
    text.len() >= 8 && 3 * capitals >= text.len() && text.iter().any(u8::is_ascii_lowercase)
}

/// A key can hold separators, so a long enough piece of one counts too.
fn holds_key(text: &[u8], key: &[u8]) -> bool {
    const TELLING_LENGTH: usize = 6;
    let (short, long) = if text.len() < key.len() { (text, key) } else { (key, text) };
    let (short, long) = (start_of(short), start_of(long));
    text == key
        || (short.len() >= TELLING_LENGTH && long.windows(short.len()).any(|part| part == short))
}

/// No more than this can be shown, so a search need go no further, however long a client's text is.
fn start_of(text: &[u8]) -> &[u8] {
    text.get(..MAX_NAME_BYTES).unwrap_or(text)
}

/// Text of at most [`MAX_NAME_BYTES`], with masks in place of control characters, invalid UTF-8 and the excess.
#[derive(Default)]
struct Name {
    text: String,
    is_full: bool,
}

impl Name {
    fn push(&mut self, bytes: &[u8]) {
        for chunk in bytes.utf8_chunks() {
            for character in chunk.valid().chars() {
                self.is_full |= self.text.len() + character.len_utf8() >= MAX_NAME_BYTES;
                if self.is_full {
                    return self.mask();
                }
                if character.is_control() { self.mask() } else { self.text.push(character) }
            }
            if !chunk.invalid().is_empty() {
                self.mask();
            }
        }
    }

    fn mask(&mut self) {
        if !self.text.ends_with(MASK) {
            self.text.push(MASK);
        }
    }
}
