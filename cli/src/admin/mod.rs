//! `levee usage` and `levee reset`, and what all the commands share that call a running limiter's admin port.

pub mod audit;
mod client;
pub mod export;
pub mod port;
pub mod rules;
mod target_file;
pub mod token;
pub mod top;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use levee_central::Figure;
use levee_central::server::{CounterLine, Lookup};
use levee_central::usage::{Statement, UsageRow};
use serde_json::Value;
use ureq::http::Response;
use ureq::{Agent, Body};

use crate::endpoint::Upstream;
use crate::limiter::token_in;
use crate::terminal::{printable, printable_json, table};

/// Room for the most live rules, each with the longest reason.
const MAX_RESPONSE_BYTES: u64 = 64 << 20;

const TOKEN_HELP: &str = "LEVEE_ADMIN_TOKEN must hold your admin token.";
/// The periods of each policy that `levee usage` prints. Its JSON has more.
const PERIODS_PRINTED: usize = 14;

#[derive(clap::Args)]
#[command(after_help = TOKEN_HELP)]
pub struct Options {
    /// The limiter's admin port: HOST:PORT, or https://HOST:PORT if it serves TLS
    #[arg(long, global = true, value_name = "HOST:PORT|URL", default_value = port::DEFAULT_ADDRESS)]
    admin: Upstream,
    /// Trust this PEM certificate authority for an https:// admin port [default: the system's]
    #[arg(long, global = true, value_name = "FILE")]
    admin_ca: Option<PathBuf>,
    /// Print JSON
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
    /// Reset only this central policy
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
    /// Why, for the audit log
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

pub fn usage(about: &About) -> Result<ExitCode> {
    about.options.print(about.options.ask("usage", &[("name", &about.account)])?, describe_lookup)
}

pub fn reset(ResetArguments { about, policy, reason }: &ResetArguments) -> Result<ExitCode> {
    let describe = |lookup: Lookup| {
        let kept = lookup.not_reset.iter().map(|policy| {
            format!("{policy} was not reset in full, as not all of its counters can be found.\n")
        });
        let cleared = policy.as_deref().unwrap_or("the account's usage and penalties");
        format!(
            "Cleared {cleared}. Proxies follow within seconds.\n{}\n{}",
            kept.collect::<String>(),
            describe_lookup(lookup)
        )
    };
    let mut query =
        vec![("name", &*about.account), ("reason", reason.as_deref().unwrap_or_default())];
    query.extend(policy.as_deref().map(|policy| ("policy", policy)));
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

    /// Like [`Options::send`], for a response that is one JSON value.
    fn call(
        &self,
        command: &str,
        send: impl FnOnce(Agent, String, String) -> Result<Response<Body>, ureq::Error>,
    ) -> Result<String> {
        let mut answer = self.send(command, send)?;
        let body = answer.body_mut().with_config().limit(MAX_RESPONSE_BYTES).read_to_string()?;
        if answer.status() == 200 && serde_json::from_str::<Value>(&body).is_ok() {
            return Ok(body);
        }
        Err(self.failure(answer.status().as_u16(), &body))
    }

    /// `send` gets the agent, the URL and the value for `authorization`.
    fn send(
        &self,
        command: &str,
        send: impl FnOnce(Agent, String, String) -> Result<Response<Body>, ureq::Error>,
    ) -> Result<Response<Body>> {
        let token = token_in(port::TOKEN_VARIABLE)?.context("LEVEE_ADMIN_TOKEN is not set. Give it the limiter's; `levee run` prints the file that holds it")?;
        let agent = client::agent(&self.admin, self.admin_ca.as_deref())?;
        let url = client::url(&self.admin, &format!("/api/{command}"));
        let answer = send(agent, url, format!("Bearer {token}"));
        answer.map_err(|error| client::unreachable(&self.admin, error))
    }

    /// The error for a response that is not what was asked for.
    fn failure(&self, status: u16, body: &str) -> anyhow::Error {
        let value: Value = serde_json::from_str(body).unwrap_or_default();
        match value["error"].as_str().map(printable) {
            Some(problem) if status == 409 => anyhow!("{problem}. If you mean it, add --force"),
            Some(problem) => anyhow!("{problem}"),
            None => anyhow!("{} answered {status}, and is not a limiter's admin port", self.admin),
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
    let Lookup { account, address, statement, rules, counters, partly_listed, history, .. } =
        lookup;
    let status = match (&*statement.access, &statement.tier) {
        ("limited", Some(tier)) => format!(" has the limits of the tier {tier}"),
        ("limited", None) => String::new(),
        (access, _) => format!(" is {access}"),
    };
    let headline = printable(&(account.or(address).unwrap_or_default() + &status));
    let limits = table("", Statement::COLUMNS, statement.rows());
    let unlisted =
        partly_listed.iter().map(|policy| format!("It has more counters under {policy}.\n"));
    format!(
        "{headline}\n{limits}{}{}{}{}",
        counter_table(&counters),
        unlisted.collect::<String>(),
        history_table(&history),
        rules::rule_table("Live rules", &rules)
    )
}

fn counter_table(counters: &[CounterLine]) -> String {
    let rows = counters.iter().map(|line| {
        [
            line.policy.clone(),
            line.counter.clone(),
            line.used.to_string(),
            line.remaining.to_string(),
            line.blocked_seconds.map(|left| format!("blocked for {left} s")).unwrap_or_default(),
        ]
    });
    table("Counters", ["Policy", "Counter", "Used", "Left", "Note"], rows)
}

fn history_table(history: &[UsageRow]) -> String {
    let time = |text: &str| text.replace('T', " ").replace('Z', "");
    let unless_zero =
        |figure: Figure| if figure.is_zero() { String::new() } else { figure.to_string() };
    let by_policy = history.chunk_by(|one, next| one.policy == next.policy);
    let rows = by_policy.flat_map(|rows| rows.iter().take(PERIODS_PRINTED)).map(|row| {
        [
            row.policy.clone(),
            time(&row.period_start),
            time(&row.period_end),
            row.used.to_string(),
            row.limit.map_or("unlimited".into(), |limit| limit.to_string()),
            unless_zero(row.overage),
            unless_zero(row.forgiven),
        ]
    });
    table(
        "History",
        ["Policy", "From (UTC)", "Until", "Used", "Limit", "Overage", "Forgiven"],
        rows,
    )
}
