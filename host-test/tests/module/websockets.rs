//! `unit: "websocket_message"`, and sockets whose callers are shut out.

use levee_host_test::frame::*;
use levee_host_test::{Outage, Socket};

use super::*;

const MESSAGES: &str = r#""name": "chat", "unit": "websocket_message", "window": "day""#;

fn chat(fields: &str) -> String {
    format!("{MESSAGES}, {fields}")
}

fn handshake() -> Request {
    Request::websocket("/chat")
}

fn open(proxy: &mut Harness, request: Request) -> Socket {
    proxy.open_socket(request).unwrap()
}

fn messages(count: usize) -> Vec<u8> {
    message("hello").repeat(count)
}

#[test]
fn a_socket_gets_its_limit_and_then_a_close_and_a_reset() {
    for mut proxy in in_both_scopes("", &chat(r#""limit": 5, "key": "connection""#)) {
        let [first, second] = [(); 2].map(|()| open(&mut proxy, handshake()));
        assert_eq!(proxy.messages_admitted(8, &first), 5);
        assert_eq!(first.close_at_origin(), Some(1008));
        proxy.origin_sends(&first, from_origin(FIN | CLOSE, 1000_u16.to_be_bytes()));
        assert_eq!(first.close_at_client(), Some(1008));
        proxy.advance(seconds(2));
        assert!(!first.is_connected());

        assert_eq!(proxy.messages_admitted(5, &second), 5);
        assert_eq!(second.at_origin(), messages(5));
        assert_eq!(proxy.admitted(20, &Request::get("/chat")), 20);
        proxy.advance(seconds(2));
        assert!(second.is_connected());
        assert_eq!(proxy.counter("levee.policy.chat.allowed"), Some(10));
        assert_eq!(proxy.counter("levee.policy.chat.refused"), Some(1));
        assert_eq!(proxy.counter("levee.websocket.closed"), Some(1));
    }
}

#[test]
fn the_origin_gets_the_same_messages_wherever_the_chunks_are_cut() {
    let allowed = [
        from_client(TEXT | COMPRESSED, "a"),
        from_client(FIN | PING, "between fragments"),
        from_client(CONTINUATION, ""),
        from_client(FIN | CONTINUATION, [7; 300]),
        message(""),
        message([1; 200]),
    ]
    .concat();
    let sent = [allowed.clone(), messages(3)].concat();
    for mut proxy in in_both_scopes("", &chat(r#""limit": 3, "key": "connection""#)) {
        for (size, pause) in
            [1, 2, 7, 100, 10_000].into_iter().flat_map(|size| [(size, 0), (size, 1)])
        {
            let socket = open(&mut proxy, handshake());
            for chunk in sent.chunks(size) {
                proxy.client_sends(&socket, chunk);
                proxy.advance(millis(pause));
            }
            proxy.advance(millis(50));
            assert!(socket.at_origin().starts_with(&allowed), "in chunks of {size}");
            assert_eq!(socket.messages_at_origin(), 3, "in chunks of {size}");
        }
    }
}

#[test]
fn a_burst_is_cut_exactly_at_the_limit() {
    for mut proxy in in_both_scopes("", &chat(r#""limit": 1000, "key": "connection", "cost": 3"#)) {
        for burst in [400, 20_000] {
            let socket = open(&mut proxy, handshake());
            proxy.client_sends(&socket, messages(burst));
            proxy.advance(millis(200));
            assert_eq!((socket.messages_at_origin(), socket.close_at_origin()), (333, Some(1008)));
        }
    }
}

#[test]
fn large_messages_pass_whole_and_the_first_over_the_limit_is_kept_back() {
    let large = message(vec![9; 3_000_000]);
    for mut proxy in in_both_scopes("", &chat(r#""limit": 2, "key": "connection""#)) {
        for size in [16_000, 900_000] {
            let socket = open(&mut proxy, handshake());
            for _ in 0..3 {
                large.chunks(size).for_each(|chunk| proxy.client_sends(&socket, chunk));
                proxy.advance(millis(20));
            }
            assert!(socket.at_origin().starts_with(&large.repeat(2)));
            assert_eq!(socket.messages_at_origin(), 2);
            proxy.advance(seconds(2));
            assert!(!socket.is_connected());
        }
    }
}

#[test]
fn an_account_has_one_limit_across_sockets_and_proxies() {
    let top_level = r#""overrides": {"acme": {"p": 7}},"#;
    let mut fleet =
        fleet(two_plans(top_level, 4, 100, r#""unit": "websocket_message", "window": "day""#));
    for (keys, limit) in [(["free-1", "free-2"], 4), (["pro", "pro"], 7)] {
        let [here, there] =
            [0, 1].map(|at| open(&mut fleet, handshake().key(keys[at]).on_proxy(at)));
        assert_eq!(here.response().header("x-ratelimit-limit"), None);
        assert_eq!(fleet.messages_admitted(1, &here), 1);
        assert_eq!(fleet.messages_admitted(2, &there), 2);
        fleet.client_sends(&here, messages(10));
        fleet.advance(millis(50));
        assert_eq!(here.messages_at_origin(), limit - 2);
        assert_eq!(fleet.messages_admitted(1, &there), 0);
        assert_eq!([here.close_at_origin(), there.close_at_origin()], [Some(1008); 2]);
    }
}

#[test]
fn the_client_gets_the_last_answers_and_a_close_from_an_origin_that_sends_none() {
    let answer = from_origin(FIN | TEXT, "an answer");
    let mut proxy = Harness::new(policy(&chat(r#""limit": 2, "key": "connection""#)));

    let quiet = open(&mut proxy, handshake());
    proxy.origin_sends(&quiet, &answer[..4]);
    proxy.client_sends(&quiet, messages(3));
    proxy.origin_sends(&quiet, &answer[4..]);
    proxy.origin_sends(&quiet, &answer);
    proxy.advance(millis(500));
    proxy.origin_sends(&quiet, &answer);
    assert_eq!(
        quiet.at_client(),
        [&answer.repeat(2)[..], b"\x88\x0e\x03\xf0rate_limited"].concat()
    );

    let late = open(&mut proxy, handshake());
    proxy.origin_sends(&late, &answer[..4]);
    proxy.client_sends(&late, messages(3));
    proxy.advance(millis(500));
    proxy.origin_sends(&late, [&answer[4..], &answer[..4]].concat());
    assert_eq!(late.at_client(), [&answer[..], b"\x88\x0e\x03\xf0rate_limited"].concat());
}

#[test]
fn control_frames_and_empty_fragments_are_free_until_they_flood() {
    let mut proxy = Harness::new(policy(&chat(r#""limit": 1, "key": "connection""#)));
    for free in [from_client(FIN | PING, ""), from_client(CONTINUATION, "")] {
        let socket = open(&mut proxy, handshake());
        proxy.client_sends(&socket, from_client(TEXT, "a"));
        proxy.client_sends(&socket, free.repeat(300));
        proxy.advance(seconds(1));
        proxy.client_sends(&socket, free.repeat(50));
        assert_eq!(socket.close_at_origin(), None);
        let before = socket.at_origin().len();
        proxy.client_sends(&socket, free.repeat(1_000));
        assert_eq!(socket.close_at_origin(), Some(1008));
        assert_eq!(socket.at_origin()[before], FIN | CLOSE);
    }
    proxy.advance(seconds(1));
    assert_eq!(proxy.counter("levee.websocket.flooded"), Some(2));
}

#[test]
fn a_stream_that_breaks_the_framing_is_closed_after_its_last_good_frame() {
    for mut proxy in in_both_scopes("", &chat(r#""limit": 100"#)) {
        let socket = open(&mut proxy, handshake());
        proxy.client_sends(&socket, [messages(2), from_client(FIN | 3, "x"), messages(2)].concat());
        proxy.client_sends(&socket, messages(1));
        proxy.advance(seconds(2));
        assert_eq!((socket.messages_at_origin(), socket.close_at_origin()), (2, Some(1002)));
        assert!(!socket.is_connected());
    }
}

#[test]
fn bytes_before_the_upgrade_are_counted_and_a_declined_upgrade_counts_nothing() {
    for mut proxy in in_both_scopes("", &chat(r#""limit": 3"#)) {
        let eager = |count| handshake().takes(millis(20)).chunk(millis(0), messages(count));
        assert_eq!(proxy.open_socket(eager(5).origin_status(404)).err().unwrap().status, 404);
        assert_eq!(proxy.open_socket(eager(10_000)).err().unwrap().status, 0);
        let socket = open(&mut proxy, eager(5));
        proxy.advance(millis(50));
        assert_eq!((socket.messages_at_origin(), socket.close_at_origin()), (3, Some(1008)));
    }
}

#[test]
fn shadows_exempt_callers_and_other_sockets_are_left_alone() {
    let unread = [messages(5), from_client(FIN | PING, "").repeat(1_000), vec![0xff; 9]].concat();
    let cases = [
        ("", r#""mode": "shadow""#),
        (r#""exempt": ["192.0.2.1"],"#, r#""key": "ip""#),
        (r#""exempt": ["account:acme"],"#, r#""key": "account""#),
        ("", r#""route": "/other""#),
        ("", r#""unless": {"header:x-api-key": true}"#),
    ];
    for (top_level, field) in cases {
        let mut fleet = fleet(file(top_level, &chat(&format!(r#""limit": 2, {field}"#))));
        let socket = open(&mut fleet, handshake().key("pro"));
        assert_eq!(fleet.messages_admitted(3, &socket), 3);
        fleet.client_sends(&socket, &unread);
        fleet.advance(seconds(5));
        assert!(
            socket.is_connected() && socket.at_origin().ends_with(&unread),
            "{top_level}{field}"
        );
        let would_refuse = if field.contains("shadow") { 6 } else { 0 };
        assert_eq!(fleet.counter("levee.policy.chat.shadow_refused"), Some(would_refuse));
    }
}

#[test]
fn a_handshake_with_two_keys_is_refused() {
    let mut proxy = Harness::new(policy(&chat(r#""limit": 2, "key": "header:x-user""#)));
    let twice = handshake().header("x-user", "a").header("x-user", "b");
    assert_eq!(proxy.open_socket(twice).err().unwrap().status, 400);
}

#[test]
fn without_the_limiter_messages_follow_on_failure() {
    for outage in [Outage::Refused, Outage::Partitioned] {
        for (mode, admitted, code) in
            [("local", 5, Some(1008)), ("open", 30, None), ("closed", 2, Some(1013))]
        {
            let fields = format!(r#""limit": 5, "scope": "central", "on_failure": "{mode}""#);
            let mut proxy = Harness::new(policy(&chat(&fields)));
            let socket = open(&mut proxy, handshake());
            assert_eq!(proxy.messages_admitted(2, &socket), 2);
            proxy.set_outage(Some(outage));
            proxy.messages_admitted(28, &socket);
            proxy.advance(millis(300));
            assert_eq!(
                (socket.messages_at_origin(), socket.close_at_origin()),
                (admitted, code),
                "{mode}"
            );
        }
    }
}

#[test]
fn a_busy_socket_spends_leases() {
    let mut proxy = Harness::new(policy(&chat(r#""limit": 1000000, "scope": "central""#)));
    let socket = open(&mut proxy, handshake());
    assert_eq!(proxy.messages_admitted(2_000, &socket), 2_000);
    assert!(proxy.limiter_calls() < 100, "{}", proxy.limiter_calls());
}

#[test]
fn a_client_that_sends_faster_than_the_limiter_answers_is_not_kept_waiting() {
    let fields = r#""limit": 1000000, "scope": "central", "strict": true"#;
    let mut proxy = Harness::new(policy(&chat(fields)));
    proxy.set_delay(millis(15)..=millis(15));
    let socket = open(&mut proxy, handshake());
    for sent in 1..=300 {
        proxy.messages_admitted(1, &socket);
        assert!(sent - socket.messages_at_origin() < 15, "after {sent}");
    }
}

#[test]
fn a_penalty_closes_the_offenders_idle_sockets_on_every_proxy() {
    let mut fleet = fleet(policy(&chat(r#""limit": 2, "scope": "central", "penalty": "1h""#)));
    let [busy, idle] = [0, 1].map(|at| open(&mut fleet, handshake().on_proxy(at)));
    let other = open(&mut fleet, handshake().from("192.0.2.2"));
    fleet.advance(seconds(10));
    assert_eq!(fleet.messages_admitted(3, &busy), 2);
    fleet.advance(seconds(6));
    assert_eq!([&busy, &idle, &other].map(Socket::is_connected), [false, false, true]);
}

#[test]
fn a_penalty_for_requests_closes_the_sockets_that_it_covers() {
    let fields = r#""route": "/api/*", "limit": 3, "window": "1m", "burst": 0, "penalty": "1h""#;
    let mut proxy = Harness::new(policy(fields));
    let [covered, elsewhere] =
        ["/api/chat", "/chat"].map(|path| open(&mut proxy, Request::websocket(path)));
    proxy.advance(seconds(5));
    assert!(covered.is_connected());
    proxy.admitted(10, &Request::get("/api/a"));
    proxy.advance(seconds(2));
    assert_eq!([&covered, &elsewhere].map(Socket::is_connected), [false, true]);
}

#[test]
fn a_reloaded_file_closes_the_sockets_that_it_denies() {
    let denial = r#"{"name": "no", "action": "deny", "when": {"header:x-bot": true}}"#;
    for fields in [chat(r#""limit": 9"#), r#""limit": 9, "window": "1m""#.into()] {
        let mut proxy = Harness::new(policy(&fields));
        let roots = proxy.roots();
        let requests =
            [handshake().from("203.0.113.7"), handshake().header("x-bot", "1"), handshake()];
        let sockets = requests.map(|request| open(&mut proxy, request));
        proxy.advance(seconds(5));
        proxy
            .reload(format!(r#"{{"deny": ["203.0.113.7"], "policies": [{{{fields}}}, {denial}]}}"#))
            .unwrap();
        proxy.advance(seconds(3));
        assert_eq!(sockets.each_ref().map(Socket::is_connected), [false, false, true]);
        proxy.disconnect(&sockets[2]);
        proxy.advance(seconds(3));
        assert_eq!(proxy.roots(), roots);
    }
}

#[test]
fn fields_that_make_no_sense_for_messages_are_rejected_with_the_reason() {
    let cases = [
        (r#""algorithm": "leaky_bucket""#, "messages are not queued"),
        (r#""count": {"status": 401}"#, "a message has no response"),
        (r#""cost": {"response_header": "x-cost"}"#, "a message has no response"),
        (r#""route": "/a", "key": "body:user""#, "what a message says is not read"),
        (r#""action": "tag""#, "no header for a tag"),
        (r#""advertise": true"#, "no response to carry headers"),
        (r#""methods": "GET""#, "every handshake is a GET"),
        (r#""key": "connection", "penalty": "1m""#, "the next has another key"),
        (r#""when": {"connection": true}"#, "cannot be a condition"),
    ];
    let for_messages = r#""unit": "websocket_message", "limit": 5, "window": "1m""#;
    let files = cases.map(|(field, why)| (format!("{for_messages}, {field}"), why));
    let without_unit =
        (format!(r#"{ONE_A_MINUTE}, "key": "connection""#), "is one WebSocket and needs");
    for (fields, why) in files.into_iter().chain([without_unit]) {
        let faults = levee::Config::parse(policy(&fields).as_bytes()).unwrap_err().to_string();
        assert!(faults.contains(why), "{faults}");
    }
}

#[test]
fn a_refusal_just_after_a_wait_keeps_the_admitted_messages_and_sends_a_close() {
    let fields = chat(r#""limit": 2, "key": "connection", "scope": "central""#);
    let mut proxy = Harness::new(policy(&fields));
    proxy.set_outage(Some(Outage::Partitioned));
    let mut sockets = Vec::new();
    // The worker stops waiting for the limiter once three calls have failed.
    for _ in 0..3 {
        let socket = open(&mut proxy, handshake());
        proxy.client_sends(&socket, messages(1));
        proxy.advance(millis(60));
        sockets.push(socket);
    }
    for _ in 0..2 {
        proxy.client_sends(&sockets[0], messages(1));
    }
    proxy.advance(millis(10));
    assert_eq!((sockets[0].messages_at_origin(), sockets[0].close_at_origin()), (2, Some(1008)));
}

#[test]
fn messages_that_never_reach_the_origin_are_not_billed() {
    // Too many wait to be cut at the limit, or their client leaves before they are all decided.
    for (count, leaves) in [(51, false), (10, true)] {
        let fields = r#""unit": "websocket_message", "window": "day""#;
        let mut fleet = fleet(two_plans(r#""usage_path": "/usage","#, 50, 50, fields));
        fleet.set_delay(millis(10)..=millis(10));
        let socket = open(&mut fleet, handshake().key("pro"));
        (0..count).for_each(|_| fleet.client_sends(&socket, message([7; 1_000])));
        if leaves {
            fleet.advance(millis(30));
            fleet.disconnect(&socket);
        }
        assert_eq!((charged(&mut fleet, "pro"), socket.messages_at_origin()), (0, 0), "{count}");
    }
}

#[test]
fn a_message_that_is_admitted_after_its_socket_was_closed_is_not_billed() {
    let file = |deny| {
        let top_level = format!(r#""central": {{"timeout": "10s"}}, "deny": [{deny}],"#);
        two_plans(&top_level, 50, 50, r#""unit": "websocket_message", "window": "day""#)
    };
    let mut fleet = fleet(file(""));
    let socket = open(&mut fleet, handshake().key("pro").from("203.0.113.7"));
    assert_eq!(fleet.messages_admitted(1, &socket), 1);
    // The round trip ends between the socket's next review and its reset.
    fleet.set_delay(millis(750)..=millis(750));
    fleet.client_sends(&socket, messages(1));
    fleet.reload_proxies(file(r#""203.0.113.7""#)).unwrap();
    fleet.advance(seconds(20));
    assert_eq!((socket.messages_at_origin(), socket.close_at_origin()), (1, Some(1008)));
    assert_eq!(fleet.billed("acme", "p")[0].used(), 1);
}

#[test]
fn units_that_were_charged_ahead_and_not_used_are_refunded() {
    for (limit, strict) in [(400, true), (1_000_000, false)] {
        let fields = format!(r#""unit": "websocket_message", "window": "day", "strict": {strict}"#);
        let mut fleet = fleet(two_plans("", limit, limit, &fields));
        for each_way in [5, 15, 100] {
            fleet.set_delay(millis(each_way)..=millis(each_way));
            let socket = open(&mut fleet, handshake().key("pro"));
            for _ in 0..10 {
                fleet.client_sends(&socket, messages(10));
                fleet.advance(millis(7));
            }
            fleet.advance(seconds(10));
            assert_eq!(socket.messages_at_origin(), 100);
        }
        assert_eq!(fleet.billed("acme", "p")[0].used(), 300, "{limit}");
        assert_eq!(fleet.counter("levee.policy.p.allowed"), Some(300));
    }
}
