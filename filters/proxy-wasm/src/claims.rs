//! Finds a JWT's claim in Envoy's dynamic metadata.
//!
//! Envoy can hand over parts of the metadata as plain maps, but fails on any that holds a null, and
//! does not say which values are numbers. So this reads the whole of it, as protobuf, in place.

mod protobuf;

use std::borrow::Cow;

use levee::adapter::JWT_FILTER;
use levee::terms::OwnLimit;
use protobuf::{entries, field, fields};

/// The one field of both Metadata and Struct.
const MAP: u64 = 1;

// Fields of google.protobuf.Value.
const NULL: u64 = 1;
const NUMBER: u64 = 2;
const STRING: u64 = 3;
const BOOLEAN: u64 = 4;
const STRUCT: u64 = 5;

/// `metadata` is an envoy.config.core.v3.Metadata. Lists and fractions count as missing.
pub fn find<'m>(metadata: &'m [u8], name: &str) -> Option<Cow<'m, [u8]>> {
    scalar(value_of(metadata, name, |value| scalar(value).is_some())?)
}

/// Passes `each` the members of a claim that is an object.
pub fn limits(metadata: &[u8], name: &str, each: &mut dyn FnMut(&[u8], OwnLimit)) {
    let claim = value_of(metadata, name, |value| field(value, STRUCT).is_some());
    let object = claim.and_then(|value| field(value, STRUCT)).unwrap_or_default();
    for (policy, value) in entries(object, MAP) {
        match fields(value).next() {
            Some((NULL, _)) => {}
            Some((NUMBER, bytes)) if let Ok(bytes) = bytes.try_into() => {
                each(policy, OwnLimit::of_number(f64::from_le_bytes(bytes)));
            }
            Some((STRING, text)) => each(policy, OwnLimit::of_text(text)),
            _ => each(policy, OwnLimit::UNREADABLE),
        }
    }
}

/// The first google.protobuf.Value of that name which `fits`.
fn value_of<'m>(metadata: &'m [u8], name: &str, fits: fn(&[u8]) -> bool) -> Option<&'m [u8]> {
    let (_, payloads) =
        entries(metadata, MAP).find(|(filter, _)| *filter == JWT_FILTER.as_bytes())?;
    entries(payloads, MAP)
        .find_map(|(_, payload)| nested(field(payload, STRUCT)?, name.as_bytes(), fits))
}

/// A dot in `path` may separate levels or belong to a name, as in `https://example.com/plan`.
fn nested<'m>(object: &'m [u8], path: &[u8], fits: fn(&[u8]) -> bool) -> Option<&'m [u8]> {
    entries(object, MAP).find_map(|(name, value)| match path.strip_prefix(name)? {
        [] => fits(value).then_some(value),
        [b'.', rest @ ..] => nested(field(value, STRUCT)?, rest, fits),
        _ => None,
    })
}

fn scalar(value: &[u8]) -> Option<Cow<'_, [u8]>> {
    match fields(value).next()? {
        (STRING, text @ [_, ..]) => Some(text.into()),
        (BOOLEAN, flag) => Some(if flag == [0] { b"false".into() } else { b"true".into() }),
        (NUMBER, bytes) => {
            let number = f64::from_le_bytes(bytes.try_into().ok()?);
            (number as i64 as f64 == number)
                .then(|| (number as i64).to_string().into_bytes().into())
        }
        _ => None,
    }
}
