//! Adaptive limits and fair queues: whole storms in the harness, and what depends on Envoy in Envoy.

use std::time::Duration;

use levee_host_test::{Request, Setup};
use levee_test_support::storm::{self, Case, Tally};
use levee_test_support::{Burst, Connection, allow_open_files, wait_until};

use crate::rig::Site;

/// The tallies of the phases with these names.
fn play<const N: usize>(case: &Case, workers: usize, phases: [&str; N]) -> [Tally; N] {
    let setup = Setup::new(storm::POLICY).keys(storm::KEYS).proxies(case.proxies).workers(workers);
    let tallies = storm::play_in_harness(case, &mut setup.start().unwrap(), 1);
    phases.map(|phase| tallies[case.position_of(phase).unwrap()].clone())
}

fn goodput(case: &Case, storm: &Tally) -> f64 {
    storm.goodput(&case.phases[case.position_of("storm").unwrap()])
}

#[test]
fn in_a_storm_the_origin_stays_busy_and_pro_and_light_accounts_are_served() {
    let case = Case::named("usual");
    for workers in [1, 4] {
        let [calm, storm, after] = play(&case, workers, ["calm", "storm", "after"]);
        assert_eq!((calm.served_share(), after.served_share()), (1.0, 1.0));
        let slowdown = storm.median_latency_of("pro") / calm.median_latency_of("pro");
        let figures = [
            goodput(&case, &storm),
            storm.served_share_of("pro"),
            storm.served_share_of("light"),
            slowdown,
        ];
        assert!(
            figures[0] >= 0.9 && figures[1] >= 0.99 && figures[2] >= 0.95 && slowdown <= 3.0,
            "{figures:?}"
        );
    }
}

#[test]
fn other_origins_stay_up_too_and_recover_within_five_seconds() {
    for case in storm::cases() {
        let [storm, after] = play(&case, 4, ["storm", "after"]);
        let figures = [goodput(&case, &storm), storm.served_share_of("pro"), after.served_share()];
        assert!(
            figures[0] >= 0.85 && figures[1] >= 0.95 && figures[2] >= 0.99,
            "{}: {figures:?}",
            case.name
        );
    }
}

#[test]
fn the_limit_does_not_creep_under_ten_minutes_of_overload() {
    let mut case = Case::named("usual");
    let storm = storm::Phase { length: Duration::from_secs(60), ..case.phases[1] };
    let lasting = storm::Phase { name: "lasting", length: Duration::from_secs(540), ..storm };
    case.phases.splice(1..2, [lasting, storm]);
    let [calm, last_minute] = play(&case, 1, ["calm", "storm"]);
    assert!(last_minute.median_latency_of("pro") <= 3.0 * calm.median_latency_of("pro"));
    assert!(goodput(&case, &last_minute) >= 0.9);
}

#[test]
fn envoy_serves_a_burst_of_thousands_under_an_adaptive_limit() {
    allow_open_files(16_384);
    let site = Site::start(
        r#"{"policies": [{"name": "origin", "algorithm": "adaptive"}]}"#,
        2,
        |yaml, _| yaml,
    );
    let mut burst = Burst::to(site.address);
    site.send(&Request::get("/"));
    burst.send_http2(1_500, &Request::get("/"));
    burst.send_http2(1_500, &Request::post("/", "body"));
    let responses = burst.responses();
    // On a busy machine the origin may really be overloaded, so either answer is right.
    assert!(responses.iter().all(|response| response.forwarded || response.status == 503));
    assert_eq!(
        responses.iter().filter(|response| response.forwarded).count() + 1,
        site.origin.received()
    );
    assert!(site.envoy.stat("wasmcustom.levee.policy.origin.limit") > Some(0));
}

#[test]
fn envoy_sheds_past_the_ceiling_with_503() {
    let site = Site::start(
        r#"{"policies": [{"name": "origin", "algorithm": "adaptive", "limit": 1}]}"#,
        2,
        |yaml, _| yaml,
    );
    let mut slow = Connection::open(site.address, None);
    slow.write(&Request::get("/").takes(Duration::from_secs(60)));
    wait_until("the slow request is at the origin", || site.origin.received() == 1);
    let shed = site.send_logged(1, &Request::get("/"));
    assert_eq!(
        (shed.status, shed.policy.as_deref(), shed.client.as_deref()),
        (503, Some("origin"), Some("127.0.0.1"))
    );
    assert!((1..=5).contains(&shed.number("retry-after").unwrap()));
    site.wait_for_counter("levee.shed", 1);
}

#[test]
fn envoy_serves_a_backlog_in_a_fair_queue_and_never_forwards_a_client_that_has_left() {
    let policy = r#"{"policies": [{"name": "queue", "algorithm": "concurrency", "key": "global", "limit": 4, "max_wait": "1m"}]}"#;
    let site = Site::start(policy, 2, |yaml, _| yaml);
    let open = |request: &Request| {
        let mut connection = Connection::open(site.address, None);
        connection.write(request);
        connection
    };
    let holders: Vec<Connection> =
        (0..4).map(|_| open(&Request::get("/").takes(Duration::from_secs(60)))).collect();
    wait_until("all permits are held", || site.origin.received() == 4);
    let active = || site.envoy.stat("http.ingress.downstream_rq_active");
    let leavers: Vec<Connection> = (0..20).map(|_| open(&Request::get("/"))).collect();
    wait_until("the others wait", || active() == Some(24));
    drop(leavers);
    wait_until("they have left", || active() == Some(4));
    let mut burst = Burst::to(site.address);
    burst.send_http2(2_000, &Request::get("/"));
    drop(holders);
    assert!(burst.responses().iter().all(|response| response.forwarded));
    assert_eq!(site.origin.received(), 2_004);
}
