//! Runs the central limiter in this process, and reloads its keys file when that is saved.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use levee::Config;
use levee::config::MAX_FILE_BYTES;
use levee::config::Share;
use levee_central::directory::{Endpoint, KeyFile};
use levee_central::rls::entries;
use levee_central::server::{Change, Directory, Place, Port, Protocol, Server, Webhook};
use levee_central::{Budget, Limiter, Retention, Store, StoreError};

use crate::admin::port::TOKEN_VARIABLE;
use crate::input_file::{load, load_keys};
use crate::watch::Watch;

/// The options that `levee serve` and `levee run` share.
#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Options {
    /// The key directory: a keys file, or the URL of your endpoint, which is sent LEVEE_KEYS_TOKEN if that is set
    #[arg(long, value_name = "FILE|URL")]
    pub keys: Option<String>,
    /// The folder that usage is kept in, `memory` to keep nothing, or a Redis or Valkey that replicas share [default: levee-data, beside the policy file]
    #[arg(long, value_name = "DIR|memory|URL")]
    pub store: Option<String>,
    /// The most counters that the store keeps in each pool of anonymous clients. Past it, the least used are evicted
    #[arg(long, value_name = "N", default_value_t = Budget::DEFAULT_COUNTERS, value_parser = counter_budget)]
    pub max_anonymous_counters: usize,
    /// Post an event here when an account reaches 80% and 100% of a quota, signed with LEVEE_WEBHOOK_SECRET
    #[arg(long, value_name = "URL")]
    pub webhook: Option<String>,
    /// For how many months a closed period is kept, for `levee export usage`
    #[arg(long, value_name = "N", default_value_t = Retention::default().0, value_parser = clap::value_parser!(u16).range(1..=1_200))]
    pub history_months: u16,
}

fn counter_budget(text: &str) -> Result<usize, String> {
    let counters = text.parse().ok().filter(|counters| *counters >= Budget::FEWEST_COUNTERS);
    counters
        .ok_or_else(|| format!("expected a whole number of at least {}", Budget::FEWEST_COUNTERS))
}

pub struct Running {
    server: Server,
    policy_file: PathBuf,
    keys_file: Option<KeysFile>,
    has_directory: bool,
    /// Whether the RLS port is open, so that Envoy's own `ratelimit` filter may be calling.
    serves_rls: bool,
}

struct KeysFile {
    path: PathBuf,
    watch: Watch,
    /// The last valid version of the file.
    keys: Arc<KeyFile>,
}

/// Reads a token from an environment variable. Returns `None` if the variable is empty or not set.
pub fn token_in(variable: &str) -> Result<Option<String>> {
    let token = std::env::var_os(variable).unwrap_or_default().to_string_lossy().trim().to_owned();
    ensure!(
        token.bytes().all(|byte| byte.is_ascii_graphic()),
        "{variable} may hold only printable ASCII, with no spaces"
    );
    Ok(Some(token).filter(|token| !token.is_empty()))
}

pub fn token_from_environment() -> Result<String> {
    token_in("LEVEE_TOKEN")?.context(
        "LEVEE_TOKEN is not set, and the limiter answers nobody without it. Make one with \
         `export LEVEE_TOKEN=$(openssl rand -hex 32)`, and give the limiter and every proxy the same",
    )
}

/// Reads the token that proxies are moving away from, which the limiter also accepts.
pub fn previous_token_from_environment() -> Result<Option<String>> {
    let token = token_in("LEVEE_PREVIOUS_TOKEN")?;
    ensure!(
        token.is_none() || token != token_in(TOKEN_VARIABLE)?,
        "{TOKEN_VARIABLE} must differ from LEVEE_PREVIOUS_TOKEN, which proxies have"
    );
    Ok(token)
}

fn webhook_at(url: &str) -> Result<Webhook> {
    let unusable = |problem: &str| {
        anyhow!(
            "LEVEE_WEBHOOK_SECRET {problem}, and --webhook signs each event with it. Make one with \
             `export LEVEE_WEBHOOK_SECRET=whsec_$(openssl rand -base64 32)`, and give the receiver the same"
        )
    };
    let secret = token_in("LEVEE_WEBHOOK_SECRET")?.ok_or_else(|| unusable("is not set"))?;
    Webhook::new(url, secret.parse().map_err(unusable)?)
        .map_err(|problem| anyhow!("--webhook {problem}"))
}

pub fn random_token() -> Result<String> {
    Ok(format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?))
}

