//! On a leaner host the module limits, or refuses at start and says what the host lacks.

use levee_host_test::{Host, Setup};

use super::*;

fn on(host: Host, file: impl AsRef<[u8]>) -> Result<Harness, String> {
    Setup::new(file).host(host).start().map_err(|rejected| rejected.0)
}

#[test]
fn traffic_server_limits_by_address_route_method_host_and_query() {
    let login = r#""name": "login", "route": "/login", "methods": "POST", "hosts": "example.com", "limit": 2, "window": "1m", "penalty": "1h""#;
    let mut proxy = on(
        Host::TrafficServer,
        policy(&format!(r#"{login}, "ipv6_prefix": 128, "key": ["ip", "query:user"]"#)),
    )
    .unwrap();
    for address in ["203.0.113.7", "2001:db8::1", "::1"] {
        let post = |path| Request::new("POST", path).from(address);
        assert_eq!(
            [
                post("//login?user=a"),
                post("/login?user=b"),
                post("/"),
                post("/login").host("other.example")
            ]
            .map(|request| proxy.admitted(4, &request)),
            [2, 2, 4, 4]
        );
        let refusal = proxy.send(post("/login?user=a"));
        assert_eq!(
            (refusal.header("content-type"), refusal.number("retry-after")),
            (Some("application/json"), Some(3_600))
        );
    }
    proxy.advance(seconds(10));
    assert_eq!((proxy.counter("levee.policy.login.refused"), proxy.logs()), (Some(15), vec![]));
}

#[test]
fn traffic_server_frees_slots_and_the_memory_of_replies() {
    let mut proxy =
        on(Host::TrafficServer, policy(r#""algorithm": "concurrency", "limit": 2"#)).unwrap();
    let mut round = || {
        let answers = at_once(&mut proxy, 2_000, &Request::get("/").takes(seconds(90)));
        (answers.iter().filter(|answer| answer.forwarded).count(), proxy.module_memory())
    };
    let first = round();
    assert_eq!([round(), round(), round()], [(2, first.1); 3]);
}

#[test]
fn traffic_server_refuses_each_field_that_it_cannot_honour() {
    for (top_level, fields, lacking) in [
        (
            "",
            r#""scope": "central""#,
            "scope can never take effect, because this host has no way to call the limiter",
        ),
        ("", r#""tier": "*", "scope": "proxy""#, "way to call the limiter"),
        ("", r#""key": "api_key""#, "whole headers"),
        ("", r#""action": "tag""#, "whole headers"),
        ("", r#""advertise": true"#, "whole headers"),
        ("", r#""count": {"status": 401}"#, "see every answer"),
        ("", r#""algorithm": "leaky_bucket""#, "hold a request"),
        ("", r#""key": "claim:sub""#, "verified JWTs"),
        ("", r#""key": "client_cert""#, "client certificates"),
        (r#""client_ip": {"trusted_proxies": "10.0.0.0/8"},"#, r#""key": "ip""#, "whole headers"),
        (r#""connections": {"concurrent": 5},"#, r#""key": "ip""#, "connection filter"),
        (r#""deny": "account:eve","#, r#""key": "ip""#, "way to call the limiter"),
    ] {
        let reason = on(Host::TrafficServer, file(top_level, &format!("{ONE_A_MINUTE}, {fields}")))
            .err()
            .unwrap();
        assert!(reason.contains(lacking), "{fields}: {reason}");
    }
}

#[test]
fn nginx_is_refused() {
    let reason = on(Host::Nginx, policy(ONE_A_MINUTE)).err().unwrap();
    assert!(
        reason.contains("cannot start, because this host has no properties outside a request"),
        "{reason}"
    );
}

#[test]
fn fastedge_is_refused_and_gets_no_request_past() {
    let mut proxy = on(Host::FastEdge, policy(ONE_A_MINUTE)).unwrap();
    assert_eq!(proxy.logs()[0], "levee: cannot start, because this host has no shared data");
    let answer = proxy.send(Request::get("/"));
    assert_eq!(
        (answer.status, &*answer.body),
        (503, r#"{"error": "rate_limiter_refused_to_start"}"#)
    );
}
