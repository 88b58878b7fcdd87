//! Input past each stated limit is refused, under a cap on memory and on processor time.

use std::io::Write;
use std::process::Command;

use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::rig::{Folder, Ran};

/// With 256 MiB of data and five seconds. Past either, the process dies of a signal, which fails the test.
fn capped(folder: &Folder, arguments: &str) -> Ran {
    let mut shell = Command::new("sh");
    shell.args([
        "-c",
        r#"ulimit -d 262144 && ulimit -t 5 && exec "$0" "$@""#,
        env!("CARGO_BIN_EXE_levee"),
    ]);
    Ran::of(
        shell.args(arguments.split(' ')).current_dir(folder.path("")).env("LEVEE_TOKEN", "token"),
    )
}

#[test]
fn a_policy_file_past_any_limit() {
    let many = |count: usize, item: &dyn Fn(usize) -> Value| Value::from_iter((0..count).map(item));
    let policy = |field: &str, value: Value| {
        let mut policy = json!({"name": "p", "limit": 1, "window": "1m"});
        policy[field] = value;
        json!({ "policies": [policy] }).to_string()
    };
    let top = |field: &str, value: Value| json!({"policies": [], field: value}).to_string();
    let paths = many(1_001, &|n| format!("/{n}").into());
    let folder = Folder::with(&[]);
    for (file, limit) in [
        (" ".repeat(5 << 20), "4 MiB"),
        ("[".repeat(4 << 20), "nesting"),
        (
            top(
                "policies",
                many(2_001, &|n| json!({"name": format!("p{n}"), "limit": 1, "window": "1m"})),
            ),
            "limit of 2000",
        ),
        (top("policies", many(2_000, &|_| many(300, &|_| 0.into()))), "must be a JSON object"),
        (policy("route", paths.clone()), "limit of 1000"),
        (policy("except_route", paths), "limit of 1000"),
        (policy("hosts", many(1_001, &|n| format!("h{n}").into())), "limit of 1000"),
        (policy("route", "/a".repeat(65).into()), "64 segments"),
        (policy("key", many(9, &|n| format!("header:h{n}").into())), "limit of 8"),
        (policy("limit", (1u64 << 32).into()), "4294967295"),
        (policy("window", "367d".into()), "366d"),
        (policy("name", "n".repeat(65).into()), "1 to 64 letters"),
        (policy("tier", many(1_001, &|n| format!("t{n}").into())), "limit of 1000"),
        (policy("methods", many(1_001, &|_| "GET".into())), "limit of 1000"),
        (
            policy(
                "cost",
                json!({"routes": Value::from_iter((0..1_001).map(|n| (format!("/{n}"), 1)))}),
            ),
            "limit of 1000",
        ),
        (
            top("policies", json!({"name": "p", "algorithm": "concurrency", "limit": 65_536})),
            "65535",
        ),
        (
            top(
                "policies",
                json!({"name": "p", "algorithm": "concurrency", "limit": 1, "ttl": "367d"}),
            ),
            "366d",
        ),
        (
            top(
                "policies",
                json!({"algorithm": "sliding_log", "scope": "central", "limit": 100_001, "window": "1m"}),
            ),
            "100000",
        ),
        (top("policies", json!({"name": "p", "limit": 1, "window": "32d", "burst": 0})), "31d"),
        (top("exempt", many(100_001, &|_| "::1".into())), "100000"),
        (top("client_ip", json!({"trusted_proxies": many(100_001, &|_| "::1".into())})), "100000"),
        (policy("penalty", many(33, &|_| "1m".into())), "limit of 32"),
        (top("deny", many(100_001, &|n| format!("account:{n}").into())), "100000"),
        (top("table", json!({"slots": (1 << 24) + 1})), "16777216"),
        (top("response", json!({"body": "x".repeat(65 << 10)})), "64 KiB"),
    ] {
        folder.write("levee.json", file);
        capped(&folder, "check levee.json").failed(1, limit);
    }
}

#[test]
fn a_keys_file_a_log_and_a_scenario_past_their_limits() {
    let scenario = json!({"config": "levee.json", "steps": [{"send": {"times": 100_000_001}, "expect": {"allowed": 1}}]});
    let folder = Folder::with(&[
        ("levee.json", r#"{"policies": [{"limit": 1, "window": "1m"}]}"#),
        ("long.json", &scenario.to_string()),
    ]);
    std::fs::File::create(folder.path("keys.json")).unwrap().set_len((1 << 30) + 9).unwrap();
    capped(&folder, "serve --config levee.json --keys keys.json --store memory --listen 0")
        .failed(2, "1 GiB");
    let ran = capped(&folder, "test long.json");
    assert!(ran.status == 2 && ran.out.contains("to 100000000"), "{}", ran.out);

    let mut megabyte = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    megabyte.write_all(&[b'a'; 1 << 20]).unwrap();
    folder.write("one-line.gz", megabyte.finish().unwrap().repeat(500));
    capped(&folder, "replay --config levee.json one-line.gz").failed(2, "1 MiB");
}
