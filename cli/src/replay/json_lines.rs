//! Replay's own input: one JSON object a line.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::record::{Record, Text};

/// The start of the year 2500. A larger number is some other unit than seconds.
const LATEST: Duration = Duration::from_secs(16_725_225_600);

#[derive(Deserialize)]
struct Line<'a> {
    time: Value,
    #[serde(borrow)]
    ip: Text<'a>,
    method: Option<Text<'a>>,
    host: Option<Text<'a>>,
    path: Option<Text<'a>>,
    headers: Option<BTreeMap<String, Value>>,
    status: Option<u16>,
    duration: Option<f64>,
    response_headers: Option<BTreeMap<String, Value>>,
}

/// The error says what is wrong with the line, and quotes none of it, since it may hold a key.
pub fn parse(line: &str) -> Result<Record<'_>, String> {
    let line: Line = serde_json::from_str(line).map_err(|error| match error.to_string() {
        message if message.starts_with("missing field") => message.split(" at ").take(1).collect(),
        _ if error.is_data() => format!("a value of the wrong type at column {}", error.column()),
        _ => format!("not valid JSON at column {}", error.column()),
    })?;
    let duration = seconds(line.duration.unwrap_or(0.0)).filter(|duration| *duration < LATEST);
    Ok(Record {
        time: time(&line.time).filter(|time| *time < LATEST).ok_or(
            "time is neither RFC 3339 with an offset, such as 2027-01-01T12:00:00Z, nor Unix seconds",
        )?,
        peer: levee::address::parse(line.ip.as_bytes()).ok_or("ip is not an IP address")?.0,
        method: line.method.unwrap_or("GET".into()),
        host: line.host.unwrap_or_default(),
        path: line.path.unwrap_or("/".into()),
        headers: headers(line.headers),
        status: line.status.unwrap_or(200),
        duration: duration.ok_or("duration is not a number of seconds")?,
        response_headers: headers(line.response_headers),
    })
}

fn time(value: &Value) -> Option<Duration> {
    match value.as_str().map(str::trim) {
        Some(text) => match text.parse::<jiff::Timestamp>() {
            Ok(time) => Some(Duration::from_nanos(time.as_nanosecond().try_into().ok()?)),
            Err(_) => seconds(text.parse().ok()?),
        },
        None => seconds(value.as_f64()?),
    }
}

/// To the microsecond, so that `59.999` does not fall a hair short of its millisecond.
fn seconds(seconds: f64) -> Option<Duration> {
    (seconds >= 0.0).then(|| Duration::from_micros((seconds * 1e6).round() as u64))
}

/// A list stands for a repeated header.
fn headers(map: Option<BTreeMap<String, Value>>) -> Vec<(Text<'static>, Text<'static>)> {
    let mut headers = Vec::new();
    for (name, value) in map.unwrap_or_default() {
        let values = if let Value::Array(values) = value { values } else { vec![value] };
        headers.extend(values.into_iter().filter(|value| !value.is_null()).map(|value| {
            let text = if let Value::String(text) = value { text } else { value.to_string() };
            (name.clone().into(), text.into())
        }));
    }
    headers
}
