//! The fields of one log line, in a form that is the same for every format.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use levee::account::key_hash;
use levee::request::client_ip::FORWARDED_FOR;

use crate::logs::record::{Bodies, Header, Record, Text};

/// The start of the year 2500.
const LATEST: Duration = Duration::from_secs(16_725_225_600);

#[derive(Default)]
pub struct Fields<'a> {
    /// The line is valid, but records something other than a request, such as a TCP connection.
    pub is_not_a_request: bool,
    pub time: Option<Duration>,
    /// Whether `time` is when the request ended rather than began.
    pub is_end_time: bool,
    pub client: Option<Text<'a>>,
    pub method: Option<Text<'a>>,
    pub host: Option<Text<'a>>,
    pub target: Option<Text<'a>>,
    pub headers: Vec<Header<'a>>,
    pub status: Option<u16>,
    pub duration: Duration,
    pub response_headers: Vec<Header<'a>>,
    pub bodies: Option<Box<Bodies<'a>>>,
    /// The line was read as Levee's own JSON Lines, but has field names that are not Levee's.
    pub has_foreign_names: bool,
    /// The field names in such a line that Levee did not read.
    pub unread_names: Vec<Text<'a>>,
}

pub enum Client<'a> {
    Address,
    /// The log gave this host name in place of an address, so the record has a made-up address for it.
    Named(Text<'a>),
}

/// Returns `None` for an empty value or `-`, which servers write for something that a request lacks.
pub fn present<'a>(text: impl Into<Text<'a>>) -> Option<Text<'a>> {
    Some(text.into()).filter(|text| !text.is_empty() && text != "-")
}

/// Parses a time in RFC 3339, or a count since the Unix epoch. The count's size shows whether it is in
/// seconds, milliseconds, microseconds or nanoseconds.
pub fn time(text: &str) -> Option<Duration> {
    let time = match text.parse::<f64>() {
        Ok(count) => seconds(
            [1.0, 1e3, 1e6, 1e9]
                .into_iter()
                .map(|unit| count / unit)
                .find(|seconds| *seconds < 1e11)?,
        )?,
        Err(_) => Duration::from_nanos(
            text.parse::<jiff::Timestamp>().ok()?.as_nanosecond().try_into().ok()?,
        ),
    };
    Some(time).filter(|time| *time < LATEST)
}

/// Converts seconds to a duration. It rounds to the microsecond, so that floating-point error does not
/// put `59.999` in the millisecond before.
pub fn seconds(seconds: f64) -> Option<Duration> {
    (0.0..LATEST.as_secs_f64())
        .contains(&seconds)
        .then(|| Duration::from_micros((seconds * 1e6).round() as u64))
}

impl<'a> Fields<'a> {
    pub fn add_header(&mut self, name: &'static str, value: impl Into<Text<'a>>) {
        self.headers.extend(present(value).map(|value| Header { name: name.into(), value }));
    }

    /// Reads a request line, such as `GET /path HTTP/1.1`. Servers also log things there that are not
    /// requests, such as `-` for an idle connection, the bytes of a TLS handshake or HTTP/2's preface.
    pub fn set_request_line(&mut self, line: &'a str) {
        let (method, rest) = line.split_once(' ').unwrap_or((line, ""));
        let is_protocol = |(_, last): &(&str, &str)| last.starts_with("HTTP/") || *last == "-";
        let without_protocol = rest.rsplit_once(' ').filter(is_protocol).map(|(target, _)| target);
        let target = without_protocol.unwrap_or(rest);
        let is_method = method.starts_with(|c: char| c.is_ascii_alphabetic())
            && method.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
            && method != "PRI";
        let is_target =
            without_protocol.is_some() || target.starts_with('/') || target.starts_with("http");
        self.is_not_a_request = !(is_method && is_target);
        (self.method, self.target) = (present(method), present(target));
    }

