//! The limiting algorithms, in integer arithmetic.
//!
//! A store keeps a [`Usage`] without knowing what it means. A [`Meter`] interprets one at a given time
//! under a given [`Rule`]. Usage records what was spent and never what is left, so it stays true when a
//! reload changes the limit.

mod concurrency;
mod fixed_window;
mod holders;
mod overage;
mod pause;
mod penalty;
mod period;
mod reputation;
mod sliding_counter;
mod sliding_log;
mod token_bucket;
mod window;

use concurrency::Concurrency;
pub use concurrency::MAX_PERMITS;
use fixed_window::FixedWindow;
pub use holders::Holders;
use sliding_counter::SlidingCounter;
pub use sliding_log::SlidingLog;
use token_bucket::TokenBucket;

use crate::{Millis, Timestamp};
pub use overage::Overage;
pub use pause::{Obedience, Pause};
pub use penalty::{Offences, Penalty, Refund};
pub use period::{Cadence, Period, date_of};
pub use reputation::{History, MAX_REPUTATION_LIMIT, Reputation};
pub use window::Window;

/// The number type of limits and costs. A request costs one unit unless its policy sets a cost.
pub type Units = u64;

/// The largest limit of a fixed window. A floating-point number holds it exactly, so it survives JSON.
pub const MAX_UNITS: Units = 1_000_000_000_000_000;
/// The most that the other algorithms count, because they store more than a plain sum.
pub const MAX_NARROW_UNITS: Units = u32::MAX as Units;

/// Returns `units` for a field of 32 bits, or the most that it holds.
pub fn narrow(units: Units) -> u32 {
    u32::try_from(units).unwrap_or(u32::MAX)
}

/// Returns `units * numerator / denominator`, rounded down, for a fraction of at most 1. It uses 128 bits
/// only where it must, because WebAssembly has no instruction for such a division.
pub fn fraction_of(units: Units, numerator: u64, denominator: u64) -> Units {
    if let (Ok(units), Ok(numerator)) = (u32::try_from(units), u32::try_from(numerator)) {
        return u64::from(units) * u64::from(numerator) / denominator;
    }
    (u128::from(units) * u128::from(numerator) / u128::from(denominator)) as Units
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    FixedWindow,
    SlidingCounter,
    TokenBucket,
    /// The limiter keeps a [`SlidingLog`]. A proxy has room only for a [`Meter`], so it uses the sliding
    /// counter's arithmetic instead.
    SlidingLog,
    /// A token bucket whose missing tokens are the requests ahead in a queue.
    LeakyBucket,
    /// The limiter keeps [`Holders`] in place of a [`Meter`].
    Concurrency,
}

impl Algorithm {
    pub const ALL: [Algorithm; 6] = [
        Algorithm::FixedWindow,
        Algorithm::SlidingCounter,
        Algorithm::TokenBucket,
        Algorithm::SlidingLog,
        Algorithm::LeakyBucket,
        Algorithm::Concurrency,
    ];

    pub fn is_bucket(self) -> bool {
        matches!(self, Algorithm::TokenBucket | Algorithm::LeakyBucket)
    }

    /// Returns the most that a rule's limit and burst can be together.
    pub fn max_units(self) -> Units {
        if self == Algorithm::FixedWindow { MAX_UNITS } else { MAX_NARROW_UNITS }
    }

    pub fn name(self) -> &'static str {
        match self {
            Algorithm::FixedWindow => "fixed_window",
            Algorithm::SlidingCounter => "sliding_counter",
            Algorithm::TokenBucket => "token_bucket",
            Algorithm::SlidingLog => "sliding_log",
            Algorithm::LeakyBucket => "leaky_bucket",
            Algorithm::Concurrency => "concurrency",
        }
    }
}

