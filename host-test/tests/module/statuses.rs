//! Charges that depend on a class of statuses, a gRPC code or a trailer.

use super::*;

const TWO_A_MONTH: &str = r#""name": "p", "limit": 2, "window": "month""#;

fn grpc() -> Request {
    Request::new("POST", "/shop.Auth/Login").origin_header("content-type", "application/grpc")
}

fn status(status: u16) -> Request {
    Request::get("/").origin_status(status)
}

/// Sends each request slowly enough for every worker to hear of the last one's cost.
fn admitted_slowly(proxy: &mut Harness, times: usize, request: &Request) -> usize {
    let is_forwarded = |_: &usize| {
        proxy.advance(seconds(2));
        proxy.send(request).forwarded
    };
    (0..times).filter(is_forwarded).count()
}

#[track_caller]
fn assert_counts(count: &str, counted: &[Request], free: &[Request]) {
    for reserves in [true, false] {
        let fields = format!(r#"{TWO_A_MONTH}, "count": {{{count}, "reserve": {reserves}}}"#);
        for (requests, expected) in [(counted, 2), (free, 4)] {
            for request in requests {
                for mut proxy in in_both_scopes("", &fields) {
                    let admitted = admitted_slowly(&mut proxy, 4, request);
                    assert_eq!(admitted, expected, "{fields}: {request:?}");
                }
            }
        }
    }
}

#[test]
fn a_class_counts_each_of_its_statuses() {
    assert_counts(
        r#""status": ["4xx", 503]"#,
        &[400, 499, 503].map(status),
        &[399, 500].map(status),
    );
}

#[test]
fn a_grpc_code_counts_from_the_headers_or_the_trailers() {
    assert_counts(
        r#""grpc_status": ["unauthenticated", 7]"#,
        &[grpc().origin_header("grpc-status", "16"), grpc().origin_trailer("grpc-status", "7")],
        &[grpc().origin_header("grpc-status", "5"), grpc().origin_trailer("grpc-status", "0")],
    );
}

#[test]
fn a_grpc_response_that_ends_without_a_code_counts() {
    let unclear =
        [grpc(), grpc().origin_trailer("a", "b"), grpc().origin_trailer("grpc-status", "x")];
    assert_counts(r#""grpc_status": 16"#, &unclear, &[]);
}

#[test]
fn a_response_that_is_not_grpc_goes_by_status_or_else_counts_if_it_is_an_error() {
    assert_counts(r#""grpc_status": 16"#, &[status(401)], &[status(200)]);
    let counted = [status(401), grpc().origin_trailer("grpc-status", "16"), grpc()];
    assert_counts(r#""grpc_status": 16, "status": 401"#, &counted, &[status(200), status(404)]);
}

#[test]
fn a_trailer_gives_the_cost_that_the_headers_lacked_and_no_client_sees_it() {
    let fields = r#""name": "p", "route": "/shop.Auth/*", "limit": 12, "window": "month",
        "cost": {"default": 2, "response_header": "x-cost"}"#;
    let costly = grpc().origin_trailer("x-cost", "6").origin_trailer("grpc-status", "0");
    for (request, expected) in
        [(costly.clone(), 2), (costly.origin_header("x-cost", "4"), 3), (grpc(), 6)]
    {
        for mut proxy in in_both_scopes("", fields) {
            assert_eq!(admitted_slowly(&mut proxy, 9, &request), expected, "{request:?}");
        }
    }
    for request in [grpc(), grpc().origin_header("x-cost", "1"), Request::get("/unlimited")] {
        let request = request.origin_trailer("x-cost", "6").origin_trailer("grpc-status", "0");
        let response = Harness::new(policy(fields)).send(request);
        assert_eq!(
            [response.trailer("x-cost"), response.trailer("grpc-status")],
            [None, Some("0")]
        );
    }
}

#[test]
fn trailers_cost_no_call_into_the_host_unless_the_file_reads_them() {
    for fields in [
        r#""algorithm": "concurrency", "limit": 9"#.to_owned(),
        format!(r#"{TWO_A_MONTH}, "count": {{"status": 401}}"#),
    ] {
        let [without, with] = [grpc(), grpc().origin_trailer("grpc-status", "0")].map(|request| {
            let mut proxy = Harness::new(policy(&fields));
            proxy.send(request);
            proxy.host_calls()
        });
        assert_eq!(with, without, "{fields}");
    }
}
