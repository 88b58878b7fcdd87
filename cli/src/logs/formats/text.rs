//! Formats whose fields are separated by spaces or tabs.

use std::time::Duration;

use levee::client::FORWARDED_FOR;
use percent_encoding::percent_decode_str;

use super::fields::{Fields, present, seconds, time};

/// The first of a standard log's columns, for lines that come without their `#Fields`.
pub const CLOUDFRONT_COLUMNS: &str = "date time x-edge-location sc-bytes c-ip cs-method cs(Host) cs-uri-stem sc-status \
    cs(Referer) cs(User-Agent) cs-uri-query cs(Cookie) x-edge-result-type x-edge-request-id x-host-header cs-protocol \
    cs-bytes time-taken x-forwarded-for";

const MONTHS: [&str; 12] =
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];

/// Words, with `"…"` as one. A quote ends only before a space, since not every server escapes
/// those inside, and one that never ends takes the rest of the line.
fn words(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        rest = rest.trim_ascii_start();
        let Some(quoted) = rest.strip_prefix('"') else {
            let (word, after) = rest.split_once(' ').unwrap_or((rest, ""));
            rest = after;
            return Some(word).filter(|word| !word.is_empty());
        };
        let (bytes, mut end) = (quoted.as_bytes(), 0);
        loop {
            let ahead = bytes.get(end..).unwrap_or_default();
            end += memchr::memchr2(b'"', b'\\', ahead).unwrap_or(ahead.len());
            match bytes.get(end..).unwrap_or_default() {
                [] | [b'"'] | [b'"', b' ', ..] => break,
                [first, ..] => end += if *first == b'\\' { 2 } else { 1 },
            }
        }
        rest = quoted.get(end + 1..).unwrap_or_default();
        Some(quoted.get(..end).unwrap_or(quoted))
    })
}

/// `[VHOST:PORT] CLIENT IDENT USER [TIME] "REQUEST" STATUS BYTES ["REFERER" "AGENT" …]`
pub fn combined(line: &str) -> Option<Fields<'_>> {
    let bracket =
        memchr::memchr_iter(b'[', line.as_bytes()).find(|at| line[..*at].ends_with(' '))?;
    let (before, rest) = (&line[..bracket], &line[bracket + 1..]);
    let (when, rest) = rest.split_once(']')?;
    let mut fields =
        Fields { time: Some(common_time(when).or_else(|| time(when))?), ..Fields::default() };
    let mut leading = before.split_ascii_whitespace();
    fields.client = present(leading.next()?);
    // A user's name may have spaces, so only a word that is not `-` after the first shows a virtual host.
    if let (Some(client), 2..) = (leading.next().filter(|second| *second != "-"), leading.count()) {
        fields.host = fields.client.replace(client.into());
    }
    let mut words = words(rest);
    fields.set_request_line(words.next()?);
    fields.status = Some(words.next()?.parse().ok()?);
    words.next();
    for (name, value) in ["referer", "user-agent"].into_iter().zip(&mut words) {
        fields.add_header(name, value);
    }
    // nginx's stock `main` format ends with X-Forwarded-For.
    let is_address_list = |word: &&str| {
        word.split(',').all(|entry| levee::address::parse(entry.as_bytes()).is_some())
    };
    fields.add_header(FORWARDED_FOR, words.next().filter(is_address_list).unwrap_or_default());
    Some(fields)
}

/// `10/Oct/2000:13:55:36 -0700`
fn common_time(text: &str) -> Option<Duration> {
    let mut parts = text.split(['/', ':', ' ']);
    let (day, month) = (parts.next()?.parse().ok()?, parts.next()?);
    let month = MONTHS.iter().position(|name| name.eq_ignore_ascii_case(month))? as i8 + 1;
    let year = parts.next()?.parse().ok()?;
    let mut number = || parts.next()?.parse().ok();
    let local =
        jiff::civil::DateTime::new(year, month, day, number()?, number()?, number()?, 0).ok()?;
    let offset: i32 = parts.next().filter(|offset| offset.len() == 5)?.parse().ok()?;
    let offset = jiff::tz::Offset::from_seconds(offset / 100 * 3_600 + offset % 100 * 60).ok()?;
    Some(Duration::from_secs(offset.to_timestamp(local).ok()?.as_second().try_into().ok()?))
}

