//! docs/guarantees.md, as checks on a run's record. Nothing here knows how Levee counts.
//!
//! A request is decided at some instant between its arrival and its answer, so each check gives it the benefit of that doubt.

use std::collections::BTreeMap;

use crate::limits::{BLOCK, Limit, MONTH};
use crate::world::{DELAY, Sent, Weather, World};

const LEASE: u64 = 1_000;
/// For a refund or a freed slot to reach the limiter, with a call or two before it.
const SETTLING: u64 = 12 * DELAY;

impl Sent {
    fn decided_by(&self) -> u64 {
        self.at + self.answer.delay.as_millis() as u64
    }

    fn has_left(&self) -> bool {
        self.answer.status == 0
    }

    fn left_at(&self) -> u64 {
        self.request.patience.map_or(u64::MAX, |patience| self.at + patience.as_millis() as u64)
    }

    fn ended_at(&self) -> u64 {
        self.left_at().min(self.decided_by() + self.request.duration.as_millis() as u64)
    }

    /// The least and the most that it has weighed on the limit.
    fn weight(&self, limit: &Limit) -> (u64, u64) {
        let reported: u64 =
            str::from_utf8(&self.request.origin_headers[0].1).unwrap().parse().unwrap();
        match limit {
            Limit { counts_failures: true, .. } if self.request.origin_status != 401 => {
                (0, limit.cost)
            }
            Limit { is_priced_by_origin: true, .. } => {
                (reported.min(limit.cost), reported.max(limit.cost))
            }
            _ => (limit.cost, limit.cost),
        }
    }
}

pub fn check(world: &World) {
    let context = |index: usize| {
        format!("seed {}, {:?}, {:?}", world.seed, world.weather, world.limits[index])
    };
    for sent in &world.sent {
        check_ending(world, sent).unwrap_or_else(|fault| {
            panic!("{}: at {} {fault}: {:?}", context(sent.limit), sent.at, sent.answer)
        });
    }
    for ((index, ..), requests) in counters(world) {
        let limit = &world.limits[index];
        let result = check_admissions(world, limit, &requests)
            .and_then(|()| check_refusals(world, limit, &requests));
        result.unwrap_or_else(|fault| panic!("{}: {fault}", context(index)));
    }
    for (index, free) in &world.free_slots {
        assert_eq!(
            *free,
            world.limits[*index].limit,
            "{}: the slots that are free in the end",
            context(*index)
        );
    }
    (0..2).for_each(|client| check_charges(world, client));
}

/// The requests under each counter, for as long as nothing may have lost it.
fn counters(world: &World) -> BTreeMap<(usize, usize, Option<usize>, usize), Vec<&Sent>> {
    let mut counters: BTreeMap<_, Vec<&Sent>> = BTreeMap::new();
    for sent in &world.sent {
        let limit = &world.limits[sent.limit];
        let keeper = limit.on_failure.is_none().then_some(sent.proxy);
        let is_on_disk =
            keeper.is_none() && limit.window == MONTH && limit.algorithm != "concurrency";
        let losses = world
            .losses
            .iter()
            .filter(|(_, loser)| *loser == keeper && !is_on_disk)
            .map(|(at, _)| *at);
        let doubt = if limit.is_leased() { LEASE } else { 0 };
        if !losses
            .clone()
            .any(|at| (sent.at.saturating_sub(doubt)..=sent.decided_by()).contains(&at))
        {
            counters
                .entry((sent.limit, sent.client, keeper, losses.filter(|at| *at < sent.at).count()))
                .or_default()
                .push(sent);
        }
    }
    counters
}

fn ensure(holds: bool, fault: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault()) }
}

fn check_ending(world: &World, sent: &Sent) -> Result<(), String> {
    let (limit, answer) = (&world.limits[sent.limit], &sent.answer);
    let is_explained = match answer.status {
        0 => sent.request.patience.is_some() || world.is_stormy(),
        429 => {
            !answer.forwarded
                && answer.number("retry-after") >= Some(1)
                && answer.policy == Some(format!("p{}", sent.limit))
        }
        503 => {
            !answer.forwarded
                && limit.on_failure == Some("closed")
                && world.weather != Weather::Calm
        }
        status => answer.forwarded && status == sent.request.origin_status,
    };
    ensure(is_explained, || "its answer has no cause".into())?;
    ensure(!answer.forwarded || sent.decided_by() <= sent.left_at(), || {
        "it was forwarded after its client left".into()
    })?;
    let queue = if limit.algorithm == "leaky_bucket" {
        limit.burst * limit.window / limit.limit
    } else {
        0
    };
    let clock_steps = if world.weather == Weather::Unhinged && limit.algorithm == "leaky_bucket" {
        2_500
    } else {
        0
    };
    ensure(sent.decided_by() - sent.at <= queue + clock_steps + 400, || "it waited too long".into())
}

/// The most that can be admitted from `from` to `to`, or `None` if no one bound covers that span.
fn allowance(world: &World, limit: &Limit, from: u64, to: u64) -> Option<u64> {
    let refill = |span: u64| (span * limit.limit).div_ceil(limit.window);
    match limit.algorithm {
        "fixed_window" | "sliding_counter" => {
            (from / limit.window == to / limit.window).then_some(limit.limit)
        }
        "sliding_log" => (to - from < limit.window).then_some(limit.limit),
        "token_bucket" => Some(
            limit.capacity()
                + refill(to - from)
                + if limit.is_leased() { limit.capacity() / 8 } else { 0 },
        ),
        // No request goes before the limiter has answered for it, which can take twice the timeout.
        _ => Some(1 + refill(to - from + if world.is_stormy() { 100 } else { SETTLING })),
    }
}

