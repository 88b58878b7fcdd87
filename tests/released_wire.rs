//! The bytes that a 0.1.0 proxy sends and reads. Limiters are upgraded first, so every later one
//! has to read these calls and write these answers.

use std::fmt::Debug;

use levee::account::{Access, Account, AccountId, Identity, TierId};
use levee::algorithm::Offences;
use levee::config::Action;
use levee::wire::report::{ClientSample, Kind, Report, Reset, UsageQuestion};
use levee::wire::{
    self, Call, CallResponse, CounterResult, Credential, Failure, Hit, Item, ItemResult, Note,
    Principal, Purpose, Receipt,
};
use levee::{LimitStatus, Millis, Timestamp, Window};
use serde::Serialize;
use serde::de::DeserializeOwned;

const ACCOUNT: Account = Account { id: AccountId([0xac; 16]), tier: TierId(77) };
const RECEIPT: Receipt = Receipt { at: Timestamp(1_798_761_600_000), epoch: 99 };

/// Checks a message against its line in the fixture, in both directions.
#[track_caller]
fn check<T: Serialize + DeserializeOwned + Debug>(name: &str, message: &T) {
    let digits = include_str!("fixtures/wire-0.1.0.txt")
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))
        .unwrap();
    let byte = |start| u8::from_str_radix(&digits[start..start + 2], 16).unwrap();
    let released: Vec<u8> = (0..digits.len()).step_by(2).map(byte).collect();
    assert_eq!(wire::encode(&[], message), released, "{name}");
    assert_eq!(format!("{:?}", wire::decode::<T>(&released)), format!("{:?}", Some(message)));
}

fn principals() -> [Principal; 3] {
    [
        Principal { credential: Credential::None, address: "2001:db8::1".parse().ok() },
        Principal { credential: Credential::Key([0x4b; 32]), address: "192.0.2.1".parse().ok() },
        Principal { credential: Credential::Account(ACCOUNT), address: None },
    ]
}

#[test]
fn a_call_with_every_kind_of_principal_and_purpose_is_unchanged() {
    let purposes = [
        Purpose::Decide,
        Purpose::Renew,
        Purpose::Charge(Millis(1_500)),
        Purpose::Refund(RECEIPT),
        Purpose::Permits,
        Purpose::Look,
        Purpose::Reset,
    ];
    let hits = vec![
        Hit { cost: 1, ..Hit::without_cost(0, None) },
        Hit {
            is_unverified: true,
            cost: 70_000,
            want: 16,
            holding: Some(5),
            ..Hit::without_cost(300, Some([0x70; 16]))
        },
    ];
    let item = |(purpose, principal)| Item { principal, purpose, request: 7, hits: hits.clone() };
    let call = Call {
        digest: u64::MAX - 1,
        file: Some("{}".into()),
        worker: 12_345,
        timeout: Millis(50),
        items: purposes.into_iter().zip(principals().into_iter().cycle()).map(item).collect(),
        ..Call::default()
    };
    check("call", &call);
    check("probe", &Call { file: None, items: Vec::new(), ..call });
}

#[test]
fn an_answer_with_every_kind_of_result_is_unchanged() {
    let status = LimitStatus {
        policy: 300,
        action: Action::Refuse,
        limit: 1_000_000,
        window: Window::Month,
        remaining: 999,
        reset: Millis(86_400_000),
        wait: None,
        delay: Millis(12),
        blocked_for: None,
        overage: Default::default(),
    };
    let admitted = CounterResult {
        status,
        amount: Some(1 << 40),
        receipt: Some(RECEIPT),
        lease: Some((64, Millis(1_000))),
        offences: None,
        usual: None,
    };
    let blocked = |action| CounterResult {
        status: LimitStatus {
            action,
            window: Window::every(Millis::MINUTE).unwrap(),
            wait: Some(Millis(5_000)),
            blocked_for: Some(Millis(5_000)),
            ..status
        },
        amount: None,
        receipt: None,
        lease: None,
        offences: Some((Offences { count: 2, blocked_for: Some(Millis(5_000)) }, true)),
        usual: None,
    };
    let decision = |account, access, counters| {
        let identity = Identity { account, access };
        Ok(ItemResult { identity, is_guess: account.is_none(), counters })
    };
    let results = vec![
        decision(Some(ACCOUNT), Access::Limited, vec![admitted, blocked(Action::Tag)]),
        decision(None, Access::Exempt, vec![blocked(Action::Shadow)]),
        decision(Some(ACCOUNT), Access::Denied, Vec::new()),
        Err(Failure::NotApplied),
        Err(Failure::Unconfirmed),
    ];
    check("decisions", &CallResponse::Results { is_same_file: true, results, notes: Vec::new() });
    check("unknown-file", &CallResponse::UnknownFile);
}

