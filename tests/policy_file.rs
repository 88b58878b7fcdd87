//! What the parser accepts, and what it says about the rest.

use levee::config::MAX_FILE_BYTES;
use levee::{Algorithm, Config, Policy};

fn file(policy: &str) -> String {
    format!(r#"{{"policies": [{{{policy}}}]}}"#)
}

fn policy(fields: &str) -> Policy {
    Config::parse(file(fields).as_bytes())
        .unwrap_or_else(|faults| panic!("{fields}: {faults}"))
        .policies
        .remove(0)
}

#[track_caller]
fn assert_one_fault(file: impl AsRef<[u8]>, expected: &str) {
    let shown = String::from_utf8_lossy(&file.as_ref()[..file.as_ref().len().min(200)]);
    let faults = Config::parse(file.as_ref()).err().unwrap_or_else(|| panic!("accepted: {shown}"));
    assert!(
        faults.count() == 1 && faults.to_string().contains(expected),
        "{shown}\ngave: {faults}"
    );
}

#[test]
fn every_fault_is_reported_at_once_with_its_line_and_the_nearest_name() {
    let faults = Config::parse(
        br#"{
  "exmpt": [],
  "policies": [
    { "limt": 5, "window": "1m" },
    { "limit": -1, "window": "1 fortnight",
      "algorithm": "token_buckit", "key": "heder:x" }
  ],
  "deny": ["10.0.0.300"]
}"#,
    )
    .unwrap_err();
    let expected = [
        (2, r#"unknown field "exmpt" in the file; did you mean "exempt"?"#),
        (4, r#"did you mean "limit"?"#),
        (5, "limit must be a whole number from 0 to 1000000000000000"),
        (5, r#"window "1 fortnight" is not a length of time"#),
        (6, r#"did you mean "token_bucket"?"#),
        (6, r#"did you mean "header:NAME"?"#),
        (8, r#"deny "10.0.0.300" is not an address"#),
    ];
    assert_eq!(faults.count(), expected.len(), "{faults}");
    for (fault, (line, cause)) in faults.listed.iter().zip(expected) {
        assert!(fault.line == line && fault.message.contains(cause), "{fault}");
    }
}

#[test]
fn windows_are_read_as_people_write_them() {
    let window = |text: &str| {
        policy(&format!(r#""name": "a", "limit": 1, "window": "{text}""#))
            .rule()
            .unwrap()
            .window
            .to_string()
    };
    for (expected, spellings) in [
        (
            "1m",
            &["1m", "1M", "1 min", "60s", " 60 S ", "1 Minute", "minute", "60000ms", "60 secs"][..],
        ),
        ("90s", &["1m30s", "1.5m", "1 min 30 sec"]),
        ("500ms", &["500ms", "0.5s", "500 MS"]),
        ("1d", &["24h", "1 day", "daily"]),
        ("month", &["month", "Month", "1mo", "1 month", "monthly"]),
    ] {
        spellings.iter().for_each(|text| assert_eq!(window(text), expected, "{text}"));
    }
}

#[test]
fn a_capital_m_is_minutes_and_says_so() {
    let notes = |window: &str| {
        Config::parse(file(&format!(r#""limit": 1, "window": "{window}""#)).as_bytes())
            .unwrap()
            .notes
    };
    assert!(
        notes("1M")[0].message.contains(r#"read as minutes; for a calendar month write "month""#)
    );
    assert_eq!(notes("1m"), []);
}

#[test]
fn a_token_budget_by_plan_says_that_bearer_tokens_are_not_read_by_default() {
    let notes = |top_level: &str| {
        let policy = r#"{"tier": "pro", "limit": 9, "window": "1m", "cost": {"llm": "tokens"}}"#;
        let file = format!(r#"{{{top_level} "policies": [{policy}]}}"#);
        Config::parse(file.as_bytes()).unwrap().notes
    };
    assert!(notes("")[0].message.contains("OpenAI's SDKs send a bearer token"));
    assert_eq!(notes(r#""api_key": "bearer","#), []);
}

#[test]
fn a_bom_crlf_letter_case_and_floats_read_like_a_clean_file() {
    let clean = policy(
        r#""route": "/a", "algorithm": "token_bucket", "limit": 4000000000, "window": "1m", "key": ["ip", "header:x-a"]"#,
    );
    let saved = "\u{feff}\r\n{\"policies\": [{\"route\": \"/A\", \"algorithm\": \"Token-Bucket\",\r\n\r\n\
                 \"limit\": 4e9, \"window\": \"60s\", \"key\": [\"Header: X-A\", \"IP\"]}]}\r\n";
    let saved = &Config::parse(saved.as_bytes()).unwrap().policies[0];
    assert_eq!((saved.identity, saved.rule()), (clean.identity, clean.rule()));
}

#[test]
fn the_algorithm_follows_from_burst_and_window() {
    let algorithm = |fields: &str| {
        policy(&format!(r#""name": "a", "limit": 1, {fields}"#)).rule().unwrap().algorithm
    };
    assert_eq!(algorithm(r#""window": "23h""#), Algorithm::SlidingCounter);
    assert_eq!(algorithm(r#""window": "1d""#), Algorithm::FixedWindow);
    assert_eq!(algorithm(r#""window": "1d", "burst": 0"#), Algorithm::TokenBucket);
}

#[test]
fn a_derived_name_comes_from_routes_and_window_only() {
    assert_eq!(policy(r#""limit": 1, "window": "60s""#).name, "all-1m");
    assert_eq!(
        policy(r#""limit": 9, "window": "1s", "route": ["/b/{id}", "/a/*"]"#).name,
        "a_any-b_id-1s"
    );
    let long =
        policy(&format!(r#""limit": 1, "window": "86399999ms", "route": "/{}""#, "é-x".repeat(90)));
    assert!(long.name.len() <= 64, "{}", long.name);
}

#[test]
fn a_policy_that_cannot_work_says_why() {
    for (fields, cause) in [
        (r#""burst": 1, "algorithm": "fixed_window""#, r#"have a burst"#),
        (r#""burst": 4294967295"#, "together can be at most 4294967295"),
        (r#""cost": 6"#, "could never pass"),
        (r#""cost": 0"#, "is 0 for every request"),
        (r#""route": "/a/*", "cost": {"routes": {"/b": 2}}"#, "outside the policy's routes"),
        (r#""route": "/a", "except_route": "/b""#, "outside the policy's routes"),
        (r#""route": "/a/b.css", "except_route": "*.css""#, "covers all of the route"),
        (r#""except_route": "/*""#, "covers every path"),
        (r#""except_route": "/a/*", "cost": {"routes": {"/a/b": 2}}"#, "covers it"),
        (r#""route": "/a", "cost": {"routes": {"/a": 0}}"#, "is 0 for every request"),
        (r#""key": "header::user""#, "does not name an HTTP header"),
        (r#""algorithm": "slidng""#, "did you mean"),
        (r#""algorithm": "sliding_log""#, r#"needs "scope": "central""#),
        (r#""on_failure": "closed""#, r#""scope" is not "central""#),
        (r#""tier": "free", "scope": "proxy", "strict": true"#, r#""scope" is not "central""#),
        (r#""tier": ["*", "free"]"#, "every caller"),
        (r#""route": "login""#, r#"must start with "/""#),
        (r#""route": "/a?b=1""#, "cannot hold a query"),
        (r#""route": "/a/*/b""#, r#"write "{id}""#),
        (r#""route": "/a/:id""#, r#"write "{id}""#),
        (r#""route": "/api*""#, r#"only as a final "/*""#),
        (r#""route": []"#, "empty list"),
        (r#""methods": "PSOT""#, r#"did you mean "post"?"#),
        (r#""methods": "GET,POST""#, "not one HTTP method"),
        (r#""hosts": "https://example.com""#, "no scheme or path"),
        (r#""key": "global", "ipv6_prefix": 48"#, "uses no address"),
        (r#""key": ["global", "ip"]"#, "one counter for everybody"),
        (r#""key": "header""#, "needs a name"),
        (r#""ipv4_prefix": 33"#, "from 0 to 32"),
        (r#""enforce_percent": 101"#, "from 0 to 100"),
        (r#""advertise": "true""#, "without quotes"),
        (r#""name": "a\nb""#, r#""a\nb" must be 1 to 64 letters"#),
        (r#""limit": 5"#, "written twice"),
        (r#""penalty": "1m", "key": "global""#, "would block everybody"),
        (r#""penalty": []"#, "empty list"),
        (r#""key": "path:id""#, r#"needs a "route" with the segment "{id}""#),
        (r#""key": "path:id", "route": ["/a/{id}", "/b/{name}"]"#, r#"in the route "/b/{name}""#),
        (r#""key": "path:id", "route": "/a/{id}/{id}""#, "exactly once"),
        (r#""when": {"path:id": "a"}, "route": "/a""#, r#"exactly once in the route "/a""#),
        (r#""unless": {"path": "health"}"#, r#"must start with "/""#),
        (r#""when": {"path": "/a?b"}"#, "cannot hold a query"),
        (r#""key": "path:""#, "needs a name"),
        (r#""ignore_case": true"#, "no part of the key is text"),
        (r#""ignore_case": true, "tier": "a", "key": "api_key""#, "no part of the key is text"),
        (r#""ttl": "1m""#, r#"only the algorithm "concurrency""#),
        (r#""algorithm": "concurrency""#, r#"has a "ttl""#),
        (r#""count": {"status": 99}"#, "from 100 to 599"),
        (r#""count": {"status": "6xx"}"#, r#"a class from "1xx" to "5xx""#),
        (r#""count": {"reserve": false}"#, r#""status""#),
        (r#""count": {"grpc_status": 17}"#, "from 0 to 16"),
        (r#""count": {"grpc_status": "UNAUTHENTICATD"}"#, r#"did you mean "UNAUTHENTICATED""#),
        (
            r#""count": {"status": 401}, "cost": {"response_header": "x"}"#,
            "both say what an answer costs",
        ),
        (r#""algorithm": "leaky_bucket", "count": {"status": 401}"#, "cannot work on a queue"),
        (r#""algorithm": "leaky_bucket", "action": "tag""#, "would pass those that wait"),
        (
            r#""algorithm": "leaky_bucket", "cost": {"response_header": "x"}"#,
            "needs the cost before",
        ),
        (r#""algorithm": "leaky_bucket", "burst": 301"#, "for at most 1h"),
    ] {
        assert_one_fault(file(&format!(r#""limit": 5, "window": "1m", {fields}"#)), cause);
    }
    for (fields, cause) in [
        (r#""limit": 5"#, r#"needs the field "window""#),
        (r#""limit": "5", "window": "1m""#, "without quotes"),
        (r#""limit": 1.5, "window": "1m""#, "whole number"),
        (r#""limit": 4294967296, "window": "1m""#, r#""fixed_window" takes up to"#),
        (r#""limit": 1000000000000001, "window": "1m""#, "from 0 to 1000000000000000"),
        (r#""limit": 5, "window": 60"#, "seconds or milliseconds"),
        (r#""limit": 5, "window": "60""#, "seconds or milliseconds"),
        (r#""limit": 5, "window": "0s""#, "from 1ms to 366d"),
        (r#""limit": 5, "window": "367d", "name": "a""#, "from 1ms to 366d"),
        (r#""limit": 5, "window": "1d""#, r#"needs a "name""#),
        (r#""limit": 5, "window": "32d", "name": "a", "burst": 0"#, "at most 31d"),
        (r#""limit": 5, "window": "month", "name": "a", "burst": 0"#, "only with \"fixed_window\""),
        (r#""limit": 65536, "algorithm": "concurrency""#, "at most 65535"),
        (r#""limit": 1, "algorithm": "concurrency", "ttl": "900ms""#, "at least 1s"),
        (
            r#""limit": 1, "algorithm": "concurrency", "count": {"status": 401}"#,
            "whatever the answer is",
        ),
        (r#""limit": "unlimited", "penalty": "1m""#, "can never take effect"),
        (r#""limit": 0, "window": "1m", "burst": 1"#, "refuses all"),
        (r#""limit": "unlimited", "burst": 1"#, "can never take effect"),
    ] {
        assert_one_fault(file(fields), cause);
    }
}

#[test]
fn a_top_level_field_that_cannot_work_says_why() {
    for (fields, cause) in [
        (
            r#""deny": ["10.1.2.3/16"]"#,
            r#"the network "10.1.0.0/16" or the one address "10.1.2.3""#,
        ),
        (r#""deny": ["10.0.0.0/8"], "exempt": ["10.1.0.0/16"]"#, r#""deny" covers it"#),
        (r#""client_ip": {"header": "x-real-ip"}"#, r#"no "trusted_proxies""#),
        (
            r#""client_ip": {"trust_proxy_address": true, "trusted_proxies": ["::1"]}"#,
            "can never take effect",
        ),
        (r#""api_key": "bearer""#, "can never take effect"),
        (r#""response": {"headers": ["draft11"]}"#, r#"did you mean "draft-11"?"#),
        (r#""response": {"body": "wait {retry}"}"#, r#"did you mean "retry_after"?"#),
        (r#""response": {"content_type": "text/html\r\nx: y"}"#, "not a media type"),
        (r#""response": {"max_retry_after": 60}"#, "needs a unit"),
        (r#""response": {"max_retry_after": "500ms"}"#, "at least 1s"),
        (r#""table": {"slots": 16777217}"#, "from 1 to 16777216"),
        (r#""mode": "shadows""#, r#"did you mean "shadow"?"#),
        (r#""connections": {}"#, r#"needs "limit" and "window", or "concurrent""#),
        (r#""connections": {"limit": 5}"#, r#"needs the field "window""#),
        (
            r#""connections": {"concurrent": 5}, "client_ip": {"trust_proxy_address": true}"#,
            "may then be a load balancer",
        ),
    ] {
        assert_one_fault(format!(r#"{{"policies": [], {fields}}}"#), cause);
    }
}

#[test]
fn names_may_not_collide() {
    let twice = r#"{"policies": [{"limit": 1, "window": "1m"}, {"limit": 2, "window": "60s"}]}"#;
    assert_one_fault(twice, r#""all-1m" is taken"#);
}

#[test]
fn plans_that_cannot_work_say_why() {
    let plans = |tiers: [&str; 2], fields: &str| {
        let policies = tiers.map(|tier| {
            format!(r#"{{"name": "quota", "tier": "{tier}", "limit": 1, "window": "1d"}}"#)
        });
        format!(
            r#"{{{fields} "policies": [{}, {{"name": "flood", "limit": 1, "window": "1s"}}]}}"#,
            policies.join(",")
        )
    };
    assert!(Config::parse(plans(["free", "pro"], "").as_bytes()).is_ok());
    assert_one_fault(plans(["basic", "pro"], ""), r#"needs "anonymous_tier""#);
    assert_one_fault(plans(["pro", "PRO"], ""), "taken by an earlier policy for the same callers");
    assert_one_fault(plans(["pro", "*"], ""), "taken by an earlier policy for the same callers");
    for (fields, cause) in [
        (r#""anonymous_tier": "fre","#, r#"did you mean "free"?"#),
        (r#""overrides": {"acme": {"qouta": 5}},"#, r#"did you mean "quota"?"#),
        (r#""overrides": {"acme": {"flood": 5}},"#, "not keyed by account"),
        (r#""identity": {"account": "header:x-user"},"#, "must be a claim"),
        (r#""identity": {"account": "claim:sub"}, "api_key": "bearer","#, "no key is looked up"),
        (r#""central": {"timeout": "1m"},"#, "from 1ms to 10s"),
        (r#""deny": ["account:"],"#, "names no account"),
    ] {
        assert_one_fault(plans(["free", "pro"], fields), cause);
    }
    assert_one_fault(r#"{"policies": [], "central": {"protocol": "rls"}}"#, "no policy is central");
    assert_one_fault(
        r#"{"policies": [], "usage_path": "/usage"}"#,
        "no central policy counts by account",
    );
}

#[test]
fn a_file_s_digest_ignores_spacing_order_and_the_spelling_of_numbers() {
    let digest = |fields: &str| Config::parse(file(fields).as_bytes()).unwrap().digest;
    assert_eq!(
        digest(r#""limit": 20, "window": "1m""#),
        digest("\"window\":\"1m\",\r\n\"limit\":2e1")
    );
    assert_ne!(digest(r#""limit": 20, "window": "1m""#), digest(r#""limit": 21, "window": "1m""#));
}

#[test]
fn shadow_can_always_be_turned_on() {
    let policy = r#"{"limit": 1, "window": "1m", "advertise": true, "enforce_percent": 5, "mode": "shadow"}"#;
    assert!(
        Config::parse(format!(r#"{{"mode": "shadow", "policies": [{policy}]}}"#).as_bytes())
            .is_ok()
    );
}

#[test]
fn what_is_not_a_policy_file_is_named_as_such() {
    assert_one_fault("", "empty");
    assert_one_fault("[]", "must be a JSON object");
    assert_one_fault("{}", r#"needs the field "policies""#);
    assert_one_fault("{\n\"policies\": [] /* open\n}", "line 2: not valid JSON");
    assert_one_fault(b"\xff\xfe{\0}\0", "save the file as UTF-8");
    assert_one_fault("[".repeat(100_000), "nesting depth");
    assert_one_fault(" ".repeat(MAX_FILE_BYTES + 1), "limit of 4 MiB");
    assert_one_fault(format!(r#"{{"policies": [{}{{}}]}}"#, "{},".repeat(2_000)), "limit of 2000");
}

#[test]
fn no_request_may_wait_in_two_queues() {
    let queues = |first: &str, second: &str| {
        let queue = r#""algorithm": "leaky_bucket", "limit": 1, "window": "1s""#;
        format!(
            r#"{{"policies": [{{"name": "a", {queue}{first}}}, {{"name": "b", {queue}{second}}}]}}"#
        )
    };
    assert_one_fault(queues("", r#", "route": "/b""#), r#"also wait in "a""#);
    assert_one_fault(queues(r#", "hosts": "*.x.test""#, r#", "hosts": "a.x.test""#), "even pace");
    for (first, second) in [
        (r#", "route": "/a""#, r#", "route": "/b""#),
        (r#", "except_route": "/b/*""#, r#", "route": "/b""#),
        (r#", "tier": "free""#, r#", "tier": "pro""#),
        (r#", "hosts": "a.test""#, r#", "hosts": "b.test""#),
        (r#", "methods": "GET""#, r#", "methods": "PUT""#),
    ] {
        assert!(Config::parse(queues(first, second).as_bytes()).is_ok(), "{first}");
    }
}

#[test]
fn what_rls_cannot_honour_is_named() {
    let rls = |top_level: &str, fields: &str| {
        format!(
            r#"{{"central": {{"protocol": "rls"}}, {top_level} "policies": [{{"name": "p", "scope": "central", "limit": 5, {fields}}}]}}"#
        )
    };
    let identity = r#""identity": {"account": "claim:sub"},"#;
    for (top_level, fields, field) in [
        ("", r#""window": "1m", "tier": "*""#, "tier"),
        ("", r#""window": "1m", "key": "account""#, "key"),
        ("", r#""window": "1m", "penalty": "1m""#, "penalty"),
        ("", r#""window": "1m", "count": {"status": 401}"#, "count"),
        ("", r#""window": "1m", "cost": {"response_header": "x"}"#, "cost"),
        ("", r#""algorithm": "concurrency""#, "algorithm"),
        (r#""deny": "account:a","#, r#""window": "1m""#, "deny"),
        (
            &format!(r#"{identity} "overrides": {{"a": {{"p": 1}}}},"#),
            r#""window": "1m", "tier": "*""#,
            "overrides",
        ),
    ] {
        assert_one_fault(rls(top_level, fields), &format!("{field} cannot be honoured"));
    }
    let accepted =
        Config::parse(rls(identity, r#""window": "1m", "tier": "*", "burst": 1"#).as_bytes())
            .unwrap();
    assert!(accepted.notes[0].message.starts_with("burst holds only while the server is away"));
}

#[test]
fn with_tokens_a_plan_cannot_be_counted_by_api_keys_that_nobody_checks() {
    let with_tokens = |fields: &str| {
        format!(
            r#"{{"identity": {{"account": "claim:sub"}}, "policies": [
                {{"name": "plan", "tier": "*", "limit": 5, "window": "1m"}},
                {{"name": "other", "limit": 5, "window": "1m", {fields}}}]}}"#
        )
    };
    for fields in [
        r#""tier": "free", "key": "api_key""#,
        r#""tier": "*", "key": ["api_key", "ip"], "scope": "proxy""#,
        r#""key": ["account", "api_key"]"#,
    ] {
        assert_one_fault(with_tokens(fields), r#"in place of "api_key", write "account""#);
    }
    for fields in [r#""key": "api_key""#, r#""tier": "free", "key": "claim:client_id""#] {
        assert!(Config::parse(with_tokens(fields).as_bytes()).is_ok(), "{fields}");
    }
}

#[test]
fn only_a_near_miss_gets_a_suggestion() {
    let with_key =
        |key: &str| format!(r#"{{"policies": [{{"limit": 1, "window": "1s", "key": "{key}"}}]}}"#);
    for far in ["form:name", "recipient", "user"] {
        assert_one_fault(with_key(far), "expected one of");
    }
    assert_one_fault(with_key("qeury:user"), r#"did you mean "query:NAME"?"#);
}

#[test]
fn one_overlap_is_found_among_two_thousand_queues() {
    for (field, each, overlapping) in [
        ("route", "/t/{id}/N/*", "/t/x/7/y.*"),
        ("route", "/N.*", "/7.json"),
        ("route", "/N/a.css", "/7/*.css"),
        ("hosts", "*.N.example", "a.b.c.d.e.7.example"),
        ("hosts", "a.N.example", "*.7.example"),
    ] {
        let queue = |name: &str, value: &str| {
            format!(
                r#"{{"name": "q{name}", "{field}": "{value}", "algorithm": "leaky_bucket", "limit": 1, "window": "1s"}}"#
            )
        };
        let numbers = (1..2_000).map(|number: u32| number.to_string());
        let mut queues: Vec<_> = numbers.map(|n| queue(&n, &each.replace('N', &n))).collect();
        queues.push(queue("last", overlapping));
        assert_one_fault(format!(r#"{{"policies": [{}]}}"#, queues.join(",")), r#"wait in "q7""#);
    }
}

#[test]
fn comments_and_trailing_commas_leave_the_digest_alone() {
    let plain = r#"{"policies": [{"route": "/a/*", "limit": 1, "window": "1m"}]}"#;
    let commented = "// é\n{\"policies\": [{\"route\": \"/a/*\", /* , */ \"limit\": 1, \"window\": \"1m\", // */\n},],}";
    let blanked = levee::config::json::to_plain(commented);
    let digest = |file: &[u8]| Config::parse(file).unwrap().digest;
    assert_eq!([digest(commented.as_bytes()), digest(&blanked)], [digest(plain.as_bytes()); 2]);
    assert_eq!(blanked.len(), commented.len());
}

#[test]
fn a_bad_condition_or_denial_gets_one_fault_that_names_the_cause() {
    let long = "s3cret".repeat(200);
    let stars: Vec<String> = (0..2_001).map(|n| format!("\"{n}*\"")).collect();
    for (fields, expected) in [
        (r#""when": {}"#, "when is empty"),
        (r#""unless": "ip""#, "unless must be a JSON object"),
        (r#""when": {"heder:x": "a"}"#, r#"did you mean "header:NAME"?"#),
        (r#""when": {"global": true}"#, "cannot be a condition"),
        (r#""when": {"ip": "10.*"}"#, "is not an address or a network"),
        (r#""when": {"ip": []}"#, "is an empty list"),
        (r#""when": {"query:page": 1}"#, "must be text in quotes"),
        (r#""when": {"account": "trial-*"}"#, "whole name"),
        (&format!(r#""when": {{"api_key": "{long}"}}"#), r#""api_key" is longer than the limit"#),
        (&format!(r#""when": {{"query:q": [{}]}}"#, stars.join(",")), "the limit is 2000"),
        (r#""until": "2030-01-09""#, "is not a date and time with a zone"),
        (r#""limit": 5"#, r#"limit can never take effect, because the action "deny""#),
        (r#""response": {"body": "{retry_after}"}"#, "unknown placeholder"),
        (r#""response": {}"#, r#"needs the field "body""#),
    ] {
        assert_one_fault(file(&format!(r#""action": "deny", {fields}"#)), expected);
    }
}

#[test]
fn a_condition_that_the_host_or_the_protocol_cannot_serve_is_named() {
    for (lacks, condition) in [
        ("headers", r#""unless": {"cookie:a": true}"#),
        ("claims", r#""unless": {"claim:sub": true}"#),
        ("certificates", r#""unless": {"client_cert": true}"#),
        ("calls", r#""unless": {"account": true}"#),
    ] {
        let file = file(&format!(r#""action": "deny", {condition}"#));
        let faults = Config::parse_for_host(file.as_bytes(), lacks).unwrap_err().to_string();
        assert!(faults.contains("unless can never take effect, because this host"), "{faults}");
    }
    assert_one_fault(
        r#"{"central": {"protocol": "rls"}, "policies": [{"action": "deny", "when": {"account": "a"}}]}"#,
        r#"when cannot be honoured with the protocol "rls""#,
    );
}

#[test]
fn a_part_that_is_given_twice_as_a_pair_may_have_either_value() {
    use levee::config::Condition;
    let pairs = [("header:A", "x"), ("ip", "10.0.0.0/8"), ("header:a", "y*")];
    let condition = Condition::of_pairs(&pairs).unwrap();
    let written: Vec<_> = condition.entries().iter().map(|entry| entry.written.join(" ")).collect();
    assert_eq!(written, ["10.0.0.0/8", "x y*"]);
    assert!(Condition::of_pairs(&[("agent", "x")]).unwrap_err().contains(r#""agent" is unknown"#));
}

#[test]
fn until_is_read_as_the_calendar_library_reads_it() {
    let fields = |time: &str| format!(r#""action": "deny", "until": "{time}""#);
    for time in [
        "2030-01-09T00:00:00Z",
        "2028-02-29t23:59:59.5z",
        "2030-12-31 23:00:00.123456789-09:30",
        "9999-01-01T00:00:00+14:00",
    ] {
        let expected = time.parse::<jiff::Timestamp>().unwrap().as_millisecond() as u64;
        assert_eq!(policy(&fields(time)).until, Some(levee::Timestamp(expected)), "{time}");
    }
    for time in [
        "2030-01-09T00:00:00",
        "2030-02-29T00:00:00Z",
        "2030-01-09T24:00:00Z",
        "2030-01-09T00:00:00.Z",
        "2030-1-9T00:00:00Z",
        "2030-01-09T00:00:00Z+01:00",
        "2030-01-09T00:00:00+1",
    ] {
        assert_one_fault(file(&fields(time)), "is not a date and time with a zone");
    }
}

#[test]
fn faults_in_limits_of_money_are_stated_in_the_currency() {
    let plan = |tier: &str, fields: &str| {
        format!(r#"{{"name": "p", "tier": "{tier}", "window": "1m", {fields}}}"#)
    };
    let priced = |top_level: &str, fields: &str, other: &str| {
        let own = plan("free", &format!(r#""cost": {{"llm": "money"}}, {fields}"#));
        let other =
            if other.is_empty() { String::new() } else { format!(", {}", plan("pro", other)) };
        format!(
            r#"{{{top_level} "prices": {{"*": {{"input": 1, "output": 2}}}}, "policies": [{own}{other}]}}"#
        )
    };
    let narrow =
        r#"4294.967295 with "token_bucket"; "algorithm": "fixed_window" takes up to 1000000000.00"#;
    for (fields, cause) in [
        (r#""limit": 1000000000.01"#, "limit can be at most 1000000000.00"),
        (r#""limit": 1e300"#, "limit can be at most 1000000000.00"),
        (r#""limit": -0.5"#, "not negative"),
        (r#""limit": 4000, "burst": 295"#, narrow),
        (r#""limit": 1, "algorithm": "sliding_log""#, "at most 0.10"),
    ] {
        assert_one_fault(priced("", fields, ""), cause);
    }
    let overrides = r#""overrides": {"acme": {"p": 5000}},"#;
    assert_one_fault(priced(overrides, r#""limit": 1, "burst": 0"#, ""), narrow);
    for (other, unit) in [
        (r#""limit": 5"#, "requests"),
        (r#""limit": "unlimited""#, "requests"),
        (r#""limit": 5, "cost": {"llm": "tokens"}"#, "tokens"),
    ] {
        let cause = format!(r#"counts {unit}, and an earlier one named "p" counts money"#);
        assert_one_fault(priced("", r#""limit": 1"#, other), &cause);
    }
}

#[test]
fn overage_is_rejected_with_the_reason_where_it_has_no_meaning() {
    let quota = r#""window": "1h", "overage": 5"#;
    let rule = policy(&format!(r#"{quota}, "tier": "pro", "limit": 9"#)).rule().unwrap();
    assert_eq!((rule.algorithm, rule.overage), (Algorithm::FixedWindow, 5));
    for (fields, reason) in [
        (r#""limit": 9"#, "only accounts get it"),
        (r#""limit": 9, "tier": "pro", "key": "ip""#, "only accounts get it"),
        (r#""limit": 9, "tier": "pro", "burst": 2"#, "only with \"fixed_window\""),
        (r#""limit": 9, "tier": "pro", "action": "tag""#, "admits all that is past the limit"),
        (r#""limit": 9, "tier": "pro", "unit": "websocket_message""#, "no header to mark"),
        (r#""limit": "unlimited", "tier": "pro""#, "the limit is \"unlimited\""),
    ] {
        let faults = Config::parse(file(&format!("{quota}, {fields}")).as_bytes()).unwrap_err();
        assert!(faults.to_string().contains(reason), "{fields}: {faults}");
    }
    let money = r#"{"prices": {"m": {"input": 1, "output": 1}}, "policies": [
        {"name": "p", "tier": "pro", "limit": 10, "window": "month", "cost": {"llm": "money"}, "overage": 2.5}]}"#;
    let config = Config::parse(money.as_bytes()).unwrap();
    assert_eq!(config.policies[0].rule().unwrap().overage, 2_500_000);
}
