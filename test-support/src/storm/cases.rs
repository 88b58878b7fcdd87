//! The origins and the loads on which adaptive limits are judged.

use std::time::Duration;

/// The requests of `pro`, `light` and `heavy`, as shares of the origin's capacity.
const CALM: [f64; 3] = [0.2, 0.1, 0.3];
const STORM: [f64; 3] = [0.2, 0.1, 2.7];
/// The time that an origin is given to recover after a storm.
const RECOVERY: f64 = 5.0;

#[derive(Clone)]
pub struct Case {
    pub name: &'static str,
    pub phases: Vec<Phase>,
    pub shape: Shape,
    pub proxies: usize,
    /// How long a client waits for a response's headers.
    pub patience: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// The work for a request is random, with the phase's mean.
    Plain,
    /// A tenth of the requests are 91 times as slow as the others.
    Mixed,
    /// Half of the responses go on for long after their headers.
    Streams,
}

#[derive(Clone, Copy)]
pub struct Phase {
    /// `calm`, `storm`, `recovery` or `after`.
    pub name: &'static str,
    pub length: Duration,
    pub workers: usize,
    pub mean: Duration,
    /// Each caller's requests a second.
    pub rates: [f64; 3],
}

impl Phase {
    /// In requests a second.
    pub fn capacity(&self) -> f64 {
        self.workers as f64 / self.mean.as_secs_f64()
    }
}

impl Case {
    pub fn named(name: &str) -> Case {
        cases().into_iter().find(|case| case.name == name).unwrap()
    }

    pub fn position_of(&self, phase: &str) -> Option<usize> {
        self.phases.iter().position(|own| own.name == phase)
    }
}

/// Calm, a storm of twice its length, and calm again.
fn storm(name: &'static str, workers: usize, milliseconds: u64, seconds: f64) -> Case {
    let mean = Duration::from_millis(milliseconds);
    let phase = |name, seconds, shares: [f64; 3]| {
        let rates = shares.map(|share| share * workers as f64 / mean.as_secs_f64());
        Phase { name, length: Duration::from_secs_f64(seconds), workers, mean, rates }
    };
    let phases = vec![
        phase("calm", seconds, CALM),
        phase("storm", 2.0 * seconds, STORM),
        phase("recovery", RECOVERY, CALM),
        phase("after", seconds / 2.0, CALM),
    ];
    Case {
        name,
        phases,
        shape: Shape::Plain,
        proxies: 1,
        patience: (20 * mean).max(Duration::from_secs(1)),
    }
}

/// The first is the one that the targets are for.
pub fn cases() -> Vec<Case> {
    let usual = |name| storm(name, 10, 50, 10.0);
    let mut halving = storm("capacity halves and returns", 20, 40, 10.0);
    let rates = [60.0, 30.0, 310.0];
    halving.phases.iter_mut().for_each(|phase| phase.rates = rates);
    halving.phases[1].workers = 10;

    let mut rising = usual("latency rises for good");
    let rates = rising.phases[0].rates;
    for phase in &mut rising.phases[1..] {
        (phase.workers, phase.mean, phase.rates) = (100_000, 8 * phase.mean, rates);
    }

    let mut late = usual("start in a storm");
    late.phases.remove(0);
    vec![
        usual("usual"),
        storm("2 ms responses", 2, 2, 5.0),
        storm("2 s responses", 100, 2_000, 30.0),
        Case {
            shape: Shape::Mixed,
            patience: Duration::from_secs(5),
            ..usual("fast and slow routes")
        },
        Case { shape: Shape::Streams, ..usual("streams") },
        halving,
        Case { patience: Duration::from_secs(10), ..rising },
        late,
        Case { proxies: 3, ..usual("three proxies") },
    ]
}
