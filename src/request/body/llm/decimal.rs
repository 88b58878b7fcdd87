//! Reads JSON's numbers exactly, with no floating point.

use crate::request::split_at_byte;

/// Reads an amount of money, such as `2.5` or `1e-3`, as millionths. It rounds up and saturates.
/// `None` if the text is negative or not a number.
pub fn millionths(number: &str) -> Option<u64> {
    scaled(number.as_bytes(), 6)
}

/// Reads a count in the same way. Many servers take `1e4` and `100.0` for integers.
pub(super) fn count(number: &[u8]) -> Option<u64> {
    scaled(number, 0)
}

/// The number, times ten to the power of `places`.
fn scaled(number: &[u8], places: i64) -> Option<u64> {
    let mut parts = number.splitn(2, |byte| matches!(byte, b'e' | b'E'));
    let (whole, fraction) = split_at_byte(parts.next()?, b'.');
    let exponent = match parts.next() {
        Some(text) => str::from_utf8(text).ok()?.parse::<i32>().ok()?,
        None => 0,
    };
    if whole.is_empty() {
        return None;
    }

    let mut digits_before_point = whole.len() as i64 + i64::from(exponent) + places;
    let (mut value, mut has_remainder) = (0u64, false);
    for &byte in whole.iter().chain(fraction) {
        let digit = char::from(byte).to_digit(10)?;
        if digits_before_point > 0 {
            value = value.saturating_mul(10).saturating_add(digit.into());
            digits_before_point -= 1;
        } else {
            has_remainder |= digit != 0;
        }
    }
    let zeros = u32::try_from(digits_before_point).unwrap_or(0);
    Some(value.saturating_mul(10u64.saturating_pow(zeros)).saturating_add(has_remainder.into()))
}
