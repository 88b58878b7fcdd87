//! Seeded simulations of the bounds that leases must keep, with 1 to 64 workers.

use std::collections::BTreeMap;

use levee_host_test::{Outage, Response, Setup};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg32;

use super::*;

/// Proxies, and workers in each.
const SHAPES: [(usize, usize); 5] = [(1, 1), (1, 2), (2, 4), (4, 4), (4, 16)];

#[derive(Clone, Copy, Debug)]
enum Spread {
    Even,
    /// Each worker gets half as much as the one before.
    Skewed,
    /// All goes to one worker, and every 300 ms to another.
    Hopping,
}

const SPREADS: [Spread; 3] = [Spread::Even, Spread::Skewed, Spread::Hopping];

struct Simulation {
    fleet: Harness,
    shape: (usize, usize),
    spread: Spread,
    random: Pcg32,
    /// Milliseconds since the start.
    elapsed: u64,
}

impl Simulation {
    fn new(setup: Setup, shape: (usize, usize), spread: Spread, seed: u64) -> Simulation {
        let mut fleet =
            setup.keys(KEYS).proxies(shape.0).workers(shape.1).seed(seed).start().unwrap();
        fleet.set_delay(millis(0)..=millis(3));
        Simulation { fleet, shape, spread, random: Pcg32::seed_from_u64(seed), elapsed: 0 }
    }

    /// Sends `rate` requests a second, evenly in time, and returns each answer with its millisecond.
    fn run(&mut self, rate: u64, milliseconds: u64) -> Vec<(u64, Response)> {
        let mut tickets = Vec::new();
        for _ in 0..milliseconds {
            for _ in self.elapsed * rate / 1_000..(self.elapsed + 1) * rate / 1_000 {
                let all = self.shape.0 * self.shape.1;
                let worker = match self.spread {
                    Spread::Even => self.random.random_range(0..all),
                    Spread::Skewed => self.random.random::<u64>().leading_zeros() as usize % all,
                    Spread::Hopping => (self.elapsed / 300 * 7) as usize % all,
                };
                let request = with_key("pro")
                    .on_proxy(worker % self.shape.0)
                    .on_worker(worker / self.shape.0);
                tickets.push((self.elapsed, self.fleet.begin(request)));
            }
            self.fleet.advance(millis(1));
            self.elapsed += 1;
        }
        self.fleet.advance(millis(200));
        self.elapsed += 200;
        tickets
            .into_iter()
            .map(|(at, ticket)| (at, self.fleet.answer(ticket).expect("no request hangs")))
            .collect()
    }
}

fn each_case(mut check: impl FnMut((usize, usize), Spread, u64)) {
    for (seed, (shape, spread)) in
        (0..).zip(SHAPES.into_iter().flat_map(|shape| SPREADS.map(|spread| (shape, spread))))
    {
        check(shape, spread, seed);
    }
}

fn mend(fleet: &mut Harness) {
    fleet.start_limiter();
    fleet.set_outage(None);
    fleet.set_loss(0.0);
    fleet.set_delay(millis(0)..=millis(3));
}

fn admitted(answers: &[(u64, Response)]) -> usize {
    answers.iter().filter(|(_, answer)| answer.forwarded).count()
}

#[test]
fn a_client_that_keeps_asking_gets_all_of_a_quota_and_no_more() {
    each_case(|shape, spread, seed| {
        let mut simulation =
            Simulation::new(Setup::new(two_plans("", 1, 5_003, MONTHLY)), shape, spread, seed);
        let answers = simulation.run(2_000, 6_000);
        assert_eq!(admitted(&answers), 5_003, "{shape:?} {spread:?}");
        // Only once no units can come back is the client told to wait for the month's end.
        let last_admitted =
            answers.iter().filter(|(_, answer)| answer.forwarded).map(|(at, _)| *at).max().unwrap();
        let told_to_wait =
            answers.iter().find(|(_, answer)| answer.number("retry-after") > Some(10)).unwrap().0;
        assert!(
            told_to_wait + 10 >= last_admitted,
            "{shape:?} {spread:?}: {told_to_wait} {last_admitted}"
        );
    });
}