fn check_admissions(world: &World, limit: &Limit, requests: &[&Sent]) -> Result<(), String> {
    let is_slots = limit.algorithm == "concurrency";
    let times = match (limit.on_failure, world.weather) {
        (_, Weather::Unhinged) if is_slots || limit.window != MONTH => return Ok(()),
        (_, Weather::Calm) => 1,
        // A key that the proxy has not seen counts by address until the limiter is back.
        (None, _) => 1 + u64::from(limit.by_account),
        (Some("closed"), _) if !is_slots => 1,
        // Each proxy alone may see an account as a stranger at first.
        (Some("local"), Weather::OneOutage) => 1 + 2 * world.proxies as u64,
        _ => return Ok(()),
    };
    let mut admitted: Vec<&Sent> =
        requests.iter().copied().filter(|sent| sent.answer.forwarded).collect();
    admitted.sort_by_key(|sent| sent.decided_by());
    if is_slots {
        // A crash ends a request at a time that is not on record.
        admitted.retain(|sent| !sent.has_left() || !world.is_stormy());
        return admitted.iter().try_for_each(|sent| {
            let in_flight = admitted
                .iter()
                .filter(|other| (other.decided_by()..other.ended_at()).contains(&sent.decided_by()))
                .count() as u64;
            ensure(in_flight <= times * limit.limit, || {
                format!("{in_flight} were in flight at {}", sent.decided_by())
            })
        });
    }
    let began =
        |sent: &Sent| if limit.algorithm == "leaky_bucket" { sent.decided_by() } else { sent.at };
    for from in admitted.iter().map(|sent| began(sent)) {
        let mut units = 0;
        for sent in admitted.iter().filter(|sent| began(sent) >= from) {
            units += sent.weight(limit).0;
            let most = allowance(world, limit, from, sent.decided_by())
                .map_or(u64::MAX, |most| times * most);
            ensure(units <= most, || {
                format!("{units} units passed from {from} to {}, over {most}", sent.decided_by())
            })?;
        }
    }
    Ok(())
}

fn check_refusals(world: &World, limit: &Limit, requests: &[&Sent]) -> Result<(), String> {
    let is_exact = world.weather == Weather::Calm
        || (limit.on_failure.is_none() && !limit.by_account && world.weather == Weather::OneOutage);
    let mut has_offended = false;
    for refused in requests.iter().filter(|sent| is_exact && sent.answer.status == 429) {
        let (asked, told) = (refused.at, refused.decided_by());
        let charged = requests
            .iter()
            .filter(|sent| (sent.answer.forwarded || sent.has_left()) && sent.at <= told);
        if limit.has_penalty {
            let is_first = !std::mem::replace(&mut has_offended, true);
            let passed = requests.iter().any(|sent| {
                sent.answer.forwarded
                    && sent.at > told
                    && sent.decided_by() + SETTLING < asked + BLOCK
            });
            let has_leavers = requests.iter().any(|sent| sent.has_left() && sent.at <= told);
            ensure(!(is_first && passed && !has_leavers), || {
                format!("the block at {asked} did not hold")
            })?;
            continue;
        }
        // A refusal is remembered for a second.
        let since =
            asked.saturating_sub(if limit.on_failure.is_some() { LEASE + SETTLING } else { 0 });
        let weighed_since = |start: u64| {
            let is_recent = |sent: &&&Sent| {
                sent.decided_by().max(if sent.answer.forwarded && !limit.is_priced_by_origin {
                    0
                } else {
                    sent.ended_at().min(told) + SETTLING
                }) >= start
            };
            charged.clone().filter(is_recent).map(|sent| sent.weight(limit).1).sum::<u64>()
                + limit.cost
        };
        let room = if limit.is_leased() { limit.capacity() * 7 / 8 } else { limit.capacity() };
        let is_due = match limit.algorithm {
            "concurrency" => {
                charged.clone().filter(|sent| sent.ended_at() + SETTLING >= asked).count() as u64
                    >= limit.limit
            }
            "fixed_window" => weighed_since(asked - asked % limit.window) > room,
            "sliding_counter" => {
                weighed_since(
                    (asked - asked % limit.window)
                        .saturating_sub(limit.window + if limit.is_leased() { LEASE } else { 0 }),
                ) > room
            }
            "sliding_log" => weighed_since(asked.saturating_sub(limit.window)) > room,
            algorithm => charged.clone().any(|first| {
                let room = if algorithm == "leaky_bucket" { limit.burst + 1 } else { room };
                weighed_since(first.at) * limit.window
                    > room * limit.window + since.saturating_sub(first.at + SETTLING) * limit.limit
            }),
        };
        ensure(is_due, || format!("the request at {asked} was refused with room left"))?;
    }
    Ok(())
}

/// Nothing is charged twice, and without lost calls or crashes nothing goes uncharged.
fn check_charges(world: &World, client: usize) {
    let own = || world.sent.iter().filter(|sent| sent.client == client);
    let count =
        |is_counted: &dyn Fn(&Sent) -> bool| own().filter(|sent| is_counted(sent)).count() as u64;
    let (least, most) = match world.is_stormy() {
        false => (
            count(&|sent| sent.answer.forwarded),
            count(&|sent| sent.answer.forwarded || sent.has_left()),
        ),
        true if world.is_meter_strict => (0, count(&|_| true)),
        // Leases are forfeited, and none is for more than twice a second's requests.
        true => (0, 5 * count(&|_| true)),
    };
    let charged = world.charged[client];
    assert!(
        (least..=most).contains(&charged),
        "seed {}, {:?}: {charged} were charged, and not {least} to {most}",
        world.seed,
        world.weather
    );
}
