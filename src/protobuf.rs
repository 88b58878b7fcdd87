//! Just enough of protobuf for the module, which has no room for a generated codec.

use crate::prelude::*;

/// Each field's number and bytes. Stops at the first that is malformed.
pub fn fields(mut rest: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    core::iter::from_fn(move || {
        let tag = varint(&mut rest)?;
        let length = match tag & 7 {
            0 => rest.iter().position(|byte| byte & 0x80 == 0)? + 1,
            1 => 8,
            2 => varint(&mut rest)?.try_into().ok()?,
            5 => 4,
            _ => return None,
        };
        Some((tag >> 3, rest.split_off(..length)?))
    })
}

pub fn field(message: &[u8], wanted: u64) -> Option<&[u8]> {
    fields(message).find(|(number, _)| *number == wanted).map(|(_, bytes)| bytes)
}

/// The names and values of a map, or of a list of such pairs, in field `wanted`.
pub fn entries(message: &[u8], wanted: u64) -> impl Iterator<Item = (&[u8], &[u8])> {
    let entries = fields(message).filter(move |(number, _)| *number == wanted);
    entries.filter_map(|(_, entry)| Some((field(entry, 1)?, field(entry, 2)?)))
}

/// 0 if the field is absent, as in proto3.
pub(crate) fn number(message: &[u8], wanted: u64) -> u64 {
    field(message, wanted).and_then(|mut bytes| varint(&mut bytes)).unwrap_or(0)
}

pub(crate) fn put_bytes(out: &mut Vec<u8>, field: u8, bytes: &[u8]) {
    out.push(field << 3 | 2);
    put_varint(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

pub(crate) fn put_number(out: &mut Vec<u8>, field: u8, number: u64) {
    out.push(field << 3);
    put_varint(out, number);
}

fn varint(rest: &mut &[u8]) -> Option<u64> {
    let bytes = rest.split_off(..=rest.iter().position(|byte| byte & 0x80 == 0)?)?;
    Some(bytes.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}

fn put_varint(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}
