//! The current request, fetched from the host a part at a time and only when asked for.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use levee::adapter::Headers;
use levee::terms::OwnLimit;

use crate::host::Body;
use crate::{certificates, claims, host, pairs, traffic_server};

/// Something for each of the host's streams. A `BTreeMap` would add 8 KB to the module for each type of value.
pub type ByStream<T> = hashbrown::HashMap<u32, T, rustc_hash::FxBuildHasher>;

#[derive(Default)]
pub struct HostStream {
    source_address: OnceCell<Option<Vec<u8>>>,
    /// All at once: one call costs about as much as a single header, and shows repeated ones.
    headers: OnceCell<Rc<Headers>>,
    metadata: OnceCell<Option<Vec<u8>>>,
    certificate: OnceCell<Option<Vec<u8>>>,
    is_certificate_verified: OnceCell<bool>,
    /// The body that the running callback has a piece of, and that piece's size.
    chunk: Cell<Option<(Body, usize)>>,
    is_end: bool,
}

impl HostStream {
    /// For a callback with headers. `is_end` tells that nothing follows them.
    pub fn at_headers(is_end: bool) -> HostStream {
        HostStream { is_end, ..HostStream::default() }
    }

    /// For a callback with a piece of a body.
    pub fn at_chunk(body: Body, size: usize, is_end: bool) -> HostStream {
        HostStream { chunk: Cell::new(Some((body, size))), is_end, ..HostStream::default() }
    }

    /// Answers from these headers, since the host no longer shows those that have gone on.
    pub fn use_headers(&self, kept: &Rc<Headers>) {
        self.headers.get_or_init(|| Rc::clone(kept));
    }

    pub fn all_headers(&self) -> &Rc<Headers> {
        self.headers.get_or_init(|| {
            let bytes = if traffic_server::is_host() {
                traffic_server::pseudo_headers()
            } else {
                host::request_headers()
            };
            let mut places = Vec::with_capacity(32);
            places.extend(pairs::decode(&bytes));
            Rc::new(Headers::new(bytes, places))
        })
    }
}

impl levee::Request for HostStream {
    fn source_address(&self) -> Option<&[u8]> {
        self.source_address
            .get_or_init(|| {
                let address = host::property(b"source\0address");
                if traffic_server::is_host() {
                    address.map(traffic_server::without_port)
                } else {
                    address
                }
            })
            .as_deref()
    }

    fn headers(&self, name: &str) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
        self.all_headers().values(name)
    }

    fn headers_in_any_spelling(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.all_headers().values_in_any_spelling(name)
    }

    fn claim(&self, name: &str) -> Option<Cow<'_, [u8]>> {
        claims::find(self.metadata.get_or_init(|| host::property(b"metadata")).as_deref()?, name)
    }

    fn claimed_limits(&self, name: &str, each: &mut dyn FnMut(&[u8], OwnLimit)) {
        if let Some(metadata) = self.metadata.get_or_init(|| host::property(b"metadata")) {
            claims::limits(metadata, name, each);
        }
    }

    fn certificate(&self) -> Option<&[u8]> {
        let identity = self.presented_certificate()?;
        let is_verified = *self.is_certificate_verified.get_or_init(certificates::is_verified);
        is_verified.then_some(identity)
    }

    fn presented_certificate(&self) -> Option<&[u8]> {
        self.certificate.get_or_init(certificates::identity).as_deref()
    }
}

impl levee::Response for HostStream {
    fn status(&self) -> Option<u16> {
        host::response_status()
    }

    fn response_header(&self, name: &str) -> Option<Vec<u8>> {
        host::response_header(name)
    }

    fn trailer(&self, name: &str) -> Option<Vec<u8>> {
        host::response_trailer(name)
    }

    fn take_trailer(&self, name: &str) -> Option<Vec<u8>> {
        host::take_response_trailer(name)
    }

    fn take_header(&self, name: &str) -> Option<Vec<u8>> {
        host::take_response_header(name)
    }

    fn set_header(&self, name: &str, value: &str) {
        host::set_response_header(name, value);
    }
}

impl levee::Stream for HostStream {
    fn is_end(&self) -> bool {
        self.is_end
    }

    fn chunk(&self) -> Vec<u8> {
        match self.chunk.get() {
            Some((body, size)) if size > 0 => host::chunk(body, size),
            _ => Vec::new(),
        }
    }

    fn chunk_len(&self) -> usize {
        self.chunk.get().map_or(0, |(_, size)| size)
    }

    fn replace_chunk(&self, bytes: &[u8]) {
        if let Some((body, size)) = self.chunk.get() {
            host::replace_chunk(body, size, bytes);
            self.chunk.set(Some((body, bytes.len())));
        }
    }

    fn set_request_header(&self, name: &str, value: &str) {
        host::set_request_header(name, value);
    }

    fn remove_request_header(&self, name: &str) {
        host::remove_request_header(name);
    }

    fn set_log_field(&self, name: &str, value: &str) {
        host::set_filter_state(name, value);
    }
}
