//! What conditions that do not match add to one per-address policy.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use crate::edge::GENEROUS;
use crate::rounds::{self, Variant};
use crate::traffic::Traffic;
use crate::{judge, proxy};

const TOOLS: [&str; 10] = [
    "python-requests",
    "curl",
    "wget",
    "go-http-client",
    "scrapy",
    "okhttp",
    "libwww-perl",
    "java",
    "headlesschrome",
    "node-fetch",
];

pub fn run(rounds: usize) {
    let flood = json!({"name": "flood", "limit": GENEROUS, "window": "1m"});
    let with_conditions = |scale: u32| {
        let policies =
            [flood.clone(), networks(10_000 * scale)].into_iter().chain(agents(50 * scale));
        json!({"policies": policies.collect::<Vec<_>>()})
    };
    for (heading, traffic) in [
        ("small requests", Traffic::even(1_000, 0, 200)),
        ("a browser's requests", Traffic::mixed(1_000, 0)),
    ] {
        println!("\nConditions that do not match, on {heading}");
        let variant = |name, filter| Variant { name, filter, traffic, server: None };
        let variants = [
            variant("bare proxy", None),
            variant("wasm, one policy", proxy::levee("one", json!({ "policies": [flood] }))),
            variant(
                "and 10,000 networks and 50 conditions",
                proxy::levee("usual", with_conditions(1)),
            ),
            variant("and ten times as many", proxy::levee("many", with_conditions(10))),
            variant("native, one policy", proxy::native("one", json!({ "policies": [flood] }))),
            variant(
                "and 10,000 networks and 50 conditions",
                proxy::native("usual", with_conditions(1)),
            ),
            variant("and ten times as many", proxy::native("many", with_conditions(10))),
        ];
        let proxy = rounds::start(&variants, vec![]);
        let [_, one, conditions, ..] =
            rounds::compare_in_slices(&proxy, &variants, 32, 4 * rounds, rounds::KEYLESS);
        judge("wasm, with conditions against without", conditions.added / one.added, 1.3);
    }
}

/// A denial of so many networks, half below the clients' addresses and half above.
fn networks(count: u32) -> Value {
    let network = |n: u32| {
        let first = if n.is_multiple_of(2) { 0x1000_0000 } else { 0x3000_0000 };
        format!("{}/24", Ipv4Addr::from_bits(first + (n << 9)))
    };
    let networks: Vec<String> = (0..count).map(network).collect();
    json!({"name": "networks", "action": "deny", "when": {"ip": networks}})
}

fn agents(count: u32) -> impl Iterator<Item = Value> {
    (0..count as usize).map(|n| {
        let pattern = format!("*{}/{}*", TOOLS[n % TOOLS.len()], n / TOOLS.len());
        json!({"name": format!("agent-{n}"), "when": {"header:user-agent": pattern}, "limit": 10, "window": "1m"})
    })
}
