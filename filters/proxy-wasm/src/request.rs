//! The current request, fetched from the host a part at a time and only when asked for.

use std::cell::OnceCell;
use std::ops::Range;

use proxy_wasm::types::MapType;

use crate::{host, pairs};

/// What Envoy's `jwt_authn` filter has verified, by each provider's `payload_in_metadata`.
const JWT_PAYLOADS: &[u8] = b"metadata\0filter_metadata\0envoy.filters.http.jwt_authn";

/// In the order that Envoy's own RBAC tries them.
const CERTIFICATE_IDENTITIES: [&[u8]; 3] = [
    b"connection\0uri_san_peer_certificate",
    b"connection\0dns_san_peer_certificate",
    b"connection\0subject_peer_certificate",
];

struct Headers {
    bytes: Vec<u8>,
    places: Vec<(Range<usize>, Range<usize>)>,
}

#[derive(Default)]
pub struct HostRequest {
    source_address: OnceCell<Option<Vec<u8>>>,
    /// All at once: one call costs about as much as a single header, and shows repeated ones.
    headers: OnceCell<Headers>,
    jwt_payloads: OnceCell<Option<Vec<u8>>>,
    certificate: OnceCell<Option<Vec<u8>>>,
}

impl levee::Request for HostRequest {
    fn source_address(&self) -> Option<&[u8]> {
        self.source_address.get_or_init(|| host::property(b"source\0address")).as_deref()
    }

    fn headers(&self, name: &str) -> impl DoubleEndedIterator<Item = &[u8]> {
        let Headers { bytes, places } = self.headers.get_or_init(|| {
            let bytes = host::headers(MapType::HttpRequestHeaders);
            let mut places = Vec::with_capacity(32);
            places.extend(pairs::decode(&bytes));
            Headers { places, bytes }
        });
        let is_named = move |place: &Range<usize>| {
            place.len() == name.len() && bytes.get(place.clone()) == Some(name.as_bytes())
        };
        places
            .iter()
            .filter(move |(key, _)| is_named(key))
            .filter_map(|(_, value)| bytes.get(value.clone()))
    }

    fn claim(&self, name: &str) -> Option<&[u8]> {
        let payloads = self.jwt_payloads.get_or_init(|| host::property(JWT_PAYLOADS)).as_deref()?;
        pairs::entries(payloads).find_map(|(_, payload)| nested(payload, name.as_bytes()))
    }

    fn certificate(&self) -> Option<&[u8]> {
        self.certificate
            .get_or_init(|| CERTIFICATE_IDENTITIES.into_iter().find_map(host::property))
            .as_deref()
    }
}

/// A dot in `path` may separate levels or belong to a name, as in `https://example.com/plan`.
fn nested<'m>(map: &'m [u8], path: &[u8]) -> Option<&'m [u8]> {
    pairs::entries(map).find_map(|(name, value)| match path.strip_prefix(name)? {
        [] => Some(value).filter(|value| !value.is_empty()),
        [b'.', rest @ ..] => nested(value, rest),
        _ => None,
    })
}
