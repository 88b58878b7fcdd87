//! Parses a scenario file.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use levee::Millis;
use levee::config::json::{self, Node, Object};
use levee::config::{MAX_FILE_BYTES, duration};
use levee_host_test::Request;

use super::expect::{self, Expect};
use crate::logs::Body;

const MAX_STEPS: usize = 100_000;
const MAX_REQUESTS: u32 = 100_000_000;
const MAX_FLOWS: usize = 100;
const MAX_THREADS: u32 = 1_024;
const LONGEST: Millis = Millis::DAY.times(3_660);

const FILE_FIELDS: &[&str] = &[
    "$schema", "name", "config", "keys", "workers", "proxies", "start", "seed", "origin", "steps",
];
const ACTIONS: [&str; 9] =
    ["send", "connect", "together", "wait", "at", "limiter", "origin", "config", "keys"];
const STEP_FIELDS: &[&str] = &[
    "name", "send", "connect", "expect", "together", "wait", "at", "limiter", "origin", "config",
    "keys",
];
const SEND_FIELDS: &[&str] = &[
    "ip",
    "method",
    "host",
    "path",
    "key",
    "headers",
    "body",
    "claims",
    "proxy",
    "times",
    "rate",
    "for",
    "parallel",
    "leave_after",
    "status",
    "duration",
    "response_headers",
    "response_body",
    "response_trailers",
];

const CONNECT_FIELDS: &[&str] = &["ip", "proxy", "times", "rate", "for", "parallel", "duration"];

pub struct Scenario {
    pub config: PathBuf,
    pub keys: Option<PathBuf>,
    pub workers: u32,
    pub proxies: u32,
    pub start: Option<SystemTime>,
    pub seed: u32,
    pub capacity: Option<usize>,
    pub steps: Vec<Step>,
}

pub struct Step {
    pub name: Option<String>,
    pub action: Action,
}

pub enum Action {
    /// They all start at the same instant.
    Send(Vec<Flow>),
    Capacity(Option<usize>),
    Wait(Duration),
    At(SystemTime),
    RunLimiter(bool),
    Config(PathBuf),
    Keys(PathBuf),
}

/// The requests of one `send` or `connect`, and what is expected of them.
pub struct Flow {
    /// Only within `together`.
    pub name: Option<String>,
    pub send: Send,
    pub expect: Expect,
}

pub struct Send {
    pub request: Request,
    pub times: u32,
    /// The time over which the requests are evenly spread. With `None`, each is sent when the one before
    /// has had its response.
    pub over: Option<Duration>,
}

pub fn load(path: &Path) -> Result<Scenario> {
    let folder = path.parent().unwrap_or(path);
    let parse = |bytes: &[u8]| {
        json::read(bytes, MAX_FILE_BYTES, |root| scenario(&root.object(FILE_FIELDS)?, folder))
    };
    Ok(crate::input_file::load(path, MAX_FILE_BYTES, parse)?.0.0)
}

fn scenario(file: &Object, folder: &Path) -> Option<Scenario> {
    let config = file.require("config").and_then(|node| beside(folder, node));
    let keys = file.optional("keys", None, |node| beside(folder, node).map(Some));
    let proxies = file.optional("proxies", 1, |node| node.integer(1..=MAX_THREADS));
    let workers =
        file.optional("workers", 1, |node| node.integer(1..=MAX_THREADS / proxies.unwrap_or(1)));
    let start = file.optional("start", None, |node| time(node).map(Some));
    let seed = file.optional("seed", 0, |node| node.integer(0..=u32::MAX));
    let capacity = file.optional("origin", None, capacity);
    let list = file.require("steps")?;
    let steps = list.list(MAX_STEPS, |node| {
        step(&node.called("this step").object(STEP_FIELDS)?, folder, proxies.unwrap_or(MAX_THREADS))
    })?;
    if !steps.iter().any(|step| matches!(&step.action, Action::Send(flows) if flows.iter().any(|flow| !flow.expect.is_empty()))) {
        return list.fault("expect nothing, so the scenario could never fail; add an \"expect\"");
    }
    Some(Scenario {
        config: config?,
        keys: keys?,
        workers: workers?,
        proxies: proxies?,
        start: start?,
        seed: seed?,
        capacity: capacity?,
        steps,
    })
}

