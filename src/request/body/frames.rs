//! Follows the frames of a WebSocket (RFC 6455, section 5) by their headers, in fixed memory.
//!
//! Payloads are skipped. Compression (RFC 7692) changes only payloads and one reserved bit, so it changes
//! nothing about where a message begins.

use crate::prelude::*;

const FIN: u8 = 0x80;
const RESERVED: u8 = 0x70;
/// The reserved bit that `permessage-deflate` sets on the first frame of a compressed message.
const COMPRESSED: u8 = 0x40;
const OPCODE: u8 = 0x0f;
const MASKED: u8 = 0x80;
const MASK_BYTES: u64 = 4;

const CONTINUATION: u8 = 0;
const TEXT: u8 = 1;
const BINARY: u8 = 2;
const CLOSE: u8 = 8;
const PING: u8 = 9;
const PONG: u8 = 10;

/// The longest payload that the header's second byte can state, and that a control frame may have.
const SHORT_LENGTH: u8 = 125;
/// In the place of a length, this says that two bytes follow with it. The next value says eight.
const TWO_BYTE_LENGTH: u8 = 126;

/// Which end of a WebSocket sends the frames. A client must mask them, and an origin must not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    Client,
    Origin,
}

/// The frames that matter to a limiter. Fragments that carry a message on are not among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// The first frame of a text or binary message.
    Message,
    Close,
    PingOrPong,
    /// A continuation that neither adds to its message nor ends it.
    EmptyFragment,
    /// It breaks the protocol, so nothing after it can be read.
    Broken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    pub kind: FrameKind,
    /// How many of the frame's bytes it took to tell. That is one for a message and for a control frame.
    pub bytes_read: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    BetweenFrames,
    SecondByte,
    LongLength {
        so_far: u64,
        bytes_left: u8,
    },
    /// So many bytes of the mask and the payload are left.
    Payload(u64),
    Broken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameScanner {
    sender: Sender,
    state: State,
    first_byte: u8,
    header_bytes: u8,
    is_in_message: bool,
    allows_reserved_bits: bool,
}

impl FrameScanner {
    pub fn new(sender: Sender) -> FrameScanner {
        FrameScanner {
            sender,
            state: State::BetweenFrames,
            first_byte: 0,
            header_bytes: 0,
            is_in_message: false,
            allows_reserved_bits: false,
        }
    }

    /// Takes the origin's `Sec-WebSocket-Extensions`. An extension other than `permessage-deflate` may
    /// give the reserved bits any meaning.
    pub fn agree_on(&mut self, extensions: &[u8]) {
        self.allows_reserved_bits = extensions.split(|&byte| byte == b',').any(|extension| {
            let name = extension.split(|&byte| byte == b';').next().unwrap_or_default();
            let name = name.trim_ascii();
            !name.is_empty() && !name.eq_ignore_ascii_case(b"permessage-deflate")
        });
    }

    /// Reads up to the next frame that matters, and leaves in `bytes` what it has not read.
    pub fn next(&mut self, bytes: &mut &[u8]) -> Option<Frame> {
        loop {
            if let State::Payload(left) = self.state {
                let skipped = left.min(bytes.len() as u64) as usize;
                *bytes = bytes.get(skipped..).unwrap_or_default();
                self.skip(skipped);
            }
            let (&byte, rest) = bytes.split_first()?;
            *bytes = rest;
            let kind = match self.state {
                State::BetweenFrames => self.read_first_byte(byte),
                State::SecondByte => self.read_second_byte(byte),
                State::LongLength { so_far, bytes_left } => {
                    self.read_long_length(so_far << 8 | u64::from(byte), bytes_left - 1)
                }
                State::Payload(_) | State::Broken => {
                    *bytes = &[];
                    return None;
                }
            };
            if let Some(kind) = kind {
                if kind == FrameKind::Broken {
                    self.state = State::Broken;
                }
                return Some(Frame { kind, bytes_read: self.header_bytes.into() });
            }
        }
    }

