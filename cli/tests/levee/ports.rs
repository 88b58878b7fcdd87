//! The limiter's ports under connections that are idle, slow or oversized.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use levee::wire;
use levee_host_test::Request;
use levee_test_support::{Connection, Process, TOKEN, connect, free_address, send, wait_until};
use nix::sys::signal::Signal;
use rcgen::SanType;

use crate::fleet::plans;
use crate::rig::{Authority, Folder, KEYS, Site};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// A limiter with all three ports.
struct Ports {
    process: Process,
    proxies: SocketAddr,
    rls: SocketAddr,
    admin: SocketAddr,
    authority: Authority,
    _folder: Folder,
}

impl Ports {
    /// `ulimit` holds the arguments of the shell's command of that name.
    fn start(ulimit: &str, options: &str) -> Ports {
        rlimit::increase_nofile_limit(8_192).unwrap();
        let authority = Authority::new();
        let (certificate, key) = authority.issue(SanType::DnsName("localhost".try_into().unwrap()));
        let folder = Folder::with(&[
            ("levee.json", &plans(5, 100)),
            ("keys.json", KEYS),
            ("cert.pem", &certificate),
            ("key.pem", &key),
        ]);
        let [proxies, rls, admin] = [(); 3].map(|()| free_address());
        let script = format!(
            "ulimit {ulimit}; exec '{}' serve --config levee.json --keys keys.json \
             --listen {proxies} --rls {rls} --admin {admin} {options}",
            env!("CARGO_BIN_EXE_levee")
        );
        let mut process = Process::start(
            Command::new("sh")
                .args(["-c", &script])
                .current_dir(folder.path(""))
                .env("LEVEE_TOKEN", TOKEN),
        );
        process.wait_for("listening on", 1);
        Ports { process, proxies, rls, admin, authority, _folder: folder }
    }

    fn plain() -> Ports {
        Ports::start("-n 1024", "")
    }

    fn with_tls() -> Ports {
        Ports::start("-n 1024", "--tls-cert cert.pem --tls-key key.pem")
    }

    fn all(&self) -> [SocketAddr; 3] {
        [self.proxies, self.rls, self.admin]
    }

    /// More silent connections than the limiter has files.
    fn crowd(&self) -> Vec<TcpStream> {
        self.all().into_iter().cycle().take(1_200).map(|port| connect(port, None)).collect()
    }
}

/// A call that has the token. Its body is empty, so it gets 400.
fn call_with_token() -> Request {
    Request::new("POST", wire::PATH).header("authorization", format!("Bearer {TOKEN}"))
}

fn opened_with(port: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = connect(port, None);
    stream.write_all(bytes).unwrap();
    stream
}

/// All that the limiter sends before it closes the connection.
#[track_caller]
fn read_until_closed(mut stream: TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset, "the connection is still open");
    }
    bytes
}

fn http2_frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

#[test]
fn silent_connections_keep_out_no_proxy_health_check_or_scrape() {
    let limiter = Ports::plain();
    let mut established = Connection::open(limiter.proxies, None);
    assert_eq!(established.send(&call_with_token()).status, 400);
    let _crowd = limiter.crowd();

    assert_eq!(established.send(&call_with_token()).status, 400);
    for port in limiter.all() {
        assert_eq!(send(port, &Request::get("/healthz")).status, 200);
    }
    let scrape = b"GET /metrics HTTP/1.0\r\nhost: localhost\r\n\r\n";
    assert!(read_until_closed(opened_with(limiter.admin, scrape)).ends_with(b"# EOF\n"));
    for option in [format!("--limiter {}", limiter.proxies), format!("--rls {}", limiter.rls)] {
        let site = Site::exported_with(&option, &plans(5, 100), 1, |yaml, _| yaml);
        let response = site.send(&Request::get("/").key("k-pro"));
        assert_eq!(response.number("x-ratelimit-limit"), Some(100), "{option}");
    }
    let log = limiter.process.output();
    assert!(!log.contains("cannot accept"), "{log}");
    assert_eq!(log.matches("connections without the token are open").count(), 3, "{log}");
}

#[test]
fn connections_that_never_shake_hands_keep_out_no_proxy_over_tls() {
    let limiter = Ports::with_tls();
    let _crowd = limiter.crowd();
    for (option, port) in [("--limiter", limiter.proxies), ("--rls", limiter.rls)] {
        let options = format!("{option} localhost:{} --limiter-ca ca.pem", port.port());
        let site = Site::exported_with(&options, &plans(5, 100), 1, |yaml, folder| {
            folder.write("ca.pem", limiter.authority.pem());
            yaml
        });
        let response = site.send(&Request::get("/").key("k-pro"));
        assert_eq!(response.number("x-ratelimit-limit"), Some(100), "{option}");
    }
    assert!(!limiter.process.output().contains("cannot accept"));
}

/// Opens connections with the token, and returns each after its first call.
fn proxies(limiter: &Ports, count: usize) -> Vec<Connection> {
    let open = |_| {
        let mut connection = Connection::open(limiter.proxies, None);
        assert_eq!(connection.send(&call_with_token()).status, 400);
        connection
    };
    (0..count).map(open).collect()
}

#[test]
fn a_low_soft_limit_of_open_files_is_raised() {
    let limiter = Ports::start("-S -n 256", "");
    assert_eq!(proxies(&limiter, 300)[0].send(&call_with_token()).status, 400);
}

