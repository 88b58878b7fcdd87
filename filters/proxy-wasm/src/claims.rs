//! Finds a JWT's claim in Envoy's dynamic metadata.
//!
//! Envoy can hand over parts of the metadata as plain maps, but fails on any that holds a null, and
//! does not say which values are numbers. So this reads the whole of it, as protobuf, in place.

use std::borrow::Cow;

/// Holds what `jwt_authn` has verified, under each provider's `payload_in_metadata`.
const JWT_FILTER: &[u8] = b"envoy.filters.http.jwt_authn";

// Fields of google.protobuf.Value.
const NUMBER: u64 = 2;
const STRING: u64 = 3;
const BOOLEAN: u64 = 4;
const STRUCT: u64 = 5;

/// `metadata` is an envoy.config.core.v3.Metadata. Lists and fractions count as missing.
pub fn find<'m>(metadata: &'m [u8], name: &str) -> Option<Cow<'m, [u8]>> {
    let (_, payloads) = entries(metadata).find(|(filter, _)| *filter == JWT_FILTER)?;
    entries(payloads).find_map(|(_, payload)| nested(field(payload, STRUCT)?, name.as_bytes()))
}

/// A dot in `path` may separate levels or belong to a name, as in `https://example.com/plan`.
fn nested<'m>(object: &'m [u8], path: &[u8]) -> Option<Cow<'m, [u8]>> {
    entries(object).find_map(|(name, value)| match path.strip_prefix(name)? {
        [] => scalar(value),
        [b'.', rest @ ..] => nested(field(value, STRUCT)?, rest),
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

/// The map in field 1, as both Metadata and Struct have.
fn entries(message: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let entries = fields(message).filter(|(number, _)| *number == 1);
    entries.filter_map(|(_, entry)| Some((field(entry, 1)?, field(entry, 2)?)))
}

fn field(message: &[u8], wanted: u64) -> Option<&[u8]> {
    fields(message).find(|(number, _)| *number == wanted).map(|(_, bytes)| bytes)
}

/// Each field's number and bytes.
fn fields(mut rest: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    std::iter::from_fn(move || {
        let tag = varint(&mut rest)?;
        let length = match tag & 7 {
            0 => rest.iter().position(|byte| byte & 0x80 == 0)? + 1,
            1 => 8,
            2 => varint(&mut rest)?.try_into().ok()?,
            _ => return None,
        };
        Some((tag >> 3, rest.split_off(..length)?))
    })
}

fn varint(rest: &mut &[u8]) -> Option<u64> {
    let bytes = rest.split_off(..=rest.iter().position(|byte| byte & 0x80 == 0)?)?;
    Some(bytes.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}
