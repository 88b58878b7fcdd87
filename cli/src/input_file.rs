//! Loads a policy file or a keys file, and formats its errors.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use levee::Config;
use levee::config::{Fault, Faults, MAX_FILE_BYTES, json};
use levee_central::directory::{KeyFile, MAX_KEY_FILE_BYTES};

use crate::accounts;
use crate::terminal::counted;

pub struct PolicyFile {
    /// The file as plain JSON, with spaces for its comments and trailing commas, and no byte-order mark.
    pub text: String,
    pub has_comments: bool,
    pub config: Config,
}

/// The error for a file that could be read but is not valid. It lists everything that is wrong in the
/// file.
#[derive(Debug)]
pub struct Invalid {
    pub path: PathBuf,
    pub faults: Faults,
}

impl PolicyFile {
    /// Loads a policy file, and prints its notes. If the file is not valid, the error is an [`Invalid`].
    pub fn load(path: &Path) -> Result<PolicyFile> {
        PolicyFile::read(path, open(path)?)
    }

    /// Works like [`PolicyFile::load`], but reads from any source. Messages refer to the source as
    /// `name`.
    pub fn read(name: &Path, source: impl Read) -> Result<PolicyFile> {
        let (config, bytes) = read(name, source, MAX_FILE_BYTES, levee_central::parse_policy_file)?;
        for note in &config.notes {
            eprintln!("{}: note: {}", place(name, note), note.message);
        }
        let written = str::from_utf8(&bytes)?.trim_start_matches('\u{feff}');
        let text = String::from_utf8(json::to_plain(written).into())?;
        // Every comment starts with a slash.
        let has_comments = written.matches('/').count() > text.matches('/').count();
        Ok(PolicyFile { text, has_comments, config })
    }

    /// Loads the keys that go with this file, and prints a note for each account that they lack,
    /// and for each of their terms that has no effect.
    pub fn load_keys(&self, path: &Path) -> Result<(KeyFile, Vec<u8>)> {
        let (keys, bytes) = load_keys(path)?;
        accounts::note_unknown(&self.config, self.text.as_bytes(), &keys, path);
        Ok((keys, bytes))
    }
}

/// Loads a keys file, and returns its keys and its bytes.
pub fn load_keys(path: &Path) -> Result<(KeyFile, Vec<u8>)> {
    // The argument may be a URL with a password, so the error must not quote it.
    let may_be_url = path.to_string_lossy().contains(['@', '?', ':']);
    ensure!(
        !may_be_url || path.exists(),
        "--keys names no file. A keys endpoint's URL starts with http:// or https://, and works with serve and run"
    );
    let is_huge = path.metadata().is_ok_and(|file| file.len() > MAX_KEY_FILE_BYTES as u64);
    ensure!(!is_huge, "{} is larger than the limit of 1 GiB", path.display());
    load(path, MAX_KEY_FILE_BYTES, KeyFile::parse)
}

pub fn load<T>(
    path: &Path,
    limit: usize,
    parse: impl FnOnce(&[u8]) -> Result<T, Faults>,
) -> Result<(T, Vec<u8>)> {
    read(path, open(path)?, limit, parse)
}

fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Reads just enough past `limit` for `parse` to see that the file is too large.
fn read<T>(
    path: &Path,
    source: impl Read,
    limit: usize,
    parse: impl FnOnce(&[u8]) -> Result<T, Faults>,
) -> Result<(T, Vec<u8>)> {
    let mut bytes = Vec::new();
    source
        .take(limit as u64 + 4)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok((parse(&bytes).map_err(|faults| Invalid { path: path.into(), faults })?, bytes))
}

fn place(path: &Path, fault: &Fault) -> String {
    format!("{}:{}:{}", path.display(), fault.line, fault.column)
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} has {}:", self.path.display(), counted(self.faults.count() as u64, "fault"))?;
        for fault in &self.faults.listed {
            write!(f, "\n{}: {}", place(&self.path, fault), fault.message)?;
        }
        if self.faults.unlisted > 0 {
            write!(f, "\nand {} more", self.faults.unlisted)?;
        }
        Ok(())
    }
}

impl std::error::Error for Invalid {}
