//! The readers of calls to language models. The first byte picks the size of the chunks, which must
//! change no result.

use levee::request::body::llm::{
    Estimate, RequestReader, RequestRewriter, ResponseReader, UsageChunk,
};
use serde_json::Value;

use crate::proxy::Request;

/// Compressed input that is longer could pass the bound on one chunk's work, which does depend on the cuts.
const MAX_COMPRESSED_BYTES: usize = 16_000;

fn chunk_size(byte: u8) -> usize {
    usize::from(byte % 32) + 1
}

pub fn request(bytes: &[u8]) {
    let [size, body @ ..] = bytes else { return };
    let read = |size: usize| {
        let mut reader = RequestReader::new(&Request::of(b"", b"/v1/chat/completions", b""));
        let (mut rewriter, mut out) = (RequestRewriter::default(), Vec::new());
        for chunk in body.chunks(size) {
            reader.push(chunk);
            rewriter.push(chunk, &mut out);
        }
        rewriter.finish(&mut out);
        let estimates = [None, Some(u64::MAX)].map(|length| reader.estimate(length, 4_096));
        (estimates, out, rewriter.has_added_usage())
    };
    let whole = read(usize::MAX);
    assert_eq!(whole, read(chunk_size(*size)));

    let (_, out, has_added_usage) = whole;
    let Ok(mut expected) = serde_json::from_slice::<Value>(body) else { return };
    if has_added_usage {
        expected["stream_options"]["include_usage"] = true.into();
    }
    assert_eq!(serde_json::from_slice::<Value>(&out).unwrap(), expected);
}

/// The second byte picks the encoding, and whether the usage chunk is dropped.
pub fn response(bytes: &[u8]) {
    let [size, mode, body @ ..] = bytes else { return };
    let encoding = ["", "", "gzip", "deflate"][usize::from(mode / 2 % 4)];
    let usage_chunk = [UsageChunk::Keep, UsageChunk::Drop][usize::from(mode % 2)];
    if !encoding.is_empty() && body.len() > MAX_COMPRESSED_BYTES {
        return;
    }
    let read = |size: usize| {
        let mut reader =
            ResponseReader::new(200, b"text/event-stream", encoding.as_bytes(), usage_chunk);
        let mut out = Vec::new();
        for chunk in body.chunks(size) {
            reader.push(chunk, &mut out);
        }
        let if_client_leaves = reader.charge(&Estimate::default());
        reader.finish(&mut out);
        (if_client_leaves, reader.charge(&Estimate::default()), out)
    };
    assert_eq!(read(usize::MAX), read(chunk_size(*size)));
}
