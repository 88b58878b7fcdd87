//! What a test sends, and what it gets back.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

/// Names are in lower case. Values are bytes, since clients can send any.
pub type Headers = Vec<(Cow<'static, str>, Cow<'static, [u8]>)>;

/// A piece of a body.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chunk {
    /// How long after the piece before it, or after the headers, it is sent.
    pub after: Duration,
    /// It may be empty.
    pub bytes: Vec<u8>,
}

/// A request, and how the origin would respond to it.
#[derive(Clone, Debug)]
pub struct Request {
    /// The connection's peer. `None` is a Unix socket.
    pub peer: Option<IpAddr>,
    /// In order, pseudo-headers such as `:path` included.
    pub headers: Headers,
    /// Empty for a request that ends with its headers.
    pub body: Vec<Chunk>,
    /// The payload of a JWT that the proxy has verified.
    pub claims: Option<serde_json::Value>,
    /// The URI in the client's certificate.
    pub certificate: Option<String>,
    /// Whether that certificate is from an authority that the proxy trusts.
    pub is_certificate_trusted: bool,
    /// Whether the connection resumes an earlier TLS session.
    pub is_session_resumed: bool,
    /// The origin's status.
    pub origin_status: u16,
    /// The origin's headers.
    pub origin_headers: Headers,
    /// The origin's body.
    pub origin_body: Vec<Chunk>,
    /// The origin's trailers.
    pub origin_trailers: Headers,
    /// How long the origin takes, from the request's end to the response's headers.
    pub duration: Duration,
    /// How long the client waits before it disconnects. `None` is for ever.
    pub patience: Option<Duration>,
    /// The proxy that gets the request. `None` leaves it to the seed.
    pub proxy: Option<usize>,
    /// The worker that gets the request. `None` leaves it to the seed.
    pub worker: Option<usize>,
    /// Whether this is a bare [connection](Request::connection).
    pub is_connection: bool,
}

impl Request {
    /// A request from 192.0.2.1 to `example.com`, to which the origin responds at once with 200.
    pub fn new(method: &str, path: impl AsRef<[u8]>) -> Request {
        let mut headers = Headers::with_capacity(8);
        headers.extend([
            (":authority".into(), b"example.com".into()),
            (":path".into(), path.as_ref().to_vec().into()),
            (":method".into(), method.as_bytes().to_vec().into()),
        ]);
        Request {
            peer: Some(Ipv4Addr::new(192, 0, 2, 1).into()),
            headers,
            body: Vec::new(),
            claims: None,
            certificate: None,
            is_certificate_trusted: true,
            is_session_resumed: false,
            origin_status: 200,
            origin_headers: Headers::new(),
            origin_body: Vec::new(),
            origin_trailers: Headers::new(),
            duration: Duration::ZERO,
            patience: None,
            proxy: None,
            worker: None,
            is_connection: false,
        }
    }

    /// Short for `Request::new("GET", path)`.
    pub fn get(path: impl AsRef<[u8]>) -> Request {
        Request::new("GET", path)
    }

    /// A `POST` with this [`body`](Request::body).
    pub fn post(path: impl AsRef<[u8]>, body: impl AsRef<[u8]>) -> Request {
        Request::new("POST", path).body(body)
    }

    /// A handshake for [`open_socket`](crate::Harness::open_socket), to which the origin agrees.
    pub fn websocket(path: impl AsRef<[u8]>) -> Request {
        let request =
            Request::get(path).header("connection", "upgrade").header("upgrade", "websocket");
        request.origin_status(101).origin_header("upgrade", "websocket")
    }

    /// A connection for the network filter, in place of a request. It stays open for as long as it
    /// [`takes`](Request::takes), and counts as forwarded unless the filter closes it.
    pub fn connection() -> Request {
        Request { is_connection: true, origin_status: 0, ..Request::get("/") }
    }

