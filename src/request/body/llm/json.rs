//! A JSON scanner that takes chunks cut anywhere, in fixed memory.
//!
//! The push parsers on crates.io collect each string whole, and one string here can be an image of
//! many megabytes. This scanner hands strings over in pieces.
//!
//! It does not validate. Origins accept more than JSON's grammar does, such as `NaN`, and a scanner that
//! stopped there would miss the fields that follow. One value may follow another, as in JSON Lines.

use core::mem;

use crate::prelude::*;

/// Only this many bytes of a key or a word are kept.
pub const MAX_NAME_BYTES: usize = 64;
/// Objects that are nested deeper are read as arrays, so their keys come as text.
pub const MAX_DEPTH: usize = u128::BITS as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token<'a> {
    OpenObject,
    OpenArray,
    Close,
    Comma,
    /// A key without its escapes. `length` also counts the bytes that were not kept.
    Key {
        name: &'a [u8],
        length: usize,
    },
    /// A piece of a string, without its escapes. It may be empty, or end inside a character.
    Text {
        piece: &'a [u8],
        is_last: bool,
    },
    /// A number, `true`, `false`, `null`, or anything else that is not in quotes.
    Word(&'a [u8]),
}

/// Where a token is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// How many objects and arrays are around it. A bracket is outside its own container.
    pub depth: usize,
    /// The index in the chunk just after the token.
    pub end: usize,
}

#[derive(Clone, Copy, Debug, Default)]
enum State {
    #[default]
    BetweenTokens,
    Word,
    String,
    Escape,
    /// Inside a `\uXXXX`.
    Unicode {
        digits: u8,
        code: u32,
    },
}

#[derive(Debug, Default)]
pub struct Scanner {
    state: State,
    depth: usize,
    /// Bit N is set if the container that opened at depth N is an object.
    objects: u128,
    is_in_object: bool,
    /// Whether the current or next string is a key.
    is_key: bool,
    /// The start of a key or word that an escape or the end of a chunk has interrupted.
    name: Vec<u8>,
    name_length: usize,
    high_surrogate: Option<u32>,
}

impl Scanner {
    /// Passes each token of the chunk to `visit`. A word comes only once the byte after it has.
    pub fn scan(&mut self, chunk: &[u8], mut visit: impl FnMut(Token, Place)) {
        let mut at = 0;
        while let Some(rest @ [byte, ..]) = chunk.get(at..) {
            let mut depth = self.depth;
            let mut character = [0; 4];
            let token = match self.state {
                State::BetweenTokens => {
                    if !ends_word(*byte) {
                        self.state = State::Word;
                        continue;
                    }
                    at += 1;
                    let token = self.read_punctuation(*byte);
                    depth = depth.min(self.depth);
                    token
                }
                State::Word => {
                    let length = rest.iter().take_while(|&&byte| !ends_word(byte)).count();
                    at += length;
                    self.read_word(rest.get(..length).unwrap_or_default(), length < rest.len())
                }
                State::String => {
                    let length = plain_length(rest);
                    let stop = rest.get(length);
                    at += length + usize::from(stop.is_some());
                    self.state = match stop {
                        Some(b'"') => State::BetweenTokens,
                        Some(_) => State::Escape,
                        None => State::String,
                    };
                    self.read_string(rest.get(..length).unwrap_or_default(), stop == Some(&b'"'))
                }
                State::Escape | State::Unicode { .. } => {
                    at += 1;
                    let Some(escaped) = self.read_escape(*byte) else { continue };
                    self.read_string(escaped.encode_utf8(&mut character).as_bytes(), false)
                }
            };
            if let Some(token) = token {
                visit(token, Place { depth, end: at });
            }
        }
    }

