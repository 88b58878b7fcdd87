//! A stream of which only the peer's address is known, as for a connection.

use alloc::borrow::Cow;

use crate::prelude::*;
use crate::request::{Request, Response, Stream};

pub struct Peer(pub Vec<u8>);

impl Request for Peer {
    fn source_address(&self) -> Option<&[u8]> {
        Some(&self.0)
    }

    fn headers(&self, _: &str) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
        core::iter::empty()
    }

    fn claim(&self, _: &str) -> Option<Cow<'_, [u8]>> {
        None
    }

    fn certificate(&self) -> Option<&[u8]> {
        None
    }
}

impl Response for Peer {
    fn status(&self) -> Option<u16> {
        None
    }

    fn response_header(&self, _: &str) -> Option<Vec<u8>> {
        None
    }

    fn trailer(&self, _: &str) -> Option<Vec<u8>> {
        None
    }

    fn take_trailer(&self, _: &str) -> Option<Vec<u8>> {
        None
    }

    fn take_header(&self, _: &str) -> Option<Vec<u8>> {
        None
    }

    fn set_header(&self, _: &str, _: &str) {}
}

impl Stream for Peer {
    fn is_end(&self) -> bool {
        true
    }

    fn chunk(&self) -> Vec<u8> {
        Vec::new()
    }

    fn replace_chunk(&self, _: &[u8]) {}

    fn set_request_header(&self, _: &str, _: &str) {}
    fn remove_request_header(&self, _: &str) {}
    fn set_log_field(&self, _: &str, _: &str) {}
}