    /// Passes over the next `length` bytes unseen if all of them are payload, and returns whether it did.
    pub fn skip(&mut self, length: usize) -> bool {
        match self.state {
            State::Payload(left) if left >= length as u64 => {
                self.start_payload(left - length as u64);
                true
            }
            _ => length == 0,
        }
    }

    pub fn is_between_frames(&self) -> bool {
        self.state == State::BetweenFrames
    }

    /// How many bytes the current frame has left. `None` in the middle of a header, and after a broken frame.
    pub fn rest_of_frame(&self) -> Option<u64> {
        match self.state {
            State::BetweenFrames => Some(0),
            State::Payload(left) => Some(left),
            State::SecondByte | State::LongLength { .. } | State::Broken => None,
        }
    }

    fn read_first_byte(&mut self, byte: u8) -> Option<FrameKind> {
        (self.first_byte, self.header_bytes, self.state) = (byte, 1, State::SecondByte);
        let (opcode, is_final) = (byte & OPCODE, byte & FIN != 0);
        let may_be_set = if matches!(opcode, TEXT | BINARY) { COMPRESSED } else { 0 };
        if byte & RESERVED & !may_be_set != 0 && !self.allows_reserved_bits {
            return Some(FrameKind::Broken);
        }
        match opcode {
            CONTINUATION if self.is_in_message => {
                self.is_in_message = !is_final;
                None
            }
            TEXT | BINARY if !self.is_in_message => {
                self.is_in_message = !is_final;
                Some(FrameKind::Message)
            }
            CLOSE if is_final => Some(FrameKind::Close),
            PING | PONG if is_final => Some(FrameKind::PingOrPong),
            _ => Some(FrameKind::Broken),
        }
    }

    fn read_second_byte(&mut self, byte: u8) -> Option<FrameKind> {
        self.header_bytes += 1;
        let (length, is_control) = (byte & !MASKED, self.first_byte & OPCODE >= CLOSE);
        let is_masked = byte & MASKED != 0;
        if is_masked != (self.sender == Sender::Client) || (is_control && length > SHORT_LENGTH) {
            return Some(FrameKind::Broken);
        }
        if length <= SHORT_LENGTH {
            return self.take_length(length.into());
        }
        let bytes_left = if length == TWO_BYTE_LENGTH { 2 } else { 8 };
        self.state = State::LongLength { so_far: 0, bytes_left };
        None
    }

    fn read_long_length(&mut self, so_far: u64, bytes_left: u8) -> Option<FrameKind> {
        self.header_bytes += 1;
        if bytes_left == 0 {
            return self.take_length(so_far);
        }
        self.state = State::LongLength { so_far, bytes_left };
        None
    }

    fn take_length(&mut self, length: u64) -> Option<FrameKind> {
        if length > i64::MAX as u64 {
            return Some(FrameKind::Broken);
        }
        let mask = if self.sender == Sender::Client { MASK_BYTES } else { 0 };
        self.start_payload(mask + length);
        let is_open_continuation = self.first_byte & (FIN | OPCODE) == CONTINUATION;
        (length == 0 && is_open_continuation).then_some(FrameKind::EmptyFragment)
    }

    fn start_payload(&mut self, left: u64) {
        self.state = if left == 0 { State::BetweenFrames } else { State::Payload(left) };
    }
}

/// A Close frame. One that goes to the origin needs a `mask`. `reason` has at most 123 bytes.
pub fn close_frame(code: u16, reason: &str, mask: Option<[u8; 4]>) -> Vec<u8> {
    let length = 2 + reason.len() as u8;
    let mut frame = vec![FIN | CLOSE, if mask.is_some() { MASKED | length } else { length }];
    frame.extend(mask.iter().flatten());
    let payload = code.to_be_bytes().into_iter().chain(reason.bytes());
    let key = mask.unwrap_or_default().into_iter().cycle();
    frame.extend(payload.zip(key).map(|(byte, key)| byte ^ key));
    frame
}
