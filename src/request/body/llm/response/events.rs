//! Finds the JSON in server-sent events, and takes out what `include_usage` added to them.

use core::mem;

use super::UsageChunk;
use super::report::{Edit, Report};
use crate::prelude::*;
use crate::request::body::llm::json::Scanner;

const DATA_FIELD: &[u8] = b"data:";
/// A longer event is forwarded as it comes, with no edit. A usage chunk has under 1 KB.
const MAX_HELD_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Line {
    /// The line so far is this many bytes of `data:`.
    Start(usize),
    Data,
    /// A comment or another field.
    Other,
}

/// Where the line feed of a CR LF goes. A CR alone ends a line too, so the event cannot wait for it.
#[derive(Clone, Copy, Debug)]
enum LineFeed {
    InEvent,
    AfterForwarded,
    AfterDropped,
}

#[derive(Debug)]
pub struct EventStream {
    usage_chunk: UsageChunk,
    line: Line,
    /// Set just after a CR.
    line_feed: Option<LineFeed>,
    scanner: Scanner,
    has_data: bool,
    event_length: usize,
    /// The event so far, if it may have to be edited.
    held: Vec<u8>,
}

impl EventStream {
    pub fn new(usage_chunk: UsageChunk) -> EventStream {
        EventStream {
            usage_chunk,
            line: Line::Start(0),
            line_feed: None,
            scanner: Scanner::default(),
            has_data: false,
            event_length: 0,
            held: Vec::new(),
        }
    }

    pub fn push(&mut self, mut bytes: &[u8], report: &mut Report, out: &mut Vec<u8>) {
        while !bytes.is_empty() {
            if let Some(place) = self.line_feed.take()
                && let Some(rest) = bytes.strip_prefix(b"\n")
            {
                bytes = rest;
                match place {
                    LineFeed::InEvent => self.hold(b"\n", out),
                    LineFeed::AfterForwarded if self.usage_chunk == UsageChunk::Drop => {
                        out.push(b'\n')
                    }
                    LineFeed::AfterForwarded | LineFeed::AfterDropped => {}
                }
                continue;
            }

            let length = memchr::memchr2(b'\n', b'\r', bytes).map_or(bytes.len(), |end| end + 1);
            let (piece, rest) = bytes.split_at(length);
            bytes = rest;
            let is_blank_line = self.line == Line::Start(0) && matches!(piece, b"\n" | b"\r");
            self.read_line(piece, report);
            self.hold(piece, out);
            if let Some(&ending @ (b'\n' | b'\r')) = piece.last() {
                self.line = Line::Start(0);
                // A comment that keeps the connection open may come with no blank line after it.
                let is_complete = is_blank_line || self.held.starts_with(b":");
                let place =
                    if is_complete { self.end_event(report, out) } else { LineFeed::InEvent };
                self.line_feed = (ending == b'\r').then_some(place);
            }
        }
    }

    /// Some servers end their last event with no blank line.
    pub fn finish(&mut self, report: &mut Report, out: &mut Vec<u8>) {
        self.end_event(report, out);
    }

    /// Reads a piece of one line, with its ending if that has come.
    fn read_line(&mut self, piece: &[u8], report: &mut Report) {
        let mut rest = piece;
        while let (Line::Start(matched), [byte, after @ ..]) = (self.line, rest) {
            rest = after;
            self.line = if DATA_FIELD.get(matched) != Some(byte) {
                Line::Other
            } else if matched + 1 == DATA_FIELD.len() {
                Line::Data
            } else {
                Line::Start(matched + 1)
            };
        }
        if self.line == Line::Data {
            self.has_data = true;
            let offset = self.event_length.saturating_add(piece.len() - rest.len());
            report.scan(&mut self.scanner, rest, offset);
        }
    }

    fn hold(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        self.event_length = self.event_length.saturating_add(bytes.len());
        if self.usage_chunk == UsageChunk::Keep {
            return;
        }
        if self.event_length <= MAX_HELD_BYTES {
            self.held.extend(bytes);
        } else {
            out.append(&mut self.held);
            out.extend(bytes);
        }
    }

    /// Usage on a chunk that also has a choice stays, because the providers that put it there send it unasked.
    fn end_event(&mut self, report: &mut Report, out: &mut Vec<u8>) -> LineFeed {
        if mem::take(&mut self.has_data) {
            self.scanner = Scanner::default();
        }
        self.event_length = 0;
        match report.take_edit() {
            Edit::Drop if !self.held.is_empty() => {
                self.held.clear();
                return LineFeed::AfterDropped;
            }
            Edit::Remove(member) if self.held.get(member.clone()).is_some_and(is_on_one_line) => {
                self.held.drain(member);
            }
            _ => {}
        }
        out.append(&mut self.held);
        LineFeed::AfterForwarded
    }
}

fn is_on_one_line(bytes: &[u8]) -> bool {
    !bytes.iter().any(|byte| matches!(byte, b'\n' | b'\r'))
}
