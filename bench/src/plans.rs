//! Plan limits, beside Envoy's `ratelimit` filter.

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::limiter::{self, Limiter};
use crate::rounds::{self, Variant};
use crate::traffic::Traffic;
use crate::{EMPTY_MODULE, judge, proxy};

const QUIET_KEYS: u32 = 100_000;

/// `peer` is another rate-limit server's address and process id, in place of the one that says OK.
pub fn run(rounds: usize, peer: Option<(SocketAddr, u32)>) {
    println!("\nPlan limits: one policy for each of two tiers, and the limiter's store on disk");
    let (always_ok, address) = crate::rls::start();
    let (rls_address, rls_process) = peer.unwrap_or((address, always_ok.id()));

    let plan = |tier, limit| json!({"name": "quota", "route": "/api/v1/search", "tier": tier, "limit": limit, "window": "month"});
    let file = |cluster| {
        let client_ip = json!({"trust_proxy_address": true});
        json!({"client_ip": client_ip, "central": {"cluster": cluster}, "policies": [plan("free", 1), plan("pro", 10_000_000)]})
    };
    let start = |cluster| {
        let folder = limiter::files(&file(cluster), QUIET_KEYS);
        (Limiter::start(folder.path(), &[]), folder)
    };
    let ((busy, _busy_files), (quiet, _quiet_files)) = (start("busy"), start("quiet"));

    let variant = |name, filter, keys, server| Variant {
        name,
        filter,
        traffic: Traffic::even(1_000, keys, 200),
        server,
    };
    let variants = [
        variant("bare proxy", None, 10, None),
        variant("bare proxy again, as a control", None, 10, None),
        variant("empty wasm filter", proxy::wasm("empty", EMPTY_MODULE, &json!({})), 10, None),
        variant("ratelimit filter", ratelimit("rls"), QUIET_KEYS, Some(rls_process)),
        variant(
            "Levee, 10 busy keys",
            proxy::levee("busy", file("busy")),
            10,
            Some(busy.process.id()),
        ),
        variant(
            "Levee, 100,000 quiet keys",
            proxy::levee("quiet", file("quiet")),
            QUIET_KEYS,
            Some(quiet.process.id()),
        ),
    ];
    let clusters = vec![
        grpc_cluster("rls", rls_address),
        proxy::cluster("busy", busy.address),
        proxy::cluster("quiet", quiet.address),
    ];
    let proxy = rounds::start(&variants, clusters);
    let stat = |name: &str| proxy.envoy.stat(name).unwrap() as f64;
    let requests = f64::from(rounds::WARM_UP) + rounds as f64 * f64::from(rounds::SLICE);

    let [.., baseline, busy, quiet] = rounds::compare(&proxy, &variants, 32, rounds);
    judge(
        "busy keys, Envoy and limiter, against the ratelimit filter in Envoy",
        (busy.added + busy.in_server) / baseline.added,
        0.45,
    );
    judge("busy keys, calls a request", stat("cluster.busy.upstream_rq_total") / requests, 0.02);
    judge(
        "quiet keys, Envoy and limiter, against the same",
        (quiet.added + quiet.in_server) / baseline.added,
        0.6,
    );
    assert_eq!(
        stat("cluster.rls.upstream_rq_total"),
        requests,
        "the ratelimit filter should call every time"
    );
    let [.., baseline, _, quiet] = rounds::compare(&proxy, &variants, 1, rounds);
    judge(
        "quiet keys, median latency against the ratelimit filter",
        quiet.latency / baseline.latency,
        1.0,
    );
    println!(
        "  requests that Levee decided without its limiter: {}",
        stat("wasmcustom.levee.central.decided_alone")
    );
}

pub fn ratelimit(cluster: &str) -> Option<Value> {
    let action =
        json!({"request_headers": {"header_name": "x-api-key", "descriptor_key": "api_key"}});
    let service = json!({"transport_api_version": "V3", "grpc_service": {"envoy_grpc": {"cluster_name": cluster}}});
    // Denying on failure makes a call that did not happen show as a wrong status.
    let config = json!({"domain": "levee", "timeout": "1s", "failure_mode_deny": true, "rate_limit_service": service, "rate_limits": [{"actions": [action]}]});
    proxy::filter("ratelimit.v3.RateLimit", config)
}

pub fn grpc_cluster(name: &str, server: SocketAddr) -> Value {
    const OPTIONS: &str = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
    let mut cluster = proxy::cluster(name, server);
    cluster["typed_extension_protocol_options"] = json!({OPTIONS: {"@type": format!("type.googleapis.com/{OPTIONS}"), "explicit_http_config": {"http2_protocol_options": {}}}});
    cluster
}
