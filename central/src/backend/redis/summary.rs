//! Shares the traffic summary between replicas, as the keys `PREFIX:1:board` and `PREFIX:1:board-detail1`.
//!
//! A value that cannot be read is replaced, because it holds no usage. A replica without traffic
//! writes only every 30 s, because metered services bill each command.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use levee::Timestamp;
use levee::wire::Failure;

use super::topology::Topology;
use super::values::{Bytes, Swap, Swapped};
use crate::locked;
use crate::summary::{Half, RESETS_LAST, ReplicaSummary, SharedSummary, TrafficSummary};

/// Swaps that may be lost to other replicas before the news is kept for the next second.
const ATTEMPTS: usize = 4;
/// How often a replica with no news tells the others that it is still there.
const HEARTBEAT: Duration = Duration::from_secs(30);
/// Longer than the second between two writes, so that a replica with traffic never makes a caller
/// wait for a read.
const FRESH_FOR: Duration = Duration::from_millis(1_500);

#[derive(Default)]
pub struct SummarySync {
    /// When this replica last wrote, and the digest of its policy file at that time.
    published: Mutex<Option<(Instant, u64)>>,
    /// When this replica last tried to read the keys, which every write also does.
    read_at: Mutex<Option<Instant>>,
}

impl SummarySync {
    pub async fn publish(&self, topology: &Topology, summary: &ReplicaSummary, digest: u64) {
        if !summary.has_news() && !self.is_heartbeat_due(digest) {
            return;
        }
        let news = summary.take_news();
        *locked(&self.read_at) = Some(Instant::now());
        match merge_into_redis(topology, news).await {
            Ok(shared) => {
                summary.replace_shared(shared);
                *locked(&self.published) = Some((Instant::now(), digest));
            }
            Err(unpublished) => summary.record(|own| own.merge(*unpublished)),
        }
    }

    pub async fn refresh(&self, topology: &Topology, summary: &ReplicaSummary) {
        if locked(&self.read_at).is_some_and(|at| at.elapsed() < FRESH_FOR) {
            return;
        }
        *locked(&self.read_at) = Some(Instant::now());
        if let Some((values, _)) = read(topology).await {
            summary.replace_shared(decode(&values).into_summary());
        }
    }

    fn is_heartbeat_due(&self, digest: u64) -> bool {
        locked(&self.published)
            .is_none_or(|(at, published)| published != digest || at.elapsed() >= HEARTBEAT)
    }
}

fn key_name(topology: &Topology, half: Half) -> String {
    let name = match half {
        Half::Board => "board",
        // The number is the version of the value's format.
        Half::Detail => "board-detail1",
    };
    topology.namespace() + name
}

/// The value of each [`Half`], and the time.
async fn read(topology: &Topology) -> Option<(Vec<Bytes>, Timestamp)> {
    let [board, detail] = [Half::Board, Half::Detail].map(|half| key_name(topology, half));
    topology.read(&[&board, &detail]).await.ok()
}

fn decode(values: &[Bytes]) -> SharedSummary {
    let payload = |half: Half| values[half as usize].payload().unwrap_or_default();
    let shared = SharedSummary::decode(payload(Half::Board)).unwrap_or_default();
    shared.with_detail(payload(Half::Detail))
}

/// Returns the summary that Redis now holds. The error is the part of `news` to send again.
async fn merge_into_redis(
    topology: &Topology,
    mut news: TrafficSummary,
) -> Result<TrafficSummary, Box<TrafficSummary>> {
    let mut unwritten = news.halves();
    for _ in 0..ATTEMPTS {
        let Some((values, now)) = read(topology).await else { break };
        let mut shared = decode(&values);
        shared.add(news.clone(), now);
        let encoded = |half: &Half| match half {
            Half::Board => shared.encode(),
            Half::Detail => shared.encode_detail(),
        };
        let writes: Vec<(Half, String, Bytes)> = (unwritten.iter())
            .map(|half| (*half, key_name(topology, *half), Bytes::new(&encoded(half))))
            .collect();
        let swaps: Vec<Swap> = (writes.iter())
            .map(|(half, name, new)| Swap {
                name,
                old: &values[*half as usize],
                new,
                lifetime: RESETS_LAST,
            })
            .collect();
        let mut has_failed = false;
        for ((half, ..), swapped) in writes.iter().zip(topology.swap(&swaps).await) {
            match swapped {
                Swapped::Yes(_) => {
                    news.drop_counts(*half);
                    unwritten.retain(|other| other != half);
                }
                Swapped::Conflict => {}
                Swapped::Failed(failure, _) => {
                    has_failed = true;
                    // The counts may have been added, and must not be added twice.
                    if failure == Failure::Unconfirmed {
                        news.drop_counts(*half);
                    }
                }
            }
        }
        if unwritten.is_empty() {
            return Ok(shared.into_summary());
        }
        if has_failed {
            break;
        }
    }
    Err(news.into())
}
