//! Plan limits, beside Envoy's `ratelimit` filter.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::limiter::{self, Limiter};
use crate::proxy::Module;
use crate::rounds::{self, Figures, Slices, Variant};
use crate::traffic::Traffic;
use crate::{judge, proxy};

const QUIET_KEYS: u32 = 50_000;
/// It takes longer than `sync_every`, and the last sync comes within the time that follows.
const SYNCED: Slices =
    Slices { requests: 20_000, aftermath: Duration::from_millis(600), ..rounds::USUAL };

/// The limiters of a run. Each variant has its own, so that its CPU time can be told apart.
#[derive(Default)]
struct Limiters {
    running: Vec<(Limiter, TempDir)>,
    clusters: Vec<Value>,
}

impl Limiters {
    fn variant(
        &mut self,
        name: &'static str,
        module: Module,
        keys: u32,
        sync_every: Option<&str>,
    ) -> Variant {
        let cluster = format!("limiter-{}", self.running.len());
        let plan = |tier, limit| {
            let mut plan = json!({"name": "quota", "route": "/api/v1/search", "tier": tier, "limit": limit, "window": "month"});
            sync_every.inspect(|interval| plan["sync_every"] = (*interval).into());
            plan
        };
        let client_ip = json!({"trust_proxy_address": true});
        let file = json!({"client_ip": client_ip, "central": {"cluster": cluster}, "policies": [plan("free", 1), plan("pro", 10_000_000)]});
        let folder = limiter::files(&file, keys);
        let limiter = Limiter::start(folder.path(), &[]);
        let server = Some(limiter.process.id());
        self.clusters.push(proxy::cluster(&cluster, limiter.address));
        self.running.push((limiter, folder));
        Variant {
            name,
            filter: module.filter(&cluster, file),
            traffic: Traffic::even(1_000, keys, 200),
            server,
        }
    }
}

/// `peer` is another rate-limit server's address and process id, in place of the one that says OK.
pub fn run(rounds: usize, peer: Option<(SocketAddr, u32)>) {
    println!("\nPlan limits: one policy for each of two tiers, and the limiter's store on disk");
    let (always_ok, address) = crate::rls::start();
    let rls = peer.unwrap_or((address, always_ok.id()));
    exact(rounds, rls);
    for keys in [3_000, 30_000] {
        synced(rounds, keys, rls);
    }
}

fn exact(rounds: usize, (rls_address, rls_process): (SocketAddr, u32)) {
    let mut limiters = Limiters::default();
    let variants = [
        baseline("bare proxy", None, None),
        baseline("bare proxy again, as a control", None, None),
        baseline("ratelimit filter", ratelimit("rls"), Some(rls_process)),
        limiters.variant("wasm, 10 busy keys", Module::Wasm, 10, None),
        limiters.variant("native, 10 busy keys", Module::Native, 10, None),
        limiters.variant("wasm, 50,000 quiet keys", Module::Wasm, QUIET_KEYS, None),
        limiters.variant("native, 50,000 quiet keys", Module::Native, QUIET_KEYS, None),
    ];
    limiters.clusters.push(grpc_cluster("rls", rls_address));
    let proxy = rounds::start(&variants, limiters.clusters);
    let stat = |name: &str| proxy.envoy.stat(name).unwrap() as f64;
    let rounds = 4 * rounds;
    let requests = rounds::USUAL.total(rounds) as f64;

    let [_, _, filter, own @ ..] = rounds::compare(&proxy, &variants, 32, rounds);
    judge_against(filter, &variants[3..], own, [0.38, 0.15, 1.2, 0.6]);
    judge(
        "busy keys, calls a request",
        stat("cluster.limiter-0.upstream_rq_total") / requests,
        0.02,
    );
    let calls =
        ["limiter-2", "limiter-3"].map(|name| stat(&format!("cluster.{name}.upstream_rq_total")));
    println!(
        "  quiet requests in each call, wasm and native: {:.1?}",
        calls.map(|calls| requests / calls)
    );
    assert_eq!(
        stat("cluster.rls.upstream_rq_total"),
        requests,
        "the ratelimit filter should call every time"
    );
    let [_, _, filter, .., quiet, _] = rounds::compare(&proxy, &variants, 1, rounds / 4);
    judge(
        "quiet keys, median latency against the ratelimit filter",
        quiet.latency / filter.latency,
        1.0,
    );
    println!(
        "  requests that Levee decided without its limiter: {}",
        stat("wasmcustom.levee.central.decided_alone")
    );
}

fn synced(rounds: usize, keys: u32, (rls_address, rls_process): (SocketAddr, u32)) {
    println!("\nThe same with sync_every of 500ms, and {keys} keys");
    let mut limiters = Limiters::default();
    let variants = [
        baseline("bare proxy", None, None),
        baseline("ratelimit filter", ratelimit("rls"), Some(rls_process)),
        limiters.variant("wasm, sync_every", Module::Wasm, keys, Some("500ms")),
        limiters.variant("native, sync_every", Module::Native, keys, Some("500ms")),
    ];
    limiters.clusters.push(grpc_cluster("rls", rls_address));
    let proxy = rounds::start(&variants, limiters.clusters);
    let [_, filter, own @ ..] =
        rounds::compare_in_slices(&proxy, &variants, 32, rounds.div_ceil(7), SYNCED);
    judge_against(filter, &variants[2..], own, [0.5, 0.25]);
}

fn baseline(name: &'static str, filter: Option<Value>, server: Option<u32>) -> Variant {
    Variant { name, filter, traffic: Traffic::even(1_000, QUIET_KEYS, 200), server }
}

/// Levee's figures include its limiter, and the `ratelimit` filter's leave out its server.
fn judge_against<const N: usize>(
    filter: Figures,
    variants: &[Variant],
    own: [Figures; N],
    targets: [f64; N],
) {
    for ((variant, own), target) in variants.iter().zip(own).zip(targets) {
        let what = format!("{}, against the ratelimit filter", variant.name);
        judge(&what, (own.added + own.in_server) / filter.added, target);
    }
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
