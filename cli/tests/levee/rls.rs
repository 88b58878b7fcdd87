//! Envoy's rate-limit protocol: served to the stock filter, and called by Levee's.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use levee::wire::rls::messages::*;
use levee_host_test::Request;
use levee_test_support::{Connection, Origin, Process, TOKEN, admitted, free_address, wait_until};
use nix::sys::signal::Signal;
use prost::Message;
use rcgen::SanType;

use crate::rig::{Authority, Folder, KEYS, Limiter, Ran, Site};

const SERVED: &str = r#"{"central": {"timeout": "10s", "domain": "shop"}, "exempt": "127.0.0.9", "policies": [
    {"name": "net", "route": "/net", "scope": "central", "limit": 2, "window": "1h", "burst": 0, "ipv4_prefix": 24},
    {"name": "user", "route": "/user", "methods": "GET", "scope": "central", "key": "header:x-user", "limit": 1, "window": "366d"},
    {"name": "quota", "route": "/api", "tier": "free", "limit": 2, "window": "month"},
    {"name": "quota", "route": "/api", "tier": "pro", "limit": 5, "window": "month"},
    {"name": "edge", "route": "/edge", "limit": 1, "window": "1m"},
    {"name": "slots", "route": "/slots", "scope": "central", "algorithm": "concurrency", "limit": 1}]}"#;

const CALLED: &str = r#"{"central": {"timeout": "10s", "protocol": "rls"}, "policies": [
    {"name": "login", "route": "/login", "scope": "central", "limit": 2, "window": "366d", "on_failure": "closed"},
    {"name": "all", "scope": "central", "limit": 10, "window": "366d", "advertise": true, "cost": {"routes": {"/dear": 3}}}]}"#;

pub fn serve(policy: &str, options: &str) -> (Limiter, SocketAddr) {
    let (folder, rls) =
        (Folder::with(&[("levee.json", policy), ("keys.json", KEYS)]), free_address());
    (Limiter::start_in(folder, &format!("--keys keys.json --rls {rls} {options}")), rls)
}

pub fn descriptor(entries: &[(&str, &str)]) -> Descriptor {
    let entry = |(key, value): &(&str, &str)| Entry {
        key: key.to_string().into(),
        value: value.to_string().into(),
    };
    Descriptor { entries: entries.iter().map(entry).collect(), ..Descriptor::default() }
}

/// The answer, or else the gRPC status. The front end takes a call over HTTP/1.1 too.
pub fn call(
    server: SocketAddr,
    token: &str,
    call: RateLimitRequest,
) -> Result<RateLimitResponse, u64> {
    let request = Request::new("POST", levee::wire::rls::PATH)
        .header("content-type", "application/grpc")
        .header("authorization", format!("Bearer {token}"));
    let (answer, body) = Connection::open(server, None)
        .exchange(&request, &levee::wire::rls::frame(&call.encode_to_vec()));
    levee::wire::rls::unframe(&body)
        .map(|message| RateLimitResponse::decode(message).unwrap())
        .ok_or_else(|| answer.number("grpc-status").unwrap())
}

pub fn shop(hits_addend: u32, descriptors: &[Descriptor]) -> RateLimitRequest {
    RateLimitRequest { domain: "shop".into(), descriptors: descriptors.into(), hits_addend }
}

fn net(address: &str) -> Descriptor {
    descriptor(&[("remote_address", address), ("path", "/net")])
}