#[test]
fn reports_resets_and_questions_about_usage_are_unchanged() {
    let sample = |kind| ClientSample {
        kind,
        policy: "flood".into(),
        client: "192.0.2.1".into(),
        account: Some(ACCOUNT.id),
        requests: 300,
        is_exact: true,
        blocked_for: Some(Millis(5_000)),
    };
    let report = Report {
        proxy: 12_345,
        name: "edge".into(),
        digest: u64::MAX - 1,
        policies: vec![("quota".into(), vec!["pro".into()], [1, 2, 3, 4, 5, 6, 700])],
        stats: vec![("denied".into(), 3)],
        samples: [Kind::Refused, Kind::Shadow, Kind::Tagged, Kind::Busy].map(sample).into(),
        table_percent: 12,
        adaptive: Vec::new(),
        breakdown: None,
    };
    check("report", &report);
    check("resets", &vec![Reset { number: 9, account: ACCOUNT.id }]);
    let question = UsageQuestion {
        principal: principals()[1],
        key_parts: Some([0x70; 16]),
        wants_html: true,
        timeout: Millis(50),
    };
    check("usage", &question);
}

#[test]
fn the_paths_and_the_mark_of_an_answer_are_unchanged() {
    let paths = [wire::PATH, levee::wire::report::REPORT_PATH, levee::wire::report::USAGE_PATH];
    assert_eq!(paths, ["/v1/decide", "/v1/report", "/v1/usage"]);
    assert_eq!(wire::RESPONSE_MARK, b"\0levee");
}

fn call_with_one_item(purpose: Purpose, grace: Millis) -> Call {
    let item = Item { principal: Principal::default(), purpose, request: 0, hits: Vec::new() };
    Call { items: vec![item], grace, ..Call::default() }
}

fn response_with_notes(notes: Vec<(usize, Note)>) -> Vec<u8> {
    let results = vec![Err(Failure::NotApplied)];
    wire::encode(&[], &CallResponse::Results { is_same_file: true, results, notes })
}

#[test]
fn an_added_field_follows_the_released_bytes_and_is_read_back() {
    let released = wire::encode(&[], &call_with_one_item(Purpose::Decide, Millis::ZERO));
    let grown = wire::encode(&[], &call_with_one_item(Purpose::Decide, Millis(100)));
    assert_eq!(grown, [&released[..], &[100]].concat());
    assert_eq!(wire::decode::<Call>(&grown).unwrap().grace, Millis(100));
    assert_eq!(wire::decode::<Call>(&released).unwrap().grace, Millis::ZERO);

    let identity = Identity { account: Some(ACCOUNT), access: Access::Exempt };
    let notes = vec![
        (0, Note::LookupRunning),
        (1, Note::Identified(identity)),
        (2, Note::NotLookedUp),
        (3, Note::LookupQueued),
    ];
    let grown = response_with_notes(notes.clone());
    let added = [&[4, 0, 0, 1, 1, 1][..], &[0xac; 16], &[77, 1, 2, 2, 3, 4]].concat();
    assert_eq!(grown, [response_with_notes(Vec::new()), added].concat());
    assert!(
        matches!(wire::decode(&grown), Some(CallResponse::Results { notes: read, .. }) if read == notes)
    );
}

#[test]
fn a_message_with_a_field_from_a_later_release_is_rejected_whole() {
    let call = call_with_one_item(Purpose::Decide, wire::GRACE);
    assert!(wire::decode::<Call>(&wire::encode(&[], &call)).is_some());
    assert!(wire::decode::<Call>(&wire::encode(&[], &(call, "a later field"))).is_none());

    let mut response = response_with_notes(vec![(0, Note::LookupRunning)]);
    response.push(1);
    assert!(wire::decode::<CallResponse>(&response).is_none());
}

#[test]
fn a_call_with_a_variant_from_a_later_release_is_rejected_whole() {
    let mut call = wire::encode(&[], &call_with_one_item(Purpose::Reset, Millis::ZERO));
    assert!(wire::decode::<Call>(&call).is_some());
    // The item ends with its purpose, its request and the number of its hits.
    let purpose = call.len() - 3;
    assert_eq!(call[purpose], 6);
    call[purpose] = 100;
    assert!(wire::decode::<Call>(&call).is_none());
}

#[test]
fn an_optional_field_that_ends_in_an_unknown_variant_counts_as_absent() {
    let mut response = response_with_notes(vec![(0, Note::LookupRunning)]);
    *response.last_mut().unwrap() = 100;
    assert!(matches!(
        wire::decode(&response),
        Some(CallResponse::Results { results, notes, .. }) if results.len() == 1 && notes.is_empty()
    ));
}

#[test]
fn terms_follow_an_empty_list_of_optional_units() {
    let mut call = call_with_one_item(Purpose::Decide, wire::GRACE);
    let without = wire::encode(&[], &call);
    let mut terms = levee::terms::Terms::default();
    terms.set_billing_day(Some(20));
    terms.set_date(levee::Timestamp(7));
    call.terms = vec![(0, (&terms).into())];
    let grown = wire::encode(&[], &call);
    assert_eq!(grown, [&without[..], &[0, 1, 0, 0, 1, 20, 0, 7]].concat());
    assert_eq!(Call::decode(&grown).unwrap().terms, call.terms);
}
