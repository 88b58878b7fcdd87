//! `levee apply`: gives a new policy file to an Envoy that runs on an exported config.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::envoy::config::Environment;
use crate::envoy::discovery::{Discovery, replace};
use crate::envoy::module::{Build, Module};
use crate::input_file::{Invalid, PolicyFile};

const RECORD: &str = "levee-export.json";

#[derive(clap::Args)]
pub struct Arguments {
    /// The policy file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// The folder that `levee export envoy` was given
    #[arg(long, value_name = "DIR")]
    reload_dir: PathBuf,
}

/// The settings of an exported config that cannot change until Envoy restarts. They are saved in the
/// reload folder, so that `levee apply` can check a new policy file against them.
#[derive(Serialize, Deserialize)]
pub struct Exported {
    module: PathBuf,
    #[serde(default)]
    build: Build,
    limiter: Option<LimiterRoute>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct LimiterRoute {
    cluster: String,
    speaks_rls: bool,
}

impl LimiterRoute {
    fn of(config: &levee::Config) -> LimiterRoute {
        LimiterRoute {
            cluster: config.central.cluster.clone(),
            speaks_rls: config.central.speaks_rls,
        }
    }
}

impl Exported {
    /// Creates the reload folder for a config that is exported from `policy`.
    pub fn create(
        folder: &Path,
        policy: &PolicyFile,
        module: &Module,
        has_limiter: bool,
    ) -> Result<()> {
        let limiter = has_limiter.then(|| LimiterRoute::of(&policy.config));
        let exported = Exported { module: module.path.clone(), build: module.build, limiter };
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        replace(&folder.join(RECORD), &serde_json::to_string(&exported)?)?;
        exported.apply(folder, policy)
    }

    fn open(folder: &Path) -> Result<Exported> {
        let path = folder.join(RECORD);
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
        read().with_context(|| {
            format!(
                "cannot read {}, which `levee export envoy --reload-dir` writes",
                path.display()
            )
        })
    }

    fn apply(&self, folder: &Path, policy: &PolicyFile) -> Result<()> {
        ensure!(
            !policy.config.has_limiter() || self.limiter == Some(LimiterRoute::of(&policy.config)),
            "Envoy's config has no limiter with this file's central.cluster and central.protocol; \
             export it again from this file, and restart Envoy"
        );
        let environment =
            if self.limiter.is_some() { Environment::Token } else { Environment::None };
        let module = Module { build: self.build, path: self.module.clone() };
        Discovery::in_folder(folder)?.publish_policy(policy, &module, environment)
    }
}

pub fn run(Arguments { config, reload_dir }: &Arguments) -> Result<ExitCode> {
    let policy = match PolicyFile::load(config) {
        Ok(policy) => policy,
        Err(error) if error.is::<Invalid>() => {
            eprintln!("{error}\nlevee: the previous file stays in force");
            return Ok(ExitCode::FAILURE);
        }
        Err(error) => return Err(error),
    };
    Exported::open(reload_dir)?.apply(reload_dir, &policy)?;
    log::info!("{} is valid, and is now in {} for Envoy", config.display(), reload_dir.display());
    Ok(ExitCode::SUCCESS)
}
