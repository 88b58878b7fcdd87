//! Walks one level of JSON at a time, and builds no tree.
//!
//! A value is handed on as the text that spells it. `serde_json` checks that text without
//! recursion, so nesting needs no limit.

use alloc::borrow::Cow;
use core::fmt;

use serde::Deserializer as _;
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Deserializer, Number};

use super::Unreadable;
use super::text::decoded;
use crate::prelude::*;

/// Text that is meant to be one JSON value, with no space around it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Json<'a>(&'a str);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Object,
    Array,
    String,
    Number,
    Boolean,
    Null,
}

/// Takes a member's key and value, or an empty key and an element.
type Visit<'v, 'a> = &'v mut dyn FnMut(&str, Json<'a>) -> Result<(), Unreadable>;

impl<'a> Json<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self, Unreadable> {
        str::from_utf8(bytes.trim_ascii()).map(Json).map_err(|_| Unreadable::MalformedJson)
    }

    /// Judged by the first byte alone.
    pub fn kind(self) -> Kind {
        match self.0.as_bytes().first() {
            Some(b'{') => Kind::Object,
            Some(b'[') => Kind::Array,
            Some(b'"') => Kind::String,
            Some(b't' | b'f') => Kind::Boolean,
            Some(b'n') => Kind::Null,
            _ => Kind::Number,
        }
    }

    pub fn source(self) -> &'a str {
        self.0
    }

    pub fn check(self) -> Result<(), Unreadable> {
        serde_json::from_str::<&RawValue>(self.0).map(drop).map_err(|_| Unreadable::MalformedJson)
    }

    /// Visits an object's members, repeated ones too, or an array's elements.
    pub fn for_each(self, visit: Visit<'_, 'a>) -> Result<(), Unreadable> {
        let mut refusal = Unreadable::MalformedJson;
        let walk = Walk { visit, refusal: &mut refusal };
        let mut parser = Deserializer::from_str(self.0);
        let walked = match self.kind() {
            Kind::Array => parser.deserialize_seq(walk),
            _ => parser.deserialize_map(walk),
        };
        walked.and_then(|()| parser.end()).map_err(|_| refusal)
    }

    /// A string, a number or a boolean, as a form would send it. `null` is no value.
    pub fn text(self) -> Result<Option<Cow<'a, str>>, Unreadable> {
        match self.kind() {
            Kind::Object | Kind::Array => Err(Unreadable::NotText),
            Kind::String => unescaped(self.0).map(Some),
            Kind::Number => plain_number(self.0).map(Some).ok_or(Unreadable::NotText),
            Kind::Boolean => Ok(Some(self.0.into())),
            Kind::Null => Ok(None),
        }
    }
}

/// Whether bytes begin as a JSON object with a member, or as a JSON array. Origins often parse
/// those whatever their content type, and Go's decoder does even if something else follows.
pub(super) fn opens_as_json(bytes: &[u8]) -> bool {
    let Some((first, rest)) = bytes.trim_ascii_start().split_first() else { return false };
    let rest = rest.trim_ascii_start();
    match (first, rest.first()) {
        (b'{', Some(b'"' | b'\'' | b'}')) => true,
        (b'[', Some(b'{' | b'[' | b']' | b'"' | b'-' | b'0'..=b'9')) => true,
        // Python takes the last two for numbers.
        (b'[', _) => ["true", "false", "null", "NaN", "Infinity"]
            .iter()
            .any(|word| rest.starts_with(word.as_bytes())),
        _ => false,
    }
}

/// Python and Jackson recognise JSON in UTF-16 and UTF-32 with no label, by its zero bytes.
pub(super) fn opens_as_wide_json(bytes: &[u8]) -> bool {
    let bytes = match bytes {
        [0xff, 0xfe, 0, 0, rest @ ..] | [0, 0, 0xfe, 0xff, rest @ ..] => rest,
        [0xff, 0xfe, rest @ ..] | [0xfe, 0xff, rest @ ..] => rest,
        _ => bytes,
    };
    if !matches!(bytes, [0, _, 0, 1..=255, ..] | [1..=255, 0, _, 0, ..]) {
        return false;
    }
    let is_significant = |byte: &u8| *byte != 0 && !byte.is_ascii_whitespace();
    let narrow: Vec<u8> = bytes.iter().copied().filter(is_significant).take(16).collect();
    opens_as_json(&narrow)
}

/// It is read as bytes, since JavaScript writes half a surrogate pair when it cuts a string short.
fn unescaped(string: &str) -> Result<Cow<'_, str>, Unreadable> {
    match string.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(inner) if !inner.contains('\\') => Ok(inner.into()),
        _ => Deserializer::from_str(string)
            .deserialize_bytes(Bytes)
            .map(|bytes| decoded(bytes.into()))
            .map_err(|_| Unreadable::MalformedJson),
    }
}

/// One spelling for each number, as JavaScript reads `42`, `42.0` and `4.2e1` alike.
fn plain_number(number: &str) -> Option<Cow<'_, str>> {
    if number != "-0" && !number.contains(['.', 'e', 'E']) {
        return Some(number.into());
    }
    let value: f64 = number.parse().ok()?;
    let whole = value as i64;
    let plain = if whole as f64 == value { Number::from(whole) } else { Number::from_f64(value)? };
    Some(plain.to_string().into())
}

struct Walk<'v, 'a> {
    visit: Visit<'v, 'a>,
    /// Why the visit stopped, which the parser's own error type cannot carry.
    refusal: &'v mut Unreadable,
}

impl<'a> Walk<'_, 'a> {
    fn step<E: Error>(&mut self, key: &str, value: &'a RawValue) -> Result<(), E> {
        (self.visit)(key, Json(value.get())).map_err(|refusal| {
            *self.refusal = refusal;
            E::custom(refusal)
        })
    }
}

impl<'a> Visitor<'a> for Walk<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut members: A) -> Result<(), A::Error> {
        while let Some((key, value)) = members.next_entry::<&RawValue, &RawValue>()? {
            self.step(&unescaped(key.get()).map_err(A::Error::custom)?, value)?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut elements: A) -> Result<(), A::Error> {
        while let Some(element) = elements.next_element()? {
            self.step("", element)?;
        }
        Ok(())
    }
}

struct Bytes;

impl Visitor<'_> for Bytes {
    type Value = Vec<u8>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<Vec<u8>, E> {
        Ok(bytes.to_vec())
    }
}