fn step(fields: &Object, folder: &Path, proxies: u32) -> Option<Step> {
    let name = fields.optional("name", None, |node| node.text().map(|name| Some(name.into())));
    let mut actions = ACTIONS.into_iter().filter_map(|name| Some((name, fields.get(name)?)));
    let (Some((kind, node)), None) = (actions.next(), actions.next()) else {
        return fields.node.fault(format_args!("needs exactly one of: {}", ACTIONS.join(", ")));
    };
    if !matches!(kind, "send" | "connect") {
        fields.useless("expect", "only a step that sends or connects has answers");
    }
    let action = match kind {
        "send" | "connect" => Action::Send(vec![flow(fields, kind, proxies)?]),
        "together" => {
            Action::Send(node.nonempty_list(MAX_FLOWS, |node| simultaneous_flow(node, proxies))?)
        }
        "origin" => Action::Capacity(capacity(node)?),
        "wait" => Action::Wait(length(node)?),
        "at" => Action::At(time(node)?),
        "limiter" => Action::RunLimiter(node.choice(&[("start", true), ("stop", false)])?),
        "config" => Action::Config(beside(folder, node)?),
        _ => Action::Keys(beside(folder, node)?),
    };
    Some(Step { name: name?, action })
}

fn flow(fields: &Object, kind: &str, proxies: u32) -> Option<Flow> {
    let expect = fields.optional("expect", Expect::default(), expect::read);
    let known = if kind == "send" { SEND_FIELDS } else { CONNECT_FIELDS };
    let mut send = send(&fields.require(kind)?.object(known)?, proxies)?;
    send.request.is_connection = kind == "connect";
    Some(Flow { name: None, send, expect: expect? })
}

fn simultaneous_flow(node: Node, proxies: u32) -> Option<Flow> {
    let fields = node.called("this entry").object(&["name", "send", "expect"])?;
    let name = fields.optional("name", None, |node| node.text().map(|name| Some(name.into())));
    let mut flow = flow(&fields, "send", proxies)?;
    if flow.send.over.is_none() && flow.send.times > 1 {
        return fields.node.fault(
            "needs \"rate\", \"for\" or \"parallel\", so that its requests have times of their own",
        );
    }
    flow.send.over.get_or_insert_default();
    Some(Flow { name: name?, ..flow })
}

/// Reads `origin`. `None` is a capacity without limit.
fn capacity(node: Node) -> Option<Option<usize>> {
    let node = node.object(&["capacity"])?.require("capacity")?;
    if node.as_text().is_some() {
        return node.choice(&[("unlimited", None)]);
    }
    Some(Some(node.integer(1..=MAX_REQUESTS)? as usize))
}

fn send(fields: &Object, proxies: u32) -> Option<Send> {
    let text = |name, default| fields.optional(name, default, Node::text).unwrap_or(default).trim();
    let usual_method = if fields.get("body").is_some() { "POST" } else { "GET" };
    let mut request =
        Request::new(&text("method", usual_method).to_ascii_uppercase(), text("path", "/"))
            .host(text("host", "example.com"));
    let address = |node: Node| {
        node.parsed(|text| text.trim().parse().map(Some).map_err(|_| "is not an IP address"))
    };
    request.peer = fields.optional("ip", request.peer, address).flatten();
    request.proxy = fields
        .get("proxy")
        .and_then(|node| node.integer(0..=proxies - 1))
        .map(|proxy| proxy as usize);
    request.origin_status =
        fields.optional("status", 200, |node| node.integer(100..=599)).unwrap_or(200) as u16;
    request.duration = fields.get("duration").and_then(length).unwrap_or_default();
    request.claims = fields.get("claims").map(|node| texts(node).into_iter().collect());
    for (name, value) in fields.get("headers").map(texts).unwrap_or_default() {
        request = request.header(name, value);
    }
    for (name, value) in fields.get("response_headers").map(texts).unwrap_or_default() {
        request = request.origin_header(name, value);
    }
    for (name, value) in fields.get("response_trailers").map(texts).unwrap_or_default() {
        request = request.origin_trailer(name, value);
    }
    if let Some(body) = fields.get("body").and_then(body) {
        request = body.sent_in(request);
    }
    if let Some(body) = fields.get("response_body").and_then(body) {
        request = body.answering(request);
    }
    // Where the API key goes depends on the policy file in force when the step runs. Until then it is
    // kept in a placeholder header.
    if let Some(key) = fields.get("key").and_then(Node::text) {
        request = request.header(super::run::KEY_PLACEHOLDER, key);
    }
    request.patience = fields.get("leave_after").and_then(length);
    let (times, over) = pace(fields)?;
    if !over.is_zero() {
        fields
            .useless("parallel", "requests that are spread over a time never wait for each other");
    }
    let is_parallel = fields.optional("parallel", !over.is_zero(), Node::boolean)?;
    Some(Send { request, times, over: is_parallel.then_some(over) })
}

