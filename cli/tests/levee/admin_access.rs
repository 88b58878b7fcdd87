//! Named admin tokens and their roles, failed sign-ins, and TLS on the admin port.

use std::io::{ErrorKind, Read};
use std::net::{Ipv4Addr, SocketAddr};

use levee_host_test::{Request, Response};
use levee_test_support::{Connection, Origin, Process, TOKEN, free_address, send, wait_until};
use rcgen::SanType;
use serde_json::{Value, json};

use crate::rig::{Authority, Folder, KEYS, Limiter, Ran};

pub const QUOTA: &str =
    r#"{"policies": [{"name": "quota", "tier": "*", "limit": 100, "window": "month"}]}"#;
const SHARED_TOKEN: &str = "for-operators";

/// A token from `levee token`, with its entry for the tokens file.
pub struct NamedToken {
    pub token: String,
    pub entry: Value,
}

impl NamedToken {
    pub fn new(name: &str, role: &str) -> NamedToken {
        let printed = Folder::with(&[]).levee(&format!("token {name} --role {role} --json"));
        let made: Value = serde_json::from_str(&printed.succeeded()).unwrap();
        NamedToken { token: made["token"].as_str().unwrap().into(), entry: made["entry"].clone() }
    }
}

pub fn tokens_file(tokens: &[&NamedToken]) -> String {
    json!({ "tokens": tokens.iter().map(|token| &token.entry).collect::<Vec<_>>() }).to_string()
}

pub fn folder_with(tokens: &[&NamedToken]) -> Folder {
    Folder::with(&[
        ("levee.json", QUOTA),
        ("keys.json", KEYS),
        ("tokens.json", &tokens_file(tokens)),
    ])
}

fn start(folder: Folder, options: &str) -> (Limiter, SocketAddr) {
    let admin = free_address();
    let options = format!(
        "--keys keys.json --store memory --admin {admin} --admin-tokens tokens.json {options}"
    );
    (Limiter::start_with(folder, &options, &[("LEVEE_ADMIN_TOKEN", SHARED_TOKEN)]), admin)
}

pub fn call(method: &str, path: &str, token: &str) -> Request {
    let request = Request::new(method, path).host("127.0.0.1").header("content-length", "0");
    request.header("authorization", format!("Bearer {token}"))
}

fn whoami(token: &str) -> Request {
    call("GET", "/api/whoami", token)
}

fn json_of(response: Response) -> Value {
    serde_json::from_str(&response.body).unwrap()
}

fn failed_sign_ins(admin: SocketAddr) -> u64 {
    let metrics = send(admin, &Request::get("/metrics").host("127.0.0.1")).body;
    let count =
        metrics.lines().find_map(|line| line.strip_prefix("levee_limiter_failed_sign_ins_total "));
    count.unwrap().parse().unwrap()
}

fn sha256(text: &str) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, text.as_bytes()))
}

#[test]
fn a_viewer_can_look_and_only_an_operator_can_change() {
    let (olga, vic) = (NamedToken::new("olga", "operator"), NamedToken::new("vic", "viewer"));
    assert_eq!(olga.entry["sha256"], sha256(&olga.token));
    let (_limiter, admin) = start(folder_with(&[&olga, &vic]), "");
    assert_eq!(
        [&olga.token, &vic.token, SHARED_TOKEN].map(|token| json_of(send(admin, &whoami(token)))),
        [
            json!({"name": "olga", "role": "operator"}),
            json!({"name": "vic", "role": "viewer"}),
            json!({"name": "admin", "role": "operator"})
        ]
    );
    for path in ["/", "/api/top", "/api/dashboard", "/api/usage?name=ann", "/api/audit"] {
        assert_eq!(send(admin, &call("GET", path, &vic.token)).status, 200, "{path}");
    }
    for path in ["reset?name=ann", "block", "unblock", "override", "rules/remove"] {
        let response = send(admin, &call("POST", &format!("/api/{path}"), &vic.token));
        assert_eq!(response.status, 403, "{path}");
    }
    assert_eq!(send(admin, &call("POST", "/api/reset?name=ann", &olga.token)).status, 200);
    assert_eq!(send(admin, &whoami(&sha256(&olga.token))).status, 401);
}

