//! The module as a network filter.

use levee_host_test::Setup;

use super::*;

const FLOOD: &str =
    r#""name": "p", "limit": 1, "window": "10s", "algorithm": "fixed_window", "penalty": "1m""#;
const LIMITS: &str = r#""connections": {"limit": 5, "window": "1m", "concurrent": 2},"#;

fn connection(peer: &str) -> Request {
    Request::connection().from(peer)
}

fn is_closed_after_offending(top_level: &str, fields: &str, request: Request) -> bool {
    let mut proxy = Harness::new(file(top_level, &format!("{FLOOD} {fields}")));
    proxy.admitted(3, &request);
    !proxy.send(Request { peer: request.peer, ..Request::connection() }).forwarded
}

#[test]
fn a_blocked_peer_is_closed_until_its_block_ends() {
    for mut proxy in in_both_scopes("", FLOOD) {
        assert_eq!(proxy.admitted(2, &from("2001:db8::1")), 1);
        let peers = ["2001:db8::2", "2001:db8:0:1::1"];
        assert_eq!(peers.map(|peer| proxy.send(connection(peer)).forwarded), [false, true]);
        proxy.advance(seconds(60));
        assert!(proxy.send(connection("2001:db8::2")).forwarded);
        assert_eq!(proxy.counter("levee.connections.blocked"), Some(1));
    }
}

#[test]
fn only_a_block_on_all_of_a_peer_s_requests_closes_it() {
    for fields in
        ["", r#", "route": "/*""#, r#", "ipv4_prefix": 24"#, r#", "count": {"status": 200}"#]
    {
        assert!(is_closed_after_offending("", fields, Request::get("/")), "{fields}");
    }
    for fields in [
        r#", "route": "/""#,
        r#", "except_route": "/health""#,
        r#", "methods": "GET""#,
        r#", "hosts": "example.com""#,
        r#", "key": "header:x-user""#,
        r#", "tier": "*""#,
        r#", "action": "tag""#,
        r#", "mode": "shadow""#,
    ] {
        assert!(!is_closed_after_offending("", fields, Request::get("/")), "{fields}");
    }
    for top_level in
        [r#""exempt": "spiffe://a/b","#, r#""client_ip": {"trust_proxy_address": true},"#]
    {
        assert!(!is_closed_after_offending(top_level, "", Request::get("/")), "{top_level}");
    }
}

#[test]
fn a_load_balancer_is_never_closed() {
    let forwarding = |peer, header| from(peer).header(header, "203.0.113.7");
    assert!(!is_closed_after_offending(
        r#""client_ip": {"trusted_proxies": "198.51.100.0/24"},"#,
        "",
        from("198.51.100.1")
    ));
    assert!(!is_closed_after_offending("", "", forwarding("10.0.0.1", "x-forwarded-for")));
    assert!(!is_closed_after_offending("", "", forwarding("10.0.0.1", "x-real-ip")));
    assert!(is_closed_after_offending("", "", from("10.0.0.1")));
    assert!(
        is_closed_after_offending("", "", forwarding("198.51.100.1", "x-forwarded-for")),
        "a public peer may be lying"
    );

    for use_remote_address in [true, false] {
        let file = format!(r#"{{{LIMITS} "table": {{"slots": 31}}, "policies": [{{{FLOOD}}}]}}"#);
        let mut proxy = Setup::new(file).use_remote_address(use_remote_address).start().unwrap();
        proxy.send(forwarding("10.0.0.1", "x-forwarded-for"));
        (0..2_000).for_each(|number| _ = proxy.send(stranger(number / 2)));
        proxy.advance(seconds(30 * 86_400));
        assert_eq!(proxy.admitted(20, &connection("10.0.0.1")), 20);
    }
}

#[test]
fn connections_are_limited_in_rate_and_number_for_each_address() {
    let mut proxy =
        Setup::new(format!(r#"{{{LIMITS} "policies": []}}"#)).workers(4).start().unwrap();
    assert_eq!(proxy.admitted(9, &connection("203.0.113.7")), 5);
    let open = [(); 3].map(|()| proxy.begin(connection("203.0.113.8").takes(seconds(600))));
    proxy.advance(seconds(599));
    assert_eq!(proxy.admitted(1, &connection("203.0.113.8")), 0);
    assert_eq!(open.map(|ticket| proxy.finish(ticket).forwarded), [true, true, false]);
    assert_eq!(proxy.admitted(9, &connection("203.0.113.8")), 5);
    proxy.advance(seconds(1));
    assert_eq!(proxy.counter("levee.connections.limited"), Some(10));
}

#[test]
fn exempt_trusted_and_local_peers_and_shadow_mode_have_no_connection_limit() {
    for (top_level, peer) in [
        (r#""exempt": "203.0.113.0/24""#, connection("203.0.113.7")),
        (r#""client_ip": {"trusted_proxies": "203.0.113.0/24"}"#, connection("203.0.113.7")),
        (r#""mode": "shadow""#, connection("203.0.113.7")),
        (r#""mode": "enforce""#, Request { peer: None, ..Request::connection() }),
    ] {
        assert_eq!(
            Harness::new(format!("{{{LIMITS} {top_level}}}")).admitted(20, &peer),
            20,
            "{top_level}"
        );
    }
}

#[test]
fn a_reload_that_widens_a_block_does_not_close_a_load_balancer() {
    let mut proxy = Harness::new(policy(&format!(r#"{FLOOD}, "except_route": "/health""#)));
    assert_eq!(proxy.admitted(3, &from("10.0.0.1").header("x-forwarded-for", "203.0.113.7")), 1);
    proxy.reload(policy(FLOOD)).unwrap();
    assert!(proxy.send(connection("10.0.0.1")).forwarded);
}
