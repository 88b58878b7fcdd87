//! A WebSocket origin that counts the messages which reach it, and a client.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tungstenite::handshake::server::{Request, Response};
use tungstenite::protocol::frame::coding::{Data, OpCode};
use tungstenite::protocol::frame::{Frame, FrameSocket};
use tungstenite::{ClientRequestBuilder, Message, WebSocket};

const EXTENSIONS: &str = "sec-websocket-extensions";

/// It echoes messages and Close frames. With `?deaf` in the target it ignores a Close, agrees to
/// compression, and answers each message with `compressed` or `plain`.
pub struct SocketOrigin {
    pub address: SocketAddr,
    received: Arc<AtomicUsize>,
}

impl SocketOrigin {
    pub fn start() -> SocketOrigin {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let origin =
            SocketOrigin { address: listener.local_addr().unwrap(), received: Arc::default() };
        let received = Arc::clone(&origin.received);
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let received = Arc::clone(&received);
                std::thread::spawn(move || serve(stream, &received));
            }
        });
        origin
    }

    /// How many whole messages have come since this was last asked.
    pub fn take_received(&self) -> usize {
        self.received.swap(0, Ordering::Relaxed)
    }
}

fn serve(stream: TcpStream, received: &AtomicUsize) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let mut is_deaf = false;
    let mut socket =
        tungstenite::accept_hdr(&stream, |request: &Request, mut response: Response| {
            is_deaf = request.uri().query() == Some("deaf");
            if is_deaf && request.headers().contains_key(EXTENSIONS) {
                response.headers_mut().insert(EXTENSIONS, "permessage-deflate".parse().unwrap());
            }
            Ok(response)
        })
        .ok()?;
    if is_deaf {
        return ignore_closes(&stream, received);
    }
    loop {
        if let message @ (Message::Text(_) | Message::Binary(_)) = socket.read().ok()? {
            received.fetch_add(1, Ordering::Relaxed);
            socket.send(message).ok()?;
        }
    }
}

fn ignore_closes(stream: &TcpStream, received: &AtomicUsize) -> Option<()> {
    let (mut frames, mut is_compressed) = (FrameSocket::new(stream), false);
    loop {
        let frame = frames.read(None).ok()??;
        let OpCode::Data(kind) = frame.header().opcode else { continue };
        if kind != Data::Continue {
            is_compressed = frame.header().rsv1;
        }
        if frame.header().is_final {
            received.fetch_add(1, Ordering::Relaxed);
            let answer = if is_compressed { "compressed" } else { "plain" };
            frames.send(Frame::message(answer, OpCode::Data(Data::Text), true)).ok()?;
        }
    }
}

/// A client's end of a WebSocket.
pub struct SocketClient(WebSocket<TcpStream>);

/// What a client has received up to the end of its socket.
#[derive(Debug, PartialEq, Eq)]
pub struct Ending {
    pub messages: usize,
    /// `None` if no Close frame came.
    pub code: Option<u16>,
}

impl SocketClient {
    pub fn open(proxy: SocketAddr, target: &str) -> SocketClient {
        SocketClient::shake_hands(proxy, handshake(proxy, target))
    }

    pub fn open_with_key(proxy: SocketAddr, target: &str, key: &str) -> SocketClient {
        SocketClient::shake_hands(proxy, handshake(proxy, target).with_header("x-api-key", key))
    }

    fn shake_hands(proxy: SocketAddr, handshake: ClientRequestBuilder) -> SocketClient {
        let stream = TcpStream::connect(proxy).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        SocketClient(tungstenite::client(handshake, stream).unwrap().0)
    }

    /// Sends so many copies of a message in one write.
    pub fn send(&mut self, times: usize, payload: &[u8]) {
        for _ in 0..times {
            self.0.write(Message::binary(payload.to_vec())).unwrap();
        }
        self.0.flush().unwrap();
    }

    pub fn receive(&mut self) -> Vec<u8> {
        self.0.read().unwrap().into_data().into()
    }

    /// Reads until the connection has ended. Panics if it stays open.
    pub fn read_to_end(mut self) -> Ending {
        let mut ending = Ending { messages: 0, code: None };
        loop {
            match self.0.read() {
                Ok(Message::Close(close)) => ending.code = close.map(|close| close.code.into()),
                Ok(_) => ending.messages += 1,
                Err(tungstenite::Error::Io(error))
                    if error.kind() == std::io::ErrorKind::WouldBlock =>
                {
                    panic!("the socket stays open after {ending:?}")
                }
                Err(_) => return ending,
            }
        }
    }
}

fn handshake(proxy: SocketAddr, target: &str) -> ClientRequestBuilder {
    ClientRequestBuilder::new(format!("ws://{proxy}{target}").parse().unwrap())
}
