//! A second world, for the policies that follow the origin and its clients. Each has a route of its own,
//! and one quota covers them all.

use std::collections::{BTreeMap, BTreeSet};
use std::time::UNIX_EPOCH;

use levee_host_test::{Harness, Outage, Request, Response, Setup};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use serde_json::{Value, json};

use crate::{ensure, millis};

const KEYS: &str = r#"{"keys": [{"key": "0", "account": "0", "tier": "pro"}, {"key": "1", "account": "1", "tier": "free"}]}"#;
const ROUTES: [&str; 5] = ["adaptive", "fair", "obeying", "distinct", "earning"];
/// Times are in milliseconds.
const WINDOW: u64 = 1_000;
const MAX_WAIT: u64 = 300;
const PAUSE: u64 = 1_000;
/// For a request to be decided, or for news to go from one proxy through the limiter to another.
const SETTLING: u64 = 25;

#[derive(Debug)]
struct Setting {
    proxies: usize,
    workers: usize,
    limit: u64,
    scope: &'static str,
    is_paced: bool,
    /// Whether workers crash, the limiter goes away and the clock steps. Only endings are then checked.
    is_stormy: bool,
}

#[derive(Debug)]
struct Sent {
    route: &'static str,
    account: usize,
    proxy: usize,
    value: u64,
    at: u64,
    takes: u64,
    patience: Option<u64>,
    asks_for_pause: bool,
    response: Response,
}

impl Sent {
    fn decided_at(&self) -> u64 {
        self.at + self.response.delay.as_millis() as u64
    }

    fn left_at(&self) -> u64 {
        self.patience.map_or(u64::MAX, |patience| self.at + patience)
    }
}

pub fn simulate(seed: u64) {
    let mut random = Pcg64Mcg::seed_from_u64(seed);
    let setting = Setting {
        proxies: random.random_range(1..3),
        workers: random.random_range(1..4),
        limit: random.random_range(1..8),
        scope: ["proxy", "central"].choose(&mut random).unwrap(),
        is_paced: random.random(),
        is_stormy: seed.is_multiple_of(3),
    };
    let setup =
        Setup::new(file(&setting, 0)).keys(KEYS).proxies(setting.proxies).workers(setting.workers);
    let mut fleet = setup.seed(seed).swap_conflicts(random.random_range(0.0..0.3)).start().unwrap();
    fleet.set_delay(millis(0)..=millis(2));
    let sent = live(&setting, &mut fleet, &mut random);
    let mut checks = vec![check_endings(&sent), check_permits_are_free(&setting, &mut fleet)];
    if !setting.is_stormy {
        checks.extend([check_charges(&sent, &fleet), check_permits(&setting, &sent)]);
        checks.extend([
            check_pauses(&setting, &sent),
            check_values(&setting, &sent),
            check_reputation(&setting, &sent),
            check_headroom_is_earned(&setting, &mut fleet),
        ]);
    }
    if let Err(fault) = checks.into_iter().collect::<Result<(), String>>() {
        panic!("seed {seed}: {fault}\n{setting:?}");
    }
}

/// Versions differ in nothing that should matter.
fn file(setting: &Setting, version: usize) -> String {
    let Setting { limit, scope, .. } = *setting;
    let (window, wait) = (format!("{WINDOW}ms"), format!("{MAX_WAIT}ms"));
    let (algorithm, rate, burst) =
        if setting.is_paced { ("leaky_bucket", 50, 20) } else { ("token_bucket", 1_000, 0) };
    let mut policies = vec![
        json!({"algorithm": "adaptive", "limit": limit, "priority": "pro"}),
        json!({"algorithm": "concurrency", "key": "global", "limit": limit, "ttl": "5s", "max_wait": wait, "weights": {"pro": 3}}),
        json!({"scope": scope, "key": "global", "algorithm": algorithm, "limit": rate, "burst": burst, "window": window, "obey_retry_after": true}),
        json!({"scope": scope, "key": "account", "limit": limit, "window": window, "count": {"distinct": "query:value"}}),
        json!({"tier": "*", "algorithm": "fixed_window", "limit": limit, "window": window, "reputation": {"max_limit": 2 * limit, "memory": "2s"}}),
    ];
    for (policy, name) in policies.iter_mut().zip(ROUTES) {
        (policy["name"], policy["route"]) = (name.into(), format!("/{name}").into());
    }
    policies.push(json!({"name": "quota", "tier": "*", "limit": 1_000_000, "window": "month"}));
    json!({"exempt": format!("10.0.0.{version}"), "policies": Value::from(policies)}).to_string()
}

