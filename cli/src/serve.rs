//! `levee serve`: the central limiter.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use levee_central::server::Tls;

use crate::endpoint::{bind, listen_address};
use crate::input_file::PolicyFile;
use crate::limiter::{self, Running};
use crate::watch::{self, POLL_INTERVAL, Watch};

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7450";

#[derive(clap::Args)]
#[command(after_help = "LEVEE_TOKEN must hold the secret that the proxies have too.")]
pub struct Arguments {
    /// The policy file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    #[command(flatten)]
    limiter: limiter::Options,
    /// Where proxies reach the limiter
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ADDRESS, value_parser = listen_address)]
    listen: SocketAddr,
    /// Serve TLS with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let token = limiter::token_from_environment()?;
    let mut watch = Watch::new(&arguments.config);
    let config = PolicyFile::load(&arguments.config)?.config;
    let tls = arguments
        .tls_cert
        .as_deref()
        .zip(arguments.tls_key.as_deref())
        .map(|(chain, key)| Tls::load(chain, key));
    let tls = tls.transpose().map_err(|error| anyhow!("cannot serve TLS: {error}"))?;
    let should_stop = crate::signals::catch_stop()?;

    let listener = bind(arguments.listen)?;
    let address =
        format!("{}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr()?);
    let mut running = Running::start(&arguments.limiter, config, listener, &token, tls)?;
    log::info!("the limiter is listening on {address}");
    while !should_stop() {
        if watch.was_saved() {
            watch::report(
                &arguments.config,
                PolicyFile::load(&arguments.config).map(|file| running.reload(file.config)),
            );
        }
        running.follow_keys();
        std::thread::sleep(POLL_INTERVAL);
    }
    running.stop()?;
    Ok(ExitCode::SUCCESS)
}
