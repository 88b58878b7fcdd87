//! Calls into the host are most of what the module costs, so their number for each kind of request is pinned.

use levee_host_test::Setup;

use super::*;

/// For a worker that is busy, and past the requests that it looks at more closely.
fn calls(file: &str, request: &Request) -> u64 {
    let mut proxy = Setup::new(file).keys(KEYS).start().unwrap();
    for _ in 0..20 {
        proxy.admitted(200, request);
        proxy.advance(millis(20));
    }
    let mut counts: Vec<u64> = (0..9)
        .map(|_| {
            let before = proxy.host_calls();
            proxy.send(request);
            proxy.host_calls() - before
        })
        .collect();
    counts.sort_unstable();
    counts[4]
}

#[test]
fn each_kind_of_request_makes_no_more_calls_than_it_must() {
    const ROOMY: &str = r#""limit": 60000, "window": "1m""#;
    let and = |more: &str| policy(&format!("{ROOMY}, {more}"));
    let routes: String = (0..48).map(|n| format!(r#"}}, {{"route": "/r{n}", {ROOMY}"#)).collect();
    let get = with_key("pro");
    for (what, file, request, expected) in [
        ("the clock, the address, a read and a swap", policy(ROOMY), &get, 4),
        ("the same while it reports", file(r#""central": {},"#, ROOMY), &get, 4),
        ("the clock and the headers, where no route matches", and(r#""route": "/other""#), &get, 2),
        (
            "the headers and a second counter too",
            policy(&format!(r#"{ROOMY}{routes}}}, {{"route": "/", {ROOMY}"#)),
            &get,
            7,
        ),
        ("a read of the block too", and(r#""penalty": "1h""#), &get, 5),
        ("the clock, the address, two log fields and the reply", policy(ONE_A_MINUTE), &get, 5),
        ("the same while it reports", file(r#""central": {},"#, ONE_A_MINUTE), &get, 5),
        (
            "a lease hit: the clock, the headers, and three for the answer",
            two_plans("", 1, 10_000_000, MONTHLY),
            &get,
            5,
        ),
        (
            "a slot, and the clock, a read and a swap to free it",
            policy(r#""algorithm": "concurrency", "limit": 9"#),
            &get,
            7,
        ),
        (
            "the headers, a call alone, its answer and time, the mirror and the resume",
            and(r#""scope": "central", "strict": true"#),
            &get,
            10,
        ),
        (
            "the same, where a quota's mirror is close enough to need no write",
            policy(
                r#""name": "quota", "limit": 1000000, "window": "month", "scope": "central", "strict": true"#,
            ),
            &get,
            9,
        ),
        (
            "a connection: the clock, the address and the block",
            and(r#""penalty": "1h""#),
            &Request::connection(),
            3,
        ),
    ] {
        assert_eq!(calls(&file, request), expected, "{what}");
    }
}