    /// Takes a path, a URL or a whole request line, and returns whether `text` was one of those.
    pub fn set_target_or_request_line(&mut self, text: Text<'a>) -> bool {
        let is_url = text.split_once("://").is_some_and(|(scheme, _)| !scheme.contains([' ', '/']));
        let is_tunnel = self.method.as_deref() == Some("CONNECT") && !text.contains(' ');
        if text.starts_with('/') || text == "*" || is_url || is_tunnel {
            self.target = Some(text);
            return true;
        }
        let mut line = Fields::default();
        line.set_request_line(&text);
        if line.is_not_a_request {
            return false;
        }
        let owned = |part: Text| Text::Owned(part.into_owned());
        self.method = self.method.take().or_else(|| line.method.map(owned));
        self.target = line.target.map(owned);
        self.is_not_a_request = false;
        true
    }

    /// Splits a list of forwarded addresses that was logged in the client's place. The last is nearest
    /// to the server, so it becomes the peer. The others become X-Forwarded-For, which the policy file
    /// may or may not trust.
    fn split_forwarded_list(&mut self, list: &str) -> Option<IpAddr> {
        let (earlier, last) = list.rsplit_once(',')?;
        let (peer, _) = levee::request::address::parse(last.as_bytes())?;
        if self.headers.iter().all(|header| header.name != FORWARDED_FOR) {
            self.add_header(FORWARDED_FOR, earlier.to_owned());
        }
        Some(peer)
    }

    /// Reads X-Forwarded-For from Envoy's log. Envoy logs it after appending the peer, and the harness
    /// will append the peer again, so it is removed here.
    pub fn set_envoy_forwarded_for(&mut self, list: &str) {
        let (earlier, last) = list.rsplit_once(',').unwrap_or(("", list));
        let address = |text: &str| Some(levee::request::address::parse(text.as_bytes())?.0);
        let peer = self.client.take().or_else(|| present(last.trim().to_owned()));
        let is_appended = peer
            .as_deref()
            .and_then(address)
            .is_some_and(|peer| peer.is_loopback() || Some(peer) == address(last));
        self.add_header(FORWARDED_FOR, if is_appended { earlier } else { list }.to_owned());
        self.client = peer;
    }

    pub fn into_record(mut self) -> Result<(Record<'a>, Client<'a>), &'static str> {
        let time = self.time.ok_or("it has no time that Levee finds")?;
        let written = self.client.take().ok_or("it has no client address")?;
        let address =
            levee::request::address::parse(written.as_bytes()).map(|(address, _)| address);
        let (peer, client) = match address.or_else(|| self.split_forwarded_list(&written)) {
            Some(address) => (address, Client::Address),
            None => (
                stand_in(&written).ok_or("its client is neither an address nor a host name")?,
                Client::Named(written),
            ),
        };
        let host_header = self
            .headers
            .extract_if(.., |header| header.name == "host")
            .next()
            .map(|header| header.value);
        let (mut host, mut path) = (self.host.or(host_header), self.target.unwrap_or("/".into()));
        if let Some((_, rest)) = path.split_once("://").filter(|_| !path.starts_with('/')) {
            let (authority, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
            (host, path) = (
                Some(authority.to_owned().into()),
                format!("/{}", rest.strip_prefix('/').unwrap_or(rest)).into(),
            );
        }
        let has_body = self.bodies.as_ref().is_some_and(|bodies| bodies.request.is_some());
        let record = Record {
            time: if self.is_end_time { time.saturating_sub(self.duration) } else { time },
            peer,
            method: self.method.unwrap_or(if has_body { "POST" } else { "GET" }.into()),
            host: host.unwrap_or_default(),
            path,
            headers: self.headers,
            status: self.status.filter(|status| *status > 0).unwrap_or(200),
            duration: self.duration,
            response_headers: self.response_headers,
            bodies: self.bodies,
        };
        Ok((record, client))
    }
}

/// Makes up an address for a host name. It lies in the reserved range 400::/8, and each name gets a
/// network of its own under any usual prefix length.
fn stand_in(name: &str) -> Option<IpAddr> {
    let is_name = name.contains(|c: char| c.is_ascii_alphabetic())
        && name.bytes().all(|b| b.is_ascii_alphanumeric() || b".-_".contains(&b));
    let mut octets = [0x04, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    octets[1..8].copy_from_slice(&key_hash(name.to_ascii_lowercase().as_bytes())[..7]);
    (is_name && name.len() <= 253).then(|| Ipv6Addr::from(octets).into())
}
