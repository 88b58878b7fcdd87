//! `levee check`

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use crate::describe::{describe_callers, describe_policy};
use crate::input_file::{Invalid, PolicyFile};

#[derive(clap::Args)]
pub struct Arguments {
    /// The policy file
    file: PathBuf,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let config = match PolicyFile::load(&arguments.file) {
        Ok(file) => file.config,
        Err(error) if error.is::<Invalid>() => {
            eprintln!("{error}");
            return Ok(ExitCode::FAILURE);
        }
        Err(error) => return Err(error),
    };
    let mut out = std::io::stdout().lock();
    writeln!(out, "{} is valid.", arguments.file.display())?;
    for policy in &config.policies {
        writeln!(out, "\n{}", policy.name)?;
        for sentence in describe_policy(policy, &config) {
            writeln!(out, "  {sentence}")?;
        }
    }
    writeln!(out, "\n{}", describe_callers(&config).join("\n"))?;
    Ok(ExitCode::SUCCESS)
}
