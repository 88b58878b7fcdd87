//! Each algorithm against a naive model that keeps every request.

use levee::{Algorithm, Meter, Millis, Rule, SlidingLog, Timestamp, Units, Usage, Window};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

struct Model {
    rule: Rule,
    admitted: Vec<(u64, Units)>,
}

impl Model {
    fn admits(&self, now: u64, cost: Units) -> bool {
        let Rule { limit, burst, window, algorithm, .. } = self.rule;
        let length = window.length().0;
        let spent = |counts: &dyn Fn(u64) -> bool| -> u64 {
            self.admitted.iter().filter(|(at, _)| counts(*at)).map(|(_, cost)| *cost).sum()
        };
        let current = spent(&|at| at / length == now / length);
        match algorithm {
            Algorithm::FixedWindow => current + cost <= limit,
            Algorithm::SlidingLog => spent(&|at| at + length > now) + cost <= limit,
            Algorithm::SlidingCounter => {
                let previous = spent(&|at| at / length + 1 == now / length);
                previous * (length - now % length) + (current + cost) * length <= limit * length
            }
            Algorithm::LeakyBucket | Algorithm::Concurrency => unreachable!("not in `rules`"),
            // No stretch of time that ends now may hold more than a full bucket and its refill.
            Algorithm::TokenBucket => self.admitted.iter().all(|&(since, _)| {
                (spent(&|at| at >= since) + cost) * length
                    <= (limit + burst) * length + limit * (now - since)
            }),
        }
    }
}

fn rules() -> impl Strategy<Value = Rule> {
    (prop::sample::select(&Algorithm::ALL[..3]), 4..40u64, 0..10u64, 1..300u64).prop_map(
        |(algorithm, limit, burst, length)| {
            let burst = if algorithm == Algorithm::TokenBucket { burst } else { 0 };
            Rule {
                algorithm,
                limit,
                burst,
                overage: 0,
                window: Window::every(Millis(length)).unwrap(),
            }
        },
    )
}

fn traffic() -> impl Strategy<Value = Vec<(u64, Units)>> {
    prop::collection::vec((prop_oneof![8 => 0..8u64, 1 => 0..700u64], 1..=4u64), 1..120)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 600, failure_persistence: None, ..Config::default() })]

    #[test]
    fn decisions_waits_and_remainders_match_the_model(rule in rules(), traffic in traffic()) {
        let mut model = Model { rule, admitted: Vec::new() };
        let (mut now, mut stored) = (1_000_000, Usage::default());
        for (gap, cost) in traffic {
            now += gap;
            let meter = Meter::read(rule, stored, Timestamp(now));
            let exact_wait = (0..).find(|wait| model.admits(now + wait, cost)).filter(|&wait| wait > 0);
            prop_assert_eq!(meter.wait(cost), exact_wait.map(Millis));
            let remaining = (1..=rule.capacity()).take_while(|&cost| model.admits(now, cost)).count();
            prop_assert_eq!(meter.remaining() as usize, remaining);
            if exact_wait.is_none() {
                stored = meter.charge(cost).usage();
                model.admitted.push((now, cost));
            }
        }
    }

    #[test]
    fn a_sliding_log_matches_the_model(rule in rules(), traffic in traffic()) {
        let rule = Rule { algorithm: Algorithm::SlidingLog, burst: 0, ..rule };
        let (mut model, mut log, mut now) = (Model { rule, admitted: Vec::new() }, SlidingLog::default(), 1_000_000);
        for (gap, cost) in traffic {
            now += gap;
            log.age(&rule, Timestamp(now));
            let exact_wait = (0..).find(|wait| model.admits(now + wait, cost)).filter(|&wait| wait > 0);
            prop_assert_eq!(log.wait(&rule, cost, Timestamp(now)), exact_wait.map(Millis));
            if exact_wait.is_none() {
                log.change(Timestamp(now), cost.cast_signed());
                model.admitted.push((now, cost));
            }
        }
    }

    #[test]
    fn a_counter_is_empty_from_its_expiry_and_no_sooner(rule in rules(), at in 0..10_000u64, cost in 1..=4u64) {
        let meter = Meter::read(rule, Usage::default(), Timestamp(at)).charge(cost);
        let used_at = |time| Meter::read(rule, meter.usage(), time).used();
        prop_assert_eq!(used_at(meter.expiry()), 0);
        prop_assert!(used_at(meter.expiry() - Millis(1)) > 0);
    }

    #[test]
    fn a_refund_undoes_its_charge_even_later(rule in rules(), at in 0..10_000u64, later in 0..700u64) {
        let before = Meter::read(rule, Usage::default(), Timestamp(at)).charge(2);
        let read_later = |meter: Meter| Meter::read(rule, meter.usage(), Timestamp(at + later));
        let charged = before.charge(2);
        let refunded = read_later(charged).refund(2, charged.mark());
        prop_assert_eq!(refunded.usage(), read_later(before).usage());
    }
}

#[test]
fn a_month_is_the_calendar_month_in_utc() {
    let time =
        |text: &str| Timestamp(text.parse::<jiff::Timestamp>().unwrap().as_millisecond() as u64);
    for (inside, start, end) in [
        ("2027-01-31T23:59:59.999Z", "2027-01-01T00:00Z", "2027-02-01T00:00Z"),
        ("2028-02-01T00:00Z", "2028-02-01T00:00Z", "2028-03-01T00:00Z"),
        ("2028-02-29T12:00Z", "2028-02-01T00:00Z", "2028-03-01T00:00Z"),
        ("2027-12-15T00:00Z", "2027-12-01T00:00Z", "2028-01-01T00:00Z"),
    ] {
        assert_eq!(Window::Month.around(time(inside)), time(start)..time(end));
    }
}
