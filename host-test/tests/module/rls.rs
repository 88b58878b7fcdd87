//! `central.protocol: "rls"`, against the limiter's own front end.

use levee_host_test::Outage;
use serde_json::json;

use super::*;

const RLS: &str = r#""central": {"protocol": "rls"},"#;

#[test]
fn tiers_come_from_a_token_and_usage_is_that_of_the_native_protocol() {
    let file = |central: &str| {
        two_plans(
            &format!(r#"{central} "identity": {{"account": "claim:sub", "tier": "claim:plan"}},"#),
            2,
            50,
            MONTHLY,
        )
    };
    let mut proxy = fleet(file(""));
    let pro = Request::get("/").claims(json!({"sub": "acme", "plan": "pro"}));
    assert_eq!(proxy.admitted(20, &pro) + proxy.admitted(1, &Request::get("/")), 21);
    proxy.reload(file(RLS)).unwrap();
    assert_eq!(
        at_once(&mut proxy, 2_000, &pro).iter().filter(|answer| answer.forwarded).count(),
        30
    );
    assert_eq!(proxy.send(&pro).number("retry-after"), Some(31 * 86_400));
    assert_eq!(proxy.admitted(5, &Request::get("/")), 1);
}

#[test]
fn a_free_request_makes_no_call_and_tags_and_shadows_refuse_nobody() {
    let fields = r#""name": "p", "scope": "central", "limit": 1, "window": "1h", "cost": {"routes": {"/free": 0}}"#;
    for (extra, tags, shadows) in [(r#""action": "tag""#, 1, 0), (r#""mode": "shadow""#, 0, 1)] {
        let mut proxy = Harness::new(file(RLS, &format!("{fields}, {extra}")));
        assert_eq!((proxy.admitted(5, &Request::get("/free")), proxy.limiter_calls()), (5, 0));
        let [_, second] = [(); 2].map(|()| proxy.send(Request::get("/")));
        assert_eq!((second.status, second.tags.len(), second.shadow.len()), (200, tags, shadows));
    }
}

#[test]
fn every_outage_falls_back_to_what_was_left_and_nothing_is_charged_afterwards() {
    for outage in Outage::ALL {
        let mut proxy = Harness::new(file(
            RLS,
            r#""name": "p", "scope": "central", "limit": 10, "window": "1d""#,
        ));
        assert_eq!(proxy.admitted(4, &Request::get("/")), 4);
        proxy.set_outage(Some(outage));
        assert_eq!(proxy.admitted(20, &Request::get("/")), 6, "{outage:?}");
        proxy.set_outage(None);
        proxy.advance(seconds(2));
        let unheard = usize::from(matches!(outage, Outage::AnswersLost | Outage::Reset));
        assert_eq!(proxy.admitted(20, &Request::get("/")), 6 - unheard, "{outage:?}");
    }
}

#[test]
fn a_wrong_domain_is_named_in_the_log() {
    let file = |domain| {
        file(
            &format!(r#""central": {{"protocol": "rls", "domain": "{domain}"}},"#),
            &format!(r#"{ONE_A_MINUTE}, "scope": "central""#),
        )
    };
    let mut proxy = Harness::new(file("a"));
    proxy.reload_limiter(file("b")).unwrap();
    assert_eq!(proxy.admitted(3, &Request::get("/")), 1);
    proxy.advance(seconds(1));
    assert!(proxy.logs().concat().contains("central.domain"));
}

#[test]
fn the_filter_reads_the_body_and_sends_only_its_hash_and_its_cost() {
    let fields = r#""name": "p", "route": "/batch", "scope": "central", "key": "body:user",
        "cost": {"items": "body:ids"}, "limit": 5, "window": "1h""#;
    let mut proxy = Harness::new(file(RLS, fields));
    let batch = |(user, items)| {
        Request::post("/batch", json!({"user": user, "ids": vec![0; items]}).to_string())
    };
    let batches = [("ann", 3), ("ANN", 3), ("bob", 5), ("ann", 2), ("ann", 1)].map(batch);
    assert_eq!(statuses(&mut proxy, batches), [200, 429, 200, 200, 429]);
    proxy.advance(seconds(1));
    assert_eq!(proxy.counter("levee.central.decided_alone"), Some(0));
}

#[test]
fn a_cost_that_a_model_reports_is_rejected() {
    let fields = r#""scope": "central", "cost": {"llm": "tokens"}, "limit": 5000, "window": "1h""#;
    let reason = levee_host_test::Setup::new(file(RLS, fields)).start().err().unwrap().0;
    assert!(reason.contains(r#"cost cannot be honoured with the protocol "rls""#), "{reason}");
}

#[test]
fn a_socket_s_next_messages_use_what_was_charged_ahead() {
    let fields = r#""name": "p", "unit": "websocket_message", "scope": "central", "limit": 400, "window": "day""#;
    let mut proxy = Harness::new(file(RLS, fields));
    proxy.set_delay(millis(15)..=millis(15));
    let socket = proxy.open_socket(Request::websocket("/")).unwrap();
    for _ in 0..40 {
        for _ in 0..2 {
            proxy.client_sends(&socket, levee_host_test::frame::message("hello").repeat(5));
            proxy.advance(millis(10));
        }
        proxy.advance(millis(500));
    }
    assert_eq!(socket.messages_at_origin(), 400);
}
