//! Replicas on one Valkey: quiet keys, and one hot key that they all contend for.

use std::time::{Duration, Instant};

use levee_test_support::Valkey;
use serde_json::json;

use crate::calls::{BATCH, Caller};
use crate::judge;
use crate::limiter::{self, Limiter};
use crate::machine::{self, cpu_time};
use crate::rounds::quantile;

const KEYS: u32 = 100_000;
/// Spread over the replicas, so that the load is the same however many there are.
const CALLERS: usize = 16;
const SLICE: Duration = Duration::from_millis(300);

pub fn run(rounds: usize) {
    println!("\nReplicas on Valkey, with {CALLERS} callers of {BATCH} requests a call");
    let policy = json!({"policies": [{"name": "quota", "tier": "pro", "limit": 4_000_000_000u32, "window": "month", "strict": true}]});
    let folder = limiter::files(&policy, KEYS);
    machine::pin_to(machine::ENVOY_CORE);
    let valkey = Valkey::start("save \"\"");
    machine::pin_to(machine::LOAD_CORE);
    let replicas = [(); 4].map(|()| Limiter::start(folder.path(), &["--store", &valkey.url()]));

    let (reads, calls) = (valkey.stat("total_reads_processed"), KEYS as usize / BATCH);
    assert!(Caller::new(replicas[0].address, &policy).decide_each(KEYS) > 0.99);
    judge(
        "round trips for a call on its own",
        (valkey.stat("total_reads_processed") - reads) / calls as f64,
        2.2,
    );
    println!("  bytes a counter in Valkey: {:.0}", valkey.stat("used_memory") / f64::from(KEYS));

    let slice = |keys: u32, count: usize| {
        // With as many keys as replicas, each replica has its own, and none contend.
        let pick = move |caller: u32, key: u32| {
            if keys as usize == count { caller % keys } else { key % keys }
        };
        let spent = || {
            [
                valkey.stat("total_reads_processed"),
                replicas.iter().map(|replica| cpu_time(replica.process.id())).sum(),
                cpu_time(valkey.process.id()),
            ]
        };
        let mut callers: Vec<Caller> =
            (0..CALLERS).map(|n| Caller::new(replicas[n % count].address, &policy)).collect();
        let (before, began) = (spent(), Instant::now());
        let (sent, admitted) = std::thread::scope(|threads| {
            let threads: Vec<_> = (0..)
                .zip(&mut callers)
                .map(|(n, caller)| {
                    threads.spawn(move || {
                        let firsts = (n * KEYS / CALLERS as u32..)
                            .step_by(BATCH)
                            .take_while(|_| began.elapsed() < SLICE);
                        firsts.fold((0, 0), |(sent, admitted), first| {
                            (
                                sent + BATCH,
                                admitted
                                    + caller.decide((first..).take(BATCH).map(|key| pick(n, key))),
                            )
                        })
                    })
                })
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap())
                .fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1))
        });
        let (seconds, after, admitted) = (began.elapsed().as_secs_f64(), spent(), admitted as f64);
        let [trips, limiter, server] =
            [0, 1, 2].map(|index| (after[index] - before[index]) / admitted);
        [
            admitted / seconds,
            trips * BATCH as f64,
            limiter,
            server,
            100.0 * (1.0 - admitted / sent as f64),
        ]
    };
    let variants =
        [KEYS, 1].into_iter().flat_map(|keys| [1, 2, 4].map(|count| (keys, count))).chain([(4, 4)]);
    let slices: Vec<Vec<[f64; 5]>> = (0..rounds / 5)
        .map(|_| variants.clone().map(|(keys, count)| slice(keys, count)).collect())
        .collect();
    println!(
        "      keys  replicas  decisions a second  round trips a call  µs in Levee  µs in Valkey  % not admitted"
    );
    let median = |of: &dyn Fn(&[[f64; 5]]) -> f64| {
        quantile(&mut slices.iter().map(|round| of(round)).collect::<Vec<_>>(), 0.5)
    };
    for (index, (keys, count)) in variants.enumerate() {
        let [rate, trips, limiter, server, missed] =
            [0, 1, 2, 3, 4].map(|column| median(&|round| round[index][column]));
        println!(
            "  {keys:>8}{count:>10}{rate:>20.0}{trips:>20.2}{limiter:>13.2}{server:>14.2}{missed:>16.2}"
        );
    }
    println!(
        "  the hot key's rate with one replica against four: {:.2}",
        median(&|round| round[3][0] / round[5][0])
    );
    println!(
        "  the same where each replica has a key of its own: {:.2}",
        median(&|round| round[3][0] / round[6][0])
    );
}
