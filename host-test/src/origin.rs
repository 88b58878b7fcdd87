//! An origin that works on a fixed number of requests at a time, and queues the rest without limit.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

/// Works out when such an origin responds. Like most real ones, it does not notice that a client has left.
#[derive(Debug, Default)]
pub struct OriginQueue {
    /// When each of its busy workers is next free.
    free_at: BinaryHeap<Reverse<Duration>>,
}

impl OriginQueue {
    /// Takes a request that arrives at `now` and is this much `work`, and returns how long its response takes.
    pub fn add(&mut self, capacity: usize, work: Duration, now: Duration) -> Duration {
        let mut start = now;
        while let Some(&Reverse(free_at)) = self.free_at.peek()
            && (free_at <= now || self.free_at.len() >= capacity)
        {
            self.free_at.pop();
            start = start.max(free_at);
        }
        self.free_at.push(Reverse(start + work));
        start + work - now
    }
}
