//! Made-up traffic for every policy in the company's file. A client panics if a request gets no response.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Mutex;
use std::time::Duration;

use levee_host_test::Request;
use serde_json::json;

use super::KEY;
use crate::live::{Rate, repeat};
use crate::{Burst, Connection, SocketClient};

/// The address of the client `blocked`, for a live rule to name.
pub const BLOCKED_ADDRESS: &str = "203.0.113.99";
const MESSAGES_PER_SOCKET: u32 = 100;

/// How many responses of each status each kind of client has had.
pub type Statuses = BTreeMap<&'static str, BTreeMap<u16, u64>>;

/// Takes how many requests the client has sent, and returns its next.
type NextRequest = fn(u32) -> Request;

const CLIENTS: [(&str, Rate, NextRequest); 15] = [
    ("customer", |_| 100, |_| customer(Request::get("/v1/items"))),
    ("free", |_| 5, |_| from(1, Request::get("/v1/items").key("demo-free-key"))),
    ("invented", |_| 30, |nth| stranger(nth, Request::get("/v1/items").key(&nth.to_string()))),
    ("spray", |_| 150, |nth| stranger(nth, Request::get("/"))),
    ("blocked", |_| 10, |_| Request::get("/").header("x-forwarded-for", BLOCKED_ADDRESS)),
    ("prober", |_| 20, |nth| from(2, Request::get(format!("/{nth}.php")).origin_status(404))),
    ("stuffer", |_| 10, |nth| from(3, login(nth))),
    ("scraper", |_| 20, |nth| from(4, Request::get(format!("/docs/{nth}")))),
    ("mail", |_| 5, mail),
    ("export", |_| 5, |_| customer(Request::get("/v1/exports/all").takes(millis(100)))),
    ("search", |_| 10, |_| customer(Request::get("/v1/search").origin_header("x-rows-read", "7"))),
    ("graphql", |_| 5, |_| customer(Request::post("/graphql", r#"{"query": "{ me { name } }"}"#))),
    ("events", |_| 30, |nth| customer(Request::post("/events", events(nth)))),
    ("slow upload", |_| 5, slow_upload),
    ("chat", |_| 10, chat),
];

/// Sends the traffic for as long as `meanwhile` runs.
pub fn under_traffic(proxy: SocketAddr, meanwhile: impl FnOnce()) -> Statuses {
    let statuses = Mutex::new(Statuses::new());
    let record = |client, status| {
        *statuses.lock().unwrap().entry(client).or_default().entry(status).or_default() += 1;
    };
    let mut senders: Vec<(Box<dyn FnMut() + Send>, Rate)> = Vec::new();
    for (client, rate, next_request) in CLIENTS {
        let (mut connection, mut sent) = (Connection::open(proxy, None), 0);
        let send = move || {
            sent += 1;
            let response = connection.send(&next_request(sent));
            record(client, response.status);
            // Envoy closes a connection on which it has responded before the request's end.
            if response.header("connection") == Some("close") {
                connection = Connection::open(proxy, None);
            }
        };
        senders.push((Box::new(send), rate));
    }
    senders.push((Box::new(chat_on_sockets(proxy)), |_| 50));
    repeat(senders.into_iter(), meanwhile);
    statuses.into_inner().unwrap()
}

/// Opens 3,000 streams at once: the customer's requests, its batches, and those of a key that is new.
/// Returns their statuses.
pub fn burst(proxy: SocketAddr, nth: u32) -> Vec<u16> {
    let requests = [
        Request::get("/v1/items").key(KEY),
        Request::post("/events", events(nth)).key(KEY),
        Request::get("/v1/items").key(&format!("burst-{nth}")),
    ];
    let mut burst = Burst::to(proxy);
    for (index, request) in (0..).zip(requests) {
        burst.send_http2(1_000, &stranger(u32::MAX - 3 * nth - index, request));
    }
    burst.responses().iter().map(|response| response.status).collect()
}

fn chat_on_sockets(proxy: SocketAddr) -> impl FnMut() + Send {
    let open = move || SocketClient::open_with_key(proxy, "/live", KEY);
    let (mut socket, mut sent) = (open(), 0_u32);
    move || {
        sent += 1;
        if sent.is_multiple_of(MESSAGES_PER_SOCKET) {
            socket = open();
        }
        socket.send(1, b"hello");
        assert_eq!(socket.receive(), b"hello");
    }
}

fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

fn from(host: u8, request: Request) -> Request {
    request.header("x-forwarded-for", format!("203.0.113.{}", 100 + host))
}

fn customer(request: Request) -> Request {
    from(0, request.key(KEY))
}

/// Each number gives another address, far from the last.
fn stranger(nth: u32, request: Request) -> Request {
    let address = Ipv4Addr::from_bits(0x2000_0000 | nth.wrapping_mul(0x9e37_79b1) & 0x0fff_ffff);
    request.header("x-forwarded-for", address.to_string())
}

fn login(nth: u32) -> Request {
    Request::post("/login", format!("email=user{nth}%40example.com")).origin_status(401)
}

/// The provider sometimes asks for a pause.
fn mail(nth: u32) -> Request {
    let request = customer(Request::get("/v1/mail"));
    if nth % 50 == 5 {
        request.origin_status(429).origin_header("retry-after", "1")
    } else {
        request
    }
}

fn events(nth: u32) -> String {
    json!({"events": vec![nth; 1 + nth as usize % 9]}).to_string()
}

fn slow_upload(nth: u32) -> Request {
    let upload = customer(Request::new("POST", "/events"));
    events(nth).as_bytes().chunks(4).fold(upload, |upload, piece| upload.chunk(millis(150), piece))
}

fn chat(nth: u32) -> Request {
    let call =
        json!({"model": "gpt-4o", "stream": true, "max_tokens": 10 + nth % 40, "messages": []});
    customer(Request::post("/v1/chat/completions?paced", call.to_string()))
}
