//! The core beside `governor`, `pingora-limits` and `limitador`, natively and on one thread.

use std::collections::HashMap;
use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU32;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use governor::{Quota, RateLimiter};
use levee::adapter::Peer;
use levee::worker::{Event, Setup};
use levee::{Algorithm, Config, Meter, Millis, Rule, StreamId, Timestamp, Usage, Window, Worker};
use levee_native::Memory;
use limitador::limit::Limit;

const START: Timestamp = Timestamp(1_800_000_000_000);
const QUOTA: Quota = Quota::per_second(NonZeroU32::new(1_000_000_000).unwrap());

fn one_counter(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("one counter");
    for algorithm in [Algorithm::FixedWindow, Algorithm::SlidingCounter, Algorithm::TokenBucket] {
        let rule = Rule {
            algorithm,
            limit: 1_000_000_000,
            burst: 0,
            overage: 0,
            window: Window::every(Millis::SECOND).unwrap(),
        };
        let (mut stored, mut now) = (Usage::default(), START);
        group.bench_function(algorithm.name(), |bencher| {
            bencher.iter(|| {
                now = now + Millis(1);
                let meter = Meter::read(black_box(rule), stored, now);
                if meter.wait(1).is_none() {
                    stored = black_box(meter.charge(1).usage());
                }
            })
        });
    }
    let governor = RateLimiter::direct(QUOTA);
    group.bench_function("governor", |bencher| bencher.iter(|| governor.check()));
}

fn by_address(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("by address");
    for clients in [1_000, 100_000] {
        let addresses: Vec<IpAddr> =
            (0..clients).map(|n| Ipv4Addr::from_bits(0x2000_0000 + n).into()).collect();
        let peers: Vec<Peer> =
            addresses.iter().map(|address| Peer(format!("{address}:4000").into())).collect();
        let config =
            Config::parse(br#"{"policies": [{"limit": 1000000000, "window": "1s", "burst": 0}]}"#)
                .unwrap();
        let table =
            Memory::named(&clients.to_le_bytes()).table(config.slots, [7; 16], START).unwrap();
        let (mut worker, mut peers) = (
            Worker::new(
                config,
                b"",
                table,
                Setup {
                    random: 0,
                    reports_as: None,
                    fetches_rules: false,
                    is_transient: false,
                    now: START,
                },
            ),
            peers.iter().cycle(),
        );
        group.bench_function(BenchmarkId::new("levee", clients), |bencher| {
            bencher.iter(|| {
                worker.handle(StreamId(0), Event::RequestHeaders, peers.next().unwrap(), || START)
            })
        });
        let (governor, mut addresses) = (RateLimiter::keyed(QUOTA), addresses.iter().cycle());
        group.bench_function(BenchmarkId::new("governor", clients), |bencher| {
            bencher.iter(|| governor.check_key(addresses.next().unwrap()))
        });

        let sketch = pingora_limits::rate::Rate::new(Duration::from_secs(1));
        group.bench_function(BenchmarkId::new("pingora-limits", clients), |bencher| {
            bencher.iter(|| sketch.observe(addresses.next().unwrap(), 1) <= 1_000_000_000)
        });

        let (limitador, namespace) = (limitador::RateLimiter::new(1_000_000), "bench".into());
        limitador.add_limit(Limit::new(
            "bench",
            1_000_000_000,
            1,
            [],
            ["address".try_into().unwrap()],
        ));
        group.bench_function(BenchmarkId::new("limitador", clients), |bencher| {
            bencher.iter(|| {
                let context =
                    HashMap::from([("address".to_owned(), addresses.next().unwrap().to_string())])
                        .into();
                limitador.check_rate_limited_and_update(&namespace, &context, 1).unwrap().limited
            })
        });
    }
}

criterion_group!(benches, one_counter, by_address);
criterion_main!(benches);
