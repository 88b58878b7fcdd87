//! Parses lengths of time as people write them: `10s`, `1 min`, `1.5h`, `1m30s` or `hour`.

use super::json::Node;
use crate::{Millis, Window};

pub const MAX_WINDOW: Millis = Millis::DAY.times(366);

const UNITS: [(&[&str], Millis); 6] = [
    (&["ms", "msec", "milli", "millisecond"], Millis(1)),
    (&["s", "sec", "second"], Millis::SECOND),
    (&["m", "min", "minute"], Millis::MINUTE),
    (&["h", "hr", "hour", "hourly"], Millis::HOUR),
    (&["d", "day", "daily"], Millis::DAY),
    (&["w", "wk", "week", "weekly"], Millis::DAY.times(7)),
];
const MONTH: [&str; 4] = ["mo", "mon", "month", "monthly"];
const EXAMPLES: &str =
    "is not a length of time; write one like \"500ms\", \"10s\", \"1m\", \"1h\" or \"1d\"";

pub fn window(node: Node) -> Option<Window> {
    let text = node.as_text().unwrap_or_default().trim().to_ascii_lowercase();
    if text == "billing_month" {
        return Some(Window::BillingMonth);
    }
    if text.starts_with("bill") {
        return node.fault("is not a length of time; did you mean \"billing_month\"?");
    }
    let (count, unit) = split_while(&text, |c| c.is_ascii_digit() || c == ' ');
    if is_one_of(unit, &MONTH) {
        return match count.trim() {
            "" | "1" => Some(Window::Month),
            _ => node.fault("can be one calendar month, \"month\", or else a number of days"),
        };
    }
    let window = Window::every(span(node, MAX_WINDOW)?);
    if node.as_text().is_some_and(|text| text.trim_end().ends_with('M')) {
        node.note("ends in \"M\", which is read as minutes; for a calendar month write \"month\"");
    }
    window
}

/// Reads a length of time between 1 ms and `max`.
pub fn span(node: Node, max: Millis) -> Option<Millis> {
    if node.is_number() {
        return node.fault("needs a unit, as a bare number could be seconds or milliseconds; write one like \"60s\"");
    }
    let span = node.parsed(parse)?;
    if span == Millis::ZERO || span > max {
        return node.fault(format_args!("must be from 1ms to {max}"));
    }
    Some(span)
}

/// Parses a length of time. The error says what is wrong with the text.
pub fn parse(text: &str) -> Result<Millis, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let mut total = None;
    let mut rest = text.as_str();
    while !rest.is_empty() {
        let (number, after) = split_while(rest, |c| c.is_ascii_digit() || c == '.');
        let (unit, after) = split_while(after.trim_start(), |c| c.is_ascii_alphabetic());
        if unit.is_empty() && after.is_empty() {
            return Err(
                "needs a unit, as it could be seconds or milliseconds; write one like \"60s\"",
            );
        }
        let (_, length) = UNITS.iter().find(|(names, _)| is_one_of(unit, names)).ok_or(EXAMPLES)?;
        let is_whole_word = number.is_empty() && unit == text && unit.len() > 2;
        let part = if is_whole_word { *length } else { scale(*length, number)? };
        total = Some(total.unwrap_or(Millis::ZERO) + part);
        rest = after.trim_start();
    }
    total.ok_or(EXAMPLES)
}

fn scale(unit: Millis, decimal: &str) -> Result<Millis, &'static str> {
    let (whole, fraction) = decimal.split_once('.').unwrap_or((decimal, ""));
    let digits: u64 = [whole, fraction].concat().parse().map_err(|_| EXAMPLES)?;
    let divisor = 10u64.checked_pow(fraction.len() as u32).ok_or(EXAMPLES)?;
    match digits.checked_mul(unit.0) {
        Some(scaled) if scaled.is_multiple_of(divisor) => Ok(Millis(scaled / divisor)),
        Some(_) => Err("is not a whole number of milliseconds"),
        None => Err("is too long"),
    }
}

fn is_one_of(unit: &str, names: &[&str]) -> bool {
    let singular = unit.strip_suffix('s').filter(|singular| singular.len() > 1);
    names.iter().any(|name| *name == unit || (Some(*name) == singular && *name != "ms"))
}

fn split_while(text: &str, keep: impl Fn(char) -> bool) -> (&str, &str) {
    let end = text.find(|c| !keep(c)).unwrap_or(text.len());
    text.split_at_checked(end).unwrap_or((text, ""))
}
