//! The central limiter inside this process, kept in step with its keys file.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use levee::Config;
use levee_central::directory::Endpoint;
use levee_central::server::{Directory, Server, Tls};
use levee_central::{Limiter, Store};

use crate::input_file::load_keys;
use crate::watch::Watch;

/// What `levee serve` and `levee run` share.
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The key directory: a keys file, or the URL of your endpoint
    #[arg(long, value_name = "FILE|URL")]
    pub keys: Option<String>,
    /// The folder that usage is kept in, or `memory` to keep nothing
    #[arg(long, value_name = "DIR|memory", default_value = "levee-data")]
    store: PathBuf,
}

pub struct Running {
    server: Server,
    keys_file: Option<(PathBuf, Watch)>,
    has_directory: bool,
}

pub fn token_from_environment() -> Result<String> {
    const HOW: &str = "Make one with `export LEVEE_TOKEN=$(openssl rand -hex 32)`, and give the limiter and every proxy the same";
    match std::env::var("LEVEE_TOKEN").unwrap_or_default().trim() {
        "" => bail!("LEVEE_TOKEN is not set, and the limiter answers nobody without it. {HOW}"),
        token if token.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(token.into()),
        _ => bail!("LEVEE_TOKEN may hold only printable ASCII, with no spaces. {HOW}"),
    }
}

impl Running {
    pub fn start(
        options: &Options,
        config: Config,
        listener: TcpListener,
        token: &str,
        tls: Option<Tls>,
    ) -> Result<Running> {
        let mut keys_file = None;
        let directory = match options.keys.as_deref() {
            Some(url) if url.starts_with("http://") || url.starts_with("https://") => {
                let endpoint = Endpoint::new(
                    url,
                    std::env::var("LEVEE_KEYS_TOKEN").ok().map(|token| token.trim().into()),
                );
                Directory::Endpoint(Arc::new(
                    endpoint.map_err(|problem| anyhow!("--keys {problem}"))?,
                ))
            }
            Some(path) => {
                keys_file = Some((path.into(), Watch::new(path.as_ref())));
                keys_directory(path.as_ref())?
            }
            None => Directory::File(Arc::default()),
        };
        let has_directory = options.keys.is_some();
        warn_if_keyless(&config, has_directory);
        let limiter = Limiter::new(config, open_store(&options.store)?, token);
        Ok(Running {
            server: Server::start(listener, limiter, directory, tls)?,
            keys_file,
            has_directory,
        })
    }

    pub fn reload(&self, config: Config) {
        warn_if_keyless(&config, self.has_directory);
        self.server.service.limiter.reload(config);
    }

    /// Applies the keys file if it has been saved.
    pub fn follow_keys(&mut self) {
        if let Some((path, watch)) = &mut self.keys_file
            && watch.was_saved()
        {
            let applied =
                keys_directory(path).map(|directory| self.server.service.set_directory(directory));
            crate::watch::report(path, applied);
        }
    }

    pub fn stop(self) -> Result<()> {
        Ok(self.server.stop()?)
    }
}

fn keys_directory(path: &Path) -> Result<Directory> {
    Ok(Directory::File(Arc::new(load_keys(path)?.0)))
}

fn open_store(place: &Path) -> Result<Store> {
    let random = getrandom::u64()?;
    if place == "memory" {
        return Ok(Store::in_memory(random));
    }
    if place.to_string_lossy().contains("://") {
        bail!("--store takes a folder or `memory`, not a URL");
    }
    let store = Store::open(place, random)?;
    log::info!("usage is kept in {}", std::path::absolute(place)?.display());
    Ok(store)
}

fn warn_if_keyless(config: &Config, has_directory: bool) {
    if config.needs_key_directory() && !has_directory {
        log::warn!("there is no --keys, so no API key is valid and every caller is anonymous");
    }
}