#[test]
fn a_save_revokes_a_token_on_open_connections_and_a_bad_save_revokes_nothing() {
    let (olga, vic) = (NamedToken::new("olga", "operator"), NamedToken::new("vic", "viewer"));
    let (mut limiter, admin) = start(folder_with(&[&olga]), "");
    let mut open = Connection::open(admin, None);
    assert_eq!(open.send(&whoami(&olga.token)).status, 200);

    limiter.folder.write("tokens.json", "{");
    limiter.process.wait_for("the previous tokens.json stays in force", 1);
    let top = json_of(open.send(&call("GET", "/api/top", &olga.token)));
    assert!(top["problems"].to_string().contains("tokens.json"), "{top}");

    limiter.folder.write("tokens.json", format!("// Olga has left.\n{}", tokens_file(&[&vic])));
    limiter.process.wait_for("applied tokens.json", 1);
    assert_eq!([&olga, &vic].map(|named| open.send(&whoami(&named.token)).status), [401, 200]);
    let audit = json_of(open.send(&call("GET", "/api/audit", &vic.token)));
    assert_eq!(audit["entries"][0]["details"], "added vic (viewer) and removed olga (operator)");
    assert_eq!(audit["entries"][1]["action"], "rejected");
    let shown = limiter.process.output() + &audit.to_string();
    assert!(!shown.contains(&olga.token) && !shown.contains(&vic.token), "{shown}");
}

#[test]
fn a_bad_tokens_file_is_explained_and_never_quoted() {
    const SECRET: &str = "s3cret-value";
    let entry =
        |name: &str, role: &str, hash: &str| json!({"name": name, "role": role, "sha256": hash});
    let hash = sha256(SECRET);
    for (tokens, message) in [
        (json!([{"name": "a", "role": "viewer", "token": SECRET}]), "not the token itself"),
        (json!([{ SECRET: "a" }]), "has an unknown field"),
        (json!([SECRET]), "must be a JSON object"),
        (json!([{"name": "a", "sha256": hash}]), "needs the field \"role\""),
        (json!([entry("a", SECRET, &hash)]), "role must be \"viewer\" or \"operator\""),
        (json!([entry("a", "viewer", SECRET)]), "64 hex digits"),
        (json!([entry("a\u{1b}[2J", "viewer", &hash)]), "name must be 1 to 64"),
        (json!([entry(&"a".repeat(65), "viewer", &hash)]), "name must be 1 to 64"),
        (json!([entry("a", "viewer", &sha256(""))]), "the hash of an empty token"),
        (json!([entry("a", "viewer", &sha256(TOKEN))]), "the hash of LEVEE_TOKEN"),
        (json!([entry("a", "viewer", &sha256(SHARED_TOKEN))]), "the hash of LEVEE_ADMIN_TOKEN"),
        (json!([entry("a", "viewer", &hash), entry("b", "operator", &hash)]), "an earlier entry"),
    ] {
        let folder = folder_with(&[]);
        folder.write("tokens.json", json!({ "tokens": tokens }).to_string());
        let mut serve = folder
            .command("serve --config levee.json --listen 0 --admin 0 --admin-tokens tokens.json");
        let ran = Ran::of(serve.env("LEVEE_TOKEN", TOKEN).env("LEVEE_ADMIN_TOKEN", SHARED_TOKEN));
        ran.failed(2, message);
        assert!(ran.err.contains("tokens.json:1:") && !ran.err.contains(SECRET), "{}", ran.err);
    }
}

