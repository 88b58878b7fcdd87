//! Query parameters and cookies, read as loosely as origins read them.

use alloc::borrow::Cow;

use percent_encoding::percent_decode;

use super::{Request, split_at_byte, unquoted};
use crate::prelude::*;

pub(crate) fn query_values<'r>(
    request: &'r impl Request,
    name: &str,
) -> impl Iterator<Item = Cow<'r, [u8]>> {
    let target = split_at_byte(request.header(":path"), b'#').0;
    // Rack 2, and so Rails on top of it, also separates parameters at a semicolon.
    let pairs = split_at_byte(target, b'?').1.split(|&byte| byte == b'&' || byte == b';');
    pairs
        .map(|pair| split_at_byte(pair, b'='))
        .filter(move |(key, _)| is_same_parameter(&form_decoded(key), name.as_bytes()))
        .map(|(_, value)| form_decoded(value))
}

fn is_same_parameter(sent: &[u8], name: &[u8]) -> bool {
    is_same_plain_name(sent, name) || is_same_nested_name(sent, name)
}

/// ASP.NET ignores letter case in the names of parameters and cookies.
fn is_same_plain_name(sent: &[u8], name: &[u8]) -> bool {
    let lower_case = |byte: u8| byte.to_ascii_lowercase();
    name_in_php(sent).map(lower_case).eq(name_in_php(name).map(lower_case))
}

/// Express reads `[user]x` as `user`, Rack 2 `]user]`, and Spring `user[]`.
fn is_same_nested_name(sent: &[u8], name: &[u8]) -> bool {
    sent.iter().any(is_bracket)
        && levels(sent).count() == levels(name).count()
        && levels(sent).zip(levels(name)).all(|(a, b)| a.eq_ignore_ascii_case(b))
}

/// `user[id]` has the levels `user` and `id`. Text after a closing bracket belongs to none.
fn levels(name: &[u8]) -> impl Iterator<Item = &[u8]> {
    let leading_brackets = name.iter().take_while(|byte| is_bracket(byte)).count();
    let pieces = name.get(leading_brackets..).unwrap_or_default().split(|&byte| byte == b'[');
    pieces.map(|piece| split_at_byte(piece, b']').0).filter(|level| !level.is_empty())
}

fn is_bracket(byte: &u8) -> bool {
    matches!(byte, b'[' | b']')
}

/// PHP drops a name's leading spaces and ends it at a NUL. It makes an underscore of each space and
/// dot, and of a bracket that is never closed.
pub(super) fn name_in_php(name: &[u8]) -> impl Iterator<Item = u8> {
    let name = split_at_byte(name, 0).0;
    let is_array = name.contains(&b']');
    name.iter().skip_while(|&&byte| byte == b' ').map(move |&byte| match byte {
        b' ' | b'.' | b'[' if !is_array => b'_',
        _ => byte,
    })
}

pub(super) fn form_decoded(text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&b'+') {
        return percent_decode(text).into();
    }
    let spaced: Vec<u8> = text.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }).collect();
    percent_decode(&spaced).collect()
}

/// Values come unquoted and decoded, as most servers read them, so that respelling a cookie earns
/// no second counter.
pub(crate) fn cookie_values<'r>(
    request: &'r impl Request,
    name: &'r str,
) -> impl Iterator<Item = Cow<'r, [u8]>> {
    let pairs = request.headers("cookie").flat_map(|header| header.split(|&byte| byte == b';'));
    pairs
        .map(|pair| split_at_byte(pair, b'='))
        .filter(move |(key, _)| is_same_plain_name(trimmed(key), name.as_bytes()))
        .map(|(_, value)| cookie_value(trimmed(value)))
}

/// Django trims Unicode's spaces too.
fn trimmed(text: &[u8]) -> &[u8] {
    str::from_utf8(text).map_or(text.trim_ascii(), |text| text.trim().as_bytes())
}

fn cookie_value(sent: &[u8]) -> Cow<'_, [u8]> {
    let inner = unquoted(sent);
    let is_quoted = inner.len() < sent.len();
    let mut value: Cow<[u8]> = if is_quoted && inner.contains(&b'\\') {
        percent_decode(&without_backslashes(inner)).collect()
    } else {
        percent_decode(inner).into()
    };
    // Rack reads a plus as a space and Express does not, so `+`, `%2B` and `%20` all have to agree.
    if value.contains(&b' ') {
        value = value.iter().map(|&byte| if byte == b' ' { b'+' } else { byte }).collect();
    }
    value
}

/// In a quoted cookie, Django reads both `\a` and `\141` as `a`.
fn without_backslashes(mut rest: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    loop {
        let (byte, after) = match rest {
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', after @ ..] => {
                ((high - b'0') * 64 + (middle - b'0') * 8 + (low - b'0'), after)
            }
            [b'\\', byte, after @ ..] | [byte, after @ ..] => (*byte, after),
            [] => return plain,
        };
        plain.push(byte);
        rest = after;
    }
}