#[test]
fn no_window_admits_more_than_its_limit() {
    each_case(|shape, spread, seed| {
        let text = two_plans("", 1, 1_000, r#""window": "1s", "algorithm": "fixed_window""#);
        let answers = Simulation::new(Setup::new(text), shape, spread, seed).run(1_500, 5_000);
        let mut windows: BTreeMap<u64, usize> = BTreeMap::new();
        for (at, answer) in answers.iter().filter(|(_, answer)| answer.forwarded) {
            *windows.entry((at + answer.delay.as_millis() as u64) / 1_000).or_default() += 1;
        }
        assert!(windows.values().all(|&count| count <= 1_000), "{shape:?} {spread:?}: {windows:?}");
        assert!(admitted(&answers) >= 4_375, "{shape:?} {spread:?}: {windows:?}");
    });
}

#[test]
fn a_bucket_admits_no_more_than_its_size_and_refill() {
    each_case(|shape, spread, seed| {
        let text = two_plans("", 1, 1_000, r#""window": "1s", "burst": 0"#);
        let answers = Simulation::new(Setup::new(text), shape, spread, seed).run(3_000, 4_000);
        assert!(
            (4_700..=5_010).contains(&admitted(&answers)),
            "{shape:?} {spread:?}: {}",
            admitted(&answers)
        );
    });
}

#[test]
fn a_client_at_80_percent_of_its_limit_is_not_refused() {
    for (limit, fields) in [
        (1_000, r#""window": "1s", "algorithm": "fixed_window""#),
        (1_000, r#""window": "1s""#),
        (1_000, r#""window": "1s", "burst": 0"#),
        (2_000, r#""window": "2s""#),
    ] {
        each_case(|shape, spread, seed| {
            let answers =
                Simulation::new(Setup::new(two_plans("", 1, limit, fields)), shape, spread, seed)
                    .run(800, 5_000);
            assert_eq!(admitted(&answers), answers.len(), "{fields} {shape:?} {spread:?}");
        });
    }
}

#[test]
fn a_busy_key_needs_one_call_in_500_and_a_strict_one_a_call_each() {
    let calls = |fields: &str| {
        let mut simulation = Simulation::new(
            Setup::new(two_plans("", 1, 10_000_000, fields)),
            (1, 1),
            Spread::Even,
            0,
        );
        simulation.fleet.set_delay(millis(0)..=millis(0));
        let requests = simulation.run(1_000, 1_000).len() + simulation.run(5_000, 5_000).len();
        (simulation.fleet.limiter_calls(), requests as u64)
    };
    let (leased, requests) = calls(MONTHLY);
    assert!(leased * 500 <= requests, "{leased} for {requests}");
    assert!(calls(r#""window": "month", "strict": true"#).0 >= 6_000);
}

#[test]
fn a_lease_hit_needs_neither_the_address_nor_shared_data() {
    let mut fleet = Setup::new(two_plans("", 1, 1_000_000, MONTHLY)).keys(KEYS).start().unwrap();
    let remaining: Vec<u64> = (0..200)
        .map(|_| fleet.send(with_key("pro")).number("x-ratelimit-remaining").unwrap())
        .collect();
    assert!(remaining.into_iter().eq((999_800..1_000_000).rev()));
    let before = fleet.host_calls();
    fleet.send(with_key("pro"));
    assert_eq!(
        fleet.host_calls() - before,
        5,
        "the clock, the request's headers and three for the answer"
    );
}

/// Without faults that lose an answer or a proxy, the charge must also be complete.
#[test]
fn under_faults_every_request_ends_and_nothing_is_charged_twice() {
    const QUOTA: u64 = 1_000_000;
    for seed in 0..40 {
        let (folder, is_lossless) = (tempfile::tempdir().unwrap(), seed % 2 == 0);
        let text = |free| two_plans("", free, QUOTA as u32, MONTHLY);
        let setup = Setup::new(text(0)).store(folder.path()).swap_conflicts(0.1);
        let mut simulation =
            Simulation::new(setup, SHAPES[seed as usize % 4], SPREADS[seed as usize % 3], seed);
        let mut total = admitted(&simulation.run(500, 500));
        for step in 0..12 {
            let (fleet, random) = (&mut simulation.fleet, &mut simulation.random);
            match random.random_range(0..if is_lossless { 6 } else { 10 }) {
                0 => fleet.kill_limiter(),
                1 => fleet.set_outage(Some(Outage::ALL[random.random_range(0..3)])),
                2 => fleet.reload(text(step % 2)).unwrap(),
                3..6 => mend(fleet),
                6 => fleet.set_outage(Some(Outage::ALL[random.random_range(3..6)])),
                7 => fleet.set_loss(0.2),
                8 => fleet.set_delay(millis(0)..=millis(40)),
                _ => fleet.crash_proxy(0),
            }
            total += admitted(&simulation.run(500, 400));
        }
        let fleet = &mut simulation.fleet;
        mend(fleet);
        fleet.advance(seconds(5));
        let charged =
            QUOTA - 1 - fleet.send(with_key("pro")).number("x-ratelimit-remaining").unwrap();
        if is_lossless {
            assert_eq!(charged, total as u64, "seed {seed}");
        } else {
            // Leases are forfeited here, and each is for at most two seconds of traffic.
            assert!(charged <= total as u64 + 3_000, "seed {seed}: {charged} for {total}");
        }
    }
}

#[test]
fn without_leases_no_fault_makes_the_charge_exceed_the_requests() {
    for seed in 0..20 {
        let text = two_plans("", 1_000_000, 1_000_000, r#""window": "month", "strict": true"#);
        let mut simulation =
            Simulation::new(Setup::new(text), SHAPES[seed as usize % 4], Spread::Even, seed);
        simulation.fleet.set_delay(millis(0)..=millis(30));
        simulation.fleet.set_loss(0.1);
        let answers = simulation.run(500, 3_000);
        mend(&mut simulation.fleet);
        simulation.fleet.advance(seconds(5));
        let charged = 999_999
            - simulation.fleet.send(with_key("pro")).number("x-ratelimit-remaining").unwrap();
        assert_eq!(admitted(&answers), 1_500);
        assert!((1_000..=1_500).contains(&charged), "seed {seed}: {charged}");
    }
}