#[test]
fn wrong_tokens_wait_and_are_logged_once_while_an_operator_at_that_address_gets_in() {
    const GUESSES: u64 = 100;
    let (limiter, admin) = start(folder_with(&[]), "");
    for path in ["/", "/favicon.ico"] {
        assert_eq!(send(admin, &Request::get(path).host("127.0.0.1")).status, 401);
    }
    assert_eq!(failed_sign_ins(admin), 0);
    assert!(!limiter.process.output().contains("failed sign-in"));

    let from = "127.0.0.66".parse().ok();
    let mut guesses = Vec::new();
    for number in 0..GUESSES {
        let mut connection = Connection::open(admin, from);
        connection.write(&call("GET", "/", &format!("guess-{number}")));
        wait_until("the guess has been counted", || failed_sign_ins(admin) > number);
        guesses.push(connection);
    }
    assert_eq!(Connection::open(admin, from).send(&whoami(SHARED_TOKEN)).status, 200);
    let mut last = guesses.pop().unwrap();
    last.stream().set_nonblocking(true).unwrap();
    assert_eq!(last.stream().peek(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    last.stream().set_nonblocking(false).unwrap();
    assert_eq!(last.read().status, 401);

    // The earlier connections gave up their places to the later ones.
    guesses[10].stream().read_to_end(&mut Vec::new()).unwrap();
    let log = limiter.process.output();
    assert_eq!(log.matches("failed sign-in at the admin port from 127.0.0.66").count(), 1, "{log}");
    assert!(
        log.contains("connections without the token are open") && !log.contains("guess"),
        "{log}"
    );
}

/// Writes `admin.pem` and `admin.key`, and the new authority that signed them to `authority_file`.
fn write_certificate(folder: &Folder, authority_file: &str) {
    let authority = Authority::new();
    let (chain, key) = authority.issue(SanType::IpAddress(Ipv4Addr::LOCALHOST.into()));
    folder.write(authority_file, authority.pem());
    folder.write("admin.pem", chain);
    folder.write("admin.key", key);
}

const TLS: &str = "--admin-tls-cert admin.pem --admin-tls-key admin.key";

#[test]
fn commands_verify_the_admin_port_s_certificate_and_a_renewal_needs_no_restart() {
    let folder = folder_with(&[]);
    write_certificate(&folder, "ca.pem");
    let (mut limiter, admin) = start(folder, TLS);
    let top = |options: &str| {
        let mut command = limiter.folder.command(&format!("top {options}"));
        Ran::of(command.env("LEVEE_ADMIN_TOKEN", SHARED_TOKEN))
    };
    let trusting = |file: &str| top(&format!("--admin https://{admin} --admin-ca {file}"));
    assert!(limiter.process.output().contains(&format!("the dashboard is at https://{admin}")));
    trusting("ca.pem").succeeded();
    trusting("levee.json").failed(2, "holds no PEM certificate");
    top(&format!("--admin https://{admin}")).failed(2, "with --admin-ca");
    top(&format!("--admin https://localhost:{} --admin-ca ca.pem", admin.port()))
        .failed(2, "not valid for name");
    top(&format!("--admin {admin}")).failed(2, "start --admin with https://");
    top(&format!("--admin {admin} --admin-ca ca.pem")).failed(2, "starts with https://");

    limiter.folder.write("admin.key", "half written");
    limiter.process.wait_for("the previous admin.pem stays in force", 1);
    trusting("ca.pem").succeeded();
    write_certificate(&limiter.folder, "new-ca.pem");
    limiter.process.wait_for("applied admin.pem", 1);
    trusting("new-ca.pem").succeeded();
    trusting("ca.pem").failed(2, "invalid peer certificate");
}

#[test]
fn levee_run_takes_named_tokens_serves_tls_and_audits_its_reloads() {
    let (origin, listen, admin) = (Origin::start(), free_address(), free_address());
    let vic = NamedToken::new("vic", "viewer");
    let folder = folder_with(&[]);
    write_certificate(&folder, "ca.pem");
    let mut levee = Process::start(&mut folder.command(&format!(
        "run --config levee.json --upstream {} --listen {listen} --workers 1 --keys keys.json \
         --admin {admin} --admin-tokens tokens.json {TLS}",
        origin.address
    )));
    levee.wait_for("to apply it", 1);
    assert!(!levee.output().contains("$(cat "), "no token of its own is made");
    folder.write("tokens.json", tokens_file(&[&vic]));
    folder.write("levee.json", QUOTA.replace("100", "200"));
    levee.wait_for("applied ", 2);
    let mut audit = folder.command(&format!("audit --admin https://{admin} --admin-ca ca.pem"));
    let printed = Ran::of(audit.env("LEVEE_ADMIN_TOKEN", &vic.token)).succeeded();
    assert!(
        printed.contains("limit from 100 to 200") && printed.contains("added vic (viewer)"),
        "{printed}"
    );
}