impl Running {
    pub fn start(
        options: &Options,
        policy_file: &Path,
        config: Config,
        ports: Vec<Port>,
        token: &str,
        previous_token: Option<&str>,
        share: Share,
    ) -> Result<Running> {
        let has_directory = options.keys.is_some();
        ensure_plans_can_be_told_apart(&config, has_directory)?;
        let webhook = options.webhook.as_deref().map(webhook_at).transpose()?;
        let mut keys_file = None;
        let directory = match options.keys.as_deref() {
            Some(url)
                if url.split_once("://").is_some_and(|(scheme, _)| {
                    ["http", "https"].contains(&&*scheme.to_lowercase())
                }) =>
            {
                let endpoint = Endpoint::new(
                    url,
                    std::env::var("LEVEE_KEYS_TOKEN").ok().map(|token| token.trim().into()),
                );
                Directory::Endpoint(Arc::new(
                    endpoint.map_err(|problem| anyhow!("--keys {problem}"))?,
                ))
            }
            Some(path) => {
                let watch = Watch::new(path.as_ref());
                let keys = Arc::new(load_keys(path.as_ref())?.0);
                keys_file = Some(KeysFile { path: path.into(), watch, keys: Arc::clone(&keys) });
                Directory::File(keys)
            }
            None => Directory::File(Arc::default()),
        };
        let serves_rls = ports.iter().any(|port| matches!(port.protocol, Protocol::Rls { .. }));
        warn_of_gaps(&config, has_directory, serves_rls);
        let place = match &options.store {
            Some(store) => crate::store::place("--store", store)?,
            // The default is beside the policy file. If it were in the current folder, a start from
            // another folder would find no usage.
            None => Place::Folder(policy_file.with_file_name("levee-data")),
        };
        let folder = if let Place::Folder(folder) = &place {
            Some((folder.clone(), !Store::exists(folder)))
        } else {
            None
        };
        let limiter = |backend| {
            Limiter::with_backend(config, backend, token)
                .with_previous_token(previous_token)
                .with_share(share)
                .with_retention(Retention(options.history_months))
        };
        let budget = Budget::new(options.max_anonymous_counters);
        let server =
            Server::start(ports, place, budget, limiter, directory, webhook).map_err(|error| {
                match error.downcast_ref() {
                    Some(StoreError::Io { .. }) if options.store.is_none() => {
                        anyhow!("{error}; name a folder for usage with --store")
                    }
                    _ => anyhow!(error),
                }
            })?;
        if previous_token.is_some() {
            log::info!("LEVEE_PREVIOUS_TOKEN is accepted too; unset it once no proxy has it");
        }
        if let Some((folder, is_new)) = folder {
            let state = if is_new { "a new, empty store" } else { "the store" };
            log::info!("usage is kept in {state} at {}", folder.canonicalize()?.display());
        }
        let policy_file = policy_file.into();
        let running = Running { server, policy_file, keys_file, has_directory, serves_rls };
        running.note_unknown_accounts();
        Ok(running)
    }

    pub fn reload(&self, config: Config) -> Result<()> {
        ensure_plans_can_be_told_apart(&config, self.has_directory)?;
        warn_of_gaps(&config, self.has_directory, self.serves_rls);
        self.server.service().limiter().reload(config);
        self.note_unknown_accounts();
        Ok(())
    }

    /// Applies the keys file if it has been saved.
    pub fn follow_keys(&mut self) {
        if let Some(file) = &mut self.keys_file
            && file.watch.was_saved()
        {
            let path = file.path.clone();
            let applied = load_keys(&path).map(|(keys, _)| {
                file.keys = Arc::new(keys);
                self.server.service().set_directory(Directory::File(Arc::clone(&file.keys)));
            });
            if applied.is_ok() {
                self.note_unknown_accounts();
            }
            self.report(&path, applied);
        }
    }

    /// Prints a note for each account that the policy file names and the keys file lacks. An invalid
    /// policy file is skipped, because its errors are reported when it is saved.
    fn note_unknown_accounts(&self) {
        if let Some(file) = &self.keys_file
            && self.policy_file.is_file()
            && let Ok((config, text)) = load(&self.policy_file, MAX_FILE_BYTES, Config::parse)
        {
            crate::accounts::note_unknown(&config, &text, &file.keys, &file.path);
        }
    }

    /// Reports whether a saved file was applied, in the log and on the admin port.
    pub fn report(&self, path: &Path, applied: Result<()>) {
        self.server.service().note_reload(path.display().to_string(), applied.is_ok());
        crate::watch::report(path, applied);
    }

    /// Works like [`Running::report`], and also adds the save to the audit log. `applied` says what
    /// it changed, if anything.
    pub fn report_change(&self, path: &Path, applied: Result<Option<String>>) {
        let service = self.server.service();
        // Replicas may keep the same file in different folders.
        let target = path.file_name().unwrap_or_default().to_string_lossy();
        let record = |action: &str, details: &str| {
            let (action, target, details) = (action.into(), target.to_string(), details.into());
            service.record_reload(Change { action, target, details, reason: None });
        };
        match &applied {
            Ok(Some(changes)) => record("reload", changes),
            Ok(None) if service.rejected_files().contains(&path.display().to_string()) => {
                record("reload", "it is valid again, and changes nothing");
            }
            Ok(None) => {}
            Err(error) => record("rejected", &crate::changes::of_rejection(error)),
        }
        self.report(path, applied.map(drop));
    }

    pub fn stop(self) -> Result<()> {
        Ok(self.server.stop()?)
    }
}

fn ensure_plans_can_be_told_apart(config: &Config, has_directory: bool) -> Result<()> {
    let plans = config.plans.tiers.len();
    ensure!(
        plans < 2 || has_directory || !config.needs_key_directory(),
        "the policy file names {plans} plans, but every caller would get the plan {:?}. Start the \
         limiter with --keys FILE or --keys URL, or add \"identity\" to the policy file",
        config.plans.tier_name(None).unwrap_or_default()
    );
    Ok(())
}

fn warn_of_gaps(config: &Config, has_directory: bool, serves_rls: bool) {
    if config.needs_key_directory() && !has_directory {
        log::warn!("there is no --keys, so no API key is valid and every caller is anonymous");
    }
    // If the file's protocol is "rls", the callers are Levee's own filters, which make up for what RLS
    // lacks.
    if serves_rls && !config.central.speaks_rls {
        entries::shortfalls(config).iter().for_each(|line| log::warn!("{line}"));
    }
}
