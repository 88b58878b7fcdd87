//! What a run leaves for the checks. Times are milliseconds since the start.

use std::collections::BTreeMap;

use levee_host_test::Response;

use crate::callers::Caller;
use crate::limits::{Limit, Plan};
use crate::weather::{Fault, Trouble, Weather};

/// Each way, while the network is well.
pub const DELAY: u64 = 4;
pub const LEASE: u64 = 1_000;
const LOOKUP_TIMEOUT: u64 = 2_000;
/// A request stops waiting for its key's lookup after this long.
const LONGEST_LOOKUP_WAIT: u64 = 2_250;
/// After a trouble, for the last call to end and the debts to be sent.
const RECOVERY: u64 = 6_000;

/// What a seed chooses before its run.
#[derive(Debug)]
pub struct Setting {
    pub weather: Weather,
    pub proxies: usize,
    pub workers: usize,
    pub limits: Vec<Limit>,
    pub plan: Plan,
    /// The longest that a healthy keys endpoint takes. `None` is a keys file.
    pub lookup: Option<u64>,
    /// How many requests come at once in a burst, or 0.
    pub burst: u64,
    /// Whether the watched route gets more requests at once than a worker will hold.
    pub has_flood: bool,
    pub has_leavers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    /// That of the limit with this index.
    Own(usize),
    Shared,
    Watched,
}

#[derive(Debug)]
pub struct Sent {
    pub route: Route,
    pub caller: Caller,
    pub proxy: usize,
    pub worker: usize,
    pub at: u64,
    pub patience: Option<u64>,
    pub origin: Origin,
    pub answer: Response,
}

/// How the origin answers a request.
#[derive(Debug)]
pub struct Origin {
    pub takes: u64,
    pub status: u16,
    /// The cost that it names for limits.
    pub cost: u64,
    /// The cost that it names for the plan.
    pub units: u64,
}

pub struct Record {
    pub setting: Setting,
    /// In order of time, like the next.
    pub sent: Vec<Sent>,
    pub troubles: Vec<Trouble>,
    /// For each customer that called, what its plan shows in the end.
    pub charged: BTreeMap<Caller, u64>,
    /// For each concurrency policy, how many slots were free in the end.
    pub free_slots: Vec<(usize, u64)>,
}

impl Sent {
    pub fn waited(&self) -> u64 {
        self.answer.delay.as_millis() as u64
    }

    pub fn decided_by(&self) -> u64 {
        self.at + self.waited()
    }

    /// Whether its client left, or its worker crashed, before it had an answer.
    pub fn has_left(&self) -> bool {
        self.answer.status == 0
    }

    pub fn is_refused(&self) -> bool {
        !self.answer.forwarded && !self.has_left()
    }

    pub fn is_refused_by(&self, policy: &str) -> bool {
        self.answer.status == 429 && self.answer.policy.as_deref() == Some(policy)
    }

    pub fn left_at(&self) -> u64 {
        self.patience.map_or(u64::MAX, |patience| self.at + patience)
    }

    pub fn ended_at(&self) -> u64 {
        let takes = if self.is_refused() { 0 } else { self.origin.takes };
        self.left_at().min(self.decided_by() + takes)
    }
}

impl Setting {
    /// The limits that cover a route, each with its index.
    pub fn limits_on(&self, route: Route) -> impl Iterator<Item = (usize, &Limit)> {
        self.limits.iter().enumerate().filter(move |(index, limit)| {
            route == Route::Own(*index) || (route == Route::Shared && limit.is_on_shared_route)
        })
    }

    /// For a refund or a freed slot to reach a healthy limiter, with a call or two before it and
    /// behind a burst, of which a worker releases 64 requests a millisecond.
    pub fn settling(&self) -> u64 {
        12 * DELAY + self.burst / 32
    }

    /// For every key to be looked up. An address has 50 lookups at a time.
    pub fn all_lookups(&self) -> u64 {
        self.lookup.map_or(0, |lookup| 3 * (lookup + 20))
    }

