//! Finds the JSON in Bedrock's binary event stream.
//!
//! A message has a prelude, headers, a payload and a checksum. The prelude is three big-endian numbers of
//! four bytes: the message's length, the headers' length and a checksum. Only payloads are read, since their
//! shape says all that the headers do. Checking the checksums is left to the client.

use super::report::Report;
use crate::prelude::*;
use crate::request::body::llm::json::{Scanner, Token};

const PRELUDE_BYTES: usize = 12;
const CHECKSUM_BYTES: usize = 4;

#[derive(Debug, Default)]
pub struct BedrockStream {
    part: Part,
    prelude: Vec<u8>,
    payload: Payload,
}

/// Each number is how many bytes of that part are still to come.
#[derive(Clone, Copy, Debug, Default)]
enum Part {
    #[default]
    Prelude,
    Headers {
        left: usize,
        payload: usize,
    },
    Payload {
        left: usize,
    },
    Checksum {
        left: usize,
    },
    /// The lengths were impossible, so the next message cannot be found.
    Lost,
}

impl BedrockStream {
    pub fn push(&mut self, mut bytes: &[u8], report: &mut Report) {
        while !bytes.is_empty() {
            let wanted = match self.part {
                Part::Prelude => PRELUDE_BYTES - self.prelude.len(),
                Part::Headers { left, .. } | Part::Payload { left } | Part::Checksum { left } => {
                    left
                }
                Part::Lost => return,
            };
            let (piece, rest) = bytes.split_at(wanted.min(bytes.len()));
            bytes = rest;
            match self.part {
                Part::Prelude => self.prelude.extend(piece),
                Part::Payload { .. } => self.payload.push(piece, report),
                _ => {}
            }
            self.part = match (self.part, wanted - piece.len()) {
                (Part::Prelude, 0) => self.start_message().unwrap_or(Part::Lost),
                (Part::Headers { payload, .. }, 0) => Part::Payload { left: payload },
                (Part::Payload { .. }, 0) => Part::Checksum { left: CHECKSUM_BYTES },
                (Part::Checksum { .. }, 0) => Part::Prelude,
                (Part::Headers { payload, .. }, left) => Part::Headers { left, payload },
                (Part::Payload { .. }, left) => Part::Payload { left },
                (Part::Checksum { .. }, left) => Part::Checksum { left },
                (Part::Prelude | Part::Lost, _) => self.part,
            };
        }
    }

    fn start_message(&mut self) -> Option<Part> {
        let ([total, headers, _], _) = self.prelude.as_chunks() else { return None };
        let [total, headers] = [total, headers].map(|length| u32::from_be_bytes(*length) as usize);
        self.prelude.clear();
        self.payload = Payload::default();
        let payload = total.checked_sub(headers)?.checked_sub(PRELUDE_BYTES + CHECKSUM_BYTES)?;
        Some(Part::Headers { left: headers, payload })
    }
}

#[derive(Debug, Default)]
struct Payload {
    scanner: Scanner,
    /// Whether the current top-level key is `bytes`. InvokeModel wraps each of the model's own events in
    /// base64 under that key.
    is_wrapped: bool,
    base64: Base64,
    wrapped_scanner: Scanner,
}

impl Payload {
    fn push(&mut self, json: &[u8], report: &mut Report) {
        self.scanner.scan(json, |token, place| match token {
            Token::Text { piece, .. } if self.is_wrapped => {
                for text in piece.chunks(4 << 10) {
                    report.scan(&mut self.wrapped_scanner, &self.base64.decode(text), 0);
                }
            }
            _ => {
                if let Token::Key { name, .. } = token {
                    self.is_wrapped = place.depth == 1 && name == b"bytes";
                }
                report.read(token, place, 0);
            }
        });
    }
}

/// Decodes base64 that is cut anywhere. Libraries take only whole groups of four characters.
#[derive(Debug, Default)]
struct Base64 {
    bits: u32,
    bit_count: u32,
}

impl Base64 {
    fn decode(&mut self, text: &[u8]) -> Vec<u8> {
        let mut decoded = Vec::with_capacity(text.len());
        for &character in text {
            let value = match character {
                b'A'..=b'Z' => character - b'A',
                b'a'..=b'z' => character - b'a' + 26,
                b'0'..=b'9' => character - b'0' + 52,
                b'+' => 62,
                b'/' => 63,
                _ => continue,
            };
            self.bits = (self.bits << 6) | u32::from(value);
            self.bit_count += 6;
            if self.bit_count >= 8 {
                self.bit_count -= 8;
                decoded.push((self.bits >> self.bit_count) as u8);
            }
        }
        decoded
    }
}
