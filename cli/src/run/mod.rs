//! `levee run`: Envoy with the filter, and a limiter, kept in step with the policy file.

mod central;

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use central::Central;
use tempfile::TempDir;

use crate::endpoint::{Endpoint, bind, listen_address};
use crate::envoy::config::{Bootstrap, Environment, Filter, LimiterCluster, Speaks};
use crate::envoy::{Admin, Envoy};
use crate::input_file::PolicyFile;
use crate::limiter::{self, Running};
use crate::watch::{self, POLL_INTERVAL, Watch};

const RELOAD_TIMEOUT: Duration = Duration::from_secs(10);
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
    #[command(flatten)]
    own_limiter: limiter::Options,
    /// Use a running `levee serve`, with LEVEE_TOKEN, instead of starting a limiter
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["keys", "store", "admin"])]
    limiter: Option<Endpoint>,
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
        // The token is always passed, since a change of environment would make Envoy build new VMs.
        let filters =
            [(Filter::Http, true), (Filter::Connections, policy.config.uses_connection_filter())];
        for (filter, is_used) in filters {
            let inline = is_used.then(|| {
                filter.inline(&self.path("levee.wasm"), &policy.text, Environment::TokenAndReports)
            });
            fs::write(self.path("next.yaml"), filter.discovery_file(inline))?;
            fs::rename(self.path("next.yaml"), self.of(filter))?;
        }
        Ok(())
    }

    fn of(&self, filter: Filter) -> PathBuf {
        self.path(&format!("{}.yaml", filter.name()))
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let watch = Watch::new(&arguments.config);
    let policy = PolicyFile::load(&arguments.config)?;
    let mut central = Central::new(
        &arguments.own_limiter,
        &arguments.config,
        arguments.limiter.as_ref(),
        policy.config.central.speaks_rls,
    )?;
    let result = run_envoy(arguments, &policy, watch, &mut central);
    // After Envoy, whose last calls it still answers.
    let stopped = central.running.map_or(Ok(()), Running::stop);
    result.and(stopped).map(|()| ExitCode::SUCCESS)
}

fn run_envoy(
    arguments: &Arguments,
    policy: &PolicyFile,
    mut watch: Watch,
    central: &mut Central,
) -> Result<()> {
    let program = Envoy::locate()?;
    let listen = vacant(arguments.listen)?;
    let should_stop = crate::signals::catch_stop()?;
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let files = Files(tempfile::Builder::new().prefix("levee-").permissions(private).tempdir()?);
    central.start(&policy.config, &files.path(""))?;
    let admin = match arguments.envoy_admin {
        Some(address) => Admin::Tcp(vacant(address)?),
        None => Admin::Socket(files.path("admin")),
    };
    let cluster = &policy.config.central.cluster;
    let bootstrap = Bootstrap {
        listen: listen.into(),
        admin: admin.address(),
        upstream: Some(&arguments.upstream),
        limiter: Some(LimiterCluster {
            name: cluster,
            replicas: std::slice::from_ref(&central.address),
            is_checked: arguments.limiter.is_some(),
            authority_file: None,
            speaks: Speaks::of(&policy.config),
        }),
        filter: Filter::Http.in_file(&files.of(Filter::Http)),
        connection_filter: Some(Filter::Connections.in_file(&files.of(Filter::Connections))),
    };
    files.publish(policy)?;
    fs::write(files.path("envoy.yaml"), bootstrap.to_yaml())?;

    let mut envoy =
        Envoy::start(&program, &files.path("envoy.yaml"), arguments.workers, &central.token)?;
    while !admin.is_ready() {
        if should_stop() {
            return Ok(());
        }
        envoy.ensure_running()?;
        std::thread::sleep(BRIEFLY);
    }
    log::info!("listening on http://{listen} before {}", arguments.upstream);
    log::info!("save {} to apply it, or press Ctrl-C to stop", arguments.config.display());

    while !should_stop() {
        envoy.ensure_running()?;
        if watch.was_saved() {
            let applied = PolicyFile::load(&arguments.config).and_then(|policy| {
                ensure!(
                    (&policy.config.central.cluster, policy.config.central.speaks_rls)
                        == (cluster, central.speaks_rls)
                        || !policy.config.needs_limiter(),
                    "a new central.cluster or central.protocol needs a restart"
                );
                central.apply(&policy.config)?;
                reload(&policy, &files, &admin)
            });
            match &central.running {
                Some(running) => running.report(&arguments.config, applied),
                None => watch::report(&arguments.config, applied),
            }
        }
        central.running.iter_mut().for_each(Running::follow_keys);
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

/// Envoy would share a port with another Envoy without a word, and each would get some requests.
/// This also turns port 0 into a free one.
fn vacant(address: SocketAddr) -> Result<SocketAddr> {
    Ok(bind(address)?.local_addr()?)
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
        // One update for each of the two filters.
        if taken >= taken_before + 2 {
            return Ok(());
        }
        std::thread::sleep(BRIEFLY);
    }
    bail!("Envoy has not picked up the policy file")
}
