//! Makes a streamed OpenAI request ask for its usage, while the request passes through.

use core::mem;

use super::json::{Scanner, Token};
use crate::prelude::*;

/// The most that is held back in each of the rewriter's buffers.
const MAX_HELD_BYTES: usize = 64 << 10;
const OPTIONS_KEY: &[u8] = br#""stream_options":"#;
const INCLUDE_USAGE: &[u8] = br#""include_usage":true"#;

/// Sets `stream_options.include_usage` in a request that has `"stream": true`, and keeps its other
/// options. It is for paths that end in `/completions`.
///
/// Every other request comes out byte for byte, with one exception. `stream` may come last, so
/// everything from `stream_options` on is held back. If 64 KB pass with no `"stream": false`, only
/// `stream_options` stays held, and becomes the last member even if the request is not streamed.
///
/// A request with a top-level key or a `stream_options` of over 64 KB is not made to ask.
#[derive(Debug, Default)]
pub struct RequestRewriter {
    scanner: Scanner,
    editor: Editor,
}

impl RequestRewriter {
    /// Appends the bytes that can be forwarded to `out`. The last of them come with the request's closing brace.
    pub fn push(&mut self, chunk: &[u8], out: &mut Vec<u8>) {
        for piece in chunk.chunks(MAX_HELD_BYTES) {
            let mut taken = 0;
            if self.editor.phase != Phase::Done {
                self.scanner.scan(piece, |token, place| {
                    if place.depth <= 1 && self.editor.phase != Phase::Done {
                        // The comma or brace after a member is no part of that member.
                        let end = place.end - usize::from(ends_member(token, place.depth));
                        self.editor.take(piece.get(taken..end).unwrap_or_default(), out);
                        taken = end;
                        self.editor.read(token, place.depth, out);
                    }
                });
            }
            self.editor.take(piece.get(taken..).unwrap_or_default(), out);
        }
    }

    /// Appends what is still held when the body ends, which is nothing unless its JSON breaks off.
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        self.editor.release(out);
    }

    /// Whether the response will have a usage chunk that the client did not ask for. This is known once
    /// the closing brace has been pushed.
    pub fn has_added_usage(&self) -> bool {
        self.editor.has_added_usage
    }
}

/// Whether the token ends a member of the outermost object.
fn ends_member(token: Token, depth: usize) -> bool {
    matches!((token, depth), (Token::Comma, 1) | (Token::Close, 0))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    BeforeObject,
    /// Before the end of a top-level key.
    Key,
    Options,
    Stream,
    OtherMember,
    /// Everything else passes untouched.
    Done,
}

#[derive(Debug, Default)]
struct Editor {
    phase: Phase,
    /// The current member with the comma before it, while it is or may be `stream_options`.
    member: Vec<u8>,
    /// The last whole `stream_options`, which has been taken out of the request.
    options: Option<Options>,
    held: Option<Held>,
    has_written_member: bool,
    is_streamed: Option<bool>,
    has_added_usage: bool,
}

/// The request from its first `stream_options` on, in both of the forms that may be forwarded.
#[derive(Debug)]
struct Held {
    original: Vec<u8>,
    without_options: Vec<u8>,
}

impl Editor {
    /// Takes the request's next bytes, which all belong to the current phase.
    fn take(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        match self.phase {
            Phase::Key | Phase::Options => self.member.extend(bytes),
            _ => self.destination(out).extend(bytes),
        }
        if let Some(held) = &mut self.held {
            held.original.extend(bytes);
            if held.original.len() > MAX_HELD_BYTES {
                if self.is_streamed == Some(false)
                    || self.options.as_ref().is_some_and(Options::is_final)
                {
                    return self.release(out);
                }
                out.append(&mut held.without_options);
                self.held = None;
            }
        }
        if self.member.len() > MAX_HELD_BYTES {
            self.release(out);
        }
    }

