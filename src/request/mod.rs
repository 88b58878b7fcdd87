//! What the core may ask about a request and its response.

pub mod address;
pub(crate) mod authorization;
pub mod body;
pub mod client_ip;
pub(crate) mod envoy;
pub mod key;
pub mod letter_case;
mod parameters;
pub mod route;
pub mod wildcard;

use alloc::borrow::Cow;

pub(crate) use parameters::{cookie_values, query_values};

use crate::prelude::*;
use crate::terms::OwnLimit;

/// The host's number for a request or a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamId(pub u32);

/// A request on its way through the proxy, which the core may read and change.
pub trait Stream: Request + Response {
    /// Whether the headers or the piece of a body that this event has are the last of their message.
    fn is_end(&self) -> bool;
    /// The piece of a body that this event has.
    fn chunk(&self) -> Vec<u8>;
    /// The size of that piece, which a host can tell without copying it.
    fn chunk_len(&self) -> usize {
        self.chunk().len()
    }
    /// Puts other bytes in the place of that piece.
    fn replace_chunk(&self, bytes: &[u8]);
    /// It does nothing once the headers have gone on to the origin.
    fn set_request_header(&self, name: &str, value: &str);
    fn remove_request_header(&self, name: &str);
    /// Makes a value available to the proxy's access log.
    fn set_log_field(&self, name: &str, value: &str);
}

/// A request as the host sees it. Each question can cost a call into the host, so the core asks only
/// for what the policy file needs, and an implementation should fetch on first use.
pub trait Request {
    /// The address that the host reports, with its port.
    fn source_address(&self) -> Option<&[u8]>;
    /// Every value of the header or pseudo-header with this lower-case name, in order.
    fn headers(&self, name: &str) -> impl DoubleEndedIterator<Item = &[u8]> + Clone;
    /// A claim of a JWT that the host has verified.
    fn claim(&self, name: &str) -> Option<Cow<'_, [u8]>>;
    /// Passes `each` the members of such a claim that is an object, each read as a limit.
    fn claimed_limits(&self, _name: &str, _each: &mut dyn FnMut(&[u8], OwnLimit)) {}
    /// The identity in the client's certificate, if the host has verified that certificate.
    fn certificate(&self) -> Option<&[u8]>;

    /// The identity in whatever certificate the client showed, which it may have made itself.
    fn presented_certificate(&self) -> Option<&[u8]> {
        self.certificate()
    }

    /// The API key, if the host has picked it out already.
    fn api_key(&self) -> Option<&[u8]> {
        None
    }

    /// The values of every header that an origin may take for this one, by [`is_same_header`]. A host
    /// that cannot list a request's headers gives only those with the exact name.
    fn headers_in_any_spelling(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.headers(name)
    }

    /// The first value of a header, or nothing but empty bytes.
    fn header(&self, name: &str) -> &[u8] {
        self.headers(name).next().unwrap_or_default()
    }
}

/// The response to a request, on its way to the client. The core asks about its headers and its
/// trailers only during the event for each.
pub trait Response {
    fn status(&self) -> Option<u16>;
    /// The first value of a header.
    fn response_header(&self, name: &str) -> Option<Vec<u8>>;
    /// Removes a header, and returns its first value.
    fn take_header(&self, name: &str) -> Option<Vec<u8>>;
    fn set_header(&self, name: &str, value: &str);
    /// The first value of a trailer.
    fn trailer(&self, name: &str) -> Option<Vec<u8>>;
    /// Removes a trailer, and returns its first value.
    fn take_trailer(&self, name: &str) -> Option<Vec<u8>>;
}

/// CGI, Rack and WSGI turn `x-api-key` and `x_api_key` into one variable, and PHP `x.api.key` too.
pub fn is_same_header(sent: &[u8], name: &str) -> bool {
    let is_separator = |byte: &u8| matches!(byte, b'-' | b'_' | b'.');
    let agree =
        |(a, b): (&u8, &u8)| a.eq_ignore_ascii_case(b) || (is_separator(a) && is_separator(b));
    sent.len() == name.len() && sent.iter().zip(name.as_bytes()).all(agree)
}

