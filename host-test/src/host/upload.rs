//! A request's body on its way from the client, through the filter, to the origin.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Chunk;

/// Envoy's default `per_connection_buffer_limit_bytes`. Past it, Envoy stops reading from the client.
const BUFFER_LIMIT: usize = 1 << 20;

#[derive(Default)]
pub struct Upload {
    /// What the client has yet to send.
    unsent: VecDeque<Chunk>,
    /// What has arrived and the filter has not been shown, because its paused headers stop the body too.
    unshown: Option<Vec<u8>>,
    /// What the filter has been shown, and has not let go.
    held: Vec<u8>,
    /// Whether the client waits for room in the buffer.
    is_stalled: bool,
}

impl Upload {
    pub fn new(chunks: Vec<Chunk>) -> Upload {
        Upload { unsent: chunks.into(), ..Upload::default() }
    }

    /// How long the client waits before its next chunk, if it has one.
    pub fn next_pause(&self) -> Option<Duration> {
        self.unsent.front().map(|chunk| chunk.after)
    }

    /// Whether the filter has been shown all of the body, which is so if there is none.
    pub fn is_shown(&self) -> bool {
        self.unsent.is_empty() && self.unshown.is_none()
    }

    /// Reads the client's next chunk. Returns false if there is no room for it.
    pub fn arrive(&mut self) -> bool {
        self.is_stalled =
            self.held.len() + self.unshown.as_ref().map_or(0, Vec::len) > BUFFER_LIMIT;
        if !self.is_stalled
            && let Some(chunk) = self.unsent.pop_front()
        {
            self.unshown.get_or_insert_default().extend(chunk.bytes);
        }
        !self.is_stalled
    }

    pub fn take_unshown(&mut self) -> Option<Vec<u8>> {
        self.unshown.take()
    }

    pub fn hold(&mut self, bytes: Vec<u8>) {
        self.held.extend(bytes);
    }

    pub fn take_held(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }

    /// Whether the client was waiting for room. It is then to be read again.
    pub fn take_stall(&mut self) -> bool {
        std::mem::take(&mut self.is_stalled)
    }
}