/// Calls a method of [`Arithmetic`] on the type that implements a rule's algorithm.
macro_rules! arithmetic {
    ($rule:expr, $method:ident($($argument:expr),*)) => {
        match $rule.algorithm {
            Algorithm::FixedWindow => FixedWindow::$method(&$rule, $($argument),*),
            Algorithm::SlidingCounter | Algorithm::SlidingLog => SlidingCounter::$method(&$rule, $($argument),*),
            Algorithm::TokenBucket | Algorithm::LeakyBucket => TokenBucket::$method(&$rule, $($argument),*),
            Algorithm::Concurrency => Concurrency::$method(&$rule, $($argument),*),
        }
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    pub algorithm: Algorithm,
    pub limit: Units,
    pub burst: Units,
    /// The units that a fixed window admits past `limit`, or [`Overage::UNLIMITED`].
    pub overage: Units,
    pub window: Window,
}

impl Rule {
    /// Until when a charge with this [mark](Meter::mark) is sure to count.
    pub fn counts_until(&self, mark: Timestamp) -> Timestamp {
        if self.algorithm.is_bucket() { mark } else { self.window.around(mark).end }
    }

    /// Returns the most units that a client can spend at one instant, without overage.
    pub fn capacity(&self) -> Units {
        let at_once = if self.queues() { 1 } else { self.limit };
        if self.limit == 0 { 0 } else { at_once.saturating_add(self.burst) }
    }

    /// Returns the count from which a client is refused, which is the capacity and the overage.
    pub fn ceiling(&self) -> Units {
        self.capacity().saturating_add(self.overage)
    }

    pub fn queues(&self) -> bool {
        self.algorithm == Algorithm::LeakyBucket
    }

    pub fn holds_permits(&self) -> bool {
        self.algorithm == Algorithm::Concurrency
    }

    /// Returns how long the last request in a full queue waits.
    pub fn longest_wait(&self) -> Millis {
        let waiting = if self.queues() { self.burst } else { 0 };
        Millis(self.window.length().times(waiting).0.div_ceil(self.limit.max(1)))
    }

    /// Returns the age at which a permit is due for renewal. A quarter of the `ttl` leaves time for a
    /// late tick, or for two lost calls.
    pub fn renewal_age(&self) -> Millis {
        Millis(self.window.length().0 / 4)
    }

    /// Returns the longest that a full counter can take to empty.
    pub fn memory(&self) -> Millis {
        let windows = self.capacity().div_ceil(self.limit.max(1));
        self.window.length().times(windows + 1)
    }
}

/// One counter as it is stored. Each algorithm gives `amount` its own meaning, but 0 always means
/// unused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub at: Timestamp,
    pub amount: u64,
}

impl Usage {
    /// Returns the units that were charged in the window around `at`, if the algorithm counts those.
    pub fn count_of_window(self, algorithm: Algorithm) -> Option<Units> {
        match algorithm {
            Algorithm::FixedWindow => Some(self.amount),
            Algorithm::SlidingCounter => Some(SlidingCounter::current_count(self)),
            _ => None,
        }
    }

    /// Brings a bucket up to `now` at the rate that it had before a reload lowered its limit. Without
    /// this, the slower rate would take back tokens that had already refilled.
    ///
    /// `expiry` is when the bucket was due to be full again. Returns `None` if `rule` refills it by then
    /// too.
    pub fn under_former_rate(
        self,
        rule: &Rule,
        expiry: Timestamp,
        now: Timestamp,
    ) -> Option<Usage> {
        let lifetime = (expiry - self.at).0;
        let was_faster =
            rule.algorithm.is_bucket() && self.amount > lifetime.saturating_mul(rule.limit);
        was_faster.then(|| Usage {
            at: now,
            amount: (self.amount / lifetime.max(1)).saturating_mul((expiry - now).0.min(lifetime)),
        })
    }
}

/// The operations that differ between algorithms. Each sees the counter as it was at `usage.at`.
trait Arithmetic {
    /// Returns the amount at the later time `now`, if nothing is spent in between.
    fn aged(rule: &Rule, usage: Usage, now: Timestamp) -> u64;
    /// Returns the units that count against the capacity, rounded up.
    fn used(rule: &Rule, usage: Usage) -> u64;
    /// Returns how long until at most `units` are in use. It is called only while more than that are in
    /// use.
    fn until_used_is(rule: &Rule, usage: Usage, units: Units) -> Millis;
    fn charged(rule: &Rule, usage: Usage, units: Units, spent_at: Timestamp) -> u64;
    fn refunded(rule: &Rule, usage: Usage, units: Units, mark: Timestamp) -> u64;
    /// Returns the time at which clients are told that their allowance renews.
    fn reset(rule: &Rule, usage: Usage) -> Timestamp {
        rule.window.around(usage.at).end
    }
}

