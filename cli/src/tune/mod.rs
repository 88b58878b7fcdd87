//! `levee tune`: proposes limits from logged traffic, and checks them by replaying it.

mod cdn;
mod proposal;
mod routes;
mod survey;
mod threshold;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use levee::config::MAX_FILE_BYTES;
use levee::{Config, Policy};
use proposal::{Author, Outcome, Tuner};
use serde_json::{Value, json};
use survey::Survey;

use crate::input_file::{PolicyFile, load};
use crate::logs::{self, Source, Traffic};
use crate::output::{Unheeded, ensure_apart, ensure_spared};
use crate::report::{Report, Subject};
use crate::summary::Summary;
use crate::{peaks, policy_json, replay};

#[derive(clap::Args)]
pub struct Arguments {
    /// Keep this file's policies, and propose their limits
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The keys file, for checking the proposal when the file has plans
    #[arg(long, value_name = "FILE", requires = "config")]
    keys: Option<PathBuf>,
    /// The percentage of ordinary clients that a limit may touch
    #[arg(long, value_name = "PERCENT", default_value = "0.1", value_parser = |text: &str| number(text.trim_end_matches('%'), 0.0, 50.0))]
    touch: f64,
    /// Each limit is at least this many times the peak of the busiest client that it must not touch
    #[arg(long, value_name = "FACTOR", default_value = "1.5", value_parser = |text: &str| number(text, 1.0, 1_000.0))]
    headroom: f64,
    /// Write the policy file here instead of to standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write a page with charts
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    source: Source,
}

fn number(text: &str, least: f64, most: f64) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|number| (least..=most).contains(number))
        .ok_or(format!("expected a number from {least} to {most}"))
}

/// Fails if the output would overwrite a file that enforces a policy which `given` lacks. The proposal
/// keeps only `given`'s policies, and `levee run` would drop any other at once.
fn ensure_no_limit_is_lost(output: Option<&Path>, given: Option<&PolicyFile>) -> Result<()> {
    let Some(output) = output.filter(|output| output.is_file()) else { return Ok(()) };
    let Ok((old, _)) = load(output, MAX_FILE_BYTES, Config::parse) else { return Ok(()) };
    let kept = given.map_or(&[][..], |given| &given.config.policies);
    let is_lost =
        |old: &&Policy| old.is_enforced() && kept.iter().all(|kept| kept.name != old.name);
    old.policies.iter().find(is_lost).map_or(Ok(()), |lost| {
        bail!(
            "{} enforces the policy {}, which would be lost. Choose another --output, or keep its policies with --config",
            output.display(),
            lost.name
        )
    })
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    // The output may overwrite the `--config` file, because the proposal keeps that file's policies.
    let inputs = || arguments.source.logs.iter().chain(&arguments.keys);
    ensure_spared(arguments.output.as_ref(), inputs())?;
    ensure_spared(arguments.report.as_ref(), inputs().chain(&arguments.config))?;
    ensure_apart("--report", arguments.report.as_deref(), arguments.output.as_deref())?;
    let given = arguments.config.as_deref().map(PolicyFile::load).transpose()?;
    ensure_no_limit_is_lost(arguments.output.as_deref(), given.as_ref())?;
    if given.as_ref().is_some_and(|given| given.has_comments) {
        ensure_spared(arguments.output.as_ref(), &arguments.config)
            .context("the proposal has none of the file's comments, which would be lost")?;
    }
    let (keys, accounts) = match &given {
        Some(given) => replay::keys(given, arguments.keys.as_deref())?,
        None => Default::default(),
    };
    let mut traffic = Traffic::read(&arguments.source, given.iter().map(|given| &given.config))?;
    let client_ip = given.as_ref().map(|given| given.config.client_ip.clone()).unwrap_or_default();
    let survey = Survey::take(&mut traffic, &client_ip)?;

    let mut file = given.map_or(Ok(json!({})), |given| serde_json::from_str(&given.text))?;
    let mut author = Author::User;
    if policy_json::policies(&mut file).is_empty() {
        author = Author::Tune;
        file["policies"] = proposal::new_policies(survey.guarded_routes());
        file["mode"] = "shadow".into();
    }
    let draft = parsed(&file)?.config;
    let mut peaks = peaks::measure(&draft, &mut traffic)?;
    ensure!(
        peaks.iter().any(|clients| !clients.is_empty()),
        traffic.unread_fields.explain(
            "no policy can be tuned: each has a plan, reads the body, matches no request, or needs what the log lacks"
        )
    );
    let (touch, headroom) = (arguments.touch / 100.0, arguments.headroom);
    let tuner = Tuner { draft: &draft, author, traffic: &traffic, touch, headroom };
    let Outcome { reasons, withdrawn } = tuner.tune(&mut file, &mut peaks);
    let mut err = Unheeded(std::io::stderr().lock());
    for reason in &reasons {
        writeln!(err, "{}", reason.text)?;
        reason.cautions.iter().try_for_each(|caution| writeln!(err, "  {caution}"))?;
    }

    let proposal = parsed(&file).context("the proposed limits do not fit the policy file")?;
    let mut summary = Summary::new(&proposal.config, &traffic);
    let setup = replay::setup(&proposal, keys.as_deref(), &mut traffic)?;
    logs::play([setup], &mut traffic, |played| {
        summary.add(played.time, &played.responses[0], &accounts);
        Ok(())
    })?;
    writeln!(err, "\nReplaying the proposal, which is in shadow mode:\n")?;
    writeln!(err, "{}", summary.proposal_headline(&traffic))?;
    summary.write_sections(&mut err, &traffic)?;
    let clients = peaks.iter().map(Vec::len).max().unwrap_or(0);
    let cautions = [
        survey.cautions(&draft, &traffic, clients, touch),
        replay::cautions(&draft, keys.is_some()),
        withdrawn,
    ]
    .concat();
    cautions.iter().try_for_each(|caution| writeln!(err, "\n{caution}"))?;

    if let Some(path) = &arguments.report {
        crate::conditions::hide_secrets(&mut file, &proposal.config);
        let text = policy_json::to_text(&file);
        let report = Report {
            subject: Subject::Proposal { text: &text, reasons: &reasons },
            config: &proposal.config,
            peaks: &peaks,
            summary: &summary,
            traffic: &traffic,
            cautions: &cautions,
        };
        report.write(path)?;
    }
    crate::output::write_to(arguments.output.as_deref(), proposal.text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn parsed(file: &Value) -> Result<PolicyFile> {
    let text = policy_json::to_text(file);
    Ok(PolicyFile { config: Config::parse(text.as_bytes())?, text, has_comments: false })
}
