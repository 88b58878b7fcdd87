//! `levee replay`: logged traffic through the real module, in the harness.

mod json_lines;
mod record;
mod sorter;
mod traffic;

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::UNIX_EPOCH;

use anyhow::Result;
use levee_host_test::{Response, Setup};
use serde::Serialize;
use sorter::Sorter;
use traffic::{Place, Traffic};

use crate::input_file::{PolicyFile, load_keys};

#[derive(clap::Args)]
pub struct Arguments {
    /// The policy file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// The keys file, for policies with a tier
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,
    /// Print the decision on each request as a line of JSON
    #[arg(long)]
    decisions: bool,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
    /// Requests as JSON Lines, in any order; - is standard input
    #[arg(required = true, value_name = "LOG")]
    logs: Vec<PathBuf>,
}

#[derive(Serialize)]
struct Decision<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<std::borrow::Cow<'a, str>>,
    line: u64,
    allowed: bool,
    status: u16,
    policy: Option<&'a str>,
    shadow: &'a [String],
    delay: f64,
    headers: BTreeMap<&'a str, &'a str>,
}

#[derive(Default, Serialize)]
struct Summary {
    requests: u64,
    allowed: u64,
    refused: u64,
    skipped: u64,
    policies: BTreeMap<String, Refusals>,
}

#[derive(Default, Serialize)]
struct Refusals {
    refused: u64,
    shadow_refused: u64,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let file = PolicyFile::load(&arguments.config)?;
    let mut setup = Setup::new(&file.text).clock(UNIX_EPOCH);
    match &arguments.keys {
        Some(path) => setup = setup.keys(load_keys(path)?.1),
        None if file.config.needs_key_directory() => {
            log::warn!("there is no --keys, so every caller is anonymous")
        }
        None => {}
    }
    let mut traffic = Traffic::read(&arguments.logs)?;
    let mut summary =
        Summary { requests: traffic.requests, skipped: traffic.skipped, ..Summary::default() };
    summary.policies.extend(
        file.config.policies.iter().map(|policy| (policy.name.clone(), Refusals::default())),
    );
    let mut decisions = Sorter::default();
    replay(setup, &mut traffic, |place, response| {
        summary.add(&response);
        if arguments.decisions {
            let decision = Decision::new(place, &response, &arguments.logs);
            decisions.push((place.0, 0), |out| Ok(serde_json::to_writer(out, &decision)?))?;
        }
        Ok(())
    })?;

    let mut out = BufWriter::new(std::io::stdout().lock());
    decisions.for_each(|_, line| Ok(out.write_all(line).and_then(|()| writeln!(out))?))?;
    if arguments.json {
        writeln!(out, "{}", serde_json::to_string(&summary)?)?;
    } else if !arguments.decisions {
        summary.write(&mut out)?;
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn replay(
    setup: Setup,
    traffic: &mut Traffic,
    mut answered: impl FnMut(Place, Response) -> Result<()>,
) -> Result<()> {
    let mut harness = setup.start()?;
    let mut open = VecDeque::new();
    traffic.for_each(|place, record| {
        harness.advance_to(UNIX_EPOCH + record.time);
        open.push_back((place, harness.begin(record.to_request())));
        // Two are looked at for each one added, so one long request holds up no others.
        for _ in 0..2 {
            let Some((place, ticket)) = open.pop_front() else { break };
            match harness.answer(ticket) {
                Some(response) => answered(place, response)?,
                None => open.push_back((place, ticket)),
            }
        }
        Ok(())
    })?;
    open.into_iter().try_for_each(|(place, ticket)| answered(place, harness.finish(ticket)))
}

impl<'a> Decision<'a> {
    fn new(place: Place, response: &'a Response, logs: &'a [PathBuf]) -> Decision<'a> {
        Decision {
            file: (logs.len() > 1).then(|| logs[place.log()].to_string_lossy()),
            line: place.line(),
            allowed: response.forwarded,
            status: response.status,
            policy: response.policy.as_deref(),
            shadow: &response.shadow,
            delay: response.delay.as_secs_f64(),
            headers: response.headers.iter().map(|(name, value)| (&**name, &**value)).collect(),
        }
    }
}

impl Summary {
    fn add(&mut self, response: &Response) {
        *(if response.forwarded { &mut self.allowed } else { &mut self.refused }) += 1;
        if let Some(policy) = response.policy.as_ref().and_then(|name| self.policies.get_mut(name))
        {
            policy.refused += 1;
        }
        for name in &response.shadow {
            self.policies.entry(name.clone()).or_default().shadow_refused += 1;
        }
    }

    fn write(&self, out: &mut impl Write) -> std::io::Result<()> {
        let Summary { requests, allowed, refused, skipped, .. } = self;
        writeln!(
            out,
            "{requests} requests: {allowed} allowed, {refused} refused; {skipped} unreadable lines skipped"
        )?;
        for (name, Refusals { refused, shadow_refused }) in &self.policies {
            writeln!(out, "  {name}: refused {refused}, and {shadow_refused} in shadow")?;
        }
        Ok(())
    }
}
