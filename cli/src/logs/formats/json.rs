//! Formats with one JSON object a line. Each is a table of where its fields are.

use std::borrow::Cow;
use std::fmt;

use levee::config::suggestion;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::Format;
use super::fields::{Fields, present, seconds, time};
use crate::logs::record::{Header, Text};

const OWN_NAMES: [&str; 9] =
    ["time", "ip", "method", "host", "path", "status", "duration", "headers", "response_headers"];

/// The user's `--field NAME=PATH` options.
#[derive(Clone, Debug, Default)]
pub struct Mapping(pub Vec<(String, String)>);

impl Mapping {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn parse_entry(text: &str) -> Result<(String, String), String> {
        let (name, path) =
            text.split_once('=').ok_or("expected NAME=PATH, such as ip=client.address")?;
        let name = name.trim().to_ascii_lowercase();
        match OWN_NAMES.contains(&&*name) || name == "duration_ms" || name.starts_with("header:") {
            true => Ok((name, path.trim().into())),
            false => {
                Err(format!("{}; or duration_ms, or header:NAME", suggestion(&name, &OWN_NAMES)))
            }
        }
    }
}

/// Each of Levee's names with a place for it. Of several for one name, the first that is there counts.
fn places(format: Format) -> &'static [(&'static str, &'static str)] {
    match format {
        Format::Istio => &[
            ("time", "start_time"),
            ("ip", "downstream_remote_address"),
            ("method", "method"),
            ("host", "authority"),
            ("path", "path"),
            ("status", "response_code"),
            ("duration_ms", "duration"),
            ("appended", "x_forwarded_for"),
            ("header:user-agent", "user_agent"),
            ("required", "authority"),
        ],
        Format::EnvoyGateway => &[
            ("time", "start_time"),
            ("ip", "downstream_remote_address"),
            ("method", "method"),
            ("host", ":authority"),
            ("path", "x-envoy-origin-path"),
            ("status", "response_code"),
            ("duration_ms", "duration"),
            ("appended", "x-forwarded-for"),
            ("header:user-agent", "user-agent"),
        ],
        Format::Caddy => &[
            ("end_time", "ts"),
            ("ip", "request.remote_ip"),
            ("ip", "request.remote_addr"),
            ("method", "request.method"),
            ("host", "request.host"),
            ("path", "request.uri"),
            ("status", "status"),
            ("duration", "duration"),
            ("headers", "request.headers"),
            ("response_headers", "resp_headers"),
        ],
        Format::Cloudflare => &[
            ("time", "EdgeStartTimestamp"),
            ("ip", "ClientIP"),
            ("method", "ClientRequestMethod"),
            ("host", "ClientRequestHost"),
            ("path", "ClientRequestURI"),
            ("path", "ClientRequestPath"),
            ("status", "EdgeResponseStatus"),
            ("header:user-agent", "ClientRequestUserAgent"),
            ("header:referer", "ClientRequestReferer"),
            ("headers", "RequestHeaders"),
            ("response_headers", "ResponseHeaders"),
        ],
        _ => &[
            ("time", "time"),
            ("ip", "ip"),
            ("method", "method"),
            ("host", "host"),
            ("path", "path"),
            ("status", "status"),
            ("duration", "duration"),
            ("headers", "headers"),
            ("response_headers", "response_headers"),
        ],
    }
}

