//! One request as Envoy's connection manager presents it to a filter.

use std::cell::RefCell;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use super::tunnel::Tunnel;
use super::upload::Upload;
use super::{metadata, pairs};
use crate::message::Headers;
use crate::{Request, Response, Ticket};

/// What Envoy appends to X-Forwarded-For in place of a loopback peer.
const MACHINE_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 255, 0, 1));
const CLIENT_PORT: u16 = 49_152;
const FORWARDED_FOR: &str = "x-forwarded-for";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The filter has the request, and only now can read its headers.
    Held,
    /// The filter has sent a local reply.
    Replied,
    /// The origin has the request's headers.
    Forwarded,
    /// The filter has the response's headers.
    Responding,
    /// The filter has the response's trailers, and can no longer read its headers.
    Trailing,
}

pub struct Stream {
    pub ticket: Ticket,
    pub root: u32,
    pub phase: Phase,
    pub started: Duration,
    pub request: Request,
    pub response: Response,
    /// `None` for a request with no body.
    pub upload: Option<Box<Upload>>,
    /// `None` unless the request is a WebSocket's handshake.
    pub tunnel: Option<Rc<RefCell<Tunnel>>>,
    /// The piece of either body that the filter is being shown.
    pub chunk: Option<Vec<u8>>,
    /// Where the headers of a local reply lie in the module's memory.
    pub reply_headers_at: Option<std::ops::Range<usize>>,
    use_remote_address: bool,
}

impl Stream {
    pub fn new(
        ticket: Ticket,
        root: u32,
        started: Duration,
        mut request: Request,
        use_remote_address: bool,
    ) -> Stream {
        for name in [FORWARDED_FOR, "authorization", "user-agent"] {
            join_repeated(&mut request, name);
        }
        let body = std::mem::take(&mut request.body);
        let (phase, response) = (Phase::Held, Response::default());
        Stream {
            ticket,
            root,
            phase,
            started,
            request,
            response,
            upload: (!body.is_empty()).then(|| Box::new(Upload::new(body))),
            tunnel: None,
            chunk: None,
            reply_headers_at: None,
            use_remote_address,
        }
    }

    /// The headers as the filter sees them, with the peer appended to X-Forwarded-For.
    pub fn encode_request_headers(&self, out: &mut Vec<u8>) {
        let mut forwarded_for = self.request.value(FORWARDED_FOR).unwrap_or_default().to_vec();
        if let Some(peer) = self.request.peer.filter(|_| self.use_remote_address) {
            forwarded_for.extend((!forwarded_for.is_empty()).then_some(b','));
            write_address(
                if peer.is_loopback() { MACHINE_ADDRESS } else { peer },
                &mut forwarded_for,
            );
        }
        let others = self.request.headers.iter().filter(|(name, _)| name != FORWARDED_FOR);
        let mut headers: Vec<_> = others.map(|(name, value)| (name.as_bytes(), &**value)).collect();
        if !forwarded_for.is_empty() {
            headers.push((FORWARDED_FOR.as_bytes(), &forwarded_for));
        }
        pairs::encode(headers.into_iter(), out);
    }

    /// Writes the property at `path` to `out`, if there is one.
    pub fn property(&self, path: &[u8], out: &mut Vec<u8>) -> Option<()> {
        match path {
            b"source\0address" => match self.source_address() {
                Some(address @ SocketAddr::V6(_)) => write!(out, "{address}").ok()?,
                Some(address) => {
                    write_address(address.ip(), out);
                    out.push(b':');
                    out.extend(itoa::Buffer::new().format(address.port()).bytes());
                }
                None => out.extend(b"/run/envoy.sock"),
            },
            b"connection\0uri_san_peer_certificate" => {
                out.extend(self.request.certificate.as_ref()?.bytes())
            }
            b"connection\0peer_certificate_valid" => {
                let is_trusted =
                    self.request.certificate.is_some() && self.request.is_certificate_trusted;
                out.push(u8::from(is_trusted && !self.request.is_session_resumed))
            }
            b"connection\0sha256_peer_certificate_digest" => {
                let uri = self.request.certificate.as_ref()?;
                let certificate = format!("{uri} {}", self.request.is_certificate_trusted);
                for byte in levee::account::key_hash(certificate.as_bytes()) {
                    write!(out, "{byte:02x}").ok()?;
                }
            }
            b"metadata" => out.extend(metadata::with_jwt(self.request.claims.as_ref()?)),
            _ => return None,
        }
        Some(())
    }

