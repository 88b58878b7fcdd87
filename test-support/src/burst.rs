//! Thousands of requests that are all sent before any response is read.

use std::net::SocketAddr;

use axum::body::Bytes;
use axum::http;
use h2::client::ResponseFuture;
use levee_host_test::{Request, Response};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};

use crate::client::{FORWARDED_MARK, TIMEOUT};
use crate::{Connection, connect};

/// By default Envoy allows 1,024 streams on a connection.
const STREAMS_PER_CONNECTION: usize = 1_000;
/// Room for all of a connection's responses. With its default window, `h2` would mistake
/// this many small frames for an attack.
const CONNECTION_WINDOW: u32 = 16 << 20;

/// Over HTTP/1.1, Envoy takes one request of a connection at a time, so each request holds a file open
/// at both ends. This raises the limit on open files for this process and the servers that it starts later.
pub fn allow_open_files(needed: u64) {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    assert!(hard >= needed, "this needs {needed} open files, and `ulimit -Hn` allows {hard}");
    setrlimit(Resource::RLIMIT_NOFILE, soft.max(needed), hard).unwrap();
}

/// Requests that are on their way to one server.
pub struct Burst {
    server: SocketAddr,
    http1: Vec<Connection>,
    http2: Vec<JoinHandle<Result<Response, h2::Error>>>,
    runtime: Runtime,
}

impl Burst {
    pub fn to(server: SocketAddr) -> Burst {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).enable_all().build().unwrap();
        Burst { server, http1: Vec::new(), http2: Vec::new(), runtime }
    }

    /// Sends `request` this many times, each on a connection of its own. See [`allow_open_files`].
    pub fn send_http1(&mut self, times: usize, request: &Request) {
        for _ in 0..times {
            let mut connection = Connection::open(self.server, request.peer);
            connection.write(request);
            self.http1.push(connection);
        }
    }

    /// Sends `request` this many times, on as few connections as Envoy allows.
    pub fn send_http2(&mut self, times: usize, request: &Request) {
        let head = head_of(request);
        let body: Bytes = request.body.iter().flat_map(|chunk| chunk.bytes.clone()).collect();
        for sent in (0..times).step_by(STREAMS_PER_CONNECTION) {
            let socket = connect(self.server, request.peer);
            socket.set_nonblocking(true).unwrap();
            self.runtime.block_on(async {
                let socket = tokio::net::TcpStream::from_std(socket).unwrap();
                let handshake = h2::client::Builder::new()
                    .initial_connection_window_size(CONNECTION_WINDOW)
                    .handshake::<_, Bytes>(socket);
                let (mut client, connection) = handshake.await.unwrap();
                for _ in 0..STREAMS_PER_CONNECTION.min(times - sent) {
                    client = client.ready().await.unwrap();
                    let (response, mut upload) =
                        client.send_request(head.clone(), body.is_empty()).unwrap();
                    if !body.is_empty() {
                        upload.send_data(body.clone(), true).unwrap();
                    }
                    self.http2.push(tokio::spawn(read_http2(response)));
                }
                // Nothing is written before this, so the connection's requests go out together.
                tokio::spawn(connection);
            });
        }
    }

    /// Waits for every response, and panics if a request gets none. Those over HTTP/1.1 come first.
    pub fn responses(mut self) -> Vec<Response> {
        let mut responses: Vec<Response> = self.http1.iter_mut().map(Connection::read).collect();
        self.runtime.block_on(async {
            let deadline = Instant::now() + TIMEOUT;
            for stream in self.http2 {
                let ended = timeout_at(deadline, stream).await.expect("a request got no response");
                responses.push(ended.unwrap().expect("a stream ended with no response"));
            }
        });
        responses
    }
}

fn head_of(request: &Request) -> http::Request<()> {
    let pseudo = |name| request.value(name).unwrap_or_default();
    let target = [b"http://", pseudo(":authority"), pseudo(":path")].concat();
    let mut head = http::Request::builder().method(pseudo(":method")).uri(target);
    for (name, value) in request.headers.iter().filter(|(name, _)| !name.starts_with(':')) {
        head = head.header(&**name, &**value);
    }
    head.body(()).unwrap()
}

async fn read_http2(response: ResponseFuture) -> Result<Response, h2::Error> {
    let (head, mut stream) = response.await?.into_parts();
    let mut body = Vec::new();
    while let Some(chunk) = stream.data().await.transpose()? {
        stream.flow_control().release_capacity(chunk.len())?;
        body.extend(chunk);
    }
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let headers = head.headers.iter().map(|(name, value)| (name.to_string(), text(value.as_ref())));
    Ok(Response {
        status: head.status.as_u16(),
        headers: headers.collect(),
        body: text(&body),
        forwarded: head.headers.contains_key(FORWARDED_MARK),
        ..Response::default()
    })
}
