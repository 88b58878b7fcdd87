//! Requests and connections that the proxy decides alone.

use levee::Millis;
use levee::worker::{Event, Step};

use crate::proxy::Seen::{Close, Continue, Status, Wait};
use crate::proxy::{FakeStream, Proxy, Seen};

const ONE_A_MINUTE: &str = r#"{"policies": [{"name": "p", "limit": 1, "window": "1m"}]}"#;
const FAILURES: &str = r#"{"policies": [
    {"limit": 1, "window": "1m", "count": {"status": [401], "reserve": true}}]}"#;
const QUEUE: &str = r#"{"policies": [
    {"algorithm": "leaky_bucket", "limit": 1, "window": "1s", "burst": 2}]}"#;
const QUEUE_AND_PERMITS: &str = r#"{"policies": [
    {"name": "queue", "route": "/", "algorithm": "leaky_bucket", "limit": 1, "window": "1s", "burst": 2},
    {"name": "permits", "algorithm": "concurrency", "limit": 2}]}"#;
const TWO_PERMITS: &str =
    r#"{"policies": [{"algorithm": "concurrency", "limit": 2, "ttl": "4s"}]}"#;

fn connect(proxy: &mut Proxy, id: u32) -> Seen {
    proxy.step(id, Event::Connection, &FakeStream::get("")).into()
}

#[test]
fn a_request_that_is_decided_at_once_is_not_stored() {
    let mut proxy = Proxy::new(ONE_A_MINUTE);
    assert_eq!([proxy.request(1), proxy.request(2)], [Continue, Status(429)]);
    assert!(!proxy.follows(1) && !proxy.follows(2));
}

#[test]
fn the_timer_runs_only_until_the_counts_are_flushed() {
    let mut proxy = Proxy::new(ONE_A_MINUTE);
    assert!(!proxy.has_timeout());
    for id in 1..=3 {
        proxy.request(id);
    }
    assert!(proxy.has_timeout());
    proxy.assert_comes_to_rest();
    assert_eq!(proxy.count("levee.policy.p.allowed"), 1);
    assert_eq!(proxy.count("levee.policy.p.refused"), 2);
}

#[test]
fn events_of_an_unknown_stream_change_nothing() {
    let mut proxy = Proxy::new(ONE_A_MINUTE);
    assert_eq!(proxy.wake(9), Step::Wait);
    assert!(proxy.respond(9, 200, &[]).is_empty());
    proxy.end(9);
    assert!(!proxy.follows(9) && !proxy.has_timeout());
}

#[test]
fn an_advertised_request_is_followed_until_its_response_has_the_headers() {
    let mut proxy =
        Proxy::new(r#"{"policies": [{"limit": 5, "window": "1m", "advertise": true}]}"#);
    assert_eq!(proxy.request(1), Continue);
    assert!(proxy.follows(1));
    assert_eq!(proxy.respond(1, 200, &[])["x-ratelimit-remaining"], "4");
    assert!(!proxy.follows(1));
}

#[test]
fn a_reserved_unit_comes_back_only_if_the_response_does_not_count() {
    let mut proxy = Proxy::new(FAILURES);
    assert_eq!([proxy.request(1), proxy.request(2)], [Continue, Status(429)]);
    proxy.respond(1, 200, &[]);
    assert_eq!(proxy.request(3), Continue);
    proxy.respond(3, 401, &[]);
    assert_eq!(proxy.request(4), Status(429));
}

#[test]
fn a_unit_that_comes_back_during_a_block_can_be_spent_as_soon_as_that_ends() {
    let mut proxy = Proxy::new(
        r#"{"policies": [{"limit": 1, "window": "1m", "penalty": ["1s", "1h"],
            "count": {"status": [401], "reserve": true}}]}"#,
    );
    assert_eq!([proxy.request(1), proxy.request(2)], [Continue, Status(429)]);
    proxy.pass(Millis(900));
    assert_eq!(proxy.request(3), Status(429));
    proxy.respond(1, 200, &[]);
    proxy.pass(Millis(100));
    assert_eq!(proxy.request(4), Continue);
}

#[test]
fn a_client_that_leaves_before_its_response_stays_charged() {
    let mut proxy = Proxy::new(FAILURES);
    assert_eq!(proxy.request(1), Continue);
    proxy.end(1);
    assert!(!proxy.follows(1));
    assert_eq!(proxy.request(2), Status(429));
}

