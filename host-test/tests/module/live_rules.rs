//! How proxies follow the blocks, throttles and overrides that an operator adds.

use levee::Millis;
use levee::account::AccountId;
use levee::wire::live::{Effect, NewLimit, Rate, Target};
use levee_host_test::{Harness, Request, Setup};

use crate::{KEYS, file, from, millis, seconds, two_plans, with_key};

const HOURLY: &str = r#""name": "hourly", "limit": 100, "window": "1h""#;
const CENTRAL: &str = r#""central": {},"#;

fn fleet(file: String) -> Harness {
    Setup::new(file).keys(KEYS).proxies(2).workers(2).live_rules().start().unwrap()
}

fn network(text: &str) -> Target {
    Target::Network(text.parse().unwrap())
}

fn scraper() -> Target {
    Target::When(vec![("header:user-agent".into(), "*scrapy*".into())])
}

/// Adds a rule that lasts a minute, and gives it the five seconds that it may take to reach every worker.
fn add(fleet: &mut Harness, effect: Effect) {
    fleet.add_rule(effect, seconds(60));
    fleet.advance(seconds(5));
}

/// The status on each worker of each proxy.
fn everywhere(fleet: &mut Harness, request: &Request) -> [u16; 4] {
    [(0, 0), (0, 1), (1, 0), (1, 1)]
        .map(|(proxy, worker)| fleet.send(request.clone().on_proxy(proxy).on_worker(worker)).status)
}

#[test]
fn a_block_reaches_every_worker_and_outlasts_an_outage_a_reload_and_a_trap_until_it_ends() {
    let mut fleet = fleet(file(CENTRAL, HOURLY));
    let blocked = from("203.0.113.9");
    add(&mut fleet, Effect::Block(network("203.0.113.0/24")));
    assert_eq!(everywhere(&mut fleet, &blocked), [403; 4]);
    assert_eq!(everywhere(&mut fleet, &from("203.0.114.9")), [200; 4]);

    fleet.kill_limiter();
    fleet.reload_proxies(file(CENTRAL, &HOURLY.replace("100", "200"))).unwrap();
    fleet.crash_worker(0, 0);
    assert_eq!(everywhere(&mut fleet, &blocked), [403; 4]);
    fleet.advance(seconds(54));
    assert_eq!(everywhere(&mut fleet, &blocked), [403; 4]);
    fleet.advance(seconds(2));
    assert_eq!(everywhere(&mut fleet, &blocked), [200; 4]);
}

#[test]
fn a_proxy_asks_once_for_all_of_its_workers() {
    let mut proxy = Setup::new(file(CENTRAL, HOURLY)).workers(8).live_rules().start().unwrap();
    proxy.advance(seconds(60));
    assert!((30..=31).contains(&proxy.limiter_calls()), "{}", proxy.limiter_calls());
}

#[test]
fn a_throttle_counts_each_address_and_keeps_its_count_as_other_rules_come() {
    let mut fleet = fleet(file(CENTRAL, HOURLY));
    add(&mut fleet, Effect::Throttle(scraper(), Rate { limit: 3, window: Millis::HOUR }));
    let request = |address| from(address).header("user-agent", "Scrapy/2.1").on_proxy(0);
    assert_eq!(fleet.admitted(5, &request("198.51.100.1")), 3);
    add(&mut fleet, Effect::Block(network("203.0.113.0/24")));
    assert_eq!(fleet.admitted(5, &request("198.51.100.1")), 0);
    assert_eq!(fleet.admitted(5, &request("198.51.100.2")), 3);
    assert_eq!(fleet.admitted(5, &from("198.51.100.1")), 5);
    fleet.advance(seconds(1));
    assert_eq!(fleet.counter("levee.policy.live-rules.refused"), Some(9));
}

