//! Counting a WebSocket's messages, beside the tunnel alone.

use levee_test_support::{SocketClient, SocketOrigin};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use serde_json::json;

use crate::edge::GENEROUS;
use crate::judge;
use crate::machine::cpu_time;
use crate::proxy::{self, Proxy};
use crate::rounds::quantile;

const SOCKETS: usize = 16;
/// How often each socket sends in one round.
const TURNS: usize = 25;
/// These let V8 optimise the module.
const WARM_UP_ROUNDS: usize = 20;
const NAMES: [&str; 4] = [
    "bare tunnel",
    "wasm, no policy for messages",
    "wasm, counting messages",
    "native, counting messages",
];

pub fn run(rounds: usize) {
    let origin = SocketOrigin::start();
    let file =
        |unit| json!({"policies": [{"unit": unit, "limit": 1_000 * GENEROUS, "window": "1m"}]});
    let wasm = |unit| proxy::wasm(unit, crate::MODULE, &file(unit));
    let native = proxy::native_as_written("native", &file("websocket_message"));
    let filters = [None, wasm("request"), wasm("websocket_message"), native];
    let proxy = Proxy::start_with(
        &filters,
        vec![proxy::cluster("sockets", origin.address)],
        1,
        |_, listener| {
            let chain = &mut listener["filter_chains"][0];
            let manager = &mut chain["filters"][0]["typed_config"];
            manager["use_remote_address"] = true.into();
            manager["upgrade_configs"] = json!([{"upgrade_type": "websocket"}]);
            manager["route_config"]["virtual_hosts"][0]["routes"][0]["route"]["cluster"] =
                "sockets".into();
        },
    );
    for bytes in [100, 10_000] {
        println!(
            "\nEchoed messages of {bytes} bytes on {SOCKETS} WebSockets, µs of Envoy's CPU for each"
        );
        let costs = measure(&proxy, &vec![7; bytes], rounds);
        let median = |cost: &dyn Fn(&[f64; 4]) -> f64| {
            quantile(&mut costs.iter().map(cost).collect::<Vec<_>>(), 0.5)
        };
        for (index, name) in NAMES.iter().enumerate() {
            let (total, added) =
                (median(&|round| round[index]), median(&|round| round[index] - round[0]));
            println!("  {name:<44}{total:>9.1}{added:>+9.1}");
        }
        for index in [2, 3] {
            let what = format!("{}, against the bare tunnel", NAMES[index]);
            judge(&what, median(&|round| round[index] / round[0]), 1.15);
        }
    }
    let allowed = proxy.envoy.stat("wasmcustom.levee.policy.all-1m.allowed");
    // Two modules have each had two sizes. The last messages may not be in the metric yet.
    let least = (4 * (WARM_UP_ROUNDS + rounds) - WARM_UP_ROUNDS) * SOCKETS * TURNS;
    assert!(allowed > Some(least as u64), "both modules should count messages");
}

/// For each round, what a message costs on each listener.
fn measure(proxy: &Proxy, payload: &[u8], rounds: usize) -> Vec<[f64; 4]> {
    let mut clients = [0, 1, 2, 3]
        .map(|index| [(); SOCKETS].map(|()| SocketClient::open(proxy.listeners[index], "/")));
    let (mut random, mut order) = (rand_pcg::Pcg32::seed_from_u64(1), [0, 1, 2, 3]);
    let mut round = || {
        order.shuffle(&mut random);
        let mut costs = [0.0; 4];
        for index in order {
            let before = cpu_time(proxy.envoy.process.id());
            for _ in 0..TURNS {
                clients[index].iter_mut().for_each(|client| client.send(1, payload));
                clients[index].iter_mut().for_each(|client| _ = client.receive());
            }
            costs[index] = (cpu_time(proxy.envoy.process.id()) - before) / (SOCKETS * TURNS) as f64;
        }
        costs
    };
    std::iter::repeat_with(&mut round)
        .take(WARM_UP_ROUNDS + rounds)
        .collect::<Vec<_>>()
        .split_off(WARM_UP_ROUNDS)
}