#[test]
fn the_stock_filter_and_levee_s_share_counters_and_no_trick_skips_a_limit() {
    let (limiter, rls) = serve(SERVED, "");
    let (stock, own) = (
        Site::exported_with(&format!("--rls {rls}"), SERVED, 1, |yaml, _| yaml),
        limiter.site(SERVED, 1),
    );
    let statuses = |requests: &[Request]| -> Vec<u16> {
        requests
            .iter()
            .zip([&stock, &own].iter().cycle())
            .map(|(request, site)| site.send(request).status)
            .collect()
    };
    let pro = Request::get("/api").key("k-pro");
    assert_eq!(stock.send(&pro).number("x-ratelimit-remaining"), Some(4));
    assert_eq!(statuses(&vec![pro; 5]), [200, 200, 200, 200, 429]);
    assert_eq!(
        statuses(&["x", "y", "z"].map(|invented| Request::get("/api").key(invented))),
        [200, 200, 429]
    );

    let forging =
        |peer, forged| Request::get("//NET/?a").from(peer).header("x-forwarded-for", forged);
    assert_eq!(
        statuses(&[forging("127.0.0.2", "10.0.0.1"), forging("127.0.0.3", "10.1.0.1")]),
        [200, 200]
    );
    let refused = stock.send(&forging("127.0.0.4", "127.0.0.9"));
    assert!(
        refused.status == 429 && (1_700..=1_800).contains(&refused.number("retry-after").unwrap()),
        "{refused:?}"
    );
    assert!(
        refused.body.contains("rate_limited")
            && refused.header("content-type") == Some("application/json")
    );
    assert_eq!(stock.send(&Request::get("/net").from("127.0.0.9")).status, 200);

    for request in [Request::get("/user"), Request::get("/user").header("x-user", b"\xa1\xb1")] {
        assert_eq!(admitted(stock.address, 3, &request), 1);
    }
    assert_eq!(stock.send(&Request::new("DELETE", "/user")).status, 200);
}

#[test]
fn respelled_requests_are_counted_alike_under_the_stock_filter() {
    let (_limiter, rls) = serve(SERVED, "");
    let stock = Site::exported_with(&format!("--rls {rls}"), SERVED, 1, |yaml, _| yaml);
    let ann = |method: &str, target: &str| Request::new(method, target).header("x-user", "ann");
    assert_eq!(stock.send(&ann("GET", "/user")).status, 200);
    for same in [
        ann("POST", "/user").header("x-http-method-override", "GET"),
        ann("POST", "/user?_method=get"),
        ann("GET", "/index.php/user"),
        Request::get("/user").header("x_user", "ann"),
    ] {
        let answer = stock.send(&same);
        assert_eq!((answer.status, answer.header("cache-control")), (429, Some("no-store")));
    }
    assert_eq!(stock.send(&ann("POST", "/user")).status, 200);
}

#[test]
fn hits_statuses_and_refusals_follow_the_protocol() {
    let (_limiter, rls) = serve(SERVED, "");
    let summary = |hits, descriptors: &[Descriptor]| {
        let answer = call(rls, "", shop(hits, descriptors)).unwrap();
        (
            answer.overall_code,
            answer
                .statuses
                .iter()
                .map(|status| (status.code, status.limit_remaining))
                .collect::<Vec<_>>(),
        )
    };
    assert_eq!(summary(0, &[net("2001:db8::1")]), (OK, vec![(OK, 1)]));
    assert_eq!(
        summary(2, &[Descriptor { hits_addend: Some(0), ..net("2001:db8::2") }]),
        (OK, vec![(OK, 1)])
    );
    assert_eq!(
        summary(2, &[net("203.0.113.1"), net("2001:db8::2")]),
        (OVER_LIMIT, vec![(OK, 0), (OVER_LIMIT, 1)])
    );
    let split = [
        descriptor(&[("remote_address", "203.0.113.1")]),
        descriptor(&[("path", "/net")]),
        net("203.0.113.1"),
    ];
    assert_eq!(
        summary(1, &split),
        (OK, vec![(OK, 1); 3]),
        "the refused call spent nothing, and this is one request"
    );

    let status = call(rls, "", shop(2, &[net("203.0.113.1")])).unwrap().statuses.remove(0);
    let limit = status.current_limit.unwrap();
    assert_eq!((&*limit.name, limit.requests_per_unit, limit.unit), ("net", 2, 3));
    assert!((1_700..=1_800).contains(&status.duration_until_reset.unwrap().seconds));
    let keyed = descriptor(&[("api_key", "k-pro"), ("path", "/api")]);
    assert_eq!(
        summary(u32::MAX, std::slice::from_ref(&keyed)),
        (OVER_LIMIT, vec![(OVER_LIMIT, 5)])
    );
}

