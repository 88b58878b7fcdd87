//! Lets replicas take turns at a counter that they all want.
//!
//! Without turns each decides its waiting items and all but one lose the swap. A turn is only advice:
//! the swap still guards the counter, so one that lapses or is ignored costs nothing but work.

use levee::recent::Recent;
use redis::{Value, cmd};
use tokio::time::{Duration, Instant};

use super::topology::Topology;
use crate::store::Key;

/// A counter is hot while it meets other replicas at least this often.
const HOT_FOR: Duration = Duration::from_millis(100);
const MOST_REMEMBERED: usize = 1_024;
/// The longest that a replica which has died keeps its turn.
const TURN_MILLISECONDS: u64 = 10;
/// After so many a round goes without its turn, well within a call's default timeout.
const TRIES: usize = 6;
const PAUSE: Duration = Duration::from_micros(500);

/// When each counter last met another replica, and whether that was soon after the time before.
pub struct Contention(Recent<Key, (Instant, bool)>);

impl Contention {
    pub fn new() -> Contention {
        Contention(Recent::new(MOST_REMEMBERED))
    }

    pub fn note(&mut self, key: Key, now: Instant) {
        let is_hot = self.0.get(&key).is_some_and(|(last, _)| now - *last < HOT_FOR);
        self.0.insert(key, (now, is_hot));
    }

    pub fn is_hot(&self, key: &Key, now: Instant) -> bool {
        self.0.get(key).is_some_and(|(last, is_hot)| *is_hot && now - *last < HOT_FOR)
    }
}

pub struct Turn {
    name: String,
    is_held: bool,
    pub had_to_wait: bool,
}

impl Turn {
    pub async fn wait_for(key: Key, topology: &Topology) -> Turn {
        let name = topology.name_of(key) + ":turn";
        let take = [(
            &*name,
            cmd("SET").arg(&name).arg(1).arg("NX").arg("PX").arg(TURN_MILLISECONDS).take(),
        )];
        let (mut is_held, mut had_to_wait) = (false, false);
        for _ in 0..TRIES {
            let reply = topology.run(&take, "").await.remove(0);
            if !matches!(reply, Ok(Value::Nil)) {
                is_held = reply.is_ok();
                break;
            }
            had_to_wait = true;
            tokio::time::sleep(PAUSE).await;
        }
        Turn { name, is_held, had_to_wait }
    }

    pub async fn end(&self, topology: &Topology) {
        if self.is_held {
            topology.run(&[(&self.name, cmd("DEL").arg(&self.name).take())], "").await;
        }
    }
}
