//! Parses the log formats that have one JSON object for each request. Each format is a table of where
//! its fields are.

use std::borrow::Cow;
use std::fmt;

use levee::config::suggestion;
use levee::request::client_ip::FORWARDED_FOR;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::Format;
use super::fields::{Fields, present, seconds, time};
use super::shipping::Piece;
use super::text::common_time;
use crate::logs::record::{Body, Header, Text};

const OWN_NAMES: [&str; 12] = [
    "time",
    "ip",
    "method",
    "host",
    "path",
    "status",
    "duration",
    "headers",
    "response_headers",
    "response_trailers",
    "body",
    "response_body",
];

/// The names that other JSON logs commonly use for Levee's fields. Most are nginx's variables. nginx's
/// `uri` comes last, because it is the path after any rewrite and has no query.
const COMMON_PLACES: [(&str, &str); 13] = [
    ("time", "time_iso8601"),
    ("time", "time_local"),
    ("ip", "remote_addr"),
    ("method", "request_method"),
    ("method", "verb"),
    ("host", "http_host"),
    ("path", "request_uri"),
    ("path", "request"),
    ("path", "url"),
    ("path", "uri"),
    ("header:x-forwarded-for", "http_x_forwarded_for"),
    ("header:user-agent", "http_user_agent"),
    ("header:referer", "http_referer"),
];

const DOCKER_PIECE_BYTES: usize = 16 << 10;

/// The fields in which Docker, journald, Fluent Bit, Vector, Filebeat, Loki and cloud logging put the
/// original line.
const MESSAGE_NAMES: [&str; 9] =
    ["log", "MESSAGE", "message", "@message", "textPayload", "line", "body", "msg", "jsonPayload"];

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

/// Pairs each of Levee's field names with where this format keeps it. If a name has several places, the
/// first that is present is used.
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
            // `levee run` logs the header that names the client here.
            ("headers", "headers"),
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
        Format::Traefik => &[
            ("time", "StartLocal"),
            ("time", "StartUTC"),
            ("ip", "ClientAddr"),
            ("ip", "ClientHost"),
            ("method", "RequestMethod"),
            ("host", "RequestHost"),
            ("path", "RequestPath"),
            ("status", "DownstreamStatus"),
            ("duration_ns", "Duration"),
        ],
        Format::Google => &[
            ("time", "timestamp"),
            ("ip", "httpRequest.remoteIp"),
            ("method", "httpRequest.requestMethod"),
            ("path", "httpRequest.requestUrl"),
            ("status", "httpRequest.status"),
            ("duration", "httpRequest.latency"),
            ("header:user-agent", "httpRequest.userAgent"),
            ("header:referer", "httpRequest.referer"),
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
            ("response_trailers", "response_trailers"),
        ],
    }
}

