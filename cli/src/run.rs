//! `levee run`: Envoy with the filter, kept in step with the policy file.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use tempfile::TempDir;

use crate::endpoint::{Endpoint, listen_address};
use crate::envoy::config::{self, Bootstrap};
use crate::envoy::{Admin, Envoy};
use crate::policy_file::PolicyFile;
use crate::watch::{POLL_INTERVAL, Watch};

const RELOAD_TIMEOUT: Duration = Duration::from_secs(30);
const BRIEFLY: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
#[command(after_help = "Envoy is the program that ENVOY names, or else `envoy` on PATH.")]
pub struct Arguments {
    /// The policy file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// The origin
    #[arg(long, value_name = "HOST:PORT")]
    upstream: Endpoint,
    /// Where Envoy takes requests
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:10000", value_parser = listen_address)]
    listen: SocketAddr,
    /// Serve Envoy's admin interface and counters here
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    envoy_admin: Option<SocketAddr>,
    /// Envoy's worker threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    workers: Option<u16>,
}

/// The files that Envoy reads, in a folder that only this user can enter.
struct Files(TempDir);

impl Files {
    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn publish(&self, policy: &PolicyFile) -> Result<()> {
        // Written each time, since a cleaner of temporary files may have been by.
        fs::write(self.path("levee.wasm"), levee_host_test::MODULE)?;
        let filter = config::filter(&self.path("levee.wasm"), &policy.text);
        fs::write(self.path("next.yaml"), config::discovery_file(&filter))?;
        Ok(fs::rename(self.path("next.yaml"), self.path("filter.yaml"))?)
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let mut watch = Watch::new(&arguments.config);
    let policy = PolicyFile::load(&arguments.config)?;
    let program = Envoy::locate()?;
    let listen = vacant(arguments.listen)?;
    let should_stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
        signal_hook::flag::register(signal, Arc::clone(&should_stop))?;
    }
    let should_stop = || should_stop.load(Ordering::Relaxed);

    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let files = Files(tempfile::Builder::new().prefix("levee-").permissions(private).tempdir()?);
    let admin = match arguments.envoy_admin {
        Some(address) => Admin::Tcp(vacant(address)?),
        None => Admin::Socket(files.path("admin")),
    };
    let bootstrap = Bootstrap {
        listen: listen.into(),
        admin: admin.address(),
        upstream: Some(&arguments.upstream),
        filter: config::filter_from_file(&files.path("filter.yaml")),
    };
    files.publish(&policy)?;
    fs::write(files.path("envoy.yaml"), bootstrap.to_yaml())?;

    let mut envoy = Envoy::start(&program, &files.path("envoy.yaml"), arguments.workers)?;
    while !admin.is_ready() {
        if should_stop() {
            return Ok(ExitCode::SUCCESS);
        }
        envoy.ensure_running()?;
        std::thread::sleep(BRIEFLY);
    }
    let path = arguments.config.display();
    eprintln!("levee: listening on http://{listen} before {}", arguments.upstream);
    eprintln!("levee: save {path} to apply it, or press Ctrl-C to stop");

    while !should_stop() {
        envoy.ensure_running()?;
        if watch.was_saved() {
            match PolicyFile::load(&arguments.config)
                .and_then(|policy| reload(&policy, &files, &admin))
            {
                Ok(()) => eprintln!("levee: applied {path}"),
                Err(error) => {
                    eprintln!("levee: {error:#}\nlevee: the previous policy file stays in force")
                }
            }
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(ExitCode::SUCCESS)
}

/// Envoy would share a port with another Envoy without a word, and each would get some requests.
/// This also turns port 0 into a free one.
fn vacant(address: SocketAddr) -> Result<SocketAddr> {
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    Ok(listener.local_addr()?)
}

fn reload(policy: &PolicyFile, files: &Files, admin: &Admin) -> Result<()> {
    let (taken_before, refused_before) = admin.filter_updates()?;
    files.publish(policy)?;
    let deadline = Instant::now() + RELOAD_TIMEOUT;
    while Instant::now() < deadline {
        let (taken, refused) = admin.filter_updates()?;
        ensure!(
            refused == refused_before,
            "Envoy turned the policy file down; its messages are above"
        );
        if taken > taken_before {
            return Ok(());
        }
        std::thread::sleep(BRIEFLY);
    }
    bail!("Envoy has not picked up the policy file")
}
