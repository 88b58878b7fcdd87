//! `algorithm: "adaptive"`, one request at a time. The tests of the command play whole storms.

use levee_host_test::{Response, Setup, Ticket};

use super::*;

const ADAPTIVE: &str = r#""name": "origin", "algorithm": "adaptive""#;

/// Sends each request in turn, this many a second in all, to an origin that serves 200 a second.
fn load(proxy: &mut Harness, requests: &[Request], rate: u64, length: u64) -> Vec<Response> {
    proxy.set_origin_capacity(Some(10));
    let send = |request: &Request| {
        proxy.advance(Duration::from_micros(1_000_000 / rate));
        proxy.begin(request.clone().takes(millis(50)))
    };
    let tickets: Vec<Ticket> =
        requests.iter().cycle().take((rate * length) as usize).map(send).collect();
    tickets.into_iter().map(|ticket| proxy.finish(ticket)).collect()
}

fn served(responses: &[Response]) -> usize {
    responses.iter().filter(|response| response.status == 200).count()
}

fn gauge(proxy: &Harness, name: &str) -> u64 {
    proxy.counter(&format!("levee.policy.origin.{name}")).unwrap()
}

#[test]
fn a_shed_request_gets_503_with_a_jittered_wait_and_is_counted() {
    let mut proxy = Harness::new(policy(ADAPTIVE));
    let responses = load(&mut proxy, &[Request::get("/")], 600, 8);
    assert_eq!(gauge(&proxy, "overloaded"), 1);
    assert!((8..=30).contains(&gauge(&proxy, "limit")), "{}", gauge(&proxy, "limit"));
    let shed: Vec<&Response> = responses.iter().filter(|response| !response.forwarded).collect();
    let mut waits: Vec<u64> =
        shed.iter().map(|response| response.number("retry-after").unwrap()).collect();
    waits.sort_unstable();
    waits.dedup();
    assert_eq!(waits, [1, 2, 3, 4, 5]);
    assert!(shed.iter().all(|response| response.status == 503));
    assert_eq!(
        (&*shed[0].body, shed[0].client.as_deref()),
        (r#"{"error": "overloaded"}"#, Some("192.0.2.1"))
    );
    assert_eq!(shed[0].header("x-ratelimit-limit"), None);
    proxy.advance(seconds(1));
    assert_eq!(proxy.counter("levee.shed"), Some(shed.len() as u64));
    assert_eq!(proxy.limiter_calls(), 0);
}

#[test]
fn shed_requests_spend_no_plan_units() {
    for plan in [r#""strict": true"#, r#""strict": false"#, r#""scope": "proxy""#] {
        let quota = format!(
            r#"{{"name": "quota", "tier": "*", "limit": 100000, "window": "month", {plan}}}"#
        );
        let file = format!(r#"{{"policies": [{quota}, {{{ADAPTIVE}}}]}}"#);
        let mut proxy = Setup::new(file).keys(KEYS).workers(2).start().unwrap();
        let served = served(&load(&mut proxy, &[with_key("pro")], 600, 5)) as u64;
        assert!(served < 1_500, "{served}");
        proxy.advance(seconds(20));
        assert_eq!(
            proxy.send(with_key("pro")).number("x-ratelimit-remaining"),
            Some(100_000 - served - 1),
            "{plan}"
        );
    }
}

#[test]
fn without_waiting_it_still_sheds_the_lowest_priority_and_the_heaviest_caller() {
    let file = policy(&format!(r#"{ADAPTIVE}, "priority": "pro", "max_wait": "0s""#));
    let mut proxy = Setup::new(file).keys(KEYS).workers(2).start().unwrap();
    let mut requests = vec![from("203.0.113.9"); 18];
    requests.extend([with_key("pro"), from("203.0.113.10")]);
    let responses = load(&mut proxy, &requests, 600, 12).split_off(3_600);
    let share = |nth| {
        responses.iter().skip(nth).step_by(20).filter(|one| one.status == 200).count() * 100 / 180
    };
    assert!(share(0) < 50 && share(18) >= 95 && share(19) >= 90, "{:?}", [0, 18, 19].map(share));
    assert!(responses.iter().all(|response| response.delay.is_zero()));
}

#[test]
fn shadow_mode_forwards_all_and_shows_about_what_it_would_have_shed() {
    let mut proxy = Harness::new(policy(&format!(r#"{ADAPTIVE}, "mode": "shadow""#)));
    let flagged =
        |responses: &[Response]| responses.iter().filter(|one| one.shadow == ["origin"]).count();
    assert_eq!(flagged(&load(&mut proxy, &[Request::get("/")], 120, 5)), 0);
    let storm = load(&mut proxy, &[Request::get("/")], 600, 10);
    assert!(storm.iter().all(|response| response.forwarded && response.delay.is_zero()));
    assert!((3_200..=4_600).contains(&flagged(&storm)), "{}", flagged(&storm));
    assert_eq!(flagged(&load(&mut proxy, &[Request::get("/")], 120, 8)[600..]), 0);
}

#[test]
fn a_burst_of_thousands_on_a_healthy_origin_is_all_served() {
    let mut proxy = Setup::new(policy(ADAPTIVE)).workers(4).start().unwrap();
    let request = Request::get("/").takes(millis(200));
    assert_eq!(proxy.admitted(100, &request), 100);
    let responses = at_once(&mut proxy, 5_000, &request);
    assert_eq!(served(&responses), 5_000);
    assert!(responses.iter().all(|response| response.delay < seconds(2)));
}

#[test]
fn slow_uploads_streams_sockets_and_long_polls_hold_no_permits() {
    let slow = [
        Request::new("POST", "/").chunk(millis(1), "a").chunk(seconds(50), "b"),
        Request::get("/").origin_chunk(seconds(50), "a"),
        Request::get("/").takes(seconds(50)),
    ];
    for request in slow {
        let mut proxy = Harness::new(policy(&format!(r#"{ADAPTIVE}, "limit": 4"#)));
        let _sockets: Vec<_> =
            (0..10).map(|_| proxy.open_socket(Request::websocket("/"))).collect();
        let tickets: Vec<Ticket> = (0..4).map(|_| proxy.begin(&request)).collect();
        proxy.advance(seconds(5));
        let quick = at_once(&mut proxy, 4, &Request::get("/").takes(millis(10)));
        assert!(quick.iter().all(|response| response.status == 200 && response.delay.is_zero()));
        assert!(tickets.into_iter().all(|ticket| proxy.finish(ticket).status == 200));
        assert_eq!(gauge(&proxy, "overloaded"), 0);
    }
}

#[test]
fn the_limit_is_a_ceiling() {
    let mut proxy = Harness::new(policy(&format!(r#"{ADAPTIVE}, "limit": 3"#)));
    assert_eq!(served(&at_once(&mut proxy, 10, &Request::get("/").takes(seconds(2)))), 3);
}

#[test]
fn clients_that_leave_at_once_and_a_broken_route_shed_nobody() {
    for noise in [Request::get("/").leaves_after(millis(1)), Request::get("/").origin_status(503)] {
        let mut proxy = Harness::new(policy(ADAPTIVE));
        load(&mut proxy, &[Request::get("/")], 120, 5);
        let responses = load(&mut proxy, &[Request::get("/"), noise], 120, 10);
        assert!(responses.iter().all(|response| response.forwarded));
    }
}

#[test]
fn a_route_that_is_slow_or_fails_slowly_sheds_nobody_on_an_origin_with_room() {
    let slow = Request::get("/report").takes(seconds(2));
    let broken = Request::get("/broken").takes(seconds(1)).origin_status(502);
    let long_poll = Request::get("/poll").takes(seconds(30));
    for noise in [slow, broken, long_poll] {
        let mut proxy = Setup::new(policy(ADAPTIVE)).workers(2).start().unwrap();
        let quick = Request::get("/").takes(millis(10));
        let mut tickets = Vec::new();
        for nth in 0..3_000 {
            proxy.advance(millis(10));
            tickets.push(proxy.begin(&quick));
            if nth >= 1_000 && nth % 2 == 0 {
                tickets.push(proxy.begin(&noise));
            }
        }
        let shed = tickets.into_iter().filter(|ticket| !proxy.finish(*ticket).forwarded).count();
        assert_eq!(shed, 0, "{:?}", noise.headers);
    }
}

#[test]
fn each_key_has_a_limit_of_its_own() {
    let mut proxy =
        Harness::new(policy(&format!(r#"{ADAPTIVE}, "key": "header:host", "limit": 2"#)));
    let slow = |host| Request::get("/").host(host).takes(seconds(2));
    let tickets = ["a", "a", "a", "b"].map(|host| proxy.begin(slow(host)));
    assert_eq!(tickets.map(|ticket| proxy.finish(ticket).status), [200, 200, 503, 200]);
}

#[test]
fn the_dashboard_shows_the_limit_and_the_overload() {
    let mut proxy = Harness::new(file(r#""central": {},"#, ADAPTIVE));
    load(&mut proxy, &[Request::get("/")], 600, 8);
    let overview = proxy.top();
    let state = &overview.proxies[0].adaptive[0];
    assert!(state.is_overloaded && state.policy == "origin" && state.limit < 32, "{state:?}");
    assert!(overview.problems.iter().any(|problem| problem.contains("an origin overloaded")));
    assert_eq!(overview.refused[0].client, "192.0.2.1");
}

#[test]
fn fields_that_cannot_work_with_it_are_errors() {
    for (field, message) in [
        (r#""window": "1m""#, "finds by itself"),
        (r#""scope": "central""#, "each proxy has its own"),
        (r#""penalty": "1m", "key": "ip""#, "no client's allowance"),
        (r#""limit": 0"#, "from 1 to"),
        (r#""priority": ["pro", "pro"]"#, "twice"),
        (r#""fair_by": "global""#, "in which requests differ"),
    ] {
        let said = rejection(&format!("{ADAPTIVE}, {field}"));
        assert!(said.contains(message), "{said}");
    }
}
