//! The example that has every kind of limit, in real Envoy with two limiters on Valkey.

use std::time::Duration;

use levee_host_test::Request;
use levee_test_support::company::Company;
use levee_test_support::company::traffic::{BLOCKED_ADDRESS, burst, under_traffic};
use levee_test_support::{allow_open_files, send, wait_until};

use crate::rig::is_native;

#[test]
fn every_kind_of_limit_works_at_once_and_the_export_matches_what_the_origin_served() {
    allow_open_files(16_384);
    let company = Company::start(env!("CARGO_BIN_EXE_levee").as_ref(), is_native());
    let statuses = under_traffic(company.address, || {
        company.admin(&format!("block {BLOCKED_ADDRESS} --force"));
        let blocked = Request::get("/").header("x-forwarded-for", BLOCKED_ADDRESS);
        wait_until("the block holds", || send(company.address, &blocked).status == 403);
        company.reload(1);
        let statuses = burst(company.address, 0);
        assert!(statuses.iter().all(|status| [200, 429, 503].contains(status)), "{statuses:?}");
        for policy in ["probing.refused", "stuffing.refused", "rate.refused", "pages.tagged"] {
            wait_until(&format!("there is a count of {policy}"), || {
                company.envoy.stat(&format!("wasmcustom.levee.policy.{policy}")) > Some(0)
            });
        }
        std::thread::sleep(Duration::from_secs(2));
    });
    for client in
        ["customer", "spray", "scraper", "export", "graphql", "events", "slow upload", "chat"]
    {
        // A busy machine makes the origin slow, and requests are then rightly shed with 503.
        let statuses = &statuses[client];
        assert!(
            statuses.keys().all(|status| [200, 503].contains(status)),
            "{client}: {statuses:?}"
        );
        assert!(statuses.contains_key(&200), "{client}: {statuses:?}");
    }

    let served = company.served();
    assert_eq!(served.keys().collect::<Vec<_>>(), ["events", "messages", "quota", "spend"]);
    wait_until(&format!("the export has {served:?}"), || company.exported() == served);
    assert!(!company.envoy.process.has_logged_a_trap());
}