    pub fn set_filter_state(&mut self, name: &[u8], value: String) {
        match name {
            b"levee.policy" => self.response.policy = Some(value),
            b"levee.client" => self.response.client = Some(value),
            b"levee.shadow" => self.response.shadow = value.split(',').map(String::from).collect(),
            _ => {}
        }
    }

    /// Whether the filter has the request's headers, or has yet to let all of its body go.
    pub fn is_held(&self) -> bool {
        self.phase == Phase::Held || (self.phase == Phase::Forwarded && !self.response.forwarded)
    }

    pub fn reply(
        &mut self,
        status: u16,
        headers: Vec<(String, String)>,
        body: String,
        grpc_status: u32,
    ) {
        assert!(self.is_held(), "the module replied to a request that it did not hold");
        self.phase = Phase::Replied;
        self.request.origin_body.clear();
        let response = &mut self.response;
        response.headers = headers;
        let content_type = self.request.value("content-type").unwrap_or_default();
        if content_type == b"application/grpc" || content_type.starts_with(b"application/grpc+") {
            response.status = 200;
            response.headers.retain(|(name, _)| name != "content-type");
            response.headers.extend([
                ("content-type".into(), "application/grpc".into()),
                ("grpc-status".into(), grpc_status.to_string()),
                ("grpc-message".into(), body),
            ]);
        } else {
            response.status = status;
            response.body =
                if self.request.value(":method") == Some(b"HEAD") { String::new() } else { body };
        }
    }

    /// What an origin that reads `_` as `-` finds in a request header that lists policies.
    pub fn policies_in(&self, header: &str) -> Vec<String> {
        let is_tag = |name: &str| name.len() == header.len() && name.replace('_', "-") == header;
        let values = self.request.headers.iter().filter(|(name, _)| is_tag(name));
        let names = values.flat_map(|(_, value)| value.split(|&byte| byte == b','));
        names.map(|name| String::from_utf8_lossy(name).into()).collect()
    }

    /// How many headers the response has, `:status` included, and how many trailers.
    pub fn field_counts(&self) -> (u32, u32) {
        (self.response.headers.len() as u32 + 1, self.response.trailers.len() as u32)
    }

    pub fn take_origin_response(&mut self) {
        self.response.status = self.request.origin_status;
        move_as_text(&mut self.request.origin_headers, &mut self.response.headers);
        move_as_text(&mut self.request.origin_trailers, &mut self.response.trailers);
    }

    fn source_address(&self) -> Option<SocketAddr> {
        let believed =
            self.request.value(FORWARDED_FOR).filter(|_| !self.use_remote_address).and_then(
                |list| {
                    let last = list.rsplit(|&byte| byte == b',').next()?;
                    Some(SocketAddr::new(str::from_utf8(last).ok()?.trim().parse().ok()?, 0))
                },
            );
        believed.or(self.request.peer.map(|peer| SocketAddr::new(peer, CLIENT_PORT)))
    }
}

fn move_as_text(from: &mut Headers, to: &mut Vec<(String, String)>) {
    for (name, value) in from.drain(..) {
        to.push((name.into(), String::from_utf8_lossy(&value).into()));
    }
}

/// Formats an address. For IPv4 this avoids `Display`, which took 5% of a replay's time.
fn write_address(address: IpAddr, out: &mut Vec<u8>) {
    let IpAddr::V4(v4) = address else { return out.extend(address.to_string().bytes()) };
    out.reserve(16);
    for octet in v4.octets() {
        out.extend_from_slice(itoa::Buffer::new().format(octet).as_bytes());
        out.push(b'.');
    }
    out.pop();
}

/// For some headers Envoy keeps a single value, into which it joins any repeats.
fn join_repeated(request: &mut Request, name: &'static str) {
    let values =
        request.headers.iter().filter(|(present, _)| present == name).map(|(_, value)| &**value);
    if values.clone().count() > 1 {
        let joined = values.collect::<Vec<_>>().join(&b',');
        request.headers.retain(|(present, _)| present != name);
        request.headers.push((name.into(), joined.into()));
    }
}
