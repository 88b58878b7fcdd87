//! A whole site's policy file under varied traffic, at the usual size and at ten times it.

use serde_json::{Value, json};

use crate::edge::{GENEROUS, local_ratelimit};
use crate::limiter::{self, Limiter};
use crate::plans::{grpc_cluster, ratelimit};
use crate::rounds::{self, Variant};
use crate::traffic::Traffic;
use crate::{EMPTY_MODULE, judge, proxy};

pub fn run(rounds: usize) {
    for (callers, connections) in [(100_000, 32), (1_000_000, 320)] {
        println!("\nMixed traffic from {callers} clients and as many keys");
        let (always_ok, always_ok_address) = crate::rls::start();
        let plan =
            |tier| json!({"name": "quota", "tier": tier, "limit": 10_000_000, "window": "month"});
        let plans = json!({"policies": [plan("free"), plan("pro")]});
        let folder = limiter::files(&plans, callers);
        let limiter = Limiter::start(folder.path(), &[]);
        let server = Some(limiter.process.id());
        let traffic = Traffic::mixed(callers, callers);
        let variant = |name, filter, server| Variant { name, filter, traffic, server };
        let one = json!({"policies": [{"limit": GENEROUS, "window": "1m"}]});
        let variants = [
            variant("bare proxy", None, None),
            variant("local_ratelimit, per address", local_ratelimit(GENEROUS), None),
            variant("empty wasm filter", proxy::wasm("empty", EMPTY_MODULE, &json!({})), None),
            variant("Levee, one policy", proxy::levee("one", one.clone()), None),
            variant("Levee, a site's file", proxy::levee("site", site()), None),
            variant("native, one policy", proxy::native("one", one), None),
            variant("native, a site's file", proxy::native("site", site()), None),
            variant("ratelimit filter", ratelimit("rls"), Some(always_ok.id())),
            variant("Levee, plans", proxy::levee("plans", plans.clone()), server),
            variant("native, plans", proxy::native("plans", plans), server),
        ];
        let clusters =
            vec![grpc_cluster("rls", always_ok_address), proxy::cluster("levee", limiter.address)];
        let proxy = rounds::start(&variants, clusters);
        let [_, _, _, one, site, native_one, native_site, ..] =
            rounds::compare(&proxy, &variants, connections, 3 * rounds);
        judge("wasm, a site's file against one policy", site.added / one.added, 2.0);
        judge(
            "native, a site's file against one policy",
            native_site.added / native_one.added,
            2.0,
        );
        assert_eq!(proxy.envoy.stat("wasmcustom.levee.central.decided_alone"), Some(0));
    }
}

/// Three to five of these count each request.
fn site() -> Value {
    let denied: Vec<String> = (0..250).map(|n| format!("100.64.{n}.0/24")).collect();
    let mut file = json!({"exempt": ["10.0.0.0/8"], "deny": denied, "policies": [
        {"name": "flood", "window": "10s", "penalty": ["1m", "1h"]},
        {"name": "network", "window": "10s", "ipv4_prefix": 24, "ipv6_prefix": 48},
        {"name": "pages", "window": "1m", "except_route": ["/static/*", "/api/*"], "key": "cookie:session"},
        {"name": "assets", "window": "1m", "route": "/static/*", "burst": 100},
        {"name": "api", "window": "1m", "route": "/api/*", "key": "api_key", "advertise": true},
        {"name": "search", "window": "1s", "route": "/api/v1/search", "mode": "shadow"},
        {"name": "writes", "window": "1m", "methods": ["POST", "PUT", "DELETE"]},
        {"name": "login", "window": "15m", "route": "/login", "count": {"status": 401}},
    ]});
    for policy in file["policies"].as_array_mut().unwrap() {
        policy["limit"] = GENEROUS.into();
    }
    file
}
