//! `levee tune`: proposes limits from logged traffic, and checks them by replaying it.

mod survey;
mod threshold;

use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use levee::config::MAX_FILE_BYTES;
use levee::key::Part;
use levee::policy::Share;
use levee::{Config, Policy};
use serde_json::{Value, json};
use survey::Survey;

use crate::input_file::{PolicyFile, load, load_keys};
use crate::logs::{self, Source, Traffic};
use crate::output::{Unheeded, ensure_spared};
use crate::peaks::{self, Peak};
use crate::summary::Summary;
use crate::terminal::counted;
use crate::{policy_json, replay, report};

const OUTLIERS_SHOWN: usize = 5;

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

/// The proposal keeps only the policies of `given`, and `levee run` would apply the loss of any other at once.
fn ensure_no_limit_is_lost(output: Option<&Path>, given: Option<&PolicyFile>) -> Result<()> {
    let Some(output) = output.filter(|output| output.is_file()) else { return Ok(()) };
    let Ok((old, _)) = load(output, MAX_FILE_BYTES, Config::parse) else { return Ok(()) };
    let kept = given.map_or(&[][..], |given| &given.config.policies);
    let is_lost = |old: &&Policy| {
        old.enforced != Share::NONE && kept.iter().all(|kept| kept.name != old.name)
    };
    old.policies.iter().find(is_lost).map_or(Ok(()), |lost| {
        bail!(
            "{} enforces the policy {}, which would be lost. Choose another --output, or keep its policies with --config",
            output.display(),
            lost.name
        )
    })
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    // The proposal may replace the policy file that it keeps the policies of.
    let inputs = || arguments.source.logs.iter().chain(&arguments.keys);
    ensure_spared(arguments.output.as_ref(), inputs())?;
    ensure_spared(arguments.report.as_ref(), inputs().chain(&arguments.config))?;
    let given = arguments.config.as_deref().map(PolicyFile::load).transpose()?;
    ensure_no_limit_is_lost(arguments.output.as_deref(), given.as_ref())?;
    let keys = arguments.keys.as_deref().map(load_keys).transpose()?.map(|(_, bytes)| bytes);
    let mut traffic = Traffic::read(&arguments.source, given.iter().map(|given| &given.config))?;
    let survey = Survey::take(&mut traffic)?;

    let mut file = given.map_or(Ok(json!({})), |given| serde_json::from_str(&given.text))?;
    if policy_json::policies(&mut file).is_empty() {
        (file["policies"], file["mode"]) = (new_policies(&survey), "shadow".into());
    }
    let draft = parsed(&file)?.config;
    let peaks = peaks::measure(&draft, &mut traffic)?;
    ensure!(
        peaks.iter().any(|clients| !clients.is_empty()),
        "no policy can be tuned: each has a plan, matches no request, or needs what the log lacks"
    );
    let mut err = Unheeded(std::io::stderr().lock());
    propose(&mut file, &draft, &peaks, arguments, &traffic, &mut err)?;

    let proposal = parsed(&file).context("the proposed limits do not fit the policy file")?;
    let mut summary = Summary::new(&proposal.config, &traffic);
    let setup = replay::setup(&proposal, keys.as_deref(), &mut traffic)?;
    logs::play([setup], &mut traffic, |played| {
        summary.add(played.time, &played.responses[0]);
        Ok(())
    })?;
    writeln!(err, "\nReplaying the proposal, which is in shadow mode:\n")?;
    summary.write(&mut err, &traffic)?;
    let clients = peaks.iter().map(Vec::len).max().unwrap_or(0);
    let cautions = survey.cautions(&draft, &traffic, clients, arguments.touch / 100.0);
    cautions.iter().try_for_each(|caution| writeln!(err, "\n{caution}"))?;

    if let Some(path) = &arguments.report {
        report::write(path, "Levee tune", &proposal.config, &peaks, &summary, &traffic, &cautions)?;
    }
    crate::output::write_to(arguments.output.as_deref(), proposal.text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

/// Their limits stand only where the log has no ordinary client.
fn new_policies(survey: &Survey) -> Value {
    let mut policies = vec![
        json!({"name": "flood", "limit": 100, "window": "10s"}),
        json!({"name": "sustained", "limit": 1_000, "window": "10m"}),
    ];
    let mut names = HashSet::new();
    for route in survey.guarded_routes() {
        let name: String = format!("post{}", route.replace('/', "-")).chars().take(64).collect();
        if names.insert(name.clone()) {
            policies.push(json!({"name": name, "route": route, "methods": ["POST"], "limit": 10, "window": "10m"}));
        }
    }
    policies.into()
}

fn parsed(file: &Value) -> Result<PolicyFile> {
    let text = policy_json::to_text(file);
    Ok(PolicyFile { config: Config::parse(text.as_bytes())?, text })
}

/// Sets each measured policy's limit, puts it in shadow, and says how the number came about.
fn propose(
    file: &mut Value,
    draft: &Config,
    peaks: &[Vec<Peak>],
    arguments: &Arguments,
    traffic: &Traffic,
    out: &mut impl Write,
) -> Result<()> {
    let outliers: Vec<&[Peak]> = draft
        .policies
        .iter()
        .zip(peaks)
        .map(|(policy, peaks)| &peaks[..threshold::outliers(peaks, policy)])
        .collect();
    // A slow scraper is no ordinary client in the short window either.
    let suspects: HashSet<&str> =
        outliers.iter().flat_map(|peaks| peaks.iter().map(|peak| &*peak.client)).collect();
    let is_all_in_shadow = file["mode"] == "shadow";
    for (index, entry) in policy_json::policies(file).iter_mut().enumerate() {
        let policy: &Policy = &draft.policies[index];
        let ordinary: Vec<&Peak> = {
            // One counter for everybody holds the attackers' requests too.
            let is_tunable = policy.key.parts != [Part::Global];
            peaks[index]
                .iter()
                .filter(|peak| is_tunable && !suspects.contains(&*peak.client))
                .collect()
        };
        let (Some(limit), Some(rule)) = (
            threshold::limit(&ordinary, arguments.touch / 100.0, arguments.headroom),
            policy.rule(),
        ) else {
            writeln!(
                out,
                "{} is kept as it is: it is a plan, global, a queue or depends on answers, or the log has no ordinary client for it.",
                policy.name
            )?;
            continue;
        };
        let limit = limit.max(policy.cost.all().max().unwrap_or(1));
        entry["limit"] = limit.into();
        if !is_all_in_shadow {
            entry["mode"] = "shadow".into();
        }
        let (window, clients) = (rule.window, counted(ordinary.len() as u64, "ordinary client"));
        let (median, most) = (ordinary[ordinary.len() / 2].units, ordinary[0].units);
        writeln!(
            out,
            "{}: {limit} per {window}. Of {clients}, half peak at {median} or less, and the busiest at {most}.",
            policy.name
        )?;
        if ordinary.len() < threshold::FEW_CLIENTS {
            writeln!(out, "  That is too few clients to trust; check this limit yourself.")?;
        }
        if let far @ [_, ..] = outliers[index] {
            let shown: Vec<String> = far
                .iter()
                .take(OUTLIERS_SHOWN)
                .map(|peak| format!("{} ({})", traffic.name(&peak.client), peak.units))
                .collect();
            writeln!(
                out,
                "  Left out {} far above the rest; exempt any that is yours: {}",
                counted(far.len() as u64, "client"),
                shown.join(", ")
            )?;
        }
    }
    Ok(())
}
