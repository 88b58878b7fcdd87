//! What `levee top` shows of real proxies' traffic.

use std::time::Duration;

use levee_host_test::Request;
use levee_test_support::{Valkey, admitted, free_address, send, wait_until};
use serde_json::json;

use crate::admin::{ADMIN_TOKEN, PLANS, Watched};
use crate::rig::{KEYS, Site};

#[test]
fn a_scraper_that_one_replica_hears_of_shows_at_the_other_as_text_with_no_secret() {
    let valkey = Valkey::start("");
    let replicas = [(); 2].map(|()| Watched::start(KEYS, &format!("--store {}", valkey.url())));
    let site = replicas[0].limiter.site(PLANS, 1);
    let scraper = "scraper/1.0 <b>\u{202e}";
    for number in 1..=25 {
        let request = Request::get(format!("/users/{number}/k-free?token=s3cret")).key("k-free");
        site.send(&request.from(&format!("127.0.{number}.1")).header("user-agent", scraper));
    }
    wait_until("the other replica shows it", || replicas[1].json("top")["requests"] == 25);

    let top = replicas[1].json("top");
    assert_eq!(
        top["user_agents"]["busiest"],
        json!([{"name": scraper, "requests": 25, "share": 1.0, "share_before": null, "is_exact": true,
            "rule_target": {"when": [format!("header:user-agent={scraper}")]}}])
    );
    assert_eq!(top["totals"]["networks.busiest"], 25);
    assert_eq!(replicas[1].json("top --limit 1000")["totals"], json!({}));
    let text = replicas[1].run("top --limit 2").succeeded();
    for shown in
        ["25 requests since", "Busiest networks (2 of 25", "100%  /users/*/*", "<b>\\u{202e}"]
    {
        assert!(text.contains(shown), "{shown} in {text}");
    }
    let all = text + &top.to_string();
    assert!(!["s3cret", "k-free", "No traffic"].iter().any(|hidden| all.contains(hidden)), "{all}");

    replicas[1].run("top --limit 1001").failed(2, "1001");
    let request = Request::get("/api/top?limit=0").host("127.0.0.1");
    let answer =
        send(replicas[1].admin, &request.header("authorization", format!("Bearer {ADMIN_TOKEN}")));
    assert!(answer.status == 400 && answer.body.contains("from 1 to 1000"), "{}", answer.body);
}

#[test]
fn an_idle_proxy_is_healthy_and_one_that_has_stopped_is_a_problem() {
    let watched = Watched::start(KEYS, "--store memory");
    let site = watched.limiter.site(PLANS, 1);
    wait_until("the proxy shows", || watched.json("top")["proxies"][0]["state"] == "idle");
    assert_eq!(watched.json("top")["problems"], json!([]));
    assert!(watched.run("top").succeeded().starts_with("No traffic has been reported since"));
    drop(site);
    wait_until("it is gone", || watched.json("top")["proxies"][0]["state"] == "gone");
    assert!(watched.run("top").succeeded().starts_with("Problem: the proxy levee "));
}

#[test]
fn an_idle_proxy_shows_at_another_replica_and_then_causes_no_writes() {
    let valkey = Valkey::start("");
    let replicas = [(); 2].map(|()| Watched::start(KEYS, &format!("--store {}", valkey.url())));
    let _site = replicas[0].limiter.site(PLANS, 1);
    wait_until("the proxy shows", || replicas[1].json("top")["proxies"][0]["state"] == "idle");
    let stored = || valkey.ask::<Vec<Vec<u8>>>("MGET levee:1:board levee:1:board-detail1");
    let before = stored();
    std::thread::sleep(Duration::from_secs(5));
    assert!(stored() == before);
}

#[test]
fn an_account_that_is_given_more_leaves_the_list_without_sending_another_request() {
    let watched = Watched::start(KEYS, "--store memory");
    let site = watched.limiter.site(PLANS, 1);
    let left = || watched.json("top")["near_quota"][0]["remaining"].as_u64();
    watched.run("override acme quota 2").succeeded();
    assert_eq!(admitted(site.address, 2, &Request::get("/api").key("k-pro")), 2);
    assert_eq!(left(), Some(0));
    watched.run("override acme quota 50").succeeded();
    assert_eq!(left(), None);

    assert_eq!(admitted(site.address, 3, &Request::get("/api").key("k-free")), 3);
    assert_eq!(left(), Some(0));

    watched.limiter.folder.write("levee.json", PLANS.replace("2h", "3h"));
    wait_until("the file is reloaded", || {
        watched.json("top")["proxies"][0]["has_same_file"] == false
    });
    assert_eq!(left(), Some(0));
    watched.limiter.folder.write("levee.json", PLANS.replace(r#""limit": 3,"#, r#""limit": 30,"#));
    wait_until("it is no longer near", || left().is_none());
}

#[test]
fn requests_over_rls_are_broken_down_by_what_their_descriptors_have() {
    let rls = free_address();
    let watched = Watched::start(KEYS, &format!("--store memory --rls {rls}"));
    watched.limiter.folder.write("levee.json", PLANS.replace("203.0.113.0/24", "127.0.9.0/24"));
    wait_until("the file is reloaded", || watched.json("usage 127.0.9.1")["access"] == "denied");
    let site = Site::exported_with(&format!("--rls {rls}"), PLANS, 1, |yaml, _| yaml);
    assert_eq!(admitted(site.address, 3, &Request::get("/api").key("k-pro")), 3);
    assert_eq!(admitted(site.address, 1, &Request::get("/a/1?b=c").from("127.0.9.1")), 0);

    let top = watched.json("top");
    assert_eq!((&top["requests"], &top["denied"]), (&json!(4), &json!(1)));
    assert_eq!(top["refused"][0]["client"], "127.0.9.1");
    assert_eq!(top["networks"]["refused"][0]["name"], "127.0.9.0/24");
    assert_eq!(top["paths"]["refused"][0]["name"], "/a/*");
    assert_eq!(top["paths"]["busiest"][0]["share"], 0.75);
    assert_eq!(top["user_agents"]["busiest"], json!([]));
}
