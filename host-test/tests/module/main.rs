//! The built `levee.wasm`, in the harness.

mod adaptive;
mod addresses;
mod bodies;
mod breakdown;
mod bursts;
mod certificates;
mod churn;
mod conditions;
mod connections;
mod counting;
mod crossings;
mod distinct;
mod exact_usage;
mod fair_queues;
mod graphql;
mod harness;
mod hosts;
mod keys;
mod lateness;
mod leases;
mod ledgers;
mod live_rules;
mod llm;
mod lookups;
mod matching;
mod outages;
mod overage;
mod pairs;
mod parts;
mod pauses;
mod penalties;
mod periods;
mod permits;
mod plans;
mod queues;
mod refusal;
mod reports;
mod reputation;
mod rls;
mod robustness;
mod statuses;
mod syncs;
mod table;
mod terms;
mod upgrades;
mod websockets;

use std::time::Duration;

use levee_host_test::{Harness, Request};

/// A file with one policy that has these fields.
fn policy(fields: &str) -> String {
    file("", fields)
}

/// The same, with top-level fields that end in a comma.
fn file(top_level: &str, fields: &str) -> String {
    format!(r#"{{{top_level} "policies": [{{{fields}}}]}}"#)
}

const ONE_A_MINUTE: &str = r#""name": "one", "limit": 1, "window": "1m""#;

fn from(address: &str) -> Request {
    Request::get("/").from(address)
}

/// A different client for each number.
fn stranger(number: u32) -> Request {
    Request {
        peer: Some(std::net::Ipv4Addr::from_bits(0x2000_0000 + number).into()),
        ..Request::get("/")
    }
}

fn statuses(proxy: &mut Harness, requests: impl IntoIterator<Item = Request>) -> Vec<u16> {
    requests.into_iter().map(|request| proxy.send(request).status).collect()
}

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// `free-1` and `free-2` are keys of one account, and `pro` is another's.
const KEYS: &str = r#"{"keys": [
    {"key": "free-1", "account": "ann", "tier": "free"}, {"key": "free-2", "account": "ann", "tier": "free"},
    {"key": "pro", "account": "acme", "tier": "pro"}, {"key": "odd", "account": "oddity", "tier": "platinum"}]}"#;

/// Two proxies of two workers each, and a limiter that has [`KEYS`].
fn fleet(file: impl AsRef<[u8]>) -> Harness {
    levee_host_test::Setup::new(file).keys(KEYS).proxies(2).workers(2).start().unwrap()
}

const SCOPES: [&str; 2] = [r#""scope": "proxy""#, r#""scope": "central""#];

/// A proxy of two workers for each scope, on a file with one policy.
fn in_both_scopes(top_level: &str, fields: &str) -> [Harness; 2] {
    SCOPES.map(|scope| {
        levee_host_test::Setup::new(file(top_level, &format!("{fields}, {scope}")))
            .workers(2)
            .start()
            .unwrap()
    })
}

/// Sends them all before any has its answer.
fn at_once(proxy: &mut Harness, times: usize, request: &Request) -> Vec<levee_host_test::Response> {
    let tickets: Vec<_> = (0..times).map(|_| proxy.begin(request)).collect();
    tickets.into_iter().map(|ticket| proxy.finish(ticket)).collect()
}

fn with_key(key: &str) -> Request {
    Request::get("/").key(key)
}

/// A policy named `p` with these fields, which allows `free` and `pro` different amounts.
fn two_plans(top_level: &str, free: u32, pro: u32, fields: &str) -> String {
    let plan =
        |tier, limit| format!(r#"{{"name": "p", "tier": "{tier}", "limit": {limit}, {fields}}}"#);
    format!(r#"{{{top_level} "policies": [{}, {}]}}"#, plan("free", free), plan("pro", pro))
}

const MONTHLY: &str = r#""window": "month""#;

/// What the key's account has used of its one limit, once all is settled. The file needs `/usage` as its `usage_path`.
fn charged(fleet: &mut Harness, key: &str) -> u64 {
    fleet.advance(seconds(20));
    let page = fleet.send(Request::get("/usage").key(key)).body;
    let page: serde_json::Value = serde_json::from_str(&page).unwrap();
    page["limits"][0]["used"].as_u64().unwrap()
}

/// The message with which the module rejects a file whose one policy has these fields.
fn rejection(fields: &str) -> String {
    levee_host_test::Setup::new(policy(fields))
        .start()
        .err()
        .expect("the file should be rejected")
        .0
}
