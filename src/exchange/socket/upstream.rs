//! The bytes from a socket's client, which go on to the origin once their messages are admitted.
//!
//! A host can keep bytes waiting in two ways, and each has a price.
//! - After [`Step::Hold`] the worker can still cut them and add a Close. But the host reads on, and ends
//!   the stream if it has to pass on more at once than its buffer takes.
//! - After [`Step::Wait`] the host stops reading when its buffer is full. But those bytes can only go on
//!   all together, or not at all.
//!
//! So few bytes wait in the first way, and many in the second.

use super::closing::Reason;
use crate::algorithm::Units;
use crate::exchange::Step;
use crate::prelude::*;
use crate::request::Stream;
use crate::request::body::frames::{FrameKind, FrameScanner, Sender};
use crate::time::{Millis, Timestamp};

/// What fits the smallest buffer that hosts have by default, which is Envoy Gateway's.
const FEW_BYTES: usize = 32 << 10;
/// The most that one socket keeps in the worker. It fits Envoy's default buffer.
const MOST_BYTES: usize = 1_000_000;
/// Control frames and empty fragments cost nothing. A client may send this many of them at once,
const FREE_FRAMES: u64 = 300;
/// and then one more each time that this has passed.
const FREE_FRAME_INTERVAL: Millis = Millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pause {
    None,
    Held,
    /// The stream was held, and has been resumed. Envoy still moves the next chunk into its buffer, where
    /// [`Step::Continue`] would leave it lying. So that chunk has to be paused and resumed too.
    Resumed,
    /// The bytes that wait are with the host.
    Parked,
    /// Bytes are with the host too, but they are all admitted and wait only to be resumed.
    Leaving,
}

/// What bears on how undecided messages wait.
#[derive(Clone, Copy)]
pub(super) struct Outlook {
    /// Whether the worker has memory to spare for them.
    pub has_memory: bool,
    pub expects_refusal: bool,
}

pub(super) struct Upstream {
    /// Has read all that the client has sent.
    reader: FrameScanner,
    /// Has read all that has gone on, which ends where `waiting` starts.
    gate: FrameScanner,
    waiting: Vec<u8>,
    /// The messages that have begun in the bytes that wait.
    arrived: Units,
    /// How many more messages may go on.
    admitted: Units,
    pause: Pause,
    /// When the client will have its whole allowance of free frames back.
    free_frames_restored_at: Timestamp,
    /// Whether the origin has been given the last bytes that it gets.
    is_cut: bool,
}

impl Upstream {
    pub fn new() -> Upstream {
        Upstream {
            reader: FrameScanner::new(Sender::Client),
            gate: FrameScanner::new(Sender::Client),
            waiting: Vec::new(),
            arrived: 0,
            admitted: 0,
            pause: Pause::None,
            free_frames_restored_at: Timestamp::default(),
            is_cut: false,
        }
    }

    pub fn undecided(&self) -> Units {
        self.arrived.saturating_sub(self.admitted)
    }

    pub fn admit(&mut self, messages: Units) {
        self.admitted = self.admitted.saturating_add(messages);
    }

    /// Takes back the admissions that no message is waiting for, and returns their number.
    pub fn take_surplus(&mut self) -> Units {
        let surplus = self.admitted.saturating_sub(self.arrived);
        self.admitted -= surplus;
        surplus
    }

    /// The memory that the waiting bytes take in the worker.
    pub fn weight(&self) -> usize {
        self.waiting.len()
    }

    pub fn is_paused(&self) -> bool {
        matches!(self.pause, Pause::Held | Pause::Parked | Pause::Leaving)
    }

    /// Whether waking the stream would let bytes go on.
    pub fn can_resume(&self, is_closing: bool) -> bool {
        match self.pause {
            Pause::Held => is_closing || self.undecided() == 0,
            Pause::Parked => self.undecided() == 0,
            Pause::Leaving => true,
            Pause::None | Pause::Resumed => false,
        }
    }

