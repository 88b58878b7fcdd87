//! Logs as servers write them. The lines follow each maker's documented layout.

use std::io::Write;

use serde_json::{Value, json};

use crate::replay::lines;
use crate::rig::Folder;

/// Refuses just the request that every sample is of, and so shows how each field was read.
fn probe(host: bool) -> String {
    let mut policy = json!({"name": "p", "route": "/login", "methods": "POST", "key": ["ip", "query:next"], "limit": 0, "window": "1m"});
    if host {
        policy["hosts"] = "shop.example".into();
    }
    json!({ "policies": [policy] }).to_string()
}

/// The refusals of the policy `p`.
fn refusals(policy: &str, log: &str, options: &str) -> Value {
    let folder = Folder::with(&[("levee.json", policy), ("log", log)]);
    let summary = lines(
        &folder.levee(&format!("replay --config levee.json --json {options} log")).succeeded(),
    )
    .remove(0);
    assert_eq!(summary["skipped"], 0, "{log}");
    summary["policies"]["p"]["refused"].clone()
}

#[test]
fn each_format_is_recognised_and_gives_the_same_request() {
    let alb_tail = r#"ECDHE-RSA-AES128-GCM-SHA256 TLSv1.2 arn:tg "Root=1-a" "shop.example" "arn:cert" 0 2027-01-01T12:00:00.100000Z "forward" "-" "-""#;
    let cloudfront = "2027-01-01\t12:00:02\tLHR\t9\t203.0.113.7\tPOST\td1.cloudfront.net\t/%256cogin\t401\t-\tcurl%208\tnext=a\t-\tMiss\tid\tshop.example\thttps\t9\t1.500\t-";
    let samples = [
        (false, "", r#"203.0.113.7 - - [01/Jan/2027:12:00:00 +0000] "POST /login?next=a HTTP/1.0" 401 -"#.to_owned()),
        (false, "", r#"203.0.113.7 - ann lee [01/Jan/2027:06:30:00 -0530] "POST /login?next=a HTTP/1.1" 401 9 "-" "say \"hi\" \\" "-" 0.003 x=y"#.into()),
        (false, "", r#"203.0.113.7 - - [01/JAN/2027:13:00:00 +0100] "POST /login?next=a HTTP/1.1" 401 9 "-" "a quote that never ends"#.into()),
        (true, "", r#"shop.example:443 203.0.113.7 - - [01/Jan/2027:12:00:00 +0000] "POST /login?next=a HTTP/2.0" 401 9 "-" "curl""#.into()),
        (true, "", r#"[2027-01-01T12:00:00.310Z] "POST /login?next=a HTTP/2" 401 - 154 0 226 100 "9.9.9.9,203.0.113.7" "curl" "id" "shop.example" "10.0.2.1:80""#.into()),
        (true, "", r#"[2027-01-01T12:00:00.310Z] "POST /login?next=a HTTP/1.1" 401 - via_upstream - "-" 0 9 4 4 "-" "curl" "id" "shop.example" "10.0.2.1:80" inbound|80|| 127.0.0.6:1 10.0.2.1:80 203.0.113.7:4000 - default"#.into()),
        (true, "", json!({"start_time": "2027-01-01T12:00:00.310Z", "downstream_remote_address": "203.0.113.7:4000", "x_forwarded_for": null, "method": "POST", "authority": "shop.example", "path": "/login?next=a", "response_code": 401, "duration": 4}).to_string()),
        (true, "", json!({"start_time": "2027-01-01T12:00:00.310Z", "downstream_remote_address": "203.0.113.7:4000", "x-forwarded-for": "203.0.113.7", "method": "POST", ":authority": "shop.example", "x-envoy-origin-path": "/login?next=a", "response_code": "401", "duration": "-"}).to_string()),
        (true, "", json!({"ts": 1798804802.25, "duration": 2.0, "status": 401, "request": {"remote_ip": "203.0.113.7", "method": "POST", "host": "shop.example", "uri": "/login?next=a", "headers": {"Cookie": ["REDACTED"]}}, "resp_headers": {"Server": ["Caddy"]}}).to_string()),
        (true, "", json!({"ts": "2027-01-01T12:01:32.5Z", "duration": "1m32.05s", "request": {"remote_ip": "203.0.113.7", "method": "POST", "host": "shop.example", "uri": "/login?next=a"}}).to_string()),
        (true, "", json!({"ts": 1798804800.5, "duration": 929675, "request": {"remote_ip": "203.0.113.7", "method": "POST", "host": "shop.example", "uri": "/login?next=a"}}).to_string()),
        (true, "", format!(r#"https 2027-01-01T12:00:05.000000Z app/lb/1 203.0.113.7:2817 10.0.0.1:80 0.0 4.9 0.0 401 401 34 366 "POST https://shop.example:443/login?next=a HTTP/1.1" "curl" {alb_tail}"#)),
        (true, "", cloudfront.into()),
        (true, "", "#Version: 1.0\n#Fields: c-ip date time cs-method x-host-header cs-uri-stem cs-uri-query\n203.0.113.7\t2027-01-01\t12:00:00\tPOST\tshop.example\t/login\tnext=a".into()),
        (true, "", json!({"EdgeStartTimestamp": 1798804800123456789u64, "ClientIP": "203.0.113.7", "ClientRequestMethod": "POST", "ClientRequestHost": "shop.example", "ClientRequestURI": "/login?next=a", "EdgeResponseStatus": 401}).to_string()),
        (true, "", json!({"time": "2027-01-01T12:00:00Z", "ip": "203.0.113.7", "method": "POST", "path": "http://shop.example/login?next=a", "status": "401"}).to_string()),
        (true, "--field time=@t --field ip=client.ip --field path=http.url", json!({"@t": 1798804800500u64, "client": {"ip": "203.0.113.7"}, "method": "POST", "host": "shop.example", "http.url": "/login?next=a"}).to_string()),
    ];
    for (has_host, options, log) in samples {
        let expected = json!([{"client": "203.0.113.7,query:next#ca978112", "requests": 1, "first": "2027-01-01T12:00:00Z", "last": "2027-01-01T12:00:00Z"}]);
        assert_eq!(refusals(&probe(has_host), &log, options)["top"], expected, "{log}");
    }
}

fn combined(client: &str, second: u32, extra: &str) -> String {
    format!(
        "{client} - - [01/Jan/2027:12:{:02}:{:02} +0000] \"GET / HTTP/1.1\" 200 9 \"-\" \"curl\"{extra}\r\n\r\n",
        second / 60,
        second % 60
    )
}

const ONE_A_MINUTE: &str =
    r#"{"name": "p", "limit": 1, "window": "1m", "algorithm": "fixed_window"}"#;

#[test]
fn gzip_and_plain_files_merge_by_time_and_host_names_are_clients() {
    let folder = Folder::with(&[("levee.json", &format!(r#"{{"policies": [{ONE_A_MINUTE}]}}"#))]);
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    zipped
        .write_all(
            [
                combined("a.example", 600, ""),
                combined("a.example", 5, ""),
                combined("b.example", 6, ""),
            ]
            .concat()
            .as_bytes(),
        )
        .unwrap();
    folder.write("old.gz", zipped.finish().unwrap());
    folder.write("new", combined("A.example", 1, "") + &combined("c.example", 2, ""));
    assert_eq!(
        folder.levee("replay --config levee.json old.gz new").succeeded(),
        "5 requests from 2027-01-01T12:00:01Z to 2027-01-01T12:10:00Z: 4 allowed, 1 refused\n\np refused 1 request from 1 client\n          \
         1  a.example                 2027-01-01T12:00:05Z to 2027-01-01T12:00:05Z\n"
    );
}

#[test]
fn behind_a_trusted_proxy_the_logged_header_names_the_client_and_its_lack_is_an_error() {
    let policy = format!(
        r#"{{"client_ip": {{"trusted_proxies": "10.0.0.0/8"}}, "policies": [{ONE_A_MINUTE}]}}"#
    );
    let log = ["203.0.113.7", "203.0.113.8", "9.9.9.9, 203.0.113.7"]
        .map(|list| combined("10.0.0.1", 0, &format!(" \"{list}\"")))
        .concat();
    assert_eq!(refusals(&policy, &log, "")["top"][0]["client"], "203.0.113.7");
    let folder = Folder::with(&[("levee.json", &policy), ("log", &combined("10.0.0.1", 0, ""))]);
    folder.levee("replay --config levee.json log").failed(2, "the log lacks the client address");
    folder.write("log", r#"[2027-01-01T12:00:00.310Z] "GET / HTTP/2" 200 - 0 0 1 1 "-" "curl" "id" "shop.example" "10.0.2.1:80""#);
    folder.levee("replay --config levee.json log").failed(2, "logs only X-Forwarded-For");
    folder.levee("replay --config levee.json --format alb log").failed(2, "not in the ALB format");
    folder.write("log", combined("203.0.113.7", 0, "").replace('\n', "").repeat(2));
    folder.levee("replay --config levee.json log").failed(2, "save the log with LF or CRLF");
}

#[test]
fn a_policy_that_needs_what_the_log_lacks_gets_no_number() {
    let plan = r#"{"name": "plan", "tier": "free", "limit": 0, "window": "1m"}"#;
    let folder = Folder::with(&[
        ("levee.json", &format!(r#"{{"policies": [{ONE_A_MINUTE}, {plan}]}}"#)),
        ("log", &combined("203.0.113.7", 0, "")),
    ]);
    let summary =
        lines(&folder.levee("replay --config levee.json --json log").succeeded()).remove(0);
    assert_eq!(
        (&summary["allowed"], &summary["policies"]["plan"]),
        (&json!(1), &json!({"lacks": "the header x-api-key"}))
    );
    folder.write("other.json", format!(r#"{{"policies": [{ONE_A_MINUTE}]}}"#));
    folder
        .levee("replay --config other.json --against levee.json log")
        .failed(2, "cannot be compared");
    folder.write("log", combined("203.0.113.7", 0, "").replace("GET /", "GET /?page=1"));
    folder.write("levee.json", format!(r#"{{"api_key": "query:key", "policies": [{plan}]}}"#));
    folder.levee("replay --config levee.json log").failed(2, "lacks what every policy needs");
}

#[test]
fn against_shows_who_is_newly_refused_and_newly_admitted() {
    let file = |exempt| format!(r#"{{"exempt": ["{exempt}"], "policies": [{ONE_A_MINUTE}]}}"#);
    let log = ["1.1.1.1", "2.2.2.2", "3.3.3.3"]
        .repeat(3)
        .into_iter()
        .map(|client| combined(client, 0, ""))
        .collect::<String>();
    let folder = Folder::with(&[
        ("old.json", &file("1.1.1.1")),
        ("new.json", &file("2.2.2.2")),
        ("log", &log),
    ]);
    let summary =
        lines(&folder.levee("replay --config new.json --against old.json --json log").succeeded())
            .remove(0);
    for (change, client) in [("newly_refused", "1.1.1.1"), ("newly_admitted", "2.2.2.2")] {
        assert_eq!(
            (&summary[change]["requests"], &summary[change]["top"][0]["client"]),
            (&json!(2), &json!(client))
        );
    }
}
