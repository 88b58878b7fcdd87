//! The dashboard and the commands on a large limiter, and what they do to decisions.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use levee_host_test::Request;
use levee_test_support::live::ADMIN_TOKEN;
use levee_test_support::{free_address, send};
use serde_json::json;

use crate::calls::{BATCH, Caller};
use crate::limiter::{self, Limiter};
use crate::rounds::quantile;
use crate::{LEVEE, machine};

fn timed(act: impl FnOnce()) -> f64 {
    let began = Instant::now();
    act();
    began.elapsed().as_secs_f64() * 1e3
}

pub fn run() {
    // Each account is near this quota after one request, which is the most work for the board.
    let policy =
        json!({"policies": [{"name": "quota", "tier": "pro", "limit": 1, "window": "month"}]});
    for accounts in [100_000, 1_000_000] {
        println!("\nThe admin port with {accounts} accounts, all near their quota; in ms");
        println!("  {:<14}{:>8}{:>34}", "", "median", "a call meanwhile: p50, p99, worst");
        let (folder, admin) = (limiter::files(&policy, accounts), free_address());
        machine::pin_to(machine::ENVOY_CORE);
        let limiter = Limiter::start(folder.path(), &["--admin", &admin.to_string()]);
        machine::pin_to(machine::LOAD_CORE);
        limiter.decide_all(&policy, accounts);

        let get = |path| {
            let request = Request::get(path)
                .host("localhost")
                .header("authorization", format!("Bearer {ADMIN_TOKEN}"));
            assert_eq!(send(admin, &request).status, 200);
        };
        let command = |arguments: &str| {
            let mut command = Command::new(LEVEE);
            command
                .args(format!("{arguments} --admin {admin}").split(' '))
                .env("LEVEE_ADMIN_TOKEN", ADMIN_TOKEN);
            assert!(command.output().unwrap().status.success());
        };
        let month = jiff::Timestamp::now().strftime("%Y-%m").to_string();
        let errands: [(&str, usize, &(dyn Fn() + Sync)); 7] = [
            ("nothing", 40, &|| ()),
            ("dashboard", 40, &|| get("/api/dashboard")),
            ("/metrics", 40, &|| get("/metrics")),
            ("levee top", 40, &|| command("top")),
            ("levee usage", 40, &|| command("usage account-7")),
            ("levee reset", 40, &|| command("reset account-7")),
            ("levee export", 3, &|| command(&format!("export usage --period {month}"))),
        ];
        for (name, times, errand) in errands {
            let is_over = AtomicBool::new(false);
            let (mut own, mut calls): (Vec<f64>, Vec<f64>) = std::thread::scope(|threads| {
                let calls = threads.spawn(|| {
                    let mut caller = Caller::new(limiter.address, &policy);
                    let firsts = (0..accounts)
                        .step_by(BATCH)
                        .cycle()
                        .take_while(|_| !is_over.load(Ordering::Relaxed));
                    firsts
                        .map(|first| timed(|| _ = caller.decide((first..accounts).take(BATCH))))
                        .collect()
                });
                let own = (0..times)
                    .map(|_| timed(errand))
                    .inspect(|_| std::thread::sleep(Duration::from_millis(50)))
                    .collect();
                is_over.store(true, Ordering::Relaxed);
                (own, calls.join().unwrap())
            });
            let [median, tail, worst] =
                [0.5, 0.99, 0.999_999].map(|share| quantile(&mut calls, share));
            println!(
                "  {name:<14}{:>8.1}{median:>22.2}{tail:>6.2}{worst:>6.1}",
                quantile(&mut own, 0.5)
            );
        }
    }
}
