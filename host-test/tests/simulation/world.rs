//! One seed's run.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use levee_host_test::{Harness, Outage, Request, Response, Setup, Ticket};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use serde_json::Value;

use crate::callers::{self, Caller, NEIGHBOURS, NEWCOMERS};
use crate::limits::{self, Limit, Plan, SHARED_ROUTE, WATCHED_ROUTE};
use crate::millis;
use crate::record::{DELAY, Origin, Record, Route, Sent, Setting};
use crate::weather::{Fault, Trouble, Weather};

const SPELLS: usize = 24;
/// A worker holds 20,000 requests that have no key.
const FLOOD: usize = 21_000;

struct World {
    setting: Setting,
    random: Pcg64Mcg,
    fleet: Harness,
    now: u64,
    sent: Vec<(Ticket, Sent)>,
    troubles: Vec<Trouble>,
}

pub fn run(seed: u64) -> Record {
    let mut random = Pcg64Mcg::seed_from_u64(seed);
    let setting = choose_setting(seed, &mut random);
    let folder = tempfile::tempdir().unwrap();
    let setup = Setup::new(limits::file(&setting.limits, setting.plan, 0))
        .keys(callers::keys_file())
        .proxies(setting.proxies)
        .workers(setting.workers)
        .seed(seed)
        .swap_conflicts(random.random_range(0.0..0.3))
        .at("2027-01-15T00:00:00Z");
    let setup = if setting.weather.is_stormy() { setup.store(folder.path()) } else { setup };
    let fleet = setup.start().unwrap();
    let mut world =
        World { setting, random, fleet, now: 0, sent: Vec::new(), troubles: Vec::new() };
    world.live();
    world.take_stock(seed)
}

fn choose_setting(seed: u64, random: &mut Pcg64Mcg) -> Setting {
    let weather = Weather::of(seed);
    let mut limits: Vec<_> =
        (0..random.random_range(1..4)).map(|_| Limit::random(random)).collect();
    // Chance alone would rarely bring these together with the weather that tries them.
    match (weather, random.random_bool(0.25)) {
        (Weather::Calm, true) => limits[0] = Limit::login_guard(random),
        (Weather::OneOutage, true) => limits[0] = Limit::deep_bucket(random),
        _ => {}
    }
    limits::keep_queues_apart(&mut limits);
    Setting {
        weather,
        proxies: random.random_range(1..4),
        workers: random.random_range(1..4),
        limits,
        plan: *[Plan::Leased, Plan::Leased, Plan::Strict, Plan::Priced].choose(random).unwrap(),
        lookup: *[None, None, Some(20), Some(150), Some(600), Some(1_900)].choose(random).unwrap(),
        burst: if random.random_bool(0.2) { random.random_range(400..3_000) } else { 0 },
        has_flood: random.random_bool(0.02),
        has_leavers: random.random(),
    }
}

fn path(route: Route) -> String {
    match route {
        Route::Own(index) => format!("/{index}"),
        Route::Shared => SHARED_ROUTE.into(),
        Route::Watched => WATCHED_ROUTE.into(),
    }
}

impl World {
    fn live(&mut self) {
        self.mend();
        // An outage from the start meets proxies that have seen no key.
        let outage_spell = self.pick(&[0, 8, 8]);
        let burst_spell = self.random.random_range(0..SPELLS);
        for spell in 0..SPELLS {
            if self.setting.weather == Weather::OneOutage && spell == outage_spell {
                self.fail_a_dependency();
            } else if self.setting.weather == Weather::OneOutage && spell == outage_spell + 8 {
                self.mend();
                let pause = self.pick(&[0, 2_500]);
                self.advance(pause);
            }
            self.change_something(spell);
            if spell == burst_spell {
                self.send_burst();
            }
            self.send_spell();
        }
        self.mend();
        if self.setting.has_flood {
            self.advance(10_000);
            (0..FLOOD).for_each(|_| self.send(Caller::Keyless, Route::Watched, (0, 0), 0));
        }
        self.advance(70_000);
        if self.setting.weather == Weather::Unhinged {
            // A step of the clock makes a worker look idle. That tries the limiter again only a minute
            // after a lost call has run out its 30 s.
            self.advance(30_000);
        }
        self.outwait_debts_of_invented_keys();
    }

    /// An old file stays until its debts are paid. Those of unseen keys wait for their lookups, and
    /// an address whose keys are all unknown gets 50 in ten seconds.
    fn outwait_debts_of_invented_keys(&mut self) {
        let invented = self.sent.iter().filter(|(_, sent)| sent.caller == Caller::Inventor).count();
        for _ in 0..invented / 50 {
            if self.setting.lookup.is_some() && self.has_old_file() {
                self.advance(10_000);
            }
        }
    }