#[test]
fn shadow_mode_turns_throttles_off_and_leaves_blocks_on() {
    let mut fleet = fleet(file(r#""central": {}, "mode": "shadow","#, HOURLY));
    add(
        &mut fleet,
        Effect::Throttle(network("192.0.2.0/24"), Rate { limit: 1, window: Millis::HOUR }),
    );
    add(&mut fleet, Effect::Block(scraper()));
    assert_eq!(fleet.admitted(9, &Request::get("/")), 9);
    assert_eq!(fleet.send(Request::get("/").header("user-agent", "scrapy")).status, 403);
}

#[test]
fn exempt_wins_over_a_block() {
    let mut fleet = fleet(file(r#""exempt": ["192.0.2.7", "account:acme"],"#, HOURLY));
    add(&mut fleet, Effect::Block(network("192.0.2.0/24")));
    assert_eq!(everywhere(&mut fleet, &from("192.0.2.7")), [200; 4]);
    assert_eq!(everywhere(&mut fleet, &with_key("pro")), [200; 4]);
    assert_eq!(everywhere(&mut fleet, &with_key("free-1")), [403; 4]);
}

#[test]
fn a_blocked_account_is_refused_under_each_of_its_keys_on_every_route() {
    let mut fleet = fleet(two_plans("", 100, 100, r#""route": "/api", "window": "1h""#));
    add(&mut fleet, Effect::Block(Target::Account(AccountId::of(b"ann"))));
    for (key, status) in [("free-1", 403), ("free-2", 403), ("pro", 200)] {
        assert_eq!(everywhere(&mut fleet, &with_key(key)), [status; 4], "{key}");
    }
}

#[test]
fn an_override_multiplies_the_account_s_own_limit_in_either_scope() {
    for scope in ["proxy", "central"] {
        let fields = format!(r#""window": "1h", "scope": "{scope}""#);
        let mut fleet = fleet(two_plans(r#""overrides": {"ann": {"p": 4}},"#, 3, 9, &fields));
        let (account, policy) = (AccountId::of(b"ann"), "p".into());
        add(&mut fleet, Effect::Override { account, policy, limit: NewLimit::Percent(200) });
        assert_eq!(fleet.admitted(20, &with_key("free-1").on_proxy(0)), 8, "{scope}");
    }
}

#[test]
fn an_unblock_lifts_a_penalty_once_and_the_limit_still_applies() {
    let mut fleet = fleet(file(CENTRAL, r#""limit": 2, "window": "1h", "penalty": "1d""#));
    let office = from("203.0.113.9").on_proxy(1);
    assert_eq!(fleet.admitted(4, &office), 2);
    add(&mut fleet, Effect::Unblock(network("203.0.113.0/24")));
    assert_eq!(fleet.admitted(4, &office), 2);
    fleet.crash_worker(1, 0);
    add(&mut fleet, Effect::Block(scraper()));
    assert_eq!(fleet.admitted(4, &office), 0);
}

/// Sends a new key every 100 ms for five seconds, so that some wait for their lookup while the rules change.
fn statuses_of_slow_lookups(fleet: &mut Harness) -> Vec<u16> {
    let mut tickets = Vec::new();
    for number in 0..50 {
        tickets.push(fleet.begin(with_key(&format!("key-{number}"))));
        fleet.advance(seconds(1) / 10);
    }
    tickets.into_iter().map(|ticket| fleet.finish(ticket).status).collect()
}

/// A proxy whose keys endpoint takes a second to tell that each key is acme's.
fn proxy_with_slow_lookups() -> Harness {
    let key = |number| format!(r#"{{"key": "key-{number}", "account": "acme", "tier": "pro"}}"#);
    let keys = format!(r#"{{"keys": [{}]}}"#, (0..50).map(key).collect::<Vec<_>>().join(","));
    let file = file(r#""central": {"timeout": "2s"},"#, HOURLY);
    let mut proxy = Setup::new(file).keys(keys).live_rules().start().unwrap();
    proxy.set_lookup_delay(seconds(1)..=seconds(1));
    proxy
}

#[test]
fn a_request_that_waits_is_not_refused_by_a_new_rule_for_someone_else() {
    let mut proxy = proxy_with_slow_lookups();
    add(&mut proxy, Effect::Block(Target::Account(AccountId::of(b"ann"))));
    proxy.add_rule(Effect::Block(network("203.0.113.0/24")), seconds(60));
    assert_eq!(statuses_of_slow_lookups(&mut proxy), [200; 50]);
    assert_eq!(proxy.send(from("203.0.113.9")).status, 403);
}

#[test]
fn a_request_that_waits_is_still_refused_by_its_rule_when_another_rule_ends() {
    let mut proxy = proxy_with_slow_lookups();
    proxy.add_rule(Effect::Block(network("203.0.113.0/24")), seconds(8));
    proxy.add_rule(Effect::Block(Target::Account(AccountId::of(b"acme"))), seconds(600));
    proxy.advance(seconds(5));
    assert_eq!(statuses_of_slow_lookups(&mut proxy), [403; 50]);
    assert_eq!(proxy.send(from("203.0.113.9")).status, 200);

    // By now a new rule can take the position of the one that ended.
    proxy.advance(seconds(70));
    add(&mut proxy, Effect::Block(scraper()));
    assert_eq!(proxy.send(Request::get("/").header("user-agent", "scrapy")).status, 403);
    assert_eq!(proxy.send(with_key("key-0")).status, 403);
    assert_eq!(proxy.send(from("203.0.113.9")).status, 200);
}

#[test]
fn an_override_ends_for_a_proxy_that_has_the_limiter_s_former_file() {
    let mut fleet = fleet(two_plans("", 3, 9, r#""window": "1h""#));
    let (account, policy) = (AccountId::of(b"ann"), "p".into());
    add(&mut fleet, Effect::Override { account, policy, limit: NewLimit::Unlimited });
    fleet.reload_limiter(two_plans("", 4, 9, r#""window": "1h""#)).unwrap();
    assert_eq!(fleet.admitted(20, &with_key("free-1")), 20);
    fleet.advance(seconds(60));
    assert_eq!(fleet.admitted(20, &with_key("free-1")), 4);
}

#[test]
fn a_request_is_billed_once_if_only_the_limiter_knows_of_an_unlimited_account_s_new_limit() {
    let fields = r#""name": "p", "tier": "pro", "limit": "unlimited", "window": "month""#;
    let mut fleet = fleet(file("", fields));
    fleet.advance(seconds(5));
    let (account, policy) = (AccountId::of(b"acme"), "p".into());
    fleet.add_rule(Effect::Override { account, policy, limit: NewLimit::Units(100) }, seconds(60));
    assert_eq!(fleet.admitted(20, &with_key("pro")), 20);
    fleet.advance(seconds(20));
    assert_eq!(fleet.billed("acme", "p")[0].used(), 20);
}

#[test]
fn what_an_unlimited_account_is_served_until_an_override_arrives_is_no_overage() {
    let fields = r#""name": "p", "tier": "pro", "limit": "unlimited", "window": "month""#;
    let mut fleet = fleet(file("", fields));
    fleet.advance(seconds(5));
    assert_eq!(fleet.admitted(20, &with_key("pro")), 20);
    let (account, policy) = (AccountId::of(b"acme"), "p".into());
    fleet.add_rule(Effect::Override { account, policy, limit: NewLimit::Units(0) }, seconds(60));
    assert_eq!(fleet.admitted(20, &with_key("pro")), 20);
    fleet.advance(seconds(20));
    assert_eq!(fleet.admitted(20, &with_key("pro")), 0);
    let period = &fleet.billed("acme", "p")[0];
    assert_eq!((period.used(), period.overage()), (40, 0));
}

#[test]
fn a_late_call_is_billed_if_only_the_limiter_knows_that_the_account_is_unlimited() {
    let fields = r#""name": "p", "tier": "pro", "limit": 900, "window": "month", "strict": true"#;
    let mut fleet = fleet(file("", fields));
    assert_eq!(fleet.admitted(4, &with_key("pro")), 4);
    fleet.advance(seconds(5));
    fleet.set_delay(millis(100)..=millis(100));
    let (account, policy) = (AccountId::of(b"acme"), "p".into());
    fleet.add_rule(Effect::Override { account, policy, limit: NewLimit::Unlimited }, seconds(60));
    // Some of these wait for the limiter just as their worker hears of the rule.
    for _ in 0..800 {
        fleet.begin(with_key("pro"));
        fleet.advance(millis(10));
    }
    fleet.advance(seconds(20));
    assert_eq!(fleet.billed("acme", "p")[0].used(), 804);
}
