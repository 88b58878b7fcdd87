//! The bytes from a socket's origin. They are followed only so that a Close can go between two frames.
//!
//! A filter can write to the client only when the origin does, or while it holds the origin's bytes. So
//! once the socket is closing they are held for a moment, and then go on with the Close behind them.

use crate::exchange::Step;
use crate::prelude::*;
use crate::request::Stream;
use crate::request::body::frames::{FrameKind, FrameScanner, Sender};

/// More than this might not fit the host's buffer, and goes on at once.
const MOST_HELD: usize = 16 << 10;

pub(super) struct Downstream {
    scanner: FrameScanner,
    /// `None` unless the response is paused.
    held: Option<Vec<u8>>,
    /// Whether the client has had a Close, after which it must get nothing.
    has_closed: bool,
}

impl Downstream {
    pub fn new() -> Downstream {
        Downstream { scanner: FrameScanner::new(Sender::Origin), held: None, has_closed: false }
    }

    pub fn start(&mut self, extensions: &[u8]) {
        self.scanner.agree_on(extensions);
    }

    pub fn is_held(&self) -> bool {
        self.held.is_some()
    }

    /// Follows a chunk that goes on as it is.
    pub fn follow(&mut self, stream: &impl Stream) {
        if !self.scanner.skip(stream.chunk_len()) {
            self.has_closed |= self.find_close(&stream.chunk()).is_some();
        }
    }

    /// Takes a chunk while the socket is closing. The frame `close` takes the place of the origin's own.
    /// If it `is_due`, it does not wait for that.
    pub fn take_last_chunk(&mut self, close: &[u8], is_due: bool, stream: &impl Stream) -> Step {
        if self.has_closed {
            stream.replace_chunk(&[]);
            return Step::Continue;
        }
        let mut chunk = stream.chunk();
        let first_gap = self.scanner.rest_of_frame().filter(|rest| *rest <= chunk.len() as u64);
        let gap = match self.find_close(&chunk) {
            Some(start) => Some(start),
            None if !is_due && !stream.is_end() => None,
            None if self.scanner.is_between_frames() => Some(chunk.len()),
            None => first_gap.map(|rest| rest as usize),
        };
        if let Some(gap) = gap {
            chunk.truncate(gap);
            chunk.extend(close);
            self.has_closed = true;
        }
        let mut bytes = self.held.take().unwrap_or_default();
        bytes.extend(chunk);
        if !self.has_closed && self.scanner.is_between_frames() && bytes.len() <= MOST_HELD {
            stream.replace_chunk(&[]);
            self.held = Some(bytes);
            return Step::Hold;
        }
        stream.replace_chunk(&bytes);
        Step::Continue
    }

    /// What is held, and then the frame `close`.
    pub fn release(&mut self, close: &[u8]) -> Step {
        let mut bytes = self.held.take().unwrap_or_default();
        bytes.extend(close);
        self.has_closed = true;
        Step::SendToClient(bytes)
    }

    /// Reads all of `chunk`, and returns where the first Close frame in it starts.
    fn find_close(&mut self, chunk: &[u8]) -> Option<usize> {
        let (mut rest, mut start) = (chunk, None);
        while let Some(frame) = self.scanner.next(&mut rest) {
            if frame.kind == FrameKind::Close {
                start.get_or_insert(chunk.len() - rest.len() - frame.bytes_read);
            }
        }
        start
    }
}