/// Returns a step's number of requests and its duration. Any two of `times`, `rate` and `for` give the
/// third.
fn pace(fields: &Object) -> Option<(u32, Duration)> {
    let times = fields.optional("times", None, |node| node.integer(1..=MAX_REQUESTS).map(Some));
    let rate = fields.optional("rate", None, |node| match node.number()? {
        rate if (1e-6..=1e9).contains(&rate) => Some(Some(rate)),
        _ => node.fault("must be a number of requests a second, above 0"),
    });
    match (times?, rate?, fields.optional("for", None, |node| length(node).map(Some))?) {
        (times, None, None) => Some((times.unwrap_or(1), Duration::ZERO)),
        (Some(times), None, Some(over)) => Some((times, over)),
        (Some(times), Some(rate), None) if f64::from(times) / rate <= LONGEST.0 as f64 / 1e3 => Some((times, Duration::from_secs_f64(f64::from(times) / rate))),
        (None, Some(rate), Some(over)) if (0.5..=f64::from(MAX_REQUESTS)).contains(&(rate * over.as_secs_f64())) => {
            Some(((rate * over.as_secs_f64()).round() as u32, over))
        }
        _ => fields.node.fault(format_args!("needs \"times\" alone, or two of \"times\", \"rate\" and \"for\", for 1 to {MAX_REQUESTS} requests in up to {LONGEST}")),
    }
}

fn body(node: Node) -> Option<Body<'static>> {
    Some(match node.as_text() {
        Some(text) => Body::Text(text.to_owned().into()),
        None => Body::Json(json_text(node)?.into()),
    })
}

/// Writes a value as a client would send it: in the same order, with no spaces and no comments.
fn json_text(node: Node) -> Option<String> {
    let quoted = |text: &str| serde_json::Value::from(text).to_string();
    if let Some(text) = node.as_text() {
        Some(quoted(text))
    } else if let Some(flag) = node.as_boolean() {
        Some(flag.to_string())
    } else if node.is_null() {
        Some("null".into())
    } else if node.is_number() {
        node.number_as_written().map(String::from)
    } else if node.is_object() {
        let member = |(name, value)| Some(format!("{}:{}", quoted(name), json_text(value)?));
        let members: Vec<_> = node.entries()?.into_iter().map(member).collect::<Option<_>>()?;
        Some(format!("{{{}}}", members.join(",")))
    } else {
        let elements: Vec<_> = node.items().map(json_text).collect::<Option<_>>()?;
        Some(format!("[{}]", elements.join(",")))
    }
}

fn texts<'a>(node: Node<'a>) -> Vec<(&'a str, String)> {
    node.entries()
        .unwrap_or_default()
        .into_iter()
        .filter_map(|(name, value)| Some((name, expect::text_or_number(value)?)))
        .collect()
}

fn beside(folder: &Path, node: Node) -> Option<PathBuf> {
    node.as_text()
        .map(|name| folder.join(name))
        .or_else(|| node.fault("must be the path of a file, from the scenario's folder"))
}

pub fn length(node: Node) -> Option<Duration> {
    duration::span(node, LONGEST).map(|span| Duration::from_millis(span.0))
}

fn time(node: Node) -> Option<SystemTime> {
    node.parsed(|text| {
        let time = text
            .trim()
            .parse::<jiff::Timestamp>()
            .ok()
            .filter(|time| (0..16_000_000_000).contains(&time.as_second()));
        time.and_then(|time| time.try_into().ok())
            .ok_or("is not a time with an offset, such as \"2027-01-31T23:59:59Z\"")
    })
}
