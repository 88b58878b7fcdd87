//! How many tokens a request's prompt has: its text by length, and its attachments by kind.

use core::mem;

use super::name::Name;
use crate::prelude::*;
use crate::request::body::llm::json::Token;
use crate::request::body::llm::tokens::{self, TextSize};

/// What providers add around any prompt.
const OVERHEAD_TOKENS: u64 = 8;
/// Providers scale a picture down, so most take 250 to 1,600 tokens whatever the file's size.
const ATTACHMENT_TOKENS: u64 = 1_600;
/// Gemini counts 32 tokens for a second of audio, which is 16,000 bytes of MP3.
const LONG_MEDIA_BYTES_PER_TOKEN: u64 = 500;
/// Attachments in the unread part of a request are taken to be of this size.
const UNREAD_ATTACHMENT_BYTES: u64 = 4 << 20;
/// The most that is guessed from a length alone. Few models accept more.
const MAX_GUESS: u64 = 1_000_000;

pub fn in_text(bytes: u64) -> u64 {
    tokens::in_unread_text(bytes).min(MAX_GUESS)
}

/// Text compresses to about a quarter of its size.
pub fn in_compressed_text(bytes: u64) -> u64 {
    in_text(bytes.saturating_mul(4))
}

pub fn in_upload(bytes: u64) -> u64 {
    (bytes / LONG_MEDIA_BYTES_PER_TOKEN).clamp(ATTACHMENT_TOKENS, MAX_GUESS)
}

#[derive(Debug, Default)]
pub struct Input {
    text: TextSize,
    /// The tokens of all that is not text: structure, numbers, and the attachments that have ended.
    other_tokens: u64,
    /// The string that is being read, if it is where an API puts an attachment.
    candidate: Option<Candidate>,
    /// The attachment in the current object. Its media type may come before or after it.
    attachment_bytes: Option<u64>,
    is_long_media: bool,
    media_type: Start,
}

/// The first bytes of a string, which are enough to tell `image/` and `data:image/`.
#[derive(Debug, Default)]
struct Start(Vec<u8>);

impl Start {
    fn push(&mut self, piece: &[u8]) {
        self.0.extend(piece.iter().take(b"data:image".len() - self.0.len()));
    }
}

#[derive(Debug, Default)]
struct Candidate {
    start: Start,
    bytes: u64,
    as_text: TextSize,
    /// Base64 and URLs have no spaces and are ASCII. Anthropic puts plain documents in the same field.
    is_text: bool,
}

impl Input {
    pub fn read(&mut self, token: Token, path: &[Name]) {
        let is_setting = path.len() == 1;
        match token {
            Token::Text { piece, is_last } if holds_attachment(path) => {
                self.read_candidate(piece, path);
                if is_last {
                    self.end_candidate();
                }
            }
            Token::Text { piece, is_last } => {
                self.text.add(piece);
                if path.last() == Some(&Name::MediaType) {
                    self.media_type.push(piece);
                    if is_last {
                        self.is_long_media |=
                            !mem::take(&mut self.media_type).0.starts_with(b"image");
                    }
                }
            }
            // The model reads the keys and numbers of a tool's schema, and a prompt may be a list of token ids.
            Token::Key { name, length } if !is_setting => {
                self.text.add(name);
                self.other_tokens += tokens::in_unread_text((length - name.len()) as u64);
            }
            Token::Word(_) | Token::OpenObject if !is_setting => self.other_tokens += 1,
            Token::Close => {
                self.end_attachment();
                self.is_long_media = false;
            }
            _ => {}
        }
    }

    fn read_candidate(&mut self, piece: &[u8], path: &[Name]) {
        let candidate = self.candidate.get_or_insert_default();
        candidate.start.push(piece);
        candidate.bytes += piece.len() as u64;
        candidate.as_text.add(piece);
        candidate.is_text |= !piece.is_ascii() || memchr::memchr(b' ', piece).is_some();
        let start = &candidate.start.0;
        self.is_long_media |= path.iter().any(|name| matches!(name, Name::LongMedia | Name::File))
            || (start.starts_with(b"data:") && !b"data:image".starts_with(start));
    }

    fn end_candidate(&mut self) {
        let Some(candidate) = self.candidate.take() else { return };
        if candidate.is_text {
            self.other_tokens += candidate.as_text.tokens();
        } else if candidate.bytes > 0 {
            self.end_attachment();
            self.attachment_bytes = Some(candidate.bytes);
        }
    }

    fn end_attachment(&mut self) {
        if let Some(bytes) = self.attachment_bytes.take() {
            self.other_tokens += self.in_attachment(bytes);
        }
    }

    fn in_attachment(&self, bytes: u64) -> u64 {
        if self.is_long_media { in_upload(bytes) } else { ATTACHMENT_TOKENS }
    }

    pub fn tokens(&self) -> u64 {
        let attachment = self.attachment_bytes.map_or(0, |bytes| self.in_attachment(bytes));
        let candidate = match &self.candidate {
            Some(candidate) if candidate.is_text => candidate.as_text.tokens(),
            Some(candidate) => self.in_attachment(candidate.bytes),
            None => 0,
        };
        OVERHEAD_TOKENS + self.text.tokens() + self.other_tokens + attachment + candidate
    }

    /// If the part that was read ends inside an attachment, the rest is taken for attachments. Otherwise
    /// it is taken to have as many tokens for its length as that part.
    pub fn tokens_with_unread(&self, bytes_read: u64, bytes_unread: u64) -> u64 {
        let guess = match &self.candidate {
            Some(Candidate { is_text: false, .. }) if self.is_long_media => in_upload(bytes_unread),
            Some(Candidate { is_text: false, .. }) => {
                bytes_unread / UNREAD_ATTACHMENT_BYTES * ATTACHMENT_TOKENS
            }
            _ => self.tokens().saturating_mul(bytes_unread).div_ceil(bytes_read.max(1)),
        };
        self.tokens() + guess.min(MAX_GUESS)
    }
}

/// Base64 anywhere else is text to the model, and is counted as text.
fn holds_attachment(path: &[Name]) -> bool {
    matches!(
        path,
        [.., Name::Image | Name::File]
            | [.., Name::Images, Name::Other]
            | [.., Name::Image | Name::File | Name::LongMedia | Name::Source, Name::Data]
    )
}