/// `[TIME] "REQUEST" STATUS FLAGS RECEIVED SENT DURATION UPSTREAM_TIME "FORWARDED_FOR" "AGENT" "ID"
/// "AUTHORITY" "UPSTREAM"`. Istio has three more after the flags, and the peer near the end.
pub fn envoy(line: &str) -> Option<Fields<'_>> {
    let (when, rest) = line.strip_prefix('[')?.split_once(']')?;
    let words: Vec<&str> = words(rest).collect();
    let mut fields = Fields {
        time: Some(time(when)?),
        status: Some(words.get(1)?.parse().ok()?),
        ..Fields::default()
    };
    fields.set_request_line(words[0]);
    let is_istio = words.get(3)?.parse::<u64>().is_err();
    let [_, _, duration, _, forwarded_for, agent, _, authority, later @ ..] =
        words.get(if is_istio { 6.. } else { 3.. })?
    else {
        return None;
    };
    fields.client = later.get(4).filter(|_| is_istio).and_then(|peer| present(*peer));
    (fields.host, fields.duration) =
        (present(*authority), Duration::from_millis(duration.parse::<u32>().unwrap_or(0).into()));
    fields.set_envoy_forwarded_for(forwarded_for);
    fields.add_header("user-agent", *agent);
    Some(fields)
}

/// `TYPE TIME BALANCER CLIENT:PORT TARGET` and three durations, two statuses, two sizes, `"REQUEST"
/// "AGENT"`, and as the 22nd field the time at which the request arrived.
pub fn alb(line: &str) -> Option<Fields<'_>> {
    let words: Vec<&str> = words(line).take(22).collect();
    let [
        "http" | "https" | "h2" | "grpcs" | "ws" | "wss",
        ended,
        _,
        client,
        _,
        _,
        _,
        _,
        status,
        _,
        _,
        _,
        request,
        agent,
        later @ ..,
    ] = &words[..]
    else {
        return None;
    };
    let ended = time(ended)?;
    let began = later.get(7).and_then(|began| time(began)).unwrap_or(ended);
    let mut fields = Fields {
        time: Some(began),
        duration: ended.saturating_sub(began),
        status: status.parse().ok(),
        ..Fields::default()
    };
    // An IPv6 address has its port after it too, with no brackets.
    fields.client = present(client.rsplit_once(':')?.0);
    fields.set_request_line(request);
    fields.add_header("user-agent", *agent);
    Some(fields)
}

pub fn cloudfront_columns(names: &str) -> Vec<String> {
    names.split_whitespace().map(str::to_ascii_lowercase).collect()
}

pub fn cloudfront<'l>(line: &'l str, columns: &[String]) -> Option<Fields<'l>> {
    let values: Vec<&str> = line.split('\t').collect();
    let column =
        |name: &str| present(*values.get(columns.iter().position(|column| column == name)?)?);
    // CloudFront encodes `%` itself, so decoding once gives back what the client sent.
    let decoded = |name: &str| {
        column(name).map(|text| percent_decode_str(&text).decode_utf8_lossy().into_owned())
    };
    let query = decoded("cs-uri-query").map(|query| format!("?{query}")).unwrap_or_default();
    let mut fields = Fields {
        time: Some(time(&format!("{}T{}Z", column("date")?, column("time")?))?),
        is_end_time: true,
        client: column("c-ip"),
        method: column("cs-method"),
        host: column("x-host-header").or(column("cs(host)")),
        target: decoded("cs-uri-stem").map(|path| (path + &query).into()),
        status: column("sc-status").and_then(|status| status.parse().ok()),
        duration: column("time-taken")
            .and_then(|taken| seconds(taken.parse().ok()?))
            .unwrap_or_default(),
        ..Fields::default()
    };
    for (header, name) in [
        ("referer", "cs(referer)"),
        ("user-agent", "cs(user-agent)"),
        ("cookie", "cs(cookie)"),
        (FORWARDED_FOR, FORWARDED_FOR),
    ] {
        fields.add_header(header, decoded(name).unwrap_or_default());
    }
    Some(fields)
}
