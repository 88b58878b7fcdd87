//! `levee serve`, called as a proxy calls it.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::symlink;
use std::process::Command;

use levee::account::key_hash;
use levee::wire::{
    self, Call, CallResponse, Credential, Failure, Hit, Item, ItemResult, Principal, Purpose,
};
use levee::{Config, Millis};
use levee_host_test::Request;
use levee_test_support::{Connection, Process, TOKEN, free_address, send, wait_until};
use nix::sys::signal::Signal;

use crate::fleet::plans;
use crate::rig::{Folder, KEYS, Limiter, Ran};

fn post(address: SocketAddr, token: &str, body: &[u8]) -> (u16, Vec<u8>) {
    let request =
        Request::new("POST", wire::PATH).header("authorization", format!("Bearer {token}"));
    let (answer, body) = Connection::open(address, None).exchange(&request, body);
    (answer.status, body)
}

/// A call from a proxy that has `plans(5, 100)`, with a request for these policies from each key.
fn call(keys: &[&str], policies: &[usize]) -> Call {
    let file = plans(5, 100);
    let hits: Vec<Hit> =
        policies.iter().map(|&policy| Hit { cost: 1, ..Hit::without_cost(policy, None) }).collect();
    let item = |key: &&str| Item {
        request: 0,
        principal: Principal {
            credential: Credential::Key(key_hash(key.as_bytes())),
            address: "192.0.2.1".parse().ok(),
        },
        purpose: Purpose::Decide,
        hits: hits.clone(),
    };
    let digest = Config::parse(file.as_bytes()).unwrap().digest;
    Call {
        digest,
        file: Some(file),
        worker: 1,
        timeout: Millis(5_000),
        items: keys.iter().map(item).collect(),
        ..Call::default()
    }
}

pub fn ask(
    address: SocketAddr,
    keys: &[&str],
    change: impl FnOnce(&mut Call),
) -> Vec<Result<ItemResult, Failure>> {
    let mut call = call(keys, &[0, 1]);
    change(&mut call);
    let (status, body) = post(address, TOKEN, &wire::encode(&[], &call));
    match body.strip_prefix(wire::RESPONSE_MARK).and_then(wire::decode) {
        Some(CallResponse::Results { results, .. }) => results,
        _ => panic!("{status}: {}", String::from_utf8_lossy(&body)),
    }
}

/// The key's limit and what is left of it, after one request.
pub fn status(address: SocketAddr, key: &str) -> (u64, u64) {
    let status = ask(address, &[key], |_| {}).remove(0).unwrap().counters[0].status;
    (status.limit, status.remaining)
}

#[test]
fn without_a_token_it_does_not_start_and_says_how_to_make_one() {
    let folder = Folder::with(&[("levee.json", &plans(5, 100))]);
    folder
        .levee("serve --config levee.json")
        .failed(2, "export LEVEE_TOKEN=$(openssl rand -hex 32)");
    assert!(folder.levee("serve --help").succeeded().contains("[default: 127.0.0.1:7450]"));
}

#[test]
fn bad_calls_get_a_4xx_and_charge_nothing() {
    let limiter = Limiter::start(&plans(5, 100));
    assert_eq!(send(limiter.address, &Request::get("/healthz")).status, 200);
    let good = wire::encode(&[], &call(&["k-pro"], &[1]));
    let unreadable_file = Call { digest: 1, file: Some("{}".into()), ..call(&["k-pro"], &[1]) };
    for (token, body, status) in [
        ("", good.clone(), 401),
        ("wrong", good.clone(), 401),
        (TOKEN, good[..good.len() - 1].into(), 400),
        (TOKEN, vec![0xff; 1_000], 400),
        (TOKEN, wire::encode(&[], &unreadable_file), 400),
        (TOKEN, wire::encode(&[], &call(&["k-pro"; 1_025], &[1])), 413),
    ] {
        assert_eq!(post(limiter.address, token, &body).0, status);
    }
    let huge = Request::new("POST", wire::PATH)
        .header("authorization", format!("Bearer {TOKEN}"))
        .header("content-length", "999999999");
    assert_eq!(
        [huge, Request::get(wire::PATH), Request::get("/")].map(|request| send(
            limiter.address,
            &request
        )
        .status),
        [413, 405, 404]
    );
    assert_eq!(status(limiter.address, "k-pro"), (100, 99));
    assert!(!limiter.process.output().contains(TOKEN));
}

