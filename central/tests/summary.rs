//! The traffic summary: its size, what it says of proxies and blocks, and the bytes that replicas share in Redis.

use levee::account::{Account, AccountId, TierId};
use levee::telemetry::POLICY_STATS;
use levee::wire::live::{RulesQuestion, Target};
use levee::wire::report::{
    Breakdown, ClientSample, Dimension, Kind, Report, Reset, Selection, TopList,
};
use levee::{Millis, Timestamp};
use levee_central::Figure;
use levee_central::summary::overview::{ClientRow, ProxyState};
use levee_central::summary::{ReplicaSummary, SharedSummary, TrafficSummary};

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
    assert_eq!(
        (&*quota.client, quota.limit, quota.remaining),
        ("acme", Figure::Count(5), Figure::Count(0))
    );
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
            adaptive: Vec::new(),
            breakdown: None,
        };
        summary.take_report(report, NOW);
        if proxy % 500 == 0 {
            largest = largest.max(SharedSummary::from(summary.clone()).encode().len());
        }
    }
    assert!(largest < 600_000, "{largest} bytes");
}

fn report(proxy: u64, allowed: u64, breakdown: Option<Breakdown>) -> Report {
    Report {
        proxy,
        name: "edge".into(),
        digest: 0,
        policies: vec![("p".into(), Vec::new(), [allowed, 0, 0, 0, 0, 0, 0])],
        stats: Vec::new(),
        samples: Vec::new(),
        table_percent: 0,
        adaptive: Vec::new(),
        breakdown,
    }
}

fn user_agents(rows: &[(&str, u64)]) -> Option<Breakdown> {
    let list = TopList {
        dimension: Dimension::UserAgent,
        selection: Selection::All,
        requests: rows.iter().map(|(_, requests)| requests).sum(),
        rows: rows.iter().map(|(name, requests)| ((*name).into(), *requests)).collect(),
        is_exact: true,
    };
    Some(Breakdown { covers: Millis(3_000), denied_by_list: 0, lists: vec![list] })
}

#[test]
fn traffic_from_proxies_of_0_1_0_does_not_dilute_the_shares() {
    let mut summary = TrafficSummary::default();
    summary.take_report(report(1, 100, user_agents(&[("bot", 75), ("browser", 25)])), NOW);
    summary.take_report(report(2, 900, None), NOW);
    let overview = summary.overview(0, &|_| None, NOW);
    let bot = &overview.user_agents.busiest[0];
    assert_eq!((overview.requests, overview.policies[0].allowed), (1_000, 1_000));
    assert_eq!((bot.share, bot.is_exact), (0.75, false));
    let unseen = Target::When(vec![("header:user-agent".into(), "other".into())]);
    assert_eq!(summary.matched(&unseen, NOW), None);
}

#[test]
fn lists_stay_small_whatever_names_the_reports_have() {
    let mut summary = TrafficSummary::default();
    for second in 0..3_600 {
        let names: Vec<String> =
            (0..32).map(|row| format!("{second}-{row} ").repeat(200)).collect();
        let rows: Vec<(&str, u64)> = names.iter().map(|name| (&**name, 1)).collect();
        let now = NOW + Millis::SECOND.times(second);
        summary.take_report(report(1, 32, user_agents(&rows)), now);
        summary.trim(now);
    }
    let bytes = SharedSummary::from(summary).encode_detail().len();
    assert!(bytes < 220_000, "{bytes} bytes");
}

fn poll(proxy: u64) -> RulesQuestion {
    RulesQuestion { proxy, name: "edge".into(), digest: 0, version: 0, is_transient: false }
}

/// Each proxy's state, and the problems.
fn fleet_at(replica: &ReplicaSummary, seconds: u64) -> (Vec<ProxyState>, Vec<String>) {
    let now = NOW + Millis::SECOND.times(seconds);
    let overview = replica.fleet(now).overview(0, &|_| None, now);
    (overview.proxies.iter().filter_map(|proxy| proxy.state).collect(), overview.problems)
}

#[test]
fn a_proxy_that_goes_is_a_problem_briefly_unless_it_was_the_last() {
    use ProxyState::{Gone, Idle};
    let (replica, first, second) = (ReplicaSummary::default(), 1 << 48, 2 << 48);
    let gone = |name| format!("the proxy edge {name} is gone, or cannot reach the limiter");
    replica.note_proxy(&poll(first), NOW);
    for (seconds, expected) in [
        (5, (vec![Idle, Idle], vec![])),
        (12, (vec![Idle, Gone], vec![gone("0001")])),
        (130, (vec![Idle, Gone], vec![])),
        (1_000, (vec![Idle], vec![])),
    ] {
        replica.note_proxy(&poll(second), NOW + Millis::SECOND.times(seconds));
        assert_eq!(fleet_at(&replica, seconds), expected, "after {seconds} s");
    }
    assert_eq!(fleet_at(&replica, 10_000), (vec![Gone], vec![gone("0002")]));
}

