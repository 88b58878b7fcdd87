//! Requests that wait for a limiter which works.

use levee::Millis;
use levee::account::{Access, Account, AccountId, Identity, TierId};
use levee::wire::Purpose::{Decide, Permits, Refund, Renew};
use levee::wire::{self, CallResponse};

use crate::proxy::Seen::{Continue, Status, Wait};
use crate::proxy::{FakeStream, Proxy, RECEIPT, items, purposes};

const CENTRAL: &str =
    r#"{"policies": [{"name": "p", "scope": "central", "limit": 5, "window": "1m"}]}"#;
const PERMITS: &str =
    r#"{"policies": [{"scope": "central", "algorithm": "concurrency", "limit": 5}]}"#;
const PLANS_AT_PROXY: &str = r#"{"policies": [
    {"name": "free", "tier": "free", "scope": "proxy", "limit": 1, "window": "1m"},
    {"name": "pro", "tier": "pro", "scope": "proxy", "limit": 3, "window": "1m"}]}"#;

fn customer(access: Access) -> Identity {
    let account = Account { id: AccountId::of(b"acme"), tier: TierId::of(b"pro") };
    Identity { account: Some(account), access }
}

fn keyed() -> FakeStream {
    FakeStream::get("/").with_key("key")
}

#[test]
fn a_request_waits_until_the_limiter_admits_it() {
    let mut proxy = Proxy::new(CENTRAL);
    assert_eq!(proxy.request(1), Wait);
    assert_eq!(proxy.release(), []);
    assert_eq!(proxy.admit_next(), [(Decide, 1)]);
    assert_eq!(proxy.release(), [(1, Continue)]);
    assert!(!proxy.follows(1));
    proxy.assert_comes_to_rest();
}

#[test]
fn requests_that_arrive_during_a_call_share_the_next() {
    let mut proxy = Proxy::new(CENTRAL);
    assert_eq!([1, 2, 3].map(|id| proxy.request(id)), [Wait; 3]);
    assert_eq!(proxy.admit_next(), [(Decide, 1)]);
    assert_eq!(proxy.admit_next(), [(Decide, 1); 2]);
    assert_eq!(proxy.release(), [(1, Continue), (2, Continue), (3, Continue)]);
}

#[test]
fn a_refusal_is_repeated_without_a_call_for_a_second() {
    let mut proxy = Proxy::new(CENTRAL);
    proxy.request(1);
    let call = proxy.next_call();
    proxy.answer(&call, Identity::default(), Some(Millis::MINUTE));
    assert_eq!(proxy.release(), [(1, Status(429))]);
    assert_eq!(proxy.request(2), Status(429));
    assert_eq!(proxy.unread_calls(), 0);
    proxy.pass(Millis::SECOND);
    assert_eq!(proxy.request(3), Wait);
}

#[test]
fn a_call_is_sent_again_with_the_file_that_the_limiter_lacks() {
    let mut proxy = Proxy::new(CENTRAL);
    proxy.request(1);
    let first = proxy.next_call();
    proxy.end_call(&first, Ok(&wire::encode(&[], &CallResponse::UnknownFile)));
    let second = proxy.next_call();
    assert_eq!(wire::decode::<wire::Call>(&second.body).unwrap().file.as_deref(), Some(CENTRAL));
    proxy.admit(&second);
    assert_eq!(proxy.release(), [(1, Continue)]);
}

#[test]
fn a_second_reply_to_one_call_is_ignored() {
    let mut proxy = Proxy::new(CENTRAL);
    proxy.request(1);
    let call = proxy.next_call();
    proxy.admit(&call);
    proxy.answer(&call, Identity::default(), Some(Millis::MINUTE));
    assert_eq!(proxy.release(), [(1, Continue)]);
    assert_eq!(proxy.request(2), Wait);
}

#[test]
fn requests_with_one_key_share_its_lookup_and_get_its_plan() {
    let mut proxy = Proxy::new(PLANS_AT_PROXY);
    assert_eq!([1, 2].map(|id| proxy.send(id, &keyed())), [Wait; 2]);
    let lookup = proxy.next_call();
    assert_eq!(purposes(&lookup), [(Renew, 0)]);
    proxy.answer(&lookup, customer(Access::Limited), None);
    assert_eq!(proxy.release(), [(1, Continue), (2, Continue)]);
    assert_eq!([3, 4].map(|id| proxy.send(id, &keyed())), [Continue, Status(429)]);
    assert_eq!(proxy.unread_calls(), 0);
}

#[test]
fn a_key_of_a_denied_account_is_refused_after_its_lookup() {
    let mut proxy = Proxy::new(PLANS_AT_PROXY);
    proxy.send(1, &keyed());
    let lookup = proxy.next_call();
    proxy.answer(&lookup, customer(Access::Denied), None);
    assert_eq!(proxy.release(), [(1, Status(403))]);
}

