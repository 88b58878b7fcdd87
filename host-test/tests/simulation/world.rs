//! One seed's run, and the record that it leaves.

use std::time::Duration;

use levee_host_test::{Harness, Outage, Request, Response, Setup};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use serde_json::Value;

use crate::limits::{self, Limit};

pub const CLIENTS: [(&str, &str); 2] = [("ann", "203.0.113.1"), ("bob", "2001:db8::2")];
const KEYS: &str = r#"{"keys": [{"key": "ann", "account": "ann", "tier": "a"}, {"key": "bob", "account": "bob", "tier": "a"}]}"#;
/// Each way, in milliseconds, while the network is well.
pub const DELAY: u64 = 4;

/// Each has reloads, swap conflicts and clients that leave.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weather {
    Calm,
    /// For one spell no call reaches the limiter, and proxies know that.
    OneOutage,
    /// Delay, loss, partitions, and crashes of workers, proxies and the limiter.
    Stormy,
    /// That, and steps of the clock.
    Unhinged,
}

/// Times are milliseconds since the start.
pub struct Sent {
    pub limit: usize,
    pub client: usize,
    pub proxy: usize,
    pub at: u64,
    pub request: Request,
    pub answer: Response,
}

pub struct World {
    pub seed: u64,
    pub weather: Weather,
    pub proxies: usize,
    pub limits: Vec<Limit>,
    pub is_meter_strict: bool,
    pub sent: Vec<Sent>,
    /// When each proxy lost its counters, and with `None` the limiter its short ones.
    pub losses: Vec<(u64, Option<usize>)>,
    /// For each client, what the meter shows in the end.
    pub charged: [u64; 2],
    /// For each concurrency policy, how many slots were free in the end.
    pub free_slots: Vec<(usize, u64)>,
}

fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

fn request(limit: usize, client: usize) -> Request {
    Request::get(format!("/{limit}")).key(CLIENTS[client].0).from(CLIENTS[client].1)
}

impl World {
    pub fn run(seed: u64) -> World {
        let random = &mut Pcg64Mcg::seed_from_u64(seed);
        let weather =
            [Weather::Calm, Weather::OneOutage, Weather::Stormy, Weather::Calm, Weather::Unhinged]
                [seed as usize % 5];
        let limits: Vec<Limit> =
            (0..random.random_range(1..4)).map(|_| Limit::random(random)).collect();
        let (proxies, workers, is_meter_strict) =
            (random.random_range(1..4), random.random_range(1..4), random.random_bool(0.3));
        let mut world = World {
            seed,
            weather,
            proxies,
            limits,
            is_meter_strict,
            sent: Vec::new(),
            losses: Vec::new(),
            charged: [0; 2],
            free_slots: Vec::new(),
        };

        let folder = tempfile::tempdir().unwrap();
        let setup = Setup::new(world.file(0))
            .keys(KEYS)
            .proxies(proxies)
            .workers(workers)
            .seed(seed)
            .at("2027-01-15T00:00:00Z");
        let setup = if world.is_stormy() { setup.store(folder.path()) } else { setup };
        let mut fleet = setup.swap_conflicts(random.random_range(0.0..0.3)).start().unwrap();
        mend(&mut fleet);

        let (mut now, mut tickets) = (0, Vec::new());
        for spell in 0..24 {
            world.trouble(&mut fleet, random, spell, now, workers);
            let (limit, gap) = (
                random.random_range(0..world.limits.len()),
                *[1, 4, 15, 60].choose(random).unwrap(),
            );
            for _ in 0..random.random_range(1..60) {
                let (client, proxy) =
                    (usize::from(random.random_bool(0.2)), random.random_range(0..proxies));
                let request = world.vary(request(limit, client).on_proxy(proxy), limit, random);
                tickets.push(fleet.begin(&request));
                world.sent.push(Sent {
                    limit,
                    client,
                    proxy,
                    at: now,
                    request,
                    answer: Response::default(),
                });
                let pause = random.random_range(0..=gap);
                fleet.advance(millis(pause));
                now += pause;
            }
        }

        mend(&mut fleet);
        fleet.advance(millis(70_000));
        for (sent, ticket) in world.sent.iter_mut().zip(tickets) {
            sent.answer =
                fleet.answer(ticket).unwrap_or_else(|| panic!("seed {seed}: a request never ends"));
        }
        assert_eq!(fleet.roots(), proxies * (workers + 1), "seed {seed}: an old file lingers");
        world.take_stock(&mut fleet);
        world
    }

