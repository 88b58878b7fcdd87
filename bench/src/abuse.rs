//! What penalties, login guards, tags, slots and queues cost, in both scopes and both modules.

use serde_json::{Value, json};

use crate::limiter::{self, Limiter};
use crate::proxy::{self, Module};
use crate::rounds::{self, Variant};
use crate::traffic::Traffic;

/// Each feature's name, and its fields beside a limit.
fn features() -> [(&'static str, Value); 6] {
    [
        ("none of them", json!({"window": "1m"})),
        ("penalty", json!({"window": "1m", "penalty": "1h"})),
        ("count", json!({"window": "1m", "count": {"status": 401}})),
        ("tag", json!({"window": "1m", "action": "tag"})),
        ("concurrency", json!({"algorithm": "concurrency"})),
        ("leaky_bucket", json!({"window": "1s", "algorithm": "leaky_bucket"})),
    ]
}

pub fn run(rounds: usize) {
    Module::BOTH.into_iter().for_each(|module| run_on(module, rounds));
}

fn run_on(module: Module, rounds: usize) {
    // With no policy of its own, the limiter goes by each proxy's file.
    let folder = limiter::files(&json!({"policies": []}), 0);
    let limiter = Limiter::start(folder.path(), &[]);
    for (scope, server) in [("proxy", None), ("central", Some(limiter.process.id()))] {
        println!("\nEach feature with scope {scope}, {module:?}, 1,000 clients");
        let traffic = |status| Traffic::even(1_000, 0, status);
        let variants: [Variant; 13] = std::array::from_fn(|index| {
            let Some(index) = index.checked_sub(1) else {
                return Variant {
                    name: "bare proxy",
                    filter: None,
                    traffic: traffic(200),
                    server: None,
                };
            };
            let ((name, mut policy), is_over) = (features()[index % 6].clone(), index >= 6);
            policy["name"] = format!("p{index}").into();
            (policy["scope"], policy["limit"]) =
                (scope.into(), if is_over { 0 } else { 60_000 }.into());
            if name == "leaky_bucket" && !is_over {
                policy["burst"] = 100.into();
            }
            Variant {
                name: format!("{name}, {}", if is_over { "over the limit" } else { "admitted" })
                    .leak(),
                filter: module.filter(&format!("p{index}"), json!({ "policies": [policy] })),
                traffic: traffic(if is_over && name != "tag" { 429 } else { 200 }),
                server,
            }
        });
        let proxy = rounds::start(&variants, vec![proxy::cluster("levee", limiter.address)]);
        rounds::compare_in_slices(&proxy, &variants, 32, rounds, rounds::KEYLESS);
    }
}
