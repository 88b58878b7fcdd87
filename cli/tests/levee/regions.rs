//! `sync_every` in real Envoy, with proxies that are 2, 80 and 160 ms from one limiter.

use std::thread;
use std::time::{Duration, Instant};

use levee_host_test::Request;
use levee_test_support::{Connection, Relay, Valkey, wait_until};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::rig::{Folder, KEYS, Limiter, Site};

const ROUND_TRIPS_MS: [u64; 3] = [2, 80, 160];
const LIMIT: usize = 600;
const PER_SECOND: u32 = 50;
const POLICY: &str = r#"{"usage_path": "/usage",
    "policies": [{"name": "quota", "tier": "*", "limit": 600, "window": "366d", "sync_every": "200ms"}]}"#;

struct Fleet {
    limiter: Limiter,
    sites: Vec<(Site, Relay)>,
}

impl Fleet {
    /// Each proxy has seen the key once.
    fn start(options: &str) -> Fleet {
        let folder = Folder::with(&[("levee.json", POLICY), ("keys.json", KEYS)]);
        let limiter = Limiter::start_in(folder, &format!("--keys keys.json {options}"));
        let start_site = |milliseconds| {
            let relay = Relay::start(limiter.address, Duration::from_millis(milliseconds));
            let options = format!("--limiter {}", relay.address);
            (Site::exported_with(&options, POLICY, 2, |yaml, _| yaml), relay)
        };
        let fleet = Fleet { sites: ROUND_TRIPS_MS.map(start_site).into(), limiter };
        for (nth, (site, _)) in fleet.sites.iter().enumerate() {
            assert!(site.send(&Request::get("/").key("k-pro")).forwarded);
            fleet.wait_for_bill(nth + 1);
        }
        // The last proxy's answer is still on its way when the limiter has counted its request.
        thread::sleep(Duration::from_secs(1));
        fleet
    }

    /// Sends steadily to every proxy, and returns how many requests were admitted.
    fn send_for(&self, seconds: u32) -> usize {
        let send = |site: &Site| {
            let (mut connection, began) = (Connection::open(site.address, None), Instant::now());
            let is_admitted = |nth: &u32| {
                thread::sleep(
                    (Duration::from_secs(1) * *nth / PER_SECOND).saturating_sub(began.elapsed()),
                );
                connection.send(&Request::get("/").key("k-pro")).forwarded
            };
            (0..seconds * PER_SECOND).filter(is_admitted).count()
        };
        thread::scope(|threads| {
            let senders: Vec<_> =
                self.sites.iter().map(|(site, _)| threads.spawn(|| send(site))).collect();
            senders.into_iter().map(|sender| sender.join().unwrap()).sum()
        })
    }

    /// How many requests have waited for the limiter in vain. At 80 ms or more, any that waits does.
    fn waits_in_vain(&self) -> Vec<Option<u64>> {
        let stat =
            |(site, _): &(Site, Relay)| site.envoy.stat("wasmcustom.levee.central.decided_alone");
        self.sites.iter().map(stat).collect()
    }

    fn wait_for_bill(&self, requests: usize) {
        let billed = || {
            let page = self.sites[0].0.send(&Request::get("/usage").key("k-pro")).body;
            serde_json::from_str::<Value>(&page).unwrap()["limits"][0]["used"].as_u64()
        };
        wait_until(&format!("{requests} are billed"), || billed() == Some(requests as u64));
    }
}

#[test]
fn three_regions_share_one_limit_within_the_bound_and_no_request_waits() {
    let fleet = Fleet::start("");
    let before = fleet.waits_in_vain();
    let admitted = 3 + fleet.send_for(6);
    let bound = 3 * PER_SECOND as usize * 2 * (200 + 160) / 1_000;
    assert!((LIMIT..=LIMIT + bound).contains(&admitted), "{admitted}");
    assert_eq!(fleet.waits_in_vain(), before);
    fleet.wait_for_bill(admitted);
}

/// A frozen limiter later carries out calls that the proxies have given up, and have sent again.
#[test]
fn usage_from_a_partition_is_billed_once_on_both_stores() {
    let valkey = Valkey::start("");
    for options in ["--store store".into(), format!("--store {}", valkey.url())] {
        let mut fleet = Fleet::start(&options);
        let before = fleet.waits_in_vain();
        fleet.limiter.process.signal(Signal::SIGSTOP);
        assert_eq!(fleet.send_for(2), 300);
        thread::sleep(Duration::from_secs(4));
        fleet.limiter.process.signal(Signal::SIGCONT);
        fleet.wait_for_bill(303);
        thread::sleep(Duration::from_secs(3));
        fleet.wait_for_bill(303);
        assert_eq!(fleet.waits_in_vain(), before);
    }
}
