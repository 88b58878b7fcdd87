//! Counts each peer's failed sign-ins, to decide how long the next one waits and whether it is logged.
//!
//! A right token never comes here. Operators often share an address with everyone else, as behind a
//! tunnel or a proxy, so a lockout by address would let a guesser keep them out.

use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use hashbrown::HashMap;

const FIRST_DELAY: Duration = Duration::from_millis(250);
/// Short of the 10 seconds for which a stopping limiter waits for open requests.
const MAX_DELAY: Duration = Duration::from_secs(4);
/// A peer that has not failed for this long starts afresh.
const MEMORY: Duration = Duration::from_secs(600);
const BETWEEN_LINES: Duration = Duration::from_secs(60);
/// Each peer can add a line a minute to the log, so this bounds the log as well as the memory.
const MAX_PEERS: usize = 32;

#[derive(Default)]
pub struct FailedSignIns {
    /// The key `None` stands for all the peers that found no room.
    peers: HashMap<Option<IpAddr>, Failures>,
}

struct Failures {
    count: u32,
    last_at: Instant,
    logged_at: Option<Instant>,
}

/// What to do about one failed sign-in.
pub struct Failure {
    pub delay: Duration,
    pub log_line: Option<String>,
}

impl FailedSignIns {
    pub fn add(&mut self, peer: IpAddr, now: Instant) -> Failure {
        let peer = peer.to_canonical();
        self.peers.retain(|_, failures| now - failures.last_at < MEMORY);
        let own_key = Some(network(peer));
        let has_room = self.peers.len() < MAX_PEERS || self.peers.contains_key(&own_key);
        let key = if has_room { own_key } else { None };
        let failures =
            self.peers.entry(key).or_insert(Failures { count: 0, last_at: now, logged_at: None });
        let delay = FIRST_DELAY.saturating_mul(2u32.saturating_pow(failures.count)).min(MAX_DELAY);
        failures.count = failures.count.saturating_add(1);
        failures.last_at = now;
        if failures.logged_at.is_some_and(|at| now - at < BETWEEN_LINES) {
            return Failure { delay, log_line: None };
        }
        failures.logged_at = Some(now);
        let source = if has_room { "there" } else { "too many addresses to list" };
        let count = failures.count;
        let line = format!("failed sign-in at the admin port from {peer} ({count} from {source})");
        Failure { delay, log_line: Some(line) }
    }
}

/// An IPv6 host can use any address of its /64.
fn network(peer: IpAddr) -> IpAddr {
    match peer {
        IpAddr::V4(_) => peer,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn the_delay_doubles_for_one_network_up_to_a_limit_and_is_forgotten() {
        let (mut failures, now) = (FailedSignIns::default(), Instant::now());
        let mut delay = |peer: &str, at| failures.add(peer.parse().unwrap(), at).delay.as_millis();
        let delays = [1, 2, 3, 4, 5, 6].map(|host| delay(&format!("2001:db8::{host}"), now));
        assert_eq!(delays, [250, 500, 1_000, 2_000, 4_000, 4_000]);
        assert_eq!(delay("2001:db8:0:1::1", now), 250);
        assert_eq!(delay("2001:db8::1", now + MEMORY), 250);
    }

    #[test]
    fn many_peers_fill_neither_the_memory_nor_the_log_and_are_still_slowed() {
        let (mut failures, now) = (FailedSignIns::default(), Instant::now());
        let peer = |number: u32| IpAddr::from(Ipv4Addr::from_bits(0x0a00_0000 + number));
        let lines = (0..10_000).filter_map(|number| failures.add(peer(number), now).log_line);
        assert_eq!(lines.count(), MAX_PEERS + 1);
        assert_eq!(failures.peers.len(), MAX_PEERS + 1);
        let later = failures.add(peer(10_000), now + BETWEEN_LINES);
        assert_eq!(later.delay, MAX_DELAY);
        assert!(later.log_line.unwrap().ends_with("(9969 from too many addresses to list)"));
    }
}
