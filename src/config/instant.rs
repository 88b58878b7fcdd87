//! Parses an RFC 3339 time. The calendar library's own parser would add about 200 KB to the module.

use jiff::civil::Date;

use crate::time::{Millis, Timestamp};

/// A time before 1970 counts as the start of that year.
pub fn parse(text: &str) -> Result<Timestamp, &'static str> {
    let milliseconds = since_epoch(text.trim()).ok_or(
        "is not a date and time with a zone, such as \"2030-01-09T00:00:00Z\" or \"2030-01-09T09:00:00+01:00\"",
    )?;
    Ok(Timestamp(u64::try_from(milliseconds).unwrap_or(0)))
}

/// Reads a date of HTTP in any of its three forms, such as `Sun, 06 Nov 1994 08:49:37 GMT`.
pub fn parse_http_date(text: &str) -> Option<Timestamp> {
    const MONTHS: [&str; 12] =
        ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];
    let words = text.split([' ', ',', '-']);
    let is_named = |month: &&str| words.clone().any(|word| word.eq_ignore_ascii_case(month));
    let month = MONTHS.iter().position(is_named)? + 1;
    let time = words.clone().find(|word| word.contains(':'))?;
    // The day comes before the year in every form, and one form has only two digits of the year.
    let mut numbers = words.filter_map(|word| word.parse::<u16>().ok());
    let (day, year) = (numbers.next()?, numbers.next()?);
    let year = if year < 100 { 2_000 + year } else { year };
    parse(&alloc::format!("{year:04}-{month:02}-{day:02}T{time}Z")).ok()
}

fn since_epoch(text: &str) -> Option<i64> {
    let (date, rest) = text.split_once(['T', 't', ' '])?;
    let (time, zone) = rest.split_at_checked(rest.find(['Z', 'z', '+', '-'])?)?;
    let offset = match zone.split_at_checked(1)? {
        ("Z" | "z", "") => 0,
        ("+", offset) => hours_and_minutes(offset)?,
        ("-", offset) => -hours_and_minutes(offset)?,
        _ => return None,
    };
    Some(days_since_epoch(date)? * Millis::DAY.0.cast_signed() + time_of_day(time)? - offset)
}

fn days_since_epoch(text: &str) -> Option<i64> {
    let (year, rest) = text.split_once('-')?;
    let (month, day) = rest.split_once('-')?;
    let (year, month, day) = (digits(year, 4)?, digits(month, 2)?, digits(day, 2)?);
    let date = Date::new(year, month.try_into().ok()?, day.try_into().ok()?).ok()?;
    Some(date.duration_since(Date::constant(1970, 1, 1)).as_hours() / 24)
}

/// Reads `HH:MM:SS`, with any fraction, as milliseconds.
fn time_of_day(text: &str) -> Option<i64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    let (start, second) = whole.rsplit_once(':')?;
    // The second 60 is a leap second.
    let second = digits(second, 2).filter(|second| *second <= 60)?;
    digits(fraction.get(..1)?, 1)?;
    let mut milliseconds = i64::from(second) * 1_000;
    for (digit, worth) in
        fraction.chars().zip([100, 10, 1].into_iter().chain(core::iter::repeat(0)))
    {
        milliseconds += i64::from(digit.to_digit(10)?) * worth;
    }
    Some(hours_and_minutes(start)? + milliseconds)
}

/// Reads `HH:MM` as milliseconds.
fn hours_and_minutes(text: &str) -> Option<i64> {
    let (hour, minute) = text.split_once(':')?;
    let (hour, minute) = (digits(hour, 2)?, digits(minute, 2)?);
    (hour < 24 && minute < 60).then(|| i64::from(hour * 60 + minute) * 60_000)
}

fn digits(text: &str, count: usize) -> Option<i16> {
    let is_plain = text.len() == count && text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|_| is_plain)
}
