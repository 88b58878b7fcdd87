//! A copy of a request's headers, all in one buffer.

use core::ops::Range;

use crate::prelude::*;
use crate::request::is_same_header;

pub struct Headers {
    bytes: Vec<u8>,
    /// Where each name and its value lie.
    places: Vec<(Range<usize>, Range<usize>)>,
}

impl Headers {
    pub fn new(bytes: Vec<u8>, places: Vec<(Range<usize>, Range<usize>)>) -> Headers {
        Headers { bytes, places }
    }

    pub fn copy_of<'a>(pairs: impl Iterator<Item = [&'a [u8]; 2]> + Clone) -> Headers {
        let mut bytes = Vec::with_capacity(pairs.clone().flatten().map(<[u8]>::len).sum());
        let mut add = |text: &[u8]| {
            bytes.extend_from_slice(text);
            bytes.len() - text.len()..bytes.len()
        };
        let places = pairs.map(|[name, value]| (add(name), add(value))).collect();
        Headers { bytes, places }
    }

    /// See [`Request::headers`](crate::Request::headers).
    pub fn values(&self, name: &str) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
        self.values_where(name, |sent, name| sent == name.as_bytes())
    }

    pub fn values_in_any_spelling(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.values_where(name, is_same_header)
    }

    fn values_where(
        &self,
        name: &str,
        is_named: impl Fn(&[u8], &str) -> bool + Clone,
    ) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
        let matches = move |place: &Range<usize>| {
            place.len() == name.len()
                && self.bytes.get(place.clone()).is_some_and(|sent| is_named(sent, name))
        };
        let named = self.places.iter().filter(move |(key, _)| matches(key));
        named.filter_map(|(_, value)| self.bytes.get(value.clone()))
    }
}