    /// Sets the peer's address. Panics if it is not one.
    #[track_caller]
    pub fn from(self, address: &str) -> Request {
        Request { peer: Some(address.parse().expect("an IP address")), ..self }
    }

    /// Sets the host.
    pub fn host(self, host: impl AsRef<[u8]>) -> Request {
        self.without(":authority").header(":authority", host)
    }

    /// Adds a header, after any others of that name.
    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Request {
        self.headers.push((name.to_ascii_lowercase().into(), value.as_ref().to_vec().into()));
        self
    }

    /// Removes a header or pseudo-header.
    pub fn without(mut self, name: &str) -> Request {
        self.headers.retain(|(present, _)| !present.eq_ignore_ascii_case(name));
        self
    }

    /// Sets the body, in one piece, and `content-length`.
    pub fn body(self, bytes: impl AsRef<[u8]>) -> Request {
        let length = bytes.as_ref().len().to_string();
        let request = Request { body: Vec::new(), ..self.without("content-length") };
        request.header("content-length", length).chunk(Duration::ZERO, bytes)
    }

    /// Adds a piece to the body, which the client sends this long after the one before.
    pub fn chunk(mut self, after: Duration, bytes: impl AsRef<[u8]>) -> Request {
        self.body.push(Chunk { after, bytes: bytes.as_ref().into() });
        self
    }

    /// Gives the request a verified JWT with this payload.
    pub fn claims(self, payload: serde_json::Value) -> Request {
        Request { claims: Some(payload), ..self }
    }

    /// Gives the connection a client certificate with this URI, from an authority that the proxy trusts.
    pub fn certificate(self, uri: &str) -> Request {
        Request { certificate: Some(uri.into()), is_certificate_trusted: true, ..self }
    }

    /// Gives the connection a self-signed certificate with this URI, as a listener with
    /// `ACCEPT_UNTRUSTED` allows.
    pub fn untrusted_certificate(self, uri: &str) -> Request {
        Request { is_certificate_trusted: false, ..self.certificate(uri) }
    }

    /// Makes the connection resume an earlier TLS session, so that Envoy does not verify its certificate.
    pub fn resumed_session(self) -> Request {
        Request { is_session_resumed: true, ..self }
    }

    /// Sets the origin's status.
    pub fn origin_status(self, origin_status: u16) -> Request {
        Request { origin_status, ..self }
    }

    /// Adds a header to the origin's response.
    pub fn origin_header(mut self, name: &str, value: impl AsRef<[u8]>) -> Request {
        self.origin_headers
            .push((name.to_ascii_lowercase().into(), value.as_ref().to_vec().into()));
        self
    }

    /// Adds a piece to the origin's body, which it sends this long after the one before.
    pub fn origin_chunk(mut self, after: Duration, bytes: impl AsRef<[u8]>) -> Request {
        self.origin_body.push(Chunk { after, bytes: bytes.as_ref().into() });
        self
    }

    /// Sets the origin's body, in one piece.
    pub fn origin_body(self, bytes: impl AsRef<[u8]>) -> Request {
        Request { origin_body: Vec::new(), ..self }.origin_chunk(Duration::ZERO, bytes)
    }

    /// Adds a trailer to the origin's response, such as `grpc-status`.
    pub fn origin_trailer(mut self, name: &str, value: impl AsRef<[u8]>) -> Request {
        self.origin_trailers
            .push((name.to_ascii_lowercase().into(), value.as_ref().to_vec().into()));
        self
    }

    /// Makes the origin take this long.
    pub fn takes(self, duration: Duration) -> Request {
        Request { duration, ..self }
    }

    /// Makes the client disconnect if it has no response after this long.
    pub fn leaves_after(self, patience: Duration) -> Request {
        Request { patience: Some(patience), ..self }
    }

    /// Adds the header `x-api-key`.
    pub fn key(self, key: &str) -> Request {
        self.header("x-api-key", key)
    }

