//! `make soak`: the company's example under every kind of traffic, while its dependencies keep failing.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use levee_test_support::allow_open_files;
use levee_test_support::company::traffic::{BLOCKED_ADDRESS, burst, under_traffic};
use levee_test_support::company::{Bill, Company};
use nix::sys::signal::Signal;

use crate::LEVEE;
use crate::machine::memory;
use crate::proxy::Module;

/// In seconds. Each failure happens once in a cycle.
const CYCLE: u64 = 120;
/// How far the export may be from the origin's bill, as a share of it. docs/guarantees.md lists what
/// these failures can cost.
const BILLING_TOLERANCE: f64 = 0.001;

/// The megabytes of Envoy, of the limiter that is never killed, and of Valkey.
type Sizes = [f64; 3];

pub fn run(module: Module, minutes: u64) {
    allow_open_files(16_384);
    let mut company = Company::start(Path::new(LEVEE), module == Module::Native);
    let (proxy, mut sizes) = (company.address, Vec::new());
    println!("{module:?}\nminute  Envoy, MB  limiter, MB  Valkey, MB");
    let statuses = under_traffic(proxy, || {
        let began = Instant::now();
        std::thread::scope(|threads| {
            for second in 1..minutes * 60 {
                sleep(Duration::from_secs(second).saturating_sub(began.elapsed()));
                // This interval brings bursts into each of the failures in turn.
                if second % 23 == 0 {
                    threads.spawn(move || expect_decisions("burst", burst(proxy, second as u32)));
                }
                if second % 4 == 0 {
                    company.reload(second);
                }
                disturb(&mut company, second % CYCLE);
                if second % 60 == 59 {
                    let [envoy, limiter, valkey] = *sizes.push_mut(measure(&company));
                    println!("{:>6}{envoy:>11.1}{limiter:>13.1}{valkey:>12.1}", second / 60 + 1);
                }
            }
        });
    });
    sleep(Duration::from_secs(10));

    let (served, exported) = (company.served(), company.exported());
    statuses.iter().for_each(|(client, counts)| println!("{client}: {counts:?}"));
    println!("served:   {served:?}\nexported: {exported:?}");
    for (client, counts) in statuses {
        expect_decisions(client, counts.into_keys());
    }
    assert!(!company.envoy.process.has_logged_a_trap(), "the module trapped");
    assert_eq!(company.envoy.stat("wasmcustom.levee.panics").unwrap_or(0), 0);
    expect_flat(&sizes);
    expect_same_bill(&served, &exported);
    println!("Memory was flat, no request hung, the module never trapped, and the export adds up.");
}

/// Does what is due at this second of the cycle.
fn disturb(company: &mut Company, second: u64) {
    match second {
        5 => _ = company.admin(&format!("block {BLOCKED_ADDRESS} --force")),
        6 => _ = company.admin("override acme rate 2x --for 1m"),
        // The store is slow.
        10..20 => company.valkey.ask("CLIENT PAUSE 400"),
        // One limiter is frozen, and then the store, and then both limiters.
        30 => company.limiters[0].process.signal(Signal::SIGSTOP),
        36 => company.limiters[0].process.signal(Signal::SIGCONT),
        45 => company.valkey.process.signal(Signal::SIGSTOP),
        48 => company.valkey.process.signal(Signal::SIGCONT),
        62 | 68 => {
            let signal = if second == 62 { Signal::SIGSTOP } else { Signal::SIGCONT };
            company.limiters.iter_mut().for_each(|limiter| limiter.process.signal(signal));
        }
        80 => _ = company.limiters[1].process.stop(Signal::SIGKILL),
        90 => _ = company.limiters[1].process.stop(Signal::SIGTERM),
        85 | 92 => company.start_limiter_again(1),
        100 => company.valkey.kill(),
        103 => company.valkey.start_again(),
        112 => _ = company.admin(&format!("unblock {BLOCKED_ADDRESS}")),
        _ => {}
    }
}

/// Pages of files are left out, because the kernel takes them back at will.
fn measure(company: &Company) -> Sizes {
    [&company.envoy.process, &company.limiters[0].process, &company.valkey.process]
        .map(|process| memory(process.id(), "RssAnon:").unwrap() / 1e6)
}

fn expect_decisions(client: &str, statuses: impl IntoIterator<Item = u16>) {
    for status in statuses {
        assert!([200, 401, 403, 404, 429, 503].contains(&status), "{client} got {status}");
    }
}

fn expect_flat(sizes: &[Sizes]) {
    let (early, late) = sizes.split_at(sizes.len() / 2);
    for (index, process) in ["Envoy", "the limiter", "Valkey"].iter().enumerate() {
        let peak = |part: &[Sizes]| part.iter().map(|sizes| sizes[index]).fold(0.0, f64::max);
        assert!(peak(late) <= 1.1 * peak(early) + 2.0, "the memory of {process} grew");
    }
}

fn expect_same_bill(served: &Bill, exported: &Bill) {
    for (policy, units) in served {
        let difference = units.abs_diff(exported[policy]);
        assert!(difference as f64 <= BILLING_TOLERANCE * *units as f64, "{policy} is off");
    }
}