#[test]
fn a_grpc_call_stays_charged_between_its_headers_and_its_trailers() {
    let mut proxy =
        Proxy::new(r#"{"policies": [{"limit": 1, "window": "1m", "count": {"grpc_status": 16}}]}"#);
    assert_eq!(proxy.request(1), Continue);
    proxy.respond(1, 200, &[("content-type", "application/grpc")]);
    proxy.pass(Millis(2_000));
    assert_eq!(proxy.request(2), Status(429));
    proxy.send_trailer(1, "grpc-status", "0");
    assert!(!proxy.follows(1));
    assert_eq!(proxy.request(3), Continue);
}

#[test]
fn a_cost_header_is_charged_once_and_hidden_from_the_client() {
    let mut proxy = Proxy::new(
        r#"{"policies": [{"limit": 5, "window": "1m", "cost": {"response_header": "x-cost"}}]}"#,
    );
    assert_eq!(proxy.request(1), Continue);
    assert!(proxy.respond(1, 200, &[("x-cost", "4")]).is_empty());
    proxy.end(1);
    assert_eq!([proxy.request(2), proxy.request(3)], [Continue, Status(429)]);
}

#[test]
fn queued_requests_are_woken_in_turn() {
    let mut proxy = Proxy::new(QUEUE);
    assert_eq!([1, 2, 3, 4].map(|id| proxy.request(id)), [Continue, Wait, Wait, Status(429)]);
    proxy.pass(Millis(999));
    assert_eq!(proxy.release(), []);
    assert_eq!(proxy.wake(2), Step::Wait);
    proxy.pass(Millis(1));
    assert_eq!(proxy.release(), [(2, Continue)]);
    proxy.pass(Millis::SECOND);
    assert_eq!(proxy.release(), [(3, Continue)]);
    proxy.assert_comes_to_rest();
}

#[test]
fn a_client_that_leaves_the_queue_frees_its_permit_and_is_never_woken() {
    let mut proxy = Proxy::new(QUEUE_AND_PERMITS);
    let unqueued = FakeStream::get("/other");
    assert_eq!([proxy.request(1), proxy.request(2)], [Continue, Wait]);
    assert_eq!(proxy.send(3, &unqueued), Status(429));
    proxy.end(2);
    assert_eq!(proxy.send(4, &unqueued), Continue);
    proxy.end(1);
    proxy.end(4);
    proxy.assert_comes_to_rest();
    assert_eq!(proxy.release(), []);
}

#[test]
fn a_queued_request_that_another_filter_answers_leaves_the_queue() {
    let mut proxy = Proxy::new(QUEUE);
    assert_eq!([proxy.request(1), proxy.request(2)], [Continue, Wait]);
    proxy.respond(2, 408, &[]);
    assert!(!proxy.follows(2));
    proxy.assert_comes_to_rest();
    assert_eq!(proxy.release(), []);
}

#[test]
fn a_permit_is_held_through_the_response_and_freed_exactly_once() {
    let mut proxy = Proxy::new(TWO_PERMITS);
    assert_eq!([proxy.request(1), proxy.request(2)], [Continue, Continue]);
    proxy.respond(1, 200, &[]);
    proxy.respond(1, 200, &[]);
    assert_eq!(proxy.request(3), Status(429));
    for id in [1, 1, 3] {
        proxy.end(id);
    }
    assert_eq!([proxy.request(4), proxy.request(5)], [Continue, Status(429)]);
}

#[test]
fn the_permits_of_long_requests_outlast_their_ttl() {
    let mut proxy = Proxy::new(TWO_PERMITS);
    assert_eq!([proxy.request(1), proxy.request(2)], [Continue, Continue]);
    proxy.pass(Millis::MINUTE);
    assert_eq!(proxy.request(3), Status(429));
    proxy.end(1);
    assert_eq!([proxy.request(4), proxy.request(5)], [Continue, Status(429)]);
}

#[test]
fn a_connection_holds_its_permit_until_it_ends() {
    let mut proxy = Proxy::new(r#"{"connections": {"concurrent": 1}}"#);
    assert_eq!([connect(&mut proxy, 1), connect(&mut proxy, 2)], [Continue, Close]);
    proxy.end(2);
    assert_eq!(connect(&mut proxy, 3), Close);
    proxy.end(1);
    assert_eq!(connect(&mut proxy, 4), Continue);
}

#[test]
fn evictions_are_counted_when_nothing_else_is() {
    let mut proxy =
        Proxy::new(r#"{"connections": {"limit": 5, "window": "1m"}, "table": {"slots": 31}}"#);
    for id in 1..=100 {
        let peer = FakeStream::get("").with_source(format!("203.0.113.{id}:50000"));
        assert_eq!(proxy.step(id, Event::Connection, &peer), Step::Continue);
    }
    proxy.assert_comes_to_rest();
    assert_eq!(proxy.count("levee.live_evictions"), 100 - 31);
}
