//! `max_wait` on a `concurrency` policy.

use levee_host_test::{Response, Setup, Ticket};

use super::*;

fn exports(fields: &str) -> String {
    policy(&format!(r#""name": "exports", "algorithm": "concurrency", "key": "global", {fields}"#))
}

fn proxy(fields: &str, workers: usize) -> Harness {
    Setup::new(exports(fields)).keys(KEYS).workers(workers).start().unwrap()
}

/// Has each request sent `backlog` times at once, and returns how many of each were forwarded within `time`.
fn forwarded_within<const N: usize>(
    proxy: &mut Harness,
    requests: [Request; N],
    backlog: usize,
    time: Duration,
) -> [usize; N] {
    let tickets = requests
        .map(|request| (0..backlog).map(|_| proxy.begin(&request)).collect::<Vec<Ticket>>());
    proxy.advance(time);
    tickets.map(|own| {
        own.into_iter()
            .filter_map(|ticket| proxy.answer(ticket))
            .filter(|one| one.forwarded)
            .count()
    })
}

#[test]
fn weights_of_four_and_one_give_those_shares_across_workers() {
    let taking = |key| with_key(key).takes(millis(20));
    let spread = [taking("pro"), taking("free-1")];
    let apart = [taking("pro").on_worker(0), taking("free-1").on_worker(3)];
    for (requests, limit) in [(spread.clone(), 8), (apart.clone(), 8), (spread, 1), (apart, 2)] {
        let mut proxy =
            proxy(&format!(r#""limit": {limit}, "max_wait": "1m", "weights": {{"pro": 4}}"#), 4);
        let [pro, free] = forwarded_within(&mut proxy, requests, 2_500, seconds(40 / limit));
        let ratio = pro as f64 / free as f64;
        assert!((3.6..=4.4).contains(&ratio), "{pro} and {free} under a limit of {limit}");
        assert!(pro + free >= 1_750, "only {pro} and {free} of 2,000");
    }
}

#[test]
fn a_tenant_alone_uses_all_permits_and_a_newcomer_passes_its_backlog() {
    let mut proxy = proxy(r#""limit": 4, "max_wait": "1m""#, 2);
    let slow = |address| from(address).takes(millis(100));
    let [alone] = forwarded_within(&mut proxy, [slow("203.0.113.1")], 1_000, millis(5_090));
    assert_eq!(alone, 200);
    assert!(proxy.send(slow("203.0.113.2")).delay <= millis(102));
}

#[test]
fn tenants_share_the_time_for_which_permits_are_held() {
    let mut proxy = proxy(r#""limit": 4, "max_wait": "1m", "fair_by": "header:x-team""#, 2);
    let team = |name, takes| Request::get("/").header("x-team", name).takes(millis(takes));
    let [slow, quick] =
        forwarded_within(&mut proxy, [team("a", 200), team("b", 20)], 2_500, seconds(20));
    assert!((8..=12).contains(&(quick / slow)), "{slow} and {quick}");
}

#[test]
fn a_higher_priority_goes_first_and_callers_without_an_account_last() {
    let mut proxy = proxy(r#""limit": 1, "max_wait": "1m", "priority": ["pro", "free"]"#, 3);
    let requests =
        [Request::get("/"), with_key("free-1"), with_key("pro")].map(|one| one.takes(millis(100)));
    assert_eq!(forwarded_within(&mut proxy, requests, 20, millis(3_190)), [1, 10, 20]);
}

#[test]
fn a_stream_of_newcomers_does_not_starve_a_tenant_with_a_backlog() {
    let mut proxy = proxy(r#""limit": 2, "max_wait": "1m""#, 2);
    let backlog: Vec<Ticket> =
        (0..500).map(|_| proxy.begin(from("203.0.113.1").takes(millis(50)))).collect();
    for number in 0..400 {
        proxy.begin(stranger(number).takes(millis(50)));
        proxy.advance(millis(25));
    }
    let served = backlog.into_iter().filter(|ticket| proxy.has_answer(*ticket)).count();
    assert!(served >= 15, "{served}");
}

#[test]
fn a_request_is_refused_when_its_wait_is_over() {
    let mut proxy = proxy(r#""limit": 1, "max_wait": "250ms""#, 1);
    let responses = at_once(&mut proxy, 4, &Request::get("/").takes(millis(100)));
    let seen: Vec<(u16, u128)> =
        responses.iter().map(|one| (one.status, one.delay.as_millis() / 10)).collect();
    assert_eq!(seen, [(200, 0), (200, 10), (200, 20), (429, 25)]);
    assert_eq!(responses[3].header("retry-after"), Some("1"));
}

#[test]
fn a_client_that_leaves_is_never_forwarded_and_is_not_charged() {
    let quota = r#"{"name": "quota", "tier": "*", "limit": 100, "window": "month"}"#;
    let queue = r#"{"algorithm": "concurrency", "key": "global", "limit": 1, "max_wait": "1m"}"#;
    let mut proxy =
        Setup::new(format!(r#"{{"usage_path": "/usage", "policies": [{quota}, {queue}]}}"#))
            .keys(KEYS)
            .start()
            .unwrap();
    let responses =
        at_once(&mut proxy, 5, &with_key("pro").takes(seconds(2)).leaves_after(seconds(1)));
    assert!(responses[0].forwarded);
    let first = proxy.begin(with_key("pro").takes(seconds(5)));
    proxy.advance(seconds(1));
    assert!(!proxy.send(with_key("pro").leaves_after(seconds(1))).forwarded);
    proxy.finish(first);
    let forwarded = responses.iter().filter(|response| response.forwarded).count() as u64;
    assert_eq!(charged(&mut proxy, "pro"), forwarded + 1);
}

#[test]
fn one_tenant_cannot_fill_the_queue_and_a_full_queue_makes_room_for_a_higher_priority() {
    let mut proxy = proxy(r#""limit": 1, "max_wait": "1m", "priority": "pro""#, 1);
    let slow = |request: Request| request.takes(seconds(30));
    let refused = |proxy: &mut Harness, tickets: Vec<Ticket>| {
        proxy.advance(millis(10));
        tickets
            .into_iter()
            .filter_map(|ticket| proxy.answer(ticket))
            .filter(|one: &Response| one.status == 429)
            .count()
    };
    let own = (0..6_001).map(|_| proxy.begin(slow(from("203.0.113.1")))).collect();
    assert_eq!(refused(&mut proxy, own), 1_000);
    let others = (0..6_000).map(|number| proxy.begin(slow(stranger(number)))).collect();
    assert_eq!(refused(&mut proxy, others), 1_000);
    assert_eq!(proxy.send(with_key("pro")).status, 200);
}

#[test]
fn a_worker_that_dies_with_a_claim_holds_up_nobody() {
    let mut proxy = proxy(r#""limit": 1, "max_wait": "1m", "priority": "pro""#, 2);
    let running = proxy.begin(Request::get("/").takes(seconds(1)).on_worker(0));
    proxy.begin(with_key("pro").on_worker(1));
    let waiting = proxy.begin(Request::get("/").on_worker(0));
    proxy.advance(millis(500));
    proxy.crash_worker(0, 1);
    proxy.finish(running);
    assert!(proxy.finish(waiting).delay < millis(1_010));
}

#[test]
fn fields_that_cannot_work_are_errors() {
    let concurrency = r#""algorithm": "concurrency", "limit": 1"#;
    for (fields, message) in [
        (format!(r#"{concurrency}, "weights": {{"pro": 4}}"#), "no request waits"),
        (
            format!(r#"{concurrency}, "max_wait": "1s", "scope": "central""#),
            r#"needs "scope": "proxy""#,
        ),
        (format!(r#"{concurrency}, "max_wait": "1s", "weights": {{"pro": 0}}"#), "from 0.01"),
        (format!(r#"{concurrency}, "max_wait": 5"#), "needs a unit"),
        (format!(r#"{ONE_A_MINUTE}, "max_wait": "1s""#), "have permits to wait for"),
    ] {
        let said = rejection(&fields);
        assert!(said.contains(message), "{said}");
    }
}
