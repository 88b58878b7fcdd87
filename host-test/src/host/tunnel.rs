//! The two directions of a WebSocket, as Envoy carries them past a filter.

use crate::Response;

/// Envoy's default `per_connection_buffer_limit_bytes`.
const BUFFER_LIMIT: usize = 1 << 20;

const CONTINUE: u32 = 0;
const STOP_AND_BUFFER: u32 = 1;

/// The numbers are those of the ABI's bodies and streams.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Toward {
    Origin = 0,
    Client = 1,
}

impl Toward {
    pub fn of(number: u32) -> Toward {
        if number == 0 { Toward::Origin } else { Toward::Client }
    }
}

#[derive(Default)]
pub struct Tunnel {
    directions: [Direction; 2],
    /// The response to the handshake, once the origin has agreed.
    pub response: Option<Response>,
    pub has_ended: bool,
}

impl Tunnel {
    pub fn toward(&mut self, end: Toward) -> &mut Direction {
        &mut self.directions[end as usize]
    }
}

#[derive(Default)]
pub struct Direction {
    pub delivered: Vec<u8>,
    buffer: Vec<u8>,
    is_paused: bool,
    /// Whether the filter's last status asked for buffering. Resuming does not change that.
    is_buffering: bool,
}

impl Direction {
    /// What the filter is shown when these bytes arrive.
    pub fn show(&mut self, bytes: &[u8]) -> Vec<u8> {
        if !self.is_buffering {
            return bytes.into();
        }
        self.buffer.extend(bytes);
        self.assert_room();
        std::mem::take(&mut self.buffer)
    }

    /// Takes what the filter has left of that, and its status.
    pub fn take(&mut self, chunk: Vec<u8>, status: u32) {
        assert!(
            status != CONTINUE || self.is_paused || !self.is_buffering || chunk.is_empty(),
            "the module continued a stream that it had resumed, which strands the chunk in Envoy's buffer"
        );
        self.buffer.extend(chunk);
        if self.is_buffering || status == STOP_AND_BUFFER {
            self.assert_room();
        }
        (self.is_paused, self.is_buffering) = (true, status == STOP_AND_BUFFER);
        if status == CONTINUE {
            self.resume();
        }
    }

    /// An edit from outside the stream's own callbacks.
    pub fn prepend(&mut self, bytes: &[u8]) {
        assert!(
            self.is_buffering,
            "the module edited a paused body that Envoy does not let it edit"
        );
        self.buffer.splice(..0, bytes.iter().copied());
        self.assert_room();
    }

    pub fn resume(&mut self) {
        assert!(self.is_paused, "the module resumed a stream that it had not paused");
        self.is_paused = false;
        self.delivered.append(&mut self.buffer);
    }

    fn assert_room(&self) {
        assert!(
            self.buffer.len() <= BUFFER_LIMIT,
            "the module overfilled Envoy's buffer, which ends the stream"
        );
    }
}
