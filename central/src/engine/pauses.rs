//! Keeps the pauses that origins have asked of central counters.

use levee::algorithm::Pause;
use levee::wire::Receipt;
use levee::{Millis, Timestamp, Units};

use super::budget::{Rank, Ranking};
use super::counter::{Change, Counter};
use super::store::{Key, Store, Stored};

pub fn read(store: &mut Store, key: Key, now: Timestamp) -> Pause {
    let stored = store.get(key).filter(|stored| stored.expiry > now);
    Pause::read(stored.unwrap_or_default().usage, now)
}

/// Has the counter admit nothing for `length` from now, unless it is paused for longer already.
pub fn start(store: &mut Store, key: Key, counter: &Counter, length: Millis, now: Timestamp) {
    let before = read(store, key, now);
    let Some(after) = before.extended(length) else { return };
    let (usage, expiry) = after.write(&counter.rule, now);
    store.put(key, Stored { usage, expiry }, true);
    store.rank(key, counter.pool.map(|pool| Ranking { pool, rank: Rank::BLOCKED }), true);
    if counter.rule.queues() {
        counter.apply(store, Change::Postpone(after.total - before.total), now);
    }
}

/// Moves a queue's next free turn to the pause's end, if it is earlier. The pause and the counter are
/// stored apart, so a crash or a lost swap can leave the counter without the pause.
pub fn hold_queue(store: &mut Store, pause: Pause, counter: &Counter, now: Timestamp) {
    if counter.rule.queues() && pause.left > Millis::ZERO {
        let missing = pause.left - counter.read(store, 0, now).reset;
        if missing > Millis::ZERO {
            counter.apply(store, Change::Postpone(missing), now);
        }
    }
}

/// How much longer a queued request has to wait. Its receipt has the time at which its turn ends, less all
/// the pauses until it was booked, so adding all the pauses until now gives the time at which it ends now.
pub fn wait_for_turn(
    pause: Pause,
    counter: &Counter,
    receipt: Receipt,
    cost: Units,
    now: Timestamp,
) -> Millis {
    let rule = &counter.rule;
    let length = Millis(rule.window.length().times(cost).0.div_ceil(rule.limit.max(1)) + 1);
    let wait = receipt.at + pause.total - length - now;
    // Only a clock that has been set back makes it longer than all pauses together.
    if wait > pause.total + Millis::CLOCK_JITTER { pause.left } else { wait.max(pause.left) }
}