pub fn read<'l>(line: &'l str, format: Format, mapping: &Mapping) -> Result<Fields<'l>, String> {
    let object: Object = serde_json::from_str(line)
        .map_err(|error| format!("it is not a JSON object (column {})", error.column()))?;
    let (mut fields, mut appended) = (Fields::default(), None);
    let mapped = mapping.0.iter().map(|(name, path)| (name.as_str(), path.as_str()));
    let is_unmapped = |(name, _): &(&str, &str)| {
        !mapping.0.iter().any(|(mapped, _)| mapped.trim_end_matches("_ms") == *name)
    };
    for (name, path) in mapped.chain(places(format).iter().copied().filter(is_unmapped)) {
        let Some(raw) = object.find(path) else {
            if name == "required" {
                return Err(format!("it has no field {path}"));
            }
            continue;
        };
        let text = || scalar(raw).and_then(present);
        let number = || {
            text()
                .map(|text| {
                    text.trim().parse::<f64>().map_err(|_| format!("its {path} is not a number"))
                })
                .transpose()
        };
        match name {
            "time" | "end_time" => {
                (fields.time, fields.is_end_time) =
                    (text().and_then(|text| time(text.trim())), name == "end_time")
            }
            "ip" => fields.client = fields.client.or_else(text),
            "method" => fields.method = text(),
            "host" => fields.host = text(),
            "path" => fields.target = fields.target.or_else(text),
            "status" => fields.status = number()?.map(|status| status as u16),
            // Caddy writes seconds with a fraction. A whole number is of some other unit, and not which.
            "duration" if format == Format::Caddy && raw.get().parse::<u64>().is_ok() => {}
            "duration" | "duration_ms" => {
                // Caddy can write one as Go does, such as "6.31ms".
                let spelled = || {
                    text()?
                        .parse::<jiff::SignedDuration>()
                        .ok()
                        .map(|spelled| spelled.as_secs_f64())
                };
                let count = match number() {
                    Ok(count) => count.unwrap_or(0.0) / if name == "duration" { 1.0 } else { 1e3 },
                    Err(problem) => spelled().ok_or(problem)?,
                };
                fields.duration =
                    seconds(count).ok_or_else(|| format!("its {path} is not a length of time"))?;
            }
            "headers" => fields
                .headers
                .extend(headers(raw).ok_or_else(|| format!("its {path} is not an object"))?),
            "response_headers" => {
                fields.response_headers =
                    headers(raw).ok_or_else(|| format!("its {path} is not an object"))?
            }
            "appended" => appended = text(),
            _ => fields.headers.extend(
                name.strip_prefix("header:")
                    .zip(text())
                    .map(|(name, value)| Header { name: name.to_owned().into(), value }),
            ),
        }
    }
    if let Some(list) = appended {
        fields.set_envoy_forwarded_for(&list);
    }
    if format == Format::Caddy {
        // Caddy hides credentials by default, and all callers would then seem to share one.
        fields.headers.retain(|header| header.value != "REDACTED");
    }
    Ok(fields)
}

/// A string's text, or a number as it is written.
fn scalar(raw: &RawValue) -> Option<Text<'_>> {
    match raw.get() {
        text if text.starts_with('"') && !text.contains('\\') => {
            Some(text[1..text.len() - 1].into())
        }
        text if text.starts_with('"') => serde_json::from_str::<String>(text).ok().map(Cow::Owned),
        text => (!text.starts_with(['{', '[', 'n'])).then(|| text.into()),
    }
}

/// A list stands for a repeated header.
fn headers(raw: &RawValue) -> Option<Vec<Header<'_>>> {
    let mut headers = Vec::new();
    for (name, raw) in serde_json::from_str::<Option<Object>>(raw.get())
        .ok()?
        .into_iter()
        .flat_map(|object| object.0)
    {
        let values = if raw.get().starts_with('[') {
            serde_json::from_str(raw.get()).ok()?
        } else {
            vec![raw]
        };
        headers.extend(
            values
                .into_iter()
                .filter_map(scalar)
                .map(|value| Header { name: name.0.to_ascii_lowercase().into(), value }),
        );
    }
    Some(headers)
}

#[derive(serde::Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

/// An object's members, with their values still unread.
struct Object<'a>(Vec<(Name<'a>, &'a RawValue)>);

impl<'a> Object<'a> {
    /// A dot in `path` may separate levels or belong to a name.
    fn find(&self, path: &str) -> Option<&'a RawValue> {
        self.0.iter().find_map(|(name, raw)| match path.strip_prefix(&*name.0)? {
            "" => Some(*raw),
            rest => serde_json::from_str::<Object>(rest.strip_prefix('.').map(|_| raw.get())?)
                .ok()?
                .find(&rest[1..]),
        })
    }
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Members;
        impl<'de> Visitor<'de> for Members {
            type Value = Object<'de>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Object<'de>, A::Error> {
                let mut members = Vec::with_capacity(16);
                while let Some(member) = map.next_entry()? {
                    members.push(member);
                }
                Ok(Object(members))
            }
        }
        deserializer.deserialize_map(Members)
    }
}
