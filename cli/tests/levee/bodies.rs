//! Policies that read a request's body, in real Envoy.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::HeaderMap;
use futures_util::StreamExt;
use levee_host_test::Request;
use levee_test_support::{Burst, Origin, Relay};

use crate::rig::{Limiter, Site, is_native};

const SETTING: &str = "allow_on_headers_stop_iteration: true";

/// Envoy before `origin`, with and then without the setting that lets headers wait for the body. With the
/// native module they always do.
pub fn with_and_without_setting(
    policy: &str,
    origin: &Origin,
    round_trip: Duration,
    test: impl Fn(&Site, bool),
) {
    for holds_headers in [true, false].into_iter().filter(|holds| *holds || !is_native()) {
        let limiter = Limiter::start(policy);
        let relay = Relay::start(limiter.address, round_trip);
        let options = format!("--limiter {} --upstream {}", relay.address, origin.address);
        let site = Site::exported_with(&options, policy, 1, |yaml, _| {
            assert!(yaml.contains(SETTING) || is_native());
            if holds_headers { yaml } else { yaml.replace(SETTING, "") }
        });
        test(&site, holds_headers);
        assert!(!site.envoy.process.has_logged_a_trap());
    }
}

/// An origin that echoes each body, and the count of all the bytes that it has had.
fn echoing_origin() -> (Origin, Arc<AtomicUsize>) {
    let total = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&total);
    let origin = Origin::serve(async move |body: Body| {
        let (mut pieces, mut echoed) = (body.into_data_stream(), Vec::new());
        while let Some(Ok(piece)) = pieces.next().await {
            counter.fetch_add(piece.len(), Ordering::Relaxed);
            echoed.extend(piece);
        }
        echoed
    });
    (origin, total)
}

