//! Reduces the many spellings of a path to one.

use alloc::borrow::Cow;

use percent_encoding::percent_decode;

use crate::prelude::*;

/// Writes `path` to `out` decoded once and in lower case, with dot segments resolved and without
/// `;params`, repeated slashes or a final slash. The root comes out empty.
///
/// A backslash counts as a slash, because some servers and URL parsers take it for one.
pub fn clean(path: &[u8], out: &mut Vec<u8>) {
    let decoded: Cow<[u8]> = percent_decode(path).into();
    join(split(&decoded), out);
}

/// Like [`clean`], but a slash that was encoded stays inside its segment.
pub fn clean_each_segment(path: &[u8], out: &mut Vec<u8>) {
    let decoded: Vec<Vec<u8>> = split(path).map(decode_segment).collect();
    join(decoded.iter().map(Vec::as_slice), out);
}

/// Like [`clean_each_segment`], but only slashes separate segments, and dot segments stay.
pub fn clean_in_place(path: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    for segment in segments(path).filter(|segment| !segment.is_empty()) {
        out.push(b'/');
        out.extend_from_slice(without_parameters(&decode_segment(segment)));
    }
    out.make_ascii_lowercase();
    out
}

fn decode_segment(segment: &[u8]) -> Vec<u8> {
    percent_decode(segment).map(|byte| if byte == b'/' { b'\0' } else { byte }).collect()
}

fn without_parameters(segment: &[u8]) -> &[u8] {
    segment.split(|&byte| byte == b';').next().unwrap_or_default()
}

/// Resolves dot segments before anything else, as URL parsers do. There `/a//../b` is `/a/b`,
/// while a server that tidies first makes it `/b`.
pub fn resolve_dots(path: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    for segment in split(path) {
        match &*Cow::from(percent_decode(segment)) {
            b"." => {}
            b".." => drop(kept.pop()),
            _ => kept.push(segment),
        }
    }
    kept.join(&b'/')
}

/// Whether the path is in lower case and every way of cleaning would leave it as it is.
pub fn is_clean(path: &[u8]) -> bool {
    let mut before = 0;
    let is_tidy = path.iter().fold(true, |is_tidy, &byte| {
        let is_odd = matches!(byte, b'%' | b';' | b'\\' | b'A'..=b'Z')
            | ((before == b'/') & matches!(byte, b'/' | b'.'));
        before = byte;
        is_tidy & !is_odd
    });
    is_tidy && path.starts_with(b"/") && (before != b'/' || path.len() == 1)
}

/// Whether the order of decoding, tidying and resolving can matter for this path.
pub fn is_ambiguous(path: &[u8]) -> bool {
    path.contains(&b'%') || path.windows(2).any(|pair| pair == b"..")
}

fn split(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/' || byte == b'\\')
}

fn join<'s>(segments: impl Iterator<Item = &'s [u8]>, out: &mut Vec<u8>) {
    out.clear();
    for segment in segments {
        match without_parameters(segment) {
            b"" | b"." => {}
            b".." => out.truncate(out.iter().rposition(|&byte| byte == b'/').unwrap_or(0)),
            name => {
                out.push(b'/');
                out.extend_from_slice(name);
            }
        }
    }
    out.make_ascii_lowercase();
}

/// The parts between slashes. The root has none.
pub fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    let relative = path.strip_prefix(b"/").unwrap_or(path);
    relative.split(|&byte| byte == b'/').skip(usize::from(relative.is_empty()))
}