/// A counter that has been brought up to the current time, together with its rule.
#[derive(Clone, Copy, Debug)]
pub struct Meter {
    rule: Rule,
    usage: Usage,
    /// This can be up to 2 s before `usage.at`. Workers' clock readings arrive slightly out of order, so
    /// a counter keeps its timestamp when the clock reads a little earlier.
    now: Timestamp,
}

impl Meter {
    pub fn read(rule: Rule, stored: Usage, now: Timestamp) -> Meter {
        let usage = if stored.amount == 0 || stored.at.is_before_clock_step(now) {
            Usage { at: now, amount: stored.amount }
        } else if stored.at < now {
            Usage { at: now, amount: arithmetic!(rule, aged(stored, now)) }
        } else {
            stored
        };
        Meter { rule, usage, now }
    }

    pub fn rule(&self) -> &Rule {
        &self.rule
    }

    /// Returns the state to write to the store.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    pub fn used(&self) -> u64 {
        arithmetic!(self.rule, used(self.usage))
    }

    /// Returns the units that are left within the limit. Overage is not among them.
    pub fn remaining(&self) -> Units {
        self.rule.capacity().saturating_sub(self.used())
    }

    /// Returns exactly how long until `cost` fits, or `None` if it fits now. A cost that can never fit
    /// is told to wait one window, because only a new policy file can make room for it.
    pub fn wait(&self, cost: Units) -> Option<Millis> {
        let ceiling = self.rule.ceiling();
        match ceiling.checked_sub(cost) {
            Some(room) if ceiling > 0 => self.until_used_is(room).filter(|_| cost > 0),
            _ => Some(self.rule.window.length()),
        }
    }

    /// Returns how long until the allowance renews, which is when the window ends or a bucket is full
    /// again. It is never sooner than the next free unit, so a client that waits this long is not
    /// refused.
    pub fn reset(&self) -> Millis {
        let renews = arithmetic!(self.rule, reset(self.usage)) - self.now;
        renews.max(self.wait(1).unwrap_or_default())
    }

    /// Returns when this counter becomes the same as an unused one, so that a store can drop it.
    pub fn expiry(&self) -> Timestamp {
        match self.rule.holds_permits() && self.usage.amount > 0 {
            true => self.usage.at + self.rule.window.length(),
            false => self.now + self.until_used_is(0).unwrap_or_default(),
        }
    }

    /// Returns how long the request that was just charged `cost` must wait for those ahead of it in a
    /// queue.
    pub fn delay(&self, cost: Units) -> Millis {
        match self.rule.queues() && cost > 0 {
            true => self.refund(cost, self.mark()).expiry() - self.now,
            false => Millis::ZERO,
        }
    }

    /// Spends `units`, whether they fit or not.
    #[must_use]
    pub fn charge(self, units: Units) -> Meter {
        self.charge_as_of(units, self.usage.at)
    }

    /// Records units that were spent earlier. Units from a window that has closed are dropped.
    #[must_use]
    pub fn charge_as_of(mut self, units: Units, spent_at: Timestamp) -> Meter {
        self.usage.amount = arithmetic!(self.rule, charged(self.usage, units, spent_at));
        self
    }

    /// Moves a queue's next free turn back by `time`.
    #[must_use]
    pub fn postponed(mut self, time: Millis) -> Meter {
        self.usage.amount = self.usage.amount.saturating_add(time.times(self.rule.limit).0);
        self
    }

    /// Returns a time that identifies the charge just made, for a later [`refund`](Meter::refund). For a
    /// bucket it is when those units will have refilled. For other algorithms it is when they were
    /// charged.
    pub fn mark(&self) -> Timestamp {
        if self.rule.algorithm.is_bucket() { self.expiry() } else { self.usage.at }
    }

    /// Gives back units of the charge with this [`mark`](Meter::mark). Units that no longer count
    /// against the limit are not given back.
    #[must_use]
    pub fn refund(mut self, units: Units, mark: Timestamp) -> Meter {
        self.usage.amount = arithmetic!(self.rule, refunded(self.usage, units, mark));
        self
    }

    fn until_used_is(&self, units: Units) -> Option<Millis> {
        (self.used() > units).then(|| {
            (self.usage.at - self.now) + arithmetic!(self.rule, until_used_is(self.usage, units))
        })
    }
}