#[test]
fn an_exempt_account_gets_back_what_it_was_charged_before_its_lookup() {
    let mut proxy =
        Proxy::new(r#"{"exempt": ["account:acme"], "policies": [{"limit": 1, "window": "1m"}]}"#);
    assert_eq!(proxy.send(1, &keyed()), Wait);
    let lookup = proxy.next_call();
    proxy.answer(&lookup, customer(Access::Exempt), None);
    assert_eq!(proxy.release(), [(1, Continue)]);
    assert_eq!([proxy.request(2), proxy.request(3)], [Continue, Status(429)]);
}

#[test]
fn a_client_that_leaves_during_its_lookup_is_counted_and_never_woken() {
    let mut proxy = Proxy::new(PLANS_AT_PROXY);
    proxy.send(1, &keyed());
    proxy.end(1);
    let lookup = proxy.next_call();
    proxy.answer(&lookup, customer(Access::Limited), None);
    assert_eq!(proxy.release(), []);
    assert!(!proxy.follows(1));
    proxy.assert_comes_to_rest();
    assert_eq!(proxy.count("levee.policy.pro.allowed"), 1);
}

#[test]
fn a_permit_that_is_granted_after_the_client_left_is_freed_once() {
    let mut proxy = Proxy::new(PERMITS);
    proxy.request(1);
    proxy.respond(1, 408, &[]);
    proxy.end(1);
    assert_eq!(proxy.admit_next(), [(Decide, 1)]);
    assert_eq!(proxy.admit_next(), [(Permits, 0)]);
    assert_eq!(proxy.release(), []);
    proxy.assert_comes_to_rest();
}

#[test]
fn a_client_that_leaves_just_before_it_is_woken_frees_its_permit_once() {
    let mut proxy = Proxy::new(PERMITS);
    proxy.request(1);
    proxy.admit_next();
    proxy.end(1);
    assert_eq!(proxy.release(), [(1, Wait)]);
    assert_eq!(proxy.admit_next(), [(Permits, 0)]);
    proxy.assert_comes_to_rest();
}

#[test]
fn a_central_permit_is_renewed_in_flight_and_freed_at_the_end() {
    let mut proxy = Proxy::new(PERMITS);
    proxy.request(7);
    proxy.admit_next();
    assert_eq!(proxy.release(), [(7, Continue)]);
    proxy.respond(7, 200, &[]);
    assert!(proxy.pass_until_call() < Millis(30_000));
    assert_eq!(proxy.admit_next(), [(Permits, 1)]);
    proxy.end(7);
    let release = proxy.next_call();
    assert_eq!(purposes(&release), [(Permits, 0)]);
    assert_eq!(items(&release)[0].request, 7);
}

#[test]
fn a_response_that_does_not_count_is_refunded_once() {
    let mut proxy = Proxy::new(
        r#"{"policies": [{"scope": "central", "limit": 5, "window": "1m",
            "count": {"status": [401], "reserve": true}}]}"#,
    );
    proxy.request(1);
    proxy.admit_next();
    assert_eq!(proxy.release(), [(1, Continue)]);
    proxy.respond(1, 200, &[]);
    proxy.end(1);
    assert_eq!(proxy.admit_next(), [(Refund(RECEIPT), 1)]);
    proxy.assert_comes_to_rest();
}

#[test]
fn a_refusal_by_the_limiter_frees_the_local_permit() {
    let mut proxy = Proxy::new(
        r#"{"policies": [{"name": "local", "algorithm": "concurrency", "limit": 1},
            {"name": "central", "route": "/", "scope": "central", "limit": 5, "window": "1m"}]}"#,
    );
    let local_only = FakeStream::get("/other");
    assert_eq!([proxy.request(1), proxy.send(2, &local_only)], [Wait, Status(429)]);
    let call = proxy.next_call();
    proxy.answer(&call, Identity::default(), Some(Millis::MINUTE));
    assert_eq!(proxy.release(), [(1, Status(429))]);
    assert_eq!(proxy.send(3, &local_only), Continue);
}

#[test]
fn a_request_that_has_passed_one_rls_policy_goes_before_those_that_wait() {
    /// A `RateLimitResponse` whose `overall_code` is `OK`.
    const OK: &[u8] = &[0x08, 0x01];
    let mut proxy = Proxy::new(
        r#"{"central": {"protocol": "rls"}, "policies": [
            {"name": "a", "scope": "central", "limit": 5, "window": "1m"},
            {"name": "b", "scope": "central", "limit": 9, "window": "1h"}]}"#,
    );
    let mut last_id = 1;
    while proxy.request(last_id) == Wait {
        last_id += 1;
        assert!(last_id < 100_000, "the worker holds requests without bound");
    }
    let calls: Vec<_> = (0..proxy.unread_calls()).map(|_| proxy.next_call()).collect();
    proxy.end_call(&calls[0], Ok(OK));
    assert_eq!(proxy.release(), []);
    let second = proxy.next_call();
    proxy.end_call(&second, Ok(OK));
    assert_eq!(proxy.release(), [(1, Continue)]);
}

#[test]
fn a_queued_request_is_refunded_after_a_timeout_but_not_if_the_origin_has_answered_it() {
    let file = r#"{"policies": [{"name": "p", "scope": "central", "limit": 5, "window": "1m"},
        {"algorithm": "leaky_bucket", "limit": 1, "window": "1s", "burst": 2}]}"#;
    for status in [408, 200] {
        let mut proxy = Proxy::new(file);
        for stream in [1, 2] {
            proxy.request(stream);
            proxy.admit_next();
        }
        assert_eq!(proxy.release(), [(1, Continue)]);
        proxy.end(1);
        proxy.respond(2, status, &[]);
        proxy.end(2);
        if status == 408 {
            assert_eq!(proxy.admit_next(), [(Refund(RECEIPT), 1)]);
        }
        proxy.assert_comes_to_rest();
    }
}
