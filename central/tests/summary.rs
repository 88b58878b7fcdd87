//! The traffic summary: its size, and the bytes that replicas share in Redis.

use levee::Timestamp;
use levee::account::AccountId;
use levee::telemetry::POLICY_STATS;
use levee::wire::report::{Report, Reset};
use levee_central::summary::overview::ClientRow;
use levee_central::summary::{SharedSummary, TrafficSummary};

const NOW: Timestamp = Timestamp(1_800_000_000_000);

/// When Levee 0.1.0 wrote the value in `summary-v1.txt`.
const WRITTEN_AT: Timestamp = Timestamp(1_798_901_439_844);

fn written_by_0_1_0() -> Vec<u8> {
    hex::decode(include_str!("fixtures/summary-v1.txt").trim()).unwrap()
}

#[test]
fn a_summary_from_0_1_0_is_read_whole() {
    let summary = SharedSummary::decode(&written_by_0_1_0()).unwrap().into_summary();
    let name_of = |id| (id == AccountId::of(b"acme")).then(|| "acme".into());
    let overview = summary.overview(0, &name_of, WRITTEN_AT);

    let totals = overview
        .policies
        .iter()
        .map(|row| (&*row.policy, [row.allowed, row.refused, row.shadow_refused, row.tagged]));
    assert_eq!(
        totals.collect::<Vec<_>>(),
        [
            ("login", [1, 2, 0, 0]),
            ("trial", [1, 0, 4, 0]),
            ("suspect", [2, 0, 0, 3]),
            ("quota", [7, 0, 0, 0])
        ]
    );
    let first = |rows: &[ClientRow]| format!("{} {}", rows[0].client, rows[0].requests);
    assert_eq!(first(&overview.refused), "127.0.0.1 2");
    assert_eq!(first(&overview.shadow_refused), "127.0.0.1 4");
    assert_eq!(first(&overview.tagged), "127.0.0.1 3");
    assert_eq!(first(&overview.busiest), "acme 5");
    let (block, quota) = (&overview.blocks[0], &overview.near_quota[0]);
    assert_eq!((&*block.policy, block.blocked_seconds), ("login", 4_164));
    assert_eq!((&*quota.client, quota.limit, quota.remaining), ("acme", 5, 0));
    assert_eq!(overview.limiters[0].name, "example 694e");
    assert!(overview.proxies[0].problems[0].contains("tier"));
    let accounts: Vec<_> = summary.resets().map(|reset| reset.account).collect();
    assert_eq!(accounts, [AccountId::of(b"beta")]);
}

#[test]
fn a_summary_is_written_with_the_bytes_of_0_1_0() {
    let summary = SharedSummary::decode(&written_by_0_1_0()).unwrap().into_summary();
    assert_eq!(SharedSummary::from(summary).encode(), written_by_0_1_0());
}

#[test]
fn sections_from_a_later_release_survive_a_write_by_this_one() {
    // Two sections, with the tags 7 and 9.
    let sections = b"\x07\x03new\x09\x00";
    let mut shared = SharedSummary::decode(&[&written_by_0_1_0()[..], sections].concat()).unwrap();
    let mut news = TrafficSummary::default();
    news.add_reset(Reset { number: 1, account: AccountId::of(b"acme") }, WRITTEN_AT);
    shared.add(news, WRITTEN_AT);

    let rewritten = shared.encode();
    assert!(rewritten.ends_with(sections));
    assert_eq!(SharedSummary::decode(&rewritten).unwrap().into_summary().resets().count(), 2);
}

#[test]
fn a_summary_that_is_cut_short_is_not_read() {
    let bytes = written_by_0_1_0();
    assert!((0..bytes.len()).all(|length| SharedSummary::decode(&bytes[..length]).is_none()));
}

#[test]
fn reports_that_never_repeat_a_name_do_not_grow_the_summary_without_end() {
    let (mut summary, mut largest) = (TrafficSummary::default(), 0);
    for proxy in 0..20_000 {
        let counts = |number| (format!("{proxy}-{number}"), Vec::new(), [1; POLICY_STATS.len()]);
        let report = Report {
            proxy,
            name: "p".repeat(100),
            digest: 0,
            policies: (0..if proxy == 0 { 100_000 } else { 5 }).map(counts).collect(),
            stats: Vec::new(),
            samples: Vec::new(),
            table_percent: 0,
            breakdown: None,
        };
        summary.take_report(report, NOW);
        if proxy % 500 == 0 {
            largest = largest.max(SharedSummary::from(summary.clone()).encode().len());
        }
    }
    assert!(largest < 600_000, "{largest} bytes");
}
