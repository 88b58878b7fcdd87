//! Levee's RLS front end beside a server that always says OK, both called by Envoy's `ratelimit` filter.

use levee_test_support::free_address;
use serde_json::json;

use crate::limiter::{self, Limiter};
use crate::plans::{grpc_cluster, ratelimit};
use crate::rounds::{self, Variant};
use crate::traffic::Traffic;
use crate::{judge, proxy};

pub fn run(rounds: usize) {
    compare(100_000, &[32, 1], rounds);
    compare(1_000_000, &[32], rounds);
}

fn compare(keys: u32, connections: &[usize], rounds: usize) {
    println!("\nRLS, with a counter for each of {keys} keys");
    let (always_ok, always_ok_address) = crate::rls::start();
    let start = |window| {
        let policy = json!({"policies": [{"name": "quota", "tier": "*", "limit": 1_000_000, "window": window}]});
        let (folder, address) = (limiter::files(&policy, keys), free_address());
        let levee = Limiter::start(folder.path(), &["--rls", &address.to_string()]);
        levee.decide_all(&policy, keys);
        (levee, grpc_cluster(window, address), policy, folder)
    };
    let (monthly, monthly_cluster, policy, _monthly_files) = start("month");
    let (brief, brief_cluster, _, _brief_files) = start("10m");
    let calling = json!({"central": {"protocol": "rls", "cluster": "ok", "timeout": "1s"},
        "policies": [{"scope": "central", "key": "api_key", "limit": 1_000_000, "window": "1m", "on_failure": "closed"}]});
    let traffic = Traffic::even(1_000, keys, 200);
    let variant = |name, filter, server| Variant { name, filter, traffic, server };
    let variants = [
        variant("bare proxy", None, None),
        variant(
            "ratelimit filter, to the server that says OK",
            ratelimit("ok"),
            Some(always_ok.id()),
        ),
        variant(
            "the same, to Levee with a quota on disk",
            ratelimit("month"),
            Some(monthly.process.id()),
        ),
        variant(
            "the same, to Levee with a short window",
            ratelimit("10m"),
            Some(brief.process.id()),
        ),
        variant(
            "Levee's filter, to the server that says OK",
            proxy::levee("calling", calling),
            Some(always_ok.id()),
        ),
    ];
    let proxy = rounds::start(
        &variants,
        vec![grpc_cluster("ok", always_ok_address), monthly_cluster, brief_cluster],
    );
    for &connections in connections {
        let [_, floor, served, briefly, _] =
            rounds::compare(&proxy, &variants, connections, rounds);
        println!(
            "  a call to Levee against one to the server that says OK: {:.2}, and {:.2} with a short window",
            served.in_server / floor.in_server,
            briefly.in_server / floor.in_server,
        );
        judge(
            "a batched decision against a call to Levee",
            monthly.decide_all(&policy, keys) / served.in_server,
            0.1,
        );
    }
}
