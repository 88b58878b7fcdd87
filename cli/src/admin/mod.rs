//! `levee usage` and `levee reset`, and what all the commands share that call a running limiter's admin port.

pub mod audit;
mod client;
pub mod port;
pub mod token;
pub mod top;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use levee_central::server::Lookup;
use levee_central::usage::Statement;
use serde_json::Value;

use crate::endpoint::Upstream;
use crate::limiter::token_in;
use crate::terminal::{printable, printable_json, table};

#[derive(clap::Args)]
#[command(after_help = "LEVEE_ADMIN_TOKEN must hold your admin token.")]
pub struct Options {
    /// The limiter's admin port: HOST:PORT, or https://HOST:PORT if it serves TLS
    #[arg(long, value_name = "HOST:PORT|URL", default_value = port::DEFAULT_ADDRESS)]
    admin: Upstream,
    /// Trust this PEM certificate authority for an https:// admin port [default: the system's]
    #[arg(long, value_name = "FILE")]
    admin_ca: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct About {
    /// The account's name
    account: String,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct ResetArguments {
    #[command(flatten)]
    about: About,
    /// Why, for the audit log
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

pub fn usage(about: &About) -> Result<ExitCode> {
    about.options.print(about.options.ask("usage", &[("name", &about.account)])?, describe_lookup)
}

pub fn reset(ResetArguments { about, reason }: &ResetArguments) -> Result<ExitCode> {
    let describe = |lookup: Lookup| {
        let kept = lookup
            .not_reset
            .iter()
            .map(|policy| format!("{policy} was not reset, as its key is not just the account.\n"));
        format!(
            "Cleared what is counted by account. Proxies follow within seconds.\n{}\n{}",
            kept.collect::<String>(),
            describe_lookup(lookup)
        )
    };
    let query = [("name", &*about.account), ("reason", reason.as_deref().unwrap_or_default())];
    about.options.print(about.options.ask("reset", &query)?, describe)
}

impl Options {
    fn ask(&self, command: &str, query: &[(&str, &str)]) -> Result<String> {
        let token = token_in(port::TOKEN_VARIABLE)?.context("LEVEE_ADMIN_TOKEN is not set. Give it the limiter's; `levee run` prints the file that holds it")?;
        let agent = client::agent(&self.admin, self.admin_ca.as_deref())?;
        let (url, authorization) =
            (client::url(&self.admin, &format!("/api/{command}")), format!("Bearer {token}"));
        let query = query.iter().copied();
        let answer = match command {
            "reset" => agent
                .post(url)
                .query_pairs(query)
                .header("authorization", authorization)
                .send_empty(),
            _ => agent.get(url).query_pairs(query).header("authorization", authorization).call(),
        };
        let mut answer = answer.map_err(|error| client::unreachable(&self.admin, error))?;
        let body = answer.body_mut().read_to_string()?;
        let value: Option<Value> = serde_json::from_str(&body).ok();
        match (answer.status().as_u16(), value.as_ref().map(|value| value["error"].as_str())) {
            (200, Some(_)) => Ok(body),
            (_, Some(Some(problem))) => bail!("{}", printable(problem)),
            (status, _) => {
                bail!("{} answered {status}, and is not a limiter's admin port", self.admin)
            }
        }
    }

    fn print<T: serde::de::DeserializeOwned>(
        &self,
        body: String,
        describe: impl Fn(T) -> String,
    ) -> Result<ExitCode> {
        let text = match self.json {
            true => printable_json(&body) + "\n",
            false => {
                describe(serde_json::from_str(&body).context("the limiter is of another release")?)
            }
        };
        std::io::stdout().write_all(text.as_bytes())?;
        Ok(ExitCode::SUCCESS)
    }
}

fn describe_lookup(lookup: Lookup) -> String {
    let Lookup { account, address, statement, .. } = lookup;
    let status = match (&*statement.access, &statement.tier) {
        ("limited", Some(tier)) => format!(" has the limits of the tier {tier}"),
        ("limited", None) => String::new(),
        (access, _) => format!(" is {access}"),
    };
    let headline = printable(&(account.or(address).unwrap_or_default() + &status));
    format!("{headline}\n{}", table("", Statement::COLUMNS, statement.rows()))
}
