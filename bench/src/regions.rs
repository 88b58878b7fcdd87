//! The three ways to run in several regions, with proxies that are 2, 80 and 160 ms from the first.

use std::thread;
use std::time::{Duration, Instant};

use levee_host_test::Request;
use levee_test_support::{Connection, Relay};
use serde_json::{Value, json};

use crate::limiter::{self, Limiter};
use crate::proxy::{Proxy, cluster, levee};
use crate::rounds::quantile;
use crate::traffic::api_key;

const ROUND_TRIPS_MS: [u64; 3] = [2, 80, 160];
/// What a busy key sends to each region in a second.
const RATES: [u32; 3] = [20, 50, 80];
const SECONDS: u32 = 6;
const LIMIT: u32 = 600;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Choice {
    Exact,
    SyncEvery,
    Share,
}

struct Region {
    proxy: Proxy,
    _relay: Relay,
}

pub fn run() {
    println!("\nRegions: a quiet key's median latency in ms, and what a busy key gets of {LIMIT}");
    println!("  {:<10}{:>8}{:>8}{:>8}{:>10}", "", "2 ms", "80 ms", "160 ms", "admitted");
    for choice in [Choice::Exact, Choice::SyncEvery, Choice::Share] {
        let policy = policy(choice);
        let folder = limiter::files(&policy, 2);
        let start_limiter =
            |share| Limiter::start(folder.path(), &["--store", "memory", "--share", share]);
        let limiters = match choice {
            Choice::Share => ["33"; 3].map(start_limiter).into(),
            _ => vec![start_limiter("100")],
        };
        let regions = [0, 1, 2].map(|index| match choice {
            Choice::Share => Region::start(&policy, &limiters[index], ROUND_TRIPS_MS[0]),
            _ => Region::start(&policy, &limiters[0], ROUND_TRIPS_MS[index]),
        });
        let [near, middle, far] = regions.each_ref().map(Region::quiet_latency);
        let admitted: usize = thread::scope(|threads| {
            let send = |(region, rate)| threads.spawn(move || Region::admitted(region, rate));
            let senders: Vec<_> = regions.iter().zip(RATES).map(send).collect();
            senders.into_iter().map(|sender| sender.join().unwrap()).sum()
        });
        println!("  {:<10}{near:>8.1}{middle:>8.1}{far:>8.1}{admitted:>10}", format!("{choice:?}"));
    }
}

fn policy(choice: Choice) -> Value {
    let mut quota = json!({"name": "quota", "tier": "pro", "limit": LIMIT, "window": "month"});
    if choice == Choice::SyncEvery {
        quota["sync_every"] = "200ms".into();
    }
    json!({"central": {"timeout": "1s"}, "policies": [quota]})
}

impl Region {
    fn start(policy: &Value, limiter: &Limiter, round_trip_ms: u64) -> Region {
        let relay = Relay::start(limiter.address, Duration::from_millis(round_trip_ms));
        let clusters = vec![cluster("levee", relay.address)];
        Region { proxy: Proxy::start(&[levee("levee", policy.clone())], clusters), _relay: relay }
    }

    fn connect(&self) -> Connection {
        Connection::open(self.proxy.listeners[0], None)
    }

    fn quiet_latency(&self) -> f64 {
        let (mut connection, request) = (self.connect(), Request::get("/").key(&api_key(0)));
        let time_one = |_| {
            thread::sleep(Duration::from_millis(250));
            let began = Instant::now();
            assert!(connection.send(&request).forwarded);
            began.elapsed().as_secs_f64() * 1e3
        };
        quantile(&mut (0..15).map(time_one).collect::<Vec<_>>(), 0.5)
    }

    /// Each request has a connection of its own, so that one which waits does not hold up the next.
    fn admitted(&self, rate: u32) -> usize {
        let (request, began) = (Request::get("/").key(&api_key(1)), Instant::now());
        let send = |nth| {
            thread::sleep((Duration::from_secs(1) * nth / rate).saturating_sub(began.elapsed()));
            let mut connection = self.connect();
            connection.write(&request);
            connection
        };
        let open: Vec<Connection> = (0..SECONDS * rate).map(send).collect();
        open.into_iter()
            .map(|mut connection| connection.read())
            .filter(|sent| sent.forwarded)
            .count()
    }
}
