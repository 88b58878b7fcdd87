//! The values that conditions are compared with. Each part of a request is read and folded at most once.

use core::ops::Range;

use super::Caller;
use crate::config::Entry;
use crate::prelude::*;
use crate::request::key::Part;
use crate::request::letter_case::push_folded;
use crate::request::{self, Request};
use crate::sort::sort;

/// What has been read of the current request. Its lists are kept between requests, to spare allocations.
#[derive(Clone, Debug, Default)]
pub struct Values {
    /// Every part that a condition names, sorted.
    parts: Vec<Part>,
    /// For each of `parts` that has been read, its places in `spans`, and whether it may be absent.
    read: Vec<Option<(Range<usize>, bool)>>,
    /// The place of each value in `text`.
    spans: Vec<Range<usize>>,
    text: Vec<u8>,
    /// The same for the last `path:NAME` that was read, which differs from one policy to the next.
    segment_spans: Vec<Range<usize>>,
    segment_text: Vec<u8>,
}

/// The ways in which an origin could read one part of a request.
#[derive(Clone, Copy, Default)]
pub struct Readings<'a> {
    spans: &'a [Range<usize>],
    text: &'a [u8],
    /// It can be true beside values, as for a header that is empty or sent under another spelling.
    pub may_be_absent: bool,
}

impl<'a> Readings<'a> {
    /// Each value, in lower case.
    pub fn values(self) -> impl Iterator<Item = &'a [u8]> {
        self.spans.iter().filter_map(move |span| self.text.get(span.clone()))
    }
}

impl Values {
    pub fn new<'p>(parts: impl Iterator<Item = &'p Part>) -> Values {
        let mut parts: Vec<Part> = parts.cloned().collect();
        sort(&mut parts);
        parts.dedup();
        Values { read: vec![None; parts.len()], parts, ..Values::default() }
    }

    pub fn start_request(&mut self) {
        self.read.fill(None);
        self.spans.clear();
        self.text.clear();
    }

    pub fn for_entry(&mut self, entry: &Entry, caller: &Caller<impl Request>) -> Readings<'_> {
        let Part::PathSegment(name) = &entry.part else { return self.of(&entry.part, caller) };
        let Values { segment_spans: spans, segment_text: text, .. } = self;
        spans.clear();
        text.clear();
        for segment in entry.path_reader.segments(name, request::path(caller.request)) {
            let start = text.len();
            push_folded(&segment, text);
            spans.push(start..text.len());
        }
        let may_be_absent = spans.is_empty() || spans.iter().any(Range::is_empty);
        Readings { spans, text, may_be_absent }
    }

    pub fn of(&mut self, part: &Part, caller: &Caller<impl Request>) -> Readings<'_> {
        let Values { parts, read, spans, text, .. } = self;
        let known = parts.binary_search(part).ok().and_then(|position| read.get_mut(position));
        let Some(known) = known else { return Readings::default() };
        let (places, may_be_absent) = known.get_or_insert_with(|| {
            let first = spans.len();
            let is_certain = caller.read_every_value(part, &mut |value| {
                let start = text.len();
                push_folded(value, text);
                spans.push(start..text.len());
            });
            let own = spans.get(first..).unwrap_or_default();
            let may_be_absent = !is_certain || own.is_empty() || own.iter().any(Range::is_empty);
            (first..spans.len(), may_be_absent)
        });
        let spans = spans.get(places.clone()).unwrap_or_default();
        Readings { spans, text, may_be_absent: *may_be_absent }
    }
}
