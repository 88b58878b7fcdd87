use levee_host_test::Setup;

use super::*;

#[test]
#[should_panic(expected = "the module trapped")]
fn a_trap_fails_the_test() {
    let module = r#"(module (memory (export "memory") 1)
        (func (export "malloc") (param i32) (result i32) i32.const 8)
        (func (export "proxy_on_request_headers") (param i32 i32 i32) (result i32) unreachable))"#;
    let mut proxy =
        Setup::new(policy(ONE_A_MINUTE)).module(&wat::parse_str(module).unwrap()).start().unwrap();
    proxy.send(Request::get("/"));
}

#[test]
fn the_same_seed_gives_the_same_run() {
    let run = |seed| {
        let text =
            file(r#""table": {"slots": 62},"#, r#""limit": 2, "window": "1m", "advertise": true"#);
        let mut proxy = Setup::new(text).workers(4).seed(seed).swap_conflicts(0.5).start().unwrap();
        (proxy.race((0..600).map(|number| stranger(number / 2 % 100))), proxy.host_calls())
    };
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[test]
fn a_race_makes_real_conflicts() {
    let calls = |together: usize| {
        let mut proxy =
            Setup::new(policy(r#""limit": 99, "window": "1m""#)).workers(8).start().unwrap();
        for first in (0..8).step_by(together) {
            let requests =
                (first..first + together).map(|worker| Request::get("/").on_worker(worker));
            match together {
                1 => drop(statuses(&mut proxy, requests)),
                _ => drop(proxy.race(requests)),
            }
        }
        proxy.host_calls()
    };
    assert!(calls(8) > calls(1));
}
