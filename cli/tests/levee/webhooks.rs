//! `--webhook`, with a receiver that checks each signature.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::{HeaderMap, StatusCode};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use levee::account::{Account, AccountId, TierId};
use levee::wire::{CounterResult, Credential, GRACE, Hit, Item, Principal, Purpose};
use levee::{Config, Millis};
use levee_host_test::Request;
use levee_test_support::{Origin, Process, TOKEN, Valkey, free_address, send, wait_until};
use nix::sys::signal::Signal;
use ring::hmac;
use serde_json::{Value, json};

use crate::admin::{ADMIN_TOKEN, Watched};
use crate::rig::{Folder, KEYS, Limiter, Ran};

const POLICIES: &str = r#"{"central": {"timeout": "10s"}, "prices": {"*": {"input": 1, "output": 1}}, "policies": [
    {"name": "quota", "route": "/api", "tier": "*", "limit": 100, "window": "month"},
    {"name": "keys", "route": "/keys", "tier": "*", "key": "api_key", "limit": 1, "window": "month"},
    {"name": "short", "route": "/short", "tier": "*", "limit": 1, "window": "1h"},
    {"name": "spend", "route": "/v1", "tier": "*", "cost": {"llm": "money"}, "limit": 5.5, "window": "month"},
    {"name": "large", "route": "/large", "tier": "*", "limit": 1000, "window": "month"}]}"#;
const SECRET: &str = "whsec_dGhpcnR5LXR3byBieXRlcywgZm9yIHRoaXMgdGVzdC4=";
const SIGNING_KEY: &[u8] = b"thirty-two bytes, for this test.";
const ENVIRONMENT: [(&str, &str); 2] =
    [("LEVEE_ADMIN_TOKEN", ADMIN_TOKEN), ("LEVEE_WEBHOOK_SECRET", SECRET)];

#[derive(Clone, Copy, PartialEq)]
enum Mood {
    Takes,
    Fails,
    Redirects,
    Hangs,
}

#[derive(Clone)]
struct Post {
    headers: HeaderMap,
    body: String,
    mood: Mood,
}

impl Post {
    fn header(&self, name: &str) -> &str {
        self.headers[name].to_str().unwrap()
    }

    fn id(&self) -> String {
        self.header("webhook-id").into()
    }

    fn event(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    fn verify(&self) {
        let time = self.header("webhook-timestamp");
        assert!(time.parse::<i64>().unwrap().abs_diff(jiff::Timestamp::now().as_second()) < 300);
        assert_eq!(self.header("content-type"), "application/json");
        let signature = self.header("webhook-signature").strip_prefix("v1,").unwrap();
        hmac::verify(
            &hmac::Key::new(hmac::HMAC_SHA256, SIGNING_KEY),
            [&self.id(), time, &self.body].join(".").as_bytes(),
            &BASE64_STANDARD.decode(signature).unwrap(),
        )
        .unwrap();
    }
}

struct Receiver {
    server: Origin,
    state: Arc<Mutex<(Mood, Vec<Post>)>>,
}

impl Receiver {
    fn start(mood: Mood) -> Receiver {
        let state = Arc::new(Mutex::new((mood, Vec::new())));
        let shared = Arc::clone(&state);
        let server = Origin::serve(move |headers: HeaderMap, body: String| async move {
            let mood = shared.lock().unwrap().0;
            shared.lock().unwrap().1.push(Post { headers, body, mood });
            let status = match mood {
                Mood::Takes => StatusCode::NO_CONTENT,
                Mood::Fails => StatusCode::SERVICE_UNAVAILABLE,
                Mood::Redirects => StatusCode::FOUND,
                Mood::Hangs => std::future::pending().await,
            };
            (status, [("location", "/elsewhere")])
        });
        Receiver { server, state }
    }

    fn option(&self) -> String {
        format!("--webhook http://{}/hook/hidden-path", self.server.address)
    }

    fn set(&self, mood: Mood) {
        self.state.lock().unwrap().0 = mood;
    }

    /// The posts that met this mood, once there are that many.
    #[track_caller]
    fn wait_for(&self, count: usize, mood: Mood) -> Vec<Post> {
        let mut posts = Vec::new();
        wait_until(&format!("{count} posts have come"), || {
            posts.clone_from(&self.state.lock().unwrap().1);
            posts.retain(|post| post.mood == mood);
            posts.len() >= count
        });
        posts.iter().for_each(Post::verify);
        posts
    }