#[test]
fn a_serverless_proxy_that_falls_silent_is_not_missed() {
    let replica = ReplicaSummary::default();
    replica.note_proxy(&RulesQuestion { is_transient: true, ..poll(1) }, NOW);
    assert_eq!(fleet_at(&replica, 60), (vec![ProxyState::Silent], vec![]));
}

#[test]
fn only_a_proxy_that_is_new_or_has_another_file_is_news_for_other_replicas() {
    let replica = ReplicaSummary::default();
    let is_news = |question: &RulesQuestion, seconds| {
        replica.note_proxy(question, NOW + Millis::SECOND.times(seconds));
        replica.has_news()
    };
    assert!(is_news(&poll(1), 0));
    replica.take_news();
    assert!((1..=32).all(|seconds| !is_news(&poll(1), seconds)));
    assert!(is_news(&RulesQuestion { digest: 7, ..poll(1) }, 33));
    assert_eq!(
        fleet_at(&replica, 34).1,
        ["the proxy edge 0000 runs another policy file than this limiter"]
    );
}

#[test]
fn an_unblock_takes_the_blocks_in_its_network_off_the_list_despite_late_reports() {
    let blocked = |clients: &[&str], now| {
        let sample = |client: &&str| ClientSample {
            kind: Kind::Refused,
            policy: "p".into(),
            client: (*client).into(),
            account: None,
            requests: 1,
            is_exact: true,
            blocked_for: Some(Millis::HOUR),
        };
        let mut news = TrafficSummary::default();
        let samples = clients.iter().map(sample).collect();
        news.take_report(Report { samples, ..report(1, 0, None) }, now);
        news
    };
    let replica = ReplicaSummary::default();
    replica.note_unblock(&Target::Network("203.0.113.0/24".parse().unwrap()), NOW);
    let mut shared = SharedSummary::from(blocked(&["203.0.113.7", "192.0.2.1"], NOW));
    shared.add(replica.take_news(), NOW);

    let mut listed_after = |client, seconds| {
        let now = NOW + Millis::SECOND.times(seconds);
        let read = SharedSummary::decode(&shared.encode()).unwrap();
        shared = read.with_detail(&shared.encode_detail());
        shared.add(blocked(&[client], now), now);
        let summary = SharedSummary::decode(&shared.encode()).unwrap().into_summary();
        summary.overview(0, &|_| None, now).blocks.len()
    };
    assert_eq!([listed_after("203.0.113.8", 3), listed_after("203.0.113.7", 20)], [1, 2]);
}

#[test]
fn the_second_half_keeps_the_bytes_of_its_version() {
    let replica = ReplicaSummary::default();
    replica.note_proxy(&poll(1), NOW);
    replica.note_unblock(&Target::Network("203.0.113.0/24".parse().unwrap()), NOW);
    let mut summary = replica.take_news();
    summary.take_report(report(1, 4, user_agents(&[("bot", 3), ("browser", 1)])), NOW);
    let written = SharedSummary::from(summary).encode_detail();
    assert_eq!(hex::encode(&written), include_str!("fixtures/summary-detail-v1.txt").trim());
    assert_eq!(SharedSummary::default().with_detail(&written).encode_detail(), written);
}

#[test]
fn a_quota_above_32_bits_is_shared_whole_and_leaves_the_board_readable() {
    const LIMIT: u64 = 1_000_000_000_000_000;
    let file = br#"{"policies": [{"name": "q", "tier": "*", "limit": 1e15, "window": "month"}]}"#;
    let config = levee::Config::parse(file).unwrap();
    let account = Account { id: AccountId::of(b"acme"), tier: TierId::of(b"pro") };
    let status = levee::LimitStatus {
        policy: 0,
        action: levee::config::Action::Refuse,
        limit: LIMIT,
        window: levee::Window::Month,
        remaining: LIMIT / 10,
        reset: Millis::DAY,
        wait: None,
        delay: Millis::ZERO,
        blocked_for: None,
        overage: Default::default(),
    };
    let mut summary = TrafficSummary::default();
    summary.add_quota(&config, account, &status, NOW);
    let written = SharedSummary::from(summary);
    let listed = |shared: SharedSummary| {
        let overview = shared.into_summary().overview(0, &|_| None, NOW);
        [overview.near_quota[0].limit, overview.near_quota[0].remaining]
    };
    let board = || SharedSummary::decode(&written.encode()).unwrap();
    assert_eq!(listed(board()), [u64::from(u32::MAX); 2]);
    assert_eq!(listed(board().with_detail(&written.encode_detail())), [LIMIT, LIMIT / 10]);
}
