//! An HTTP/1.1 client that sends the harness's requests as they are, bad bytes included, and from
//! any loopback address.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use levee_host_test::{Request, Response};
use socket2::{Domain, Socket, Type};

use crate::origin;

const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Connection(BufReader<TcpStream>);

/// Sends one request on a new connection, from the request's peer if that is a loopback address.
pub fn send(server: SocketAddr, request: &Request) -> Response {
    Connection::open(server, request.peer).send(request)
}

/// Sends `request` this many times, each on a new connection, and counts those that reach the origin.
pub fn admitted(server: SocketAddr, times: usize, request: &Request) -> usize {
    (0..times).filter(|_| send(server, request).forwarded).count()
}

impl Connection {
    pub fn open(server: SocketAddr, from: Option<IpAddr>) -> Connection {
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
        Connection(BufReader::new(socket.into()))
    }

    pub fn send(&mut self, request: &Request) -> Response {
        self.write(request);
        self.read()
    }

    pub fn write(&mut self, request: &Request) {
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
        bytes.extend(b"\r\n");
        self.0.get_mut().write_all(&bytes).unwrap();
    }

    pub fn read(&mut self) -> Response {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            assert!(
                self.0.read_until(b'\n', &mut head).unwrap() > 0,
                "the connection closed with no answer"
            );
        }
        let mut slots = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Response::new(&mut slots);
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
        // Envoy adds this only to answers that came from upstream.
        response.forwarded = response.header("x-envoy-upstream-service-time").is_some();
        response.body = match response.number("content-length") {
            Some(length) => self.read_text(length),
            None if response.header("transfer-encoding").is_some() => self.read_chunks(),
            None => String::new(),
        };
        response
    }

    fn read_text(&mut self, length: u64) -> String {
        std::io::read_to_string((&mut self.0).take(length)).unwrap()
    }

    fn read_chunks(&mut self) -> String {
        let mut body = String::new();
        loop {
            let mut size = Vec::new();
            self.0.read_until(b'\n', &mut size).unwrap();
            let (_, size) = httparse::parse_chunk_size(&size).unwrap().unwrap();
            body += &self.read_text(size);
            self.0.skip_until(b'\n').unwrap();
            if size == 0 {
                return body;
            }
        }
    }
}
