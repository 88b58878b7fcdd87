//! Pauses, distinct values and reputation in Envoy, with two limiters on Valkey.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use levee_host_test::Request;
use levee_test_support::{Burst, Origin, Valkey, admitted, wait_until};

use crate::rig::{Folder, Limiter, Site, checkout};

struct Fleet {
    sites: [Site; 2],
    _limiters: [Limiter; 2],
    _valkey: Valkey,
}

/// The long timeout keeps a busy machine from counting as an outage.
fn fleet(policies: &str, options: &str) -> Fleet {
    let file = format!(r#"{{"central": {{"timeout": "5s"}}, "policies": {policies}}}"#);
    let valkey = Valkey::start("");
    let store = format!("--store {}", valkey.url());
    let limiters =
        [(); 2].map(|()| Limiter::start_in(Folder::with(&[("levee.json", &file)]), &store));
    let site = |limiter: &Limiter| {
        Site::exported_with(
            &format!("--limiter {} {options}", limiter.address),
            &file,
            2,
            |yaml, _| yaml,
        )
    };
    Fleet { sites: limiters.each_ref().map(site), _limiters: limiters, _valkey: valkey }
}

#[test]
fn a_provider_sees_no_request_during_its_pause_and_then_all_that_were_held() {
    const PAUSE: Duration = Duration::from_secs(4);
    let arrivals = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&arrivals);
    let provider = Origin::serve(move || async move {
        let mut seen = seen.lock().unwrap();
        seen.push(Instant::now());
        let status = if seen.len() == 5 { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK };
        (status, [("retry-after", PAUSE.as_secs().to_string())])
    });
    let recipe = std::fs::read_to_string(checkout().join("envoy-example/egress.json")).unwrap();
    let policies =
        serde_json::from_str::<serde_json::Value>(&recipe).unwrap()["policies"].to_string();
    let fleet = fleet(&policies, &format!("--upstream {}", provider.address));
    let mut bursts = fleet.sites.each_ref().map(|site| Burst::to(site.address));
    bursts.iter_mut().for_each(|burst| burst.send_http2(20, &Request::get("/")));
    assert_eq!(bursts.map(|burst| burst.responses().len()), [20, 20]);

    let arrivals = arrivals.lock().unwrap();
    assert_eq!(arrivals.len(), 40);
    // Requests of the first second may have been under way.
    let in_pause = arrivals[4] + Duration::from_secs(1)..arrivals[4] + PAUSE;
    assert_eq!(arrivals.iter().filter(|arrival| in_pause.contains(*arrival)).count(), 0);
    assert!(arrivals[39] >= in_pause.end + Duration::from_secs(2), "the queue resumed in a burst");
}

#[test]
fn two_replicas_admit_exactly_the_limit_of_distinct_values() {
    let fleet = fleet(
        r#"[{"name": "names", "scope": "central", "limit": 25, "window": "300d", "count": {"distinct": "path"}}]"#,
        "",
    );
    let mut bursts = fleet.sites.each_ref().map(|site| Burst::to(site.address));
    let path = |number| Request::get(format!("/{number}"));
    for number in 0..120 {
        bursts[number % 2].send_http1(2, &path(number / 2));
    }
    let responses = bursts.into_iter().flat_map(Burst::responses);
    assert_eq!(responses.filter(|response| response.forwarded).count(), 4 * 25);
    assert_eq!((0..60).filter(|number| fleet.sites[0].send(&path(*number)).forwarded).count(), 25);
}

#[test]
fn a_limit_that_was_earned_at_one_replica_holds_at_the_other() {
    let policy = r#"[{"name": "earned", "scope": "central", "limit": 1000, "window": "500ms", "algorithm": "fixed_window",
        "advertise": true, "strict": true, "reputation": {"max_limit": 1001, "multiple": 1000, "memory": "20s"}}]"#;
    let fleet = fleet(policy, "");
    let limit = |site: &Site| site.send(&Request::get("/")).number("x-ratelimit-limit");
    assert_eq!(limit(&fleet.sites[1]), Some(1_000));
    wait_until("the limit has grown", || {
        admitted(fleet.sites[0].address, 2, &Request::get("/"));
        limit(&fleet.sites[0]) == Some(1_001)
    });
    assert_eq!(limit(&fleet.sites[1]), Some(1_001));
}