    /// Keeps bytes that come before the origin has agreed to the upgrade. Returns false if there are too many.
    pub fn take_early_chunk(&mut self, stream: &impl Stream) -> bool {
        if stream.chunk_len() > 0 {
            let chunk = stream.chunk();
            stream.replace_chunk(&[]);
            if self.waiting.len() + chunk.len() > FEW_BYTES {
                return false;
            }
            self.waiting.extend(chunk);
        }
        true
    }

    /// The step for a chunk that has been taken, or that was empty, while the origin has yet to agree.
    pub fn await_upgrade(&mut self) -> Step {
        if self.waiting.is_empty() {
            return Step::Continue;
        }
        self.pause = Pause::Held;
        Step::Hold
    }

    /// Starts to read, with the bytes that came early. Returns what they do wrong, if anything.
    pub fn start(&mut self, extensions: &[u8], now: Timestamp) -> Option<Reason> {
        self.reader.agree_on(extensions);
        self.gate = self.reader;
        let mut early = core::mem::take(&mut self.waiting);
        let fault = self.read(&mut early, true, now);
        self.waiting = early;
        fault
    }

    /// Lets a chunk through unread if it is all payload and nothing waits before it.
    pub fn passes_unread(&mut self, stream: &impl Stream) -> bool {
        let is_clear = self.pause == Pause::None && self.waiting.is_empty();
        if !(is_clear && self.reader.skip(stream.chunk_len())) {
            return false;
        }
        self.gate = self.reader;
        true
    }

    /// Counts the messages that begin in `bytes`. If `is_guarded`, a flood or a broken frame is cut off
    /// with all that follows it, and the reason is returned.
    pub fn read(
        &mut self,
        bytes: &mut Vec<u8>,
        is_guarded: bool,
        now: Timestamp,
    ) -> Option<Reason> {
        let mut rest = bytes.as_slice();
        while let Some(frame) = self.reader.next(&mut rest) {
            let reason = match frame.kind {
                FrameKind::Message => {
                    self.arrived = self.arrived.saturating_add(1);
                    continue;
                }
                _ if !is_guarded => continue,
                FrameKind::Broken => Reason::BrokenFraming,
                _ if self.takes_free_frame(now) => continue,
                _ => Reason::Flood,
            };
            let start = (bytes.len() - rest.len()).saturating_sub(frame.bytes_read);
            bytes.truncate(start);
            return Some(reason);
        }
        None
    }

    /// Decides what becomes of a `chunk` that has been read. `close` is the frame that ends the socket, if
    /// it is to end.
    pub fn place(
        &mut self,
        chunk: Vec<u8>,
        close: Option<&[u8]>,
        outlook: Outlook,
        stream: &impl Stream,
    ) -> Step {
        let is_decided = self.undecided() == 0;
        if self.pause == Pause::Leaving {
            // A chunk that need not wait takes those bytes along, and can still be cut.
            self.pause = if is_decided || close.is_some() { Pause::None } else { Pause::Parked };
        }
        if self.pause == Pause::Parked {
            if chunk.len() < stream.chunk_len() {
                stream.replace_chunk(&chunk);
            }
            return if is_decided { self.resume(close) } else { Step::Wait };
        }
        let is_whole = self.waiting.is_empty() && chunk.len() == stream.chunk_len();
        if self.waiting.is_empty() {
            self.waiting = chunk;
        } else {
            self.waiting.extend(chunk);
        }
        // With no message in the chunk, nothing shows that the next will be decided at once. So it is paused
        // in the way that lets a Close be added.
        let stays_held = self.pause == Pause::Resumed
            && self.arrived == 0
            && (1..=FEW_BYTES).contains(&self.waiting.len());
        if stays_held && close.is_none() {
            stream.replace_chunk(&[]);
            self.pause = Pause::Held;
            return Step::Hold;
        }
        if !is_decided && close.is_none() {
            return self.keep_waiting(outlook, stream);
        }
        let bytes = self.release(close);
        if !is_whole || close.is_some() {
            stream.replace_chunk(&bytes);
        }
        if self.pause == Pause::Resumed && !bytes.is_empty() {
            self.pause = Pause::Leaving;
            return Step::Wait;
        }
        self.pause = Pause::None;
        Step::Continue
    }

