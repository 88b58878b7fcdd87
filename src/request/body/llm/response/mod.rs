//! Reads the usage that a response reports.
//!
//! The bytes pass through three stages. `inflate` undoes the content encoding. `events` or `bedrock`
//! finds the JSON in a stream. `report` reads that JSON.

mod bedrock;
mod counts;
mod events;
mod inflate;
mod name;
mod report;

use bedrock::BedrockStream;
use events::EventStream;
use inflate::Inflater;
use report::Report;

use super::json::Scanner;
use super::usage::{Charge, Estimate, Usage};
use crate::prelude::*;
use crate::request::split_at_byte;

/// Ends an edited stream whose rest cannot be decoded, so that its client does not take it for complete.
/// OpenAI's SDKs raise an error on it. The blank line before it ends any event that was partly forwarded.
const BROKEN_STREAM_EVENT: &[u8] = br#"

data: {"error": {"message": "The proxy could not decompress the rest of the stream.", "type": "server_error", "param": null, "code": "stream_unreadable"}}

"#;

/// What to do with the chunk that `include_usage` adds to a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UsageChunk {
    Keep,
    /// Levee asked for it, and the client does not expect it.
    Drop,
}

/// Which bytes the client is to get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forward {
    /// The origin's own, untouched.
    Original,
    /// Those that the reader writes, which are not compressed. The response must lose its
    /// `Content-Encoding` and `Content-Length`.
    Edited,
}

/// Reads a response of any of the APIs, whole or streamed, and recognises the API by the JSON's shape.
///
/// It reads gzip and deflate, which takes 43 KB. It gives up on a chunk that inflates to over 16 MB.
#[derive(Debug)]
pub struct ResponseReader {
    is_success: bool,
    forward: Forward,
    decoding: Decoding,
    framing: Framing,
    report: Report,
}

#[derive(Debug)]
enum Decoding {
    Identity,
    Inflate(Inflater),
    /// The encoding is unknown, or the data is corrupt or inflates too far.
    Unreadable,
}

#[derive(Debug)]
enum Framing {
    /// The content type does not say, so the first byte will.
    Unknown,
    /// One JSON value, an array of them, or JSON Lines.
    Json(Scanner),
    Events(EventStream),
    Bedrock(BedrockStream),
    /// Audio or a picture.
    Opaque,
}

impl ResponseReader {
    /// A header that is absent is given as empty.
    pub fn new(
        status: u16,
        content_type: &[u8],
        content_encoding: &[u8],
        usage_chunk: UsageChunk,
    ) -> ResponseReader {
        let decoding = match content_encoding.trim_ascii().to_ascii_lowercase().as_slice() {
            b"" | b"identity" => Decoding::Identity,
            b"gzip" | b"x-gzip" => Decoding::Inflate(Inflater::gzip()),
            b"deflate" => Decoding::Inflate(Inflater::deflate()),
            _ => Decoding::Unreadable,
        };
        let is_success = (200..300).contains(&status);
        let media_type = split_at_byte(content_type, b';').0.trim_ascii().to_ascii_lowercase();
        let is_edited = usage_chunk == UsageChunk::Drop
            && is_success
            && media_type == b"text/event-stream"
            && !matches!(decoding, Decoding::Unreadable);
        let framing = match split_at_byte(&media_type, b'/').0 {
            _ if is_edited => Framing::Events(EventStream::new(UsageChunk::Drop)),
            b"audio" | b"image" | b"video" => Framing::Opaque,
            _ => Framing::Unknown,
        };
        let forward = if is_edited { Forward::Edited } else { Forward::Original };
        ResponseReader { is_success, forward, decoding, framing, report: Report::default() }
    }

    /// This is known from the start, while the response's headers can still be changed.
    pub fn forward(&self) -> Forward {
        self.forward
    }

