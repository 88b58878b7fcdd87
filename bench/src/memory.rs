//! Envoy's memory under a spray of addresses.

use serde_json::json;

use crate::judge;
use crate::load::Load;
use crate::machine::resident_bytes;
use crate::proxy::{self, Proxy};
use crate::traffic::Traffic;

/// Four times the default, so that the allocator's own steps of 2 MiB matter less.
const SLOTS: u32 = 1 << 20;

pub fn run() {
    println!("\nEnvoy's memory with {SLOTS} slots, as new addresses arrive");
    let file =
        json!({"table": {"slots": SLOTS}, "policies": [{"limit": 1_000_000, "window": "1h"}]});
    let proxy = Proxy::start(&[proxy::levee("levee", file)], vec![]);
    let load = |clients| Load::connect(proxy.listeners[0], 32, Traffic::even(clients, 0, 200));
    load(1).send(50_000);
    let before = resident_bytes(proxy.envoy.process.id());
    let mut spray = load(1 << 28);
    let mut most: f64 = 0.0;
    for step in 1..=4 {
        spray.send(SLOTS / 2);
        let per_slot = (resident_bytes(proxy.envoy.process.id()) - before) / f64::from(SLOTS);
        println!("  {:>9} addresses: {per_slot:.1} bytes a slot", step * SLOTS / 2);
        most = most.max(per_slot);
    }
    judge("bytes a slot", most, 25.0);
}
