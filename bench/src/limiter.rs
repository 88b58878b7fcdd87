//! The central limiter alone: CPU per decision, memory and start-up.

use std::fmt::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use levee::account::key_hash;
use levee::wire::{self, Call, Claim, Credential, Item, Payer, Purpose};
use levee::{Config, Span};
use levee_envoy_example::{Connection, Process, TOKEN, free_address};
use levee_host_test::Request;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::load::api_key;
use crate::machine::{cpu_time, resident_bytes};
use crate::{LEVEE, judge};

const BATCH: usize = 32;

pub struct Limiter {
    pub process: Process,
    pub address: SocketAddr,
}

/// A folder with the policy file, and a keys file in which each key is an account on the tier `pro`.
pub fn files(policy: &Value, keys: u32) -> TempDir {
    let mut entries = String::new();
    (0..keys).for_each(|n| {
        writeln!(
            entries,
            r#"{{"key": "{}", "account": "account-{n}", "tier": "pro"}},"#,
            api_key(n)
        )
        .unwrap()
    });
    let folder = TempDir::new().unwrap();
    std::fs::write(
        folder.path().join("keys.json"),
        format!(r#"{{"keys": [{}]}}"#, entries.trim_end_matches([',', '\n'])),
    )
    .unwrap();
    std::fs::write(folder.path().join("levee.json"), policy.to_string()).unwrap();
    folder
}

impl Limiter {
    pub fn start(folder: &Path, store: &str) -> Limiter {
        let (mut command, address) =
            (Command::new(Path::new(LEVEE).canonicalize().unwrap()), free_address());
        command.args([
            "serve",
            "--config",
            "levee.json",
            "--keys",
            "keys.json",
            "--store",
            store,
            "--listen",
            &address.to_string(),
        ]);
        let mut process = Process::start(command.current_dir(folder).env("LEVEE_TOKEN", TOKEN));
        process.wait_for("listening on", 1);
        Limiter { process, address }
    }

    /// Decides one request for each key, and returns the microseconds of CPU for each.
    fn decide_all(&self, digest: u64, keys: u32) -> f64 {
        let mut connection = Connection::open(self.address, None);
        let request =
            Request::new("POST", wire::PATH).header("authorization", format!("Bearer {TOKEN}"));
        let item = |number: &u32| Item {
            payer: Payer {
                credential: Credential::Key(key_hash(api_key(*number).as_bytes())),
                address: None,
            },
            purpose: Purpose::Decide,
            request: 0,
            claims: vec![Claim {
                policy: 0,
                parts: None,
                is_unverified: false,
                cost: 1,
                want: 0,
                holding: None,
            }],
        };
        let before = cpu_time(self.process.id());
        for batch in (0..keys).collect::<Vec<_>>().chunks(BATCH) {
            let call = Call {
                digest,
                file: None,
                worker: 1,
                timeout: Span(50),
                items: batch.iter().map(item).collect(),
            };
            let (status, answer) = connection.post(&request, &wire::encode(&[], &call));
            assert!(
                status == 200 && answer.len() > 30 * batch.len(),
                "every item should have a ruling"
            );
        }
        (cpu_time(self.process.id()) - before) / f64::from(keys)
    }
}

pub fn run() {
    println!("\nThe limiter, with a monthly quota for each key and {BATCH} requests a call");
    println!(
        "  {:>9} {:>7} {:>15} {:>13} {:>17} {:>10} {:>15}",
        "keys",
        "store",
        "µs a decision",
        "MB with keys",
        "bytes a counter",
        "start, s",
        "after a kill, s"
    );
    let policy = json!({"policies": [{"name": "quota", "tier": "pro", "limit": 1_000_000, "window": "month"}]});
    let digest = Config::parse(policy.to_string().as_bytes()).unwrap().digest;
    let mut most: f64 = 0.0;
    for keys in [100_000, 1_000_000] {
        let folder = files(&policy, keys);
        for store in ["memory", "disk"] {
            let start = || {
                let began = Instant::now();
                (Limiter::start(folder.path(), store), began.elapsed().as_secs_f64())
            };
            let (mut limiter, first_start) = start();
            let empty = resident_bytes(limiter.process.id());
            limiter.decide_all(digest, keys);
            let cost = limiter.decide_all(digest, keys);
            let per_counter = (resident_bytes(limiter.process.id()) - empty) / f64::from(keys);
            limiter.process.stop(Signal::SIGKILL);
            println!(
                "  {keys:>9} {store:>7} {cost:>15.2} {:>13.0} {per_counter:>17.0} {first_start:>10.2} {:>15.2}",
                empty / 1e6,
                start().1
            );
            most = most.max(per_counter);
        }
    }
    judge("bytes a live counter", most, 200.0);
}
