//! One spelling for the values that an origin takes for the same name, whatever their letter case.

use crate::prelude::*;

const COMBINING_DOT_ABOVE: char = '\u{307}';
const BYTE_ORDER_MARK: char = '\u{feff}';

/// Trims a value and folds its letter case. Bytes that are not UTF-8 stay as they are.
pub fn trimmed_and_folded(value: &[u8]) -> Vec<u8> {
    let trimmed = str::from_utf8(value)
        .map_or(value.trim_ascii(), |text| text.trim_matches(is_blank).as_bytes());
    let mut folded = Vec::with_capacity(trimmed.len());
    push_folded(trimmed, &mut folded);
    folded
}

/// Appends `text` with its letter case folded.
pub fn push_folded(text: &[u8], folded: &mut Vec<u8>) {
    if text.is_ascii() {
        return folded.extend(text.iter().map(u8::to_ascii_lowercase));
    }
    for chunk in text.utf8_chunks() {
        // Some origins compare in upper case, where `ß` equals `ss` and both Greek sigmas are one.
        let upper = chunk.valid().chars().flat_map(char::to_lowercase).flat_map(char::to_uppercase);
        for letter in upper.flat_map(char::to_lowercase) {
            // The lower case of `İ` is `i` in Go and MySQL, and has a further dot elsewhere.
            if letter != COMBINING_DOT_ABOVE || folded.last() != Some(&b'i') {
                folded.extend(letter.encode_utf8(&mut [0; 4]).bytes());
            }
        }
        folded.extend(chunk.invalid());
    }
}

/// Java and PHP also trim control characters, and JavaScript a byte-order mark.
fn is_blank(character: char) -> bool {
    character.is_whitespace() || character.is_control() || character == BYTE_ORDER_MARK
}
