use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};

use levee_host_test::Request;
use levee_test_support::{Connection, Origin, Process, admitted, free_address, send, wait_until};
use nix::sys::signal::Signal;

use crate::rig::{Folder, KEYS, Ran};

fn limit(limit: u32) -> String {
    format!(
        r#"{{"policies": [{{"name": "p", "route": "/limited", "limit": {limit}, "window": "30d", "burst": 0}}]}}"#
    )
}

fn start(folder: &Folder, origin: &Origin, options: &str) -> (Process, SocketAddr) {
    let address = free_address();
    let arguments = format!(
        "run --config levee.json --upstream localhost:{} --listen {address} {options}",
        origin.address.port()
    );
    let mut running = Process::start(folder.command(&arguments).env("TMPDIR", folder.path("")));
    running.wait_for("levee: save", 1);
    (running, address)
}

#[test]
fn saving_applies_the_file_with_usage_kept_and_no_request_dropped() {
    let (folder, origin) = (Folder::with(&[("levee.json", &limit(5))]), Origin::start());
    let (mut running, address) = start(&folder, &origin, "--workers 2");
    let limited = Request::get("/limited");
    assert_eq!(admitted(address, 9, &limited), 5);

    let is_saving = AtomicBool::new(true);
    std::thread::scope(|threads| {
        threads.spawn(|| {
            let mut connection = Connection::open(address, None);
            for _ in (0..200_000).take_while(|_| is_saving.load(Ordering::Relaxed)) {
                assert_eq!(connection.send(&Request::get("/")).status, 200);
            }
        });
        for save in 1..=6 {
            // In place, and by rename as editors do.
            folder.write(["levee.json", "next"][save % 2], limit(5 + 2 * save as u32));
            let _ = std::fs::rename(folder.path("next"), folder.path("levee.json"));
            running.wait_for("levee: applied", save);
            wait_until("the new limit holds", || admitted(address, 1, &limited) == 1);
        }
        is_saving.store(false, Ordering::Relaxed);
    });
    assert_eq!(admitted(address, 20, &limited), 17 - 5 - 6);

    folder.write("levee.json", limit(99).replace("burst", "brust"));
    running.wait_for("stays in force", 1);
    assert!(running.output().contains(r#"did you mean "burst"?"#));
    assert_eq!(admitted(address, 3, &limited), 0);

    for saves in [7, 8] {
        folder.write("levee.json", limit(18));
        running.wait_for("levee: applied", saves);
    }
    assert_eq!(admitted(address, 3, &limited), 1);
}

#[test]
fn a_limiter_starts_when_a_save_needs_one_and_usage_outlives_a_restart() {
    let (folder, origin) =
        (Folder::with(&[("levee.json", &limit(5)), ("keys.json", KEYS)]), Origin::start());
    let (mut running, address) = start(&folder, &origin, "--keys keys.json");
    let plans = |free| crate::fleet::plans(free, 100_000);
    folder.write("levee.json", plans(5));
    running.wait_for("levee: applied", 1);
    let (free, pro) = (Request::get("/").key("k-free"), Request::get("/").key("k-pro"));
    wait_until("the plans hold", || send(address, &free).header("x-ratelimit-limit").is_some());

    // Old files hold leases when they are replaced, and must still give them back.
    let mut connection = Connection::open(address, None);
    for save in 2..=4 {
        assert!((0..300).all(|_| connection.send(&pro).forwarded));
        folder.write("levee.json", plans(save + 5));
        running.wait_for("levee: applied", save as usize);
    }
    let mut sent = 900;
    wait_until("every lease is back", || {
        std::thread::sleep(std::time::Duration::from_millis(300));
        sent += 1;
        connection.send(&pro).number("x-ratelimit-remaining") == Some(100_000 - sent)
    });
    assert!((0..300).all(|_| connection.send(&pro).forwarded));

    assert!(running.stop(Signal::SIGINT).success());
    assert!(!running.output().contains("critical"), "{}", running.output());
    let (_running, address) = start(&folder, &origin, "--keys keys.json");
    assert_eq!(admitted(address, 20, &free), 8);
}

#[test]
fn no_signal_leaves_envoy_behind() {
    let (folder, origin) = (Folder::with(&[("levee.json", &limit(5))]), Origin::start());
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        let (mut running, address) = start(&folder, &origin, "");
        assert!(running.stop(signal).success());
        assert!(TcpStream::connect(address).is_err());
        assert_eq!(
            std::fs::read_dir(folder.path("")).unwrap().count(),
            1,
            "its files should be gone"
        );
    }
    let (mut running, address) = start(&folder, &origin, "");
    running.stop(Signal::SIGKILL);
    wait_until("Envoy is gone", || TcpStream::connect(address).is_err());
}

#[test]
fn what_stops_it_from_starting_is_named() {
    let folder = Folder::with(&[("levee.json", &limit(5))]);
    let run = "run --config levee.json --upstream 127.0.0.1:1";
    Ran::of(folder.command(run).env_remove("ENVOY").env("PATH", ""))
        .failed(2, "cannot find Envoy. Install it");
    Ran::of(folder.command(run).env("ENVOY", "/nowhere")).failed(2, "ENVOY is /nowhere");
    Ran::of(folder.command(&format!("{run} --listen 0")).env("ENVOY", "false"))
        .failed(2, "Envoy stopped");
    Ran::of(folder.command(&format!("{run} --listen 0 --native")).env("ENVOY", "false"))
        .failed(2, "--native, which needs Envoy 1.40 or later");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    folder
        .levee(&format!("{run} --listen {}", taken.local_addr().unwrap()))
        .failed(2, "cannot listen on");
    folder.levee("run --config levee.json --upstream origin").failed(2, "expected HOST:PORT");
}

#[test]
fn the_connection_filter_comes_and_goes_with_the_file() {
    let (folder, origin) = (Folder::with(&[("levee.json", &limit(5))]), Origin::start());
    let (mut running, address) = start(&folder, &origin, "--workers 2");
    let is_closed = || levee_test_support::is_closed_at_accept(address, "127.0.0.2");
    assert!(!is_closed());
    let blocking = r#"{"policies": [{"limit": 1, "window": "1h", "penalty": "1h"}]}"#;
    for (save, file, closes) in [(1, blocking, true), (2, &limit(5), false), (3, blocking, true)] {
        folder.write("levee.json", file);
        running.wait_for("levee: applied", save);
        wait_until("the new file holds", || is_closed() == closes);
    }
    assert!(!running.output().contains("[error]"), "{}", running.output());
}

#[test]
fn stopping_it_returns_its_leases() {
    let policy = r#"{"usage_path": "/usage", "central": {"timeout": "10s"},
        "policies": [{"name": "quota", "tier": "*", "limit": 100000, "window": "366d"}]}"#;
    let folder = Folder::with(&[("levee.json", policy), ("keys.json", KEYS)]);
    let origin = Origin::start();
    let (mut running, address) = start(&folder, &origin, "--keys keys.json");
    let mut connection = Connection::open(address, None);
    for _ in 0..500 {
        assert_eq!(connection.send(&Request::get("/").key("k-pro")).status, 200);
    }
    assert!(running.stop(Signal::SIGTERM).success());

    let (_running, address) = start(&folder, &origin, "--keys keys.json");
    let page = send(address, &Request::get("/usage").key("k-pro")).body;
    let quota = &serde_json::from_str::<serde_json::Value>(&page).unwrap()["limits"][0];
    assert_eq!((&quota["used"], &quota["remaining"]), (&500.into(), &99_500.into()));
}
