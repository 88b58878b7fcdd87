//! `levee check`: validates a policy file, and says what each of its policies does.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use crate::conditions;
use crate::describe::{describe_callers, describe_policy};
use crate::input_file::{Invalid, PolicyFile};

#[derive(clap::Args)]
pub struct Arguments {
    /// The policy file; - is standard input
    file: PathBuf,
    /// Also check this keys file, and that it has the accounts which the policy file names
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,
}

fn load(arguments: &Arguments) -> Result<PolicyFile> {
    let file = if arguments.file.as_os_str() == "-" {
        PolicyFile::read(&arguments.file, std::io::stdin())?
    } else {
        PolicyFile::load(&arguments.file)?
    };
    if let Some(keys) = &arguments.keys {
        file.load_keys(keys)?;
    }
    Ok(file)
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let config = match load(arguments) {
        Ok(file) => file.config,
        Err(error) if error.is::<Invalid>() => {
            eprintln!("{error}");
            return Ok(ExitCode::FAILURE);
        }
        Err(error) => return Err(error),
    };
    let now = conditions::now();
    for note in config.policies.iter().flat_map(|policy| conditions::notes(policy, now)) {
        eprintln!("{}: note: {note}", arguments.file.display());
    }
    let mut out = std::io::stdout().lock();
    writeln!(out, "{} is valid.", arguments.file.display())?;
    for policy in &config.policies {
        writeln!(out, "\n{}", policy.name)?;
        for line in policy.description.iter().flat_map(|description| description.lines()) {
            writeln!(out, "  # {}", line.replace(char::is_control, " "))?;
        }
        for sentence in describe_policy(policy, &config) {
            writeln!(out, "  {sentence}")?;
        }
    }
    writeln!(out, "\n{}", describe_callers(&config).join("\n"))?;
    Ok(ExitCode::SUCCESS)
}
