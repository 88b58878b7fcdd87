//! Undoes gzip (RFC 1952) and deflate. miniz_oxide inflates, and does not read gzip's header.

use core::fmt;

use miniz_oxide::inflate::TINFLStatus;
use miniz_oxide::inflate::core::inflate_flags::{
    TINFL_FLAG_HAS_MORE_INPUT, TINFL_FLAG_IGNORE_ADLER32, TINFL_FLAG_PARSE_ZLIB_HEADER,
};
use miniz_oxide::inflate::core::{DecompressorOxide, TINFL_LZ_DICT_SIZE, decompress};

use crate::prelude::*;

/// Bounds the work for one chunk, which could otherwise be a thousand times its size.
const MAX_INFLATED_PER_CHUNK: usize = 16 << 20;

const GZIP_START: [u8; 3] = [0x1f, 0x8b, 8];
/// The header's time, extra flags and operating system.
const GZIP_UNUSED_BYTES: u16 = 6;
const GZIP_TRAILER_BYTES: u8 = 8;
const HAS_HEADER_CHECKSUM: u8 = 2;
const HAS_EXTRA: u8 = 4;
const HAS_NAME: u8 = 8;
const HAS_COMMENT: u8 = 16;

/// The data is corrupt, or one chunk of it inflates too far.
#[derive(Debug)]
pub struct Unreadable;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Wrapper {
    Gzip,
    Zlib,
    Bare,
}

#[derive(Clone, Copy, Debug)]
enum State {
    /// `deflate` should have zlib's header, but some servers leave that out.
    DeflateStart,
    GzipStart {
        matched: usize,
    },
    /// `flags` has the header's optional fields that are still to come.
    Skip {
        bytes: u16,
        flags: u8,
    },
    ExtraLength {
        low_byte: Option<u8>,
        flags: u8,
    },
    ZeroTerminated {
        flags: u8,
    },
    Data(Wrapper),
    GzipTrailer {
        bytes: u8,
    },
    Ended,
}

/// It checks no checksum, since what it has passed on by then cannot be taken back.
pub struct Inflater {
    state: State,
    decompressor: Box<DecompressorOxide>,
    /// The last 32 KB of output, as a ring.
    window: Vec<u8>,
    position: usize,
}

impl fmt::Debug for Inflater {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.state.fmt(formatter)
    }
}

impl Inflater {
    pub fn gzip() -> Inflater {
        Inflater::new(State::GzipStart { matched: 0 })
    }

    pub fn deflate() -> Inflater {
        Inflater::new(State::DeflateStart)
    }

    fn new(state: State) -> Inflater {
        Inflater {
            state,
            decompressor: Box::default(),
            window: vec![0; TINFL_LZ_DICT_SIZE],
            position: 0,
        }
    }

    /// Passes all that the chunk completes to `read`, in pieces of at most 32 KB.
    pub fn push(
        &mut self,
        mut chunk: &[u8],
        read: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Unreadable> {
        let mut allowance = MAX_INFLATED_PER_CHUNK;
        while let [byte, rest @ ..] = chunk {
            match self.state {
                State::DeflateStart => {
                    let is_zlib = byte & 0x8f == 8;
                    self.state = State::Data(if is_zlib { Wrapper::Zlib } else { Wrapper::Bare });
                }
                State::Data(wrapper) => {
                    chunk = self.inflate(chunk, wrapper, &mut allowance, read)?
                }
                State::Ended => break,
                state => {
                    self.state = after_gzip_byte(state, *byte)?;
                    chunk = rest;
                }
            }
        }
        Ok(())
    }

    /// Returns the input that follows the compressed data.
    fn inflate<'a>(
        &mut self,
        mut input: &'a [u8],
        wrapper: Wrapper,
        allowance: &mut usize,
        read: &mut dyn FnMut(&[u8]),
    ) -> Result<&'a [u8], Unreadable> {
        let header = if wrapper == Wrapper::Zlib { TINFL_FLAG_PARSE_ZLIB_HEADER } else { 0 };
        let flags = TINFL_FLAG_HAS_MORE_INPUT | TINFL_FLAG_IGNORE_ADLER32 | header;
        loop {
            let (status, taken, written) =
                decompress(&mut self.decompressor, input, &mut self.window, self.position, flags);
            input = input.get(taken..).unwrap_or_default();
            *allowance = allowance.checked_sub(written).ok_or(Unreadable)?;
            read(self.window.get(self.position..self.position + written).unwrap_or_default());
            self.position = (self.position + written) % TINFL_LZ_DICT_SIZE;
            match status {
                TINFLStatus::HasMoreOutput => {}
                TINFLStatus::NeedsMoreInput => return Ok(&[]),
                TINFLStatus::Done => break,
                _ => return Err(Unreadable),
            }
        }
        self.decompressor.init();
        self.state = match wrapper {
            Wrapper::Gzip => State::GzipTrailer { bytes: GZIP_TRAILER_BYTES },
            Wrapper::Zlib | Wrapper::Bare => State::Ended,
        };
        Ok(input)
    }
}

/// Reads one byte of a header or trailer. Another header may follow a trailer.
fn after_gzip_byte(state: State, byte: u8) -> Result<State, Unreadable> {
    Ok(match state {
        State::GzipStart { matched } => match GZIP_START.get(matched) {
            Some(&expected) if expected == byte => State::GzipStart { matched: matched + 1 },
            Some(_) => return Err(Unreadable),
            None => skip(GZIP_UNUSED_BYTES, byte),
        },
        State::Skip { bytes, flags } => skip(bytes - 1, flags),
        State::ExtraLength { low_byte: None, flags } => {
            State::ExtraLength { low_byte: Some(byte), flags }
        }
        State::ExtraLength { low_byte: Some(low), flags } => {
            skip(u16::from_le_bytes([low, byte]), flags)
        }
        State::ZeroTerminated { flags } if byte == 0 => skip(0, flags),
        State::GzipTrailer { bytes: 1 } => State::GzipStart { matched: 0 },
        State::GzipTrailer { bytes } => State::GzipTrailer { bytes: bytes - 1 },
        _ => state,
    })
}

/// The state that skips this many bytes, and then reads the optional fields in `flags`.
fn skip(bytes: u16, flags: u8) -> State {
    if bytes > 0 {
        State::Skip { bytes, flags }
    } else if flags & HAS_EXTRA != 0 {
        State::ExtraLength { low_byte: None, flags: flags & !HAS_EXTRA }
    } else if flags & HAS_NAME != 0 {
        State::ZeroTerminated { flags: flags & !HAS_NAME }
    } else if flags & HAS_COMMENT != 0 {
        State::ZeroTerminated { flags: flags & !HAS_COMMENT }
    } else if flags & HAS_HEADER_CHECKSUM != 0 {
        State::Skip { bytes: 2, flags: 0 }
    } else {
        State::Data(Wrapper::Gzip)
    }
}
