//! `body:NAME` in JSON, forms and the query.

use levee::request::body::FieldName;
use levee::request::body::Unreadable::*;

use crate::sent::*;

const BOB: &str = r#"{"user": "bob"}"#;

#[test]
fn a_field_has_one_value_however_it_is_sent() {
    let requests = [
        json(BOB),
        untyped(BOB),
        form(BOB),
        typed("text/plain;charset=UTF-8", BOB),
        typed("application/vnd.api+json", BOB),
        typed("multipart/form-data", BOB),
        typed(MULTIPART, BOB),
        typed("application/x-ndjson", "{\"a\": 1}\n{\"user\": \"bob\"}\n"),
        json(format!("\u{feff} \r\n{BOB}\n")),
        json(r#"{"\u0055SER": "b\u006fb"}"#),
        json(r#"{"uſer": "bob"}"#),
        form("a=1&user=bob"),
        form("\u{feff}%55ser=%62ob"),
        form("+user=bob"),
        form("user%00x=bob"),
        form("[user]=bob"),
        form("!user=bob"),
        form("a=1;user=bob"),
        untyped("user=bob"),
        typed("Application/X-WWW-Form-Urlencoded; charset=ISO-8859-1", "user=bob"),
        typed("application/x-www-form-urlencoded,text/plain", "user=bob"),
        typed("text/plain", "user=bob").content_type(FORM),
        form("user=bob").encoding("identity").encoding("UTF-8"),
        multipart(&[("name=\"user\"", "bob")]),
        url("user=bob"),
        json("{}").query("USER=bob"),
        json(r#"{"user": null}"#).query("user=bob"),
        json(BOB).query("user=+BOB%09"),
    ];
    all_give("user", Ok(Some("bob")), &requests);
}

#[test]
fn a_nested_field_is_found_in_each_notation() {
    let requests = [
        json(r#"{"email": "no", "User": {"id": 1, "EMAIL": "a@b"}}"#),
        json(r#"{"user.email": "a@b"}"#),
        json(r#"{"user[email]": "a@b"}"#),
        form("user[id]=1&user%5Bemail%5D=a%40b"),
        form("user.email=a@b"),
        form("user['email']=a@b"),
        form("user_email=a@b"),
        multipart(&[("name=\"user[email]\"", "a@b")]),
    ];
    all_give("user.email", Ok(Some("a@b")), &requests);
    all_give("user[email]", Ok(Some("a@b")), &requests);
}

#[test]
fn php_spellings_of_an_underscore_are_the_same_field() {
    all_give("log_in", Ok(Some("a")), &["log.in=a", "log+in=a", "log[in=a"].map(form));
    all_give("log_in.id", Ok(Some("a")), &[form("log.in[id]=a")]);
    all_give("log_in", Err(Repeated), &[form("log_in=a&log.in=b")]);
}

#[test]
fn several_names_are_read_at_once() {
    let sent = json(r#"{"a": {"b": true, "c": ""}, "d": 1.50}"#).query("e=x+y");
    let expected = [Some("true"), Some(""), None, Some("1.5"), Some("x y")];
    let expected = expected.map(|value| value.map(String::from)).to_vec();
    assert_eq!(sent.fields(&["a.b", "a.c", "b", "d", "e"]), Ok(expected));
}

#[test]
fn a_number_is_the_same_value_as_its_digits() {
    let spellings = ["42", "\"42\"", "42.0", "4.2e1", "420E-1", "42.00000000000000000001"];
    all_give("id", Ok(Some("42")), &spellings.map(|id| json(format!(r#"{{"id": {id}}}"#))));
    let long = "123456789012345678901234567890";
    all_give("id", Ok(Some(long)), &[json(format!(r#"{{"id": {long}}}"#))]);
}

#[test]
fn a_letter_is_the_same_in_latin_1_and_utf_8() {
    let requests = [form("user=ren%E9"), form("user=ren%C3%A9"), json(r#"{"user": "ren\u00e9"}"#)];
    all_give("user", Ok(Some("rené")), &requests);
}

#[test]
fn a_body_that_lacks_the_field_gives_none() {
    let requests = [
        url(""),
        json(""),
        json("").encoding("gzip"),
        json("null"),
        json(r#"[{"user": "bob"}]"#),
        json(r#"{"user": null}"#),
        json(r#"{"users": "bob", "a": {"user": "bob"}, "user.id": 1, "": 2}"#),
        form("username=bob&_user=on&user.x=3"),
        typed(MULTIPART, "--XyZ--\r\n"),
        typed("multipart/form-data; boundary=", ""),
        typed("text/plain", "user=bob"),
        typed("text/plain", "[INFO] started"),
        typed("application/rtf", r"{\rtf1 user}"),
        typed("application/xml", "<user>bob</user>"),
        typed("video/mp4", b"\0\0\0 ftypisom\xff"),
        typed("application/grpc", b"\0\0\0\0{\"\x01"),
    ];
    all_give("user", Ok(None), &requests);
}

#[test]
fn other_fields_may_hold_anything() {
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    let requests = [
        json(r#"{"a": 1, "a": [2], "cut": "\ud83d", "\ud83d": 1e999, "user": "bob"}"#),
        json(format!(r#"{{"deep": {deep}, "user": "bob"}}"#)),
        typed("text/plain", r#"{"next": "/?a=1&user=eve", "user": "bob"}"#),
        form("keep=0&keep=1&tags[]=a&tags[]=b&password=%u0041;100%%ff&&flag&user=bob"),
    ];
    all_give("user", Ok(Some("bob")), &requests);
}

#[test]
fn a_repeated_field_is_refused() {
    let requests = [
        json(r#"{"user": "a", "user": "a"}"#),
        json(r#"{"user": "a", "USER": "b"}"#),
        json(r#"{"user": null, "\u0075ser": "b"}"#),
        form("user=a&user=a"),
        form("user=a&user[]=b"),
        url("user=a&User=b"),
        multipart(&[("name=user", "a"), ("name=\"user\"", "b")]),
    ];
    all_give("user", Err(Repeated), &requests);
    let nested = [r#"{"a": {"b": 1}, "a": {"b": 2}}"#, r#"{"a": {"b": 1}, "a.b": 2}"#];
    all_give("a.b", Err(Repeated), &nested.map(json));
}

#[test]
fn values_that_differ_between_readings_are_refused() {
    let both = r#"{"user": "bob", "a": "&user=eve&"}"#;
    let requests = [
        json(BOB).query("user=eve"),
        form("user=bob").query("user="),
        form(both),
        untyped(both),
        form("user=bob;a=1"),
        form("user=bob&a=1;user=eve"),
    ];
    all_give("user", Err(Differing), &requests);
}

#[test]
fn a_list_or_an_object_in_place_of_text_is_refused() {
    let values = [r#"["bob"]"#, r#"{"$ne": 1}"#, "1e999", r#""bob\u0000x""#];
    all_give("user", Err(NotText), &values.map(|value| json(format!(r#"{{"user": {value}}}"#))));
    all_give(
        "user",
        Err(NotText),
        &["user[]=a", "user[0]=a", "user[$ne]=1", "[user]x=a"].map(form),
    );
}

#[test]
fn malformed_content_is_refused() {
    let requests = [
        json(r#"{"user": "bob""#),
        json("user=bob"),
        json("[1,]"),
        json(r#"/**/{"user": "bob"}"#),
        json(b"{\"user\": \"bob\", \"a\": \"\xff\"}"),
        typed("text/plain", r#"{"user": "bob"} trailing"#),
        typed("text/plain", r#"{"a": NaN, "user": "bob"}"#),
    ];
    all_give("user", Err(MalformedJson), &requests);
    all_give("user", Err(MalformedForm), &[form("user=%u0062ob"), url("%u0075ser=bob")]);
}

#[test]
fn compressed_content_is_refused() {
    all_give("user", Err(Compressed), &["gzip", "identity, BR"].map(|c| json(BOB).encoding(c)));
}

#[test]
fn a_charset_that_could_hide_the_field_is_refused() {
    let labels = ["charset=utf-16", "CHARSET=\"IBM037\"", "charset=utf-8; charset=utf-7"];
    all_give("user", Err(Charset), &labels.map(|label| typed(&format!("{JSON}; {label}"), BOB)));
    for text in [BOB.to_owned(), format!("\u{feff} {BOB}")] {
        let wide: [Vec<u8>; 4] = [
            text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            text.chars().map(u32::from).flat_map(u32::to_le_bytes).collect(),
            text.chars().map(u32::from).flat_map(u32::to_be_bytes).collect(),
        ];
        all_give("user", Err(Charset), &wide.map(|body| typed("text/plain", body)));
    }
}

#[test]
fn a_form_may_have_fifty_thousand_fields() {
    let with_fields = |count: usize| [form("a=1&".repeat(count - 1) + "user=bob")];
    all_give("user", Ok(Some("bob")), &with_fields(50_000));
    all_give("user", Err(TooManyFields), &with_fields(50_001));
}

#[test]
fn a_name_needs_from_one_to_eight_whole_levels() {
    for name in ["", ".", "a.", "a..b", "a[]", " a", "a.b.c.d.e.f.g.h.i"] {
        assert!(FieldName::parse(name).is_err(), "{name}");
    }
    assert_eq!(FieldName::parse("a[b][c].d.e.f.g.h").unwrap().to_string(), "a.b.c.d.e.f.g.h");
}

#[test]
fn the_status_tells_size_and_format_from_other_causes() {
    let causes = [TooLarge, TooManyFields, Compressed, Charset, TransferEncoding, Repeated];
    assert_eq!(causes.map(|cause| cause.status()), [413, 413, 415, 415, 415, 400]);
}
