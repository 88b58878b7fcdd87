//! Runs Envoy as a child process, and follows its reloads through its admin interface.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::config;

const HOW_TO_GET_ENVOY: &str = "Install it (https://www.envoyproxy.io/docs/envoy/latest/start/install) \
    and put it on PATH, or set ENVOY to its path. In a Levee checkout, \
    `export ENVOY=$(scripts/install-envoy)` fetches one";
const PATIENCE: Duration = Duration::from_secs(5);
/// A lease ends a second after the call that got it, and goes back with the worker's next tick.
const LEASE_RETURN: Duration = Duration::from_millis(1_250);
/// The time for a sync to reach a distant limiter.
const LAST_SYNC: Duration = Duration::from_millis(500);
const UPDATE_TIMEOUT: Duration = Duration::from_secs(10);

/// Something that Envoy reloads from discovery files.
#[derive(Clone, Copy)]
pub enum Resource {
    Policy,
    Certificate,
}

/// Where Envoy's admin interface listens.
pub enum Admin {
    Socket(PathBuf),
    Tcp(SocketAddr),
}

impl Admin {
    pub fn address(&self) -> String {
        match self {
            Admin::Socket(path) => config::pipe_address(path),
            Admin::Tcp(address) => config::tcp_address(&(*address).into()),
        }
    }

    pub fn is_ready(&self) -> bool {
        self.get("/ready").is_ok_and(|answer| answer.starts_with("HTTP/1.1 200"))
    }

    /// Has Envoy take no more requests, and waits until the open ones have ended and its workers have told
    /// the limiter all that they hold.
    /// It gives up after five seconds, as under a client that keeps a stream open. A file with
    /// `sync_every` adds its longest interval to both times.
    pub fn drain(&self, config: &levee::Config) -> std::io::Result<()> {
        // The first call closes each connection after its next response, and the second stops new ones.
        self.send("POST", "/drain_listeners?graceful")?;
        self.send("POST", "/drain_listeners")?;
        let interval = config.policies.iter().filter_map(|policy| policy.sync_every).max();
        let interval = Duration::from_millis(interval.unwrap_or_default().0);
        let (deadline, mut quiet_since) = (Instant::now() + PATIENCE + interval, Instant::now());
        let mut calls = 0;
        while Instant::now() < deadline {
            let latest = sum(&self.get("/stats?filter=^wasmcustom.levee.central.calls")?, ": ");
            if latest != calls {
                (calls, quiet_since) = (latest, Instant::now());
            }
            let requests =
                sum(&self.get("/stats?filter=^http.ingress.downstream_rq_active")?, ": ");
            let has_nothing = calls == 0 && interval.is_zero();
            if requests == 0
                && (has_nothing || quiet_since.elapsed() > LEASE_RETURN.max(interval + LAST_SYNC))
            {
                break;
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    fn get(&self, path: &str) -> std::io::Result<String> {
        self.send("GET", path)
    }

    fn send(&self, method: &str, path: &str) -> std::io::Result<String> {
        fn exchange(mut stream: impl Read + Write, line: &str) -> std::io::Result<String> {
            let headers = "host: admin\r\nconnection: close\r\ncontent-length: 0";
            stream.write_all(format!("{line} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes())?;
            std::io::read_to_string(stream)
        }
        let line = format!("{method} {path}");
        match self {
            Admin::Socket(socket) => {
                let stream = UnixStream::connect(socket)?;
                stream.set_read_timeout(Some(PATIENCE))?;
                exchange(stream, &line)
            }
            Admin::Tcp(address) => {
                let stream = TcpStream::connect(address)?;
                stream.set_read_timeout(Some(PATIENCE))?;
                exchange(stream, &line)
            }
        }
    }

    /// Calls `publish`, and waits until Envoy has accepted the files that it wrote.
    pub fn update(&self, resource: Resource, publish: impl FnOnce() -> Result<()>) -> Result<()> {
        let (name, counters, files) = match resource {
            Resource::Policy => ("policy file", "extension_config_discovery", 2),
            Resource::Certificate => ("certificate", "sds", 1),
        };
        let (taken_before, refused_before) = self.updates(counters)?;
        publish()?;
        let deadline = Instant::now() + UPDATE_TIMEOUT;
        while Instant::now() < deadline {
            let (taken, refused) = self.updates(counters)?;
            ensure!(
                refused == refused_before,
                "Envoy turned the {name} down; its messages are above"
            );
            if taken >= taken_before + files {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        bail!("Envoy has not picked up the {name}")
    }

    /// Returns how many updates Envoy has accepted and rejected, from its statistics with this prefix.
    fn updates(&self, prefix: &str) -> std::io::Result<(u64, u64)> {
        let stats = self.get(&format!("/stats?filter=^{prefix}"))?;
        let failed = sum(&stats, ".update_rejected: ") + sum(&stats, ".update_failure: ");
        Ok((sum(&stats, ".update_success: "), failed))
    }
}

/// Adds up the statistics whose lines have `ending` before their value.
fn sum(stats: &str, ending: &str) -> u64 {
    let lines = stats.split_once("\r\n\r\n").map_or(stats, |(_, body)| body).lines();
    lines.filter_map(|line| line.split_once(ending)?.1.parse::<u64>().ok()).sum()
}

/// A running Envoy, which is stopped when this is dropped.
pub struct Envoy(Child);

impl Envoy {
    pub fn locate() -> Result<PathBuf> {
        match std::env::var_os("ENVOY").filter(|name| !name.is_empty()) {
            Some(name) => which::which(&name).ok().with_context(|| {
                format!("ENVOY is {}, which is not a program. {HOW_TO_GET_ENVOY}", name.display())
            }),
            None => which::which("envoy")
                .ok()
                .with_context(|| format!("cannot find Envoy. {HOW_TO_GET_ENVOY}")),
        }
    }

    /// Call this on the main thread. If this process is killed, Linux stops Envoy when the thread that
    /// started it ends.
    pub fn start(
        program: &Path,
        bootstrap: &Path,
        workers: Option<u16>,
        token: &str,
    ) -> Result<Envoy> {
        // Envoy inherits this limit on open files. Each running request takes up to two, so the usual
        // limit of 1,024 is too low.
        rlimit::increase_nofile_limit(u64::MAX)?;
        let mut command = Command::new(program);
        command.arg("--config-path").arg(bootstrap).args([
            "--disable-hot-restart",
            "--drain-strategy",
            "immediate",
            "--log-level",
            "warn",
            "--file-flush-interval-msec",
            "1000",
        ]);
        command.args(workers.iter().flat_map(|count| ["--concurrency".into(), count.to_string()]));
        // Envoy gets a process group of its own, so that Ctrl-C reaches only this process, which then
        // stops Envoy cleanly.
        command
            .env("LEVEE_TOKEN", token)
            .env(levee::adapter::REPORT_VARIABLE, "1")
            .stdin(Stdio::null())
            .process_group(0);
        #[cfg(target_os = "linux")]
        // SAFETY: prctl is a plain system call, and so may be made between fork and exec.
        unsafe {
            command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?));
        }
        Ok(Envoy(command.spawn().with_context(|| format!("cannot start {}", program.display()))?))
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        match self.0.try_wait()? {
            Some(status) => bail!("Envoy stopped ({status}); its messages are above"),
            None => Ok(()),
        }
    }
}

impl Drop for Envoy {
    fn drop(&mut self) {
        if self.ensure_running().is_ok() {
            let _ = kill(Pid::from_raw(self.0.id().cast_signed()), Signal::SIGTERM);
        }
        let deadline = Instant::now() + PATIENCE;
        while self.ensure_running().is_ok() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