#[test]
fn envoy_learns_a_window_of_several_units() {
    let windows = ["10s", "90s", "5m", "1h", "14d", "1500ms"];
    let policies = windows.map(|window| {
        format!(r#"{{"name": "{window}", "route": "/{window}", "scope": "central", "limit": 9, "window": "{window}"}}"#)
    });
    let policy = format!(
        r#"{{"central": {{"timeout": "10s", "domain": "shop"}}, "policies": [{}]}}"#,
        policies.join(",")
    );
    let (_limiter, rls) = serve(&policy, "");
    let units = windows.map(|window| {
        let asked =
            descriptor(&[("remote_address", "203.0.113.1"), ("path", &format!("/{window}"))]);
        let status = call(rls, "", shop(1, &[asked])).unwrap().statuses.remove(0);
        status.current_limit.map(|limit| (limit.unit, limit.unit_multiplier)).unwrap()
    });
    assert_eq!(
        units,
        [(1, Some(10)), (1, Some(90)), (2, Some(5)), (3, None), (7, Some(2)), (0, None)]
    );

    let site = Site::exported_with(&format!("--rls {rls}"), &policy, 1, |yaml, _| {
        crate::rig::insert_before(
            &yaml,
            "rate_limit_service:",
            "enable_x_ratelimit_headers: DRAFT_VERSION_03",
        )
    });
    // Envoy 1.36 has no such field, and takes the window for one unit.
    let version =
        Ran::of(std::process::Command::new(levee_test_support::envoy_program()).arg("--version"));
    let window = if version.out.contains("/1.36.") { "9;w=60;" } else { "9;w=300;" };
    let response = site.send(&Request::get("/5m"));
    assert!(response.header("x-ratelimit-limit").unwrap().contains(window), "{response:?}");
}

#[test]
fn what_cannot_be_carried_or_understood_is_reported() {
    let (limiter, rls) = serve(SERVED, "");
    for request in [
        RateLimitRequest { domain: "other\n".into(), ..shop(1, &[net("203.0.113.1")]) },
        shop(1, &[]),
        shop(1, &[descriptor(&[("generic_key", "x")])]),
        shop(1, &[Descriptor { is_negative_hits: true, ..net("203.0.113.1") }]),
    ] {
        assert_eq!([(); 2].map(|()| call(rls, "", request.clone()).err()), [Some(3); 2]);
    }
    let exported = limiter
        .folder
        .levee("export envoy --config levee.json --rls 127.0.0.1:1 --upstream 127.0.0.1:2")
        .err;
    for output in [limiter.process.output(), exported] {
        assert!(["edge", "slots"].iter().all(|name| output.contains(&format!("the policy {name} is not enforced over RLS"))), "{output}");
    }
    assert_eq!(limiter.process.output().matches(r#"the domain "other\n" is unknown"#).count(), 1);
}

#[test]
fn a_policy_that_reads_the_body_is_left_out_and_never_counted_without_it() {
    let policy = r#"{"central": {"domain": "shop"}, "policies": [
        {"name": "all", "scope": "central", "limit": 5, "window": "366d"},
        {"name": "user", "route": "/a", "scope": "central", "key": "body:user", "limit": 1, "window": "366d"},
        {"name": "batch", "route": "/a", "scope": "central", "cost": {"items": "body"}, "limit": 1, "window": "366d"},
        {"name": "tokens", "scope": "central", "cost": {"llm": "tokens"}, "limit": 1, "window": "366d"},
        {"name": "drops", "route": "/a", "when": {"body:method": "drop"}, "action": "deny"}]}"#;
    let (limiter, rls) = serve(policy, "");
    let request = shop(1, &[descriptor(&[("remote_address", "203.0.113.1"), ("path", "/a")])]);
    let codes = [(); 6].map(|()| call(rls, "", request.clone()).unwrap().overall_code);
    assert_eq!(codes, [OK, OK, OK, OK, OK, OVER_LIMIT]);
    let export = "export envoy --config levee.json --rls 127.0.0.1:1 --upstream 127.0.0.1:2";
    for output in [limiter.process.output(), limiter.folder.levee(export).err] {
        for name in ["user", "batch", "tokens", "drops"] {
            let line = format!(
                "{name} is not enforced over RLS, because the protocol does not show the request's body"
            );
            assert!(output.contains(&line), "{output}");
        }
    }
}

/// It listens on every address, and is called over loopback.
#[test]
fn off_loopback_it_takes_the_token_unless_a_mesh_guards_it() {
    let port = free_address().port();
    let rls = SocketAddr::from(([127, 0, 0, 1], port));
    let start = |options| {
        Limiter::start_in(
            Folder::with(&[("levee.json", SERVED), ("keys.json", KEYS)]),
            &format!("--keys keys.json --rls 0.0.0.0:{port} {options}"),
        )
    };
    let ask = |token| call(rls, token, shop(1, &[net("203.0.113.1")])).err();
    let guarded = start("");
    assert_eq!(["wrong", TOKEN].map(ask), [Some(16), None]);
    let stock = Site::exported_with(&format!("--rls {rls}"), SERVED, 1, |yaml, _| yaml);
    assert_eq!(admitted(stock.address, 5, &Request::get("/net")), 2);
    drop(guarded);
    let meshed = start("--rls-behind-mesh");
    assert_eq!(ask("wrong"), None);

    let serve = |address| {
        meshed.folder.command(&format!(
            "serve --config levee.json --keys keys.json --store memory --listen 0 --rls {address}"
        ))
    };
    Ran::of(&mut serve("0.0.0.0:0")).failed(2, "LEVEE_TOKEN is not set");
    Process::start(&mut serve("127.0.0.1:0")).wait_for("RLS is served on", 1);
}

#[test]
fn a_client_certificate_stands_in_for_the_token() {
    let authority = Authority::new();
    let localhost = || SanType::DnsName("localhost".try_into().unwrap());
    let ((certificate, key), rls) = (authority.issue(localhost()), free_address());
    let folder = Folder::with(&[
        ("levee.json", SERVED),
        ("keys.json", KEYS),
        ("ca.pem", &authority.pem()),
        ("cert.pem", &certificate),
        ("key.pem", &key),
    ]);
    let _limiter = Limiter::start_in(
        folder,
        &format!(
            "--keys keys.json --rls {rls} --tls-cert cert.pem --tls-key key.pem --rls-client-ca ca.pem"
        ),
    );
    for (issuer, passed) in [(None, 5), (Some(&Authority::new()), 5), (Some(&authority), 2)] {
        let options = format!("--rls localhost:{} --limiter-ca ca.pem", rls.port());
        let site = Site::exported_with(&options, SERVED, 1, |yaml, folder| {
            folder.write("ca.pem", authority.pem());
            let own = issuer.map(|issuer| issuer.issue(localhost())).map(|(certificate, key)| {
                serde_json::json!({"certificate_chain": {"inline_string": certificate}, "private_key": {"inline_string": key}})
            });
            let certificates =
                format!("tls_certificates: {}", serde_json::json!(Vec::from_iter(own)));
            crate::rig::insert_before(
                &yaml.replace("%ENVIRONMENT(LEVEE_TOKEN)%", "none"),
                "tls_params:",
                &certificates,
            )
        });
        assert_eq!(admitted(site.address, 5, &Request::get("/net")), passed);
    }
}

#[test]
fn the_filter_calls_levee_s_front_end_remembers_refusals_and_falls_back() {
    let (mut limiter, rls) = serve(CALLED, "");
    let sites = [(); 2]
        .map(|()| Site::exported_with(&format!("--limiter {rls}"), CALLED, 1, |yaml, _| yaml));
    let login = Request::get("/login");
    assert_eq!([0, 1, 0].map(|site| sites[site].send(&login).status), [200, 200, 429]);
    assert_eq!(admitted(sites[0].address, 100, &login), 0);
    assert!(sites[0].envoy.stat("cluster.levee.upstream_rq_total") < Some(50));
    assert_eq!(sites[1].send(&Request::get("/dear")).number("x-ratelimit-remaining"), Some(5));

    limiter.process.stop(Signal::SIGKILL);
    assert_eq!(admitted(sites[1].address, 9, &Request::get("/")), 5);
    assert_eq!(sites[1].send(&login.clone().from("127.0.0.2")).status, 503);
    limiter.start_again();
    wait_until("the server is asked again", || {
        sites[1].send(&login.clone().from("127.0.0.2")).forwarded
    });
}

#[test]
fn a_call_that_is_not_one_plain_message_gets_a_status_that_says_so() {
    let rls = free_address();
    let _limiter = Limiter::start_in(
        Folder::with(&[("levee.json", r#"{"policies": []}"#)]),
        &format!("--store memory --rls {rls}"),
    );
    for (body, status, reason) in [
        (&b"\x01\0\0\0\0"[..], 12, "compressed"),
        (b"", 3, "not one"),
        (b"\0\0\0\0\x09short", 3, "not one"),
        (b"\0\0\0\0\x01\xff", 3, "not one"),
        (b"\0\0\0\0\x05\x0a\x03%\xc3\xa9", 3, "domain \"%25"),
    ] {
        let (answer, _) = Connection::open(rls, None)
            .exchange(&Request::new("POST", levee::wire::rls::PATH), body);
        assert_eq!(answer.number("grpc-status"), Some(status), "{reason}");
        assert!(answer.header("grpc-message").unwrap().contains(reason), "{answer:?}");
    }

    // As in gRPC, its length is not declared. The limiter may hang up as soon as it has had too much.
    let (mut connection, length) = (Connection::open(rls, None), (1 << 20) + 1);
    connection.write(
        &Request::new("POST", levee::wire::rls::PATH).header("transfer-encoding", "chunked"),
    );
    let chunk = format!("{length:x}\r\n{}", "a".repeat(length));
    connection.stream().write_all(chunk.as_bytes()).unwrap();
    let answer = connection.read();
    assert_eq!(answer.number("grpc-status"), Some(8));
    assert!(answer.header("grpc-message").unwrap().contains("1 MiB"), "{answer:?}");
}

#[test]
fn a_new_connection_takes_as_many_calls_as_envoy_may_send_at_once() {
    const MAX_CONCURRENT_STREAMS_OF_1024: [u8; 6] = [0, 3, 0, 0, 4, 0];
    let rls = free_address();
    let _limiter = Limiter::start_in(
        Folder::with(&[("levee.json", r#"{"policies": []}"#)]),
        &format!("--store memory --rls {rls}"),
    );
    let (mut connection, mut head) = (levee_test_support::connect(rls, None), [0; 9]);
    connection.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap();
    connection.read_exact(&mut head).unwrap();
    let mut settings = vec![0; head[2].into()];
    connection.read_exact(&mut settings).unwrap();
    assert!(settings.as_chunks().0.contains(&MAX_CONCURRENT_STREAMS_OF_1024), "{settings:?}");
}

/// The answers are written from the two servers' source.
#[test]
fn the_filter_reads_the_answers_of_limitador_and_envoyproxy_ratelimit() {
    let header =
        |key: &'static str, value: &str| HeaderValue { key: key.into(), value: value.into() };
    let limitador = |overall_code, response_headers_to_add| RateLimitResponse {
        overall_code,
        response_headers_to_add,
        ..Default::default()
    };
    let headers = vec![
        header("X-RateLimit-Limit", "7, 7;w=60"),
        header("X-RateLimit-Remaining", "0"),
        header("X-RateLimit-Reset", "41"),
    ];
    let matched = DescriptorStatus {
        code: OVER_LIMIT,
        current_limit: Some(RateLimit { requests_per_unit: 9, unit: 2, ..RateLimit::default() }),
        limit_remaining: 0,
        duration_until_reset: Some(Duration { seconds: 16, nanos: 1 }),
    };
    let go = |overall_code, status| RateLimitResponse {
        overall_code,
        statuses: vec![status],
        ..Default::default()
    };
    let cases = [
        (limitador(OK, vec![]), (200, None, None)),
        (limitador(OVER_LIMIT, vec![]), (429, Some(60), Some(10))),
        (limitador(OVER_LIMIT, headers), (429, Some(42), Some(7))),
        (go(OVER_LIMIT, matched.clone()), (429, Some(17), Some(9))),
        (go(OK, matched), (200, None, None)),
        (go(OK, DescriptorStatus { code: OK, ..Default::default() }), (200, None, None)),
    ];
    let (answers, calls) =
        (cases.clone().map(|(answer, _)| answer), Arc::new(Mutex::new(Vec::new())));
    let noted = Arc::clone(&calls);
    let server = Origin::serve(async move |body: Bytes| {
        let mut calls = noted.lock().unwrap();
        calls.push(RateLimitRequest::decode(levee::wire::rls::unframe(&body).unwrap()).unwrap());
        levee::wire::rls::frame(&answers[calls.len() - 1].encode_to_vec())
    });
    let site =
        Site::exported_with(&format!("--limiter {}", server.address), CALLED, 1, |yaml, _| yaml);
    for (number, (_, expected)) in (2..).zip(cases) {
        let answer = site.send(&Request::get("/dear").from(&format!("127.0.0.{number}")));
        assert_eq!(
            (answer.status, answer.number("retry-after"), answer.number("x-ratelimit-limit")),
            expected
        );
    }
    site.wait_for_counter("levee.central.no_server_limit", 1);
    let call = calls.lock().unwrap().remove(0);
    let [policy, client] = &call.descriptors[0].entries[..] else { panic!("{call:?}") };
    assert_eq!(
        (&*call.domain, call.hits_addend, &*policy.key, &*policy.value),
        ("levee", 3, &b"policy"[..], &b"all"[..])
    );
    assert_eq!((&*client.key, client.value.len()), (&b"client"[..], 32));
}

#[test]
fn levee_run_speaks_rls_to_its_own_limiter() {
    let (folder, origin, address) =
        (Folder::with(&[("levee.json", CALLED)]), Origin::start(), free_address());
    let arguments = format!(
        "run --config levee.json --upstream {} --listen {address} --workers 1",
        origin.address
    );
    let mut running = Process::start(&mut folder.command(&arguments));
    running.wait_for("levee: save", 1);
    assert_eq!(admitted(address, 5, &Request::get("/login")), 2);
}

#[test]
fn a_burst_under_the_stock_filter_skips_no_limit() {
    const POLICY: &str = r#"{"policies": [{"name": "all", "scope": "central", "key": "global", "limit": 10, "window": "month"}]}"#;
    let (_limiter, rls) = serve(POLICY, "");
    // The wait is not what is tested, and a loaded machine could use it up.
    let site = Site::exported_with(&format!("--rls {rls}"), POLICY, 1, |yaml, _| {
        yaml.replacen("timeout: 1s", "timeout: 10s", 1)
    });
    let mut connections: Vec<Connection> =
        (0..600).map(|_| Connection::open(site.address, None)).collect();
    connections.iter_mut().for_each(|connection| connection.write(&Request::get("/")));
    assert_eq!(
        connections.iter_mut().map(Connection::read).filter(|answer| answer.forwarded).count(),
        10
    );
}

#[test]
fn the_stock_filter_sends_no_token_that_is_not_a_key_and_no_key_in_the_clear() {
    let seen = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let calls = std::sync::Arc::clone(&seen);
    let server = levee_test_support::Origin::serve(move |body: axum::body::Bytes| async move {
        calls.lock().unwrap().extend(body)
    });
    let site = Site::exported_with(&format!("--rls {}", server.address), SERVED, 1, |yaml, _| yaml);
    site.send(&Request::get("/").header("authorization", "Bearer s3cret"));
    let sent = String::from_utf8_lossy(&seen.lock().unwrap()).into_owned();
    assert!(sent.contains("header:authorization") && !sent.contains("s3cret"), "{sent}");
    site.folder
        .levee("export envoy --config levee.json --upstream a:1 --rls levee.example:8081")
        .failed(2, "--limiter-ca");
}
