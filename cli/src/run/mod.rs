//! `levee run`: runs Envoy with the filter and a limiter, and applies the policy file whenever it is
//! saved.

mod central;
mod renewal;

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use central::Central;
use renewal::Renewal;
use tempfile::TempDir;

use crate::changes::PolicyVersion;
use crate::endpoint::{Endpoint, Upstream, bind, listen_address};
use crate::envoy::access_log::AccessLog;
use crate::envoy::config::{Bootstrap, Environment, Filter, LimiterCluster, Speaks};
use crate::envoy::discovery::{self, Discovery};
use crate::envoy::module::{Build, Module};
use crate::envoy::{self, Admin, Envoy, Resource};
use crate::heap::Heap;
use crate::input_file::PolicyFile;
use crate::limiter::{self, Running};
use crate::output::ensure_spared;
use crate::watch::{self, POLL_INTERVAL, Watch};

const BRIEFLY: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
#[command(after_help = "Envoy is the program that ENVOY names, or else `envoy` on PATH.")]
pub struct Arguments {
    /// The policy file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// The origin: HOST:PORT, or https://HOST[:PORT]
    #[arg(long, value_name = "HOST:PORT|URL")]
    upstream: Upstream,
    /// Where Envoy takes requests
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:10000", value_parser = listen_address)]
    listen: SocketAddr,
    #[command(flatten)]
    proxy: envoy::Options,
    #[command(flatten)]
    own_limiter: limiter::Options,
    #[command(flatten)]
    admin_port: crate::admin::port::Options,
    /// Use a running `levee serve`, with LEVEE_TOKEN, instead of starting a limiter
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["keys", "store", "webhook", "admin", "admin_tokens", "admin_tls_cert"])]
    limiter: Option<Endpoint>,
    /// Reach that limiter over TLS, and trust this PEM certificate authority
    #[arg(long, value_name = "FILE", requires = "limiter")]
    limiter_ca: Option<PathBuf>,
    /// Serve Envoy's admin interface and counters here
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    envoy_admin: Option<SocketAddr>,
    /// Envoy's worker threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    workers: Option<u16>,
}

/// The files that Envoy reads, in a folder that only this user can enter.
struct Files {
    folder: TempDir,
    discovery: Discovery,
    module: Module,
}

impl Files {
    fn new(build: Build) -> Result<Files> {
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let folder = tempfile::Builder::new().prefix("levee-").permissions(private).tempdir()?;
        let module = Module { build, path: folder.path().join(build.file_name()) };
        Ok(Files { discovery: Discovery::in_folder(folder.path())?, folder, module })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn publish(&self, policy: &PolicyFile) -> Result<()> {
        // A cleaner of temporary files may have removed the module since it was last written.
        if !self.module.path.exists() {
            discovery::replace(&self.module.path, self.module.build.bytes())?;
        }
        self.discovery.publish_policy(policy, &self.module, Environment::TokenAndReports)
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let watch = Watch::new(&arguments.config);
    let policy = PolicyFile::load(&arguments.config)?;
    let mut central = Central::new(
        &arguments.own_limiter,
        &arguments.admin_port,
        &arguments.config,
        arguments.limiter.as_ref(),
        policy.config.central.speaks_rls,
    )?;
    let result = run_envoy(arguments, &policy, watch, &mut central);
    // The limiter stops after Envoy, so that it can respond to Envoy's last calls.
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
    let origin = arguments.proxy.origin(&arguments.upstream)?;
    check_access_log(arguments)?;
    let build = arguments.proxy.build();
    let files = Files::new(build)?;
    let discovery = &files.discovery;
    let mut renewal =
        arguments.proxy.key_pair().map(|pair| Renewal::start(pair, discovery)).transpose()?;
    central.start(&policy.config, &files.path(""))?;
    let admin = match arguments.envoy_admin {
        Some(address) => Admin::Tcp(vacant(address)?),
        None => Admin::Socket(files.path("admin")),
    };
    let cluster = &policy.config.central.cluster;
    let access_log = arguments.proxy.access_log.as_deref();
    let bootstrap = Bootstrap {
        listen: listen.into(),
        admin: admin.address(),
        origin: Some(origin),
        certificate_file: renewal.is_some().then(|| discovery.certificate_file()),
        access_log: access_log.map(|file| AccessLog { file, client_ip: &policy.config.client_ip }),
        limiter: Some(LimiterCluster {
            name: cluster,
            replicas: std::slice::from_ref(&central.address),
            is_checked: arguments.limiter.is_some(),
            authority_file: arguments.limiter_ca.as_deref(),
            speaks: Speaks::of(&policy.config),
        }),
        filter: Filter::Http.in_file(&discovery.filter_file(Filter::Http), build),
        earlier_filter: None,
        calls_filter: files.module.calls_filter(),
        connection_filter: Some(
            Filter::Connections.in_file(&discovery.filter_file(Filter::Connections), build),
        ),
        listener_filters: files.module.listener_filters(),
        build,
    };
    files.publish(policy)?;
    fs::write(files.path("envoy.yaml"), bootstrap.to_yaml())?;

    let mut envoy =
        Envoy::start(&program, &files.path("envoy.yaml"), arguments.workers, &central.token)?;
    while !admin.is_ready() {
        if should_stop() {
            return Ok(());
        }
        // An old Envoy rejects the config before the native module can say what it needs.
        envoy.ensure_running().context(match build {
            Build::Native => "cannot start with --native, which needs Envoy 1.40 or later",
            Build::Wasm => "cannot start",
        })?;
        std::thread::sleep(BRIEFLY);
    }
    let scheme = if renewal.is_some() { "https" } else { "http" };
    log::info!("listening on {scheme}://{listen} before {}", arguments.upstream);
    log::info!("save {} to apply it, or press Ctrl-C to stop", arguments.config.display());

    let (mut version, mut in_force) = (PolicyVersion::of(policy), policy.config.clone());
    let mut heap = Heap::new();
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
                admin.update(Resource::Policy, || files.publish(&policy))?;
                in_force = policy.config.clone();
                Ok(version.advance_to(&policy))
            });
            match &central.running {
                Some(running) => running.report_change(&arguments.config, applied),
                None => watch::report(&arguments.config, applied.map(drop)),
            }
        }
        if let Some(renewal) = &mut renewal {
            renewal.follow(&admin);
        }
        central.follow_files();
        heap.trim_if_due();
        std::thread::sleep(POLL_INTERVAL);
    }
    if let Err(error) = admin.drain(&in_force) {
        log::warn!(
            "Envoy could not be drained, so a quota may lose up to two seconds of traffic: {error}"
        );
    }
    Ok(())
}

/// Checks that an address is free, and turns port 0 into a free port. Envoy would silently share a port
/// with another Envoy, and each would get some of the requests.
fn vacant(address: SocketAddr) -> Result<SocketAddr> {
    Ok(bind(address)?.local_addr()?)
}

fn check_access_log(arguments: &Arguments) -> Result<()> {
    let Some(path) = &arguments.proxy.access_log else { return Ok(()) };
    let keys = arguments.own_limiter.keys.as_ref().map(PathBuf::from);
    let inputs =
        arguments.proxy.inputs().chain(arguments.admin_port.inputs()).chain([&arguments.config]);
    ensure_spared(Some(path), inputs.chain(&arguments.limiter_ca).chain(&keys))?;
    let opened = fs::OpenOptions::new().create(true).append(true).open(path);
    opened.map(drop).with_context(|| format!("cannot write {}", path.display()))
}