    /// Under [`Forward::Edited`], appends the bytes for the client to `out`. Otherwise it leaves `out` alone.
    pub fn push(&mut self, chunk: &[u8], out: &mut Vec<u8>) {
        let mut read = |bytes: &[u8]| self.framing.push(bytes, &mut self.report, out);
        match &mut self.decoding {
            Decoding::Identity => read(chunk),
            Decoding::Inflate(inflater) => {
                if inflater.push(chunk, &mut read).is_err() {
                    self.decoding = Decoding::Unreadable;
                    if self.forward == Forward::Edited {
                        // The event that broke off is dropped.
                        self.framing = Framing::Opaque;
                        out.extend(BROKEN_STREAM_EVENT);
                    }
                }
            }
            Decoding::Unreadable => {}
        }
    }

    /// Whether the rest of the body cannot be decoded.
    fn is_unreadable(&self) -> bool {
        matches!(self.decoding, Decoding::Unreadable)
    }

    /// Tells the reader that the origin has ended the body, and appends any unfinished event to `out`.
    /// It is not for a response that breaks off, or whose client leaves.
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        if let Framing::Events(events) = &mut self.framing {
            events.finish(&mut self.report, out);
        }
        if !self.is_unreadable() {
            self.report.finish();
        }
    }

    /// What to charge if the response ends here.
    ///
    /// Without a full report, a stream is charged for the text that it has shown, estimated high. That
    /// misses reasoning which the provider hides. A response that shows no text, cannot be read or goes on
    /// in the background keeps at least its reservation.
    pub fn charge(&self, estimate: &Estimate) -> Charge {
        let report = &self.report;
        let has_done_no_work = !self.is_success || report.has_run_no_model();
        if estimate.is_free || (has_done_no_work && !report.has_counts()) {
            return Charge::Nothing;
        }
        let usage = report.usage();
        let has_final_output = report.has_final_output();
        if has_final_output && usage.input > 0 {
            return Charge::Reported(usage);
        }

        // Older releases of Ollama leave out the input's count when all of the prompt was cached.
        let input = if usage.input > 0 { usage.input } else { estimate.input };
        let output = if has_final_output {
            usage.output
        } else if report.shows_progress() && !self.is_unreadable() {
            report.estimated_output()
        } else {
            report.estimated_output().max(estimate.output)
        };
        Charge::Estimated(Usage { input, output, ..usage })
    }
}

impl Framing {
    fn push(&mut self, mut bytes: &[u8], report: &mut Report, out: &mut Vec<u8>) {
        if let Framing::Unknown = self {
            // Servers send white space to keep a connection open. The other three bytes are a byte order mark.
            let is_padding = |byte: &&u8| b" \t\r\n\xef\xbb\xbf".contains(byte);
            bytes = bytes.get(bytes.iter().take_while(is_padding).count()..).unwrap_or_default();
            *self = match bytes.first() {
                None => return,
                Some(b'{' | b'[') => Framing::Json(Scanner::default()),
                // A message starts with its length in four bytes, and none reaches 16 MB.
                Some(0) => Framing::Bedrock(BedrockStream::default()),
                Some(_) => Framing::Events(EventStream::new(UsageChunk::Keep)),
            };
        }
        match self {
            Framing::Json(scanner) => report.scan(scanner, bytes, 0),
            Framing::Events(events) => events.push(bytes, report, out),
            Framing::Bedrock(messages) => messages.push(bytes, report),
            Framing::Unknown | Framing::Opaque => {}
        }
    }
}

/// The `Accept-Encoding` to forward in place of the client's, so that the origin picks an encoding that
/// both the client and the reader know. `None` if the client's own will do.
pub fn readable_encodings(accept_encoding: &str) -> Option<String> {
    let is_readable = |entry: &&str| {
        let coding = split_at_byte(entry.as_bytes(), b';').0.trim_ascii().to_ascii_lowercase();
        matches!(coding.as_slice(), b"" | b"gzip" | b"x-gzip" | b"deflate" | b"identity")
    };
    let entries = accept_encoding.split(',').map(str::trim_ascii);
    if entries.clone().all(|entry| is_readable(&entry)) {
        return None;
    }
    let readable = entries.filter(is_readable).collect::<Vec<_>>().join(", ");
    Some(if readable.is_empty() { "identity".into() } else { readable })
}
