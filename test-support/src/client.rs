//! An HTTP/1.1 client that sends the harness's requests as they are, bad bytes included, and from
//! any loopback address.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use levee_host_test::{Chunk, Request, Response};
use socket2::{Domain, Socket, Type};

use crate::origin;

pub(crate) const TIMEOUT: Duration = Duration::from_secs(20);
/// Envoy adds this header only to responses that came from upstream.
pub(crate) const FORWARDED_MARK: &str = "x-envoy-upstream-service-time";

pub struct Connection(BufReader<TcpStream>);

/// Sends one request on a new connection, from the request's peer if that is a loopback address.
pub fn send(server: SocketAddr, request: &Request) -> Response {
    Connection::open(server, request.peer).send(request)
}

/// Sends `request` this many times, each on a new connection, and counts those that reach the origin.
pub fn admitted(server: SocketAddr, times: usize, request: &Request) -> usize {
    (0..times).filter(|_| send(server, request).forwarded).count()
}

/// Whether a new connection from this address is closed with no response to a request.
pub fn is_closed_at_accept(server: SocketAddr, from: &str) -> bool {
    let mut stream = connect(server, Some(from.parse().unwrap()));
    let _ = stream.write_all(b"GET / HTTP/1.1\r\nhost: example.com\r\n\r\n");
    match stream.read(&mut [0; 1]) {
        Ok(length) => length == 0,
        Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => true,
        Err(error) => panic!("the connection was not closed, and gave no response: {error}"),
    }
}

/// Opens a TCP connection. Its source is `from`, if that is a loopback address.
pub fn connect(server: SocketAddr, from: Option<IpAddr>) -> TcpStream {
    assert!(server.ip().is_loopback(), "test traffic stays on loopback");
    let socket = Socket::new(Domain::for_address(server), Type::STREAM, None).unwrap();
    if let Some(from) = from.filter(IpAddr::is_loopback) {
        socket
            .bind(&SocketAddr::new(from, 0).into())
            .expect("all of 127.0.0.0/8 should be on loopback");
    }
    socket
        .connect(&server.into())
        .unwrap_or_else(|error| panic!("cannot connect to {server}: {error}"));
    socket.set_tcp_nodelay(true).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket.into()
}

impl Connection {
    pub fn open(server: SocketAddr, from: Option<IpAddr>) -> Connection {
        Connection(BufReader::new(connect(server, from)))
    }

    pub fn stream(&mut self) -> &mut TcpStream {
        self.0.get_mut()
    }

    pub fn send(&mut self, request: &Request) -> Response {
        self.write(request);
        self.read()
    }

    /// Sends a POST, and returns the response with its body as bytes.
    pub fn exchange(&mut self, request: &Request, body: &[u8]) -> (Response, Vec<u8>) {
        self.write(&request.clone().body(body));
        self.read_bytes()
    }

    /// A body with no `content-length` is sent chunked.
    pub fn write(&mut self, request: &Request) {
        let is_chunked = !request.body.is_empty() && request.value("content-length").is_none();
        let pseudo = |name| request.value(name).unwrap_or_default();
        let mut bytes = [pseudo(":method"), b" ", pseudo(":path"), b" HTTP/1.1\r\n"].concat();
        let mut header = |name: &str, value: &[u8]| {
            bytes.extend([name.as_bytes(), b": ", value, b"\r\n"].concat())
        };
        for (name, value) in &request.headers {
            match &**name {
                ":authority" => header("host", value),
                ":method" | ":path" => {}
                name => header(name, value),
            }
        }
        if request.origin_status != 200 {
            header(origin::STATUS, request.origin_status.to_string().as_bytes());
        }
        if !request.duration.is_zero() {
            header(origin::DELAY, request.duration.as_millis().to_string().as_bytes());
        }
        for (name, value) in &request.origin_headers {
            header(&format!("{}{name}", origin::ECHO), value);
        }
        if is_chunked {
            header("transfer-encoding", b"chunked");
        }
        bytes.extend(b"\r\n");
        if request.body.is_empty() {
            return self.0.get_mut().write_all(&bytes).unwrap();
        }
        // A server may respond and close the connection before it has all of the body.
        let _ = self.write_body(bytes, &request.body, is_chunked);
    }

    /// `bytes` has the request's head, which goes in one write with a body that follows at once.
    fn write_body(
        &mut self,
        mut bytes: Vec<u8>,
        body: &[Chunk],
        is_chunked: bool,
    ) -> io::Result<()> {
        for chunk in body {
            if !chunk.after.is_zero() {
                self.0.get_mut().write_all(&std::mem::take(&mut bytes))?;
                std::thread::sleep(chunk.after);
            }
            if is_chunked {
                let size = format!("{:x}\r\n", chunk.bytes.len());
                bytes.extend([size.as_bytes(), &chunk.bytes, b"\r\n"].concat());
            } else {
                bytes.extend(&chunk.bytes);
            }
        }
        if is_chunked {
            bytes.extend(b"0\r\n\r\n");
        }
        self.0.get_mut().write_all(&bytes)
    }

    pub fn read(&mut self) -> Response {
        let (response, body) = self.read_bytes();
        Response { body: String::from_utf8_lossy(&body).into(), ..response }
    }

    fn read_bytes(&mut self) -> (Response, Vec<u8>) {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            assert!(
                self.0.read_until(b'\n', &mut head).unwrap() > 0,
                "the connection closed with no response"
            );
        }
        let mut header_buffer = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Response::new(&mut header_buffer);
        parsed.parse(&head).unwrap();
        let headers = parsed
            .headers
            .iter()
            .map(|h| (h.name.to_lowercase(), String::from_utf8_lossy(h.value).into()));
        let mut response = Response {
            status: parsed.code.unwrap(),
            headers: headers.collect(),
            ..Response::default()
        };
        response.forwarded = response.header(FORWARDED_MARK).is_some();
        let body = match response.number("content-length") {
            Some(length) => self.read_exactly(length),
            None if response.header("transfer-encoding").is_some() => self.read_chunks(),
            None => Vec::new(),
        };
        (response, body)
    }

    fn read_exactly(&mut self, length: u64) -> Vec<u8> {
        let mut bytes = vec![0; length as usize];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    fn read_chunks(&mut self) -> Vec<u8> {
        let mut body = Vec::new();
        loop {
            let mut size = Vec::new();
            self.0.read_until(b'\n', &mut size).unwrap();
            let (_, size) = httparse::parse_chunk_size(&size).unwrap().unwrap();
            body.extend(self.read_exactly(size));
            self.0.skip_until(b'\n').unwrap();
            if size == 0 {
                return body;
            }
        }
    }
}
