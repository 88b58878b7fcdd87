//! Picks the requests that are looked at closely, since that costs calls into the host.

/// After each run of this many samples, the mean gap between them grows, to 8 requests and then to 64.
const RUN: u64 = 48;

pub struct Sampler {
    period: Period,
    /// The requests to skip before the next sample.
    until_sample: u64,
    random: u64,
}

/// What a sampler has seen since it last started afresh.
#[derive(Clone, Copy, Default)]
pub struct Period {
    requests: u64,
    samples: u64,
    /// The sum of the samples' weights.
    weight: u64,
}

impl Sampler {
    pub fn new(random: u64) -> Sampler {
        Sampler { period: Period::default(), until_sample: 0, random }
    }

    /// Counts a request. If it is to be a sample, returns how many requests it stands for.
    pub fn pick(&mut self) -> Option<u64> {
        self.period.requests += 1;
        if self.until_sample > 0 {
            self.until_sample -= 1;
            return None;
        }
        let weight = 1 << (3 * (self.period.samples / RUN).min(2));
        self.period.samples += 1;
        self.period.weight += weight;
        // An even gap could fall in step with clients that take turns.
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        self.until_sample = (self.random >> 33) % (2 * weight - 1);
        Some(weight)
    }

    /// Goes back to picking every request, and returns the period that this ends.
    pub fn restart(&mut self) -> Period {
        self.until_sample = 0;
        core::mem::take(&mut self.period)
    }
}

impl Period {
    pub(super) fn requests(self) -> u64 {
        self.requests
    }

    /// Whether every request was a sample.
    pub(super) fn is_exact(self) -> bool {
        self.samples == self.requests
    }

    /// The requests that samples of this weight stand for, now that the true total is known.
    pub(super) fn scale(self, weight: u64) -> u64 {
        let scaled = weight.saturating_mul(self.requests).saturating_add(self.weight / 2);
        scaled.checked_div(self.weight).unwrap_or(0).max(1)
    }
}
