//! WebSocket messages in real Envoy, between a real client and a real server.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use levee_host_test::frame;
use levee_test_support::{
    Ending, Process, Relay, SocketClient, SocketOrigin, free_address, installed,
};

use crate::rig::{Folder, Limiter, Ran, Site, checkout, insert_before};

const SETTING: &str = "allow_on_headers_stop_iteration: true";
const ROUTES: [&str; 2] = ["/proxy", "/central"];

/// Each scope has a route of its own name. Handshakes wait for the limiter too, and messages wait for it
/// however busy the machine is.
fn in_both_scopes(fields: &str) -> String {
    let [proxy, central] = ["proxy", "central"].map(|scope| {
        format!(
            r#"{{"name": "{scope}", "route": "/{scope}", "scope": "{scope}", "unit": "websocket_message", "window": "366d", {fields}}}"#
        )
    });
    let handshakes = r#"{"name": "handshakes", "scope": "central", "limit": 999, "window": "1h"}"#;
    format!(
        r#"{{"central": {{"timeout": "10s"}}, "policies": [{proxy}, {central}, {handshakes}]}}"#
    )
}

/// Envoy before a WebSocket origin, with a limiter that is 5 ms away.
fn with_site(
    policy: &str,
    edit: impl FnOnce(String) -> String,
    test: impl FnOnce(&Site, &SocketOrigin),
) {
    let (limiter, origin) = (Limiter::start(policy), SocketOrigin::start());
    let relay = Relay::start(limiter.address, Duration::from_millis(5));
    let options = format!("--limiter {} --upstream {}", relay.address, origin.address);
    let site = Site::exported_with(&options, policy, 1, |yaml, _| edit(yaml));
    test(&site, &origin);
    assert!(!site.envoy.process.has_logged_a_trap());
}

/// The native module has no such setting, so it is tested once.
fn with_and_without_setting(policy: &str, test: impl Fn(&Site, &SocketOrigin)) {
    with_site(policy, |yaml| yaml.replace(SETTING, ""), &test);
    if crate::rig::is_native() {
        return;
    }
    let add = |yaml: String| {
        insert_before(&yaml.replace(SETTING, ""), "failure_policy: FAIL_RELOAD", SETTING)
    };
    with_site(policy, add, &test);
}

#[test]
fn the_origin_gets_the_limit_and_the_client_its_answers_and_1008() {
    with_and_without_setting(
        &in_both_scopes(r#""key": "connection", "limit": 20"#),
        |site, origin| {
            for target in ["/proxy", "/central", "/proxy?deaf", "/central?deaf"] {
                let mut client = SocketClient::open(site.address, target);
                for _ in 0..3 {
                    client.send(1, b"hello");
                    client.receive();
                }
                client.send(5_000, b"hello");
                assert_eq!(
                    client.read_to_end(),
                    Ending { messages: 17, code: Some(1008) },
                    "{target}"
                );
                assert_eq!(origin.take_received(), 20, "{target}");
            }
            site.wait_for_counter("levee.policy.central.allowed", 40);
            site.wait_for_counter("levee.websocket.closed", 4);
        },
    );
}

#[test]
fn frames_sent_with_the_handshake_are_counted() {
    with_and_without_setting(
        &in_both_scopes(r#""key": "connection", "limit": 3"#),
        |site, origin| {
            for route in ROUTES {
                let handshake = format!(
                    "GET {route} HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: WebSocket\r\n\
                 sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
                );
                let (mut stream, mut received) =
                    (TcpStream::connect(site.address).unwrap(), Vec::new());
                stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
                stream
                    .write_all(
                        &[handshake.into_bytes(), frame::message("hello").repeat(9)].concat(),
                    )
                    .unwrap();
                // If they came while the handshake was held, they go on with the client's next bytes.
                stream.read_exact(&mut [0]).unwrap();
                // Otherwise the socket may be closed by now, and this write then has it reset.
                let _ = stream.write_all(&frame::message("hello"));
                let _ = stream.read_to_end(&mut received);
                assert!(received.ends_with(b"\x03\xf0rate_limited"), "{}", received.escape_ascii());
                assert_eq!(origin.take_received(), 3);
            }
        },
    );
}

#[test]
fn messages_of_any_size_pass_whole_whatever_the_size_of_envoys_buffer() {
    let policy = in_both_scopes(r#""limit": 9999"#)
        .replace(r#""scope": "central","#, r#""scope": "central", "strict": true,"#);
    for buffer in [32 << 10, 1 << 20] {
        let limit = format!("per_connection_buffer_limit_bytes: {buffer}");
        with_site(
            &policy,
            |yaml| insert_before(&yaml, "filter_chains:", &limit),
            |site, _| {
                for route in ROUTES {
                    let mut client = SocketClient::open(site.address, route);
                    for (times, size) in [
                        (1, 5),
                        (1, 40_000),
                        (50, 1_000),
                        (1, 5),
                        (1, 3_000_000),
                        (3, 20_000),
                        (1, 0),
                    ] {
                        let payload: Vec<u8> = (0..size).map(|at: u32| (at % 251) as u8).collect();
                        client.send(times, &payload);
                        assert!((0..times).all(|_| client.receive() == payload), "{route}: {size}");
                    }
                }
            },
        );
    }
}

#[test]
fn under_levee_run_idle_sockets_close_for_a_live_block_and_for_a_saved_denial() {
    let file = |denial: &str| {
        let chat =
            r#"{"route": "/chat", "unit": "websocket_message", "limit": 99, "window": "1m"}"#;
        format!(r#"{{"policies": [{chat} {denial}]}}"#)
    };
    let (folder, origin) = (Folder::with(&[("levee.json", &file(""))]), SocketOrigin::start());
    let (address, admin) = (free_address(), free_address());
    let levee = |arguments: String| {
        let mut command = folder.command(&format!("{arguments} --admin {admin}"));
        command.env("TMPDIR", folder.path("")).env("LEVEE_ADMIN_TOKEN", "for-operators");
        command
    };
    let options = format!("--config levee.json --upstream {} --listen {address}", origin.address);
    let mut running = Process::start(&mut levee(format!("run {options}")));
    running.wait_for("levee: save", 1);
    let [blocked, uncounted, denied, mut spared] =
        ["/chat?who=a", "/other?who=a", "/chat?who=b", "/chat"]
            .map(|target| SocketClient::open(address, target));

    Ran::of(&mut levee("block --when query:who=a --for 1h".into())).succeeded();
    assert_eq!([blocked, uncounted].map(|client| client.read_to_end().messages), [0, 0]);
    folder.write("levee.json", file(r#", {"action": "deny", "when": {"query:who": "b"}}"#));
    assert_eq!(denied.read_to_end().messages, 0);
    spared.send(1, b"hello");
    assert_eq!(spared.receive(), b"hello");
}

#[test]
fn chromium_is_told_1008_with_and_without_compression() {
    with_site(
        &in_both_scopes(r#""key": "connection", "limit": 3"#),
        |yaml| yaml,
        |site, origin| {
            let mut script = Command::new(installed("node"));
            script.arg(checkout().join("cli/tests/websocket.mjs")).arg(installed("chromium"));
            script.args(
                ["/proxy", "/central?deaf"].map(|target| format!("ws://{}{target}", site.address)),
            );
            assert_eq!(
                Ran::of(&mut script).succeeded(),
                "large hello hello: 1008 rate_limited\ncompressed compressed compressed: 1008 rate_limited\n"
            );
            assert_eq!(origin.take_received(), 6);
        },
    );
}
