//! What each fuzz target does with its bytes. A panic is a finding, and goes into `findings.txt`.

mod body;
mod frames;
mod llm;
mod proxy;
mod stored;

/// The command's own source, which is not a library.
#[path = "../../cli/src/logs"]
pub mod logs {
    pub mod decoder;
    pub mod entries;
    pub mod formats;
    pub mod record;
}

use std::io::Cursor;
use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;

use levee::request::address;
use levee::wire::rls::messages::RateLimitRequest;
use levee::{Config, Timestamp};
use levee_central::directory::KeyFile;
use levee_central::summary::SharedSummary;
use levee_central::{Limiter, Store};
use logs::decoder::Decoder;
use logs::entries::Entries;
use logs::formats::Fields;
use prost::Message;
use proxy::{Proxy, Request};

pub type Target = fn(&[u8]);

const NOW: Timestamp = Timestamp(1_798_761_600_000);
const FILE: &str = include_str!("../../tests/fixtures/policies/everything.json");
static CONFIG: LazyLock<Config> = LazyLock::new(|| Config::parse(FILE.as_bytes()).unwrap());

pub fn target(name: &str) -> Target {
    match name {
        "policy" => policy,
        "address" => address,
        "path" => path,
        "log" => log,
        "wire" => wire,
        "fields" => body::fields,
        "items" => body::items,
        "graphql" => body::graphql,
        "llm-request" => llm::request,
        "llm-response" => llm::response,
        "frames" => frames::run,
        "stored" => stored::run,
        _ => panic!(
            "the targets are policy, address, path, log, wire, fields, items, graphql, llm-request, llm-response, frames and stored"
        ),
    }
}

/// Whatever is accepted must also serve requests.
fn policy(bytes: &[u8]) {
    let _ = KeyFile::parse(bytes).map_err(|faults| faults.to_string());
    if let Ok(config) = Config::parse_for_host(bytes, "grpc").map_err(|faults| faults.to_string()) {
        let mut proxy = Proxy::new(config, bytes);
        for path in ["/", "/login", "/api/a", "/"] {
            proxy.serve(&Request::of(b"203.0.113.7:1", path.as_bytes(), b"k"), &[]);
        }
    }
}

fn address(bytes: &[u8]) {
    let standard = str::from_utf8(bytes).ok().and_then(|text| {
        let with_port =
            text.parse::<SocketAddr>().ok().map(|socket| (socket.ip(), Some(socket.port())));
        with_port.or(text.parse::<IpAddr>().ok().map(|address| (address, None)))
    });
    if let Some((expected, port)) = standard {
        assert_eq!(address::parse(bytes), Some((address::canonical(expected), port)));
    }
    for header in ["x-forwarded-for", "forwarded"] {
        let proxies = address::Networks::new(vec!["127.0.0.0/8".parse().unwrap()]);
        let client_ip =
            levee::request::client_ip::ClientIp::Forwarded { proxies, header: header.into() };
        client_ip.resolve(&Request::of(b"127.0.0.1:1", b"/", bytes));
        let stranger = client_ip.resolve(&Request::of(b"203.0.113.7:1", b"/", bytes));
        assert_eq!(stranger, "203.0.113.7".parse().ok(), "an untrusted peer chose its address");
    }
}

/// The bytes up to a line feed are the path, and the rest is each header.
fn path(bytes: &[u8]) {
    let mut halves = bytes.splitn(2, |byte| *byte == b'\n');
    let (path, header) = (halves.next().unwrap_or_default(), halves.next().unwrap_or_default());
    let mut matcher = levee::matching::Matcher::new(&CONFIG.policies);
    let _ = levee::item_for_request(
        &Request::of(b"203.0.113.7:1", path, header),
        &CONFIG,
        &mut matcher,
        |_| true,
        NOW,
    );

    let (below, mut matches) = ([b"/api/", path].concat(), Vec::new());
    let request = Request::of(b"", &below, b"");
    let caller = levee::matching::Caller::new(&request, &CONFIG);
    matcher.find(&CONFIG.policies, &caller, NOW, &mut matches);
    assert!(
        matches.iter().any(|matched| CONFIG.policies[matched.policy].name == "quota"),
        "a path got out from under /api/*"
    );
}

fn log(bytes: &[u8]) {
    requests_in_log(bytes);
}

