//! Per-address limits, beside an empty filter and Envoy's `local_ratelimit`.

use serde_json::{Value, json};

use crate::limiter::{self, Limiter};
use crate::proxy::Proxy;
use crate::rounds::{self, Variant};
use crate::traffic::Traffic;
use crate::{EMPTY_MODULE, MODULE, judge, proxy};

pub const GENEROUS: u32 = 1_000_000;

pub fn run(rounds: usize) {
    println!("\nPer-address limits, 1,000 clients");
    let variant = |name, filter, status| Variant {
        name,
        filter,
        traffic: Traffic::even(1_000, 0, status),
        server: None,
    };
    let levee = |name, policies: Vec<Value>| proxy::levee(name, json!({ "policies": policies }));
    let native = |name, policies: Vec<Value>| proxy::native(name, json!({ "policies": policies }));
    let per_address = |limit| json!({"name": "flood", "limit": limit, "window": "1m"});
    let variants = [
        variant("bare proxy", None, 200),
        variant("bare proxy again, as a control", None, 200),
        variant("local_ratelimit, per address", local_ratelimit(GENEROUS), 200),
        variant("empty wasm filter", proxy::wasm("empty", EMPTY_MODULE, &json!({})), 200),
        variant("Levee, one policy", levee("one", vec![per_address(GENEROUS)]), 200),
        variant(
            "Levee, 50 policies of which two match",
            levee("fifty", with_routes(per_address(GENEROUS), 50)),
            200,
        ),
        variant(
            "Levee, 500 policies of which two match",
            levee("many", with_routes(per_address(GENEROUS), 500)),
            200,
        ),
        variant(
            "Levee, one policy, reporting",
            proxy::levee("reporting", json!({"central": {}, "policies": [per_address(GENEROUS)]})),
            200,
        ),
        variant("native, one policy", native("native-one", vec![per_address(GENEROUS)]), 200),
        variant("local_ratelimit, refusing", local_ratelimit(0), 429),
        variant("Levee, refusing", levee("refusing", vec![per_address(0)]), 429),
        variant("native, refusing", native("native-refusing", vec![per_address(0)]), 429),
    ];
    let folder = limiter::files(&json!({"policies": []}), 0);
    let limiter = Limiter::start(folder.path(), &[]);
    let (proxy, mut requests) =
        (rounds::start(&variants, vec![proxy::cluster("levee", limiter.address)]), 0);
    // These targets turn on a few tenths of a microsecond, which takes more rounds to see.
    for (connections, rounds) in [(32, 8 * rounds), (1, 2 * rounds)] {
        let [_, _, peer, _, one, fifty, _, reporting, native, peer_refusing, _, native_refusing] =
            rounds::compare(&proxy, &variants, connections, rounds);
        judge("wasm against local_ratelimit", one.added / peer.added, 5.5);
        judge("native against local_ratelimit", native.added / peer.added, 1.15);
        judge("native refusing, in all", native_refusing.total / peer_refusing.total, 1.0);
        judge("fifty policies against one", fifty.added / one.added, 1.3);
        judge("reporting against not", reporting.added / one.added, 1.03);
        requests += rounds::USUAL.total(rounds);
    }
    levee_test_support::wait_until("the filters have counted every request", || {
        let allowed =
            |policy| proxy.envoy.stat(&format!("wasmcustom.levee.policy.{policy}.allowed"));
        (allowed("flood"), allowed("search")) == (Some(5 * requests), Some(2 * requests))
    });
    judge("levee.wasm in KB", std::fs::metadata(MODULE).unwrap().len() as f64 / 1e3, 1_500.0);
}

/// Both workers and the load share the two cores, so latency is that of a machine with none to spare.
pub fn contend(rounds: usize) {
    println!("\nTwo workers");
    let variant = |name, filter, clients| Variant {
        name,
        filter,
        traffic: Traffic::even(clients, 0, 200),
        server: None,
    };
    let file = || json!({"policies": [{"limit": GENEROUS, "window": "1m"}]});
    let levee = |name| proxy::levee(name, file());
    let variants = [
        variant("bare proxy", None, 1),
        variant("local_ratelimit, one address", local_ratelimit(GENEROUS), 1),
        variant("Levee, 1,000 addresses", levee("many"), 1_000),
        variant("Levee, one address", levee("one"), 1),
        variant("native, 1,000 addresses", proxy::native("many", file()), 1_000),
        variant("native, one address", proxy::native("one", file()), 1),
    ];
    let proxy = Proxy::start_with(
        &variants.each_ref().map(|variant| variant.filter.clone()),
        vec![],
        2,
        |_, _| {},
    );
    rounds::compare(&proxy, &variants, 32, rounds);
}

/// `first`, one policy for the route that the load asks for, and others near it.
fn with_routes(first: Value, total: usize) -> Vec<Value> {
    let shapes = ["/api/v1/r#", "/api/v1/r#/{id}", "/api/v2/r#/*", "/r#/*.png"];
    let others = (2..total).map(|n| json!({"route": shapes[n % 4].replace('#', &n.to_string()), "limit": 10, "window": "1m"}));
    let search =
        json!({"name": "search", "route": "/api/v1/search", "limit": GENEROUS, "window": "1m"});
    [first].into_iter().chain(others).chain([search]).collect()
}

pub fn local_ratelimit(tokens: u32) -> Option<Value> {
    let bucket = |tokens: u32| json!({"max_tokens": tokens, "tokens_per_fill": tokens.max(1), "fill_interval": "86400s"});
    let always = json!({"default_value": {"numerator": 100}, "runtime_key": "bench"});
    let config = json!({
        "stat_prefix": "local", "filter_enabled": always, "filter_enforced": always,
        "token_bucket": bucket(GENEROUS), "always_consume_default_token_bucket": false,
        "rate_limits": [{"actions": [{"remote_address": {}}]}], "max_dynamic_descriptors": 2_000,
        "descriptors": [{"entries": [{"key": "remote_address"}], "token_bucket": bucket(tokens)}],
    });
    proxy::filter("local_ratelimit.v3.LocalRateLimit", config)
}
