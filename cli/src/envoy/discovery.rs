//! Writes the discovery files, which a running Envoy reloads when they are replaced.

use std::fs;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result};

use super::config::{Environment, Filter};
use super::module::Module;
use crate::input_file::PolicyFile;

pub struct Discovery {
    folder: PathBuf,
}

impl Discovery {
    pub fn in_folder(folder: &Path) -> Result<Discovery> {
        Ok(Discovery { folder: absolute(folder)? })
    }

    pub fn filter_file(&self, filter: Filter) -> PathBuf {
        self.folder.join(format!("{}.filter.yaml", filter.name()))
    }

    pub fn certificate_file(&self) -> PathBuf {
        self.folder.join("levee-certificate.yaml")
    }

    /// Writes the discovery files of both filters. Pass the same `environment` each time, because a
    /// change makes Envoy build new VMs.
    pub fn publish_policy(
        &self,
        policy: &PolicyFile,
        module: &Module,
        environment: Environment,
    ) -> Result<()> {
        for filter in [Filter::Http, Filter::Connections] {
            let is_used = filter.is_used(&policy.config, module.build);
            let inline = is_used.then(|| filter.inline(module, &policy.text, environment));
            replace(&self.filter_file(filter), filter.discovery_file(inline))?;
        }
        Ok(())
    }
}

/// Replaces a file by renaming a new one onto it. Envoy watches for renames, so it never reads half a
/// file.
pub fn replace(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    let next = path.with_extension(format!("{}.next", std::process::id()));
    fs::write(&next, content)
        .and_then(|()| fs::rename(&next, path))
        .with_context(|| format!("cannot write {}", path.display()))
}
