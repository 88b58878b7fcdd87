//! `obey_retry_after`.

use levee_host_test::{Outage, Setup, Ticket};

use super::*;

const ROOMY: &str = r#""name": "provider", "key": "global", "limit": 1000, "window": "1s""#;
const QUEUE: &str = r#""name": "provider", "key": "global", "algorithm": "leaky_bucket", "limit": 10, "window": "1s",
    "burst": 40, "obey_retry_after": true"#;

fn asking(status: u16, retry_after: &str) -> Request {
    Request::get("/").origin_status(status).origin_header("retry-after", retry_after)
}

/// The seconds for which the counter is paused after this response.
fn pause_after(proxy: &mut Harness, request: Request) -> Option<u64> {
    assert!(proxy.send(request).forwarded);
    let next = proxy.send(Request::get("/"));
    let pause = next.number("retry-after");
    assert_eq!(next.status, if pause.is_some() { 429 } else { 200 });
    assert_eq!(next.number("x-ratelimit-remaining") == Some(0), pause.is_some());
    proxy.advance(seconds(pause.unwrap_or(0)));
    assert!(proxy.send(Request::get("/")).forwarded);
    pause
}

#[test]
fn a_pause_is_read_in_seconds_and_in_each_form_of_date() {
    for (request, pause) in [
        (asking(429, "7"), Some(7)),
        (asking(503, " 1.5 "), Some(2)),
        (asking(429, "Fri, 01 Jan 2027 00:00:30 GMT"), Some(30)),
        (asking(429, "Friday, 01-Jan-27 00:01:00 GMT"), Some(60)),
        (asking(429, "Fri Jan  1 00:00:09 2027"), Some(9)),
        (
            asking(429, "Mon, 06 Jan 2020 10:00:05 GMT")
                .origin_header("date", "Mon, 06 Jan 2020 10:00:00 GMT"),
            Some(5),
        ),
        (asking(429, "999999999999999999999999"), Some(3_600)),
        (asking(429, "Thu, 31 Dec 2026 00:00:00 GMT"), None),
        (asking(429, "-5"), None),
        (asking(429, "soon"), None),
        (asking(200, "7"), None),
        (Request::get("/").origin_status(429), None),
    ] {
        for mut proxy in in_both_scopes("", &format!(r#"{ROOMY}, "obey_retry_after": true"#)) {
            assert_eq!(
                pause_after(&mut proxy, request.clone()),
                pause,
                "{:?}",
                request.origin_headers
            );
        }
    }
}

#[test]
fn a_time_caps_the_pause_and_other_keys_go_on() {
    let fields = r#""limit": 100, "window": "1s", "obey_retry_after": "10s", "penalty": "1h""#;
    for mut proxy in in_both_scopes("", fields) {
        assert_eq!(pause_after(&mut proxy, asking(429, "60")), Some(10));
        proxy.send(asking(429, "60"));
        assert_eq!(statuses(&mut proxy, [from("192.0.2.1"), from("192.0.2.2")]), [429, 200]);
    }
}

#[test]
fn a_central_pause_stops_every_proxy_and_holds_without_the_limiter() {
    let mut fleet =
        fleet(policy(&format!(r#"{ROOMY}, "scope": "central", "obey_retry_after": true"#)));
    assert_eq!(fleet.admitted(300, &Request::get("/")), 300);
    fleet.send(asking(429, "30").on_proxy(0));
    assert_eq!(fleet.admitted(20, &Request::get("/").on_proxy(1)), 0);
    fleet.set_outage(Some(Outage::Refused));
    assert_eq!(fleet.admitted(20, &Request::get("/").on_proxy(0)), 0);
}

#[test]
fn a_proxy_that_has_heard_of_a_pause_obeys_it_behind_a_slow_limiter() {
    let mut fleet =
        fleet(policy(&format!(r#"{ROOMY}, "scope": "central", "obey_retry_after": true"#)));
    fleet.set_delay(millis(200)..=millis(200));
    fleet.send(asking(429, "30").on_proxy(0));
    fleet.advance(seconds(2));
    let elsewhere = Request::get("/").on_proxy(1);
    fleet.send(&elsewhere);
    for _ in 0..20 {
        fleet.advance(seconds(1));
        assert_eq!(fleet.admitted(2, &elsewhere), 0);
    }
    fleet.advance(seconds(8));
    assert_eq!(fleet.admitted(2, &elsewhere), 2);
}

#[test]
fn a_copied_pause_ends_soon_after_a_reset() {
    let fields =
        r#""tier": "*", "key": "api_key", "limit": 100, "window": "1h", "obey_retry_after": true"#;
    let mut fleet = fleet(policy(fields));
    let elsewhere = with_key("pro").on_proxy(1);
    fleet.send(&elsewhere);
    fleet.send(asking(429, "600").key("pro").on_proxy(0));
    fleet.set_delay(millis(200)..=millis(200));
    for _ in 0..40 {
        fleet.advance(millis(200));
        fleet.send(&elsewhere);
    }
    assert_eq!(fleet.admitted(20, &elsewhere), 0);
    fleet.advance(seconds(1));
    fleet.reset("acme");
    fleet.advance(seconds(6));
    assert_eq!(fleet.admitted(2, &elsewhere), 2);
}

#[test]
fn a_queue_holds_its_requests_through_two_pauses_and_resumes_at_its_pace() {
    for (scope, proxies) in SCOPES.into_iter().zip([1, 3]) {
        let mut fleet = Setup::new(policy(&format!("{QUEUE}, {scope}")))
            .proxies(proxies)
            .workers(2)
            .start()
            .unwrap();
        let request = |nth| {
            if [4, 12].contains(&nth) {
                asking(429, "2").takes(millis(10))
            } else {
                Request::get("/")
            }
        };
        let mut tickets: Vec<(u64, Ticket)> =
            (0..30).map(|nth| (0, fleet.begin(request(nth)))).collect();
        fleet.advance(seconds(1));
        tickets.extend((0..10).map(|_| (1_000, fleet.begin(Request::get("/")))));
        let mut times: Vec<u64> = Vec::new();
        for (sent_at, ticket) in tickets {
            let response = fleet.finish(ticket);
            assert!(response.forwarded, "{scope}: {response:?}");
            times.push(sent_at + response.delay.as_millis() as u64);
        }
        times.sort_unstable();
        let gaps: Vec<u64> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert_eq!(
            gaps.iter().filter(|gap| (2_010..=2_200).contains(*gap)).count(),
            2,
            "{scope}: {gaps:?}"
        );
        assert_eq!(
            gaps.iter().filter(|gap| (95..=105).contains(*gap)).count(),
            37,
            "{scope}: {gaps:?}"
        );
    }
}

#[test]
fn a_queue_turns_new_requests_away_during_a_long_pause() {
    for mut proxy in in_both_scopes("", QUEUE) {
        proxy.send(asking(429, "600"));
        assert_eq!(proxy.send(Request::get("/")).number("retry-after"), Some(600));
        proxy.advance(seconds(570));
        assert_eq!(proxy.send(Request::get("/")).delay.as_secs(), 30);
    }
}

#[test]
fn a_fair_queue_gives_out_no_permit_during_a_pause() {
    let fields = r#""algorithm": "concurrency", "key": "global", "limit": 2, "max_wait": "5s", "obey_retry_after": true"#;
    let mut proxy = Harness::new(policy(fields));
    proxy.send(asking(503, "3"));
    assert_eq!(proxy.send(Request::get("/")).delay, seconds(3));
}

#[test]
fn a_pause_that_begins_in_an_outage_reaches_the_fleet_afterwards() {
    let mut fleet =
        fleet(policy(&format!(r#"{ROOMY}, "scope": "central", "obey_retry_after": true"#)));
    fleet.set_outage(Some(Outage::Refused));
    fleet.send(asking(429, "600").on_proxy(0));
    fleet.advance(seconds(10));
    fleet.set_outage(None);
    fleet.advance(seconds(10));
    assert_eq!(fleet.send(Request::get("/").on_proxy(1)).number("retry-after"), Some(580));
}

#[test]
fn a_step_back_of_the_clock_does_not_lengthen_a_pause_that_has_yet_to_be_reported() {
    let mut fleet =
        fleet(policy(&format!(r#"{ROOMY}, "scope": "central", "obey_retry_after": true"#)));
    fleet.set_outage(Some(Outage::Refused));
    fleet.send(asking(429, "600").on_proxy(0));
    fleet.set_clock(fleet.now() - seconds(1_000));
    fleet.set_outage(None);
    fleet.advance(seconds(20));
    let pause = fleet.send(Request::get("/").on_proxy(1)).number("retry-after");
    assert!(pause.is_some_and(|pause| pause <= 600), "{pause:?}");
}

#[test]
fn a_central_queue_is_held_although_the_limiter_has_lost_its_counter() {
    let store = tempfile::tempdir().unwrap();
    let setup = Setup::new(policy(&format!(r#"{QUEUE}, "scope": "central""#))).proxies(2);
    let mut fleet = setup.store(store.path()).start().unwrap();
    fleet.send(asking(429, "30").on_proxy(0));
    fleet.advance(seconds(1));
    fleet.kill_limiter();
    fleet.start_limiter();
    assert_eq!(fleet.send(Request::get("/").on_proxy(1)).delay.as_secs(), 29);
}

#[test]
fn requests_that_wait_under_another_policy_are_not_forwarded_in_a_pause() {
    let mut proxy = Harness::new(format!(
        r#"{{"policies": [{{{ROOMY}, "obey_retry_after": true}},
            {{"algorithm": "concurrency", "key": "global", "limit": 1, "max_wait": "5s"}}]}}"#
    ));
    proxy.begin(asking(429, "30").takes(millis(100)));
    let waiting = at_once(&mut proxy, 5, &Request::get("/"));
    assert!(waiting.iter().all(|response| response.number("retry-after") == Some(30)));
}

#[test]
fn a_request_that_a_pause_stops_after_its_call_is_not_billed() {
    let mut fleet = Setup::new(format!(
        r#"{{"policies": [{{"name": "quota", "tier": "*", "limit": 400, "window": "month"}},
            {{{ROOMY}, "scope": "central", "obey_retry_after": true}}]}}"#
    ))
    .keys(KEYS)
    .start()
    .unwrap();
    fleet.set_delay(millis(10)..=millis(10));
    fleet.begin(asking(429, "30").key("pro").takes(millis(100)));
    fleet.advance(millis(105));
    assert_eq!(fleet.send(with_key("pro")).status, 429);
    fleet.advance(seconds(5));
    assert_eq!(fleet.billed("acme", "quota")[0].used(), 1);
}

#[test]
fn a_reset_ends_a_pause() {
    let fields = r#""tier": "*", "limit": 100, "window": "1s", "obey_retry_after": true"#;
    let mut fleet = fleet(policy(fields));
    fleet.send(asking(429, "600").key("pro"));
    assert_eq!(fleet.admitted(4, &with_key("pro")), 0);
    fleet.reset("acme");
    fleet.advance(seconds(10));
    assert_eq!(fleet.admitted(4, &with_key("pro")), 4);
}