    /// Call this only if it [`can_resume`](Upstream::can_resume).
    pub fn resume(&mut self, close: Option<&[u8]>) -> Step {
        if self.pause == Pause::Held {
            self.pause = Pause::Resumed;
            return Step::SendToOrigin(self.release(close));
        }
        self.pause = Pause::None;
        self.release(None);
        // The reader may have gone past a frame that was cut off, so it no longer tells where a Close fits.
        self.is_cut |= close.is_some();
        Step::Continue
    }

    fn takes_free_frame(&mut self, now: Timestamp) -> bool {
        let allowance = FREE_FRAME_INTERVAL.times(FREE_FRAMES);
        // Only a clock that was set back can put that time further off than the allowance.
        let owed = Some(self.free_frames_restored_at - now).filter(|owed| *owed <= allowance);
        let owed = Millis(owed.unwrap_or_default().0 + FREE_FRAME_INTERVAL.0);
        if owed > allowance {
            return false;
        }
        self.free_frames_restored_at = now + owed;
        true
    }

    fn keep_waiting(&mut self, outlook: Outlook, stream: &impl Stream) -> Step {
        let to_come = self.reader.rest_of_frame().unwrap_or_default();
        let are_few = self.waiting.len() as u64 + to_come <= FEW_BYTES as u64;
        let may_keep = outlook.has_memory && self.waiting.len() <= MOST_BYTES;
        let (pause, step) = if are_few {
            (Pause::Held, Step::Hold)
        } else if may_keep && to_come > 0 && !stream.is_end() {
            // The rest of the frame will bring another chance to pass the bytes on, so nothing is paused.
            (Pause::None, Step::Continue)
        } else if may_keep && outlook.expects_refusal {
            (Pause::Held, Step::Hold)
        } else {
            (Pause::Parked, Step::Wait)
        };
        self.pause = pause;
        if pause == Pause::Parked {
            stream.replace_chunk(&core::mem::take(&mut self.waiting));
        } else {
            stream.replace_chunk(&[]);
        }
        step
    }

    /// The waiting bytes. With `close` they end before the first message that is not admitted, and that
    /// frame follows if the origin is then between frames.
    fn release(&mut self, close: Option<&[u8]>) -> Vec<u8> {
        let mut bytes = core::mem::take(&mut self.waiting);
        let Some(close) = close else {
            self.admitted = self.admitted.saturating_sub(core::mem::take(&mut self.arrived));
            self.gate = self.reader;
            return bytes;
        };
        if core::mem::replace(&mut self.is_cut, true) {
            return Vec::new();
        }
        self.arrived = 0;
        let mut rest = bytes.as_slice();
        let is_between_frames = loop {
            match self.gate.next(&mut rest) {
                Some(frame) if frame.kind != FrameKind::Message => {}
                Some(_) if self.admitted > 0 => self.admitted -= 1,
                Some(frame) => {
                    bytes.truncate(bytes.len() - rest.len() - frame.bytes_read);
                    break true;
                }
                None => break self.gate.is_between_frames(),
            }
        };
        if is_between_frames {
            bytes.extend(close);
        }
        bytes
    }

    /// For a socket that only shadows count, whose bytes never wait.
    pub fn forget_decided(&mut self) {
        let decided = self.arrived.min(self.admitted);
        (self.arrived, self.admitted) = (self.arrived - decided, self.admitted - decided);
    }

    /// Drops what the client sends once the socket is closing. The frame `close` may take its place.
    pub fn drop_chunk(&mut self, close: &[u8], stream: &impl Stream) -> Step {
        let outlook = Outlook { has_memory: false, expects_refusal: true };
        self.place(Vec::new(), Some(close), outlook, stream)
    }
}