    /// Moves to the phase that follows a token of the outermost object.
    fn read(&mut self, token: Token, depth: usize, out: &mut Vec<u8>) {
        match (self.phase, token) {
            (Phase::Done, _) => {}
            (Phase::BeforeObject, Token::OpenObject) => self.phase = Phase::Key,
            (Phase::Key, Token::Key { name: b"stream_options", .. }) => {
                self.phase = Phase::Options;
                if self.options.is_none() {
                    self.held =
                        Some(Held { original: self.member.clone(), without_options: Vec::new() });
                }
            }
            (Phase::Key, Token::Key { name, .. }) => {
                self.phase = if name == b"stream" { Phase::Stream } else { Phase::OtherMember };
                let member = mem::take(&mut self.member);
                self.write_member(&member, out);
            }
            (Phase::BeforeObject | Phase::Key, _) => self.release(out),
            (Phase::Stream, Token::Word(word)) => self.is_streamed = Some(word == b"true"),
            (phase, _) if ends_member(token, depth) => {
                if phase == Phase::Options {
                    let is_repeated = self.options.is_some();
                    self.options = Some(Options::parse(mem::take(&mut self.member), is_repeated));
                }
                self.phase = Phase::Key;
                if token == Token::Close {
                    self.close(out);
                }
            }
            _ => {}
        }
    }

    /// Writes `stream_options` before the closing brace.
    fn close(&mut self, out: &mut Vec<u8>) {
        if self.is_streamed != Some(true) || self.options.as_ref().is_some_and(Options::is_final) {
            return self.release(out);
        }
        if let Some(held) = self.held.take() {
            out.extend(held.without_options);
        }
        let options = self.options.take().unwrap_or_default();
        self.write_member(&[OPTIONS_KEY, b"{", &options.others, INCLUDE_USAGE, b"}"].concat(), out);
        self.has_added_usage = !options.includes_usage;
        self.phase = Phase::Done;
    }

    /// Forwards all that is held with no edit, and stops reading.
    fn release(&mut self, out: &mut Vec<u8>) {
        self.phase = Phase::Done;
        let (options, member) = (self.options.take(), mem::take(&mut self.member));
        if let Some(held) = self.held.take() {
            return out.extend(held.original);
        }
        if let Some(options) = options {
            self.write_member(&options.member, out);
        }
        if !member.is_empty() {
            self.write_member(&member, out);
        }
    }

    /// Writes a member or its start. It needs a comma unless it is now the first, wherever it was before.
    fn write_member(&mut self, member: &[u8], out: &mut Vec<u8>) {
        let needs_comma = mem::replace(&mut self.has_written_member, true);
        let destination = self.destination(out);
        if needs_comma {
            destination.push(b',');
        }
        destination.extend(member.strip_prefix(b",").unwrap_or(member));
    }

    fn destination<'a>(&'a mut self, out: &'a mut Vec<u8>) -> &'a mut Vec<u8> {
        match &mut self.held {
            Some(held) => &mut held.without_options,
            None => out,
        }
    }
}

/// A `stream_options` member.
#[derive(Debug, Default)]
struct Options {
    member: Vec<u8>,
    /// The options besides `include_usage`, each with a comma after it.
    others: Vec<u8>,
    /// The last value of `include_usage`, which is the one that most parsers keep.
    includes_usage: bool,
    /// Whether this member or its `include_usage` repeats an earlier one.
    is_repeated: bool,
    /// Whether it is neither an object nor `null`, so that the origin will refuse it.
    is_invalid: bool,
}

impl Options {
    fn parse(member: Vec<u8>, is_repeated: bool) -> Options {
        let mut options = Options { is_repeated, ..Options::default() };
        let value = member.strip_prefix(b",").unwrap_or(&member);
        let text = [b"{", value, b"}"].concat();
        let (mut start, mut has_usage_key) = (0, false);
        let mut is_usage_key = None;
        Scanner::default().scan(&text, |token, place| match (token, place.depth) {
            (Token::Word(b"null"), 1) => {}
            (Token::Word(_) | Token::Text { .. } | Token::OpenArray, 1) => {
                options.is_invalid = true
            }
            (Token::OpenObject, 1) => start = place.end,
            (Token::Key { name: b"include_usage", .. }, 2) => {
                options.is_repeated |= mem::replace(&mut has_usage_key, true);
                options.includes_usage = false;
                is_usage_key = Some(true);
            }
            (Token::Key { .. }, 2) => is_usage_key = Some(false),
            (Token::Word(b"true"), 2) if is_usage_key == Some(true) => {
                options.includes_usage = true
            }
            (Token::Comma, 2) | (Token::Close, 1) => {
                if is_usage_key.take() == Some(false) {
                    options.others.extend(text.get(start..place.end - 1).unwrap_or_default());
                    options.others.push(b',');
                }
                start = place.end;
            }
            _ => {}
        });
        Options { member, ..options }
    }

    /// Whether the request is to be forwarded as it is, even if it is streamed.
    fn is_final(&self) -> bool {
        self.is_invalid || (self.includes_usage && !self.is_repeated)
    }
}