    fn has_old_file(&self) -> bool {
        self.fleet.roots() != self.setting.proxies * (self.setting.workers + 1)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).unwrap()
    }

    fn pick_route(&mut self) -> Route {
        match self.random.random_range(0..20) {
            0 => Route::Watched,
            1..6 => Route::Shared,
            _ => Route::Own(self.random.random_range(0..self.setting.limits.len())),
        }
    }

    fn pick_worker(&mut self) -> (usize, usize) {
        let proxy = self.random.random_range(0..self.setting.proxies);
        (proxy, self.random.random_range(0..self.setting.workers))
    }

    fn pick_caller(&mut self) -> Caller {
        match self.random.random_range(0..100) {
            0..64 => Caller::Regular(0),
            64..80 => Caller::Regular(1),
            80..84 => Caller::Newcomer(self.random.random_range(0..NEWCOMERS)),
            84..86 => Caller::Neighbour(self.random.random_range(0..NEIGHBOURS)),
            86..88 => Caller::Mistyper,
            88..92 => Caller::Keyless,
            _ => Caller::Inventor,
        }
    }

    fn advance(&mut self, by: u64) {
        self.fleet.advance(millis(by));
        self.now += by;
    }

    fn send_spell(&mut self) {
        let (route, gap) = (self.pick_route(), self.pick(&[1, 4, 15, 60]));
        if self.random.random_bool(0.02) {
            for number in 0..NEWCOMERS {
                let worker = self.pick_worker();
                self.send(Caller::Newcomer(number), route, worker, 120);
            }
        }
        // A slow spell's answers take longer than most buckets take to refill.
        let slowest = if self.random.random_bool(0.15) { 4_000 } else { 120 };
        for _ in 0..self.random.random_range(1..70) {
            let (caller, worker) = (self.pick_caller(), self.pick_worker());
            let slowest = if self.random.random_bool(0.02) { 5_000 } else { slowest };
            self.send(caller, route, worker, slowest);
            let pause = self.random.random_range(0..=gap);
            self.advance(pause);
        }
    }

    /// As on one HTTP/2 connection, it all goes to one worker.
    fn send_burst(&mut self) {
        let caller = self.pick(&[Caller::Regular(0), Caller::Keyless, Caller::Inventor]);
        let (route, worker, slowest) =
            (self.pick_route(), self.pick_worker(), self.pick(&[0, 120]));
        (0..self.setting.burst).for_each(|_| self.send(caller, route, worker, slowest));
    }

    fn send(
        &mut self,
        caller: Caller,
        route: Route,
        (proxy, worker): (usize, usize),
        slowest: u64,
    ) {
        let costs = self.setting.limits_on(route).map(|(_, limit)| limit.cost);
        let dearest = 2 * costs.min().unwrap_or(1);
        let origin = Origin {
            takes: self.random.random_range(0..=slowest),
            status: self.pick(&[200, 401]),
            cost: self.random.random_range(0..=dearest),
            units: self.random.random_range(0..=2 * limits::UP_FRONT),
        };
        let leaves = self.setting.has_leavers && self.random.random_bool(0.1);
        let patience = leaves.then(|| self.random.random_range(0..12u64).pow(2));
        let request = caller
            .request(&path(route), self.sent.len())
            .on_proxy(proxy)
            .on_worker(worker)
            .takes(millis(origin.takes))
            .origin_status(origin.status)
            .origin_header("x-cost", origin.cost.to_string())
            .origin_header("x-units", origin.units.to_string());
        let ticket = self.fleet.begin(Request { patience: patience.map(millis), ..request });
        let (at, answer) = (self.now, Response::default());
        self.sent
            .push((ticket, Sent { route, caller, proxy, worker, at, patience, origin, answer }));
    }

    fn change_something(&mut self, spell: usize) {
        let file = || limits::file(&self.setting.limits, self.setting.plan, spell);
        let weather = self.setting.weather;
        match self.random.random_range(0..20) {
            0 => self.fleet.reload(file()).unwrap(),
            1 => self.fleet.reload_proxies(file()).unwrap(),
            2 => self.fleet.reload_limiter(file()).unwrap(),
            3..7 if weather == Weather::Slow => self.slow_down(),
            7..9 if weather == Weather::Slow => self.mend(),
            _ if !weather.is_stormy() => {}
            3 => self.fail_a_dependency(),
            4 => self.slow_down(),
            5 => {
                let outage = self.pick(&Outage::ALL[3..]);
                self.fleet.set_outage(Some(outage));
                self.note(Fault::LostCalls);
            }
            6 => {
                self.fleet.set_loss(0.2);
                self.note(Fault::LostCalls);
            }
            7 => {
                let (proxy, worker) = self.pick_worker();
                self.fleet.crash_worker(proxy, worker);
                self.note(Fault::WorkerCrash { proxy, worker });
            }
            8 => {
                let (proxy, _) = self.pick_worker();
                self.fleet.crash_proxy(proxy);
                self.note(Fault::ProxyCrash { proxy });
            }
            9 => {
                self.fleet.kill_limiter();
                self.note(Fault::LimiterKilled);
            }
            10 | 11 if weather == Weather::Unhinged => {
                let (step, now) =
                    (millis(self.pick(&[500, 5_000, 3_600_000, 40_000_000])), self.fleet.now());
                self.fleet.set_clock(if self.random.random() { now + step } else { now - step });
                self.note(Fault::ClockStep);
            }
            // In a lull all is settled, so that the next loss can excuse nothing before it.
            12..16 => {
                self.mend();
                self.advance(15_000);
            }
            _ => self.mend(),
        }
    }

    fn fail_a_dependency(&mut self) {
        match self.random.random_range(0..4) {
            0 if self.setting.lookup.is_some() => {
                self.fleet.set_lookup_delay(Duration::MAX..=Duration::MAX);
                self.note(Fault::DirectoryFailing);
            }
            1 => {
                self.fleet.set_store_failing(true);
                self.note(Fault::StoreFailing);
            }
            _ => {
                let outage = self.pick(&Outage::ALL[..3]);
                self.fleet.set_outage(Some(outage));
                self.note(Fault::LimiterAway);
            }
        }
    }

    /// Together the delays stay under the four seconds for which a call runs on.
    fn slow_down(&mut self) {
        if self.random.random() {
            let each_way = self.pick(&[25, 40, 100, 600]);
            self.fleet.set_delay(millis(each_way / 2)..=millis(each_way));
        } else {
            let slowest = self.pick(&[20, 60, 200, 1_500]);
            self.fleet.set_store_delay(millis(slowest / 10)..=millis(slowest));
        }
        self.note(Fault::Slowness);
    }

    fn note(&mut self, fault: Fault) {
        let to = if fault.is_instant() { self.now } else { u64::MAX };
        self.troubles.push(Trouble { fault, from: self.now, to });
    }

    fn mend(&mut self) {
        self.fleet.start_limiter();
        self.fleet.set_outage(None);
        self.fleet.set_loss(0.0);
        self.fleet.set_delay(millis(0)..=millis(DELAY));
        self.fleet.set_store_delay(millis(0)..=millis(0));
        self.fleet.set_store_failing(false);
        if let Some(lookup) = self.setting.lookup {
            self.fleet.set_lookup_delay(millis(lookup / 2)..=millis(lookup));
        }
        for trouble in &mut self.troubles {
            trouble.to = trouble.to.min(self.now);
        }
    }

    fn take_stock(mut self, seed: u64) -> Record {
        let mut sent = Vec::new();
        for (ticket, request) in std::mem::take(&mut self.sent) {
            let answer = self.fleet.answer(ticket);
            let answer = answer.unwrap_or_else(|| panic!("seed {seed}: a request never ends"));
            sent.push(Sent { answer, ..request });
        }
        assert!(!self.has_old_file(), "seed {seed}: an old file lingers");
        let callers: BTreeSet<Caller> = sent.iter().map(|sent| sent.caller).collect();
        let customers = callers.into_iter().filter(|caller| caller.is_customer());
        let charged: BTreeMap<_, _> =
            customers.map(|caller| (caller, self.charged(caller))).collect();
        let free_slots = (0..self.setting.limits.len())
            .filter_map(|index| Some((index, self.free_slots(index)?)));
        let free_slots = free_slots.collect();
        Record { setting: self.setting, sent, troubles: self.troubles, charged, free_slots }
    }

    fn charged(&mut self, customer: Caller) -> u64 {
        let page = self.fleet.send(customer.request("/usage", 0)).body;
        let statement: Value = serde_json::from_str(&page).unwrap();
        let lines = statement["limits"].as_array().unwrap();
        lines.iter().find(|line| line["policy"] == "plan").unwrap()["used"].as_u64().unwrap()
    }

    /// `None` unless the limit enforces a number of slots.
    fn free_slots(&mut self, index: usize) -> Option<u64> {
        let limit = &self.setting.limits[index];
        if limit.algorithm != "concurrency" || limit.is_shadow {
            return None;
        }
        let request = Caller::Regular(0).request(&path(Route::Own(index)), 0).on_proxy(0);
        // This has the key looked up. After a step back, a dead holder's permits last for up to one and a
        // half times the `ttl` from then.
        self.fleet.send(&request);
        self.fleet.advance(millis(limits::TTL * 3 / 2));
        let request = request.takes(millis(1_000));
        let tickets: Vec<_> = (0..limit.limit + 2).map(|_| self.fleet.begin(&request)).collect();
        Some(tickets.into_iter().filter(|ticket| self.fleet.finish(*ticket).forwarded).count()
            as u64)
    }
}
