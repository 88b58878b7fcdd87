//! Policies that read bodies, beside what Envoy's own filters can do with one.

use levee_test_support::Origin;
use serde_json::{Value, json};

use crate::edge::GENEROUS;
use crate::proxy::{Module, Proxy};
use crate::rounds::{self, Slices, Variant};
use crate::traffic::Traffic;
use crate::{judge, plans, proxy};

const ROUTE: &str = "/v1/chat/completions";
const QUERY: &str =
    "a#: viewer { repos(first: 5) { nodes { name issues(first: 3) { nodes { title } } } } }";

pub fn run(rounds: usize) {
    for bytes in [1_000, 10_000] {
        requests(bytes, rounds);
    }
    for events in [20, 200] {
        streams(events, rounds);
    }
}

/// One body serves every variant: it has a user name, a batch and a GraphQL query.
fn requests(bytes: usize, rounds: usize) {
    println!("\nPolicies that read a JSON body of {bytes} bytes");
    let fields = (0..bytes / 200).map(|number| QUERY.replace('#', &number.to_string()));
    let query = format!("{{ {} }}", fields.collect::<Vec<_>>().join(" "));
    let events =
        vec![json!({"type": "click", "at": 1_700_000_000, "page": "/products"}); bytes / 100];
    let body = json!({"events": events, "query": query, "user": "ann@example.com"}).to_string();

    let (always_ok, address) = crate::rls::start();
    let traffic = Traffic::posts(1_000, ROUTE, body);
    let variant = |name, filter| Variant { name, filter, traffic, server: None };
    let levee = |module: Module, name, field: &str, value: Value| {
        let policy =
            json!({"route": ROUTE, "limit": 1_000 * GENEROUS, "window": "1m", field: value});
        variant(name, module.filter(name, json!({"policies": [policy]})))
    };
    let variants = [
        variant("bare proxy", None),
        Variant {
            server: Some(always_ok.id()),
            ..variant("json_to_metadata and ratelimit", peer())
        },
        levee(Module::Wasm, "wasm, by address", "key", json!("ip")),
        levee(Module::Wasm, "wasm, by a field", "key", json!("body:user")),
        levee(Module::Wasm, "wasm, cost.items", "cost", json!({"items": "body:events"})),
        levee(Module::Wasm, "wasm, cost.graphql", "cost", json!({"graphql": true})),
        levee(Module::Native, "native, by address", "key", json!("ip")),
        levee(Module::Native, "native, by a field", "key", json!("body:user")),
        levee(Module::Native, "native, cost.items", "cost", json!({"items": "body:events"})),
        levee(Module::Native, "native, cost.graphql", "cost", json!({"graphql": true})),
    ];
    let proxy = rounds::start(&variants, vec![plans::grpc_cluster("rls", address)]);
    let [_, peer, _, by_field, ..] =
        rounds::compare_in_slices(&proxy, &variants, 32, rounds, rounds::KEYLESS);
    judge("a key from the body against Envoy's two filters", by_field.added / peer.added, 1.0);
    assert!(proxy.envoy.stat("cluster.rls.upstream_rq_total") > Some(0), "the peer should count");
}

/// The origin sends each event by itself, as a model does.
fn streams(events: u32, rounds: usize) {
    println!("\nA language model's streams of {events} events");
    let model = Origin::model();
    let call = json!({"model": "gpt-4o", "stream": true, "max_tokens": events - 2, "messages": [{"role": "user", "content": "Hi"}]});
    let traffic = Traffic::posts(1_000, "/v1/chat/completions?paced", call.to_string());
    let variant = |name, filter| Variant { name, filter, traffic, server: None };
    let policy = |cost| json!({"policies": [{"cost": cost, "limit": GENEROUS, "window": "1m"}]});
    let variants = [
        variant("bare proxy", None),
        variant("wasm, counting requests", proxy::levee("requests", policy(json!(1)))),
        variant("wasm, counting tokens", proxy::levee("tokens", policy(json!({"llm": "tokens"})))),
        variant(
            "native, counting tokens",
            proxy::native("native", policy(json!({"llm": "tokens"}))),
        ),
    ];
    let filters = variants.each_ref().map(|variant| variant.filter.clone());
    let proxy = Proxy::start_with(
        &filters,
        vec![proxy::cluster("model", model.address)],
        1,
        |_, listener| {
            let chain = &mut listener["filter_chains"][0];
            let host = &mut chain["filters"][0]["typed_config"]["route_config"]["virtual_hosts"][0];
            host["routes"][0]["route"]["cluster"] = "model".into();
        },
    );
    let slices = Slices { warm_up: 64_000 / events, requests: 6_400 / events, ..rounds::USUAL };
    let [_, _, wasm, native] =
        rounds::compare_in_slices(&proxy, &variants, 32, rounds.div_ceil(4), slices);
    for (module, tokens) in [("wasm", wasm), ("native", native)] {
        let what = format!("{module}, reading usage against proxying alone");
        judge(&what, tokens.total / (tokens.total - tokens.added), 1.15);
    }
    assert_eq!(proxy.envoy.stat("wasmcustom.levee.llm.estimated"), Some(0), "usage should be read");
}

/// Envoy's own way to count by a field of a JSON body.
fn peer() -> Option<Value> {
    let rule = json!({"selectors": [{"key": "user"}], "on_present": {"metadata_namespace": "body", "key": "user"}});
    let reader = proxy::filter(
        "json_to_metadata.v3.JsonToMetadata",
        json!({"request_rules": {"rules": [rule]}}),
    );
    let mut limiter = plans::ratelimit("rls")?;
    limiter["typed_config"]["rate_limits"][0]["actions"] = json!([{"metadata": {"descriptor_key": "user", "metadata_key": {"key": "body", "path": [{"key": "user"}]}}}]);
    Some(json!([reader, limiter]))
}