    pub fn is_stormy(&self) -> bool {
        matches!(self.weather, Weather::Stormy | Weather::Unhinged)
    }

    fn file(&self, version: usize) -> String {
        limits::file(&self.limits, self.is_meter_strict, version)
    }

    fn vary(&self, request: Request, limit: usize, random: &mut Pcg64Mcg) -> Request {
        let takes = if random.random_bool(0.02) { 5_000 } else { 120 };
        let request = request
            .takes(millis(random.random_range(0..takes)))
            .origin_status(*[200, 401].choose(random).unwrap());
        let request = request.origin_header(
            "x-cost",
            random.random_range(0..=2 * self.limits[limit].cost).to_string(),
        );
        Request {
            patience: random.random_bool(0.1).then(|| millis(random.random_range(0..12u64).pow(2))),
            ..request
        }
    }

    fn trouble(
        &mut self,
        fleet: &mut Harness,
        random: &mut Pcg64Mcg,
        spell: usize,
        now: u64,
        workers: usize,
    ) {
        let proxy = random.random_range(0..self.proxies);
        match (self.weather, spell) {
            (Weather::OneOutage, 8) => fleet.set_outage(Outage::ALL[..3].choose(random).copied()),
            (Weather::OneOutage, 16) => mend(fleet),
            _ => {}
        }
        match random.random_range(0..16) {
            0 => fleet.reload(self.file(spell)).unwrap(),
            1 => fleet.reload_proxies(self.file(spell)).unwrap(),
            2 => fleet.reload_limiter(self.file(spell)).unwrap(),
            _ if !self.is_stormy() => {}
            3 => fleet.set_outage(Outage::ALL.choose(random).copied()),
            4 => fleet.set_loss(0.2),
            5 => fleet.set_delay(millis(0)..=millis(40)),
            6 => fleet.crash_worker(proxy, random.random_range(0..workers)),
            7 => {
                fleet.crash_proxy(proxy);
                self.losses.push((now, Some(proxy)));
            }
            8 => {
                fleet.kill_limiter();
                self.losses.push((now, None));
            }
            9 | 10 if self.weather == Weather::Unhinged => {
                let step = millis(*[500, 5_000, 3_600_000, 40_000_000].choose(random).unwrap());
                fleet.set_clock(if random.random() {
                    fleet.now() + step
                } else {
                    fleet.now() - step
                });
            }
            _ => mend(fleet),
        }
    }

    fn take_stock(&mut self, fleet: &mut Harness) {
        self.charged = CLIENTS.map(|(key, _)| {
            let statement: Value =
                serde_json::from_str(&fleet.send(Request::get("/usage").key(key)).body).unwrap();
            let meter = statement["limits"]
                .as_array()
                .unwrap()
                .iter()
                .find(|line| line["policy"] == "meter");
            meter.unwrap()["used"].as_u64().unwrap()
        });
        for (index, limit) in
            self.limits.iter().enumerate().filter(|(_, limit)| limit.algorithm == "concurrency")
        {
            if self.weather == Weather::Unhinged {
                // After a step back, a dead holder's time runs from the next request.
                fleet.send(request(index, 0).on_proxy(0));
                fleet.advance(millis(limits::TTL));
            }
            let tickets: Vec<_> = (0..limit.limit + 2)
                .map(|_| fleet.begin(request(index, 0).on_proxy(0).takes(millis(1_000))))
                .collect();
            self.free_slots.push((
                index,
                tickets.into_iter().filter(|ticket| fleet.finish(*ticket).forwarded).count() as u64,
            ));
        }
    }
}

fn mend(fleet: &mut Harness) {
    fleet.start_limiter();
    fleet.set_outage(None);
    fleet.set_loss(0.0);
    fleet.set_delay(millis(0)..=millis(DELAY));
}
