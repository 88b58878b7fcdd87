//! The commands that read logs, at three sizes.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use rand::{RngExt, SeedableRng};

use crate::LEVEE;

pub fn run() {
    println!("\nlevee replay, with the example policy file and 10,000 clients");
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log");
    for lines in [10_000, 100_000, 1_000_000] {
        write_log(File::create(&log).unwrap(), lines);
        let before = children_cpu_time();
        let mut replay = Command::new(LEVEE);
        replay.args(["replay", "--config", "envoy-example/levee.json"]).arg(&log);
        assert!(replay.stdout(Stdio::null()).status().unwrap().success());
        let spent = children_cpu_time() - before;
        println!(
            "  {lines:>9} lines: {:.2} s of CPU, {:.1} µs a line",
            spent / 1e6,
            spent / f64::from(lines)
        );
    }
}

fn children_cpu_time() -> f64 {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
    (usage.user_time() + usage.system_time()).num_microseconds() as f64
}

fn write_log(file: File, lines: u32) {
    let (mut out, mut random) = (BufWriter::new(file), rand_pcg::Pcg32::seed_from_u64(1));
    for line in 0..lines {
        let time = 1.8e9 + f64::from(line) / 500.0 + random.random_range(0.0..30.0);
        let ip = Ipv4Addr::from_bits(0x2000_0000 + 97 * random.random_range(0..10_000));
        writeln!(
            out,
            r#"{{"time": {time:.3}, "ip": "{ip}", "method": "GET", "path": "/items/{line}"}}"#
        )
        .unwrap();
    }
}