    /// Sends the request to one proxy, counted from 0.
    pub fn on_proxy(self, proxy: usize) -> Request {
        Request { proxy: Some(proxy), ..self }
    }

    /// Sends the request to one worker, counted from 0.
    pub fn on_worker(self, worker: usize) -> Request {
        Request { worker: Some(worker), ..self }
    }

    /// The first value of a header.
    pub fn value(&self, name: &str) -> Option<&[u8]> {
        self.headers.iter().find(|(present, _)| present == name).map(|(_, value)| &**value)
    }
}

/// Lets a caller ask the core which policies match a request, without running the module.
impl levee::Request for Request {
    fn source_address(&self) -> Option<&[u8]> {
        None
    }

    fn headers(&self, name: &str) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
        self.headers.iter().filter(move |(present, _)| present == name).map(|(_, value)| &**value)
    }

    fn headers_in_any_spelling(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        let is_named = move |sent: &str| levee::is_same_header(sent.as_bytes(), name);
        self.headers.iter().filter(move |(sent, _)| is_named(sent)).map(|(_, value)| &**value)
    }

    fn claim(&self, _: &str) -> Option<Cow<'_, [u8]>> {
        None
    }

    fn certificate(&self) -> Option<&[u8]> {
        self.presented_certificate().filter(|_| self.is_certificate_trusted)
    }

    fn presented_certificate(&self) -> Option<&[u8]> {
        self.certificate.as_deref().map(str::as_bytes)
    }
}

impl From<&Request> for Request {
    fn from(request: &Request) -> Request {
        request.clone()
    }
}

/// What the client received, and what the proxy's access log would show.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Response {
    /// 0 if the client left before any response, and for a connection.
    pub status: u16,
    /// The response's headers, with names in lower case.
    pub headers: Vec<(String, String)>,
    /// The response's trailers, with names in lower case.
    pub trailers: Vec<(String, String)>,
    /// Bytes that are not UTF-8 are replaced here, and kept in `chunks`.
    pub body: String,
    /// The origin's body, in the pieces in which the client got it.
    pub chunks: Vec<Vec<u8>>,
    /// Whether the whole request reached the origin.
    pub forwarded: bool,
    /// What the origin got of a request with a body, or `None` if it did not even get the headers.
    pub received: Option<Received>,
    /// How long the filter held the request.
    pub delay: Duration,
    /// How long the response's headers took to come, that delay included.
    pub latency: Duration,
    /// The policy that refused: the filter state `wasm.levee.policy`.
    pub policy: Option<String>,
    /// Who was refused: the filter state `wasm.levee.client`.
    pub client: Option<String>,
    /// The policies that would have refused: the filter state `wasm.levee.shadow`.
    pub shadow: Vec<String>,
    /// The policies in `x-levee-exceeded`, as it reached the origin.
    pub tags: Vec<String>,
    /// The policies in `x-levee-overage`, as it reached the origin.
    pub overage: Vec<String>,
}

/// A request with a body, as far as it reached the origin.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Received {
    /// With any changes that the filter made.
    pub headers: Headers,
    /// As much of the body as the filter let go.
    pub body: Vec<u8>,
}

impl Response {
    /// The first value of a header, in any letter case.
    pub fn header(&self, name: &str) -> Option<&str> {
        first_value(&self.headers, name)
    }

    /// The first value of a trailer, in any letter case.
    pub fn trailer(&self, name: &str) -> Option<&str> {
        first_value(&self.trailers, name)
    }

    /// A header's value as a whole number.
    pub fn number(&self, name: &str) -> Option<u64> {
        self.header(name)?.parse().ok()
    }
}

fn first_value<'a>(fields: &'a [(String, String)], name: &str) -> Option<&'a str> {
    let found = fields.iter().find(|(present, _)| present.eq_ignore_ascii_case(name));
    found.map(|(_, value)| value.as_str())
}
