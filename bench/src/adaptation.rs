//! What adaptive limits, fair queues, pauses, distinct values and reputation cost.

use levee_host_test::Request;
use serde_json::{Value, json};

use crate::limiter::{self, Limiter};
use crate::proxy::{self, Module};
use crate::rounds::{self, Variant};
use crate::traffic::Traffic;

/// Each variant's name, the status of its responses, and its policy. A variant that refuses has one
/// counter, which a first request fills or pauses.
fn policies() -> [(&'static str, u16, Value); 16] {
    let one = "header:user-agent";
    let distinct = |scope, part, key, limit| json!({"scope": scope, "key": key, "limit": limit, "window": "30d", "count": {"distinct": part}});
    let obeying = |scope, key| json!({"scope": scope, "key": key, "limit": 60_000, "window": "1m", "obey_retry_after": true});
    let reputation = |key, limit, window| json!({"scope": "central", "key": key, "limit": limit, "window": window, "reputation": {"max_limit": 100_000}});
    [
        ("plain limit, admitted", 200, json!({"limit": 60_000, "window": "1m"})),
        ("adaptive, admitted", 200, json!({"algorithm": "adaptive"})),
        (
            "adaptive, shed at once",
            503,
            json!({"algorithm": "adaptive", "max_wait": "0s", "obey_retry_after": true}),
        ),
        (
            "fair queue, admitted at once",
            200,
            json!({"algorithm": "concurrency", "key": "global", "limit": 1_000, "max_wait": "10s"}),
        ),
        (
            "fair queue, admitted after a wait",
            200,
            json!({"algorithm": "concurrency", "key": "global", "limit": 16, "max_wait": "10s"}),
        ),
        (
            "fair queue, refused after a wait",
            429,
            json!({"algorithm": "concurrency", "key": "global", "limit": 1, "max_wait": "1ms", "obey_retry_after": true}),
        ),
        ("obey_retry_after, admitted", 200, obeying("proxy", "ip")),
        ("obey_retry_after, paused", 429, obeying("proxy", one)),
        ("distinct, a known value", 200, distinct("proxy", "path", "ip", 5)),
        ("distinct, refused", 429, distinct("proxy", "query:q", one, 1)),
        ("central obey_retry_after, admitted", 200, obeying("central", "ip")),
        ("central obey_retry_after, paused", 429, obeying("central", one)),
        ("central distinct, a known value", 200, distinct("central", "path", "ip", 5)),
        ("central distinct, refused", 429, distinct("central", "query:q", one, 1)),
        ("reputation, admitted", 200, reputation("ip", 60_000, "1m")),
        ("reputation, refused", 429, reputation(one, 1, "3d")),
    ]
}

pub fn run(rounds: usize) {
    for module in Module::BOTH {
        for clients in [1_000, 10_000] {
            compare_features(module, clients, rounds.div_ceil(2));
        }
    }
    compare_queue_lengths(rounds);
}

/// All connections but 16 wait in the queue.
fn compare_queue_lengths(rounds: usize) {
    println!("\nA fair queue with 16 permits, 10,000 clients");
    let policy =
        json!({"algorithm": "concurrency", "key": "global", "limit": 16, "max_wait": "10s"});
    let traffic = Traffic::even(10_000, 0, 200);
    let variant = |name, filter| Variant { name, filter, traffic, server: None };
    let variants = [
        variant("bare proxy", None),
        variant("wasm", proxy::levee("wasm", json!({"policies": [policy]}))),
        variant("native", proxy::native("native", json!({"policies": [policy]}))),
    ];
    let proxy = rounds::start(&variants, vec![]);
    for connections in [32, 320] {
        rounds::compare_in_slices(&proxy, &variants, connections, rounds, rounds::KEYLESS);
    }
}

fn compare_features(module: Module, clients: u32, rounds: usize) {
    println!("\nFeatures that follow the origin and its clients: {module:?}, {clients} clients");
    // With no policy of its own, the limiter goes by each proxy's file.
    let folder = limiter::files(&json!({"policies": []}), 0);
    let limiter = Limiter::start(folder.path(), &[]);
    let variants: [Variant; 17] = std::array::from_fn(|index| {
        let Some((name, status, mut policy)) =
            index.checked_sub(1).map(|own| policies()[own].clone())
        else {
            return Variant {
                name: "bare proxy",
                filter: None,
                traffic: Traffic::even(clients, 0, 200),
                server: None,
            };
        };
        policy["name"] = format!("p{index}").into();
        let server = (policy["scope"] == "central").then(|| limiter.process.id());
        let filter = module.filter(&format!("p{index}"), json!({ "policies": [policy] }));
        Variant { name, filter, traffic: Traffic::even(clients, 0, status), server }
    });
    let proxy = rounds::start(&variants, vec![proxy::cluster("levee", limiter.address)]);
    let first = Request::get("/?q=first").header("user-agent", "levee-bench");
    let first = first.origin_status(429).origin_header("retry-after", "3600");
    for (variant, listener) in variants.iter().zip(&proxy.listeners) {
        if variant.traffic.status != 200 {
            assert!(levee_test_support::send(*listener, &first).forwarded);
        }
    }
    rounds::compare_in_slices(&proxy, &variants, 32, rounds, rounds::KEYLESS);
}
