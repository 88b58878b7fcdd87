//! `levee export usage`: fetches one month's rows from a running limiter.

use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use levee_central::usage::Month;

use super::{Options, client};

#[derive(clap::Args)]
#[command(after_help = super::TOKEN_HELP)]
pub struct Arguments {
    /// The month in which the periods began, such as 2027-01
    #[arg(long, value_name = "YYYY-MM")]
    period: Month,
    /// CSV with a header, or a JSON array [default: csv]
    #[arg(long, value_parser = ["csv", "json"], conflicts_with = "json")]
    format: Option<String>,
    #[command(flatten)]
    options: Options,
}

/// The rows go to a temporary file first, so that an export which breaks off writes nothing.
pub fn run(arguments: &Arguments, output: Option<&Path>) -> Result<ExitCode> {
    let Arguments { period, format, options } = arguments;
    let format = format.as_deref().unwrap_or(if options.json { "json" } else { "csv" });
    let mut answer = options.send("export", |agent, url, authorization| {
        let request = agent.get(url).query("period", period.to_string()).query("format", format);
        // A large store takes as long as it takes, so only connecting has a time limit.
        let request = request.config().timeout_global(None).timeout_connect(Some(client::TIMEOUT));
        request.build().header("authorization", authorization).call()
    })?;
    let is_export = matches!(answer.body().mime_type(), Some("text/csv" | "application/json"));
    if answer.status() != 200 || !is_export {
        return Err(options.failure(answer.status().as_u16(), &answer.body_mut().read_to_string()?));
    }
    let mut rows = tempfile::tempfile().context("cannot make a temporary file")?;
    io::copy(&mut answer.body_mut().as_reader(), &mut rows)
        .context("the export broke off, so nothing was written; see the limiter's log")?;
    rows.rewind()?;
    match output {
        Some(path) => File::create(path)
            .and_then(|mut file| io::copy(&mut rows, &mut file))
            .with_context(|| format!("cannot write {}", path.display()))?,
        None => io::copy(&mut rows, &mut io::stdout())?,
    };
    Ok(ExitCode::SUCCESS)
}
