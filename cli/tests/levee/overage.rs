//! `overage` in real Envoy, and in the commands that show it.

use axum::http::HeaderMap;
use levee_host_test::Request;
use levee_test_support::{Origin, free_address};

use crate::rig::{Folder, KEYS, Limiter, Ran, Site};

const POLICY: &str = r#"{"central": {"timeout": "10s"}, "policies": [
    {"name": "quota", "tier": "*", "limit": 1, "window": "366d", "overage": 2}]}"#;

#[test]
fn the_origin_sees_only_levee_s_own_mark_with_either_filter() {
    let origin = Origin::serve(async |headers: HeaderMap| {
        let marks = headers.iter().filter(|(name, _)| name.as_str().contains("overage"));
        marks.map(|(name, value)| format!("{name}={}", value.to_str().unwrap())).collect::<String>()
    });
    for uses_rls in [false, true] {
        let (rls, admin) = (free_address(), free_address());
        let limiter = Limiter::start_with(
            Folder::with(&[("levee.json", POLICY), ("keys.json", KEYS)]),
            &format!("--keys keys.json --rls {rls} --admin {admin}"),
            &[("LEVEE_ADMIN_TOKEN", "an-operator-s-token")],
        );
        let caller = if uses_rls {
            format!("--rls {rls}")
        } else {
            format!("--limiter {}", limiter.address)
        };
        let options = format!("{caller} --upstream {}", origin.address);
        let site = Site::exported_with(&options, POLICY, 1, |yaml, _| yaml);
        let forging =
            Request::get("/").header("x-levee-overage", "a").header("x_levee_overage", "b");
        let customer = forging.clone().key("k-pro");
        let hiding = Request::get("/").key("k-pro").header("connection", "x-levee-overage");
        let responses = [&customer, &customer, &hiding].map(|request| site.send(request));
        assert_eq!(
            responses.each_ref().map(|response| &*response.body),
            ["", "x-levee-overage=quota", "x-levee-overage=quota"]
        );
        assert_eq!(responses[1].number("x-ratelimit-overage"), Some(1));
        let statuses = [&customer, &forging, &forging].map(|request| site.send(request).status);
        assert_eq!(statuses, [429, 200, 429]);

        let mut usage = limiter.folder.command(&format!("usage acme --admin {admin}"));
        let table = Ran::of(usage.env("LEVEE_ADMIN_TOKEN", "an-operator-s-token")).succeeded();
        assert!(table.contains("2 in overage"), "{table}");
    }
}

#[test]
fn the_commands_that_describe_a_file_state_its_overage() {
    let folder = Folder::with(&[("levee.json", POLICY)]);
    for command in ["check levee.json", "export limits --config levee.json"] {
        let text = folder.levee(command).succeeded();
        assert!(text.contains("up to 2 more as overage"), "{text}");
    }
}
