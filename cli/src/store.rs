//! Parses the location of a store on the command line, and implements `levee copy`.

use std::process::ExitCode;

use anyhow::{Result, anyhow, bail, ensure};
use levee_central::redis::{Address, Passwords};
use levee_central::server::{self, Copied, Place};

use crate::terminal::counted;

pub const PASSWORD_HELP: &str = "A Redis password can be in LEVEE_REDIS_PASSWORD instead of the URL. That of Sentinel itself is in LEVEE_SENTINEL_PASSWORD.";

#[derive(clap::Args)]
#[command(after_help = PASSWORD_HELP)]
pub struct Arguments {
    /// The store to read. A folder must not be in use by a limiter
    #[arg(long, value_name = "DIR|URL")]
    from: String,
    /// The store to write. Where it has a counter already, the one that lasts longer stands, or else the greater
    #[arg(long, value_name = "DIR|URL")]
    to: String,
}

pub fn copy(arguments: &Arguments) -> Result<ExitCode> {
    let (from, to) = (place("--from", &arguments.from)?, place("--to", &arguments.to)?);
    ensure!(
        ![&from, &to].iter().any(|place| matches!(place, Place::Memory)),
        "`memory` keeps nothing to copy"
    );
    let Copied { found, written, records, ledgers } = server::copy(from, to)?;
    let rest = if written < found {
        "; the other store had newer or greater ones for the rest"
    } else {
        ""
    };
    println!("Copied {} of {found}{rest}.", counted(written as u64, "live counter"));
    if ledgers > 0 {
        println!("Copied {}, with the periods to bill.", counted(ledgers as u64, "ledger"));
    }
    if records > 0 {
        println!("Copied {}, such as live rules.", counted(records as u64, "other record"));
    }
    Ok(ExitCode::SUCCESS)
}

/// Parses a store's location. This is not left to clap, because its errors would quote a URL's password.
pub fn place(option: &str, text: &str) -> Result<Place> {
    let variable = |name| {
        let value = std::env::var(name).ok()?;
        Some(value.trim_end_matches(['\r', '\n']).to_owned()).filter(|value| !value.is_empty())
    };
    Ok(match text {
        "" => bail!("{option} is empty"),
        word if word.eq_ignore_ascii_case("memory") => Place::Memory,
        url if url.contains("://") || url.starts_with("redis:") => {
            let passwords = Passwords {
                server: variable("LEVEE_REDIS_PASSWORD"),
                sentinel: variable("LEVEE_SENTINEL_PASSWORD"),
            };
            Place::Redis(Box::new(
                Address::parse(url, passwords).map_err(|problem| anyhow!("{option}: {problem}"))?,
            ))
        }
        text if text.contains([':', '@']) && !std::path::Path::new(text).is_dir() => {
            bail!(
                "{option} is neither a folder nor a URL such as redis://HOST:PORT. If a new folder is meant, make it first"
            )
        }
        folder => Place::Folder(folder.into()),
    })
}