    fn read_punctuation(&mut self, byte: u8) -> Option<Token<'static>> {
        match byte {
            b'"' => {
                self.state = State::String;
                None
            }
            b',' => {
                self.is_key = self.is_in_object;
                Some(Token::Comma)
            }
            b'{' | b'[' => {
                let bit = bit_for(self.depth);
                self.is_in_object = byte == b'{' && bit != 0;
                self.objects =
                    if self.is_in_object { self.objects | bit } else { self.objects & !bit };
                self.is_key = self.is_in_object;
                self.depth = self.depth.saturating_add(1);
                Some(if byte == b'{' { Token::OpenObject } else { Token::OpenArray })
            }
            b'}' | b']' => {
                self.depth = self.depth.checked_sub(1)?;
                self.is_in_object = self.depth > 0 && self.objects & bit_for(self.depth - 1) != 0;
                self.is_key = false;
                Some(Token::Close)
            }
            _ => None,
        }
    }

    fn read_word<'a>(&'a mut self, piece: &'a [u8], is_last: bool) -> Option<Token<'a>> {
        if is_last {
            self.state = State::BetweenTokens;
        }
        self.read_name(piece, is_last).map(|(word, _)| Token::Word(word))
    }

    fn read_string<'a>(&'a mut self, piece: &'a [u8], is_last: bool) -> Option<Token<'a>> {
        if !self.is_key {
            return Some(Token::Text { piece, is_last });
        }
        self.is_key = !is_last;
        self.read_name(piece, is_last).map(|(name, length)| Token::Key { name, length })
    }

    /// After the last piece of a key or a word, returns its start and its whole length.
    fn read_name<'a>(&'a mut self, piece: &'a [u8], is_last: bool) -> Option<(&'a [u8], usize)> {
        if self.name_length == 0 && is_last {
            return Some((piece.get(..MAX_NAME_BYTES).unwrap_or(piece), piece.len()));
        }
        self.keep(piece);
        is_last.then(|| (&*self.name, mem::take(&mut self.name_length)))
    }

    fn keep(&mut self, piece: &[u8]) {
        self.name.truncate(self.name_length);
        self.name.extend(piece.iter().take(MAX_NAME_BYTES - self.name.len()));
        self.name_length = self.name_length.saturating_add(piece.len());
    }

    /// Takes one byte after a backslash, and returns the character if that completes it.
    fn read_escape(&mut self, byte: u8) -> Option<char> {
        if let State::Unicode { digits, code } = mem::replace(&mut self.state, State::String) {
            let code = code * 16 + char::from(byte).to_digit(16).unwrap_or(0);
            if digits < 3 {
                self.state = State::Unicode { digits: digits + 1, code };
                return None;
            }
            return self.read_utf16(code);
        }
        match byte {
            b'u' => {
                self.state = State::Unicode { digits: 0, code: 0 };
                None
            }
            b'b' => Some('\u{8}'),
            b'f' => Some('\u{c}'),
            b'n' => Some('\n'),
            b'r' => Some('\r'),
            b't' => Some('\t'),
            _ => Some(byte.into()),
        }
    }

    /// Half of a surrogate pair gives nothing on its own.
    fn read_utf16(&mut self, code: u32) -> Option<char> {
        match (self.high_surrogate.take(), code) {
            (_, 0xd800..0xdc00) => {
                self.high_surrogate = Some(code);
                None
            }
            (Some(high), 0xdc00..0xe000) => {
                char::from_u32(0x10000 + ((high - 0xd800) << 10) + (code - 0xdc00))
            }
            _ => char::from_u32(code),
        }
    }
}

fn bit_for(depth: usize) -> u128 {
    if depth < MAX_DEPTH { 1 << depth } else { 0 }
}

fn ends_word(byte: u8) -> bool {
    matches!(byte, b'"' | b',' | b':' | b'{' | b'}' | b'[' | b']' | b' ' | b'\t' | b'\n' | b'\r')
}

/// How many bytes come before the first quote or backslash.
fn plain_length(text: &[u8]) -> usize {
    memchr::memchr2(b'"', b'\\', text).unwrap_or(text.len())
}

/// The keys that lead to the current token, as a reader's own names for them. An array's element, and a
/// key that the reader does not know, have the default name.
#[derive(Debug, Default)]
pub(super) struct Path<Name>([Name; 16]);

impl<Name: Copy + Default> Path<Name> {
    /// Notes a key at this depth.
    pub fn set(&mut self, depth: usize, name: Name) {
        if let Some(last) = self.0.get_mut(depth.wrapping_sub(1)) {
            *last = name;
        }
    }

    /// Notes that an object or array opens at this depth.
    pub fn open(&mut self, depth: usize) {
        self.set(depth.saturating_add(1), Name::default());
    }

    /// The path to a token at this depth. `None` below 16 levels, where no API has a field of its own.
    pub fn to(&self, depth: usize) -> Option<&[Name]> {
        self.0.get(..depth)
    }
}