#[test]
fn at_the_hard_limit_of_open_files_a_new_proxy_replaces_the_one_idle_longest() {
    let limiter = Ports::plain();
    let mut connections = proxies(&limiter, 1_100);
    assert!(read_until_closed(connections[0].stream().try_clone().unwrap()).is_empty());
    assert_eq!(connections[1_000].send(&call_with_token()).status, 400);
    assert!(limiter.process.output().contains("raise the hard limit of open files"));
}

#[test]
fn unfinished_heads_and_bodies_time_out_and_idle_proxies_and_health_checks_stay() {
    let (limiter, tls) = (Ports::plain(), Ports::with_tls());
    let mut proxy = proxies(&limiter, 1).remove(0);
    let mut checker = Connection::open(limiter.proxies, None);
    assert_eq!(checker.send(&Request::get("/healthz")).status, 200);

    let mut unfinished = vec![connect(tls.proxies, None), connect(tls.rls, None)];
    for port in limiter.all() {
        let starts = [&b""[..], b"GET /healthz HTTP/1.1\r\nx: ", HTTP2_PREFACE];
        unfinished.extend(starts.map(|start| opened_with(port, start)));
    }
    let [mut call, mut rls_call] =
        [limiter.proxies, limiter.rls].map(|port| Connection::open(port, None));
    call.write(&call_with_token().header("content-length", "10"));
    rls_call.write(&Request::new("POST", levee::wire::rls::PATH).header("content-length", "10"));

    assert_eq!(call.read().status, 408);
    assert!(rls_call.read().header("grpc-message").unwrap().contains("took too long"));
    for stream in unfinished {
        read_until_closed(stream);
    }
    assert_eq!(proxy.send(&call_with_token()).status, 400);
    assert_eq!(checker.send(&Request::get("/healthz")).status, 200);
}

#[test]
fn a_head_over_the_cap_gets_431() {
    let limiter = Ports::plain();
    for (port, cap) in limiter.all().into_iter().zip([16 << 10, 16 << 10, 64 << 10]) {
        let padded = |length| Request::get("/healthz").header("x", "a".repeat(length));
        assert_eq!(send(port, &padded(cap - 500)).status, 200);
        let unfinished = format!("GET /healthz HTTP/1.1\r\nx: {}", "a".repeat(cap));
        let response = read_until_closed(opened_with(port, &unfinished.as_bytes()[..cap]));
        assert!(response.starts_with(b"HTTP/1.1 431"));
    }
}

#[test]
fn large_bodies_share_a_budget_that_leaves_room_for_ordinary_calls() {
    let limiter = Ports::plain();
    // The limiter says 100 once it has made room for the body.
    let announce = || {
        let mut connection = Connection::open(limiter.proxies, None);
        let call = call_with_token().header("content-length", "8000000");
        (connection.send(&call.header("expect", "100-continue")).status, connection)
    };
    let (statuses, held): (Vec<u16>, Vec<Connection>) = (0..8).map(|_| announce()).unzip();
    assert_eq!(statuses, [100, 100, 100, 100, 100, 100, 429, 429]);
    assert_eq!(crate::serve::status(limiter.proxies, "k-pro"), (100, 99));
    drop(held);
    wait_until("there is room again", || announce().0 == 100);
}

#[test]
fn an_http2_client_without_the_token_cannot_pile_up_unread_responses() {
    const SETTINGS: u8 = 4;
    const HEADERS: u8 = 1;
    const INITIAL_WINDOW_OF_ZERO: [u8; 6] = [0, 4, 0, 0, 0, 0];
    const END_STREAM_AND_HEADERS: u8 = 5;
    const GET_HEALTHZ: &[u8] = b"\x82\x86\x04\x08/healthz";
    let limiter = Ports::plain();
    for port in [limiter.proxies, limiter.rls] {
        let mut bytes =
            [HTTP2_PREFACE, &http2_frame(SETTINGS, 0, 0, &INITIAL_WINDOW_OF_ZERO)].concat();
        for stream in (1..400).step_by(2) {
            bytes.extend(http2_frame(HEADERS, END_STREAM_AND_HEADERS, stream, GET_HEALTHZ));
        }
        read_until_closed(opened_with(port, &bytes));
    }
}

#[test]
fn envoy_s_health_checks_never_fail_although_their_connections_are_renewed() {
    let limiter = Ports::plain();
    for (option, port) in [("--limiter", limiter.proxies), ("--rls", limiter.rls)] {
        let options = format!("{option} {port}");
        let site = Site::exported_with(&options, &plans(5, 100), 1, |yaml, _| {
            yaml.replace("interval: 1s", "interval: 0.01s").replace("timeout: 1s", "timeout: 10s")
        });
        let checks = |outcome| site.envoy.stat(&format!("cluster.levee.health_check.{outcome}"));
        wait_until("200 checks have passed", || checks("success").unwrap() > 200);
        assert_eq!(checks("failure"), Some(0), "{option}");
    }
}

#[test]
fn a_call_that_crosses_the_limiter_s_stop_is_told_that_it_was_not_read() {
    let mut limiter = Ports::plain();
    let [mut unused, mut idle] = [(); 2].map(|()| Connection::open(limiter.proxies, None));
    assert_eq!(idle.send(&call_with_token()).status, 400);
    assert!(limiter.process.stop(Signal::SIGTERM).success());
    for connection in [&mut unused, &mut idle] {
        assert_eq!(connection.send(&call_with_token()).status, 408);
    }
}