pub fn read<'l>(line: &'l str, format: Format, mapping: &Mapping) -> Result<Fields<'l>, String> {
    let object = Object::parse(line)?;
    let (mut fields, mut appended) = (Fields::default(), None);
    let mapped = mapping.0.iter().map(|(name, path)| (name.as_str(), path.as_str()));
    let is_unmapped = |(name, _): &(&str, &str)| {
        !mapping
            .0
            .iter()
            .any(|(mapped, _)| mapped.trim_end_matches("_ms") == name.trim_end_matches("_ns"))
    };
    if format == Format::Json {
        for (name, raw) in &object.0 {
            match &*name.0 {
                // Few lines have a body, so it is taken here and not searched for in every line.
                name @ ("body" | "response_body") => set_body(&mut fields, name, raw)?,
                _ if fields.has_foreign_names => {}
                name => fields.has_foreign_names = !OWN_NAMES.contains(&name),
            }
        }
    }
    let common = if fields.has_foreign_names { &COMMON_PLACES[..] } else { &[] };
    let places = mapped.chain(places(format).iter().chain(common).copied().filter(is_unmapped));
    if fields.has_foreign_names {
        fields.unread_names = object.names_outside(places.clone().map(|(_, path)| path));
    }
    let is_users_layout = format == Format::Json || !mapping.is_empty();
    // A value that cannot be read is an error only if no later place has a better one.
    let (mut bad_time, mut bad_path, mut has_empty_path) = (None, None, false);
    for (name, path) in places {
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
            "time" if fields.time.is_some() => {}
            "time" | "end_time" => {
                let Some(text) = text() else { continue };
                let text = text.trim();
                fields.time = time(text).or_else(|| common_time(text.trim_matches(['[', ']'])));
                fields.is_end_time = name == "end_time";
                if fields.time.is_none() {
                    bad_time = Some(path);
                }
            }
            "ip" => fields.client = fields.client.or_else(text),
            "method" if fields.method.is_some() => {}
            "method" => {
                fields.method = text();
                // A server leaves the method empty for TCP, and for bytes that were not HTTP.
                fields.is_not_a_request = fields.method.is_none()
                    && (format != Format::Json || !mapping.is_empty() || fields.has_foreign_names);
            }
            "host" => fields.host = fields.host.or_else(text),
            "path" if fields.target.is_some() => {}
            "path" if is_users_layout => match text() {
                Some(text) => {
                    if !fields.set_target_or_request_line(text) {
                        bad_path = Some(path);
                    }
                }
                None => has_empty_path = true,
            },
            "path" => fields.target = text(),
            "status" => fields.status = number()?.map(|status| status as u16),
            // Caddy writes seconds with a fraction. A whole number is in some other unit, and the log
            // does not say which.
            "duration" if format == Format::Caddy && raw.get().parse::<u64>().is_ok() => {}
            "duration" | "duration_ms" | "duration_ns" => {
                let per_second = match name {
                    "duration" => 1.0,
                    "duration_ms" => 1e3,
                    _ => 1e9,
                };
                // Google writes a duration with its unit, such as "6.31ms", and Caddy can be set to.
                let spelled = || {
                    text()?
                        .parse::<jiff::SignedDuration>()
                        .ok()
                        .map(|spelled| spelled.as_secs_f64())
                };
                let count = match number() {
                    Ok(count) => count.unwrap_or(0.0) / per_second,
                    Err(problem) => spelled().ok_or(problem)?,
                };
                fields.duration =
                    seconds(count).ok_or_else(|| format!("its {path} is not a length of time"))?;
            }
            "headers" => fields
                .headers
                .extend(headers(raw).ok_or_else(|| format!("its {path} is not an object"))?),
            // A replay has no body between the two, so a trailer does what a later header would.
            "response_headers" | "response_trailers" => fields
                .response_headers
                .extend(headers(raw).ok_or_else(|| format!("its {path} is not an object"))?),
            "body" | "response_body" => set_body(&mut fields, name, raw)?,
            "appended" => appended = text(),
            _ => fields.headers.extend(
                name.strip_prefix("header:")
                    .zip(text())
                    .map(|(name, value)| Header { name: name.to_owned().into(), value }),
            ),
        }
    }
    if let (None, Some(path)) = (fields.time, bad_time) {
        return Err(format!(
            "its field {path} is not a time that Levee reads, which is RFC 3339 with an offset, \
             Unix time, or like 01/Jan/2027:00:00:00 +0000"
        ));
    }
    if fields.target.is_none() && (has_empty_path || bad_path.is_some()) {
        // A server responds with 400 to bytes that are not HTTP, and logs them in place of the request.
        fields.is_not_a_request |= fields.status == Some(400);
        if let Some(path) = bad_path.filter(|_| !fields.is_not_a_request) {
            return Err(format!("its field {path} is not a path, a URL or a request line"));
        }
    }
    if let Some(list) = appended {
        fields.set_envoy_forwarded_for(&list);
    }
    fields.is_not_a_request |= is_internal(&object, format);
    if format == Format::Traefik {
        add_traefik_headers(&object, &mut fields);
    }
    if matches!(format, Format::Caddy | Format::Traefik) {
        // Servers can redact credentials in their logs. If those values were kept, all callers would
        // seem to share one key.
        fields.headers.retain(|header| header.value != "REDACTED");
    }
    Ok(fields)
}

/// Whether the server logged this entry for its own purposes, in addition to the entry for the client's
/// request.
fn is_internal(object: &Object, format: Format) -> bool {
    match format {
        Format::Cloudflare => {
            object.text("WorkerSubrequest").is_some_and(|flag| flag == "true")
                || object.text("ParentRayID").is_some_and(|id| id.bytes().any(|byte| byte != b'0'))
                || object
                    .text("ClientRequestSource")
                    .is_some_and(|source| !matches!(&*source, "eyeball" | "unknown" | "0" | "1"))
        }
        // Caddy repeats a request in its error and debug lines.
        Format::Caddy => object.text("logger").is_some_and(|logger| {
            logger.starts_with("http.") && !logger.starts_with("http.log.access")
        }),
        // Cloud CDN fills its cache with requests of its own.
        Format::Google => object.text("jsonPayload.parentInsertId").is_some(),
        _ => false,
    }
}

fn add_traefik_headers<'l>(object: &Object<'l>, fields: &mut Fields<'l>) {
    for (name, raw) in &object.0 {
        let (headers, name) = match name.0.split_once('_') {
            Some(("request", name)) => (&mut fields.headers, name),
            Some(("origin", name)) => (&mut fields.response_headers, name),
            _ => continue,
        };
        if let Some(value) = scalar(raw) {
            headers.push(Header { name: name.to_ascii_lowercase().into(), value });
        }
    }
    // Where a request had X-Forwarded-For, ClientHost holds that in place of the peer.
    let address = |text: &str| Some(levee::request::address::parse(text.as_bytes())?.0);
    if let Some(list) = object.text("ClientHost")
        && address(&list) != fields.client.as_deref().and_then(address)
        && fields.headers.iter().all(|header| header.name != FORWARDED_FOR)
    {
        fields.add_header(FORWARDED_FOR, list);
    }
}

