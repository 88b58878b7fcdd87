//! `levee serve`: runs the central limiter.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use levee::config::Share;
use levee_central::server::{Port, Protocol, Tls};

use crate::admin::port::{self, AdminPort};
use crate::changes::PolicyVersion;
use crate::endpoint::{bind, listen_address};
use crate::heap::Heap;
use crate::input_file::PolicyFile;
use crate::limiter::{self, Running};
use crate::watch::{POLL_INTERVAL, Watch};

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7450";

#[derive(clap::Args)]
#[command(after_help = format!("LEVEE_TOKEN must hold the secret that the proxies have too, and LEVEE_ADMIN_TOKEN or --admin-tokens opens the dashboard. LEVEE_PREVIOUS_TOKEN is accepted too, while the secret is being changed. {}", crate::store::PASSWORD_HELP))]
pub struct Arguments {
    /// The policy file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    #[command(flatten)]
    limiter: limiter::Options,
    #[command(flatten)]
    admin_port: port::Options,
    /// Where proxies reach the limiter
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ADDRESS, value_parser = listen_address)]
    listen: SocketAddr,
    /// Serve TLS with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Enforce only this share of each limit, as one of several regions
    #[arg(long, value_name = "PERCENT", default_value = "100", value_parser = share)]
    share: Share,
    /// Also serve Envoy's rate-limit protocol here. Off loopback, callers need the token or a certificate
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    rls: Option<SocketAddr>,
    /// Take RLS calls from clients with a certificate of this PEM authority
    #[arg(long, value_name = "FILE", requires_all = ["rls", "tls_cert"])]
    rls_client_ca: Option<PathBuf>,
    /// Take RLS calls from anyone, because a service mesh guards the port
    #[arg(long, requires = "rls", conflicts_with = "rls_client_ca")]
    rls_behind_mesh: bool,
}

fn share(text: &str) -> Result<Share, &'static str> {
    let percent = text
        .trim()
        .trim_end_matches('%')
        .parse::<f64>()
        .ok()
        .filter(|percent| (0.01..=100.0).contains(percent));
    percent
        .map(|percent| Share((percent * 100.0).round() as u16))
        .ok_or("expected a percentage from 0.01 to 100")
}

impl Arguments {
    fn is_rls_open(&self) -> bool {
        self.rls_behind_mesh
            || (self.rls_client_ca.is_none()
                && self.rls.is_some_and(|address| address.ip().to_canonical().is_loopback()))
    }

    fn token(&self) -> Result<String> {
        if std::env::var_os("LEVEE_TOKEN").is_none()
            && (self.is_rls_open() || self.rls_client_ca.is_some())
        {
            log::warn!("LEVEE_TOKEN is not set, so only RLS is answered");
            return limiter::random_token();
        }
        limiter::token_from_environment()
    }

    /// Opens a port, and returns it with the URL at which it is reached.
    fn port(
        &self,
        address: SocketAddr,
        protocol: Protocol,
        authority: Option<&Path>,
    ) -> Result<(Port, String)> {
        let files = self.tls_cert.as_deref().zip(self.tls_key.as_deref());
        let tls = files.map(|(chain, key)| Tls::load(chain, key, authority));
        let tls = tls.transpose().map_err(|error| anyhow!("cannot serve TLS: {error}"))?;
        let listener = bind(address)?;
        let url = format!(
            "{}://{}",
            if tls.is_some() { "https" } else { "http" },
            listener.local_addr()?
        );
        Ok((Port { listener, tls, protocol }, url))
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let token = arguments.token()?;
    let previous_token = limiter::previous_token_from_environment()?;
    let mut watch = Watch::new(&arguments.config);
    let policy = PolicyFile::load(&arguments.config)?;
    let mut version = PolicyVersion::of(&policy);
    let should_stop = crate::signals::catch_stop()?;

    let (port, url) = arguments.port(arguments.listen, Protocol::Levee, None)?;
    let protocol = Protocol::Rls { is_open: arguments.is_rls_open() };
    let rls = arguments
        .rls
        .map(|address| arguments.port(address, protocol, arguments.rls_client_ca.as_deref()));
    let (rls_port, rls_url) = rls.transpose()?.unzip();
    let mut admin = AdminPort::bind(&arguments.admin_port, &token)?;
    let ports = [port, admin.port()?].into_iter().chain(rls_port).collect();
    let mut running = Running::start(
        &arguments.limiter,
        &arguments.config,
        policy.config,
        ports,
        &token,
        previous_token.as_deref(),
        arguments.share,
    )?;
    admin.announce();
    rls_url.inspect(|url| log::info!("RLS is served on {url}"));
    log::info!("the limiter is listening on {url}");
    let mut heap = Heap::new();
    while !should_stop() {
        if watch.was_saved() {
            let applied = PolicyFile::load(&arguments.config).and_then(|policy| {
                running.reload(policy.config.clone())?;
                Ok(version.advance_to(&policy))
            });
            running.report_change(&arguments.config, applied);
        }
        running.follow_keys();
        admin.follow_files(&running);
        heap.trim_if_due();
        std::thread::sleep(POLL_INTERVAL);
    }
    running.stop()?;
    Ok(ExitCode::SUCCESS)
}