/// Each scope has a route of its own name. Requests wait for the limiter however busy the machine is.
fn in_both_scopes(fields: &str, more_policies: &str) -> String {
    let [proxy, central] = ["proxy", "central"].map(|scope| {
        format!(r#"{{"name": "{scope}", "route": "/{scope}", "scope": "{scope}", "window": "366d", {fields}}}"#)
    });
    format!(
        r#"{{"central": {{"timeout": "10s"}}, "max_body": "4MB", "policies": [{proxy}, {central} {more_policies}]}}"#
    )
}

const ROUTES: [&str; 2] = ["/proxy", "/central"];

fn login(user: &str, padding: usize) -> String {
    format!(r#"{{"padding": "{}", "user": "{user}"}}"#, "x".repeat(padding))
}

/// A body in eight pieces, with no `content-length`.
fn in_pieces(route: &str, body: &str) -> Request {
    let pieces = body.as_bytes().chunks(body.len().div_ceil(8));
    pieces.fold(Request::new("POST", route), |request, piece| {
        request.chunk(Duration::from_millis(3), piece)
    })
}

#[test]
fn guesses_at_one_account_and_a_huge_batch_never_reach_the_origin() {
    let batch =
        r#", {"route": "/batch", "cost": {"items": "body"}, "limit": 1000, "window": "1m"}"#;
    let policy = in_both_scopes(r#""key": "body:user", "limit": 5"#, batch);
    let (origin, bytes) = echoing_origin();
    with_and_without_setting(&policy, &origin, Duration::ZERO, |site, holds_headers| {
        let (bytes_before, requests_before) = (bytes.load(Ordering::Relaxed), origin.received());
        for route in ROUTES {
            let guess =
                |host| Request::post(route, login("ann", 0)).from(&format!("127.0.5.{host}"));
            assert_eq!((1..=40).filter(|host| site.send(&guess(*host)).status == 200).count(), 5);
        }
        let huge = Request::post("/batch", serde_json::json!(vec![0; 5_000]).to_string());
        assert_eq!(site.send(&huge).status, 429);
        assert_eq!(bytes.load(Ordering::Relaxed) - bytes_before, 10 * login("ann", 0).len());
        assert!(!holds_headers || origin.received() - requests_before == 10);
    });
}

#[test]
fn an_admitted_body_arrives_whole_whatever_its_size_and_however_slow_the_limiter() {
    // This policy has the limiter asked while the body arrives.
    let by_address = r#", {"name": "address", "scope": "central", "limit": 999, "window": "1h"}"#;
    let policy = in_both_scopes(r#""key": "body:user", "limit": 6"#, by_address);
    let (origin, bytes) = echoing_origin();
    with_and_without_setting(&policy, &origin, Duration::from_millis(10), |site, _| {
        for route in ROUTES {
            // The last is more than Envoy's buffer holds.
            for body in [0, 50_000, 3_000_000].map(|padding| login("ann", padding)) {
                for request in [Request::post(route, &body), in_pieces(route, &body)] {
                    let response = site.send(&request);
                    assert!(response.body == body, "{route}: {}: {}", body.len(), response.status);
                }
            }
            let before = bytes.load(Ordering::Relaxed);
            assert_eq!(site.send(&in_pieces(route, &login("ann", 50_000))).status, 429);
            assert_eq!(site.send(&in_pieces(route, &login("bob", 4_100_000))).status, 413);
            assert_eq!(bytes.load(Ordering::Relaxed), before);
        }
    });
}

#[test]
fn a_body_that_comes_late_is_still_read() {
    let policy = in_both_scopes(r#""key": "body:user", "limit": 1"#, "");
    let (origin, _) = echoing_origin();
    with_and_without_setting(&policy, &origin, Duration::ZERO, |site, _| {
        let late =
            Request::new("POST", "/proxy").chunk(Duration::from_millis(300), login("ann", 0));
        assert_eq!([(); 2].map(|()| site.send(&late).status), [200, 429]);
    });
}

async fn post_with_trailers(proxy: SocketAddr, route: &str, body: String) -> u16 {
    let socket = tokio::net::TcpStream::connect(proxy).await.unwrap();
    let (mut client, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let request = axum::http::Request::post(format!("http://example.com{route}"));
    let (response, mut upload) = client.send_request(request.body(()).unwrap(), false).unwrap();
    upload.send_data(Bytes::from(body), false).unwrap();
    let mut trailers = HeaderMap::new();
    trailers.insert("x-checksum", "1".parse().unwrap());
    upload.send_trailers(trailers).unwrap();
    response.await.unwrap().status().as_u16()
}

#[test]
fn trailers_do_not_carry_a_body_past_its_policy() {
    let policy = in_both_scopes(r#""key": "body:user", "limit": 1"#, "");
    let (origin, bytes) = echoing_origin();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    with_and_without_setting(&policy, &origin, Duration::ZERO, |site, holds_headers| {
        for route in ROUTES {
            let before = bytes.load(Ordering::Relaxed);
            let post = |body| runtime.block_on(post_with_trailers(site.address, route, body));
            assert_eq!(
                [login("ann", 0), login("ann", 0), login("bob", 30_000)].map(post),
                [200, 429, 400]
            );
            let received = bytes.load(Ordering::Relaxed) - before;
            assert_eq!(received, login("ann", 0).len(), "{route} {holds_headers}");
        }
    });
}

#[test]
fn a_burst_of_bodies_is_answered_and_counted_exactly() {
    let policy = in_both_scopes(r#""key": "body:user", "limit": 100"#, "");
    let (origin, _) = echoing_origin();
    with_and_without_setting(&policy, &origin, Duration::from_millis(20), |site, _| {
        for route in ROUTES {
            let mut burst = Burst::to(site.address);
            // Where the headers go ahead, each request takes a connection to the origin.
            burst.send_http2(900, &Request::post(route, login("ann", 0)));
            let statuses: Vec<u16> =
                burst.responses().iter().map(|response| response.status).collect();
            let count = |status| statuses.iter().filter(|each| **each == status).count();
            assert_eq!((count(200), count(429)), (100, 800), "{route}");
        }
    });
}

/// Sends the headers of a request that announces a body, and returns the response's status line.
fn withhold_body(site: &Site, target: &str) -> String {
    let mut socket = TcpStream::connect(site.address).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    write!(socket, "GET {target} HTTP/1.1\r\nhost: example.com\r\ncontent-length: 2\r\n\r\n")
        .unwrap();
    BufReader::new(socket).lines().next().unwrap().unwrap()
}

fn without_setting(policy: &str, origin: &Origin) -> (Site, Limiter) {
    let limiter = Limiter::start(policy);
    let options = format!("--limiter {} --upstream {}", limiter.address, origin.address);
    (Site::exported_with(&options, policy, 1, |yaml, _| yaml.replace(SETTING, "")), limiter)
}

#[test]
fn in_wasm_withholding_a_body_gets_no_free_answer_from_an_origin_that_does_not_wait_for_it() {
    let more = r#",
        {"name": "graphql", "route": "/graphql", "cost": {"graphql": true}, "limit": 1, "window": "366d"},
        {"name": "quota", "route": "/central", "scope": "central", "limit": 2, "window": "366d"}"#;
    let policy = in_both_scopes(r#""key": "body:user", "limit": 1"#, more);
    let origin = Origin::serve(async || "secret");
    let (site, _limiter) = without_setting(&policy, &origin);
    for target in ["/proxy?user=ann", "/graphql?query=%7Ba%7Bb%7Dc%7Bd%7D%7D"] {
        assert_eq!(withhold_body(&site, target), "HTTP/1.1 400 Bad Request", "{target}");
    }
    // An answer that rests on no field goes on, and counts under the policies that need no body.
    let statuses = [(); 3].map(|()| withhold_body(&site, "/central?page=1"));
    assert_eq!(statuses, ["HTTP/1.1 200 OK", "HTTP/1.1 200 OK", "HTTP/1.1 429 Too Many Requests"]);
    assert!(!site.envoy.process.has_logged_a_trap());
}

#[test]
fn in_wasm_an_origin_that_begins_its_response_first_gets_only_an_admitted_body() {
    let policy = in_both_scopes(r#""key": "body:user", "limit": 1"#, "");
    let origin = Origin::serve(async |body: Body| Body::from_stream(body.into_data_stream()));
    let (site, _limiter) = without_setting(&policy, &origin);
    let is_echoed = |route: &str, user: &str| {
        let (mut socket, body) = (TcpStream::connect(site.address).unwrap(), login(user, 0));
        socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        let headers = format!("host: example.com\r\ncontent-length: {}\r\n", body.len());
        write!(socket, "POST {route} HTTP/1.1\r\n{headers}\r\n").unwrap();
        let mut lines = BufReader::new(socket.try_clone().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.next().unwrap(), "HTTP/1.1 200 OK");
        socket.write_all(body.as_bytes()).unwrap();
        lines.any(|line| line == body)
    };
    for route in ROUTES {
        assert_eq!(["ann", "ann", "bob"].map(|user| is_echoed(route, user)), [true, false, true]);
    }
    assert!(!site.envoy.process.has_logged_a_trap());
}
