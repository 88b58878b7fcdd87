//! A limiter with no traffic: what it sends to Redis, and what its health checks say.

use std::time::Duration;

use levee_host_test::Request;
use levee_test_support::{Connection, Valkey, free_address, send, wait_until};

use crate::rig::Site;
use crate::rls::serve;
use crate::stores::{Replicas, request};

#[test]
fn an_idle_limiter_sends_redis_next_to_nothing_however_often_its_health_is_checked() {
    let valkey = Valkey::start("");
    let replicas = Replicas::start(1, &format!("--store {}", valkey.url()));
    wait_until("it has joined the board", || valkey.ask("EXISTS levee:1:board"));
    valkey.ask::<()>("CONFIG RESETSTAT");
    for _ in 0..30 {
        assert_eq!(send(replicas.limiters[0].address, &Request::get("/healthz")).status, 200);
        std::thread::sleep(Duration::from_millis(100));
    }
    // Valkey also counts the reset, and the commands inside a script.
    let commands = valkey.stat("total_commands_processed");
    assert!(commands <= 10.0, "{}", valkey.ask::<String>("INFO commandstats"));
}

#[test]
fn an_idle_limiter_follows_a_failover_before_any_request_needs_it() {
    let [mut primary, replica, sentinel] = Valkey::with_sentinel();
    let replicas =
        Replicas::start(1, &format!("--store redis+sentinel://{}/main", sentinel.address));
    primary.kill();
    // Sentinel closes the replica's connections as it promotes it.
    wait_until("the replica is promoted", || {
        replica.try_ask::<String>("INFO replication").is_ok_and(|info| info.contains("role:master"))
    });
    replica.ask::<()>("CONFIG RESETSTAT");
    wait_until("the limiter writes to it, and is healthy", || {
        replica.ask::<String>("INFO commandstats").contains("cmdstat_evalsha")
            && send(replicas.limiters[0].address, &Request::get("/healthz")).status == 200
    });
    assert_eq!(replicas.rule(&request("a", &["fixed"])).status.remaining, 49);
}

const POLICY: &str = r#"{"policies": [{"scope": "central", "limit": 9, "window": "1m"}]}"#;

#[test]
fn envoy_s_grpc_health_check_follows_the_store_of_an_idle_limiter() {
    let mut valkey = Valkey::start("");
    let (_limiter, rls) = serve(POLICY, &format!("--store {}", valkey.url()));
    let site = Site::exported_with(&format!("--rls {rls}"), POLICY, 1, |yaml, _| {
        let mut bootstrap: serde_json::Value = serde_norway::from_str(&yaml).unwrap();
        let clusters = bootstrap["static_resources"]["clusters"].as_array_mut().unwrap();
        let cluster = clusters.iter_mut().find(|cluster| cluster["name"] == "levee").unwrap();
        cluster["health_checks"] = serde_json::json!([{
            "timeout": "5s", "interval": "0.02s", "no_traffic_interval": "0.02s",
            "unhealthy_threshold": 1, "healthy_threshold": 1, "grpc_health_check": {}}]);
        bootstrap.to_string()
    });
    let stat = |name| site.envoy.stat(&format!("cluster.levee.{name}")).unwrap();
    // That is more checks than one connection without the token may make.
    wait_until("checks pass", || stat("health_check.success") > 70);
    assert_eq!(stat("health_check.failure"), 0);
    valkey.kill();
    wait_until("it is unhealthy", || stat("membership_healthy") == 0);
    valkey.start_again();
    wait_until("it is healthy", || stat("membership_healthy") == 1);
}

#[test]
fn a_grpc_health_check_needs_no_token_and_knows_only_the_services_that_are_served() {
    let (folder, port) = (crate::rig::Folder::with(&[("levee.json", POLICY)]), free_address());
    let options = format!("--rls 0.0.0.0:{}", port.port());
    let _limiter = crate::rig::Limiter::start_in(folder, &options);
    let check = |service: &str| {
        let message = [&[0x0a, service.len() as u8], service.as_bytes()].concat();
        let request = Request::new("POST", "/grpc.health.v1.Health/Check");
        let (answer, body) =
            Connection::open(port, None).exchange(&request, &levee::wire::rls::frame(&message));
        levee::wire::rls::unframe(&body).map(Vec::from).ok_or(answer.number("grpc-status"))
    };
    let serving = Ok(vec![0x08, 1]);
    assert_eq!(check(""), serving);
    assert_eq!(check("envoy.service.ratelimit.v3.RateLimitService"), serving);
    assert_eq!(check("other"), Err(Some(5)));
}
