//! A request as the core sees it during one hook, fetched from Envoy a part at a time and only when asked for.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::sync::Once;

use levee::adapter::{Headers, JWT_FILTER, certificates};
use levee::terms::OwnLimit;
use levee::worker::Event;
use serde_json::Value;

use crate::abi::{self, Attribute, Body, Filter, HeaderMap, Level};
use crate::plugin::File;
use crate::{claims, now};

/// Envoy shows a module neither nested metadata nor whether a certificate is valid. So a filter before it
/// copies those into the filter state, under these keys.
pub const CLAIMS_STATE: &str = "levee.claims";
pub const CERTIFICATE_STATE: &str = "levee.certificate_valid";

/// In the order that Envoy's own RBAC tries them.
const IDENTITIES: [Attribute; 3] =
    [Attribute::PeerUri, Attribute::PeerDnsName, Attribute::PeerSubject];

pub struct EnvoyStream<'a> {
    filter: &'a Filter,
    file: &'a File,
    chunk: Option<Body>,
    is_end: bool,
    source_address: OnceCell<Option<Vec<u8>>>,
    headers: OnceCell<Headers>,
    claims: OnceCell<Value>,
    certificate: OnceCell<Option<Vec<u8>>>,
    is_certificate_verified: OnceCell<bool>,
}

impl<'a> EnvoyStream<'a> {
    pub fn new(filter: &'a Filter, file: &'a File, event: Event, is_end: bool) -> EnvoyStream<'a> {
        let chunk = match event {
            Event::RequestBody => Some(Body::RequestChunk),
            Event::ResponseBody => Some(Body::ResponseChunk),
            _ => None,
        };
        EnvoyStream {
            filter,
            file,
            chunk,
            is_end,
            source_address: OnceCell::new(),
            headers: OnceCell::new(),
            claims: OnceCell::new(),
            certificate: OnceCell::new(),
            is_certificate_verified: OnceCell::new(),
        }
    }

    fn all_headers(&self) -> &Headers {
        self.headers.get_or_init(|| self.filter.request_headers())
    }

    fn claims(&self) -> &Value {
        self.claims.get_or_init(|| {
            let json = self.filter.state(CLAIMS_STATE);
            if json.is_none() && self.filter.has_metadata(JWT_FILTER) {
                warn_of_missing_filter();
            }
            serde_json::from_slice(&json.unwrap_or_default()).unwrap_or_default()
        })
    }

    fn is_verified(&self) -> bool {
        let Some(is_valid) = self.filter.state(CERTIFICATE_STATE) else {
            warn_of_missing_filter();
            return false;
        };
        let [digest, address, server_name] =
            [Attribute::PeerDigest, Attribute::DestinationAddress, Attribute::ServerName]
                .map(|which| self.filter.attribute(which).unwrap_or_default());
        let port = address.rsplit(|byte| *byte == b':').next().unwrap_or_default();
        let place = [&digest, port, b" ", &server_name].concat();
        certificates::is_verified(&self.file.memory, is_valid == b"true", &place, now())
    }

    fn take(&self, map: HeaderMap, name: &str) -> Option<Vec<u8>> {
        self.filter.header(map, name).inspect(|_| {
            self.filter.set_header(map, name, "");
        })
    }
}

fn warn_of_missing_filter() {
    static ONCE: Once = Once::new();
    let advice = "no JWT or client certificate is believed, because the filter levee-facts is missing. \
        `levee export envoy --native` writes it. Keep it between jwt_authn and Levee";
    ONCE.call_once(|| abi::log(Level::Error, advice));
}

impl levee::Request for EnvoyStream<'_> {
    fn source_address(&self) -> Option<&[u8]> {
        self.source_address
            .get_or_init(|| self.filter.attribute(Attribute::SourceAddress))
            .as_deref()
    }

    fn headers(&self, name: &str) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
        self.all_headers().values(name)
    }

    fn headers_in_any_spelling(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.all_headers().values_in_any_spelling(name)
    }

    fn claim(&self, name: &str) -> Option<Cow<'_, [u8]>> {
        claims::find(self.claims(), name)
    }

    fn claimed_limits(&self, name: &str, each: &mut dyn FnMut(&[u8], OwnLimit)) {
        claims::limits(self.claims(), name, each);
    }

    fn certificate(&self) -> Option<&[u8]> {
        let identity = self.presented_certificate()?;
        self.is_certificate_verified.get_or_init(|| self.is_verified()).then_some(identity)
    }

    fn presented_certificate(&self) -> Option<&[u8]> {
        let name = |which| self.filter.attribute(which).filter(|name| !name.is_empty());
        self.certificate.get_or_init(|| IDENTITIES.into_iter().find_map(name)).as_deref()
    }
}

impl levee::Response for EnvoyStream<'_> {
    fn status(&self) -> Option<u16> {
        str::from_utf8(&self.response_header(":status")?).ok()?.parse().ok()
    }

    fn response_header(&self, name: &str) -> Option<Vec<u8>> {
        self.filter.header(HeaderMap::Response, name)
    }

    fn take_header(&self, name: &str) -> Option<Vec<u8>> {
        self.take(HeaderMap::Response, name)
    }

    fn set_header(&self, name: &str, value: &str) {
        self.filter.set_header(HeaderMap::Response, name, value);
    }

    fn trailer(&self, name: &str) -> Option<Vec<u8>> {
        self.filter.header(HeaderMap::ResponseTrailers, name)
    }

    fn take_trailer(&self, name: &str) -> Option<Vec<u8>> {
        self.take(HeaderMap::ResponseTrailers, name)
    }
}

impl levee::Stream for EnvoyStream<'_> {
    fn is_end(&self) -> bool {
        self.is_end
    }

    fn chunk(&self) -> Vec<u8> {
        self.chunk.map(|body| self.filter.body(body)).unwrap_or_default()
    }

    fn chunk_len(&self) -> usize {
        self.chunk.map_or(0, |body| self.filter.body_size(body))
    }

    fn replace_chunk(&self, bytes: &[u8]) {
        if let Some(body) = self.chunk {
            self.filter.clear_body(body);
            self.filter.append_to_body(body, bytes);
        }
    }

    fn set_request_header(&self, name: &str, value: &str) {
        self.filter.set_header(HeaderMap::Request, name, value);
    }

    fn remove_request_header(&self, name: &str) {
        self.filter.set_header(HeaderMap::Request, name, "");
    }

    /// With the prefix that Envoy gives a wasm module's, so that one log format serves both.
    fn set_log_field(&self, name: &str, value: &str) {
        self.filter.set_state(&["wasm.", name].concat(), value);
    }
}