#[test]
fn a_kill_loses_no_quota_and_a_stop_no_short_counter_and_memory_keeps_nothing() {
    let mut limiter = Limiter::start(
        &plans(5, 100)
            .replace("1m", "59m")
            .replace(r#""on_failure""#, r#""algorithm": "sliding_log", "on_failure""#),
    );
    let login = |address| {
        ask(address, &["k-pro"], |call| {
            call.items[0].hits = self::call(&[""], &[2]).items.remove(0).hits
        })
    };
    for (signal, left) in [(Signal::SIGKILL, 99), (Signal::SIGTERM, 98), (Signal::SIGKILL, 97)] {
        assert_eq!(status(limiter.address, "k-pro"), (100, left));
        login(limiter.address);
        assert_eq!(limiter.process.stop(signal).success(), signal == Signal::SIGTERM);
        limiter.start_again();
    }
    assert_eq!(
        login(limiter.address).remove(0).unwrap().counters[0].status.remaining,
        998,
        "only the one before the stop"
    );

    let folder = Folder::with(&[("levee.json", &plans(5, 100)), ("keys.json", crate::rig::KEYS)]);
    let mut forgetful = Limiter::start_in(folder, "--keys keys.json --store memory");
    status(forgetful.address, "k");
    forgetful.process.stop(Signal::SIGTERM);
    forgetful.start_again();
    assert_eq!(status(forgetful.address, "k"), (5, 4));
    assert_eq!(fs::read_dir(forgetful.folder.path("")).unwrap().count(), 2);
}

#[test]
fn a_start_from_another_folder_finds_the_same_usage() {
    let mut limiter = Limiter::start(&plans(5, 100));
    assert_eq!(status(limiter.address, "k"), (5, 4));
    limiter.process.stop(Signal::SIGKILL);
    let (file, address) = (limiter.folder.path("levee.json"), free_address());
    let elsewhere = Folder::with(&[("keys.json", crate::rig::KEYS)]);
    let mut command = elsewhere
        .command(&format!("serve --config {} --keys keys.json --listen {address}", file.display()));
    let mut moved = Process::start(command.env("LEVEE_TOKEN", TOKEN));
    moved.wait_for("listening on", 1);
    assert_eq!(status(address, "k"), (5, 3));
    assert!(
        limiter.process.output().contains("a new, empty store")
            && !moved.output().contains("empty")
    );
}

#[test]
fn a_store_in_use_or_damaged_is_refused() {
    let mut limiter = Limiter::start(&plans(5, 100));
    let again = |folder: &Folder| {
        Ran::of(
            folder
                .command("serve --config levee.json --keys keys.json --listen 0")
                .env("LEVEE_TOKEN", TOKEN),
        )
    };
    again(&limiter.folder).failed(2, "in use by another limiter");
    limiter.process.stop(Signal::SIGTERM);
    limiter.folder.write("levee-data/usage.levee", "something else");
    again(&limiter.folder).failed(2, "is damaged at byte 0, and was left as it is");
    again(&Folder::with(&[
        ("levee.json", &plans(5, 100)),
        ("keys.json", crate::rig::KEYS),
        ("levee-data", ""),
    ]))
    .failed(2, "name a folder for usage with --store");
}

#[test]
fn a_full_disk_fails_quotas_and_nothing_else() {
    let (folder, address) =
        (Folder::with(&[("levee.json", &plans(5, 100_000)), ("keys.json", KEYS)]), free_address());
    // A cap on the size of files makes writes fail as a full disk does.
    let script = format!(
        "ulimit -f 4; exec '{}' serve --config levee.json --keys keys.json --listen {address}",
        env!("CARGO_BIN_EXE_levee")
    );
    let mut capped = Process::start(
        Command::new("sh")
            .args(["-c", &script])
            .current_dir(folder.path(""))
            .env("LEVEE_TOKEN", TOKEN),
    );
    capped.wait_for("listening on", 1);
    let outcomes: Vec<_> =
        (0..200).map(|_| ask(address, &["k-pro"], |_| {}).remove(0).map(drop)).collect();
    let acknowledged = outcomes.iter().take_while(|outcome| outcome.is_ok()).count();
    assert_eq!(outcomes[acknowledged], Err(Failure::Unconfirmed));
    assert!(
        outcomes[acknowledged + 1..].iter().all(|outcome| *outcome == Err(Failure::NotApplied))
    );
    assert!(
        ask(address, &["k-pro"], |call| call.items[0].hits =
            self::call(&[""], &[2]).items.remove(0).hits)[0]
            .is_ok()
    );
    assert_eq!(capped.output().matches("cannot write to").count(), 1);

    capped.stop(Signal::SIGKILL);
    let limiter = Limiter::start_in(folder, "--keys keys.json");
    assert_eq!(status(limiter.address, "k-pro").1 as usize, 100_000 - acknowledged - 1);
}

#[test]
fn both_files_reload_when_a_config_map_swaps_its_link() {
    let folder = Folder::with(&[]);
    let publish = |folder: &Folder, version: &str, policy: &str, keys: &str| {
        fs::create_dir(folder.path(version)).unwrap();
        folder.write(&format!("{version}/levee.json"), policy);
        folder.write(&format!("{version}/keys.json"), keys);
        symlink(version, folder.path("..data_tmp")).unwrap();
        fs::rename(folder.path("..data_tmp"), folder.path("..data")).unwrap();
    };
    publish(&folder, "..1", &plans(5, 100), KEYS);
    ["levee.json", "keys.json"]
        .iter()
        .for_each(|name| symlink(format!("..data/{name}"), folder.path(name)).unwrap());
    let mut limiter = Limiter::start_in(folder, "--keys keys.json");
    assert_eq!(status(limiter.address, "k-free"), (5, 4));

    publish(&limiter.folder, "..2", &plans(5, 200), &KEYS.replace(r#": "free""#, r#": "pro""#));
    limiter.process.wait_for("levee: applied", 2);
    assert_eq!(status(limiter.address, "k-free"), (200, 198));

    publish(&limiter.folder, "..3", "{", &KEYS.replace("\"tier\"", "\"teir\""));
    limiter.process.wait_for("stays in force", 2);
    assert_eq!(status(limiter.address, "k-free"), (200, 197));
    assert!(
        limiter.process.output().contains(r#"did you mean "tier"?"#)
            && !limiter.process.output().contains("k-free")
    );
}

#[test]
fn it_answers_an_open_call_before_it_stops() {
    let directory = levee_test_support::Origin::serve(async || {
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        r#"{"account": "acme", "tier": "pro"}"#
    });
    let mut limiter = Limiter::start_in(
        Folder::with(&[("levee.json", &plans(5, 100))]),
        &format!("--keys http://{}", directory.address),
    );
    let address = limiter.address;
    let asking = std::thread::spawn(move || status(address, "k"));
    wait_until("the lookup has begun", || directory.received() == 1);
    assert!(limiter.process.stop(Signal::SIGTERM).success());
    assert_eq!(asking.join().unwrap(), (100, 99));
}