    /// Each event that it has taken, as `ACCOUNT THRESHOLD% USED/LIMIT`.
    #[track_caller]
    fn taken(&self, count: usize) -> Vec<String> {
        let posts = self.wait_for(count, Mood::Takes);
        assert_eq!(ids(&posts).len(), posts.len(), "an id was used twice");
        let line = |post: &Post| {
            let data = &post.event()["data"];
            let account = data["account"].as_str().unwrap();
            format!("{account} {}% {}/{}", data["threshold"], data["used"], data["limit"])
        };
        posts.iter().map(line).collect()
    }
}

fn ids(posts: &[Post]) -> BTreeSet<String> {
    posts.iter().map(Post::id).collect()
}

fn folder(policies: &str) -> Folder {
    Folder::with(&[("levee.json", policies), ("keys.json", KEYS)])
}

fn start(store: &str, options: &str) -> Watched {
    let admin = free_address();
    let options = format!("--keys keys.json --admin {admin} --store {store} {options}");
    Watched { limiter: Limiter::start_with(folder(POLICIES), &options, &ENVIRONMENT), admin }
}

fn item(account: &str, purpose: Purpose, cost: u64) -> Item {
    let account = Account { id: AccountId::of(account.as_bytes()), tier: TierId::of(b"pro") };
    Item {
        principal: Principal { credential: Credential::Account(account), address: None },
        purpose,
        request: 0,
        hits: vec![Hit { cost, ..Hit::without_cost(0, None) }],
    }
}

/// The first item's first counter.
fn call(watched: &Watched, items: Vec<Item>) -> CounterResult {
    let results = crate::serve::ask(watched.limiter.address, &[], |call| {
        (call.digest, call.file) = (Config::parse(POLICIES.as_bytes()).unwrap().digest, None);
        (call.items, call.grace) = (items, GRACE);
    });
    assert!(results.iter().all(Result::is_ok));
    results[0].as_ref().unwrap().counters[0]
}

fn spend(watched: &Watched, account: &str, cost: u64) -> CounterResult {
    call(watched, vec![item(account, Purpose::Decide, cost)])
}

#[track_caller]
fn wait_for_metric(watched: &Watched, line: &str) {
    let line = format!("levee_limiter_webhook_{line}\n");
    wait_until(&line, || watched.metrics().contains(&line));
}

#[test]
fn each_threshold_of_each_allowance_is_posted_once() {
    let valkey = Valkey::start("");
    let first_ids = ["usage".into(), valkey.url()].map(|store| {
        let receiver = Receiver::start(Mood::Takes);
        let watched = start(&store, &receiver.option());
        let mut other_policies = item("acme", Purpose::Decide, 1);
        other_policies.hits = [(1, Some([7; 16])), (2, None)]
            .map(|(policy, parts)| Hit { cost: 1, ..Hit::without_cost(policy, parts) })
            .into();
        call(&watched, vec![other_policies]);
        spend(&watched, "acme", 79);
        let receipt = spend(&watched, "acme", 1).receipt.unwrap();
        assert_eq!(receiver.taken(1), ["acme 80% 80/100"]);
        let first = receiver.wait_for(1, Mood::Takes).remove(0);
        let month = &jiff::Timestamp::now().to_string()[..7];
        let export = format!("export usage --period {month} --format json");
        let rows: Vec<Value> = serde_json::from_str(&watched.run(&export).succeeded()).unwrap();
        let mut row = rows.into_iter().find(|row| row["policy"] == "quota").unwrap();
        row["threshold"] = json!(80);
        assert_eq!(first.event()["data"], row);
        assert_eq!(first.event()["type"], "quota.threshold_reached");
        assert!(first.event()["timestamp"].as_str().unwrap().parse::<jiff::Timestamp>().is_ok());

        // A refund takes the account below the threshold, which it then passes again.
        call(&watched, vec![item("acme", Purpose::Refund(receipt), 1)]);
        watched.run(&export).succeeded();
        spend(&watched, "acme", 21);
        assert!(spend(&watched, "acme", 1).status.refuses());
        assert_eq!(receiver.taken(2)[1..], ["acme 100% 100/100"]);

        watched.run("override acme quota 101 --for 1h").succeeded();
        spend(&watched, "acme", 1);
        assert_eq!(receiver.taken(3)[2..], ["acme 100% 101/101"]);
        watched.run("reset acme").succeeded();
        spend(&watched, "acme", 81);
        assert_eq!(receiver.taken(4)[3..], ["acme 80% 182/101"]);
        wait_for_metric(&watched, "delivered_total 4");
        wait_for_metric(&watched, "waiting 0");
        first.id()
    });
    assert_eq!(first_ids[0], first_ids[1]);
}

#[test]
fn an_event_has_money_in_its_currency() {
    let receiver = Receiver::start(Mood::Takes);
    let watched = start("memory", &receiver.option());
    let mut charge = item("acme", Purpose::Charge(Millis::ZERO), 4_400_000);
    charge.hits[0].policy = 3;
    call(&watched, vec![charge]);
    assert_eq!(receiver.taken(1), ["acme 80% 4.4/5.5"]);
}

#[test]
fn units_on_lease_do_not_count_towards_a_threshold() {
    let valkey = Valkey::start("");
    for store in ["memory".into(), valkey.url()] {
        let receiver = Receiver::start(Mood::Takes);
        let watched = start(&store, &receiver.option());
        let spend = |cost, want| {
            let hits = vec![Hit { cost, want, ..Hit::without_cost(4, None) }];
            call(&watched, vec![Item { hits, ..item("acme", Purpose::Decide, cost) }])
        };
        spend(790, 0);
        assert_eq!(spend(1, 50).lease.unwrap().0, 50);
        spend(9, 0);
        assert_eq!(receiver.taken(1), ["acme 80% 800/1000"]);
    }
}

#[test]
fn two_replicas_post_each_event_once_and_then_leave_valkey_alone() {
    let (valkey, receiver) = (Valkey::start(""), Receiver::start(Mood::Takes));
    let replicas = [(); 2].map(|()| start(&valkey.url(), &receiver.option()));
    let items = || (0..40).map(|n| item(&format!("a{n}"), Purpose::Decide, 5)).collect();
    std::thread::scope(|scope| {
        for replica in &replicas {
            scope.spawn(|| (0..12).for_each(|_| _ = call(replica, items())));
        }
    });
    receiver.taken(80);
    let [mut first, second] = replicas;
    assert!(first.limiter.process.stop(Signal::SIGTERM).success());
    drop(second);
    first.limiter.start_again_with(&ENVIRONMENT);
    wait_for_metric(&first, "waiting 0");
    std::thread::sleep(Duration::from_secs(2));
    valkey.ask::<()>("CONFIG RESETSTAT");
    std::thread::sleep(Duration::from_secs(3));
    let commands = valkey.stat("total_commands_processed");
    assert!(commands <= 10.0, "{}", valkey.ask::<String>("INFO commandstats"));
    assert_eq!(receiver.taken(80).len(), 80);
}

#[test]
fn an_event_outlasts_a_failing_receiver_and_a_restart() {
    let valkey = Valkey::start("");
    for (store, mood, status) in
        [("usage".into(), Mood::Fails, 503), (valkey.url(), Mood::Redirects, 302)]
    {
        let receiver = Receiver::start(mood);
        let mut watched = start(&store, &receiver.option());
        spend(&watched, "acme", 80);
        watched.limiter.process.wait_for(&format!("will be retried: it answered {status}"), 1);
        wait_for_metric(&watched, "waiting 1");
        assert!(!watched.metrics().contains("webhook_failed_posts_total 0"));
        assert!(watched.limiter.process.stop(Signal::SIGTERM).success());
        let log = watched.limiter.process.output();
        assert!(!log.contains("hidden-path") && !log.contains(&SECRET[6..]), "{log}");

        receiver.set(Mood::Takes);
        watched.limiter.start_again_with(&ENVIRONMENT);
        let (failed, taken) = (receiver.wait_for(1, mood), receiver.wait_for(1, Mood::Takes));
        assert_eq!((taken[0].id(), &taken[0].body), (failed[0].id(), &failed[0].body));
    }
}

#[test]
fn the_claim_of_a_killed_limiter_lapses() {
    let valkey = Valkey::start("");
    let receivers = [(); 2].map(|()| Receiver::start(Mood::Hangs));
    let mut alone = start("usage", &receivers[0].option());
    let mut replica = start(&valkey.url(), &receivers[1].option());
    let _survivor = start(&valkey.url(), &receivers[1].option());
    for (watched, receiver) in [&mut alone, &mut replica].into_iter().zip(&receivers) {
        spend(watched, "acme", 100);
        receiver.wait_for(2, Mood::Hangs);
        watched.limiter.process.stop(Signal::SIGKILL);
        receiver.set(Mood::Takes);
    }
    alone.limiter.start_again_with(&ENVIRONMENT);
    for receiver in &receivers {
        assert_eq!(
            ids(&receiver.wait_for(2, Mood::Takes)),
            ids(&receiver.wait_for(2, Mood::Hangs))
        );
    }
}

#[test]
fn events_for_a_dead_receiver_stop_at_the_limit_and_decisions_go_on() {
    let (valkey, receiver) = (Valkey::start(""), Receiver::start(Mood::Hangs));
    for store in ["memory".into(), valkey.url()] {
        let mut watched = start(&store, &receiver.option());
        for batch in 0..26 {
            let item = |n| item(&format!("{batch}-{n}"), Purpose::Charge(Millis::ZERO), 100);
            call(&watched, (0..100).map(item).collect());
        }
        wait_for_metric(&watched, "dropped_total 200");
        watched.limiter.process.wait_for("5000 events wait for the webhook", 1);
        assert_eq!(spend(&watched, "acme", 1).status.remaining, 99);
        assert!(watched.limiter.process.stop(Signal::SIGTERM).success());
    }
}

#[test]
fn without_the_option_no_event_is_stored() {
    let valkey = Valkey::start("");
    let mut watched = start(&valkey.url(), "");
    spend(&watched, "acme", 100);
    watched.limiter.process.stop(Signal::SIGTERM);
    assert_eq!(valkey.ask::<Vec<String>>("KEYS levee:1:ledger1:*").len(), 1);
    assert!(!valkey.ask::<bool>("EXISTS levee:1:set1:events"));
}

#[test]
fn levee_run_posts_what_was_admitted_and_shows_no_key() {
    let (receiver, origin, address) =
        (Receiver::start(Mood::Takes), Origin::start(), free_address());
    let folder = folder(POLICIES);
    let arguments = format!(
        "run --config levee.json --keys keys.json --workers 1 --upstream {} --listen {address} --admin {} {}",
        origin.address,
        free_address(),
        receiver.option()
    );
    let _run = Process::start(folder.command(&arguments).envs(ENVIRONMENT));
    wait_until("Envoy listens", || std::net::TcpStream::connect(address).is_ok());
    let use_up = |key, count| {
        for _ in 0..count {
            assert_eq!(send(address, &Request::get("/api").key(key)).status, 200);
        }
    };
    use_up("k-free", 79);
    use_up("k-pro", 80);
    assert_eq!(receiver.taken(1), ["acme 80% 80/100"]);
    assert!(!receiver.wait_for(1, Mood::Takes)[0].body.contains("k-pro"));
}

#[test]
fn without_a_usable_secret_or_url_the_limiter_does_not_start() {
    let (folder, receiver) = (folder(POLICIES), Receiver::start(Mood::Takes));
    let url = format!("http://{}/hidden", receiver.server.address);
    for (secret, url, message) in [
        ("", &*url, "LEVEE_WEBHOOK_SECRET is not set"),
        ("hidden", &url, "does not start with whsec_"),
        ("whsec_hidden!", &url, "is not base64"),
        ("whsec_hiddenAA", &url, "does not hold 24 to 64 bytes"),
        (SECRET, "/hidden", "--webhook is not an http"),
        (SECRET, &url.replace("http", "ftp"), "--webhook is not an http"),
        (SECRET, "http://127.0.0.1:99999/hidden", "--webhook is not an http"),
    ] {
        let (listen, admin) = (free_address(), free_address());
        let mut command = folder.command(&format!(
            "serve --config levee.json --keys keys.json --listen {listen} --admin {admin} --webhook {url}"
        ));
        let ran = Ran::of(command.env("LEVEE_TOKEN", TOKEN).env("LEVEE_WEBHOOK_SECRET", secret));
        assert!(ran.status != 0 && ran.err.contains(message), "{}", ran.err);
        assert!(!ran.err.contains("hidden"), "{}", ran.err);
    }
}
