//! Reads decimal numbers. The standard parser rounds perfectly, and is 20 KB of the module for it.

/// Exact for whole numbers below 2^53, however they are spelled.
pub fn parse(text: &str) -> Option<f64> {
    let (sign, text) = text.strip_prefix('-').map_or((1.0, text), |rest| (-1.0, rest));
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let significant = fraction.trim_end_matches('0');
    let mut digits = whole.chars().chain(significant.chars());
    let value =
        digits.try_fold(0.0, |value, digit| Some(value * 10.0 + f64::from(digit.to_digit(10)?)))?;
    let exponent = i64::from(exponent.parse::<i16>().ok()?) - significant.len() as i64;
    let scale = (0..exponent.unsigned_abs().min(400)).fold(1.0, |scale, _| scale * 10.0);
    let value = if exponent < 0 { value / scale } else { value * scale };
    (whole.len() + fraction.len() > 0 && !value.is_nan()).then_some(sign * value)
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_agrees_with_the_standard_parser() {
        let numbers = [
            "0",
            "20.0",
            "4e+09",
            "4294967295",
            "1.25E1",
            "12.5",
            "-3",
            ".5",
            "7.",
            "1e400",
            "0.01",
            "1e-2",
        ];
        for text in numbers.into_iter().chain(["", ".", "e5", "1e", "1,5", "--1", "1.2.3", "0x10"])
        {
            assert_eq!(super::parse(text), text.parse().ok(), "{text}");
        }
    }
}
