//! WebSockets, of which a test plays both ends.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use levee::request::body::frames::{FrameKind, FrameScanner, Sender};

use super::Harness;
use super::events::{Event, Thread};
use crate::host::{Toward, Tunnel};
use crate::{Request, Response};

/// A WebSocket that the origin has agreed to. It tells what each end has received so far.
#[derive(Clone)]
pub struct Socket {
    thread: Thread,
    context: u32,
    tunnel: Rc<RefCell<Tunnel>>,
}

impl Harness {
    /// Sends a [handshake](Request::websocket) and waits for its response, which is the error unless it
    /// is 101. The request's body stands for bytes that the client sends without waiting.
    pub fn open_socket(&mut self, request: impl Into<Request>) -> Result<Socket, Box<Response>> {
        let mut request = request.into();
        let (early, tunnel) = (std::mem::take(&mut request.body), Rc::<RefCell<Tunnel>>::default());
        let (thread, ticket) = (self.choose_thread(&request), self.next_ticket());
        let use_remote_address = self.setup.use_remote_address;
        let context =
            self.vm(thread).open_with(ticket, request, use_remote_address, Some(tunnel.clone()));
        let socket = Socket { thread, context, tunnel };
        let mut early = Some(early);
        loop {
            self.carry_out_effects(thread);
            if let Some(response) = self.answer(ticket) {
                return Err(Box::new(response));
            }
            if socket.tunnel.borrow().response.is_some() {
                return Ok(socket);
            }
            match early.take_if(|_| self.vm(thread).has_forwarded(context)) {
                Some(early) => {
                    early.iter().for_each(|chunk| self.client_sends(&socket, &chunk.bytes))
                }
                None => assert!(self.run_next(Duration::MAX), "the handshake hangs"),
            }
        }
    }

    /// Has the client send these bytes, as one chunk. No time passes.
    pub fn client_sends(&mut self, socket: &Socket, bytes: impl AsRef<[u8]>) {
        self.relay(socket, Toward::Origin, bytes.as_ref());
    }

    /// The same for the origin.
    pub fn origin_sends(&mut self, socket: &Socket, bytes: impl AsRef<[u8]>) {
        self.relay(socket, Toward::Client, bytes.as_ref());
    }

    /// Has the client send so many short messages, 10 ms apart. Returns how many of them reach the origin.
    pub fn messages_admitted(&mut self, times: usize, socket: &Socket) -> usize {
        let before = socket.messages_at_origin();
        for _ in 0..times {
            self.client_sends(socket, crate::frame::message(b"hello"));
            self.advance(Duration::from_millis(10));
        }
        socket.messages_at_origin() - before
    }

    /// Has the client drop its connection.
    pub fn disconnect(&mut self, socket: &Socket) {
        self.schedule(
            Duration::ZERO,
            socket.thread,
            Event::ClientLeaves { context: socket.context },
        );
        self.advance(Duration::ZERO);
    }

    fn relay(&mut self, socket: &Socket, toward: Toward, bytes: &[u8]) {
        if socket.is_connected() {
            self.vm(socket.thread).relay(socket.context, toward, bytes);
            self.carry_out_effects(socket.thread);
        }
    }
}

impl Socket {
    /// The response to the handshake.
    pub fn response(&self) -> Response {
        self.tunnel.borrow().response.clone().unwrap_or_default()
    }

    /// False once the proxy has reset the stream, or the client has left.
    pub fn is_connected(&self) -> bool {
        !self.tunnel.borrow().has_ended
    }

    /// Every byte that the origin has received.
    pub fn at_origin(&self) -> Vec<u8> {
        self.tunnel.borrow_mut().toward(Toward::Origin).delivered.clone()
    }

    /// Every byte that the client has received.
    pub fn at_client(&self) -> Vec<u8> {
        self.tunnel.borrow_mut().toward(Toward::Client).delivered.clone()
    }

    /// How many messages the origin has received, or begun to.
    pub fn messages_at_origin(&self) -> usize {
        frames_of(FrameKind::Message, &self.at_origin(), Sender::Client).count()
    }

    /// The code of the Close frame that the origin has received, if any.
    pub fn close_at_origin(&self) -> Option<u16> {
        let bytes = self.at_origin();
        let [_, a, b, _, _, high, low, ..] =
            *frames_of(FrameKind::Close, &bytes, Sender::Client).next()?
        else {
            return None;
        };
        Some(u16::from_be_bytes([high ^ a, low ^ b]))
    }

    /// The same for the client.
    pub fn close_at_client(&self) -> Option<u16> {
        let bytes = self.at_client();
        let [_, high, low, ..] = *frames_of(FrameKind::Close, &bytes, Sender::Origin).next()?
        else {
            return None;
        };
        Some(u16::from_be_bytes([high, low]))
    }
}

/// For each frame of this kind, all that follows its first byte.
fn frames_of(kind: FrameKind, mut bytes: &[u8], sender: Sender) -> impl Iterator<Item = &[u8]> {
    let mut scanner = FrameScanner::new(sender);
    std::iter::from_fn(move || Some((scanner.next(&mut bytes)?, bytes)))
        .filter(move |(frame, _)| frame.kind == kind)
        .map(|(_, rest)| rest)
}