fn live(setting: &Setting, fleet: &mut Harness, random: &mut Pcg64Mcg) -> Vec<Sent> {
    let (mut now, mut open) = (0, Vec::new());
    for spell in 0..20 {
        let (proxy, worker) =
            (random.random_range(0..setting.proxies), random.random_range(0..setting.workers));
        match random.random_range(0..12) {
            0 => fleet.reload(file(setting, spell)).unwrap(),
            _ if !setting.is_stormy => {}
            1 => fleet.crash_worker(proxy, worker),
            2 => fleet.set_outage(Outage::ALL.choose(random).copied()),
            3 => fleet.set_clock(fleet.now() - millis(*[500, 3_600_000].choose(random).unwrap())),
            4 => fleet.set_clock(fleet.now() + millis(3_600_000)),
            _ => fleet.set_outage(None),
        }
        let (route, gap) = (*ROUTES.choose(random).unwrap(), *[1, 10, 60].choose(random).unwrap());
        for _ in 0..random.random_range(1..50) {
            let sent = Sent {
                route,
                account: random.random_range(0..2),
                proxy: random.random_range(0..setting.proxies),
                value: random.random_range(0..10),
                at: now,
                takes: random.random_range(1..150),
                patience: (route != "distinct" && random.random_bool(0.1))
                    .then(|| random.random_range(1..200)),
                asks_for_pause: random.random_bool(0.02),
                response: Response::default(),
            };
            open.push((fleet.begin(request(&sent)), sent));
            let pause = random.random_range(0..=gap);
            fleet.advance(millis(pause));
            now += pause;
        }
    }
    fleet.set_outage(None);
    fleet.advance(millis(70_000));
    let answered = |(ticket, sent)| Sent {
        response: fleet.answer(ticket).expect("a request never ends"),
        ..sent
    };
    open.into_iter().map(answered).collect()
}

fn request(sent: &Sent) -> Request {
    let request = Request::get(format!("/{}?value={}", sent.route, sent.value))
        .key(&sent.account.to_string());
    let request = Request {
        patience: sent.patience.map(millis),
        ..request.on_proxy(sent.proxy).takes(millis(sent.takes))
    };
    if sent.asks_for_pause {
        request.origin_status(429).origin_header("retry-after", (PAUSE / 1_000).to_string())
    } else {
        request
    }
}

fn on<'a>(sent: &'a [Sent], route: &'a str) -> impl Iterator<Item = &'a Sent> + Clone {
    sent.iter().filter(move |sent| sent.route == route)
}

fn check_endings(all: &[Sent]) -> Result<(), String> {
    all.iter().try_for_each(|sent| {
        let Response { status, forwarded, policy, .. } = &sent.response;
        let refusal = if sent.route == "adaptive" { 503 } else { 429 };
        let has_cause = *forwarded
            || *status == 0
            || (*status == refusal && policy.as_deref() == Some(sent.route));
        ensure(has_cause && (!forwarded || sent.decided_at() <= sent.left_at()), || {
            format!("a wrong ending: {sent:?}")
        })
    })
}

fn check_permits_are_free(setting: &Setting, fleet: &mut Harness) -> Result<(), String> {
    let request = Request::get("/fair").key("0").on_proxy(0).takes(millis(2 * MAX_WAIT));
    // After a step back of the clock, a dead worker's permits lapse up to one and a half times the
    // `ttl` after they are next seen.
    fleet.send(&request);
    fleet.advance(millis(8_000));
    // Clients that leave before their responses give their permits back at once.
    for _ in 0..setting.limit {
        fleet.send(request.clone().leaves_after(millis(2 * SETTLING)));
    }
    let tickets: Vec<_> = (0..setting.limit + 2).map(|_| fleet.begin(&request)).collect();
    let free = tickets.into_iter().filter(|ticket| fleet.finish(*ticket).forwarded).count() as u64;
    fleet.advance(millis(2_000));
    ensure(free == setting.limit, || format!("{free} permits are free in the end"))
}

/// The second account is left alone by the search for free permits.
fn check_charges(all: &[Sent], fleet: &Harness) -> Result<(), String> {
    let own = all.iter().filter(|sent| sent.account == 1);
    let served = own.filter(|sent| sent.response.forwarded).count() as u64;
    let billed: u64 = fleet.billed("1", "quota").iter().map(|period| period.used()).sum();
    ensure(billed == served, || format!("{billed} were billed, and {served} served"))
}

