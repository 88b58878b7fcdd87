//! `levee usage` and `levee reset`, and what all the commands share that call a running limiter's admin port.

pub mod audit;
mod client;
pub mod port;
pub mod rules;
mod target_file;
pub mod token;
pub mod top;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use levee_central::server::Lookup;
use levee_central::usage::Statement;
use serde_json::Value;
use ureq::http::Response;
use ureq::{Agent, Body};

use crate::endpoint::Upstream;
use crate::limiter::token_in;
use crate::terminal::{printable, printable_json, table};

/// Room for the most live rules, each with the longest reason.
const MAX_RESPONSE_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
#[command(after_help = "LEVEE_ADMIN_TOKEN must hold your admin token.")]
pub struct Options {
    /// The limiter's admin port: HOST:PORT, or https://HOST:PORT if it serves TLS
    #[arg(long, global = true, value_name = "HOST:PORT|URL", default_value = port::DEFAULT_ADDRESS)]
    admin: Upstream,
    /// Trust this PEM certificate authority for an https:// admin port [default: the system's]
    #[arg(long, global = true, value_name = "FILE")]
    admin_ca: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long, global = true)]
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
        self.call(command, |agent, url, authorization| {
            let query = query.iter().copied();
            match command {
                "reset" => agent
                    .post(url)
                    .query_pairs(query)
                    .header("authorization", authorization)
                    .send_empty(),
                _ => {
                    agent.get(url).query_pairs(query).header("authorization", authorization).call()
                }
            }
        })
    }

    fn post(&self, command: &str, request: &impl serde::Serialize) -> Result<String> {
        let body = serde_json::to_string(request)?;
        self.call(command, |agent, url, authorization| {
            agent
                .post(url)
                .header("authorization", authorization)
                .content_type("application/json")
                .send(&body)
        })
    }

    /// `send` gets the agent, the URL and the value for `authorization`.
    fn call(
        &self,
        command: &str,
        send: impl FnOnce(Agent, String, String) -> Result<Response<Body>, ureq::Error>,
    ) -> Result<String> {
        let token = token_in(port::TOKEN_VARIABLE)?.context("LEVEE_ADMIN_TOKEN is not set. Give it the limiter's; `levee run` prints the file that holds it")?;
        let agent = client::agent(&self.admin, self.admin_ca.as_deref())?;
        let url = client::url(&self.admin, &format!("/api/{command}"));
        let answer = send(agent, url, format!("Bearer {token}"));
        let mut answer = answer.map_err(|error| client::unreachable(&self.admin, error))?;
        let body = answer.body_mut().with_config().limit(MAX_RESPONSE_BYTES).read_to_string()?;
        let value: Option<Value> = serde_json::from_str(&body).ok();
        match (answer.status().as_u16(), value.as_ref().map(|value| value["error"].as_str())) {
            (200, Some(_)) => Ok(body),
            (409, Some(Some(problem))) => {
                bail!("{}. If you mean it, add --force", printable(problem))
            }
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
    let Lookup { account, address, statement, rules, .. } = lookup;
    let status = match (&*statement.access, &statement.tier) {
        ("limited", Some(tier)) => format!(" has the limits of the tier {tier}"),
        ("limited", None) => String::new(),
        (access, _) => format!(" is {access}"),
    };
    let headline = printable(&(account.or(address).unwrap_or_default() + &status));
    let limits = table("", Statement::COLUMNS, statement.rows());
    format!("{headline}\n{limits}{}", rules::rule_table("Live rules", &rules))
}