/// Reads the bytes as `levee replay` reads a file, from gzip to the records.
fn requests_in_log(bytes: &[u8]) -> usize {
    /// "message repeated" can ask for a million lines, which the fuzzer would take for a hang.
    const MAX_LINES: usize = 1_000;

    let Ok(mut entries) = Entries::new(Cursor::new(bytes.to_vec())) else { return 0 };
    let mut decoder = Decoder::new(None, &Default::default());
    let (mut lines, mut requests) = (0, 0);
    let mut sink = |fields: Fields| {
        lines += 1;
        anyhow::ensure!(lines <= MAX_LINES, "the input has had its share of time");
        if !fields.is_not_a_request
            && let Ok((record, _)) = fields.into_record()
        {
            logs::record::moment(record.time);
            requests += 1;
        }
        Ok(None)
    };
    while let Ok(Some(entry)) = entries.read() {
        if decoder.decode(entry, &mut sink).is_err() {
            break;
        }
    }
    while decoder.take_unfinished().is_some() {}
    requests
}

/// The first byte picks the message.
fn wire(bytes: &[u8]) {
    let Some((kind, body)) = bytes.split_first() else { return };
    let (limiter, keys) =
        (Limiter::new(CONFIG.clone(), Store::in_memory(1), "token"), KeyFile::default());
    match kind % 7 {
        0 if let Ok(mut call) = Limiter::read(body) => {
            call.digest = CONFIG.digest;
            for now in [NOW, NOW + levee::Millis(700)] {
                limiter.respond(&call, &keys.resolve(&call.items), now).unwrap();
            }
        }
        1 if limiter.take_report(body, NOW).is_ok() => {
            drop(limiter.summary().fleet(NOW).overview(0, &|_| None, NOW))
        }
        2 if let Ok((_, query)) = limiter.read_question(body) => {
            query.page(
                &limiter.decide(&query.rules, &query.items, &keys.resolve(&query.items), NOW),
                NOW,
            );
        }
        3 if let Some(inquiry) = RateLimitRequest::decode(body)
            .ok()
            .and_then(|call| limiter.inquire(&call, NOW).ok()) =>
        {
            let results =
                limiter.decide(&inquiry.rules, &inquiry.items, &keys.resolve(&inquiry.items), NOW);
            limiter.record_rls(&inquiry, &results, NOW);
            let _ = inquiry.respond(&results, NOW);
        }
        4 | 5 => {
            const RLS: &str = r#"{"central": {"protocol": "rls"}, "policies": [{"scope": "central", "limit": 5, "window": "1m"}]}"#;
            let config =
                if kind % 7 == 4 { CONFIG.clone() } else { Config::parse(RLS.as_bytes()).unwrap() };
            let mut proxy = Proxy::new(config, b"");
            (0..2).for_each(|_| proxy.serve(&Request::of(b"203.0.113.7:1", b"/api/a", b"k"), body));
        }
        // As replicas share it through Redis.
        6 => {
            let shared = SharedSummary::decode(body).unwrap_or_default().with_detail(body);
            let mut summary = limiter.summary().fleet(NOW);
            summary.merge(shared.into_summary());
            summary.trim(NOW);
            let overview = summary.overview(0, &|_| None, NOW).limited_to(None);
            overview.policies.iter().for_each(|row| drop(summary.history(row, NOW)));
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEEDS: &str = include_str!("../seeds.txt");
    const FINDINGS: &str = include_str!("../findings.txt");

    /// Each line's target, and its bytes.
    fn inputs(file: &str) -> impl Iterator<Item = (&str, Vec<u8>)> {
        file.lines().filter(|line| !line.starts_with('#')).map(|line| {
            let (name, text) = line.split_once(' ').unwrap();
            match text.strip_prefix("hex:") {
                Some(digits) => (name, hex::decode(digits).unwrap()),
                None => (name, text.into()),
            }
        })
    }

    #[test]
    fn no_seed_and_no_past_finding_panics() {
        assert!(inputs(SEEDS).count() > 10);
        for (name, bytes) in inputs(SEEDS).chain(inputs(FINDINGS)) {
            target(name)(&bytes);
        }
        policy(FILE.as_bytes());
    }

    /// A seed that its reader rejects would leave the fuzzer outside that reader.
    #[test]
    fn every_log_seed_holds_a_request() {
        let unread: Vec<String> = inputs(SEEDS)
            .filter(|(name, bytes)| *name == "log" && requests_in_log(bytes) == 0)
            .map(|(_, bytes)| String::from_utf8_lossy(&bytes).into())
            .collect();
        assert!(unread.is_empty(), "{unread:#?}");
    }
}