    /// The longest that a request waits for its key's lookup.
    pub fn lookup_wait(&self) -> u64 {
        match self.lookup {
            Some(_) if self.weather != Weather::Calm => LONGEST_LOOKUP_WAIT,
            _ => self.all_lookups().min(LONGEST_LOOKUP_WAIT),
        }
    }
}

impl Record {
    /// Whether a slow endpoint could not keep up with the request's new key, and so counts as failing
    /// for it. That never holds for an address that invents keys.
    pub fn is_endpoint_overtaxed(&self, sent: &Sent) -> bool {
        let has_new_key =
            matches!(sent.caller, Caller::Newcomer(_) | Caller::Neighbour(_) | Caller::Mistyper);
        // A key's wait goes on for as long as any of its requests wait, so it can span two of them.
        let began_the_wait = |first: &Sent| {
            first.caller == sent.caller
                && first.at + 2_100 <= sent.decided_by()
                && sent.at <= first.at + 4_500
        };
        self.setting.lookup.is_some() && has_new_key && self.sent.iter().any(began_the_wait)
    }

    /// The faults that may have kept the limiter from deciding the request.
    pub fn faults_at(&self, sent: &Sent) -> impl Iterator<Item = Fault> {
        let is_felt = |trouble: &&Trouble| {
            let lingers = match trouble.fault {
                Fault::WorkerCrash { .. } | Fault::ProxyCrash { .. } => return false,
                // The directory counts as failing until a lookup has succeeded, however late that is.
                Fault::DirectoryFailing => u64::MAX,
                // The breaker stays open for half a second after the last call that was held up.
                _ => 1_000,
            };
            trouble.from <= sent.decided_by() && sent.at <= trouble.to.saturating_add(lingers)
        };
        self.troubles.iter().filter(is_felt).map(|trouble| trouble.fault)
    }

    /// Whether a customer's key may have gone without its lookup, and so counted as anonymous.
    pub fn may_be_guess(&self, sent: &Sent) -> bool {
        match sent.caller {
            _ if self.setting.lookup.is_none() => false,
            Caller::Neighbour(_) => true,
            // Only in a crowd does a key wait its turn for longer than one lookup can take.
            Caller::Newcomer(_) => sent.waited() > 0 && self.has_outwaited_a_lookup(sent),
            _ => false,
        }
    }

    /// A request shares the wait of an earlier one with its key.
    fn has_outwaited_a_lookup(&self, sent: &Sent) -> bool {
        let earliest = sent.at.saturating_sub(LONGEST_LOOKUP_WAIT + self.setting.settling());
        let recent = &self.sent[self.sent.partition_point(|other| other.at < earliest)..];
        // Each step of the clock can pass for 100 ms of a wait, which has 250 ms to spare.
        let steps = self.troubles.iter().filter(|trouble| {
            trouble.fault == Fault::ClockStep
                && (earliest..=sent.decided_by()).contains(&trouble.from)
        });
        let skipped = (100 * steps.count() as u64).saturating_sub(250);
        recent
            .iter()
            .take_while(|other| other.at + LOOKUP_TIMEOUT < sent.decided_by() + skipped)
            .any(|other| other.caller == sent.caller)
    }

    /// Whether a worker can have lost what it had to tell the limiter of the time from `from` to `to`.
    pub fn may_have_lost(&self, proxy: usize, worker: usize, from: u64, to: u64) -> bool {
        let recovery = RECOVERY + self.setting.all_lookups();
        // An idle worker sends what is not urgent on its next tick.
        let mut told_by = to + 200 + self.setting.settling() + self.setting.lookup_wait();
        // What is spent from a lease is billed when the lease ends.
        if self.setting.plan == Plan::Leased {
            told_by += LEASE;
        }
        for trouble in &self.troubles {
            if trouble.from > told_by {
                break;
            }
            if trouble.to >= from && trouble.fault.loses_work_of(proxy, worker) {
                return true;
            }
            if trouble.fault == Fault::DirectoryFailing {
                told_by = told_by.max(to.max(trouble.to) + recovery);
            } else if trouble.to + recovery >= from {
                told_by = told_by.max(trouble.to + recovery);
            }
        }
        false
    }
}
