//! The busiest and most refused networks, user agents and paths, and what a rule would have matched.

use levee::account::AccountId;
use levee::wire::live::Target;
use levee_central::summary::overview::{Overview, RuleTarget, ShareRow};

use super::*;

const ROOMY: &str = r#""limit": 100000, "window": "1h""#;
const BROWSER: &str = "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0";
const SCRAPER: &str = "python-requests/2.32.3";

fn reporting(fields: &str) -> String {
    file(r#""central": {},"#, fields)
}

/// Each second has 10 requests of browsers, and `scraping` of a scraper that never uses a network twice.
fn run(fleet: &mut Harness, seconds: std::ops::Range<u32>, scraping: u32) {
    for second in seconds {
        for number in 0..10 {
            fleet.send(from(&format!("198.51.100.{number}")).header("user-agent", BROWSER));
        }
        for number in (0..scraping).map(|nth| second * scraping + nth) {
            let request = Request::get(format!("/products/{number}?page=2"));
            let peer = stranger(number << 8).peer;
            fleet.send(Request { peer, ..request }.header("user-agent", SCRAPER));
        }
        fleet.advance(super::seconds(1));
    }
}

fn when(part: &str, value: &str) -> Target {
    Target::When(vec![(part.into(), value.into())])
}

#[test]
fn a_scraper_on_many_addresses_stands_out_within_seconds_and_stays_out_of_its_own_baseline() {
    let mut fleet = fleet(reporting(ROOMY));
    run(&mut fleet, 0..10, 0);
    assert_eq!(fleet.top().user_agents.busiest[0].share_before, None);
    run(&mut fleet, 10..55, 0);
    run(&mut fleet, 55..62, 100);

    let top = fleet.top();
    let [scraper, browser] = &top.user_agents.busiest[..] else { panic!("two user agents") };
    assert_eq!((&*scraper.name, scraper.share_before), (SCRAPER, Some(0.0)));
    assert_eq!((&*browser.name, browser.share_before), (BROWSER, Some(1.0)));
    assert!(scraper.share > 0.5 && !scraper.is_exact, "{}", scraper.share);
    assert_eq!(top.paths.busiest[0].name, "/products/*");
    assert_eq!(top.networks.busiest[0].name, "198.51.100.0/24");

    run(&mut fleet, 62..1_500, 10);
    let top = fleet.top();
    let scraper = top.user_agents.busiest.iter().find(|row| row.name == SCRAPER).unwrap();
    assert_eq!(scraper.share_before, Some(0.0));
    assert!((scraper.share - 0.5).abs() < 0.05, "{}", scraper.share);
    // In the end, lasting traffic is normal.
    run(&mut fleet, 1_500..2_500, 1);
    let top = fleet.top();
    assert!(top.user_agents.busiest[1].share_before > Some(0.4));
}

#[test]
fn the_most_refused_are_shares_of_the_refused_requests() {
    let mut fleet = Harness::new(reporting(r#""limit": 5, "window": "1h", "route": "/login""#));
    fleet.admitted(10, &from("192.0.2.1"));
    for (address, times) in [("2001:db8:1:2::1", 11), ("2001:db8:1:3::1", 8), ("203.0.113.9", 8)] {
        fleet.admitted(times, &Request::get("/login").from(address));
    }
    fleet.advance(seconds(4));
    let top = fleet.top();
    let rows: Vec<_> = (top.networks.refused.iter())
        .map(|row| (&*row.name, row.requests, row.share, row.is_exact))
        .collect();
    assert_eq!(rows, [("2001:db8:1::/48", 9, 0.75, true), ("203.0.113.0/24", 3, 0.25, true)]);
    let target = RuleTarget::Targets(vec!["2001:db8:1::/48".into()]);
    assert_eq!(top.networks.refused[0].rule_target, Some(target));
    assert_eq!((&*top.paths.refused[0].name, top.paths.refused.len()), ("/login", 1));
    assert_eq!(top.user_agents.refused[0].name, "(none)");
}

/// Checks the one row that the request makes, and that a policy with its rule denies the request.
fn check_row(request: &Request, list: fn(Overview) -> Vec<ShareRow>, name: &str, has_rule: bool) {
    let mut proxy = Harness::new(reporting(ROOMY));
    proxy.send(request);
    proxy.advance(seconds(1));
    let row = list(proxy.top()).remove(0);
    assert_eq!((&*row.name, row.rule_target.is_some()), (name, has_rule));
    if let Some(RuleTarget::When(conditions)) = row.rule_target {
        let (part, value) = conditions[0].split_once('=').unwrap();
        let deny = serde_json::json!({"policies": [{"action": "deny", "when": {part: value}}]});
        let others = Request::get("/elsewhere").header("user-agent", "other");
        let answers = statuses(&mut Harness::new(deny.to_string()), [request.clone(), others]);
        assert_eq!(answers, [403, 200], "{name}");
    }
}

#[test]
fn a_path_is_shown_without_ids_or_secrets_and_its_rule_matches_it() {
    let long = "/section".repeat(1_000);
    for (path, name, has_rule) in [
        ("/?token=secret", "/", true),
        ("/Users/123/posts;jsessionid=abc#top", "/users/*/posts", true),
        ("/v2beta1/oauth2//getUserById/", "/v2beta1/oauth2/getuserbyid", true),
        ("/orders/6f1e4c1a-52b7-4d0e-9a31-0c5d2f7b8e11", "/orders/*", true),
        ("/unsubscribe/ann%40example.com", "/unsubscribe/*", true),
        ("/reset/qZxWvUtSrp/confirm", "/reset/*/confirm", true),
        ("/reset/qzxwvutsrpqzxwvutsrpq", "/reset/*", true),
        ("/search%3Ftoken=secret/x", "/*/x", true),
        ("/feed/my-own-key.xml", "/feed/*", true),
        ("/caf%C3%A9/a%FFb/%1B", "/café/a*b/*", true),
        ("/123/456", "/*/*", false),
        (&long, &format!("{}*", &long[..199]), true),
    ] {
        check_row(&Request::get(path).key("my-own-key"), |top| top.paths.busiest, name, has_rule);
    }
}

#[test]
fn a_user_agent_is_shown_without_secrets_and_cannot_widen_its_own_rule() {
    let long = "Long/1.0 ".repeat(1_000);
    for (sent, name, has_rule) in [
        (BROWSER, BROWSER, true),
        ("Bot/2.1 (+mailto:bot@example.com)", "Bot/2.1 (+mailto:bot@example.com)", true),
        ("sdk/1 (key my-own-key)", "sdk/1 (key *)", true),
        ("app/3 id=0c5d2f7b8e116f1e4c1a52b7", "app/3 id=*", true),
        ("tab\there", "tab*here", true),
        ("Mozilla*", "Mozilla*", false),
        ("0c5d2f7b8e116f1e4c1a52b7", "*", false),
        (&long, &format!("{}*", &long[..199]), true),
    ] {
        let request = Request::get("/").key("my-own-key").header("user-agent", sent);
        check_row(&request, |top| top.user_agents.busiest, name, has_rule);
    }
}

#[test]
fn names_that_never_repeat_take_no_more_memory() {
    let mut proxy = Harness::new(reporting(r#""key": "global", "limit": 0, "window": "1m""#));
    let mut spray = |numbers: std::ops::Range<u32>| {
        for number in numbers {
            let word: String =
                number.to_string().bytes().map(|digit| (digit + 49) as char).collect();
            let request = Request::get(format!("/{word}").repeat(500));
            let request = request.header("user-agent", format!("{word} ").repeat(500));
            proxy.send(Request { peer: stranger(number << 8).peer, ..request });
            proxy.advance(millis(20));
        }
        proxy.module_memory()
    };
    assert_eq!(spray(10_000..11_000), spray(11_000..14_000));
    assert!(proxy.top().totals["user_agents.refused"] <= 8 * 50);
}

#[test]
fn what_a_rule_would_have_matched_is_told_only_where_it_is_known() {
    let mut fleet = fleet(reporting(&format!(r#"{ROOMY}, "tier": "*""#)));
    fleet.admitted(6, &from("203.0.113.7").header("user-agent", SCRAPER));
    fleet.admitted(3, &Request::get("/users/1").from("203.0.113.8").key("pro"));
    fleet.send(from("192.0.2.1").header("user-agent", BROWSER));
    fleet.advance(seconds(4));

    let network = |text: &str| Target::Network(text.parse().unwrap());
    let account = |name: &str| Target::Account(AccountId::of(name.as_bytes()));
    let two_parts = Target::When(vec![("path".into(), "/".into()), ("ip".into(), "::1".into())]);
    for (target, expected) in [
        (network("203.0.0.0/16"), Some((9, true))),
        (network("203.0.113.8/32"), Some((3, true))),
        (network("198.51.100.0/24"), Some((0, true))),
        (when("header:user-agent", "*PYTHON*"), Some((6, true))),
        (when("path", "/users/*"), Some((3, true))),
        (when("path", "/login"), Some((0, true))),
        (when("path", "/users/*/"), Some((3, true))),
        (when("path", "/login/.."), Some((7, true))),
        (account("acme"), Some((3, false))),
        (account("ann"), None),
        (when("path", "/users/1"), None),
        (when("header:cf-ipcountry", "FR"), None),
        (two_parts, None),
    ] {
        let matched = fleet.matched(&target);
        assert!(matched.is_none_or(|matched| matched.of == 10));
        assert_eq!(
            matched.map(|matched| (matched.requests, matched.is_exact)),
            expected,
            "{target:?}"
        );
    }

    run(&mut fleet, 0..10, 200);
    fleet.advance(seconds(4));
    let scraper = fleet.matched(&when("header:user-agent", SCRAPER)).unwrap();
    assert!(scraper.requests.abs_diff(2_006) < 100 && scraper.of == 2_110 && !scraper.is_exact);
    // Most of the scraper's networks were too rare to keep.
    assert_eq!(fleet.matched(&network("32.0.0.0/8")), None);
    assert_eq!(fleet.matched(&when("header:user-agent", "unseen")), None);
}