fn check_permits(setting: &Setting, all: &[Sent]) -> Result<(), String> {
    for route in ["fair", "adaptive"] {
        let forwarded = on(all, route).filter(|sent| sent.response.forwarded);
        for sent in forwarded.clone() {
            let now = sent.decided_at();
            let is_in_flight = |other: &&Sent| {
                let end = other.left_at().min(other.decided_at() + other.takes);
                other.proxy == sent.proxy
                    && (other.decided_at()..end).contains(&now)
                    && end > now + 1
            };
            let in_flight = forwarded.clone().filter(is_in_flight).count() as u64;
            ensure(in_flight <= setting.limit, || {
                format!("{in_flight} were in flight on {route} at {now}")
            })?;
        }
    }
    on(all, "fair").try_for_each(|sent| {
        let waited = sent.decided_at() - sent.at;
        let least = if sent.response.policy.is_some() { MAX_WAIT - 1 } else { 0 };
        ensure((least..=MAX_WAIT + SETTLING).contains(&waited), || {
            format!("a wrong wait: {sent:?}")
        })
    })
}

fn check_pauses(setting: &Setting, all: &[Sent]) -> Result<(), String> {
    let forwarded = on(all, "obeying").filter(|sent| sent.response.forwarded);
    for asker in forwarded.clone().filter(|sent| sent.response.status == 429) {
        let start = asker.decided_at() + asker.takes;
        let shares_counter = |sent: &&Sent| setting.scope == "central" || sent.proxy == asker.proxy;
        let is_in_pause =
            |sent: &&Sent| (start + SETTLING..start + PAUSE - 2).contains(&sent.decided_at());
        if let Some(sent) = forwarded.clone().filter(shares_counter).find(is_in_pause) {
            return Err(format!("a request went out in the pause from {start}: {sent:?}"));
        }
    }
    Ok(())
}

/// The requests on a route whose window is beyond doubt, by that window, their account and their counter's keeper.
fn by_counter<'a>(
    all: &'a [Sent],
    route: &'a str,
    is_central: bool,
) -> BTreeMap<[u64; 3], Vec<&'a Sent>> {
    let mut counters: BTreeMap<_, Vec<&Sent>> = BTreeMap::new();
    for sent in on(all, route).filter(|sent| sent.at / WINDOW == (sent.decided_at() + 1) / WINDOW) {
        let keeper = if is_central { 0 } else { sent.proxy };
        counters
            .entry([sent.at / WINDOW, sent.account as u64, keeper as u64])
            .or_default()
            .push(sent);
    }
    counters
}

fn check_values(setting: &Setting, all: &[Sent]) -> Result<(), String> {
    for (counter, requests) in by_counter(all, "distinct", setting.scope == "central") {
        let admitted = requests.iter().filter(|sent| sent.response.forwarded);
        let values: BTreeSet<u64> = admitted.clone().map(|sent| sent.value).collect();
        ensure(values.len() as u64 <= setting.limit, || {
            format!("{counter:?} admitted {values:?}")
        })?;
        for refused in requests.iter().filter(|sent| !sent.response.forwarded) {
            let was_admitted = admitted
                .clone()
                .any(|sent| sent.value == refused.value && sent.decided_at() < refused.at);
            ensure(!was_admitted, || {
                format!("a value that had been admitted was refused: {refused:?}")
            })?;
        }
    }
    Ok(())
}

fn check_reputation(setting: &Setting, all: &[Sent]) -> Result<(), String> {
    by_counter(all, "earning", true).into_iter().try_for_each(|(counter, requests)| {
        let admitted = requests.iter().filter(|sent| sent.response.forwarded).count() as u64;
        let most = if counter[0] == 0 { setting.limit } else { 2 * setting.limit };
        ensure(admitted <= most, || format!("{counter:?} admitted {admitted}"))
    })
}

/// A client that has used its limit in each window, and never passed it, gets `max_limit` and no more.
fn check_headroom_is_earned(setting: &Setting, fleet: &mut Harness) -> Result<(), String> {
    let request = Request::get("/earning").key("0");
    let mut admitted_in_next_window = |requests: u64| {
        let now = fleet.now().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64;
        fleet.advance(millis(WINDOW - now % WINDOW));
        fleet.admitted(requests as usize, &request) as u64
    };
    let admitted = [1, 1, 1, 1, 4].map(|times| admitted_in_next_window(times * setting.limit));
    ensure(admitted == [1, 1, 1, 1, 2].map(|times| times * setting.limit), || {
        format!("a steady client got {admitted:?}")
    })
}