/// Splits at the first `separator`. Without one, the second half is empty.
pub(crate) fn split_at_byte(text: &[u8], separator: u8) -> (&[u8], &[u8]) {
    let mut halves = text.splitn(2, |&byte| byte == separator);
    (halves.next().unwrap_or_default(), halves.next().unwrap_or_default())
}

pub(crate) fn path(request: &impl Request) -> &[u8] {
    request.header(":path").split(|byte| b"?#".contains(byte)).next().unwrap_or_default()
}

/// The query as it was sent, without the `?`.
pub(crate) fn query(request: &impl Request) -> &[u8] {
    split_at_byte(split_at_byte(request.header(":path"), b'#').0, b'?').1
}

/// The size of the request's body, if its headers tell. What follows a request for an upgrade is no body,
/// and its client sends nothing before the origin has agreed.
pub(crate) fn body_length(request: &impl Request) -> Option<u64> {
    if !request.header("transfer-encoding").is_empty() {
        return None;
    }
    let stated = str::from_utf8(request.header("content-length")).ok()?.parse().ok();
    let method = request.header(":method");
    let is_tunnel =
        method == b"CONNECT" || (method == b"GET" && !request.header("upgrade").is_empty());
    stated.or(is_tunnel.then_some(0))
}

/// Envoy shows a filter the extended CONNECT of HTTP/2 and HTTP/3 in this form too.
pub(crate) fn asks_for_websocket(request: &impl Request) -> bool {
    request.headers("upgrade").any(names_websocket)
}

pub(crate) fn agrees_to_websocket(response: &impl Response) -> bool {
    response.status() == Some(101)
        && response.response_header("upgrade").is_none_or(|protocol| names_websocket(&protocol))
}

fn names_websocket(protocols: &[u8]) -> bool {
    protocols.split(|&byte| byte == b',').any(|protocol| {
        split_at_byte(protocol, b'/').0.trim_ascii().eq_ignore_ascii_case(b"websocket")
    })
}

pub(crate) fn is_grpc(request: &impl Request) -> bool {
    request.header("content-type").starts_with(b"application/grpc")
}

/// A browser's CORS preflight, which never has a body or credentials.
pub(crate) fn is_preflight(request: &impl Request) -> bool {
    request.header(":method") == b"OPTIONS" && has_preflight_headers(request)
}

fn has_preflight_headers(request: &impl Request) -> bool {
    let has = |name| !matches!(request.header(name), b"" | b"0");
    has("origin")
        && has("access-control-request-method")
        && !["content-length", "transfer-encoding", "authorization"].into_iter().any(has)
}

pub(crate) fn host(request: &impl Request) -> &[u8] {
    without_port(request.header(":authority"))
}

/// Rails takes the host from these headers, as do other frameworks once they are told that they run behind a proxy.
pub const HOST_HEADERS: [&str; 2] = ["x-forwarded-host", "forwarded"];

pub(crate) fn forwarded_hosts(request: &impl Request) -> impl Iterator<Item = &[u8]> {
    let [listed, forwarded] = HOST_HEADERS.map(|name| {
        request
            .headers_in_any_spelling(name)
            .flat_map(|value| value.split(|byte| b",;".contains(byte)))
    });
    let named = forwarded
        .map(|parameter| split_at_byte(parameter, b'='))
        .filter(|(name, _)| name.trim_ascii().eq_ignore_ascii_case(b"host"))
        .map(|(_, value)| value);
    listed.chain(named).map(|host| without_port(unquoted(host.trim_ascii())))
}

/// Drops a final dot too.
pub(crate) fn without_port(authority: &[u8]) -> &[u8] {
    let host = match authority.first() {
        Some(b'[') => authority.split_inclusive(|&byte| byte == b']').next().unwrap_or_default(),
        _ => split_at_byte(authority, b':').0,
    };
    host.strip_suffix(b".").unwrap_or(host)
}

pub(crate) fn unquoted(text: &[u8]) -> &[u8] {
    text.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(text)
}
