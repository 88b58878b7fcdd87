use levee::account::{Account, AccountId, TierId, key_hash};
use levee::wire::{Call, Credential, Item, Principal, Purpose};
use levee_central::directory::{KeyFile, Resolution};

#[test]
fn keys_and_their_hashes_read_as_people_save_them() {
    let file = "\u{feff}{\"keys\": [\r\n\r\n{\"key\": \" k-1 \", \"account\": 7, \"tier\": \"Pro\"},\r\n\
        {\"sha256\": \"3605A9E4358DA4302F8ACEA41F0F52CEF85D0E3F727C7B020FC7305AEC8D56B4\", \"account\": \"7\", \"tier\": \"pro\"}]}";
    let item = |key: &str| Item {
        request: 0,
        principal: Principal {
            credential: Credential::Key(key_hash(key.as_bytes())),
            address: None,
        },
        purpose: Purpose::Decide,
        hits: Vec::new(),
    };
    let call: Call = Call { items: ["k-1", "k-123", "K-1"].map(item).into(), ..Call::default() };
    let account =
        Resolution::Account(Account { id: AccountId::of(b"7"), tier: TierId::of(b"pro") });
    assert_eq!(
        KeyFile::parse(file.as_bytes()).unwrap().resolve(&call.items),
        [account, account, Resolution::Anonymous]
    );
}

#[test]
fn every_error_is_listed_with_its_line_and_no_key_is_shown() {
    let file = r#"{"keys": [
        {"key": "s3cret", "account": "a", "tier": "pro"},
        {"key": "s3cret", "account": "b", "tier": "pro"},
        {"key": "s3cret", "account": "a", "teir": "pro"},
        {"s3cret": "a"},
        "s3cret",
        {"sha256": "s3cret", "account": "a", "tier": "pro"},
        {"key": "s3cret-2", "tier": "pro"}]}"#;
    let expected = [
        "earlier entry",
        r#"did you mean "tier"?"#,
        "unknown field",
        "must be an object",
        "64 hex digits",
        r#"needs "account""#,
    ];
    let errors = KeyFile::parse(file.as_bytes()).err().unwrap();
    assert_eq!(errors.count(), expected.len());
    for ((line, error), cause) in (3..).zip(&errors.listed).zip(expected) {
        assert!(error.line == line && error.message.contains(cause), "{error}");
    }
    for other in [
        file,
        r#"{"s3cret": "a"}"#,
        r#"{"keys": "s3cret"}"#,
        "s3cret,a,pro",
        r#"{"keys": [s3cret]}"#,
    ] {
        assert!(!KeyFile::parse(other.as_bytes()).err().unwrap().to_string().contains("s3cret"));
    }
    let commas = KeyFile::parse(br#"{"keys": [{},,]}"#).err().unwrap();
    assert_eq!(commas.listed[0].message, "not valid JSON: expected value");
}

#[test]
fn comments_do_not_move_an_error_from_its_line() {
    let file = "/* one\n two */ {\"keys\": [ // é\n  {\"key\": \"a\",},\n],}";
    let faults = KeyFile::parse(file.as_bytes()).err().unwrap();
    assert_eq!((faults.count(), faults.listed[0].line, faults.listed[0].column), (1, 3, 3));
}
