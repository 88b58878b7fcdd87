//! Seeded runs in which clients leave, files are reloaded and processes crash, at any point.

use levee_host_test::{Outage, Setup};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::*;

const SLOTS: usize = 4;
const TTL: u64 = 60;

/// Files that differ in nothing that matters. Each request needs a slot in both scopes.
fn version(number: u32) -> String {
    let slots = format!(r#""algorithm": "concurrency", "limit": {SLOTS}, "ttl": "{TTL}s""#);
    let queue = r#""algorithm": "leaky_bucket", "limit": 10, "window": "1s", "burst": 3"#;
    format!(
        r#"{{"exempt": "10.0.0.{}", "connections": {{"concurrent": {SLOTS}}}, "policies": [
            {{"name": "here", {slots}, "except_route": "/fleet"}}, {{"name": "fleet", {slots}, "tier": "*"}},
            {{"name": "q1", "route": "/q1", {queue}}}, {{"name": "q2", "route": "/q2", {queue}, "scope": "central"}},
            {{"name": "login", "route": "/login", "limit": 3, "window": "1s", "count": {{"status": 401}}, "penalty": "1s",
              "scope": "central", "on_failure": "closed"}}]}}"#,
        number % 256
    )
}

#[derive(Clone, Copy, PartialEq, PartialOrd, Debug)]
enum Trouble {
    Reloads,
    Outages,
    Crashes,
}

fn run(seed: u64, trouble: Trouble) {
    let mut random = Pcg64Mcg::seed_from_u64(seed);
    let mut proxy = Setup::new(version(0))
        .keys(KEYS)
        .proxies(2)
        .workers(2)
        .seed(seed)
        .swap_conflicts(0.2)
        .start()
        .unwrap();
    proxy.set_delay(millis(0)..=millis(8));
    let mut sent = Vec::new();
    for step in 0..300 {
        match random.random_range(0..60) {
            0 => proxy.reload(version(step)).unwrap(),
            1 if trouble >= Trouble::Outages => {
                proxy.set_outage(Outage::ALL.choose(&mut random).copied())
            }
            2..=4 => proxy.set_outage(None),
            5 if trouble == Trouble::Crashes => match random.random_range(0..3) {
                0 => proxy.crash_proxy(random.random_range(0..2)),
                1 => proxy.crash_worker(random.random_range(0..2), random.random_range(0..2)),
                _ => {
                    proxy.kill_limiter();
                    proxy.start_limiter();
                }
            },
            _ => {
                let path =
                    *["/", "/fleet", "/q1", "/q2", "/login", ""].choose(&mut random).unwrap();
                let mut request = if path.is_empty() {
                    Request::connection()
                } else {
                    Request::get(path).key("pro")
                };
                request.origin_status = *[200, 401].choose(&mut random).unwrap();
                request.duration = millis(random.random_range(0..300));
                request.patience =
                    random.random_bool(0.4).then(|| millis(random.random_range(0..20u64).pow(2)));
                sent.push((proxy.now(), request.clone(), proxy.begin(request)));
            }
        }
        proxy.advance(millis(random.random_range(0..60)));
    }
    proxy.set_outage(None);
    proxy.advance(seconds(if trouble == Trouble::Crashes { TTL } else { 3 }));

    let mut changes = Vec::new();
    for (began, request, ticket) in sent {
        let answer =
            proxy.answer(ticket).unwrap_or_else(|| panic!("seed {seed}: a request is stranded"));
        let left = request.patience.unwrap_or(Duration::MAX);
        assert!(
            !answer.forwarded || answer.delay <= left,
            "seed {seed}: forwarded after its client left"
        );
        if answer.forwarded && !request.is_connection {
            changes.extend([
                (began + answer.delay, 1),
                (began + left.min(answer.delay + request.duration), -1),
            ]);
        }
    }
    changes.sort();
    let most = changes
        .iter()
        .scan(0, |in_flight, (_, change)| {
            *in_flight += change;
            Some(*in_flight)
        })
        .max();
    assert!(
        trouble != Trouble::Reloads || most == Some(SLOTS as i32),
        "seed {seed}: {most:?} were in flight"
    );

    for request in [with_key("pro"), Request::connection()] {
        for n in 0..2 {
            let answers =
                at_once(&mut proxy, SLOTS + 2, &request.clone().on_proxy(n).takes(seconds(1)));
            let admitted = answers.iter().filter(|answer| answer.forwarded).count();
            assert_eq!(admitted, SLOTS, "seed {seed}, {trouble:?}: the slots that were free");
            proxy.advance(seconds(1));
        }
    }
    // A replaced file stays until its calls to a limiter that hung have ended.
    proxy.advance(seconds(30));
    assert!(proxy.roots() <= 2 * (3 + 2), "seed {seed}: an old file lingers");
}

#[test]
fn no_slot_leaks_and_no_request_is_stranded() {
    for seed in 0..60 {
        for trouble in [Trouble::Reloads, Trouble::Outages, Trouble::Crashes] {
            run(seed, trouble);
        }
    }
}
