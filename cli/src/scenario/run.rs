//! Runs a scenario's steps until one fails.

use std::collections::VecDeque;
use std::time::UNIX_EPOCH;

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use levee::Config;
use levee::matching::{Caller, Matcher};
use levee::request::key::ApiKeySource;
use levee_host_test::{Harness, Request, Response, Setup};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};

use super::expect::Answers;
use super::file::{Action, Flow, Scenario, Send};
use crate::input_file::{PolicyFile, load_keys};
use crate::logs::moment;

/// With `log_refusals`, the whole log would bury the reason for a failure.
const MAX_LOG_LINES: usize = 10;

/// Holds a request's API key until the step runs. The space keeps it from clashing with a real header.
pub const KEY_PLACEHOLDER: &str = " key";

/// Runs a scenario, and returns a description of the step that failed, if any did.
pub fn run(scenario: Scenario) -> Result<Option<String>> {
    let mut file = PolicyFile::load(&scenario.config)?;
    let mut setup = Setup::new(&file.text)
        .workers(scenario.workers as usize)
        .proxies(scenario.proxies as usize)
        .seed(scenario.seed.into());
    if let Some(path) = &scenario.keys {
        setup = setup.keys(file.load_keys(path)?.1);
    }
    let mut harness = scenario.start.into_iter().fold(setup, Setup::clock).start()?;
    harness.set_origin_capacity(scenario.capacity);
    for (number, step) in (1..).zip(scenario.steps) {
        match step.action {
            Action::Wait(length) => harness.advance(length),
            Action::At(time) if time < harness.now() => harness.set_clock(time),
            Action::At(time) => harness.advance_to(time),
            Action::RunLimiter(true) => harness.start_limiter(),
            Action::RunLimiter(false) => harness.stop_limiter(),
            Action::Keys(path) => harness.reload_keys(load_keys(&path)?.1)?,
            Action::Config(path) => {
                file = PolicyFile::load(&path)?;
                harness.reload(&file.text)?;
            }
            Action::Capacity(capacity) => harness.set_origin_capacity(capacity),
            Action::Send(mut flows) => {
                let began = harness.now().duration_since(UNIX_EPOCH)?;
                for Flow { send, .. } in &mut flows {
                    send.request = with_key(send.request.clone(), &file.config);
                }
                for (flow, answers) in flows.iter().zip(send_all(&mut harness, &flows)) {
                    let differences = flow.expect.differences(&answers);
                    if differences.is_empty() {
                        continue;
                    }
                    let names = step.name.iter().chain(&flow.name);
                    let names: String =
                        names.map(|name| format!(" ({})", name.escape_debug())).collect();
                    let mut lines = vec![format!("step {number}{names}, at {}:", moment(began))];
                    lines.extend(differences);
                    lines.extend(reasons(&answers, &flow.send.request, &file.config, &mut harness));
                    return Ok(Some(lines.join("\n  ")));
                }
            }
        }
    }
    Ok(None)
}

fn with_key(request: Request, config: &Config) -> Request {
    let Some(key) = request.value(KEY_PLACEHOLDER).map(<[u8]>::to_vec) else { return request };
    let request = request.without(KEY_PLACEHOLDER);
    let Some(source) = config.api_key.first() else { return request };
    match source {
        ApiKeySource::Basic => {
            // A user name cannot hold a colon, and a password can.
            let credentials = if key.contains(&b':') { [b":", &key[..]] } else { [&key[..], b":"] };
            request
                .header("authorization", format!("Basic {}", BASE64.encode(credentials.concat())))
        }
        ApiKeySource::Header(name) => request.header(name, key),
        ApiKeySource::Bearer => request.header("authorization", [b"Bearer ", &key[..]].concat()),
        ApiKeySource::Query(name) => {
            let path =
                String::from_utf8_lossy(request.value(":path").unwrap_or_default()).into_owned();
            let [name, key] =
                [name.as_bytes(), &key].map(|text| percent_encode(text, NON_ALPHANUMERIC));
            let target =
                format!("{path}{}{name}={key}", if path.contains('?') { '&' } else { '?' });
            request.without(":path").header(":path", target)
        }
    }
}

