//! Cores, CPU time and memory, as Linux reports them.

use std::fs;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

pub const ENVOY_CORE: usize = 0;
/// The load, the origin and any limiter.
pub const LOAD_CORE: usize = 1;

/// Threads and processes that start later inherit this.
pub fn pin_to(core: usize) {
    pin_to_all(&[core]);
}

pub fn pin_to_all(wanted: &[usize]) {
    let mut cores = CpuSet::new();
    wanted.iter().for_each(|core| cores.set(*core).unwrap());
    sched_setaffinity(Pid::from_raw(0), &cores).expect("the benchmarks need cores 0 and 1");
}

/// Microseconds that the process's threads have run.
pub fn cpu_time(process: u32) -> f64 {
    let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    let reports =
        threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
    reports.map(|report| first_number(&report) / 1e3).sum()
}

pub fn resident_bytes(process: u32) -> f64 {
    memory(process, "VmRSS:").unwrap()
}

/// A line of the process's status, in bytes.
pub fn memory(process: u32, name: &str) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    Some(first_number(status.split_once(name)?.1) * 1024.0)
}

fn first_number(text: &str) -> f64 {
    text.split_whitespace().next().unwrap().parse().unwrap()
}