pub fn cloudfront(line: &str) -> Option<Fields<'_>> {
    let object = Object::parse(line).ok()?;
    super::text::cloudfront_fields(|column| {
        let (_, raw) = object.0.iter().find(|(name, _)| name.0.eq_ignore_ascii_case(column))?;
        scalar(raw).and_then(present)
    })
}

/// Returns the original line, if this object is a log shipper's wrapper around one.
pub fn message(line: &str) -> Option<Piece<'_>> {
    let object = Object::parse(line).ok()?;
    let members = || MESSAGE_NAMES.into_iter().filter_map(|name| object.find(name));
    let text = match members().find(|raw| raw.get().starts_with('"')) {
        Some(string) => scalar(string)?,
        None => members().find_map(|raw| match serde_json::from_str::<Vec<u8>>(raw.get()) {
            // journald writes a message with control characters as a list of bytes.
            Ok(bytes) => Some(String::from_utf8_lossy(&bytes).into_owned().into()),
            Err(_) => raw.get().starts_with('{').then(|| raw.get().into()),
        })?,
    };
    // Docker splits a long line, and only the last piece keeps the line end. Shippers that use the
    // same names drop every line end, so a short piece is a whole line.
    let is_split = object.find("stream").is_some()
        && text.len() == DOCKER_PIECE_BYTES
        && !text.ends_with('\n');
    let is_stderr = object.text("stream").is_some_and(|stream| stream == "stderr");
    Some(Piece { text, is_stderr, is_last: !is_split })
}

/// Returns a string's text, or a number as it is written.
fn scalar(raw: &RawValue) -> Option<Text<'_>> {
    match raw.get() {
        text if text.starts_with('"') && !text.contains('\\') => {
            Some(text[1..text.len() - 1].into())
        }
        text if text.starts_with('"') => serde_json::from_str::<String>(text).ok().map(Cow::Owned),
        text => (!text.starts_with(['{', '[', 'n'])).then(|| text.into()),
    }
}

/// Reads a string as the body itself, and any other value but `null` as JSON. `name` is `body` or
/// `response_body`.
fn set_body<'l>(fields: &mut Fields<'l>, name: &str, raw: &'l RawValue) -> Result<(), String> {
    let body = match raw.get() {
        "null" => None,
        string if string.starts_with('"') => {
            let text = scalar(raw).ok_or_else(|| format!("its {name} is not Unicode text"))?;
            present(text).map(Body::Text)
        }
        json => Some(Body::Json(json.into())),
    };
    let bodies = fields.bodies.get_or_insert_default();
    if name == "body" {
        bodies.request = body;
    } else {
        bodies.response = body;
    }
    Ok(())
}

/// Reads an object of headers. A list of values is a repeated header.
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

/// A JSON object's members, with their values not yet parsed.
struct Object<'a>(Vec<(Name<'a>, &'a RawValue)>);

impl<'a> Object<'a> {
    fn parse(line: &'a str) -> Result<Object<'a>, String> {
        serde_json::from_str(line)
            .map_err(|error| format!("it is not a JSON object (column {})", error.column()))
    }

    fn text(&self, path: &str) -> Option<Text<'a>> {
        self.find(path).and_then(scalar).and_then(present)
    }

    /// Returns the names of the members that none of `paths` reads.
    fn names_outside<'p>(&self, paths: impl Iterator<Item = &'p str> + Clone) -> Vec<Text<'a>> {
        let is_read = |name: &str, raw: &RawValue| {
            paths.clone().any(|path| match path.strip_prefix(name) {
                Some("") => {
                    name.ends_with("headers")
                        || name.ends_with("trailers")
                        || name.ends_with("body")
                        || !raw.get().starts_with('{')
                }
                Some(rest) => rest.starts_with('.'),
                None => false,
            })
        };
        let is_body = |name: &str| matches!(name, "body" | "response_body");
        let unread =
            self.0.iter().filter(|(name, raw)| !is_read(&name.0, raw) && !is_body(&name.0));
        unread.map(|(name, _)| name.0.clone()).collect()
    }

    /// Finds the value at `path`. A dot in it may separate levels, or be part of a name.
    fn find(&self, path: &str) -> Option<&'a RawValue> {
        for (name, raw) in &self.0 {
            // Most names differ in their first letter, and this runs for each field of each line.
            if matches!((name.0.as_bytes(), path.as_bytes()), ([own, ..], [wanted, ..]) if own != wanted)
            {
                continue;
            }
            let found = match path.strip_prefix(&*name.0) {
                Some("") => Some(*raw),
                Some(rest) => rest
                    .strip_prefix('.')
                    .and_then(|below| serde_json::from_str::<Object>(raw.get()).ok()?.find(below)),
                None => None,
            };
            if found.is_some() {
                return found;
            }
        }
        None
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
