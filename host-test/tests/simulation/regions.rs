//! A third world, for `sync_every`: proxies at different distances from the limiter, and one account
//! whose traffic moves between them, so that their copies go stale.

use levee_host_test::{Harness, Outage, Request, Setup};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use serde_json::json;

use crate::{ensure, millis};

const KEYS: &str = r#"{"keys": [{"key": "k", "account": "acme", "tier": "pro"}]}"#;
/// Times are in milliseconds. This is the most that is added to a message's delay at random.
const JITTER: u64 = 5;

#[derive(Debug)]
struct Setting {
    /// One for each proxy.
    round_trips: Vec<u64>,
    workers: usize,
    interval: u64,
    limit: usize,
    /// Whether calls are lost or overdue, and the limiter goes away and is killed. The bound is then not checked.
    is_stormy: bool,
}

struct Sent {
    proxy: usize,
    at: u64,
    is_admitted: bool,
}

pub fn simulate(seed: u64) {
    let mut random = Pcg64Mcg::seed_from_u64(seed);
    let setting = Setting {
        round_trips: (0..random.random_range(1..5))
            .map(|_| random.random_range(0..150) * 2)
            .collect(),
        workers: random.random_range(1..4),
        interval: *[20, 200, 1_000].choose(&mut random).unwrap(),
        limit: random.random_range(20..600),
        is_stormy: seed.is_multiple_of(3),
    };
    let store = tempfile::tempdir().unwrap();
    let mut setup = Setup::new(file(&setting, 0)).keys(KEYS).seed(seed);
    if setting.is_stormy {
        setup = setup.store(store.path());
    }
    let setup = setup.proxies(setting.round_trips.len()).workers(setting.workers);
    let mut fleet = setup.swap_conflicts(random.random_range(0.0..0.3)).start().unwrap();
    let checked = live(&setting, &mut fleet, &mut random)
        .and_then(|sent| check_bill(&sent, &mut fleet).and_then(|()| check_bound(&setting, &sent)));
    if let Err(fault) = checked {
        panic!("seed {seed}: {fault}\n{setting:?}");
    }
}

/// Versions differ in nothing that should matter.
fn file(setting: &Setting, version: usize) -> String {
    let policy = json!({"name": "quota", "tier": "*", "limit": setting.limit, "window": "month",
        "sync_every": format!("{}ms", setting.interval)});
    json!({"exempt": format!("10.0.0.{version}"), "policies": [policy]}).to_string()
}

fn live(
    setting: &Setting,
    fleet: &mut Harness,
    random: &mut Pcg64Mcg,
) -> Result<Vec<Sent>, String> {
    let (proxies, request) = (setting.round_trips.len(), Request::get("/").key("k"));
    let mut sent = Vec::new();
    for (proxy, round_trip) in setting.round_trips.iter().enumerate() {
        let is_admitted = fleet.send(request.clone().on_proxy(proxy)).forwarded;
        sent.push(Sent { proxy, at: 0, is_admitted });
        fleet.set_round_trip(proxy, millis(*round_trip));
    }
    fleet.set_delay(millis(0)..=millis(JITTER));
    let mut now = 0;
    for spell in 1..20 {
        match random.random_range(0..10) {
            0 => fleet.reload(file(setting, spell)).unwrap(),
            _ if !setting.is_stormy => {}
            1 | 2 => fleet.set_outage(Outage::ALL.choose(random).copied()),
            3 => fleet.set_loss(0.3),
            4 => {
                fleet.kill_limiter();
                fleet.start_limiter();
            }
            5 => fleet.set_delay(millis(0)..=millis(10_000)),
            _ => recover(fleet),
        }
        let (first, gap) = (random.random_range(0..proxies), *[2, 30, 300].choose(random).unwrap());
        let used = first..=random.random_range(first..proxies);
        let idle = *[0, 0, 3_000, 20_000].choose(random).unwrap();
        for nth in 0..random.random_range(1..80) {
            let pause = if nth == 0 { idle } else { random.random_range(0..=gap) };
            fleet.advance(millis(pause));
            now += pause;
            let proxy = random.random_range(used.clone());
            let response = fleet.send(request.clone().on_proxy(proxy));
            ensure(response.delay.is_zero(), || format!("a request waited at {now}"))?;
            sent.push(Sent { proxy, at: now, is_admitted: response.forwarded });
        }
    }
    Ok(sent)
}

fn recover(fleet: &mut Harness) {
    fleet.set_outage(None);
    fleet.set_delay(millis(0)..=millis(JITTER));
}

fn admitted(sent: &[Sent]) -> usize {
    sent.iter().filter(|sent| sent.is_admitted).count()
}

fn check_bill(sent: &[Sent], fleet: &mut Harness) -> Result<(), String> {
    recover(fleet);
    fleet.set_loss(0.0);
    fleet.advance(millis(70_000));
    let billed: u64 = fleet.billed("acme", "quota").iter().map(|period| period.used()).sum();
    ensure(billed == admitted(sent) as u64, || format!("{billed} billed of {}", admitted(sent)))
}

/// The bound is that of docs/regions.md. Nobody is refused before the limit is reached either.
fn check_bound(setting: &Setting, sent: &[Sent]) -> Result<(), String> {
    let before_refusal = sent.iter().take_while(|sent| sent.is_admitted).count();
    let fair = setting.limit.min(sent.len());
    ensure(before_refusal >= fair, || format!("a refusal after {before_refusal} requests"))?;
    if setting.is_stormy {
        return Ok(());
    }
    let round_trip = setting.round_trips.iter().max().unwrap() + 2 * JITTER;
    let span = 2 * (setting.interval + round_trip);
    let busiest = |proxy| {
        let times: Vec<u64> =
            sent.iter().filter(|sent| sent.proxy == proxy).map(|sent| sent.at).collect();
        let within =
            |(nth, at): (usize, &u64)| times.partition_point(|other| *other <= at + span) - nth;
        times.iter().enumerate().map(within).max().unwrap_or(0)
    };
    let bound = match setting.round_trips.len() {
        1 => 0,
        proxies => (0..proxies).map(busiest).sum(),
    };
    let excess = admitted(sent).saturating_sub(setting.limit);
    ensure(excess <= bound, || format!("{excess} past the limit, where the bound is {bound}"))
}