/// Sends the requests of all flows in the order of their times, and returns each flow's responses.
fn send_all(harness: &mut Harness, flows: &[Flow]) -> Vec<Answers> {
    let mut answers: Vec<Answers> = flows.iter().map(|_| Answers::default()).collect();
    let (mut sent, mut open, began) = (vec![0; flows.len()], VecDeque::new(), harness.now());
    let time_of = |send: &Send, sent: u32| {
        began + send.over.unwrap_or_default().mul_f64(f64::from(sent) / f64::from(send.times))
    };
    loop {
        let unfinished = (0..flows.len()).filter(|&index| sent[index] < flows[index].send.times);
        let next = unfinished.map(|index| (time_of(&flows[index].send, sent[index]), index)).min();
        let longest = || flows.iter().filter_map(|flow| flow.send.over).max().unwrap_or_default();
        harness.advance_to(next.map_or_else(|| began + longest(), |(time, _)| time));
        let is_waited_for = next.is_none_or(|(_, index)| flows[index].send.over.is_none());
        while let Some((index, number, ticket)) =
            open.pop_front_if(|(_, _, ticket)| is_waited_for || harness.has_answer(*ticket))
        {
            Answers::add(&mut answers[index], number, harness.finish(ticket));
        }
        let Some((_, index)) = next else { return answers };
        sent[index] += 1;
        open.push_back((index, sent[index], harness.begin(&flows[index].send.request)));
    }
}

/// Explains the decisions on the step's first refused request and on its last request.
fn reasons(
    answers: &Answers,
    request: &Request,
    config: &Config,
    harness: &mut Harness,
) -> Vec<String> {
    if request.is_connection {
        return crate::describe::describe_connections(config).into_iter().collect();
    }
    let last = answers.last.iter().filter(|(number, _)| {
        answers.first_refused.as_ref().is_none_or(|(first, _)| first != number)
    });
    let mut lines: Vec<String> = answers
        .first_refused
        .iter()
        .chain(last)
        .map(|(number, answer)| format!("request {number} {}", fate(answer)))
        .collect();
    let mut matches = Vec::new();
    let since_epoch = harness.now().duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
    let (caller, now) =
        (Caller::new(request, config), levee::Timestamp(since_epoch.as_millis() as u64));
    Matcher::new(&config.policies).find(&config.policies, &caller, now, &mut matches);
    if request.peer.is_some_and(|peer| config.exempt.networks.contains(peer)) {
        lines.push("its address is exempt".into());
    } else if matches.is_empty() {
        lines.push("no policy matches it".into());
    }
    for policy in matches.iter().map(|matched| &config.policies[matched.policy]) {
        lines.push(format!(
            "{}: {}",
            policy.name,
            crate::describe::describe_policy(policy, config).join(" ")
        ));
    }
    harness.advance(std::time::Duration::from_secs(1));
    let mut logs = harness.logs();
    let left_out = logs.len().saturating_sub(MAX_LOG_LINES);
    if left_out > 0 {
        lines.push(format!("the proxy's log has {left_out} lines before these:"));
    }
    lines.extend(logs.drain(left_out..));
    lines
}

fn fate(answer: &Response) -> String {
    let client = answer.client.as_deref().unwrap_or("its client");
    let header = |name| answer.header(name).unwrap_or("?");
    match (&answer.policy, answer.status) {
        _ if answer.forwarded && !answer.shadow.is_empty() => format!(
            "was admitted, though {} would have refused {client}",
            answer.shadow.join(" and ")
        ),
        _ if !answer.tags.is_empty() => {
            format!("was tagged, since {client} had used up {}", answer.tags.join(" and "))
        }
        (_, 0) => "had no answer when its client left".into(),
        _ if answer.forwarded && !answer.delay.is_zero() => {
            format!("was admitted after {:?} in a queue", answer.delay)
        }
        _ if answer.forwarded => match answer.header("x-ratelimit-remaining") {
            Some(remaining) => {
                format!("was admitted, with {remaining} of {} left", header("x-ratelimit-limit"))
            }
            None => "was admitted, since no enforced policy was used up".into(),
        },
        (Some(policy), 400 | 429)
            if answer.status == 400 || answer.body.contains("cost_over_limit") =>
        {
            format!("was refused, since it costs more than {policy} ever admits at once")
        }
        (Some(policy), 403) => format!("got 403, since {policy} denies it"),
        (Some(policy), 429) => match answer.header("retry-after") {
            Some(wait) => {
                format!("was refused, since {client} had used up {policy} for another {wait} s")
            }
            None => format!("was refused, since {client} had used up {policy}"),
        },
        (Some(policy), _) if answer.body.contains("overloaded") => {
            format!("was shed, since {policy} found the origin overloaded")
        }
        (Some(policy), _) => format!(
            "got {}, since {policy} fails closed and the limiter did not answer",
            answer.status
        ),
        (None, 403) => format!("got 403, since {client} is in deny"),
        (None, status) if answer.body.contains("repeated_key") => {
            format!("got {status}, since it repeats its key")
        }
        (None, status) => format!("got {status} for its body: {}", answer.body),
    }
}
