use std::borrow::Cow;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use levee::request::body::llm::{
    Charge, Estimate, RequestReader, ResponseReader, Usage, UsageChunk,
};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;

pub const CHAT: &str = "/v1/chat/completions";
pub const EVENTS: &str = "text/event-stream; charset=utf-8";
pub const JSON: &str = "application/json";
pub const DEFAULT_OUTPUT: u64 = 4_096;

pub struct Headers<'a>(pub Vec<(&'a str, &'a str)>);

impl<'a> Headers<'a> {
    pub fn post(path: &'a str) -> Headers<'a> {
        Headers(vec![(":method", "POST"), (":path", path)])
    }

    pub fn with(mut self, name: &'a str, value: &'a str) -> Headers<'a> {
        self.0.push((name, value));
        self
    }

    pub fn estimate(&self, body: impl AsRef<[u8]>) -> Estimate {
        let mut reader = RequestReader::new(self);
        reader.push(body.as_ref());
        reader.estimate(Some(body.as_ref().len() as u64), DEFAULT_OUTPUT)
    }
}

impl levee::Request for Headers<'_> {
    fn source_address(&self) -> Option<&[u8]> {
        None
    }

    fn headers(&self, name: &str) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
        self.0.iter().filter(move |header| header.0 == name).map(|header| header.1.as_bytes())
    }

    fn claim(&self, _: &str) -> Option<Cow<'_, [u8]>> {
        None
    }

    fn certificate(&self) -> Option<&[u8]> {
        None
    }
}

pub fn reserved() -> Estimate {
    Estimate { input: 77, output: 5_000, ..Estimate::default() }
}

pub fn usage(input: u64, output: u64) -> Usage {
    Usage { input, output, ..Usage::default() }
}

pub fn reader(content_type: &str, encoding: &str) -> ResponseReader {
    ResponseReader::new(200, content_type.as_bytes(), encoding.as_bytes(), UsageChunk::Keep)
}

/// Reads a response to its end, and returns its charge and what the reader wrote.
pub fn read_all(mut reader: ResponseReader, chunks: &[&[u8]]) -> (Charge, Vec<u8>) {
    let mut out = Vec::new();
    for chunk in chunks {
        reader.push(chunk, &mut out);
    }
    reader.finish(&mut out);
    (reader.charge(&reserved()), out)
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn seeded(cases: u32) -> Config {
    Config { rng_seed: RngSeed::Fixed(1), cases, failure_persistence: None, ..Config::default() }
}

pub fn chunk_sizes() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(prop_oneof![1..4usize, 1..300usize], 1..8)
}

/// Cuts the bytes into chunks of these sizes, over and over.
pub fn cut<'a>(mut bytes: &'a [u8], sizes: &[usize]) -> Vec<&'a [u8]> {
    let (mut chunks, mut sizes) = (Vec::new(), sizes.iter().cycle());
    while !bytes.is_empty() {
        let (chunk, rest) = bytes.split_at(bytes.len().min(*sizes.next().unwrap()));
        chunks.push(chunk);
        bytes = rest;
    }
    chunks
}

/// Any JSON value, whose objects have keys from `keys`.
pub fn json_values(keys: &'static str) -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        (0..5_000u64).prop_map(Value::from),
        (-1e30..1e30f64).prop_map(Value::from),
        "(?s)(.|[\"\\\\{}\\[\\],:\n\t\u{8}\u{c}\r\u{1}]){0,20}".prop_map(Value::from),
    ];
    leaf.prop_recursive(5, 40, 5, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
            prop::collection::vec((keys, inner), 0..5).prop_map(Value::from_iter),
        ]
    })
}

/// The bytes with some of them overwritten, mostly by ones that mean something to a reader.
pub fn damaged(bytes: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), prop::sample::select(&b"{}[]\",:\\\r\n 0"[..])];
    let edits = prop::collection::vec((any::<prop::sample::Index>(), byte), 0..5);
    (bytes, edits).prop_map(|(mut bytes, edits)| {
        for (index, byte) in edits {
            *index.get_mut(&mut bytes) = byte;
        }
        bytes
    })
}
